//! What a derivation keeps, and what one change to its input costs it.

use flowc_runtime::spec::dataflow::{DocumentReducer, Partitioning, Reduce, Reducer};
use flowc_runtime::spec::{Collection, Kind};

use super::{DerivationPlan, Gather, Op};

/// How much state a derivation keeps, ordered from least to most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    None,
    PerKey,
    PerRow,
    /// Only the lambdas or the module know how much.
    Opaque,
}

/// What one change costs a derivation, ordered from least to most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cost {
    Row,
    Document,
    Matches,
    Frames,
    AffectedReads,
    Group,
    Everything,
}

impl State {
    pub fn words(self) -> &'static str {
        match self {
            State::None => "none",
            State::PerKey => "for each key",
            State::PerRow => "for each row",
            State::Opaque => "what its code keeps",
        }
    }
}

impl Cost {
    pub fn words(self) -> &'static str {
        match self {
            Cost::Row => "its own row",
            Cost::Document => "its key's whole document",
            Cost::Matches => "the rows that it joins",
            Cost::Frames => "the rows whose frames hold it",
            Cost::AffectedReads => "the reads that see it",
            Cost::Group => "every row of its group",
            Cost::Everything => "every row",
        }
    }
}

/// The most that any operator of the derivation keeps, and the most that any costs.
pub fn of_derivation(collection: &Collection, plan: &DerivationPlan) -> (State, Cost) {
    let each = plan.nodes.iter().map(|node| of_operator(collection, &node.op));
    each.fold((State::None, Cost::Row), |most, own| (most.0.max(own.0), most.1.max(own.1)))
}

/// Whether a reduction can take a row back without keeping the rows.
pub fn keeps_only_totals(reduce: &Reduce) -> bool {
    fn is_total(reducer: &Reducer) -> bool {
        match reducer {
            Reducer::Same | Reducer::Sum | Reducer::Add | Reducer::Total(_) | Reducer::Witness => {
                true
            }
            Reducer::Merge(named, others) => {
                is_total(others) && named.iter().all(|(_, own)| is_total(own))
            }
            _ => false,
        }
    }
    reduce.document == DocumentReducer::None
        && reduce.slots.iter().all(|(_, reducer)| is_total(reducer))
}

pub fn of_operator(collection: &Collection, op: &Op) -> (State, Cost) {
    let is_log = collection.kind == Kind::Log;
    match op {
        Op::AsOf { gather: Gather::List(None), .. } => (State::PerRow, Cost::Group),
        Op::Reduce(Reduce { document: DocumentReducer::Fold, .. }) if is_log => {
            (State::PerKey, Cost::Document)
        }
        Op::Reduce(_) | Op::Versions { .. } if is_log => (State::PerKey, Cost::Row),
        Op::AsOf { .. } if is_log => (State::PerRow, Cost::Row),
        Op::Reduce(reduce) if keeps_only_totals(reduce) => (State::PerKey, Cost::Row),
        Op::Reduce(Reduce { document: DocumentReducer::Fold, .. })
        | Op::SqliteTable(Partitioning::ByValue(_)) => (State::PerRow, Cost::Group),
        Op::SqliteTable(Partitioning::Whole) => (State::PerRow, Cost::Everything),
        Op::ModuleTable(_) if collection.module().is_some_and(|module| module.keeps_state) => {
            (State::PerRow, Cost::Everything)
        }
        Op::AsOf { .. } | Op::Versions { .. } => (State::PerRow, Cost::AffectedReads),
        Op::LambdaLog => (State::Opaque, Cost::Row),
        Op::Join(_) | Op::LeftJoin(_) | Op::RangeJoin(_) | Op::Iterate { .. } => {
            (State::PerRow, Cost::Matches)
        }
        Op::Window { .. } => (State::PerRow, Cost::Frames),
        Op::Reduce(_)
        | Op::Arrange
        | Op::TopK(_)
        | Op::MapOnce(_)
        | Op::Release { .. }
        | Op::Sequence(_)
        | Op::Valve { .. }
        | Op::ModuleTable(_)
        | Op::SqliteTable(Partitioning::ByRead) => (State::PerRow, Cost::Row),
        _ => (State::None, Cost::Row),
    }
}
