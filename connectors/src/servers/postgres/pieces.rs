//! Reads a table in pieces, which are ranges of its key, on several connections at once.
//!
//! Each piece is also saved. An attempt that follows a crash or a lost connection has a later
//! snapshot, and fetches only the rows that have been written since. Any other row that it sees is
//! the very version that was saved, at the same place in the table. So the result is exactly the
//! table as of the later snapshot.

use std::borrow::Cow;
use std::io::{self, BufRead};
use std::sync::mpsc;

use flowc_runtime::error::{Error, Result, counted, tell};
use flowc_runtime::input::live::{Link, Transaction};
use flowc_runtime::json::text::lossy;
use flowc_runtime::run::watch::Attempt;
use futures_util::TryStreamExt;
use xxhash_rust::xxh3::xxh3_128;

use super::connection::Connection;
use super::documents::{Cell, Documents, Position};
use super::saved::{Bounds, Saved, SavedPiece, Saving};
use super::snapshot::{Reading, whole};
use super::types::Types;
use super::{literal, quote};
use crate::servers::wait;

/// As Estuary's `backfill_chunk_size`.
const ROWS_IN_PIECE: u64 = 50_000;
/// The bounds are taken from a sample of so many pages, or of a hundredth if that is more.
const SAMPLED_PAGES: f64 = 200.0;
/// After so many transactions, their 32-bit numbers may no longer say which came first.
const MOST_TRANSACTIONS: u64 = 1 << 30;
/// Marks a row that the server has sent whole, because it is newer than the saved piece.
const NEW: u8 = b'+';

pub struct Pieces {
    /// What the table is cut by, and the first key of each piece but the first.
    key: String,
    bounds: Bounds,
    /// Every transaction before this one has ended, as the snapshot sees it.
    horizon: u64,
    saved: Option<Saved>,
}

pub struct Reader<'r> {
    pub pieces: Pieces,
    pub reading: &'r Reading,
    pub types: &'r Types,
    pub link: &'r Link,
    pub lsn: u64,
}

/// The documents of one piece, as they are made.
struct Piece {
    documents: Documents,
    transaction: Transaction,
    position: Position,
    saving: Option<Saving>,
    rows: u64,
    /// How many of them did not have to be fetched.
    reused: u64,
}

fn cannot_save(cause: io::Error) -> Error {
    Error::io("keep a snapshot on disk", &cause)
        .hint("make room beside the state, and run the same command again")
}

impl Pieces {
    /// Plans the pieces of a table. Saved pieces are reused only for the same `server` and the same
    /// `version` of the table.
    pub async fn plan(
        connection: &Connection,
        Reading { binding, table, partitions }: &Reading,
        (server, version): (&str, &str),
        link: &Link,
    ) -> Attempt<Pieces> {
        let oids = Vec::from_iter(table.leaves().map(|leaf| leaf.oid));
        let facts = format!(
            "SELECT txid_snapshot_xmin(txid_current_snapshot()), current_setting('server_version_num'), \
             sum(pg_relation_size(oid)) / current_setting('block_size')::int FROM unnest(ARRAY{oids:?}::oid[]) AS oid"
        );
        let facts = connection.query(&facts).await?.concat();
        let [horizon, release, pages] = [0, 1, 2].map(|column| {
            facts[column]
                .split('.')
                .next()
                .and_then(|number| number.parse::<u64>().ok())
                .unwrap_or(0)
        });
        let key = match table.primary_key() {
            [] => vec!["t.ctid".into()],
            names => Vec::from_iter(names.iter().map(|name| format!("t.{}", quote(name)))),
        };

        let name =
            format!("{server} {} {} {version} {partitions:?}", binding.collection, table.oid);
        let folder = link.own_folder().join(format!("{:032x}", xxh3_128(name.as_bytes())));
        // What is to be redacted is never stored as it came.
        let (saved, bounds) = binding.redaction.is_none().then(|| Saved::open(folder)).unzip();
        let mut pieces = Pieces { key: key.join(", "), bounds: Bounds::new(), horizon, saved };
        if let Some(bounds) = bounds.flatten() {
            return Ok(Pieces { bounds, ..pieces });
        }
        // Before version 14, each range of places would take a scan of the whole table.
        if release >= 140_000 || !table.primary_key().is_empty() {
            let share = (SAMPLED_PAGES / pages.max(1) as f64).clamp(0.01, 1.0);
            let step = (connection.login.config.rows_in_piece.unwrap_or(ROWS_IN_PIECE) as f64
                * share)
                .ceil();
            let names =
                Vec::from_iter((0..key.len()).map(|number| format!("k{number}"))).join(", ");
            let sample = format!(
                "SELECT {key}, row_number() OVER (ORDER BY {key}) FROM {} AS t TABLESAMPLE SYSTEM ({})",
                whole(table),
                100.0 * share,
                key = pieces.key
            );
            let sql = format!(
                "SELECT {names} FROM ({sample}) AS s ({names}, n) WHERE n % {step} = 0 ORDER BY n"
            );
            pieces.bounds = connection.query(&sql).await?;
        }
        pieces
            .saved
            .iter()
            .try_for_each(|saved| saved.begin(&pieces.bounds))
            .map_err(cannot_save)?;
        Ok(pieces)
    }

