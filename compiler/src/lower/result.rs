//! From what is published to one document for each key.

use std::collections::{BTreeMap, BTreeSet};

use flowc_runtime::spec::dataflow::{DocumentReducer, Header, Keep, Reduce, Reducer, View};

use super::determine::origin;
use super::export::{self, Rows};
use super::publisher::{self, Named, Publisher};
use super::reduction::{check_publication_order, choose_reduction};
use super::scope::Scope;
use super::template::{self, Template};
use super::{rejects, stream};
use crate::ir::{Attribute, ColumnId, Function, Lowered, Query, Scalar, Step};
use crate::rel::{self, Aggregate, Grouping, Members, OnFailure, Rel, RelId};

/// The columns of the rows that a derivation's reduction takes.
pub struct Published {
    pub key: ColumnId,
    pub position: ColumnId,
    /// The arrival and the time of the read that publishes.
    pub cause: [ColumnId; 2],
    pub document: ColumnId,
    /// Those that are reduced by themselves, and those that a log's readers may ask for.
    pub members: BTreeMap<String, ColumnId>,
}

impl Published {
    pub fn new(scope: &mut Scope, reduce: &Reduce) -> Published {
        let read = scope.readers.documents.iter().flatten().filter(|_| !scope.is_table());
        let names = reduce
            .slots
            .iter()
            .map(|(name, _)| &name[..])
            .chain(read.filter_map(Attribute::member));
        let names: BTreeSet<String> = names.map(str::to_owned).collect();
        let [key, position, arrival, clock] =
            ["key", "position", "arrival", "clock"].map(|name| scope.new_column(name));
        let members =
            names.into_iter().map(|name| (name.clone(), scope.new_column(&name))).collect();
        Published {
            key,
            position,
            cause: [arrival, clock],
            document: scope.new_document(),
            members,
        }
    }

    pub fn columns(&self) -> Vec<ColumnId> {
        let fixed = [self.key, self.position, self.cause[0], self.cause[1], self.document];
        fixed.into_iter().chain(self.members.values().copied()).collect()
    }
}

/// Gives the roots that check, export and write the result of `publishers`.
pub fn of_publishers(scope: &mut Scope, publishers: &[Publisher]) -> Lowered<Vec<RelId>> {
    let reduce = checked_reduction(scope, publishers)?;
    scope.findings.unstable = unstable_members(scope, publishers);
    let is_single = matches!(publishers, [only] if !only.steps.iter().any(Step::multiplies));
    let only_replaces = reduce.document == DocumentReducer::Last
        && publishers
            .iter()
            .all(|each| template::is_deletion(scope, &each.template) == Scalar::FALSE);
    let needs_no_reduction = is_single || only_replaces;
    // A result that is invalid is set aside by its key, which it has only after a reduction.
    let may_be_invalid =
        !needs_no_reduction || publisher::readability(scope, &Template::default()).is_some();
    let row_key = key_within_rows(scope, publishers)
        .filter(|_| !(may_be_invalid && scope.on_failure == OnFailure::SetAside));
    let Some(row_key) = row_key else {
        let published = Published::new(scope, &reduce);
        let input = publications(scope, publishers, &published, None);
        let exports = export_log(scope, input, &published);
        return Ok(
            [exports, reduced(scope, input, &published, &reduce, Grouping::Publications)].concat()
        );
    };

    scope.note("the key determines the input row, so nothing is reduced across rows");
    let (stream, statement) = (publishers[0].stream, Some(publishers[0].statement));
    let row_key = stream::is_exchanged(scope.graph, stream).then_some(row_key);
    if needs_no_reduction {
        let keep = if is_single { Keep::All } else { Keep::LastPerKey };
        let rows = publishers.iter().map(|publisher| unreduced(scope, publisher, keep)).collect();
        return Ok(export::table(scope, (stream, statement), row_key, rows, keep));
    }
    let (input, published) =
        (export::rekey(scope, stream, row_key), Published::new(scope, &reduce));
    let input = publications(scope, publishers, &published, Some(input));
    Ok(reduced(scope, input, &published, &reduce, Grouping::PublicationsOfOneRow))
}

