//! `syncSchedule`: when a destination that has caught up is written to.

use flowc_runtime::error::{Error, Result};
use flowc_runtime::output::materialize::Schedule;
use flowc_runtime::semantics::clock::{Clock, TICKS_PER_SECOND};
use jiff::civil::Time;
use jiff::tz::{Offset, TimeZone};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

const MINUTE: Clock = 60 * TICKS_PER_SECOND;
/// This period and the next are Estuary's defaults.
const USUAL_PERIOD: Clock = 30 * MINUTE;
const SLOW_PERIOD: Clock = 240 * MINUTE;
const DAYS: [&str; 7] = ["su", "m", "t", "w", "th", "f", "s"];

/// The schedule as a `config` spells it. A missing setting is empty.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct SyncSchedule {
    sync_frequency: String,
    timezone: String,
    fast_sync_start_time: String,
    fast_sync_stop_time: String,
    fast_sync_enabled_days: String,
}

/// The times at which the schedule's own frequency holds.
struct Window {
    zone: TimeZone,
    start: Time,
    stop: Time,
    /// Whether each weekday is enabled, starting with Sunday.
    days: [bool; 7],
}

impl Window {
    fn contains(&self, time: Clock) -> bool {
        let local = self
            .zone
            .to_datetime(Timestamp::from_second(time / TICKS_PER_SECOND).unwrap_or_default());
        let (is_after_start, is_before_stop) =
            (local.time() >= self.start, local.time() < self.stop);
        self.days[local.weekday().to_sunday_zero_offset() as usize]
            && if self.start < self.stop {
                is_after_start && is_before_stop
            } else {
                is_after_start || is_before_stop
            }
    }
}

fn time_of(text: &str) -> Option<Time> {
    let (hour, minute) = text.split_once(':')?;
    Time::new(hour.parse().ok()?, minute.parse().ok()?, 0, 0).ok()
}

fn zone_of(text: &str) -> Option<TimeZone> {
    let Some((sign @ ("+" | "-"), offset)) = text.split_at_checked(1) else {
        return TimeZone::get(text).ok();
    };
    let seconds = time_of(offset)?.duration_since(Time::midnight()).as_secs() as i32;
    Offset::from_seconds(if sign == "-" { -seconds } else { seconds }).ok().map(TimeZone::fixed)
}

fn days_of(text: &str) -> Option<[bool; 7]> {
    let number = |day: &str| DAYS.iter().position(|known| known.eq_ignore_ascii_case(day.trim()));
    let mut days = [text.is_empty(); 7];
    for range in text.split_terminator(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last) = (number(first)?, number(last)?);
        (0..=(last + 7 - first) % 7).for_each(|later| days[(first + later) % 7] = true);
    }
    Some(days)
}

/// Writes fall on the multiples of a period, so that several tasks wake a warehouse together.
fn next_multiple(after: Clock, period: Clock) -> Clock {
    if period == 0 { after } else { (after / period + 1) * period }
}

impl SyncSchedule {
    pub fn to_schedule(&self) -> Result<Schedule> {
        let wrong = |name: &str, example: &str| {
            Error::new(format!("its `syncSchedule.{name}` is missing or cannot be read"))
                .hint(format!("write it as {example}"))
        };
        let period = match &*self.sync_frequency {
            "" => Some(USUAL_PERIOD),
            text => text
                .parse::<SignedDuration>()
                .ok()
                .and_then(|period| u32::try_from(period.as_secs()).ok())
                .map(|seconds| Clock::from(seconds) * TICKS_PER_SECOND),
        };
        let period = period.ok_or_else(|| wrong("syncFrequency", "`0s`, `30s`, `5m` or `1h`"))?;
        if [&self.fast_sync_start_time, &self.fast_sync_stop_time, &self.fast_sync_enabled_days]
            .iter()
            .all(|given| given.is_empty())
        {
            return Ok(Box::new(move |last| next_multiple(last, period)));
        }
        let window = Window {
            zone: zone_of(&self.timezone)
                .ok_or_else(|| wrong("timezone", "`Europe/Vienna` or `+01:00`"))?,
            start: time_of(&self.fast_sync_start_time)
                .ok_or_else(|| wrong("fastSyncStartTime", "`09:00`"))?,
            stop: time_of(&self.fast_sync_stop_time)
                .ok_or_else(|| wrong("fastSyncStopTime", "`17:00`"))?,
            days: days_of(&self.fast_sync_enabled_days)
                .ok_or_else(|| wrong("fastSyncEnabledDays", "`M-F` or `Su,T,Th-S`"))?,
        };
        Ok(Box::new(move |last| {
            let (fast, slow) = (next_multiple(last, period), next_multiple(last, SLOW_PERIOD));
            (fast..slow)
                .step_by(MINUTE as usize)
                .find(|time| window.contains(*time))
                .unwrap_or(slow)
        }))
    }
}

#[cfg(test)]
mod tests {
    use flowc_runtime::semantics::clock::{parse_rfc3339, to_rfc3339};
    use serde_json::json;

    use super::*;

    #[test]
    fn the_frequency_holds_within_the_window_and_four_hours_outside() {
        let config = json!({"syncFrequency": "15m", "timezone": "America/New_York", "fastSyncStartTime": "9:00", "fastSyncStopTime": "17:00", "fastSyncEnabledDays": "M-F"});
        let schedule = SyncSchedule::deserialize(config).unwrap().to_schedule().unwrap();
        for (last, next) in [
            ("2026-07-01T15:07:00Z", "2026-07-01T15:15:00Z"),
            ("2026-07-01T12:00:00Z", "2026-07-01T13:00:00Z"),
            ("2026-01-07T12:00:00Z", "2026-01-07T14:00:00Z"),
            ("2026-07-01T20:50:00Z", "2026-07-02T00:00:00Z"),
            ("2026-07-04T12:00:00Z", "2026-07-04T16:00:00Z"),
        ] {
            assert_eq!(to_rfc3339(schedule(parse_rfc3339(last.as_bytes()).unwrap())), next);
        }
    }
}
