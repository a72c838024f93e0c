//! Document times.

use serde_json::Value;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

/// Ticks of 100 ns since 1970, the unit of a version 1 UUID.
pub type Clock = i64;

/// When a document counts as published.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Stamp {
    /// At the time in its UUID.
    #[default]
    Own,
    Given(Option<Clock>),
}

pub const TICKS_PER_SECOND: Clock = 10_000_000;
const YEAR: Clock = 366 * 86_400 * TICKS_PER_SECOND;
/// Ticks from 1582-10-15, where UUIDs start counting, to 1970.
const UUID_EPOCH: Clock = 122_192_928_000_000_000;

#[inline]
pub fn parse_rfc3339(text: &[u8]) -> Option<Clock> {
    parse_whole_utc(text).or_else(|| {
        // The `time` crate takes any separator; Estuary does not.
        matches!(text.get(10), Some(b'T' | b't')).then_some(())?;
        let time = OffsetDateTime::parse(std::str::from_utf8(text).ok()?, &Rfc3339).ok()?;
        Some(time.unix_timestamp() * TICKS_PER_SECOND + Clock::from(time.nanosecond() / 100))
    })
}

/// The commonest form, at a third of the general parser's cost.
#[inline]
fn parse_whole_utc(text: &[u8]) -> Option<Clock> {
    let &[
        c0,
        c1,
        y0,
        y1,
        b'-',
        m0,
        m1,
        b'-',
        d0,
        d1,
        b'T',
        h0,
        h1,
        b':',
        n0,
        n1,
        b':',
        s0,
        s1,
        b'Z',
    ] = text
    else {
        return None;
    };
    let two = |tens: u8, ones: u8| {
        (tens.is_ascii_digit() && ones.is_ascii_digit()).then(|| (tens - b'0') * 10 + (ones - b'0'))
    };
    let year = i32::from(two(c0, c1)?) * 100 + i32::from(two(y0, y1)?);
    let date =
        time::Date::from_calendar_date(year, two(m0, m1)?.try_into().ok()?, two(d0, d1)?).ok()?;
    let time = date.with_hms(two(h0, h1)?, two(n0, n1)?, two(s0, s1)?).ok()?;
    Some(time.as_utc().unix_timestamp() * TICKS_PER_SECOND)
}

#[inline]
pub(crate) fn is_uuid(text: &[u8]) -> bool {
    const SHAPE: &[u8; 36] = b"00000000-0000-0000-0000-000000000000";
    let Ok(text) = <&[u8; 36]>::try_from(text) else { return false };
    // No early exit, so that the loop is vectorised.
    text.iter().zip(SHAPE).fold(true, |valid, (&byte, &shape)| {
        let hex = (byte.wrapping_sub(b'0') < 10) | ((byte | 0x20).wrapping_sub(b'a') < 6);
        valid & ((shape == b'-') & (byte == b'-') | (shape != b'-') & hex)
    })
}

/// The time in a version 1 UUID.
pub fn of_uuid(uuid: &[u8]) -> Option<Clock> {
    let uuid = std::str::from_utf8(uuid).ok().filter(|_| is_uuid(uuid))?;
    let part = |range| Clock::from_str_radix(uuid.get(range)?, 16).ok();
    (&uuid[14..15] == "1")
        .then_some((part(15..18)? << 48 | part(9..13)? << 32 | part(0..8)?) - UUID_EPOCH)
}

/// A version 1 UUID with this time, as Estuary gives a document inside a transaction.
pub fn to_uuid(clock: Clock) -> String {
    let ticks = clock.saturating_add(UUID_EPOCH).clamp(0, (1 << 60) - 1);
    format!(
        "{:08x}-{:04x}-1{:03x}-8001-010000000000",
        ticks & 0xffff_ffff,
        ticks >> 32 & 0xffff,
        ticks >> 48
    )
}

/// When Estuary published a document.
pub fn published_at(document: &Value) -> Option<Clock> {
    of_uuid(document["_meta"]["uuid"].as_str()?.as_bytes())
}

pub fn wall() -> Clock {
    (OffsetDateTime::now_utc().unix_timestamp_nanos() / 100) as Clock
}

/// UTC, without trailing zeros.
pub fn to_rfc3339(clock: Clock) -> String {
    let time = OffsetDateTime::from_unix_timestamp_nanos(i128::from(clock) * 100).ok();
    time.and_then(|time| time.format(&Rfc3339).ok())
        .unwrap_or_else(|| format!("{clock} ticks after 1970"))
}

/// Follows the clocks of one source's documents, in input order.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct ClockTracker {
    previous: Option<Clock>,
    latest: Option<Clock>,
    warned: bool,
}

impl ClockTracker {
    /// Notes a document's own clock. Gives a warning the first time that it jumps by over a year.
    pub fn observe(&mut self, clock: Clock) -> Option<String> {
        self.latest = self.latest.max(Some(clock));
        let previous =
            self.previous.replace(clock).filter(|previous| (clock - previous).abs() > YEAR)?;
        (!std::mem::replace(&mut self.warned, true)).then(|| {
            format!(
                "the clock jumps by over a year, from {} to {}",
                to_rfc3339(previous),
                to_rfc3339(clock)
            )
        })
    }

    pub fn latest(&self) -> Option<Clock> {
        self.latest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_time_is_the_same_clock() {
        let clock = parse_rfc3339(b"2026-03-01T10:00:00Z");
        assert_eq!(clock, Some(1_772_359_200 * TICKS_PER_SECOND));
        assert_eq!(parse_rfc3339(b"2026-03-01t11:30:00.000+01:30"), clock);
    }

    #[test]
    fn a_uuid_holds_its_time() {
        let clock = of_uuid(b"13814005-1DD2-11b2-8001-0123456789ab").unwrap();
        assert_eq!(to_rfc3339(clock), "1970-01-01T00:00:00.0000005Z");
        assert_eq!(of_uuid(to_uuid(clock << 50).as_bytes()), Some(clock << 50));
        assert_eq!(of_uuid(b"13814005-1dd2-41b2-8001-0123456789ab"), None);
    }
}
