//! Checks that text is canonical JSON, in one pass.
//!
//! Generated readers drive the scanner member by member. Every method gives `None` for anything
//! but canonical text of the expected form; the caller then takes a slower path, which decides
//! whether the input is wrong or merely unusual.

use std::cmp::Ordering;

use serde::{Deserialize, Serialize};

use super::block::{Block, plain_prefix};
use super::{Format, Types, number, text};

/// Below `serde_json`'s limit of 128, so that it alone decides what is too deep.
pub(super) const MAX_DEPTH: usize = 100;

pub struct Scanner<'a> {
    text: &'a [u8],
    at: usize,
    depth: usize,
    members: Members,
}

/// Which members an object has, with a bit for each that a reader seeks. The last bit is for any other.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Members(u64);

impl Members {
    pub const UNKNOWN: Members = Members(1 << 63);

    /// Whether it is certain to have every member that `other` has.
    #[inline]
    pub fn covers(self, other: Members) -> bool {
        other.0 & (!self.0 | Members::UNKNOWN.0) == 0
    }
}

impl std::ops::BitOr for Members {
    type Output = Members;

    #[inline]
    fn bitor(self, other: Members) -> Members {
        Members(self.0 | other.0)
    }
}

impl<'a> Scanner<'a> {
    #[inline]
    pub fn new(text: &'a [u8]) -> Self {
        Scanner { text, at: 0, depth: 0, members: Members::UNKNOWN }
    }

    /// The members of the object that was scanned last.
    #[inline]
    pub fn members(&self) -> Members {
        self.members
    }

    #[inline]
    pub fn position(&self) -> usize {
        self.at
    }

