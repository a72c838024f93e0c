//! Replaces each table's documents by its live rows.
//!
//! A row stands where the document that created it stood, so every arrival keeps its order.

use std::collections::BTreeMap;
use std::io;

use serde::{Deserialize, Serialize};

use super::block::{BlockReader, BlockWriter, Mark, Record, collection_of, document_of};
use super::rows::LiveRows;
use crate::error::Error;
use crate::json::{Pointer, Types, text};
use crate::schema::{Shape, Strategy};
use crate::spec::{Collection, Kind, Pipeline};

/// The rules by which a table's documents were folded. They cannot be unfolded for others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Folding {
    key: Vec<String>,
    /// The strategies at each location, but for the default.
    reductions: BTreeMap<String, Vec<String>>,
}

pub struct Compacted {
    pub through: u64,
    pub blocks: Vec<Vec<u8>>,
    pub foldings: BTreeMap<String, Folding>,
}

fn each_location(shape: &Shape, at: &Pointer, visit: &mut impl FnMut(&Pointer, &Shape)) {
    visit(at, shape);
    let properties =
        shape.properties.iter().map(|(name, property)| (name.clone(), &property.shape));
    let tuple = shape.tuple.iter().enumerate().map(|(index, item)| (index.to_string(), item));
    let others = shape.items.iter().chain(&shape.additional).map(|other| ("*".into(), &**other));
    properties
        .chain(tuple)
        .chain(others)
        .for_each(|(token, child)| each_location(child, &at.child(token), visit));
}

impl Folding {
    /// Fails with the reason why `source` needs every document.
    fn of(source: &Collection) -> Result<Folding, &'static str> {
        if source.kind == Kind::Log {
            return Err("reads it as a log");
        } else if source.keeps_history {
            return Err("needs its history");
        }
        let (mut reductions, mut rounds) = (BTreeMap::new(), false);
        each_location(&Shape::infer(&source.read_schema), &Pointer::default(), &mut |at, shape| {
            let strategies = shape.strategies.iter().filter(|each| **each != Strategy::REPLACE);
            let mut names: Vec<_> = strategies.map(describe).collect();
            names.sort();
            reductions.extend((!names.is_empty()).then(|| (at.to_string(), names)));
            rounds |= shape.strategies.contains(&Strategy::Sum {})
                && shape.types.overlaps(Types::FRACTION);
        });
        let key = source.key.iter().map(|part| part.field.pointer.to_string()).collect();
        if rounds { Err("sums fractions in it") } else { Ok(Folding { key, reductions }) }
    }

    /// Fails unless rows that were folded by these rules can stand for the documents of `source`.
    pub fn serves(&self, source: &Collection) -> Result<(), Error> {
        let obstacle = match Folding::of(source) {
            Ok(wanted) if wanted == *self => return Ok(()),
            Ok(wanted) if wanted.key != self.key => "gives it another key",
            Ok(_) => "reduces it differently",
            Err(obstacle) => obstacle,
        };
        Err(Error::new(format!(
            "the state has only the live rows of `{}`, but the catalog now {obstacle}",
            source.name
        ))
        .hint(
            "the state has not been changed; undo that edit, or start again with an empty --state",
        ))
    }
}

/// This is stored, so it must not follow how a strategy is shown or serialized.
fn describe(strategy: &Strategy) -> String {
    let (name, key, deletes) = match strategy {
        Strategy::Append {} => ("append", None, false),
        Strategy::FirstWriteWins {} => ("firstWriteWins", None, false),
        Strategy::JsonSchemaMerge {} => ("jsonSchemaMerge", None, false),
        Strategy::LastWriteWins { delete, .. } => ("lastWriteWins", None, *delete),
        Strategy::Maximize { key } => ("maximize", Some(key), false),
        Strategy::Merge { key, delete } => ("merge", Some(key), *delete),
        Strategy::Minimize { key } => ("minimize", Some(key), false),
        Strategy::Set { key } => ("set", Some(key), false),
        Strategy::Sum {} => ("sum", None, false),
    };
    let key: String =
        key.iter().flat_map(|key| &key.0).map(|pointer| format!(" {pointer}")).collect();
    format!("{name}{key}{}", if deletes { " delete" } else { "" })
}

fn each_record(
    blocks: &[Vec<u8>],
    mut visit: impl FnMut(u64, Record) -> io::Result<()>,
) -> io::Result<()> {
    let mut number = 0;
    for block in blocks {
        let mut reader = BlockReader::new(block)?;
        while let Some(record) = reader.next()? {
            visit(number, record)?;
            number += 1;
        }
    }
    Ok(())
}

/// Compacts `blocks`, which hold the commits up to `through`.
pub fn compact(pipeline: &Pipeline, blocks: &[Vec<u8>], through: u64) -> io::Result<Compacted> {
    let sources = pipeline.collections.iter().filter(|each| each.derivation.is_none());
    let mut tables: BTreeMap<_, _> = sources
        .filter_map(|table| {
            Some((table.name.clone(), (table, Folding::of(table).ok()?, LiveRows::default())))
        })
        .collect();
    each_record(blocks, |number, record| {
        if let Record::Document(line, stamp) = record
            && let Some((table, _, rows)) =
                collection_of(line).and_then(|name| tables.get_mut(&name))
        {
            rows.apply(table, document_of(line), number, stamp);
        }
        Ok(())
    })?;

    let (mut foldings, mut kept) = (BTreeMap::new(), foldhash::HashMap::default());
    for (name, (_, folding, rows)) in tables.into_iter().filter(|(_, (.., rows))| !rows.is_inexact)
    {
        let (documents, rows) = (rows.documents, rows.into_rows());
        if rows.len() < documents {
            kept.extend(rows.into_iter().map(|row| (row.created_by, row)));
            foldings.insert(name, folding);
        }
    }

    let (mut writer, mut compacted) = (BlockWriter::default(), Vec::new());
    let mut marks = Marks { keeps_empty: pipeline.counts_commits, ..Marks::default() };
    each_record(blocks, |number, record| {
        match record {
            Record::Mark(mark) => marks.end(mark, &mut writer),
            Record::Document(line, stamp) => {
                match collection_of(line).filter(|name| foldings.contains_key(name)) {
                    None => marks.before_document(&mut writer).add(&[line], stamp),
                    Some(name) => {
                        if let Some(row) = kept.remove(&number) {
                            marks.before_document(&mut writer).add(
                                &[b"[", &text::label(&name), b",", &row.document, b"]"],
                                row.stamp,
                            );
                        }
                    }
                }
            }
        }
        compacted.extend(writer.is_full().then(|| writer.finish()).transpose()?);
        Ok(())
    })?;
    marks.before_document(&mut writer);
    compacted.extend((!writer.is_empty()).then(|| writer.finish()).transpose()?);
    Ok(Compacted { through, blocks: compacted, foldings })
}

/// Makes one of a run of commits that have no documents.
#[derive(Default)]
struct Marks {
    keeps_empty: bool,
    has_documents: bool,
    held: Option<Mark>,
}

impl Marks {
    fn end(&mut self, mark: Mark, writer: &mut BlockWriter) {
        if std::mem::take(&mut self.has_documents) || self.keeps_empty {
            writer.add_record(&Record::Mark(mark));
        } else {
            self.held =
                Some(Mark { now: mark.now.max(self.held.and_then(|held| held.now)), ..mark });
        }
    }

    fn before_document<'w>(&mut self, writer: &'w mut BlockWriter) -> &'w mut BlockWriter {
        self.held.take().into_iter().for_each(|mark| writer.add_record(&Record::Mark(mark)));
        self.has_documents = true;
        writer
    }
}
