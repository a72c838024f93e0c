//! What each operator has done, summed over the workers of this process.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

use super::Tally;
use crate::error::{Error, Result};
use crate::run::Run;
use crate::spec::CollectionId;

#[derive(Default)]
pub struct Counters {
    pub rows_in: AtomicU64,
    pub rows_out: AtomicU64,
    pub nanoseconds: AtomicU64,
    pub state_bytes: AtomicI64,
}

/// One operator's counters at one moment.
#[derive(Clone, Serialize, Deserialize)]
pub struct Measurement {
    pub collection: String,
    /// Its number in `flowc explain`.
    pub operator: usize,
    pub kind: String,
    pub rows_in: u64,
    pub rows_out: u64,
    pub seconds: f64,
    pub state_bytes: u64,
}

impl Tally {
    pub(super) fn measurements(&self) -> Vec<Measurement> {
        let measurement =
            |((collection, operator), (kind, counters)): (&(String, _), &(&str, Arc<Counters>))| {
                Measurement {
                    collection: collection.clone(),
                    operator: *operator,
                    kind: (*kind).to_owned(),
                    rows_in: counters.rows_in.load(Relaxed),
                    rows_out: counters.rows_out.load(Relaxed),
                    seconds: counters.nanoseconds.load(Relaxed) as f64 / 1e9,
                    state_bytes: counters.state_bytes.load(Relaxed).max(0).cast_unsigned(),
                }
            };
        self.operators.iter().map(measurement).collect()
    }
}

impl Run {
    /// Whether anything will look at the operators' counters.
    #[inline]
    pub(crate) fn is_measured(&self) -> bool {
        self.flags.live.metrics.is_some() || self.flags.live.measurements.is_some()
    }

    /// The counters of an operator of collection `id`, if the run is measured. They are the `shared`
    /// ones if another derivation has the same operator.
    pub(crate) fn counters(
        &self,
        id: CollectionId,
        operator: usize,
        kind: &'static str,
        shared: Option<Arc<Counters>>,
    ) -> Option<Arc<Counters>> {
        (self.is_measured() && self.selection.needed[id]).then(|| {
            let (mut tally, name) = (self.watch.tally(), self.collection(id).name.clone());
            let entry = tally.operators.entry((name, operator));
            entry.or_insert_with(|| (kind, shared.unwrap_or_default())).1.clone()
        })
    }

    /// Notes the counters as a run ends, while its operators still hold their state.
    pub(crate) fn write_measurements(&self) -> Result<()> {
        let Some(path) = &self.flags.live.measurements else { return Ok(()) };
        std::fs::write(path, serde_json::json!(self.watch.tally().measurements()).to_string())
            .map_err(|cause| Error::io("write the measurements", &cause))
    }
}