    pub fn count(&self) -> usize {
        self.bounds.len() + 1
    }
}

/// A cell as `COPY` writes it.
fn cell(text: &str) -> Cell<'_> {
    if !text.contains('\\') {
        return Cell::Text(text.into());
    } else if text == "\\N" {
        return Cell::Null;
    }
    let mut characters = text.chars();
    let unescaped = std::iter::from_fn(|| match characters.next()? {
        '\\' => characters.next().map(|escaped| match escaped {
            'b' => '\u{8}',
            'f' => '\u{c}',
            'n' => '\n',
            'r' => '\r',
            't' => '\t',
            'v' => '\u{b}',
            itself => itself,
        }),
        plain => Some(plain),
    });
    Cell::Text(Cow::Owned(unescaped.collect()))
}

/// The first cell of a row, which says where in the table it is stored.
fn place_of(row: &[u8]) -> &[u8] {
    &row[..memchr::memchr2(b'\t', b'\n', row).unwrap_or(row.len())]
}

impl Piece {
    /// Takes a `row` as `COPY` writes it.
    fn add(&mut self, row: &[u8]) -> Result<()> {
        self.saving.iter_mut().try_for_each(|saving| saving.add(row)).map_err(cannot_save)?;
        let text = lossy(row.strip_suffix(b"\n").unwrap_or(row));
        let texts = Vec::from_iter(text.split('\t').skip(1));
        let cells =
            self.documents.row(|index| texts.get(index).map_or(Cell::Null, |text| cell(text)));
        self.documents.insert(&mut self.transaction, &cells, self.position)?;
        (self.position.loc[1], self.rows) = (self.position.loc[1] + 1, self.rows + 1);
        Ok(())
    }
}

