//! The PostgreSQL capture: connects, finds where to go on from, and follows the stream.

use std::time::{Duration, Instant};

use flowc_runtime::error::{Error, Result, tell};
use flowc_runtime::input::live::{Capturer, Link};
use flowc_runtime::run::watch::{Attempt, Failure};
use flowc_runtime::semantics::clock::{self, Clock};
use flowc_runtime::spec::task::{self, CapturedTable};
use pgwire_replication::{Lsn, ReplicationClient};
use serde::Deserialize;
use serde_json::{Value, json};

use super::checkpoint::{Checkpoint, RECAPTURE, can_read_again};
use super::checks::{check, target};
use super::connection::Connection;
use super::slot::{self, durable_lsn};
use super::snapshot::create_slot;
use super::stream::Stream;
use super::{literal, publication, tables};
use crate::servers::{Login, wait};

pub struct Capture {
    name: String,
    login: Login,
    bindings: Vec<CapturedTable>,
    /// The checkpoint as of the last transaction sent, which may not be durable yet.
    checkpoint: Option<Checkpoint>,
    /// When the run first reached the log, and the position that it had.
    present: Option<(Clock, u64)>,
    /// How far this run has got with `--recapture`.
    recapture: Recapture,
}

/// `--recapture` keeps a slot that can be read, so that only real differences are counted and a
/// log misses nothing.
#[derive(Clone, Copy, PartialEq)]
enum Recapture {
    NotBegun,
    OnTheOldSlot,
    SlotIsStuck,
    OnANewSlot,
}

