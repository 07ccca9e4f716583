//! The one step of a claim that decides which of the due work may start.
//!
//! Every source passes its candidates through [`Admission::admit`] before any of them starts. What is turned
//! away there costs no attempt, and no write. [`Admission::admit_in_turn`] adds the turns of tenants, their
//! shares of the slots, and rate limits.

use std::collections::HashSet;
use std::time::Duration;

use tokio::time::Instant;

use super::capacity::SMALL_CLAIM_ITEMS;
use super::turns::lines;
use super::{MAX_SUSPECTS, ClaimForecast, Pacers, Permit, Probation, RateSlot, Suspicion, Vacancies};
use crate::common::clock::Timestamp;

/// How much one claim may take. The first item may exceed `bytes`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Budget {
    pub items: usize,
    pub items_per_run: usize,
    pub bytes: usize,
    pub bytes_per_run: usize,
    pub long_runs: LongRuns,
}

/// What a claim may take instead, if every run that is due can start at once. Nothing waits for those
/// slots then, and a slow key is spared a claim for each of its items.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct LongRuns {
    pub free_slots: usize,
    pub items: usize,
    pub items_per_run: usize,
}

impl Budget {
    /// Whether it is one that passes the queue for the worker's capacity.
    pub fn is_small(self) -> bool {
        self.items <= SMALL_CLAIM_ITEMS
    }

    pub(super) fn at_most(self, items: usize) -> Self {
        if self.items <= items {
            self
        } else {
            Self { items, long_runs: LongRuns::default(), ..self }
        }
    }

    #[cfg(test)]
    pub const fn example(items: usize, bytes: usize) -> Self {
        let long_runs = LongRuns { free_slots: 0, items: 0, items_per_run: 0 };
        Self { items, items_per_run: 256, bytes, bytes_per_run: 99, long_runs }
    }
}

/// The limits on one claim.
pub(crate) struct Admission {
    pub budget: Budget,
    pub vacancies: Vacancies,
    /// Whether its time has come: that of a poll, or one that an earlier claim asked for. Otherwise it was
    /// only woken.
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
    /// Present if there are suspects among them.
    pub permit: Option<Permit>,
    /// Whether the budget ran out first.
    pub left_some: bool,
}

/// What a claim may lease under its limits.
pub(crate) struct Paced<T> {
    pub admitted: Admitted<T>,
    /// One for each admitted item.
    pub starts: Vec<Option<RateSlot>>,
    /// Whether the limit on all the work turned some away.
    pub is_at_limit: bool,
    /// The tenants whose own limits did.
    pub limited: HashSet<String>,
    /// The tenants that had work for which there was no slot.
    pub crowded: HashSet<String>,
    /// Whether some tenants got nothing, so that others could have the slots.
    pub has_left_tenants_out: bool,
}

impl Admission {
    pub(super) fn new(budget: Budget, probation: Probation) -> Self {
        let (vacancies, claim_time) = Default::default();
        let began = Instant::now();
        Self { budget, vacancies, is_due: true, began, claim_time, probation, is_probe: false }
    }

    /// Takes in what the loop knows of its slots, and of how long a claim takes.
    pub(super) fn expecting(self, vacancies: Vacancies, claim_time: Duration) -> Self {
        Self { vacancies, claim_time, ..self }
    }

    /// For a claim whose turn has come now, with this budget.
    pub(super) fn granted(self, budget: Budget) -> Self {
        Self { budget, began: Instant::now(), ..self }
    }

    /// For booking starts now. The steps that are left may well take as long as those so far.
    pub fn forecast(&self, now: Timestamp) -> ClaimForecast {
        let so_far = self.began.elapsed();
        ClaimForecast::new(now, self.claim_time.saturating_sub(so_far).max(so_far), self.claim_time)
    }

    /// The same if only the booking is left, which is one round trip of several.
    #[cfg(feature = "mail")]
    pub fn forecast_of_last_step(&self, now: Timestamp) -> ClaimForecast {
        ClaimForecast::new(now, self.began.elapsed() / 2, self.claim_time)
    }

    /// Admits one item, picked at random, so that no single one can keep an outage going.
    pub(super) fn for_probe(self) -> Self {
        let long_runs = LongRuns::default();
        let budget = Budget { items: 1, items_per_run: 1, long_runs, ..self.budget };
        Self { budget, is_probe: true, ..self }
    }

    /// Whether to look for suspects at all. They would otherwise fill the scan, and hide fresh work.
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

    /// The same, with the tenants in turn, each within its share of the slots, and all within `pacers`.
    /// It books the starts in those, and the caller must store that before it leases.
    pub fn admit_in_turn<'t, T>(
        &self,
        mut due: Vec<Candidate<T>>,
        most: usize,
        tenant_of: impl Fn(&T) -> &'t str,
        pacers: &mut Pacers,
    ) -> Paced<T> {
        // What `admit` would turn away or shuffle must not get the only start.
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
        // If more tenants got starts than can begin, the same ones would lose theirs in every claim.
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
        let starts = booked.iter().map(|(_, start)| *start).collect();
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
        Admission::new(Budget::example(1000, bytes), Probation::default())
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
