//! Keeps the cache of builds within its limit, and shows and cleans it for `flowc cache`.
//!
//! `FLOWC_CACHE` may name any folder, so nothing is removed unless it has flowc's own marks.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use bytesize::ByteSize;
use flowc_runtime::error::{Error, Result, counted, tell};
use flowc_runtime::run::cache;

const USUAL_LIMIT: ByteSize = ByteSize::gib(2);
/// A binary that was asked for this recently may be about to be started, and so stays.
const GRACE: Duration = Duration::from_secs(600);
const BINARY_PREFIX: &str = "pipeline-";
/// The folders of modules. A running pipeline reads them, so flowc never removes them by itself.
const OF_MODULES: [&str; 3] = ["modules", "python", "deno"];

pub struct Cache {
    folder: PathBuf,
    limit: u64,
}

struct Binary {
    used: SystemTime,
    bytes: u64,
    path: PathBuf,
}

fn size_of(path: &Path) -> u64 {
    let files = walkdir::WalkDir::new(path).into_iter().flatten();
    files
        .filter_map(|file| file.metadata().ok())
        .filter(|file| file.is_file())
        .map(|file| file.len())
        .sum()
}

fn shown(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}

impl Cache {
    pub fn usual() -> Result<Cache> {
        let limit = std::env::var("FLOWC_CACHE_LIMIT").ok().filter(|limit| !limit.is_empty());
        let limit = limit.map_or(Ok(USUAL_LIMIT), |limit| {
            let refusal =
                Error::new(format!("FLOWC_CACHE_LIMIT is `{limit}`, which is not a size"));
            limit.parse().or(Err(refusal.hint("write it as `2GiB`")))
        })?;
        Ok(Cache { folder: cache::folder()?, limit: limit.as_u64() })
    }

    pub fn unlimited(folder: &Path) -> Cache {
        Cache { folder: folder.into(), limit: u64::MAX }
    }

    pub fn cannot_write(&self, cause: &io::Error) -> Error {
        cache::cannot_write(&self.folder, cause)
    }

    /// The crate in which every pipeline is built, and cargo's target folder for that.
    pub fn build_folders(&self) -> (PathBuf, PathBuf) {
        (self.folder.join("crate"), self.folder.join("target"))
    }

    pub fn binary(&self, name: &str) -> PathBuf {
        self.folder.join(format!("bin/{BINARY_PREFIX}{name}{}", std::env::consts::EXE_SUFFIX))
    }

    /// Returns the binary with this `name` if the cache has it, and marks it as just used.
    pub fn find(&self, name: &str) -> Option<PathBuf> {
        let binary = Some(self.binary(name)).filter(|binary| binary.exists())?;
        // A read-only cache can still be used, so a failure here is ignored.
        drop(File::open(&binary).and_then(|file| file.set_modified(SystemTime::now())));
        Some(binary)
    }

    /// Waits until no other flowc is building. The lock is held until the file is dropped.
    pub fn lock(&self) -> Result<File> {
        let locked = || {
            fs::create_dir_all(&self.folder)?;
            let file = File::create(self.folder.join("lock"))?;
            if let Err(TryLockError::WouldBlock) = file.try_lock() {
                tell(format_args!("waiting for another build in `{}`", self.folder.display()));
            }
            file.lock().map(|()| file)
        };
        locked().map_err(|cause| self.cannot_write(&cause))
    }

