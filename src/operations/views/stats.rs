//! The views of `stats`.

use std::time::SystemTime;

use serde::Serialize;

use super::common::{UtcTime, WaitView, each, waits};
use super::mail::MailQueueView;
use super::timers::IntakeView;
use crate::{Stats, TenantStats};

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "camelCase")]
pub(crate) struct Overview {
    pub subscribers: Vec<SubscriberView>,
    /// It is null if there is no bus.
    pub intake: Option<IntakeView>,
    pub timer_waits: Vec<WaitView>,
    pub mail: Option<MailQueueView>,
    pub other_mail: Vec<MailQueueView>,
    /// Counting stops here, so a count that equals this may stand for more.
    pub count_limit: u64,
}

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "camelCase")]
pub(crate) struct SubscriberView {
    pub id: String,
    pub pending: u64,
    pub due: u64,
    pub retrying: u64,
    pub running: u64,
    pub held: u64,
    pub dead: u64,
    pub completed: u64,
    pub cancelled: u64,
    pub oldest_due_seconds: Option<f64>,
    pub waits: Vec<WaitView>,
    pub paused: bool,
    pub paused_types: Vec<String>,
    pub removed: bool,
    pub awaits_replay: bool,
    pub generation: u32,
    pub workers: usize,
    pub programs: Vec<String>,
    pub served_at: Option<UtcTime>,
    pub completed_per_second: f64,
    pub failed_per_second: f64,
    pub event_types: Vec<String>,
    pub unknown_types: Vec<String>,
    pub rate_limit: Option<String>,
    pub tenant_rate_limit: Option<String>,
    pub tenants: Vec<TenantView>,
}

impl SubscriberView {
    pub fn new(id: String, it: Stats, now: SystemTime) -> Self {
        Self {
            id,
            pending: it.pending,
            due: it.due,
            retrying: it.retrying,
            running: it.running,
            held: it.held,
            dead: it.dead,
            completed: it.completed,
            cancelled: it.cancelled,
            oldest_due_seconds: it.oldest_due.map(|lag| lag.as_secs_f64()),
            waits: waits(it.waits, now),
            paused: it.paused,
            paused_types: it.paused_types,
            removed: it.removed,
            awaits_replay: it.awaits_replay,
            generation: it.generation,
            workers: it.workers,
            programs: it.programs,
            served_at: it.served_at.map(UtcTime),
            completed_per_second: it.completed_per_second,
            failed_per_second: it.failed_per_second,
            event_types: it.event_types,
            unknown_types: it.unknown_types,
            rate_limit: it.rate_limit.map(|rate| rate.to_string()),
            tenant_rate_limit: it.tenant_rate_limit.map(|rate| rate.to_string()),
            tenants: each(it.tenants),
        }
    }
}

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "camelCase")]
pub(crate) struct TenantView {
    pub tenant: String,
    pub pending: u64,
    pub partial: bool,
    pub paused: bool,
    pub paused_until: Option<UtcTime>,
    pub rate_limit: Option<String>,
}

impl From<TenantStats> for TenantView {
    fn from(it: TenantStats) -> Self {
        Self {
            tenant: it.tenant,
            pending: it.pending,
            partial: it.partial,
            paused: it.paused,
            paused_until: it.paused_until.map(UtcTime),
            rate_limit: it.rate_limit.map(|rate| rate.to_string()),
        }
    }
}
