//! Binds SELECT and VALUES.

use flowc_runtime::sql::{Affinity, SortKey};
use sqlparser::ast::{self, Expr, GroupByExpr, LimitClause, OrderByExpr, SelectItem, SetExpr};

use super::order::{Order, bare, sorted};
use super::scope::{Named, Scope};
use super::{Binder, Subtype, Typed, name_of};
use crate::ir::{Lowered, Query, Scalar, Step, Unsupported, unsupported};

/// Each use of a common table expression copies it, so a chain of them can grow without bound.
const MAX_QUERIES: usize = 500;

pub(super) struct Relation {
    pub steps: Vec<Step>,
    pub outputs: Vec<Named>,
    pub is_compound: bool,
}

impl Relation {
    pub fn into_query(self) -> Query {
        Query {
            steps: self.steps,
            outputs: self.outputs.into_iter().map(|output| output.typed.scalar).collect(),
        }
    }
}

impl Binder<'_> {
    pub(super) fn query(&mut self, query: &ast::Query) -> Lowered<Relation> {
        self.queries += 1;
        if self.queries > MAX_QUERIES {
            return unsupported(format!("it expands to more than {MAX_QUERIES} subqueries"));
        }
        self.depth += 1;
        self.open_with(query.with.as_ref());
        let order = match query.order_by.as_ref().map(|order| &order.kind) {
            None => &[][..],
            Some(ast::OrderByKind::Expressions(terms)) => terms,
            Some(ast::OrderByKind::All(_)) => return unsupported("it orders by ALL"),
        };
        let mut relation = match &*query.body {
            SetExpr::Select(select) => self.select(select, order)?,
            compound => self.compound(compound, order)?,
        };
        let limit = match &query.limit_clause {
            Some(LimitClause::LimitOffset { limit, offset, .. }) => {
                limit.as_ref().map(|limit| (limit, offset.as_ref().map(|offset| &offset.value)))
            }
            Some(LimitClause::OffsetCommaLimit { offset, limit }) => Some((limit, Some(offset))),
            None => None,
        };
        if let Some((count, offset)) = limit {
            // A LIMIT sees no columns, not even an outer query's.
            let outer = std::mem::replace(&mut self.scopes, vec![Scope::default()]);
            let (count, offset) = (
                self.scalar(count)?,
                offset.map_or(Ok(Scalar::integer(0)), |offset| self.scalar(offset))?,
            );
            self.scopes = outer;
            relation.steps = vec![Step::Limit { input: relation.steps, count, offset }];
        }
        self.common_tables.pop();
        self.depth -= 1;
        Ok(relation)
    }

    pub(super) fn open_with(&mut self, with: Option<&ast::With>) {
        self.common_tables.push(
            with.iter()
                .flat_map(|with| &with.cte_tables)
                .map(|table| (table.clone(), false))
                .collect(),
        );
    }

    fn branches(&mut self, body: &SetExpr) -> Lowered<Vec<Relation>> {
        match body {
            SetExpr::Select(select) => Ok(vec![self.select(select, &[])?]),
            SetExpr::Values(values) => values.rows.iter().map(|row| self.values_row(row)).collect(),
            SetExpr::SetOperation {
                left,
                op: ast::SetOperator::Union,
                set_quantifier: ast::SetQuantifier::All,
                right,
            } => {
                let mut branches = self.branches(left)?;
                branches.extend(self.branches(right)?);
                Ok(branches)
            }
            SetExpr::SetOperation { op, .. } => Err(Unsupported::new(format!(
                "the order of the rows of {op} depends on SQLite's plan"
            ))
            .rewrite("use UNION ALL, DISTINCT or EXISTS")),
            _ => unsupported("it is not a plain query"),
        }
    }

    fn values_row(&mut self, row: &[Expr]) -> Lowered<Relation> {
        self.scopes.push(Scope::default());
        let values = self.expressions(row)?;
        if self.scopes.pop().is_some_and(|scope| !scope.aggregates.is_empty()) {
            return unsupported("it has an aggregate in VALUES");
        }
        let outputs = (1..)
            .zip(values)
            .map(|(number, typed)| Named::new(&format!("column{number}"), typed))
            .collect();
        Ok(Relation { steps: Vec::new(), outputs, is_compound: false })
    }

    fn compound(&mut self, body: &SetExpr, order: &[OrderByExpr]) -> Lowered<Relation> {
        let mut branches = self.branches(body)?;
        if branches.len() == 1 && order.is_empty() {
            return Ok(branches.remove(0));
        }
        let mut outputs = Vec::new();
        for (index, first) in branches[0].outputs.iter().enumerate() {
            let all = || branches.iter().map(|branch| &branch.outputs[index].typed);
            let class = |typed: &Typed| {
                (typed.affinity.filter(|affinity| *affinity != Affinity::Blob), typed.collation())
            };
            let compared = self.depth > 1 || !order.is_empty();
            if compared && all().any(|typed| class(typed) != class(&first.typed)) {
                return unsupported(
                    "the branches of its UNION ALL differ in affinity or collation",
                );
            }
            let subtype = if all().any(|typed| typed.subtype > Subtype::FromFunction) {
                Subtype::Unknown
            } else {
                Subtype::Never
            };
            let scalar = self.columns.add(first.name.as_deref().unwrap_or("column")).into();
            let typed = Typed {
                scalar,
                affinity: all().find_map(|typed| typed.affinity),
                collation: first.typed.collation,
                subtype,
            };
            outputs.push(Named { typed, ..first.clone() });
        }
        let columns = outputs.iter().filter_map(|output| output.typed.scalar.column()).collect();
        let branches = branches.into_iter().map(|Relation { steps, outputs, .. }| Query {
            steps,
            outputs: outputs.into_iter().map(|output| output.typed.leave_query().scalar).collect(),
        });
        let steps = vec![Step::Union { branches: branches.collect(), columns }];

        let aliases = outputs
            .iter()
            .filter_map(|output| Some((output.name.clone()?, output.typed.clone())))
            .collect();
        let outer =
            std::mem::replace(&mut self.scopes, vec![Scope { aliases, ..Scope::default() }]);
        let keys = self.order_terms(order, &outputs)?;
        self.scopes = outer;
        if keys.iter().any(|(key, _)| key.column().is_none()) {
            return unsupported("it orders a UNION ALL by an expression");
        }
        Ok(Relation { steps: sorted(steps, keys), outputs, is_compound: true })
    }

    /// Binds result columns, and makes their aliases known.
    pub(super) fn projection(&mut self, items: &[SelectItem]) -> Lowered<Vec<Named>> {
        let (mut outputs, mut aliases) = (Vec::new(), Vec::new());
        for item in items {
            match item {
                SelectItem::UnnamedExpr(expr) => {
                    let name = if let Expr::CompoundIdentifier(parts) = bare(expr) {
                        parts.last().map(|part| part.value.to_ascii_lowercase())
                    } else {
                        None
                    };
                    outputs.push(Named { name, typed: self.expression(expr)?, merged: false });
                }
                SelectItem::ExprWithAlias { expr, alias } => {
                    let typed = self.expression(expr)?;
                    aliases.push((alias.value.to_ascii_lowercase(), typed.clone()));
                    outputs.push(Named::new(&alias.value, typed));
                }
                SelectItem::Wildcard(_) | SelectItem::QualifiedWildcard(..) => {
                    let table = if let SelectItem::QualifiedWildcard(
                        ast::SelectItemQualifiedWildcardKind::ObjectName(table),
                        _,
                    ) = item
                    {
                        Some(name_of(table)?)
                    } else {
                        None
                    };
                    let items = self
                        .scope()
                        .items
                        .iter()
                        .filter(|item| table.is_none() || item.name == table);
                    for column in items
                        .flat_map(|item| &item.columns)
                        .filter(|column| table.is_some() || !column.merged)
                    {
                        aliases
                            .extend(column.name.clone().map(|name| (name, column.typed.clone())));
                        outputs.push(Named { merged: false, ..column.clone() });
                    }
                }
                SelectItem::ExprWithAliases { .. } => {
                    return unsupported("a result column has several names");
                }
            }
        }
        self.scope().aliases = aliases;
        Ok(outputs)
    }

    fn select(&mut self, select: &ast::Select, order: &[OrderByExpr]) -> Lowered<Relation> {
        let GroupByExpr::Expressions(groups, _) = &select.group_by else {
            return unsupported("it groups by ALL");
        };
        let distinct = select.distinct == Some(ast::Distinct::Distinct);
        let mut steps =
            self.open_from(&select.from, order.is_empty() && groups.is_empty() && !distinct)?;
        // GROUP BY passes columns through a sorter, unless SQLite finds that it need not.
        let subtypes = self.set_subtypes(
            Subtype::FromColumn,
            if groups.is_empty() { Subtype::FromColumn } else { Subtype::Unknown },
        );
        let mut outputs = self.projection(&select.projection)?;
        let mut having =
            Vec::from_iter(select.having.as_ref().map(|having| self.scalar(having)).transpose()?);
        let mut order = self.order_terms(order, &outputs)?;
        subtypes.into_iter().for_each(|(item, column)| {
            self.scope().items[item].columns[column].typed.subtype = Subtype::FromColumn
        });
        steps.extend(
            select
                .selection
                .as_ref()
                .map(|condition| self.scalar(condition))
                .transpose()?
                .map(Step::Filter),
        );
        let groups: Vec<_> =
            groups.iter().map(|group| self.term(group, &outputs, false)).collect::<Lowered<_>>()?;

        let scope = self.scopes.pop().unwrap_or_default();
        if !groups.is_empty() || !scope.aggregates.is_empty() {
            // SQLite groups in the directions of an ORDER BY of the same length, to save a sort.
            let descending: Vec<_> = order
                .iter()
                .map(|(_, key)| key.descending && order.len() == groups.len())
                .collect();
            let results = outputs
                .iter_mut()
                .map(|output| &mut output.typed.scalar)
                .chain(&mut having)
                .chain(order.iter_mut().map(|(key, _)| key));
            steps = vec![self.group(steps, scope, groups, &descending, results.collect())?];
        }
        steps.extend(having.into_iter().map(Step::Filter));
        if distinct {
            let values: Order = outputs
                .iter()
                .map(|output| {
                    (output.typed.scalar.clone(), SortKey::ascending(output.typed.collation()))
                })
                .collect();
            if values.iter().any(|(value, _)| value.is_volatile()) {
                return unsupported(
                    "its DISTINCT is over a value that changes each time it is evaluated",
                );
            }
            steps = vec![Step::Distinct { input: steps, values }];
        }
        Ok(Relation { steps: sorted(steps, order), outputs, is_compound: false })
    }

    /// Changes the subtype of the scope's columns, and gives the places of those changed.
    fn set_subtypes(&mut self, from: Subtype, to: Subtype) -> Vec<(usize, usize)> {
        let mut changed = Vec::new();
        for (at, item) in self.scope().items.iter_mut().enumerate() {
            for (index, column) in item
                .columns
                .iter_mut()
                .enumerate()
                .filter(|(_, column)| column.typed.subtype == from)
            {
                column.typed.subtype = to;
                changed.push((at, index));
            }
        }
        changed
    }
}
