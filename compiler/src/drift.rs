//! Counts and shows the rows that running event by event leaves wrong.
//!
//! It compares three runs of the interpreter: flowc's result, a model of Estuary's, and flowc's by
//! Estuary's clock. A row on which the last two agree differs only because of the clock.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Write};
use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use flowc_runtime::error::{Result, excerpt};
use flowc_runtime::interpreter::{Model, Skipped};
use flowc_runtime::json::{self, Pointer};
use flowc_runtime::run::flags::{InputFlags, RunFlags};
use flowc_runtime::spec::Pipeline;
use serde_json::Value;

use crate::compare::{Difference, Replay, RowId, differences, show};
use crate::interpreter::interpret_as;
use crate::verify::{make_rereadable, scratch_error};

const EXAMPLES: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Drift {
    /// Only Estuary has it.
    Stale,
    /// Only flowc has it.
    Missing,
    Wrong,
    Clock,
}

#[derive(Default)]
struct Findings {
    rows: usize,
    /// How many rows drift in each way, and the first few.
    drifted: BTreeMap<Drift, (usize, Vec<String>)>,
}

type State = BTreeMap<RowId, Vec<u8>>;

fn final_state(
    pipeline: &Pipeline,
    flags: RunFlags,
    model: Model,
    scratch: &Path,
) -> Result<(State, Vec<Skipped>)> {
    let path = scratch.join("state");
    let skipped = interpret_as(
        pipeline.clone(),
        flags,
        model,
        Box::new(File::create(&path).map_err(scratch_error)?),
    )?;
    let mut replay = Replay::new(BufReader::new(File::open(&path).map_err(scratch_error)?));
    replay.advance(pipeline, false)?;
    Ok((replay.rows, skipped))
}

/// A row without its `_meta`, unless it is absent or only marked as deleted.
fn visible(state: &State, row: &RowId) -> Option<Value> {
    let mut document = json::to_value(state.get(row)?);
    let meta = document.as_object_mut()?.remove("_meta").unwrap_or_default();
    (meta["op"] != "d").then_some(document)
}

fn differing<'v>(a: &'v Option<Value>, b: &'v Option<Value>) -> Vec<Difference<'v>> {
    differences([a.as_ref(), b.as_ref()], &Pointer::default(), true)
}

/// `right` and `as_written` are one catalog, loaded in the two ways.
pub fn drift(right: &Pipeline, as_written: &Pipeline, mut input: InputFlags) -> Result<String> {
    let scratch = tempfile::tempdir().map_err(scratch_error)?;
    make_rereadable(&mut input, scratch.path())?;
    let flags = RunFlags { input, ..RunFlags::default() };
    let repeated = || RunFlags {
        quiet: true,
        input: InputFlags {
            rejects: flags.input.rejects.as_ref().map(|_| scratch.path().join("rejects")),
            ..flags.input.clone()
        },
        ..flags.clone()
    };
    let (ours, _) = final_state(right, flags.clone(), Model::default(), scratch.path())?;
    let (theirs, skipped) = final_state(
        as_written,
        repeated(),
        Model { by_publication: true, skips_failures: true, ..Model::default() },
        scratch.path(),
    )?;
    let uses_clocks = right.collections.iter().any(|collection| collection.needs_clock);
    let by_their_clock = uses_clocks
        .then(|| {
            final_state(
                right,
                repeated(),
                Model { by_publication: true, ..Model::default() },
                scratch.path(),
            )
            .ok()
        })
        .flatten();

    let written = right.select(&flags.input.names)?.written;
    let mut findings: BTreeMap<&str, Findings> = right
        .collections
        .iter()
        .zip(written)
        .filter(|(_, written)| *written)
        .map(|(c, _)| (c.name.as_str(), Findings::default()))
        .collect();
    for row in ours.keys().chain(theirs.keys()).collect::<BTreeSet<_>>() {
        let (ours, theirs) = (visible(&ours, row), visible(&theirs, row));
        let found = findings.entry(&right.collections[row.0].name).or_default();
        found.rows += usize::from(ours.is_some());
        let fields = differing(&theirs, &ours);
        let drift = match (&ours, &theirs) {
            _ if fields.is_empty() => continue,
            _ if by_their_clock
                .as_ref()
                .is_some_and(|(state, _)| differing(&theirs, &visible(state, row)).is_empty()) =>
            {
                Drift::Clock
            }
            (None, _) => Drift::Stale,
            (_, None) => Drift::Missing,
            _ => Drift::Wrong,
        };
        let (count, examples) = found.drifted.entry(drift).or_default();
        *count += 1;
        if examples.len() < EXAMPLES {
            examples.push(format!(
                "key {}: {}",
                excerpt(String::from_utf8_lossy(&row.1)),
                describe(&fields)
            ));
        }
    }
    let mut report = String::new();
    Ok(write_report(&mut report, &findings, &skipped).map(|()| report).unwrap_or_default())
}

