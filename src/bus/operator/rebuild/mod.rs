//! Finds the deliveries and key counters that were lost when a collection was dropped or only
//! partly restored, by comparing them with the events, and rebuilds them.

mod deliveries;
mod keys;

use std::collections::BTreeSet;

use super::Operator;
use crate::Result;

/// Where the deliveries, key counters and subscriptions disagree with the stored events.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Damage {
    /// The deliveries that an event should have, and that are missing.
    pub deliveries: u64,
    /// The keys whose counter is missing or behind, or whose events are numbered out of order.
    pub keys: u64,
    /// The subscribers that events were published for, and that have no subscription. They get
    /// nothing until a worker registers them, which also brings them what they have missed.
    pub unregistered: BTreeSet<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Look,
    Rebuild,
}

impl<S: Send + 'static> Operator<S> {
    /// Tells what [`rebuild`](Self::rebuild) would find, and changes nothing. It reads every
    /// retained event.
    pub async fn find_damage(&self) -> Result<Damage> {
        self.compare_with_events(Mode::Look).await
    }

    /// Rebuilds missing deliveries and key counters from the events, and returns what it found. It
    /// can run while publishers and workers do, and can be run again if it is interrupted.
    ///
    /// Nothing shows whether a missing delivery had been handled. So it comes back as a dead letter
    /// with the code `lost`, to be requeued or cancelled, unless its delay has not ended yet.
    pub async fn rebuild(&self) -> Result<Damage> {
        self.compare_with_events(Mode::Rebuild).await
    }

    async fn compare_with_events(&self, mode: Mode) -> Result<Damage> {
        // The keys are repaired first, since a rebuilt delivery takes its sequence from its event.
        let keys = self.compare_keys(mode).await?;
        Ok(Damage { keys, ..self.compare_deliveries(mode).await? })
    }
}
