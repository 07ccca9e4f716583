//! What the processes of a queue must agree on. Each one compares its settings with the stored
//! policy when it connects, adds what is its to say, and is refused if it would do harm.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{MailRetention, Outbox, OutboxState};
use crate::common::task::{DATABASE_WAIT, detached, program, retry_idempotent};
use crate::mail::JobState;
use crate::mail::store::{Count, KeyFingerprint, OutboxStore, QueuePolicy};
use crate::{Error, Result, mongo};

/// Each try fails only because another process has stored its own change.
const MAX_TRIES: usize = 100;

/// Whether a process without a codec may enqueue.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sealing {
    AsConfigured,
    /// The queue was sealed when this process connected.
    Required,
    /// This process ends the queue's sealing.
    Ended,
}

type SharedStore<S> = Arc<dyn OutboxStore<Session = S>>;

impl<S: Send + 'static> OutboxState<S> {
    pub(super) async fn join_queue(&mut self) -> Result<()> {
        if self.sealing == Sealing::Ended && self.vault.codec.is_some() {
            return Err(Error::invalid(
                "outbox",
                "it has both `codec` and `stop_sealing`; keep one",
            ));
        }
        let Some(found) = self.read_policy().await? else {
            *self.has_agreed_ids.get_mut() = true;
            return Ok(());
        };
        if self.is_for_operator {
            return self.add_signing_keys(&mut found.clone());
        }
        let is_incomplete = found.retentions.is_empty() || found.ids.is_none();
        let is_new = is_incomplete
            && !detached(DATABASE_WAIT, has_jobs(self.store.clone(), self.queue.clone())).await?;
        let policy = match self.amend_policy(|policy| self.add_settings(policy, is_new)).await {
            Err(error) if is_read_only(&error) => found,
            amended => amended?,
        };
        if policy.retentions.is_empty() {
            self.warn_of_missing_retention();
        }
        if policy.sealed && self.vault.codec.is_none() {
            self.sealing = Sealing::Required;
        }
        *self.has_agreed_ids.get_mut() = policy.ids.is_some();
        Ok(())
    }

    fn add_settings(&self, policy: &mut QueuePolicy, is_new: bool) -> Result<()> {
        match &self.own_retention {
            Some(own) => {
                let setting = own.setting_of(Some(program::name()));
                policy
                    .retentions
                    .retain(|it| it.program.is_some() && it.program != setting.program);
                policy.retentions.push(setting);
                policy.retentions.sort_by(|a, b| a.program.cmp(&b.program));
            }
            None if is_new && policy.retentions.is_empty() => {
                policy.retentions.push(MailRetention::default().setting_of(None));
            }
            None => {}
        }
        // Jobs that are older than the policy do not tell how their ids were made. A process at
        // default settings may be a worker that never had the secret, so it has no say until it
        // enqueues a mail with a key. Otherwise it could lock out the producers.
        if is_new || policy.ids.is_some() || !self.ids.is_default() {
            self.add_ids(policy)?;
        }
        policy.sealed =
            self.vault.codec.is_some() || (policy.sealed && self.sealing != Sealing::Ended);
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

    /// A worker with the wrong secret under a key's id would take good mail for forged.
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

    pub(super) async fn read_policy(&self) -> Result<Option<QueuePolicy>> {
        retry_idempotent(DATABASE_WAIT, || {
            let store = self.store.clone();
            let queue = self.queue.clone();
            async move { store.policy(&queue).await }
        })
        .await
    }

    /// Applies `change` to the stored policy, and writes it only if that made a difference.
    pub(super) async fn amend_policy(
        &self,
        change: impl Fn(&mut QueuePolicy) -> Result<()>,
    ) -> Result<QueuePolicy> {
        for _ in 0..MAX_TRIES {
            let stored = self.read_policy().await?.unwrap_or_default();
            let mut policy = stored.clone();
            change(&mut policy)?;
            if policy == stored {
                return Ok(policy);
            }
            policy.revision = stored.revision.saturating_add(1);
            let write = || {
                let store = self.store.clone();
                let queue = self.queue.clone();
                let policy = policy.clone();
                async move { store.replace_policy(&queue, &policy).await }
            };
            if retry_idempotent(DATABASE_WAIT, write).await? {
                return Ok(policy);
            }
        }
        Err(Error::Conflict)
    }
}

impl<S: Send + 'static> Outbox<S> {
    pub(super) fn check_may_enqueue(&self) -> Result<()> {
        if self.0.is_for_operator {
            return Err(Error::invalid(
                "outbox",
                "it was opened for an operator, and cannot enqueue",
            ));
        }
        if self.0.sealing == Sealing::Required {
            let problem = format!(
                "the queue `{}` is sealed, and this process would store the mail in clear; give it \
                 the queue's `codec`, or end the sealing with `stop_sealing`",
                self.0.queue
            );
            return Err(Error::invalid("codec", problem));
        }
        Ok(())
    }

    /// Comes before an id is derived from a key. It asks the store at most until it has succeeded once.
    pub(super) async fn agree_on_ids(&self) -> Result<()> {
        if !self.0.has_agreed_ids.load(Ordering::Acquire) {
            self.0.amend_policy(|policy| self.0.add_ids(policy)).await?;
            self.0.has_agreed_ids.store(true, Ordering::Release);
        }
        Ok(())
    }
}

async fn has_jobs<S: Send + 'static>(store: SharedStore<S>, queue: String) -> Result<bool> {
    use JobState::{Accepted, Cancelled, DeliveryUnknown, Failed, Queued, Sending};
    for state in [Queued, Sending, DeliveryUnknown, Failed, Accepted, Cancelled] {
        if store.count(&queue, Count::In(state), 1).await? > 0 {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether a write failed because the database's user may only look.
pub(in crate::mail) fn is_read_only(error: &Error) -> bool {
    matches!(error, Error::Database(error) if mongo::code_of(error) == Some(mongo::UNAUTHORIZED))
}
