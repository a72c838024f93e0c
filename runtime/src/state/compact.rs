//! Replaces each table's documents by its live rows.
//!
//! A row stands where the document that created it stood, so every arrival keeps its order.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::block::{BlockWriter, Mark, Record, collection_of};
use super::fold::Fold;
use super::rows::LiveRow;
use super::{Bytes, PageFile, SortedLine, Sorter, State};
use crate::error::{Error, Result};
use crate::json::{Pointer, Types, text};
use crate::run::Run;
use crate::schema::{Shape, Strategy};
use crate::spec::{Collection, Kind};

/// The rules by which a table's documents were folded. They cannot be unfolded for others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Folding {
    key: Vec<String>,
    /// The strategies at each location, but for the default.
    reductions: BTreeMap<String, Vec<String>>,
}

pub struct Compacted {
    pub through: u64,
    /// The compacted blocks, one on each page.
    pub file: Arc<PageFile>,
    pub blocks: usize,
    pub foldings: BTreeMap<String, Folding>,
}

impl Compacted {
    fn add(&mut self, writer: &mut BlockWriter) -> Result<()> {
        let written =
            writer.finish().and_then(|block| self.file.append([(self.blocks, Bytes::from(block))]));
        self.blocks += 1;
        written.map_err(|cause| self.file.folder.cannot_write(&cause))
    }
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
    /// The rules for folding `source`, or the reason why it needs every document.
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

/// Shows `visit` each record of the commits up to `through`, with its number.
fn each_record(
    state: &State,
    through: u64,
    mut visit: impl FnMut(u64, Record) -> Result<()>,
) -> Result<()> {
    let mut numbers = 0..;
    state.each_record(through, |record| visit(numbers.next().unwrap_or(u64::MAX), record))
}

/// The live rows of the tables that can be folded, each under the number of the document that created
/// it, and the rules of those tables that lose documents by that.
fn fold_tables(
    run: &Run,
    state: &State,
    through: u64,
) -> Result<(Sorter, BTreeMap<String, Folding>)> {
    let (pipeline, sorter) = (&*run.pipeline, || Sorter::new(&run.memory, &run.folder));
    let sources =
        pipeline.collections.iter().enumerate().filter(|(_, each)| each.derivation.is_none());
    let mut tables: BTreeMap<_, _> = sources
        .filter_map(|(id, table)| Some((table.name.clone(), (id, Folding::of(table).ok()?))))
        .collect();
    let (mut fold, mut rows) = (Fold::new(pipeline, sorter()), sorter());
    each_record(state, through, |number, record| {
        let Record::Document(line, stamp, _) = record else { return Ok(()) };
        let table = collection_of(line).and_then(|name| tables.get(&name));
        table.map_or(Ok(()), |(id, _)| fold.add(*id, (line, number, stamp), |_| true))
    })?;
    let counts = fold.finish(|collection, LiveRow { document, created_by, stamp }| {
        let document = bincode::serialize(&(stamp, serde_bytes::Bytes::new(&document)));
        let (key, document) =
            (created_by.to_be_bytes().into(), document.expect("it is plain data"));
        rows.add(&mut vec![SortedLine { rank: 0, key, collection, document }])
    })?;
    tables.retain(|_, (id, _)| {
        counts.get(id).is_some_and(|own| !own.is_inexact && own.rows < own.documents)
    });
    Ok((rows, tables.into_iter().map(|(name, (_, folding))| (name, folding)).collect()))
}

/// Compacts the commits up to `through` of the state in `folder`, while the run goes on adding to it.
pub fn compact(run: &Run, folder: &Path, through: u64) -> Result<Compacted> {
    let state = State::open_to_read(folder)?;
    let (mut rows, foldings) = fold_tables(run, &state, through)?;
    let mut compacted =
        Compacted { through, file: PageFile::new(&run.folder), blocks: 0, foldings };
    let (mut rows, mut writer) = (rows.take()?, BlockWriter::default());
    let mut marks = Marks { keeps_empty: run.pipeline.counts_commits, ..Marks::default() };
    each_record(&state, through, |number, record| {
        match record {
            Record::Mark(mark) => marks.end(mark, &mut writer),
            Record::Document(line, stamp, place) => {
                let row = rows.next_if(|row| row.key == number.to_be_bytes())?;
                match (
                    collection_of(line).filter(|name| compacted.foldings.contains_key(name)),
                    row,
                ) {
                    (None, _) => marks.before_document(&mut writer).add(&[line], stamp, place),
                    (Some(_), None) => {}
                    (Some(name), Some(row)) => {
                        let (stamp, document) =
                            bincode::deserialize(&row.document).expect("it was just written");
                        let line = [b"[", &text::label(&name)[..], b",", document, b"]"];
                        marks.before_document(&mut writer).add(&line, stamp, place);
                    }
                }
            }
        }
        if writer.is_full() { compacted.add(&mut writer) } else { Ok(()) }
    })?;
    marks.before_document(&mut writer);
    (!writer.is_empty()).then(|| compacted.add(&mut writer)).transpose()?;
    Ok(compacted)
}

/// Merges consecutive commits that have no documents into one.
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
