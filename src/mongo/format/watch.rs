//! Lets a running process notice that a later release has taken its store over.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::Format;
use crate::common::clock::Stopwatch;
use crate::common::task::{detached, lock};
use crate::{Error, Result};

/// How long a process caches the result of reading the format stamp.
const MAX_AGE: Duration = Duration::from_secs(2);
/// How long a caller waits for the stamp to be read again. The wait is short, because the caller
/// may be holding the connection that the read needs.
const WAIT: Duration = Duration::from_millis(250);

/// A cached check of the stored format. Clones share the cache.
#[derive(Clone, Default)]
pub(crate) struct FormatWatch(Arc<Mutex<Seen>>);

#[derive(Default)]
struct Seen {
    looked: Option<Stopwatch>,
    /// What was wrong with the format at the last check that reached the database.
    problem: Option<String>,
}

impl FormatWatch {
    /// Fails if the store is known to be in another format. It is cheap enough to call often.
    pub async fn check(&self, format: impl FnOnce() -> Format) -> Result<()> {
        if self.takes_turn() {
            let seen = self.0.clone();
            let format = format();
            let look = async move {
                lock(&seen).problem = match format.require_current().await {
                    Ok(()) => None,
                    Err(Error::Format { problem }) => Some(problem),
                    Err(error) => return Err(error),
                };
                Ok(())
            };
            // If the database is slow or away, the caller's own query will say so.
            let _ = detached(WAIT, look).await;
        }
        lock(&self.0).problem.clone().map_or(Ok(()), |problem| Err(Error::Format { problem }))
    }

    fn takes_turn(&self) -> bool {
        let mut seen = lock(&self.0);
        let is_due = seen.looked.is_none_or(|looked| looked.elapsed() >= MAX_AGE);
        if is_due {
            seen.looked = Some(Stopwatch::start());
        }
        is_due
    }
}
