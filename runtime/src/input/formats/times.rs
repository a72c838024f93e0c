//! Dates and times as people and programs write them, and their RFC 3339 forms.

use time::{Date, Month};

use crate::json::Format;
use crate::run::flags::DateOrder;

const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];

pub const AMBIGUOUS: &str = "may have its day or its month first; give --date-order dmy or mdy";
pub const NO_CENTURY: &str =
    "has a year of two digits, which may be of any century; save it with four";
const NO_DATE: &str = "is not a date, such as 2026-01-31";
const NO_TIME: &str = "is not a time, such as 09:30:00";

/// A date, and the time of that day if one is given.
pub struct Moment {
    date: Date,
    pub time: Option<TimeOfDay>,
}

pub struct TimeOfDay {
    /// As `09:30:00.5`.
    clock: String,
    /// As `Z` or `+01:00`.
    pub offset: Option<String>,
}

fn number(text: &str, most_digits: usize) -> Option<u16> {
    (text.len() <= most_digits && text.bytes().all(|byte| byte.is_ascii_digit()))
        .then(|| text.parse().ok())?
}

fn month_named(word: &str) -> Option<u16> {
    let word = Some(word.to_ascii_lowercase()).filter(|word| word.len() >= 3)?;
    MONTHS.iter().zip(1..).find(|(month, _)| month.starts_with(&word)).map(|(_, number)| number)
}

fn date_of(year: &str, month: Option<u16>, day: &str) -> Result<Date, &'static str> {
    let date = || {
        let (month, day) = (u8::try_from(month?).ok()?, number(day, 2)? as u8);
        Date::from_calendar_date(number(year, 4)?.into(), Month::try_from(month).ok()?, day).ok()
    };
    match (date(), year.len()) {
        (Some(date), 4) => Ok(date),
        (Some(_), 2) => Err(NO_CENTURY),
        _ => Err(NO_DATE),
    }
}

fn read_date(text: &str, order: Option<DateOrder>) -> Result<Date, &'static str> {
    let parts = text.split(['-', '/', '.', ',', ' ']).filter(|part| !part.is_empty());
    let month = |part: &str| number(part, 2).or_else(|| month_named(part));
    match parts.take(4).collect::<Vec<_>>()[..] {
        [all] if all.len() == 8 && all.is_ascii() => {
            date_of(&all[..4], month(&all[4..6]), &all[6..])
        }
        [year, second, day] if year.len() == 4 && month_named(year).is_none() => {
            date_of(year, month(second), day)
        }
        [first, day, year] if month_named(first).is_some() => date_of(year, month(first), day),
        [day, second, year] if month_named(second).is_some() => date_of(year, month(second), day),
        [first, second, year] => {
            let (dmy, mdy) =
                (date_of(year, month(second), first), date_of(year, month(first), second));
            // Whoever writes dates with points puts the day first.
            match (order.or(text.contains('.').then_some(DateOrder::Dmy)), dmy, mdy) {
                (Some(DateOrder::Dmy), Err(NO_DATE), Ok(_)) => {
                    Err("has its month first, unlike the other dates")
                }
                (Some(DateOrder::Mdy), Ok(_), Err(NO_DATE)) => {
                    Err("has its day first, unlike the other dates")
                }
                (None, Ok(one), Ok(other)) if one != other => Err(AMBIGUOUS),
                (Some(DateOrder::Mdy), _, date) | (None, Err(NO_DATE), date) | (_, date, _) => date,
            }
        }
        _ => Err(NO_DATE),
    }
}

