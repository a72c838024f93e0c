//! Slides one window function's frame along the rows of a partition.
//!
//! A row's position starts with the bytes of its ORDER BY values, which are also in its first slot.
//! Rows that have the same are *peers*, and make a group.

use std::collections::VecDeque;
use std::iter::Peekable;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::dataflow::operators::sum::SqlSum;
use crate::dataflow::rows::{Row, Update, pack};
use crate::spec::dataflow::{Bound, Framed, WindowCall};
use crate::sql::{Aggregate, Context, Value};

fn peers(row: Row<'_>) -> &[u8] {
    row.get(0).expect_bytes()
}

/// How far one end of a frame has got. It counts from the current row, so that a change elsewhere
/// leaves it as it was.
#[derive(Default, Serialize, Deserialize)]
pub struct Edge {
    /// The position of the last row that it has passed.
    pub passed: Option<ByteBuf>,
    rows: i64,
    groups: i64,
}

impl Edge {
    fn starts_group(&self, row: Row<'_>) -> bool {
        self.passed.as_ref().is_none_or(|passed| !passed.starts_with(peers(row)))
    }

    /// Whether `row`, which is the next that it would pass, is before `bound`, at it or after it.
    fn place_of(&self, row: Row<'_>, bound: Bound, current: Row<'_>) -> std::cmp::Ordering {
        match bound {
            Bound::Unbounded => std::cmp::Ordering::Equal,
            Bound::Rows(distance) => (self.rows + 1).cmp(&distance),
            Bound::Groups(distance) => {
                (self.groups + i64::from(self.starts_group(row))).cmp(&distance)
            }
            Bound::Preceding(shifted) => row.get(shifted).expect_bytes().cmp(peers(current)),
            Bound::Following(shifted) => peers(row).cmp(current.get(shifted).expect_bytes()),
        }
    }

    /// Counts rows or groups, if `bound` goes by those.
    fn count(&mut self, bound: Bound, rows: i64, groups: i64) {
        match bound {
            Bound::Rows(_) => self.rows += rows,
            Bound::Groups(_) => self.groups += groups,
            _ => {}
        }
    }

    fn pass(&mut self, row: Update<'_>, bound: Bound) {
        self.count(bound, 1, self.starts_group(row.row).into());
        row.position.clone_into(self.passed.get_or_insert_default());
    }
}

/// All that a frame needs to go on from a row.
#[derive(Default, Serialize, Deserialize)]
pub struct State {
    pub start: Edge,
    pub end: Edge,
    /// The frame's size in rows or groups. If no row ever leaves, counting stops once it no longer
    /// matters.
    size: i64,
    sum: SqlSum,
    /// An extreme or the last value, packed, and the position of its row.
    kept: Option<(ByteBuf, ByteBuf)>,
}

pub struct Slider<'r, R: Iterator<Item = Update<'r>>> {
    call: WindowCall,
    pub state: State,
    /// The rows that each edge has yet to pass.
    starts: Peekable<R>,
    ends: Peekable<R>,
    /// Once an extreme has left the frame: the rows that no later row of it beats, best first.
    contenders: Option<VecDeque<Update<'r>>>,
}

