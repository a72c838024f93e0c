//! `flowc show`: the rows of one collection, as of a state's last commit.

use std::io::Write;
use std::path::Path;

use serde_json::Value;

use crate::error::{Error, Result, counted, excerpt, tell};
use crate::json::{self, text};
use crate::output::tabulate::tabulate;
use crate::run::flags::{Format, InputFlags, LiveFlags, OutputFlags, RunFlags};
use crate::run::memory::Memory;
use crate::semantics::key;
use crate::spec::{Collection, CollectionId, Kind, Pipeline};
use crate::state::block::{Record, collection_of, document_of};
use crate::state::fold::Fold;
use crate::state::{Folder, Sorter, State};

/// What is left for the caller to do.
pub enum Shown {
    Done,
    /// A derivation's rows take a run with these flags: of the binary that has this fingerprint if
    /// it can be had, and else of the pipeline.
    ByRunning(Box<(RunFlags, Option<String>, Pipeline)>),
}

/// The keys that a user may mean by `parts`, since `7` may be a number or a string.
fn keys_meant(collection: &Collection, parts: &[String]) -> Result<Vec<String>> {
    let choices: Vec<Vec<Value>> =
        match parts.first().and_then(|first| json::parse(first.as_bytes()).ok()) {
            Some(Value::Array(items)) if parts.len() == 1 => {
                items.into_iter().map(|item| vec![item]).collect()
            }
            _ => {
                let readings = |part: &String| {
                    json::parse(part.as_bytes()).into_iter().chain([part[..].into()]).collect()
                };
                parts.iter().map(readings).collect()
            }
        };
    if !parts.is_empty() && choices.len() != collection.key.len() {
        let pointers =
            Vec::from_iter(collection.key.iter().map(|part| part.field.pointer.to_string()));
        let (name, wanted) = (&collection.name, counted(pointers.len(), "part"));
        return Err(Error::new(format!("the key of `{name}` has {wanted}, not {}", choices.len()))
            .hint(format!(
                "give --key for each of {}, or once with a JSON array",
                pointers.join(", ")
            )));
    }
    let mut keys = vec![Vec::new(); usize::from(!parts.is_empty())];
    for readings in choices {
        let longer = |start: &Vec<_>| {
            Vec::from_iter(
                readings.iter().map(|part| [&start[..], &[json::to_text(part)]].concat()),
            )
        };
        keys = keys.iter().flat_map(longer).collect();
    }
    let canonical = |parts: Vec<Vec<u8>>| {
        let mut whole = Vec::new();
        key::write(&mut whole, parts.iter().map(Vec::as_slice));
        String::from_utf8_lossy(&whole).into_owned()
    };
    Ok(keys.into_iter().map(canonical).collect())
}

/// Gives `visit` a table's rows in the order of their keys, or a log's documents as they came.
fn each_row(
    state: &State,
    (pipeline, id): (&Pipeline, CollectionId),
    output: &OutputFlags,
    mut visit: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let (source, mut numbers) = (&pipeline.collections[id], 0..);
    let mut fold = Fold::new(pipeline, Sorter::new(&Memory::frugal(), &Folder::temporary()));
    state.each_record(u64::MAX, |record| {
        let Record::Document(line, stamp, _) = record else { return Ok(()) };
        match source.kind {
            _ if collection_of(line).is_none_or(|name| name != source.name) => Ok(()),
            Kind::Table => fold.add(id, (line, numbers.next().unwrap_or(u64::MAX), stamp), |key| {
                output.wants(key)
            }),
            Kind::Log => {
                let mut document = document_of(line);
                let is_wanted =
                    source.admit(&mut document).is_ok() && output.wants(&source.key_of(&document));
                if is_wanted { visit(&json::to_text(&document)) } else { Ok(()) }
            }
        }
    })?;
    fold.finish(|_, row| visit(&row.document)).map(drop)
}

fn print_source(
    state: &State,
    (pipeline, id): (&Pipeline, CollectionId),
    output: &OutputFlags,
) -> Result<()> {
    let (source, failed) =
        (&pipeline.collections[id], |cause| Error::io("write the output", &cause));
    let (mut out, name) = (std::io::BufWriter::new(std::io::stdout()), text::label(&source.name));
    let mut rows = Vec::new();
    each_row(state, (pipeline, id), output, |row| {
        match output.format {
            Format::Table => rows.push(row.to_vec()),
            Format::Json | Format::Parquet => {
                out.write_all(&[b"[", &name[..], b",", row, b"]\n"].concat()).map_err(failed)?
            }
        }
        Ok(())
    })?;
    if output.format == Format::Table {
        let table = tabulate(source, rows.iter().map(Vec::as_slice), false);
        table.and_then(|table| out.write_all(&table)).map_err(failed)?;
    }
    out.flush().map_err(failed)
}

/// Shows a collection as the last run defined it, or as `catalog` does if one is given.
pub fn show(
    folder: &Path,
    catalog: Option<Pipeline>,
    (name, key): (&str, &[String]),
    format: Format,
) -> Result<Shown> {
    let state = State::open_to_read(folder)?.demand_whole()?;
    let last = state.last_run();
    let compiled = last.compiled.filter(|_| catalog.is_none());
    let pipeline = catalog.map_or_else(|| state.last_pipeline(), Ok)?;
    let known = || pipeline.collections.iter().filter(|each| !each.is_internal);
    let collection = known().find(|each| each.name == name).ok_or_else(|| {
        let names = Vec::from_iter(known().map(|each| each.name.as_str()));
        Error::new(format!("the state has no collection `{}`", excerpt(name)))
            .hint(format!("it has: {}", names.join(", ")))
    })?;
    let only_keys = keys_meant(collection, key)?;
    let output = OutputFlags { sorted: true, format, only_keys, ..OutputFlags::default() };
    if let Some(id) = pipeline.find(name).filter(|_| collection.derivation.is_none()) {
        print_source(&state, (&pipeline, id), &output)?;
        tell(format_args!("as of commit {}", state.commits()));
        return Ok(Shown::Done);
    }
    let input = InputFlags {
        names: vec![name.into()],
        workers: compiled.as_ref().and_then(|(_, workers)| u16::try_from(*workers).ok()),
        // This only selects the plan for `--rejects`. The file is never opened.
        rejects: last.has_rejects.then(|| "rejects".into()),
        ..InputFlags::default()
    };
    let live = LiveFlags { state: Some(folder.into()), read_only: true, ..LiveFlags::default() };
    let flags = RunFlags { input, output, live, ..RunFlags::default() };
    Ok(Shown::ByRunning(Box::new((flags, compiled.map(|(fingerprint, _)| fingerprint), pipeline))))
}
