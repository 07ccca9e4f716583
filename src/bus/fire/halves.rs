//! Publishes for many keys in one transaction, so that a busy or a locked one holds up no other.

use std::time::Duration;

use futures::future::BoxFuture;
use tokio::time::Instant;

use super::Firer;
use crate::common::session::Attempts;
use crate::{Error, Result, Tx};

/// How long one key is tried while its publishers conflict with it. The next round tries it again.
const KEY_TIME: Duration = Duration::from_millis(250);

impl<S: Send + 'static> Firer<S> {
    /// Runs `work` on all the `keys`, and after a conflict on each half, until the `deadline`. Gives the sum of
    /// its counts, and the keys that conflicted by themselves.
    pub(super) async fn in_halves<'k, K: Sync>(
        &self,
        tx: &mut Tx<S>,
        keys: &'k [K],
        deadline: Instant,
        work: impl for<'a> Fn(&'a [K], &'a mut Tx<S>) -> BoxFuture<'a, Result<usize>>,
    ) -> Result<(usize, Vec<&'k K>)> {
        let mut parts = Vec::from_iter(Some(keys).filter(|keys| !keys.is_empty()));
        let (mut sum, mut conflicted) = (0, Vec::new());
        while let Some(part) = parts.pop() {
            let tries = if part.len() > 1 { 1 } else { u32::MAX };
            let mut attempts = Attempts::within(KEY_TIME).at_most(tries);
            match (tx.run(&mut attempts, &part, |part, tx| work(part, tx)).await, part) {
                (Ok(count), _) => sum += count,
                (Err(Error::Deadline { .. }), [key]) if attempts.has_conflicted() => {
                    tracing::debug!("a key conflicts with its publishers, and fires later");
                    conflicted.push(key)
                }
                (Err(Error::Deadline { .. }), _) if attempts.has_conflicted() => {
                    parts.extend(part.chunks(part.len().div_ceil(2)));
                }
                (Err(error), _) => return Err(error),
            }
            if Instant::now() >= deadline {
                break;
            }
        }
        Ok((sum, conflicted))
    }
}
