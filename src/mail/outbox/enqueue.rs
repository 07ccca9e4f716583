//! Enqueueing. Everything is checked before the first write.

use super::{Outbox, warn_unrecorded};
use crate::common::clock::{TimeSource, Timestamp};
use crate::common::lineage::Lineage;
use crate::common::task::handling::{self, Handling};
use crate::common::task::nesting;
use crate::common::telemetry::spans;
use crate::mail::audit::Entry;
use crate::mail::vault::OpenError;
use crate::mail::{Job, JobId, JobState, Mail};
use crate::{Error, Result, limits};

/// What became of an enqueue.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Enqueued {
    /// The job's id.
    pub id: JobId,
    /// Whether nothing was added: the same mail had been enqueued under its key before, or the
    /// enqueue was [`muted`](Self::muted).
    pub duplicate: bool,
    /// Whether the earlier mail with this key was cancelled or withdrawn, so that none will go out.
    pub cancelled: bool,
    /// Whether a [replay](crate::Operator::replay) has muted the handler, so that the queue was not
    /// even asked.
    pub muted: bool,
}

impl<S: Send + 'static> Outbox<S> {
    /// Enqueues a mail in the caller's transaction: it goes out if and only if that commits.
    ///
    /// Neither a duplicate nor [`Error::KeyReused`] harms the transaction.
    pub async fn enqueue(&self, session: &mut S, mail: Mail) -> Result<Enqueued> {
        self.enqueue_all(session, vec![mail]).await?.remove(0)
    }

    /// Enqueues a mail by itself, in no transaction.
    ///
    /// After a timeout or a database error it may have been enqueued all the same. Give it an
    /// [idempotency key](crate::mail::MailBuilder::idempotency_key) if you will call again.
    /// Within a transactional handler or `bus.transaction`, a mail without one is refused.
    pub async fn send(&self, mail: Mail) -> Result<Enqueued> {
        self.send_all(vec![mail]).await?.remove(0)
    }

    /// Enqueues many mails in the caller's transaction, and answers each.
    ///
    /// A mail that is too large fails the whole call before anything is written. A reused key
    /// fails only its own mail.
    pub async fn enqueue_all(
        &self,
        session: &mut S,
        mails: Vec<Mail>,
    ) -> Result<Vec<Result<Enqueued>>> {
        let (jobs, digests) = self.jobs_for(Some(session), mails).await?;
        if handling::is_muted_in(session) {
            return Ok(muted(jobs));
        }
        let existing = self.0.store.insert(Some(session), &jobs).await?;
        let added = jobs.iter().zip(&existing).filter(|(_, existing)| existing.is_none());
        let entries: Vec<_> = added.map(|(job, _)| Entry::enqueued(job)).collect();
        self.record_in(session, &entries).await?;
        self.answers(&jobs, digests, existing).await
    }

    /// Like [`enqueue_all`](Self::enqueue_all), but in no transaction.
    pub async fn send_all(&self, mails: Vec<Mail>) -> Result<Vec<Result<Enqueued>>> {
        if nesting::is_in_transaction() && mails.iter().any(Mail::is_keyless) {
            let problem = "it is sent from within a transaction, whose every try would send it \
                 again; use `outbox.enqueue(tx.session(), mail)`, or give it an idempotency key";
            return Err(Error::invalid("mail", problem));
        }
        let (jobs, digests) = self.jobs_for(None, mails).await?;
        if handling::is_muted() {
            return Ok(muted(jobs));
        }
        // Write the audit entries before the jobs, so that a failure of a strict audit leaves no
        // mail in the queue.
        match self.record(jobs.iter().map(Entry::enqueued).collect()).await {
            Err(error) if self.0.audit_is_strict => return Err(error),
            Err(error) => warn_unrecorded(error),
            Ok(()) => {}
        }
        let inserting =
            self.call(|o| async move { Ok((o.store.insert(None, &jobs).await?, jobs)) });
        let (existing, jobs) = inserting.await?;
        self.answers(&jobs, digests, existing).await
    }

    /// The jobs as they are stored, and their digests in clear.
    async fn jobs_for(
        &self,
        session: Option<&mut S>,
        mails: Vec<Mail>,
    ) -> Result<(Vec<Job>, Vec<String>)> {
        limits::check_range("number of mails", mails.len(), 0..=limits::BATCH_MAILS)?;
        let handler = session.as_deref().map_or_else(handling::current, handling::of_session);
        if !mails.is_empty() {
            self.check_may_enqueue(session).await?;
        }
        if !mails.iter().all(Mail::is_keyless) {
            self.agree_on_ids().await?;
        }
        let now = self.0.synced().await?;
        let mut jobs = Vec::new();
        let mut digests = Vec::new();
        let mut bytes = 0;
        for mail in mails {
            let inherited = self.inherit(&mail, handler.as_deref()).await?;
            let mut job = self.job_for(mail, handler.as_deref(), now)?;
            job.lineage.get_or_insert_default().extend(inherited);
            digests.push(job.digest.clone());
            let job = self.0.vault.lock(job).await?;
            bytes += job.data.as_ref().map_or(0, String::len);
            limits::check_range("bytes in a batch of mails", bytes, 0..=limits::BATCH_MAIL_BYTES)?;
            jobs.push(job);
        }
        Ok((jobs, digests))
    }

    /// Registers this outbox with the bus that the mail comes from, so that the bus's erasures must
    /// cover it. Returns the lineage that the mail inherits from that bus and from the running
    /// handler.
    async fn inherit(&self, mail: &Mail, handler: Option<&Handling>) -> Result<Lineage> {
        let cause = mail.options.cause.as_ref();
        let mut lineage = Lineage::new();
        if let Some(bus) = cause.map(|it| &it.registry).or(handler.map(|it| &it.registry)) {
            lineage.insert(bus.note_outbox(&self.0.store.location(&self.0.queue)).await?);
        }
        if let Some(handler) = handler {
            lineage.extend(handler.inheritance(cause.is_some()).await?);
        }
        Ok(lineage)
    }

    fn job_for(&self, mail: Mail, handler: Option<&Handling>, now: Timestamp) -> Result<Job> {
        let Mail { mut letter, mut options } = mail;
        options.tenant = options.tenant.or_else(|| handler?.tenant.clone());
        let no_sender = || {
            Error::invalid(
                "sender",
                "there is none; give the mail a `from` address, or the outbox a sender",
            )
        };
        letter.from = Some(letter.from.or_else(|| self.0.sender.clone()).ok_or_else(no_sender)?);
        let json = letter.to_json()?;
        let (attached, encoded) = letter.attached_bytes();
        check_size(
            "attachments",
            attached,
            self.0.max_attachment_bytes,
            "attach them by reference",
        )?;
        check_size("mail", json.len() - encoded, self.0.max_job_bytes, "shorten it")?;
        let id = self.0.ids.of(&self.0.queue, &options)?;
        options.trace = options.trace.or_else(spans::current_trace);
        let mut job = Mail { letter, options }.into_job(id, &self.0.queue, json, now)?;
        if let Some(handler) = handler.filter(|_| job.event_id.is_none()) {
            job.event_id = handler.event_id().map(Into::into);
            job.subscriber = job.event_id.as_ref().map(|_| handler.subscriber.to_string());
        }
        Ok(job)
    }

    async fn answers(
        &self,
        jobs: &[Job],
        digests: Vec<String>,
        existing: Vec<Option<Job>>,
    ) -> Result<Vec<Result<Enqueued>>> {
        if existing.len() != jobs.len() {
            return Err(Error::extension("outbox store", "`insert` must answer each job"));
        }
        let mut answers = Vec::new();
        for ((job, digest), existing) in jobs.iter().zip(digests).zip(existing) {
            let is_same = match &existing {
                None => Ok(true),
                Some(other) => {
                    self.0.vault.open(other, &other.digest).await.map(|other| other == digest)
                }
            };
            answers.push(match is_same {
                Ok(true) => Ok(Enqueued {
                    id: job.id.clone(),
                    duplicate: existing.is_some(),
                    cancelled: existing
                        .as_ref()
                        .is_some_and(|it| it.state() == JobState::Cancelled),
                    muted: false,
                }),
                Ok(false) => Err(Error::KeyReused { job: job.id.to_string() }),
                Err(OpenError::NotHere { why, .. } | OpenError::Never(_, why)) => {
                    let problem =
                        format!("has the same key, and cannot be compared with this mail: {why}");
                    Err(Error::Job { job: job.id.to_string(), problem })
                }
            });
            tracing::debug!(job = %job.id, duplicate = existing.is_some(), "enqueued a mail");
        }
        Ok(answers)
    }
}

fn muted(jobs: Vec<Job>) -> Vec<Result<Enqueued>> {
    jobs.into_iter()
        .map(|job| Ok(Enqueued { id: job.id, duplicate: true, cancelled: false, muted: true }))
        .collect()
}

fn check_size(what: &'static str, bytes: usize, limit: usize, remedy: &str) -> Result<()> {
    let problem = || {
        format!(
            "{bytes} bytes are more than the limit of {limit}; {remedy}, or raise the outbox's limit"
        )
    };
    (bytes <= limit).then_some(()).ok_or_else(|| Error::invalid(what, problem()))
}
