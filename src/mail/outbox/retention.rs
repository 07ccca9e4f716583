//! How long jobs, their data and their keys are kept.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::policy::{self, SharedStore};
use super::{Outbox, OutboxState};
use crate::common::clock::{TimeSource, Timestamp};
use crate::common::task::{declared, program};
use crate::mail::store::{MailRetentionSetting, QueuePolicy};
use crate::mail::{JobState, KeepData};
use crate::{Result, limits};

const PAGE_JOBS: usize = 1000;

/// How long after a job has finished its idempotency key still detects duplicates, even if the
/// retention is shorter.
const KEY_RETENTION: Duration = Duration::from_hours(30 * 24);

/// How long finished jobs are kept.
///
/// The default is a day for accepted and cancelled jobs and a week for failed ones, and only failed
/// ones keep their data. A `delivery_unknown` job is never purged, and always keeps its data. A
/// job's key holds for 30 days even if the job is purged sooner.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct MailRetention {
    /// How long accepted and cancelled jobs are kept.
    pub accepted: Duration,
    /// How long failed jobs are kept.
    pub failed: Duration,
    /// Which finished jobs keep their data.
    pub keep_data: KeepData,
}

impl Default for MailRetention {
    fn default() -> Self {
        Self::new(Duration::from_hours(24), Duration::from_hours(7 * 24))
    }
}

impl MailRetention {
    /// Keeps accepted and failed jobs for these times.
    pub fn new(accepted: Duration, failed: Duration) -> Self {
        Self { accepted, failed, keep_data: KeepData::Failed }
    }

    /// Which finished jobs keep their data.
    pub fn keep_data(self, keep_data: KeepData) -> Self {
        Self { keep_data, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let allowed = Duration::ZERO..=limits::DELAY;
        limits::check_range("retention of accepted mail", self.accepted, allowed.clone())?;
        limits::check_range("retention of failed mail", self.failed, allowed)
    }

    pub(super) fn setting_of(
        &self,
        program: Option<String>,
        declared_at: Option<Timestamp>,
    ) -> MailRetentionSetting {
        MailRetentionSetting {
            program,
            accepted_millis: (Timestamp(0) + self.accepted).0,
            failed_millis: (Timestamp(0) + self.failed).0,
            keep_data: self.keep_data,
            declared_at_millis: declared_at.map(|time| time.0),
        }
    }

    /// Adds this program's setting to the policy. A different setting under this program's name may
    /// belong to another service with that name, so it stays until it lapses.
    pub(super) fn declare_in(&self, policy: &mut QueuePolicy, now: Timestamp) {
        let own = self.setting_of(Some(program::name()), Some(now));
        policy.retentions.retain(|it| it.program.is_some());
        for namesake in policy.retentions.iter_mut().filter(|it| it.program == own.program) {
            namesake.declared_at_millis.get_or_insert(now.0);
        }
        if !renew(policy, &own) {
            policy.retentions.push(own);
            policy.retentions.sort_by(|a, b| a.program.cmp(&b.program));
        }
    }

    /// Refreshes the declaration time of this program's setting, so that it does not lapse. If an
    /// operator has replaced the setting, this does nothing.
    async fn declare_again<S: Send + 'static>(
        &self,
        store: &SharedStore<S>,
        queue: &str,
    ) -> Result<()> {
        let own = self.setting_of(Some(program::name()), Some(store.now().into()));
        let renewal = |policy: &mut QueuePolicy| {
            renew(policy, &own);
            Ok(())
        };
        policy::amend(store, queue, renewal).await.map(drop)
    }

    fn of(setting: &MailRetentionSetting) -> Self {
        let span = |millis| Timestamp(millis).since(Timestamp(0));
        Self::new(span(setting.accepted_millis), span(setting.failed_millis))
            .keep_data(setting.keep_data)
    }

    fn longest(self, other: Self) -> Self {
        Self {
            accepted: self.accepted.max(other.accepted),
            failed: self.failed.max(other.failed),
            keep_data: self.keep_data.max(other.keep_data),
        }
    }
}

/// Finds the stored setting that equals `own`, refreshes its declaration time, and returns whether
/// it found one. A recent time is left unchanged, so that many processes cause few writes.
fn renew(policy: &mut QueuePolicy, own: &MailRetentionSetting) -> bool {
    let Some(stored) = policy.retentions.iter_mut().find(|it| it.is_same_but_for_time(own)) else {
        return false;
    };
    let recently = own.declared_at_millis.map(|now| (Timestamp(now) - declared::RENEWAL / 2).0);
    if stored.declared_at_millis < recently {
        stored.declared_at_millis = own.declared_at_millis;
    }
    true
}

/// The retention that is stored with a queue.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoredMailRetention {
    /// What every process obeys: the longest of the settings, or the defaults if there are none.
    ///
    /// It is `None` for a queue that had jobs before it had a retention. Nothing is purged or
    /// dropped there until its owner sets one.
    pub effective: Option<MailRetention>,
    /// The settings that count, each with the program that made it.
    pub settings: Vec<(String, MailRetention)>,
}

