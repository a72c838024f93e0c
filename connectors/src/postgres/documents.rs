//! Makes Estuary's change documents of a table's rows.

use std::borrow::Cow;

use flowc_runtime::error::{Error, Result};
use flowc_runtime::json::{self, text};
use flowc_runtime::live::Transaction;
use flowc_runtime::publish::annotate;
use flowc_runtime::schema::Schema;
use flowc_runtime::spec::task::CapturedTable;
use flowc_runtime::spec::{CollectionId, Pipeline};
use serde::Serialize;
use serde_json::{Value, json};

use super::types::Kind;

#[derive(Clone, PartialEq)]
pub enum Cell<'r> {
    /// Not sent: a large value that has not changed, or in an old row a column outside the key.
    Absent,
    Null,
    Text(Cow<'r, str>),
}

/// Where in the log a change is from.
#[derive(Clone, Copy, Default)]
pub struct Position {
    /// Sorts documents into their order, and differs for each of a table's.
    pub loc: [i64; 3],
    /// The commit time in milliseconds and the transaction's number, unless it is a snapshot.
    pub transaction: Option<(i64, u32)>,
}

#[derive(Serialize)]
struct Source<'t> {
    loc: [i64; 3],
    schema: &'t str,
    #[serde(skip_serializing_if = "Option::is_none")]
    snapshot: Option<bool>,
    table: &'t str,
    #[serde(skip_serializing_if = "Option::is_none")]
    ts_ms: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    txid: Option<u32>,
}

struct Member {
    /// Its place in a row.
    index: usize,
    name: String,
    label: Vec<u8>,
    kind: Kind,
    is_key: bool,
}

/// Writes one table's documents, with members in the order that the readers are quickest on.
pub struct Documents {
    source: CollectionId,
    table: CapturedTable,
    members: Vec<Member>,
    /// How many of them sort before `_meta`.
    before_meta: usize,
    text: Vec<u8>,
}

impl Documents {
    pub fn new(
        pipeline: &Pipeline,
        table: &CapturedTable,
        columns: impl Iterator<Item = (String, Kind)>,
    ) -> Documents {
        let source =
            pipeline.find(&table.collection).expect("a capture that can run has its targets");
        let is_key = |name: &str| {
            pipeline.collections[source].key.iter().any(|part| part.field.pointer.is(&[name]))
        };
        let member = |(index, (name, kind)): (usize, (String, Kind))| Member {
            index,
            label: text::label(&name),
            kind,
            is_key: is_key(&name),
            name,
        };
        let mut members: Vec<_> =
            columns.enumerate().map(member).filter(|member| member.name != "_meta").collect();
        members.sort_by(|a, b| a.name.cmp(&b.name));
        let before_meta = members.partition_point(|member| member.name.as_str() < "_meta");
        Documents { source, table: table.clone(), members, before_meta, text: Vec::new() }
    }

