//! Batching the writes of a worker's jobs: their progress, and their audit entries.

use std::pin::Pin;
use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;

use super::source::MailSource;
use crate::Error;
use crate::mail::audit::Entry;
use crate::mail::store::Update;
use crate::mail::{JobState, Outbox};
use crate::worker::Flush;

/// Audit entries on their way to the sink.
pub(super) type Recording = Pin<Box<dyn Future<Output = Result<(), Arc<Error>>> + Send + Sync>>;

impl<S: Send + 'static> MailSource<S> {
    /// Adds an update to the next batch. This happens during the call, before the future is polled.
    pub(super) fn write(
        &self,
        update: Update,
    ) -> impl Future<Output = Result<bool, Arc<Error>>> + use<S> {
        let unanswered =
            || Err(Arc::new(Error::extension("outbox store", "`update` gave no answer")));
        self.updates.submit(update).map(move |answer| answer.unwrap_or_else(unanswered))
    }

    /// Begins to write audit entries. The future tells how that went.
    pub(super) fn record(&self, entries: Vec<Entry>) -> Recording {
        let is_wanted = self.worker.outbox.0.audit.is_some() && !entries.is_empty();
        let answer = is_wanted.then(|| self.entries.submit(entries));
        Box::pin(async move {
            let Some(answer) = answer else { return Ok(()) };
            answer.await.unwrap_or_else(|| {
                Err(Arc::new(Error::extension("audit sink", "it gave no answer")))
            })
        })
    }
}

/// Writes the progress of many jobs in one batch. The number is the worker's concurrency.
pub(super) struct Updates<S>(pub Outbox<S>, pub usize);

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
pub(super) struct Entries<S>(pub Outbox<S>);

#[async_trait]
impl<S: Send + 'static> Flush for Entries<S> {
    type Item = Vec<Entry>;
    type Answer = Result<(), Arc<Error>>;

    async fn flush(self: Arc<Self>, entries: Vec<Vec<Entry>>) -> Vec<Self::Answer> {
        vec![self.0.record(entries.concat()).await.map_err(Arc::new); entries.len()]
    }
}
