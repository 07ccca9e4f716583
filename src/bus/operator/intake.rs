//! What waits in the intake, and what has been set aside there.

use std::time::Duration;

use super::Operator;
use crate::{Result, limits};

/// The documents that other programs have inserted, and that are no events yet.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Intake {
    /// How many wait for a worker.
    pub waiting: u64,
    /// How long the oldest of them has waited, to the second.
    pub oldest: Option<Duration>,
    /// How many are malformed. They stay until somebody repairs or deletes them.
    pub set_aside: u64,
    /// Twenty of those at most.
    pub examples: Vec<SetAside>,
}

/// A document of the intake that cannot become an event.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SetAside {
    /// Its `_id`, as a shell would write it.
    pub id: String,
    /// What is wrong with it.
    pub reason: String,
}

impl<S: Send + 'static> Operator<S> {
    /// Counts the intake's documents, or those of one key. Each count stops at the [limit](Self::count_up_to).
    pub async fn intake(&self, key: Option<&str>) -> Result<Intake> {
        key.map_or(Ok(()), |key| limits::check_id("key", key, limits::ID_BYTES))?;
        let (key, limit, now) = (key.map(str::to_owned), self.count_limit, self.now().await?);
        let counts = self.call(|bus, mut session| async move {
            bus.store().count_intake(&mut session.conn()?, key.as_deref(), limit).await
        });
        let counts = counts.await?;
        Ok(Intake {
            waiting: counts.waiting,
            oldest: counts.oldest.map(|at| now.since(at)),
            set_aside: counts.set_aside,
            examples: counts
                .reasons
                .into_iter()
                .map(|(id, reason)| SetAside { id, reason })
                .collect(),
        })
    }
}
