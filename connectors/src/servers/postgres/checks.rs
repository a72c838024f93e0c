//! Finds what would keep a collection from staying equal to its table.

use flowc_runtime::error::{Error, Result};
use flowc_runtime::input::live::Link;
use flowc_runtime::spec::Collection;
use flowc_runtime::spec::task::{CapturedTable, Dependence};

use super::checkpoint::Seen;
use super::quote;
use super::tables::{Relation, SourceTable, key_fields};

pub fn target<'l>(link: &'l Link, binding: &CapturedTable) -> &'l Collection {
    let pipeline = link.pipeline();
    &pipeline.collections
        [pipeline.find(&binding.collection).expect("a capture that can run has its targets")]
}

/// The statement that gives each of `relations` a replica identity.
pub fn make_identity_full<'r>(relations: impl IntoIterator<Item = &'r Relation>) -> String {
    let statement =
        |relation: &Relation| format!("ALTER TABLE {} REPLICA IDENTITY FULL", relation.path());
    relations.into_iter().map(statement).collect::<Vec<_>>().join("; ")
}

/// Fails unless the stream can keep the binding's collection equal to `table`, which was last `seen` so.
pub fn check(
    link: &Link,
    user: &str,
    binding: &CapturedTable,
    table: &SourceTable,
    seen: Option<&Seen>,
) -> Result<()> {
    let (path, user, target) = (table.path(), quote(user), target(link, binding));
    if !table.is_readable {
        let schema = quote(&table.schema);
        return Err(Error::new(format!("{user} may not read {path}")).hint(format!(
            "run `GRANT USAGE ON SCHEMA {schema} TO {user}; GRANT SELECT ON {path} TO {user}`"
        )));
    }
    if let Some(path) = table.leaves().find(|leaf| !leaf.is_logged).map(Relation::path) {
        return Err(Error::new(format!(
            "{path} is unlogged or foreign, so its changes cannot be followed"
        ))
        .hint(format!("run `ALTER TABLE {path} SET LOGGED`")));
    }
    key_fields(target).into_iter().try_for_each(|field| check_key_field(target, table, field))?;
    check_read_columns(link, binding, table, seen)?;

    for name in
        table.generated.iter().filter(|name| !target.read_schema.child_nodes(&[0], name).is_empty())
    {
        link.warnings()
            .add(format!("`{name}` of {path} is a generated column, which cannot be captured"));
    }
    meta_column_note(table).into_iter().for_each(|note| link.warnings().add(note));
    Ok(())
}

pub fn meta_column_note(table: &SourceTable) -> Option<String> {
    let column = table.columns.iter().find(|column| column.name == "_meta")?;
    let field = table.field_name(&column.name);
    Some(format!(
        "the column `_meta` of {} is captured as `{field}`, since `_meta` describes the change",
        table.path()
    ))
}

fn check_key_field(target: &Collection, table: &SourceTable, field: &str) -> Result<()> {
    let (path, collection) = (table.path(), &target.name);
    let Some(column) = table.column(field) else {
        return Err(Error::new(format!(
            "{path} has no column `{field}`, which is in the key of `{collection}`"
        ))
        .hint("write the collection again with `flowc discover`"));
    };
    let lacking: Vec<_> =
        table.leaves().filter(|leaf| !leaf.identity.contains(&column.name)).collect();
    let Some(first) = lacking.first() else { return Ok(()) };
    let message = format!(
        "a deletion from {} would not give `{field}`, which is in the key of `{collection}`",
        first.path()
    );
    let statement = make_identity_full(lacking);
    Err(Error::new(message).hint(format!(
        "key the collection on a primary key that is not deferrable, or run `{statement}`"
    )))
}

/// A column that has gone reads as NULL, which would quietly change or empty the results.
fn check_read_columns(
    link: &Link,
    binding: &CapturedTable,
    table: &SourceTable,
    seen: Option<&Seen>,
) -> Result<()> {
    let is_gone =
        |field: &String| table.column(field).is_none() && !table.generated.contains(field);
    for (field, reader) in binding.readers.iter().filter(|(field, _)| is_gone(field)) {
        let number = seen.and_then(|seen| seen.columns.get(field));
        let is_same_table = seen.is_some_and(|seen| seen.oid == table.oid);
        let renamed =
            table.columns.iter().find(|column| is_same_table && Some(&column.number) == number);
        let cause = renamed
            .map_or(String::new(), |column| format!("; it has been renamed to `{}`", column.name));
        let message = format!(
            "{} has no column `{field}`, which `{}` reads{cause}",
            table.path(),
            reader.name
        );
        let stops = match reader.dependence {
            Dependence::Required => true,
            Dependence::Used => number.is_some(),
            Dependence::Copied => renamed.is_some(),
        };
        if stops {
            return Err(Error::new(message).hint(
                "nothing has been published without it: put the column back, or write the \
                 collection again with `flowc discover` and mend the lambdas that name it; \
                 then run the same command again",
            ));
        }
        link.warnings().add(format!("{message}; it is null in every row"));
    }
    Ok(())
}
