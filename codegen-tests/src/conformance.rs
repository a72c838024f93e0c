//! Compares random catalogs with the interpreter, and shrinks the stream of any that differs.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use flowc::testing::Compilation;
use flowc_runtime::flags::InputFlags;

use crate::shapes::{Sample, random_catalog};
use crate::stream::random_stream;
use crate::{Suite, catalogs, on_workers};

#[derive(Default)]
pub struct Tally {
    pub catalogs: usize,
    commits: usize,
    /// Runs that both engines stopped, at the same commit.
    stopped: usize,
    /// For each shape and whether it is a near miss: how many there were, and how many were lowered.
    shapes: BTreeMap<(&'static str, bool), (usize, usize)>,
    reasons: BTreeMap<String, usize>,
    pub failures: Vec<String>,
}

impl Tally {
    /// Of the catalogs that are not near misses: how many there were, and how many were lowered.
    fn regular(&self) -> (usize, usize) {
        self.shapes
            .iter()
            .filter(|((_, near_miss), _)| !near_miss)
            .fold((0, 0), |all, (_, own)| (all.0 + own.0, all.1 + own.1))
    }

    pub fn is_good(&self) -> bool {
        let (regular, lowered) = self.regular();
        self.failures.is_empty() && lowered * 10 >= regular * 9
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.failures.iter().try_for_each(|failure| writeln!(f, "{failure}\n"))?;
        for ((shape, near_miss), (all, lowered)) in &self.shapes {
            writeln!(
                f,
                "{shape:<12} {:<10} {lowered:>4} of {all:>4} lowered",
                if *near_miss { "near miss" } else { "" }
            )?;
        }
        self.reasons
            .iter()
            .try_for_each(|(reason, count)| writeln!(f, "{count} not lowered: {reason}"))?;
        let (regular, lowered) = self.regular();
        writeln!(
            f,
            "{} catalogs, {} commits, {} runs that both engines stopped, {} differences",
            self.catalogs,
            self.commits,
            self.stopped,
            self.failures.len()
        )?;
        write!(
            f,
            "{lowered} of the {regular} that are not near misses ran without the SQLite operator"
        )
    }
}

fn compile(sample: &Sample) -> Compilation {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let sources =
        std::fs::read_to_string(catalogs().join("sources.flow.yaml")).expect("the test sources");
    for (name, text) in [
        ("sources.flow.yaml", &sources),
        ("flow.yaml", &sample.catalog),
        ("flowc.toml", &sample.settings),
    ] {
        std::fs::write(folder.path().join(name), text).expect("a temporary file");
    }
    Compilation::new(&folder.path().join("flow.yaml"), false)
        .unwrap_or_else(|diagnostics| panic!("{diagnostics}"))
}

pub fn run(seeds: Range<u64>, tally: &mut Tally) {
    let samples: Vec<_> = seeds.clone().map(random_catalog).collect();
    let suite = Suite::build(samples.iter().map(compile).collect());
    for (index, (seed, sample)) in seeds.zip(&samples).enumerate() {
        let fallback =
            suite.compilations[index].fallbacks().into_iter().find_map(|(_, reason)| reason);
        let counts = tally.shapes.entry((sample.shape, sample.near_miss)).or_default();
        *counts = (counts.0 + 1, counts.1 + usize::from(fallback.is_none()));
        if let Some(reason) = fallback.filter(|_| !sample.near_miss) {
            *tally.reasons.entry(format!("{}: {reason}", sample.shape)).or_default() += 1;
        }
        tally.catalogs += 1;
        for (round, workers) in [(0, 1), (1, 3)] {
            let now = (seed % 5 == 0)
                .then(|| flowc_runtime::clock::parse_rfc3339(b"2026-02-03T00:00:00Z"))
                .flatten();
            let verify = |fixture: &str| {
                suite.verify(index, fixture, InputFlags { now, ..on_workers(workers) })
            };
            let stream = random_stream(2 * seed + round, 140);
            match verify(&stream) {
                Ok(verdict) => {
                    tally.commits += verdict.commits;
                    tally.stopped += usize::from(verdict.stopped.is_some());
                }
                Err(error) => {
                    let small = shrink(&stream, |fixture| verify(fixture).is_err());
                    let error = verify(&small).err().unwrap_or(error);
                    tally.failures.push(format!(
                        "seed {seed}, {workers} workers: {error}\n{}\n{}\n{small}",
                        sample.catalog, sample.settings
                    ));
                    break;
                }
            }
        }
    }
}

/// Drops runs of lines, halving their length, for as long as what is left still `fails`.
pub fn shrink(stream: &str, fails: impl Fn(&str) -> bool) -> String {
    let mut lines: Vec<_> = stream.lines().collect();
    let mut length = lines.len();
    while length > 1 {
        length = length.div_ceil(2);
        let mut start = 0;
        while start < lines.len() {
            let rest = [&lines[..start], lines.get(start + length..).unwrap_or_default()].concat();
            if fails(&rest.join("\n")) { lines = rest } else { start += length }
        }
    }
    lines.join("\n")
}
