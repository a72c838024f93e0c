//! `--replace`: finds how the inputs differ from the tables that the state holds.
//!
//! Both are sorted by key, on disk if need be. All of the input is read before anything flows, so a
//! damaged file changes nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};

use super::State;
use super::block::{Record, collection_of};
use super::fold::Fold;
use super::rows::{LiveRow, LiveRows};
use super::sorter::{Sorted, SortedLine, Sorter};
use crate::error::{Error, Result, counted};
use crate::input::chunk::{Chunk, Ending, Step};
use crate::input::formats::Unreadable;
use crate::input::origin::Origin;
use crate::input::sequence::{Reading, Sequence};
use crate::input::{Parsed, parse_wanted};
use crate::json::{self, text};
use crate::reduce::Reduction;
use crate::run::Run;
use crate::semantics::change::Effect;
use crate::semantics::clock::Stamp;
use crate::spec::{Collection, CollectionId};

/// The input's documents are numbered from here, and so sort after the stored ones.
const FIRST_NEW: u64 = 1 << 63;
/// Stands for a rejected line under its key, so that the key's row stays as it is.
const REJECTED: &[u8] = b"!";

/// The lines that take each table from the state's rows to the input's.
pub struct Differences {
    lines: Sorted,
    has_any: bool,
    pub lines_of_files: Vec<u64>,
    /// What to tell the user once they are stored.
    pub summary: Vec<String>,
}

#[derive(Default)]
struct Tally {
    added: usize,
    changed: usize,
    removed: usize,
    /// Keys that the input has more than once, though it is no stream of changes.
    repeated: usize,
    /// A rejected line whose key cannot be read, and which may thus be any row.
    keyless: Option<Origin>,
    /// A file that may have been cut short, with the sign of that.
    doubt: Option<(String, &'static str)>,
    /// Some line says what kind of change it is.
    has_operations: bool,
}

/// What the state or the input has under one key.
#[derive(Default)]
struct Side {
    /// Most keys have one line, and the same on both sides, so the last is not parsed until need be.
    last: Option<(Vec<u8>, u64)>,
    rows: LiveRows,
    lines: usize,
}

impl Side {
    fn apply_last(&mut self, table: &Collection) {
        if let Some((line, number)) = self.last.take() {
            self.rows.apply_line(table, &line, number, Stamp::Own);
        }
    }

    fn add(&mut self, table: &Collection, line: &[u8], number: u64) {
        self.apply_last(table);
        (self.last, self.lines) = (Some((line.to_vec(), number)), self.lines + 1);
    }

    fn only_line(&self) -> Option<&[u8]> {
        self.last.as_ref().filter(|_| self.lines == 1).map(|(line, _)| &line[..])
    }

    fn into_row(mut self, table: &Collection) -> Option<(Value, u64)> {
        self.apply_last(table);
        let LiveRow { document, created_by, .. } = self.rows.into_rows().next()?;
        Some((json::to_value(&document), created_by))
    }
}

fn have_same_fields(one: &Value, other: &Value) -> bool {
    let [one, other] = [one, other].map(|document| {
        document.as_object().into_iter().flatten().filter(|(name, _)| *name != "_meta")
    });
    one.eq(other)
}

struct Comparison<'r> {
    run: &'r Arc<Run>,
    fold: Fold<'r>,
    tallies: BTreeMap<CollectionId, Tally>,
    /// The origins of the input's lines, by their numbers.
    origins: Vec<Origin>,
    changes: Changes,
}

/// The lines that are to flow. Deletions come first, and the others in the order of the input.
struct Changes {
    sorter: Sorter,
    deletions: u64,
}

impl Changes {
    fn add(&mut self, order: u64, origin: Origin, line: Vec<u8>) -> Result<()> {
        let key = [order.to_be_bytes(), origin.0.to_be_bytes()].concat();
        self.sorter.add(&mut vec![SortedLine { rank: 0, key, collection: 0, document: line }])
    }

