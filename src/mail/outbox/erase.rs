//! Erasing mail: its data, sealed or not, and its failure texts, also in the audit trail.

use std::collections::HashSet;
use std::sync::Mutex;

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::BoxFuture;
use mongodb::ClientSession;

use super::Outbox;
use super::operate::position_of;
use super::repair::JobAction;
use crate::bus::{Dependent, ErasureMode};
use crate::common::clock::TimeSource;
use crate::common::task::lock;
use crate::mail::audit::About;
use crate::mail::store::{Guard, Update};
use crate::mail::vault::OpenError;
use crate::mail::{Job, JobId, JobState, Jobs, Letter, Mailbox};
use crate::store::{StoredEvent, Whose};
use crate::{Erased, Erasure, Error, Failure, Result, limits};

/// How many jobs are read with their data at once.
const PAGE_JOBS: usize = 64;

/// In the order that a job passes through them, so that none slips by between two lists. One that is being
/// sent may go back to the queue, and comes up in the next pass.
const STATES: [JobState; 6] = [
    JobState::Queued,
    JobState::Sending,
    JobState::DeliveryUnknown,
    JobState::Failed,
    JobState::Accepted,
    JobState::Cancelled,
];

/// An erasure of mail that runs when it is awaited. It cannot be undone, and can be run again.
#[must_use = "an erasure runs only when it is awaited"]
pub struct MailErasure<'o, S = ClientSession> {
    outbox: &'o Outbox<S>,
    address: Mailbox,
    mode: ErasureMode,
}

impl<'o, S: Send + 'static> Erasure<'o, S> {
    /// Also erases the mail that these events have led to in this outbox, and for a tenant all of its mail.
    /// It needs no key for sealed mail.
    pub fn with_mail<T: Send + 'static>(mut self, outbox: &'o Outbox<T>) -> Self {
        self.dependents.push(Box::new(EventMail { outbox, event_ids: Mutex::default() }));
        self
    }
}

impl<S: Send + 'static> Outbox<S> {
    /// Erases every mail from or to this address, in any letter case. It reads the whole queue, and needs
    /// the codec if any mail is sealed. See [`Operator::erase_key`](crate::Operator::erase_key).
    pub fn erase_address(&self, address: impl Into<Mailbox>) -> MailErasure<'_, S> {
        MailErasure { outbox: self, address: address.into(), mode: ErasureMode::default() }
    }

    /// Erases those of all jobs that `choose` takes from each page.
    async fn erase_among<Fut: Future<Output = Result<Vec<Job>>>>(
        &self,
        tenant: Option<&str>,
        choose: impl Fn(Vec<Job>) -> Fut,
        mode: ErasureMode,
        total: &mut Erased,
    ) -> Result<()> {
        for state in STATES {
            let filter = Jobs {
                tenant: tenant.map(Into::into),
                is_for_erasure: true,
                ..Jobs::in_state(state)
            };
            let mut after = None;
            loop {
                let page = self.find(&filter, after, PAGE_JOBS).await?;
                after = page.get(PAGE_JOBS - 1).map(position_of);
                self.erase_jobs(choose(page).await?, mode, total).await?;
                if after.is_none() {
                    break;
                }
            }
        }
        Ok(())
    }

    /// The jobs come with their data.
    async fn erase_jobs(
        &self,
        jobs: Vec<Job>,
        mode: ErasureMode,
        total: &mut Erased,
    ) -> Result<()> {
        let now = self.0.synced().await?;
        let trails = Vec::from_iter(jobs.iter().map(|job| About::Job(job.id.clone())));
        let mut updates = Vec::new();
        for job in jobs {
            let is_undecided = job.state() == JobState::DeliveryUnknown && job.data.is_some();
            let is_unfinished = is_undecided || !job.state().is_finished();
            let progress = match job.state() {
                _ if is_unfinished && !mode.cancels => None,
                JobState::Queued | JobState::Sending => {
                    JobAction::Cancel.applied_to(&job, now).ok()
                }
                _ => Some(job.progress.clone()),
            };
            total.unfinished += u64::from(progress.is_none() || is_unfinished && mode.is_dry);
            let Some(mut progress) = progress.or(mode.is_dry.then_some(job.progress.clone()))
            else {
                continue;
            };
            if Failure::erase(&mut progress.failures) || job.data.is_some() || is_unfinished {
                let update = Update::new(job.id, Guard::Revision(job.progress.revision), progress);
                updates.push(Update { drop_data: true, ..update });
            }
        }
        let planned = updates.len() as u64;
        if mode.is_dry {
            total.mails += planned;
            return Ok(());
        }
        if planned > 0 {
            let applied = self.call(|o| async move { o.store.update(&updates).await }).await?;
            let erased = applied.into_iter().filter(|is_applied| *is_applied).count() as u64;
            total.mails += erased;
            total.unfinished += planned - erased;
        }
        self.erase_trails(trails).await
    }

    async fn erase_trails(&self, trails: Vec<About>) -> Result<()> {
        let Some(sink) = self.0.audit.clone().filter(|_| !trails.is_empty()) else { return Ok(()) };
        self.call(|_| async move { sink.erase(&trails).await }).await
    }

    /// Those of the jobs that name this address, with their data.
    async fn naming(&self, email: &str, listed: Vec<Job>) -> Result<Vec<Job>> {
        let mut found = Vec::new();
        for job in self.with_data(&listed).await? {
            let Some(data) = &job.data else { continue };
            let json = match self.0.vault.open(&job, data).await {
                Ok(json) => json,
                Err(OpenError::NotHere { why, .. } | OpenError::Never(_, why)) => {
                    return Err(unopened(&job.id, &why));
                }
            };
            // What cannot be read as a mail is searched as text.
            let is_named = match serde_json::from_str::<Letter>(&json) {
                Ok(letter) => letter.addresses().any(|it| it.email.to_lowercase() == email),
                Err(_) => json.to_lowercase().contains(email),
            };
            found.extend(is_named.then_some(job));
        }
        Ok(found)
    }
}

