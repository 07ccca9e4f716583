//! The report of an erasure, and the types that erasing on the bus and erasing mail share.

use std::collections::BTreeSet;
use std::fmt;
use std::time::SystemTime;

use serde::Serialize;
use serde_json::value::RawValue;

use crate::common::clock::Timestamp;
use crate::{Error, Failure, Result, limits};

/// What an erasure has changed, or would change.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Erased {
    /// The events that had something to erase.
    pub events: u64,
    /// The timers, which are deleted.
    pub timers: u64,
    /// The schedules, which are deleted.
    pub schedules: u64,
    /// The documents of the intake, which are deleted.
    pub intake: u64,
    /// The mails that had something to erase.
    pub mails: u64,
    /// After a dry run, how many items are unfinished work or dead letters.
    pub unfinished: u64,
    /// The work that the erasure has cancelled. After a dry run, this is the unfinished work, which
    /// a real run would have to cancel.
    pub cancelled: Vec<DataItem>,
    /// After a dry run, the items that may belong to this person or to someone else, because a
    /// batch handler created them without naming their cause. [Include](crate::Erasure::include) or
    /// [exempt](crate::Erasure::exempt) each.
    pub mixed: Vec<DataItem>,
    /// After a dry run, how many documents from release 2 cannot be traced to a person, because the
    /// event that caused them was purged. It is zero for an erasure by subject, and once an
    /// operator has [acknowledged](crate::Operator::acknowledge_orphans) them.
    pub orphans: u64,
    /// After a dry run, the outboxes that the bus's handlers have used but that the erasure cannot
    /// reach.
    pub missing_outboxes: Vec<String>,
    /// After a dry run, the names of the schedules that a worker's code declares, and would store again when it starts.
    pub declared_schedules: Vec<String>,
}

/// One thing that holds somebody's data.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct DataItem {
    /// What it is.
    pub kind: DataKind,
    /// Its id. A delivery has the id of its event. A timer's id is its name, a slash and its key.
    pub id: String,
    /// Its key, or that of its event.
    pub key: Option<String>,
    /// The type of its event. A mail has none.
    #[serde(rename = "type")]
    pub event_type: Option<String>,
    /// The subscriber of a delivery, or the one that has enqueued a mail.
    pub subscriber: Option<String>,
}

/// The kinds of things that hold somebody's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum DataKind {
    /// An event.
    Event,
    /// An event's delivery to one subscriber.
    Delivery,
    /// A timer.
    Timer,
    /// A schedule.
    Schedule,
    /// A document of the intake.
    Intake,
    /// A mail job.
    Mail,
}

impl fmt::Display for DataItem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            DataKind::Event => "the event",
            DataKind::Delivery => "the delivery of",
            DataKind::Timer => "the timer",
            DataKind::Schedule => "the schedule",
            DataKind::Intake => "the intake document",
            DataKind::Mail => "the mail",
        };
        write!(f, "{kind} {:?}", self.id)?;
        self.event_type.iter().try_for_each(|name| write!(f, " ({name})"))?;
        let link = if self.kind == DataKind::Delivery { "to" } else { "from" };
        self.subscriber.iter().try_for_each(|id| write!(f, " {link} `{id}`"))
    }
}

/// What one pass over somebody's data does.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Action {
    #[default]
    Count,
    Erase,
    Export,
}

/// The options of an erasure.
#[derive(Clone, Default)]
pub(crate) struct ErasureTerms {
    pub action: Action,
    pub cancels: bool,
    /// The payload fields to blank. If there are none, the whole payload and the headers are
    /// erased.
    pub fields: Vec<String>,
    /// The ids of the mixed items to erase (`included`) and to keep (`exempted`).
    pub included: BTreeSet<String>,
    pub exempted: BTreeSet<String>,
    /// Whether to erase the mixed items that are in neither list. `None` if the caller has not
    /// decided.
    pub takes_other_mixed: Option<bool>,
    /// Whether a hook or a caller's outbox needs the list of the person's events, which can be long.
    pub lists_events: bool,
}

impl ErasureTerms {
    pub fn may_cancel(&self) -> bool {
        self.cancels && self.action == Action::Erase
    }