impl TimeOfDay {
    pub fn read(text: &str) -> Result<TimeOfDay, &'static str> {
        TimeOfDay::parse(&text.to_ascii_uppercase()).ok_or(NO_TIME)
    }

    fn parse(text: &str) -> Option<TimeOfDay> {
        let is_of_clock = |c: char| c.is_ascii_digit() || ":.,".contains(c);
        let (clock, rest) = text.split_at(text.find(|c| !is_of_clock(c)).unwrap_or(text.len()));
        let (clock, fraction) = clock.split_once(['.', ',']).unwrap_or((clock, ""));
        let (hour, minute, second) = match clock.split(':').take(4).collect::<Vec<_>>()[..] {
            [hour, minute] if fraction.is_empty() => (hour, minute, "00"),
            [hour, minute, second] => (hour, minute, second),
            _ => return None,
        };
        let (hour, rest) = (number(hour, 2)?, rest.trim_start());
        let (hour, zone) = match rest.split_at_checked(2) {
            Some((half @ ("AM" | "PM"), zone)) if (1..=12).contains(&hour) => {
                (hour % 12 + if half == "PM" { 12 } else { 0 }, zone.trim_start())
            }
            _ => (hour, rest),
        };
        let offset = match zone.trim_start_matches("UTC").trim_start_matches("GMT").replace(':', "")
        {
            _ if zone.is_empty() => None,
            zero if ["", "Z", "+00", "+0000"].contains(&&*zero) => Some("Z".into()),
            hours if hours.len() == 3 => Some(format!("{hours}:00")),
            both => both
                .split_at_checked(3)
                .map(|(hours, minutes)| Some(format!("{hours}:{minutes}")))?,
        };
        let fraction = fraction.trim_end_matches('0');
        let point = if fraction.is_empty() { "" } else { "." };
        let time =
            TimeOfDay { clock: format!("{hour:02}:{minute}:{second}{point}{fraction}"), offset };
        Format::Time.accepts(time.to_rfc3339().as_bytes()).then_some(time)
    }

    /// One without an offset counts as UTC.
    pub fn to_rfc3339(&self) -> String {
        [&self.clock, self.offset.as_deref().unwrap_or("Z")].concat()
    }
}

impl Moment {
    /// Fails with what is wrong with it, as the end of a sentence.
    pub fn read(text: &str, order: Option<DateOrder>) -> Result<Moment, &'static str> {
        let Some((before, _)) = text.split_once(':') else {
            return read_date(text, order).map(|date| Moment { date, time: None });
        };
        let date = before.trim_end_matches(|c: char| c.is_ascii_digit());
        let time = &text[date.len()..];
        let date = read_date(date.strip_suffix(['T', 't']).unwrap_or(date), order)?;
        let time = TimeOfDay::read(time)
            .or(Err("is not a date and a time, such as 2026-01-31 09:30:00+01:00"))?;
        Ok(Moment { date, time: Some(time) })
    }

    /// The order that `text` shows, if only one makes it a date.
    pub fn order_shown(text: &str) -> Option<DateOrder> {
        match [DateOrder::Dmy, DateOrder::Mdy].map(|order| Moment::read(text, Some(order)).is_ok())
        {
            [true, false] => Some(DateOrder::Dmy),
            [false, true] => Some(DateOrder::Mdy),
            _ => None,
        }
    }

    pub fn to_date(&self) -> Result<String, &'static str> {
        match &self.time {
            Some(time) if time.clock != "00:00:00" => {
                Err("has a time of day, but the field is a date")
            }
            _ => Ok(self.date.to_string()),
        }
    }

    pub fn to_date_time(&self) -> String {
        let time = self.time.as_ref().map_or("00:00:00Z".into(), TimeOfDay::to_rfc3339);
        format!("{}T{time}", self.date)
    }
}

/// What an integer counts. A unit is given as its nanoseconds.
#[derive(Clone, Copy, PartialEq)]
pub enum Epoch {
    DaysSince1970,
    SinceMidnight(i64),
    Since1970(i64),
}

impl Epoch {
    pub const MILLISECONDS: i64 = 1_000_000;
    pub const MICROSECONDS: i64 = 1_000;
    pub const NANOSECONDS: i64 = 1;

    /// Fails with what is wrong with `count`, as the end of a sentence.
    pub fn to_rfc3339(self, count: i128) -> Result<String, &'static str> {
        const DAY: i128 = 86_400_000_000_000;
        let unit = match self {
            Epoch::DaysSince1970 => DAY,
            Epoch::SinceMidnight(unit) | Epoch::Since1970(unit) => unit.into(),
        };
        let nanoseconds = count.saturating_mul(unit);
        let time = time::OffsetDateTime::from_unix_timestamp_nanos(nanoseconds).ok();
        let text =
            time.and_then(|time| time.format(&time::format_description::well_known::Rfc3339).ok());
        match (self, text) {
            (Epoch::SinceMidnight(_), Some(text)) if (0..DAY).contains(&nanoseconds) => {
                Ok(text[11..].into())
            }
            (Epoch::SinceMidnight(_), _) => Err("is not a time of day"),
            (Epoch::DaysSince1970, Some(text)) => Ok(text[..10].into()),
            (_, text) => text.ok_or("is beyond the years 0 to 9999"),
        }
    }
}
