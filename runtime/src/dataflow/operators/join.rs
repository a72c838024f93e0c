//! differential-dataflow's join over two arrangements.
//!
//! It decides which batches meet. The operator after it matches them a part at a time, so that the
//! results move on before more are made.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use differential_dataflow::operators::join::{Fresh, JoinTactic, join_with_tactic};

use super::frame::Stateful;
use super::outputs::{Outputs, Port};
use super::program::{Program, Runner};
use crate::dataflow::arrangement::{Arrangement, Pinned, Restored, StoredBatch};
use crate::dataflow::checkpoint::Gate;
use crate::dataflow::meter::Meter;
use crate::dataflow::rows::Batch;
use crate::dataflow::{Collection, Flow, Time};
use crate::spec::dataflow::Blame;

/// A part ends once it has looked at this many keys and pairs.
const PART_WORK: usize = 2048;
/// How many rows ahead of the current one documents are prefetched.
const AHEAD: usize = 6;
/// The matches of this many keys are prefetched together.
const KEYS_AHEAD: usize = 256;

/// A batch of input number `side`, to be matched with all the `others` of the other input.
struct Meeting {
    side: usize,
    batch: StoredBatch,
    others: Vec<StoredBatch>,
    /// The number of the batch's next key, and how many of that key's updates are done.
    next: (usize, usize),
}

struct Agenda {
    meetings: RefCell<VecDeque<Meeting>>,
    restored: [Rc<RefCell<Restored>>; 2],
}

impl Agenda {
    /// Has each of `batches` meet the other input's restored batches, and its `recent` ones.
    fn add(&self, side: usize, batches: &[StoredBatch], recent: &[StoredBatch]) {
        let others = [&self.restored[1 - side].borrow().batches, recent].concat();
        let meeting = |batch: &StoredBatch| Meeting {
            side,
            batch: batch.clone(),
            others: others.clone(),
            next: (0, 0),
        };
        self.meetings
            .borrow_mut()
            .extend(batches.iter().filter(|_| !others.is_empty()).map(meeting));
    }
}

struct Tactic(Rc<Agenda>, Meter);

type Container = Vec<(usize, Arc<Batch>)>;

impl JoinTactic<Time, StoredBatch, StoredBatch, Container> for Tactic {
    fn prep(
        &mut self,
        left: Vec<StoredBatch>,
        right: Vec<StoredBatch>,
        fresh: Fresh,
        _: Time,
    ) -> Box<dyn Iterator<Item = Container>> {
        let (side, fresh, trace) = match fresh {
            Fresh::Input0 => (0, left, right),
            Fresh::Input1 => (1, right, left),
        };
        self.1.add_rows_in(fresh.iter().map(StoredBatch::len).sum());
        self.0.add(side, &fresh, &trace);
        Box::new(std::iter::empty())
    }
}

impl Meeting {
    /// Matches a part, and says whether more is left.
    fn advance(&mut self, runner: &mut Runner, out: &mut Port) -> bool {
        let (batch, others) = (self.batch.pin(), Pinned::new(&self.others));
        let (mut matches, mut work) = (Vec::new(), 0);
        for run in batch.runs_from(self.next.0) {
            if self.next.0.is_multiple_of(KEYS_AHEAD) && self.next.1 == 0 {
                others.expect(batch.hashes_from(self.next.0).take(KEYS_AHEAD));
            }
            matches.clear();
            matches.extend(others.updates(run.key).inspect(|other| other.row.prefetch()));
            let mut upcoming = run.clone().skip(self.next.1).take_while(|_| !matches.is_empty());
            upcoming.by_ref().take(AHEAD).for_each(|own| own.row.prefetch());
            for own in run.skip(self.next.1).take_while(|_| !matches.is_empty()) {
                upcoming.next().inspect(|later| later.row.prefetch());
                for other in &matches {
                    let mut rows = [own.row, other.row];
                    rows.rotate_left(self.side);
                    runner.rows((own.key.hash, rows), own.diff * other.diff, out);
                }
                (self.next.1, work) = (self.next.1 + 1, work + matches.len());
                if work > PART_WORK.max(16 * matches.len()) {
                    return true;
                }
            }
            (self.next, work) = ((self.next.0 + 1, 0), work + 1);
            if work > PART_WORK {
                return true;
            }
        }
        false
    }
}

struct Matcher {
    agenda: Rc<Agenda>,
    runner: Runner,
    /// It is taken when the restored rows of both inputs are matched.
    gate: Option<Gate>,
}

impl Stateful for Matcher {
    fn absorb(&mut self, _: usize, _: Arc<Batch>, _: &mut Outputs) {}

    fn flush(&mut self, out: &mut Outputs) -> bool {
        if self.gate.take_if(|gate| gate.is_dumping()).is_some() {
            self.agenda.add(0, &self.agenda.restored[0].borrow().batches, &[]);
        }
        let mut meetings = self.agenda.meetings.borrow_mut();
        meetings.pop_front_if(|meeting| !meeting.advance(&mut self.runner, out.only()));
        !meetings.is_empty()
    }
}

impl<'s> Flow<'s> {
    /// What `program` emits for each pair of rows with equal keys. State: none of its own.
    pub fn join(
        &self,
        [left, right]: [&Arrangement<'s>; 2],
        blame: Blame,
        program: Program,
    ) -> Collection<'s> {
        let (meter, restored) =
            (self.next_meter("join"), [left, right].map(|side| side.restored.clone()));
        let agenda = Rc::new(Agenda { meetings: RefCell::default(), restored });
        let tactic = Tactic(agenda.clone(), meter.clone());
        let planned =
            join_with_tactic(left.arranged.clone(), right.arranged.clone(), "Join", tactic);
        let matcher =
            Matcher { agenda, runner: self.runner(blame, program), gate: Some(self.gate()) };
        self.per_commit(meter, [planned], matcher)
    }
}
