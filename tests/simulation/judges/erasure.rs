//! Judges "Erased stays erased".

use std::collections::HashMap;

use relaybus::DeliveryState;
use relaybus::mail::Job;
use relaybus::testing::simulation::Write;

use super::mail::Mails;
use super::picture::{Delivery, Event, Picture};
use super::{Commit, Verdict, ensure};
use crate::app::DERIVED;
use crate::history::{Deed, Fact, Millis, Role};

/// What the text of a failure becomes.
const ERASED: &str = "erased";

#[derive(Default)]
pub(super) struct Erasures {
    /// For each key, how many erasures have not ended, and when the last one did.
    of_keys: HashMap<String, (u32, Millis)>,
    /// For each event that a mail may come of, purged or not, the key that it descends from and when it was committed.
    origins: HashMap<String, (String, Millis)>,
}

impl Erasures {
    /// Whether an erasure may have taken what this key has had `since`.
    pub fn concern(&self, key: &str, since: Millis) -> bool {
        let of_key = self.of_keys.get(key.trim_start_matches(DERIVED));
        of_key.is_some_and(|(unfinished, last_end)| *unfinished > 0 || *last_end >= since)
    }

    pub fn see(&mut self, picture: &Picture, mails: &Mails, at: Millis, fact: &Fact) -> Verdict {
        match fact {
            Fact::Erasing { key } => self.of_keys.entry(key.clone()).or_default().0 += 1,
            Fact::Erased { key, began, is_whole } => {
                self.of_keys.entry(key.clone()).and_modify(|it| *it = (it.0 - 1, at));
                if !is_whole {
                    return Ok(());
                }
                let is_covered = |it: &Event| it.committed_at < *began && descends_from(it, key);
                let left =
                    picture.events.iter().filter(|(_, it)| is_covered(it) && !it.view.is_erased);
                let left = left.map(|(id, _)| id).min();
                ensure!(
                    left.is_none(),
                    "Erased stays erased",
                    "the erasure of {key} has left `{}`",
                    left.unwrap()
                );
                let has_text =
                    |it: &Delivery| it.view.failure_texts.iter().any(|text| text != ERASED);
                let left = picture.events.iter().filter(|(_, it)| {
                    it.deliveries.iter().flatten().any(has_text) && is_covered(it)
                });
                let left = left.map(|(id, _)| id).min();
                ensure!(
                    left.is_none(),
                    "Erased stays erased",
                    "the erasure of {key} has left a failure text of `{}`",
                    left.unwrap()
                );
                let has_data = |job: &&Job| {
                    job.data.is_some()
                        || job.progress.failures.iter().any(|it| it.message != ERASED)
                };
                for job in mails.jobs().filter(has_data) {
                    let origin = job.event_id.as_ref().and_then(|id| self.origins.get(id));
                    ensure!(
                        !origin.is_some_and(|(of, committed_at)| of == key && committed_at < began),
                        "Erased stays erased",
                        "the erasure of {key} has left `{}`",
                        job.id
                    );
                }
            }
            _ => {}
        }
        Ok(())
    }

    pub fn see_commit(&mut self, picture: &Picture, commit: &Commit<'_>) -> Verdict {
        let is_finished =
            |state| matches!(state, DeliveryState::Completed | DeliveryState::Cancelled);
        for write in commit.writes {
            match write {
                Write::Event(id, Some(after)) => {
                    let Some(before) = picture.events.get(id) else {
                        if let Some(key) = after.key.as_ref().filter(|_| picture.mix.has_mail) {
                            self.origins.insert(
                                id.clone(),
                                (key.trim_start_matches(DERIVED).into(), commit.at),
                            );
                        }
                        continue;
                    };
                    ensure!(
                        after.is_erased || !before.view.is_erased,
                        "Erased stays erased",
                        "`{id}` has come back"
                    );
                    if after.is_erased {
                        ensure!(
                            after.payload == "null" && !after.has_headers,
                            "Erased stays erased",
                            "`{id}` has kept its payload or its headers"
                        );
                        let is_wanted = after
                            .key
                            .as_ref()
                            .is_some_and(|key| self.concern(key, before.committed_at));
                        ensure!(is_wanted, "Erased stays erased", "`{id}` is somebody else's");
                        let is_done =
                            before.deliveries.iter().flatten().all(|it| is_finished(it.view.state));
                        ensure!(
                            is_done,
                            "Erased stays erased",
                            "`{id}` was erased while its work was unfinished"
                        );
                    }
                }
                Write::Delivery(id, Some(after))
                    if !self.of_keys.is_empty()
                        && (!is_finished(after.state)
                            || after.failure_texts.iter().any(|it| it != ERASED)) =>
                {
                    let (id, _) = picture.split(id);
                    let is_erased = picture.events.get(id).is_some_and(|it| it.view.is_erased);
                    ensure!(
                        !is_erased,
                        "Erased stays erased",
                        "a delivery of the erased `{id}`, or its failure text, has come back"
                    );
                }
                Write::Schedule(name, None) if commit.who.0 != Role::Fate => {
                    let is_removed = |deed: &Deed| matches!(deed, Deed::Scheduled { name: of, .. } if of == name);
                    let is_wanted = commit.deeds().any(is_removed) || self.concern(name, commit.at);
                    ensure!(
                        is_wanted,
                        "Erased stays erased",
                        "the schedule {name} is somebody else's"
                    );
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// A handler keeps its event's key, or derives one from it. So this needs none of the ancestors, which may be purged.
fn descends_from(event: &Event, key: &str) -> bool {
    event.view.key.as_deref().is_some_and(|own| own.trim_start_matches(DERIVED) == key)
}
