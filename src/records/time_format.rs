//! The forms in which a collection may keep its due times.

use std::time::Duration;

use mongodb::bson::{Bson, DateTime, Document, doc};

use crate::common::clock::Timestamp;

/// The furthest that a time zone is ahead of UTC.
const LARGEST_OFFSET: Duration = Duration::from_secs(14 * 3600);

/// How a collection keeps the [due time](super::Fields::available_at) of its records. A retry writes
/// it in the same form.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum TimeFormat {
    /// A BSON date.
    #[default]
    Date,
    /// A number of seconds since 1970.
    Seconds,
    /// A number of milliseconds since 1970.
    Milliseconds,
    /// ISO 8601 text, such as `2030-01-31T09:00:00+01:00`. Without an offset it is UTC.
    Text,
}

impl TimeFormat {
    /// What a due time must be, for an error.
    pub(super) fn description(self) -> &'static str {
        match self {
            Self::Date => "a date",
            Self::Seconds => "a number of seconds",
            Self::Milliseconds => "a number of milliseconds",
            Self::Text => "a time as ISO 8601 text",
        }
    }

    /// A due time as it is stored. Seconds are rounded up, so that nothing runs early.
    pub(super) fn encode(self, time: Timestamp) -> Bson {
        let time = time.min(Timestamp::NEVER);
        match self {
            Self::Date => time.into(),
            Self::Seconds => (time.0 + 999).div_euclid(1000).into(),
            Self::Milliseconds => time.0.into(),
            Self::Text => {
                DateTime::from_millis(time.0).try_to_rfc3339_string().unwrap_or_default().into()
            }
        }
    }

    /// An expression for the time at `path` as a date, or null if it is not in this form. The server
    /// is the only reader of due times, so a claim's filter and its results cannot disagree.
    pub(super) fn as_date(self, path: &str) -> Document {
        let stored = format!("${path}");
        let from_number = |milliseconds: f64| {
            let scaled = doc! { "$multiply": [&stored, milliseconds] };
            let date = doc! { "$convert": { "input": scaled, "to": "date", "onError": null } };
            doc! { "$cond": [{ "$isNumber": &stored }, date, null] }
        };
        match self {
            Self::Date => {
                doc! { "$cond": [{ "$eq": [{ "$type": &stored }, "date"] }, &stored, null] }
            }
            Self::Seconds => from_number(1000.0),
            Self::Milliseconds => from_number(1.0),
            Self::Text => doc! { "$dateFromString": { "dateString": &stored, "onError": null } },
        }
    }

    /// A filter for the records that are due. It is written as "not later than `now`", so that it
    /// also matches a due time that is missing, null or in another format, and can still use an
    /// index.
    pub(super) fn not_after(self, path: &str, now: Timestamp) -> Document {
        let not_above = |bound: Bson| doc! { path: { "$not": { "$gt": bound } } };
        match self {
            Self::Date | Self::Milliseconds => not_above(self.encode(now)),
            Self::Seconds => not_above((now.0 as f64 / 1000.0).into()),
            // Text sorts by its local time whatever its offset, so the index only narrows the
            // search, and `$expr` decides. Text that sorts at or above "21" is hardly a real time.
            // It is included so that its record fails visibly instead of waiting forever.
            Self::Text => doc! {
                "$or": [not_above(self.encode(now + LARGEST_OFFSET)), { path: { "$gte": "21" } }],
                "$expr": { "$lte": [self.as_date(path), now] },
            },
        }
    }
}
