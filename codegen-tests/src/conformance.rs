//! Compares random catalogs with the interpreter, and shrinks the stream of any that differs.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use flowc::testing::Compilation;
use flowc_runtime::error::Error;
use flowc_runtime::run::flags::InputFlags;

use crate::restarts::edited;
use crate::shapes::{Expectation, Sample, random_catalog};
use crate::stream::{odd_stream, random_stream};
use crate::{Suite, on_workers, with_catalog};

/// The largest percentage of runs that may stop at a fault. Such a run is compared only up to its
/// fault.
const MAX_STOPPED_PERCENT: usize = 10;
/// Each catalog is restarted, and one in this many is also edited meanwhile.
const EDIT_EVERY: u64 = 4;
const MIN_LOWERED_PERCENT: usize = 90;

#[derive(Clone, Copy, Default)]
struct Counts {
    catalogs: usize,
    lowered: usize,
    runs: usize,
    /// Runs that both engines stopped, at the same fault.
    stopped: usize,
    commits: usize,
}

#[derive(Default)]
pub struct Tally {
    /// Counts for each shape's name, with its near misses counted apart.
    shapes: BTreeMap<(&'static str, bool), Counts>,
    reasons: BTreeMap<String, usize>,
    pub failures: Vec<String>,
}

impl Tally {
    fn total(&self, near_misses: bool) -> Counts {
        let own = self.shapes.iter().filter(|((_, near_miss), _)| *near_miss == near_misses);
        own.fold(Counts::default(), |all, (_, own)| Counts {
            catalogs: all.catalogs + own.catalogs,
            lowered: all.lowered + own.lowered,
            runs: all.runs + own.runs,
            stopped: all.stopped + own.stopped,
            commits: all.commits + own.commits,
        })
    }

