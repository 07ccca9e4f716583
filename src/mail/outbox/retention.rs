//! How long jobs, their data and their keys are kept. [`crate::common::retention`] has the rules that
//! the bus shares.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::{Outbox, OutboxState};
use crate::Result;
use crate::common::clock::TimeSource;
use crate::common::retention::{Period, Settings};
use crate::common::task::program;
use crate::mail::store::{MailPeriods, QueuePolicy};
use crate::mail::{JobState, KeepData};

const PAGE_JOBS: usize = 1000;

/// How long after a job has finished its idempotency key still detects duplicates, even if the
/// retention is shorter.
const KEY_RETENTION: Duration = Duration::from_hours(30 * 24);

/// How long finished jobs are kept. Either period may be [`FOREVER`](crate::FOREVER).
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
        Self::of(MailPeriods::default())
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

    #[cfg(feature = "cli")]
    pub(crate) fn check(&self) -> Result<()> {
        self.checked().map(drop)
    }

    pub(super) fn checked(&self) -> Result<MailPeriods> {
        let (accepted, failed) = (Period::new(self.accepted), Period::new(self.failed));
        accepted.check("retention of accepted mail", Duration::ZERO)?;
        failed.check("retention of failed mail", Duration::ZERO)?;
        Ok(MailPeriods { accepted, failed, keep_data: self.keep_data })
    }

    fn of(MailPeriods { accepted, failed, keep_data }: MailPeriods) -> Self {
        Self { accepted: accepted.length(), failed: failed.length(), keep_data }
    }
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
    /// The programs that have set a retention. If the list is empty, the default applies.
    pub set_by: Vec<String>,
}

/// What a purge of mail deleted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MailPurged {
    /// The number of jobs.
    pub jobs: u64,
}

impl<S: Send + 'static> OutboxState<S> {
    async fn retention(&self, session: Option<&mut S>) -> Result<StoredMailRetention> {
        let QueuePolicy { retentions, .. } = self.store.policy(session, &self.queue).await?;
        let settings = retentions.in_force(self.now());
        let effective = settings.longest().map(MailRetention::of);
        Ok(StoredMailRetention { effective, set_by: settings.set_by() })
    }

    /// The stored `keep_data` setting. It is read anew for each batch of jobs and never cached,
    /// because data that a stale setting has dropped cannot be brought back.
    pub(in crate::mail) async fn keep_data(&self, session: Option<&mut S>) -> Result<KeepData> {
        Ok(self.retention(session).await?.effective.map_or(KeepData::All, |it| it.keep_data))
    }
}

impl<S: Send + 'static> Outbox<S> {
    /// The retention that is stored with the queue.
    pub async fn retention(&self) -> Result<StoredMailRetention> {
        self.call(|o| async move {
            o.synced().await?;
            o.retention(None).await
        })
        .await
    }

    /// Replaces every program's setting with this one, which never lapses. A program that has a
    /// [setting of its own](super::OutboxBuilder::retention) stores it again at its next start.
    pub async fn set_retention(&self, retention: MailRetention) -> Result<()> {
        let new = Settings::of_operator(&program::name(), retention.checked()?);
        let replace = |policy: &mut QueuePolicy| {
            policy.retentions.clone_from(&new);
            Ok(())
        };
        self.0.amend_policy(replace).await.map(drop)
    }

    /// Deletes the jobs that are past the [stored retention](Self::retention). Workers do this on a
    /// schedule.
    pub async fn purge(&self) -> Result<MailPurged> {
        let now = self.0.synced().await?;
        self.0.clone().renew_retention().await?;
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
