//! Makes a catalog's binary, and puts it in place or starts it.

use std::path::{Path, PathBuf};
use std::process::{Command as Process, ExitCode, Stdio};

use flowc_runtime::error::{Error, Result};
use flowc_runtime::run::flags::{InputFlags, LiveFlags, OutputFlags, RunFlags};
use flowc_runtime::run::watch::Measurement;
use flowc_runtime::spec::task::Connector;

use super::status;
use crate::build::{self, Crate};
use crate::cache::Cache;
use crate::catalog::Catalog;
use crate::emit;
use crate::plan::Plan;

/// Generates the pipeline's crate. It includes only the connectors that a run with `flags` can use,
/// or all of the catalog's if there are no `flags`.
pub fn generate(
    catalog: &Catalog,
    plan: &Plan,
    rejecting: Option<&Plan>,
    flags: Option<&RunFlags>,
) -> Crate {
    let tasks = &catalog.pipeline.tasks;
    let captures = tasks
        .captures
        .iter()
        .filter(|task| flags.is_none_or(|flags| flags.live.live) && !task.bindings.is_empty())
        .map(|task| &task.endpoint);
    let destinations = tasks
        .materializations
        .iter()
        .filter(|task| {
            flags.is_none_or(|flags| flags.live.materializes()) && !task.bindings.is_empty()
        })
        .map(|task| &task.endpoint);
    let features =
        captures.chain(destinations).flatten().filter_map(|endpoint| match endpoint.connector {
            Connector::ClickHouse => Some("clickhouse"),
            Connector::Postgres => Some("postgres"),
            Connector::Snowflake => Some("snowflake"),
            Connector::Sqlite => None,
        });
    // The processes of a cluster need the same binary, though only the first may have the files.
    let may_be_cluster = flags.is_none_or(|flags| flags.cluster.hosts.is_some());
    let has_parquet = may_be_cluster || flags.is_some_and(RunFlags::uses_parquet);
    let features =
        features.chain(may_be_cluster.then_some("cluster")).chain(has_parquet.then_some("parquet"));
    let emit = |plan| emit::emit(&catalog.pipeline, plan);
    let (module, rejecting) = (emit(plan), rejecting.map(emit));
    let rejecting = rejecting.filter(|rejecting| *rejecting != module);
    Crate::of_pipeline(module, rejecting, &features.collect())
}

pub fn binary_for(catalog: &Catalog, plan: &Plan, flags: &RunFlags) -> Result<PathBuf> {
    generate(catalog, plan, None, Some(flags)).build(&Cache::usual()?)
}

/// Runs the pipeline with `--changes`, and gives what each operator did in place of the output.
pub fn measure(catalog: &Catalog, plan: &Plan, input: InputFlags) -> Result<Vec<Measurement>> {
    // A mistyped path should be reported before the build, not after it.
    flowc_runtime::input::origin::Files::new(&catalog.pipeline, &input)?;
    let failed = |cause| Error::io("measure the pipeline", &cause);
    let file = tempfile::NamedTempFile::new().map_err(failed)?;
    let flags = RunFlags {
        input,
        output: OutputFlags { changes: true, ..OutputFlags::default() },
        live: LiveFlags { measurements: Some(file.path().into()), ..LiveFlags::default() },
        ..RunFlags::default()
    };
    let mut process = Process::new(binary_for(catalog, plan, &flags)?);
    if !process.args(flags.to_arguments()).stdout(Stdio::null()).status().map_err(failed)?.success()
    {
        return Err(Error::new("the run stopped, so nothing was measured"));
    }
    serde_json::from_reader(std::io::BufReader::new(file)).map_err(|cause| failed(cause.into()))
}

/// Puts the crate or its binary where it was asked for, and gives that place.
pub fn deliver(
    generated: &Crate,
    output: Option<PathBuf>,
    emit: Option<PathBuf>,
) -> Result<PathBuf> {
    if let Some(folder) = emit {
        return generated.emit(&folder).map(|()| folder);
    }
    let binary = generated.build(&Cache::usual()?)?;
    let Some(path) = output else { return Ok(binary) };
    build::install(&binary, &path)
        .map_err(|cause| Error::io(format!("write `{}`", path.display()), &cause))?;
    Ok(path)
}

/// Lets the pipeline take this process's place, so that signals reach it directly.
pub fn hand_over(binary: &Path, flags: &RunFlags) -> Result<ExitCode> {
    let mut process = Process::new(binary);
    process.args(flags.to_arguments());
    #[cfg(unix)]
    let ended: std::io::Result<std::process::ExitStatus> =
        Err(std::os::unix::process::CommandExt::exec(&mut process));
    #[cfg(not(unix))]
    let ended = process.status();
    let ended = ended.map_err(|cause| Error::io(format!("run `{}`", binary.display()), &cause))?;
    Ok(status(ended.success()))
}
