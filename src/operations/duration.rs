//! A length of time, as an operator writes it.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use jiff::SpanRelativeTo;

use crate::common::retention::Period;
use crate::limits::Quantity;

/// The average lengths of a month and a year, since a retention has no calendar date to count from.
const MONTH: Duration = Duration::from_secs(2_630_016);
const YEAR: Duration = Duration::from_secs(31_557_600);

#[derive(Clone, Copy)]
pub(crate) struct HumanDuration(pub Duration);

impl HumanDuration {
    /// An age, without its fraction of a second.
    #[cfg(feature = "cli")]
    pub(super) fn of_seconds(seconds: f64) -> Self {
        Self(Duration::from_secs(seconds as u64))
    }

    /// The absolute length of `span`, which may be negative.
    pub(super) fn length_of(span: jiff::Span) -> Option<Duration> {
        let years = YEAR * span.get_years().unsigned_abs().into();
        let months = MONTH * span.get_months().unsigned_abs();
        let rest = span.years(0).months(0).to_duration(SpanRelativeTo::days_are_24_hours()).ok()?;
        Some(years + months + rest.unsigned_abs())
    }
}

impl FromStr for HumanDuration {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let span = match text.trim() {
            "0" => Some(jiff::Span::new()),
            text => text.parse().ok(),
        };
        let length = span.filter(|span| !span.is_negative()).and_then(Self::length_of);
        length.map(Self).ok_or("write 90s, 2h, 30days or 6months, of at most 19998 years")
    }
}

impl fmt::Display for HumanDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.written())
    }
}

/// A period of retention is a length, or `forever`.
impl FromStr for Period {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.replace([' ', '-'], "").eq_ignore_ascii_case("forever") {
            return Ok(Self::FOREVER);
        }
        let length = text
            .parse()
            .map_err(|_| "write forever, or 90s, 2h, 30days or 6months, of at most 19998 years");
        length.map(|HumanDuration(length)| Self::new(length))
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.finite() {
            Some(length) => write!(f, "for {}", HumanDuration(length)),
            None => f.write_str("for ever"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_is_read_as_written_and_printed_so_that_it_reads_back() {
        for (text, printed) in [
            ("0", "0s"),
            (" 90s\n", "1m 30s"),
            ("1500ms", "1s 500ms"),
            ("1.5h", "1h 30m"),
            ("2h30m", "2h 30m"),
            ("36 hours", "1day 12h"),
            ("30days", "30days"),
            ("2w", "14days"),
            ("P7D", "7days"),
            ("1month", "30days 10h 33m 36s"),
            ("1y", "365days 6h"),
        ] {
            let span: HumanDuration = text.parse().unwrap();
            assert_eq!(span.to_string(), printed);
            assert_eq!(printed.parse::<HumanDuration>().unwrap().0, span.0);
        }
        for text in ["", "7", "-1h", "1h ago", "soon", "20000y", "18446744073709551615s1000ms"] {
            assert!(text.parse::<HumanDuration>().is_err(), "{text}");
        }
    }
}
