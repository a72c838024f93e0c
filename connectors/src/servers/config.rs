//! The parts of a connector's `config` that flowc uses.
//!
//! Invariant: no field is secret, since this is what a binary carries.

use flowc_runtime::error::{Error, Result};
use flowc_runtime::spec::task::{Connector, Forms};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::schedule::SyncSchedule;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SslMode {
    Disable,
    #[serde(alias = "allow")]
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    pub(crate) host: String,
    pub(crate) port: Option<u16>,
    /// The address as it is written, if it names a variable. The host and the port are then set as a run starts.
    pub(crate) open_address: Option<String>,
    pub(crate) user: Option<String>,
    pub(crate) database: Option<String>,
    pub(crate) schema: Option<String>,
    pub(crate) sslmode: Option<SslMode>,
    /// The environment variable that the spec names in place of the secret.
    pub(crate) secret_variable: Option<String>,

    pub(crate) publication: Option<String>,
    pub(crate) discover_schemas: Vec<String>,
    pub(crate) discovery_filters: DiscoveryFilters,
    pub(crate) rows_in_piece: Option<u64>,
    pub(crate) forms: Forms,

    pub(crate) schedule: Option<SyncSchedule>,

    pub(crate) account: Option<String>,
    pub(crate) warehouse: Option<String>,
    pub(crate) role: Option<String>,
    pub(crate) timestamp_type: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct DiscoveryFilters {
    pub(crate) include_schemas: Vec<String>,
    pub(crate) exclude_schemas: Vec<String>,
    pub(crate) table_patterns: Vec<String>,
}

/// The `feature_flags` of a capture that change its documents. Each may have `no_` before it.
pub(crate) const FEATURE_FLAGS: [&str; 4] =
    ["date_as_date", "time_as_time", "flatten_arrays", "multidimensional_arrays"];

/// The settings that change a capture's documents.
fn forms_in(config: &Value) -> Result<Forms> {
    let flags = text(config, &["/advanced/feature_flags"]).unwrap_or_default();
    let last = |name: &str| {
        flags.rsplit(',').map(str::trim).find(|flag| flag.trim_start_matches("no_") == name)
    };
    let [dates, times, flat, nested] =
        FEATURE_FLAGS.map(|name| last(name).map(|flag| flag == name));
    if nested == Some(true) {
        return Err(Error::new("flowc does not follow the feature flag `multidimensional_arrays`")
            .hint("remove it; with `no_flatten_arrays`, an array comes with its dimensions"));
    } else if text(config, &["/advanced/min_backfill_xid"]).is_some() {
        return Err(Error::new(
            "flowc does not follow `min_backfill_xid`, which would leave rows out",
        )
        .hint("remove it; a binding's `additional_backfill_filter` can choose the rows"));
    }
    Ok(Forms {
        tag: text(config, &["/advanced/source_tag"]),
        dates_as_times: dates == Some(false),
        times_as_microseconds: times == Some(false),
        arrays_with_dimensions: flat == Some(false),
        is_postgres_text: false,
    })
}

/// The object that is the `member` of a `config`, if it has anything in it.
fn section<T: serde::de::DeserializeOwned>(config: &Value, member: &str) -> Result<Option<T>> {
    let given = Some(&config[member])
        .filter(|given| given.as_object().is_some_and(|members| !members.is_empty()));
    given
        .map(T::deserialize)
        .transpose()
        .map_err(|cause| Error::new(format!("its `{member}` cannot be read: {cause}")))
}

/// The first of these members that is given. sops may have added its suffix to a name.
fn text(config: &Value, pointers: &[&str]) -> Option<String> {
    let spellings =
        pointers.iter().flat_map(|pointer| [pointer.to_string(), format!("{pointer}_sops")]);
    spellings.filter_map(|pointer| config.pointer(&pointer)).find_map(|value| match value {
        Value::String(text) => Some(text.clone()).filter(|text| !text.is_empty()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    })
}

pub(crate) fn is_encrypted(text: &str) -> bool {
    text.starts_with("ENC[")
}

/// The secret as the spec has it.
pub(crate) fn secret_in(config: &Value) -> Option<String> {
    text(
        config,
        &[
            "/credentials/private_key",
            "/credentials/privateKey",
            "/credentials/password",
            "/password",
        ],
    )
}

fn host_and_port(address: &str, field: &str) -> Result<(String, Option<u16>)> {
    let url = url::Url::parse(&format!("any://{address}")).ok().filter(|url| {
        url.username().is_empty()
            && url.password().is_none()
            && url.path().is_empty()
            && url.query().is_none()
    });
    let url = url
        .ok_or_else(|| Error::new(format!("its `{field}` is not of the form HOST or HOST:PORT")))?;
    Ok((url.host_str().unwrap_or_default().into(), url.port()))
}

/// `text` with the value of each `${VARIABLE}`.
fn expand(text: &str, field: &str) -> Result<String> {
    let Some((before, (name, after))) =
        text.split_once("${").and_then(|(before, rest)| Some((before, rest.split_once('}')?)))
    else {
        return Ok(text.into());
    };
    let value = std::env::var(name).map_err(|_| {
        Error::new(format!("its `{field}` is in an environment variable that is not set"))
            .hint(format!("set {name} to it"))
    })?;
    Ok(format!("{before}{value}{}", expand(after, field)?))
}

impl Config {
    /// With the values of the variables that its address, its user and its database name.
    pub(crate) fn expanded(mut self) -> Result<Config> {
        if let Some(address) = self.open_address.take() {
            (self.host, self.port) = host_and_port(&expand(&address, "address")?, "address")?;
        }
        for (value, field) in [(&mut self.user, "user"), (&mut self.database, "database")] {
            *value = value.as_deref().map(|text| expand(text, field)).transpose()?;
        }
        Ok(self)
    }

    /// Reads a connector's `config`, and fails on a setting that flowc cannot honour.
    pub fn read(connector: Connector, config: &Value) -> Result<Config> {
        if connector == Connector::Sqlite {
            return Ok(Config::default());
        }
        let text = |pointers: &[&str]| text(config, pointers);
        if text(&["/networkTunnel/sshForwarding/sshEndpoint"]).is_some() {
            return Err(Error::new("flowc does not open a `networkTunnel`")
                .hint("forward a port with `ssh -L`, and give that as the `address`"));
        }
        let logins: &[&str] = if connector == Connector::Snowflake {
            &["jwt"]
        } else {
            &["UserPassword", "user_password"]
        };
        if let Some(other) =
            text(&["/credentials/auth_type"]).filter(|login| !logins.contains(&login.as_str()))
        {
            return Err(Error::new(format!("flowc cannot log in by `{other}`"))
                .hint(format!("use `auth_type: {}`", logins[0])));
        }
        let field = if connector == Connector::Snowflake { "host" } else { "address" };
        let address = text(&[&format!("/{field}")])
            .ok_or_else(|| Error::new(format!("its `config` has no `{field}`")))?;
        let user = text(&["/user", "/credentials/user", "/credentials/username"]);
        if [Some(&address), user.as_ref()].into_iter().flatten().any(|value| is_encrypted(value)) {
            return Err(Error::new("its whole `config` is encrypted")
                .hint("decrypt it with `sops --decrypt`; only the secret may stay encrypted"));
        }
        let is_open = address.contains("${");
        let (host, port) =
            if is_open { Default::default() } else { host_and_port(&address, field)? };
        let sslmode = text(&["/advanced/sslmode"]).map(|mode| {
            SslMode::deserialize(Value::from(mode.as_str())).map_err(|_| {
                Error::new(format!("`{mode}` is not an `sslmode`"))
                    .hint("use disable, prefer, require, verify-ca or verify-full")
            })
        });
        let is_name = |name: &&str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let schedule: Option<SyncSchedule> = section(config, "syncSchedule")?;
        schedule.as_ref().map(SyncSchedule::to_schedule).transpose()?;
        Ok(Config {
            schedule,
            discovery_filters: section(config, "discoveryFilters")?.unwrap_or_default(),
            rows_in_piece: config["advanced"]["backfill_chunk_size"]
                .as_u64()
                .filter(|rows| *rows > 0),
            forms: forms_in(config)?,
            host,
            port,
            open_address: is_open.then_some(address),
            user,
            database: text(&["/database"]),
            schema: text(&["/schema"]),
            sslmode: sslmode.transpose()?,
            secret_variable: secret_in(config).and_then(|secret| {
                Some(secret.strip_prefix("${")?.strip_suffix('}').filter(is_name)?.into())
            }),
            publication: text(&["/advanced/publicationName"]),
            discover_schemas: Vec::deserialize(&config["advanced"]["discover_schemas"])
                .unwrap_or_default(),
            account: text(&["/account"]),
            warehouse: text(&["/warehouse"]),
            role: text(&["/role"]),
            timestamp_type: text(&["/timestamp_type"]),
        })
    }
}
