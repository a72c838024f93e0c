//! Turns what a capture can only say about a table into documents.
//!
//! A truncation names no rows, a second snapshot no changes, and an update may leave out large
//! values. Each needs the table's present rows, which are read from the state only then.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Map, Value};

use super::link::Instruction;
use crate::error::{Error, Result, counted, excerpt, tell};
use crate::json::{self, text};
use crate::schema::Strategy;
use crate::semantics::clock::Stamp;
use crate::spec::{CollectionId, Kind, Pipeline};
use crate::state::{LiveRows, State};

/// How long a table's rows are kept after they were last needed.
const KEPT_FOR: Duration = Duration::from_secs(60);

pub struct Expander {
    pipeline: Arc<Pipeline>,
    /// The start of each collection's lines.
    prefixes: Vec<Vec<u8>>,
    may_have_rows: Vec<bool>,
    ready: VecDeque<(CollectionId, Vec<u8>)>,
    mirrors: BTreeMap<CollectionId, (LiveRows, Instant)>,
    /// While a table is being replaced, the rows that have not been met again.
    unmet: Option<LiveRows>,
    /// Meanwhile, how many rows have been added, and how many changed.
    added: usize,
    changed: usize,
    must_be_new: bool,
}

/// The error of a captured table in which two rows have the same `key`.
pub fn key_is_not_unique(collection: &str, key: impl std::fmt::Display) -> Error {
    Error::new(format!("two rows of the table have the key {} of `{collection}`, which can hold \
        only one", excerpt(key)))
        .hint("key the collection on the table's primary key; or remove one of the rows, and run once with --recapture")
}

fn columns(document: &Value) -> impl Iterator<Item = (&String, &Value)> {
    let members = document.as_object().into_iter().flat_map(Map::iter);
    members.filter(|(name, value)| *name != "_meta" && !value.is_null())
}

impl Expander {
    pub fn new(pipeline: Arc<Pipeline>, state: &State) -> Expander {
        let prefix = |name: &str| [b"[", &text::label(name)[..], b","].concat();
        Expander {
            prefixes: pipeline
                .collections
                .iter()
                .map(|collection| prefix(&collection.name))
                .collect(),
            may_have_rows: vec![state.commits() > 0; pipeline.collections.len()],
            pipeline,
            ready: VecDeque::new(),
            mirrors: BTreeMap::new(),
            unmet: None,
            added: 0,
            changed: 0,
            must_be_new: false,
        }
    }

    pub fn prefix(&self, source: CollectionId) -> &[u8] {
        &self.prefixes[source]
    }

    pub fn next_ready(&mut self) -> Option<(CollectionId, Vec<u8>)> {
        let (source, document) = self.ready.pop_front()?;
        self.may_have_rows[source] = true;
        if let Some((rows, _)) = self.mirrors.get_mut(&source) {
            let parsed = json::parse(&document).unwrap_or_default();
            rows.apply(&self.pipeline.collections[source], parsed, u64::MAX, Stamp::Own);
        }
        Some((source, document))
    }

    pub fn forget_idle(&mut self) {
        self.mirrors.retain(|_, (_, used)| used.elapsed() < KEPT_FOR);
    }

