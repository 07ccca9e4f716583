//! Monitors a subscriber that was registered `with_history`, until its replay begins.
//!
//! The subscriber handles nothing until then, so its worker reports itself as unhealthy. If there
//! are no earlier events to replay, the subscriber is started at once.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::{AnySubscriber, RelayBus};
use crate::Result;
use crate::store::Subscription;
use crate::worker::{Control, WorkerPart};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const STEP: &str = "history";

struct HistoryWait<S> {
    bus: RelayBus<S>,
    id: String,
}

impl<S: Send + 'static> RelayBus<S> {
    /// A part for each of these registered subscribers whose replay has yet to begin.
    pub(super) async fn history_waits(
        &self,
        subscribers: &[AnySubscriber<S>],
    ) -> Result<Vec<Arc<dyn WorkerPart>>> {
        if subscribers.is_empty() {
            return Ok(Vec::new());
        }
        let is_ours = |it: &Subscription| subscribers.iter().any(|ours| *ours.policy.id == it.id);
        let stored = self.operator().peek().await?.into_iter();
        let waiting = stored.filter(|it| is_ours(it) && awaits_history(it));
        Ok(waiting.map(|it| Arc::new(HistoryWait { bus: self.clone(), id: it.id }) as _).collect())
    }
}

fn awaits_history(subscription: &Subscription) -> bool {
    subscription.gate.as_ref().is_some_and(|gate| gate.plan.is_none())
}

#[async_trait]
impl<S: Send + 'static> WorkerPart for HistoryWait<S> {
    async fn run(self: Arc<Self>, control: Arc<Control>) -> Result<()> {
        let id = &self.id;
        let problem =
            format!("waits for a replay of the earlier events; run `relaybus replay {id}`");
        control.note_trouble(id, STEP, Some(problem));
        let mut has_history = false;
        while let Some(is_over) =
            control.stop.run_until_cancelled(self.is_over(&mut has_history, &control)).await
        {
            match is_over {
                Err(error) if error.is_fatal() || control.draining => return Err(error),
                Err(error) => control.report_error(id, "register", &error),
                Ok(true) => break,
                Ok(false) => {}
            }
            if !control.rest(CHECK_INTERVAL).await {
                break;
            }
        }
        control.note_trouble(id, STEP, None);
        Ok(())
    }
}

impl<S: Send + 'static> HistoryWait<S> {
    /// Whether the wait for a replay is over. Once earlier events have been found, `has_history`
    /// caches that, and the search is not repeated.
    async fn is_over(&self, has_history: &mut bool, control: &Control) -> Result<bool> {
        let subscription = self.bus.subscription(&self.id).await?;
        if !awaits_history(&subscription) {
            return Ok(true);
        }
        if *has_history {
            return Ok(false);
        }
        if self.bus.operator().start_if_no_history(&subscription).await? {
            control.note_progress();
            return Ok(true);
        }
        *has_history = true;
        tracing::warn!(part = self.id, "it waits for the earlier events; run `relaybus replay ID`");
        Ok(false)
    }
}
