//! The send rate, booked in the outbox's store.
//!
//! A store finds and leases jobs in one call. So a claim first leases as many jobs as the limit
//! seems to allow, and then books a time slot (a *start*) for each job that it got. If another
//! worker has booked in between, the slots may lie too far ahead. The claim then gives back the
//! jobs that cannot start soon, and keeps the unused slots for a later claim.

use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use super::source::MailSource;
use crate::common::clock::Timestamp;
use crate::common::task::{lock, program};
use crate::mail::store::{Gates, Heartbeat};
use crate::worker::{Admission, ClaimForecast, Pacer, RateSlot, Source};
use crate::{Rate, Result};

/// The most that a mail may start after its booked time. This can be short, because booking is the
/// last step of a claim.
const MOST_LATE: Duration = Duration::from_millis(100);

/// How long the other workers' limits are cached.
const MAX_AGE: Duration = Duration::from_secs(1);

/// How long the limit of another program's worker still counts after its heartbeat has expired,
/// since that worker may only be restarting.
const RESTART_TIME: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct SendRate {
    /// The strictest limit of the queue's workers, and when it was read.
    limit: Mutex<Option<(Timestamp, Option<Rate>)>>,
    kept: Mutex<Option<Booking>>,
}

/// Sending time that this worker has booked.
#[derive(Clone, Copy)]
struct Booking {
    pacer: Pacer,
    until: SystemTime,
}

impl Booking {
    fn has_start(&self, forecast: &ClaimForecast) -> bool {
        self.pacer.start_for(forecast.arrival()) + self.pacer.gap <= self.until
    }

    /// Takes up to `most` time slots that lie within the booking and begin soon enough for this
    /// claim.
    fn take(&mut self, most: usize, forecast: &ClaimForecast) -> Vec<RateSlot> {
        let next = || self.has_start(forecast).then(|| self.pacer.take(forecast)).flatten();
        std::iter::from_fn(next).take(most).collect()
    }
}

/// How many mails a claim may take.
pub(super) struct Allowance {
    pub mails: usize,
    /// When to claim again if `mails` is 0.
    pub again_at: Timestamp,
    pacer: Pacer,
    kept: Option<Booking>,
}

impl<S: Send + 'static> MailSource<S> {
    /// The strictest of this worker's limit and those in the other workers' heartbeats.
    pub(super) async fn rate_limit(&self, now: Timestamp) -> Result<Option<Rate>> {
        let known = *lock(&self.send_rate.limit);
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
        let limits = limits.chain(self.worker.rate_limit);
        let limit = limits.max_by_key(|limit| Pacer::new(*limit, MOST_LATE).gap);
        *lock(&self.send_rate.limit) = Some((now, limit));
        Ok(limit)
    }

    pub(super) fn allowance(&self, limit: Rate, gates: &Gates, admission: &Admission) -> Allowance {
        let forecast = admission.forecast(self.now());
        let mut pacer = Pacer::new(limit, MOST_LATE);
        pacer.next = gates.booked_until.unwrap_or(pacer.next);
        let kept = lock(&self.send_rate.kept).filter(|it| it.has_start(&forecast));
        let mut trial = kept.unwrap_or(Booking { pacer, until: Timestamp::NEVER.into() });
        let again_at = forecast.claim_at(trial.pacer.next);
        let mails = trial.take(admission.vacancies.prompt_items(), &forecast).len();
        Allowance { mails, again_at, pacer, kept }
    }

    /// Returns time slots for up to `mails` leased jobs. They come from what is left of an earlier
    /// booking, or else from a new booking in the store.
    pub(super) async fn book(
        &self,
        Allowance { mut pacer, kept, .. }: Allowance,
        mails: usize,
        admission: &Admission,
    ) -> Result<Vec<RateSlot>> {
        let forecast = admission.forecast_of_last_step(self.settings().clock.synced().await?);
        let mut booking = match kept {
            Some(kept) => kept,
            None => {
                let from = pacer.start_for(forecast.arrival());
                let span = pacer.gap * u32::try_from(mails).unwrap_or(u32::MAX);
                let outbox = &self.worker.outbox;
                let booked =
                    outbox.call(|o| async move { o.store.book(&o.queue, from, span).await });
                pacer.next = booked.await?.max(from);
                Booking { pacer, until: pacer.next + span }
            }
        };
        let starts = booking.take(mails, &forecast);
        *lock(&self.send_rate.kept) = Some(booking);
        Ok(starts)
    }
}