    fn delete(&mut self, run: &Run, table: &Collection, row: &Value) -> Result<()> {
        let mut deletion = json::to_value(&table.key_document(&table.key_of(row)));
        deletion["_meta"]["op"] = "d".into();
        self.deletions += 1;
        self.add(
            0,
            run.files.lacking(self.deletions),
            json::to_text(&json!([table.name, deletion])),
        )
    }
}

impl Comparison<'_> {
    /// Gives how many lines the input has.
    fn add_input(&mut self, index: usize, id: CollectionId) -> Result<u64> {
        let (run, table) = (self.run, self.run.collection(id));
        let mut files = Sequence::open(run, index, &Arc::<Reading>::default())?;
        let (tally, first) = (self.tallies.entry(id).or_default(), self.origins.len());
        let (label, mut text) = (text::label(&table.name), Vec::new());
        while let Some((range, origin)) = files.next(&mut text)? {
            let (line, number) = (&text[range], FIRST_NEW + self.origins.len() as u64);
            self.origins.push(origin);
            match parse_wanted(run, origin, line, |_| true) {
                Ok(Parsed::Document { document, admitted, .. }) => {
                    tally.has_operations |=
                        document["_meta"]["op"].as_str().is_some_and(|op| op != "c");
                    if let Effect::Upsert { moved_from: Some(former) } = admitted.effect {
                        self.fold.add_at(id, &former, (&[], number, Stamp::Own))?;
                    }
                    let stored = [b"[", &label[..], b",", line, b"]"].concat();
                    self.fold.add_at(
                        id,
                        &table.key_of(&document),
                        (&stored, number, Stamp::Own),
                    )?;
                }
                Ok(Parsed::Ignored | Parsed::Unknown(_)) => {}
                Err(refusal) => {
                    run.reject(origin, line, refusal)?;
                    let document = Unreadable::of(line)
                        .map_or_else(|| json::parse(line).ok(), |line| Some(line.document));
                    if document.is_none() && files.is_finished()? {
                        return Err(cut_short(
                            &run.files.describe(origin),
                            "is not a whole document",
                        ));
                    }
                    let has_key = |document: &Value| {
                        table.key.iter().all(|part| !part.field.get(document).is_null())
                            && table.validate_key(document).is_ok()
                    };
                    match document.filter(has_key).map(|document| table.key_of(&document)) {
                        Some(key) => self.fold.add_at(id, &key, (REJECTED, number, Stamp::Own))?,
                        None => tally.keyless = tally.keyless.or(Some(origin)),
                    }
                    // The engine refuses it again, and writes it to the rejects.
                    self.changes.add(number, origin, line.to_vec())?;
                }
            }
            text.clear();
        }
        tally.doubt = tally.doubt.take().or(files.doubt);
        Ok((self.origins.len() - first) as u64)
    }

    fn add_state(&mut self, state: &State) -> Result<()> {
        let mut number = 0;
        state.each_record(u64::MAX, |record| {
            let Record::Document(line, ..) = record else { return Ok(()) };
            let id = collection_of(line).and_then(|name| self.run.pipeline.find(&name));
            number += 1;
            match id.filter(|id| self.tallies.contains_key(id)) {
                Some(id) => self.fold.add(id, (line, number, Stamp::Own), |_| true),
                None => Ok(()),
            }
        })
    }

    fn compare(&mut self) -> Result<()> {
        let Comparison { run, fold, tallies, origins, changes } = self;
        let (mut sides, mut is_rejected) = (<[Side; 2]>::default(), false);
        fold.drain(|id, line| {
            let (table, tally) = (run.collection(id), tallies.entry(id).or_default());
            if let Some((line, number, _)) = line {
                is_rejected |= line == REJECTED;
                let side = &mut sides[usize::from(number >= FIRST_NEW)];
                if line != REJECTED {
                    side.add(table, line, number);
                }
                return Ok(());
            }
            let ([old, new], stays) =
                (std::mem::take(&mut sides), std::mem::take(&mut is_rejected));
            tally.repeated += usize::from(new.lines > 1 && !tally.has_operations);
            if old.only_line().is_some() && old.only_line() == new.only_line() {
                return Ok(());
            }
            let (mut row, number) = match (old.into_row(table), new.into_row(table)) {
                (Some((old, _)), None) if !stays && tally.keyless.is_none() => {
                    tally.removed += 1;
                    return changes.delete(run, table, &old);
                }
                (_, None) => return Ok(()),
                (Some((old, _)), Some((new, _))) if have_same_fields(&old, &new) => return Ok(()),
                (Some((old, _)), Some((mut new, number))) => {
                    tally.changed += 1;
                    // An update that merges or sums would not leave the row as the input has it.
                    let updated = table.update_row(&mut Reduction::new(json::to_text(&old)), &new);
                    if !updated.is_ok_and(|row| row.is_some_and(|row| have_same_fields(&row, &new)))
                    {
                        changes.delete(run, table, &old)?;
                    } else if let Some(op) = new.pointer_mut("/_meta/op") {
                        *op = "u".into();
                    }
                    (new, number)
                }
                (None, Some(new)) => {
                    tally.added += 1;
                    new
                }
            };
            // The key that it has moved from has had its own comparison.
            row.get_mut("_meta").and_then(Value::as_object_mut).map(|meta| meta.remove("before"));
            changes.add(number, origins[(number - FIRST_NEW) as usize], json::to_text(&row))
        })
    }
}

