//! Makes catalogs and change streams, and compares compiled pipelines with the interpreter on them.

pub mod conformance;
pub mod expressions;
pub mod queries;
pub mod restarts;
pub mod shapes;
pub mod sqllogictest;
pub mod stream;
pub mod views;

use std::path::{Path, PathBuf};
use std::process::Command;

use flowc::testing::{Compilation, Verdict, build_together};
use flowc_runtime::error::Error;
use flowc_runtime::run::flags::InputFlags;

pub fn catalogs() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("catalogs")
}

/// Several pipelines in one binary.
pub struct Suite {
    pub compilations: Vec<Compilation>,
    binary: PathBuf,
}

impl Suite {
    pub fn build(compilations: Vec<Compilation>) -> Suite {
        let binary = build_together(&compilations, testbed::quick_cache())
            .unwrap_or_else(|error| panic!("{error}"));
        Suite { compilations, binary }
    }

    fn command(&self, index: usize) -> Command {
        let mut command = Command::new(&self.binary);
        command.arg(index.to_string());
        command
    }

    /// Compares pipeline `index` with the interpreter after every commit of `fixture`, and at the end.
    pub fn verify(&self, index: usize, fixture: &str, flags: InputFlags) -> Result<Verdict, Error> {
        let file = tempfile::NamedTempFile::new().expect("a temporary file");
        std::fs::write(&file, fixture).expect("a temporary file");
        self.compilations[index].verify(
            || self.command(index),
            InputFlags { fixture: Some(file.path().to_owned()), ..flags },
        )
    }
}

/// Saves a catalog and its flowc.toml beside the test sources, for as long as `then` has its path.
pub fn with_catalog<T>(catalog: &str, settings: &str, then: impl FnOnce(&Path) -> T) -> T {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let sources =
        std::fs::read_to_string(catalogs().join("sources.flow.yaml")).expect("the test sources");
    for (name, text) in
        [("sources.flow.yaml", &sources[..]), ("flow.yaml", catalog), ("flowc.toml", settings)]
    {
        std::fs::write(folder.path().join(name), text).expect("a temporary file");
    }
    then(&folder.path().join("flow.yaml"))
}

pub fn on_workers(workers: u16) -> InputFlags {
    InputFlags { workers: Some(workers), ..InputFlags::default() }
}
