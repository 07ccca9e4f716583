//! The instants at which a schedule ticks.

use std::time::Duration;

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule, Year};
use jiff::ZonedDateTime;
use jiff::tz::TimeZone;

use crate::common::clock::Timestamp;
use crate::store::Recurrence;
use crate::{Error, Result, limits};

const LEAST_INTERVAL: Duration = Duration::from_secs(1);
/// Counting a cron expression's ticks computes each one, so the count is capped at this.
const MOST_COUNTED: usize = 1000;

pub(crate) enum Calendar {
    Cron {
        cron: Box<Cron>,
        zone: TimeZone,
        /// Whether the expression names specific hours. If not, it ticks all day long in any time
        /// zone.
        names_hours: bool,
    },
    /// Ticks at each multiple of this many milliseconds since 1970, so that no deploy shifts the
    /// ticks.
    Every(i64),
}

impl Calendar {
    pub fn new(recurrence: &Recurrence) -> Result<Self> {
        match recurrence {
            Recurrence::Cron { expression, zone } => {
                let (cron, names_hours) = parse(expression)?;
                let calendar =
                    Self::Cron { cron: Box::new(cron), zone: time_zone(zone)?, names_hours };
                let never = format!("{expression:?} matches no date; check its day and its month");
                calendar
                    .next_after(Timestamp(0))
                    .ok_or(Error::invalid("cron expression", never))?;
                Ok(calendar)
            }
            Recurrence::Every(interval) => {
                limits::check_range("interval", *interval, LEAST_INTERVAL..=limits::DELAY)?;
                Ok(Self::Every((Timestamp(0) + *interval).0))
            }
        }
    }

    pub fn next_after(&self, time: Timestamp) -> Option<Timestamp> {
        match self {
            Self::Cron { cron, zone, .. } => {
                let next = cron.find_next_occurrence(&whole_second(time, zone)?, false);
                Some(Timestamp(next.ok()?.timestamp().as_millisecond()))
            }
            Self::Every(millis) => (time.0 / millis + 1).checked_mul(*millis).map(Timestamp),
        }
    }

    /// The number of ticks from `first`, which must be a tick, up to but excluding `end`.
    pub fn count(&self, first: Timestamp, end: Timestamp) -> u64 {
        if let Self::Every(millis) = self {
            return (end.0 - first.0).max(0).unsigned_abs().div_ceil(millis.unsigned_abs());
        }
        let ticks = std::iter::successors(Some(first), |tick| self.next_after(*tick));
        ticks.take_while(|tick| *tick < end).take(MOST_COUNTED).count() as u64
    }

    /// The instant at which the local time in this calendar's zone equals the local time in
    /// `other`'s zone at `time`. `None` unless both are cron calendars and this one names specific
    /// hours.
    pub fn same_local_time(&self, time: Timestamp, other: &Self) -> Option<Timestamp> {
        let (Self::Cron { zone, names_hours: true, .. }, Self::Cron { zone: other_zone, .. }) =
            (self, other)
        else {
            return None;
        };
        let local = other_zone.to_datetime(jiff::Timestamp::from_millisecond(time.0).ok()?);
        Some(Timestamp(zone.to_ambiguous_timestamp(local).earlier().ok()?.as_millisecond()))
    }

    /// The last tick from `first`, which must be a tick, up to `now`. It searches forward only, so
    /// that it agrees with [`next_after`](Self::next_after) around daylight saving changes.
    pub fn latest(&self, first: Timestamp, now: Timestamp) -> Timestamp {
        let mut latest = first;
        let mut stride = now.since(first);
        loop {
            match self.next_after(latest + stride).filter(|next| *next <= now) {
                Some(next) => latest = next,
                None if stride.is_zero() => return latest,
                None => stride /= 2,
            }
        }
    }
}

/// Parses a cron expression. The flag says whether the expression names specific hours.
fn parse(expression: &str) -> Result<(Cron, bool)> {
    limits::check_id("cron expression", expression, limits::ID_BYTES)?;
    // In a crontab, a field that begins with a star changes how daylight saving is handled, and
    // whether both the day and the weekday must match. The parser does not infer that, so it is
    // configured here.
    let fields = Vec::from_iter(expression.split_whitespace());
    let has_star = |fields: &[&str]| fields.iter().any(|field| field.starts_with(['*', '?']));
    let (is_fixed_time, needs_both_days) = match fields[..] {
        [ref time @ .., day, _, weekday] => (!has_star(time), has_star(&[day, weekday])),
        _ => (false, false),
    };
    let rule = if is_fixed_time { FixedTimeRule::All } else { FixedTimeRule::NoWildcard };
    let parser = CronParser::builder().year(Year::Disallowed).fixed_time_rule(rule);
    let names_hours = match fields[..] {
        [.., hour, _, _, _] => !has_star(&[hour]),
        _ => !expression.eq_ignore_ascii_case("@hourly"),
    };
    let cron = parser.dom_and_dow(needs_both_days).build().parse(expression);
    cron.map(|cron| (cron, names_hours)).map_err(|error| {
        let cause = match fields.len() {
            count if count < 5 && expression.contains('@') || (5..=6).contains(&count) => {
                error.to_string()
            }
            count => format!("it has {count} fields"),
        };
        let problem = format!(
            "{expression:?} cannot be read ({}); write minute, hour, day, month and weekday, as in \
             \"30 2 * * MON-FRI\", perhaps with seconds before them",
            cause.trim_end_matches('.')
        );
        Error::invalid("cron expression", problem)
    })
}

