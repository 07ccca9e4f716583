//! Lets concurrent tasks share a write.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::oneshot;

use crate::task::lock;

/// How long outcomes wait for others to share their write.
pub(crate) const SETTLE_LINGER: Duration = Duration::from_millis(2);

const MAX_BATCH: usize = 1024;

/// Writes a batch, and answers each of its items in order.
#[async_trait]
pub(crate) trait Flush: Send + Sync + 'static {
    type Item: Send + 'static;
    type Answer: Send + 'static;

    async fn flush(self: Arc<Self>, items: Vec<Self::Item>) -> Vec<Self::Answer>;
}

type Waiting<F> = Vec<(<F as Flush>::Item, oneshot::Sender<<F as Flush>::Answer>)>;

/// Gathers items for a moment and flushes them together, one batch at a time. Every submitter
/// waits for its answer, so the queue is as bounded as they are.
pub(crate) struct Batcher<F: Flush> {
    pub writer: Arc<F>,
    linger: Duration,
    /// `Some` while a task is flushing.
    queue: Arc<Mutex<Option<Waiting<F>>>>,
}

impl<F: Flush> Batcher<F> {
    pub fn new(writer: F, linger: Duration) -> Self {
        Self { writer: Arc::new(writer), linger, queue: Arc::default() }
    }

    /// Queues the item at once. The future gives its answer, or `None` if the flushing task died.
    pub fn submit(&self, item: F::Item) -> impl Future<Output = Option<F::Answer>> + use<F> {
        let (sender, answer) = oneshot::channel();
        let is_first = {
            let mut queue = lock(&self.queue);
            let is_first = queue.is_none();
            queue.get_or_insert_default().push((item, sender));
            is_first
        };
        if is_first {
            tokio::spawn(flush_all(self.writer.clone(), self.queue.clone(), self.linger));
        }
        async { answer.await.ok() }
    }
}

async fn flush_all<F: Flush>(
    writer: Arc<F>,
    queue: Arc<Mutex<Option<Waiting<F>>>>,
    linger: Duration,
) {
    // Even a sleep of no time waits for the timer's next tick.
    if linger.is_zero() {
        tokio::task::yield_now().await;
    } else {
        tokio::time::sleep(linger).await;
    }
    loop {
        let (items, senders): (Vec<_>, Vec<_>) = {
            let mut queue = lock(&queue);
            match queue.as_mut().filter(|waiting| !waiting.is_empty()) {
                Some(waiting) => waiting.drain(..waiting.len().min(MAX_BATCH)).unzip(),
                None => return *queue = None,
            }
        };
        // In a task of its own, so that a panic costs one batch and not the queue.
        let answers = tokio::spawn(writer.clone().flush(items)).await.unwrap_or_default();
        for (sender, answer) in senders.into_iter().zip(answers) {
            let _ = sender.send(answer);
        }
    }
}