    /// What has been scanned since `start`.
    #[inline]
    pub fn since(&self, start: usize) -> &'a [u8] {
        &self.text[start..self.at]
    }

    #[inline]
    pub fn rest(&self) -> &'a [u8] {
        &self.text[self.at..]
    }

    #[inline]
    pub fn peek(&self) -> Option<u8> {
        self.text.get(self.at).copied()
    }

    #[inline]
    fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.at += usize::from(found);
        found
    }

    #[inline]
    fn expect(&mut self, expected: &[u8]) -> Option<()> {
        self.rest().starts_with(expected).then(|| self.at += expected.len())
    }

    /// One value of any of `types`.
    #[inline(always)]
    pub fn value(&mut self, types: Types) -> Option<&'a [u8]> {
        let rest = self.rest();
        let quick = match rest.split_first()? {
            (b'"', inner) if types.overlaps(Types::STRING) => short_string(inner),
            (_, _) if types.overlaps(Types::INTEGER) => short_integer(rest),
            _ => None,
        };
        match quick {
            Some(length) => Some(self.take(length)),
            None => self.other_value(types),
        }
    }

    #[inline(always)]
    fn take(&mut self, length: usize) -> &'a [u8] {
        self.at += length;
        self.since(self.at - length)
    }

    #[inline(never)]
    fn other_value(&mut self, types: Types) -> Option<&'a [u8]> {
        let start = self.at;
        match self.peek()? {
            b'"' if types.overlaps(Types::STRING) => self.string()?,
            b'-' | b'0'..=b'9' if types.overlaps(Types::NUMBER) => {
                if !types.contains(self.number()?) {
                    return None;
                }
            }
            b'n' if types.overlaps(Types::NULL) => self.expect(b"null")?,
            b't' if types.overlaps(Types::BOOLEAN) => self.expect(b"true")?,
            b'f' if types.overlaps(Types::BOOLEAN) => self.expect(b"false")?,
            b'[' if types.overlaps(Types::ARRAY) => self.any_array()?,
            b'{' if types.overlaps(Types::OBJECT) => self.any_object()?,
            _ => return None,
        }
        Some(self.since(start))
    }

    /// One value of any of `types`, in `format` if it is a string. No such format allows a backslash.
    #[inline(always)]
    pub fn formatted(&mut self, types: Types, format: Format) -> Option<&'a [u8]> {
        match format {
            Format::Uuid if types.overlaps(Types::STRING) && starts_with_uuid(self.rest()) => {
                Some(self.take(38))
            }
            _ => self.other_formatted(types, format),
        }
    }

    #[inline(never)]
    fn other_formatted(&mut self, types: Types, format: Format) -> Option<&'a [u8]> {
        self.value(types).filter(|value| {
            if let [b'"', text @ .., b'"'] = value { format.accepts(text) } else { true }
        })
    }

    #[inline(never)]
    pub fn any(&mut self) -> Option<&'a [u8]> {
        self.value(Types::ANY)
    }

    fn any_array(&mut self) -> Option<()> {
        self.array(Scanner::any).map(drop)
    }

    fn any_object(&mut self) -> Option<()> {
        self.object(true)?.finish(self)
    }

    /// An array whose items `item` scans.
    #[inline]
    pub fn array(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Option<&'a [u8]>,
    ) -> Option<&'a [u8]> {
        let start = self.at;
        self.enter(b'[')?;
        if !self.eat(b']') {
            item(self)?;
            while self.eat(b',') {
                item(self)?;
            }
            self.expect(b"]")?;
        }
        self.depth -= 1;
        Some(self.since(start))
    }

    /// Starts an object. If it is not `open`, it may hold only the members that are sought.
    #[inline]
    pub fn object(&mut self, open: bool) -> Option<Object<'a>> {
        self.enter(b'{')?;
        Some(Object { last: None, open, sought: 0, members: Members::default() })
    }

    #[inline]
    fn enter(&mut self, bracket: u8) -> Option<()> {
        self.depth += 1;
        (self.eat(bracket) && self.depth <= MAX_DEPTH).then_some(())
    }

    #[inline]
    fn string(&mut self) -> Option<()> {
        let start = self.at + 1;
        let stop = start + plain_prefix(self.text.get(start..)?);
        if self.text.get(stop) == Some(&b'"') {
            self.at = stop + 1;
            return Some(());
        }
        self.uncommon_string(stop)
    }

    /// The rest of a string that holds an escape or more than ASCII.
    #[cold]
    fn uncommon_string(&mut self, mut at: usize) -> Option<()> {
        let unchecked = at;
        loop {
            at += match *self.text.get(at..)? {
                [b'"', ..] => break,
                [b'\\', b'"' | b'\\' | b'b' | b'f' | b'n' | b'r' | b't', ..] => 2,
                [b'\\', b'u', b'0', b'0', b'0', b'0'..=b'7' | b'b' | b'e' | b'f', ..]
                | [b'\\', b'u', b'0', b'0', b'1', b'0'..=b'9' | b'a'..=b'f', ..] => 6,
                [0x80..=0xff, ..] => 1,
                _ => return None,
            };
            at += plain_prefix(&self.text[at..]);
        }
        std::str::from_utf8(&self.text[unchecked..at]).ok()?;
        self.at = at + 1;
        Some(())
    }

    /// A number, giving the types that must all be allowed for it to pass unexamined. A field that
    /// has only some of them may need `500.0` turned into `500`, or may be a key with too many digits.
    #[inline]
    fn number(&mut self) -> Option<Types> {
        let rest = self.rest();
        let number = &rest[..text::number_len(rest)];
        self.at += number.len();
        let unsigned = number.strip_prefix(b"-").unwrap_or(number);
        let whole = unsigned.iter().take_while(|byte| byte.is_ascii_digit()).count();
        // No shorter decimal has the same float as one of up to 15 digits.
        let is_short = unsigned.len() <= 16;
        match unsigned.split_at(whole) {
            ([b'1'..=b'9', ..], []) if whole <= 18 => Some(Types::INTEGER),
            ([b'1'..=b'9', ..] | b"0", b".0") if is_short => Some(Types::NUMBER),
            // A float that is this small may be written with an exponent.
            (b"0", [b'.', b'0', b'0', b'0', b'0', ..]) => uncommon_number(number),
            ([b'1'..=b'9', ..] | b"0", [b'.', middle @ .., b'1'..=b'9'])
                if is_short && middle.iter().all(u8::is_ascii_digit) =>
            {
                Some(Types::FRACTION)
            }
            _ => uncommon_number(number),
        }
    }
}

/// The length of a string, given what follows its first quote, if it is short and plain.
#[inline(always)]
fn short_string(inner: &[u8]) -> Option<usize> {
    Block::first(inner)?.first_special().filter(|end| inner[*end] == b'"').map(|end| end + 2)
}

