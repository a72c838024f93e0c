//! Binds the terms of ORDER BY and GROUP BY.

use flowc_runtime::sql::SortKey;
use sqlparser::ast::{self, Expr, OrderByExpr};

use super::scope::Named;
use super::{Binder, Typed, name_of};
use crate::ir::{Lowered, Order, Step, Unsupported, unsupported};

pub(super) fn sorted(input: Vec<Step>, keys: Order) -> Vec<Step> {
    if keys.is_empty() { input } else { vec![Step::Sort { input, keys }] }
}

/// The expression within any parentheses and COLLATE.
pub(super) fn bare(expr: &Expr) -> &Expr {
    if let Expr::Nested(inner) | Expr::Collate { expr: inner, .. } = expr {
        bare(inner)
    } else {
        expr
    }
}

impl Binder<'_> {
    /// A term of ORDER BY or GROUP BY, which may be the number of a result column.
    pub(super) fn term(
        &mut self,
        expr: &Expr,
        outputs: &[Named],
        prefer_alias: bool,
    ) -> Lowered<Typed> {
        let output = match bare(expr) {
            _ if outputs.is_empty() => None,
            Expr::Value(value) if let ast::Value::Number(text, _) = &value.value => {
                let number = text
                    .parse::<usize>()
                    .ok()
                    .and_then(|number| outputs.get(number.checked_sub(1)?));
                Some(
                    number
                        .ok_or_else(|| {
                            Unsupported::new(format!("it orders or groups by the constant {text}"))
                        })?
                        .typed
                        .clone(),
                )
            }
            Expr::UnaryOp { expr, .. }
                if let Expr::Value(value) = bare(expr)
                    && let ast::Value::Number(..) = value.value =>
            {
                return unsupported("it orders or groups by a signed number");
            }
            Expr::CompoundIdentifier(parts) if prefer_alias && parts.len() == 1 => self
                .scope()
                .aliases
                .iter()
                .find(|(alias, _)| parts[0].value.eq_ignore_ascii_case(alias))
                .map(|(_, typed)| typed.clone()),
            _ => None,
        };
        let Some(output) = output else { return self.expression(expr) };
        let mut outermost = expr;
        while let Expr::Nested(inner) = outermost {
            outermost = inner;
        }
        let named = if let Expr::Collate { collation, .. } = outermost {
            flowc_runtime::sql::Collation::named(&name_of(collation)?)
        } else {
            None
        };
        Ok(Typed {
            collation: named.map(|collation| (collation, true)).or(output.collation),
            ..output
        })
    }

    pub(super) fn order_terms(
        &mut self,
        terms: &[OrderByExpr],
        outputs: &[Named],
    ) -> Lowered<Order> {
        let key = |term: &OrderByExpr| {
            let typed = self.term(&term.expr, outputs, true)?;
            if typed.scalar.is_volatile()
                && !outputs.is_empty()
                && outputs.iter().any(|output| output.typed.scalar == typed.scalar)
            {
                return unsupported("it orders by a result that changes each time it is evaluated");
            }
            let descending = term.options.sort == Some(ast::OrderBySort::Desc);
            let order = SortKey {
                collation: typed.collation(),
                descending,
                nulls_first: term.options.nulls_first.unwrap_or(!descending),
            };
            Ok((typed.scalar, order))
        };
        terms.iter().map(key).collect()
    }
}
