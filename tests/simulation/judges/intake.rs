//! Judges "The intake loses nothing".

use std::collections::BTreeMap;

use relaybus::testing::simulation::Write;

use super::erasure::Erasures;
use super::firing::Timer;
use super::{Commit, Verdict, Violation, ensure};
use crate::app::MISSPELT;
use crate::history::{Deed, Millis, Role};

/// The server stamps a document to the second.
const STAMP_ERROR: Millis = 1000;

#[derive(Default)]
pub(super) struct Intake {
    /// By their ids.
    pub documents: BTreeMap<String, Arrival>,
    /// When a document of each key last went, or was set aside.
    pub moved_at: BTreeMap<Option<String>, Millis>,
}

pub(super) struct Arrival {
    pub label: u64,
    pub key: Option<String>,
    began: Millis,
    committed_at: Millis,
    is_malformed: bool,
    pub is_set_aside: bool,
}

impl Arrival {
    /// Labels follow the order of the inserts within one transaction.
    fn comes_before(&self, other: &Self) -> bool {
        let is_together = (self.began, self.committed_at) == (other.began, other.committed_at);
        self.key.is_some()
            && self.key == other.key
            && (self.committed_at < other.began || is_together && self.label + 1 == other.label)
    }
}

impl Intake {
    /// If a document has become this event, it gives the time at which that one's transaction began.
    pub fn see_event(
        &mut self,
        commit: &Commit<'_>,
        id: &str,
        label: u64,
    ) -> Result<Option<Millis>, Violation> {
        let Some((document, arrival)) =
            self.documents.extract_if(.., |_, it| it.label == label).next()
        else {
            return Ok(None);
        };
        let is_deleted =
            commit.writes.iter().any(|it| matches!(it, Write::Intake(of, None) if *of == document));
        ensure!(is_deleted, "The intake loses nothing", "`{id}` has left its document behind");
        ensure!(
            !arrival.is_malformed,
            "The intake loses nothing",
            "`{id}` comes of a malformed document"
        );
        let overtaken = self.documents.values().find(|it| it.comes_before(&arrival));
        ensure!(
            overtaken.is_none(),
            "The intake loses nothing",
            "`{id}` has overtaken `label\": {}`",
            overtaken.unwrap().label
        );
        self.moved_at.insert(arrival.key, commit.at);
        Ok(Some(arrival.began))
    }

    /// A timer does not fire before the documents of its key that were waiting at its time.
    pub fn see_timer(&self, id: &str, key: &str, timer: &Timer) -> Verdict {
        let is_earlier = |it: &&Arrival| {
            it.key.as_deref() == Some(key) && it.committed_at + STAMP_ERROR < timer.due
        };
        let earlier = self.documents.values().find(is_earlier);
        ensure!(
            earlier.is_none(),
            "Timers and ticks fire once",
            "`{id}` came before `label\": {}` was adopted",
            earlier.unwrap().label
        );
        Ok(())
    }

    pub fn see_writes(&mut self, erasures: &Erasures, commit: &Commit<'_>) -> Verdict {
        let began = commit.deeds().find_map(|it| match it {
            Deed::Arrived { began } => Some(*began),
            _ => None,
        });
        for write in commit.writes {
            match write {
                Write::Intake(id, Some(document)) => {
                    let arrival = self.documents.entry(id.clone()).or_insert_with(|| Arrival {
                        label: document.get_document("payload").unwrap().get_i64("label").unwrap()
                            as u64,
                        key: document.get_str("key").ok().map(Into::into),
                        began: began.unwrap(),
                        committed_at: commit.at,
                        is_malformed: document.contains_key(MISSPELT),
                        is_set_aside: false,
                    });
                    if std::mem::replace(
                        &mut arrival.is_set_aside,
                        document.contains_key("setAside"),
                    ) != arrival.is_set_aside
                    {
                        self.moved_at.insert(arrival.key.clone(), commit.at);
                    }
                    ensure!(
                        arrival.is_malformed || !arrival.is_set_aside,
                        "The intake loses nothing",
                        "`intake {id}` was set aside for nothing"
                    );
                }
                // Those that have become events are no longer known.
                Write::Intake(id, None) => {
                    let Some(gone) = self.documents.remove(id) else { continue };
                    let is_erased = gone
                        .key
                        .as_ref()
                        .is_some_and(|key| erasures.concern(key, gone.committed_at));
                    let is_wanted =
                        commit.who.0 != Role::Worker && (gone.is_set_aside || is_erased);
                    ensure!(
                        is_wanted,
                        "The intake loses nothing",
                        "`intake {id}` is gone, and has no event"
                    );
                    self.moved_at.insert(gone.key, commit.at);
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Whether a document of the key waits for an operator.
    pub fn holds(&self, key: &str) -> bool {
        self.documents.values().any(|it| it.is_set_aside && it.key.as_deref() == Some(key))
    }
}