fn cut_short(file: &str, sign: &str) -> Error {
    Error::new(format!("`{file}` {sign}, so it may have been cut short; nothing has been changed")).hint(
        "export it again; if it is whole, end its last row with a line break, or write an empty table as `[]`",
    )
}

impl Differences {
    pub fn find(run: &Arc<Run>, state: &State) -> Result<Differences> {
        let sorter = || Sorter::new(&run.memory, &run.folder);
        let mut comparison = Comparison {
            run,
            fold: Fold::new(&run.pipeline, sorter()),
            tallies: BTreeMap::new(),
            origins: Vec::new(),
            changes: Changes { sorter: sorter(), deletions: 0 },
        };
        let inputs = run.files.given.iter().filter_map(|(_, id)| *id).enumerate();
        let lines_of_files =
            inputs.map(|(index, id)| comparison.add_input(index, id)).collect::<Result<_>>()?;
        comparison.add_state(state)?;
        comparison.compare()?;

        let mut summary = Vec::new();
        for (id, tally) in comparison.tallies {
            let Tally { added, changed, removed, repeated, .. } = tally;
            if let Some((file, sign)) = tally.doubt.filter(|_| removed > 0) {
                return Err(cut_short(&file, sign));
            }
            let name = &run.collection(id).name;
            summary.extend(tally.keyless.map(|origin| {
                let line = run.files.describe(origin);
                format!(
                    "warning: no row of `{name}` is deleted, since the key of {line} cannot be read"
                )
            }));
            summary.extend((repeated > 0).then(|| {
                format!(
                    "warning: the input has {} of `{name}` more than once; if it holds several \
                     exports, give only the newest",
                    counted(repeated, "key")
                )
            }));
            summary.push(format!(
                "note: `{name}`: {added} added, {changed} changed, {removed} removed"
            ));
        }
        Ok(Differences {
            lines: comparison.changes.sorter.take()?,
            has_any: false,
            lines_of_files,
            summary,
        })
    }

    /// Adds at most one line to `chunk`. Returns the step that follows, or `None` if more lines do.
    pub fn read_line(&mut self, run: &Run, chunk: &mut Chunk) -> Result<Option<Step>> {
        let Some(SortedLine { key, document, .. }) = self.lines.next_if(|_| true)? else {
            let now = run.flags.input.now;
            let ending = Ending { last: true, now, floor: now, ..Ending::default() };
            return Ok(Some(if self.has_any || run.end_matters() {
                Step::Commit(ending)
            } else {
                Step::End
            }));
        };
        let origin = Origin(i64::from_be_bytes(*key.last_chunk().expect("an origin ends the key")));
        chunk.push(&[&document], origin, Stamp::Own);
        self.has_any = true;
        Ok(None)
    }
}
