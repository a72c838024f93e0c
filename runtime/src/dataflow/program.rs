//! Runs generated code on each row of a collection.

use std::sync::Arc;

use bumpalo::collections::Vec as ArenaVec;
use differential_dataflow::AsCollection;
use foldhash::{HashMap, HashSet};
use timely::container::CapacityContainerBuilder;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;

use super::faults::{Faults, Stage};
use super::operator::Update;
use super::row::IDENTITY;
use super::{Flow, Row, Rows};
use crate::error::Error;
use crate::input::Origin;
use crate::run::{Identity, Run};
use crate::spec::CollectionId;
use crate::sql::{Context, Outcome, Value};

/// Turns one row into any number of others.
pub type Program = for<'a> fn(&'a Context, &'a Row, &mut Emitted<'a>) -> Outcome<'a, ()>;

/// What a program is a part of, for its error messages.
#[derive(Clone, Copy)]
pub enum Site {
    /// A transform's lambda. The cell holds the identity of the document that it reads.
    Read { derivation: CollectionId, transform: usize, cell: usize },
    /// The result of one key.
    Result(CollectionId),
}

impl Site {
    pub(super) fn derivation(self) -> CollectionId {
        let (Site::Read { derivation: id, .. } | Site::Result(id)) = self;
        id
    }

    pub(super) fn blame(self, run: &Run, row: &Row, error: Error) -> (Stage, Error) {
        match self {
            Site::Read { derivation, transform, cell } => (
                Stage::Derivation(derivation),
                error.at(run.at_read(derivation, transform, &identity(row.cell(cell)))),
            ),
            Site::Result(id) => {
                (Stage::Derivation(id), error.at(run.collection(id).at_key(row.key())))
            }
        }
    }
}

pub(super) fn identity(cell: Value<'_>) -> Identity {
    match cell {
        Value::Integer(origin) => Identity::Line(Origin(origin)),
        key => Identity::Key(key.bytes().unwrap_or_default().into()),
    }
}

/// Which of the rows that a program emits for one input count.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Keep {
    All,
    LastPerKey,
}

#[derive(Clone, Copy)]
pub(super) struct Record<'a> {
    pub cells: &'a [Value<'a>],
    pub document: Value<'a>,
}

impl<'a> Record<'a> {
    #[inline]
    pub fn key(&self) -> &'a [u8] {
        self.cells[IDENTITY].bytes().unwrap_or_default()
    }

    /// If the document is that of one of `inputs`, it is shared rather than copied.
    #[inline]
    pub fn to_row(self, scratch: &mut Vec<u8>, inputs: &[&Row]) -> Row {
        let document = self.document.bytes().map(|text| {
            let mut documents = inputs.iter().filter_map(|input| input.document.as_ref());
            documents
                .find(|shared| std::ptr::eq(&***shared, text))
                .map_or_else(|| Arc::from(text), Arc::clone)
        });
        Row::new(scratch, self.cells.iter().copied(), document)
    }
}

pub struct Emitted<'a>(ArenaVec<'a, Record<'a>>);

impl<'a> Emitted<'a> {
    #[inline]
    pub fn row<const N: usize>(&mut self, cells: [Value<'a>; N], document: Value<'a>) {
        let cells = self.0.bump().alloc(cells);
        self.0.push(Record { cells, document });
    }
}

#[inline]
pub(super) fn evaluate<'a>(
    cx: &'a Context,
    program: Program,
    keep: Keep,
    row: &'a Row,
) -> Result<&'a [Record<'a>], Error> {
    let mut emitted = Emitted(ArenaVec::with_capacity_in(8, &cx.arena));
    program(cx, row, &mut emitted).map_err(|failure| Error::new(failure.0))?;
    let Emitted(mut records) = emitted;
    if keep == Keep::LastPerKey && has_repeated_key(&records) {
        let mut seen = HashSet::default();
        records.reverse();
        records.retain(|record| seen.insert(record.key()));
    }
    Ok(records.into_bump_slice())
}

