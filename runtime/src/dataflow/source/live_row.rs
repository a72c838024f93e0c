//! Makes a source's live row from its first document, and from each update.

use std::borrow::Cow;
use std::sync::Arc;

use smallvec::SmallVec;

use super::layout::{Layout, time_in};
use super::merge::{is_live, live_document, live_meta};
use crate::dataflow::rows::{Document, Header, OwnedRow, Prefetch, Row, pack};
use crate::error::Result;
use crate::json::{self, Members};
use crate::reduce::Reduction;
use crate::semantics::clock::Clock;
use crate::spec::Collection;
use crate::spec::dataflow::Merge;
use crate::sql::{Context, Value};

/// What a source keeps for one key.
#[derive(Default)]
pub(super) struct LiveRow {
    pub row: Option<OwnedRow>,
    /// The time in the UUID of the document that created the row.
    pub published_at: Option<Clock>,
    /// The top-level members that the row has.
    pub members: Members,
    /// Only for [`Merge::General`].
    reduction: Option<Box<Reduction>>,
    /// Whether the key had a row when it was taken from a trace.
    pub existed: bool,
}

impl Prefetch for LiveRow {
    #[inline]
    fn prefetch(&self) {
        self.row.iter().for_each(|row| row.row().prefetch());
    }
}

impl LiveRow {
    /// The inverse of [`LiveRow::stored`].
    pub fn load(stored: Row<'_>) -> LiveRow {
        if stored.bytes.is_empty() {
            return LiveRow::default();
        }
        let (row, note) = stored.split_note();
        let (published_at, members, reduction) =
            bincode::deserialize(note).expect("the note is a live row's");
        LiveRow { row: Some(row.to_owned()), published_at, members, reduction, existed: true }
    }

    /// What a trace holds for it, in `buffer`.
    #[inline]
    pub fn stored<'a>(&'a self, buffer: &'a mut Vec<u8>) -> Row<'a> {
        let note = (self.published_at, self.members, &self.reduction);
        let write = |out: &mut Vec<u8>| {
            bincode::serialize_into(out, &note).expect("a note can be written to memory")
        };
        self.row.as_ref().map_or(Row::EMPTY, |row| row.row().with_note(buffer, write))
    }

    #[inline]
    pub fn size(&self) -> usize {
        let copies = 1 + usize::from(self.reduction.is_some());
        self.row.as_ref().map_or(0, |row| row.bytes.len() + copies * row.row().text().len())
    }
}

/// What making a row needs for a moment.
pub(super) struct Scratch {
    pub cx: Context,
    pub bytes: Vec<u8>,
}

type Fields<'a> = SmallVec<[Value<'a>; 16]>;

impl Layout {
    fn fields_of<'r>(&self, row: Row<'r>) -> impl Iterator<Item = Value<'r>> + use<'r> {
        (0..self.source.fields.len()).map(move |field| row.get(Header::<()>::WIDTH + field))
    }

    /// A row that has a document takes every field from that. Its bytes then depend on the document
    /// alone, and not on the updates that led to it, so a row that is read from compacted input
    /// cancels the one that a checkpoint has.
    fn fields_in<'a>(&self, cx: &'a Context, document: &'a [u8]) -> Fields<'a> {
        self.fields(cx, &self.capture(document)).collect()
    }

    #[inline]
    pub(super) fn create(
        &self,
        live: &mut LiveRow,
        new: Row<'_>,
        scratch: &mut Scratch,
    ) -> OwnedRow {
        if let Merge::General = self.source.merge {
            live.reduction = Some(Box::new(Reduction::new(new.text())));
        }
        let document = new.document.and_then(|document| live_document(document));
        let meta = self.meta_field.and_then(|field| new.get(Header::<()>::WIDTH + field).bytes());
        if document.is_none() && meta.is_none_or(is_live) {
            return new.to_owned();
        }
        let document = document.map(Arc::from).or_else(|| new.document.cloned());
        scratch.cx.reset();
        let fields = match &document {
            Some(document) => self.fields_in(&scratch.cx, document),
            None => self.fields_of(new).collect(),
        };
        let first = (new, live.published_at);
        self.live_row(first, fields, document.clone(), &scratch.cx, &mut scratch.bytes)
    }

    /// The row after an update that has these `members`, unless the schema's reduction deletes it.
    pub(super) fn update(
        &self,
        collection: &Collection,
        live: &mut LiveRow,
        (new, members): (Row<'_>, Members),
        Scratch { cx, bytes }: &mut Scratch,
    ) -> Result<Option<OwnedRow>> {
        cx.reset();
        let Some(old) = live.row.as_ref().map(OwnedRow::row) else { return Ok(None) };
        let first = (old, live.published_at);
        if let Some(reduction) = &mut live.reduction {
            let reduced = collection.update_row(reduction, &json::to_value(new.text()))?;
            return Ok(reduced.map(|reduced| {
                let document: Document = json::to_text(&reduced).into();
                self.live_row(
                    first,
                    self.fields_in(cx, &document),
                    Some(document.clone()),
                    cx,
                    bytes,
                )
            }));
        }
        // Usually an update repeats every member, and so is the result as it stands.
        let merge = match &self.source.merge {
            Merge::Members(rules) if rules.is_empty() && members.covers(live.members) => {
                &Merge::Replace
            }
            other => other,
        };
        live.members = live.members | members;
        let document = old.document.zip(new.document).map(|(old, new)| {
            let merged = merge.apply(old, new);
            match (live_document(&merged), merged) {
                (Some(live), _) => live.into(),
                (None, Cow::Borrowed(merged)) if std::ptr::eq(merged, &**new) => new.clone(),
                (None, merged) => Arc::from(&*merged),
            }
        });
        let fields = match &document {
            Some(merged) if std::ptr::eq(&**merged, new.text()) => self.fields_of(new).collect(),
            Some(merged) => self.fields_in(cx, merged),
            None => {
                let labels = self.source.fields.iter().map(|field| &self.labels[field.member]);
                let fields = labels.zip(self.fields_of(old).zip(self.fields_of(new)));
                fields.map(|(label, (old, new))| merge.field(cx, label, old, new)).collect()
            }
        };
        Ok(Some(self.live_row(first, fields, document.clone(), cx, bytes)))
    }

    /// A row with the key and the arrival of the `first` document of its key.
    fn live_row<'a>(
        &self,
        (first, published_at): (Row<'a>, Option<Clock>),
        mut fields: Fields<'a>,
        document: Option<Document>,
        cx: &'a Context,
        bytes: &mut Vec<u8>,
    ) -> OwnedRow {
        if let Some(meta) = self.meta_field.map(|field| &mut fields[field])
            && let Some(text) = meta.bytes().filter(|text| !is_live(text))
        {
            *meta = Value::Json(cx.copy(&live_meta(text)));
        }
        let clock_member = self.clock_field.and_then(|field| fields[field].bytes());
        let time =
            self.clock.as_ref().zip(clock_member).and_then(|(place, member)| place.within(member));
        // Merging nested objects can leave something at the clock's place that is no time.
        let clock = time_in(time).ok().flatten().or(published_at);
        let header =
            Header { clock: clock.map_or(Value::Null, Value::Integer), ..Header::of(first) };
        fields.insert_many(0, header.slots());
        bytes.clear();
        pack(bytes, &fields, document.as_deref().unwrap_or(&[]));
        OwnedRow { bytes: bytes[..].into(), document }
    }
}
