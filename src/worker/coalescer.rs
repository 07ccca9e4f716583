//! Lets the sources of one loop share a database call, without adding a delay.
//!
//! The loop runs their claims in one task. So all claims that were woken together reach the same
//! step before that task yields, and the first to resume makes the call for all of them.

use std::sync::Mutex;
use std::time::Duration;

use futures::channel::oneshot;

use crate::Result;
use crate::common::task::{detached, lock};

/// The timeout of a shared call.
pub(crate) const SHARED_WAIT: Duration = Duration::from_millis(250);

/// Gathers questions of the type `Q`, each of which gets an `A`.
pub(crate) struct Coalescer<Q, A>(Mutex<Vec<(Q, oneshot::Sender<A>)>>);

impl<Q, A> Default for Coalescer<Q, A> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<Q, A> Coalescer<Q, A> {
    /// One of the concurrent callers runs `answer_all`, which answers all their questions in order.
    /// A caller that gets `None` must make its own call: either it was alone, or the shared call
    /// failed.
    pub async fn ask<F: Future<Output = Option<Vec<A>>>>(
        &self,
        question: Q,
        answer_all: impl FnOnce(Vec<Q>) -> F,
    ) -> Option<A> {
        let (sender, answer) = oneshot::channel();
        lock(&self.0).push((question, sender));
        tokio::task::yield_now().await;
        let (questions, senders): (Vec<_>, Vec<_>) = {
            let mut waiting = lock(&self.0);
            let is_first = waiting.iter().any(|(_, sender)| sender.is_connected_to(&answer));
            waiting.extract_if(.., |_| is_first).unzip()
        };
        let answers = if questions.len() > 1 { answer_all(questions).await } else { None };
        for (sender, answer) in senders.into_iter().zip(answers.unwrap_or_default()) {
            let _ = sender.send(answer);
        }
        answer.await.ok()
    }
}

/// Tries a shared call once. An error is dropped, since each source then makes its own call and
/// reports its own error.
pub(crate) async fn try_once<T: Send + 'static>(
    call: impl Future<Output = Result<T>> + Send + 'static,
) -> Option<T> {
    detached(SHARED_WAIT, call).await.ok()
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;

    use super::*;

    #[tokio::test]
    async fn those_who_ask_together_share_a_call_and_one_who_is_alone_makes_none() {
        let coalescer = Coalescer::<usize, usize>::default();
        let add_count = async |all: Vec<usize>| Some(all.iter().map(|n| n + all.len()).collect());
        let together = join_all([10, 20, 30].map(|n| coalescer.ask(n, add_count))).await;
        assert_eq!(together, [Some(13), Some(23), Some(33)]);
        assert_eq!(coalescer.ask(10, add_count).await, None);
        assert_eq!(join_all([1, 2].map(|n| coalescer.ask(n, async |_| None))).await, [None; 2]);
    }
}
