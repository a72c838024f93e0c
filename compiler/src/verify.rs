//! Runs a compiled pipeline and the interpreter on the same input, and compares them.

use std::fs::File;
use std::io::{self, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use flowc_runtime::error::{Error, Result};
use flowc_runtime::flags::{InputFlags, LiveFlags, OutputFlags, RunFlags};
use flowc_runtime::interpreter::interpret;
use flowc_runtime::spec::Pipeline;

use crate::compare::compare;
use crate::plan::Plan;

pub struct Verdict {
    pub commits: usize,
    pub rows: usize,
    /// The fault in the data at which both runs stopped.
    pub stopped: Option<Error>,
}

pub fn scratch_error(cause: io::Error) -> Error {
    Error::io("use a temporary file", &cause)
}

/// Copies into `folder` each input that can be read only once.
pub fn make_rereadable(flags: &mut InputFlags, folder: &Path) -> Result<()> {
    let paths = flags.fixture.iter_mut().chain(flags.input.iter_mut().map(|(_, path)| path));
    for (index, path) in paths.enumerate().filter(|(_, path)| {
        flowc_runtime::origin::is_stdin(path) || path.exists() && !path.is_file()
    }) {
        let copy = folder.join(format!("input-{}", index + 1));
        let mut file = File::create(&copy).map_err(scratch_error)?;
        let copied = if flowc_runtime::origin::is_stdin(path) {
            io::copy(&mut io::stdin(), &mut file)
        } else {
            File::open(&*path).and_then(|mut pipe| io::copy(&mut pipe, &mut file))
        };
        copied.map_err(|cause| Error::io(format!("read `{}`", path.display()), &cause))?;
        *path = copy;
    }
    Ok(())
}

/// Compares the changes of every commit, and then the final state, which the binary computes in
/// another way. `binary` gives a command that takes the run flags.
pub fn verify(
    pipeline: &Pipeline,
    plan: &Plan,
    binary: impl Fn() -> Command,
    mut input: InputFlags,
) -> Result<Verdict> {
    let scratch = tempfile::tempdir().map_err(scratch_error)?;
    make_rereadable(&mut input, scratch.path())?;
    let mut verdict = Verdict { commits: 0, rows: 0, stopped: None };
    for changes in [true, false] {
        let flags = RunFlags {
            input: input.clone(),
            output: OutputFlags { changes, ..OutputFlags::default() },
            // A module may answer differently each time, which is no fault of either engine.
            live: LiveFlags {
                answers: Some(scratch.path().join("answers")),
                ..LiveFlags::default()
            },
            quiet: true,
            ..RunFlags::default()
        };
        let paths = ["compiled", "interpreted"].map(|name| scratch.path().join(name));
        let [ours, theirs] = paths.each_ref().map(|path| File::create(path).map_err(scratch_error));
        let compiled =
            binary().args(flags.to_arguments()).stdout(ours?).stderr(Stdio::piped()).output();
        let compiled = compiled.map_err(|cause| Error::io("run the pipeline", &cause))?;
        let interpreted = interpret(
            pipeline.clone(),
            RunFlags { quiet: input.rejects.is_none() || !changes, ..flags },
            Box::new(theirs?),
        );

        let said = String::from_utf8_lossy(&compiled.stderr);
        let differ = |how: String| {
            Error::new(format!("the two engines differ: {how}"))
                .hint("this is a bug in flowc; `--engine sqlite` is the reference")
        };
        match (compiled.status.code(), &interpreted) {
            (Some(0), Ok(())) => {}
            (Some(1), Err(_)) if !said.contains("internal error") => {}
            (Some(0), Err(error)) => {
                return Err(differ(format!("only SQLite stopped, with: {error}")));
            }
            _ => {
                return Err(differ(format!(
                    "only the compiled pipeline stopped, with: {}",
                    said.trim_end()
                )));
            }
        }
        let [ours, theirs] =
            paths.map(|path| File::open(path).map(BufReader::new).map_err(scratch_error));
        let (commits, rows) = compare(pipeline, plan, changes, [ours?, theirs?])
            .map_err(|error| differ(error.to_string()))?;
        verdict = Verdict {
            commits: verdict.commits + commits,
            rows: verdict.rows + rows,
            stopped: verdict.stopped.or(interpreted.err()),
        };
    }
    Ok(verdict)
}
