//! What the parts of one process tell its workers.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

use crate::CancellationToken;
use crate::common::task::lock;
use crate::store::{Hint, News, Origin, Route, subscriber_of};

/// Beyond this many routes, a scan is cheaper than a look at each.
const MAX_HINTS: usize = 256;

#[derive(Default)]
pub(super) struct Wakes {
    subscribers: Mutex<BTreeMap<String, Signals>>,
    /// For each origin.
    firing: [Notify; Origin::ALL.len()],
    /// Cancelled when the intake is first seen to have one. Until then no change stream is spent on it.
    pub intake_in_use: CancellationToken,
}

#[derive(Clone, Default)]
pub(super) struct Signals {
    /// There may be work.
    pub wake: Arc<Notify>,
    /// Where that work may be. It is `None` if only a scan can tell.
    hints: Arc<Mutex<Option<BTreeMap<Route, Hint>>>>,
    /// The head of some key may have been left parked.
    pub wants_sweep: Arc<AtomicBool>,
}

impl Signals {
    /// The hints since the last call, or `None` if it takes a scan.
    pub fn take_hints(&self) -> Option<Vec<Hint>> {
        Some(lock(&self.hints).replace(BTreeMap::new())?.into_values().collect())
    }

    pub fn hint(&self, hint: Hint) {
        let mut hints = lock(&self.hints);
        match hints.as_mut().filter(|hints| hints.len() < MAX_HINTS) {
            Some(hints) => {
                let known = hints.entry(hint.target.route.clone()).or_insert_with(|| hint.clone());
                known.sequence = known.sequence.max(hint.sequence);
            }
            None => *hints = None,
        }
        self.wake.notify_one();
    }

    pub fn ask_for_scan(&self) {
        *lock(&self.hints) = None;
        self.wake.notify_one();
    }
}

impl Wakes {
    pub fn of(&self, subscriber: &str) -> Signals {
        lock(&self.subscribers).entry(subscriber.into()).or_default().clone()
    }

    /// A timer or a schedule may be due sooner than was known, or the intake has a document.
    pub fn firing(&self, origin: Origin) -> &Notify {
        &self.firing[origin as usize]
    }

    /// Wakes those of the subscribers concerned that run here.
    pub fn tell(&self, news: News<'_>) {
        let all = lock(&self.subscribers);
        match news {
            News::Delivery(hint) => {
                if let Some(signals) = subscriber_of(&hint.target.id).and_then(|id| all.get(id)) {
                    signals.hint(hint);
                }
            }
            News::Subscriber(id) => all.get(id).into_iter().for_each(Signals::ask_for_scan),
            News::Intake => self.firing(Origin::Intake).notify_one(),
            News::Anywhere => all.values().for_each(Signals::ask_for_scan),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Row;

    #[test]
    fn hints_merge_by_route_until_they_are_too_many() {
        let signals = Signals::default();
        let hint = |label: &str| Hint::of(&Row::example(label));
        assert_eq!(signals.take_hints(), None, "nothing is known at first");
        ["a3", "a1"].into_iter().for_each(|label| signals.hint(hint(label)));
        assert_eq!(signals.take_hints(), Some(vec![hint("a3")]));
        (0..=MAX_HINTS).for_each(|n| signals.hint(hint(&n.to_string())));
        assert_eq!(signals.take_hints(), None);
        assert_eq!(signals.take_hints(), Some(Vec::new()));
    }
}
