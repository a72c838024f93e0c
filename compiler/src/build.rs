//! Turns generated code into a crate, and has cargo build it.
//!
//! flowc carries the runtime's source and a lock file, so it needs no checkout. Every pipeline is
//! built in one crate and one target directory in the cache, under a lock, so that dependencies
//! compile once. A finished binary is kept under the hash of its source, and is not built again while the cache has it.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use flowc_runtime::error::{Error, Result, tell};
use flowc_runtime::run::terminal;
use include_dir::{Dir, include_dir};
use quote::quote;
use sha2::{Digest, Sha256};

use crate::cache::Cache;
use crate::emit::{self, Files};

static RUNTIME: Dir = include_dir!("$CARGO_MANIFEST_DIR/../runtime/src");
static CONNECTORS: Dir = include_dir!("$CARGO_MANIFEST_DIR/../connectors/src");

const MANIFEST: &str = r#"[package]
name = "pipeline"
version = "0.0.0"
edition = "2024"
publish = false

[dependencies]
flowc-runtime = { path = "runtime", features = ["generated"] }

[workspace]
exclude = ["connectors", "runtime"]

[profile.release]
panic = "abort"

[profile.release.package]
# After an edit, only the derivations that it changed are compiled again.
pipeline.incremental = true

# These never see a document, so optimising them would only make the first build slower.
clap_builder.opt-level = 0
console.opt-level = 0
icu_collections.opt-level = 0
icu_locale_core.opt-level = 0
icu_normalizer.opt-level = 0
icu_properties.opt-level = 0
icu_provider.opt-level = 0
idna.opt-level = 0
tiny_http.opt-level = 0
url.opt-level = 0
zerotrie.opt-level = 0
zerovec.opt-level = 0
"#;

const FIRST_BUILD: &str =
    "compiling the pipeline and, this once, the runtime, which takes a few minutes";

/// How often a log is told how far a build has got.
const REPORT_EVERY: Duration = Duration::from_secs(30);

/// Finds the cached binary that recorded these `fingerprints` in a state, if the cache still has
/// it.
pub fn find_built(fingerprints: &str) -> Option<PathBuf> {
    let name = fingerprints.split(' ').nth(1).filter(|name| hex::decode(name).is_ok())?;
    Cache::usual().ok()?.find(name)
}

/// The files of a crate.
pub struct Crate(pub Files);

impl Crate {
    /// A crate with the runtime, but no source of its own yet.
    pub fn empty() -> Crate {
        let mut empty = Crate(Files::from([
            ("Cargo.toml".into(), MANIFEST.into()),
            ("Cargo.lock".into(), include_str!("../../Cargo.lock").into()),
        ]));
        empty.add_dependency("runtime", include_str!("../../runtime/Cargo.toml"), &RUNTIME);
        empty
    }

    fn add_dependency(&mut self, name: &str, manifest: &str, source: &Dir) {
        self.0.insert(format!("{name}/Cargo.toml"), manifest.into());
        let mut folders = vec![source];
        while let Some(folder) = folders.pop() {
            folders.extend(folder.dirs());
            self.0.extend(folder.files().filter_map(|file| {
                Some((
                    format!("{name}/src/{}", file.path().display()),
                    file.contents_utf8()?.to_owned(),
                ))
            }));
        }
    }

    pub fn add_module(&mut self, name: &str, module: Files) {
        self.0.extend(module.into_iter().map(|(path, text)| (format!("src/{name}/{path}"), text)));
    }

    fn fingerprint(&self) -> String {
        let add = |hash: Sha256, (name, text)| hash.chain_update(format!("{name}\0{text}\0"));
        let hash = self.0.iter().fold(Sha256::new(), add).finalize();
        hex::encode(&hash[..12])
    }

