//! Makes a source's live row from its first document, and from each update.

use std::borrow::Cow;
use std::sync::Arc;

use smallvec::SmallVec;

use super::layout::{Layout, time_in};
use super::merge::{Merge, is_live, live_document, live_meta};
use crate::dataflow::rows::{Document, Header, OwnedRow, Row, pack};
use crate::error::Result;
use crate::json::{self, Members};
use crate::reduce::Reduction;
use crate::semantics::clock::Clock;
use crate::spec::Collection;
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
    pub hash: u32,
    pub is_changed: bool,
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
        let fields = self.fields_of(new).collect();
        self.live_row((new, live.published_at), fields, document, &scratch.cx, &mut scratch.bytes)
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
                let fields = self.fields(cx, &self.capture(&document)).collect();
                self.live_row(first, fields, Some(document.clone()), cx, bytes)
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
        let labels = self.source.fields.iter().map(|field| &self.labels[field.member]);
        let fields = labels.zip(self.fields_of(old).zip(self.fields_of(new)));
        let fields = fields.map(|(label, (old, new))| merge.field(cx, label, old, new)).collect();
        let document = old.document.zip(new.document).map(|(old, new)| {
            let merged = merge.apply(old, new);
            match (live_document(&merged), merged) {
                (Some(live), _) => live.into(),
                (None, Cow::Borrowed(merged)) if std::ptr::eq(merged, &**new) => new.clone(),
                (None, merged) => Arc::from(&*merged),
            }
        });
        Ok(Some(self.live_row(first, fields, document, cx, bytes)))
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
