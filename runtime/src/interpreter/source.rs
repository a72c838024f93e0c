//! Applies input documents to a source.

use std::rc::Rc;

use foldhash::HashMap;
use serde_json::Value;

use super::contents::{Contents, Key, Row};
use crate::error::Result;
use crate::input::origin::Origin;
use crate::json;
use crate::lambda::log::Entry;
use crate::reduce::Reduction;
use crate::run::{Identity, Run};
use crate::semantics::change::{Admitted, Effect, as_live_row};
use crate::semantics::clock::{Clock, ClockTracker};
use crate::spec::CollectionId;

pub struct Change {
    pub document: Value,
    pub admitted: Admitted,
    pub origin: Origin,
    pub arrival: Vec<u8>,
}

/// A live row, with what it keeps from the document that created it.
struct Stored {
    reduction: Reduction,
    arrival: Vec<u8>,
    published_at: Option<Clock>,
}

#[derive(Default)]
pub struct Source {
    rows: HashMap<Key, Stored>,
    clocks: ClockTracker,
}

impl Source {
    pub fn apply(
        &mut self,
        run: &Run,
        id: CollectionId,
        mut change: Change,
        contents: &mut Contents,
    ) -> Result<()> {
        let place = || run.files.describe(change.origin);
        if let Some(warning) = change.admitted.clock().and_then(|clock| self.clocks.observe(clock))
        {
            run.remark(format_args!("warning: {}: {warning}", place()));
        }
        if run.model.by_publication {
            let published_at = change.admitted.published_at.or(self.clocks.latest());
            (change.admitted.own_clock, change.admitted.published_at) = (None, published_at);
        }
        if run.pipeline.readers(id, &run.selection).any(|(_, transform)| transform.reads_rows) {
            self.change_row(run, id, &change, contents).map_err(|error| error.at(place()))?;
        }
        contents.record(Entry {
            document: Rc::new(change.document),
            identity: Identity::Line(change.origin),
            line: Some(change.origin),
            arrival: change.arrival,
            clock: change.admitted.clock().or(self.clocks.latest()),
        });
        Ok(())
    }

    fn change_row(
        &mut self,
        run: &Run,
        id: CollectionId,
        change: &Change,
        contents: &mut Contents,
    ) -> Result<()> {
        let collection = run.collection(id);
        let key: Key = collection.key_of(&change.document).into();
        let live = match &change.admitted.effect {
            Effect::Append | Effect::Delete | Effect::Vacate => None,
            Effect::Upsert { moved_from } => {
                moved_from.iter().for_each(|former| self.remove(former, contents));
                if let Some(stored) = self.rows.get_mut(&key) {
                    collection.update_row(&mut stored.reduction, &change.document)?
                } else {
                    let reduction = Reduction::new(json::to_text(&change.document));
                    let published_at = change.admitted.published_at;
                    self.rows.insert(
                        key.clone(),
                        Stored { reduction, arrival: change.arrival.clone(), published_at },
                    );
                    Some(as_live_row(change.document.clone()))
                }
            }
        };
        let Some(live) = live else {
            self.remove(&key, contents);
            return Ok(());
        };
        let stored = &self.rows[&key];
        let clock = collection
            .clock_field(&live)
            .unwrap_or_default()
            .filter(|_| !run.model.by_publication)
            .or(stored.published_at);
        contents.rows.insert(
            key,
            Row { document: json::to_text(&live).into(), arrival: stored.arrival.clone(), clock },
        );
        Ok(())
    }

    fn remove(&mut self, key: &[u8], contents: &mut Contents) {
        self.rows.remove(key);
        contents.rows.remove(key);
    }
}