    /// Takes a line of a transaction. `state` has every document that was ready before it.
    pub fn take(&mut self, line: &[u8], state: &mut State) -> Result<()> {
        let (number, rest) =
            line.split_at(line.iter().take_while(|byte| byte.is_ascii_digit()).count());
        let source = number.iter().fold(0, |source, digit| 10 * source + usize::from(digit - b'0'));
        let is_table = self.pipeline.collections[source].kind == Kind::Table;
        if rest[0] == b' ' {
            if self.must_be_new {
                self.check_new(source, &json::parse(&rest[1..]).unwrap_or_default(), state)?;
            }
            self.add(source, &rest[1..]);
            return Ok(());
        }
        match serde_json::from_slice(&rest[1..])
            .map_err(|cause| Error::new(format!("cannot read a captured row: {cause}")))?
        {
            Instruction::Replace if is_table && self.may_have_rows[source] => {
                self.unmet = Some(std::mem::take(self.rows(source, state)?));
                self.mirrors.remove(&source);
            }
            Instruction::Replace => {}
            Instruction::Replaced { deletion, was_read } => {
                let Some(gone) = self.unmet.take().map(LiveRows::into_keys) else { return Ok(()) };
                gone.iter().for_each(|key| self.delete(source, key, deletion.clone()));
                let (added, changed) =
                    (std::mem::take(&mut self.added), std::mem::take(&mut self.changed));
                if was_read {
                    tell(format_args!(
                        "note: read the table of `{}` again, and corrected {}: {added} added, \
                         {changed} changed, {} removed",
                        self.pipeline.collections[source].name,
                        counted(added + changed + gone.len(), "row"),
                        gone.len()
                    ));
                }
            }
            Instruction::MustBeNew => self.must_be_new = true,
            Instruction::Partial { mut document, unchanged, deletion } => {
                if self.must_be_new {
                    self.check_new(source, &document, state)?;
                }
                if is_table && (deletion.is_some() || !self.merges(source, &document)) {
                    let key = self.pipeline.collections[source]
                        .key_of(deletion.as_ref().unwrap_or(&document));
                    let before = self.rows(source, state)?.get(&key).unwrap_or_default();
                    for (name, value) in
                        columns(&before).filter(|(name, _)| unchanged.contains(name))
                    {
                        document[name] = value.clone();
                    }
                }
                self.ready.extend(
                    deletion.iter().chain([&document]).map(|each| (source, json::to_text(each))),
                );
            }
        }
        Ok(())
    }

    fn check_new(
        &mut self,
        source: CollectionId,
        document: &Value,
        state: &mut State,
    ) -> Result<()> {
        self.must_be_new = false;
        let key = self.pipeline.collections[source].key_of(document);
        match self.rows(source, state)?.contains(&key) {
            true => Err(key_is_not_unique(
                &self.pipeline.collections[source].name,
                String::from_utf8_lossy(&key),
            )),
            false => Ok(()),
        }
    }

    fn add(&mut self, source: CollectionId, text: &[u8]) {
        let Some(unmet) = &mut self.unmet else {
            return self.ready.push_back((source, text.to_vec()));
        };
        let mut document = json::parse(text).unwrap_or_default();
        self.pipeline.collections[source].settle_integers(&mut document);
        let key = self.pipeline.collections[source].key_of(&document);
        let Some(before) = unmet.remove(&key) else {
            self.added += 1;
            return self.ready.push_back((source, text.to_vec()));
        };
        if columns(&before).eq(columns(&document)) {
            return;
        }
        self.changed += 1;
        // An update that merges could not remove a column.
        if columns(&before).all(|(name, _)| document.get(name).is_some()) {
            document["_meta"]["op"] = "u".into();
        } else {
            self.delete(source, &key, serde_json::json!({"_meta": document["_meta"]}));
        }
        self.ready.push_back((source, json::to_text(&document)));
    }

    fn delete(&mut self, source: CollectionId, key: &[u8], mut deletion: Value) {
        deletion["_meta"]["op"] = "d".into();
        for (part, value) in self.pipeline.collections[source].key.iter().zip(text::items(key)) {
            part.field.pointer.set(&mut deletion, json::to_value(value));
        }
        self.ready.push_back((source, json::to_text(&deletion)));
    }

    /// Whether the row keeps the columns that `update` leaves out.
    fn merges(&self, source: CollectionId, update: &Value) -> bool {
        let annotations = self.pipeline.collections[source].read_schema.validate(update);
        annotations.is_ok_and(|found| matches!(found.strategy(update), Ok(Strategy::Merge { .. })))
    }

    fn rows(&mut self, source: CollectionId, state: &mut State) -> Result<&mut LiveRows> {
        let rows = match self.mirrors.remove(&source) {
            Some((rows, _)) => rows,
            None => state.live_rows(&self.pipeline.collections[source])?,
        };
        Ok(&mut self.mirrors.entry(source).or_insert((rows, Instant::now())).0)
    }
}
