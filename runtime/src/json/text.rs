//! Walks JSON text that is known to be well formed and free of white space.
//!
//! A *label* is a member's name as a JSON string, quotes included.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::ops::Range;

use super::scan::plain_prefix;

/// The length of the value at the start of `text`.
#[inline]
pub fn value_len(text: &[u8]) -> usize {
    match text[0] {
        b'"' => string_len(text),
        b'[' | b'{' => container_len(text),
        b'n' | b't' => 4,
        b'f' => 5,
        _ => number_len(text),
    }
}

/// The length of the string at the start of `text`, or more than all of it if it never ends.
#[inline]
pub(super) fn string_len(text: &[u8]) -> usize {
    let mut at = 1;
    while at < text.len() {
        at += plain_prefix(&text[at..]);
        match text.get(at) {
            Some(b'"') => return at + 1,
            Some(b'\\') => at += 2,
            _ => at += 1,
        }
    }
    text.len() + 1
}

#[inline]
pub(super) fn number_len(text: &[u8]) -> usize {
    text.iter().take_while(|b| matches!(b, b'0'..=b'9' | b'-' | b'+' | b'.' | b'e' | b'E')).count()
}

fn container_len(text: &[u8]) -> usize {
    let (mut at, mut depth) = (0, 0usize);
    loop {
        match text[at] {
            b'"' => at += string_len(&text[at..]) - 1,
            b'[' | b'{' => depth += 1,
            b']' | b'}' if depth == 1 => return at + 1,
            b']' | b'}' => depth -= 1,
            _ => {}
        }
        at += 1;
    }
}

/// The items of an array.
#[inline]
pub fn items(array: &[u8]) -> Items<'_> {
    Items(&array[1..])
}

pub struct Items<'a>(&'a [u8]);

impl<'a> Iterator for Items<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        if matches!(self.0, [] | [b']' | b'}', ..]) {
            return None;
        }
        let (item, rest) = self.0.split_at(value_len(self.0));
        self.0 = &rest[1..];
        Some(item)
    }
}

/// The labels and values of an object.
#[inline]
pub fn members(object: &[u8]) -> Members<'_> {
    Members(items(object))
}

pub struct Members<'a>(Items<'a>);

impl<'a> Iterator for Members<'a> {
    type Item = (&'a [u8], &'a [u8]);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        Some((self.0.next()?, self.0.next()?))
    }
}

/// The member of canonical `value` with `label`, if it is an object that has one.
#[inline]
pub fn member<'a>(value: &'a [u8], label: &[u8]) -> Option<&'a [u8]> {
    if value[0] != b'{' {
        return None;
    }
    members(value).find(|(found, _)| *found == label).map(|(_, value)| value)
}

/// The label of `name`.
pub fn label(name: &str) -> Vec<u8> {
    let mut label = Vec::new();
    super::write(&mut label, name);
    label
}

/// The contents of a string, or `None` if an escape in it is not Unicode.
#[inline]
pub fn unescape(string: &[u8]) -> Option<Cow<'_, [u8]>> {
    let inner = &string[1..string.len() - 1];
    if !inner.contains(&b'\\') {
        return Some(Cow::Borrowed(inner));
    }
    serde_json::from_slice::<String>(string).ok().map(|text| Cow::Owned(text.into_bytes()))
}

/// Whether `text` stands for itself between quotes.
#[inline]
pub fn is_plain(text: &[u8]) -> bool {
    plain_prefix(text) == text.len()
}

/// Orders labels by the names they spell.
#[inline]
pub fn compare_labels(left: &[u8], right: &[u8]) -> Ordering {
    let (a, b) = (&left[1..left.len() - 1], &right[1..right.len() - 1]);
    for (x, y) in a.iter().zip(b) {
        if *x == b'\\' || *y == b'\\' {
            return unescape(left).cmp(&unescape(right));
        }
        if x != y {
            return x.cmp(y);
        }
    }
    a.len().cmp(&b.len())
}

/// The parts of a canonical object that remain around some of its members, for putting other
/// values in their place. Finding them is most of the cost, so they can be used many times.
#[derive(Default)]
pub struct Gaps(Vec<Range<usize>>);

impl Gaps {
    /// Finds the runs of `object`'s members before, between and after the sorted `labels`.
    pub fn find(&mut self, object: &[u8], labels: &[&[u8]]) {
        self.0.clear();
        let mut rest = members(object).peekable();
        let mut at = 1;
        for label in labels {
            let start = at;
            while let Some((found, value)) = rest.next_if(|m| compare_labels(m.0, label).is_lt()) {
                at += found.len() + value.len() + 2;
            }
            self.0.push(start..at.max(start + 1) - 1);
            if let Some((found, value)) = rest.next_if(|(found, _)| found == label) {
                at += found.len() + value.len() + 2;
            }
        }
        let end = object.len() - 1;
        self.0.push(at.min(end)..end);
    }

    /// Writes `object` with each label set to its value, or left out if it has none.
    #[inline]
    pub fn fill<'v>(
        &self,
        out: &mut Vec<u8>,
        object: &[u8],
        labels: &[&[u8]],
        mut values: impl Iterator<Item = Option<&'v [u8]>>,
    ) {
        let mut separator = b'{';
        for (index, gap) in self.0.iter().enumerate() {
            if !gap.is_empty() {
                out.push(std::mem::replace(&mut separator, b','));
                out.extend_from_slice(&object[gap.clone()]);
            }
            if let Some(Some(value)) = values.next() {
                out.push(std::mem::replace(&mut separator, b','));
                out.extend_from_slice(labels[index]);
                out.push(b':');
                out.extend_from_slice(value);
            }
        }
        out.extend_from_slice(if separator == b'{' { b"{}" } else { b"}" });
    }
}

/// Canonical `object` with the sorted `labels` set to `values`; `None` removes a member.
pub fn splice(object: &[u8], labels: &[&[u8]], values: &[Option<&[u8]>]) -> Vec<u8> {
    let (mut gaps, mut out) = (Gaps::default(), Vec::with_capacity(object.len() + 32));
    gaps.find(object, labels);
    gaps.fill(&mut out, object, labels, values.iter().copied());
    out
}
