//! A rate limit, as users state it.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Result, limits};

/// A limit on how much work may start within any period of a given length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredRate", into = "StoredRate")]
pub struct Rate {
    starts: u32,
    period: Duration,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredRate {
    starts: u32,
    period_micros: u64,
}

impl Rate {
    /// No limit. An operator sets this to lift one that the code has set.
    pub const UNLIMITED: Self = Self::new(u32::MAX, Duration::from_millis(1));

    /// At most `starts` in any `period`.
    pub const fn new(starts: u32, period: Duration) -> Self {
        Self { starts, period }
    }

    /// The most starts.
    pub fn starts(self) -> u32 {
        self.starts
    }

    /// The period.
    pub fn period(self) -> Duration {
        self.period
    }

    pub(crate) fn check(self) -> Result<()> {
        limits::check_range("starts of the rate limit", self.starts, 1..=u32::MAX)?;
        limits::check_wait("period of the rate limit", self.period)
    }
}

impl From<StoredRate> for Rate {
    fn from(StoredRate { starts, period_micros }: StoredRate) -> Self {
        let period = Duration::from_micros(period_micros);
        Self::new(starts.max(1), period.clamp(Duration::from_millis(1), limits::WAIT))
    }
}

impl From<Rate> for StoredRate {
    fn from(Rate { starts, period }: Rate) -> Self {
        Self { starts, period_micros: period.as_micros().try_into().unwrap_or(u64::MAX) }
    }
}

/// Uses the syntax of the command line, such as `100/s` or `5/10m`.
impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::UNLIMITED {
            return f.pad("none");
        }
        let period =
            jiff::fmt::friendly::SpanPrinter::new().unsigned_duration_to_string(&self.period);
        let unit = period.strip_prefix('1').filter(|unit| unit.chars().all(char::is_alphabetic));
        f.pad(&format!("{}/{}", self.starts, unit.unwrap_or(&period)))
    }
}
