//! Where builds, modules and Python environments are kept.

use std::path::{Path, PathBuf};

use crate::error::{Error, Result};

pub fn folder() -> Result<PathBuf> {
    let chosen = std::env::var_os("FLOWC_CACHE").filter(|folder| !folder.is_empty());
    let folder = chosen.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("flowc")));
    let folder =
        folder.ok_or_else(|| Error::new("there is no cache folder").hint("set FLOWC_CACHE"))?;
    std::path::absolute(&folder).map_err(|cause| cannot_write(&folder, &cause))
}

pub fn cannot_write(folder: &Path, cause: &std::io::Error) -> Error {
    Error::io(format!("write to the cache `{}`", folder.display()), cause)
        .hint("set FLOWC_CACHE to a folder that you can write to")
}