    /// The crate whose binary runs the emitted `module`, or with `--rejects` the `rejecting` one if there
    /// is one. It has these features of the connectors.
    pub fn of_pipeline(
        module: Files,
        rejecting: Option<Files>,
        features: &BTreeSet<&str>,
    ) -> Crate {
        let (mut pipeline, mut connectors) = (Crate::empty(), quote!(generated::Connectors::NONE));
        if !features.is_empty() {
            pipeline.add_dependency(
                "connectors",
                include_str!("../../connectors/Cargo.toml"),
                &CONNECTORS,
            );
            let dependency = format!(
                "[dependencies]\nflowc-connectors = {{ path = \"connectors\", features = {:?} }}",
                Vec::from_iter(features)
            );
            pipeline.0.insert("Cargo.toml".into(), MANIFEST.replace("[dependencies]", &dependency));
            connectors = quote!(flowc_connectors::BUILT);
        }
        pipeline.add_module("pipeline", module);
        let (declaration, second) = match rejecting {
            Some(module) => {
                pipeline.add_module("rejecting", module);
                (
                    quote!(
                        mod rejecting;
                    ),
                    quote!(rejecting),
                )
            }
            None => (quote!(), quote!(pipeline)),
        };
        let main = quote! {
            mod pipeline; #declaration
            fn main() -> std::process::ExitCode {
                generated::main([pipeline::COMPILED, #second::COMPILED], #connectors, std::env::args_os())
            }
        };
        pipeline.0.insert("src/main.rs".into(), emit::main_file(&main));
        pipeline
    }

    /// Writes the crate for the user, unless that would overwrite a crate of theirs.
    pub fn emit(&self, folder: &Path) -> Result<()> {
        let is_foreign = |path: &str, sign: &str| {
            fs::read_to_string(folder.join(path)).is_ok_and(|text| !text.contains(sign))
        };
        if is_foreign("Cargo.toml", "flowc-runtime")
            || is_foreign("src/main.rs", "Generated by flowc")
        {
            return Err(Error::new(format!(
                "`{}` holds a crate that flowc did not write",
                folder.display()
            ))
            .hint("give --emit a new or an empty folder"));
        }
        self.write(folder)
            .map_err(|cause| Error::io(format!("write to `{}`", folder.display()), &cause))
    }

    /// Leaves unchanged files alone, since cargo goes by their times.
    fn write(&self, folder: &Path) -> io::Result<()> {
        let fingerprints = format!("{} {}", Crate::empty().fingerprint(), self.fingerprint());
        for (name, text) in self.0.iter().chain([(&"src/fingerprint".to_owned(), &fingerprints)]) {
            let path = folder.join(name);
            if let Some(former) = other_spelling(name).map(|other| folder.join(other))
                && former.exists()
            {
                fs::remove_file(former)?;
            }
            if fs::read(&path).ok().as_deref() != Some(text.as_bytes()) {
                fs::create_dir_all(path.parent().unwrap_or(folder))?;
                fs::write(path, text)?;
            }
        }
        Ok(())
    }

    /// The path of the crate's binary in `cache`, which is built if it is not there.
    pub fn build(&self, cache: &Cache) -> Result<PathBuf> {
        let (name, in_cache) = (self.fingerprint(), |cause| cache.cannot_write(&cause));
        if let Some(binary) = cache.find(&name) {
            return Ok(binary);
        }
        let _lock = cache.lock()?;
        if let Some(binary) = cache.find(&name) {
            return Ok(binary);
        }
        let ((folder, target), started) = (cache.build_folders(), Instant::now());
        let title = if target.exists() { "compiling the pipeline" } else { FIRST_BUILD };
        if folder.join("src").exists() {
            fs::remove_dir_all(folder.join("src")).map_err(in_cache)?;
        }
        self.write(&folder).map_err(in_cache)?;
        cargo_build(&folder, &target, title)?;
        let built = target.join(format!("release/pipeline{}", std::env::consts::EXE_SUFFIX));
        install(&built, &cache.binary(&name)).map_err(in_cache)?;
        tell(format_args!("built the pipeline in {:.1} s", started.elapsed().as_secs_f64()));
        cache.trim().map(|()| cache.binary(&name))
    }
}

/// The other file that could hold the same module. Another release of flowc may have left it, and
/// rustc refuses to choose between the two.
fn other_spelling(name: &str) -> Option<String> {
    match name.strip_suffix("/mod.rs") {
        Some(module) => Some(format!("{module}.rs")),
        None => Some(format!("{}/mod.rs", name.strip_suffix(".rs")?)),
    }
}

/// Copies a binary so that no one ever sees a part of it, even if an older one is running.
pub fn install(binary: &Path, destination: &Path) -> io::Result<()> {
    let folder = destination
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    fs::create_dir_all(folder)?;
    let temporary = tempfile::NamedTempFile::new_in(folder)?.into_temp_path();
    fs::copy(binary, &temporary)?;
    Ok(temporary.persist(destination)?)
}

fn cargo_build(folder: &Path, target: &Path, title: &str) -> Result<()> {
    let mut cargo = Command::new("cargo");
    cargo.args(["build", "--release", "--color=never", "--target-dir"]).arg(target);
    cargo.current_dir(folder).env_remove("CARGO_BUILD_TARGET");
    // An outer cargo sets these for flowc. Some build scripts watch them, and would compile everything again.
    let is_of_outer_package = |name: &str| {
        name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") || name == "OUT_DIR"
    };
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_of_outer_package))
    {
        cargo.env_remove(name);
    }
    cargo.envs([("CARGO_TERM_PROGRESS_WHEN", "always"), ("CARGO_TERM_PROGRESS_WIDTH", "100")]);
    let started = cargo.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn();
    let mut cargo = started.map_err(|cause| {
        Error::new(format!("compiling a pipeline needs Rust, but cargo cannot be run: {cause}"))
            .hint("install Rust and a C compiler, or use `--engine sqlite`, which needs neither")
    })?;

    let (bar, mut said) = (terminal::spinner(title), String::new());
    if bar.is_hidden() {
        tell(title);
    }
    let mut reported = Instant::now();
    // Cargo ends a line of progress with a carriage return.
    for part in cargo.stderr.take().into_iter().flat_map(|pipe| BufReader::new(pipe).split(b'\r')) {
        for line in String::from_utf8_lossy(&part.unwrap_or_default()).lines() {
            match line.split_whitespace().next() {
                Some("Building") => {
                    let steps = line.split_once("] ").map_or("", |(_, steps)| steps.trim());
                    bar.set_message(format!("{title}: {steps}"));
                    if bar.is_hidden() && reported.elapsed() > REPORT_EVERY {
                        tell(format_args!("compiling the pipeline: {steps}"));
                        reported = Instant::now();
                    }
                }
                Some("Compiling" | "Downloading" | "Downloaded") | None => {}
                Some(_) => said += &format!("{line}\n"),
            }
        }
    }
    terminal::clear();
    if cargo.wait().is_ok_and(|status| status.success()) {
        return Ok(());
    }
    let hint = match said.contains("could not compile `pipeline`") && said.contains("--> src") {
        true => {
            "an error in generated code is a bug in flowc; `--engine sqlite` gives the same result"
        }
        false => {
            "flowc needs Rust 1.95 or later, a C compiler, and the crate registry once; \
             `--engine sqlite` needs none of them"
        }
    };
    Err(Error::new(format!("cargo could not build the pipeline:\n{}", said.trim_end())).hint(hint))
}