fn time_zone(name: &str) -> Result<TimeZone> {
    limits::check_id("time zone", name, limits::NAME_BYTES)?;
    TimeZone::get(name).ok().filter(|zone| !zone.is_unknown()).ok_or_else(|| {
        let problem =
            format!("{name:?} is not known; use an IANA name such as Europe/Berlin, or UTC");
        Error::invalid("time zone", problem)
    })
}

fn whole_second(time: Timestamp, zone: &TimeZone) -> Option<ZonedDateTime> {
    Some(jiff::Timestamp::from_second(time.0 / 1000).ok()?.to_zoned_datetime(zone.clone()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn calendar(expression: &str, zone: &str) -> Result<Calendar> {
        Calendar::new(&super::super::recurrence_of(expression, Some(zone))?)
    }

    fn at(time: &str) -> Timestamp {
        Timestamp(format!("{time}Z").parse::<jiff::Timestamp>().unwrap().as_millisecond())
    }

    #[test]
    fn expressions_mean_what_they_do_in_a_crontab() {
        let berlin = "Europe/Berlin";
        for (expression, zone, from, expected) in [
            // The clocks skip 02:30, and then show it twice.
            ("30 2 * * *", berlin, "2031-03-29T12:00", ["2031-03-30T01:00", "2031-03-31T00:30"]),
            ("30 2 * * *", berlin, "2031-10-25T12:00", ["2031-10-26T00:30", "2031-10-27T01:30"]),
            ("30 2,14 * * *", berlin, "2031-10-26T00:00", ["2031-10-26T00:30", "2031-10-26T13:30"]),
            (
                "30 0-23/2 * * *",
                berlin,
                "2031-10-26T00:00",
                ["2031-10-26T00:30", "2031-10-26T03:30"],
            ),
            ("30 * * * *", berlin, "2031-10-26T00:00", ["2031-10-26T00:30", "2031-10-26T01:30"]),
            // Either the day or the weekday must match, but both must if one of them begins with a
            // star. Sunday is 0 and 7.
            ("0 0 13 * 5", "UTC", "2031-01-09T00:00", ["2031-01-10T00:00", "2031-01-13T00:00"]),
            ("0 0 */2 * 5", "UTC", "2031-01-01T00:00", ["2031-01-03T00:00", "2031-01-17T00:00"]),
            ("0 0 * * 7", "UTC", "2031-01-01T00:00", ["2031-01-05T00:00", "2031-01-12T00:00"]),
            ("0 0 * * 0", "UTC", "2031-01-05T00:00", ["2031-01-12T00:00", "2031-01-19T00:00"]),
            (
                " 0  9\t* jan Mon ",
                " europe/berlin",
                "2031-01-01T00:00",
                ["2031-01-06T08:00", "2031-01-13T08:00"],
            ),
            (
                "*/20 * * * * *",
                "utc",
                "2031-01-01T00:00:19.5",
                ["2031-01-01T00:00:20", "2031-01-01T00:00:40"],
            ),
            ("@daily", "UTC", "2031-01-01T00:00", ["2031-01-02T00:00", "2031-01-03T00:00"]),
            ("0 0 29 2 *", "UTC", "2031-01-01T00:00", ["2032-02-29T00:00", "2036-02-29T00:00"]),
        ] {
            let calendar = calendar(expression, zone).unwrap();
            let first = calendar.next_after(at(from)).unwrap();
            let second = calendar.next_after(first).unwrap();
            assert_eq!([first, second], expected.map(at), "{expression} from {from}");
            assert_eq!(calendar.latest(first, Timestamp(second.0 - 1)), first, "{expression}");
            assert_eq!(calendar.latest(first, second), second, "{expression}");
        }
    }

    #[test]
    fn the_latest_of_years_of_ticks_is_found_without_a_visit_to_each() {
        let now = at("2041-05-06T07:08:09.5");
        for calendar in [calendar("* * * * * *", "UTC").unwrap(), Calendar::Every(1000)] {
            assert_eq!(calendar.latest(at("2031-01-01T00:00"), now), at("2041-05-06T07:08:09"));
        }
    }

    #[test]
    fn a_refusal_names_its_cause() {
        for (expression, zone, cause) in [
            ("0 2 * *", "UTC", "it has 4 fields"),
            ("0 0 2 * * * 2031", "UTC", "it has 7 fields"),
            ("0 24 * * *", "UTC", "out of bounds"),
            ("0 0 30 2 *", "UTC", "matches no date"),
            ("@reboot", "UTC", "@reboot is not supported"),
            ("0 2 * * *", "Europe/Bonn", "\"Europe/Bonn\" is not known"),
        ] {
            let error = calendar(expression, zone).err().unwrap().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
