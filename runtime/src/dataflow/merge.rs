//! Reduces an update into a source's row, on canonical text.

use std::borrow::Cow;

use crate::json::text;
use crate::semantics::change::{BEFORE, META, OP};

/// How an update is reduced into a row.
#[derive(Clone, Copy)]
pub enum Merge {
    Replace,
    /// The earlier value stays.
    Keep,
    /// By member, each as listed under its label or else replaced.
    Members(&'static [(&'static [u8], Merge)]),
    /// By the schema's strategies, on whole documents.
    General,
}

impl Merge {
    /// The member `label` of the merge of two objects.
    pub(super) fn member<'a>(
        self,
        label: &[u8],
        old: Option<&'a [u8]>,
        new: Option<&'a [u8]>,
    ) -> Option<Cow<'a, [u8]>> {
        match (self, old, new) {
            (Merge::Members(rules), Some(old), Some(new)) => Some(
                rules
                    .iter()
                    .find(|(named, _)| *named == label)
                    .map_or(Merge::Replace, |(_, rule)| *rule)
                    .apply(old, new),
            ),
            (Merge::Members(_), ..) => new.or(old).map(Cow::Borrowed),
            (Merge::Keep, ..) => old.map(Cow::Borrowed),
            (Merge::Replace | Merge::General, ..) => new.map(Cow::Borrowed),
        }
    }

    pub(super) fn apply<'a>(self, old: &'a [u8], new: &'a [u8]) -> Cow<'a, [u8]> {
        match self {
            Merge::Keep => return Cow::Borrowed(old),
            Merge::Members(_) if old[0] == b'{' && new[0] == b'{' => {}
            _ => return Cow::Borrowed(new),
        }
        // Usually an update repeats every member, and is the result as it stands.
        let (mut labels, mut values) = (Vec::new(), Vec::new());
        let mut updated = text::members(new).peekable();
        for (label, before) in text::members(old) {
            while updated
                .next_if(|(other, _)| *other != label && text::compare_labels(other, label).is_lt())
                .is_some()
            {}
            let after = updated.next_if(|(other, _)| *other == label).map(|(_, value)| value);
            let merged = self.member(label, Some(before), after);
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
