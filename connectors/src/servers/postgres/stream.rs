//! Follows pgoutput's messages, and puts each snapshot at its place among them.
//!
//! The stream alone cannot keep a collection equal to its table. So the system catalog is reviewed
//! every few seconds, and a table is read again whenever it may have changed in some other way.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use flowc_runtime::error::{Error, Result};
use flowc_runtime::input::live::{Link, Transaction};
use flowc_runtime::run::watch::{Attempt, Failure};
use flowc_runtime::semantics::clock::{self, Clock};
use flowc_runtime::spec::Kind;
use flowc_runtime::spec::task::CapturedTable;
use pg_walstream::{LogicalReplicationMessage as Message, LogicalReplicationParser};
use pgwire_replication::{ReplicationClient, ReplicationEvent as Event};
use serde_json::json;

use super::changes::{Described, Route};
use super::checkpoint::{Checkpoint, Continuity, Seen, can_read_again, version};
use super::checks::{check, target};
use super::connection::Connection;
use super::documents::Position;
use super::netting::Netting;
use super::publication;
use super::slot::{self, durable_lsn};
use super::snapshot::{self, Reading, Snapshot};
use super::tables::{self, SourceTable};
use super::types::Types;
use crate::servers::within;

/// How often the tables' definitions are looked at, which also shows that the server is there.
const REVIEW: Duration = Duration::from_secs(2);
const REVIEW_TIME: Duration = Duration::from_secs(60);
/// How often a position that only other tables have moved is stored, so that the log can be dropped.
const IDLE: Duration = Duration::from_secs(1);
const WAKE: Duration = Duration::from_millis(100);
/// Microseconds from 1970 to 2000, where PostgreSQL's times start.
const EPOCH: i64 = 946_684_800_000_000;

/// The upstream transaction that the stream is in.
struct Open {
    documents: Transaction,
    position: Position,
    time: Clock,
    /// By binding, the changes that are written only as it ends.
    nettings: BTreeMap<usize, Netting>,
}

pub struct Stream<'s> {
    connection: &'s Connection,
    bindings: &'s [CapturedTable],
    link: &'s Link,
    checkpoint: &'s mut Checkpoint,
    /// The position to catch up with, until that has been done.
    present: Option<u64>,
    /// The time just before the server was asked for that position.
    present_at: Clock,
    parser: LogicalReplicationParser,
    types: Types,
    /// The table of each binding, as the system catalog last had it.
    tables: Vec<SourceTable>,
    relations: BTreeMap<u32, Described>,
    /// The routes of each relation, by its oid. They are worked out again whenever a relation or a
    /// table has changed.
    routes: BTreeMap<u32, Vec<Route>>,
    open: Option<Open>,
    /// A snapshot that waits for the stream to reach its position. Until then, changes to a table
    /// that has never been read are left out.
    snapshot: Option<Snapshot>,
    /// Whether pieces of a snapshot may be on disk.
    may_have_saved: bool,
    /// The bindings whose changes are left out until their tables have been read again.
    suspended: BTreeSet<usize>,
    /// When the tables' definitions were last reviewed. `None` if a review is due at once.
    reviewed: Option<Instant>,
    /// The last position that was sent, and when.
    sent: (Option<u64>, Instant),
}

fn missed_changes(message: String) -> Error {
    Error::new(message).hint(
        "its table cannot be read again to mend that; \
         to go on with what the stream has, run once with --recapture",
    )
}

impl<'s> Stream<'s> {
    pub fn new(
        connection: &'s Connection,
        bindings: &'s [CapturedTable],
        link: &'s Link,
        checkpoint: &'s mut Checkpoint,
        (present_at, present): (Clock, u64),
    ) -> Self {
        Stream {
            connection,
            bindings,
            link,
            sent: (checkpoint.lsn, Instant::now()),
            checkpoint,
            present: Some(present),
            present_at,
            parser: LogicalReplicationParser::with_protocol_version(1),
            types: Types::default(),
            tables: Vec::new(),
            relations: BTreeMap::new(),
            routes: BTreeMap::new(),
            open: None,
            snapshot: None,
            may_have_saved: true,
            suspended: BTreeSet::new(),
            reviewed: None,
        }
    }

