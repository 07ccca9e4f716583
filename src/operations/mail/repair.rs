//! Selecting and repairing mail. The comments on the selection are the command's help.

use std::time::Duration;

use serde::Deserialize;

use crate::common::payload::named;
use crate::mail::{JobState, Jobs, Outbox, Resolution};
use crate::operations::input::time;
use crate::operations::{Admin, Answer};
use crate::{Error, Result};

/// Which mail.
#[derive(Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[serde(deny_unknown_fields)]
pub(crate) struct JobSelection {
    /// Only in this state: queued, sending, failed, delivery_unknown, accepted or cancelled
    #[cfg_attr(feature = "cli", arg(long))]
    pub state: Option<String>,
    /// Only this tenant's mail
    #[cfg_attr(feature = "cli", arg(long))]
    pub tenant: Option<String>,
    /// Only mail whose latest failure has this code, such as transport.auth
    #[cfg_attr(feature = "cli", arg(long))]
    pub code: Option<String>,
    /// Only mail that finished, or else was enqueued, from this time on: 2030-01-31T09:00:00Z, or 2h
    /// for two hours ago
    #[cfg_attr(feature = "cli", arg(long, value_name = "TIME"))]
    pub since: Option<String>,
    /// Only mail from before this time
    #[cfg_attr(feature = "cli", arg(long, value_name = "TIME"))]
    pub until: Option<String>,
    /// The command has a flag of its own for this.
    #[cfg_attr(feature = "cli", arg(skip))]
    pub queue: Option<String>,
}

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

impl JobSelection {
    /// The state has no default, since what a repair risks depends on it.
    pub fn filter(self) -> Result<Jobs> {
        let Some(state) = self.state else {
            let problem = "name a state, such as queued, failed or delivery_unknown";
            return Err(Error::invalid("selection", problem));
        };
        let mut filter = Jobs::in_state(named::<JobState>("state", &state)?);
        if let Some(tenant) = self.tenant {
            filter = filter.tenant(tenant);
        }
        if let Some(code) = self.code {
            filter = filter.failure_code(code);
        }
        if let Some(since) = time("since", self.since)? {
            filter = filter.since(since);
        }
        if let Some(until) = time("until", self.until)? {
            filter = filter.until(until);
        }
        if filter.since.zip(filter.until).is_some_and(|(since, until)| since > until) {
            return Err(Error::invalid("time range", "`since` is after `until`; swap them"));
        }
        Ok(filter)
    }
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
    pub fn on_all<'o, S: Send + 'static>(
        self,
        outbox: &'o Outbox<S>,
        filter: &Jobs,
    ) -> crate::Repair<'o> {
        match self.resolution() {
            Some(resolution) => outbox.resolve_all(filter, resolution),
            None if self == Self::Cancel => outbox.cancel_all(filter),
            None => outbox.run_all_now(filter),
        }
    }

    /// Counts what would change, and returns the filter to use for the real repair. That filter's
    /// time range ends at the latest finished job, so a mail that fails or becomes
    /// `delivery_unknown` after the count cannot take the place of a counted one.
    pub async fn dry_run<S: Send + 'static>(
        self,
        outbox: &Outbox<S>,
        mut filter: Jobs,
    ) -> Result<(Jobs, crate::Changed)> {
        let latest = outbox.list(&filter).limit(1).await?.items.pop();
        if let Some(finished_at) = latest.and_then(|job| job.progress.finished_at) {
            filter = filter.until(finished_at + Duration::from_millis(1));
        }
        let found = self.on_all(outbox, &filter).dry_run().await?;
        Ok((filter, found))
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
    pub async fn repair_job(&self, id: &str, action: MailAction, revision: Option<&str>) -> Answer {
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
