//! Turns a change into the text of each column.

use std::borrow::Cow;

use super::changes::Change;
use crate::error::{Error, Result, excerpt};
use crate::json::{self, Pointer, text};
use crate::semantics::clock::{self, Clock};
use crate::spec::Collection;
use crate::spec::task::{Column, ColumnKind, Content, DestinationTable};

/// The earliest date that every destination can store.
pub(super) const FIRST_DAY: &str = "0001-01-01";

pub struct Row<'c> {
    /// One cell for each column. A boolean is `true` or `false`, and a time is RFC 3339.
    pub cells: Vec<Option<Cow<'c, str>>>,
    /// True if the row is to be deleted, and so has only its key. Never true in a delta table.
    pub is_gone: bool,
}

impl Row<'_> {
    /// The cells of the key columns.
    pub fn key<'r>(&'r self, table: &'r DestinationTable) -> impl Iterator<Item = Option<&'r str>> {
        self.cells
            .iter()
            .zip(&table.columns)
            .filter(|(_, column)| column.is_key)
            .map(|(cell, _)| cell.as_deref())
    }
}

/// `version` is also a time, in microseconds.
pub fn row<'c>(
    table: &DestinationTable,
    feed: &Collection,
    change: Change<'c>,
    version: u64,
) -> Result<Row<'c>> {
    let key_document = change.document.is_none().then(|| feed.key_document(change.key));
    let cell = |column: &Column| -> Option<Cow<'c, str>> {
        match (&column.content, change.document) {
            (Content::Operation, None) => Some("d".into()),
            (Content::Operation, Some(_)) => Some(if change.existed { "u" } else { "c" }.into()),
            (Content::Version, _) => Some(version.to_string().into()),
            (Content::PublishedAt, document) => {
                let uuid = document.and_then(|document| {
                    text::member(text::member(document, b"\"_meta\"")?, b"\"uuid\"")
                });
                let time = uuid.and_then(|uuid| clock::of_uuid(uuid.get(1..uuid.len() - 1)?));
                Some(clock::to_rfc3339(time.unwrap_or(version as Clock * 10)).into())
            }
            (Content::Field(_), None) if !column.is_key => None,
            (Content::Field(field), document) => {
                let owned =
                    |value: &[u8]| Some(Cow::Owned(convert(column.kind, value)?.into_owned()));
                let found = match document {
                    Some(document) => {
                        locate(&field.pointer, document).map(|value| convert(column.kind, value))
                    }
                    None => locate(&field.pointer, key_document.as_deref()?).map(owned),
                };
                found.unwrap_or_else(|| owned(&json::to_text(field.default.as_ref()?)))
            }
        }
    };
    let cells: Vec<_> = table.columns.iter().map(cell).collect();
    for (column, cell) in table.columns.iter().zip(&cells) {
        let (reason, hint) = match cell {
            None if column.is_key && !column.is_nullable => (
                "it is a key, but has no value",
                "give the field a `default`, and leave it out rather than null",
            ),
            Some(number)
                if column.kind == ColumnKind::Integer && number.parse::<i64>().is_err() =>
            {
                (
                    "its value does not fit in 64 bits",
                    "give the field a `maximum` or a `minimum` beyond that, to get a wider column",
                )
            }
            _ => continue,
        };
        let key = excerpt(String::from_utf8_lossy(change.key));
        return Err(Error::new(format!(
            "table `{}`, key {key}, column `{}`: {reason}",
            table.name, column.name
        ))
        .hint(hint));
    }
    Ok(Row { cells, is_gone: change.document.is_none() && !table.is_delta })
}

fn locate<'d>(pointer: &Pointer, document: &'d [u8]) -> Option<&'d [u8]> {
    pointer.0.iter().try_fold(document, |value, token| Pointer::step(value, token))
}

/// The text of a cell that holds the canonical JSON `value`.
pub(super) fn convert(kind: ColumnKind, value: &[u8]) -> Option<Cow<'_, str>> {
    let text = match value[0] {
        b'n' => return None,
        b'"' if !matches!(kind, ColumnKind::Json | ColumnKind::Jsonb) => {
            match text::unescape(value)? {
                Cow::Borrowed(plain) => text::lossy(plain),
                Cow::Owned(plain) => String::from_utf8_lossy(&plain).into_owned().into(),
            }
        }
        _ => text::lossy(value),
    };
    Some(match kind {
        // `1.0`, `1e3` and `"1_000"` are integers to a schema, but not to every database.
        ColumnKind::Integer | ColumnKind::WideInteger if text.contains(['.', 'e', 'E', '_']) => {
            text.parse::<bigdecimal::BigDecimal>()
                .map_or(text, |number| number.with_scale(0).to_plain_string().into())
        }
        ColumnKind::Decimal if text.contains('_') => text.replace('_', "").into(),
        // No destination has a year 0, which is how a capture gives minus infinity.
        ColumnKind::Date if text.starts_with("0000") => FIRST_DAY.into(),
        ColumnKind::DateTime if text.starts_with("0000") => format!("{FIRST_DAY}T00:00:00Z").into(),
        _ => text,
    })
}
