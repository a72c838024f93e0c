//! Lowers a derivation that goes on after a read fails, as `--rejects` asks.
//!
//! A read that writes no table is tried first, and dropped if it fails. One that writes has to be
//! undone, which only SQLite can do. So the SQLite operator stands in for the compiled ones for as
//! long as those have a failure.

use super::derivation::Derivation;
use super::export::may_fail;
use super::inexact::{self, Origins};
use super::opaque::{self, Opaque};
use super::publisher::{self, Named, Publisher};
use super::result::{self, Published};
use super::scope::Scope;
use super::statement::Statement;
use super::{reading, reads, state};
use crate::ir::{Attribute, ColumnSet, Function, Lowered, Query, Scalar, Step, unsupported};
use crate::rel::{Gate, Grouping, OnFailure, Rel, RelId};

/// Whether a read can be tried by itself, and without effect. Fails if SQLite has to do every read.
pub fn can_screen_reads(derivation: &Derivation) -> Lowered<bool> {
    let writes = derivation.checked_statements().any(|statement| statement.writes);
    let has_seeds = derivation.tables().iter().any(|table| !table.seeds.is_empty());
    if derivation.checked_statements().any(|statement| statement.volatile) {
        return unsupported(
            "with --rejects, a read that uses random() or the current time cannot be tried first",
        );
    } else if writes && !derivation.is_table() {
        return unsupported("with --rejects, a failing read of a log has to be undone");
    } else if has_seeds && !derivation.is_table() {
        return unsupported(
            "with --rejects, a read of a log cannot be tried first on a seeded table",
        );
    }
    Ok(!writes && !has_seeds)
}

/// The gate that tries each list of `steps`, unless none can fail or failures stop the run.
fn screen(derivation: &Derivation, steps: Vec<Vec<Step>>) -> Option<Gate> {
    let failing = steps.into_iter().filter(|steps| may_fail(steps));
    let queries: Vec<_> = failing.map(|steps| Query { steps, outputs: Vec::new() }).collect();
    (derivation.on_failure == OnFailure::SetAside && !queries.is_empty())
        .then_some(Gate::Screen(queries))
}

/// Keeps from each transform the documents on which it would fail. None of them uses a table.
pub fn screen_reads(scope: &mut Scope, publishers: &mut [Publisher]) {
    if scope.on_failure == OnFailure::Stop {
        return;
    }
    for transform in 0..scope.transforms().len() {
        let mut all = vec![reading::binding_guards(scope, transform)];
        let is_own = |publisher: &Publisher| publisher.statement.0 == transform;
        for publisher in publishers.iter().filter(|publisher| is_own(publisher)) {
            let Named { mut steps, template } =
                publisher::checked(scope, publisher.steps.clone(), &publisher.template);
            steps.extend(publisher::readability(scope, &template).filter(|_| !scope.is_table()));
            all.push(steps);
        }
        let Some(gate) = screen(scope, all) else { continue };
        let uses = reads::columns(scope, &[transform], &[Attribute::Identity, Attribute::Document]);
        reads::add_gate(scope, transform, "screened", gate, uses);
        publishers
            .iter_mut()
            .filter(|each| is_own(each))
            .for_each(|each| each.stream = scope.rows(transform));
    }
}

/// The rows of `reduced` that pass `checks`.
pub fn screen_results(scope: &mut Scope, reduced: RelId, checks: Vec<Step>) -> RelId {
    screen(scope, vec![checks]).map_or(reduced, |gate| {
        scope.graph.add("valid", None, Rel::Gate { input: reduced, gate, uses: ColumnSet::new() })
    })
}

/// Gives the roots of a table derivation that writes tables.
pub fn attempt(scope: &mut Scope, statements: &[Statement]) -> Lowered<(Vec<RelId>, Origins)> {
    reads::open_all(scope);
    let transforms = 0..scope.transforms().len();
    let given = transforms.clone().map(|transform| scope.rows(transform)).collect();
    let state::Queries { publishers, checks } = state::queries(scope, statements)?;
    let reduce = result::checked_reduction(scope, &publishers)?;
    let published = Published::new(scope, &reduce);
    let compiled = result::publications(scope, &publishers, &published, None);
    let attempted = [vec![compiled], checks, reading::binding_checks(scope)].concat();
    let faults = scope.graph.add("faults", None, Rel::Faults { given, attempted });
    let origins = inexact::origins(scope, &publishers);

    let valve = |opens_on_faults| Gate::Valve { faults, opens_on_faults };
    transforms.for_each(|transform| {
        reads::add_gate(scope, transform, "failing", valve(true), ColumnSet::new())
    });
    let standing_in = opaque::sqlite_table(scope, Some(statements));
    let compiled = Rel::Gate { input: compiled, gate: valve(false), uses: ColumnSet::new() };
    let inputs =
        vec![scope.graph.add("compiled", None, compiled), split(scope, standing_in, &published)];
    let both =
        scope.graph.add("published", None, Rel::Union { inputs, columns: published.columns() });
    Ok((result::reduced(scope, both, &published, &reduce, Grouping::Publications), origins))
}

/// Gives the SQLite operator's documents the `columns` of the compiled operators' ones.
fn split(
    scope: &mut Scope,
    Opaque { rows, publication, document }: Opaque,
    columns: &Published,
) -> RelId {
    let fixed =
        [publication.key, publication.position, publication.arrival, publication.clock, document];
    let members = columns
        .members
        .keys()
        .map(|name| Scalar::Column(document).apply(Function::Child(name.clone())));
    let outputs = fixed.into_iter().map(Scalar::Column).chain(members).collect();
    scope.project(
        ("split", None),
        rows,
        vec![Query { steps: Vec::new(), outputs }],
        columns.columns(),
    )
}
