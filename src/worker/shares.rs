//! Keeps one tenant from taking all of a source's slots, and tells a claim how much could start.
//!
//! A tenant may take a further slot only while the free slots number more than a third of those it
//! holds. Of 16 slots, a tenant whose handlers hang gets 12, and a second such tenant gets 3. Any
//! tenant may take its first slot.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::time::Instant;

use super::budget::HORIZON;

/// The slots that each tenant has.
pub(super) struct Shares {
    concurrency: usize,
    /// For each tenant, how many slots it holds and when that number last changed.
    taken: HashMap<Arc<str>, (usize, Instant)>,
}

/// How much work could start, as of the beginning of a claim.
#[derive(Clone, Default)]
pub(crate) struct Vacancies {
    all: Vacancy,
    /// For the tenants that hold a slot.
    tenants: HashMap<Arc<str>, Vacancy>,
    /// For any tenant that holds no slot. `None` if the slots are not shared out by tenant.
    newcomer: Option<Vacancy>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Vacancy {
    pub slots: usize,
    pub usual: ItemCapacity,
    /// For work under a rate limit, which must begin before its start lapses.
    pub prompt: ItemCapacity,
}

#[derive(Clone, Copy, Default)]
pub(super) struct ItemCapacity {
    /// How many items a free slot takes at once.
    pub slice: usize,
    /// How many items the busy slots will get to in time.
    pub ahead: usize,
    /// How many queued items would start before any new ones.
    pub queued: usize,
}

impl Shares {
    pub fn new(concurrency: usize) -> Self {
        Self { concurrency, taken: HashMap::new() }
    }

    pub fn may_start(&self, tenant: &str, free: usize) -> bool {
        self.may_add(self.taken.get(tenant).map_or(0, |(slots, _)| *slots), free)
    }

    fn may_add(&self, taken: usize, free: usize) -> bool {
        free > 0 && (taken == 0 || 3 * free > taken && taken + 1 < self.concurrency)
    }

    pub fn take(&mut self, tenant: &Arc<str>) {
        let taken = self.taken.get(tenant).map_or(0, |(slots, _)| *slots);
        self.taken.insert(tenant.clone(), (taken + 1, Instant::now()));
    }

    pub fn free(&mut self, tenant: Arc<str>) {
        if let Some((taken @ 2.., _)) = self.taken.remove(&tenant) {
            self.taken.insert(tenant, (taken - 1, Instant::now()));
        }
    }

    /// Divides `all` among the tenants, given how many items each has in the queue.
    pub fn vacancies(&self, all: Vacancy, queued: &HashMap<&str, usize>) -> Vacancies {
        let slots = |taken| {
            (0..all.slots).take_while(|more| self.may_add(taken + more, all.slots - more)).count()
        };
        let share = |taken, is_moving, queued| {
            let of = |all: ItemCapacity| ItemCapacity {
                ahead: if is_moving { all.ahead } else { 0 },
                queued,
                ..all
            };
            Vacancy { slots: slots(taken), usual: of(all.usual), prompt: of(all.prompt) }
        };
        let tenants = self.taken.iter().map(|(tenant, (taken, changed))| {
            // Prefetch only for a tenant that makes progress. The measured speed does not apply to
            // a tenant whose handlers hang.
            let is_moving = changed.elapsed() <= HORIZON;
            (tenant.clone(), share(*taken, is_moving, queued.get(&**tenant).copied().unwrap_or(0)))
        });
        Vacancies { all, tenants: tenants.collect(), newcomer: Some(share(0, true, 0)) }
    }
}

impl Vacancy {
    fn items(self, is_prompt: bool) -> usize {
        let ItemCapacity { slice, ahead, queued } =
            if is_prompt { self.prompt } else { self.usual };
        let items = (self.slots * slice + ahead).saturating_sub(queued);
        // Small top-ups would cost as many round trips as full claims.
        if self.slots == 0 && 2 * items <= ahead { 0 } else { items }
    }
}

impl Vacancies {
    pub(super) fn unshared(all: Vacancy) -> Self {
        Self { all, ..Self::default() }
    }

    /// How many items could begin before their starts lapse.
    pub fn prompt_items(&self) -> usize {
        self.all.items(true)
    }

    /// How many tenants could begin before their starts lapse. A slot serves one at a time, however
    /// large its batch.
    pub(super) fn prompt_tenants(&self) -> usize {
        let ItemCapacity { ahead, queued, .. } = self.all.prompt;
        self.newcomer.map_or(usize::MAX, |_| (self.all.slots + ahead).saturating_sub(queued))
    }

    pub(super) fn items_of(&self, tenant: &str, is_prompt: bool) -> usize {
        let own = self.tenants.get(tenant).copied().or(self.newcomer);
        own.map_or(usize::MAX, |vacancy| vacancy.items(is_prompt))
    }

    pub fn has_room_for(&self, tenant: &str, is_prompt: bool) -> bool {
        self.items_of(tenant, is_prompt) > 0 && (!is_prompt || self.prompt_items() > 0)
    }

    /// The tenants that already have their full share of slots and of queued work.
    pub fn crowded(&self) -> impl Iterator<Item = &str> {
        let full = self.tenants.iter().filter(|(_, vacancy)| vacancy.items(false) == 0);
        full.map(|(tenant, _)| &**tenant)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tenants_that_hang_leave_slots_to_the_next() {
        for (concurrency, expected) in
            [(16, [12, 3, 1]), (4, [3, 1, 0]), (2, [1, 1, 0]), (1, [1, 0, 0])]
        {
            let mut shares = Shares::new(concurrency);
            let mut free = concurrency;
            let taken = ["a", "b", "c"].map(|tenant| {
                let before = free;
                while shares.may_start(tenant, free) {
                    shares.take(&tenant.into());
                    free -= 1;
                }
                before - free
            });
            assert_eq!(taken, expected);
        }
    }
}
