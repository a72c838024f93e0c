//! The connectors to databases, and what they have in common.

#[cfg(feature = "clickhouse")]
mod clickhouse;
mod config;
#[cfg(feature = "postgres")]
pub mod postgres;
mod schedule;
mod secret;
mod settings;
#[cfg(feature = "snowflake")]
mod snowflake;

use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use flowc_runtime::error::{Error, Result};
use flowc_runtime::input::live::Capturer;
use flowc_runtime::output::materialize::{Dialer, Schedule};
use flowc_runtime::run::connectors::not_built;
use flowc_runtime::run::watch::{Attempt, Failure};
use flowc_runtime::spec::task::{Capture, Connector, Materialization};

pub use config::Config;
use secret::Login;
pub use settings::{Ignored, Settings};

/// How long a server may take to let flowc in.
const CONNECT_TIME: Duration = Duration::from_secs(15);
/// How long a destination may take over one statement, before it is taken to have gone.
const STATEMENT_TIME: Duration = Duration::from_secs(600);

pub fn capture(task: &Capture, catalog: Option<&Path>) -> Result<Box<dyn Capturer>> {
    let login = Login::of(task, "captures", catalog)?;
    match login.connector {
        #[cfg(feature = "postgres")]
        Connector::Postgres => Ok(Box::new(postgres::Capture::new(task, login)?)),
        _ => Err(not_built()),
    }
}

pub fn destination(
    task: &Materialization,
    catalog: Option<&Path>,
) -> Result<(Dialer, Option<Schedule>)> {
    let login = Login::of(task, "materializations", catalog)?;
    let schedule =
        login.config.schedule.as_ref().map(schedule::SyncSchedule::to_schedule).transpose()?;
    let dialer: Result<Dialer> = match login.connector {
        #[cfg(feature = "clickhouse")]
        Connector::ClickHouse => Ok(Box::new(move || clickhouse::connect(&login))),
        #[cfg(feature = "postgres")]
        Connector::Postgres => Ok(Box::new(move || postgres::connect_destination(&login))),
        #[cfg(feature = "snowflake")]
        Connector::Snowflake => Ok(Box::new(move || snowflake::connect(&login))),
        _ => Err(not_built()),
    };
    Ok((dialer?, schedule))
}

/// Runs `work` on this thread, while the connections are served on another.
fn wait<T>(work: impl Future<Output = Attempt<T>>) -> Attempt<T> {
    static RUNTIME: LazyLock<std::io::Result<tokio::runtime::Runtime>> = LazyLock::new(|| {
        // The clients bring two providers between them, so rustls cannot choose.
        drop(rustls::crypto::aws_lc_rs::default_provider().install_default());
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()
    });
    RUNTIME.as_ref().map_err(|cause| Error::io("start the network thread", cause))?.block_on(work)
}

async fn within<T>(limit: Duration, work: impl Future<Output = Attempt<T>>) -> Attempt<T> {
    let timed = tokio::time::timeout(limit, work).await;
    timed.unwrap_or_else(|_| {
        Err(Failure::Transient(format!("the server did not answer in {} s", limit.as_secs())))
    })
}

/// An error's message with those of its causes, which say what really happened.
fn with_causes(error: &dyn std::error::Error) -> String {
    let mut message = error.to_string();
    for cause in
        std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string)
    {
        if !message.contains(&cause) {
            message = format!("{message}: {cause}");
        }
    }
    message
}
