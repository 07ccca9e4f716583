//! Turns timers, schedules and the documents of the intake into events. Every worker does so, and none is in charge.
//!
//! A worker has one [`FiringLoop`] for each of these three *origins*. The loop reads a page of what
//! is due (`read_planner`), and tells other workers which keys it has taken (`lease`). One
//! transaction then publishes the first items of those keys, and deletes them or moves them on
//! (`transaction`). Workers that try the same item conflict, so each fires once.
//!
//! Items that cannot fire must not block the rest. If a key waits for a subscriber or an operator,
//! its items are *parked* in the store. A page that the database refuses is bisected, and its parts
//! are retried separately (`retries`).

mod contention;
mod declare;
mod firing_loop;
mod intake;
mod lease;
mod page;
mod read_planner;
mod retries;
mod ticks;
mod timers;
mod transaction;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::{Instant, sleep};

pub(super) use self::declare::{Declarer, declared_terms};
use self::firing_loop::FiringLoop;
pub(super) use self::timers::{fire_timers, intake_since, waits_for_intake};
use crate::common::task::{DATABASE_WAIT, detached};
use crate::store::Origin;
use crate::worker::{Control, OUTAGE_BACKOFF, Timing, WorkerPart};
use crate::{RelayBus, Result};

/// The minimum time between the start of a round and the next one that a wake-up triggers, so that
/// frequent wake-ups cost little.
const MIN_PAUSE: Duration = Duration::from_millis(10);

/// The part of a worker that runs the loop of one origin.
pub(crate) struct Firer<S> {
    bus: RelayBus<S>,
    origin: Origin,
    timing: Timing,
}

impl<S: Send + 'static> Firer<S> {
    /// One for each origin.
    pub fn all(bus: &RelayBus<S>, timing: Timing) -> Vec<Arc<dyn WorkerPart>> {
        Vec::from(
            Origin::ALL.map(|origin| Arc::new(Self { bus: bus.clone(), origin, timing }) as _),
        )
    }

    /// Waits for the next round, and says whether the worker is still running then.
    async fn pause(&self, pause: Duration, wakes_at: Option<Instant>, control: &Control) -> bool {
        let woken = async {
            let Some(wakes_at) = wakes_at else { return std::future::pending().await };
            self.bus.0.wakes.firing(self.origin).notified().await;
            sleep(wakes_at.saturating_duration_since(Instant::now())).await;
        };
        if !pause.is_zero() {
            tokio::select! {
                biased;
                () = control.stop.cancelled() => {}
                () = sleep(pause) => {}
                () = woken => {}
            }
        }
        !control.stop.is_cancelled()
    }
}

#[async_trait]
impl<S: Send + 'static> WorkerPart for Firer<S> {
    async fn run(self: Arc<Self>, control: Arc<Control>) -> Result<()> {
        let start_over = || FiringLoop::new(&self.bus, self.origin, self.timing, control.draining);
        let mut state = start_over();
        let mut failures = 0_u32;
        loop {
            let (started, in_round) = (Instant::now(), control.clone());
            // Shutdown does not cancel a round but waits for it, so that no transaction is left
            // open.
            let round = detached(2 * DATABASE_WAIT, async move {
                let outcome = state.round(&in_round).await;
                Ok((state, outcome))
            });
            let outcome;
            (state, outcome) = round.await.unwrap_or_else(|error| (start_over(), Err(error)));
            let is_running = match outcome {
                Ok(None) => false,
                Ok(Some(pause)) => {
                    failures = 0;
                    self.pause(pause, Some(started + MIN_PAUSE), &control).await
                }
                Err(error) if error.is_fatal() || control.draining => {
                    let _ = state.end().await;
                    return Err(error);
                }
                Err(error) => {
                    failures = failures.saturating_add(1);
                    control.report_error("worker", "fire", &error);
                    self.pause(OUTAGE_BACKOFF.delay(failures), None, &control).await
                }
            };
            if !is_running {
                return state.end().await;
            }
        }
    }
}
