//! Rewrites JSON as canonical text, without building a tree.

use std::ops::Range;

use smallvec::SmallVec;

use super::Types;
use super::scan::{MAX_DEPTH, Scanner, is_reserved};
use super::text;

/// Appends the canonical form of the value that starts `text`, and gives what follows it, less
/// leading white space. `None` means malformed, or nested too deeply to be sure.
pub fn canonicalize<'a>(text: &'a [u8], out: &mut Vec<u8>) -> Option<&'a [u8]> {
    let mut rewriter = Rewriter { rest: text, out };
    rewriter.value(0)?;
    rewriter.skip_space();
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
}

impl Rewriter<'_, '_> {
    fn skip_space(&mut self) {
        while let [b' ' | b'\t' | b'\r' | b'\n', rest @ ..] = self.rest {
            self.rest = rest;
        }
    }

    /// Copies `byte` if it comes next.
    fn copy(&mut self, byte: u8) -> bool {
        self.skip_space();
        let Some(rest) = self.rest.strip_prefix(&[byte]) else { return false };
        self.rest = rest;
        self.out.push(byte);
        true
    }

    fn value(&mut self, depth: usize) -> Option<()> {
        if depth >= MAX_DEPTH {
            None
        } else if self.copy(b'{') {
            self.object(depth + 1)
        } else if self.copy(b'[') {
            self.list(b']', |rewriter| rewriter.value(depth + 1))
        } else {
            self.scalar()
        }
    }

    fn list(&mut self, close: u8, mut item: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        if self.copy(close) {
            return Some(());
        }
        item(self)?;
        while self.copy(b',') {
            item(self)?;
        }
        self.copy(close).then_some(())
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

    fn object(&mut self, depth: usize) -> Option<()> {
        let start = self.out.len();
        let mut members = SmallVec::<[Written; 16]>::new();
        self.list(b'}', |rewriter| {
            rewriter.skip_space();
            let label_start = rewriter.out.len();
            rewriter.rest.starts_with(b"\"").then_some(())?;
            rewriter.scalar()?;
            let label = label_start..rewriter.out.len();
            (!is_reserved(&rewriter.out[label.clone()]) && rewriter.copy(b':')).then_some(())?;
            rewriter.value(depth)?;
            members.push(Written { label, end: rewriter.out.len() });
            Some(())
        })?;
        sort_members(self.out, start, &mut members);
        Some(())
    }
}

/// Puts the members written from `start` in order. Of equal names, the last stays.
fn sort_members(out: &mut Vec<u8>, start: usize, members: &mut SmallVec<[Written; 16]>) {
    let order = |a: &Written, b: &Written| {
        text::compare_labels(&out[a.label.clone()], &out[b.label.clone()])
    };
    if members.is_sorted_by(|a, b| order(a, b).is_lt()) {
        return;
    }
    members.reverse();
    members.sort_by(order);
    members.dedup_by(|a, b| order(a, b).is_eq());
    let unsorted = start..out.len();
    for member in members {
        out.extend_from_within(member.label.start..member.end);
        out.push(b',');
    }
    out.pop();
    out.push(b'}');
    out.drain(unsorted);
}
