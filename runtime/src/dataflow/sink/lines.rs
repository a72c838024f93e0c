//! Where generated code puts the documents that are to be written.

use std::hash::BuildHasher;

use crate::dataflow::operators::superseded;
use crate::dataflow::rows::Row;
use crate::json::text::{self, Gaps, Splicer};
use crate::semantics::{change, key};
use crate::spec::dataflow::Keep;
use crate::sql::{Context, Outcome, Value};

/// Gives the documents that one row stands for, each after its key.
pub type Render = for<'a> fn(&'a Context, [Row<'a>; 2], &mut Lines) -> Outcome<'a, ()>;

/// What is recorded of each document's key.
#[derive(Clone, Copy, Default, PartialEq)]
enum Keys {
    #[default]
    Kept,
    /// Only a hash, which is enough to tell that the keys of one row all differ.
    Hashed,
    Ignored,
}

/// Documents, each between a prefix and a suffix.
#[derive(Default)]
pub struct Lines {
    pub(super) text: Vec<u8>,
    prefix: Vec<u8>,
    suffix: &'static [u8],
    /// Whether each document is to say, in `_meta.op`, that it is new.
    marks_creations: bool,
    mode: Keys,
    hashes: Vec<u64>,
    keys: Vec<u8>,
    /// Where each key ends, and each line.
    ends: Vec<(usize, usize)>,
    /// The gaps last found in the row in hand, and the addresses of their object and labels.
    gaps: (Gaps, [usize; 3]),
    scratch: Vec<u8>,
}

impl Lines {
    /// Collects bare documents, which can be read back one by one with their keys.
    pub(super) fn keyed() -> Lines {
        Lines::default()
    }

    /// Collects only the output's text, with each document between its prefix and its suffix.
    pub(super) fn framed(
        (prefix, suffix): (&[u8], &'static [u8]),
        keep: Keep,
        marks_creations: bool,
    ) -> Lines {
        let mode = if keep == Keep::LastPerKey { Keys::Hashed } else { Keys::Ignored };
        Lines { prefix: prefix.to_vec(), suffix, marks_creations, mode, ..Lines::default() }
    }

    /// Adds the documents of one row.
    #[inline]
    pub(super) fn add_row<E>(
        &mut self,
        keep: Keep,
        render: impl Fn(&mut Lines) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mode, start) = (self.mode, (self.keys.len(), self.text.len()));
        self.gaps.1 = Default::default();
        if mode == Keys::Hashed {
            self.hashes.clear();
            render(self)?;
            if are_distinct(&mut self.hashes) {
                return Ok(());
            }
            self.text.truncate(start.1);
            self.ends.push(start);
            self.mode = Keys::Kept;
        }
        let first = self.len();
        render(self)?;
        if keep == Keep::LastPerKey {
            self.keep_last_per_key(first);
        }
        self.mode = mode;
        Ok(())
    }

    /// Gives the key of the next document.
    #[inline]
    pub fn key(&mut self, key: Value<'_>) {
        match self.mode {
            Keys::Kept => self.keys.extend_from_slice(key.expect_bytes()),
            Keys::Hashed => self.hashes.push(hash_of_parts(text::items(key.expect_bytes()))),
            Keys::Ignored => {}
        }
    }

    /// Gives the parts of the key of the next document.
    #[inline(always)]
    pub fn key_parts(&mut self, parts: &[Value<'_>]) {
        let parts = parts.iter().map(|part| part.bytes().unwrap_or(b"null"));
        match self.mode {
            Keys::Kept => key::write(&mut self.keys, parts),
            Keys::Hashed => self.hashes.push(hash_of_parts(parts)),
            Keys::Ignored => {}
        }
    }

    #[inline(always)]
    fn line(&mut self, write: impl FnOnce(&mut Self)) {
        self.text.extend_from_slice(&self.prefix);
        let start = self.text.len();
        write(self);
        self.end_line(start);
    }

    #[inline]
    fn end_line(&mut self, start: usize) {
        if self.marks_creations {
            change::mark_created(&mut self.text, start, &mut self.scratch);
        }
        match *self.suffix {
            [first, second] => self.text.extend_from_slice(&[first, second]),
            _ => self.text.extend_from_slice(self.suffix),
        }
        if self.mode == Keys::Kept {
            self.ends.push((self.keys.len(), self.text.len()));
        }
    }

    pub fn document(&mut self, document: Value<'_>) {
        self.line(|lines| lines.text.extend_from_slice(document.expect_bytes()));
    }

    /// Gives the object `base` with the members that `set` gives it, which have the sorted `labels`.
    #[inline(always)]
    pub fn splice(
        &mut self,
        base: Value<'_>,
        labels: &'static [&'static [u8]],
        set: impl FnOnce(&mut Splicer),
    ) {
        let Value::Json(object @ [b'{', ..]) = base else { return self.document(base) };
        let wanted = [object.as_ptr().addr(), labels.as_ptr().addr(), labels.len()];
        if std::mem::replace(&mut self.gaps.1, wanted) != wanted {
            self.gaps.0.find(object, labels);
        }
        self.line(|lines| lines.gaps.0.fill_with(&mut lines.text, object, set));
    }

    /// Gives the object that has only the members that `set` gives it.
    #[inline(always)]
    pub fn object(&mut self, set: impl FnOnce(&mut Splicer)) {
        self.line(|lines| Gaps::default().fill_with(&mut lines.text, b"{}", set));
    }

    pub(super) fn len(&self) -> usize {
        self.ends.len()
    }

    fn start_of(&self, index: usize) -> (usize, usize) {
        index.checked_sub(1).map_or((0, 0), |previous| self.ends[previous])
    }

    /// A key and its line.
    #[inline]
    pub(super) fn get(&self, index: usize) -> (&[u8], &[u8]) {
        let ((key, line), (key_end, line_end)) = (self.start_of(index), self.ends[index]);
        (&self.keys[key..key_end], &self.text[line..line_end])
    }

    #[inline]
    pub(super) fn iter(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        (0..self.len()).map(|index| self.get(index))
    }

    /// Whether both have the same keys, in the same order. No key is the start of another.
    #[inline]
    pub(super) fn has_keys_of(&self, other: &Lines) -> bool {
        self.keys == other.keys
    }

    /// Of the lines from number `first` on, keeps the last for each key.
    #[inline]
    fn keep_last_per_key(&mut self, first: usize) {
        let Some(gone) = superseded((first..self.len()).map(|index| self.get(index).0)) else {
            return;
        };
        let kept = (first..).zip(gone).filter(|(_, gone)| !gone).map(|(index, _)| self.get(index));
        let kept: Vec<_> = kept.map(|(key, line)| (key.to_vec(), line.to_vec())).collect();
        self.truncate(first);
        for (key, line) in kept {
            self.keys.extend(key);
            self.text.extend(line);
            self.ends.push((self.keys.len(), self.text.len()));
        }
    }

    pub(super) fn clear(&mut self) {
        self.truncate(0);
    }

    fn truncate(&mut self, len: usize) {
        let (keys, text) = self.start_of(len);
        self.keys.truncate(keys);
        self.text.truncate(text);
        self.ends.truncate(len);
    }
}

#[inline]
fn are_distinct(hashes: &mut [u64]) -> bool {
    if hashes.len() <= 16 {
        return (1..hashes.len()).all(|at| !hashes[..at].contains(&hashes[at]));
    }
    hashes.sort_unstable();
    hashes.is_sorted_by(|a, b| a < b)
}

/// Equal for equal keys. It reads only the end of each part, where one row's keys tend to differ.
#[inline(always)]
fn hash_of_parts<'p>(parts: impl Iterator<Item = &'p [u8]>) -> u64 {
    let hash = |part: &[u8]| {
        foldhash::fast::FixedState::default().hash_one(&part[part.len().saturating_sub(16)..])
    };
    parts.fold(0, |all, part| all.rotate_left(17) ^ key::with_normal_part(part, hash))
}
