//! The send rate. Workers book evenly spaced starts in their store, so it holds across processes.
//!
//! A mail may start a little after its booked time, and the spacing leaves room for that. One that
//! is later still, as when every slot was stalled, books again. Otherwise all the mails that a stall
//! held up would start at once.

use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::source::MailSource;
use crate::common::clock::Timestamp;
use crate::common::task::{lock, program};
use crate::mail::store::{Gates, Heartbeat, RateLimit};
use crate::{Result, limits};

/// How far ahead the send rate is booked.
const BOOKING_HORIZON: Duration = Duration::from_millis(250);

/// The other workers' limits are read again at this age.
const MAX_AGE: Duration = Duration::from_secs(1);

/// The limit of another program's worker still counts for this long, while that worker restarts.
const RESTART_TIME: Duration = Duration::from_secs(60);

/// The strictest limit of the queue's workers, and when it was read.
#[derive(Default)]
pub(super) struct SharedLimit(Mutex<Option<(Timestamp, Option<RateLimit>)>>);

/// A mail's place in the send rate.
#[derive(Clone, Copy)]
pub(super) struct Booking {
    pub limit: RateLimit,
    pub starts_at: Instant,
    /// By the store's clock.
    pub lapses_at: SystemTime,
}

impl RateLimit {
    /// How late a mail may start. Timers are good to a few milliseconds.
    pub(super) fn tolerance(self) -> Duration {
        (self.period / 20).clamp(Duration::from_millis(5), Duration::from_millis(100))
    }

    /// Rounded up to what a booking can hold.
    fn spacing(self) -> Duration {
        let micros =
            (self.period + self.tolerance()).as_micros().div_ceil(self.mails.max(1).into());
        Duration::from_micros(micros.try_into().unwrap_or(u64::MAX))
    }

    /// How many mails may start within the horizon, or else how long to wait.
    pub(super) fn allowance(self, gates: &Gates, now: SystemTime) -> Result<usize, Duration> {
        let booked =
            gates.booked_until.and_then(|end| end.duration_since(now).ok()).unwrap_or_default();
        let free =
            BOOKING_HORIZON.checked_sub(booked).ok_or_else(|| booked - BOOKING_HORIZON / 2)?;
        Ok(1 + free.div_duration_f64(self.spacing()) as usize)
    }
}

impl<S: Send + 'static> MailSource<S> {
    /// The strictest of this worker's limit and those in the other workers' heartbeats.
    pub(super) async fn rate_limit(&self, now: Timestamp) -> Result<Option<RateLimit>> {
        let known = *lock(&self.shared_limit.0);
        if let Some((read_at, limit)) = known
            && now.since(read_at) < MAX_AGE
        {
            return Ok(limit);
        }
        let outbox = &self.worker.outbox.0;
        let workers = outbox.store.heartbeats(&outbox.queue, (now - RESTART_TIME).into()).await?;
        let own_program = program::name();
        let counts = |it: &&Heartbeat| Timestamp::from(it.until) > now || it.program != own_program;
        let limits = workers.iter().filter(counts).filter_map(|worker| worker.rate_limit);
        let limit = limits.chain(self.worker.rate_limit).max_by_key(|limit| limit.spacing());
        *lock(&self.shared_limit.0) = Some((now, limit));
        Ok(limit)
    }

    /// Books starts for `count` mails. The first is `lead` away at least, so that it has not lapsed
    /// by the time that the store answers.
    pub(super) async fn book(
        &self,
        limit: RateLimit,
        count: usize,
        lead: Duration,
    ) -> Result<Vec<Booking>> {
        let count = u32::try_from(count).unwrap_or(u32::MAX);
        let spacing = limit.spacing();
        let now = self.worker.outbox.0.store.now();
        let instant = Instant::now();
        let booking = self
            .worker
            .outbox
            .call(|o| async move { o.store.book(&o.queue, now + lead, spacing * count).await });
        let first = booking.await?.duration_since(now).unwrap_or_default().min(limits::WAIT);
        let nth = |position| {
            let wait = first + spacing * position;
            Booking { limit, starts_at: instant + wait, lapses_at: now + wait + limit.tolerance() }
        };
        Ok((0..count).map(nth).collect())
    }

    /// Returns at a moment at which the mail may start.
    pub(super) async fn await_turn(&self, mut booking: Booking) -> Result<()> {
        let mut lead = booking.limit.tolerance();
        loop {
            tokio::time::sleep_until(booking.starts_at).await;
            if SystemTime::from(self.now()) <= booking.lapses_at {
                return Ok(());
            }
            booking = self.book(booking.limit, 1, lead).await?.pop().unwrap_or(booking);
            lead = (2 * lead).min(Duration::from_secs(10));
        }
    }
}
