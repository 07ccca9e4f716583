//! Parses the time formats that people and scripts write in flags, queries and job files.

use std::time::SystemTime;

use jiff::civil::DateTime;
use jiff::fmt::rfc2822;

use crate::Error;
use crate::common::clock::Timestamp;

/// The forms with a space before the zone, in which Ruby, Git, Go and databases print a time.
const SPACED_FORMS: [&str; 2] = ["%F %T%.f %z", "%F %T%.f %:z"];

/// A time with its zone: ISO 8601, or RFC 2822 as in a mail's `Date`.
#[cfg(any(test, feature = "bullmq", feature = "cli"))]
pub(crate) fn instant(what: &'static str, text: &str) -> crate::Result<SystemTime> {
    with_zone(text.trim()).ok_or_else(|| refusal(what, text, "write it like 2030-01-31T09:00:00Z"))
}

pub(crate) fn with_zone(text: &str) -> Option<SystemTime> {
    let text = text.replace(" UTC", "Z");
    let spaced =
        || SPACED_FORMS.iter().find_map(|form| jiff::Timestamp::strptime(form, &text).ok());
    let in_mail = || rfc2822::DateTimeParser::new().parse_timestamp(&text).ok();
    text.parse().ok().or_else(spaced).or_else(in_mail).map(system_time)
}

pub(crate) fn system_time(time: jiff::Timestamp) -> SystemTime {
    Timestamp(time.as_millisecond()).into()
}

pub(crate) fn refusal(what: &'static str, text: &str, forms: &str) -> Error {
    let text = text.trim();
    match text.parse::<DateTime>() {
        Ok(local) => Error::invalid(
            what,
            format!(
                "{text:.64} has no time zone; write {local}Z for UTC, or add an offset such as +01:00"
            ),
        ),
        Err(_) => Error::invalid(
            what,
            format!("{:?} cannot be read as a time; {forms}", format!("{text:.64}")),
        ),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn one_instant_is_read_from_each_way_of_writing_it() {
        let nine_utc = SystemTime::UNIX_EPOCH + Duration::from_secs(1_927_616_400);
        for text in [
            "2031-01-31T09:00:00Z",
            " 2031-01-31t09:00:00.000z\n",
            "2031-01-31T10:00:00+0100",
            "2031-01-31T10:00+01:00",
            "2031-01-31 10:00:00+01",
            "2031-01-31 10:00:00 +0100",
            "2031-01-31 10:00:00.000 +01:00",
            "2031-01-31 09:00:00 UTC",
            "20310131T090000Z",
            "2031-01-31T10:00:00+01:00[Europe/Berlin]",
            "Fri, 31 Jan 2031 09:00:00 GMT",
        ] {
            assert_eq!(instant("time", text).unwrap(), nine_utc, "{text}");
        }
    }

    #[test]
    fn a_refusal_blames_the_zone_only_if_that_is_missing() {
        for (text, cause) in [
            ("2031-01-31 09:00", "no time zone; write 2031-01-31T09:00:00Z"),
            ("2031-01-31", "no time zone"),
            ("2031-02-31T09:00:00Z", "cannot be read"),
            ("01/02/2031 09:00 +01:00", "cannot be read"),
            ("2h", "cannot be read"),
        ] {
            let error = instant("time", text).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
