//! The send rate, booked in the outbox's store.
//!
//! A store finds and leases jobs in one call. So a claim first leases as many jobs as the limit
//! seems to allow, and then books a time slot (a *start*) for each job that it got. As for a
//! subscriber, the booking is a compare-and-set. If another worker has booked in between, the claim
//! tries again with the starts that are left, and gives back the jobs that get none.

use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use crate::common::clock::{TimeSource, Timestamp};
use crate::common::task::{lock, program};
use crate::mail::Outbox;
use crate::mail::store::Gates;
use crate::worker::{Admission, ClaimForecast, Pacer, RESTART_TIME, RateSlot};
use crate::{Rate, Result};

/// The most that a mail may start after its booked time. This can be short, because booking is the
/// last step of a claim.
const MOST_LATE: Duration = Duration::from_millis(100);

/// How often a claim tries to book, before it gives its jobs back.
const BOOKING_TRIES: usize = 5;

/// How long the other workers' limits are cached.
const MAX_AGE: Duration = Duration::from_secs(1);

pub(super) struct SendRate<S> {
    outbox: Outbox<S>,
    own_limit: Option<Rate>,
    /// The strictest limit of the queue's workers, and when it was read.
    strictest: Mutex<Option<(Timestamp, Option<Rate>)>>,
}

/// How many mails a claim may take.
pub(super) struct Allowance {
    pub mails: usize,
    /// When to claim again if `mails` is 0.
    pub again_at: Timestamp,
    limit: Rate,
    /// The latest start that was booked when the claim looked.
    last_start: Option<SystemTime>,
}

/// Takes up to `most` starts that begin soon enough for this claim.
fn take(pacer: &mut Pacer, most: usize, forecast: &ClaimForecast) -> Vec<RateSlot> {
    std::iter::from_fn(|| pacer.take(forecast)).take(most).collect()
}

impl<S: Send + 'static> SendRate<S> {
    pub fn new(outbox: Outbox<S>, own_limit: Option<Rate>) -> Self {
        Self { outbox, own_limit, strictest: Mutex::default() }
    }

    /// The strictest of this worker's limit and those in the other workers' heartbeats.
    pub async fn limit(&self, now: Timestamp) -> Result<Option<Rate>> {
        let known = *lock(&self.strictest);
        if let Some((read_at, limit)) = known
            && now.since(read_at) < MAX_AGE
        {
            return Ok(limit);
        }
        // The limit of another program's worker counts for a while after its heartbeat has ended.
        let workers = self.outbox.0.live_workers((now - RESTART_TIME).into()).await?;
        let own_program = program::name();
        let counted = workers.iter().filter(|it| it.until > now || it.program != own_program);
        let limits = counted.filter_map(|worker| worker.status.rate_limit);
        let limits = limits.chain(self.own_limit);
        let limit = limits.max_by_key(|limit| Pacer::new(*limit, MOST_LATE).gap);
        *lock(&self.strictest) = Some((now, limit));
        Ok(limit)
    }

    pub fn allowance(&self, limit: Rate, gates: &Gates, admission: &Admission) -> Allowance {
        let forecast = admission.forecast(self.outbox.0.now());
        let mut pacer = Pacer::new(limit, MOST_LATE).after(gates.last_start);
        let again_at = forecast.claim_at(pacer.next);
        let mails = take(&mut pacer, admission.vacancies.prompt_items(), &forecast).len();
        Allowance { mails, again_at, limit, last_start: gates.last_start }
    }

    /// Books starts for up to `mails` leased jobs.
    pub async fn book(
        &self,
        Allowance { limit, mut last_start, .. }: Allowance,
        mails: usize,
        admission: &Admission,
    ) -> Result<Vec<RateSlot>> {
        let outbox = &self.outbox;
        for _ in 0..BOOKING_TRIES {
            let now = outbox.0.synced().await?;
            let mut pacer = Pacer::new(limit, MOST_LATE).after(last_start);
            let starts = take(&mut pacer, mails, &admission.forecast_of_last_step(now));
            let booked = pacer.last_start();
            if starts.is_empty()
                || outbox
                    .call(|o| async move { o.store.book(&o.queue, last_start, booked).await })
                    .await?
            {
                return Ok(starts);
            }
            let gates = outbox.call(|o| async move { o.store.gates(&o.queue, now.into()).await });
            last_start = gates.await?.last_start;
        }
        Ok(Vec::new())
    }
}
