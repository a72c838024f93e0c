//! Joins points to the intervals that contain them, at a cost in proportion to the matches.
//!
//! Points are kept in order, so an interval finds its points with one seek. Intervals are kept in
//! an interval tree over the bits of their ends: each is filed under the leading bits that its two
//! ends share. A point that starts with those bits can fall outside only at the end on its own
//! side. So it reads the node's intervals in order of that end, until the first that misses.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::frame::{Restorable, Stateful};
use super::outputs::{Outputs, Port};
use super::program::{Program, Runner};
use crate::dataflow::arrangement::{Batcher, Pinned, Scan, StagedTrace, Trace};
use crate::dataflow::rows::{Batch, Key, Update};
use crate::dataflow::storage::{Archive, Persist};
use crate::dataflow::{Collection, Flow};
use crate::spec::dataflow::Blame;

/// The slot that holds an interval's upper end. The lower end is its position. Both ends are
/// inclusive.
const UPPER_END: usize = 0;

fn bit(bytes: &[u8], place: u32) -> bool {
    bytes.get(place as usize / 8).is_some_and(|byte| byte << (place % 8) >= 0x80)
}

fn shared_bits(lower: &[u8], upper: &[u8]) -> u32 {
    let all = 8 * lower.len().max(upper.len()) as u32;
    (0..all).find(|place| bit(lower, *place) != bit(upper, *place)).unwrap_or(all)
}

/// The key of the node that the first `depth` bits of `end` lead to, as it is read from one side.
fn node(key: Key<'_>, end: &[u8], depth: u32, is_upper: bool) -> Vec<u8> {
    let mut node = [key.bytes, end].concat();
    node.resize(key.bytes.len() + depth as usize / 8 + 1, 0);
    *node.last_mut().expect("it has just been given a byte") &= !(0xff >> (depth % 8));
    node.extend(depth.to_le_bytes().into_iter().chain([is_upper.into()]));
    node
}

/// Upper ends are filed in descending order.
fn position(end: &[u8], is_upper: bool) -> Vec<u8> {
    end.iter().map(|byte| if is_upper { !byte } else { *byte }).collect()
}

struct RangeJoin {
    inputs: [Batcher; 2],
    points: Trace,
    intervals: StagedTrace,
    /// The depths at which the tree has ever had a node.
    depths: BTreeSet<u32>,
    runner: Runner,
}

fn pair(runner: &mut Runner, point: Update<'_>, interval: Update<'_>, out: &mut Port) {
    runner.rows((point.key.hash, [point.row, interval.row]), point.diff * interval.diff, out);
}

impl RangeJoin {
    fn add_interval(&mut self, interval: Update<'_>, points: &Pinned, out: &mut Port) {
        let (lower, upper) = (interval.position, interval.row.get(UPPER_END).expect_bytes());
        if lower > upper {
            return;
        }
        let mut within = points.cursor(interval.key);
        within.seek(lower);
        within
            .take_while(|point| point.position <= upper)
            .for_each(|point| pair(&mut self.runner, point, interval, out));
        if !self.runner.run.commits_matter {
            return;
        }
        let depth = shared_bits(lower, upper);
        self.depths.insert(depth);
        for (end, is_upper) in [(lower, false), (upper, true)] {
            let (node, position) =
                (node(interval.key, lower, depth, is_upper), position(end, is_upper));
            self.intervals.staged.open().push(Update {
                key: Key::new(&node),
                position: &position,
                ..interval
            });
        }
    }

    fn add_point(&mut self, point: Update<'_>, intervals: &Pinned, out: &mut Port) {
        if self.depths.is_empty() {
            return;
        }
        let limits = [false, true].map(|is_upper| position(point.position, is_upper));
        for &depth in &self.depths {
            let is_upper = bit(point.position, depth);
            let node = node(point.key, point.position, depth, is_upper);
            let holds = |interval: &Update| interval.position <= &limits[usize::from(is_upper)][..];
            intervals
                .updates(Key::new(&node))
                .take_while(holds)
                .for_each(|interval| pair(&mut self.runner, point, interval, out));
        }
    }
}

impl Stateful for RangeJoin {
    fn absorb(&mut self, input: usize, batch: Arc<Batch>, _: &mut Outputs) {
        self.inputs[input].add(batch);
    }

    /// New points meet the old intervals, and then new intervals meet all the points. An interval
    /// needs one seek and a point many, so that is the cheaper way round for a first commit.
    fn flush(&mut self, out: &mut Outputs) -> bool {
        if let Some((part, whole)) = self.inputs[0].next_part() {
            let intervals = self.intervals.trace.pin();
            part.runs().flatten().for_each(|point| self.add_point(point, &intervals, out.only()));
            drop(part);
            self.points.insert(whole);
            return true;
        }
        let Some((part, whole)) = self.inputs[1].next_part() else { return false };
        let points = self.points.pin();
        part.runs().flatten().for_each(|interval| self.add_interval(interval, &points, out.only()));
        whole.is_some().then(|| self.intervals.commit());
        whole.is_none()
    }
}

impl Persist for RangeJoin {
    fn persist(&mut self, archive: &mut Archive) {
        archive.value(&mut self.depths);
        self.points.persist(archive);
        self.intervals.trace.persist(archive);
    }
}

impl Restorable for RangeJoin {
    fn dump(&mut self, scan: &mut Scan, out: &mut Port) -> bool {
        let intervals = self.intervals.trace.pin();
        self.points.pin().visit_next(scan, |point| self.add_point(point, &intervals, out))
    }
}

impl<'s> Flow<'s> {
    /// What `program` emits for each point of the first input, with each interval of the second that
    /// has its key and holds its position. State: the points, and the intervals twice.
    pub fn range_join(
        &self,
        inputs: [&Collection<'s>; 2],
        blame: Blame,
        program: Program,
    ) -> Collection<'s> {
        let meter = self.next_meter("range_join");
        let storage = self.storage(&meter);
        let join = RangeJoin {
            inputs: [Batcher::new(&storage), Batcher::new(&storage)],
            points: Trace::new(&storage),
            intervals: StagedTrace::new(&storage),
            depths: BTreeSet::new(),
            runner: self.runner(blame, program),
        };
        self.stateful(meter, inputs.map(Collection::stream), join)
    }
}
