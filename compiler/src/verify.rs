//! Runs a compiled pipeline and the interpreter on the same input, and compares them.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use flowc_runtime::error::{Error, Result};
use flowc_runtime::input::origin::{is_pipe, is_stdin};
use flowc_runtime::run::flags::{InputFlags, LiveFlags, OutputFlags, RunFlags};
use flowc_runtime::spec::Pipeline;

use crate::compare::compare;
use crate::interpreter::interpret;
use crate::plan::Plan;
use crate::rel::Members;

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
    for (index, path) in paths.enumerate().filter(|(_, path)| is_pipe(path)) {
        // The end of the name tells the format.
        let name = path.file_name().unwrap_or_default().display();
        let copy = folder.join(format!("input-{}-{name}", index + 1));
        let mut file = File::create(&copy).map_err(scratch_error)?;
        let copied = if is_stdin(path) {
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
    quiet: bool,
) -> Result<Verdict> {
    let scratch = tempfile::tempdir().map_err(scratch_error)?;
    make_rereadable(&mut input, scratch.path())?;
    let differ = |how: String| {
        Error::new(format!("the two engines differ: {how}"))
            .hint("this is a bug in flowc; `--engine sqlite` is the reference")
    };
    let mut verdict = Verdict { commits: 0, rows: 0, stopped: None };
    for changes in [true, false] {
        let file = |name: &str| scratch.path().join(format!("{name}-{changes}"));
        let flags = |rejects: PathBuf| RunFlags {
            input: InputFlags {
                rejects: input.rejects.as_ref().and(Some(rejects)),
                ..input.clone()
            },
            output: OutputFlags { changes, ..OutputFlags::default() },
            // A module may answer differently each time, which is no fault of either engine.
            live: LiveFlags {
                answers: Some(scratch.path().join("answers")),
                faults: Some(file("faults")),
                ..LiveFlags::default()
            },
            quiet: true,
            ..RunFlags::default()
        };
        let paths = ["compiled", "interpreted"].map(file);
        let [ours, theirs] = paths.each_ref().map(|path| File::create(path).map_err(scratch_error));
        let asked = input.rejects.clone().filter(|_| changes);
        let rejects = [file("our-rejects"), asked.clone().unwrap_or_else(|| file("their-rejects"))];
        let compiled = binary()
            .args(flags(rejects[0].clone()).to_arguments())
            .stdout(ours?)
            .stderr(Stdio::piped())
            .output();
        let compiled = compiled.map_err(|cause| Error::io("run the pipeline", &cause))?;
        let interpreted = interpret(
            pipeline.clone(),
            RunFlags { quiet: quiet || asked.is_none(), ..flags(rejects[1].clone()) },
            Box::new(theirs?),
        );
        compare_endings(pipeline, plan, &compiled, &file("faults"), &interpreted)
            .map_err(differ)?;
        let [ours, theirs] =
            paths.map(|path| File::open(path).map(BufReader::new).map_err(scratch_error));
        let (commits, rows) = compare(pipeline, plan, changes, [ours?, theirs?])
            .map_err(|error| differ(error.to_string()))?;
        if asked.is_some_and(|path| path.is_file()) && interpreted.is_ok() {
            compare_rejects(&rejects).map_err(differ)?;
        }
        verdict = Verdict {
            commits: verdict.commits + commits,
            rows: verdict.rows + rows,
            stopped: verdict.stopped.or(interpreted.err()),
        };
    }
    Ok(verdict)
}

/// A commit can have several faults. SQLite's has to be among those that the binary listed in `faults`.
fn compare_endings(
    pipeline: &Pipeline,
    plan: &Plan,
    compiled: &Output,
    faults: &Path,
    interpreted: &Result<()>,
) -> Result<(), String> {
    let said = Error::from_output(&String::from_utf8_lossy(&compiled.stderr));
    let theirs = match (compiled.status.code(), interpreted) {
        (Some(0), Ok(())) => return Ok(()),
        (Some(0), Err(error)) => return Err(format!("only SQLite stopped, with: {error}")),
        (Some(1), Err(error)) => error.to_string(),
        _ => return Err(format!("only the compiled pipeline stopped, with: {said}")),
    };
    let listed: Vec<Error> = fs::read(faults)
        .ok()
        .and_then(|list| serde_json::from_slice(&list).ok())
        .unwrap_or_default();
    let regrouped = plan.derivations.iter().filter(|derivation| derivation.findings.regroups_reads);
    let regrouped: Vec<_> =
        regrouped.map(|derivation| pipeline.collections[derivation.id].name.as_str()).collect();
    if listed
        .iter()
        .chain([&said])
        .any(|ours| is_same_fault(&ours.to_string(), &theirs, &regrouped))
    {
        return Ok(());
    }
    Err(format!("the compiled pipeline stopped with: {said}\nbut SQLite stopped with: {theirs}"))
}

/// A fault is a place and a cause. One of the `regrouped` derivations may blame another of its reads.
fn is_same_fault(ours: &str, theirs: &str, regrouped: &[&str]) -> bool {
    let [ours, theirs] = [ours, theirs].map(|fault| fault.split_once(": ").unwrap_or((fault, "")));
    let is_within = |name: &&str| {
        [ours.0, theirs.0].iter().all(|place| place.starts_with(&format!("`{name}`, ")))
    };
    ours.1 == theirs.1 && (ours.0 == theirs.0 || regrouped.iter().any(is_within))
}

fn compare_rejects(paths: &[PathBuf; 2]) -> Result<(), String> {
    let texts = paths.each_ref().map(|path| fs::read_to_string(path).unwrap_or_default());
    let [ours, theirs] = texts.each_ref().map(|text| text.lines().collect::<BTreeSet<_>>());
    match ours.symmetric_difference(&theirs).next() {
        Some(line) if ours.contains(line) => {
            Err(format!("only the compiled pipeline rejected {line}"))
        }
        Some(line) => Err(format!("only SQLite rejected {line}")),
        None => Ok(()),
    }
}

/// Lists what a successful comparison has not checked, one line for each caveat.
pub fn caveats(pipeline: &Pipeline, plan: &Plan) -> Vec<String> {
    let mut lines = Vec::new();
    for derivation in &plan.derivations {
        let collection = &pipeline.collections[derivation.id];
        let name = &collection.name;
        let list = |members: &Members| match members {
            Members::All => vec![format!("all of `{name}`")],
            Members::Named(names) => {
                names.iter().map(|member| format!("`/{member}` of `{name}`")).collect()
            }
        };
        lines.extend(
            derivation
                .findings
                .fallback
                .as_ref()
                .map(|why| format!("`{name}` ran on SQLite on both sides, because {}", why.reason)),
        );
        lines.extend(
            collection
                .module()
                .map(|_| format!("`{name}` had the same answers from its module on both sides")),
        );
        let cause = match derivation.findings.has_open_order {
            true => "an order that SQL leaves open",
            false => "random() or the current time",
        };
        lines.extend(
            list(&derivation.findings.unstable)
                .iter()
                .map(|what| format!("skipped {what}, which depends on {cause}")),
        );
        let rounded =
            Some(list(&derivation.findings.rounded).join(", ")).filter(|list| !list.is_empty());
        lines.extend(rounded.map(|what| {
            format!("compared any floats in {what} to 9 digits, since they come from sums")
        }));
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::is_same_fault;

    #[test]
    fn a_fault_is_its_place_and_its_cause() {
        let fault = |key: u8, cause: &str| {
            format!("`t/out`, transform `a`, reading `t/in` key [{key}]: {cause}")
        };
        assert!(is_same_fault(&fault(1, "malformed JSON"), &fault(1, "malformed JSON"), &[]));
        assert!(!is_same_fault(
            &fault(1, "malformed JSON"),
            &fault(1, "integer overflow"),
            &["t/out"]
        ));
        assert!(!is_same_fault(
            &fault(1, "malformed JSON"),
            &fault(2, "malformed JSON"),
            &["t/other"]
        ));
        assert!(is_same_fault(
            &fault(1, "malformed JSON"),
            &fault(2, "malformed JSON"),
            &["t/out"]
        ));
    }
}