impl Reader<'_> {
    /// Adds the table to `rows`, in the order of its key.
    pub fn read(&self, connections: &[Connection], rows: &mut Transaction) -> Attempt<()> {
        let (whole, count, mut reused) = (self.begin_piece(0, false)?, self.pieces.count(), 0);
        whole.documents.begin_table(rows)?;
        std::thread::scope(|scope| {
            let start = |(first, connection)| {
                let (sender, receiver) = mpsc::sync_channel(1);
                let mut numbers = (first..count).step_by(connections.len());
                scope.spawn(move || {
                    numbers.try_for_each(|number| {
                        sender.send(wait(self.piece(connection, number))).ok()
                    })
                });
                receiver
            };
            let receivers = Vec::from_iter(connections.iter().enumerate().map(start));
            receivers.iter().cycle().take(count).try_for_each(|receiver| {
                let (transaction, own) =
                    receiver.recv().or(Err(Error::new("internal error in a snapshot")))??;
                reused += own;
                Attempt::Ok(rows.append(transaction)?)
            })
        })?;
        if reused > 0 {
            let (path, reused) = (self.reading.table.path(), counted(reused as usize, "row"));
            tell(format_args!(
                "note: went on with the snapshot of {path}, of which {reused} had been read already"
            ));
        }
        Ok(whole.documents.end_table(rows, self.position(count))?)
    }

    fn position(&self, number: usize) -> Position {
        Position { loc: [-1, (number as i64) << 32, self.lsn.cast_signed()], transaction: None }
    }

    fn begin_piece(&self, number: usize, is_saved: bool) -> Result<Piece> {
        let Reading { binding, table, .. } = self.reading;
        let columns = Vec::from_iter(
            table.columns.iter().map(|column| (&*column.name, self.types.kind(column.type_oid))),
        );
        let saving = self.pieces.saved.as_ref().filter(|_| is_saved).map(Saved::saving);
        Ok(Piece {
            documents: Documents::new(self.link, binding, &columns),
            transaction: self.link.begin(),
            position: self.position(number),
            saving: saving.transpose().map_err(cannot_save)?,
            rows: 0,
            reused: 0,
        })
    }

    /// What follows `FROM`, to select the rows of a piece.
    fn rows_of(&self, number: usize) -> String {
        let (Reading { binding, table, partitions }, Pieces { key, bounds, .. }) =
            (self.reading, &self.pieces);
        let compared = |operator: &str, bound: &Vec<String>| {
            format!(
                "({key}) {operator} ({})",
                Vec::from_iter(bound.iter().map(|part| literal(part))).join(", ")
            )
        };
        let conditions = [
            number.checked_sub(1).map(|before| compared(">=", &bounds[before])),
            bounds.get(number).map(|next| compared("<", next)),
            partitions.as_ref().map(|oids| format!("t.tableoid = ANY (ARRAY{oids:?}::oid[])")),
            binding.filter.as_ref().map(|filter| format!("({filter}\n)")),
        ];
        let conditions = String::from_iter(
            conditions.iter().flatten().map(|condition| format!(" AND {condition}")),
        );
        format!("{} AS t WHERE true{conditions}", whole(table))
    }

    /// Gives its documents, and how many of its rows were saved already.
    async fn piece(&self, connection: &Connection, number: usize) -> Attempt<(Transaction, u64)> {
        let Pieces { saved, horizon, .. } = &self.pieces;
        let earlier = saved.as_ref().and_then(|saved| saved.piece(number));
        let mut piece = None;
        if let Some(earlier) =
            earlier.filter(|earlier| horizon.wrapping_sub(earlier.horizon) < MOST_TRANSACTIONS)
        {
            piece = self.resume(connection, number, earlier).await?;
        }
        let piece = match piece {
            Some(piece) => piece,
            None => {
                let mut piece = self.begin_piece(number, true)?;
                self.copy(connection, number, None, |row| piece.add(row)).await.map(|()| piece)?
            }
        };
        if let Some((saved, saving)) = saved.as_ref().zip(piece.saving) {
            saved.keep(saving, [number as u64, *horizon, piece.rows]).map_err(cannot_save)?;
        }
        Ok((piece.transaction, piece.reused))
    }

    /// Brings the `earlier` piece up to date by fetching only its new rows. `None` if it cannot be
    /// reused.
    async fn resume(
        &self,
        connection: &Connection,
        number: usize,
        earlier: &SavedPiece,
    ) -> Attempt<Option<Piece>> {
        let Ok(mut saved) = earlier.open() else { return Ok(None) };
        let is_new = format!("age(t.xmin) <= age('{}'::xid)", earlier.horizon as u32);
        let counts = format!(
            "SELECT count(*), count(*) FILTER (WHERE {is_new}) FROM {}",
            self.rows_of(number)
        );
        // An old row was there when the piece was saved, unless a filter has since changed its mind.
        let is_unchanged = connection.query(&counts).await?.concat()
            == [earlier.rows.to_string(), "0".into()]
            && self.reading.binding.filter.is_none();
        let (mut piece, mut line, mut is_whole) =
            (self.begin_piece(number, !is_unchanged)?, Vec::new(), true);
        let mut next = |line: &mut Vec<u8>| {
            line.clear();
            saved.read_until(b'\n', line).map(|length| length > 0).ok()
        };
        if is_unchanged {
            for _ in 0..earlier.rows {
                is_whole = is_whole && next(&mut line) == Some(true) && piece.add(&line).is_ok();
            }
            piece.reused = piece.rows;
        } else {
            let merge = |row: &[u8]| match row.strip_prefix(&[NEW]) {
                Some(new) => piece.add(new),
                None => {
                    while is_whole && place_of(&line) != place_of(row) {
                        is_whole = next(&mut line) == Some(true);
                    }
                    is_whole = is_whole && piece.add(&line).is_ok();
                    piece.reused += 1;
                    Ok(())
                }
            };
            self.copy(connection, number, Some(&is_new), merge).await?;
        }
        let has_checksum = std::iter::repeat_with(|| next(&mut line))
            .find(|read| *read != Some(true))
            == Some(Some(false));
        Ok((is_whole && has_checksum).then_some(piece))
    }

    /// Shows `visit` the rows of a piece, each after its place. Given a test of whether a row `is_new`,
    /// only those that are have their columns, and they are marked.
    async fn copy(
        &self,
        connection: &Connection,
        number: usize,
        is_new: Option<&str>,
        mut visit: impl FnMut(&[u8]) -> Result<()>,
    ) -> Attempt<()> {
        let table = &self.reading.table;
        let place =
            if table.is_partitioned { "t.tableoid::text || t.ctid::text" } else { "t.ctid" };
        let columns = table.columns.iter().map(|column| format!("t.{}", quote(&column.name)));
        let cells = match is_new {
            None => Vec::from_iter([place.into()].into_iter().chain(columns)),
            Some(is_new) => {
                let marked =
                    format!("concat(CASE WHEN {is_new} THEN '{}' END, {place})", char::from(NEW));
                [marked]
                    .into_iter()
                    .chain(columns.map(|column| format!("CASE WHEN {is_new} THEN {column} END")))
                    .collect()
            }
        };
        // The order of rows can show in a result, so it should not be left to chance.
        let order =
            if table.primary_key().is_empty() { "t.tableoid, t.ctid" } else { &self.pieces.key };
        let sql = format!(
            "COPY (SELECT {} FROM {} ORDER BY {order}) TO STDOUT",
            cells.join(", "),
            self.rows_of(number)
        );
        let failure = |error| connection.login.sql_failure(&error);
        let mut rows = std::pin::pin!(connection.client.copy_out(&sql).await.map_err(failure)?);
        while let Some(row) = rows.try_next().await.map_err(failure)? {
            if self.link.is_closed() {
                return Err(Error::OutputClosed.into());
            }
            visit(&row)?;
        }
        Ok(())
    }
}
