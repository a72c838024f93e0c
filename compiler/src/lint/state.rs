//! Lints for a derivation's tables: shards that do not share them, and rows that never go.

use std::collections::BTreeSet;

use super::fields::Fields;
use super::{Use, field_of};
use crate::catalog::{Table, TransformDefinition};
use crate::diagnostic::Diagnostic;
use crate::ir::{Comparison, Function, Present, Scalar, Step, Write};

pub fn find(tables: &[Table], uses: &[Use], fields: &Fields) -> Vec<Diagnostic> {
    let (mut warnings, mut mixed) = (Vec::<Diagnostic>::new(), None);
    // A shuffle key may come back from a table that its transform has put it in.
    let stores_key = |transform: &TransformDefinition, value: &Scalar| {
        let own = uses.iter().filter(|each| std::ptr::eq(each.transform, transform));
        let mut writes = own.filter_map(|each| each.bound.as_ref()?.write.as_ref());
        fields.place_of(value).is_some_and(|(table, at)| {
            writes.any(|write| {
                write.table == table
                    && write.insert.as_ref().is_some_and(|row| is_shuffle_key(transform, &row[at]))
            })
        })
    };
    for (number, table) in tables.iter().enumerate() {
        let writes = |each: &&Use| each.written.access.writes.contains(&table.name);
        let touches = |each: &&Use| writes(each) || each.written.access.reads.contains(&table.name);
        let (writers, users): (Vec<_>, Vec<_>) =
            (uses.iter().filter(writes).collect(), uses.iter().filter(touches).collect());
        if writers.is_empty() {
            continue;
        }
        for any in users
            .iter()
            .filter_map(|each| Some((each.transform, each.transform.any_shuffle.as_ref()?)))
        {
            if warnings.iter().all(|warning| warning.span.as_ref() != Some(any.1)) {
                let message = format!(
                    "`{}` uses the state in `{}`, but has `shuffle: any`",
                    any.0.name, table.name
                );
                warnings.push(Diagnostic::warning(message).at(any.1).help(
                    "flowc runs it as one shard, but each of Estuary's has tables of its own: \
                     shuffle on the field that rows are found by",
                ));
            }
        }
        mixed = mixed.or_else(|| mixed_shuffles(number, table, &users, &stores_key));
        warnings.extend(growth(table, &writers));
    }
    warnings.into_iter().chain(mixed).collect()
}

fn shuffle_key(transform: &TransformDefinition) -> Vec<String> {
    transform.shuffle.iter().map(|(pointer, _)| pointer.to_string()).collect()
}

fn is_shuffle_key(transform: &TransformDefinition, value: &Scalar) -> bool {
    field_of(value).is_some_and(|field| shuffle_key(transform).contains(&field.pointer))
}

/// Whether a value is a column in which a transform has stored its shuffle key.
type StoresKey<'t> = &'t dyn Fn(&TransformDefinition, &Scalar) -> bool;

/// The columns of the table in which a transform writes or looks for its shuffle key.
fn shuffled_columns(
    table: usize,
    statements: &[&Use],
    stores_key: StoresKey,
) -> Option<BTreeSet<usize>> {
    let mut found = BTreeSet::new();
    for statement in statements {
        let is_key = |value: &Scalar| {
            is_shuffle_key(statement.transform, value) || stores_key(statement.transform, value)
        };
        let write = statement.bound.as_ref()?.write.as_ref().filter(|write| write.table == table);
        let inserted = write.iter().flat_map(|write| write.insert.iter().flatten().enumerate());
        found.extend(inserted.filter(|(_, value)| is_key(value)).map(|(column, _)| column));

        let (mut scans, mut compared) =
            (Vec::from_iter(write.map(|write| write.old.clone())), Vec::new());
        for query in statement.queries() {
            let mut on_step = |step: &Step| match step {
                Step::Scan { table: scanned, columns } if *scanned == table => {
                    scans.push(columns.clone())
                }
                _ => {}
            };
            query.walk(&mut on_step, &mut |scalar| {
                if let Scalar::Call(Function::Compare(Comparison::Equal | Comparison::Is, _), sides) = scalar
                    && sides.iter().any(is_key)
                {
                    compared.extend(sides.iter().filter_map(Scalar::column));
                }
            });
        }
        let columns = scans.iter().flat_map(|columns| columns.iter().enumerate());
        found.extend(
            columns.filter(|(_, column)| compared.contains(column)).map(|(place, _)| place),
        );
    }
    Some(found)
}

