//! A session with Snowflake, which logs in again before its token can expire.

use std::time::{Duration, Instant};

use flowc_runtime::error::Error;
use flowc_runtime::run::watch::{Attempt, Failure};
use snowflake_connector_rs::{
    AuthConfig, CellValue, Client, ClientConfig, DynamicRow, EndpointConfig, ErrorKind,
    KeyPairConfig, QueryConfig, SessionConfig,
};

use crate::servers::{CONNECT_TIME, Login, wait, with_causes, within};

/// A token lasts an hour. A transaction starts on a token no older than this, and then has
/// [`STATEMENT_TIME`] to finish.
const RENEWAL: Duration = Duration::from_secs(5 * 60);
const STATEMENT_TIME: Duration = Duration::from_secs(50 * 60);
/// The codes of a session that has gone or expired, of a lock that was not had in time, and of an incident.
const TRANSIENT: [&str; 5] = ["390111", "390112", "390114", "000625", "000603"];

pub struct Session {
    client: Client,
    session: snowflake_connector_rs::Session,
    logged_in: Instant,
    advice: String,
}

fn failure(error: &snowflake_connector_rs::Error) -> Failure {
    let message = with_causes(error);
    let status =
        message.split_once("HTTP ").and_then(|(_, rest)| rest.get(..3)?.parse::<u16>().ok());
    let mend = |hint: &str| Error::new(&message).hint(hint).into();
    match (error.kind(), status) {
        (ErrorKind::Network, Some(403 | 404)) => mend(
            "correct the `host` and the `account`, and make sure that the account's network policy lets this machine in",
        ),
        (
            ErrorKind::Network
            | ErrorKind::Timeout
            | ErrorKind::SessionExpired
            | ErrorKind::Cancelled,
            _,
        ) => Failure::Transient(message),
        _ if error.snowflake_code().is_some_and(|code| TRANSIENT.contains(&code)) => {
            Failure::Transient(message)
        }
        _ if message.contains("privileges") || message.contains("not authorized") => mend(
            "grant the role USAGE on the warehouse, the database and the schema, and CREATE TABLE on the schema",
        ),
        _ => Error::new(message).into(),
    }
}

fn log_in(client: &Client, advice: &str) -> Attempt<snowflake_connector_rs::Session> {
    wait(within(CONNECT_TIME, async {
        client.create_session().await.map_err(|error| match failure(&error) {
            Failure::Final(error @ Error::Fault { hint: None, .. }) => error.hint(advice).into(),
            other => other,
        })
    }))
}

impl Session {
    pub fn open(login: &Login, database: &str, schema: &str) -> Attempt<Session> {
        let config = &login.config;
        let user = config
            .user
            .as_ref()
            .ok_or_else(|| Error::new("its `config` has no `credentials.user`"))?;
        let account =
            config.account.as_deref().or(config.host.split('.').next()).unwrap_or_default();
        let url = login.overrides.url.clone();
        let url = url
            .unwrap_or_else(|| format!("https://{}:{}", config.host, config.port.unwrap_or(443)));
        let url =
            url.parse().map_err(|cause| Error::new(format!("`{url}` is not a URL: {cause}")))?;

        // The statement of a flowc that was killed would otherwise run on, holding its locks.
        let mut session = SessionConfig::new()
            .with_database(database)
            .with_schema(schema)
            .with_session_parameter("ABORT_DETACHED_QUERY", true.into());
        session =
            config.warehouse.iter().fold(session, |session, name| session.with_warehouse(name));
        session = config.role.iter().fold(session, |session, name| session.with_role(name));
        let key =
            AuthConfig::key_pair(KeyPairConfig::from_pem(login.secret.trim().replace("\\n", "\n")));
        let client = ClientConfig::new(user, account, key)
            .with_session(session)
            .with_query(QueryConfig::new().with_query_response_timeout(STATEMENT_TIME))
            .with_endpoint(EndpointConfig::custom_base_url(url));
        let advice = format!("{}; the secret is an unencrypted PKCS#8 private key", login.advice());
        let client = wait(async {
            Ok(Client::new(client)
                .map_err(|error| Error::new(with_causes(&error)).hint(&advice))?)
        })?;
        Ok(Session {
            session: log_in(&client, &advice)?,
            client,
            logged_in: Instant::now(),
            advice,
        })
    }

    fn renew(&mut self) -> Attempt<()> {
        if self.logged_in.elapsed() > RENEWAL {
            (self.session, self.logged_in) = (log_in(&self.client, &self.advice)?, Instant::now());
        }
        Ok(())
    }

    fn run(&self, sql: &str, limit: Duration) -> Attempt<()> {
        wait(within(limit, async {
            self.session.query(sql.to_owned()).await.map(drop).map_err(|error| failure(&error))
        }))
    }

    pub fn execute(&mut self, sql: &str) -> Attempt<()> {
        self.renew().and_then(|()| self.run(sql, STATEMENT_TIME))
    }

    /// `sql` gives columns of text.
    pub fn query(&mut self, sql: &str) -> Attempt<Vec<Vec<String>>> {
        self.renew()?;
        let rows =
            async { self.session.query(sql.to_owned()).await?.collect::<Vec<DynamicRow>>().await };
        let rows =
            wait(within(STATEMENT_TIME, async { rows.await.map_err(|error| failure(&error)) }))?;
        let text = |value: &CellValue| {
            if let CellValue::String(text) = value { text.to_string() } else { String::new() }
        };
        Ok(rows.iter().map(|row| row.values().iter().map(text).collect()).collect())
    }

    /// Runs all the `statements`, or none.
    pub fn transact(&mut self, statements: &[String]) -> Attempt<()> {
        self.execute("BEGIN TRANSACTION")?;
        let mut all = statements.iter().map(String::as_str).chain(["COMMIT"]);
        // A session outlives its connection, and would keep the transaction's locks.
        all.try_for_each(|sql| self.run(sql, STATEMENT_TIME))
            .inspect_err(|_| drop(self.run("ROLLBACK", CONNECT_TIME)))
    }
}
