//! Repairs of mail. The comments on the resolutions are the command's help.

use std::time::Duration;

use serde::Deserialize;

use crate::mail::{Jobs, Outbox, Resolution};
use crate::operations::repair::RepairOptions;
use crate::operations::views::ExplainedJob;
use crate::operations::{Admin, Answer};
use crate::{Changed, Error, Repair, Result};

#[derive(Clone, Copy, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum), value(rename_all = "snake_case"))]
#[serde(rename_all = "snake_case")]
pub(crate) enum ResolutionName {
    /// Queue it again, for every recipient who is not known to have it
    SendAgain,
    /// It did go out
    Accepted,
    /// It did not go out, and shall not
    Failed,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum MailAction {
    SendAgain,
    Accepted,
    Failed,
    Cancel,
    RunNow,
}

impl From<ResolutionName> for MailAction {
    fn from(resolution: ResolutionName) -> Self {
        match resolution {
            ResolutionName::SendAgain => Self::SendAgain,
            ResolutionName::Accepted => Self::Accepted,
            ResolutionName::Failed => Self::Failed,
        }
    }
}

impl MailAction {
    /// Repairs all that `filter` selects. A dry run also ends the filter's time range at the latest
    /// finished job. So in the real repair that follows, a mail that fails or becomes
    /// `delivery_unknown` after the count cannot take the place of a counted one.
    pub async fn on_all<S: Send + 'static>(
        self,
        outbox: &Outbox<S>,
        filter: &mut Jobs,
        options: RepairOptions,
    ) -> Result<Changed> {
        if options.dry_run {
            let latest = outbox.list(&*filter).limit(1).await?.items.pop();
            if let Some(finished_at) = latest.and_then(|job| job.progress.finished_at) {
                *filter = filter.clone().until(finished_at + Duration::from_millis(1));
            }
        }
        let repair = match self.resolution() {
            Some(resolution) => outbox.resolve_all(&*filter, resolution),
            None if self == Self::Cancel => outbox.cancel_all(&*filter),
            None => outbox.run_all_now(&*filter),
        };
        match options.dry_run {
            true => repair.dry_run().await,
            false => options.at_most.into_iter().fold(repair, Repair::at_most).await,
        }
    }

    fn resolution(self) -> Option<Resolution> {
        match self {
            Self::SendAgain => Some(Resolution::SendAgain),
            Self::Accepted => Some(Resolution::Accepted),
            Self::Failed => Some(Resolution::Failed),
            Self::Cancel | Self::RunNow => None,
        }
    }
}

impl<S: Send + 'static> Admin<S> {
    /// Repairs one job, unless it no longer has the `revision` that the user saw.
    pub async fn repair_job(
        &self,
        id: &str,
        action: MailAction,
        revision: Option<&str>,
    ) -> Answer<ExplainedJob> {
        let outbox = self.outbox()?;
        let job = outbox.require(&id.into()).await?;
        let current = &job.progress.revision;
        if revision.is_some_and(|seen| seen != current) {
            let problem = format!(
                "has changed since you saw it, and is now {}; look at it again",
                job.state()
            );
            return Err(Error::Job { job: id.into(), problem }.into());
        }
        match action.resolution() {
            Some(resolution) => outbox.resolve_unchanged(id, current, resolution).await?,
            None if action == MailAction::Cancel => outbox.cancel_unchanged(id, current).await?,
            None => outbox.run_now(id).await?,
        }
        self.job(id).await
    }
}
