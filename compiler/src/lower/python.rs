//! Plans a Python derivation, whose module is given whole documents in the order of their reads.

use flowc_runtime::spec::Kind;

use super::planner::Planner;
use crate::ir::Scalar;
use crate::plan::Op;

impl Planner<'_> {
    pub fn plan_python(&mut self) {
        let collection = self.collection();
        let keeps_state = collection.python().is_some_and(|python| python.keeps_state);
        let published = if collection.kind == Kind::Log {
            self.note(match keeps_state {
                true => "the module keeps state, and reads only history, so it is never replayed",
                false => "the module is called once for each document, and nothing is taken back",
            });
            let inputs = self.open_whole_documents();
            self.add("published", Op::LambdaLog, &inputs, None)
        } else {
            self.note(match keeps_state {
                true => "the module keeps state, so an update or a delete replays every row through it; `history` in flowc.toml avoids that",
                false => "the module keeps no state, so it is called once for each row, and what that published is taken back when the row changes",
            });
            self.open_all_reads();
            let inputs = self.whole_reads(|_, _| (Scalar::NULL, Scalar::NULL));
            self.add("published", Op::PythonTable, &inputs, None)
        };
        self.finish_published(published);
    }
}
