//! Reduces an update into a source's row, on canonical text.

use std::borrow::Cow;

use crate::json::text;
use crate::semantics::change::{BEFORE, META, OP};
use crate::spec::dataflow::Merge;
use crate::sql::{Context, Value};

impl Merge {
    /// How the member `label` is merged, if both objects have it.
    fn of_member(&self, label: &[u8]) -> &Merge {
        let Merge::Members(rules) = self else { return self };
        rules.iter().find(|(named, _)| named == label).map_or(&Merge::Replace, |(_, rule)| rule)
    }

    /// The slot for the member `label` of the merge of two documents, given each one's slot for it.
    #[inline]
    pub(super) fn field<'a>(
        &self,
        cx: &'a Context,
        label: &[u8],
        old: Value<'a>,
        new: Value<'a>,
    ) -> Value<'a> {
        match (self, old, new) {
            (Merge::Members(_), only, Value::Null) | (Merge::Members(_), Value::Null, only) => only,
            (_, Value::Json(old), Value::Json(new)) => {
                Value::Json(cx.keep_text(self.of_member(label).apply(old, new)))
            }
            _ if *self.of_member(label) == Merge::Keep => old,
            _ => new,
        }
    }

    pub(super) fn apply<'a>(&self, old: &'a [u8], new: &'a [u8]) -> Cow<'a, [u8]> {
        match self {
            Merge::Keep => return Cow::Borrowed(old),
            Merge::Members(_) if old[0] == b'{' && new[0] == b'{' => {}
            _ => return Cow::Borrowed(new),
        }

        let (mut labels, mut values) = (Vec::new(), Vec::new());
        let mut updated = text::members(new).peekable();
        for (label, before) in text::members(old) {
            while updated
                .next_if(|(other, _)| *other != label && text::compare_labels(other, label).is_lt())
                .is_some()
            {}
            let after = updated.next_if(|(other, _)| *other == label).map(|(_, value)| value);
            let merged = Some(
                after.map_or(before.into(), |after| self.of_member(label).apply(before, after)),
            );
            if merged.as_deref() != after {
                labels.push(label);
                values.push(merged);
            }
        }
        if labels.is_empty() {
            return Cow::Borrowed(new);
        }
        Cow::Owned(text::splice(
            new,
            &labels,
            &values.iter().map(Option::as_deref).collect::<Vec<_>>(),
        ))
    }
}

/// Whether `_meta` is already as lambdas see it on a live row. `op` sorts after `before`.
#[inline]
pub fn is_live(meta: &[u8]) -> bool {
    meta.starts_with(br#"{"op":"c""#) || meta[0] != b'{'
}

/// `_meta` as lambdas see it on a live row.
pub fn live_meta(meta: &[u8]) -> Vec<u8> {
    text::splice(meta, &[BEFORE, OP], &[None, Some(b"\"c\"")])
}

/// A document as lambdas see it on a live row, unless that is how it is.
#[inline]
pub fn live_document(document: &[u8]) -> Option<Vec<u8>> {
    if document.starts_with(br#"{"_meta":{"op":"c""#) {
        return None;
    }
    let meta = text::member(document, META).filter(|meta| !is_live(meta))?;
    Some(text::splice(document, &[META], &[Some(&live_meta(meta))]))
}
