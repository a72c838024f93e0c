//! Binds SELECT and VALUES.

use flowc_runtime::sql::SortKey;
use sqlparser::ast::{self, Expr, GroupByExpr, LimitClause, OrderByExpr, SelectItem, SetExpr};

use super::order::{bare, sorted};
use super::scope::{Named, Scope};
use super::window::Windowed;
use super::{Binder, Subtype, name_of};
use crate::ir::{Lowered, Order, Query, Scalar, Step, defined, unsupported};

/// Each use of a common table expression copies it, so a chain of them can grow without bound.
const MAX_QUERIES: usize = 500;

#[derive(Clone)]
pub(super) struct Relation {
    pub steps: Vec<Step>,
    pub outputs: Vec<Named>,
    /// True for a compound query whose result would depend on which branch gives a column its
    /// affinity.
    pub mixes_affinities: bool,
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
        self.query_with(query, |binder, order| match &*query.body {
            SetExpr::Select(select) => binder.select(select, order),
            compound => binder.compound(compound, order),
        })
    }

    /// Binds the WITH and the LIMIT of `query`. `body` binds the rest, given the ORDER BY.
    pub(super) fn query_with(
        &mut self,
        query: &ast::Query,
        body: impl FnOnce(&mut Self, &[OrderByExpr]) -> Lowered<Relation>,
    ) -> Lowered<Relation> {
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
        let mut relation = body(self, order)?;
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
                    outputs.push(Named::maybe(name, self.expression(expr)?));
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
                        .filter(|column| !column.is_hidden && (table.is_some() || !column.merged))
                    {
                        let typed = column.unqualified();
                        aliases.extend(column.name.clone().map(|name| (name, typed.clone())));
                        outputs.push(Named::maybe(column.name.clone(), typed.clone()));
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

    pub(super) fn select(
        &mut self,
        select: &ast::Select,
        order: &[OrderByExpr],
    ) -> Lowered<Relation> {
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
        self.scope().named_windows.clone_from(&select.named_window);
        let embeddings = self.embeddings;
        let mut outputs = self.projection(&select.projection)?;
        let mut having =
            Vec::from_iter(select.having.as_ref().map(|having| self.scalar(having)).transpose()?);
        let mut order = self.order_terms(order, &outputs)?;
        if self.embeddings > embeddings && !self.scope().windows.is_empty() {
            return unsupported(
                "whether a value is still JSON beside a window function depends on SQLite's plan",
            );
        }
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

        let mut scope = self.scopes.pop().unwrap_or_default();
        let mut windows = std::mem::take(&mut scope.windows);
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
                .chain(windows.iter_mut().flat_map(Windowed::scalars_mut))
                .chain(order.iter_mut().map(|(key, _)| key));
            steps = vec![self.group(steps, scope, groups, &descending, results.collect())?];
        }
        steps.extend(having.into_iter().map(Step::Filter));
        steps = windows.into_iter().rev().fold(steps, |input, window| vec![window.over(input)]);
        let scans = steps.iter().any(Step::scans)
            || outputs.iter().any(|output| output.typed.scalar.scans());
        if distinct && self.is_view && scans {
            let scope = Scope { local: defined(&steps), ..Scope::default() };
            let groups = outputs.iter().map(|output| output.typed.clone()).collect();
            let results = outputs.iter_mut().map(|output| &mut output.typed.scalar);
            let results = results.chain(order.iter_mut().map(|(key, _)| key));
            steps = vec![self.group(steps, scope, groups, &[], results.collect())?];
        } else if distinct {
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
        Ok(Relation { steps: sorted(steps, order), outputs, mixes_affinities: false })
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
