//! The roots of a derivation: what it checks, what it gives its readers, and what it writes.

use std::collections::BTreeSet;

use flowc_runtime::spec::dataflow::{Header, Keep, View};
use flowc_runtime::spec::{CollectionId, Pipeline};

use super::publisher::readability;
use super::scope::Scope;
use super::template::{self, Template};
use crate::ir::{Attribute, Function, Query, Scalar, Step};
use crate::rel::{Rel, RelId, StatementId};
use crate::simplify;

/// Results of the derivation, as expressions over the rows of some relation.
pub struct Rows {
    /// The steps that compute the columns which the template uses.
    pub steps: Vec<Step>,
    /// The steps that run after `steps`, and stop the run if the document is invalid.
    pub checks: Vec<Step>,
    pub template: Template,
    pub key: Scalar,
    pub is_deleted: Scalar,
    /// The arrival and the time of the read that first published the key.
    pub cause: [Scalar; 2],
    /// Whether no other row has the same cause.
    pub is_only_effect: bool,
}

impl Rows {
    /// The step that leaves a table's deleted keys out, if any can be.
    fn live(&self, scope: &Scope) -> Option<Step> {
        (scope.is_table() && self.is_deleted != Scalar::FALSE)
            .then(|| Step::Filter(self.is_deleted.clone().apply(Function::Not)))
    }

    /// All its steps, up to a live row that is known to be valid.
    pub fn checked_steps(&self, scope: &Scope) -> Vec<Step> {
        let readable = readability(scope, &self.template).filter(|_| scope.is_table());
        self.steps
            .iter()
            .chain(&self.checks)
            .cloned()
            .chain(self.live(scope))
            .chain(readable)
            .collect()
    }
}

/// Documents as their readers see them, after some `steps`.
pub struct Exposed {
    pub steps: Vec<Step>,
    pub header: Header<Scalar>,
    pub document: Scalar,
    /// The template from which the document's members are taken.
    pub template: Template,
}

pub fn may_fail(steps: &[Step]) -> bool {
    let mut query = Query { steps: steps.to_vec(), outputs: Vec::new() };
    simplify::prune(&mut query);
    query.may_fail()
}

/// `input`, whose rows are identified by `key` if there is one.
pub fn rekey(scope: &mut Scope, input: RelId, key: Option<Vec<Scalar>>) -> RelId {
    key.map_or(input, |key| scope.graph.add("by_key", None, Rel::Rekey { input, key }))
}

/// Gives the roots for the results that `all` make of `input`, once that has been [`rekey`]ed.
pub fn table(
    scope: &mut Scope,
    (mut input, statement): (RelId, Option<StatementId>),
    key: Option<Vec<Scalar>>,
    all: Vec<Rows>,
    keep: Keep,
) -> Vec<RelId> {
    let mut checked: Vec<_> = all.iter().map(|rows| rows.checked_steps(scope)).collect();
    // A document is made only as it is written, long after it was checked.
    let mut unchecked: Vec<Vec<_>> = all
        .iter()
        .map(|rows| rows.steps.iter().cloned().chain(rows.live(scope)).collect())
        .collect();
    let is_checked_once =
        matches!(&checked[..], [only] if may_fail(only) && !only.iter().any(Step::multiplies));
    if is_checked_once {
        // The checked fields take no more room than the values that they are computed from, so the
        // row keeps the fields instead.
        input = scope.extend("checked", statement, input, std::mem::take(&mut checked[0]));
        unchecked[0].clear();
    }
    let (input, statement) = (rekey(scope, input, key), statement.filter(|_| !is_checked_once));

    let mut roots = Vec::new();
    if scope.is_table() && scope.readers.exist() {
        let exposed =
            all.iter().zip(checked).map(|(rows, steps)| exposed(scope, rows, steps)).collect();
        roots.extend(export_table(scope, (input, statement), exposed, keep));
    } else if checked.iter().any(|steps| may_fail(steps)) {
        checked.retain(|steps| !steps.is_empty());
        roots.push(scope.check(("check", statement), input, checked));
    }
    let (key, document) = (scope.new_column("key"), scope.new_document());
    let line = |(rows, steps): (Rows, _)| Query {
        steps,
        outputs: vec![rows.key, rows.template.document()],
    };
    let branches = all.into_iter().zip(unchecked).map(line).collect();
    let lines = Rel::Project { input, branches, columns: vec![key, document], keep };
    let input = scope.graph.add("write", statement, lines);
    roots.push(scope.graph.add("write", None, Rel::Write { input, key, document }));
    roots
}

