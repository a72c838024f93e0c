//! Connects to PostgreSQL, and says what to do about each of its errors.

use std::time::Duration;

use flowc_runtime::error::Error;
use flowc_runtime::run::watch::{Attempt, Failure};
use pgwire_replication::{PgWireError, ReplicationClient, ReplicationConfig, TlsConfig};
use tokio::net::TcpStream;
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

use super::quote;
use crate::servers::config::SslMode;
use crate::servers::{CONNECT_TIME, Login, with_causes, within};

/// These settings make a value's text the same on every server, in a snapshot and in the stream.
const SETTINGS: [&str; 8] = [
    "DateStyle=ISO",
    "TimeZone=UTC",
    "IntervalStyle=postgres",
    "bytea_output=hex",
    "extra_float_digits=3",
    "standard_conforming_strings=on",
    "statement_timeout=0",
    "idle_in_transaction_session_timeout=0",
];
const PORT: u16 = 5432;

/// The statements that give the settings to a `SESSION`, or as `LOCAL` to a transaction. A pooler
/// refuses them as options of a connection.
pub fn settings(scope: &str) -> String {
    SETTINGS.map(|setting| format!("SET {scope} {setting};")).concat()
}

impl Login {
    pub(super) fn user(&self) -> &str {
        self.config.user.as_deref().unwrap_or("flow_capture")
    }

    fn database(&self) -> &str {
        self.config.database.as_deref().unwrap_or("postgres")
    }

    fn host(&self) -> &str {
        self.config.host.trim_matches(['[', ']'])
    }

    fn tls(&self) -> TlsConfig {
        use pgwire_replication::SslMode as Mode;
        let mode = match self.config.sslmode {
            Some(SslMode::Disable) => Mode::Disable,
            Some(SslMode::Prefer) | None => Mode::Prefer,
            Some(SslMode::Require) => Mode::Require,
            Some(SslMode::VerifyCa) => Mode::VerifyCa,
            Some(SslMode::VerifyFull) => Mode::VerifyFull,
        };
        let authority = std::env::var_os("PGSSLROOTCERT").map(Into::into);
        TlsConfig {
            mode,
            ca_pem_path: authority,
            sni_hostname: Some(self.host().into()),
            ..TlsConfig::default()
        }
    }

    /// Opens a connection for replication, with what `adjust` makes of its settings.
    pub(super) async fn replicate(
        &self,
        (slot, publication): (&str, &str),
        adjust: impl Fn(ReplicationConfig) -> ReplicationConfig,
    ) -> Attempt<ReplicationClient> {
        let connect = |secret| {
            ReplicationClient::connect_gated(adjust(self.replication(secret, slot, publication)))
        };
        // SCRAM expects a password normalised by SASLprep, which this client does not do. The other
        // methods take it as it is.
        let prepared =
            stringprep::saslprep(&self.secret).ok().filter(|prepared| *prepared != self.secret);
        if let Some(prepared) = &prepared
            && let Ok(client) = connect(prepared).await
        {
            return Ok(client);
        }
        connect(&self.secret).await.map_err(|error| self.stream_failure(&error))
    }

    fn replication(&self, secret: &str, slot: &str, publication: &str) -> ReplicationConfig {
        ReplicationConfig::new(
            self.host(),
            self.user(),
            secret,
            self.database(),
            slot,
            quote(publication),
        )
        .with_port(self.config.port.unwrap_or(PORT))
        .with_tls(self.tls())
        .with_options(SETTINGS.map(|setting| format!("-c {setting}")).join(" "))
        .with_application_name("flowc")
        .with_status_interval(Duration::from_millis(100))
        .with_wakeup_interval(Duration::from_secs(1))
        .with_buffer_size(1024)
    }

    /// Decides whether an error is worth retrying, by its SQLSTATE if the server sent one.
    fn classify(&self, code: Option<&str>, message: String) -> Failure {
        let (user, mend) =
            (quote(self.user()), |hint: &str| Error::new(&message).hint(hint).into());
        match code.unwrap_or("08") {
            "28P01" => mend(&self.advice()),
            "28000" => mend(&format!(
                "the role {user} must exist, and pg_hba.conf must let it in with this `sslmode`"
            )),
            "3D000" => mend("correct the `database` in the spec"),
            "3F000" => mend("create the schema, or correct it in the spec"),
            "42501"
                if ["replication", "WAL sender", "walsender"]
                    .iter()
                    .any(|word| message.contains(word)) =>
            {
                mend(&format!("run `ALTER ROLE {user} REPLICATION`"))
            }
            "42501" if message.contains("row-level") => {
                mend(&format!("run `ALTER ROLE {user} BYPASSRLS`"))
            }
            "42501" => mend(&format!(
                "grant {user} USAGE on the schema, and SELECT on a captured table or CREATE on a destination's schema"
            )),
            "53400" => mend(
                "raise `max_replication_slots`: flowc keeps one slot, and needs a second while it reads a table",
            ),
            // The stream has come to a change that was made while its publication did not exist.
            "42704" if message.contains("publication") => mend(super::checkpoint::RECAPTURE),
            // The system catalog changed under a query.
            "XX000"
                if message.contains("cache lookup")
                    || message.contains("could not open relation") =>
            {
                Failure::Transient(message)
            }
            // The connection, a conflict, resources, a slot in use, or a shutdown.
            code if ["08", "40", "53", "57", "55006", "55P03", "25006"]
                .iter()
                .any(|class| code.starts_with(class)) =>
            {
                Failure::Transient(message)
            }
            _ => Error::new(message).into(),
        }
    }