    /// Whether an item belongs to the person. `None` for a mixed item that the caller has not
    /// decided about.
    pub fn owns(&self, item: &DataItem, is_mixed: bool) -> Option<bool> {
        if !is_mixed || self.included.contains(&item.id) {
            return Some(true);
        }
        if self.exempted.contains(&item.id) { Some(false) } else { self.takes_other_mixed }
    }

    /// Whether to process an item that still holds data. An undecided mixed item is skipped, and
    /// reported in `findings`.
    pub fn takes(&self, item: &DataItem, is_mixed: bool, findings: &mut ErasureTally) -> bool {
        self.owns(item, is_mixed).unwrap_or_else(|| {
            findings.erased.mixed.push(item.clone());
            false
        })
    }
}

/// The results of a pass, or of one page of a pass.
#[derive(Default)]
pub(crate) struct ErasureTally {
    pub erased: Erased,
    /// Which of the requested fields occur in at least one payload. `None` until a payload has been
    /// examined.
    pub fields_found: Option<BTreeSet<String>>,
    /// The person's events, including those that are already erased. Filled only if
    /// `ErasureTerms::lists_events` is set.
    pub events: Vec<DataItem>,
    /// One JSON object for each item of an export.
    pub exported: Vec<Box<RawValue>>,
    exported_bytes: usize,
}

impl ErasureTally {
    pub fn add(&mut self, mut page: Self) -> Result<()> {
        self.erased.add(page.erased);
        page.fields_found
            .into_iter()
            .for_each(|found| self.fields_found.get_or_insert_default().extend(found));
        self.events.append(&mut page.events);
        self.exported.append(&mut page.exported);
        self.exported_bytes += page.exported_bytes;
        self.check_size()
    }

    /// Counts an item that the pass has not cancelled, and that still needs its data. A pass that
    /// does not erase also lists the item as work that an erasure would have to cancel.
    pub fn note_unfinished(&mut self, item: DataItem, terms: &ErasureTerms) {
        self.erased.unfinished += 1;
        self.erased.cancelled.extend((terms.action != Action::Erase).then_some(item));
    }

    /// Adds an item to the export, with the fields of `contents` beside its own.
    pub fn export(&mut self, item: &DataItem, contents: impl Serialize) -> Result<()> {
        #[derive(Serialize)]
        struct ExportedItem<'i, T> {
            #[serde(flatten)]
            item: &'i DataItem,
            #[serde(flatten)]
            contents: T,
        }
        let entry = serde_json::value::to_raw_value(&ExportedItem { item, contents });
        let entry = entry.map_err(|error| Error::extension("export", error))?;
        self.exported_bytes += entry.get().len();
        self.exported.push(entry);
        self.check_size()
    }

    fn check_size(&self) -> Result<()> {
        limits::check_range("bytes of the export", self.exported_bytes, 0..=limits::EXPORT_BYTES)
    }
}

impl Erased {
    pub(crate) fn add(&mut self, other: Self) {
        self.events += other.events;
        self.timers += other.timers;
        self.schedules += other.schedules;
        self.intake += other.intake;
        self.mails += other.mails;
        self.unfinished += other.unfinished;
        self.cancelled.extend(other.cancelled);
        self.mixed.extend(other.mixed);
        self.orphans += other.orphans;
        self.missing_outboxes.extend(other.missing_outboxes);
        self.declared_schedules.extend(other.declared_schedules);
    }
}

/// Passes valid JSON through unchanged, so that no number is rounded. Invalid JSON is exported as a
/// string.
pub(crate) fn exported_json(json: &str) -> Option<Box<RawValue>> {
    RawValue::from_string(json.into()).or_else(|_| serde_json::value::to_raw_value(json)).ok()
}

pub(crate) fn exported_time(time: SystemTime) -> Option<String> {
    jiff::Timestamp::from_millisecond(Timestamp::from(time).0).ok().map(|time| time.to_string())
}

pub(crate) fn exported_failure(Failure { code, message, at }: &Failure) -> serde_json::Value {
    serde_json::json!({ "code": code, "message": message, "at": exported_time(*at) })
}