fn unopened(job: &JobId, why: &str) -> Error {
    let problem = format!(
        "the mail {job} cannot be searched for the address, since {why}; give this process the sealing \
         keys, or erase by key or tenant, which needs none"
    );
    Error::NotErased { problem }
}

impl<S: Send + 'static> MailErasure<'_, S> {
    /// Cancels queued mail, and erases mail in doubt, which can then not be sent again.
    pub fn cancel_unfinished(mut self) -> Self {
        self.mode.cancels = true;
        self
    }

    /// Counts what would be erased and what is unfinished, and changes nothing.
    pub fn dry_run(mut self) -> Self {
        self.mode.is_dry = true;
        self
    }

    async fn run(self) -> Result<Erased> {
        let Self { outbox, address, mode } = self;
        let email = address.check("address", 0)?.email.to_lowercase();
        let email = email.as_str();
        let pass = |mode| {
            async move {
                let mut total = Erased::default();
                outbox
                    .erase_among(None, |page| outbox.naming(email, page), mode, &mut total)
                    .await?;
                Ok(total)
            }
            .boxed()
        };
        mode.carry_out(pass(ErasureMode { is_dry: true, ..mode }).await?, pass).await
    }
}

impl<'o, S: Send + 'static> IntoFuture for MailErasure<'o, S> {
    type Output = Result<Erased>;
    type IntoFuture = BoxFuture<'o, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run())
    }
}

/// An outbox, as a part of the erasure of events.
struct EventMail<'o, S> {
    outbox: &'o Outbox<S>,
    /// If the store cannot find mail by its event, the events whose mail a search of the queue must find.
    event_ids: Mutex<HashSet<String>>,
}

#[async_trait]
impl<S: Send + 'static> Dependent for EventMail<'_, S> {
    async fn erase_for_events(
        &self,
        events: &[StoredEvent],
        owner: &Whose,
        mode: ErasureMode,
        total: &mut Erased,
    ) -> Result<()> {
        let ids = Vec::from_iter(events.iter().map(|event| event.id.clone()));
        if !self.outbox.can_search() {
            lock(&self.event_ids).extend(ids);
            return Ok(());
        }
        let all = limits::COUNT as usize;
        let mut jobs = self
            .outbox
            .call(|o| async move { o.store.of_events(&o.queue, &ids, all).await })
            .await?;
        jobs.retain(|job| !owner.has(None, job.tenant.as_deref()));
        for page in jobs.chunks(PAGE_JOBS) {
            self.outbox.erase_jobs(self.outbox.with_data(page).await?, mode, total).await?;
        }
        // A trail outlasts its job.
        let trail = |event: &StoredEvent| About::Event(event.id.clone());
        self.outbox.erase_trails(events.iter().filter(|_| !mode.is_dry).map(trail).collect()).await
    }

    async fn erase_rest(&self, owner: &Whose, mode: ErasureMode, total: &mut Erased) -> Result<()> {
        let event_ids = std::mem::take(&mut *lock(&self.event_ids));
        let tenant = match owner {
            Whose::Key(_) if event_ids.is_empty() => return Ok(()),
            Whose::Tenant(tenant) if event_ids.is_empty() => Some(tenant.as_str()),
            _ => None,
        };
        let choose = |mut page: Vec<Job>| {
            page.retain(|job| {
                owner.has(None, job.tenant.as_deref())
                    || job.event_id.as_ref().is_some_and(|id| event_ids.contains(id))
            });
            async move { self.outbox.with_data(&page).await }
        };
        self.outbox.erase_among(tenant, choose, mode, total).await
    }
}

opaque_debug!(MailErasure<'o, S>);
