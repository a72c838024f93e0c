//! Gives a stream to a state in several runs, and compares each run with the interpreter's.
//!
//! The runs go back and forth between a catalog and an edited one, so that some collections are
//! restored from a checkpoint while others are computed again. Some have hardly any memory.

use std::fs::{self, File};
use std::path::Path;

use flowc::testing::Compilation;
use flowc_runtime::error::{Error, Result};
use flowc_runtime::run::flags::{InputFlags, LiveFlags, OutputFlags, RunFlags};
use rand::prelude::*;

use crate::{Suite, catalogs};

const RUNS: usize = 4;

/// The catalog at `path` with a derivation that reads more of its sources, which are at `sources`.
pub fn edited(path: &Path, sources: &Path) -> Compilation {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let imports = format!(
        "import: {:?}",
        [path, sources].map(|path| path.canonicalize().expect("it exists"))
    );
    let edit = fs::read_to_string(catalogs().join("edit.flow.yaml")).expect("the edit");
    let root = folder.path().join("flow.yaml");
    fs::write(&root, edit.replace("import: [sources.flow.yaml]", &imports))
        .expect("a temporary file");
    drop(fs::copy(path.with_file_name("flowc.toml"), root.with_file_name("flowc.toml")));
    Compilation::new(&root, false).unwrap_or_else(|diagnostics| panic!("{diagnostics}"))
}

impl Suite {
    /// Runs pipeline `index` and the interpreter, each on its own state in `folder`, and returns
    /// their outputs.
    fn run_both(&self, index: usize, folder: &Path, flags: &RunFlags) -> Result<[Vec<u8>; 2]> {
        let with_state = |name: &str| {
            let live = LiveFlags { state: Some(folder.join(name)), ..flags.live.clone() };
            RunFlags { live, ..flags.clone() }
        };
        let compiled = self.command(index).args(with_state("compiled").to_arguments()).output();
        let compiled = compiled.expect("the binary starts");
        let said = String::from_utf8_lossy(&compiled.stderr);
        if !compiled.status.success() || said.contains("set aside") {
            return Err(Error::new(said));
        }
        let output = folder.join("output");
        self.compilations[index]
            .interpret(with_state("interpreted"), File::create(&output).expect("a file"))?;
        Ok([compiled.stdout, fs::read(output).expect("a file")])
    }

    /// Neither engine may stop on `fixture`. `pipelines` are a catalog and its [`edited`] form.
    pub fn verify_restarts(
        &self,
        pipelines: [usize; 2],
        fixture: &str,
        input: &InputFlags,
        seed: u64,
    ) -> Result<()> {
        let (mut rng, folder) =
            (StdRng::seed_from_u64(seed), tempfile::tempdir().expect("a folder"));
        let commits: Vec<_> = fixture.split_inclusive("{\"commit\":true}\n").collect();
        let (original, mut printed) = (&self.compilations[pipelines[0]], [Vec::new(), Vec::new()]);
        for (run, part) in commits.chunks(commits.len().div_ceil(RUNS).max(1)).enumerate() {
            let path = folder.path().join(format!("part-{run}"));
            fs::write(&path, part.concat()).expect("a temporary file");
            let mut flags = RunFlags {
                input: InputFlags { memory: rng.random_bool(0.3).then_some(1), ..input.clone() },
                live: LiveFlags {
                    checkpoint_every: rng.random_bool(0.3).then_some(0),
                    ..LiveFlags::default()
                },
                ..RunFlags::default()
            };
            if run > 0 {
                let index = pipelines[rng.random_range(0..2)];
                let [ours, theirs] = self.run_both(index, folder.path(), &flags)?;
                let compared = self.compilations[index].compare(false, [&ours, &theirs]);
                compared.map_err(|error| error.at(format_args!("before run {run}")))?;
            }
            flags.output = OutputFlags { changes: true, ..OutputFlags::default() };
            (flags.input.fixture, flags.input.names) = (Some(path), original.names());
            let outputs =
                self.run_both(pipelines[rng.random_range(0..2)], folder.path(), &flags)?;
            printed.iter_mut().zip(outputs).for_each(|(all, output)| all.extend(output));
        }
        original.compare(true, [&printed[0], &printed[1]]).map(drop)
    }
}
