//! Reduces one value of a group's rows, in a way that lets any row be taken back.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::pick::{Candidates, Pick, Recorder, invert};
use crate::dataflow::operators::counts::count;
use crate::dataflow::operators::sum::{SqlSum, Sum};
use crate::dataflow::rows::Update;
use crate::json::{self, Pointer, order, text};
use crate::schema::Violation;
use crate::spec::dataflow::Reducer;
use crate::sql::{Context, Value};

/// One row's value, on its way into a reduction or out of it.
#[derive(Clone, Copy)]
pub struct Term<'a> {
    pub value: Value<'a>,

    pub position: &'a [u8],
    pub diff: isize,
}

#[derive(Serialize, Deserialize)]
pub enum State {
    Pick(Pick),
    Sum(Sum),
    Add(SqlSum),
    List(BTreeMap<ByteBuf, isize>),
    Merge(Merged),
    Ranked(Box<Ranked>),
}

#[derive(Default, Serialize, Deserialize)]
pub struct Merged {
    objects: isize,
    /// Each member by its name, with how many of the objects have it.
    members: BTreeMap<String, (isize, State)>,
}

/// The state of an extreme by a key. Its candidates are the objects, ordered by rank and position.
/// The reduction of each rank's tied objects has candidates of its own.
#[derive(Default, Serialize, Deserialize)]
pub struct Ranked {
    /// The greatest rank, how many objects have it, and their reduction.
    best: Option<(Vec<u8>, isize, State)>,
    /// The greatest of the ranks above the best's that the commit in hand has changed.
    #[serde(skip)]
    challenger: Option<Vec<u8>>,
}

const OBJECTS: u8 = 0;
const TIES: u8 = 1;

impl Reducer {
    pub(super) fn start(&self) -> State {
        match self {
            Reducer::Sum => State::Sum(Sum::default()),
            Reducer::Add | Reducer::Total(_) => State::Add(SqlSum::default()),
            Reducer::List => State::List(BTreeMap::new()),
            Reducer::Merge(..) => State::Merge(Merged::default()),
            Reducer::MinBy(..) | Reducer::MaxBy(..) => State::Ranked(Box::default()),
            _ => State::Pick(Pick::default()),
        }
    }

    /// The reducer of the member `name`, in a merge.
    fn of_member(&self, name: &str) -> &Reducer {
        let Reducer::Merge(named, others) = self else { unreachable!("only a merge has members") };
        named.iter().find(|(own, _)| own == name).map_or(others, |(_, reducer)| reducer)
    }

    /// The reducer of the objects that tie for best, in an extreme by a key.
    fn of_ties(&self) -> &Reducer {
        let (Reducer::MinBy(_, ties) | Reducer::MaxBy(_, ties)) = self else {
            unreachable!("only an extreme by a key has ties")
        };
        ties
    }

    /// Appends bytes that are greatest for the value that this reducer prefers.
    #[inline]
    fn rank_value(&self, value: Value<'_>, rank: &mut Vec<u8>) {
        let (start, field) = (rank.len(), || value.expect_bytes());
        match self {
            Reducer::Min | Reducer::Max => order::encode(field(), rank),
            Reducer::Least(collation) | Reducer::Greatest(collation) => {
                collation.encode(value, rank)
            }
            Reducer::MinBy(key, _) | Reducer::MaxBy(key, _) => rank_by_key(key, field(), rank),
            _ => {}
        }
        if matches!(self, Reducer::Min | Reducer::Least(_) | Reducer::MinBy(..)) {
            invert(&mut rank[start..]);
        }
    }
}

/// A missing part of the key sorts before any value.
fn rank_by_key(key: &[Pointer], object: &[u8], rank: &mut Vec<u8>) {
    let object = json::to_value(object);
    for part in key.iter().map(|pointer| pointer.get(&object)) {
        rank.push(part.is_some().into());
        part.into_iter().for_each(|part| order::encode(&json::to_text(part), rank));
    }
}

