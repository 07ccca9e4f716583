//! Which jobs to list or repair.

use std::time::SystemTime;

use crate::common::clock::Timestamp;
use crate::mail::{Job, JobState};
use crate::{Result, limits};

/// Selects the jobs of one state. A [`JobState`] by itself selects all of them.
///
/// A job's time is when it finished, or else when it was enqueued.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct Jobs {
    /// Their state.
    pub state: JobState,
    /// Their tenant.
    pub tenant: Option<String>,
    /// The code of their latest failure.
    pub failure_code: Option<String>,
    /// The earliest time.
    pub since: Option<SystemTime>,
    /// The first time that is left out.
    pub until: Option<SystemTime>,
    /// Whether the store must miss no job, whatever the search costs.
    pub(in crate::mail) is_for_erasure: bool,
}

impl Jobs {
    /// Every job in this state.
    pub fn in_state(state: JobState) -> Self {
        Self {
            state,
            tenant: None,
            failure_code: None,
            since: None,
            until: None,
            is_for_erasure: false,
        }
    }

    /// Only those of this tenant.
    pub fn tenant(self, tenant: impl Into<String>) -> Self {
        Self { tenant: Some(tenant.into()), ..self }
    }

    /// Only those whose latest failure has this [code](crate::mail::codes).
    pub fn failure_code(self, code: impl Into<String>) -> Self {
        Self { failure_code: Some(code.into()), ..self }
    }

    /// Only those of this time or later.
    pub fn since(self, time: SystemTime) -> Self {
        Self { since: Some(Timestamp::from(time).into()), ..self }
    }

    /// Only those from before this time.
    pub fn until(self, time: SystemTime) -> Self {
        Self { until: Some(Timestamp::from(time).into()), ..self }
    }

    /// Whether it selects `job`.
    pub fn includes(&self, job: &Job) -> bool {
        let time = job.progress.finished_at.unwrap_or(job.enqueued_at);
        let code = job.failure().map(|failure| &failure.code);
        job.state() == self.state
            && (self.tenant.is_none() || self.tenant == job.tenant)
            && self.failure_code.as_ref().is_none_or(|wanted| code == Some(wanted))
            && self.since.is_none_or(|since| time >= since)
            && self.until.is_none_or(|until| time < until)
    }

    pub(in crate::mail) fn check(&self) -> Result<()> {
        if let Some(tenant) = &self.tenant {
            limits::check_id("tenant", tenant, limits::ID_BYTES)?;
        }
        if let Some(code) = &self.failure_code {
            limits::check_id("failure code", code, limits::NAME_BYTES)?;
        }
        Ok(())
    }
}

impl From<JobState> for Jobs {
    fn from(state: JobState) -> Self {
        Self::in_state(state)
    }
}

impl From<&Jobs> for Jobs {
    fn from(filter: &Jobs) -> Self {
        filter.clone()
    }
}
