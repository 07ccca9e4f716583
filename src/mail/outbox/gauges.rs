//! Exports a queue's gauges while none of its workers does, so that an alert can still fire when
//! mail piles up and no worker runs.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::{Outbox, OutboxState};
use crate::Result;
use crate::common::task::spawn;
use crate::common::telemetry::{self, Exported, GaugeValues};

/// Longer than a worker's interval, because every process that has the outbox reads the gauges.
const INTERVAL: Duration = Duration::from_secs(15);

/// Long enough for the first heartbeat of a worker that starts with the outbox.
const FIRST_WAIT: Duration = Duration::from_secs(2);

/// The id under which an outbox competes to export the gauges. The lowest id wins and this one
/// sorts after every worker's, so any worker with a metrics recorder takes over.
const STAND_IN: &str = "~";

impl<S: Send + 'static> Outbox<S> {
    /// Spawns the task that exports the gauges. It runs for as long as the outbox or a clone of it
    /// lives.
    pub(super) fn stand_in_for_workers(&self) {
        if cfg!(feature = "metrics") {
            spawn(export(Arc::downgrade(&self.0)));
        }
    }

    /// The gauges that no worker exports. An operator's outbox, as in the `relaybus` command,
    /// covers every queue of the store. An application's outbox covers only its own queue.
    async fn unreported_gauge_values(self) -> Result<Vec<GaugeValues>> {
        let queues = if self.0.is_for_operator { self.every_queue().await? } else { vec![self] };
        let mut gauge_values = Vec::new();
        for queue in queues {
            gauge_values.extend(queue.gauge_values(STAND_IN.into()).await?);
        }
        Ok(gauge_values)
    }
}

async fn export<S: Send + 'static>(outbox: Weak<OutboxState<S>>) {
    let mut exported = Exported::default();
    let mut pause = FIRST_WAIT;
    loop {
        tokio::time::sleep(std::mem::replace(&mut pause, INTERVAL)).await;
        let Some(outbox) = outbox.upgrade().map(Outbox) else { return };
        if !telemetry::has_recorder() {
            continue;
        }
        match outbox.unreported_gauge_values().await {
            Ok(gauge_values) => exported.replace(gauge_values),
            Err(error) => telemetry::report_error("mail queue", "gauges", &error),
        }
    }
}
