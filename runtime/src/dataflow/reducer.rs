//! Reduces one value of a group's rows, in a way that lets any row be taken back.

use std::collections::BTreeMap;

use super::cells::{Cells, pack};
use super::counts::count;
use super::pick::{Pick, invert};
use super::row::Row;
use super::sum::{SqlSum, Sum};
use crate::json::{self, Pointer, order, text};
use crate::schema::Violation;
use crate::sql::{Collation, Context, Value};

/// How one field is reduced. Rows that lack the field do not count, unless it says so.
#[derive(Clone, Debug, PartialEq)]
pub enum Reducer {
    /// The same in every row of a group.
    Same,
    /// The cell of the first row, even if it is NULL.
    Earliest,
    First,
    Last,
    Min,
    Max,
    Sum,
    /// Merges objects: these members each in their own way, and the others alike.
    Merge(Vec<(String, Reducer)>, Box<Reducer>),
    /// Takes the objects that are least by this key, and reduces those.
    MinBy(Vec<Pointer>, Box<Reducer>),
    MaxBy(Vec<Pointer>, Box<Reducer>),
    /// The cell of the last row, even if it is NULL.
    Latest,
    /// These three are for SQL values, and not for fields.
    Add,
    Least(Collation),
    Greatest(Collation),
}

/// One row's value, on its way into a reduction or out of it.
#[derive(Clone, Copy)]
pub struct Term<'a> {
    pub value: Value<'a>,
    /// A row whose only cell is the value.
    pub cell: Row<'a>,
    pub position: &'a [u8],
    pub diff: isize,
    /// Nothing will ever be taken back, so only the result need be kept.
    pub append_only: bool,
}

pub enum State {
    /// The packed value, once there is one.
    Same(Vec<u8>),
    Pick(Pick),
    Sum(Sum),
    Add(SqlSum),
    Merge(Merged),
    Ranked(Box<Ranked>),
}

#[derive(Default)]
pub struct Merged {
    objects: isize,
    /// Each member by its name, with how many of the objects have it.
    members: BTreeMap<String, (isize, State)>,
}

#[derive(Default)]
pub struct Ranked {
    /// The rank, the position and the text of each object. The best has the greatest rank.
    objects: BTreeMap<[Box<[u8]>; 3], isize>,
    /// The best rank when it was last asked for, and the reduction of the objects that have it.
    best: Option<(Box<[u8]>, State)>,
}

