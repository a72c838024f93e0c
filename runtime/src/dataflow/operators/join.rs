//! Joins: differential-dataflow's over arrangements, or a hash join if there is only one commit.

use std::rc::Rc;
use std::sync::Arc;

use differential_dataflow::operators::join::{Fresh, JoinTactic, join_with_tactic};

use super::frame::{Stateful, count_rows};
use super::outputs::{Outputs, Port};
use super::program::{Blame, Program, Runner};
use crate::dataflow::arrangement::{Arrangement, Cursor, SortedBatch};
use crate::dataflow::meter::Meter;
use crate::dataflow::rows::{Batch, Key, KeyMap, Prefetch, Update};
use crate::dataflow::{Collection, Flow, Time};

/// Runs the join's program on an update of input number `side`, and a match from the other input.
#[inline]
fn emit_pair(runner: &mut Runner, side: usize, [own, other]: [&Update<'_>; 2], out: &mut Port) {
    let rows = if side == 0 { [own.row, other.row] } else { [other.row, own.row] };
    runner.rows((own.key.hash, rows), own.diff * other.diff, out);
}

/// Matches a new batch of one input with the trace of the other, as differential-dataflow asks.
struct Tactic {
    runner: Runner,
    out: Port,
    meter: Meter,
}

type Batches = Vec<Rc<SortedBatch>>;
type Container = Vec<(usize, Arc<Batch>)>;

impl JoinTactic<Time, Rc<SortedBatch>, Rc<SortedBatch>, Container> for Tactic {
    fn prep(
        &mut self,
        left: Batches,
        right: Batches,
        fresh: Fresh,
        _: Time,
    ) -> Box<dyn Iterator<Item = Container>> {
        let _timer = self.meter.start();
        let (side, fresh, trace) = match fresh {
            Fresh::Input0 => (0, left, right),
            Fresh::Input1 => (1, right, left),
        };
        self.meter.add_rows_in(fresh.iter().map(|batch| batch.len()).sum());
        let mut matches = Vec::new();
        for run in fresh.iter().flat_map(|batch| batch.runs()) {
            let mut cursor = Cursor::new(&trace, run.key, None);
            cursor.seek(&[]);
            matches.clear();
            matches.extend(cursor);
            for update in run.filter(|_| !matches.is_empty()) {
                for other in &matches {
                    emit_pair(&mut self.runner, side, [&update, other], &mut self.out);
                }
            }
        }
        let results = self.out.take();
        self.meter.add_rows_out(count_rows(&results));
        Box::new((!results.is_empty()).then_some(results).into_iter())
    }
}

/// Matches each row with those that came before it on the other side, and keeps it only if more of
/// those may come. Sources are released smallest first, so the large side is seldom kept.
struct HashJoin {
    runner: Runner,
    keys: KeyMap<[Batch; 2]>,
    is_exhausted: [bool; 2],
}

impl Prefetch for [Batch; 2] {
    #[inline]
    fn prefetch(&self) {
        self.iter().filter(|side| !side.is_empty()).for_each(Batch::prefetch);
    }
}

impl Stateful for HashJoin {
    fn exhausted(&mut self, side: usize) {
        self.is_exhausted[side] = true;
    }

    fn absorb(&mut self, side: usize, batch: Arc<Batch>, out: &mut Outputs) {
        self.keys.expect(&batch);
        for update in batch.iter() {
            let matches = if self.is_exhausted[1 - side] {
                let Some(sides) = self.keys.get(update.key) else { continue };
                &sides[1 - side]
            } else {
                let sides = self.keys.get_or_insert_with(update.key, Default::default);
                sides[side].push(Update { key: Key::hash_only(update.key.hash), ..update });
                &sides[1 - side]
            };
            for other in matches.iter() {
                emit_pair(&mut self.runner, side, [&update, &other], out.only());
            }
        }
    }

    fn flush(&mut self, _: &mut Outputs) -> bool {
        self.keys = KeyMap::default();
        false
    }
}

impl<'s> Flow<'s> {
    /// What `program` emits for each pair of rows with equal keys. State: none of its own.
    pub fn join(
        &self,
        sides: [&Arrangement<'s>; 2],
        blame: Blame,
        program: Program,
    ) -> Collection<'s> {
        let (runner, meter) = (self.runner(blame, program), self.next_meter("join"));
        match sides.map(Arrangement::clone) {
            [Arrangement::Trace(left), Arrangement::Trace(right)] => {
                let tactic = Tactic { runner, out: self.port(), meter };
                self.collection_of(join_with_tactic(left, right, "Join", tactic))
            }
            [Arrangement::Unindexed(left), Arrangement::Unindexed(right)] => {
                let join = HashJoin { runner, keys: KeyMap::default(), is_exhausted: [false; 2] };
                self.stateful(meter, [left.stream(), right.stream()], join)
            }
            _ => unreachable!("a run indexes all of its arrangements or none"),
        }
    }
}
