//! Compares what two runs wrote: commit by commit, key by key and field by field.

use std::collections::{BTreeMap, BTreeSet};
use std::io::BufRead;

use flowc_runtime::error::{Error, Result, excerpt};
use flowc_runtime::json::{self, Pointer};
use flowc_runtime::spec::{CollectionId, Kind, Pipeline};
use serde_json::Value;

use crate::plan::Plan;
use crate::rel::Members;

/// How far a float sum in SQL may be from SQLite's.
const TOLERANCE: f64 = 1e-9;

/// A place where two documents differ. `None` stands for a missing value.
pub struct Difference<'v> {
    pub at: Pointer,
    pub values: [Option<&'v Value>; 2],
}

/// Every place where two values differ. If `rounded`, numbers need only be close.
pub fn differences<'v>(
    values: [Option<&'v Value>; 2],
    at: &Pointer,
    rounded: bool,
) -> Vec<Difference<'v>> {
    let within = |token: String, values| differences(values, &at.child(token), rounded);
    match values {
        [Some(Value::Object(a)), Some(Value::Object(b))] => {
            let names: BTreeSet<_> = a.keys().chain(b.keys()).collect();
            names
                .into_iter()
                .flat_map(|name| within(name.clone(), [a.get(name), b.get(name)]))
                .collect()
        }
        [Some(Value::Array(a)), Some(Value::Array(b))] if a.len() == b.len() => a
            .iter()
            .zip(b)
            .enumerate()
            .flat_map(|(index, (a, b))| within(index.to_string(), [Some(a), Some(b)]))
            .collect(),
        [Some(Value::Number(a)), Some(Value::Number(b))]
            if rounded && (a.is_f64() || b.is_f64()) && is_close(a.as_f64(), b.as_f64()) =>
        {
            Vec::new()
        }
        [a, b] if a == b => Vec::new(),
        _ => vec![Difference { at: at.clone(), values }],
    }
}

/// Of rows that hold 0 and -0.0, an extreme or a group may show either.
fn are_zeros_of_two_signs(values: [Option<&Value>; 2]) -> bool {
    let [Some(a), Some(b)] = values.map(|value| value?.as_f64()) else { return false };
    a == 0.0 && b == 0.0 && a.is_sign_negative() != b.is_sign_negative()
}

fn is_close(a: Option<f64>, b: Option<f64>) -> bool {
    a.zip(b).is_some_and(|(a, b)| (a - b).abs() <= TOLERANCE * a.abs().max(b.abs()).max(1.0))
}

pub fn show(value: Option<&Value>) -> String {
    value.map_or_else(|| "nothing".to_owned(), excerpt)
}

pub type RowId = (CollectionId, Vec<u8>);

/// The output of one run, and the state that it has described so far.
pub struct Replay<R> {
    lines: std::io::Lines<R>,
    pub rows: BTreeMap<RowId, Vec<u8>>,
}

impl<R: BufRead> Replay<R> {
    pub fn new(output: R) -> Self {
        Replay { lines: output.lines(), rows: BTreeMap::new() }
    }

    /// Applies the next commit, or the final state. Gives the rows that it touched, if there was one.
    pub fn advance(
        &mut self,
        pipeline: &Pipeline,
        changes: bool,
    ) -> Result<Option<BTreeSet<RowId>>> {
        let mut touched = BTreeSet::new();
        for line in self.lines.by_ref() {
            let line = line.map_err(|cause| Error::io("read a run's output", &cause))?;
            if line == r#"{"commit":true}"# {
                return Ok(Some(touched));
            }
            let parsed = json::parse_entry(line.as_bytes())
                .ok()
                .and_then(|(name, document)| Some((pipeline.find(&name)?, document)));
            let (id, mut document) = parsed.ok_or_else(|| {
                Error::new(format!("a run wrote a line that is not a result: {}", excerpt(&line)))
            })?;
            let collection = &pipeline.collections[id];
            let row = (id, collection.key_of(&document));
            let is_marked = changes && collection.kind == Kind::Table;
            let op = is_marked
                .then(|| document.get_mut("_meta")?.as_object_mut()?.remove("op"))
                .flatten();
            let existed = match op.as_ref().and_then(Value::as_str) {
                Some("d") => self.rows.remove(&row),
                _ => self.rows.insert(row.clone(), json::to_text(&document)),
            };
            let misnamed = op.is_some_and(|op| existed.is_some() == (op == "c"));
            if !touched.insert(row.clone()) || misnamed {
                return Err(Error::new(format!(
                    "{}: a run wrote a change that does not follow from those before it",
                    collection.at_key(&row.1)
                )));
            }
        }
        Ok((!changes).then_some(touched))
    }
}

/// Compares the compiled run's output with the interpreter's. Gives the number of commits and of
/// rows compared. A run that stopped early is compared as far as both went.
pub fn compare(
    pipeline: &Pipeline,
    plan: &Plan,
    changes: bool,
    outputs: [impl BufRead; 2],
) -> Result<(usize, usize)> {
    let [mut compiled, mut interpreted] = outputs.map(Replay::new);
    let (mut commits, mut compared) = (0, 0);
    loop {
        let when =
            if changes { format!("commit {}", commits + 1) } else { "the final state".to_owned() };
        let touched =
            match (compiled.advance(pipeline, changes)?, interpreted.advance(pipeline, changes)?) {
                (Some(ours), Some(theirs)) => &ours | &theirs,
                (None, None) => return Ok((commits, compared)),
                (None, _) => return Err(Error::new(format!("{when}: only SQLite got this far"))),
                (_, None) => {
                    return Err(Error::new(format!(
                        "{when}: only the compiled pipeline got this far"
                    )));
                }
            };
        for row in &touched {
            let Some(derivation) =
                plan.derivations.iter().find(|derivation| derivation.id == row.0)
            else {
                continue;
            };
            let Members::Named(skipped) = &derivation.findings.unstable else { continue };
            let texts = [&compiled, &interpreted].map(|run| run.rows.get(row));
            compared += 1;
            if texts[0] == texts[1] {
                continue;
            }
            let [ours, theirs] = texts.map(|text| text.map(|text| json::to_value(text)));
            let has_tables = pipeline.collections[row.0]
                .derivation
                .as_ref()
                .is_some_and(|own| !own.migrations.is_empty());
            let is_excused = |Difference { at, values }: &Difference| {
                let is_rounded = |name: &str| {
                    derivation.findings.rounded.contains(name)
                        && differences(*values, at, true).is_empty()
                };
                at.0.first().is_some_and(|name| skipped.contains(name) || is_rounded(name))
                    || has_tables && are_zeros_of_two_signs(*values)
            };
            let found = differences([ours.as_ref(), theirs.as_ref()], &Pointer::default(), false);
            if let Some(Difference { at, values }) =
                found.into_iter().find(|each| !is_excused(each))
            {
                let field = if at.0.is_empty() { String::new() } else { format!(", field `{at}`") };
                let place = pipeline.collections[row.0].at_key(&row.1);
                return Err(Error::new(format!(
                    "{when}, {place}{field}: the compiled pipeline has {}, but SQLite has {}",
                    show(values[0]),
                    show(values[1])
                )));
            }
        }
        commits += 1;
        if !changes {
            return Ok((0, compared));
        }
    }
}