impl State {
    /// Applies one term. The recorder's path must lead to this state, and is left with undefined
    /// contents.
    #[inline]
    pub fn update(&mut self, reducer: &Reducer, term: Term<'_>, recorder: &mut Recorder) {
        let Term { value, position, diff } = term;
        match (self, reducer) {
            _ if value.is_null() && !matches!(reducer, Reducer::Earliest | Reducer::Latest) => {}
            (State::Pick(pick), Reducer::Same) if pick.value().is_null() => {
                pick.update(&[], value, None, 1)
            }
            (State::Pick(_), Reducer::Same) => {}
            (State::Pick(pick), Reducer::Witness) => pick.update(position, value, None, 1),
            (State::Pick(pick), _) => {
                let path = &mut *recorder.path;
                let start = path.len();
                reducer.rank_value(value, path);
                // Of equal extremes the last is kept, except that SQL's `max` keeps the first.
                let tie_breaker = path.len();
                path.extend_from_slice(position);
                if matches!(reducer, Reducer::First | Reducer::Earliest | Reducer::Greatest(_)) {
                    invert(&mut path[tie_breaker..]);
                }
                pick.update(&path[start..], value, None, diff);
                recorder.record(value, None, diff);
            }
            (State::Sum(sum), _) => sum.update(value.expect_bytes(), diff),
            (State::Add(sum), Reducer::Total(function)) => sum.update_as(*function, value, diff),
            (State::Add(sum), _) => sum.update(value, diff),
            (State::List(rows), _) => count(rows, ByteBuf::from(value.expect_bytes()), diff),
            (State::Merge(merged), _) => merged.update(reducer, term, recorder),
            (State::Ranked(ranked), _) => ranked.update(reducer, term, recorder),
        }
    }

    /// Ends a commit, once its candidates are in the trace. The path is as for an update.
    #[inline]
    pub fn settle(&mut self, reducer: &Reducer, candidates: &mut Candidates) {
        match self {
            State::Pick(pick) => pick.settle(candidates),
            State::Sum(_) | State::Add(_) | State::List(_) => {}
            State::Merge(merged) => merged.settle(reducer, candidates),
            State::Ranked(ranked) => ranked.settle(reducer, candidates),
        }
    }

    #[inline]
    pub fn result<'a>(
        &'a self,
        reducer: &Reducer,
        cx: &'a Context,
    ) -> Result<Value<'a>, Violation> {
        Ok(match self {
            State::Pick(pick) => pick.value(),
            State::Sum(sum) => sum.result(cx)?,
            State::Add(sum) if let Reducer::Total(function) = reducer => sum.result(*function, cx),
            State::Add(sum) => sum.added(),
            State::List(rows) => Value::Blob(cx.build(|list| {
                rows.iter().for_each(|(row, copies)| {
                    (0..*copies).for_each(|_| list.extend_from_slice(row))
                })
            })),
            State::Merge(merged) => merged.result(reducer, cx)?,
            State::Ranked(ranked) => match &ranked.best {
                Some((.., ties)) => ties.result(reducer.of_ties(), cx)?,
                None => Value::Null,
            },
        })
    }
}

/// Makes `path`, whose first `length` bytes lead to a merge, lead to its member `name`.
fn enter_member(path: &mut Vec<u8>, length: usize, name: &str) {
    path.truncate(length);
    order::encode_bytes(name.as_bytes(), path);
}

impl Merged {
    #[inline(never)]
    fn update(&mut self, reducer: &Reducer, term: Term<'_>, recorder: &mut Recorder) {
        self.objects += term.diff;
        let length = recorder.path.len();
        for (label, field) in text::members(term.value.expect_bytes()) {
            let name: String = serde_json::from_slice(label).expect("a label is a JSON string");
            let reducer = reducer.of_member(&name);
            enter_member(recorder.path, length, &name);
            let (objects, state) = self.members.entry(name).or_insert_with(|| (0, reducer.start()));
            *objects += term.diff;
            state.update(reducer, Term { value: Value::Json(field), ..term }, recorder);
        }
    }

