//! Which of a catalog's captures and materializations a run has.

use crate::error::{Error, Result};
use crate::run::flags::RunFlags;
use crate::spec::Pipeline;
use crate::spec::task::{Capture, Connector, Endpoint, Materialization, Overrides};

/// The captures that the run cannot do without, and those others that flowc can run.
pub fn captures<'p>(pipeline: &'p Pipeline, needed: &[bool]) -> Result<Vec<&'p Capture>> {
    let is_needed = |name: &str| pipeline.find(name).is_none_or(|id| needed[id]);
    let mut wanted = Vec::new();
    for capture in pipeline.tasks.captures.iter().filter(|capture| !capture.bindings.is_empty()) {
        match &capture.endpoint {
            Ok(_) => wanted.push(capture),
            Err(error) if capture.bindings.iter().any(|table| is_needed(&table.collection)) => {
                return Err(error.clone());
            }
            Err(_) => {}
        }
    }
    if wanted.is_empty() {
        pipeline
            .tasks
            .captures
            .iter()
            .try_for_each(|capture| capture.endpoint.clone().map(drop))?;
        return Err(Error::new(
            "--live has nothing to follow: the catalog has no PostgreSQL capture with a binding",
        )
        .hint("add one, with `flowc discover`; or replay files with --materialize"));
    }
    Ok(wanted)
}

/// The destinations of a run, each with only the tables that it writes.
pub fn destinations(pipeline: &Pipeline, flags: &RunFlags) -> Result<Vec<Materialization>> {
    let (live, names) = (&flags.live, &flags.input.names);
    let mut chosen =
        if live.materializes() { pipeline.tasks.materializations.clone() } else { Vec::new() };
    let mut spare_file = live.to.clone();
    for task in &mut chosen {
        task.bindings.retain(|table| names.is_empty() || names.contains(&table.collection));
        if let Ok(Endpoint {
            connector: Connector::Sqlite,
            overrides: Overrides { file: file @ None, .. },
            ..
        }) = &mut task.endpoint
        {
            let beside_state = live
                .state
                .as_ref()
                .map(|folder| folder.join(format!("{}.sqlite", task.name.replace('/', "_"))));
            *file = spare_file.take_if(|_| !task.bindings.is_empty()).or(beside_state);
        }
    }
    chosen.retain(|task| !task.bindings.is_empty());
    if let Some(file) = spare_file {
        let mut bindings = pipeline.tasks.default_tables.clone();
        bindings.retain(|table| names.is_empty() || names.contains(&table.collection));
        let (name, overrides) =
            (file.display().to_string(), Overrides { file: Some(file), ..Overrides::default() });
        chosen.push(Materialization {
            name,
            endpoint: Ok(Endpoint {
                connector: Connector::Sqlite,
                config: Default::default(),
                overrides,
            }),
            bindings,
            warnings: Vec::new(),
        });
    }
    if live.materialize && chosen.is_empty() {
        return Err(Error::new(
            "--materialize has nowhere to write: no materialization binds these collections",
        )
        .hint("add one to the catalog, or give --to FILE.db"));
    }
    chosen.iter().try_for_each(|task| task.endpoint.clone().map(drop))?;
    Ok(chosen)
}
