//! A time in a filter.

use std::time::SystemTime;

use jiff::civil::DateTime;
use jiff::fmt::temporal::Pieces;
use jiff::tz::Offset;

use super::duration::HumanDuration;
use crate::Result;
use crate::common::clock::Timestamp;
use crate::common::instant::{refusal, system_time, with_zone};

/// Parses a time, a day, or a duration before now. A time without a zone is taken as UTC, in which
/// all times are shown.
pub(crate) fn in_filter(what: &'static str, text: Option<String>) -> Result<Option<SystemTime>> {
    let Some(text) = text.as_deref().map(str::trim) else { return Ok(None) };
    let in_utc = || {
        // Text that names a zone but has no offset must not be read as UTC.
        Pieces::parse(text).ok().filter(|it| it.time_zone_annotation().is_none())?;
        let time = Offset::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok()?;
        if text.contains(':') {
            tracing::info!("`{what}` has no time zone, and is taken as {time}");
        }
        Some(system_time(time))
    };
    let ago = || {
        Some(
            (Timestamp::from(SystemTime::now()) - HumanDuration::length_of(text.parse().ok()?)?)
                .into(),
        )
    };
    let forms = "write 2030-01-31T09:00:00Z, 2030-01-31, or 2h for two hours ago";
    with_zone(text).or_else(in_utc).or_else(ago).map(Some).ok_or_else(|| refusal(what, text, forms))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_filter_takes_an_instant_a_day_or_an_age() {
        let midnight = SystemTime::UNIX_EPOCH + Duration::from_secs(1_927_584_000);
        for text in ["2031-01-31", "2031-01-31 00:00", " 2031-01-31 01:00:00 +0100"] {
            assert_eq!(in_filter("time", Some(text.into())).unwrap().unwrap(), midnight);
        }
        for text in ["2h", "2 hours ago"] {
            assert_eq!(
                in_filter("time", Some(text.into())).unwrap().unwrap().elapsed().unwrap().as_secs()
                    / 3600,
                2
            );
        }
    }
}
