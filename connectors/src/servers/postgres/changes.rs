//! Turns the row changes of one relation of the stream into documents of one collection.

use flowc_runtime::error::Result;
use flowc_runtime::input::live::{Link, Transaction};
use flowc_runtime::json::text::lossy;
use flowc_runtime::spec::Collection;
use flowc_runtime::spec::task::CapturedTable;
use pg_walstream::{ColumnInfo, LogicalReplicationMessage as Message, TupleData};

use super::checkpoint::Seen;
use super::checks::target;
use super::documents::{Cell, Documents, Position, Row};
use super::netting::Netting;
use super::tables::{SourceTable, key_fields};
use super::types::Types;

/// A relation as the stream last described it.
pub struct Described {
    pub schema: String,
    pub name: String,
    pub is_full: bool,
    pub columns: Vec<ColumnInfo>,
}

/// How the changes of one relation go into one binding's collection.
pub struct Route {
    pub binding: usize,
    pub documents: Documents,
    /// For each column, whether an old row really has it. The others come as NULL.
    in_identity: Vec<bool>,
    has_whole_old_rows: bool,
    /// The key may be shared within a transaction, so changes go through a [`Netting`].
    pub is_netted: bool,
    /// No constraint keeps the key unique when each change is sent.
    pub may_repeat_keys: bool,
    /// A column that results depend on, and that the relation lacked at this point of the stream.
    pub lacks: Option<String>,
}

/// A row as it was, a row as it is, or both.
pub struct Change<'m> {
    old: Option<Row<'m>>,
    new: Option<Row<'m>>,
    is_update: bool,
}

impl Route {
    pub fn new(
        link: &Link,
        types: &Types,
        (binding, spec): (usize, &CapturedTable),
        (table, seen): (&SourceTable, Option<&Seen>),
        (oid, relation): (u32, &Described),
    ) -> Route {
        let columns: Vec<_> = relation
            .columns
            .iter()
            .map(|column| (&*column.name, types.kind(column.type_id)))
            .collect();
        let (documents, target) = (Documents::new(link, spec, &columns), target(link, spec));

        // The stream describes a partitioned table's own identity, but sends each partition's.
        let is_root = table.is_partitioned && oid == table.oid;
        let has_whole_old_rows =
            if is_root { table.leaves().all(|leaf| leaf.is_full) } else { relation.is_full };
        let is_in_identity = |column: &ColumnInfo| match is_root {
            true => {
                has_whole_old_rows
                    || table
                        .leaves()
                        .all(|leaf| leaf.identity.iter().any(|name| **name == *column.name))
            }
            false => has_whole_old_rows || column.is_key(),
        };
        let in_identity: Vec<_> = relation.columns.iter().map(is_in_identity).collect();

        let (key, constraints) = (key_fields(target), table.constraints_on(target));
        let is_loose =
            !key.is_empty() && !constraints.iter().any(|constraint| constraint.is_immediate);
        let is_netted = is_loose && has_whole_old_rows && table.leaves().all(|leaf| leaf.is_full);

        let had = |field: &&str| {
            table.column(field).is_some()
                && seen.is_some_and(|seen| seen.columns.contains_key(*field))
        };
        let identity =
            documents.row(|index| if in_identity[index] { Cell::Null } else { Cell::Absent });
        let place = |field: &str| documents.fields().position(|(name, _)| name == field);
        let lacks = key
            .iter()
            .copied()
            .find(|field| place(field).is_none_or(|at| identity[at] == Cell::Absent));
        let lacks = lacks.or_else(|| {
            spec.readers.keys().map(String::as_str).filter(had).find(|field| place(field).is_none())
        });
        Route {
            binding,
            in_identity,
            has_whole_old_rows,
            is_netted,
            may_repeat_keys: is_loose && (constraints.is_empty() || !is_netted),
            lacks: lacks.map(str::to_owned),
            documents,
        }
    }

    fn row<'m>(&self, tuple: &'m TupleData, is_old: bool) -> Row<'m> {
        self.documents.row(|index| {
            match tuple.columns.get(index).filter(|_| !is_old || self.in_identity[index]) {
                Some(column) if column.data_type == b'n' => Cell::Null,
                Some(column) if column.data_type != b'u' => Cell::Text(lossy(column.as_bytes())),
                _ => Cell::Absent,
            }
        })
    }

    /// The row change that `message` describes, or `None` for a truncation.
    pub fn change<'m>(&self, message: &'m Message) -> Option<Change<'m>> {
        let (old, new) = match message {
            Message::Insert { tuple, .. } => (None, Some(tuple)),
            Message::Delete { old_tuple, .. } => (Some(old_tuple), None),
            Message::Update { old_tuple, new_tuple, .. } => (old_tuple.as_ref(), Some(new_tuple)),
            _ => return None,
        };
        let (old, mut new) =
            (old.map(|old| self.row(old, true)), new.map(|new| self.row(new, false)));
        for (cell, before) in new
            .iter_mut()
            .flatten()
            .zip(old.iter().flatten())
            .filter(|(cell, _)| **cell == Cell::Absent)
        {
            *cell = before.clone();
        }
        Some(Change { old, new, is_update: matches!(message, Message::Update { .. }) })
    }

    /// Whether `target` would take the documents of `change`.
    pub fn is_valid(&mut self, target: &Collection, change: &Change, position: Position) -> bool {
        let mut rows = [(b'd', &change.old), (b'c', &change.new)].into_iter();
        rows.all(|(op, row)| {
            row.as_ref().is_none_or(|row| self.documents.is_valid(target, op, row, position))
        })
    }

    pub fn write(
        &mut self,
        change: &Change,
        to: &mut Transaction,
        position: Position,
    ) -> Result<()> {
        match (&change.old, &change.new) {
            (old, Some(new)) if change.is_update => {
                self.documents.update(to, old.as_deref(), self.has_whole_old_rows, new, position)
            }
            (_, Some(new)) => self.documents.insert(to, new, position),
            (Some(old), None) => self.documents.delete(to, old, position),
            (None, None) => Ok(()),
        }
    }
}

impl Change<'_> {
    pub fn add_to(&self, netting: &mut Netting) {
        self.old.iter().for_each(|old| netting.remove(old));
        self.new.iter().for_each(|new| netting.add(new));
    }
}
