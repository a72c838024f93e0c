//! One operator's part of a checkpoint, as it is being saved or loaded.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::state::{PageFile, Unwritten};

/// State that a checkpoint keeps.
pub trait Persist {
    /// Shows `archive` each part of the state. The same calls both save and load, so they agree.
    fn persist(&mut self, archive: &mut Archive);
}

pub enum Archive<'a> {
    Saving { bytes: &'a mut Vec<u8>, files: &'a mut Vec<Unwritten> },
    Loading { bytes: &'a [u8], files: &'a BTreeMap<u64, Arc<PageFile>> },
}

impl Archive<'_> {
    pub fn is_saving(&self) -> bool {
        matches!(self, Archive::Saving { .. })
    }

    /// Saves `value`, or replaces it with what was saved.
    pub fn value<T: Serialize + DeserializeOwned>(&mut self, value: &mut T) {
        match self {
            Archive::Saving { bytes, .. } => {
                bincode::serialize_into(bytes, value).expect("state can be written to memory")
            }
            Archive::Loading { .. } => *value = self.load(),
        }
    }

    pub(super) fn load<T: DeserializeOwned>(&mut self) -> T {
        let Archive::Loading { bytes, .. } = self else { unreachable!("it is loading") };
        bincode::deserialize_from(bytes).expect("this build has saved it, and its checksum holds")
    }

    pub(super) fn add_file(&mut self, file: Unwritten) {
        let Archive::Saving { files, .. } = self else { unreachable!("it is saving") };
        files.push(file);
    }

    pub(super) fn file(&self, number: u64) -> Arc<PageFile> {
        let Archive::Loading { files, .. } = self else { unreachable!("it is loading") };
        files[&number].clone()
    }
}
