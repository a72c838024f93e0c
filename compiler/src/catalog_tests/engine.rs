//! Runs a test's fixture on either engine.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use flowc_runtime::error::{Error, Result};
use flowc_runtime::run::flags::{InputFlags, OutputFlags, RunFlags};
use serde_json::Value;

use super::script::Script;
use crate::diagnostic::{Diagnostic, Sources};
use crate::interpreter::interpret;
use crate::verify::scratch_error;

pub enum Engine {
    Interpreter,
    Binary(PathBuf),
}

/// Documents in key order, each with the name of its collection.
pub type FinalState = Vec<(String, Value)>;

impl Engine {
    pub fn run(&self, script: &Script, sources: &Sources) -> Result<FinalState, Diagnostic> {
        let scratch = tempfile::tempdir().map_err(scratch_error)?;
        let fixture = scratch.path().join("test.jsonl");
        self.replay(script, &fixture).map_err(|error| {
            // The user knows a document by its place in the catalog.
            let mut fault = Diagnostic::from(error);
            for (index, (_, span)) in script.lines.iter().enumerate().rev() {
                let line = format!("{}:{}", fixture.display(), index + 1);
                if fault.message.contains(&line) {
                    fault.message = fault.message.replace(&line, &sources.describe(span));
                }
            }
            fault
        })
    }

    fn replay(&self, script: &Script, fixture: &Path) -> Result<FinalState> {
        let lines: Vec<_> = script.lines.iter().map(|(line, _)| line.as_str()).collect();
        fs::write(fixture, lines.join("\n")).map_err(scratch_error)?;
        let waits = script.waits.iter().map(|(commit, until)| (*commit, *until)).collect();
        let flags = RunFlags {
            input: InputFlags {
                fixture: Some(fixture.into()),
                now: Some(script.now),
                waits,
                ..InputFlags::default()
            },
            output: OutputFlags { sorted: true, ..OutputFlags::default() },
            quiet: true,
            ..RunFlags::default()
        };
        let path = fixture.with_file_name("output");
        let output = File::create(&path).map_err(scratch_error)?;
        match self {
            Engine::Interpreter => {
                interpret(script.catalog.pipeline.clone(), flags, Box::new(output))?
            }
            Engine::Binary(binary) => {
                let finished =
                    Command::new(binary).args(flags.to_arguments()).stdout(output).output();
                let finished = finished.map_err(|cause| Error::io("run the pipeline", &cause))?;
                if !finished.status.success() {
                    return Err(Error::from_output(&String::from_utf8_lossy(&finished.stderr)));
                }
            }
        }
        let text = fs::read(path).map_err(scratch_error)?;
        let lines = text.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
        lines
            .map(flowc_runtime::json::parse_entry)
            .collect::<Result<_, _>>()
            .map_err(|cause| Error::new(format!("cannot read the results: {cause}")))
    }
}
