//! Starts a TypeScript module on Deno, with no more rights than flowc.toml grants it.

use std::io::ErrorKind;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use super::project::lay_out;
use crate::error::{Error, Result};
use crate::run::cache;
use crate::spec::module::Module;

const WORKER: &str = include_str!("worker.ts");
const SETTINGS: &str = "flow_generated/deno.json";

/// Deno lets a module import any file on the machine, so this maps all but the project's to nothing.
fn settings(module: &Module, root: &Path) -> Option<String> {
    let root = url::Url::from_directory_path(root).ok()?;
    let own: Value = module
        .files
        .get("deno.json")
        .and_then(|text| serde_json::from_str(text).ok())
        .unwrap_or_default();
    let mut imports = json!({});
    for (name, target) in own["imports"].as_object().into_iter().flatten() {
        let target = target.as_str().and_then(|target| root.join(target).ok());
        if let Some(target) =
            target.filter(|url| url.scheme() != "file" || url.as_str().starts_with(root.as_str()))
        {
            imports[name] = target.as_str().into();
        }
    }
    imports["flow/"] = "./typescript/".into();
    imports["file:///"] = "./outside-the-project/".into();
    imports[root.as_str()] = root.as_str().into();
    let options = own.get("compilerOptions").cloned().unwrap_or_else(|| json!({}));
    let lock =
        if module.files.contains_key("deno.lock") { json!("../deno.lock") } else { json!(false) };
    Some(json!({"imports": imports, "compilerOptions": options, "lock": lock, "nodeModulesDir": "none"}).to_string())
}

/// Deno's `subcommand`, in the module's project.
fn deno(module: &Module, subcommand: &str) -> Result<Command> {
    // Deno needs no right to read a file whose name is written out in an import.
    let entry = json!(format!(
        "../{}",
        module.entry.replace('%', "%25").replace('#', "%23").replace('?', "%3F")
    ));
    let main =
        format!("import {{ serve }} from \"./worker.ts\";\nawait serve(() => import({entry}));\n");
    let types = format!("flow_generated/typescript/{}", module.types_name);
    let generated = [
        ("flow_generated/main.ts", &main[..]),
        ("flow_generated/worker.ts", WORKER),
        (&types, &module.types),
    ];
    let root = lay_out(module, &generated, |root| Some((SETTINGS, settings(module, root)?)))?;

    let named = std::env::var_os("FLOWC_DENO").filter(|program| !program.is_empty());
    let is_path = |program: &&std::ffi::OsString| Path::new(program).components().count() > 1;
    let whole = named.as_ref().filter(is_path).and_then(|path| std::path::absolute(path).ok());
    let mut command =
        Command::new(whole.map(Into::into).or(named).unwrap_or_else(|| "deno".into()));
    command.args([subcommand, "--quiet", "--config", SETTINGS]).current_dir(root);
    command.envs([("NO_COLOR", "1"), ("DENO_NO_UPDATE_CHECK", "1"), ("DENO_NO_PACKAGE_JSON", "1")]);
    if std::env::var_os("DENO_DIR").is_none() {
        command.env("DENO_DIR", cache::folder()?.join("deno"));
    }
    Ok(command)
}

pub fn cannot_start(command: &Command, cause: &std::io::Error) -> Error {
    let program = command.get_program().display();
    match cause.kind() {
        ErrorKind::NotFound => Error::new(format!("a TypeScript derivation needs Deno, but `{program}` is not there")),
        _ => Error::io(format!("run `{program}`"), cause),
    }
    .hint("install Deno 2, as with `pip install deno` or `npm install -g deno`, or name it in FLOWC_DENO")
}

pub fn worker_command(module: &Module) -> Result<Command> {
    let mut command = deno(module, "run")?;
    let variables =
        Vec::from_iter(module.variables.iter().chain(module.environment.keys()).cloned());
    for (flag, granted) in [("--allow-net", &module.hosts), ("--allow-env", &variables)] {
        command.args((!granted.is_empty()).then(|| format!("{flag}={}", granted.join(","))));
    }
    command.args(["--no-prompt", "flow_generated/main.ts"]);
    Ok(command)
}

/// What `deno check` finds wrong with a module, which it does not run.
pub fn check_types(module: &Module) -> Result<Option<String>> {
    let mut command = deno(module, "check")?;
    let ended = command.arg(format!("./{}", module.entry)).stdin(Stdio::null()).output();
    let ended = ended.map_err(|cause| cannot_start(&command, &cause))?;
    let root = command.get_current_dir().and_then(|root| url::Url::from_directory_path(root).ok());
    let said = String::from_utf8_lossy(&ended.stderr);
    let said = root.map_or(said.to_string(), |root| said.replace(root.as_str(), ""));
    Ok((!ended.status.success()).then(|| said.trim_end().into()))
}
