//! Moves work from after a join to before it, where it depends only on the side that is looked up.
//! It is then done once for each row of that side, and not for each match.

use super::planner::Planner;
use super::stream::Stream;
use crate::ir::{ColumnSet, Scalar, Step};
use crate::optimize::{extract, is_worth_moving};
use crate::plan::Program;

impl Planner<'_> {
    /// Gives the stream with the values that `programs` no longer compute.
    pub fn hoist(&mut self, stream: &Stream, programs: &mut [&mut Program]) -> Stream {
        let mut stream = stream.clone();
        match &mut stream {
            Stream::Local { input, .. } => **input = self.hoist(input, programs),
            Stream::Join(join) => {
                let (side, mut steps) = (self.columns_of(&join.sides[1]), Vec::new());
                let queries = programs.iter_mut().flat_map(|program| program.iter_mut());
                for query in queries.filter(|_| join.unique) {
                    let of_steps = query.steps.iter_mut().flat_map(|step| step.parts_mut().0);
                    for scalar in of_steps.chain(&mut query.outputs) {
                        self.lift(scalar, &side, &mut steps);
                    }
                }
                if !steps.is_empty() {
                    let input = Box::new(join.sides[1].clone());
                    join.sides[1] = Stream::Local { input, steps, ordinal: None };
                }
                join.sides[0] = self.hoist(&join.sides[0], programs);
            }
            _ => {}
        }
        stream
    }

    /// Replaces the largest parts of `scalar` that use only `side` by columns, which `steps` define.
    fn lift(&mut self, scalar: &mut Scalar, side: &ColumnSet, steps: &mut Vec<Step>) {
        let used = scalar.free();
        if used.is_disjoint(side) {
            return;
        }
        if !(used.is_subset(side) && is_worth_moving(scalar)) {
            if let Scalar::Call(_, arguments) = scalar {
                arguments.iter_mut().for_each(|argument| self.lift(argument, side, steps));
            }
            return;
        }
        extract(scalar, steps, &mut self.plan.columns, true);
    }
}