    pub(super) fn sql_failure(&self, error: &tokio_postgres::Error) -> Failure {
        let said =
            error.as_db_error().map_or_else(|| with_causes(error), |error| error.message().into());
        let code =
            error.code().map(|code| code.code()).or(said.contains("password").then_some("28P01"));
        self.classify(code, said)
    }

    pub(super) fn stream_failure(&self, error: &PgWireError) -> Failure {
        match error {
            PgWireError::Server(said) => match said.rsplit_once(" (SQLSTATE ") {
                Some((message, code)) => {
                    self.classify(Some(code.trim_end_matches(')')), message.into())
                }
                None => Error::new(said).into(),
            },
            PgWireError::Auth(said) => self.classify(Some("28P01"), said.clone()),
            PgWireError::Tls(said)
                if ["certificate", "config", "does not support"]
                    .iter()
                    .any(|word| said.contains(word)) =>
            {
                Error::new(said)
                    .hint(
                        "`advanced.sslmode` says what is required of the server, and \
                         PGSSLROOTCERT names its authority's certificate",
                    )
                    .into()
            }
            PgWireError::MessageTooLarge { .. } => Error::new(error.to_string()).into(),
            _ => Failure::Transient(error.to_string()),
        }
    }
}

pub struct Connection {
    pub client: Client,
    pub login: Login,
}

impl Connection {
    pub async fn open(login: &Login) -> Attempt<Connection> {
        let connection = Connection::without_settings(login).await?;
        within(CONNECT_TIME, connection.query(&settings("SESSION"))).await?;
        Ok(connection)
    }

    /// Connects without session settings, which a pooler would pass on to the connection's next
    /// user.
    pub async fn without_settings(login: &Login) -> Attempt<Connection> {
        let (host, port) = (login.host(), login.config.port.unwrap_or(PORT));
        let connect = async {
            let unreachable = |cause: std::io::Error| {
                Failure::Transient(format!("cannot reach {host}:{port}: {cause}"))
            };
            let socket = TcpStream::connect((host, port)).await.map_err(unreachable)?;
            let keepalive = socket2::TcpKeepalive::new().with_time(Duration::from_secs(30));
            socket
                .set_nodelay(true)
                .and(socket2::SockRef::from(&socket).set_tcp_keepalive(&keepalive))
                .map_err(unreachable)?;
            // The replication client's TLS serves here too, so that `sslmode` means one thing.
            let stream =
                pgwire_replication::tls::rustls::maybe_upgrade_to_tls(socket, &login.tls(), host)
                    .await;
            let stream = stream.map_err(|error| login.stream_failure(&error))?;
            let mut config = tokio_postgres::Config::new();
            config
                .user(login.user())
                .password(&login.secret)
                .dbname(login.database())
                .application_name("flowc");
            config
                .ssl_mode(tokio_postgres::config::SslMode::Disable)
                .connect_raw(stream, NoTls)
                .await
                .map_err(|error| login.sql_failure(&error))
        };
        let (client, connection) = within(CONNECT_TIME, connect).await?;
        tokio::spawn(connection);
        Ok(Connection { client, login: login.clone() })
    }

    /// Each value as text, with NULL as the empty string.
    pub async fn query(&self, sql: &str) -> Attempt<Vec<Vec<String>>> {
        let messages =
            self.client.simple_query(sql).await.map_err(|error| self.login.sql_failure(&error))?;
        let texts = |message| match message {
            SimpleQueryMessage::Row(row) => Some(
                (0..row.len()).map(|index| row.get(index).unwrap_or_default().into()).collect(),
            ),
            _ => None,
        };
        Ok(messages.into_iter().filter_map(texts).collect())
    }

    /// The first value of the first row.
    pub async fn value(&self, sql: &str) -> Attempt<Option<String>> {
        Ok(self.query(sql).await?.into_iter().flatten().next())
    }

    /// `sql` gives one column of JSON.
    pub async fn records<T: serde::de::DeserializeOwned>(&self, sql: &str) -> Attempt<Vec<T>> {
        let parse = |row: Vec<String>| {
            serde_json::from_str(&row[0]).map_err(|cause| {
                Error::new(format!("cannot read the system catalog: {cause}")).into()
            })
        };
        self.query(sql).await?.into_iter().map(parse).collect()
    }
}
