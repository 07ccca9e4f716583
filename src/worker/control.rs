//! What the parts of one worker share: the signals to stop, the report and the error hook.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::capacity::Capacity;
use super::probation::WorkerProbation;
use super::{Meter, Report, SourceSettings};
use crate::common::task::{catch_panic, lock};
use crate::common::telemetry;
use crate::{Error, Result, Retry};

/// The pauses between tries while the database fails.
pub(crate) const OUTAGE_BACKOFF: Retry =
    Retry::exponential(Duration::from_millis(50), Duration::from_secs(5));

pub(super) type ErrorHook = Arc<dyn Fn(&Error) + Send + Sync>;

/// Something that a worker runs: a lease loop, or a periodic task beside one.
#[async_trait]
pub(crate) trait WorkerPart: Send + Sync + 'static {
    /// Runs until `control` says to stop. An error stops the whole worker.
    async fn run(self: Arc<Self>, control: Arc<Control>) -> Result<()>;

    /// The names of its sources. The worker is ready only once each has claimed.
    fn claims_as(&self) -> Vec<&str> {
        Vec::new()
    }
}

#[derive(Default)]
pub(crate) struct Control {
    /// Whether parts end by themselves once nothing is due.
    pub draining: bool,
    /// Shutdown has begun: claim and start nothing more.
    pub stop: CancellationToken,
    /// The grace period nears its end: handlers are asked to stop.
    pub hurry: CancellationToken,
    /// Handlers are dropped, so that there is time left to give their work back.
    pub cut: CancellationToken,
    pub(super) probation: WorkerProbation,
    pub(super) capacity: Arc<Capacity>,
    pub(super) hooks: Vec<ErrorHook>,
    /// Items that are claimed and neither settled nor given back.
    pub(super) held: AtomicU64,
    /// Grows whenever a part does anything, which tells a drain to go round again.
    pub(super) progress: AtomicU64,
    pub(super) report: Mutex<Report>,
    pub(super) is_health_watched: bool,
    /// The text of the first panic in users' code.
    pub first_panic: OnceLock<String>,
    /// What is wrong with each step of each part, for health checks.
    pub(super) troubles: Mutex<BTreeMap<(String, &'static str), String>>,
}

impl Control {
    /// Adds outcomes to the worker's report, and to their source's meter.
    pub fn count(&self, meter: &Meter, add: impl FnOnce(&mut Report)) {
        let mut more = Report::default();
        add(&mut more);
        lock(&self.report).add(more);
        meter.add(more);
    }

    /// Logs and counts recovered leases. The `pending` items will be tried again, and the `dead`
    /// ones were given up.
    pub fn count_recovery(&self, source: &SourceSettings, pending: usize, dead: usize) {
        let part = &source.name;
        if dead > 0 {
            tracing::error!(
                part,
                dead,
                code = "crash",
                "gave up work that its workers keep dying in"
            );
            self.count(&source.meter, |report| report.dead += dead as u64);
        }
        if pending > 0 {
            tracing::warn!(part, pending, "took back expired leases");
        }
    }

    /// Reports an error that does not stop the worker to the log and the hooks.
    pub fn report_error(&self, part: &str, step: &'static str, error: &Error) {
        tracing::warn!(part, step, %error, "a step failed, and will be tried again");
        telemetry::count_error(step);
        for hook in &self.hooks {
            catch_panic(|| hook(error));
        }
    }

    /// Makes health checks fail with `problem`. `None` clears the step's problem.
    pub fn note_trouble(&self, part: &str, step: &'static str, problem: Option<String>) {
        let mut troubles = lock(&self.troubles);
        match problem {
            None => troubles.retain(|at, _| (at.0.as_str(), at.1) != (part, step)),
            Some(problem) => drop(troubles.insert((part.into(), step), problem)),
        }
    }

    /// Tells health checks the latest result of a step that its part repeats until it succeeds.
    pub(super) fn note_result<T>(&self, part: &str, step: &'static str, result: &Result<T>) {
        let problem = result.as_ref().err().map(|error| format!("failed: {error}"));
        self.note_trouble(part, step, problem);
    }

    /// Repeats a settlement's write until it is answered, `patience` is over or the worker is cut
    /// off.
    pub async fn persist<T, E: Borrow<Error>, Fut: Future<Output = Result<T, E>>>(
        &self,
        part: &str,
        patience: Duration,
        write: impl Fn() -> Fut,
    ) -> Option<T> {
        let started = Instant::now();
        for failures in 1.. {
            match write().await {
                Ok(answer) => return Some(answer),
                Err(error) => self.report_error(part, "settle", error.borrow()),
            }
            if started.elapsed() > patience || self.cut.is_cancelled() {
                break;
            }
            tokio::time::sleep(OUTAGE_BACKOFF.delay(failures)).await;
        }
        None
    }

    /// Tells a drain that there may be new work, so that it goes round again.
    pub fn note_progress(&self) {
        self.progress.fetch_add(1, Ordering::AcqRel);
    }

    /// Sleeps, and says whether the worker is still running afterwards.
    pub async fn rest(&self, span: Duration) -> bool {
        !self.draining && self.stop.run_until_cancelled(tokio::time::sleep(span)).await.is_some()
    }

    pub(super) fn final_report(&self) -> Report {
        let mut report = *lock(&self.report);
        report.abandoned += self.held.load(Ordering::Acquire);
        report
    }
}
