//! The results as Markdown.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

use super::measure::Cost;
use super::{Heat, Results};

const END: &str = "<!-- end of figures -->";

/// Replaces what lies between the markers of `command` in a page.
pub fn replace_figures(page: &Path, command: &str, figures: &str) -> Result<()> {
    let start = format!("<!-- figures: written by `cargo xtask {command}` -->\n");
    let text = fs::read_to_string(page)?;
    let parts =
        text.split_once(&start).and_then(|(head, rest)| Some((head, rest.split_once(END)?.1)));
    let (head, tail) = parts.with_context(|| format!("{} has lost its markers", page.display()))?;
    Ok(fs::write(page, format!("{head}{start}{figures}{END}{tail}"))?)
}

/// Two or three significant digits.
pub fn rounded(value: f64) -> String {
    let places = [1.0, 100.0].iter().filter(|limit| value < **limit).count();
    format!("{value:.places$}")
}

pub fn seconds(cost: Cost) -> String {
    format!("{} s", rounded(cost.seconds))
}

pub fn times(slow: Cost, fast: Cost) -> String {
    format!("{}×", rounded(slow.seconds / fast.seconds))
}

pub fn runs(rounds: u32) -> String {
    if rounds == 1 { "one run each".into() } else { format!("medians of up to {rounds} runs") }
}

pub fn machine() -> String {
    let wanted = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing());
    let Ok(system) =
        System::new_with_specifics(wanted.with_memory(MemoryRefreshKind::everything()))
    else {
        return "an unknown machine".to_string();
    };
    let brand = system.cpus().first().map_or("an unknown processor", |cpu| cpu.brand().trim());
    let gibibytes = system.total_memory() as f64 / f64::from(1 << 30);
    format!("{} cores of {brand}, with {gibibytes:.0} GiB", system.cpus().len())
}

pub fn headline(results: &Results) -> String {
    let Heat { flowc, duckdb, interpreter, .. } = results.all;
    format!(
        "On one core, six derivations over a million change events take {}. That is {} as fast as the\n\
         same lambdas on SQLite, and {} as fast as DuckDB computing the same final state.\n",
        seconds(flowc[0]),
        times(interpreter, flowc[0]),
        times(duckdb[0], flowc[0]),
    )
}

pub fn tables(results: &Results) -> Result<String> {
    let Results { events, rounds, input_megabytes, all, .. } = results;
    let duckdb = include_str!("../../bench/requirements.txt").trim().replace("duckdb==", "DuckDB ");
    let pathway =
        include_str!("../../bench/pathway-requirements.txt").lines().next().unwrap_or_default();
    let pathway = pathway.replace("pathway==", "Pathway ");
    let mut text = format!(
        "{events} events, {input_megabytes:.0} MB; {}; {duckdb}; {pathway}; {}.\n",
        runs(*rounds),
        machine()
    );
    let heats = || results.each.iter().chain([all, &results.telemetry]);

    text += "\n| One worker | flowc | Interpreter | DuckDB | Pathway | flowc with `--changes` | flowc's memory |\n";
    text += "|---|--:|--:|--:|--:|--:|--:|\n";
    for (index, Heat { label, flowc: [flowc, _], duckdb, interpreter, changes, .. }) in
        heats().enumerate()
    {
        let beside = |cost: Cost| format!("{} ({})", seconds(cost), times(cost, *flowc));
        let [interpreter, duckdb, changes] = [*interpreter, duckdb[0], changes[0]].map(beside);
        let pathway = results.pathway.get(index).copied().map(beside).unwrap_or_default();
        let (own, memory) = (seconds(*flowc), flowc.megabytes);
        writeln!(
            text,
            "| {label} | {own} | {interpreter} | {duckdb} | {pathway} | {changes} | {memory:.0} MB |"
        )?;
    }

    text += "\n| Two workers | flowc | DuckDB | flowc on one worker | flowc with `--changes` \
        |\n|---|--:|--:|--:|--:|\n";
    for Heat { label, flowc: [one, two], duckdb: [_, duckdb], changes: [_, changes], .. } in heats()
    {
        let (own, gain) = (seconds(*two), times(*one, *two));
        writeln!(
            text,
            "| {label} | {own} | {} ({}) | {gain} | {} |",
            seconds(*duckdb),
            times(*duckdb, *two),
            seconds(*changes)
        )?;
    }

    let [flowc, duckdb, pathway, interpreter] = results.every_commit;
    let [interpreter, duckdb, pathway] = [interpreter, duckdb, pathway]
        .map(|cost| format!("{} ({})", seconds(cost), times(cost, flowc)));
    text += "\n| After every commit, one worker | flowc | Interpreter | DuckDB | Pathway |\n";
    text += "|---|--:|--:|--:|--:|\n";
    writeln!(text, "| Aggregate | {} | {interpreter} | {duckdb} | {pathway} |", seconds(flowc))?;

    text += "\n| All six | |\n|---|---|\n";
    for (measure, figure) in further_measures(results) {
        writeln!(text, "| {measure} | {figure} |")?;
    }
    Ok(text)
}

fn further_measures(results: &Results) -> Vec<(&'static str, String)> {
    let Results { all, to_files: ([ours, theirs], written), growth: [small, large], .. } = results;
    let replay = all.flowc[0];
    let memory = |cost: Cost| format!("{:.0} MB", cost.megabytes);
    let more_memory =
        |large: Cost, small: Cost| format!("{:.2}×", large.megabytes / small.megabytes);
    let rewriting = |[small, large]: [Cost; 2]| {
        format!(
            "{}, and {} after ten times the events ({})",
            memory(small),
            memory(large),
            more_memory(large, small)
        )
    };
    let [median, worst] = results.latency.map(|seconds| rounded(seconds * 1e3));
    let edit = Cost { seconds: results.edit_and_replay, ..replay };
    vec![
        (
            "Against `wc -l`",
            format!("{} its {}", times(replay, all.line_count), seconds(all.line_count)),
        ),
        (
            "Documents with spaces and unsorted members",
            format!("{:.2}× the time for each byte", results.spacing),
        ),
        (
            "Writing files, two workers",
            format!(
                "{} for {written:.0} MB; DuckDB takes {} ({})",
                seconds(*ours),
                seconds(*theirs),
                times(*theirs, *ours)
            ),
        ),
        (
            "A commit of one update",
            format!(
                "median {median} ms, which is 1/{:.0} of the replay; 99th percentile {worst} ms",
                replay.seconds / results.latency[0]
            ),
        ),
        (
            "Peak memory",
            format!(
                "{:.1}× the input; {:.1}× with `--changes`; DuckDB takes {}",
                replay.megabytes / results.input_megabytes,
                all.changes[0].megabytes / results.input_megabytes,
                memory(all.duckdb[0])
            ),
        ),
        (
            "Ten times the events",
            format!(
                "{} the time, {} the memory",
                times(*large, *small),
                more_memory(*large, *small)
            ),
        ),
        ("Rewriting a tenth as many rows", rewriting(results.rewriting[0])),
        ("The same with `--changes`", rewriting(results.rewriting[1])),
        ("First build, on an empty cache", format!("{} s", rounded(results.first_build))),
        (
            "Edit a lambda, rebuild and replay, two workers",
            format!(
                "{}; the interpreter's run takes {} that",
                seconds(edit),
                times(all.interpreter, edit)
            ),
        ),
        ("`flowc build`, with nothing changed", seconds(results.unchanged_build)),
    ]
}
