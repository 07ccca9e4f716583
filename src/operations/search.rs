//! A search for the mail that belongs to something, and what it finds.

use super::views::RelatedMail;
use crate::EventRecord;

/// What the mail may belong to.
#[derive(Default)]
#[cfg_attr(not(feature = "mail"), allow(dead_code))]
pub(super) struct MailSearch<'a> {
    /// The ids of events, latest first.
    pub event_ids: &'a [String],
    /// The first few of those events.
    pub latest: &'a [EventRecord],
    pub correlation: Option<&'a str>,
    pub job: Option<&'a str>,
    /// Leaves out the mail of any other subscriber.
    pub subscriber: Option<&'a str>,
}

#[derive(Default)]
pub(super) struct FoundMail {
    pub mail: RelatedMail,
    /// Whether any mail that was found has the correlation id that was searched for.
    pub is_of_correlation: bool,
    /// What was left out.
    pub notes: Vec<String>,
}