/// How a key's documents are reduced, unless that would show an order that SQL leaves open.
pub fn checked_reduction(scope: &mut Scope, publishers: &[Publisher]) -> Lowered<Reduce> {
    let reduce = choose_reduction(scope, publishers);
    publishers
        .iter()
        .try_for_each(|publisher| check_publication_order(scope, publisher, &reduce))?;
    Ok(reduce)
}

fn unstable_members(scope: &mut Scope, publishers: &[Publisher]) -> Members {
    let mut names = BTreeSet::new();
    for Publisher { steps, template, .. } in publishers {
        let key = template::key_parts(scope, template);
        let in_steps = steps.iter().any(|step| step.has_scalar(Scalar::is_volatile));
        if in_steps || key.iter().chain(&template.base).any(Scalar::is_volatile) {
            return Members::All;
        }
        let volatile = template.members.iter().filter(|(_, field)| field.is_volatile());
        names.extend(volatile.map(|(name, _)| name.clone()));
    }
    Members::Named(names)
}

/// If two rows of the publishers' one stream can never publish the same key, the parts of the key
/// that tell those rows apart. Every publisher takes them from the same columns.
fn key_within_rows(scope: &mut Scope, publishers: &[Publisher]) -> Option<Vec<Scalar>> {
    let stream = publishers.first()?.stream;
    let keys: Vec<_> =
        publishers.iter().map(|each| template::key_parts(scope, &each.template)).collect();
    let is_agreed = |(index, part): &(usize, &Scalar)| {
        keys.iter().all(|key| origin(&key[*index]) == origin(part))
    };
    let (agreed, columns) =
        (keys[0].iter().enumerate().filter(is_agreed), scope.graph.columns_of(stream));
    let key: Vec<_> = agreed
        .map(|(_, part)| part.clone())
        .filter(|part| part.free().is_subset(&columns))
        .collect();
    let is_one_stream = publishers.iter().all(|publisher| publisher.stream == stream);
    let is_steady = scope.findings.unstable == Members::NONE;
    (is_steady && is_one_stream && stream::identifies(scope.graph, &key, stream)).then_some(key)
}

/// The rows of a publisher whose documents are results as they stand.
fn unreduced(scope: &mut Scope, publisher: &Publisher, keep: Keep) -> Rows {
    let Named { mut steps, template } =
        publisher::checked(scope, publisher.steps.clone(), &publisher.template);
    let last_let = steps.iter().rposition(|step| !matches!(step, Step::Filter(_)));
    let checks = steps.split_off(last_let.map_or(0, |last| last + 1).max(publisher.steps.len()));
    Rows {
        steps,
        checks,
        key: template::key(scope, &template),
        template,
        is_deleted: template::is_deletion(scope, &publisher.template),
        cause: publisher::cause(scope, publisher),
        is_only_effect: keep == Keep::All && publisher.stream == scope.rows(publisher.statement.0),
    }
}

/// A row for each document that the publishers give. If there is an `input`, it stands for their stream.
pub fn publications(
    scope: &mut Scope,
    publishers: &[Publisher],
    columns: &Published,
    input: Option<RelId>,
) -> RelId {
    let mut by_stream: Vec<(&Publisher, Vec<Query>)> = Vec::new();
    for publisher in publishers {
        let branch = publication(scope, publisher, columns);
        match by_stream.iter_mut().find(|(other, _)| other.stream == publisher.stream) {
            Some((_, branches)) => branches.push(branch),
            None => by_stream.push((publisher, vec![branch])),
        }
    }
    let project = |(first, branches): (&Publisher, _)| {
        let name = format!("{}_published", scope.transform(first.statement.0).name);
        scope.project(
            (&name, Some(first.statement)),
            input.unwrap_or(first.stream),
            branches,
            columns.columns(),
        )
    };
    match Vec::from_iter(by_stream.into_iter().map(project)) {
        only if only.len() == 1 => only[0],
        parts => scope.graph.add(
            "published",
            None,
            Rel::Union { inputs: parts, columns: columns.columns() },
        ),
    }
}

