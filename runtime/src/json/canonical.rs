//! Rewrites JSON as canonical text, without building a tree.

use std::ops::Range;

use smallvec::SmallVec;

use super::Types;
use super::block::plain_prefix;
use super::scan::{MAX_DEPTH, Scanner, is_reserved};
use super::text;

/// Appends the canonical form of the value that starts `text`, and gives what follows it, less
/// leading white space. `None` means malformed, or nested too deeply to be sure.
pub fn canonicalize<'a>(text: &'a [u8], out: &mut Vec<u8>) -> Option<&'a [u8]> {
    let mut rewriter = Rewriter { rest: text, out };
    rewriter.value(0)?;
    rewriter.peek();
    Some(rewriter.rest)
}

struct Rewriter<'a, 'o> {
    rest: &'a [u8],
    out: &'o mut Vec<u8>,
}

/// Where a member was written: its label, and the end of its value.
struct Written {
    label: Range<usize>,
    end: usize,
    /// The first bytes of its name, which decide most comparisons. It is 0 unless they stand for themselves.
    leading: u128,
}

impl Rewriter<'_, '_> {
    /// Passes over white space, and gives the byte after it.
    #[inline(always)]
    fn peek(&mut self) -> Option<u8> {
        while let [b' ' | b'\t' | b'\r' | b'\n', rest @ ..] = self.rest {
            self.rest = rest;
        }
        self.rest.first().copied()
    }

    /// Copies `byte` if it comes next.
    #[inline(always)]
    fn copy(&mut self, byte: u8) -> bool {
        let is_next = self.rest.first() == Some(&byte) || self.peek() == Some(byte);
        if is_next {
            self.rest = &self.rest[1..];
            self.out.push(byte);
        }
        is_next
    }

    #[inline(always)]
    fn value(&mut self, depth: usize) -> Option<()> {
        match self.peek().filter(|_| depth < MAX_DEPTH)? {
            b'"' => self.string().map(drop),
            b'{' => self.object(depth + 1),
            b'[' => self.array(depth + 1),
            _ => self.scalar(),
        }
    }

    #[inline(always)]
    fn list(&mut self, close: u8, mut item: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        if self.copy(close) {
            return Some(());
        }
        loop {
            item(self)?;
            if !self.copy(b',') {
                return self.copy(close).then_some(());
            }
        }
    }

    /// Gives the string's first 16 bytes as a number, or 0 if it is not plain.
    #[inline(always)]
    fn string(&mut self) -> Option<u128> {
        let length = plain_prefix(&self.rest[1..]);
        if self.rest.get(1 + length) != Some(&b'"') {
            return self.scalar().map(|()| 0);
        }
        let (string, start) = (self.rest, self.out.len());
        self.rest = &string[length + 2..];
        // Copying a fixed number of bytes takes no call.
        match string.first_chunk::<48>().filter(|bytes| length + 2 <= bytes.len()) {
            Some(bytes) => self.out.extend_from_slice(bytes),
            None => self.out.extend_from_slice(&string[..length + 2]),
        }
        self.out.truncate(start + length + 2);
        let after_name = u128::MAX.unbounded_shr(8 * length.min(16) as u32);
        Some(string[1..].first_chunk().map_or(0, |bytes| u128::from_be_bytes(*bytes) & !after_name))
    }

    fn scalar(&mut self) -> Option<()> {
        let length = if let Some(canonical) = Scanner::new(self.rest).value(Types::SCALAR) {
            self.out.extend_from_slice(canonical);
            canonical.len()
        } else {
            let length = match self.rest.first()? {
                b'"' => text::string_len(self.rest),
                _ => text::number_len(self.rest),
            };
            super::write(self.out, &super::parse(self.rest.get(..length)?).ok()?);
            length
        };
        self.rest = &self.rest[length..];
        Some(())
    }

    fn array(&mut self, depth: usize) -> Option<()> {
        self.copy(b'[');
        self.list(b']', |rewriter| rewriter.value(depth))
    }

    fn object(&mut self, depth: usize) -> Option<()> {
        self.copy(b'{');
        let (start, mut members) = (self.out.len(), SmallVec::<[Written; 16]>::new());
        self.list(b'}', |rewriter| {
            rewriter.peek().filter(|first| *first == b'"')?;
            let (label_start, leading) = (rewriter.out.len(), rewriter.string()?);
            let label = label_start..rewriter.out.len();
            (!is_reserved(&rewriter.out[label.clone()]) && rewriter.copy(b':')).then_some(())?;
            rewriter.value(depth)?;
            members.push(Written { label, end: rewriter.out.len(), leading });
            Some(())
        })?;
        sort_members(self.out, start, &members);
        Some(())
    }
}

/// Puts the members written from `start` in order. Of equal names, the last stays.
fn sort_members(out: &mut Vec<u8>, start: usize, members: &[Written]) {
    let order = |a: &Written, b: &Written| match (a.leading, b.leading) {
        (left @ 1.., right @ 1..) if left != right => left.cmp(&right),
        _ => text::compare_labels(&out[a.label.clone()], &out[b.label.clone()]),
    };
    if members.is_sorted_by(|a, b| order(a, b).is_lt()) {
        return;
    }
    let mut sorted: SmallVec<[&Written; 16]> = members.iter().rev().collect();
    sorted.sort_by(|a, b| order(a, b));
    sorted.dedup_by(|a, b| order(a, b).is_eq());
    let unsorted = start..out.len();
    for member in sorted {
        out.extend_from_within(member.label.start..member.end);
        out.push(b',');
    }
    out.pop();
    out.push(b'}');
    out.drain(unsorted);
}
