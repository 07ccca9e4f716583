//! How long jobs and their data are kept.

use std::time::Duration;

use super::Outbox;
use crate::clock::TimeSource;
use crate::mail::JobState;
use crate::{Result, limits};

const PAGE_JOBS: usize = 1000;

/// How long finished jobs are kept. While a job is kept, its key makes a duplicate.
///
/// The default is a day for accepted jobs and a week for failed ones, and only failed ones keep
/// their data. A `delivery_unknown` job is never purged, and always keeps its data.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct MailRetention {
    accepted: Duration,
    failed: Duration,
    keep_data: KeepData,
}

/// Which finished jobs keep their addresses, content and attachments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeepData {
    /// None, so failed jobs cannot be retried by hand.
    None,
    /// Failed jobs.
    Failed,
    /// All.
    All,
}

impl Default for MailRetention {
    fn default() -> Self {
        Self::new(Self::ACCEPTED, Self::FAILED)
    }
}

impl MailRetention {
    pub(crate) const ACCEPTED: Duration = Duration::from_hours(24);
    pub(crate) const FAILED: Duration = Duration::from_hours(7 * 24);

    /// Keeps accepted and failed jobs for these times.
    pub fn new(accepted: Duration, failed: Duration) -> Self {
        Self { accepted, failed, keep_data: KeepData::Failed }
    }

    /// Which finished jobs keep their data.
    pub fn keep_data(self, keep_data: KeepData) -> Self {
        Self { keep_data, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        limits::check_range(
            "retention of accepted mail",
            self.accepted,
            Duration::ZERO..=limits::DELAY,
        )?;
        limits::check_range("retention of failed mail", self.failed, Duration::ZERO..=limits::DELAY)
    }

    pub(in crate::mail) fn drops_data(&self, state: JobState) -> bool {
        matches!(
            (state, self.keep_data),
            (JobState::Accepted, KeepData::None | KeepData::Failed)
                | (JobState::Failed, KeepData::None)
        )
    }
}

/// What a purge of mail deleted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MailPurged {
    /// The number of jobs.
    pub jobs: u64,
}

impl<S: Send + 'static> Outbox<S> {
    /// Deletes the jobs that are past retention. Workers do this on a schedule.
    pub async fn purge(&self) -> Result<MailPurged> {
        let (MailRetention { accepted, failed, .. }, mut purged) = (self.0.retention.clone(), 0);
        let now = self.0.synced().await?;
        for (state, retention) in [(JobState::Accepted, accepted), (JobState::Failed, failed)] {
            let cutoff = (now - retention).into();
            let page = || {
                self.call(
                    |o| async move { o.store.purge(&o.queue, state, cutoff, PAGE_JOBS).await },
                )
            };
            while let deleted @ 1.. = page().await? {
                purged += deleted;
            }
        }
        Ok(MailPurged { jobs: purged })
    }
}
