//! Makes Estuary's change documents of a table's rows.

use std::borrow::Cow;
use std::ops::Range;

use flowc_runtime::error::{Error, Result, Warnings};
use flowc_runtime::input::live::{Link, Transaction};
use flowc_runtime::json::{self, Pointer, Types, text};
use flowc_runtime::schema::{Schema, Shape};
use flowc_runtime::semantics::publish::annotate;
use flowc_runtime::spec::task::CapturedTable;
use flowc_runtime::spec::{Collection, CollectionId};
use serde::Serialize;
use serde_json::{Value, json};

use super::tables::field_name;
use super::types::{Kind, Role};

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Cell<'r> {
    /// Not sent: a large value that has not changed, or in an old row a column outside the key.
    Absent,
    Null,
    Text(Cow<'r, str>),
}

/// A row's cells, in the order of their fields' names.
pub type Row<'r> = Vec<Cell<'r>>;

impl Cell<'_> {
    pub fn to_owned(&self) -> Cell<'static> {
        match self {
            Cell::Absent => Cell::Absent,
            Cell::Null => Cell::Null,
            Cell::Text(text) => Cell::Text(text.to_string().into()),
        }
    }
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
    tag: Option<&'t str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ts_ms: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    txid: Option<u32>,
}

#[derive(Clone)]
struct Member {
    /// Its place among the table's columns.
    index: usize,
    name: String,
    label: Vec<u8>,
    kind: Kind,
    role: Role,
}

/// Writes one table's documents, with members in the order that the readers are quickest on.
#[derive(Clone)]
pub struct Documents {
    source: CollectionId,
    table: CapturedTable,
    members: Vec<Member>,
    /// How many of the members sort before `_meta`.
    before_meta: usize,
    text: Vec<u8>,
    warnings: Warnings,
    /// True if no upstream constraint keeps a new row from having another row's key.
    pub checks_new_keys: bool,
}

impl Documents {
    /// `columns` are the table's, in its order.
    pub fn new(link: &Link, table: &CapturedTable, columns: &[(&str, Kind)]) -> Documents {
        let source = link
            .pipeline()
            .find(&table.collection)
            .expect("a capture that can run has its targets");
        let target = &link.pipeline().collections[source];
        let role = |name: &str| {
            let pointer = Pointer::of(&[name]);
            let has_format = |shape: &Shape| {
                shape.format.is_some()
                    || shape.items.as_ref().is_some_and(|items| items.format.is_some())
            };
            match target.shape().locate(&pointer) {
                _ if target.key.iter().any(|part| part.field.pointer == pointer) => Role::Key,
                Some((shape, _)) if !shape.types.overlaps(Types::STRING) => {
                    let elements = shape.properties.get("elements").map(|elements| &elements.shape);
                    Role::NoText { has_format: has_format(elements.unwrap_or(shape)) }
                }
                Some((shape, _)) if !has_format(shape) => Role::AnyText,
                _ => Role::Formatted,
            }
        };
        let member = |(index, (column, kind)): (usize, &(&str, Kind))| {
            let name = field_name(column, columns.iter().map(|(name, _)| *name));
            Member { index, label: text::label(&name), kind: kind.clone(), role: role(&name), name }
        };
        let mut members: Vec<_> = columns.iter().enumerate().map(member).collect();
        members.sort_by(|a, b| a.name.cmp(&b.name));
        let before_meta = members.partition_point(|member| member.name.as_str() < "_meta");
        let warnings = link.warnings().clone();
        Documents {
            source,
            table: table.clone(),
            members,
            before_meta,
            text: Vec::new(),
            warnings,
            checks_new_keys: false,
        }
    }

