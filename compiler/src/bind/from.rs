//! Binds FROM: subqueries, common table expressions, `json_each`, tables and their joins.

use flowc_runtime::json::Types;
use flowc_runtime::spec::Coercion;
use flowc_runtime::sql::{Affinity, Collation};
use sqlparser::ast::{self, Expr, JoinConstraint, JoinOperator, TableFactor};

use super::call::plain_arguments;
use super::expression::compare;
use super::query::Relation;
use super::scope::{Item, Named, Scope};
use super::{Binder, Subtype, Typed, name_of};
use crate::ir::{
    Binding, Column, Comparison, Facts, Function, Lowered, Scalar, Step, defined, unsupported,
};

const JSON_COLUMNS: [&str; 8] = ["key", "value", "type", "atom", "id", "parent", "fullkey", "path"];
pub(super) const ROWID: &[&str] = &["rowid", "oid", "_rowid_"];

/// An item whose arguments and join condition are bound once every item's names are known.
struct Pending<'q> {
    steps: Vec<Step>,
    arguments: Vec<&'q Expr>,
    constraint: &'q JoinConstraint,
    left: bool,
}

impl Binder<'_> {
    /// Opens a scope that holds the items, and gives the steps that join them.
    /// `keeps_order` says whether a subquery's ORDER BY can decide the order of the rows.
    pub(super) fn open_from(
        &mut self,
        from: &[ast::TableWithJoins],
        keeps_order: bool,
    ) -> Lowered<Vec<Step>> {
        let mut joined = Vec::new();
        for first in from {
            joined.push((&first.relation, &JoinConstraint::None, false));
            for join in &first.joins {
                joined.push(match &join.join_operator {
                    JoinOperator::Join(on)
                    | JoinOperator::Inner(on)
                    | JoinOperator::CrossJoin(on) => (&join.relation, on, false),
                    JoinOperator::Left(on) | JoinOperator::LeftOuter(on) => {
                        (&join.relation, on, true)
                    }
                    _ => return unsupported("it has a right or a full join"),
                });
            }
        }
        let keeps_order = keeps_order && joined.len() == 1;
        let (mut scope, mut pending) = (Scope::default(), Vec::new());
        for (factor, constraint, left) in joined {
            let (item, steps, arguments) = self.item(factor, keeps_order)?;
            scope.local.extend(defined(&steps));
            scope.items.push(item);
            pending.push(Pending { steps, arguments, constraint, left });
        }
        self.scopes.push(scope);

        let (mut steps, mut conditions) = (Vec::new(), Vec::new());
        for (index, Pending { steps: mut own, arguments, constraint, left }) in
            pending.into_iter().enumerate()
        {
            if let [Step::Each { arguments: bound, .. }] = &mut own[..]
                && !arguments.is_empty()
            {
                *bound = arguments
                    .into_iter()
                    .map(|argument| self.scalar(argument))
                    .collect::<Lowered<_>>()?;
                let value = self.value_from_item(&mut own[0]);
                own.extend(value);
            }
            let condition = self.join_condition(index, constraint)?;
            if left {
                own = vec![Step::Optional([own, condition].concat())];
            } else {
                conditions.extend(condition);
            }
            for step in own {
                let later = &self.scope().local - &defined(&steps);
                let uses_later = |argument: &Scalar| !argument.free().is_disjoint(&later);
                let uses_itself = matches!(&step, Step::Each { arguments, .. } if arguments.iter().any(uses_later));
                if uses_itself || !step.free().is_disjoint(&later) {
                    return unsupported("an item of its FROM uses a later one");
                }
                steps.push(step);
            }
        }
        Ok([steps, conditions].concat())
    }

    /// Over a document's array of strings, the `value` of `json_each` is just the item, bound. The
    /// item can then be published as it stands.
    fn value_from_item(&mut self, step: &mut Step) -> Option<Step> {
        let Step::Each { tree: false, arguments, columns, item } = step else { return None };
        let [Scalar::Call(Function::Bind(array), _)] = &arguments[..] else { return None };
        let facts = Facts { types: array.facts.items, certain: true, ..Facts::NONE };
        let is_array = (Types::ARRAY | Types::NULL).contains(array.facts.types);
        if !is_array || !(Types::STRING | Types::NULL).contains(facts.types) {
            return None;
        }
        let field = self.columns.add_column(Column { facts: Some(facts), ..Column::named("item") });
        *item = Some(field);
        let column = std::mem::replace(&mut columns[1], self.columns.add("value"));
        let binding = Binding { coercion: Coercion::None, pointer: array.pointer.clone(), facts };
        Some(Step::Let {
            column,
            value: Scalar::Column(field).apply(Function::Bind(binding)),
            eager: false,
        })
    }

    fn join_condition(&mut self, index: usize, constraint: &JoinConstraint) -> Lowered<Vec<Step>> {
        let shared = match constraint {
            JoinConstraint::None => return Ok(Vec::new()),
            JoinConstraint::On(condition) => {
                return Ok(vec![Step::Filter(self.scalar(condition)?)]);
            }
            JoinConstraint::Using(names) => {
                Some(names.iter().map(name_of).collect::<Lowered<Vec<_>>>()?)
            }
            JoinConstraint::Natural => None,
            JoinConstraint::UsingAlias(..) => return unsupported("it names a USING clause"),
        };
        let (earlier, own) = self.scope().items.split_at_mut(index);
        let mut conditions = Vec::new();
        for column in &mut own[0].columns {
            let Some(name) = &column.name else {
                return unsupported("it joins by name with a column that has none");
            };
            let partner = earlier
                .iter()
                .flat_map(|item| &item.columns)
                .find(|other| other.name == column.name);
            if let Some(partner) =
                partner.filter(|_| shared.as_ref().is_none_or(|shared| shared.contains(name)))
            {
                conditions.push(Step::Filter(
                    compare(Comparison::Equal, &partner.typed, &column.typed).scalar,
                ));
                column.merged = true;
            }
        }
        if shared.is_some_and(|shared| shared.len() != conditions.len()) {
            return unsupported("its USING names a hidden or a repeated column");
        }
        Ok(conditions)
    }

    fn item<'q>(
        &mut self,
        factor: &'q TableFactor,
        keeps_order: bool,
    ) -> Lowered<(Item, Vec<Step>, Vec<&'q Expr>)> {
        let alias_of = |alias: &Option<ast::TableAlias>| {
            alias.as_ref().map(|alias| alias.name.value.to_ascii_lowercase())
        };
        match factor {
            TableFactor::Derived { subquery, alias, .. } => {
                let relation = self.query(subquery)?;
                let (columns, steps) = self.subquery_item(relation, keeps_order)?;
                Ok((Item { name: alias_of(alias), columns, opaque: ROWID }, steps, Vec::new()))
            }
            TableFactor::Table { name, alias, args: None, .. } => {
                let name = name_of(name)?;
                let (columns, steps) = match self.common_table(&name)? {
                    Some(relation) => self.subquery_item(relation, keeps_order)?,
                    None => {
                        let table = self.find_table(&name)?;
                        let (item, columns) = self.table_item(table, alias_of(alias));
                        return Ok((item, vec![Step::Scan { table, columns }], Vec::new()));
                    }
                };
                Ok((
                    Item { name: alias_of(alias).or(Some(name)), columns, opaque: ROWID },
                    steps,
                    Vec::new(),
                ))
            }
            TableFactor::Table { name, alias, args: Some(arguments), .. } => {
                let name = name_of(name)?;
                let arguments = plain_arguments(&arguments.args)?;
                if !matches!(name.as_str(), "json_each" | "json_tree") || arguments.is_empty() {
                    return unsupported(format!("it reads from the function `{name}`"));
                }
                let ids: Vec<_> = JSON_COLUMNS.iter().map(|name| self.columns.add(name)).collect();
                let columns = JSON_COLUMNS.iter().zip(&ids).map(|(name, id)| {
                    let subtype =
                        if *name == "value" { Subtype::FromColumn } else { Subtype::Never };
                    Named::new(
                        name,
                        Typed {
                            scalar: (*id).into(),
                            affinity: Some(Affinity::Blob),
                            collation: Some((Collation::Binary, false)),
                            subtype,
                        },
                    )
                });
                let item = Item {
                    columns: columns.collect(),
                    name: alias_of(alias).or(Some(name.clone())),
                    opaque: &["json", "root", "rowid", "oid", "_rowid_"],
                };
                Ok((
                    item,
                    vec![Step::Each {
                        tree: name == "json_tree",
                        arguments: Vec::new(),
                        columns: ids,
                        item: None,
                    }],
                    arguments,
                ))
            }
            _ => unsupported("its FROM has joins in parentheses"),
        }
    }

    /// Binds a common table expression afresh for each use.
    fn common_table(&mut self, name: &str) -> Lowered<Option<Relation>> {
        let position = |tables: &Vec<(ast::Cte, bool)>| {
            tables.iter().position(|(table, _)| table.alias.name.value.eq_ignore_ascii_case(name))
        };
        let found = self
            .common_tables
            .iter()
            .enumerate()
            .rev()
            .find_map(|(level, tables)| Some((level, position(tables)?)));
        let Some((level, index)) = found else { return Ok(None) };
        let (table, open) = &mut self.common_tables[level][index];
        if std::mem::replace(open, true) {
            return unsupported(format!("`{name}` is recursive"));
        }
        let table = table.clone();
        let inner = self.common_tables.split_off(level + 1);
        let mut relation = self.query(&table.query)?;
        self.common_tables.extend(inner);
        self.common_tables[level][index].1 = false;
        for (output, column) in relation.outputs.iter_mut().zip(&table.alias.columns) {
            output.name = Some(column.name.value.to_ascii_lowercase());
        }
        Ok(Some(relation))
    }

    fn subquery_item(
        &mut self,
        relation: Relation,
        keeps_order: bool,
    ) -> Lowered<(Vec<Named>, Vec<Step>)> {
        let Relation { mut steps, outputs, .. } = relation;
        if !keeps_order && matches!(steps[..], [Step::Sort { .. }]) {
            return unsupported("SQLite may ignore the ORDER BY of one of its subqueries");
        }
        let mut columns = Vec::new();
        for Named { name, typed, .. } in outputs {
            if typed.affinity == Some(Affinity::Numeric)
                && typed.scalar.has(|part| {
                    part.call_of(&crate::ir::Function::Cast(Affinity::Numeric)).is_some()
                })
            {
                return unsupported(
                    "the type of a CAST to NUMERIC in a subquery depends on SQLite's plan",
                );
            }
            let (typed, column) =
                (typed.leave_query(), self.columns.add(name.as_deref().unwrap_or("column")));
            let collation = Some((typed.collation(), false));
            steps.push(Step::Let { column, value: typed.scalar, eager: false });
            columns.push(Named {
                name,
                typed: Typed { scalar: column.into(), collation, ..typed },
                merged: false,
            });
        }
        Ok((columns, steps))
    }
}
