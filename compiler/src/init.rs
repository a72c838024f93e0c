//! Writes a small project to start from.

use std::fs;
use std::path::Path;

use flowc_runtime::error::{Error, Result};

const FILES: [(&str, &str); 2] = [
    ("flow.yaml", include_str!("../starter/flow.yaml")),
    ("fixture.jsonl", include_str!("../starter/fixture.jsonl")),
];

/// Writes nothing if any of the files is there.
pub fn init(folder: &Path) -> Result<()> {
    if let Some(taken) =
        FILES.iter().map(|(name, _)| folder.join(name)).find(|path| path.symlink_metadata().is_ok())
    {
        return Err(Error::new(format!("`{}` is already there", taken.display()))
            .hint("give a new folder, as in `flowc init shop`"));
    }
    fs::create_dir_all(folder)
        .and_then(|()| FILES.iter().try_for_each(|(name, text)| fs::write(folder.join(name), text)))
        .map_err(|cause| Error::io(format!("write to `{}`", folder.display()), &cause))
}
