//! The steps of an erasure in an outbox. They drop a mail's data, sealed or not, and its failure
//! texts, also in the audit trail. `crate::erasure` calls them in order.

use async_trait::async_trait;
use serde::Serialize;
use serde_json::value::RawValue;

use super::Outbox;
use super::operate::{ListPosition, position_of};
use super::repair::JobAction;
use crate::common::clock::TimeSource;
use crate::common::erasure::{
    Action, DataItem, DataKind, ErasureTally, ErasureTerms, exported_failure, exported_json,
    exported_time,
};
use crate::common::lineage::Label;
use crate::mail::audit::About;
use crate::mail::store::{JobGuard, Update};
use crate::mail::vault::OpenError;
use crate::mail::{Job, JobId, JobState, Jobs, Letter, Mailbox};
use crate::{Error, Failure, Result};

/// How many jobs are read with their data at once.
const PAGE_JOBS: usize = 64;

/// The states in the order that a job passes through them, so that a job which advances during the
/// scan is still met in a later state. A job that goes back from `Sending` to `Queued` is found by
/// the erasure's next pass.
const STATES: [JobState; 6] = [
    JobState::Queued,
    JobState::Sending,
    JobState::DeliveryUnknown,
    JobState::Failed,
    JobState::Accepted,
    JobState::Cancelled,
];

/// How far a walk through a whole queue has come.
#[derive(Default)]
pub(crate) struct QueueScan {
    states_done: usize,
    after: Option<ListPosition>,
}

/// An outbox as an erasure uses it, without its session type. The jobs that are passed to these
/// methods or returned by them may lack their data.
#[async_trait]
pub(crate) trait ErasableMail: Send + Sync {
    fn location(&self) -> String;

    /// A page of [`OutboxStore::of_lineage`](crate::mail::store::OutboxStore::of_lineage).
    async fn of_lineage(
        &self,
        labels: Vec<String>,
        after: Option<JobId>,
    ) -> Result<Option<Vec<Job>>>;

    async fn next_page(&self, scan: &mut QueueScan) -> Result<Option<Vec<Job>>>;

    /// Those of the jobs that name this address.
    async fn naming(&self, address: &Mailbox, jobs: Vec<Job>) -> Result<Vec<Job>>;

    async fn erase(
        &self,
        jobs: Vec<Job>,
        is_mixed: bool,
        terms: &ErasureTerms,
    ) -> Result<ErasureTally>;

    async fn erase_trails(&self, trails: Vec<About>) -> Result<()>;
}

