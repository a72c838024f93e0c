//! Looks totals up only for the last read of each group, where that read's output replaces the others'.
//!
//! A change to one row changes the total of every later read in its group. If they all publish
//! under the group's key, only the last can be seen, and so only that one need be kept right.

use flowc_runtime::spec::dataflow::{DocumentReducer, Reducer};

use crate::ir::{ColumnSet, Function, Scalar, Step};
use crate::lower::publisher::{Publisher, facts_of};
use crate::lower::reads::{arrival_and_time, position};
use crate::lower::reduction::choose_reduction;
use crate::lower::scope::Scope;
use crate::lower::stream::identifies;
use crate::lower::template::key_parts;
use crate::rel::{Aggregate, Gather, Graph, Grouping, OnFailure, Reduce, Rel, RelId};

/// What lies between a transform's reads and a publisher.
#[derive(Default)]
struct Path {
    steps: Vec<Step>,
    /// The columns that choose the groups whose rows are looked up, if any lookup takes several rows.
    group_columns: Option<ColumnSet>,
}

impl Path {
    /// Follows `stream` back to `reads`, and gives the relation that takes those. Gives `None` if the
    /// stream has anything but steps and lookups.
    fn follow(&mut self, graph: &Graph, stream: RelId, reads: RelId) -> Option<RelId> {
        let input = match &graph[stream] {
            Rel::Extend { input, steps } => {
                self.steps.splice(0..0, steps.iter().cloned());
                *input
            }
            Rel::AsOf(lookup) => {
                if lookup.gather != Gather::One {
                    self.group_columns.get_or_insert_default().extend(lookup.key[0].free());
                }
                lookup.reads
            }
            _ => return None,
        };
        if input == reads { Some(stream) } else { self.follow(graph, input, reads) }
    }
}

/// Leaves `publisher` as it is, and gives `None`, unless the rewrite is known to be right.
pub fn keep_last_reads(scope: &mut Scope, publisher: &mut Publisher) -> Option<()> {
    // With `--rejects`, every read must run so that its failure is seen.
    (scope.is_table() && scope.on_failure == OnFailure::Stop).then_some(())?;
    let (transform, reads) = (publisher.statement.0, scope.rows(publisher.statement.0));
    let mut path = Path { steps: publisher.steps.clone(), ..Path::default() };
    let reader = path.follow(scope.graph, publisher.stream, reads)?;
    let group_columns = path.group_columns?;

    let key = key_parts(scope, &publisher.template);
    let own = scope.columns_of(transform);
    let is_group_key = key
        .iter()
        .flat_map(Scalar::free)
        .all(|column| own.contains(&column) && group_columns.contains(&column));
    // Whether a read publishes must not depend on what it looks up.
    let is_decided_by_document = path.steps.iter().all(|step| match step {
        Step::Filter(condition) => condition.free().is_subset(&own),
        Step::Aggregate { keys, .. } => keys.is_empty(),
        other => matches!(other, Step::Let { .. }),
    });
    (is_group_key
        && is_decided_by_document
        && replaces(scope, publisher)
        && !identifies(scope.graph, &key, publisher.stream))
    .then_some(())?;

    let [arrival, clock] = arrival_and_time(scope, transform);
    let first = [("first_arrival", arrival), ("first_clock", clock)].map(|(name, value)| {
        Aggregate { column: scope.new_column(name), reducer: Reducer::Earliest, value }
    });
    publisher.cause = Some(first.each_ref().map(|each| each.column.into()));
    path.steps.retain(|step| matches!(step, Step::Filter(_)));
    let grouped = Reduce {
        input: scope.extend("publishing", None, reads, path.steps),
        key: Scalar::Call(Function::Key, key.clone()),
        position: position(scope, transform).scalar(),
        key_column: scope.new_column("key"),
        aggregates: first.into(),
        document: None,
        grouping: Grouping::Reads(key.into_iter().map(|part| (part.clone(), part)).collect()),
    };
    let grouped = scope.graph.add("last_reads", None, Rel::Reduce(Box::new(grouped)));
    match &mut scope.graph[reader] {
        Rel::Extend { input, .. } => *input = grouped,
        Rel::AsOf(lookup) => lookup.reads = grouped,
        _ => unreachable!("a path has only steps and lookups"),
    }
    scope.findings.regroups_reads = true;
    scope.note("only the last read of each group is seen, so only its totals are kept up to date");
    Some(())
}

/// Whether each document that `publisher` gives leaves nothing of the earlier ones with its key.
fn replaces(scope: &mut Scope, publisher: &Publisher) -> bool {
    let reduce = choose_reduction(scope, std::slice::from_ref(publisher));
    let is_overwritten = |(name, reducer): &(String, Reducer)| {
        matches!(reducer, Reducer::Last | Reducer::Same)
            && facts_of(scope, &publisher.template.members[name]).certain
    };
    reduce.document != DocumentReducer::Fold && reduce.slots.iter().all(is_overwritten)
}