    /// The row whose columns, by their places in the table, are what `cell` gives.
    pub fn row<'r>(&self, cell: impl Fn(usize) -> Cell<'r>) -> Row<'r> {
        self.members.iter().map(|member| cell(member.index)).collect()
    }

    /// The names and the types of a row's cells.
    pub fn fields(&self) -> impl Iterator<Item = (&str, &Kind)> {
        self.members.iter().map(|member| (member.name.as_str(), &member.kind))
    }

    pub fn key<'c, 'r>(&self, row: &'c [Cell<'r>]) -> impl Iterator<Item = &'c Cell<'r>> {
        row.iter()
            .zip(&self.members)
            .filter(|(_, member)| member.role == Role::Key)
            .map(|(cell, _)| cell)
    }

    /// Whether `target` would take the document of `row`, or of its deletion.
    pub fn is_valid(
        &mut self,
        target: &Collection,
        op: u8,
        row: &[Cell],
        position: Position,
    ) -> bool {
        let document = self.write(op, row, None, position).and_then(parse);
        document.is_ok_and(|mut document| target.admit(&mut document).is_ok())
    }

    fn source(&self, Position { loc, transaction }: Position) -> Source<'_> {
        let (snapshot, (ts_ms, txid)) =
            (transaction.is_none().then_some(true), transaction.unzip());
        let CapturedTable { schema, name, forms, .. } = &self.table;
        Source { loc, schema, snapshot, table: name, tag: forms.tag.as_deref(), ts_ms, txid }
    }

    /// Appends each of `members` that `row` has, and a comma after it.
    fn write_members(&self, out: &mut Vec<u8>, members: Range<usize>, row: &[Cell]) {
        for (member, cell) in self.members[members.clone()]
            .iter()
            .zip(&row[members])
            .filter(|(_, cell)| **cell != Cell::Absent)
        {
            out.extend_from_slice(&member.label);
            out.push(b':');
            match cell {
                Cell::Text(text) => {
                    if let Some(loss) = member.kind.write(out, text, member.role, &self.table.forms)
                    {
                        self.warnings.add(format!(
                            "`{}` of `{}` {loss}",
                            member.name, self.table.collection
                        ));
                    }
                }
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
        self.write_members(&mut out, 0..self.before_meta, row);
        out.extend_from_slice(br#""_meta":{"#);
        if let Some(before) = before {
            out.extend_from_slice(br#""before":{"#);
            self.write_members(&mut out, 0..row.len(), before);
            Documents::close(&mut out);
            out.push(b',');
        }
        [br#""op":""#, &[op][..], br#"","source":"#]
            .iter()
            .for_each(|part| out.extend_from_slice(part));
        json::write(&mut out, &self.source(position));
        out.extend_from_slice(b"},");
        self.write_members(&mut out, self.before_meta..row.len(), row);
        Documents::close(&mut out);
        self.text = match &self.table.redaction {
            Some((schema, salt)) => redacted(schema, salt, &out)
                .map_err(|error| error.at(format!("`{}`", self.table.collection)))?,
            None => out,
        };
        Ok(&self.text)
    }

    pub fn insert(&mut self, to: &mut Transaction, row: &[Cell], position: Position) -> Result<()> {
        self.checks_new_keys.then(|| to.expect_new_key(self.source)).transpose()?;
        to.add(self.source, self.write(b'c', row, None, position)?)
    }

    pub fn delete(&mut self, to: &mut Transaction, old: &[Cell], position: Position) -> Result<()> {
        to.add(self.source, self.write(b'd', old, None, position)?)
    }

    /// `old` is the whole old row if `is_whole`, and else its key if that is sent.
    pub fn update(
        &mut self,
        to: &mut Transaction,
        old: Option<&[Cell]>,
        is_whole: bool,
        new: &[Cell],
        position: Position,
    ) -> Result<()> {
        let has_moved = |old: &&[Cell]| {
            self.key(old).zip(self.key(new)).any(|(old, new)| *old != Cell::Absent && old != new)
        };
        let moved_from = old.filter(has_moved);
        let absent = self.members.iter().zip(new).filter(|(_, cell)| **cell == Cell::Absent);
        let unchanged: Vec<_> = absent.map(|(member, _)| member.name.clone()).collect();
        let (source, op) = (self.source, if moved_from.is_some() { b'c' } else { b'u' });
        let before = old.filter(|_| is_whole && moved_from.is_none());

        if unchanged.is_empty() {
            return match moved_from {
                Some(old) => {
                    self.delete(to, old, position).and_then(|()| self.insert(to, new, position))
                }
                None => to.add(source, self.write(op, new, before, position)?),
            };
        }
        let deletion = moved_from
            .map(|old| self.write(b'd', old, None, position).and_then(parse))
            .transpose()?;
        (self.checks_new_keys && deletion.is_some())
            .then(|| to.expect_new_key(source))
            .transpose()?;
        to.add_partial(source, parse(self.write(op, new, before, position)?)?, unchanged, deletion)
    }

    /// What is added until [`Documents::end_table`] is all that the table holds.
    pub fn begin_table(&self, to: &mut Transaction) -> Result<()> {
        to.begin_table(self.source)
    }

    pub fn end_table(&self, to: &mut Transaction, position: Position) -> Result<()> {
        to.end_table(
            self.source,
            json!({"_meta": {"source": self.source(position)}}),
            position.transaction.is_none(),
        )
    }
}

fn parse(document: &[u8]) -> Result<Value> {
    json::parse(document)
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
