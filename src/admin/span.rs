//! A length of time, as an operator writes it.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

/// Too few to reach the end of a `Duration`, where `humantime` can panic.
const MAX_DIGITS: usize = 10;

#[derive(Clone, Copy)]
pub(crate) struct Span(pub Duration);

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_short = text.bytes().filter(u8::is_ascii_digit).count() <= MAX_DIGITS;
        let parsed = is_short.then(|| humantime::parse_duration(text).ok()).flatten();
        parsed.map(Self).ok_or(format!("write 90s, 2h or 30days, in at most {MAX_DIGITS} digits"))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}
