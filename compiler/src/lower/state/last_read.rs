//! Looks totals up only for the last read of each group, where that read's output replaces the others'.
//!
//! A change to one row changes the total of every later read in its group. If they all publish
//! under the group's key, only the last can be seen, and so only that one need be kept right.

use flowc_runtime::dataflow::DocumentReducer;
use flowc_runtime::spec::Kind;

use crate::ir::{ColumnSet, Function, Scalar, Step};
use crate::lower::planner::Planner;
use crate::lower::publisher::Publisher;
use crate::lower::stream::{Grouped, Stream};
use crate::plan::{Gather, OnFailure, Reducer};

/// What lies between a transform's reads and a publisher.
#[derive(Default)]
struct Path {
    steps: Vec<Step>,
    /// The columns that choose the groups whose rows are looked up, if any lookup takes several rows.
    group_columns: Option<ColumnSet>,
}

impl Path {
    /// Follows `stream` back to its reads. Gives `None` if a read may have several rows in it.
    fn follow<'s>(&mut self, stream: &'s mut Stream) -> Option<&'s mut Stream> {
        match stream {
            Stream::Read(_) => Some(stream),
            Stream::Local { input, steps, ordinal: None } => {
                self.steps.splice(0..0, steps.iter().cloned());
                self.follow(input)
            }
            Stream::Lookup(lookup) => {
                if lookup.gather != Gather::One {
                    self.group_columns.get_or_insert_default().extend(lookup.key.free());
                }
                self.follow(&mut lookup.input)
            }
            _ => None,
        }
    }
}

impl Planner<'_> {
    /// Leaves `publisher` as it is, and gives `None`, unless the rewrite is known to be right.
    pub(super) fn keep_last_reads(&mut self, publisher: &mut Publisher) -> Option<()> {
        // To be set aside, each read has to be seen to fail.
        (self.collection().kind == Kind::Table && self.plan.on_failure == OnFailure::Stop)
            .then_some(())?;
        let (transform, mut stream) = (publisher.transform, publisher.stream.clone());
        let mut path = Path { steps: publisher.steps.clone(), ..Path::default() };
        let reads = path.follow(&mut stream)?;
        let group_columns = path.group_columns?;

        let key = self.key_parts(&publisher.template);
        let own = self.readings[transform].columns();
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
            && self.replaces(publisher)
            && !self.identifies(&key, &publisher.stream))
        .then_some(())?;

        let [arrival, clock] = self.arrival_and_time(transform);
        let first = [("first_arrival", arrival), ("first_clock", clock)]
            .map(|(name, value)| (self.plan.columns.add(name), Reducer::Earliest, value));
        publisher.cause = Some(first.each_ref().map(|(column, ..)| Scalar::Column(*column)));
        path.steps.retain(|step| matches!(step, Step::Filter(_)));
        *reads = Stream::Grouped(Box::new(Grouped {
            transform,
            steps: path.steps,
            key: Scalar::Call(Function::Key, key.clone()),
            position: self.position(transform).scalar(),
            cells: first.into(),
            equal: key.into_iter().map(|part| (part.clone(), part)).collect(),
        }));
        publisher.stream = stream;
        self.result.regroups_reads = true;
        self.note(
            "only the last read of each group is seen, so only its totals are kept up to date",
        );
        Some(())
    }

    /// Whether each document that `publisher` gives leaves nothing of the earlier ones with its key.
    fn replaces(&mut self, publisher: &Publisher) -> bool {
        let reduce = self.choose_reduction(std::slice::from_ref(publisher));
        let is_overwritten = |(name, reducer): &(String, Reducer)| {
            matches!(reducer, Reducer::Last | Reducer::Same)
                && self.facts_of(&publisher.template.members[name]).certain
        };
        reduce.document != DocumentReducer::Fold && reduce.cells.iter().all(is_overwritten)
    }
}
