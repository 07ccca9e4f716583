//! The JSON of the commands whose whole result is a few counts or names.

use serde::Serialize;

/// Only a variant's fields are written, and not its name.
#[derive(Serialize)]
#[serde(untagged)]
#[cfg_attr(not(feature = "mail"), allow(dead_code))]
pub(super) enum Summary<'a> {
    Setup { sharded: bool },
    Dashboard { url: &'a str },
    Publish { id: &'a str, duplicate: bool },
    Purge { events: u64, deliveries: u64, keys: u64 },
    Rebuild { deliveries: u64, keys: u64 },
    IntakeRetry { retried: u64 },
    IntakeDiscard { discarded: u64 },
    ScheduleRemove { removed: &'a str },
    SchedulePreview { instants: &'a [String] },
    MailSend { id: &'a str, duplicate: bool, cancelled: bool },
    MailPreview { subject: &'a str, text: Option<String>, html: Option<String> },
    MailPurge { jobs: u64 },
}
