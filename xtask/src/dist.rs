//! Packs a release, and tries it as a user would.

use std::env::consts::{ARCH, OS};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;

use crate::{release_flowc, root};

pub fn run() -> Result<()> {
    let name = format!("flowc-{}-{ARCH}-{OS}", env!("CARGO_PKG_VERSION"));
    let (binary, folder) = (release_flowc()?, root().join("target/dist"));
    let (path, top) = (folder.join(format!("{name}.tar.gz")), Path::new(&name));
    let program = top.join(binary.file_name().unwrap_or_default());
    fs::create_dir_all(&folder)?;

    let mut archive =
        tar::Builder::new(GzEncoder::new(File::create(&path)?, Compression::default()));
    archive.mode(tar::HeaderMode::Deterministic);
    archive.append_path_with_name(binary, &program)?;
    for file in ["CONTRIBUTING.md", "LICENSE", "README.md"] {
        archive.append_path_with_name(root().join(file), top.join(file))?;
    }
    for folder in ["docs", "examples", "skills"] {
        archive.append_dir_all(top.join(folder), root().join(folder))?;
    }
    archive.into_inner()?.finish()?;

    let elsewhere = tempfile::tempdir()?;
    tar::Archive::new(GzDecoder::new(File::open(&path)?)).unpack(&elsewhere)?;
    for arguments in [&["init"][..], &["test", "--engine", "native"]] {
        let mut flowc = Command::new(elsewhere.path().join(&program));
        crate::run(flowc.args(arguments).current_dir(&elsewhere).stdout(std::io::stderr()))?;
    }
    println!("{}\n{}", path.display(), wheel(&folder)?.display());
    Ok(())
}

/// Makes a Python environment in `folder`, installs a `package` there, and gives the folder of its programs.
fn install(folder: &Path, package: impl AsRef<OsStr>) -> Result<PathBuf> {
    crate::run(Command::new("python3").args(["-m", "venv"]).arg(folder))?;
    let mut pip = Command::new(folder.join("bin/pip"));
    crate::run(pip.args(["install", "--quiet", "--disable-pip-version-check"]).arg(package))?;
    Ok(folder.join("bin"))
}

/// Builds the wheel into `folder`, and tries the commands that need no Rust where there is none.
fn wheel(folder: &Path) -> Result<PathBuf> {
    let (tools, elsewhere) = (root().join("target/maturin-tools"), tempfile::tempdir()?);
    let mut maturin = Command::new(install(&tools, "maturin>=1.9,<2")?.join("maturin"));
    crate::leave_package(&mut maturin).args(["build", "--release", "--out"]).arg(elsewhere.path());
    crate::run(maturin.current_dir(root()).stdout(std::io::stderr()))?;
    let made = fs::read_dir(&elsewhere)?.next().context("maturin made no wheel")??;

    let programs = install(&elsewhere.path().join("python"), made.path())?;
    for arguments in
        ["init", "check", "test", "explain", "run --engine sqlite --fixture fixture.jsonl"]
    {
        let mut flowc = Command::new(programs.join("flowc"));
        flowc.args(arguments.split(' ')).env_clear().env("PATH", &programs);
        crate::run(flowc.current_dir(&elsewhere).stdout(std::io::stderr()))?;
    }
    let path = folder.join(made.file_name());
    Ok(fs::copy(made.path(), &path).map(|_| path)?)
}
