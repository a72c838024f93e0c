//! Lays a module's files out in the cache, where a worker can import them.

use std::fs;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::error::Result;
use crate::run::cache;
use crate::spec::module::Module;

/// Gives a folder with the module's files and the `generated` ones. It is named by what they hold,
/// and appears whole. `complete` makes the files that have to know where it is.
pub fn lay_out<'f>(
    module: &'f Module,
    generated: &[(&'f str, &'f str)],
    complete: impl FnOnce(&Path) -> Option<(&'f str, String)>,
) -> Result<PathBuf> {
    let own = module.files.iter().map(|(path, text)| (path.as_str(), text.as_str()));
    let (files, parent) = (own.chain(generated.iter().copied()), cache::folder()?.join("modules"));
    let add = |hash: Sha256, (path, text)| hash.chain_update(format!("{path}\0{text}\0"));
    let hash =
        files.clone().fold(Sha256::new_with_prefix(parent.as_os_str().as_encoded_bytes()), add);
    let folder = parent.join(hex::encode(&hash.finalize()[..12]));
    let write = || {
        fs::create_dir_all(&parent)?;
        let partial = tempfile::tempdir_in(&parent)?;
        for (path, text) in
            files.map(|(path, text)| (path, text.to_owned())).chain(complete(&folder))
        {
            let path = partial.path().join(path);
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            fs::write(path, text)?;
        }
        fs::rename(partial.path(), &folder)
    };
    match folder.exists() {
        // Another run may have got there first.
        false
            if let Err(cause) = write()
                && !folder.exists() =>
        {
            Err(cache::cannot_write(&parent, &cause))
        }
        _ => Ok(folder),
    }
}
