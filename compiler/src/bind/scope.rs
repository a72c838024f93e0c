//! Resolves names.

use flowc_runtime::sql::Value;
use sqlparser::ast::{Ident, NamedWindowDefinition};

use super::window::Windowed;
use super::{Binder, Typed};
use crate::ir::{AggregateCall, ColumnSet, Function, Lowered, Scalar, unsupported};

/// What one SELECT can see.
#[derive(Default)]
pub struct Scope {
    pub items: Vec<Item>,
    /// The names of its result columns, which count only if no item has such a column.
    pub aliases: Vec<(String, Typed)>,
    /// The columns that its FROM defines.
    pub local: ColumnSet,
    /// Each aggregate call so far.
    pub aggregates: Vec<AggregateCall>,
    /// Its WINDOW clause, and the calls of window functions so far.
    pub named_windows: Vec<NamedWindowDefinition>,
    pub windows: Vec<Windowed>,
}

/// A table or a subquery of a FROM.
pub struct Item {
    pub name: Option<String>,
    pub columns: Vec<Named>,
    /// Names that SQLite resolves here, but that cannot be lowered.
    pub opaque: &'static [&'static str],
}

#[derive(Clone)]
pub struct Named {
    /// The column's name, or `None` where SQLite would name it after the expression's text.
    pub name: Option<String>,
    pub typed: Typed,
    /// True if USING has merged this column into one of an earlier item.
    pub merged: bool,
    /// The value of the unqualified name, once a right or full join has merged a later column into
    /// this one.
    pub shared: Option<Typed>,
    /// True if `*` and NATURAL joins skip this column.
    pub is_hidden: bool,
}

impl Named {
    pub fn new(name: &str, typed: Typed) -> Named {
        Named::maybe(Some(name.to_ascii_lowercase()), typed)
    }

    pub fn maybe(name: Option<String>, typed: Typed) -> Named {
        Named { name, typed, merged: false, shared: None, is_hidden: false }
    }

    pub fn unqualified(&self) -> &Typed {
        self.shared.as_ref().unwrap_or(&self.typed)
    }
}

impl Binder<'_> {
    pub(super) fn scope(&mut self) -> &mut Scope {
        self.scopes.last_mut().expect("expressions are bound within a scope")
    }

    fn lookup(&self, table: Option<&str>, name: &str) -> Lowered<Option<Typed>> {
        for scope in self.scopes.iter().rev() {
            let items = || {
                scope.items.iter().filter(|item| table.is_none() || item.name.as_deref() == table)
            };
            let mut columns = items()
                .flat_map(|item| &item.columns)
                .filter(|column| table.is_some() || !column.merged);
            if let Some(column) = columns.find(|column| column.name.as_deref() == Some(name)) {
                return Ok(Some(
                    if table.is_some() { &column.typed } else { column.unqualified() }.clone(),
                ));
            }
            if items().any(|item| item.opaque.contains(&name)) {
                return unsupported(format!("it uses the hidden column `{name}`"));
            }
            if let Some((_, typed)) =
                scope.aliases.iter().find(|(alias, _)| table.is_none() && alias == name)
            {
                return Ok(Some(typed.clone()));
            }
            let could_be_text = !name.chars().all(|c| c.is_alphabetic() || c == '_');
            if could_be_text
                && items().flat_map(|item| &item.columns).any(|column| column.name.is_none())
            {
                return unsupported(format!("`{name}` may name a column by its text"));
            }
        }
        Ok(None)
    }

    /// The truth that `TRUE` or `FALSE` stands for, unless a column has that name.
    pub(super) fn truth_literal(&self, parts: &[Ident]) -> Option<bool> {
        let [word @ Ident { quote_style: None, .. }] = parts else { return None };
        let name = word.value.to_ascii_lowercase();
        name.parse().ok().filter(|_| matches!(self.lookup(None, &name), Ok(None)))
    }

    pub(super) fn identifier(&self, parts: &[Ident]) -> Lowered<Typed> {
        let names: Vec<_> = parts.iter().map(|part| part.value.to_ascii_lowercase()).collect();
        let found = match (&names[..], parts[0].quote_style) {
            ([name], None)
                if matches!(
                    name.as_str(),
                    "current_date" | "current_time" | "current_timestamp"
                ) =>
            {
                return self.volatile_call(name, Vec::new()).map(Typed::from);
            }
            ([name], _) => self.lookup(None, name)?,
            ([table, name], _) => self.lookup(Some(table), name)?,
            _ => None,
        };
        match (found, self.truth_literal(parts), parts) {
            (Some(typed), ..) => Ok(typed),
            (_, Some(truth), _) => Ok(Scalar::integer(truth.into()).into()),
            (_, _, [word @ Ident { quote_style: Some('"'), .. }]) => {
                Ok(Scalar::from(Value::Text(word.value.as_bytes())).into())
            }
            _ => unsupported(format!("`{}` is not a plain column", names.join("."))),
        }
    }

    /// Binds a call such as `random()`. It would reveal how often SQLite evaluates a subquery,
    /// which depends on SQLite's plan.
    pub(super) fn volatile_call(&self, name: &str, arguments: Vec<Scalar>) -> Lowered<Scalar> {
        if self.depth > 1 && name.starts_with("random") {
            return unsupported(format!("it calls `{name}` within a subquery"));
        }
        Ok(Scalar::Call(Function::Volatile(name.to_owned()), arguments))
    }
}
