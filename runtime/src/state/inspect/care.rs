//! `flowc state`: checks a state, copies it, or retires it.

use std::path::Path;

use crate::error::{Error, Result, counted};
use crate::run::connectors::Connectors;
use crate::run::watch::Failure;
use crate::spec::Pipeline;
use crate::state::block::Record;
use crate::state::store::{self, Store};
use crate::state::{Folder, Opened, State};

/// A run may replace its checkpoint just as that is being opened, so opening is tried this often.
const ATTEMPTS: usize = 3;

fn damaged_checkpoint(reason: String) -> Error {
    Error::new(Error::UnfitCheckpoint(reason).to_string()).hint(
        "no input is lost by that; the next run makes another, at once if it is given --recompute",
    )
}

/// The state as it is now, with its checkpoint's files held open.
fn open(folder: &Path) -> Result<(State, Result<Option<Opened>, String>)> {
    let attempt = || -> Result<_> {
        let state = State::open_to_read(folder)?;
        let record = state.checkpoints.current.as_ref();
        let checkpoint = record.map(|record| record.open(&Folder::of_state(folder))).transpose();
        Ok((state, checkpoint))
    };
    let sound =
        (1..ATTEMPTS).find_map(|_| attempt().ok().filter(|(_, checkpoint)| checkpoint.is_ok()));
    sound.map_or_else(attempt, Ok)
}

/// Gives how many documents are stored.
fn check_input(state: &State) -> Result<usize> {
    state.store.check_structure()?;
    let (mut documents, mut last) = (0, 0);
    state.each_record(u64::MAX, |record| {
        match record {
            Record::Document(..) => documents += 1,
            Record::Mark(mark) => last = mark.commit,
        }
        Ok(())
    })?;
    if last != state.head.commit {
        return Err(store::damaged(state.folder(), "its last commit is missing"));
    }
    state.store.scopes()?.iter().try_for_each(|scope| state.store.results(scope).map(drop))?;
    Ok(documents)
}

/// Reads all of the state, and says what it has found sound.
pub fn check(folder: &Path) -> Result<String> {
    let (state, checkpoint) = open(folder)?;
    let documents = counted(check_input(&state)?, "document");
    let mut said = format!("the state is sound: {documents} up to commit {}", state.head.commit);
    if let Some(Opened { record, files, .. }) = checkpoint.map_err(damaged_checkpoint)? {
        for listing in &record.files {
            let file = &files[&listing.number];
            let read = (0..listing.pages).try_for_each(|page| file.read(page, |_| ()));
            read.map_err(|cause| {
                damaged_checkpoint(file.folder.describe_damage(file.number, &cause))
            })?;
        }
        let files = counted(files.len(), "file");
        said.push_str(&format!(", and the checkpoint of commit {} in {files}", record.commit));
    }
    Ok(said)
}

/// Copies the state as of one commit into the empty folder `to`, and says which commit that is.
pub fn backup(folder: &Path, to: &Path) -> Result<String> {
    let (state, checkpoint) = open(folder)?;
    if to.is_file() || std::fs::read_dir(to).is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(Error::new(format!("`{}` is not an empty folder", to.display()))
            .hint("a backup never replaces anything; name a new folder"));
    }
    check_input(&state)?;
    // The copy can do without a checkpoint that is damaged.
    let (copies, files) =
        (Folder::of_state(to), checkpoint.into_iter().flatten().flat_map(|own| own.files));
    let copied = files.into_iter().try_for_each(|(_, file)| file.copy_to(&copies));
    copied.map_err(|cause| Error::io(format!("write to `{}`", to.display()), &cause))?;
    state.store.copy_to(to)?;
    Ok(format!("copied the state as of commit {} to `{}`", state.head.commit, to.display()))
}

/// Drops the slot of each capture, and gives `say` a line for each. The connectors' settings are those
/// of the last run, unless there is a `catalog`.
pub fn retire(
    folder: &Path,
    catalog: Option<(Pipeline, &Path)>,
    connectors: Connectors,
    mut say: impl FnMut(String) -> Result<()>,
) -> Result<()> {
    State::open_to_read(folder)?.demand_whole()?;
    let state = State::of(Store::open(folder)?)?;
    if state.captures().next().is_none() {
        return say("the state has no slots".into());
    }
    let (pipeline, path) = match catalog {
        Some((pipeline, path)) => (pipeline, Some(path.to_owned())),
        None => (state.last_pipeline()?, state.last_run().catalog),
    };
    let mut retire = |(name, checkpoint): (&String, &serde_json::Value)| {
        let task = pipeline.tasks.captures.iter().find(|task| task.name == *name).ok_or_else(|| {
            Error::new(format!("the catalog has no capture `{name}`, so its slot {} stays", checkpoint["slot"]))
                .hint("name a catalog that has it with --source, or drop the slot with pg_drop_replication_slot")
        })?;
        match (connectors.capture)(task, path.as_deref())?.retire(checkpoint) {
            Ok(done) => say(format!("capture `{name}`: {done}")),
            Err(Failure::Final(error)) => Err(error.at(format_args!("capture `{name}`"))),
            Err(Failure::Transient(cause)) => Err(Error::new(format!("capture `{name}`: {cause}"))
                .hint("make sure that the server is up and that nothing reads the slot, and try again")),
        }
    };
    // One that fails should not keep the others' slots.
    state.captures().map(&mut retire).fold(Ok(()), Result::and)
}
