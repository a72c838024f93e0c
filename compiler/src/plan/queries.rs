//! Chooses the operators for outer joins, joins by range, windows and recursion.

use super::operators::{Operators, Rows};
use super::programs::Draft;
use super::{Emits, Layout, NodeId, Op};
use crate::ir::{Scalar, Step};
use crate::rel::{Blame, Iterate, Match, Matching, Rel, RelId, Window};

/// Makes rows of the columns that are `carried`, after some `leading` outputs: the key, the position
/// and any slots of the operator's own.
fn keyed(leading: impl IntoIterator<Item = Scalar>, carried: &Layout) -> Draft {
    Draft::new(Emits::KeyedRow, leading.into_iter().chain(carried.outputs()))
}

/// The same, for a side of a join whose rows count only if they can match.
fn matchable(leading: Vec<Scalar>, carried: &Layout) -> Draft {
    let has_key = Step::Filter(leading[0].clone().not_null());
    keyed(leading, carried).after(&[has_key])
}

fn after_slots(count: usize, mut carried: Layout) -> Layout {
    carried.slots.splice(0..0, vec![None; count]);
    carried
}

impl Operators<'_> {
    pub fn matched(
        &mut self,
        id: RelId,
        Match { sides, keys, kind }: &Match,
        draft: Draft,
    ) -> NodeId {
        let ([left, right], [left_key, right_key]) =
            (sides.map(|side| self.layout(&self.passed_on(id, side))), keys.clone());
        let (drafts, op) = if let Matching::Range { point, interval } = kind {
            let drafts = [
                matchable(vec![left_key, point.clone()], &left),
                matchable([&[right_key], &interval[..]].concat(), &right),
            ];
            (drafts, Op::RangeJoin(self.program(draft, vec![left, after_slots(1, right)], id)))
        } else {
            let drafts = [
                keyed([left_key, Scalar::NULL], &left),
                matchable(vec![right_key, Scalar::NULL], &right),
            ];
            (drafts, Op::LeftJoin(self.program(draft, vec![left, right], id)))
        };
        let inputs = sides
            .iter()
            .zip(drafts)
            .map(|(side, draft)| self.feed(*side, (*side, "_keyed"), draft))
            .collect();
        self.add(id, "", op, inputs)
    }

    pub fn window(&mut self, id: RelId, window: &Window, draft: Draft) -> NodeId {
        let (calls, slots) = window.calls.in_slots(window.peers.clone());
        let (carried, count) = (self.layout(&self.passed_on(id, window.input)), slots.len());
        let leading = [window.key.clone(), window.position.clone()].into_iter().chain(slots);
        let rows = self.feed(window.input, (id, "_rows"), keyed(leading, &carried));
        let inputs =
            vec![after_slots(count, carried), Layout::with_document(window.calls.columns(), None)];
        let (shown, program) =
            (self.graph.columns.show_window_calls(&window.calls), self.program(draft, inputs, id));
        self.add(id, "", Op::Window { calls, shown, program }, vec![rows])
    }

    /// Within the loop, a document is in a slot like any other value.
    pub fn iterate(
        &mut self,
        id: RelId,
        Iterate { initial, branches, columns, distinct }: &Iterate,
    ) -> Rows {
        let next_rows = |values: &[Scalar]| {
            let key = distinct
                .clone()
                .map_or(Scalar::NULL, |keys| Scalar::sort_key(values.iter().cloned().zip(keys)));
            keyed([key, Scalar::NULL].into_iter().chain(values.iter().cloned()), &Layout::default())
        };
        let layout = Layout::with_document(columns.iter().copied(), None);
        let mut inputs = vec![self.feed(initial.0, (id, "_start"), next_rows(&initial.1))];
        let (mut programs, mut all_joins) = (Vec::new(), Vec::new());
        for (last, values) in branches {
            // The chain is walked from its end, so each find goes before the earlier ones.
            let (mut link, mut draft, mut joins) = (*last, next_rows(values), Vec::new());
            let (first_input, first_program) = (inputs.len(), programs.len());
            while let Some(earlier) = self.graph[link].inputs().first().copied() {
                draft = match &self.graph[link] {
                    Rel::Match(join) => {
                        let [left, right] = join
                            .sides
                            .map(|side| Layout::with_document(self.passed_on(link, side), None));
                        let [left_key, right_key] = join.keys.clone();
                        let other = matchable(vec![right_key, Scalar::NULL], &right);
                        inputs.insert(
                            first_input,
                            self.feed(join.sides[1], (join.sides[1], "_keyed"), other),
                        );
                        joins.insert(0, join.kind == Matching::Left);
                        let before = keyed([left_key, Scalar::NULL], &left);
                        programs.insert(
                            first_program,
                            draft.finish(vec![left, right], Blame::Derivation),
                        );
                        before
                    }
                    stateless => {
                        draft.through(stateless).expect("a branch has only steps between its joins")
                    }
                };
                link = earlier;
            }
            programs.insert(first_program, draft.finish(vec![layout.clone()], Blame::Derivation));
            all_joins.push(joins);
        }
        let op = Op::Iterate { branches: all_joins, programs, is_distinct: distinct.is_some() };
        (self.add(id, "", op, inputs), layout)
    }
}