#[async_trait]
impl<S: Send + 'static> ErasableMail for Outbox<S> {
    fn location(&self) -> String {
        self.0.store.location(&self.0.queue)
    }

    async fn of_lineage(
        &self,
        labels: Vec<String>,
        after: Option<JobId>,
    ) -> Result<Option<Vec<Job>>> {
        self.call(|o| async move { o.store.of_lineage(&labels, after.as_ref(), PAGE_JOBS).await })
            .await
    }

    async fn next_page(&self, scan: &mut QueueScan) -> Result<Option<Vec<Job>>> {
        let Some(state) = STATES.get(scan.states_done) else { return Ok(None) };
        let filter = Jobs { is_for_erasure: true, ..Jobs::in_state(*state) };
        let page = self.find(&filter, scan.after.take(), PAGE_JOBS).await?;
        scan.after = page.get(PAGE_JOBS - 1).map(position_of);
        scan.states_done += usize::from(scan.after.is_none());
        Ok(Some(page))
    }

    async fn naming(&self, address: &Mailbox, jobs: Vec<Job>) -> Result<Vec<Job>> {
        let email = address.clone().check("address", 0)?.email.to_lowercase();
        let mut found = Vec::new();
        for job in self.with_data(&jobs).await? {
            let json = self.opened(&job).await.map_err(|why| {
                let problem = format!(
                    "the mail {} cannot be searched for the address, since {why}; give this process the sealing \
                     keys, or erase by subject, key or tenant, which needs none",
                    job.id
                );
                Error::NotErased { problem }
            })?;
            // What cannot be read as a mail is searched as text.
            let is_named = json.is_some_and(|json| match serde_json::from_str::<Letter>(&json) {
                Ok(letter) => letter.addresses().any(|it| it.email.to_lowercase() == email),
                Err(_) => json.to_lowercase().contains(&email),
            });
            found.extend(is_named.then_some(job));
        }
        Ok(found)
    }

    async fn erase(
        &self,
        jobs: Vec<Job>,
        is_mixed: bool,
        terms: &ErasureTerms,
    ) -> Result<ErasureTally> {
        let (mut findings, now) = (ErasureTally::default(), self.0.synced().await?);
        let (mut updates, mut cancelled, mut trails) = (Vec::new(), Vec::new(), Vec::new());
        for job in self.with_data(&jobs).await? {
            let item = item_of(&job);
            let is_undecided = job.state() == JobState::DeliveryUnknown && job.data.is_some();
            let is_unfinished = is_undecided || !job.state().is_finished();
            let holds_data = job.data.is_some()
                || is_unfinished
                || Failure::erase(&mut job.progress.failures.clone());
            if !is_mixed {
                trails.push(About::Job(job.id.clone()));
            }
            if !holds_data || !terms.takes(&item, is_mixed, &mut findings) {
                continue;
            }
            if terms.action == Action::Export {
                self.export(&item, &job, &mut findings).await?;
            }
            let progress = match job.state() {
                _ if is_unfinished && !terms.may_cancel() => None,
                JobState::Queued | JobState::Sending => {
                    JobAction::Cancel.applied_to(&job, now).ok()
                }
                _ => Some(job.progress.clone()),
            };
            findings.erased.mails += u64::from(terms.action != Action::Erase);
            let Some(mut progress) = progress else {
                findings.note_unfinished(item, terms);
                continue;
            };
            Failure::erase(&mut progress.failures);
            trails.extend(is_mixed.then(|| About::Job(job.id.clone())));
            cancelled.push(is_unfinished.then_some(item));
            updates.push(Update {
                drop_data: true,
                ..Update::new(job.id, JobGuard::Revision(job.progress.revision), progress)
            });
        }
        if terms.action != Action::Erase {
            return Ok(findings);
        }
        if !updates.is_empty() {
            let applied = self.call(|o| async move { o.store.update(&updates).await }).await?;
            for (_, cancelled) in
                applied.into_iter().zip(cancelled).filter(|(is_applied, _)| *is_applied)
            {
                findings.erased.mails += 1;
                findings.erased.cancelled.extend(cancelled);
            }
        }
        self.erase_trails(trails).await.map(|()| findings)
    }

    async fn erase_trails(&self, trails: Vec<About>) -> Result<()> {
        let Some(sink) = self.0.audit.clone().filter(|_| !trails.is_empty()) else { return Ok(()) };
        self.call(|_| async move { sink.erase(&trails).await }).await
    }
}

impl<S: Send + 'static> Outbox<S> {
    /// A job's data in clear, if it still has any, or else why that cannot be had.
    async fn opened(&self, job: &Job) -> Result<Option<String>, String> {
        let Some(data) = &job.data else { return Ok(None) };
        let opened = self.0.vault.open(job, data).await;
        opened.map(Some).map_err(|(OpenError::NotHere { why, .. } | OpenError::Never(_, why))| why)
    }

    async fn export(&self, item: &DataItem, job: &Job, findings: &mut ErasureTally) -> Result<()> {
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct ExportedMail<'j> {
            enqueued_at: Option<String>,
            state: JobState,
            tenant: Option<&'j str>,
            subjects: Vec<&'j str>,
            mail: Option<Box<RawValue>>,
            failures: Vec<serde_json::Value>,
        }
        let unopened = |why| {
            Error::invalid(
                "request",
                format!("{item} cannot be read, since {why}; give this process the sealing keys"),
            )
        };
        let exported = ExportedMail {
            enqueued_at: exported_time(job.enqueued_at),
            state: job.state(),
            tenant: job.tenant.as_deref(),
            subjects: Label::Subject.among(job.lineage.iter().flatten()).collect(),
            mail: self.opened(job).await.map_err(unopened)?.as_deref().and_then(exported_json),
            failures: job.progress.failures.iter().map(exported_failure).collect(),
        };
        findings.export(item, exported)
    }
}

fn item_of(job: &Job) -> DataItem {
    DataItem {
        kind: DataKind::Mail,
        id: job.id.to_string(),
        key: None,
        event_type: None,
        subscriber: job.subscriber.clone(),
    }
}
