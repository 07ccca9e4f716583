//! Batching the writes of a worker's jobs: their progress, and their audit entries.

use std::pin::Pin;
use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;

use crate::Error;
use crate::mail::audit::Entry;
use crate::mail::store::{JobGuard, Update};
use crate::mail::{Job, JobId, JobState, Outbox, Progress};
use crate::worker::{Batcher, Flush};

/// Audit entries on their way to the sink.
pub(super) type Recording = Pin<Box<dyn Future<Output = Result<(), Arc<Error>>> + Send + Sync>>;

/// A job's lease, and its progress as last written.
#[derive(Clone)]
pub(super) struct JobLease {
    pub id: JobId,
    pub token: String,
    pub progress: Progress,
}

impl JobLease {
    pub fn of(job: &Job, token: &str) -> Self {
        Self { id: job.id.clone(), token: token.into(), progress: job.progress.clone() }
    }

    /// An update whose revision is made of the token and `step`. That is unique for the job,
    /// because each step happens only once in a lease. The jobs of one claim get equal revisions,
    /// which lets a store merge their updates into one write.
    pub fn update(&self, step: &str, guard: JobGuard, progress: Progress) -> Update {
        let mut update = Update::new(self.id.clone(), guard, progress);
        update.progress.revision = format!("{}-{step}", self.token);
        update
    }
}

pub(super) struct BatchedWrites<S: Send + 'static> {
    updates: Batcher<Updates<S>>,
    /// Present if the outbox has an audit.
    entries: Option<Batcher<Entries<S>>>,
}

impl<S: Send + 'static> BatchedWrites<S> {
    pub fn new(outbox: &Outbox<S>, concurrency: usize) -> Self {
        let entries = outbox.0.audit.is_some().then(|| Batcher::new(Entries(outbox.clone())));
        Self { updates: Batcher::new(Updates(outbox.clone(), concurrency)), entries }
    }

    /// Adds an update to the next batch. This happens during the call, before the future is polled.
    pub fn write(&self, update: Update) -> impl Future<Output = Result<bool, Arc<Error>>> + use<S> {
        let unanswered =
            || Err(Arc::new(Error::extension("outbox store", "`update` gave no answer")));
        self.updates.submit(update).map(move |answer| answer.unwrap_or_else(unanswered))
    }

    /// Begins to write audit entries. The future tells how that went.
    pub fn record(&self, entries: Vec<Entry>) -> Recording {
        let batcher = self.entries.as_ref().filter(|_| !entries.is_empty());
        let answer = batcher.map(|batcher| batcher.submit(entries));
        Box::pin(async move {
            let Some(answer) = answer else { return Ok(()) };
            answer.await.unwrap_or_else(|| {
                Err(Arc::new(Error::extension("audit sink", "it gave no answer")))
            })
        })
    }
}

/// Writes the progress of many jobs in one batch. The number is the worker's concurrency.
struct Updates<S>(Outbox<S>, usize);

#[async_trait]
impl<S: Send + 'static> Flush for Updates<S> {
    type Item = Update;
    type Answer = Result<bool, Arc<Error>>;

    /// Only checkpoints have weight. Once the batch has one from every slot, all slots are waiting
    /// for it, so there is no point in waiting for more updates.
    fn complete_weight(&self) -> usize {
        self.1
    }

    fn weight(&self, update: &Update) -> usize {
        (update.progress.state == JobState::Sending).into()
    }

    async fn flush(self: Arc<Self>, updates: Vec<Update>) -> Vec<Self::Answer> {
        let count = updates.len();
        match self.0.call(|o| async move { o.store.update(&updates).await }).await {
            Ok(applied) => applied.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(Arc::new(error)); count],
        }
    }
}

/// Writes the audit entries of many jobs at once.
struct Entries<S>(Outbox<S>);

#[async_trait]
impl<S: Send + 'static> Flush for Entries<S> {
    type Item = Vec<Entry>;
    type Answer = Result<(), Arc<Error>>;

    async fn flush(self: Arc<Self>, entries: Vec<Vec<Entry>>) -> Vec<Self::Answer> {
        vec![self.0.record(entries.concat()).await.map_err(Arc::new); entries.len()]
    }
}
