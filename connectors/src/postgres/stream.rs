//! Follows pgoutput's messages, and puts each snapshot at its place among them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use flowc_runtime::clock::Clock;
use flowc_runtime::error::{Error, Result, tell};
use flowc_runtime::live::{Link, Transaction};
use flowc_runtime::spec::task::CapturedTable;
use flowc_runtime::spec::{Collection, Kind};
use flowc_runtime::watch::{Attempt, Failure};
use pg_walstream::{
    ColumnInfo, LogicalReplicationMessage as Message, LogicalReplicationParser, TupleData,
};
use pgwire_replication::{ReplicationClient, ReplicationEvent as Event};
use serde_json::json;

use super::connection::Connection;
use super::documents::{Cell, Documents, Position};
use super::slot::{Checkpoint, durable_lsn};
use super::snapshot::{self, Snapshot};
use super::tables::{self, SourceTable};
use super::types::Types;
use crate::{Login, within};

/// How often the tables' definitions are looked at, which also shows that the server is there.
const REVIEW: Duration = Duration::from_secs(2);
const REVIEW_TIME: Duration = Duration::from_secs(60);
/// How often a position that only other tables have moved is stored, so that the log can be dropped.
const IDLE: Duration = Duration::from_secs(1);
const WAKE: Duration = Duration::from_millis(100);
/// Microseconds from 1970 to 2000, where PostgreSQL's times start.
const EPOCH: i64 = 946_684_800_000_000;

/// A table as the stream last described it.
struct Relation {
    binding: usize,
    in_identity: Vec<bool>,
    documents: Documents,
}

pub struct Stream<'s> {
    connection: &'s Connection,
    bindings: &'s [CapturedTable],
    link: &'s Link,
    checkpoint: &'s mut Checkpoint,
    /// The position to catch up with, until that has been done.
    present: Option<u64>,
    parser: LogicalReplicationParser,
    types: Types,
    relations: BTreeMap<u32, Relation>,
    open: Option<(Transaction, Position, Clock)>,
    /// Waits for the stream to reach it. Changes to a table that has never been read are left out until then.
    snapshot: Option<Snapshot>,
    reviewed: Option<Instant>,
    /// The last position that was sent, and when.
    sent: (Option<u64>, Instant),
}

fn target<'l>(link: &'l Link, binding: &CapturedTable) -> &'l Collection {
    let mut collections = link.pipeline().collections.iter();
    collections
        .find(|collection| collection.name == binding.collection)
        .expect("a capture that can run has its targets")
}

pub fn check(
    bindings: &[CapturedTable],
    tables: &[SourceTable],
    link: &Link,
    login: &Login,
) -> Result<()> {
    bindings
        .iter()
        .zip(tables)
        .try_for_each(|(binding, table)| table.check(target(link, binding), login.user()))
}

/// `kept` says which columns are real. An old key has NULL for the others.
fn cells<'t>(tuple: &'t TupleData, kept: Option<&[bool]>) -> Vec<Cell<'t>> {
    let cell = |(index, column): (usize, &'t pg_walstream::ColumnData)| match column.data_type {
        _ if kept.is_some_and(|kept| !kept[index]) => Cell::Absent,
        b'u' => Cell::Absent,
        b'n' => Cell::Null,
        _ => Cell::Text(String::from_utf8_lossy(column.as_bytes())),
    };
    tuple.columns.iter().enumerate().map(cell).collect()
}

