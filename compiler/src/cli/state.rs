//! The commands that look into a state, and care for it.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, Subcommand};
use flowc_runtime::error::Result;
use flowc_runtime::inspect::{self, Shown};
use flowc_runtime::run::flags::{Format, OutputFlags};
use flowc_runtime::spec::Pipeline;

use super::arguments::{CatalogFlags, TextOrJson};
use super::binary::hand_over;
use super::{Session, print};
use crate::build;
use crate::interpreter::interpret;

#[derive(Args)]
pub struct StateFlag {
    /// The folder that a run has had as its --state
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
}

#[derive(Args)]
pub struct StatusFlags {
    #[command(flatten)]
    folder: StateFlag,
    #[arg(long, value_enum, default_value_t)]
    format: TextOrJson,
    /// First wait until every destination has all that the sources have committed by now
    #[arg(long)]
    wait: bool,
    /// With --wait, fail after this long
    #[arg(long, value_name = "SECONDS", requires = "wait")]
    timeout: Option<u32>,
}

#[derive(Args)]
pub struct ShowFlags {
    /// A source or a derivation
    collection: String,
    #[command(flatten)]
    folder: StateFlag,
    /// Only the row with this key. Give each part of it, or a JSON array of all
    #[arg(long, value_name = "VALUE", allow_hyphen_values = true)]
    key: Vec<String>,
    /// How to show the rows
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    /// The catalog [default: as the last run had it]
    #[arg(long, value_name = "PATH")]
    source: Option<PathBuf>,
}

#[derive(Subcommand)]
pub enum StateCommand {
    /// Read all of a state, and verify every checksum
    #[command(after_help = "Example:\n  flowc state check --state state")]
    Check(StateFlag),
    /// Copy a state as of one commit, even while it runs
    #[command(after_help = "Example:\n  flowc state backup --state state backups/monday")]
    #[command(group = clap::ArgGroup::new("copy").required(true))]
    Backup {
        #[command(flatten)]
        folder: StateFlag,
        /// A new or an empty folder
        #[arg(value_name = "COPY", group = "copy")]
        target: Option<PathBuf>,
        /// The same, as a flag
        #[arg(long, value_name = "COPY", group = "copy")]
        to: Option<PathBuf>,
    },
    /// Drop the replication slots of a state that will not run again
    #[command(after_help = "Example:\n  flowc state retire --state state")]
    Retire {
        #[command(flatten)]
        folder: StateFlag,
        /// The catalog that has the captures [default: as the last run had it]
        #[arg(long, value_name = "PATH")]
        source: Option<PathBuf>,
    },
}

pub fn status(StatusFlags { folder, format, wait, timeout }: StatusFlags) -> Result<()> {
    if wait {
        inspect::wait(&folder.state, timeout.map(|seconds| Duration::from_secs(seconds.into())))?;
    }
    let status = inspect::status(&folder.state)?;
    print(&match format {
        TextOrJson::Text => status.to_string(),
        TextOrJson::Json => format!("{}\n", serde_json::json!(status)),
    })
}

impl Session {
    fn pipeline_at(&mut self, path: Option<&Path>) -> Result<Option<Pipeline>> {
        path.map(|path| Ok(self.load(&CatalogFlags::at(path), &[])?.pipeline)).transpose()
    }

    pub(super) fn show(&mut self, flags: ShowFlags) -> Result<ExitCode> {
        OutputFlags { format: flags.format, ..OutputFlags::default() }.demand_sense();
        let (catalog, wanted) =
            (self.pipeline_at(flags.source.as_deref())?, (&*flags.collection, &*flags.key));
        if let Shown::ByRunning(run) =
            inspect::show(&flags.folder.state, catalog, wanted, flags.format)?
        {
            let (flags, fingerprint, pipeline) = *run;
            match fingerprint.and_then(|fingerprint| build::find_built(&fingerprint)) {
                Some(binary) => return hand_over(&binary, &flags),
                None => interpret(pipeline, flags, Box::new(std::io::stdout()))?,
            }
        }
        Ok(ExitCode::SUCCESS)
    }

    pub(super) fn care_for_state(&mut self, command: StateCommand) -> Result<()> {
        let say = |line: String| print(&format!("{line}\n"));
        match command {
            StateCommand::Check(folder) => say(inspect::check(&folder.state)?),
            StateCommand::Backup { folder, target, to } => {
                say(inspect::backup(&folder.state, &target.or(to).expect("one is required"))?)
            }
            StateCommand::Retire { folder, source } => {
                let catalog = self.pipeline_at(source.as_deref())?.zip(source.as_deref());
                inspect::retire(&folder.state, catalog, flowc_connectors::BUILT, say)
            }
        }
    }
}
