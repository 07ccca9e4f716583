//! Turns timers, schedules and the documents of the intake into events. Every worker does so, and none is in charge.
//!
//! One transaction deletes a timer or a document, or advances a schedule, and publishes its event. Workers
//! that try the same one conflict, so each fires once.

mod calendar;
mod declare;
mod halves;
mod intake;
mod lease;
mod schedule;
mod ticks;
mod timers;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::{Instant, sleep};

pub(crate) use self::calendar::Calendar;
pub(super) use self::declare::{Declarations, with_terms};
use self::intake::StuckKeys;
pub use self::schedule::Schedule;
pub(crate) use self::schedule::check_terms;
use self::timers::TimerLaps;
pub(super) use self::timers::fire_timers;
use crate::common::clock::Timestamp;
use crate::common::task::{DATABASE_WAIT, detached};
use crate::worker::{Control, OUTAGE_BACKOFF, Timing, WorkerPart};
use crate::{RelayBus, Result};

/// The most events, and about the most bytes, that one transaction publishes.
const PAGE_EVENTS: usize = 500;
const PAGE_BYTES: usize = 512 * 1024;
/// The least pause between two rounds, so that a stream of wakes costs little.
const MIN_PAUSE: Duration = Duration::from_millis(10);
/// The pause while another worker is firing.
const BUSY_PAUSE: Duration = Duration::from_millis(200);

pub(crate) struct Firer<S> {
    bus: RelayBus<S>,
    timing: Timing,
    declarations: Declarations,
    laps: TimerLaps,
    stuck: Mutex<StuckKeys>,
}

/// What a look at timers or schedules came to.
#[derive(Default)]
struct Round {
    has_fired: bool,
    /// When to look again, if that is sooner than the next poll.
    again_at: Option<Timestamp>,
    /// Since when the oldest document has waited that is left in the intake.
    intake_since: Option<Timestamp>,
}

impl Round {
    fn come_back(&mut self, at: Timestamp) {
        self.again_at = Some(self.again_at.map_or(at, |known| known.min(at)));
    }
}

impl<S: Send + 'static> Firer<S> {
    pub(super) fn new(bus: &RelayBus<S>, timing: Timing, declarations: Declarations) -> Arc<Self> {
        Arc::new(Self {
            bus: bus.clone(),
            timing,
            declarations,
            laps: TimerLaps::default(),
            stuck: Mutex::default(),
        })
    }

    /// One that declares no schedule.
    #[cfg(feature = "testing")]
    pub fn plain(bus: &RelayBus<S>) -> Arc<Self> {
        Self::new(bus, Timing::default(), Declarations::default())
    }

    async fn round(self: Arc<Self>, control: Arc<Control>) -> Result<Round> {
        let mut round = Round::default();
        if let Err(error) = self.renew_declarations(&control).await {
            control.report_error("worker", "declare", &error);
        }
        let ticked = self.tick(&mut round, &control).await;
        // Until the intake has been read, anything may wait there.
        round.intake_since = Some(Timestamp(0));
        let adopted = self.adopt(&mut round, &control).await;
        self.fire_page(&mut round, &control).await.and(ticked).and(adopted).map(|()| round)
    }

    async fn now(&self) -> Result<Timestamp> {
        self.bus.backend().clock.synced().await
    }
}

#[async_trait]
impl<S: Send + 'static> WorkerPart for Firer<S> {
    async fn run(self: Arc<Self>, control: Arc<Control>) -> Result<()> {
        self.laps.start_over();
        let mut failures = 0_u32;
        loop {
            let started = Instant::now();
            // Shutdown waits for it, so that no transaction is left open.
            let round = detached(2 * DATABASE_WAIT, self.clone().round(control.clone())).await;
            let mut pause = self.timing.poll;
            match round {
                Ok(round) => {
                    failures = 0;
                    if round.has_fired {
                        control.note_progress();
                    }
                    let now = self.bus.backend().clock.now();
                    pause = round.again_at.map_or(pause, |at| at.since(now).min(pause));
                    if pause.is_zero() && !control.stop.is_cancelled() {
                        continue;
                    }
                }
                Err(error) if error.is_fatal() || control.draining => return Err(error),
                Err(error) => {
                    failures = failures.saturating_add(1);
                    pause = OUTAGE_BACKOFF.delay(failures);
                    control.report_error("worker", "fire", &error);
                }
            }
            let woken = async {
                self.bus.0.wakes.firing.notified().await;
                sleep(MIN_PAUSE.saturating_sub(started.elapsed())).await;
            };
            tokio::select! {
                biased;
                is_running = control.rest(pause) => if !is_running { return Ok(()) },
                () = woken, if failures == 0 => {}
            }
        }
    }
}
