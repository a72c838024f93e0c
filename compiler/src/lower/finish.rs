//! From what is published to the derived collection: reduction, output, and what readers are given.

use std::collections::BTreeSet;

use flowc_runtime::dataflow::{DocumentReducer, Keep};
use flowc_runtime::spec::{CollectionId, Kind};

use super::determine::origin;
use super::exposed_cells;
use super::planner::Planner;
use super::publisher::{Named, Publisher};
use super::stream::{Stream, free};
use super::template::Template;
use crate::ir::{ColumnId, Function, Lowered, Need, Query, Scalar, Step};
use crate::optimize;
use crate::plan::{Layout, Members, NodeId, OnFailure, Op, Program, Reduce, Reducer, Site};

/// Rows of the collection, as an expression over the rows of some node.
pub struct View {
    /// Leads to the template.
    pub steps: Vec<Step>,
    /// Follows `steps`, and stops the run if the document is invalid.
    pub checks: Vec<Step>,
    pub template: Template,
    pub key: Scalar,
    /// The arrival and the time of the read that first published the key.
    pub cause: [Scalar; 2],
    /// Whether no other row has the same cause.
    pub is_only_effect: bool,
}

impl Planner<'_> {
    pub fn finish(&mut self, publishers: &[Publisher]) -> Lowered<()> {
        let (reduce, named_cells) = self.checked_reduction(publishers)?;
        self.note_unstable(publishers);
        let is_single = matches!(publishers, [only] if !only.steps.iter().any(Step::multiplies));
        let only_replaces = reduce.document == DocumentReducer::Last
            && publishers.iter().all(|p| self.is_deletion(&p.template) == Scalar::FALSE);
        let needs_no_reduction = is_single || only_replaces;
        // A result that is invalid is set aside by its key, which it has only after a reduction.
        let may_be_invalid =
            !needs_no_reduction || self.readability(&Template::default()).is_some();
        let is_local = self.keys_stay_within_rows(publishers)
            && !(may_be_invalid && self.plan.on_failure == OnFailure::SetAside);
        if is_local {
            self.note("the key determines the input row, so nothing is reduced across rows");
        }
        if is_local && needs_no_reduction {
            self.finish_without_reduction(
                publishers,
                if is_single { Keep::All } else { Keep::LastPerKey },
            );
            return Ok(());
        }

        let reduced = if is_local {
            let mut program = publishers
                .iter()
                .map(|publisher| self.contribution(publisher, &reduce, named_cells, None))
                .collect();
            let (input, site) = self.local_input(publishers, &mut [&mut program]);
            self.add(
                "reduced",
                Op::MapAndReduce { site, program, reduce: reduce.clone() },
                &[input],
                None,
            )
        } else {
            let published = self.publish(publishers, &reduce, named_cells);
            self.add("reduced", Op::Reduce(reduce.clone()), &[published], None)
        };
        self.finish_reduced(reduced, &reduce, named_cells);
        Ok(())
    }

    /// How a key's documents are reduced, and how many of the cells are members of the document.
    pub fn checked_reduction(&mut self, publishers: &[Publisher]) -> Lowered<(Reduce, usize)> {
        let mut reduce = self.choose_reduction(publishers);
        publishers
            .iter()
            .try_for_each(|publisher| self.check_publication_order(publisher, &reduce))?;
        let (named, needs) = (reduce.cells.len(), self.demand.rows.clone().unwrap_or_default());
        if needs.contains(&Need::Arrival) || needs.contains(&Need::Clock) {
            reduce.cells.extend(
                ["first_arrival", "first_clock"].map(|name| (name.to_owned(), Reducer::Earliest)),
            );
        }
        Ok((reduce, named))
    }

    fn note_unstable(&mut self, publishers: &[Publisher]) {
        let mut fields = BTreeSet::new();
        for publisher in publishers {
            let key = self.key_parts(&publisher.template);
            let in_steps = publisher.steps.iter().any(|step| step.has_scalar(Scalar::is_volatile));
            if in_steps || key.iter().chain(&publisher.template.base).any(Scalar::is_volatile) {
                self.result.unstable = Members::All;
                return;
            }
            fields.extend(
                publisher
                    .template
                    .members
                    .iter()
                    .filter(|(_, field)| field.is_volatile())
                    .map(|(name, _)| name.clone()),
            );
        }
        self.result.unstable = Members::Named(fields);
    }

    /// The parts of the key that every publisher takes from the same columns of its stream.
    fn common_key(&mut self, publishers: &[Publisher]) -> Vec<Scalar> {
        let keys: Vec<_> =
            publishers.iter().map(|publisher| self.key_parts(&publisher.template)).collect();
        let agreed = |(index, part): &(usize, &Scalar)| {
            keys.iter().all(|key| origin(&key[*index]) == origin(part))
        };
        let columns = self.columns_of(&publishers[0].stream);
        keys[0]
            .iter()
            .enumerate()
            .filter(agreed)
            .map(|(_, part)| part.clone())
            .filter(|part| part.free().is_subset(&columns))
            .collect()
    }

    /// Whether two rows of the input can never publish the same key.
    fn keys_stay_within_rows(&mut self, publishers: &[Publisher]) -> bool {
        let Some(first) = publishers.first() else { return false };
        let is_one_stream = publishers.iter().all(|publisher| {
            publisher.stream == first.stream && publisher.transform == first.transform
        });
        let key = self.common_key(publishers);
        self.result.unstable == Members::NONE
            && is_one_stream
            && self.identifies(&key, &first.stream)
    }

    /// The rows of publishers that share a stream, with the old and the new row of a key on one worker.
    fn local_input(
        &mut self,
        publishers: &[Publisher],
        programs: &mut [&mut Program],
    ) -> (NodeId, Site) {
        let Publisher { stream, transform, .. } = &publishers[0];
        if !stream.is_exchanged() {
            return self.input_of(stream, *transform, programs);
        }
        let mut route = vec![Query {
            steps: Vec::new(),
            outputs: vec![Scalar::Call(Function::Key, self.common_key(publishers)), Scalar::NULL],
        }];
        let mut all: Vec<_> =
            programs.iter_mut().map(|program| &mut **program).chain([&mut route]).collect();
        let (input, site) = self.input_of(stream, *transform, &mut all);
        (self.add("regrouped", Op::Regroup(route), &[input], None), site)
    }

    /// Follows the SQLite operator, whose rows are whole documents that have been validated.
    pub fn finish_published(&mut self, published: NodeId) {
        let (layout, header, document) = self.standard_layout();
        self.result.nodes[published].layout = Some(layout);
        let template = Template::whole(document.into());
        let mut cells = Vec::new();
        if self.collection().kind == Kind::Log {
            self.provide_documents(
                published,
                Vec::from_iter(self.readability(&template)),
                &template,
                header.map(Scalar::Column),
            );
        } else if self.demand.rows.is_some() {
            cells.extend(
                ["first_arrival", "first_clock"].map(|name| (name.to_owned(), Reducer::Earliest)),
            );
        }
        let reduce = Reduce { collection: self.id, cells, document: self.whole_document_reducer() };
        let reduced = self.add("reduced", Op::Reduce(reduce.clone()), &[published], None);
        self.finish_reduced(reduced, &reduce, 0);
    }

    fn key_of(&mut self, template: &Template) -> Scalar {
        Scalar::Call(Function::Key, self.key_parts(template))
    }

    fn finish_without_reduction(&mut self, publishers: &[Publisher], keep: Keep) {
        let mut views = Vec::new();
        for publisher in publishers {
            let Named { mut steps, template } =
                self.checked(publisher.steps.clone(), &publisher.template);
            let checks = steps.split_off(
                steps
                    .iter()
                    .rposition(|step| !matches!(step, Step::Filter(_)))
                    .map_or(0, |last| last + 1)
                    .max(publisher.steps.len()),
            );
            let deleted = self.is_deletion(&publisher.template);
            let (key, cause) = (self.key_of(&template), self.cause(publisher));
            let is_only_effect = keep == Keep::All && matches!(publisher.stream, Stream::Read(_));
            views.push((View { steps, checks, template, key, cause, is_only_effect }, deleted));
        }
        let [mut rows, mut write] = self.view_programs(views);

        let (input, site) = self.local_input(publishers, &mut [&mut rows, &mut write]);
        self.add_outputs(input, site, keep, [rows, write]);
    }

    /// For views, each with whether it is a deletion: the program that checks the rows and gives
    /// readers what they need, and the one that writes them.
    fn view_programs(&mut self, views: Vec<(View, Scalar)>) -> [Program; 2] {
        let (mut rows, mut write) = (Vec::new(), Vec::new());
        let is_table = self.collection().kind == Kind::Table;
        for (
            View { steps, checks, template, key, cause: [arrival, clock], is_only_effect },
            deleted,
        ) in views
        {
            let live = Vec::from_iter(
                (is_table && deleted != Scalar::FALSE)
                    .then(|| Step::Filter(deleted.apply(Function::Not))),
            );
            write.push(Query {
                steps: [&steps[..], &live].concat(),
                outputs: vec![key.clone(), template.document()],
            });
            let readable = Vec::from_iter(self.readability(&template).filter(|_| is_table));
            let may_tie = !is_only_effect || self.meets_other_collections(self.id);
            let tie_breaker = if may_tie { key.clone() } else { Scalar::NULL };
            let header = [key, arrival.with(Function::RowArrival, tie_breaker), clock];
            let outputs = self
                .demand
                .rows
                .as_ref()
                .map(|needs| self.exposure(needs, &template, header))
                .unwrap_or_default();
            rows.push(Query { steps: [steps, checks, live, readable].concat(), outputs });
        }
        [rows, write]
    }

    /// Whether anything downstream of `id` orders its documents among another transform's.
    fn meets_other_collections(&self, id: CollectionId) -> bool {
        let mut readers = self.catalog.pipeline.collections.iter().enumerate();
        readers.any(|(reader, collection)| match collection.transforms() {
            [only] => only.source == id && reader != id && self.meets_other_collections(reader),
            several => several.iter().any(|transform| transform.source == id),
        })
    }

    /// The outputs that give a reader what it `needs` of a document.
    pub fn exposure(
        &mut self,
        needs: &BTreeSet<Need>,
        template: &Template,
        [identity, arrival, clock]: [Scalar; 3],
    ) -> Vec<Scalar> {
        let output = |need: Need| match need {
            Need::Identity => identity.clone(),
            _ if !needs.contains(&need) => Scalar::NULL,
            Need::Arrival => arrival.clone(),
            Need::Clock => clock.clone(),
            Need::Member(name) => self.member(template, &name),
            Need::Document => template.document(),
        };
        exposed_cells(needs).into_iter().chain([Need::Document]).map(output).collect()
    }

    fn add_outputs(
        &mut self,
        input: NodeId,
        site: Site,
        keep: Keep,
        [mut rows, write]: [Program; 2],
    ) {
        let is_provided = self.demand.rows.is_some();
        if is_provided || rows.iter().any(Query::may_fail) {
            rows.retain(|query| is_provided || !query.steps.is_empty());
            let (name, keep) = if is_provided { ("rows", keep) } else { ("check", Keep::All) };
            let rows = self.add(
                name,
                Op::Map { site, keep, program: rows },
                &[input],
                Some(Layout::default()),
            );
            if is_provided {
                self.add("provide", Op::Provide { rows: true }, &[rows], None);
            }
            if self.demand.documents.is_some() && self.collection().kind == Kind::Table {
                let (layout, [key, arrival, clock], document) = self.standard_layout();
                let history = self.add("history", Op::History, &[rows], Some(layout));
                self.provide_documents(
                    history,
                    Vec::new(),
                    &Template::whole(document.into()),
                    [key, arrival, clock].map(Scalar::Column),
                );
            }
        }
        self.add("write", Op::Write { keep, program: write }, &[input], None);
    }

    /// Rows of a key, an arrival and a clock, with a document.
    pub fn standard_layout(&mut self) -> (Layout, [ColumnId; 3], ColumnId) {
        let header = ["key", "arrival", "clock"].map(|name| self.plan.columns.add(name));
        let document = self.plan.columns.add("whole");
        (Layout { cells: header.map(Some).to_vec(), document: Some(document) }, header, document)
    }

    fn provide_documents(
        &mut self,
        input: NodeId,
        steps: Vec<Step>,
        template: &Template,
        header: [Scalar; 3],
    ) {
        let Some(needs) = &self.demand.documents else { return };
        let program = vec![Query { steps, outputs: self.exposure(needs, template, header) }];
        let documents = self.add(
            "documents",
            Op::Map { site: Site::Result, keep: Keep::All, program },
            &[input],
            Some(Layout::default()),
        );
        self.add("provide", Op::Provide { rows: false }, &[documents], None);
    }

    /// Adds the nodes that give a reduction its rows. The first `named` cells are members of the document.
    pub fn publish(&mut self, publishers: &[Publisher], reduce: &Reduce, named: usize) -> NodeId {
        // A log's readers get each document as it is published, so that is carried too.
        let passed_on =
            self.demand.documents.as_ref().filter(|_| self.collection().kind == Kind::Log);
        let mut programs: Vec<(&Publisher, Program)> = Vec::new();
        for publisher in publishers {
            let query = self.contribution(publisher, reduce, named, passed_on);
            match programs.iter_mut().find(|(other, _)| {
                other.stream == publisher.stream && other.transform == publisher.transform
            }) {
                Some((_, program)) => program.push(query),
                None => programs.push((publisher, vec![query])),
            }
        }

        let passed_cells =
            passed_on.map(|needs| exposed_cells(needs).split_off(2)).unwrap_or_default();
        let [key, position, document] =
            ["key", "position", "whole"].map(|name| self.plan.columns.add(name));
        let name_of = |need: &Need| {
            if let Need::Member(name) = need { name.clone() } else { "clock".to_owned() }
        };
        let passed: Vec<_> =
            passed_cells.iter().map(|need| self.plan.columns.add(&name_of(need))).collect();
        let cells = [Some(key), Some(position)]
            .into_iter()
            .chain(reduce.cells.iter().map(|_| None))
            .chain(passed.iter().copied().map(Some));
        let layout = Layout { cells: cells.collect(), document: Some(document) };
        let parts: Vec<_> = programs
            .into_iter()
            .map(|(first, program)| {
                self.map(
                    &format!("{}_published", self.transform(first.transform).name),
                    &first.stream,
                    first.transform,
                    program,
                    layout.clone(),
                )
            })
            .collect();
        let published = if let [only] = parts[..] {
            only
        } else {
            self.add("published", Op::Concat, &parts, Some(layout))
        };
        if let Some(needs) = passed_on {
            let document =
                if needs.contains(&Need::Document) { document.into() } else { Scalar::NULL };
            let outputs = [key, position]
                .into_iter()
                .chain(passed)
                .map(Scalar::Column)
                .chain([document])
                .collect();
            let program = vec![Query { steps: Vec::new(), outputs }];
            let documents = self.add(
                "documents",
                Op::Map { site: Site::Result, keep: Keep::All, program },
                &[published],
                Some(Layout::default()),
            );
            self.add("provide", Op::Provide { rows: false }, &[documents], None);
        }
        published
    }

    /// The row that one publication adds to its key's reduction.
    fn contribution(
        &mut self,
        publisher: &Publisher,
        reduce: &Reduce,
        named: usize,
        passed_on: Option<&BTreeSet<Need>>,
    ) -> Query {
        let by_order = reduce.document != DocumentReducer::None
            || reduce
                .cells
                .iter()
                .any(|(_, reducer)| !matches!(reducer, Reducer::Same | Reducer::Sum));
        let mut steps = publisher.steps.clone();
        let ordered = by_order || passed_on.is_some_and(|needs| needs.contains(&Need::Arrival));
        let position =
            if ordered { self.publication_position(publisher, &mut steps) } else { Scalar::NULL };
        let Named { mut steps, template } = self.checked(steps, &publisher.template);
        let [arrival, clock] = self.cause(publisher);

        let mut outputs = vec![self.key_of(&template), position];
        outputs.extend(reduce.cells[..named].iter().map(|(name, _)| self.member(&template, name)));
        if reduce.cells.len() > named {
            let needs = self.demand.rows.clone().unwrap_or_default();
            outputs.extend(
                [(Need::Arrival, arrival), (Need::Clock, clock.clone())]
                    .map(|(need, value)| if needs.contains(&need) { value } else { Scalar::NULL }),
            );
        }
        let mut document = if reduce.document == DocumentReducer::None {
            Scalar::NULL
        } else {
            template.document()
        };
        if let Some(needs) = passed_on {
            steps.extend(self.readability(&template));
            let mut exposed = self.exposure(needs, &template, [Scalar::NULL, Scalar::NULL, clock]);
            document = exposed.pop().filter(|exposed| *exposed != Scalar::NULL).unwrap_or(document);
            outputs.extend(exposed.into_iter().skip(2));
        }
        outputs.push(document);
        Query { steps, outputs }
    }

    /// Names the columns of the node that reduces, and adds what follows it.
    pub fn finish_reduced(&mut self, reduced: NodeId, reduce: &Reduce, named: usize) {
        let [key, document] = ["key", "whole"].map(|name| self.plan.columns.add(name));
        let cells: Vec<_> =
            reduce.cells.iter().map(|(name, _)| self.plan.columns.add(name)).collect();
        self.result.nodes[reduced].layout = Some(Layout {
            cells: [key].iter().chain(&cells).copied().map(Some).collect(),
            document: Some(document),
        });

        let (template, checks) = if reduce.document == DocumentReducer::None {
            let members = reduce.cells[..named]
                .iter()
                .zip(&cells)
                .map(|((name, _), column)| (name.clone(), Scalar::Column(*column)));
            let template = Template { base: None, members: members.collect() };
            let checks = self.validation(&template, Function::CheckReduced(self.id));
            (template, checks)
        } else {
            (Template::whole(document.into()), None)
        };
        let cause = [0, 1].map(|index| {
            cells.get(named + index).map_or(Scalar::NULL, |column| Scalar::Column(*column))
        });
        let deleted = if reduce.document == DocumentReducer::Fold {
            Scalar::FALSE
        } else {
            self.is_deletion(&template)
        };
        let view = View {
            steps: Vec::new(),
            checks: Vec::from_iter(checks),
            template,
            key: key.into(),
            cause,
            is_only_effect: false,
        };
        let mut programs = self.view_programs(vec![(view, deleted)]);
        programs.iter_mut().flatten().for_each(optimize::prune);
        debug_assert!(
            programs
                .iter()
                .flat_map(free)
                .all(|column| cells.contains(&column) || [key, document].contains(&column))
        );
        let reduced = self.screen_results(reduced, &programs[0]);
        self.add_outputs(reduced, Site::Result, Keep::All, programs);
    }
}