impl Reducer {
    pub(super) fn start(&self) -> State {
        match self {
            Reducer::Same => State::Same(Vec::new()),
            Reducer::Sum => State::Sum(Sum::default()),
            Reducer::Add => State::Add(SqlSum::default()),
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

    /// Sets `rank` to bytes that are greatest for the value that this reducer prefers.
    #[inline]
    fn rank_value(&self, value: Value<'_>, rank: &mut Vec<u8>) {
        rank.clear();
        let field = || value.bytes().unwrap_or_default();
        match self {
            Reducer::Min | Reducer::Max => order::encode(field(), rank),
            Reducer::Least(collation) | Reducer::Greatest(collation) => {
                collation.encode(value, rank)
            }
            Reducer::MinBy(key, _) | Reducer::MaxBy(key, _) => rank_by_key(key, field(), rank),
            _ => {}
        }
        if matches!(self, Reducer::Min | Reducer::Least(_) | Reducer::MinBy(..)) {
            invert(rank);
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
    #[inline]
    pub fn update(&mut self, reducer: &Reducer, term: Term<'_>, rank: &mut Vec<u8>) {
        let Term { value, diff, .. } = term;
        match self {
            _ if value.is_null() && !matches!(reducer, Reducer::Earliest | Reducer::Latest) => {}
            State::Same(same) if same.is_empty() => pack(same, value),
            State::Same(_) => {}
            State::Sum(sum) => sum.update(value.bytes().unwrap_or_default(), diff),
            State::Add(sum) => sum.update(value, diff),
            State::Pick(pick) => {
                // Of equal extremes the last is kept, except that SQL's `max` keeps the first.
                reducer.rank_value(value, rank);
                let start = rank.len();
                rank.extend_from_slice(term.position);
                if matches!(reducer, Reducer::First | Reducer::Earliest | Reducer::Greatest(_)) {
                    invert(&mut rank[start..]);
                }
                pick.update(rank, term.cell, diff, term.append_only);
            }
            State::Merge(merged) => merged.update(reducer, term, rank),
            State::Ranked(ranked) => ranked.update(reducer, term, rank),
        }
    }

    /// Updates the state with a `field` that is not a cell of any row.
    fn update_with(&mut self, reducer: &Reducer, field: &[u8], term: Term<'_>, rank: &mut Vec<u8>) {
        let (value, mut packed) = (Value::Json(field), Vec::new());
        pack(&mut packed, value);
        self.update(
            reducer,
            Term { value, cell: Row { packed: &packed, shared: None }, ..term },
            rank,
        );
    }

    /// Call it between commits, when all that was taken back had been added.
    #[inline]
    pub fn result<'a>(
        &'a mut self,
        reducer: &Reducer,
        cx: &'a Context,
    ) -> Result<Value<'a>, Violation> {
        Ok(match self {
            State::Same(same) => Cells::of(same).after(0),
            State::Pick(pick) => pick.settle().map_or(Value::Null, |best| best.cell(0)),
            State::Sum(sum) => sum.result(cx)?,
            State::Add(sum) => sum.added(),
            State::Merge(merged) => merged.result(reducer, cx)?,
            State::Ranked(ranked) => ranked.result(reducer, cx)?,
        })
    }
}

impl Merged {
    #[inline(never)]
    fn update(&mut self, reducer: &Reducer, term: Term<'_>, rank: &mut Vec<u8>) {
        self.objects += term.diff;
        for (label, field) in text::members(term.value.bytes().expect("a field is text")) {
            let name: String = serde_json::from_slice(label).expect("a label is a JSON string");
            let reducer = reducer.of_member(&name);
            let (objects, state) = self.members.entry(name).or_insert_with(|| (0, reducer.start()));
            *objects += term.diff;
            state.update_with(reducer, field, term, rank);
        }
    }

    #[inline(never)]
    fn result<'a>(
        &'a mut self,
        reducer: &Reducer,
        cx: &'a Context,
    ) -> Result<Value<'a>, Violation> {
        self.members.retain(|_, (objects, _)| *objects != 0);
        let mut object = vec![b'{'];
        for (name, (_, state)) in &mut self.members {
            let field =
                state.result(reducer.of_member(name), cx).map_err(|fault| fault.within(name))?;
            object.extend((object.len() > 1).then_some(b','));
            json::write(&mut object, name);
            object.push(b':');
            object.extend_from_slice(field.bytes().expect("some object has the member"));
        }
        object.push(b'}');
        Ok(if self.objects == 0 { Value::Null } else { Value::Json(cx.copy(&object)) })
    }
}

impl Ranked {
    #[inline(never)]
    fn update(&mut self, reducer: &Reducer, term: Term<'_>, scratch: &mut Vec<u8>) {
        reducer.rank_value(term.value, scratch);
        let (rank, ties) = (Box::<[u8]>::from(&scratch[..]), reducer.of_ties());
        if term.append_only && self.best.as_ref().is_none_or(|(best, _)| *best < rank) {
            self.best = Some((rank.clone(), ties.start()));
        }
        if let Some((_, state)) = self.best.as_mut().filter(|(best, _)| *best == rank) {
            state.update(ties, term, scratch);
        }
        if !term.append_only {
            let object = term.value.bytes().expect("a field is text");
            count(&mut self.objects, [rank, term.position.into(), object.into()], term.diff);
        }
    }

    #[inline(never)]
    fn result<'a>(
        &'a mut self,
        reducer: &Reducer,
        cx: &'a Context,
    ) -> Result<Value<'a>, Violation> {
        let ties = reducer.of_ties();
        if let Some([rank, ..]) = self.objects.keys().next_back()
            && self.best.as_ref().is_none_or(|(best, _)| best != rank)
        {
            let (mut state, mut scratch) = (ties.start(), Vec::new());
            let tied = self.objects.iter().rev().take_while(|([own, ..], _)| own == rank);
            for ([_, position, object], diff) in tied {
                let (value, cell) = (Value::Null, Row { packed: &[], shared: None });
                let term = Term { value, cell, position, diff: *diff, append_only: false };
                state.update_with(ties, object, term, &mut scratch);
            }
            self.best = Some((rank.clone(), state));
        }
        self.best.as_mut().map_or(Ok(Value::Null), |(_, state)| state.result(ties, cx))
    }
}
