//! Finding the work that kills its process, without blaming or slowing the rest.
//!
//! An expired lease does not tell which of the items in the process killed it, if any did. So all
//! that it covered become *suspects*, uncharged. They run again a small batch at a time, and mostly
//! pass. If that lease expires too, its items count a crash, and from then on each runs alone.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Budget;

/// The most suspects that run together.
pub(crate) const MAX_SUSPECTS: usize = 64;

/// The right to run suspects. It lasts until every clone is dropped.
pub(crate) type Permit = Arc<OwnedSemaphorePermit>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Suspicion {
    None,
    /// It may run beside others of its kind.
    Slight,
    /// It has been through a crash as a suspect, and runs alone.
    Strong,
}

impl Suspicion {
    pub fn of(is_suspect: bool, crashes: u32) -> Self {
        match (is_suspect, crashes) {
            (false, _) => Self::None,
            (true, 0) => Self::Slight,
            (true, _) => Self::Strong,
        }
    }
}

/// One permit, for all the parts of a worker.
#[derive(Clone)]
pub(crate) struct Probation(Arc<Semaphore>);

/// What a claim means to lease.
pub(crate) struct Choice<T> {
    pub items: Vec<T>,
    /// Present if there are suspects among them.
    pub permit: Option<Permit>,
    /// Whether the budget ran out first.
    pub left_some: bool,
}

impl Probation {
    pub fn is_free(&self) -> bool {
        self.0.available_permits() > 0
    }

    #[cfg(feature = "mail")]
    pub async fn wait(&self) -> Option<Permit> {
        self.0.clone().acquire_owned().await.ok().map(Arc::new)
    }

    /// The first of `due` that fit the budget and may run together. Each comes with its bytes.
    pub fn choose<T>(
        &self,
        due: impl Iterator<Item = (T, usize, Suspicion)>,
        budget: Budget,
    ) -> Choice<T> {
        let (mut choice, mut total) =
            (Choice { items: Vec::new(), permit: None, left_some: false }, 0);
        let mut room = 0;
        for (item, bytes, suspicion) in due {
            let is_over = choice.items.len() >= budget.items || total + bytes > budget.bytes;
            if is_over && !choice.items.is_empty() {
                choice.left_some = true;
                break;
            }
            match suspicion {
                Suspicion::None => {}
                Suspicion::Slight if room > 0 => room -= 1,
                _ => {
                    let Ok(permit) = self.0.clone().try_acquire_owned() else { continue };
                    choice.permit = Some(Arc::new(permit));
                    room = if suspicion == Suspicion::Slight { MAX_SUSPECTS - 1 } else { 0 };
                }
            }
            total += bytes;
            choice.items.push(item);
        }
        choice
    }
}

impl Default for Probation {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(1)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Suspicion::{None, Slight, Strong};

    #[test]
    fn slight_suspects_share_the_permit_and_a_strong_one_has_it_alone() {
        let (probation, most) = (Probation::default(), usize::MAX);
        let budget = Budget { items: most, items_per_run: 1, bytes: most, bytes_per_run: 1 };
        let choose =
            |due: &[Suspicion]| probation.choose(due.iter().map(|it| (*it, 1, *it)), budget);
        assert_eq!(choose(&[Slight, Strong, None, Slight]).items, [Slight, None, Slight]);
        assert_eq!(choose(&[Slight; 100]).items.len(), MAX_SUSPECTS);
        let first = choose(&[Strong, Slight, Strong, None]);
        assert_eq!(first.items, [Strong, None]);
        assert_eq!(choose(&[Slight, Strong, None]).items, [None]);
    }
}
