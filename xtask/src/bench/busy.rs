//! Times single changes to one busy key, at two sizes, to show how their cost grows.

use std::fmt::Write as _;
use std::io::{self, Write};

use anyhow::Result;
use rand::prelude::*;

use super::contenders::{Lab, with};
use super::measure::race;
use super::report::{machine, rounded, runs};
use crate::fixture::{COMMIT, Fixture, Shape};
use crate::{root, run};

const CHANGES: usize = 10_000;

/// SQLite starts again at each commit, so the answers are checked on a short stream.
const VERIFIED_CHANGES: usize = 200;

const SECONDS_PER_DAY: usize = 86_400;

type Stream = fn(Shape, &mut dyn Write) -> io::Result<()>;

const ROWS: [(&str, &str, Stream); 7] = [
    ("A window; appends, all within it", "shop/last-day", appends),
    ("A window of 100 rows; updates", "shop/last-day", updates),
    ("A group's sum and distinct count; appends", "shop/totals", appends),
    ("The same; updates", "shop/totals", updates),
    ("The row before; updates", "shop/rises", updates),
    ("Nested and keyed reductions; updates", "shop/profiles", updates),
    ("The SQLite operator; updates to a field that it does not read", "shop/records", remarks),
];

pub fn table(rounds: u32) -> Result<String> {
    let (lab, catalog) = (Lab::install()?, root().join("xtask/bench/busy/flow.yaml"));
    let built = lab.build(catalog.clone(), lab.scratch("busy"))?;
    let mut table = format!(
        "On one worker, {}; {}.\n\n\
         | One change in each commit | {CHANGES} changes | Ten times as many | Time | Memory |\n\
         |---|--:|--:|--:|--:|\n",
        runs(rounds),
        machine()
    );
    for (label, name, stream) in ROWS {
        eprintln!("timing: {label}");
        let generate = |events: usize| {
            let shape = Shape { commit_every: u64::MAX, ..Shape::of(events) };
            lab.generate(&format!("busy-{events}"), stream, shape)
        };
        let short = generate(VERIFIED_CHANGES)?;
        run(lab.flowc("verify", &catalog).arg("--fixture").arg(short))?;
        let inputs = [generate(CHANGES)?, generate(10 * CHANGES)?];
        let [small, large] = race(
            rounds,
            inputs.map(|input| with(built.reading(input).native(&[name], 1), ["--changes"])),
        )?;
        let figures = [
            small.seconds,
            large.seconds,
            large.seconds / small.seconds,
            large.megabytes / small.megabytes,
        ];
        let [small, large, time, memory] = figures.map(rounded);
        writeln!(table, "| {label} | {small} s | {large} s | {time}× | {memory}× |")?;
    }
    lab.clear("scratch")?;
    Ok(table)
}

/// Writes a sale that was made `second` seconds after the first.
fn sell(fixture: &mut Fixture, id: usize, second: usize) -> io::Result<()> {
    let time =
        std::time::UNIX_EPOCH + std::time::Duration::from_secs(1_700_000_000 + second as u64);
    let (buyer, cents) =
        (fixture.rng.random_range(0..5000), fixture.rng.random_range(0..1_000_000));
    fixture.write(
        format_args!("shop/sales"),
        format_args!(
            r#""_meta":{{"op":"c"}},"buyer":{buyer},"cents":{cents},"id":{id},"shop":"busy","soldAt":"{}""#,
            humantime::format_rfc3339(time)
        ),
    )
}

fn appends(shape: Shape, out: &mut dyn Write) -> io::Result<()> {
    let mut fixture = Fixture::new(Shape { commit_every: 1, ..shape }, out);
    (0..shape.events).try_for_each(|id| sell(&mut fixture, id, id * SECONDS_PER_DAY / shape.events))
}

fn updates(shape: Shape, out: &mut dyn Write) -> io::Result<()> {
    rewrite(shape, out, |number| format!(r#""cents":{number}"#))
}

fn remarks(shape: Shape, out: &mut dyn Write) -> io::Result<()> {
    rewrite(shape, out, |number| format!(r#""remark":"{number}""#))
}

/// Loads a hundred sales a day in one commit, and then sets a `member` of as many, chosen at random.
fn rewrite(shape: Shape, out: &mut dyn Write, member: fn(u32) -> String) -> io::Result<()> {
    let mut load = Fixture::new(shape, out);
    (0..shape.events).try_for_each(|id| sell(&mut load, id, id * SECONDS_PER_DAY / 100))?;
    out.write_all(COMMIT.as_bytes())?;
    let mut fixture = Fixture::new(Shape { commit_every: 1, seed: shape.seed + 1, ..shape }, out);
    (0..shape.events).try_for_each(|_| {
        let (id, member) = (
            fixture.rng.random_range(0..shape.events),
            member(fixture.rng.random_range(0..1_000_000)),
        );
        fixture.write(
            format_args!("shop/sales"),
            format_args!(r#""_meta":{{"op":"u"}},"id":{id},{member}"#),
        )
    })
}