    /// Ends only with a failure.
    pub async fn follow(&mut self, client: &mut ReplicationClient) -> Attempt<()> {
        let mut acknowledged = Instant::now();
        loop {
            if acknowledged.elapsed() >= WAKE {
                client.update_applied_lsn(durable_lsn(self.link));
                acknowledged = Instant::now();
                self.tidy();
            }
            if self.open.is_none() {
                self.between_transactions().await?;
            }
            if self.present.is_none() && self.link.is_once() {
                return std::future::pending().await;
            }
            let Ok(event) = tokio::time::timeout(WAKE, client.recv()).await else { continue };
            let event = event.map_err(|error| self.connection.login.stream_failure(&error))?;
            self.take(
                event.ok_or_else(|| Failure::Transient("the server ended the stream".into()))?,
            )
            .await?;
        }
    }

    /// Removes the saved pieces of snapshots, once the state itself has their rows.
    pub fn tidy(&mut self) {
        let is_stored = || self.link.durable()["tables"] == json!(self.checkpoint.tables);
        if self.may_have_saved && self.snapshot.is_none() && self.has_reviewed() && is_stored() {
            drop(std::fs::remove_dir_all(self.link.own_folder()));
            self.may_have_saved = false;
        }
    }

    /// Whether every table has been read, as far as is known.
    fn has_reviewed(&self) -> bool {
        let is_read = |binding: &CapturedTable| {
            self.checkpoint
                .tables
                .get(&binding.collection)
                .is_some_and(|version| !version.is_empty())
        };
        self.reviewed.is_some() && self.bindings.iter().all(is_read)
    }

    async fn between_transactions(&mut self) -> Attempt<()> {
        if self.present.is_none() && self.link.asked_at() > self.present_at {
            (self.present_at, self.reviewed) = (clock::wall(), None);
            self.present = Some(within(REVIEW_TIME, slot::present(self.connection)).await?);
        }
        if self.snapshot.is_none() && self.reviewed.is_none_or(|last| last.elapsed() >= REVIEW) {
            self.review().await?;
        }
        let lsn = self.checkpoint.lsn.unwrap_or(0);
        self.reach(lsn)?;
        let is_settled = self.snapshot.is_none() && self.reviewed.is_some();
        if self.present.take_if(|present| *present <= lsn && is_settled).is_some() {
            self.link.caught_up(json!(self.checkpoint), self.present_at)?;
        } else if self.sent.0 != self.checkpoint.lsn && self.sent.1.elapsed() >= IDLE {
            self.link.advance(json!(self.checkpoint))?;
        } else {
            return Ok(());
        }
        self.sent = (self.checkpoint.lsn, Instant::now());
        Ok(())
    }

    /// Looks at the tables again, and fails if one can no longer be followed.
    async fn inspect(&mut self) -> Attempt<()> {
        let (connection, name) = (self.connection, &self.checkpoint.publication);
        let tables = within(REVIEW_TIME, tables::bound(connection, self.bindings, name)).await?;
        if tables != self.tables {
            (self.tables, self.routes) = (tables, BTreeMap::new());
        }
        for (binding, table) in self.bindings.iter().zip(&self.tables) {
            check(
                self.link,
                connection.login.user(),
                binding,
                table,
                self.checkpoint.seen.get(&binding.collection),
            )?;
        }
        Ok(())
    }

    /// Takes a snapshot of the tables that are new, or may have changed without the stream saying so.
    async fn review(&mut self) -> Attempt<()> {
        let name = self.checkpoint.publication.clone();
        within(REVIEW_TIME, publication::withdraw_harmful(self.connection, &name)).await?;
        self.inspect().await?;
        if publication::complete(self.connection, &name, &self.tables).await? {
            self.inspect().await?;
        }
        let readings =
            (0..self.bindings.len()).filter_map(|binding| self.reading_for(binding).transpose());
        let readings = readings.collect::<Result<Vec<_>>>()?;
        if !readings.is_empty() {
            self.may_have_saved = true;
            self.snapshot =
                Some(snapshot::take(&self.connection.login, &name, &readings, self.link).await?);
        }
        self.reviewed = Some(Instant::now());
        Ok(())
    }

