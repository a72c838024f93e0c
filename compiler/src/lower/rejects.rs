//! Plans a derivation that goes on after a read fails, as `--rejects` asks.
//!
//! A read that writes no table is tried first, and dropped if it fails. One that writes has to be
//! undone, which only SQLite can do. So the SQLite operator stands in for the compiled ones for as
//! long as those have a failure.

use flowc_runtime::dataflow::{DocumentReducer, Keep};
use flowc_runtime::spec::Kind;

use super::inexact::Origins;
use super::planner::Planner;
use super::publisher::{Named, Publisher};
use super::state::Statement;
use crate::ir::{Function, Lowered, Need, Query, Scalar, Step, unsupported};
use crate::plan::{Layout, NodeId, OnFailure, Op, Program, Reduce, Site};

impl Planner<'_> {
    /// Whether trying a read has no effect. Fails if SQLite has to do every read.
    pub fn can_screen_reads(&self) -> Lowered<bool> {
        let writes = self.checked_statements().any(|statement| statement.writes);
        if self.checked_statements().any(|statement| statement.volatile) {
            return unsupported(
                "with --rejects, a read that uses random() or the current time cannot be tried first",
            );
        } else if writes && self.collection().kind == Kind::Log {
            return unsupported("with --rejects, a failing read of a log has to be undone");
        }
        Ok(!writes)
    }

    /// Keeps from each transform the documents on which it would fail.
    pub fn screen_reads(&mut self, publishers: &[Publisher]) {
        let screened =
            if self.plan.on_failure == OnFailure::SetAside { self.reads.len() } else { 0 };
        for transform in 0..screened {
            let guards = self.binding_guards(transform).into_iter().map(Step::Filter).collect();
            let mut program = vec![Query { steps: guards, outputs: Vec::new() }];
            for publisher in publishers.iter().filter(|publisher| publisher.transform == transform)
            {
                let Named { mut steps, template } =
                    self.checked(publisher.steps.clone(), &publisher.template);
                steps.extend(
                    self.readability(&template).filter(|_| self.collection().kind == Kind::Log),
                );
                program.push(Query { steps, outputs: Vec::new() });
            }
            program.retain(Query::may_fail);
            if program.is_empty() {
                continue;
            }
            let (site, mut needed) = self.prepare(transform, &mut program);
            needed.extend([Need::Identity, Need::Document].map(|need| self.need(transform, need)));
            let (name, input) = (
                format!("{}_screened", self.transform(transform).name),
                self.read_node(transform, &needed),
            );
            self.reads.entry(transform).or_default().1 =
                self.add(&name, Op::Screen { site, program }, &[input], None);
        }
    }

    /// The rows of `reduced` that pass the checks in `rows`.
    pub fn screen_results(&mut self, reduced: NodeId, rows: &Program) -> NodeId {
        let checks =
            rows.iter().map(|query| Query { steps: query.steps.clone(), outputs: Vec::new() });
        let program: Program = checks.filter(Query::may_fail).collect();
        if self.plan.on_failure == OnFailure::Stop || program.is_empty() {
            return reduced;
        }
        self.add("valid", Op::Screen { site: Site::Result, program }, &[reduced], None)
    }

    /// Plans a table derivation that writes tables.
    pub fn attempt(&mut self, statements: &[Statement]) -> Lowered<Origins> {
        self.open_all_reads();
        let attempt = self.add("attempt", Op::Attempt, &[], Some(Layout::default()));
        let publishers = self.publishers(statements)?;
        let (reduce, named) = self.checked_reduction(&publishers)?;
        let compiled = self.publish(&publishers, &reduce, named);
        self.check_unread_tables();
        self.add_checks();
        let nodes = &self.result.nodes;
        let ends = (attempt..nodes.len())
            .filter(|end| nodes.iter().all(|node| !node.inputs.contains(end)));
        let faults = self.add("faults", Op::Faults, &Vec::from_iter(ends), Some(Layout::default()));
        let valve = |planner: &mut Self, rows, opens_on_faults| {
            planner.add("chosen", Op::Valve { opens_on_faults }, &[rows, faults], None)
        };
        let documents =
            self.sqlite_table(Some(statements), |planner, reads| valve(planner, reads, true));
        let parts = [valve(self, compiled, false), self.split_documents(documents, &reduce, named)];
        let published = self.add("published", Op::Concat, &parts, None);
        let reduced = self.add("reduced", Op::Reduce(reduce.clone()), &[published], None);
        self.finish_reduced(reduced, &reduce, named);
        Ok(self.origins(&publishers))
    }

    /// Gives the rows of the SQLite operator the cells that `reduce` takes.
    fn split_documents(&mut self, documents: NodeId, reduce: &Reduce, named: usize) -> NodeId {
        let [key, position, arrival, clock, whole] =
            ["key", "position", "arrival", "clock", "whole"]
                .map(|name| self.plan.columns.add(name));
        self.result.nodes[documents].layout = Some(Layout {
            cells: [key, position, arrival, clock].map(Some).to_vec(),
            document: Some(whole),
        });
        let mut outputs = vec![key.into(), position.into()];
        outputs.extend(
            reduce.cells[..named]
                .iter()
                .map(|(name, _)| Scalar::Column(whole).apply(Function::Child(name.clone()))),
        );
        outputs.extend(
            [arrival, clock].map(Scalar::Column).into_iter().take(reduce.cells.len() - named),
        );
        outputs.push(if reduce.document == DocumentReducer::None {
            Scalar::NULL
        } else {
            whole.into()
        });
        let program = vec![Query { steps: Vec::new(), outputs }];
        self.add(
            "split",
            Op::Map { site: Site::Result, keep: Keep::All, program },
            &[documents],
            Some(Layout::default()),
        )
    }
}
