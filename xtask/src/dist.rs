//! Packs a release, and tries it as a user would.

use std::env::consts::{ARCH, OS};
use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::Result;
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
    for file in ["LICENSE", "README.md"] {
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
    println!("{}", path.display());
    Ok(())
}
