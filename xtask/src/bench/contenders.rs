//! Installs the contenders, and gives the command line of each.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::fixture::Shape;
use crate::{release_flowc, root, run};

/// The benchmark's folder, with flowc and its peers in it.
pub struct Lab {
    pub cache: PathBuf,
    pub folder: PathBuf,
    flowc: PathBuf,
}

/// A catalog, its built binary, and its input.
pub struct Workload<'l> {
    lab: &'l Lab,
    pub catalog: PathBuf,
    pub binary: PathBuf,
    pub fixture: PathBuf,
}

impl Lab {
    pub fn install() -> Result<Lab> {
        let lab = Lab {
            folder: root().join("target/bench"),
            flowc: release_flowc()?,
            cache: root().join("target/bench/cache"),
        };
        lab.clear("scratch")?;
        run(Command::new("python3").args(["-m", "venv"]).arg(lab.folder.join("python")))
            .context("the peers need Python 3.11 or later, with its venv module")?;
        for file in ["requirements.txt", "pathway-requirements.txt"] {
            let install = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "-r"];
            run(lab.python().args(install).arg(root().join("xtask/bench").join(file)))?;
        }
        Ok(lab)
    }

    /// Makes a folder empty, and gives its path.
    pub fn clear(&self, name: &str) -> Result<PathBuf> {
        let folder = self.folder.join(name);
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        fs::create_dir_all(&folder)?;
        Ok(folder)
    }

    pub fn scratch(&self, name: &str) -> PathBuf {
        self.folder.join("scratch").join(name)
    }

    fn python(&self) -> Command {
        Command::new(self.folder.join("python/bin/python"))
    }

    /// Runs one of the benchmark's own scripts.
    pub fn peer(&self, script: &str) -> Command {
        with(self.python(), [root().join("xtask/bench").join(script)])
    }

    pub fn flowc(&self, subcommand: &str, catalog: &Path) -> Command {
        let mut command = Command::new(&self.flowc);
        command.arg(subcommand).arg(catalog).env("FLOWC_CACHE", &self.cache);
        command
    }

    pub fn generate(
        &self,
        name: &str,
        stream: fn(Shape, &mut dyn Write) -> io::Result<()>,
        shape: Shape,
    ) -> Result<PathBuf> {
        let path = self.scratch(name).with_extension("jsonl");
        let mut file = BufWriter::with_capacity(1 << 20, File::create(&path)?);
        stream(shape, &mut file)?;
        // Writing it back to disk must not compete with a timed run.
        file.into_inner()?.sync_all()?;
        Ok(path)
    }

    pub fn build(&self, catalog: PathBuf, fixture: PathBuf) -> Result<Workload<'_>> {
        let binary = fixture.with_extension("bin");
        run(self
            .flowc("build", &catalog)
            .arg("-o")
            .arg(&binary)
            .stdout(std::process::Stdio::null()))?;
        Ok(Workload { lab: self, catalog, binary, fixture })
    }
}

/// Adds arguments to a command that is still being made.
pub fn with<A: AsRef<std::ffi::OsStr>>(
    mut command: Command,
    arguments: impl IntoIterator<Item = A>,
) -> Command {
    command.args(arguments);
    command
}

impl Workload<'_> {
    fn replaying(&self, mut command: Command, names: &[&str], workers: usize) -> Command {
        command.arg("--fixture").arg(&self.fixture).arg(format!("--workers={workers}"));
        with(command, names.iter().map(|name| format!("--name={name}")))
    }

    /// The same pipeline on other input.
    pub fn reading(&self, fixture: impl Into<PathBuf>) -> Self {
        let (catalog, binary) = (self.catalog.clone(), self.binary.clone());
        Workload { lab: self.lab, catalog, binary, fixture: fixture.into() }
    }

    pub fn native(&self, names: &[&str], workers: usize) -> Command {
        self.replaying(Command::new(&self.binary), names, workers)
    }

    /// `flowc run`, which builds first if the catalog has changed.
    pub fn built_and_run(&self, names: &[&str], workers: usize) -> Command {
        self.replaying(self.lab.flowc("run", &self.catalog), names, workers)
    }

    pub fn interpreter(&self, names: &[&str]) -> Command {
        with(self.built_and_run(names, 1), ["--engine=sqlite", "--as-written"])
    }

    /// Writes the fixture's tables into `folder`, in the form that Pathway reads.
    pub fn split_for_pathway(&self, folder: &Path) -> Command {
        with(self.pathway_peer(folder), [Path::new("--split"), &self.fixture])
    }

    pub fn pathway(&self, folder: &Path, name: &str) -> Command {
        with(self.pathway_peer(folder), ["--name", name])
    }

    fn pathway_peer(&self, folder: &Path) -> Command {
        with(self.lab.peer("pathway_peer.py"), [folder])
    }

    pub fn duckdb(&self, names: &[&str], workers: usize) -> Command {
        self.replaying(self.lab.peer("duckdb_peer.py"), names, workers)
    }
}
