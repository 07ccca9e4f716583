//! A queue's numbers.

use std::time::{Duration, SystemTime};

use super::Outbox;
use super::why::{are_all_blocked, outage_obstacle, outages_of, put_off_obstacle};
use crate::common::clock::TimeSource;
use crate::common::telemetry::{GaugeValues, ages};
use crate::mail::store::{Count, Lane, MailPause};
use crate::mail::{Job, JobState, Outage};
use crate::worker::{GAUGE_COUNT_LIMIT, reads_gauges};
use crate::{Error, Obstacle, ObstacleKind, Result, limits};

/// A queue's numbers. They are read one after another, not at one instant.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct MailStats {
    /// Jobs whose time has come, and that wait for a worker.
    pub due: u64,
    /// Jobs that wait for their scheduled time or their retry.
    pub delayed: u64,
    /// Jobs that a worker holds.
    pub running: u64,
    /// Accepted jobs that have not been purged.
    pub accepted: u64,
    /// Failed jobs that have not been purged.
    pub failed: u64,
    /// Cancelled jobs that have not been purged.
    pub cancelled: u64,
    /// Jobs that wait for an operator's decision.
    pub delivery_unknown: u64,
    /// How long ago the oldest job was first due, among those that are due or that wait through no
    /// fault of their own. This is the lag to alert on.
    pub oldest_due: Option<Duration>,
    /// Why mail is put off: for each cause, the wait that began first. Its `id` is empty if the
    /// cause is a pause or an outage, which is not tied to one job.
    pub waits: Vec<Obstacle>,
    /// What is paused.
    pub pauses: Vec<MailPause>,
    /// The live workers. One that only drains is not counted.
    pub workers: u64,
    /// The transports that live workers find down, each with the earliest start that any reports.
    pub outages: Vec<Outage>,
    /// Whether there are live workers, and none of them has a transport that is up.
    pub transport_down: bool,
}

impl<S: Send + 'static> Outbox<S> {
    /// Counts the queue's jobs. Each count stops at [`limits::COUNT`].
    pub async fn stats(&self) -> Result<MailStats> {
        self.stats_up_to(limits::COUNT).await
    }

    pub(crate) async fn stats_up_to(&self, limit: u64) -> Result<MailStats> {
        self.call(|o| async move {
            let now = SystemTime::from(o.synced().await?);
            let count = |which| o.store.count(&o.queue, which, limit);
            let pauses = o.store.gates(&o.queue, now).await?.pauses;
            let mut due = o.store.lanes(&o.queue).await?;
            due.retain(|(_, due_at)| *due_at <= now);
            let put_off = o.store.longest_put_off(&o.queue).await?;
            let workers = o.live_workers(now).await?;

            let mut waits =
                Vec::from_iter(put_off.iter().filter_map(|job| put_off_obstacle(job, now)));
            waits.extend(pauses.iter().filter_map(|pause| pause_obstacle(&o.queue, pause, &due)));
            if are_all_blocked(&workers) && !due.is_empty() {
                waits.extend(outages_of(&workers).iter().map(|outage| outage_obstacle("", outage)));
            }
            Ok(MailStats {
                due: count(Count::Due(now)).await?,
                delayed: count(Count::Delayed(now)).await?,
                running: count(Count::Leased).await?,
                accepted: count(Count::In(JobState::Accepted)).await?,
                failed: count(Count::In(JobState::Failed)).await?,
                cancelled: count(Count::In(JobState::Cancelled)).await?,
                delivery_unknown: count(Count::In(JobState::DeliveryUnknown)).await?,
                oldest_due: lag(&due, &put_off, now),
                waits: Obstacle::first_of_each_kind(waits),
                pauses,
                workers: workers.len() as u64,
                outages: outages_of(&workers),
                transport_down: are_all_blocked(&workers),
            })
        })
        .await
    }

    /// The values for the queue's gauges. Only one process exports them, so this is empty if a live
    /// worker with a metrics recorder has an id that sorts before `worker`.
    pub(in crate::mail) async fn gauge_values(self, worker: String) -> Result<Vec<GaugeValues>> {
        let live = self.call(|o| async move { o.live_workers(o.now().into()).await }).await?;
        if !reads_gauges(&worker, &live) {
            return Ok(Vec::new());
        }
        let stats = self.stats_up_to(GAUGE_COUNT_LIMIT).await?;
        Ok(vec![GaugeValues {
            kind: "mail",
            name: self.queue().into(),
            backlog: stats.due,
            oldest_due: stats.oldest_due,
            dead_letters: stats.failed,
            workers: stats.workers,
            held_keys: None,
            unknown_mail: Some(stats.delivery_unknown),
            waits: ages(&stats.waits, self.0.now().into()),
        }])
    }

    /// Whether no worker holds a job, and none is due that is not paused.
    pub async fn is_idle(&self) -> Result<bool> {
        self.is_idle_but_for(|_| false).await
    }

    /// Like [`is_idle`](Self::is_idle), but ignores the due jobs of the lanes for which
    /// `is_blocked` returns true.
    pub(in crate::mail) async fn is_idle_but_for(
        &self,
        is_blocked: impl Fn(&Lane) -> bool + Send + Sync + 'static,
    ) -> Result<bool> {
        self.call(|o| async move {
            let has_due = async || {
                let now = SystemTime::from(o.synced().await?);
                let gates = o.store.gates(&o.queue, now).await?;
                let lanes = o.store.lanes(&o.queue).await?;
                let mut due = lanes.iter().filter(|(_, due_at)| *due_at <= now);
                Ok::<_, Error>(due.any(|(lane, _)| !gates.is_paused(lane) && !is_blocked(lane)))
            };
            // Check for due jobs both before and after counting the leased ones. Between two reads
            // a worker may lease a due job, or give a leased one back, and a single check would
            // then miss that job in both reads.
            Ok(!has_due().await?
                && o.store.count(&o.queue, Count::Leased, 1).await? == 0
                && !has_due().await?)
        })
        .await
    }
}

/// How long the oldest waiting job has waited. Each try gives a job a new due time, so the lanes'
/// due times alone would understate that. Jobs that were put off therefore count from `queued_at`,
/// unless they are only waiting out their own retry backoff.
fn lag(due: &[(Lane, SystemTime)], put_off: &[Job], now: SystemTime) -> Option<Duration> {
    let late = put_off.iter().map(|job| &job.progress).filter(|progress| {
        progress.due_at <= now || progress.put_off_by() != Some(ObstacleKind::MailRetrying)
    });
    let first_due = late.map(|it| it.queued_at).chain(due.iter().map(|(_, due_at)| *due_at)).min();
    now.duration_since(first_due?).ok()
}

/// A pause counts from when it began to hold up due mail.
fn pause_obstacle(queue: &str, pause: &MailPause, due: &[(Lane, SystemTime)]) -> Option<Obstacle> {
    let held = due.iter().filter(|(lane, _)| pause.scope.covers(lane.tenant.as_deref()));
    let due_at = held.map(|(_, due_at)| *due_at).min()?;
    let since = pause.since.map_or(due_at, |paused_at| paused_at.max(due_at));
    let until = pause.until.map(Into::into);
    let obstacle = Obstacle::new(ObstacleKind::MailPaused, "", since.into(), until);
    Some(Obstacle { detail: Some(pause.scope.name_in(queue)), ..obstacle })
}