impl StoredMailRetention {
    pub(super) fn keep_data(&self) -> KeepData {
        self.effective.as_ref().map_or(KeepData::All, |it| it.keep_data)
    }
}

/// What a purge of mail deleted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MailPurged {
    /// The number of jobs.
    pub jobs: u64,
}

impl<S: Send + 'static> OutboxState<S> {
    async fn retention(&self) -> Result<StoredMailRetention> {
        Ok(self.retention_by(self.store.policy(&self.queue).await?))
    }

    pub(super) fn retention_by(&self, policy: Option<QueuePolicy>) -> StoredMailRetention {
        let Some(policy) = policy else {
            let effective = Some(self.own_retention.clone().unwrap_or_default());
            return StoredMailRetention { effective, settings: Vec::new() };
        };
        let stored = declared::in_force(&policy.retentions, self.now(), |setting| {
            let MailRetention { accepted, failed, .. } = MailRetention::of(setting);
            (accepted.max(failed), setting.declared_at_millis.map(Timestamp))
        });
        let stored = stored.into_iter();
        StoredMailRetention {
            effective: stored.clone().map(MailRetention::of).reduce(MailRetention::longest),
            settings: stored
                .filter_map(|it| Some((it.program.clone()?, MailRetention::of(it))))
                .collect(),
        }
    }

    /// Keeps this program's setting from lapsing while the outbox lives.
    pub(super) fn keep_retention_declared(&self) {
        let Some(own) = self.own_retention.clone() else { return };
        let queue = self.queue.clone();
        declared::keep_declaring(&self.store, move |store| {
            let (own, queue) = (own.clone(), queue.clone());
            async move { own.declare_again(&store, &queue).await }
        });
    }

    /// The stored `keep_data` setting. It is read anew for each batch of jobs and never cached,
    /// because data that a stale setting has dropped cannot be brought back.
    pub(in crate::mail) async fn keep_data(&self) -> Result<KeepData> {
        Ok(self.retention().await?.keep_data())
    }

    pub(super) fn warn_of_missing_retention(&self) {
        tracing::warn!(
            queue = self.queue,
            "the mail queue has no stored retention, so no job is purged and no data is dropped; \
             give the outbox a `retention`, or run `relaybus retention`"
        );
    }
}

impl<S: Send + 'static> Outbox<S> {
    /// The retention that is stored with the queue.
    pub async fn retention(&self) -> Result<StoredMailRetention> {
        self.call(|o| async move {
            o.synced().await?;
            o.retention().await
        })
        .await
    }

    /// Replaces every program's setting with this one, which never lapses. A program that has a
    /// [setting of its own](super::OutboxBuilder::retention) stores it again at its next start.
    pub async fn set_retention(&self, retention: MailRetention) -> Result<()> {
        retention.check()?;
        let setting = retention.setting_of(Some(program::name()), Some(Timestamp::NEVER));
        self.0
            .amend_policy(|policy| {
                policy.retentions = vec![setting.clone()];
                Ok(())
            })
            .await?;
        Ok(())
    }

    /// Deletes the jobs that are past the [stored retention](Self::retention). Workers do this on a
    /// schedule.
    pub async fn purge(&self) -> Result<MailPurged> {
        let now = self.0.synced().await?;
        if let Some(own) = &self.0.own_retention {
            own.declare_again(&self.0.store, &self.0.queue).await?;
        }
        let keys_cutoff = SystemTime::from(now - KEY_RETENTION);
        let mut jobs = 0;
        for state in [JobState::Accepted, JobState::Cancelled, JobState::Failed] {
            loop {
                // Read the retention for each page, since an operator may lengthen it to stop this
                // purge.
                let Some(stored) = self.retention().await?.effective else {
                    self.0.warn_of_missing_retention();
                    return Ok(MailPurged { jobs });
                };
                let period =
                    if state == JobState::Failed { stored.failed } else { stored.accepted };
                match self.purge_page(state, (now - period).into(), keys_cutoff).await? {
                    0 => break,
                    count => jobs += count,
                }
            }
        }
        let purge_stubs = move |o: Arc<OutboxState<S>>| async move {
            o.store.purge_stubs(&o.queue, keys_cutoff, PAGE_JOBS).await
        };
        while self.call(&purge_stubs).await? > 0 {}
        Ok(MailPurged { jobs })
    }

    /// Purges one page of jobs. It first deletes jobs that are past both the retention and
    /// `KEY_RETENTION`. If there are none, it retires jobs that are past only the retention, which
    /// leaves stubs for their keys.
    async fn purge_page(
        &self,
        state: JobState,
        cutoff: SystemTime,
        keys_cutoff: SystemTime,
    ) -> Result<u64> {
        self.call(move |o| async move {
            match o.store.purge(&o.queue, state, cutoff.min(keys_cutoff), PAGE_JOBS).await? {
                0 => o.store.retire(&o.queue, state, cutoff, PAGE_JOBS).await,
                deleted => Ok(deleted),
            }
        })
        .await
    }
}
