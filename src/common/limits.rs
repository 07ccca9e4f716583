//! The bounds on what callers pass in. Anything beyond them is refused before a write.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::{Error, Result};

/// The largest payload, in bytes of JSON.
pub const PAYLOAD_BYTES: usize = 256 * 1024;
/// The most levels of lists and objects in a payload, as JSON.
pub const PAYLOAD_DEPTH: usize = 127;
/// The most events in one `publish_all`.
pub const BATCH_EVENTS: usize = 10_000;
/// The most bytes of payloads and headers in one `publish_all`.
pub const BATCH_BYTES: usize = 16 * 1024 * 1024;
/// The longest key, tenant, subject, event id, correlation id, causation id or header name, in bytes.
pub const ID_BYTES: usize = 512;
/// The longest event type, subscriber id or queue name, in bytes.
pub const NAME_BYTES: usize = 128;
/// The most subjects that an event or a mail names, beside those that it inherits.
pub const SUBJECTS: usize = 64;
/// The most bytes of an export.
pub const EXPORT_BYTES: usize = 256 * 1024 * 1024;
/// The most headers on an event.
pub const HEADERS: usize = 64;
/// The most bytes in all the header names and values of an event.
pub const HEADER_BYTES: usize = 16 * 1024;
/// The most event types that a subscriber handles, former names included.
pub const TYPES_PER_SUBSCRIBER: usize = 64;
/// The most handlers that one subscriber or mail worker runs at once.
pub const CONCURRENCY: usize = 1024;
/// The most events in one call of a batch handler.
pub const HANDLER_BATCH: usize = 1024;
/// The longest delay. A longer wait that a handler asks for is cut to this.
pub const DELAY: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
/// The longest timeout, deadline, grace period, lease or poll interval.
pub const WAIT: Duration = Duration::from_secs(24 * 3600);
/// The longest stored error text, in bytes. Longer text is cut.
pub const ERROR_BYTES: usize = 2048;
/// The most items on a page of a list.
pub const PAGE_ITEMS: usize = 1000;

/// Where counts stop, unless an operator [says otherwise](crate::Operator::count_up_to).
pub const COUNT: u64 = 1_000_000;
/// The most recipients of a mail: to, cc and bcc together.
pub const MAIL_RECIPIENTS: usize = 100;
/// The most attachments of a mail.
pub const MAIL_ATTACHMENTS: usize = 64;
/// The longest subject or header value of a mail, in bytes.
pub const MAIL_LINE_BYTES: usize = 900;
/// The most that an outbox's own limits on a mail's size can be raised to, in bytes.
pub const MAIL_STORED_BYTES: usize = 2 * 1024 * 1024;
/// The largest mail once it is rendered and its attachments are fetched, in bytes.
pub const MAIL_BYTES: usize = 25 * 1024 * 1024;
/// The most mails in one `enqueue_all`, or from one handler.
pub const BATCH_MAILS: usize = 1000;
/// The most bytes that those mails take in the store.
pub const BATCH_MAIL_BYTES: usize = 12 * 1024 * 1024;

/// Checks a name that programmers choose, which ends up in ids and logs.
pub(crate) fn check_name(what: &'static str, name: &str) -> Result<()> {
    check_id(what, name, NAME_BYTES)?;
    if name.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-:".contains(&b)) {
        return Ok(());
    }
    let problem = format!("{name:?} may hold only ASCII letters, digits, `.`, `_`, `-` and `:`");
    Err(Error::invalid(what, problem))
}

/// Checks free text that identifies something. The error never repeats the text.
pub(crate) fn check_id(what: &'static str, text: &str, max_bytes: usize) -> Result<()> {
    if (1..=max_bytes).contains(&text.len()) {
        return Ok(());
    }
    Err(Error::invalid(what, format!("it has {} bytes; use 1 to {max_bytes}", text.len())))
}

/// A type whose values `check_range` can check and print.
pub(crate) trait Quantity: PartialOrd + std::fmt::Debug {
    /// Formats the value for an error message.
    fn written(&self) -> String {
        format!("{self:?}")
    }
}

impl Quantity for u32 {}
impl Quantity for u64 {}
impl Quantity for usize {}
impl Quantity for f64 {}

/// Uses the syntax of the command line, such as `1day 12h`.
impl Quantity for Duration {
    fn written(&self) -> String {
        const DAY_SECONDS: u64 = 24 * 3600;
        let days = self.as_secs() / DAY_SECONDS;
        let rest = *self - Duration::from_secs(days * DAY_SECONDS);
        let clock = jiff::fmt::friendly::SpanPrinter::new().unsigned_duration_to_string(&rest);
        let unit = if days == 1 { "day" } else { "days" };
        match days {
            0 => clock,
            _ if rest.is_zero() => format!("{days}{unit}"),
            _ => format!("{days}{unit} {clock}"),
        }
    }
}

pub(crate) fn check_range<T: Quantity>(
    what: &'static str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    let [value, low, high] = [&value, range.start(), range.end()].map(T::written);
    Err(Error::invalid(what, format!("it is {value}; use {low} to {high}")))
}

pub(crate) fn check_wait(what: &'static str, wait: Duration) -> Result<()> {
    check_range(what, wait, Duration::from_millis(1)..=WAIT)
}
