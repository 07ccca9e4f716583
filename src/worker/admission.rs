//! The one step of a claim that decides which of the due work may start.
//!
//! Every source passes its candidates through [`Admission::admit`] before any of them starts. What is turned
//! away there costs no attempt. So this is the place for any further limit on starting
//! work, such as a rate or a cap for a tenant.

use super::{MAX_SUSPECTS, Permit, Probation, Suspicion};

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

impl Admission {
    pub(super) fn new(budget: Budget, probation: Probation) -> Self {
        Self { budget, probation, is_probe: false }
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
                    let Some(permit) = self.probation.try_permit() else { continue };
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