    #[inline(never)]
    fn settle(&mut self, reducer: &Reducer, candidates: &mut Candidates) {
        self.members.retain(|_, (objects, _)| *objects != 0);
        let length = candidates.path.len();
        for (name, (_, state)) in &mut self.members {
            enter_member(candidates.path, length, name);
            state.settle(reducer.of_member(name), candidates);
        }
    }

    #[inline(never)]
    fn result<'a>(&'a self, reducer: &Reducer, cx: &'a Context) -> Result<Value<'a>, Violation> {
        let mut object = vec![b'{'];
        for (name, (_, state)) in &self.members {
            let field =
                state.result(reducer.of_member(name), cx).map_err(|fault| fault.within(name))?;
            object.extend((object.len() > 1).then_some(b','));
            json::write(&mut object, name);
            object.push(b':');
            object.extend_from_slice(field.expect_bytes());
        }
        object.push(b'}');
        Ok(if self.objects == 0 { Value::Null } else { Value::Json(cx.copy(&object)) })
    }
}

/// Makes `path`, whose first `length` bytes lead to a [`Ranked`], lead to one of its `branch`es.
fn enter_branch(path: &mut Vec<u8>, length: usize, branch: u8, rank: &[u8]) {
    path.truncate(length);
    path.push(branch);
    path.extend_from_slice(rank);
}

impl Ranked {
    #[inline(never)]
    fn update(&mut self, reducer: &Reducer, term: Term<'_>, recorder: &mut Recorder) {
        let (length, ties, mut rank) = (recorder.path.len(), reducer.of_ties(), Vec::new());
        reducer.rank_value(term.value, &mut rank);
        enter_branch(recorder.path, length, OBJECTS, &rank);
        recorder.path.extend_from_slice(term.position);
        recorder.record(term.value, None, term.diff);

        enter_branch(recorder.path, length, TIES, &rank);
        let outranks = self.best.as_ref().is_none_or(|(best, ..)| *best < rank);
        if outranks && recorder.staged.is_none() {
            self.best = Some((rank.clone(), 0, ties.start()));
        }
        match &mut self.best {
            Some((best, objects, state)) if *best == rank => {
                *objects += term.diff;
                state.update(ties, term, recorder);
            }
            // Its candidates are needed should its rank ever be the best.
            _ if recorder.staged.is_some() => {
                ties.start().update(ties, term, recorder);
                self.challenger = self.challenger.take().max(outranks.then_some(rank));
            }
            _ => {}
        }
    }

    #[inline(never)]
    fn settle(&mut self, reducer: &Reducer, candidates: &mut Candidates) {
        let (length, ties) = (candidates.path.len(), reducer.of_ties());
        let emptied = self.best.take_if(|(_, objects, _)| *objects == 0).map(|(rank, ..)| rank);
        if let Some(bound) = self.challenger.take().or(emptied) {
            enter_branch(candidates.path, length, OBJECTS, &[]);
            let mut rank = Vec::new();
            let greatest = candidates.greatest(&bound);
            greatest.inspect(|object| reducer.rank_value(object.row.get(0), &mut rank));
            if greatest.is_some() && self.best.as_ref().is_none_or(|(best, ..)| *best != rank) {
                let (mut objects, mut state, path) = (0, ties.start(), &mut Vec::new());
                for Update { key, position, row, diff } in candidates.starting_with(&rank) {
                    path.clear();
                    let mut recorded = Recorder { key, path, staged: None };
                    state.update(ties, Term { value: row.get(0), position, diff }, &mut recorded);
                    objects += diff;
                }
                self.best = Some((rank, objects, state));
            }
        }
        if let Some((rank, _, state)) = &mut self.best {
            enter_branch(candidates.path, length, TIES, rank);
            state.settle(ties, candidates);
        }
    }
}
