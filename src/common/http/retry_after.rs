//! Reads how long an HTTP response asks the client to wait, from `Retry-After` or from the headers
//! of a rate limiter.

use std::time::{Duration, SystemTime};

use jiff::SignedDuration;
use jiff::fmt::rfc2822::DateTimeParser;
use reqwest::header::HeaderMap;

use crate::limits;

/// A number of seconds this large or larger is read as a Unix time, since nobody asks for a wait of
/// 31 years.
const UNIX_SECONDS: f64 = 1e9;
const UNIX_MILLISECONDS: f64 = 1e12;

const IN_MILLISECONDS: [&str; 2] = ["retry-after-ms", "x-ms-retry-after-ms"];
/// Rate limiters add these headers to every response, so they count as a request to wait only if
/// the status is 429.
const RESETS: [&str; 4] =
    ["ratelimit-reset", "x-ratelimit-reset-after", "x-ratelimit-reset", "x-rate-limit-reset"];

/// The requested wait, capped at [`limits::WAIT`]. `Retry-After` takes precedence, then the headers
/// in milliseconds, then the reset headers. If `Retry-After` or a reset header has several values,
/// the longest wait counts.
pub(super) fn read(status: u16, headers: &HeaderMap) -> Option<Duration> {
    let values = |name: &'static str| {
        headers.get_all(name).into_iter().filter_map(|it| Some(it.to_str().ok()?.trim()))
    };
    // A time is compared with the server's own clock, which may differ from ours.
    let now = values("date").find_map(date).unwrap_or_else(SystemTime::now);
    let longest = |name| values(name).filter_map(|text| wait(text, now)).max();
    let in_milliseconds = || {
        let mut texts = IN_MILLISECONDS.into_iter().flat_map(values);
        texts.find_map(|text| seconds(text.parse::<f64>().ok()? / 1000.0))
    };
    let until_reset = || {
        let of_used_up_quotas = values("ratelimit").flat_map(resets_of_used_up_quotas).max();
        of_used_up_quotas.or_else(|| RESETS.into_iter().find_map(longest))
    };
    let asked = longest("retry-after").or_else(in_milliseconds);
    asked.or_else(|| until_reset().filter(|_| status == 429)).map(|it| it.min(limits::WAIT))
}

/// Reads a date, a number, or a length with units such as `1m30s`. A proxy may have joined several with commas.
fn wait(text: &str, now: SystemTime) -> Option<Duration> {
    let until = |time: SystemTime| time.duration_since(now).ok();
    if let Some(time) = date(text) {
        return until(time);
    }
    let since_1970 = |it| until(SystemTime::UNIX_EPOCH.checked_add(seconds(it)?)?);
    let one = |text: &str| match text.parse::<f64>() {
        Ok(number @ UNIX_MILLISECONDS..) => since_1970(number / 1000.0),
        Ok(number @ UNIX_SECONDS..) => since_1970(number),
        Ok(number) => seconds(number),
        Err(_) => text.parse::<SignedDuration>().ok()?.try_into().ok(),
    };
    text.split(',').map(str::trim).filter_map(one).max()
}

fn seconds(number: f64) -> Option<Duration> {
    Duration::try_from_secs_f64(number).ok().filter(|it| !it.is_zero())
}

fn date(text: &str) -> Option<SystemTime> {
    httpdate::parse_http_date(text).ok().or_else(|| {
        let time = text.parse().or_else(|_| DateTimeParser::new().parse_timestamp(text));
        SystemTime::try_from(time.ok()?).ok()
    })
}

/// Reads `RateLimit`, which is `"minute";r=0;t=30, "day";r=90;t=7200`, or `limit=5, remaining=0, reset=30` in
/// an earlier draft of its standard.
fn resets_of_used_up_quotas(text: &str) -> impl Iterator<Item = Duration> {
    text.split(',').filter_map(|quota| {
        let field = |name: &str| {
            quota.split(';').find_map(|it| it.trim().strip_prefix(name)?.parse::<f64>().ok())
        };
        seconds(field("t=").filter(|_| field("r=") == Some(0.0)).or_else(|| field("reset="))?)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn asked(status: u16, lines: &'static str) -> Option<f64> {
        // This is the Unix time 1700000000.
        let lines = lines.lines().chain(["date: Tue, 14 Nov 2023 22:13:20 GMT"]);
        let header = |line: &'static str| {
            let (name, value) = line.split_once(':').unwrap();
            (name.parse().unwrap(), value.parse().unwrap())
        };
        read(status, &lines.map(header).collect()).map(|it| it.as_secs_f64())
    }

    #[test]
    fn each_form_of_a_wait_is_read_by_the_clock_of_its_server() {
        for lines in [
            "Retry-After: 90",
            "Retry-After: 90.0",
            "Retry-After: 90s",
            "Retry-After: 90 seconds",
            "Retry-After: 30, 90",
            "Retry-After: 30\nRetry-After: 90",
            "Retry-After: Tue, 14 Nov 2023 22:14:50 GMT",
            "Retry-After: Tuesday, 14-Nov-23 22:14:50 GMT",
            "Retry-After: Tue Nov 14 22:14:50 2023",
            "Retry-After: Tue, 14 Nov 2023 23:14:50 +0100",
            "Retry-After: 2023-11-14T22:14:50.000Z",
            "Retry-After: 1700000090",
            "Retry-After: 90\nX-RateLimit-Reset: 3000",
            "Retry-After: 0\nRateLimit-Reset: 90",
            "Retry-After-Ms: 90000",
            "x-ms-retry-after-ms: 90000",
            "RateLimit: limit=5, remaining=0, reset=90",
            r#"RateLimit: "minute"; r=0; t=90, "day";r=7;t=7200"#,
            "X-RateLimit-Reset: 1m30s",
            "X-RateLimit-Reset: 1700000090000",
            "X-RateLimit-Reset: 1700000500\nX-RateLimit-Reset-After: 90",
            "X-Rate-Limit-Reset: 1700000090",
        ] {
            assert_eq!(asked(429, lines), Some(90.0), "{lines}");
        }
        assert_eq!(asked(503, "Retry-After: 1.5"), Some(1.5));
        assert_eq!(asked(503, "Retry-After: 9999999999"), Some(limits::WAIT.as_secs_f64()));
    }

    #[test]
    fn what_names_no_time_ahead_asks_for_no_wait() {
        for lines in [
            "Retry-After: ",
            "Retry-After: soon",
            "Retry-After: -5",
            "Retry-After: -5s",
            "Retry-After: NaN",
            "Retry-After: 1e999",
            "Retry-After: Tue, 14 Nov 2023 22:00:00 GMT",
            "X-RateLimit-Reset: 1600000000",
        ] {
            assert_eq!(asked(429, lines), None, "{lines}");
        }
        assert_eq!(asked(500, "X-RateLimit-Reset: 90"), None);
    }
}