    /// Lists the cached binaries, least recently used first.
    fn binaries(&self) -> Vec<Binary> {
        let binary = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            let hash =
                name.strip_prefix(BINARY_PREFIX)?.strip_suffix(std::env::consts::EXE_SUFFIX)?;
            let file = hex::decode(hash).ok().and(entry.metadata().ok())?;
            Some(Binary { used: file.modified().ok()?, bytes: file.len(), path: entry.path() })
        };
        let entries = self.folder.join("bin").read_dir().into_iter().flatten().flatten();
        let mut binaries = Vec::from_iter(entries.filter_map(binary));
        binaries.sort_by_key(|binary| binary.used);
        binaries
    }

    fn compiled_crates(&self) -> Vec<PathBuf> {
        let (source, target) = self.build_folders();
        if source.join("runtime/Cargo.toml").exists() { vec![target, source] } else { Vec::new() }
    }

    fn remove(&self, path: &Path) -> Result<()> {
        match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(self.cannot_write(&cause)),
            _ => Ok(()),
        }
    }

    /// Makes room, while the cache is [locked](Cache::lock). The compiled crates take minutes to make
    /// again, so they go only if they pass the limit by themselves.
    pub fn trim(&self) -> Result<()> {
        let (crates, binaries) = (self.compiled_crates(), self.binaries());
        let mut bytes = crates.iter().map(|folder| size_of(folder)).sum::<u64>();
        if bytes > self.limit {
            tell(format_args!(
                "note: the compiled crates take {}, which is over FLOWC_CACHE_LIMIT, so the next build starts afresh",
                shown(std::mem::take(&mut bytes))
            ));
            crates.iter().try_for_each(|folder| self.remove(folder))?;
        }
        bytes += binaries.iter().map(|binary| binary.bytes).sum::<u64>();
        for binary in
            binaries.iter().filter(|binary| binary.used.elapsed().is_ok_and(|age| age > GRACE))
        {
            if bytes > self.limit {
                self.remove(&binary.path)?;
                bytes -= binary.bytes;
            }
        }
        Ok(())
    }

    pub fn describe(&self) -> String {
        let binaries = self.binaries();
        let parts = [
            (counted(binaries.len(), "pipeline"), binaries.iter().map(|binary| binary.bytes).sum()),
            (
                "compiled crates".into(),
                self.compiled_crates().iter().map(|folder| size_of(folder)).sum(),
            ),
            (
                "modules and their packages".into(),
                OF_MODULES.iter().map(|name| size_of(&self.folder.join(name))).sum(),
            ),
            ("the limit for the first two".into(), self.limit),
        ];
        let lines = parts.map(|(label, bytes)| format!("{:>11}  {label}\n", shown(bytes)));
        format!("{}\n{}", self.folder.display(), lines.concat())
    }

    /// Removes the pipelines and the compiled crates.
    pub fn clean(&self) -> Result<()> {
        let _lock = self.lock()?;
        let binaries = self.binaries().into_iter().map(|binary| binary.path);
        let paths = Vec::from_iter(binaries.chain(self.compiled_crates()));
        let bytes = paths.iter().map(|path| size_of(path)).sum();
        paths.iter().try_for_each(|path| self.remove(path))?;
        tell(format_args!("removed {}", shown(bytes)));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_pipelines_go_first_and_the_crates_last() {
        let folder = tempfile::tempdir().unwrap();
        let within = |limit| Cache { folder: folder.path().into(), limit };
        let put = |path: PathBuf, hours: u64| {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, [0; 100]).unwrap();
            File::open(path)
                .unwrap()
                .set_modified(SystemTime::now() - Duration::from_hours(hours))
                .unwrap();
        };
        let (names, runtime) = (["0a", "0b", "0c"], folder.path().join("crate/runtime/Cargo.toml"));
        names.iter().zip([3, 2, 1]).for_each(|(name, hours)| put(within(0).binary(name), hours));
        put(runtime.clone(), 9);
        within(0).find("0a").unwrap();
        let left_within = |limit| {
            within(limit).trim().unwrap();
            (names.map(|name| within(0).binary(name).exists()), runtime.exists())
        };
        assert_eq!(left_within(400), ([true, true, true], true));
        assert_eq!(left_within(399), ([true, false, true], true));
        assert_eq!(left_within(100), ([true, false, false], true));
        assert_eq!(left_within(99), ([true, false, false], false));
    }
}