    /// What has to be read of a binding's table. If that is nothing, the checkpoint takes the table as it is.
    fn reading_for(&mut self, binding: usize) -> Result<Option<Reading>> {
        let (binding, table) = (&self.bindings[binding], &self.tables[binding]);
        let (collection, target) = (&binding.collection, target(self.link, binding));
        let reading = |partitions| {
            Ok(Some(Reading { binding: binding.clone(), table: table.clone(), partitions }))
        };
        let version = version(binding, target, table);
        let Some(known) = self.checkpoint.tables.get_mut(collection) else { return reading(None) };
        if can_read_again(binding, target) {
            if *known != version {
                // Should the run end first, the table must still be read, whatever it then looks like.
                known.clear();
                return reading(None);
            }
        } else {
            match self
                .checkpoint
                .seen
                .get(collection)
                .map_or(Continuity::Unbroken, |seen| seen.continuity(table))
            {
                Continuity::Unbroken => {}
                Continuity::NewPartitions(oids) if !binding.skips_snapshot => {
                    return reading(Some(oids));
                }
                _ => {
                    let message = format!(
                        "{} has not been in the publication all along, so `{collection}` may have missed changes",
                        table.path()
                    );
                    // `--recapture` empties the version, and so accepts one gap.
                    if !known.is_empty() {
                        return Err(missed_changes(message));
                    }
                    self.link.warnings().add(message);
                }
            }
            *known = version;
        }
        self.checkpoint.seen.insert(collection.clone(), Seen::of(binding, table));
        Ok(None)
    }

    /// Sends the snapshot, if no transaction before `lsn` is still to come and it is not beyond that.
    fn reach(&mut self, lsn: u64) -> Result<()> {
        let Some(snapshot) = self.snapshot.take_if(|snapshot| snapshot.lsn <= lsn) else {
            return Ok(());
        };
        for (collection, version, seen) in snapshot.tables {
            self.suspended.retain(|binding| self.bindings[*binding].collection != collection);
            self.checkpoint.tables.insert(collection.clone(), version);
            self.checkpoint.seen.insert(collection, seen);
        }
        self.routes.clear();
        self.checkpoint.lsn = self.checkpoint.lsn.max(Some(snapshot.lsn));
        self.send(snapshot.rows, snapshot.time)
    }

    fn send(&mut self, transaction: Transaction, time: Clock) -> Result<()> {
        self.sent = (self.checkpoint.lsn, Instant::now());
        self.link.send(transaction, time, json!(self.checkpoint))
    }

    async fn take(&mut self, event: Event) -> Attempt<()> {
        match event {
            Event::KeepAlive { wal_end, .. } if self.open.is_none() => {
                self.checkpoint.lsn = self.checkpoint.lsn.max(Some(wal_end.as_u64()))
            }
            Event::Begin { final_lsn, xid, commit_time_micros } => {
                self.reach(final_lsn.as_u64())?;
                let (micros, commit) =
                    (commit_time_micros + EPOCH, final_lsn.as_u64().cast_signed());
                self.open = Some(Open {
                    documents: self.link.begin(),
                    position: Position {
                        loc: [commit, 0, commit],
                        transaction: Some((micros / 1000, xid)),
                    },
                    time: micros * 10,
                    nettings: BTreeMap::new(),
                });
            }
            Event::Commit { end_lsn, .. } => {
                let Some(mut open) = self.open.take() else { return Ok(()) };
                for (binding, netting) in std::mem::take(&mut open.nettings) {
                    if !self.is_to_be_read_again(binding) {
                        netting.check(&self.bindings[binding].collection)?;
                    }
                    netting.write(&mut open.documents, &mut open.position)?;
                }
                self.checkpoint.lsn = self.checkpoint.lsn.max(Some(end_lsn.as_u64()));
                if !open.documents.is_empty() {
                    self.send(open.documents, open.time)?;
                }
            }
            Event::XLogData { data, .. } => {
                let parsed = self.parser.parse_wal_message_bytes(data);
                match parsed
                    .map_err(|cause| Error::new(format!("cannot read the stream: {cause}")))?
                    .message
                {
                    Message::Relation {
                        relation_id,
                        namespace,
                        relation_name,
                        replica_identity,
                        columns,
                    } => {
                        let (schema, name) = (namespace.to_string(), relation_name.to_string());
                        self.describe(
                            relation_id,
                            Described { schema, name, is_full: replica_identity == b'f', columns },
                        )
                        .await?
                    }
                    change => self.change(&change)?,
                }
            }
            _ => {}
        }
        Ok(())
    }

    async fn describe(&mut self, oid: u32, relation: Described) -> Attempt<()> {
        if relation.columns.iter().any(|column| !self.types.knows(column.type_id)) {
            self.types = Types::load(self.connection).await?;
        }
        self.relations.insert(oid, relation);
        self.routes.remove(&oid);
        // If the column is gone for good, the run stops before it publishes anything without it.
        if self.routes_of(oid).iter().any(|route| route.lacks.is_some()) {
            self.inspect().await?;
        }
        Ok(())
    }

