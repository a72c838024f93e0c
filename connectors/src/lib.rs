//! flowc's connectors. Each is a feature, so that a pipeline compiles only those that it uses.
//!
//! Like the runtime, this crate has no stable interface of its own.

#[cfg(feature = "cluster")]
mod cluster;
#[cfg(feature = "parquet")]
mod parquet;
#[cfg(feature = "servers")]
mod servers;

use flowc_runtime::run::connectors::Connectors;
#[cfg(feature = "postgres")]
pub use servers::postgres;
#[cfg(feature = "servers")]
pub use servers::{Config, Ignored, Settings};

/// The connectors that this build includes.
#[allow(clippy::needless_update, reason = "only a build with every feature sets them all")]
pub const BUILT: Connectors = Connectors {
    #[cfg(feature = "servers")]
    capture: servers::capture,
    #[cfg(feature = "servers")]
    destination: servers::destination,
    #[cfg(feature = "parquet")]
    read_parquet: parquet::read,
    #[cfg(feature = "parquet")]
    write_parquet: parquet::write,
    #[cfg(feature = "cluster")]
    tls: |secret| {
        let failed =
            |cause| flowc_runtime::error::Error::new(format!("cannot set up TLS: {cause}"));
        cluster::starter(secret).map_err(failed)
    },
    ..Connectors::NONE
};