/// Two transforms may shuffle on different fields, so long as those stand for the same column.
fn mixed_shuffles(
    number: usize,
    table: &Table,
    users: &[&Use],
    stores_key: StoresKey,
) -> Option<Diagnostic> {
    let by_transform = users.chunk_by(|a, b| std::ptr::eq(a.transform, b.transform));
    let keyed = by_transform.filter(|statements| !statements[0].transform.shuffle.is_empty());
    let keyed: Vec<_> = keyed
        .filter_map(|statements| {
            Some((statements[0].transform, shuffled_columns(number, statements, stores_key)?))
        })
        .collect();
    let mut pairs = keyed
        .iter()
        .enumerate()
        .flat_map(|(at, later)| keyed[..at].iter().map(move |earlier| (earlier, later)));
    let ((first, _), (second, _)) = pairs.find(|((a, of_a), (b, of_b))| {
        let may_agree = shuffle_key(a) == shuffle_key(b) && (of_a.is_empty() || of_b.is_empty());
        of_a.is_disjoint(of_b) && !may_agree
    })?;
    let [first_key, second_key] =
        [first, second].map(|transform| shuffle_key(transform).join(", "));
    let message = format!(
        "`{}` and `{}` share the state in `{}`, but have different shuffle keys, `{first_key}` and `{second_key}`",
        first.name, second.name, table.name
    );
    Some(Diagnostic::warning(message).at(&second.shuffle[0].1).help(
        "flowc runs it as one shard; on Estuary it is right only until it is split, unless both \
         shuffle on the same value",
    ))
}

fn growth(table: &Table, writers: &[&Use]) -> Option<Diagnostic> {
    let writes = writers.iter().map(|each| Some((*each, each.bound.as_ref()?.write.as_ref()?)));
    let writes: Vec<_> = writes.collect::<Option<_>>().filter(|_| !table.entangled)?;
    if writes.iter().any(|(_, write)| matches!(write.present, Present::Delete { .. })) {
        return None;
    }
    let is_updated = writes.iter().any(|(_, write)| matches!(write.present, Present::Set { .. }));
    let (statement, _) = writes
        .iter()
        .find(|(statement, write)| adds_for_each_document(table, statement, write, is_updated))?;
    let message = format!(
        "the state in `{}` only grows: this adds to it, and nothing deletes from it",
        table.name
    );
    Some(
        Diagnostic::warning(message)
            .at(&statement.written.span)
            .help("if old rows can go, delete them in a transform with a `readDelay`"),
    )
}

/// A row that is overwritten stands for one thing, such as an account, however often it changes.
fn adds_for_each_document(table: &Table, statement: &Use, write: &Write, is_updated: bool) -> bool {
    let appends_to_array = statement.written.sql.contains("[#]");
    let Some(inserted) = &write.insert else { return appends_to_array };
    let holds_source_key = |columns: &Vec<usize>| {
        let fields: Vec<_> =
            columns.iter().filter_map(|at| Some(&field_of(&inserted[*at])?.pointer)).collect();
        let key = &statement.source.key;
        !key.is_empty() && key.iter().all(|part| fields.contains(&&part.field.pointer.to_string()))
    };
    let is_keyed_by_event =
        !statement.reading.reads_rows && table.keys.iter().all(holds_source_key);
    let is_seeded = table
        .keys
        .iter()
        .any(|key| key.iter().all(|at| matches!(inserted[*at], Scalar::Literal(_))));
    let is_overwritten = !table.keys.is_empty() && is_updated && write.present != Present::Fail;
    appends_to_array || !is_seeded && (is_keyed_by_event || !is_overwritten)
}
