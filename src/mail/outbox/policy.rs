//! The settings that all processes of a queue must agree on. When a process connects, it compares
//! its own settings with the stored policy and adds them to it. It is refused if they conflict with
//! the policy in a way that would do harm.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::{Outbox, OutboxState};
use crate::common::clock::TimeSource;
use crate::common::retention::{Settings, keep_declaring};
use crate::common::task::{DATABASE_WAIT, detached, lock, program, retry_idempotent};
use crate::common::versioned;
use crate::mail::JobState;
use crate::mail::store::{Count, KeyFingerprint, QueuePolicy};
use crate::mongo::is_read_only;
use crate::{Error, Result};

const UNFINISHED: [JobState; 2] = [JobState::Queued, JobState::Sending];
const FINISHED: [JobState; 4] =
    [JobState::DeliveryUnknown, JobState::Failed, JobState::Accepted, JobState::Cancelled];

/// For how long a process without a codec trusts that its queue is not sealed.
const UNSEALED_MAX_AGE: Duration = Duration::from_secs(10);

impl<S: Send + 'static> OutboxState<S> {
    pub(super) async fn join_queue(self: &Arc<Self>) -> Result<()> {
        if self.ends_sealing && self.vault.codec.is_some() {
            return Err(Error::invalid(
                "outbox",
                "it has both `codec` and `stop_sealing`; keep one",
            ));
        }
        let found = self.read_policy().await?;
        if self.is_for_operator {
            return self.add_signing_keys(&mut found.clone());
        }
        let has_finished = found.retentions.is_empty() && self.has_jobs(&FINISHED).await?;
        let is_new = found.ids.is_none()
            && !self.has_jobs(&UNFINISHED).await?
            && !self.has_jobs(&FINISHED).await?;
        self.synced().await?;
        let amended = self.amend_policy(|policy| self.add_settings(policy, is_new, has_finished));
        let policy = match amended.await {
            Err(error) if is_read_only(&error) => found,
            amended => amended.inspect(|_| self.keep_retention_declared())?,
        };
        if policy.retentions.is_empty() {
            self.warn_of_missing_retention();
        }
        *lock(&self.unsealed_at) = (!policy.sealed).then(|| self.now());
        self.has_agreed_ids.store(policy.ids.is_some(), Ordering::Release);
        Ok(())
    }

    fn add_settings(
        &self,
        policy: &mut QueuePolicy,
        is_new: bool,
        has_finished: bool,
    ) -> Result<()> {
        match &self.own_retention {
            Some(own) => policy.retentions.declare(&program::name(), own, self.now()),
            None if !has_finished => add_default_retention(policy),
            None => {}
        }
        // If the queue had jobs before it had a policy, nothing tells how their ids were derived. A
        // process with default id settings may be a worker that was never given the secret, so it
        // stores no fingerprint until it enqueues a mail with a key. Otherwise its fingerprint
        // could lock out the producers.
        if is_new || policy.ids.is_some() || !self.ids.is_default() {
            self.add_ids(policy)?;
        }
        policy.sealed = self.vault.codec.is_some() || (policy.sealed && !self.ends_sealing);
        self.add_signing_keys(policy)
    }

    fn add_ids(&self, policy: &mut QueuePolicy) -> Result<()> {
        let own = self.ids.fingerprint()?;
        if *policy.ids.get_or_insert_with(|| own.clone()) == own {
            return Ok(());
        }
        let problem = format!(
            "the queue `{}` derives its ids with another `id_secret` or `id_format` than this \
             process, so one key would make two mails; give this process the same ones as the \
             others, or use a new queue",
            self.queue
        );
        Err(Error::invalid("id secret", problem))
    }

    /// Stores a fingerprint of each signing key, and refuses a key whose id is known with another
    /// secret. A worker with the wrong secret would fail valid mail as forged.
    fn add_signing_keys(&self, policy: &mut QueuePolicy) -> Result<()> {
        for key in &self.vault.signing_keys {
            let own = KeyFingerprint { id: key.id().into(), fingerprint: key.fingerprint() };
            match policy.signing_keys.iter().find(|known| known.id == own.id) {
                None => policy.signing_keys.push(own),
                Some(known) if *known == own => {}
                Some(_) => {
                    let problem = format!(
                        "the queue `{}` knows the id `{}` with another secret; correct the secret, \
                         or give a new key a new id",
                        self.queue, own.id
                    );
                    return Err(Error::invalid("signing key", problem));
                }
            }
        }
        Ok(())
    }

    async fn has_jobs(&self, states: &[JobState]) -> Result<bool> {
        for &state in states {
            let (store, queue) = (self.store.clone(), self.queue.clone());
            let count = async move { store.count(&queue, Count::In(state), 1).await };
            if detached(DATABASE_WAIT, count).await? > 0 {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn read_policy(self: &Arc<Self>) -> Result<QueuePolicy> {
        retry_idempotent(DATABASE_WAIT, || self.clone().read_policy_once()).await
    }

    async fn read_policy_once(self: Arc<Self>) -> Result<QueuePolicy> {
        self.store.policy(None, &self.queue).await
    }

    pub(super) async fn amend_policy(
        self: &Arc<Self>,
        change: impl Fn(&mut QueuePolicy) -> Result<()>,
    ) -> Result<QueuePolicy> {
        let replace = |policy: QueuePolicy| {
            let outbox = self.clone();
            async move { outbox.store.replace_policy(&outbox.queue, &policy).await }
        };
        versioned::amend(|| self.clone().read_policy_once(), replace, change).await
    }

    /// Keeps this program's retention from lapsing while the outbox lives.
    fn keep_retention_declared(self: &Arc<Self>) {
        if self.own_retention.is_some() {
            keep_declaring(self, Self::renew_retention);
        }
    }

    /// Declares this program's retention again, unless an operator has replaced it.
    pub(super) async fn renew_retention(self: Arc<Self>) -> Result<()> {
        let Some(own) = &self.own_retention else { return Ok(()) };
        let renew = |policy: &mut QueuePolicy| {
            policy.retentions.renew(&program::name(), own, self.now());
            Ok(())
        };
        self.amend_policy(renew).await.map(drop)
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
    /// Stores the default retention, unless the queue already has a retention, or has finished jobs
    /// that the default might purge.
    #[cfg(all(feature = "bullmq", feature = "cli"))]
    pub(crate) async fn begin_retention(&self) -> Result<()> {
        if !self.0.has_jobs(&FINISHED).await? {
            let add = |policy: &mut QueuePolicy| {
                add_default_retention(policy);
                Ok(())
            };
            self.0.amend_policy(add).await?;
        }
        Ok(())
    }

    pub(super) async fn check_may_enqueue(&self, session: Option<&mut S>) -> Result<()> {
        if self.0.is_for_operator {
            return Err(Error::invalid(
                "outbox",
                "it was opened for an operator, and cannot enqueue",
            ));
        }
        if self.0.vault.codec.is_some() || self.0.ends_sealing {
            return Ok(());
        }
        let now = self.0.synced().await?;
        if lock(&self.0.unsealed_at).is_some_and(|time| now.since(time) < UNSEALED_MAX_AGE) {
            return Ok(());
        }
        let policy = match session {
            Some(session) => self.0.store.policy(Some(session), &self.0.queue).await?,
            None => self.0.read_policy().await?,
        };
        if policy.sealed {
            let problem = format!(
                "the queue `{}` is sealed, and this process would store the mail in clear; give it \
                 the queue's `codec`, or end the sealing with `stop_sealing`",
                self.0.queue
            );
            return Err(Error::invalid("codec", problem));
        }
        *lock(&self.0.unsealed_at) = Some(now);
        Ok(())
    }

    /// Checks that this process derives ids as the queue's policy says. Call it before deriving an
    /// id from a key. After its first success it does not ask the store again.
    pub(super) async fn agree_on_ids(&self) -> Result<()> {
        if !self.0.has_agreed_ids.load(Ordering::Acquire) {
            self.0.amend_policy(|policy| self.0.add_ids(policy)).await?;
            self.0.has_agreed_ids.store(true, Ordering::Release);
        }
        Ok(())
    }
}

fn add_default_retention(policy: &mut QueuePolicy) {
    if policy.retentions.is_empty() {
        policy.retentions = Settings::of_new_store();
    }
}