impl<'r, R: Iterator<Item = Update<'r>> + Clone> Slider<'r, R> {
    /// Starts from `state`. `after` returns the rows after a position, or all rows for `None`.
    pub fn new(call: WindowCall, state: State, after: impl Fn(Option<&[u8]>) -> R) -> Self {
        let [starts, ends] = [&state.start, &state.end]
            .map(|edge| after(edge.passed.as_deref().map(Vec::as_slice)).peekable());
        Slider { call, state, starts, ends, contenders: None }
    }

    /// The position of the first row that it has not taken in, unless there is none.
    pub fn horizon(&mut self) -> Option<&'r [u8]> {
        self.ends.peek().map(|next| next.position)
    }

    /// Whether it is done with the row at `position`.
    pub fn has_passed(&self, position: &[u8]) -> bool {
        let edge =
            if self.call.start == Bound::Unbounded { &self.state.end } else { &self.state.start };
        edge.passed.as_ref().is_some_and(|passed| position <= &passed[..])
    }

    fn beats(&self, value: Value<'_>, other: Value<'_>) -> bool {
        match self.call.function {
            Framed::Total(Aggregate::Min(collation)) => collation.order(value, other).is_lt(),
            Framed::Total(Aggregate::Max(collation)) => collation.order(value, other).is_gt(),
            _ => true,
        }
    }

    fn keep(&mut self, row: Update<'_>) {
        let (packed, position) = self.state.kept.get_or_insert_default();
        packed.clear();
        pack(packed, &[row.row.get(self.call.value)], &[]);
        row.position.clone_into(position);
    }

    fn kept(&self) -> Option<Value<'_>> {
        self.state.kept.as_ref().map(|(packed, _)| Row::of(packed).get(0))
    }

    fn contend(&self, contenders: &mut VecDeque<Update<'r>>, row: Update<'r>) {
        let value = row.row.get(self.call.value);
        if !value.is_null() {
            while contenders
                .pop_back_if(|last| self.beats(value, last.row.get(self.call.value)))
                .is_some()
            {}
            contenders.push_back(row);
        }
    }

    fn add(&mut self, row: Update<'r>) {
        let WindowCall { function, value, start, .. } = self.call;
        let (value, size) = (row.row.get(value), &mut self.state.size);
        *size += match function {
            Framed::DenseRank => self.state.end.starts_group(row.row).into(),
            Framed::Nth(number) if start == Bound::Unbounded => (*size < number).into(),
            Framed::Total(_) | Framed::Last if start == Bound::Unbounded => (*size == 0).into(),
            _ => 1,
        };
        match function {
            Framed::Last => self.keep(row),
            _ if value.is_null() => {}
            Framed::Total(Aggregate::Min(_) | Aggregate::Max(_)) => {
                if self.kept().is_none_or(|kept| self.beats(value, kept)) {
                    self.keep(row);
                }
                if let Some(mut contenders) = self.contenders.take() {
                    self.contend(&mut contenders, row);
                    self.contenders = Some(contenders);
                }
            }
            Framed::Total(function) => self.state.sum.update_as(function, value, 1),
            _ => {}
        }
    }

    fn remove(&mut self, row: Update<'r>) {
        self.state.size -= 1;
        let value = row.row.get(self.call.value);
        let was_kept =
            self.state.kept.take_if(|(_, position)| position[..] == *row.position).is_some();
        match self.call.function {
            Framed::Total(Aggregate::Min(_) | Aggregate::Max(_)) if was_kept => {
                let mut contenders = self.contenders.take().unwrap_or_else(|| {
                    let mut all = VecDeque::new();
                    self.rows().for_each(|row| self.contend(&mut all, row));
                    all
                });
                contenders.pop_front_if(|best| best.position == row.position);
                contenders.front().into_iter().for_each(|best| self.keep(*best));
                self.contenders = Some(contenders);
            }
            Framed::Total(Aggregate::Min(_) | Aggregate::Max(_)) => {}
            Framed::Total(function) if !value.is_null() => {
                self.state.sum.update_as(function, value, -1)
            }
            _ => {}
        }
    }

    fn rows(&self) -> impl Iterator<Item = Update<'r>> + use<'r, R> {
        self.starts.clone().take(self.state.size as usize)
    }

    /// Moves the frame to `current`, which must be the row after the one that it was last moved to.
    pub fn advance(&mut self, current: Row<'_>, starts_group: bool) {
        let WindowCall { start, end, .. } = self.call;
        self.state.start.count(start, -1, -i64::from(starts_group));
        self.state.end.count(end, -1, -i64::from(starts_group));
        while let Some(row) =
            self.ends.next_if(|next| self.state.end.place_of(next.row, end, current).is_le())
        {
            self.add(row);
            self.state.end.pass(row, end);
        }
        while self.state.size > 0
            && let Some(row) = self
                .starts
                .next_if(|next| self.state.start.place_of(next.row, start, current).is_lt())
        {
            self.remove(row);
            self.state.start.pass(row, start);
        }
        self.state.sum.normalize();
    }

    pub fn result<'a>(&'a self, cx: &'a Context) -> Value<'a> {
        let value = |row: Update<'r>| row.row.get(self.call.value);
        match self.call.function {
            Framed::RowNumber | Framed::DenseRank => Value::Integer(self.state.size),
            Framed::Rank => Value::Integer(self.state.size + 1),
            Framed::Total(Aggregate::Min(_) | Aggregate::Max(_)) | Framed::Last => {
                self.kept().into()
            }
            Framed::Total(function) => self.state.sum.result(function, cx),
            Framed::Nth(number) => self.rows().nth(number as usize - 1).map(value).into(),
            Framed::List => Value::Blob(cx.build(|list| {
                self.rows()
                    .filter_map(|row| value(row).bytes())
                    .for_each(|row| list.extend_from_slice(row))
            })),
        }
    }
}

/// Moves each of `sliders` to `current`, and appends a row of their results.
pub fn slide<'r, R: Iterator<Item = Update<'r>> + Clone>(
    sliders: &mut [Slider<'r, R>],
    (previous, current): (Option<&[u8]>, Row<'_>),
    cx: &Context,
    results: &mut Vec<u8>,
) {
    let starts_group = previous.is_none_or(|position| !position.starts_with(peers(current)));
    sliders.iter_mut().for_each(|slider| slider.advance(current, starts_group));
    let values: smallvec::SmallVec<[_; 8]> =
        sliders.iter().map(|slider| slider.result(cx)).collect();
    pack(results, &values, &[]);
}
