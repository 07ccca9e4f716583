//! Repairing all the mail that a filter selects.

use async_trait::async_trait;

use super::operate::position_of;
use super::repair::JobAction;
use super::{Outbox, Resolution};
use crate::common::clock::{TimeSource, Timestamp};
use crate::common::repair::{RepairPages, RepairPass};
use crate::mail::{Job, Jobs, Progress};
use crate::{Changed, Error, Repair, Result};

const PAGE_JOBS: usize = 200;

struct MailRepair<'o, S> {
    outbox: &'o Outbox<S>,
    filter: Jobs,
    action: JobAction,
}

impl<S: Send + 'static> Outbox<S> {
    /// [Resolves](Self::resolve) the selected `failed` or `delivery_unknown` jobs.
    pub fn resolve_all(&self, filter: impl Into<Jobs>, resolution: Resolution) -> Repair<'_> {
        self.repair_all(filter.into(), JobAction::Resolve(resolution))
    }

    /// [Cancels](Self::cancel) the selected `queued` or `failed` jobs.
    pub fn cancel_all(&self, filter: impl Into<Jobs>) -> Repair<'_> {
        self.repair_all(filter.into(), JobAction::Cancel)
    }

    /// Makes those of the selected `queued` jobs [due now](Self::run_now) that are not yet.
    pub fn run_all_now(&self, filter: impl Into<Jobs>) -> Repair<'_> {
        self.repair_all(filter.into(), JobAction::RunNow)
    }

    fn repair_all(&self, filter: Jobs, action: JobAction) -> Repair<'_> {
        Repair::new(MailRepair { outbox: self, filter, action })
    }
}

#[async_trait]
impl<S: Send + 'static> RepairPages for MailRepair<'_, S> {
    async fn repair(&self, pass: &mut RepairPass<'_>) -> Result<()> {
        let wrong_state = |problem| Error::invalid("filter", format!("its state {problem}"));
        self.action.check_state(self.filter.state).map_err(wrong_state)?;
        // A mail that this repair sends again may be in doubt again a moment later, and must not be
        // sent a third time. Finished jobs are read latest first, so its new finishing time puts it
        // before the cursor, and no later page holds it.
        let mut after = None;
        while pass.room() > 0 {
            let page = self.outbox.find(&self.filter, after.take(), PAGE_JOBS).await?;
            let now = self.outbox.0.synced().await?;
            let is_last = page.len() < PAGE_JOBS;
            let (mut repairs, mut refused) = (Vec::new(), 0);
            for job in page {
                if repairs.len() as u64 == pass.room() {
                    break;
                }
                after = Some(position_of(&job));
                match self.plan(job, now).await? {
                    Some(repair) => repairs.push(repair),
                    None => refused += 1,
                }
            }
            let planned = repairs.len() as u64;
            let changed = if pass.is_dry_run || repairs.is_empty() {
                planned
            } else {
                self.outbox.store_repairs(repairs, self.action, now).await?
            };
            let lost = planned - changed;
            pass.count(Changed { changed, busy: 0, skipped: refused + lost }, lost);
            if is_last {
                break;
            }
        }
        Ok(())
    }
}

impl<S: Send + 'static> MailRepair<'_, S> {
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
