//! The commands that write files into a user's project: `init`, `generate` and `skills install`.

use std::fs;
use std::path::Path;

use flowc_runtime::error::{Error, Result, counted, tell};
use flowc_runtime::spec::module::{Language, Module};
use include_dir::{Dir, include_dir};

use crate::catalog::{self, Catalog};

static STARTER: Dir = include_dir!("$CARGO_MANIFEST_DIR/starter");
static SKILLS: Dir = include_dir!("$CARGO_MANIFEST_DIR/../skills");
const GENERATED: &str = "flow_generated";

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

fn write_if_absent(path: &Path, contents: &str) -> Result<()> {
    if is_there(path) { Ok(()) } else { write(path, contents) }
}

/// Writes a module's types, and what an editor needs to find them.
fn write_types(module: &Module, folder: &Path) -> Result<()> {
    if module.language == Language::TypeScript {
        write(&folder.join(GENERATED).join("typescript").join(&module.types_name), &module.types)?;
        return write_if_absent(&folder.join("deno.json"), &catalog::starter(module, "deno.json"));
    }
    let mut package = folder.join(GENERATED).join("python");
    for part in module.types_name.split('.') {
        package.push(part);
        write_if_absent(&package.join("__init__.py"), "")?;
    }
    if !is_there(&folder.join("pyproject.toml")) {
        let settings = serde_json::json!({"extraPaths": [format!("{GENERATED}/python")]});
        write_if_absent(&folder.join("pyrightconfig.json"), &format!("{settings:#}\n"))?;
    }
    write(&package.join("__init__.py"), &module.types)
}

/// Writes each module's types beside the catalog at `path`, and any of its files that is missing.
pub fn generate(catalog: &Catalog, path: &Path) -> Result<()> {
    let folder = if path.is_dir() { path } else { path.parent().unwrap_or(path) };
    let all = catalog.pipeline.collections.iter().zip(&catalog.collections);
    let modules = Vec::from_iter(all.filter_map(|(spec, written)| {
        Some((spec.module()?, written.derive.as_ref()?.module.as_ref()?))
    }));
    for (module, project) in &modules {
        for missing in project.missing.iter().filter(|missing| !is_there(&missing.path)) {
            write(&missing.path, catalog::starter(module, &missing.name))?;
            tell(format_args!("wrote `{}`, to be filled in", missing.name));
        }
        write_types(module, folder)?;
    }
    tell(format_args!(
        "wrote the types of {} in `{}`",
        counted(modules.len(), "module"),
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