impl<'s> Stream<'s> {
    pub fn new(
        connection: &'s Connection,
        bindings: &'s [CapturedTable],
        link: &'s Link,
        checkpoint: &'s mut Checkpoint,
        present: u64,
    ) -> Self {
        Stream {
            connection,
            bindings,
            link,
            sent: (checkpoint.lsn, Instant::now()),
            checkpoint,
            present: Some(present),
            parser: LogicalReplicationParser::with_protocol_version(1),
            types: Types::default(),
            relations: BTreeMap::new(),
            open: None,
            snapshot: None,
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
            }
            if self.open.is_none() {
                self.between_transactions().await?;
            }
            if self.present.is_none() && self.link.is_once() {
                return std::future::pending().await;
            }
            let Ok(event) = tokio::time::timeout(WAKE, client.recv()).await else { continue };
            let event = event.map_err(|error| self.connection.login.stream_failure(&error))?;
            self.take(event.ok_or_else(|| Failure::Passing("the server ended the stream".into()))?)
                .await?;
        }
    }

    async fn between_transactions(&mut self) -> Attempt<()> {
        if self.snapshot.is_none() && self.reviewed.is_none_or(|last| last.elapsed() >= REVIEW) {
            self.review().await?;
        }
        let lsn = self.checkpoint.lsn.unwrap_or(0);
        self.reach(lsn)?;
        if self.present.take_if(|present| *present <= lsn && self.snapshot.is_none()).is_some() {
            self.link.caught_up(json!(self.checkpoint))?;
        } else if self.sent.0 != self.checkpoint.lsn && self.sent.1.elapsed() >= IDLE {
            self.link.advance(json!(self.checkpoint))?;
        } else {
            return Ok(());
        }
        self.sent = (self.checkpoint.lsn, Instant::now());
        Ok(())
    }

    /// Takes a snapshot of the tables that are new, or may have changed without the stream saying so.
    async fn review(&mut self) -> Attempt<()> {
        let (login, tables) = (
            &self.connection.login,
            within(REVIEW_TIME, tables::bound(self.connection, self.bindings)).await?,
        );
        check(self.bindings, &tables, self.link, login)?;
        let mut stale = Vec::new();
        for (binding, table) in self.bindings.iter().zip(&tables) {
            let (version, target) = (snapshot::version(binding, table), target(self.link, binding));
            match self.checkpoint.tables.get_mut(&binding.collection) {
                Some(known) if *known == version => {}
                // A second reading would be a second copy of each fact.
                Some(known) if target.kind == Kind::Log || binding.skips_snapshot => {
                    *known = version
                }
                _ => stale.push(binding.clone()),
            }
            let declares = |name: &&String| !target.read_schema.child_nodes(&[0], name).is_empty();
            for name in table.generated.iter().filter(|_| self.reviewed.is_none()).filter(declares)
            {
                tell(format_args!(
                    "warning: `{name}` of {} is a generated column, which cannot be captured",
                    table.path()
                ));
            }
        }
        if !stale.is_empty() || self.reviewed.is_none() {
            self.checkpoint.publish(self.connection, &tables).await?;
        }
        if !stale.is_empty() {
            self.snapshot = Some(snapshot::take(login, &stale, self.link).await?);
        }
        self.reviewed = Some(Instant::now());
        Ok(())
    }

    /// Sends the snapshot, if no transaction before `lsn` is still to come and it is not beyond that.
    fn reach(&mut self, lsn: u64) -> Result<()> {
        let Some(snapshot) = self.snapshot.take_if(|snapshot| snapshot.lsn <= lsn) else {
            return Ok(());
        };
        self.checkpoint.tables.extend(snapshot.tables);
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
                self.open = Some((
                    self.link.begin(),
                    Position { loc: [commit, 0, commit], transaction: Some((micros / 1000, xid)) },
                    micros * 10,
                ));
            }
            Event::Commit { end_lsn, .. } => {
                self.checkpoint.lsn = self.checkpoint.lsn.max(Some(end_lsn.as_u64()));
                if let Some((transaction, _, time)) =
                    self.open.take().filter(|(transaction, ..)| !transaction.is_empty())
                {
                    self.send(transaction, time)?;
                }
            }
            Event::XLogData { data, .. } => {
                let parsed = self.parser.parse_wal_message_bytes(data);
                match parsed
                    .map_err(|cause| Error::new(format!("cannot read the stream: {cause}")))?
                    .message
                {
                    Message::Relation {
                        relation_id, namespace, relation_name, columns, ..
                    } => self.describe(relation_id, &namespace, &relation_name, &columns).await?,
                    change => self.change(&change)?,
                }
            }
            _ => {}
        }
        Ok(())
    }

    async fn describe(
        &mut self,
        id: u32,
        schema: &str,
        name: &str,
        columns: &[ColumnInfo],
    ) -> Attempt<()> {
        self.relations.remove(&id);
        let Some(binding) = self
            .bindings
            .iter()
            .position(|binding| (&*binding.schema, &*binding.name) == (schema, name))
        else {
            return Ok(());
        };
        if columns.iter().any(|column| !self.types.knows(column.type_id)) {
            self.types = Types::load(self.connection).await?;
        }
        let kinds =
            columns.iter().map(|column| (column.name.to_string(), self.types.kind(column.type_id)));
        let documents = Documents::new(self.link.pipeline(), &self.bindings[binding], kinds);
        self.relations.insert(
            id,
            Relation {
                binding,
                in_identity: columns.iter().map(ColumnInfo::is_key).collect(),
                documents,
            },
        );
        Ok(())
    }

    fn change(&mut self, message: &Message) -> Result<()> {
        let Some((to, position, _)) = &mut self.open else { return Ok(()) };
        let ids = match message {
            Message::Insert { relation_id, .. }
            | Message::Update { relation_id, .. }
            | Message::Delete { relation_id, .. } => std::slice::from_ref(relation_id),
            Message::Truncate { relation_ids, .. } => relation_ids,
            _ => return Ok(()),
        };
        // Rows of one `COPY` share a place in the log, so they are counted instead.
        position.loc[1] += 1;
        for id in ids {
            let relation = self.relations.get_mut(id).filter(|relation| {
                self.checkpoint.tables.contains_key(&self.bindings[relation.binding].collection)
            });
            let Some(Relation { in_identity, documents, .. }) = relation else { continue };
            match message {
                Message::Insert { tuple, .. } => {
                    documents.insert(to, &cells(tuple, None), *position)?
                }
                Message::Delete { old_tuple, key_type, .. } => documents.delete(
                    to,
                    &cells(old_tuple, (*key_type == 'K').then_some(in_identity)),
                    *position,
                )?,
                Message::Update { old_tuple, new_tuple, key_type, .. } => {
                    let is_whole = *key_type == Some('O');
                    let old = old_tuple
                        .as_ref()
                        .map(|old| cells(old, (!is_whole).then_some(in_identity)));
                    documents.update(
                        to,
                        old.as_deref(),
                        is_whole,
                        cells(new_tuple, None),
                        *position,
                    )?;
                }
                _ => documents.begin_table(to).and_then(|()| documents.end_table(to, *position))?,
            }
        }
        Ok(())
    }
}
