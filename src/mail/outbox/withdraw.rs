//! Taking a waiting mail back, in the caller's transaction.

use super::Outbox;
use super::repair::{JobAction, is_withdrawn};
use crate::common::clock::TimeSource;
use crate::common::task::handling;
use crate::mail::audit::{Entry, Stage};
use crate::mail::store::{JobGuard, Update};
use crate::mail::{JobId, JobState, codes};
use crate::{Error, Failure, Result, limits};

/// What became of a [withdrawal](Outbox::withdraw).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Withdrawal {
    /// Once the transaction commits, the mail goes to nobody who does not have it yet. One that had failed
    /// stays among the failures, and can no longer be sent again.
    Withdrawn,
    /// The mail has gone out, or may have.
    TooLate,
    /// The queue has no job with this key. A mail that is enqueued under it later does go out.
    NotFound,
    /// A [replay](crate::Operator::replay) has muted the handler, so nothing was done.
    Muted,
}

impl<S: Send + 'static> Outbox<S> {
    /// Cancels the mail with this tenant and idempotency key, if and only if the caller's
    /// transaction commits. The key stays taken, so the mail cannot be enqueued under it again.
    ///
    /// In a handler, a `tenant` of `None` first looks under the event's tenant, which mail that is
    /// enqueued in a handler inherits. It then looks for a mail without a tenant.
    ///
    /// If a worker reaches the mail at the same moment, one of them wins: the worker hands nothing
    /// over, or the transaction conflicts and its next try finds that it is too late.
    pub async fn withdraw(
        &self,
        session: &mut S,
        tenant: Option<&str>,
        key: &str,
    ) -> Result<Withdrawal> {
        limits::check_id("idempotency key", key, limits::ID_BYTES)?;
        if let Some(tenant) = tenant {
            limits::check_id("tenant", tenant, limits::ID_BYTES)?;
        }
        if handling::is_muted_in(session) {
            return Ok(Withdrawal::Muted);
        }
        self.agree_on_ids().await?;
        let now = self.0.synced().await?;
        let inherited = handling::of_session(session)
            .and_then(|it| it.tenant.clone())
            .filter(|_| tenant.is_none());
        let mut found = None;
        for tenant in inherited.as_deref().map(Some).into_iter().chain([tenant]) {
            if found.is_none() {
                let id = JobId::from(self.0.ids.of_key(&self.0.queue, tenant, key)?);
                found = self.0.store.get_in(session, &id).await?;
            }
        }
        let Some(job) = found else {
            return Ok(Withdrawal::NotFound);
        };
        let has_failed = job.state() == JobState::Failed;
        let is_stub = job.progress.revision.is_empty();
        if job.state() == JobState::Cancelled || (has_failed && (is_stub || is_withdrawn(&job))) {
            return Ok(Withdrawal::Withdrawn);
        }
        let guard = JobGuard::Revision(job.progress.revision.clone());
        if has_failed {
            let mut progress = job.progress;
            // Insert the withdrawal before the latest failure, so that the latest one still tells
            // why the mail failed.
            let cause = progress.failures.pop();
            progress.record(Failure::new(
                codes::WITHDRAWN,
                "it was withdrawn after it had failed",
                now,
            ));
            cause.into_iter().for_each(|cause| progress.record(cause));
            return self.store_withdrawal(session, Update::new(job.id, guard, progress)).await;
        }
        let Ok(progress) = JobAction::Cancel.applied_to(&job, now) else {
            return Ok(Withdrawal::TooLate);
        };
        let mut update = Update::new(job.id.clone(), guard, progress);
        update.drop_data = self.0.keep_data(Some(session)).await?.drops(JobState::Cancelled);
        self.store_withdrawal(session, update).await?;
        let entry = Entry::new(&job, Stage::Cancelled, job.progress.attempts, now.into());
        self.record_in(session, &[entry]).await?;
        Ok(Withdrawal::Withdrawn)
    }

    async fn store_withdrawal(&self, session: &mut S, update: Update) -> Result<Withdrawal> {
        let is_stored = self.0.store.update_in(session, &update).await?;
        is_stored.then_some(Withdrawal::Withdrawn).ok_or(Error::Conflict)
    }
}
