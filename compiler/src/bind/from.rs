//! Binds the items of a FROM: tables, subqueries and `json_each`.

use flowc_runtime::json::Types;
use flowc_runtime::spec::Coercion;
use flowc_runtime::sql::{Affinity, Collation};
use sqlparser::ast::{self, Expr, TableFactor};

use super::call::plain_arguments;
use super::query::Relation;
use super::scope::{Item, Named};
use super::{Binder, Subtype, Typed, name_of};
use crate::ir::{Binding, Column, Facts, Function, Lowered, Scalar, Step, unsupported};

const JSON_COLUMNS: [&str; 8] = ["key", "value", "type", "atom", "id", "parent", "fullkey", "path"];
pub(super) const ROWID: &[&str] = &["rowid", "oid", "_rowid_"];

/// An item of a FROM, or some that are joined within parentheses.
pub(super) struct Factor<'q> {
    pub items: Vec<Item>,
    pub steps: Vec<Step>,
    /// The arguments of a table-valued function. They are bound once every item's names are known.
    pub arguments: Vec<&'q Expr>,
}

impl Binder<'_> {
    pub(super) fn bind_arguments(
        &mut self,
        steps: &mut Vec<Step>,
        arguments: Vec<&Expr>,
    ) -> Lowered<()> {
        if let [Step::Each { arguments: bound, .. }] = &mut steps[..]
            && !arguments.is_empty()
        {
            *bound = arguments
                .into_iter()
                .map(|argument| self.scalar(argument))
                .collect::<Lowered<_>>()?;
            let value = self.value_from_item(&mut steps[0]);
            steps.extend(value);
        }
        Ok(())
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

    pub(super) fn factor<'q>(
        &mut self,
        factor: &'q TableFactor,
        keeps_order: bool,
    ) -> Lowered<Factor<'q>> {
        if let TableFactor::NestedJoin { table_with_joins, alias: None } = factor {
            let steps = self.open_from(std::slice::from_ref(table_with_joins), false)?;
            let items = self.scopes.pop().unwrap_or_default().items;
            return Ok(Factor { items, steps, arguments: Vec::new() });
        }
        let (item, steps, arguments) = self.item(factor, keeps_order)?;
        Ok(Factor { items: vec![item], steps, arguments })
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
                let (columns, steps) = match self
                    .common_table(&name)?
                    .map_or_else(|| self.sql_view(&name), |own| Ok(Some(own)))?
                {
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
            _ => unsupported("its FROM gives a name to joins in parentheses"),
        }
    }

    /// Binds a view that a migration has made. It sees nothing of the statement.
    fn sql_view(&mut self, name: &str) -> Lowered<Option<Relation>> {
        let table = self.tables.iter().find(|table| table.name == name);
        let Some((names, sql)) = table.and_then(|table| table.view.as_ref()) else {
            return Ok(None);
        };
        let ast::Statement::Query(query) = super::parse(sql)? else {
            return unsupported(format!("`{name}` is not a plain query"));
        };
        let outer = (std::mem::take(&mut self.scopes), std::mem::take(&mut self.common_tables));
        let mut relation = self.query(&query)?;
        (self.scopes, self.common_tables) = outer;
        relation
            .outputs
            .iter_mut()
            .zip(names)
            .for_each(|(output, name)| output.name = Some(name.clone()));
        Ok(Some(relation))
    }

    fn subquery_item(
        &mut self,
        relation: Relation,
        keeps_order: bool,
    ) -> Lowered<(Vec<Named>, Vec<Step>)> {
        let Relation { mut steps, outputs, .. } = relation;
        if !keeps_order && let [Step::Sort { input, .. }] = &mut steps[..] {
            if !self.is_view || !input.iter().any(Step::scans) {
                return unsupported("SQLite may ignore the ORDER BY of one of its subqueries");
            }
            steps = std::mem::take(input);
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
            columns.push(Named::maybe(name, Typed { scalar: column.into(), collation, ..typed }));
        }
        Ok((columns, steps))
    }
}