    /// A table is known by its oid, whatever it is called. But one that is not read again also goes
    /// on in a new table of its name.
    fn routes_of(&self, oid: u32) -> Vec<Route> {
        let Some(relation) = self.relations.get(&oid) else { return Vec::new() };
        let route = |(index, (binding, table)): (usize, (&CapturedTable, &SourceTable))| {
            let seen = self.checkpoint.seen.get(&binding.collection);
            let is_namesake =
                (&binding.schema, &binding.name) == (&relation.schema, &relation.name);
            let goes_by_name =
                seen.is_none() || !can_read_again(binding, target(self.link, binding));
            let is_its = seen.is_some_and(|seen| seen.has(oid)) || goes_by_name && is_namesake;
            (is_its && self.checkpoint.tables.contains_key(&binding.collection)).then(|| {
                Route::new(self.link, &self.types, (index, binding), (table, seen), (oid, relation))
            })
        };
        self.bindings.iter().zip(&self.tables).enumerate().filter_map(route).collect()
    }

    fn is_to_be_read_again(&self, binding: usize) -> bool {
        let binding = &self.bindings[binding];
        self.checkpoint.tables.get(&binding.collection).is_some_and(String::is_empty)
            && can_read_again(binding, target(self.link, binding))
    }

    /// Leaves out a binding's changes from here on, and has its table read again.
    fn suspend(&mut self, binding: usize) {
        self.checkpoint.tables.insert(self.bindings[binding].collection.clone(), String::new());
        self.suspended.insert(binding);
        self.reviewed = None;
    }

    fn change(&mut self, message: &Message) -> Result<()> {
        let oids = match message {
            Message::Insert { relation_id, .. }
            | Message::Update { relation_id, .. }
            | Message::Delete { relation_id, .. } => std::slice::from_ref(relation_id),
            Message::Truncate { relation_ids, .. } => relation_ids,
            _ => return Ok(()),
        };
        let Some(mut open) = self.open.take() else { return Ok(()) };
        // Rows of one `COPY` share a place in the log, so they are counted instead.
        open.position.loc[1] += 1;
        for &oid in oids {
            let mut routes = self.routes.remove(&oid).unwrap_or_else(|| self.routes_of(oid));
            for route in &mut routes {
                if !self.suspended.contains(&route.binding)
                    && !self.apply(oid, route, message, &mut open)?
                {
                    self.suspend(route.binding);
                }
            }
            self.routes.insert(oid, routes);
        }
        self.open = Some(open);
        Ok(())
    }

    /// Adds a change of relation `oid` to `open`. Gives false if only reading the table again can show it.
    fn apply(
        &self,
        oid: u32,
        route: &mut Route,
        message: &Message,
        open: &mut Open,
    ) -> Result<bool> {
        let binding = &self.bindings[route.binding];
        let target = target(self.link, binding);
        let (can_mend, is_to_be_read) =
            (can_read_again(binding, target), self.is_to_be_read_again(route.binding));
        let cannot_show = |cause: String| match can_mend {
            false if self.link.may_recapture() => Ok(false),
            false => Err(missed_changes(format!(
                "`{}` cannot take a change: {cause}",
                binding.collection
            ))),
            true => Ok(true),
        };
        if let Some(field) = &route.lacks
            && cannot_show(format!("it was made while the table lacked `{field}`"))?
        {
            return Ok(false);
        }

        let Some(change) = route.change(message) else {
            let is_whole = self
                .checkpoint
                .seen
                .get(&binding.collection)
                .is_none_or(|seen| seen.oid == oid || !seen.has(oid));
            if !is_whole {
                return Ok(
                    target.kind == Kind::Log || !cannot_show("it empties one partition".into())?
                );
            }
            open.nettings.remove(&route.binding);
            route.documents.begin_table(&mut open.documents)?;
            return route.documents.end_table(&mut open.documents, open.position).map(|()| true);
        };
        // The row may well be valid again by the time that it is read.
        if is_to_be_read && !route.is_valid(target, &change, open.position) {
            return Ok(false);
        }
        route.documents.checks_new_keys = route.may_repeat_keys && !is_to_be_read;
        // Rows can only be compared while they have the same columns.
        let is_outdated = |netting: &Netting| {
            !route.is_netted || !netting.documents.fields().eq(route.documents.fields())
        };
        if open.nettings.get(&route.binding).is_some_and(is_outdated)
            && let Some(netting) = open.nettings.remove(&route.binding)
        {
            netting.write(&mut open.documents, &mut open.position)?;
        }
        match route.is_netted {
            true => change.add_to(
                open.nettings
                    .entry(route.binding)
                    .or_insert_with(|| Netting::new(route.documents.clone())),
            ),
            false => route.write(&change, &mut open.documents, open.position)?,
        }
        Ok(true)
    }
}
