//! When a derivation reads each document: selection, delay, and the position of a read among all.

use flowc_runtime::semantics::arrival;
use flowc_runtime::sql::Value;

use super::reading::selection;
use super::scope::Scope;
use crate::ir::{Attribute, ColumnSet, Function, Literal, Operator, Part, Scalar};
use crate::rel::{Gate, Rel, RelId};

/// Builds a position, joining neighbouring constants.
#[derive(Clone, Default)]
pub struct Position(Vec<(Part, Scalar)>);

impl Position {
    #[must_use]
    pub fn then(mut self, part: Part, value: Scalar) -> Position {
        match (self.0.last_mut(), part, &value) {
            (_, Part::Number, Scalar::Literal(Literal::Integer(number))) => {
                let mut bytes = Vec::new();
                arrival::push_number(&mut bytes, number.cast_unsigned());
                return self.then(Part::Bytes, Value::Blob(&bytes).into());
            }
            (
                Some((Part::Bytes, Scalar::Literal(Literal::Blob(earlier)))),
                Part::Bytes,
                Scalar::Literal(Literal::Blob(more)),
            ) => earlier.extend(more),
            _ => self.0.push((part, value)),
        }
        self
    }

    #[must_use]
    pub fn number(self, number: usize) -> Position {
        self.then(Part::Number, Scalar::integer(number as i64))
    }

    /// Where a statement reads: after the write of the one before it, and before its own.
    #[must_use]
    pub fn read_by(self, statement: usize) -> Position {
        self.number(2 * statement)
    }

    #[must_use]
    pub fn written_by(self, statement: usize) -> Position {
        self.number(2 * statement + 1)
    }

    pub fn scalar(self) -> Scalar {
        let (parts, values) = self.0.into_iter().unzip();
        Scalar::Call(Function::Position(parts), values)
    }
}

/// Lets only the documents of `transform` through that pass `gate`.
pub fn add_gate(scope: &mut Scope, transform: usize, suffix: &str, gate: Gate, uses: ColumnSet) {
    let (name, input) =
        (format!("{}_{suffix}", scope.transform(transform).name), scope.rows(transform));
    let gated = scope.graph.add(name, None, Rel::Gate { input, gate, uses });
    scope.set_rows(transform, gated);
}

/// The columns for these `attributes` of each of these `transforms`.
pub fn columns(scope: &mut Scope, transforms: &[usize], attributes: &[Attribute]) -> ColumnSet {
    let pairs = transforms
        .iter()
        .flat_map(|transform| attributes.iter().map(move |each| (*transform, each.clone())));
    pairs.map(|(transform, attribute)| scope.column(transform, attribute)).collect()
}

/// Adds the gates that select each transform's documents and hold them until they are due. In a
/// table derivation, only the `visible` transforms need their documents held.
pub fn open(scope: &mut Scope, visible: &[usize]) {
    let (transforms, all) = (scope.transforms(), Vec::from_iter(0..scope.transforms().len()));
    for transform in all.iter().copied().filter(|each| !transforms[*each].selector.is_empty()) {
        let condition = selection(scope, transform);
        add_gate(scope, transform, "selected", Gate::Select(condition), ColumnSet::new());
    }
    let selected: Vec<RelId> = all.iter().map(|transform| scope.rows(*transform)).collect();
    for transform in all.iter().copied() {
        if scope.is_sequenced() {
            let uses = columns(scope, &all, &Attribute::HEADER.slots());
            add_gate(
                scope,
                transform,
                "due",
                Gate::Sequenced { transform, all: selected.clone() },
                uses,
            );
        } else if transforms[transform].delay > 0 {
            let uses = columns(scope, &[transform], &[Attribute::Identity, Attribute::Clock]);
            add_gate(scope, transform, "timed", Gate::RequireClock { transform }, uses);
            if visible.contains(&transform) {
                let uses = columns(scope, &all, &[Attribute::Clock]);
                add_gate(
                    scope,
                    transform,
                    "due",
                    Gate::Due { transform, clocks: selected.clone() },
                    uses,
                );
            }
        }
    }
}

pub fn open_all(scope: &mut Scope) {
    open(scope, &Vec::from_iter(0..scope.transforms().len()));
}

/// The clock of the document of `reading`, plus the delay of `transform`.
fn delayed_clock(scope: &mut Scope, transform: usize, reading: usize) -> Scalar {
    let clock = Scalar::Column(scope.column(reading, Attribute::Clock));
    match scope.transform(transform).delay {
        delay if delay == 0 || scope.is_sequenced() => clock,
        delay => clock.with(Function::Operator(Operator::Add), Scalar::integer(delay)),
    }
}

/// The time of a transform's read.
pub fn read_time(scope: &mut Scope, transform: usize) -> Scalar {
    delayed_clock(scope, transform, transform)
}

/// The arrival and the time of a transform's own read.
pub fn arrival_and_time(scope: &mut Scope, transform: usize) -> [Scalar; 2] {
    [scope.column(transform, Attribute::Arrival).into(), read_time(scope, transform)]
}

/// Where a transform's read of a document comes among all of the derivation's.
pub fn position(scope: &mut Scope, transform: usize) -> Position {
    position_of(scope, transform, transform)
}

/// Where `transform` would read the document of `reading`.
pub fn position_of(scope: &mut Scope, transform: usize, reading: usize) -> Position {
    let arrival = Scalar::Column(scope.column(reading, Attribute::Arrival));
    let (transforms, mut position) = (scope.transforms(), Position::default());
    let marker = |byte: u8| Scalar::from(Value::Blob(&[byte]));
    if scope.is_sequenced() {
        return position.then(Part::Bytes, arrival);
    } else if !scope.is_table() {
        let read =
            position.then(Part::Bytes, arrival).then(Part::Bytes, marker(arrival::PUBLICATION));
        return read.number(transform).number(0);
    }
    if (0..transforms.len()).any(|other| scope.rank(other) > 0) {
        position = position.number(scope.rank(transform));
    }
    if scope.collection().has_delay() {
        let longer = transforms.iter().filter(|other| other.delay > transforms[transform].delay);
        position = position
            .then(Part::Time, delayed_clock(scope, transform, reading))
            .number(longer.count());
    }
    position.then(Part::Bytes, arrival).then(Part::Bytes, marker(arrival::READ)).number(transform)
}
