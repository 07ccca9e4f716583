//! Parses recurrences in the syntax of other schedulers, as long as their meaning is unambiguous.

use std::time::Duration;

use crate::store::Recurrence;
use crate::{Error, Result, limits};

/// Reads a cron expression, with the zone that was given beside it.
pub(crate) fn recurrence_of(written: &str, zone: Option<&str>) -> Result<Recurrence> {
    limits::check_id("cron expression", written, limits::ID_BYTES)?;
    let mut zone = zone.map(str::trim);
    let mut text = written.trim().trim_matches(['"', '\'']).trim();
    // Vixie cron, Kubernetes and Go's robfig/cron put the zone first.
    if let Some(rest) = after(text, "CRON_TZ=").or(after(text, "TZ=")) {
        let (own, expression) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
        if let Some(other) = zone.filter(|other| !other.eq_ignore_ascii_case(own)) {
            let problem = format!(
                "the expression names {own:?}, and `zone` or --zone names {other:?}; drop one"
            );
            return Err(Error::invalid("time zone", problem));
        }
        (zone, text) = (Some(own), expression.trim());
    }
    let within = |name| after(text, name)?.strip_suffix(')');
    if let Some(interval) = after(text, "@every").or(within("rate(")) {
        return every(interval_of(interval)?, zone);
    }
    let fields = Vec::from_iter(within("cron(").unwrap_or(text).split_whitespace());
    let fields = match fields[..] {
        // Amazon's EventBridge has no seconds, and ends with the year. Quartz has both.
        [_, _, day, _, weekday, _] if day == "?" || weekday == "?" || within("cron(").is_some() => {
            without_year(&fields, written)?
        }
        [_, _, _, _, _, _, "*"] => without_year(&fields, written)?,
        _ => &fields,
    };
    Ok(Recurrence::Cron { expression: fields.join(" "), zone: zone.unwrap_or("UTC").into() })
}

pub(super) fn every(interval: Duration, zone: Option<&str>) -> Result<Recurrence> {
    match zone {
        None => Ok(Recurrence::Every(interval)),
        Some(_) => Err(Error::invalid(
            "time zone",
            "an interval has none; drop it, or use a cron expression",
        )),
    }
}

/// Reads an interval such as `15m` or `2 hours`. Months and years have no fixed length, so they are refused.
pub(crate) fn interval_of(written: &str) -> Result<Duration> {
    let text = written.trim().to_lowercase();
    let refuse = |remedy: String| {
        Error::invalid("interval", format!("{:?} {remedy}", format!("{text:.40}")))
    };
    let by_calendar = |cron: &str| {
        refuse(format!("follows the calendar; use the cron expression \"{cron}\", as with --cron"))
    };
    if written.trim().strip_suffix('M').is_some_and(|count| count.trim().parse::<u32>().is_ok()) {
        let problem = "a capital M means months to some and minutes to others; write `min`, or use a cron expression";
        return Err(Error::invalid("interval", problem));
    }
    let span = match text.trim_start_matches('@') {
        "minute" => jiff::Span::new().minutes(1),
        "hour" | "hourly" => jiff::Span::new().hours(1),
        "day" | "daily" => jiff::Span::new().days(1),
        "week" | "weekly" => return Err(by_calendar("0 0 * * SUN")),
        "month" | "monthly" => return Err(by_calendar("0 0 1 * *")),
        "year" | "yearly" | "annually" => return Err(by_calendar("0 0 1 1 *")),
        length => length
            .parse()
            .map_err(|_| refuse("is no interval; write 90s, 15m, 2h or 7days".into()))?,
    };
    match i32::from(span.get_years()) * 12 + span.get_months() {
        0 => {}
        1 => return Err(by_calendar("0 0 1 * *")),
        12 => return Err(by_calendar("0 0 1 1 *")),
        months @ (2 | 3 | 4 | 6) => return Err(by_calendar(&format!("0 0 1 */{months} *"))),
        _ => {
            return Err(refuse(
                "has months, whose lengths differ; write days, or use a cron expression".into(),
            ));
        }
    }
    let length = span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok();
    length
        .and_then(|it| it.try_into().ok())
        .ok_or_else(|| refuse("is negative; write 15m, say".into()))
}

/// Removes the year field, which must be `*`. Numeric weekdays are refused, because the schedulers
/// that have a year field count Sunday as 1, so the number would mean another day here.
fn without_year<'f>(fields: &'f [&'f str], written: &str) -> Result<&'f [&'f str]> {
    let refuse = |remedy| Err(Error::invalid("cron expression", format!("{written:?} {remedy}")));
    let starts_with_digit = |part: &str| part.starts_with(|c: char| c.is_ascii_digit());
    match fields {
        [.., weekday, _] if weekday.split([',', '-']).any(starts_with_digit) => refuse(
            "has a year, and schedulers with one number their weekdays differently; write MON, TUE and so on",
        ),
        [rest @ .., "*"] => Ok(rest),
        _ => refuse("ends with a year; write `*` for that, or set a timer"),
    }
}

/// What follows a prefix, in whichever letter case.
fn after<'t>(text: &'t str, prefix: &str) -> Option<&'t str> {
    let (start, rest) = text.split_at_checked(prefix.len())?;
    start.eq_ignore_ascii_case(prefix).then_some(rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_other_schedulers_take_is_read_where_it_means_one_thing() {
        let cron = |expression: &str, zone: &str| Recurrence::Cron {
            expression: expression.into(),
            zone: zone.into(),
        };
        let minutes = |count| Recurrence::Every(Duration::from_mins(count));
        for (written, expected) in [
            (" \"0  2 * * *\" ", cron("0 2 * * *", "UTC")),
            ("CRON_TZ=Europe/Berlin 0 2 * * *", cron("0 2 * * *", "Europe/Berlin")),
            ("tz=Asia/Tokyo  @daily", cron("@daily", "Asia/Tokyo")),
            ("@every 5m", minutes(5)),
            ("@EVERY 1h30m", minutes(90)),
            ("rate(5 minutes)", minutes(5)),
            ("cron(0 12 * * ? *)", cron("0 12 * * ?", "UTC")),
            ("0 12 ? * MON-FRI *", cron("0 12 ? * MON-FRI", "UTC")),
            ("0 15 10 ? * MON#2 *", cron("0 15 10 ? * MON#2", "UTC")),
            ("0 0 12 * * ?", cron("0 0 12 * * ?", "UTC")),
        ] {
            assert_eq!(recurrence_of(written, None).unwrap(), expected, "{written}");
        }
    }

    #[test]
    fn what_is_ambiguous_is_refused_with_its_remedy() {
        for (written, zone, remedy) in [
            ("@every 1month", None, "\"0 0 1 * *\""),
            ("rate(3 months)", None, "\"0 0 1 */3 *\""),
            ("@every 1y", None, "\"0 0 1 1 *\""),
            ("@every 5 months", None, "write days"),
            ("@every 1M", None, "write `min`"),
            ("@every -5m", None, "is negative"),
            ("@every", None, "write 90s"),
            ("@every 5m", Some("UTC"), "an interval has none"),
            ("CRON_TZ=Asia/Tokyo 0 2 * * *", Some("UTC"), "--zone"),
            ("cron(0 12 ? * 2-6 *)", None, "write MON"),
            ("cron(0 12 * * ? 2031)", None, "ends with a year"),
        ] {
            let error = recurrence_of(written, zone).unwrap_err().to_string();
            assert!(error.contains(remedy), "{error}");
        }
    }
}