/// May say yes wrongly, where comparing every pair would cost more than hashing.
#[inline]
fn has_repeated_key(records: &[Record]) -> bool {
    // One row's keys tend to differ at the end.
    let same = |a: &[u8], b: &[u8]| a.last_chunk::<8>() == b.last_chunk::<8>() && a == b;
    records.len() > 24
        || (1..records.len())
            .any(|at| records[..at].iter().any(|other| same(other.key(), records[at].key())))
}

/// A program, with what it needs to make rows and to report faults.
pub(super) struct Runner {
    pub cx: Context,
    pub scratch: Vec<u8>,
    run: Arc<Run>,
    faults: Faults,
    site: Site,
    program: Program,
    keep: Keep,
}

impl Runner {
    #[inline]
    pub fn rows(&mut self, row: &Row, diff: isize, mut give: impl FnMut(Row)) {
        self.cx.reset();
        match evaluate(&self.cx, self.program, self.keep, row) {
            Ok(records) => {
                records.iter().for_each(|record| give(record.to_row(&mut self.scratch, &[row])))
            }
            Err(error) => {
                let (stage, error) = self.site.blame(&self.run, row, error);
                self.faults.add(stage, error, diff);
            }
        }
    }
}

impl<'s> Flow<'s> {
    pub(super) fn runner(&self, site: Site, program: Program, keep: Keep) -> Runner {
        let cx = Context::new(self.run.pipeline.clone());
        Runner {
            cx,
            scratch: Vec::new(),
            run: self.run.clone(),
            faults: self.faults.clone(),
            site,
            program,
            keep,
        }
    }

    pub(super) fn each_update(
        &self,
        name: &str,
        input: &Rows<'s>,
        mut logic: impl FnMut(Update, &mut Vec<Update>) + 'static,
    ) -> Rows<'s> {
        let stream = input.0.inner.clone().unary::<CapacityContainerBuilder<Vec<Update>>, _, _, _>(
            Pipeline,
            name,
            |_, _| {
                move |input, output| {
                    input.for_each(|capability, batch| {
                        let mut results = Vec::with_capacity(batch.len());
                        batch.drain(..).for_each(|update| logic(update, &mut results));
                        output.session(&capability).give_container(&mut results);
                    });
                }
            },
        );
        Rows(stream.as_collection().probe_with(&self.probe))
    }

    /// What `program` emits for each row. State: none; taking a row back runs the program again.
    pub fn map(&self, input: &Rows<'s>, site: Site, keep: Keep, program: Program) -> Rows<'s> {
        let mut runner = self.runner(site, program, keep);
        self.each_update("Map", input, move |(row, time, diff), out| {
            runner.rows(&row, diff, |result| out.push((result, time, diff)))
        })
    }

    /// The rows for which `program` emits something. State: none.
    pub fn filter(&self, input: &Rows<'s>, program: Program) -> Rows<'s> {
        let mut cx = Context::new(self.run.pipeline.clone());
        self.each_update("Filter", input, move |update, out| {
            cx.reset();
            if evaluate(&cx, program, Keep::All, &update.0).is_ok_and(|records| !records.is_empty())
            {
                out.push(update);
            }
        })
    }

    /// As [`Flow::map`], for a program that may answer differently the next time.
    /// State: each row, with what was emitted for it.
    pub fn map_once(&self, input: &Rows<'s>, site: Site, program: Program) -> Rows<'s> {
        let mut runner = self.runner(site, program, Keep::All);
        let mut remembered: HashMap<Row, (Vec<Row>, isize)> = HashMap::default();
        self.each_update("MapOnce", input, move |(row, time, diff), out| {
            let (results, count) = remembered.entry(row.clone()).or_insert_with(|| {
                let mut results = Vec::new();
                runner.rows(&row, diff, |result| results.push(result));
                (results, 0)
            });
            out.extend(results.iter().map(|result| (result.clone(), time, diff)));
            *count += diff;
            if *count == 0 {
                remembered.remove(&row);
            }
        })
    }
}
