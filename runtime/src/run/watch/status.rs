//! Tells `flowc status` how a run is doing, through two files in the state's folder.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Peer, Tally, Watch};
use crate::semantics::clock::{self, Clock};

/// The run replaces this whenever its [`Pulse`] has changed.
const PULSE: &str = "status.json";
/// `flowc status --wait` makes this, and the run removes it once it has asked its captures.
const QUESTION: &str = "status.wait";
pub const PERIOD: Duration = Duration::from_millis(50);

#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct Pulse {
    pub captures: BTreeMap<String, PeerPulse>,
    pub destinations: BTreeMap<String, PeerPulse>,
    /// The time of the oldest change that some destination lacks.
    pub behind_since: Option<Clock>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct PeerPulse {
    /// Whether the server can be reached. `None` until it has been tried.
    pub is_up: Option<bool>,
    pub down_since: Option<Clock>,
    /// For a capture: every destination has all that the source had committed before this time.
    pub delivered_to: Option<Clock>,
    /// For a destination: the last commit that it has.
    pub commit: u64,
}

impl Pulse {
    fn of(tally: &mut Tally) -> Pulse {
        tally.forget_delivered();
        let reach = |peer: Peer| {
            let outage = tally.outages.get(&peer);
            let (is_up, down_since) = (outage.map(Option::is_none), outage.copied().flatten());
            PeerPulse { is_up, down_since, ..PeerPulse::default() }
        };
        let captures = tally.captures.iter().map(|(name, captured)| {
            let delivered_to = captured.delivered_to;
            (name.clone(), PeerPulse { delivered_to, ..reach(Peer::Source(name.clone())) })
        });
        let destinations = tally.destinations.iter().map(|(name, delivered)| {
            let commit = delivered.commit;
            (name.clone(), PeerPulse { commit, ..reach(Peer::Destination(name.clone())) })
        });
        Pulse {
            captures: captures.collect(),
            destinations: destinations.collect(),
            behind_since: tally.in_flight.front().map(|(_, time)| *time),
        }
    }

    /// Reads the pulse of the run that has the state in `folder`, if it has written one.
    pub fn read(folder: &Path) -> Option<Pulse> {
        serde_json::from_slice(&std::fs::read(folder.join(PULSE)).ok()?).ok()
    }
}

/// Has the run's captures find out where the present is, and catch up with it.
pub fn ask(folder: &Path) -> std::io::Result<()> {
    std::fs::write(folder.join(QUESTION), "")
}

impl Watch {
    /// A status that cannot be written is no reason to stop the run, so errors are ignored.
    pub(crate) fn publish_status(self: &Arc<Watch>, folder: &Path) {
        let (watch, folder) = (Arc::downgrade(self), folder.to_owned());
        drop(std::fs::remove_file(folder.join(PULSE)));
        std::thread::spawn(move || {
            let (mut published, draft) = (Pulse::default(), folder.join(format!("{PULSE}.new")));
            loop {
                std::thread::sleep(PERIOD);
                let Some(watch) = watch.upgrade() else { return };
                if std::fs::remove_file(folder.join(QUESTION)).is_ok() {
                    watch.tally().asked_at = clock::wall();
                }
                let pulse = Pulse::of(&mut watch.tally());
                if pulse != published
                    && std::fs::write(&draft, serde_json::json!(pulse).to_string()).is_ok()
                    && std::fs::rename(&draft, folder.join(PULSE)).is_ok()
                {
                    published = pulse;
                }
            }
        });
    }
}
