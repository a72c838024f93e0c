//! Makes the Python environment that a derivation runs in, once for each set of requirements.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use xxhash_rust::xxh3::xxh3_64;

use super::project::lay_out;
use crate::error::{Error, Result, tell};
use crate::spec::module::Module;

const WORKER: &str = include_str!("worker.py");
const PYDANTIC: &str = "pydantic>=2,<3";
const NEEDS_PYTHON: &str = "install Python 3.11 or later as `python3`, or name one in FLOWC_PYTHON";

/// Gives its standard output, or `None` if there is no such program.
fn run(command: &mut Command) -> Result<Option<String>> {
    let name = command.get_program().display().to_string();
    match command.stdin(Stdio::null()).output() {
        Ok(ended) if ended.status.success() => {
            Ok(Some(String::from_utf8_lossy(&ended.stdout).trim().into()))
        }
        Ok(ended) => Err(Error::new(format!(
            "`{name}` failed:\n{}",
            String::from_utf8_lossy(&ended.stderr).trim_end()
        ))),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(Error::io(format!("run `{name}`"), &cause)),
    }
}

/// The machine's Python, as its path and its version on two lines.
fn find_python() -> Result<String> {
    const ASK: &str = "import sys; assert sys.version_info >= (3, 11), sys.version; \
        print(sys.executable); print(sys.version)";
    let program = std::env::var_os("FLOWC_PYTHON").unwrap_or_else(|| "python3".into());
    let found = run(Command::new(&program).args(["-I", "-c", ASK]))
        .map_err(|error| error.hint(NEEDS_PYTHON))?;
    found.ok_or_else(|| {
        Error::new(format!(
            "a Python derivation needs Python, but `{}` is not there",
            program.display()
        ))
        .hint(NEEDS_PYTHON)
    })
}

fn install(folder: &Path, base: &str, own: &Path, requirements: &[String]) -> Result<()> {
    let mut with_uv = Command::new("uv");
    with_uv
        .args(["venv", "--quiet", "--no-project", "--no-python-downloads", "--python", base])
        .arg(folder);
    let mut installer = Command::new("uv");
    if run(&mut with_uv)?.is_some() {
        installer.args(["pip", "install", "--quiet", "--python"]).arg(own);
    } else {
        run(Command::new(base).args(["-I", "-m", "venv"]).arg(folder))
            .map_err(|error| error.hint("install uv, or Python's `venv` module"))?;
        installer = Command::new(own);
        installer.args(["-I", "-m", "pip", "install", "--quiet"]);
    }
    let installed = run(installer.args(["--", PYDANTIC]).args(requirements));
    installed
        .map(drop)
        .map_err(|error| error.hint("check the names and versions of its `dependencies`"))
}

pub fn cannot_start(cause: &std::io::Error) -> Error {
    Error::io("start Python", cause).hint("remove the `python` folder of flowc's cache")
}

pub fn worker_command(module: &Module) -> Result<Command> {
    let (python, requirements) = (find_python()?, &module.requirements[..]);
    let name =
        format!("{:016x}", xxh3_64(format!("{python}\n{}", requirements.join("\n")).as_bytes()));
    let folder: PathBuf = crate::run::cache::folder()?.join("python").join(name);
    let own = folder.join(if cfg!(windows) { "Scripts/python.exe" } else { "bin/python" });
    let done = folder.join("installed");
    if !done.exists() {
        let in_cache = |cause: std::io::Error| crate::run::cache::cannot_write(&folder, &cause);
        fs::create_dir_all(&folder).map_err(in_cache)?;
        let lock = File::create(folder.with_extension("lock")).map_err(in_cache)?;
        lock.lock().map_err(in_cache)?;
        if !done.exists() {
            tell(format_args!(
                "making a Python environment with {}",
                [&["pydantic".into()], requirements].concat().join(", ")
            ));
            fs::remove_dir_all(&folder).map_err(in_cache)?;
            install(&folder, python.lines().next().unwrap_or_default(), &own, requirements)?;
            fs::write(&done, "").map_err(in_cache)?;
        }
    }
    let generated =
        [("flow_generated/worker.py", WORKER), ("flow_generated/types.py", &module.types)];
    let mut command = Command::new(own);
    command
        .args(["-P", "-B", "-u"])
        .arg(lay_out(module, &generated, |_| None)?.join(generated[0].0));
    Ok(command)
}
