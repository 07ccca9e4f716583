//! Judges "Atomic", "Nobody is missed", and that a key's sequence is its commit order.

use std::collections::{HashMap, HashSet};

use relaybus::DeliveryState;
use relaybus::testing::simulation::{EventView, Write};

use super::firing::Firing;
use super::picture::{Picture, label_of};
use super::{Commit, Verdict, ensure};
use crate::history::{Deed, Fact, Millis};

#[derive(Default)]
pub(super) struct Publishing {
    /// The business transactions that have committed, and those that were said not to have.
    committed: HashSet<u64>,
    rolled_back: HashSet<u64>,
    /// For each service and type, since when an event must reach it.
    subscribed_since: HashMap<(usize, &'static str), Millis>,
    sequences: HashMap<String, i64>,
}

impl Publishing {
    pub fn see(&mut self, picture: &Picture, at: Millis, fact: &Fact) -> Verdict {
        match *fact {
            Fact::Told { deed, is_committed } => {
                let has_committed = self.committed.remove(&deed);
                ensure!(
                    has_committed == is_committed,
                    "Atomic",
                    "the caller of `document {deed}` was told wrongly"
                );
                self.rolled_back.extend((!is_committed).then_some(deed));
            }
            Fact::Registered { service, types } => {
                for name in types {
                    self.subscribed_since.entry((service, name)).or_insert(at);
                }
            }
            Fact::Replayed { service, began } => {
                let covered = self
                    .subscribed_since
                    .iter_mut()
                    .filter(|((of, _), since)| *of == service && **since < began);
                for ((_, name), since) in covered {
                    *since = Millis::MIN;
                    let wanted =
                        picture.events.iter().filter(|(_, it)| it.view.event_type == *name);
                    let missed = wanted.filter(|(_, it)| {
                        it.deliveries[service].is_none()
                            && !it.view.is_cancelled
                            && !it.view.is_erased
                    });
                    let missed = missed.map(|(id, _)| id).min();
                    ensure!(
                        missed.is_none(),
                        "Nobody is missed",
                        "a replay has passed over `{}`",
                        missed.unwrap()
                    );
                }
            }
            _ => {}
        }
        Ok(())
    }

    pub fn see_commit(
        &mut self,
        picture: &Picture,
        firing: &mut Firing,
        commit: &Commit<'_>,
    ) -> Verdict {
        let mut promised = HashMap::new();
        for (number, deed) in &commit.deeds {
            ensure!(
                !self.rolled_back.contains(number),
                "Atomic",
                "`document {number}` committed after its rollback"
            );
            match deed {
                Deed::Business => _ = self.committed.insert(*number),
                Deed::Published { labels, began, .. } => {
                    promised.extend(labels.iter().map(|it| (*it, *began)))
                }
                Deed::Cancelled { event } => {
                    let is_marked = |it: &Write| matches!(it, Write::Event(id, Some(it)) if id == event && it.is_cancelled);
                    ensure!(
                        commit.writes.iter().any(is_marked),
                        "Atomic",
                        "`{event}` was not cancelled with its transaction"
                    );
                }
                _ => {}
            }
        }
        let mut delivered = HashSet::new();
        for write in commit.writes {
            if let Write::Delivery(id, Some(it)) = write
                && it.state == DeliveryState::Pending
            {
                delivered.insert(picture.split(id));
            }
        }
        for write in commit.writes {
            let Write::Event(id, Some(event)) = write else { continue };
            if picture.events.contains_key(id) {
                continue;
            }
            let label = label_of(event);
            let began = match promised.remove(&label) {
                Some(began) => began,
                None => firing.see_event(picture, commit, id, event, label)?,
            };
            self.see_sequence(id, event)?;
            for (service, it) in picture.mix.services.iter().enumerate() {
                let since = self.subscribed_since.get(&(service, event.event_type.as_str()));
                let is_missed = since.is_some_and(|since| *since < began)
                    && !delivered.contains(&(id, service));
                ensure!(!is_missed, "Nobody is missed", "`{id}` has no delivery for {}", it.id);
            }
        }
        for (number, deed) in &commit.deeds {
            if let Deed::Published { labels, is_certain, .. } = deed {
                let missing = labels.iter().filter(|it| promised.contains_key(it)).count();
                let is_whole = missing == 0 || !is_certain && missing == labels.len();
                ensure!(
                    is_whole,
                    "Atomic",
                    "`document {number}` committed without {missing} of its events"
                );
            }
        }
        Ok(())
    }

    fn see_sequence(&mut self, id: &str, event: &EventView) -> Verdict {
        let Some(key) = &event.key else { return Ok(()) };
        let last = self.sequences.insert(key.clone(), event.sequence).unwrap_or(0);
        ensure!(
            event.sequence == last + 1,
            "Ordered",
            "`{id}` is number {} of {key}, and follows {last}",
            event.sequence
        );
        Ok(())
    }
}
