//! Compares random views with the interpreter, after every commit and across restarts.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use flowc_runtime::error::Error;
use flowc_runtime::run::flags::InputFlags;

use crate::conformance::{compile, shrink};
use crate::queries::Queries;
use crate::stream::random_stream;
use crate::{Suite, on_workers};

const VIEWS_IN_A_CATALOG: usize = 10;
/// One catalog in this many is also edited between restarts, and one in this many is planned for `--rejects`.
const EDIT_EVERY: u64 = 8;
const REJECT_EVERY: u64 = 5;
const MIN_COMPARED_PERCENT: usize = 95;

#[derive(Default)]
pub struct Tally {
    views: usize,
    /// How many views were not lowered or not compared, by reason.
    left_out: BTreeMap<String, usize>,
    rows: usize,
    pub failures: Vec<String>,
}

impl Tally {
    pub fn is_good(&self) -> bool {
        let compared = self.views.saturating_sub(self.left_out.values().sum());
        self.failures.is_empty()
            && self.rows > self.views
            && compared * 100 >= self.views * MIN_COMPARED_PERCENT
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.failures.iter().try_for_each(|failure| writeln!(f, "{failure}\n"))?;
        self.left_out.iter().try_for_each(|(reason, count)| writeln!(f, "{count} {reason}"))?;
        write!(
            f,
            "{} views, {} rows compared, {} failures",
            self.views,
            self.rows,
            self.failures.len()
        )
    }
}

/// Each view's name and query. A view may read those before it.
fn random_views(seeds: &[u64]) -> Vec<(String, String)> {
    let names: Vec<_> = seeds.iter().map(|seed| format!("v/{seed}")).collect();
    let query =
        |(at, seed): (usize, &u64)| (names[at].clone(), Queries::new(*seed, &names[..at]).view());
    seeds.iter().enumerate().map(query).collect()
}

pub fn run(seeds: Range<u64>, tally: &mut Tally) {
    let catalogs: Vec<_> =
        Vec::from_iter(seeds.clone()).chunks(VIEWS_IN_A_CATALOG).map(random_views).collect();
    let numbers = || seeds.start / VIEWS_IN_A_CATALOG as u64..;
    let (mut compilations, mut pipelines) = (Vec::new(), Vec::new());
    for (number, views) in numbers().zip(&catalogs) {
        let settings: String =
            views.iter().map(|(name, sql)| format!("[views.{name:?}]\nsql = {sql:?}\n")).collect();
        let ((compilation, edited), first) = (
            compile("import: [sources.flow.yaml]", &settings, number % EDIT_EVERY == 0),
            compilations.len(),
        );
        let fallbacks = compilation
            .fallbacks()
            .into_iter()
            .filter_map(|(_, why)| Some(format!("not lowered: {}", why?)));
        let skipped = compilation
            .uncompared()
            .into_iter()
            .map(|_| "not compared, for an open order".to_owned());
        fallbacks.chain(skipped).for_each(|reason| *tally.left_out.entry(reason).or_default() += 1);
        tally.views += views.len();
        let both = [compilation].into_iter().chain(edited);
        compilations.extend(
            both.map(|each| if number % REJECT_EVERY == 1 { each.rejecting() } else { each }),
        );
        pipelines.push([first, compilations.len() - 1]);
    }
    let (suite, rejects) =
        (Suite::build(compilations), tempfile::NamedTempFile::new().expect("a temporary file"));
    for ((number, views), pipelines) in numbers().zip(&catalogs).zip(pipelines) {
        for (round, workers) in [(0, 1), (1, 3)] {
            let verify = |fixture: &str| {
                let rejects = (number % REJECT_EVERY == 1).then(|| rejects.path().to_owned());
                let flags = InputFlags {
                    rejects,
                    memory: (number % 7 == round).then_some(1),
                    ..on_workers(workers)
                };
                let verdict = suite.verify(pipelines[0], fixture, flags.clone())?;
                verdict.stopped.map_or(Ok(()), Err)?;
                if number % 2 == 0 && number / EDIT_EVERY % 2 == round {
                    suite.verify_restarts(pipelines, fixture, &flags, number)?;
                }
                Ok::<_, Error>(verdict.rows)
            };
            let stream = random_stream(2 * number + round, 100);
            let Err(error) = verify(&stream).map(|rows| tally.rows += rows) else { continue };
            let small = shrink(&stream, |fixture| verify(fixture).is_err());
            let error = verify(&small).err().unwrap_or(error).to_string();
            let named = views.iter().filter(|(name, _)| error.contains(&format!("`{name}`")));
            let queries: String = named.map(|(_, sql)| format!("{sql}\n")).collect();
            tally
                .failures
                .push(format!("from {}, {workers} workers: {error}\n{queries}{small}", views[0].0));
            break;
        }
    }
}