    fn source(&self, Position { loc, transaction }: Position) -> Source<'_> {
        let (snapshot, (ts_ms, txid)) =
            (transaction.is_none().then_some(true), transaction.unzip());
        Source { loc, schema: &self.table.schema, snapshot, table: &self.table.name, ts_ms, txid }
    }

    /// Appends each member that `row` has, and a comma after it.
    fn write_members(out: &mut Vec<u8>, members: &[Member], row: &[Cell]) {
        for member in members {
            let Some(cell) = row.get(member.index).filter(|cell| **cell != Cell::Absent) else {
                continue;
            };
            out.extend_from_slice(&member.label);
            out.push(b':');
            match cell {
                Cell::Text(text) => member.kind.write(out, text, member.is_key),
                _ => out.extend_from_slice(b"null"),
            }
            out.push(b',');
        }
    }

    fn close(out: &mut Vec<u8>) {
        out.pop_if(|last| *last == b',');
        out.push(b'}');
    }

    fn write(
        &mut self,
        op: u8,
        row: &[Cell],
        before: Option<&[Cell]>,
        position: Position,
    ) -> Result<&[u8]> {
        let mut out = std::mem::take(&mut self.text);
        out.clear();
        out.push(b'{');
        Documents::write_members(&mut out, &self.members[..self.before_meta], row);
        out.extend_from_slice(br#""_meta":{"#);
        if let Some(before) = before {
            out.extend_from_slice(br#""before":{"#);
            Documents::write_members(&mut out, &self.members, before);
            Documents::close(&mut out);
            out.push(b',');
        }
        [br#""op":""#, &[op][..], br#"","source":"#]
            .iter()
            .for_each(|part| out.extend_from_slice(part));
        json::write(&mut out, &self.source(position));
        out.extend_from_slice(b"},");
        Documents::write_members(&mut out, &self.members[self.before_meta..], row);
        Documents::close(&mut out);
        self.text = match &self.table.redaction {
            Some((schema, salt)) => redacted(schema, salt, &out)
                .map_err(|error| error.at(format!("`{}`", self.table.collection)))?,
            None => out,
        };
        Ok(&self.text)
    }

    pub fn insert(&mut self, to: &mut Transaction, row: &[Cell], position: Position) -> Result<()> {
        to.add(self.source, self.write(b'c', row, None, position)?)
    }

    pub fn delete(&mut self, to: &mut Transaction, old: &[Cell], position: Position) -> Result<()> {
        to.add(self.source, self.write(b'd', old, None, position)?)
    }

    /// `old` is the whole old row if `is_whole`, and else its key if that is sent.
    pub fn update<'r>(
        &mut self,
        to: &mut Transaction,
        old: Option<&[Cell<'r>]>,
        is_whole: bool,
        mut new: Vec<Cell<'r>>,
        position: Position,
    ) -> Result<()> {
        for (cell, before) in
            new.iter_mut().zip(old.unwrap_or_default()).filter(|(cell, _)| **cell == Cell::Absent)
        {
            *cell = before.clone();
        }
        let has_moved = |old: &&[Cell]| {
            self.members.iter().any(|member| {
                member.is_key
                    && old[member.index] != Cell::Absent
                    && old[member.index] != new[member.index]
            })
        };
        let moved_from = old.filter(has_moved);
        let unchanged: Vec<_> = self
            .members
            .iter()
            .filter(|member| new[member.index] == Cell::Absent)
            .map(|member| member.name.clone())
            .collect();
        let (source, op) = (self.source, if moved_from.is_some() { b'c' } else { b'u' });
        let before = old.filter(|_| is_whole && moved_from.is_none());
        if unchanged.is_empty() {
            moved_from.map(|old| self.delete(to, old, position)).transpose()?;
            return to.add(source, self.write(op, &new, before, position)?);
        }
        let deletion = moved_from
            .map(|old| self.write(b'd', old, None, position).and_then(parse))
            .transpose()?;
        to.add_partial(source, parse(self.write(op, &new, before, position)?)?, unchanged, deletion)
    }

    /// What is added until [`Documents::end_table`] is all that the table holds.
    pub fn begin_table(&self, to: &mut Transaction) -> Result<()> {
        to.begin_table(self.source)
    }

    pub fn end_table(&self, to: &mut Transaction, position: Position) -> Result<()> {
        to.end_table(self.source, json!({"_meta": {"source": self.source(position)}}))
    }
}

fn parse(document: &[u8]) -> Result<Value> {
    serde_json::from_slice(document)
        .map_err(|cause| Error::new(format!("cannot read a captured row: {cause}")))
}

/// What cannot be validated cannot be redacted, and so must not even reach `--rejects`.
fn redacted(schema: &Schema, salt: &[u8], document: &[u8]) -> Result<Vec<u8>> {
    let document = parse(document)?;
    let annotations = annotate(schema, &document).map_err(|violation| {
        Error::new(format!("a row is invalid at `{}`, and so cannot be redacted", violation.at))
            .hint("change the schema to take it")
    })?;
    Ok(json::to_text(&annotations.redact(&document, salt).unwrap_or_default()))
}
