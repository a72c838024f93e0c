//! Finds a task's secret at run time, in the environment or in the catalog.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::Path;

use flowc_runtime::error::{Error, Result};
use flowc_runtime::spec::task::{Connector, Overrides, Task, secret_variable};
use serde::Deserialize;
use serde_json::Value;
use url::Url;

use crate::servers::config::{Config, is_encrypted, secret_in};

/// All that is needed to connect. It is not `Debug`, so that it cannot be logged.
#[derive(Clone)]
pub struct Login {
    pub connector: Connector,
    pub config: Config,
    pub overrides: Overrides,
    /// Empty if none is given, which some servers allow.
    pub secret: String,
    variable: String,
}

impl Login {
    /// A `catalog` gives the address along with the secret, so that neither goes with another's.
    pub fn of<B>(task: &Task<B>, section: &str, catalog: Option<&Path>) -> Result<Login> {
        let endpoint = task.endpoint.clone()?;
        let whole = catalog.map(|catalog| config_of(catalog, section, &task.name)).transpose()?;
        let config = match &whole {
            Some(whole) => Config::read(endpoint.connector, whole)
                .map_err(|error| error.at(format!("`{}`", task.name)))?,
            None => Config::deserialize(&endpoint.config)
                .map_err(|cause| Error::new(cause.to_string()))?,
        };
        let config = config.expanded().map_err(|error| error.at(format!("`{}`", task.name)))?;
        let own = secret_variable(&task.name);
        let variable = config.secret_variable.clone().unwrap_or_else(|| own.clone());
        let unset = |why: &str| {
            Err(Error::new(format!("the secret of `{}` {why}", task.name))
                .hint(format!("set {variable} to it")))
        };
        let secret = match (
            std::env::var(&own).or(std::env::var(&variable)),
            whole.as_ref().and_then(secret_in),
        ) {
            (Ok(secret), _) => secret,
            _ if config.secret_variable.is_some() => {
                return unset("is in an environment variable that is not set");
            }
            (_, Some(secret)) if is_encrypted(&secret) => return unset("is encrypted"),
            (_, secret) => secret.unwrap_or_default(),
        };
        Ok(Login {
            connector: endpoint.connector,
            config,
            overrides: endpoint.overrides,
            secret,
            variable,
        })
    }

    /// What to do when the server does not let this login in.
    pub fn advice(&self) -> String {
        match self.secret.is_empty() {
            true => format!(
                "no secret was given: set {}, or name a catalog that has it with --source",
                self.variable
            ),
            false => {
                format!("correct the user and the secret in the spec, or set {}", self.variable)
            }
        }
    }
}

/// A parser's message is left out, since it may quote the secret.
fn read_yaml(url: &Url) -> Result<Value> {
    let path =
        url.to_file_path().map_err(|()| Error::new(format!("`{url}` is not a local file")))?;
    let mut text = String::new();
    let read = std::fs::File::open(&path)
        .and_then(|file| flowc_runtime::input::decode(file).read_to_string(&mut text));
    read.map_err(|cause| Error::io(format!("read `{}`", path.display()), &cause))?;
    let yaml = serde_yaml::from_str::<serde_yaml::Value>(&text)
        .and_then(|mut yaml| yaml.apply_merge().map(|()| yaml));
    let value = yaml.ok().and_then(|yaml| serde_json::to_value(yaml).ok());
    value.ok_or_else(|| {
        Error::new(format!("`{}` is not valid YAML", path.display()))
            .hint("`flowc check` says where")
    })
}

/// The `config` of a task, in the catalog or in what it imports.
fn config_of(catalog: &Path, section: &str, name: &str) -> Result<Value> {
    let file = if catalog.is_dir() { catalog.join("flow.yaml") } else { catalog.into() };
    let root = std::path::absolute(file).ok().and_then(|whole| Url::from_file_path(whole).ok());
    let (mut pending, mut seen) = (Vec::from_iter(root), BTreeSet::new());
    let mut failure = Error::new(format!("`{}` does not define `{name}`", catalog.display()));
    while let Some(url) = pending.pop() {
        if !seen.insert(url.clone()) {
            continue;
        }
        let Ok(document) = read_yaml(&url).map_err(|error| failure = error) else { continue };
        let linked = |reference: &Value| url.join(reference.as_str()?).ok();
        if let Some(task) = document[section].get(name) {
            let config = &task["endpoint"]["connector"]["config"];
            return linked(config).map_or(Ok(config.clone()), |url| read_yaml(&url));
        }
        pending.extend(document["import"].as_array().into_iter().flatten().filter_map(linked));
    }
    Err(failure)
}