impl Capturer for Capture {
    fn follow(&mut self, link: &Link) -> Attempt<()> {
        wait(async {
            let connection = Connection::open(&self.login).await?;
            let mut client = self.open_stream(&connection, link).await?;
            let present =
                *self.present.get_or_insert((clock::wall(), slot::present(&connection).await?));
            link.mark_up();
            let Some(checkpoint) = &mut self.checkpoint else { return Ok(()) };
            let closed = async {
                while !link.is_closed() {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
            };
            let mut stream = Stream::new(&connection, &self.bindings, link, checkpoint, present);
            let followed = tokio::select! {
                outcome = stream.follow(&mut client) => outcome,
                () = closed => Ok(()),
            };
            stream.tidy();
            if link.is_closed() {
                acknowledge_last(&connection, &client, &checkpoint.slot, link).await;
            }
            client.abort();
            match followed {
                Err(Failure::Final(error))
                    if self.recapture == Recapture::OnTheOldSlot
                        && error.to_report().contains(RECAPTURE) =>
                {
                    self.recapture = Recapture::SlotIsStuck;
                    Err(Failure::Transient(error.to_string()))
                }
                other => other,
            }
        })
    }

    fn retire(&mut self, checkpoint: &Value) -> Attempt<String> {
        let name = checkpoint["slot"].as_str().unwrap_or_default();
        wait(async {
            Ok(match slot::remove(&Connection::open(&self.login).await?, name).await? {
                true => format!("dropped the slot `{name}`"),
                false => format!("the slot `{name}` was already gone"),
            })
        })
    }
}

/// Lets the server drop its log now, rather than when the next run starts.
async fn acknowledge_last(
    connection: &Connection,
    client: &ReplicationClient,
    slot: &str,
    link: &Link,
) {
    let (lsn, started) = (durable_lsn(link), Instant::now());
    client.update_applied_lsn(lsn);
    let is_behind = |confirmed: Option<Option<u64>>| {
        confirmed.flatten().is_some_and(|confirmed| confirmed < lsn.as_u64())
    };
    while started.elapsed() < Duration::from_secs(1)
        && slot::confirmed(connection, slot).await.is_ok_and(is_behind)
    {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

impl Capture {
    pub fn new(task: &task::Capture, login: Login) -> Result<Capture> {
        let is_valid = |slot: &String| {
            (1..64).contains(&slot.len())
                && slot.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
        };
        if let Some(slot) = login.overrides.slot.as_ref().filter(|slot| !is_valid(slot)) {
            return Err(Error::new(format!("`{slot}` cannot name a slot"))
                .hint("in flowc.toml, use up to 63 lower-case letters, digits and `_`"));
        }
        let with_forms = |binding: &CapturedTable| CapturedTable {
            forms: login.config.forms.clone(),
            ..binding.clone()
        };
        Ok(Capture {
            name: task.name.clone(),
            bindings: task.bindings.iter().map(with_forms).collect(),
            login,
            checkpoint: None,
            present: None,
            recapture: Recapture::NotBegun,
        })
    }

    /// Starts the stream at the checkpoint, after making the slot if there is none.
    async fn open_stream(
        &mut self,
        connection: &Connection,
        link: &Link,
    ) -> Attempt<ReplicationClient> {
        slot::check_server(connection).await?;
        publication::withdraw_harmful(connection, &publication::own_name(&self.name)).await?;
        if self.checkpoint.is_none() {
            self.checkpoint = Option::deserialize(link.durable())
                .map_err(|cause| Error::new(format!("its checkpoint cannot be read: {cause}")))?;
        }
        // A run that cannot start should leave the source as it found it.
        for (binding, table) in
            self.bindings.iter().zip(tables::bound(connection, &self.bindings, "").await?)
        {
            let seen = self
                .checkpoint
                .as_ref()
                .and_then(|checkpoint| checkpoint.seen.get(&binding.collection));
            check(link, self.login.user(), binding, &table, seen)?;
        }
        self.mend_gap(connection, link).await?;
        let checkpoint = match &mut self.checkpoint {
            Some(checkpoint) => checkpoint,
            none => none.insert(Checkpoint {
                slot: slot::claim_name(connection).await?,
                has_estuary_forms: true,
                ..Checkpoint::default()
            }),
        };
        self.bindings
            .iter_mut()
            .for_each(|binding| binding.forms.is_postgres_text = !checkpoint.has_estuary_forms);
        let is_bound = |collection: &String| {
            self.bindings.iter().any(|binding| binding.collection == *collection)
        };
        checkpoint.tables.retain(|collection, _| is_bound(collection));
        checkpoint.seen.retain(|collection, _| is_bound(collection));
        if checkpoint.lsn.is_none() {
            // A slot can only read a publication that is older than itself.
            if slot::confirmed(connection, &checkpoint.slot).await?.is_none() {
                checkpoint.publication =
                    publication::choose(connection, &self.name, &self.bindings).await?;
            }
            let tables = tables::bound(connection, &self.bindings, &checkpoint.publication).await?;
            publication::complete(connection, &checkpoint.publication, &tables).await?;
            link.remember(json!(checkpoint))?;
        }

        let failure = |error| self.login.stream_failure(&error);
        let (start, durable) =
            (checkpoint.lsn.map(Lsn::from_u64).unwrap_or_default(), durable_lsn(link));
        let acknowledged = if checkpoint.lsn.is_some() { durable } else { start };
        let names = (&*checkpoint.slot, &*checkpoint.publication);
        let mut client = self
            .login
            .replicate(names, |config| config.with_start_lsn(start).with_ack_lsn(acknowledged))
            .await?;
        if checkpoint.lsn.is_none() {
            checkpoint.lsn = Some(match slot::confirmed(connection, &checkpoint.slot).await? {
                None => {
                    let options = format!(
                        "{}LOGICAL pgoutput NOEXPORT_SNAPSHOT",
                        if link.is_lasting() { "" } else { "TEMPORARY " }
                    );
                    create_slot(&mut client, &self.login, &checkpoint.slot, &options).await?.0
                }
                // A run was killed just after it asked for the slot.
                Some(made) => {
                    made.ok_or_else(|| Failure::Transient("the slot is still being made".into()))?
                }
            });
            link.remember(json!(checkpoint))?;
            if link.is_lasting() {
                tell(format_args!(
                    "note: capture `{}` has a slot, for which PostgreSQL keeps its log; once this \
                     state is no longer used, run `flowc state retire` or SELECT pg_drop_replication_slot({})",
                    self.name,
                    literal(&checkpoint.slot)
                ));
            }
        }
        client.start().await.map_err(failure)?;
        client.wait_started().await.map_err(failure)?;
        Ok(client)
    }

    /// If changes have been missed, fails, or else leaves a checkpoint that has every table read again.
    async fn mend_gap(&mut self, connection: &Connection, link: &Link) -> Attempt<()> {
        let is_beginning = link.may_recapture() && self.recapture == Recapture::NotBegun;
        let Some(checkpoint) = &mut self.checkpoint else { return Ok(()) };
        let gap = match link.is_lasting() {
            false => checkpoint.lsn.map(|_| "ended with its connection"),
            true if self.recapture == Recapture::SlotIsStuck => Some("cannot be read on"),
            true if is_beginning
                && !publication::serves(connection, &self.bindings, &checkpoint.publication)
                    .await? =>
            {
                Some("reads a publication that leaves out changes")
            }
            true => slot::gap(connection, checkpoint).await?,
        };
        if is_beginning {
            self.recapture = Recapture::OnTheOldSlot;
            checkpoint.tables.values_mut().for_each(String::clear);
        }
        let Some(gap) = gap else { return Ok(()) };
        let lost = format!("the slot `{}` {gap}, so changes may have been missed", checkpoint.slot);
        let can_mend =
            self.bindings.iter().all(|binding| can_read_again(binding, target(link, binding)));
        match (link.is_lasting(), link.may_recapture()) {
            (true, false) => return Err(Error::new(lost).hint(RECAPTURE).into()),
            (false, false) if !can_mend => {
                return Err(Error::new(lost).hint("give --state, so that the slot lasts").into());
            }
            _ => tell(format_args!(
                "warning: capture `{}`: {lost}; reading the tables again",
                self.name
            )),
        }
        if link.is_lasting() {
            // Should the slot still be in use, the next attempt has to drop it too.
            self.recapture = Recapture::SlotIsStuck;
            slot::remove(connection, &checkpoint.slot).await?;
        } else {
            checkpoint.slot = slot::fresh_name();
        }
        checkpoint.lsn = None;
        self.recapture = Recapture::OnANewSlot;
        checkpoint.seen.values_mut().for_each(|seen| seen.coverage = None);
        checkpoint.tables.values_mut().for_each(String::clear);
        Ok(link.remember(json!(checkpoint))?)
    }
}
