//! One unit of concurrency, and the supervision of the handler that runs in it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::mpsc::UnboundedSender;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::Span;

use super::budget::HORIZON;
use super::guard::{HandlerStopped, guard};
use super::headroom::HandlerPermit;
use super::{Control, Downstream, Lease, Meter};
use crate::common::handler::{ENDED_BY_HANDLER, RetryRequest};
use crate::common::task::lock;
use crate::common::telemetry::spans;
use crate::{Error, HandlerResult};

/// The longest that work waits for other work, which may hang. After that it goes on by itself, or
/// is given back so that another slot or worker can run it.
pub(crate) const PATIENCE: Duration = Duration::from_secs(1);

/// The right to run handlers. Dropping it lets the next slice start.
pub(crate) struct Slot {
    pub control: Arc<Control>,
    pub(super) meter: Arc<Meter>,
    pub(super) downstream: Arc<Downstream>,
    /// How many items may share a slice or a commit, at the measured speed.
    pub slice_items: usize,
    pub(super) started: Instant,
    pub(super) handler_permit: Option<HandlerPermit>,
    /// The tenant whose share this slot counts towards.
    pub(super) tenant: Option<Arc<str>>,
    pub(super) items_given: usize,
    pub(super) items_run: usize,
    pub(super) in_handlers: Mutex<Duration>,
    /// Whether the end of the grace period stopped a handler here.
    pub(super) cut_off: Arc<AtomicBool>,
    pub(super) is_wanted: Arc<AtomicBool>,
    /// Unbounded, but it never holds more than one message for each slot.
    pub(super) freed: UnboundedSender<Freed>,
}

/// What a slot tells the loop when it is dropped.
pub(super) struct Freed {
    pub tenant: Option<Arc<str>>,
    pub items_given: usize,
    pub items_run: usize,
    pub in_handlers: Duration,
    pub in_slot: Duration,
}

impl Slot {
    /// Counts items as run, for the measure of speed.
    pub fn ran(&mut self, items: usize) {
        self.items_run += items;
    }

    /// Whether the slice has taken so long that other slots should have the rest of it.
    pub fn is_overdue(&self) -> bool {
        self.started.elapsed() > PATIENCE
    }

    /// Whether more of the slice may start. If not, the rest should be given back. The bisection of
    /// a failed batch goes on even in an overdue slice, or the failing item might never be charged.
    pub fn may_start(&self, is_bisecting: bool) -> bool {
        self.is_open() && (is_bisecting || self.items_run == 0 || !self.is_overdue())
    }

    fn is_open(&self) -> bool {
        !self.control.stop.is_cancelled() && self.downstream.admits_calls()
    }

    /// Whether the slice has lasted longer than most are planned to.
    pub fn is_long(&self) -> bool {
        self.started.elapsed() > HORIZON
    }

    /// Whether a single run may go on although it is overdue, since nothing else waits for the
    /// slot.
    pub fn may_linger(&self) -> bool {
        self.is_open() && !self.is_wanted.load(Ordering::Acquire)
    }

    /// Reports an error of the store and pauses, so that giving back and claiming again cannot
    /// spin.
    pub async fn back_off(&self, part: &str, step: &'static str, error: &Error) {
        self.control.report_error(part, step, error);
        self.control.stop.run_until_cancelled(tokio::time::sleep(PATIENCE / 4)).await;
    }

    /// The token for one handler call.
    pub fn cancellation(&self) -> CancellationToken {
        self.control.hurry.child_token()
    }

    /// [Guards](Self::guard) a user's handler, within its span. A retryable error after the handler
    /// was asked to stop counts as an interruption. Otherwise a handler that obeys would be
    /// charged, and one that does not would go free.
    pub async fn guard_handler<H>(
        &self,
        leases: &[&Lease<H>],
        limit: Duration,
        cancellation: &CancellationToken,
        handler: impl Future<Output = HandlerResult>,
    ) -> Result<HandlerResult, HandlerStopped> {
        let call = self.downstream.admit().ok_or(HandlerStopped::Interrupted)?;
        let started = Instant::now();
        let outcome = self.guard(leases, limit, cancellation, handler).await;
        call.end(&outcome);
        self.meter.instruments.record_duration(started.elapsed());
        if let Ok(Err(error)) | Err(HandlerStopped::Failed(error)) = &outcome
            && !error.is_deferral()
        {
            spans::fail(&Span::current(), error.code);
        }
        match outcome {
            Ok(Err(error))
                if error.next == RetryRequest::Retry
                    && error.code != ENDED_BY_HANDLER
                    && (self.control.hurry.is_cancelled()
                        || leases.iter().any(|it| !it.is_usable())) =>
            {
                Err(HandlerStopped::Interrupted)
            }
            other => other,
        }
    }

    /// Runs a handler until it returns, panics, or runs out of time, grace or any of the leases.
    pub async fn guard<T, H>(
        &self,
        leases: &[&Lease<H>],
        limit: Duration,
        cancellation: &CancellationToken,
        handler: impl Future<Output = T>,
    ) -> Result<T, HandlerStopped> {
        let started = Instant::now();
        let interruption = async {
            tokio::select! {
                biased;
                () = Lease::run_down(leases, cancellation) => {
                    tracing::debug!("a handler was dropped at the end of its lease");
                    if let Some(handler_permit) = &self.handler_permit {
                        handler_permit.note_lost_lease();
                    }
                }
                () = self.control.cut.cancelled() => {
                    tracing::debug!("a handler was dropped at the end of the grace period");
                    self.cut_off.store(true, Ordering::Release);
                }
            }
        };
        let outcome = guard(handler, limit, interruption, &self.control.first_panic).await;
        *lock(&self.in_handlers) += started.elapsed();
        outcome.inspect_err(|_| cancellation.cancel())
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // Nobody listens once the loop has ended.
        let Self { items_given, items_run, .. } = *self;
        let in_handlers = *lock(&self.in_handlers);
        let in_slot = self.started.elapsed();
        let tenant = self.tenant.take();
        let _ = self.freed.send(Freed { tenant, items_given, items_run, in_handlers, in_slot });
    }
}
