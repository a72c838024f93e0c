//! Makes a source's live row from its first document, and from each update.

use std::borrow::Cow;
use std::sync::Arc;

use smallvec::SmallVec;

use super::layout::{Layout, time_in};
use super::merge::{Merge, is_live, live_document, live_meta};
use super::row::{ARRIVAL, Document, IDENTITY, OwnedRow, Row};
use crate::error::Result;
use crate::json;
use crate::reduce::Reduction;
use crate::semantics::clock::Clock;
use crate::spec::Collection;
use crate::sql::Value;

/// The cells of a source row before its members.
const HEADER: usize = 3;

#[derive(Default)]
pub(super) struct Slot {
    pub row: Option<OwnedRow>,
    /// The time in the UUID of the document that created the row.
    pub published_at: Option<Clock>,
    /// Only for [`Merge::General`].
    reduction: Option<Box<Reduction>>,
    pub changed: bool,
}

type Members<'a> = SmallVec<[Option<Cow<'a, [u8]>>; 16]>;

fn members(row: Row<'_>) -> impl Iterator<Item = Option<&[u8]>> {
    row.cells().skip(HEADER).map(Value::bytes)
}

impl Layout {
    #[inline]
    pub(super) fn create(&self, slot: &mut Slot, new: Row<'_>, scratch: &mut Vec<u8>) -> OwnedRow {
        if let Merge::General = self.source.merge {
            slot.reduction = new.text().map(|text| Box::new(Reduction::new(text)));
        }
        let document = new.text().and_then(live_document);
        let meta = self.kept.get(self.meta).and_then(|_| new.cell(HEADER + self.meta).bytes());
        if document.is_none() && meta.is_none_or(is_live) {
            return new.to_owned();
        }
        let members = members(new).map(|member| member.map(Cow::Borrowed)).collect();
        let document = document.map(Arc::from).or_else(|| new.shared.cloned());
        self.live_row(new, slot.published_at, members, document, scratch)
    }

    /// The row after an update, unless the schema's reduction deletes it.
    pub(super) fn update(
        &self,
        collection: &Collection,
        slot: &mut Slot,
        new: Row<'_>,
        scratch: &mut Vec<u8>,
    ) -> Result<Option<OwnedRow>> {
        let Some(old) = slot.row.as_ref().map(OwnedRow::row) else { return Ok(None) };
        if let (Some(reduction), Some(update)) = (&mut slot.reduction, new.text()) {
            let live = collection.update_row(reduction, &json::to_value(update))?;
            return Ok(live.map(|live| {
                let live: Document = json::to_text(&live).into();
                let members = self.capture(&live).into_iter().take(self.source.carried);
                let members = members.map(|member| member.map(Cow::Borrowed)).collect();
                self.live_row(old, slot.published_at, members, Some(live.clone()), scratch)
            }));
        }
        let merge = self.source.merge;
        let members = self.labels.iter().zip(members(old).zip(members(new)));
        let members = members.map(|(label, (old, new))| merge.member(label, old, new)).collect();
        let document = old.text().zip(new.shared).map(|(old, new)| {
            let merged = merge.apply(old, new);
            match live_document(&merged) {
                Some(live) => live.into(),
                None if std::ptr::eq(&*merged, &**new) => new.clone(),
                None => Arc::from(&*merged),
            }
        });
        Ok(Some(self.live_row(old, slot.published_at, members, document, scratch)))
    }

    /// A row with the key and the arrival of `first`.
    fn live_row(
        &self,
        first: Row<'_>,
        published_at: Option<Clock>,
        mut members: Members,
        document: Option<Document>,
        scratch: &mut Vec<u8>,
    ) -> OwnedRow {
        if let Some(Some(meta)) = members.get_mut(self.meta)
            && !is_live(meta)
        {
            *meta = Cow::Owned(live_meta(meta));
        }
        let members: SmallVec<[_; 16]> = members.iter().map(Option::as_deref).collect();
        let clock = time_in(self.clock.as_ref().and_then(|place| place.get(&members)))
            .unwrap_or_default()
            .or(published_at);
        let header =
            [first.cell(IDENTITY), first.cell(ARRIVAL), clock.map_or(Value::Null, Value::Integer)];
        let members = members.iter().map(|member| member.map_or(Value::Null, Value::Json));
        OwnedRow::new(scratch, header.into_iter().chain(members), document)
    }
}
