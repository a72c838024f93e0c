//! The commands that look into a state. All but [`retire`] work while a run has it open.

mod care;
mod show;
mod status;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::json;

pub use care::{backup, check, retire};
pub use show::{Shown, show};
pub use status::{Status, status, wait};

use super::{Note, State};
use crate::error::{Error, Result};
use crate::run::Run;
use crate::spec::Pipeline;

/// What a state remembers of the last run that wrote to it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct LastRun {
    /// Its [`Pipeline`] as JSON, which another release may not be able to read.
    pipeline: String,
    /// The fingerprint of its binary and its number of workers, unless it was the interpreter.
    compiled: Option<(String, usize)>,
    has_rejects: bool,
    destinations: Vec<String>,
    catalog: Option<PathBuf>,
}

impl State {
    /// Has the next write say what `run` is.
    pub(super) fn describe_run(&mut self, run: &Run, fingerprint: Option<&str>) {
        let catalog = run.flags.live.catalog.as_ref().and_then(|path| path.canonicalize().ok());
        self.last_run = Some(json!(LastRun {
            pipeline: json!(*run.pipeline).to_string(),
            compiled: fingerprint.map(|fingerprint| (fingerprint.into(), run.workers())),
            has_rejects: run.flags.input.rejects.is_some(),
            destinations: run.destinations.iter().map(|task| task.name.clone()).collect(),
            catalog: catalog.filter(|path| path.to_str().is_some()),
        }));
    }

    fn last_run(&self) -> LastRun {
        self.note(Note::Run, "")
            .and_then(|note| LastRun::deserialize(note).ok())
            .unwrap_or_default()
    }

    /// Each capture's name, with where it goes on from.
    pub(super) fn captures(&self) -> impl Iterator<Item = (&String, &serde_json::Value)> {
        let own = self.notes.iter().filter(|((kind, _), _)| kind == Note::Capture.name());
        own.map(|((_, name), checkpoint)| (name, checkpoint))
    }

    fn last_pipeline(&self) -> Result<Pipeline> {
        serde_json::from_str(&self.last_run().pipeline).map_err(|_| {
            let folder = self.folder().display();
            Error::new(format!("this flowc has not yet run the state in `{folder}`, so it does not know its catalog"))
                .hint("run the catalog on it once, or name the catalog with --source")
        })
    }
}