fn publication(scope: &mut Scope, publisher: &Publisher, columns: &Published) -> Query {
    let mut steps = publisher.steps.clone();
    let position = publisher::position(scope, publisher, &mut steps);
    let Named { mut steps, template } = publisher::checked(scope, steps, &publisher.template);
    // A log's readers get each document as it is published.
    steps.extend(publisher::readability(scope, &template).filter(|_| !scope.is_table()));
    let [arrival, clock] = publisher::cause(scope, publisher);
    let mut outputs =
        vec![template::key(scope, &template), position, arrival, clock, template.document()];
    outputs.extend(columns.members.keys().map(|name| template::member(scope, &template, name)));
    Query { steps, outputs }
}

/// The root that gives a log's readers its documents, if it has any.
fn export_log(scope: &mut Scope, input: RelId, published: &Published) -> Vec<RelId> {
    let members = published.members.iter().map(|(name, column)| (name.clone(), (*column).into()));
    let template = Template { base: None, members: members.collect() };
    let header =
        Header { identity: published.key, arrival: published.position, clock: published.cause[1] };
    let rows = export::Exposed {
        steps: Vec::new(),
        header: header.map(Scalar::Column),
        document: published.document.into(),
        template,
    };
    Vec::from_iter(
        (!scope.is_table()).then(|| export::export(scope, View::Documents, input, rows)).flatten(),
    )
}

/// Gives the roots that check, export and write the reduction of `input`.
pub fn reduced(
    scope: &mut Scope,
    input: RelId,
    published: &Published,
    reduce: &Reduce,
    grouping: Grouping,
) -> Vec<RelId> {
    let mut aggregate = |name: &str, reducer, value: ColumnId| Aggregate {
        column: scope.new_column(name),
        reducer,
        value: value.into(),
    };
    let members = reduce
        .slots
        .iter()
        .map(|(name, reducer)| aggregate(name, reducer.clone(), published.members[name]));
    let members: Vec<_> = members.collect();
    let first = [("first_arrival", published.cause[0]), ("first_clock", published.cause[1])];
    let first = first.map(|(name, value)| aggregate(name, Reducer::Earliest, value));
    let key_column = scope.new_column("key");
    let whole = (reduce.document != DocumentReducer::None).then(|| scope.new_document());

    let named = reduce
        .slots
        .iter()
        .zip(&members)
        .map(|((name, _), each)| (name.clone(), each.column.into()));
    let template = Template { base: whole.map(Scalar::Column), members: named.collect() };
    let check = whole
        .is_none()
        .then(|| publisher::validation(scope, &template, Function::CheckReduced(scope.id)));
    let rows = Rows {
        steps: Vec::new(),
        checks: Vec::from_iter(check.flatten()),
        key: key_column.into(),
        is_deleted: match reduce.document {
            DocumentReducer::Fold => Scalar::FALSE,
            _ => template::is_deletion(scope, &template),
        },
        template,
        cause: first.each_ref().map(|each| each.column.into()),
        is_only_effect: false,
    };
    let reduction = rel::Reduce {
        input,
        key: published.key.into(),
        position: published.position.into(),
        key_column,
        aggregates: members.into_iter().chain(first).collect(),
        document: whole.map(|whole| (whole, reduce.document, published.document.into())),
        grouping,
    };
    let reduced = scope.graph.add("reduced", None, Rel::Reduce(Box::new(reduction)));
    let checks = rows.checked_steps(scope);
    let valid = rejects::screen_results(scope, reduced, checks);
    export::table(scope, (valid, None), None, vec![rows], Keep::All)
}
