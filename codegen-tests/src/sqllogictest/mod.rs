//! Runs the queries of sqllogictest files as views, and compares each with SQLite at every commit.

mod script;
mod states;

use std::collections::BTreeMap;
use std::error::Error;
use std::fmt;
use std::path::{Path, PathBuf};

use flowc::testing::Compilation;
use serde_json::{Value, json};

use crate::{Suite, with_catalog};
use script::{Query, Section};
use states::{Rows, shown};

/// How many queries share a pipeline, and how many pipelines share a binary.
const QUERIES: usize = 100;
const PIPELINES: usize = 4;

type Outcome<T> = Result<T, Box<dyn Error>>;

#[derive(Default)]
pub struct Tally {
    agreed: usize,
    pub differences: Vec<String>,
    fallbacks: BTreeMap<String, usize>,
    /// How many queries SQLite itself fails on, with some of the rows or with all.
    failing: usize,
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.differences.iter().try_for_each(|difference| writeln!(f, "{difference}\n"))?;
        self.fallbacks
            .iter()
            .try_for_each(|(reason, count)| writeln!(f, "{count} fall back, because {reason}"))?;
        let (differ, fall_back) = (self.differences.len(), self.fallbacks.values().sum::<usize>());
        writeln!(f, "{} are left out, because SQLite fails on them", self.failing)?;
        write!(
            f,
            "{} queries: {} agree, {differ} differ, {fall_back} fall back",
            self.agreed + differ,
            self.agreed
        )
    }
}

/// A query as a view, and its rows after each commit.
struct Case<'s> {
    name: String,
    query: &'s Query,
    expected: Vec<Rows>,
}

impl Case<'_> {
    /// A view has a key, so equal rows are counted. Each table is narrowed to its own columns.
    fn setting(&self, section: &Section) -> String {
        let is_named = |name: &str| {
            let mut words = self
                .query
                .prelude
                .iter()
                .chain([&self.query.sql])
                .flat_map(|sql| sql.split(|c: char| !c.is_alphanumeric() && c != '_'));
            words.any(|word| word.eq_ignore_ascii_case(name))
        };
        let tables = section.tables.iter().filter(|table| is_named(&table.name)).map(|table| {
            let columns = Vec::from_iter(table.columns.iter().map(|(name, _)| format!("{name:?}")));
            format!(
                "{:?} AS (SELECT {} FROM \"in/{}\")",
                table.name,
                columns.join(", "),
                table.name
            )
        });
        let columns = Vec::from_iter((0..self.query.width).map(|place| format!("c{place}")));
        let (list, key) =
            (columns.join(", "), Vec::from_iter(columns.iter().map(|name| format!("/{name}"))));
        let result = format!("result ({list}) AS ({}\n)", self.query.sql);
        let with =
            Vec::from_iter(tables.chain(self.query.prelude.clone()).chain([result])).join(", ");
        let sql =
            format!("WITH {with} SELECT {list}, count(*) AS copies FROM result GROUP BY {list}");
        format!("[views.{:?}]\nkey = {key:?}\nsql = {}\n", self.name, json!(sql))
    }

    fn compare(&self, output: &str) -> Result<(), String> {
        let (mut rows, mut commits) =
            (BTreeMap::new(), output.split_terminator("{\"commit\":true}\n"));
        for (commit, expected) in (1..).zip(&self.expected) {
            let lines = commits
                .next()
                .ok_or("the run ended early")?
                .lines()
                .filter(|line| line.starts_with(&format!("[{:?}", self.name)));
            for line in lines.map(serde_json::from_str::<Value>) {
                let document = &line.map_err(|error| error.to_string())?[1];
                let row = Vec::from_iter(
                    (0..self.query.width).map(|place| shown(&document[format!("c{place}")])),
                );
                let key = Vec::from_iter((0..self.query.width).map(|place| {
                    document[format!("c{place}")]
                        .as_f64()
                        .map_or(row[place].clone(), |exact| exact.to_string())
                }));
                match document["copies"].as_u64() {
                    Some(copies) => rows.insert(key, (row, copies)),
                    None => rows.remove(&key),
                };
            }
            let mut found = Rows::new();
            rows.values()
                .for_each(|(row, copies)| *found.entry(row.clone()).or_default() += copies);
            if found != *expected {
                return Err(format!("commit {commit} has {found:?}, but SQLite has {expected:?}"));
            }
        }
        Ok(())
    }
}

