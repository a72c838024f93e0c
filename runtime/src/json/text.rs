//! Walks JSON text that is known to be well formed and free of white space.
//!
//! A *label* is a member's name as a JSON string, quotes included.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::ops::Range;

use super::block::{self, container_len, plain_prefix};

/// The length of the value at the start of `text`.
#[inline(always)]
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
#[inline(always)]
pub(super) fn string_len(text: &[u8]) -> usize {
    let at = 1 + plain_prefix(&text[1..]);
    if text.get(at) == Some(&b'"') { at + 1 } else { uncommon_string_len(text, at) }
}

#[inline(never)]
fn uncommon_string_len(text: &[u8], mut at: usize) -> usize {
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
    if !block::contains(inner, b'\\') {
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
#[inline(always)]
pub fn compare_labels(left: &[u8], right: &[u8]) -> Ordering {
    // Most names differ in a first byte that stands for itself.
    let is_plain = |byte: u8| byte > b'"' && byte != b'\\';
    match (left[1], right[1]) {
        (a, b) if a != b && is_plain(a) && is_plain(b) => a.cmp(&b),
        _ => compare_similar_labels(left, right),
    }
}

fn compare_similar_labels(left: &[u8], right: &[u8]) -> Ordering {
    if left == right {
        return Ordering::Equal;
    }
    let (a, b) = (&left[1..left.len() - 1], &right[1..right.len() - 1]);
    match a.iter().zip(b).find(|(x, y)| x != y || **x == b'\\') {
        Some((b'\\', _) | (_, b'\\')) => unescape(left).cmp(&unescape(right)),
        Some((x, y)) => x.cmp(y),
        None => a.len().cmp(&b.len()),
    }
}

/// The parts of a canonical object that remain around some of its members, for putting other
/// values in their place. Finding them is most of the cost, so they can be used many times.
#[derive(Default)]
pub struct Gaps(Vec<Range<usize>>);

impl Gaps {
    /// Finds the runs of `object`'s members before, between and after the sorted `labels`.
    pub fn find(&mut self, object: &[u8], labels: &[&[u8]]) {
        self.0.clear();
        let (mut at, end) = (1, object.len() - 1);
        let name_at = |at: usize| (at < end).then(|| &object[at..at + string_len(&object[at..])]);
        let mut name = name_at(at);
        for label in labels {
            let mut gap = at..at;
            while let Some(found) = name {
                let order = compare_labels(found, label);
                if order.is_gt() {
                    break;
                }
                at += found.len() + 1;
                at += value_len(&object[at..]) + 1;
                name = name_at(at);
                if order.is_eq() {
                    break;
                }
                gap.end = at - 1;
            }
            self.0.push(gap);
        }
        self.0.push(at.min(end)..end);
    }

    /// Writes `object` with each label set to its value, or left out if it has none.
    pub fn fill<'v>(
        &self,
        out: &mut Vec<u8>,
        object: &[u8],
        labels: &[&[u8]],
        values: impl Iterator<Item = Option<&'v [u8]>>,
    ) {
        self.fill_with(out, object, |members| {
            labels.iter().zip(values).for_each(|(label, value)| members.set_text(label, value))
        })
    }

    /// As [`Gaps::fill`], but `set` gives the value of each label in turn.
    #[inline(always)]
    pub fn fill_with(&self, out: &mut Vec<u8>, object: &[u8], set: impl FnOnce(&mut Splicer)) {
        let start = out.len();
        let mut splicer = Splicer { out, object, gaps: self.0.iter() };
        set(&mut splicer);
        splicer.copy_gap();
        // Each member was written after a comma, and the first one's becomes the brace.
        match out.get_mut(start) {
            Some(comma) => *comma = b'{',
            None => out.push(b'{'),
        }
        out.push(b'}');
    }
}

/// Writes the members of an object that is being spliced.
pub struct Splicer<'s> {
    out: &'s mut Vec<u8>,
    object: &'s [u8],
    gaps: std::slice::Iter<'s, Range<usize>>,
}

impl Splicer<'_> {
    /// A gap is copied with the byte before it, which then becomes its comma.
    #[inline(always)]
    fn copy_gap(&mut self) {
        if let Some(gap) = self.gaps.next().filter(|gap| !gap.is_empty()) {
            let start = self.out.len();
            self.out.extend_from_slice(&self.object[gap.start - 1..gap.end]);
            self.out[start] = b',';
        }
    }

    fn set_text(&mut self, label: &[u8], value: Option<&[u8]>) {
        self.copy_gap();
        value
            .into_iter()
            .flat_map(|value| [b",", label, b":", value])
            .for_each(|piece| self.out.extend_from_slice(piece));
    }

    /// Sets the next label, which `lead` has between a comma and a colon, or leaves it out.
    #[inline(always)]
    pub fn set<const N: usize>(&mut self, lead: &[u8; N], value: Option<&[u8]>) {
        self.copy_gap();
        if let Some(value) = value {
            self.out.extend_from_slice(lead);
            self.out.extend_from_slice(value);
        }
    }
}

/// Canonical `object` with the sorted `labels` set to `values`; `None` removes a member.
pub fn splice(object: &[u8], labels: &[&[u8]], values: &[Option<&[u8]>]) -> Vec<u8> {
    let (mut gaps, mut out) = (Gaps::default(), Vec::with_capacity(object.len() + 32));
    gaps.find(object, labels);
    gaps.fill(&mut out, object, labels, values.iter().copied());
    out
}

/// As `String::from_utf8_lossy`, but several times as fast on text that is valid.
#[inline]
pub fn lossy(text: &[u8]) -> Cow<'_, str> {
    std::str::from_utf8(text).map_or_else(|_| String::from_utf8_lossy(text), Cow::Borrowed)
}
