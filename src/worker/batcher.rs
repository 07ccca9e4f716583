//! Lets concurrent tasks share a write.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use crate::common::task::{lock, spawn};

/// How long an item waits by default, so that tasks that end at about the same time share a write.
pub(crate) const LINGER: Duration = Duration::from_millis(2);

const MAX_BATCH: usize = 1024;

/// Writes a batch, and answers each of its items in order.
#[async_trait]
pub(crate) trait Flush: Send + Sync + 'static {
    type Item: Send + 'static;
    type Answer: Send + 'static;

    /// A batch waits no longer once its items weigh this much.
    fn complete_weight(&self) -> usize {
        MAX_BATCH
    }

    fn weight(&self, _: &Self::Item) -> usize {
        1
    }

    /// How long the item may wait for others to share its write.
    fn linger(&self, _: &Self::Item) -> Duration {
        LINGER
    }

    async fn flush(self: Arc<Self>, items: Vec<Self::Item>) -> Vec<Self::Answer>;
}

/// Gathers items for a moment and flushes them together, in order and one batch at a time. Every
/// submitter waits for its answer, so the number of submitters bounds the queue.
pub(crate) struct Batcher<F: Flush> {
    pub writer: Arc<F>,
    shared: Arc<Queue<F>>,
}

struct Queue<F: Flush> {
    /// `Some` while a task is flushing.
    queue: Mutex<Option<Gathering<F>>>,
    is_hurried: Notify,
}

struct Gathering<F: Flush> {
    waiting: Vec<(F::Item, oneshot::Sender<F::Answer>)>,
    /// When the waiting items are flushed.
    until: Instant,
    weight: usize,
}

impl<F: Flush> Batcher<F> {
    pub fn new(writer: F) -> Self {
        let shared = Queue { queue: Mutex::default(), is_hurried: Notify::new() };
        Self { writer: Arc::new(writer), shared: Arc::new(shared) }
    }

    /// Queues the item at once. The future gives its answer, or `None` if the flushing task died.
    pub fn submit(&self, item: F::Item) -> impl Future<Output = Option<F::Answer>> + use<F> {
        let (sender, answer) = oneshot::channel();
        let now = Instant::now();
        let until = now + self.writer.linger(&item);
        let mut queue = lock(&self.shared.queue);
        if queue.is_none() {
            spawn(flush_all(self.writer.clone(), self.shared.clone()));
        }
        let gathering = queue.get_or_insert(Gathering { waiting: Vec::new(), until, weight: 0 });
        if gathering.waiting.is_empty() {
            gathering.until = until;
            gathering.weight = 0;
        }
        gathering.weight += self.writer.weight(&item);
        gathering.waiting.push((item, sender));
        let is_complete = gathering.weight >= self.writer.complete_weight();
        drop(queue);
        self.flush_by(if is_complete { now } else { until });
        async { answer.await.ok() }
    }

    /// Brings the flush of the waiting items forward to `until`, if it was planned for later.
    pub fn flush_by(&self, until: Instant) {
        if let Some(gathering) = lock(&self.shared.queue).as_mut().filter(|it| until < it.until) {
            gathering.until = until;
            self.shared.is_hurried.notify_waiters();
        }
    }
}

async fn flush_all<F: Flush>(writer: Arc<F>, shared: Arc<Queue<F>>) {
    loop {
        let is_hurried = shared.is_hurried.notified();
        let until = {
            let mut queue = lock(&shared.queue);
            queue.take_if(|it| it.waiting.is_empty());
            let Some(gathering) = &*queue else { return };
            gathering.until
        };
        if until > Instant::now() && tokio::time::timeout_at(until, is_hurried).await.is_ok() {
            continue;
        }
        let batch = lock(&shared.queue).as_mut().map(|it| {
            it.waiting.drain(..it.waiting.len().min(MAX_BATCH)).unzip::<_, _, Vec<_>, Vec<_>>()
        });
        let (items, senders) = batch.unwrap_or_default();
        // In a task of its own, so that a panic costs one batch and not the queue.
        let answers = spawn(writer.clone().flush(items)).await.unwrap_or_default();
        for (sender, answer) in senders.into_iter().zip(answers) {
            let _ = sender.send(answer);
        }
    }
}
