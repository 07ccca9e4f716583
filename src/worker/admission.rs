//! The one step of a claim that decides which of the due work may start.
//!
//! Every source passes its candidates through [`Admission::admit`] before any of them starts. A
//! rejected candidate costs no attempt and no write. [`Admission::admit_in_turn`] adds round-robin
//! among tenants, their shares of the slots, and rate limits.

use std::collections::HashSet;
use std::time::Duration;

use tokio::time::Instant;

use super::budget::{Budget, LongRuns};
use super::turns::lines;
use super::{
    ClaimForecast, MAX_SUSPECTS, Pacers, Permit, Probation, RateSlot, Suspicion, Vacancies,
};
use crate::common::clock::Timestamp;

/// The limits on one claim.
pub(crate) struct Admission {
    pub budget: Budget,
    pub vacancies: Vacancies,
    /// Whether the claim's scheduled time has come, for a poll or because an earlier claim asked
    /// for it. Otherwise the loop was only woken early.
    pub is_due: bool,
    began: Instant,
    claim_time: Duration,
    probation: Probation,
    is_probe: bool,
}

/// Due work that a claim could lease.
pub(crate) struct Candidate<T> {
    pub item: T,
    pub bytes: usize,
    pub suspicion: Suspicion,
}

/// What a claim may lease.
pub(crate) struct Admitted<T> {
    pub items: Vec<T>,
    /// Present if any of the items is a suspect.
    pub permit: Option<Permit>,
    /// Whether the budget ran out before the candidates did.
    pub left_some: bool,
}

/// What a claim may lease under its rate limits and the tenants' shares of the slots.
pub(crate) struct Paced<T> {
    pub admitted: Admitted<T>,
    /// The items to which a rate limit applies, each with its booked start.
    pub starts: Vec<(T, RateSlot)>,
    /// Whether the overall rate limit rejected any candidate.
    pub is_at_limit: bool,
    /// The tenants whose own rate limits rejected a candidate.
    pub limited: HashSet<String>,
    /// The tenants that had work for which there was no slot.
    pub crowded: HashSet<String>,
    /// Whether some tenants got nothing, so that others could have the slots.
    pub has_left_tenants_out: bool,
}

impl<T> Paced<T> {
    /// For a claim to which neither rate limits nor tenants' shares apply.
    pub fn unlimited(admitted: Admitted<T>) -> Self {
        let (starts, limited, crowded) = Default::default();
        Self { admitted, starts, limited, crowded, is_at_limit: false, has_left_tenants_out: false }
    }

    /// Whether any candidate was rejected by the budget, by the overall rate limit, or for lack of
    /// slots.
    pub fn is_cut_short(&self) -> bool {
        self.admitted.left_some || self.is_at_limit || !self.crowded.is_empty()
    }
}

impl Admission {
    /// `claim_time` is the loop's estimate of how long a claim takes.
    pub(super) fn new(budget: Budget, probation: Probation, claim_time: Duration) -> Self {
        let (vacancies, began) = (Vacancies::default(), Instant::now());
        Self { budget, vacancies, is_due: true, began, claim_time, probation, is_probe: false }
    }

    /// Sets the budget that the worker's capacity has granted, and starts timing the claim.
    pub(super) fn granted(self, budget: Budget) -> Self {
        Self { budget, began: Instant::now(), ..self }
    }

    /// The forecast for booking starts now. It assumes that the claim's remaining steps take at
    /// least as long as its steps so far.
    pub fn forecast(&self, now: Timestamp) -> ClaimForecast {
        let so_far = self.began.elapsed();
        ClaimForecast::new(now, self.claim_time.saturating_sub(so_far).max(so_far), self.claim_time)
    }

    /// Like [`Self::forecast`], for a claim whose only remaining step is the booking, which is one
    /// round trip of several.
    #[cfg(feature = "mail")]
    pub fn forecast_of_last_step(&self, now: Timestamp) -> ClaimForecast {
        ClaimForecast::new(now, self.began.elapsed() / 2, self.claim_time)
    }

    /// Limits the claim to one probe. The item is picked at random, so that one bad item cannot
    /// keep the circuit breaker open.
    pub(super) fn for_probe(self) -> Self {
        let long_runs = LongRuns::default();
        let budget = Budget { items: 1, items_per_run: 1, long_runs, ..self.budget };
        Self { budget, is_probe: true, ..self }
    }

    /// Whether the scan should include suspects. While none may start, they would only fill the
    /// scan and hide other work.
    pub fn takes_suspects(&self) -> bool {
        self.probation.is_free()
    }