fn describe(fields: &[Difference]) -> String {
    let field = |Difference { at, values: [theirs, ours] }: &Difference| {
        let place = if at.0.is_empty() { String::new() } else { format!("`{at}` is ") };
        format!("{place}{} in Estuary, but should be {}", show(*theirs), show(*ours))
    };
    let more =
        (fields.len() > EXAMPLES).then(|| format!("and {} more fields", fields.len() - EXAMPLES));
    fields.iter().take(EXAMPLES).map(field).chain(more).collect::<Vec<_>>().join("; ")
}

fn write_report(
    out: &mut String,
    findings: &BTreeMap<&str, Findings>,
    skipped: &[Skipped],
) -> fmt::Result {
    const KINDS: [(Drift, &str); 4] = [
        (Drift::Stale, "stale"),
        (Drift::Missing, "missing"),
        (Drift::Wrong, "wrong"),
        (Drift::Clock, "clock only"),
    ];
    writeln!(
        out,
        "The Estuary side is flowc's model of it: each lambda runs once for each change, on one shard.\n"
    )?;
    let width =
        findings.keys().map(|name| name.chars().count()).max().unwrap_or(0).max("collection".len());
    writeln!(
        out,
        "{:width$}  {:>10}{}",
        "collection",
        "rows",
        KINDS.map(|(_, kind)| format!("  {kind:>10}")).concat()
    )?;
    for (name, found) in findings {
        let counts = KINDS.map(|(drift, _)| {
            format!("  {:>10}", found.drifted.get(&drift).map_or(0, |(count, _)| *count))
        });
        writeln!(out, "{name:width$}  {:>10}{}", found.rows, counts.concat())?;
    }
    for (name, found) in findings.iter().filter(|(_, found)| !found.drifted.is_empty()) {
        writeln!(out, "\n{name}")?;
        for (drift, kind) in KINDS {
            found
                .drifted
                .get(&drift)
                .into_iter()
                .flat_map(|(_, examples)| examples)
                .try_for_each(|example| writeln!(out, "  {kind:<10}  {example}"))?;
        }
    }

    let mut by_task: BTreeMap<&str, Vec<&Skipped>> = BTreeMap::new();
    skipped
        .iter()
        .for_each(|failure| by_task.entry(&failure.derivation).or_default().push(failure));
    for (derivation, failures) in by_task {
        let documents = if failures.len() == 1 { "document" } else { "documents" };
        writeln!(
            out,
            "\nEstuary's task for {derivation} would fail. The model skipped {} {documents} and went on:",
            failures.len()
        )?;
        for failure in failures.iter().take(EXAMPLES) {
            writeln!(
                out,
                "  {}{}",
                failure.line.as_ref().map_or(String::new(), |line| format!("{line}: ")),
                failure.error
            )?;
        }
    }
    Ok(())
}
