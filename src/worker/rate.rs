//! Rate limits that hold across processes, for subscribers and for mail alike.
//!
//! A rate limit is a series of evenly spaced time slots, called *starts*, which workers book in
//! their store. A claim books only the starts that are imminent, and leases only that much work. So
//! throttled work is neither leased nor written. Mail has to lease first, and gives back what then
//! gets no start.
//!
//! Work may begin a little after its booked time, and the spacing allows for that. If it is later
//! still, as when every handler was stalled, its start *lapses* and the work is given back.
//! Otherwise all the work that a stall delayed would begin in one burst.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use super::budget::HORIZON;
use crate::Rate;
use crate::common::clock::Timestamp;

const TICK: Duration = Duration::from_millis(1);

/// A booked start: the time slot in which a rate-limited run may begin.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RateSlot {
    pub(super) from: Instant,
    /// The end of the time slot, by the store's clock, which all workers share.
    lapses_at: Timestamp,
}

impl RateSlot {
    pub fn has_lapsed(&self, now: Timestamp) -> bool {
        now > self.lapses_at
    }
}

/// An estimate of when the work of the current claim could begin.
#[derive(Clone, Copy)]
pub(crate) struct ClaimForecast {
    now: SystemTime,
    instant: Instant,
    /// How much longer the claim will take.
    lead: Duration,
    claim_time: Duration,
}

impl ClaimForecast {
    pub(super) fn new(now: Timestamp, lead: Duration, claim_time: Duration) -> Self {
        Self { now: now.into(), instant: Instant::now(), lead, claim_time }
    }

    pub fn arrival(&self) -> SystemTime {
        self.now + self.lead
    }

    /// When a claim must begin, for its work to arrive at `time`.
    pub fn claim_at(&self, time: SystemTime) -> Timestamp {
        Timestamp::from(time) - self.claim_time
    }
}

/// Hands out the starts of one limit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pacer {
    /// The time between two starts.
    pub gap: Duration,
    /// The earliest start that is not booked.
    pub next: SystemTime,
    /// How late work may begin.
    tolerance: Duration,
    /// How far ahead a claim may always book, so that a high rate does not need one claim for each
    /// start.
    reach: Duration,
}

impl Pacer {
    /// A pacer with nothing booked. Work may be late by a twentieth of the period, and at most by
    /// `most_late`.
    pub fn new(rate: Rate, most_late: Duration) -> Self {
        // Timers are only accurate to a few milliseconds.
        let tolerance = (rate.period() / 20).clamp(5 * TICK, most_late);
        let micros = (rate.period() + tolerance).as_micros().div_ceil(rate.starts().max(1).into());
        Self {
            gap: Duration::from_micros(micros.try_into().unwrap_or(u64::MAX)),
            next: SystemTime::UNIX_EPOCH,
            tolerance,
            reach: (rate.period() / 40).min(HORIZON),
        }
    }

    /// Goes on after the latest start that is booked. A store keeps that one and not the next free
    /// one, so a changed rate takes effect at once.
    pub fn after(self, last_start: Option<SystemTime>) -> Self {
        Self {
            next: last_start.and_then(|last| last.checked_add(self.gap)).unwrap_or(self.next),
            ..self
        }
    }

    /// What a store must keep of this pacer, once it has handed out a start.
    pub fn last_start(&self) -> SystemTime {
        self.next.checked_sub(self.gap).unwrap_or(self.next)
    }

    /// The latest start that this claim may book. The next claim will be in time for any later one.
    fn horizon(&self, forecast: &ClaimForecast) -> SystemTime {
        forecast.arrival() + self.reach.max(forecast.claim_time.min(HORIZON))
    }

    pub fn is_open(&self, forecast: &ClaimForecast) -> bool {
        self.next <= self.horizon(forecast)
    }

    /// The start for work that can begin at `time`. It may be slightly before `time`, so that a
    /// claim which is a little late loses no throughput.
    pub fn start_for(&self, time: SystemTime) -> SystemTime {
        self.next.max(time.checked_sub(HORIZON.min(self.tolerance / 4)).unwrap_or(time))
    }

    /// Books the next start, unless it is too far ahead for this claim.
    pub fn take(&mut self, forecast: &ClaimForecast) -> Option<RateSlot> {
        self.is_open(forecast).then(|| self.take_at(forecast.arrival(), forecast))
    }

    fn take_at(&mut self, time: SystemTime, forecast: &ClaimForecast) -> RateSlot {
        let start = self.start_for(time);
        self.next = start + self.gap;
        RateSlot {
            from: forecast.instant + start.duration_since(forecast.now).unwrap_or_default(),
            // The store's clock shows whole milliseconds.
            lapses_at: (start + self.tolerance - TICK).into(),
        }
    }
}

/// The limits on one claim: one for all of its work, and one for each tenant that has a limit.
#[derive(Clone)]
pub(crate) struct Pacers {
    pub forecast: ClaimForecast,
    pub all: Option<Pacer>,
    pub tenants: HashMap<String, Pacer>,
}

/// One tenant's items, each with that tenant's name.
pub(super) type TenantLine<'t, T> = VecDeque<(&'t str, T)>;

