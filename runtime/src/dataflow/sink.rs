//! Holds a collection's updates until their commit is known to be good, and then writes them.
//!
//! It holds the rows that documents are made from, which are small or shared, and makes each
//! document only as it is written.

use std::cell::RefCell;
use std::rc::Rc;

use differential_dataflow::consolidation::consolidate;
use foldhash::HashMap;

use super::program::evaluate;
use super::{Flow, Keep, Program, Row, Rows};
use crate::error::Result;
use crate::output::Writer;
use crate::run::Run;
use crate::spec::CollectionId;
use crate::sql::Context;

/// Takes a key and its document.
type Visit<'v> = &'v mut dyn FnMut(&[u8], &[u8]) -> Result<()>;

pub struct Sink {
    id: CollectionId,
    /// Emits each key, with its document.
    program: Program,
    keep: Keep,
    updates: Rc<RefCell<Vec<(Row, isize)>>>,
    /// How many updates were left by the last consolidation.
    settled: usize,
}

impl<'s> Flow<'s> {
    /// Writes the documents that `program` makes of `input`, if the run wants collection `id`.
    /// The old and the new row of a key must be on one worker.
    pub fn write(&mut self, id: CollectionId, input: &Rows<'s>, keep: Keep, program: Program) {
        if self.run.selection.written[id] {
            let updates = Rc::<RefCell<Vec<_>>>::default();
            self.sinks.push(Sink { id, program, keep, updates: updates.clone(), settled: 0 });
            self.each_update("Write", input, move |(row, _, diff), _| {
                updates.borrow_mut().push((row, diff))
            });
        }
    }
}

impl Sink {
    /// Keeps what is held in proportion to the live rows, while only the final state is wanted.
    pub fn compact(&mut self) {
        let mut updates = self.updates.borrow_mut();
        if updates.len() > 2 * self.settled {
            consolidate(&mut updates);
            self.settled = updates.len();
        }
    }

    pub fn write(&mut self, run: &Run, writer: &mut Writer) -> Result<()> {
        let mut updates = self.updates.take();
        if updates.iter().any(|(_, diff)| *diff < 0) {
            consolidate(&mut updates);
        }
        let mut cx = Context::new(run.pipeline.clone());
        let mut each_document = |sign: isize, visit: Visit| {
            updates.iter().filter(|(_, diff)| diff.signum() == sign).try_for_each(|(row, _)| {
                cx.reset();
                let records = evaluate(&cx, self.program, self.keep, row)?;
                records.iter().try_for_each(|record| {
                    visit(record.key(), record.document.bytes().unwrap_or_default())
                })
            })
        };
        if !run.flags.output.changes {
            let written =
                each_document(1, &mut |key, document| writer.put_text(self.id, key, document));
            // Freed with the dataflow, which a finished process never waits for.
            self.updates.replace(updates);
            return written;
        }

        let collection = run.collection(self.id);
        let mut put = |key: &[u8], before: Option<&[u8]>, after: Option<&[u8]>| {
            collection
                .change(key, before, after)
                .map_or(Ok(()), |line| writer.put_text(self.id, key, &line))
        };
        let mut before: HashMap<Vec<u8>, Vec<u8>> = HashMap::default();
        each_document(-1, &mut |key, document| {
            before.insert(key.to_vec(), document.to_vec());
            Ok(())
        })?;
        each_document(1, &mut |key, document| {
            put(key, before.remove(key).as_deref(), Some(document))
        })?;
        before.iter().try_for_each(|(key, document)| put(key, Some(document), None))
    }
}
