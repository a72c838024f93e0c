//! The one file of a checkpoint that is not a trace's: what each collection was, and its operators'
//! small state. Only the build that wrote it reads it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::Operator;
use super::recovery::Fingerprint;
use crate::error::counted;
use crate::run::Run;
use crate::run::mutex::lock;
use crate::state::{Draft, Opened, PageFile, Unwritten};

/// What each operator saved, by the name of its collection and its number.
type Operators = BTreeMap<(String, usize), ByteBuf>;

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub(super) collections: BTreeMap<String, Fingerprint>,
    /// The saved operators of each worker of this process.
    pub(super) workers: Vec<Operators>,
}

/// One worker's part of a checkpoint.
#[derive(Default)]
pub struct Share {
    pub(super) operators: Operators,
    pub(super) files: BTreeMap<u64, Arc<PageFile>>,
}

impl Manifest {
    /// Reads the manifest. Fails with the reason if a run of this `build`, with this many
    /// `workers`, cannot use it.
    pub fn read(checkpoint: &Opened, build: &str, workers: usize) -> Result<Manifest, String> {
        if checkpoint.record.build != build {
            return Err("it is from another build of flowc".into());
        }
        let manifest: Manifest =
            bincode::deserialize(&checkpoint.manifest).map_err(|cause| cause.to_string())?;
        match manifest.workers.len() {
            theirs if theirs == workers => Ok(manifest),
            theirs => Err(format!("it is for {}, not {workers}", counted(theirs, "worker"))),
        }
    }
}

/// What one operator has saved, and the files that go with that.
type Saved = (Operator, Vec<u8>, Vec<Unwritten>);

/// Gathers the workers' shares of a checkpoint.
pub struct Saver {
    build: &'static str,
    collections: BTreeMap<String, Fingerprint>,
    shares: Mutex<BTreeMap<usize, Vec<Saved>>>,
}

impl Saver {
    pub(super) fn new(build: &'static str, collections: BTreeMap<String, Fingerprint>) -> Saver {
        Saver { build, collections, shares: Mutex::default() }
    }

    pub(super) fn add(&self, worker: usize, share: Vec<Saved>) {
        lock(&self.shares).insert(worker, share);
    }

    /// Takes the checkpoint, once every worker has added its share.
    pub fn draft(&self, run: &Run) -> Draft {
        let mut draft = Draft { build: self.build.into(), ..Draft::default() };
        let mut manifest = Manifest { collections: self.collections.clone(), workers: Vec::new() };
        let shown = run.needed().filter(|(_, each)| !each.is_internal);
        draft.sizes.extend(shown.map(|(_, collection)| (collection.name.clone(), 0)));
        for share in std::mem::take(&mut *lock(&self.shares)).into_values() {
            let mut operators = Operators::new();
            for ((id, number), bytes, files) in share {
                let name = &run.collection(id).name;
                let size = bytes.len() + files.iter().map(|file| file.size).sum::<usize>();
                draft.sizes.entry(name.clone()).and_modify(|total| *total += size as u64);
                draft.files.extend(files);
                operators.insert((name.clone(), number), bytes.into());
            }
            manifest.workers.push(operators);
        }
        draft.manifest =
            bincode::serialize(&manifest).expect("a manifest can be written to memory");
        draft
    }
}