impl Pacers {
    pub fn limit(&self, tenant: &str) -> bool {
        self.all.is_some() || self.tenants.contains_key(tenant)
    }

    /// Whether a rate limit applies to `tenant`, and its own limit, if it has one, has a start left
    /// for this claim.
    pub(super) fn may_book(&self, tenant: &str) -> bool {
        self.tenants.get(tenant).map_or(self.all.is_some(), |own| own.is_open(&self.forecast))
    }

    /// Whether the overall limit has no start left for this claim.
    pub(super) fn is_at_limit(&self) -> bool {
        self.all.is_some_and(|all| !all.is_open(&self.forecast))
    }

    /// Takes items from the `lines` round-robin, for as long as the limits allow. Books a start for
    /// each item that needs one, up to `most` starts. The remaining items stay in the lines.
    pub(super) fn book_in_turn<'t, T>(
        &mut self,
        lines: &mut Vec<TenantLine<'t, T>>,
        mut most: usize,
    ) -> Vec<((&'t str, T), Option<RateSlot>)> {
        let mut booked = Vec::new();
        loop {
            let before = booked.len();
            for line in &mut *lines {
                let Some(&(tenant, _)) = line.front() else { continue };
                let start = (most > 0).then(|| self.take(tenant)).flatten();
                if start.is_some() || !self.limit(tenant) {
                    most -= usize::from(start.is_some());
                    booked.extend(line.pop_front().map(|item| (item, start)));
                }
            }
            lines.retain(|line| !line.is_empty());
            if booked.len() == before && (most == 0 || !self.skip_to_first_of(lines)) {
                return booked;
            }
        }
    }

    /// Books a start in each limit that applies. Under an overall limit, a tenant that its own
    /// limit still throttles gets none: booking its later start would move the overall limit
    /// forward, and delay all other tenants.
    fn take(&mut self, tenant: &str) -> Option<RateSlot> {
        let Self { forecast, all, tenants } = self;
        let own = tenants.get_mut(tenant);
        let Some(all) = all else { return own?.take(forecast) };
        let time = forecast.arrival().max(all.next);
        if !all.is_open(forecast) || own.as_ref().is_some_and(|own| own.next > time) {
            return None;
        }
        let of_all = all.take_at(time, forecast);
        let of_own = own.map_or(of_all, |own| own.take_at(time, forecast));
        Some(RateSlot {
            from: of_all.from.max(of_own.from),
            lapses_at: of_all.lapses_at.min(of_own.lapses_at),
        })
    }

    /// Moves the overall limit forward to the earliest start that any of these tenants may use, if
    /// this claim may book that far ahead. Returns whether it moved.
    fn skip_to_first_of<T>(&mut self, lines: &[TenantLine<'_, T>]) -> bool {
        let first =
            lines.iter().filter_map(|line| Some(self.tenants.get(line.front()?.0)?.next)).min();
        let (Some(all), Some(first)) = (&mut self.all, first) else { return false };
        let is_near = all.next < first && first <= all.horizon(&self.forecast);
        if is_near {
            all.next = first;
        }
        is_near
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// Claims at random moments and speeds for a minute. Gives each start's tenant, and its first
    /// and last millisecond.
    fn claim_for_a_minute(seed: u64, longest_claim: u64) -> Vec<(&'static str, i64, i64)> {
        let mut random = fastrand::Rng::with_seed(seed);
        let pacer = |starts| Pacer::new(Rate::new(starts, SECOND), SECOND);
        let mut all = Some(pacer(100));
        let mut tenants = HashMap::from([("slow".into(), pacer(5)), ("fast".into(), pacer(50))]);
        let mut starts = Vec::new();
        let mut now = Timestamp(1_000_000);
        while now < Timestamp(1_060_000) {
            let claim_time = Duration::from_millis(random.u64(longest_claim / 2..=longest_claim));
            let forecast = ClaimForecast::new(now, claim_time / 2, claim_time);
            let mut pacers = Pacers { forecast, all, tenants };
            let mut lines =
                ["slow", "fast", "free"].map(|tenant| vec![(tenant, ()); 100].into()).into();
            for ((tenant, ()), start) in pacers.book_in_turn(&mut lines, usize::MAX) {
                let RateSlot { from, lapses_at } = start.unwrap();
                starts.push((tenant, (now + (from - forecast.instant)).0, lapses_at.0));
            }
            (all, tenants) = (pacers.all, pacers.tenants);
            now = now + claim_time;
        }
        starts
    }

    #[test]
    fn no_period_has_too_many_starts_however_late_each_begins() {
        for (seed, longest_claim) in [(1, 4), (2, 30), (3, 200)] {
            let starts = claim_for_a_minute(seed, longest_claim);
            assert!(starts.len() > 5400, "only {} starts", starts.len());
            for (only, most) in [(None, 100), (Some("slow"), 5), (Some("fast"), 50)] {
                let own = Vec::from_iter(starts.iter().filter(|it| only.is_none_or(|t| t == it.0)));
                assert!(own.len() > 10 * most);
                assert!(own.iter().all(|(_, first, last)| first <= last));
                assert!(own.windows(most + 1).all(|run| run[most].1 - run[0].2 >= 1000));
            }
        }
    }
}