    /// The first candidates that fit the budget and may run together, and no more than `most`.
    pub fn admit<T>(
        &self,
        due: impl IntoIterator<Item = Candidate<T>>,
        most: usize,
    ) -> Admitted<T> {
        let mut admitted = Admitted { items: Vec::new(), permit: None, left_some: false };
        let mut due = Vec::from_iter(due);
        if self.is_probe {
            fastrand::shuffle(&mut due);
        }
        let mut total_bytes = 0;
        // How many more slight suspects may share the permit.
        let mut suspect_room = 0;
        for Candidate { item, bytes, suspicion } in due {
            let is_over = admitted.items.len() >= most || total_bytes + bytes > self.budget.bytes;
            if is_over && !admitted.items.is_empty() {
                admitted.left_some = true;
                break;
            }
            match suspicion {
                Suspicion::None => {}
                Suspicion::Slight if suspect_room > 0 => suspect_room -= 1,
                _ => {
                    let Some(permit) = self.probation.try_permit(suspicion) else { continue };
                    admitted.permit = Some(permit);
                    suspect_room =
                        if suspicion == Suspicion::Slight { MAX_SUSPECTS - 1 } else { 0 };
                }
            }
            total_bytes += bytes;
            admitted.items.push(item);
        }
        admitted
    }

    /// Like [`Self::admit`], but serves tenants round-robin, each within its share of the slots,
    /// and obeys the rate limits in `pacers`. It books starts in `pacers`, and the caller must
    /// store those bookings before it leases.
    pub fn admit_in_turn<'t, T: Copy>(
        &self,
        mut due: Vec<Candidate<T>>,
        most: usize,
        tenant_of: impl Fn(&T) -> &'t str,
        pacers: &mut Pacers,
    ) -> Paced<T> {
        // Filter and shuffle before booking, or the only available start could go to an item that
        // `admit` then rejects.
        due.retain(|it| it.suspicion == Suspicion::None || self.takes_suspects());
        if self.is_probe {
            fastrand::shuffle(&mut due);
        }
        let named = due.into_iter().map(|it| (tenant_of(&it.item), it)).collect();
        let mut waiting = lines(named, |(tenant, _)| tenant);
        let mut crowded = HashSet::new();
        for line in &mut waiting {
            let (tenant, _) = line[0];
            let room = self.vacancies.items_of(tenant, pacers.limit(tenant));
            if line.len() > room {
                line.truncate(room);
                crowded.insert(tenant.into());
            }
        }
        // Book for no more tenants than can begin in time. Otherwise the same tenants would miss
        // their starts in every claim.
        let (most_tenants, mut paced) = (self.vacancies.prompt_tenants().max(1), 0);
        let too_many = waiting.extract_if(.., |line| {
            let is_paced = line.front().is_some_and(|(tenant, _)| pacers.may_book(tenant));
            paced += usize::from(is_paced);
            is_paced && paced > most_tenants
        });
        crowded.extend(too_many.map(|line| line[0].0.to_owned()));
        let has_left_tenants_out = paced > most_tenants;
        let mut trial = pacers.clone();
        let prompt_items = self.vacancies.prompt_items();
        let allowed = trial.book_in_turn(&mut waiting, prompt_items);
        let mut limited = HashSet::from_iter(waiting.iter().map(|line| line[0].0.to_owned()));
        let is_at_limit = !limited.is_empty() && trial.is_at_limit();
        if is_at_limit {
            limited.clear();
        } else if allowed.iter().filter(|(_, start)| start.is_some()).count() >= prompt_items {
            crowded.extend(limited.drain());
        }

        let mut admitted = self.admit(allowed.into_iter().map(|((_, it), _)| it), most);
        let named = admitted.items.drain(..).map(|item| (tenant_of(&item), item)).collect();
        let mut waiting = lines(named, |(tenant, _)| tenant);
        let booked = pacers.book_in_turn(&mut waiting, usize::MAX);
        admitted.left_some |= !waiting.is_empty();
        let starts = booked.iter().filter_map(|&((_, it), start)| Some((it, start?))).collect();
        admitted.items.extend(booked.into_iter().map(|((_, item), _)| item));
        assert!(admitted.items.len() <= most.max(1), "a claim admits more than it has room for");
        Paced { admitted, starts, is_at_limit, limited, crowded, has_left_tenants_out }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Suspicion::{None, Slight, Strong};

    fn admission(bytes: usize) -> Admission {
        Admission::new(
            Budget::example(1000, bytes),
            Probation::new(&Default::default()),
            Duration::ZERO,
        )
    }

    fn of_ten_bytes(due: &[Suspicion]) -> impl Iterator<Item = Candidate<Suspicion>> {
        due.iter().map(|it| Candidate { item: *it, bytes: 10, suspicion: *it })
    }

    #[test]
    fn slight_suspects_share_the_permit_and_a_strong_one_has_it_alone() {
        let admission = admission(usize::MAX);
        let admit = |due| admission.admit(of_ten_bytes(due), 1000);
        assert_eq!(admit(&[Slight, Strong, None, Slight]).items, [Slight, None, Slight]);
        assert_eq!(admit(&[Slight; 100]).items.len(), MAX_SUSPECTS);
        let first = admit(&[Strong, Slight, Strong, None]);
        assert_eq!(first.items, [Strong, None]);
        assert_eq!(admit(&[Slight, Strong, None]).items, [None]);
    }

    #[test]
    fn the_budget_bounds_all_but_the_first() {
        for (bytes, most, expected) in [(1, 9, 1), (25, 9, 2), (99, 3, 3), (99, 9, 4)] {
            let admitted = admission(bytes).admit(of_ten_bytes(&[None; 4]), most);
            assert_eq!((admitted.items.len(), admitted.left_some), (expected, expected < 4));
        }
    }
}