/// Compiles as many of `cases` together as possible. A case that fails to compile alone counts as a
/// difference.
fn compile<'c, 's>(
    section: &Section,
    cases: &'c [Case<'s>],
    tally: &mut Tally,
) -> Vec<(Compilation, &'c [Case<'s>])> {
    let settings =
        section.settings() + &String::from_iter(cases.iter().map(|case| case.setting(section)));
    match (with_catalog(&section.catalog(), &settings, |path| Compilation::new(path, false)), cases)
    {
        (Ok(compilation), _) => vec![(compilation, cases)],
        (Err(fault), [only]) => {
            tally.differences.push(format!("{}: {fault}", only.query.place));
            Vec::new()
        }
        _ => cases
            .chunks(cases.len().div_ceil(2))
            .flat_map(|half| compile(section, half, tally))
            .collect(),
    }
}

fn run_section(section: &Section, tally: &mut Tally) -> Outcome<()> {
    let states = states::with_changes(&section.states);
    let databases: Vec<_> = states
        .iter()
        .map(|state| states::database(&section.tables, state))
        .collect::<Outcome<_>>()?;
    let cases = section.queries.iter().enumerate().filter_map(|(number, query)| {
        let expected = databases
            .iter()
            .map(|database| states::rows(database, query).ok())
            .collect::<Option<_>>()?;
        Some(Case { name: format!("query/{number}"), query, expected })
    });
    let (cases, fixture) = (Vec::from_iter(cases), tempfile::NamedTempFile::new()?);
    tally.failing += section.queries.len() - cases.len();
    std::fs::write(&fixture, states::fixture(&section.tables, &states))?;
    for batch in cases.chunks(QUERIES * PIPELINES) {
        let (compilations, groups): (Vec<_>, Vec<_>) =
            batch.chunks(QUERIES).flat_map(|cases| compile(section, cases, tally)).unzip();
        let reasons =
            compilations.iter().flat_map(Compilation::fallbacks).filter_map(|(_, why)| why);
        reasons.for_each(|why| *tally.fallbacks.entry(why.to_owned()).or_default() += 1);
        let suite = Suite::build(compilations);
        for (index, cases) in groups.into_iter().enumerate() {
            let run = |names: &[&str]| {
                let mut command = suite.command(index);
                command
                    .args(["--changes", "--workers=2", "--fixture"])
                    .arg(fixture.path())
                    .args(names);
                let output = command.output().map_err(|error| error.to_string())?;
                let [printed, said] = [&output.stdout, &output.stderr]
                    .map(|bytes| String::from_utf8_lossy(bytes).into_owned());
                if output.status.success() { Ok(printed) } else { Err(said) }
            };
            // One view that fails stops them all, so then each is run by itself.
            let together = run(&[]);
            for case in cases {
                let outcome = together.as_ref().map_or_else(
                    |_| case.compare(&run(&["--name", &case.name])?),
                    |output| case.compare(output),
                );
                match outcome {
                    Ok(()) => tally.agreed += 1,
                    Err(how) => tally
                        .differences
                        .push(format!("{}: {how}\n{}", case.query.place, case.query.sql)),
                }
            }
        }
    }
    Ok(())
}

/// The files that end in `.test` or `.slt` at or below `path`, in order of name.
fn files(path: &Path) -> Outcome<Vec<PathBuf>> {
    if path.is_file() {
        return Ok(Vec::from_iter(
            path.extension()
                .filter(|ending| *ending == "test" || *ending == "slt")
                .map(|_| path.to_owned()),
        ));
    }
    let entries =
        path.read_dir().map_err(|cause| format!("cannot read `{}`: {cause}", path.display()))?;
    let mut found =
        entries.map(|entry| files(&entry?.path())).collect::<Outcome<Vec<_>>>()?.concat();
    found.sort();
    Ok(found)
}

pub fn run(folder: &Path) -> Outcome<Tally> {
    let (mut tally, files) = (Tally::default(), files(folder)?);
    if files.is_empty() {
        return Err(format!("`{}` has no file that ends in .test or .slt", folder.display()).into());
    }
    for file in files {
        let (sections, refused) = script::read(&file)?;
        tally.failing += refused;
        sections.iter().try_for_each(|section| run_section(section, &mut tally))?;
        eprintln!(
            "{}: {} agree so far, and {} differ",
            file.display(),
            tally.agreed,
            tally.differences.len()
        );
    }
    Ok(tally)
}
