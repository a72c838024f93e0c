//! The commands that write files into a user's project: `init`, `generate` and `skills install`.

use std::fs;
use std::path::Path;

use flowc_runtime::error::{Error, Result, counted, tell};
use include_dir::{Dir, include_dir};

use crate::catalog::{self, Catalog};

static STARTER: Dir = include_dir!("$CARGO_MANIFEST_DIR/starter");
static SKILLS: Dir = include_dir!("$CARGO_MANIFEST_DIR/../skills");
const GENERATED: &str = "flow_generated/python";

fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    let written =
        path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(path, contents));
    written.map_err(|cause| Error::io(format!("write `{}`", path.display()), &cause))
}

fn is_there(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Writes nothing if any of the files is there.
pub fn init(folder: &Path) -> Result<()> {
    if let Some(taken) =
        STARTER.files().map(|file| folder.join(file.path())).find(|path| is_there(path))
    {
        return Err(Error::new(format!("`{}` is already there", taken.display()))
            .hint("give a new folder, as in `flowc init shop`"));
    }
    STARTER.files().try_for_each(|file| write(&folder.join(file.path()), file.contents()))?;
    tell(format_args!("wrote flow.yaml and fixture.jsonl in `{}`; there, try:", folder.display()));
    tell("  flowc test\n  flowc run --fixture fixture.jsonl --engine sqlite --format table");
    Ok(())
}

/// Writes each Python derivation's types beside the catalog at `path`, and any module that is missing.
pub fn generate(catalog: &Catalog, path: &Path) -> Result<()> {
    let folder = if path.is_dir() { path } else { path.parent().unwrap_or(path) };
    let modules: Vec<_> = catalog
        .pipeline
        .collections
        .iter()
        .zip(&catalog.collections)
        .filter_map(|(spec, written)| {
            Some((spec.python()?, written.derive.as_ref()?.python.as_ref()?))
        })
        .collect();
    for (python, module) in &modules {
        let mut package = folder.join(GENERATED);
        for part in python.package.split('.') {
            package.push(part);
            if !is_there(&package.join("__init__.py")) {
                write(&package.join("__init__.py"), "")?;
            }
        }
        write(&package.join("__init__.py"), &python.types)?;
        if let Some(missing) = module.missing.as_deref().filter(|path| !is_there(path)) {
            write(missing, catalog::stub(python))?;
            tell(format_args!("wrote `{}`, to be filled in", module.file));
        }
    }
    let settings = folder.join("pyrightconfig.json");
    if !modules.is_empty() && !is_there(&settings) && !is_there(&folder.join("pyproject.toml")) {
        write(&settings, format!("{:#}\n", serde_json::json!({"extraPaths": [GENERATED]})))?;
    }
    tell(format_args!(
        "wrote the types of {} in `{}`",
        counted(modules.len(), "Python derivation"),
        folder.join(GENERATED).display()
    ));
    Ok(())
}

/// A skill that differs from flowc's is left as it is, unless `force`.
pub fn install_skills(project: &Path, force: bool) -> Result<()> {
    let folder =
        if project.ends_with("skills") { project.into() } else { project.join(".claude/skills") };
    let mut written = 0;
    for file in SKILLS.dirs().flat_map(Dir::files) {
        let path = folder.join(file.path());
        if !force && is_there(&path) && fs::read(&path).ok().as_deref() != Some(file.contents()) {
            tell(format_args!(
                "warning: `{}` differs from flowc's, and is kept; --force replaces it",
                path.display()
            ));
            continue;
        }
        write(&path, file.contents())?;
        written += 1;
    }
    tell(format_args!("installed {} in `{}`", counted(written, "skill"), folder.display()));
    Ok(())
}
