//! Repairing all the mail that a filter selects.

use futures::future::BoxFuture;
use mongodb::ClientSession;

use super::operate::position_of;
use super::repair::JobAction;
use super::{Outbox, Resolution};
use crate::common::clock::{TimeSource, Timestamp};
use crate::mail::{Job, Jobs, Progress};
use crate::{Error, Result};

const PAGE_JOBS: usize = 200;

/// What a repair of many mails did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MailChanged {
    /// The jobs that were changed.
    pub changed: u64,
    /// The selected jobs that were left alone, because repairing them individually would have been
    /// refused, or because they changed meanwhile.
    pub skipped: u64,
}

/// A repair that runs when it is awaited. It works page by page, and the finished pages stay
/// repaired if it is interrupted.
#[must_use = "a repair runs only when it is awaited"]
pub struct MailRepair<'o, S = ClientSession> {
    outbox: &'o Outbox<S>,
    filter: Jobs,
    action: JobAction,
    is_dry_run: bool,
    confirmed: Option<u64>,
}

impl<S: Send + 'static> Outbox<S> {
    /// [Resolves](Self::resolve) the selected `failed` or `delivery_unknown` jobs.
    pub fn resolve_all(
        &self,
        filter: impl Into<Jobs>,
        resolution: Resolution,
    ) -> MailRepair<'_, S> {
        self.repair_all(filter.into(), JobAction::Resolve(resolution))
    }

    /// [Cancels](Self::cancel) the selected `queued` or `failed` jobs.
    pub fn cancel_all(&self, filter: impl Into<Jobs>) -> MailRepair<'_, S> {
        self.repair_all(filter.into(), JobAction::Cancel)
    }

    /// Makes those of the selected `queued` jobs [due now](Self::run_now) that are not yet.
    pub fn run_all_now(&self, filter: impl Into<Jobs>) -> MailRepair<'_, S> {
        self.repair_all(filter.into(), JobAction::RunNow)
    }

    fn repair_all(&self, filter: Jobs, action: JobAction) -> MailRepair<'_, S> {
        MailRepair { outbox: self, filter, action, is_dry_run: false, confirmed: None }
    }
}

impl<S: Send + 'static> MailRepair<'_, S> {
    /// Counts what would change, and changes nothing.
    pub fn dry_run(self) -> Self {
        Self { is_dry_run: true, ..self }
    }

    /// Changes no more jobs than an operator has confirmed after a dry run. If more would change by
    /// now, it changes none and fails with [`Error::Changed`].
    pub fn at_most(self, confirmed: u64) -> Self {
        Self { confirmed: Some(confirmed), ..self }
    }

    async fn run(self) -> Result<MailChanged> {
        let wrong_state = |problem| Error::invalid("filter", format!("its state {problem}"));
        self.action.check_state(self.filter.state).map_err(wrong_state)?;
        if let Some(confirmed) = self.confirmed {
            let found = self.every_page(true, u64::MAX).await?.changed;
            if found > confirmed {
                return Err(Error::Changed { confirmed, found });
            }
        }
        self.every_page(self.is_dry_run, self.confirmed.unwrap_or(u64::MAX)).await
    }

    /// `room` is the most jobs to change.
    async fn every_page(&self, is_dry_run: bool, mut room: u64) -> Result<MailChanged> {
        // A mail that this repair sends again may be in doubt again a moment later, and must not be
        // sent a third time. Finished jobs are read latest first, so its new finishing time puts it
        // before the cursor, and no later page holds it.
        let mut after = None;
        let mut total = MailChanged::default();
        while room > 0 {
            let page = self.outbox.find(&self.filter, after, PAGE_JOBS).await?;
            let now = self.outbox.0.synced().await?;
            let is_last = page.len() < PAGE_JOBS;
            after = None;
            let mut repairs = Vec::new();
            for job in page {
                if repairs.len() as u64 == room {
                    break;
                }
                after = Some(position_of(&job));
                match self.plan(job, now).await? {
                    Some(repair) => repairs.push(repair),
                    None => total.skipped += 1,
                }
            }
            let planned = repairs.len() as u64;
            let changed = if is_dry_run || repairs.is_empty() {
                planned
            } else {
                self.outbox.store_repairs(repairs, self.action, now).await?
            };
            total.changed += changed;
            total.skipped += planned - changed;
            // Subtract the planned repairs and not the stored ones. Otherwise a job that the
            // operator has not confirmed could take the place of one that changed meanwhile.
            room -= planned;
            if is_last {
                break;
            }
        }
        Ok(total)
    }

    /// The job with its progress afterwards, unless it is left alone.
    async fn plan(&self, mut job: Job, now: Timestamp) -> Result<Option<(Job, Progress)>> {
        // A list leaves out the data, and only a job that has it can be sent again.
        if self.action == JobAction::Resolve(Resolution::SendAgain) && job.data.is_none() {
            let whole = self.outbox.get(&job.id).await?;
            job.data = whole.and_then(|whole| whole.data).map(|_| String::new());
        }
        let progress = self.action.applied_to(&job, now).ok();
        Ok(progress.filter(|progress| *progress != job.progress).map(|progress| (job, progress)))
    }
}

impl<'o, S: Send + 'static> IntoFuture for MailRepair<'o, S> {
    type Output = Result<MailChanged>;
    type IntoFuture = BoxFuture<'o, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run())
    }
}

opaque_debug!(MailRepair<'o, S>);