#[inline(always)]
fn short_integer(text: &[u8]) -> Option<usize> {
    let sign = usize::from(text[0] == b'-');
    let digits = &text[sign..];
    let count = Block::first(digits)?.first_non_digit()?;
    let is_canonical = digits[0] != b'0' || sign + count == 1;
    (count > 0 && is_canonical && matches!(digits[count], b',' | b'}' | b']'))
        .then_some(sign + count)
}

#[inline(never)]
fn starts_with_uuid(text: &[u8]) -> bool {
    matches!(text.first_chunk::<38>(), Some([b'"', uuid @ .., b'"']) if Format::Uuid.accepts(uuid))
}

fn uncommon_number(text: &[u8]) -> Option<Types> {
    let number = number::canonical(&serde_json::from_slice(text).ok()?)?;
    (number.as_str().as_bytes() == text).then(|| match () {
        () if number::is_long(&number) => Types::SCALAR,
        () if number::is_whole_float(&number) => Types::NUMBER,
        () => Types::of_number(&number),
    })
}

/// `serde_json` gives members of these names a meaning of its own, so it has to see them.
pub(super) fn is_reserved(label: &[u8]) -> bool {
    label.starts_with(b"\"$serde_json::private::")
}

/// A place among an object's members. Labels are names as JSON strings, sought in sorted order.
pub struct Object<'a> {
    last: Option<&'a [u8]>,
    open: bool,
    /// How many labels have been sought, and which members have been met.
    sought: u32,
    members: Members,
}

impl<'a> Object<'a> {
    /// Moves to the value of `label` and gives true, or stops where it would have been.
    #[inline(always)]
    pub fn seek(&mut self, scan: &mut Scanner<'a>, label: &'static [u8]) -> Option<bool> {
        let start = scan.at + usize::from(self.last.is_some());
        let end = start + label.len();
        let own = Members(1 << self.sought.min(63));
        self.sought += 1;
        if scan.text.get(end) == Some(&b':')
            && scan.text[start..end] == *label
            && (self.last.is_none() || scan.text[scan.at] == b',')
        {
            scan.at = end + 1;
            (self.last, self.members) = (Some(label), self.members | own);
            return Some(true);
        }
        let is_found = self.skip(scan, Some(label))?;
        self.members = self.members | if is_found { own } else { Members::default() };
        Some(is_found)
    }

    /// Moves to the value of a member that must be there.
    #[inline(always)]
    pub fn require(&mut self, scan: &mut Scanner<'a>, label: &'static [u8]) -> Option<()> {
        self.seek(scan, label)?.then_some(())
    }

    /// Moves past the end of the object.
    #[inline]
    pub fn finish(mut self, scan: &mut Scanner<'a>) -> Option<()> {
        if scan.peek()? != b'}' {
            self.skip(scan, None)?;
        }
        (scan.depth, scan.members) = (scan.depth - 1, self.members);
        scan.expect(b"}")
    }

    /// Passes over the members that sort before `target`, or over all of them.
    fn skip(&mut self, scan: &mut Scanner<'a>, target: Option<&[u8]>) -> Option<bool> {
        while scan.peek()? != b'}' {
            let before = scan.at;
            if self.last.is_some() {
                scan.expect(b",")?;
            }
            let label = scan.value(Types::STRING).filter(|label| !is_reserved(label))?;
            let place = target.map_or(Ordering::Less, |target| text::compare_labels(label, target));
            if place.is_gt() {
                scan.at = before;
                break;
            }
            if self.last.is_some_and(|last| text::compare_labels(last, label).is_ge()) {
                return None;
            }
            self.last = Some(label);
            scan.expect(b":")?;
            if place.is_eq() {
                return Some(true);
            }
            self.open.then_some(())?;
            self.members = self.members | Members::UNKNOWN;
            scan.any()?;
        }
        Some(false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shortcuts_for_numbers_agree_with_serde_json() {
        let runs = |digit: &str| Vec::from_iter((0..18).map(|count| digit.repeat(count)));
        let parts = [runs("0"), runs("9"), runs("10")].concat();
        for (whole, fraction) in parts.iter().flat_map(|a| parts.iter().map(move |b| (a, b))) {
            for (sign, last) in [("", ""), ("", "0"), ("", "3"), ("-", ""), ("-", "7")] {
                let text = format!("{sign}{whole}.{fraction}{last}");
                let expected = uncommon_number(text.as_bytes());
                assert!(Scanner::new(text.as_bytes()).number() == expected, "{text}");
            }
        }
    }
}
