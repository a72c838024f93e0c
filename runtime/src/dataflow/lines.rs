//! Where generated code puts the documents that are to be written.

use super::program::superseded;
use super::row::hash;
use super::{Keep, Row};
use crate::json::text;
use crate::semantics::key;
use crate::sql::{Context, Outcome, Value, document};

/// Gives the documents that one row stands for, each after its key.
pub type Render = for<'a> fn(&'a Context, Row<'a>, &mut Lines) -> Outcome<'a, ()>;

/// What is made of the keys.
#[derive(Clone, Copy, Default, PartialEq)]
enum Keys {
    #[default]
    Kept,
    /// Only enough to tell that those of one row all differ.
    Hashed,
    Ignored,
}

/// Documents, each between a prefix and a suffix.
#[derive(Default)]
pub struct Lines {
    pub(super) text: Vec<u8>,
    prefix: Vec<u8>,
    suffix: &'static [u8],
    mode: Keys,
    hashes: Vec<u64>,
    keys: Vec<u8>,
    /// Where each key ends, and each line.
    ends: Vec<(usize, usize)>,
}

impl Lines {
    /// Bare documents, which can be had one by one with their keys.
    pub(super) fn keyed() -> Lines {
        Lines::default()
    }

    /// Only the text, ready to be written.
    pub(super) fn framed((prefix, suffix): (&[u8], &'static [u8]), keep: Keep) -> Lines {
        let mode = if keep == Keep::LastPerKey { Keys::Hashed } else { Keys::Ignored };
        Lines { prefix: prefix.to_vec(), suffix, mode, ..Lines::default() }
    }

    /// Adds the documents of one row.
    #[inline]
    pub(super) fn add_row<E>(
        &mut self,
        keep: Keep,
        render: impl Fn(&mut Lines) -> Result<(), E>,
    ) -> Result<(), E> {
        let (mode, start) = (self.mode, (self.keys.len(), self.text.len()));
        if mode == Keys::Hashed {
            self.hashes.clear();
            render(self)?;
            self.hashes.sort_unstable();
            if self.hashes.is_sorted_by(|a, b| a < b) {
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
        let key = key.bytes().unwrap_or_default();
        match self.mode {
            Keys::Kept => self.keys.extend_from_slice(key),
            Keys::Hashed => self.hashes.push(hash_of_parts(text::items(key))),
            Keys::Ignored => {}
        }
    }

    /// Gives the parts of the key of the next document.
    #[inline]
    pub fn key_parts(&mut self, parts: &[Value<'_>]) {
        let parts = parts.iter().map(|part| part.bytes().unwrap_or(b"null"));
        match self.mode {
            Keys::Kept => key::write(&mut self.keys, parts),
            Keys::Hashed => self.hashes.push(hash_of_parts(parts)),
            Keys::Ignored => {}
        }
    }

    #[inline(always)]
    fn line(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        self.text.extend_from_slice(&self.prefix);
        write(&mut self.text);
        self.suffix.iter().for_each(|byte| self.text.push(*byte));
        if self.mode == Keys::Kept {
            self.ends.push((self.keys.len(), self.text.len()));
        }
    }

    pub fn document(&mut self, document: Value<'_>) {
        self.line(|out| out.extend_from_slice(document.bytes().unwrap_or_default()));
    }

    /// Gives the document that [`document::splice`] would, without making it first.
    pub fn splice(
        &mut self,
        cx: &Context,
        base: Value<'_>,
        labels: &'static [&'static [u8]],
        fields: &[Value<'_>],
    ) {
        self.line(|out| document::write_spliced(cx, out, base, labels, fields));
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

/// Equal for equal keys.
#[inline]
fn hash_of_parts<'p>(parts: impl Iterator<Item = &'p [u8]>) -> u64 {
    parts.fold(0, |all, part| all.rotate_left(17) ^ key::with_normal_part(part, hash))
}