/// Whether anything downstream of `id` orders its documents among another transform's.
fn meets_other_collections(pipeline: &Pipeline, id: CollectionId) -> bool {
    pipeline.collections.iter().enumerate().any(|(reader, collection)| {
        match collection.transforms() {
            [only] => {
                only.source == id && reader != id && meets_other_collections(pipeline, reader)
            }
            several => several.iter().any(|transform| transform.source == id),
        }
    })
}

fn exposed(scope: &Scope, rows: &Rows, steps: Vec<Step>) -> Exposed {
    let may_tie =
        !rows.is_only_effect || meets_other_collections(&scope.catalog.pipeline, scope.id);
    let [cause, clock] = rows.cause.clone();
    let arrival =
        cause.with(Function::RowArrival, if may_tie { rows.key.clone() } else { Scalar::NULL });
    let header = Header { identity: rows.key.clone(), arrival, clock };
    Exposed { steps, header, document: rows.template.document(), template: rows.template.clone() }
}

/// Adds a `Project` with a column for each of `attributes`. The first of those is the identity.
fn project(
    scope: &mut Scope,
    (name, statement): (&str, Option<StatementId>),
    (input, keep): (RelId, Keep),
    all: Vec<Exposed>,
    attributes: BTreeSet<Attribute>,
) -> (RelId, std::collections::BTreeMap<Attribute, crate::ir::ColumnId>) {
    let branch = |Exposed { steps, header, document, template }| {
        let output = |attribute: &Attribute| match attribute {
            Attribute::Identity => header.identity.clone(),
            Attribute::Arrival => header.arrival.clone(),
            Attribute::Clock => header.clock.clone(),
            Attribute::Member(name) | Attribute::Decoded(name, _) => {
                template::member(scope, &template, name)
            }
            Attribute::Document => document.clone(),
        };
        Query { steps, outputs: attributes.iter().map(output).collect() }
    };
    let branches = all.into_iter().map(branch).collect();
    let columns: Vec<_> = attributes
        .iter()
        .map(|each| scope.graph.columns.add_attribute(each.clone(), None))
        .collect();
    let projected = scope.graph.add(
        name,
        statement,
        Rel::Project { input, branches, columns: columns.clone(), keep },
    );
    (projected, attributes.into_iter().zip(columns).collect())
}

/// The root that gives the readers of a `view` the rows of `input`, if it has any readers.
pub fn export(scope: &mut Scope, view: View, input: RelId, rows: Exposed) -> Option<RelId> {
    let wanted = if view == View::Rows { &scope.readers.rows } else { &scope.readers.documents };
    let (input, attributes) =
        project(scope, ("documents", None), (input, Keep::All), vec![rows], wanted.clone()?);
    Some(scope.graph.add("export", None, Rel::Export { input, view, attributes }))
}

/// The roots that give readers a table's rows, and the changes to them.
fn export_table(
    scope: &mut Scope,
    (input, statement): (RelId, Option<StatementId>),
    all: Vec<Exposed>,
    keep: Keep,
) -> Vec<RelId> {
    let wanted = scope.readers.rows.iter().flatten().cloned();
    let wanted =
        wanted.chain([Attribute::Identity, Attribute::Clock, Attribute::Document]).collect();
    let (input, attributes) = project(scope, ("rows", statement), (input, keep), all, wanted);
    let column = |attribute| Scalar::Column(attributes[&attribute]);
    let header = Header {
        identity: column(Attribute::Identity),
        arrival: Scalar::NULL,
        clock: column(Attribute::Clock),
    };
    let row = (header, column(Attribute::Document));
    let rows =
        scope.readers.rows.is_some().then_some(Rel::Export { input, view: View::Rows, attributes });
    let rows = rows.map(|rows| scope.graph.add("export", None, rows));

    let (header, document) = (Header::from_fn(|name| scope.new_column(name)), scope.new_document());
    let history =
        scope.graph.add("history", None, Rel::History { input, row, change: (header, document) });
    let (header, template) = (header.map(Scalar::Column), Template::whole(document.into()));
    let changes = Exposed { steps: Vec::new(), header, document: document.into(), template };
    rows.into_iter().chain(export(scope, View::Documents, history, changes)).collect()
}
