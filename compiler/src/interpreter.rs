//! Runs a catalog on the interpreter, which has every connector.

use flowc_runtime::error::Result;
use flowc_runtime::interpreter::{Model, Skipped};
use flowc_runtime::output::Stream;
use flowc_runtime::run::flags::RunFlags;
use flowc_runtime::spec::Pipeline;

/// Runs `pipeline`, and writes to `standard` whatever is meant for standard output.
pub fn interpret(pipeline: Pipeline, flags: RunFlags, standard: Stream) -> Result<()> {
    interpret_as(pipeline, flags, Model::default(), standard).map(drop)
}

/// Runs `pipeline` by the rules of `model`, and returns the documents that the model skipped.
pub fn interpret_as(
    pipeline: Pipeline,
    flags: RunFlags,
    model: Model,
    standard: Stream,
) -> Result<Vec<Skipped>> {
    flowc_runtime::interpreter::interpret(
        pipeline,
        flags,
        (model, flowc_connectors::BUILT),
        standard,
    )
}
