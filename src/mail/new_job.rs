//! The job that a mail becomes.

use std::time::Duration;

use super::vault::{VERSION, digest_of};
use super::{Job, JobId, Letter, Mail, Progress};
use crate::common::clock::Timestamp;
use crate::common::lineage;
use crate::{Error, Result, limits};

impl Letter {
    pub(super) fn to_json(&self) -> Result<String> {
        serde_json::to_string(self).map_err(|error| Error::invalid("mail", error.to_string()))
    }
}

impl Mail {
    /// Whether no later mail can be its duplicate.
    pub(super) fn is_keyless(&self) -> bool {
        self.options.key.is_none() && self.options.origin.is_none()
    }

    /// A job that is neither sealed nor signed yet. `json` is the mail's letter, as
    /// [`Letter::to_json`] gives it.
    pub(super) fn into_job(
        self,
        id: JobId,
        queue: &str,
        json: String,
        now: Timestamp,
    ) -> Result<Job> {
        let keyless = self.is_keyless();
        let Self { letter, options } = self;
        let scheduled_at = options.scheduled_at.map_or(now, |time| now.max(time.into()));
        limits::check_range(
            "wait until the scheduled time",
            scheduled_at.since(now),
            Duration::ZERO..=limits::DELAY,
        )?;
        let mut lineage = lineage::of_subjects(&options.subjects)?;
        lineage.extend(lineage::own_labels(None, options.tenant.as_deref()));
        lineage.extend(options.cause.iter().flat_map(|cause| cause.lineage.clone()));
        Ok(Job {
            lineage: Some(lineage),
            queue: queue.into(),
            version: VERSION,
            priority: options.priority,
            tenant: options.tenant,
            correlation_id: options.correlation_id.unwrap_or_else(|| id.to_string()),
            trace: options.trace,
            event_id: options.cause.as_ref().map(|cause| cause.event_id.clone()),
            subscriber: options.cause.map(|cause| cause.subscriber),
            enqueued_at: now.into(),
            scheduled_at: scheduled_at.into(),
            expires_at: options.expires_at.map(|time| Timestamp::from(time).into()),
            max_attempts: options.max_attempts,
            keyless,
            sealed: false,
            digest: digest_of(&json),
            signature: None,
            data: Some(json),
            unreadable: None,
            progress: Progress::new(scheduled_at.into(), letter.recipients().len()),
            id,
        })
    }
}