    /// True if nothing differs, and enough was compared for that to mean something.
    pub fn is_good(&self) -> bool {
        let [regular, near_misses] = [false, true].map(|near_misses| self.total(near_misses));
        let went_on = |counts: Counts| {
            counts.runs > 0 && counts.stopped * 100 <= counts.runs * MAX_STOPPED_PERCENT
        };
        self.failures.is_empty()
            && went_on(regular)
            && went_on(near_misses)
            && regular.lowered * 100 >= regular.catalogs * MIN_LOWERED_PERCENT
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Counts { catalogs, lowered, runs, stopped, commits } = self;
        write!(
            f,
            "{lowered:>4} of {catalogs:>4} lowered, {stopped:>3} of {runs:>4} runs stopped, {commits} commits"
        )
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.failures.iter().try_for_each(|failure| writeln!(f, "{failure}\n"))?;
        self.reasons
            .iter()
            .try_for_each(|(reason, count)| writeln!(f, "{count} not lowered: {reason}"))?;
        let totals = [false, true].map(|near_miss| (("all", near_miss), self.total(near_miss)));
        for ((shape, near_miss), counts) in self.shapes.clone().into_iter().chain(totals) {
            writeln!(f, "{shape:<12} {:<10} {counts}", if near_miss { "near miss" } else { "" })?;
        }
        write!(f, "{} failures", self.failures.len())
    }
}

/// Compiles a catalog, and also its edited form if `to_edit` is set.
pub fn compile(catalog: &str, settings: &str, to_edit: bool) -> (Compilation, Option<Compilation>) {
    with_catalog(catalog, settings, |path| {
        let compilation = std::panic::catch_unwind(|| Compilation::new(path, false))
            .unwrap_or_else(|_| Err(catalog.to_owned()))
            .unwrap_or_else(|diagnostics| panic!("{diagnostics}\n{settings}"));
        (compilation, to_edit.then(|| edited(path, &path.with_file_name("sources.flow.yaml"))))
    })
}

impl Tally {
    /// Counts a sample's plan, and checks that a near miss was not taken for its shape.
    fn add_plan(&mut self, seed: u64, sample: &Sample, compilation: &Compilation) {
        let fallback = compilation.fallbacks().into_iter().find_map(|(_, reason)| reason);
        let counts = self.shapes.entry((sample.shape, sample.near_miss)).or_default();
        counts.catalogs += 1;
        counts.lowered += usize::from(fallback.is_none());
        if let Some(reason) = fallback.filter(|_| !sample.near_miss) {
            *self.reasons.entry(format!("{}: {reason}", sample.shape)).or_default() += 1;
        }
        let is_met = match sample.expectation {
            Expectation::Nothing => true,
            Expectation::NotRecognised(words) => !compilation.explain().contains(words),
            Expectation::OnSqlite => fallback.is_some(),
        };
        self.failures.extend((!is_met).then(|| {
            format!("seed {seed}: its plan should be {:?}\n{}", sample.expectation, sample.catalog)
        }));
    }
}

pub fn run(seeds: Range<u64>, tally: &mut Tally) {
    let samples: Vec<_> = seeds.clone().map(random_catalog).collect();
    let (mut compilations, mut pipelines) = (Vec::new(), Vec::new());
    for (seed, sample) in seeds.clone().zip(&samples) {
        let ((compilation, edited), first) = (
            compile(&sample.catalog, &sample.settings, seed % EDIT_EVERY == 0),
            compilations.len(),
        );
        tally.add_plan(seed, sample, &compilation);
        let both = [compilation].into_iter().chain(edited);
        compilations.extend(both.map(|each| if sample.rejects { each.rejecting() } else { each }));
        pipelines.push([first, compilations.len() - 1]);
    }
    let suite = Suite::build(compilations);
    let rejects = tempfile::NamedTempFile::new().expect("a temporary file");
    for ((seed, sample), pipelines) in seeds.zip(&samples).zip(pipelines) {
        for (round, workers) in [(0, 1), (1, 3)] {
            let now = (seed % 5 == 0)
                .then(|| flowc_runtime::semantics::clock::parse_rfc3339(b"2026-02-03T00:00:00Z"))
                .flatten();
            let verify = |fixture: &str| {
                let rejects = sample.rejects.then(|| rejects.path().to_owned());
                let memory = (seed % 7 == round).then_some(1);
                let flags = InputFlags { now, rejects, memory, ..on_workers(workers) };
                let verdict = suite.verify(pipelines[0], fixture, flags.clone())?;
                if verdict.stopped.is_none() && seed / EDIT_EVERY % 2 == round {
                    suite.verify_restarts(
                        pipelines,
                        fixture,
                        &InputFlags { now: None, ..flags },
                        seed,
                    )?;
                }
                Ok::<_, Error>(verdict)
            };
            let stream = match &sample.odd_values[..] {
                [] => random_stream(2 * seed + round, 140),
                fields => odd_stream(2 * seed + round, 80, fields),
            };
            match verify(&stream) {
                Ok(verdict) => {
                    let counts = tally.shapes.entry((sample.shape, sample.near_miss)).or_default();
                    counts.runs += 1;
                    counts.commits += verdict.commits;
                    counts.stopped += usize::from(verdict.stopped.is_some());
                }
                Err(error) => {
                    let small = shrink(&stream, |fixture| verify(fixture).is_err());
                    let error = verify(&small).err().unwrap_or(error);
                    tally.failures.push(format!(
                        "seed {seed}, {workers} workers{}: {error}\n{}\n{}\n{small}",
                        if sample.rejects { ", --rejects" } else { "" },
                        sample.catalog,
                        sample.settings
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tally_is_good_only_if_enough_was_compared() {
        let fine = Counts { catalogs: 50, lowered: 50, runs: 100, stopped: 10, commits: 900 };
        let is_good = |regular, near_misses| {
            Tally {
                shapes: [(("join", false), regular), (("join", true), near_misses)].into(),
                ..Tally::default()
            }
            .is_good()
        };
        assert!(is_good(fine, Counts { lowered: 0, ..fine }));
        assert!(!is_good(Counts { lowered: 44, ..fine }, fine));
        assert!(!is_good(Counts { stopped: 11, ..fine }, fine));
        assert!(!is_good(fine, Counts { stopped: 11, ..fine }));
        assert!(!is_good(fine, Counts::default()));
    }
}
