//! Judges "Timers and ticks fire once" and "The intake loses nothing".

use std::collections::BTreeMap;

use relaybus::CancelOutcome;
use relaybus::testing::simulation::EventView;

use super::erasure::Erasures;
use super::picture::Picture;
use super::{CLOCK_ERROR, Commit, Verdict, Violation, ensure};
use crate::history::{Deed, Millis, Role, TimerName, millis_at, millis_of};

#[derive(Default)]
pub(super) struct Firing {
    pub timers: BTreeMap<TimerName, Timer>,
    /// The documents that wait in the intake, by their labels.
    pub arrivals: BTreeMap<u64, Arrival>,
    pub last_tick: Option<Millis>,
    pub have_ticks_ended: bool,
    /// When a timer last fired, and when a document was last adopted.
    pub fired_at: Millis,
    pub adopted_at: Millis,
}

pub(super) struct Timer {
    pub label: u64,
    pub due: Millis,
    pub service: Option<usize>,
    pub set_at: Millis,
    pub may_be_gone: bool,
}

pub(super) struct Arrival {
    pub key: Option<String>,
    began: Millis,
    pub committed_at: Millis,
    is_overtaken: bool,
}

impl Firing {
    pub fn see_deeds(&mut self, erasures: &Erasures, commit: &Commit<'_>) -> Verdict {
        for (number, deed) in &commit.deeds {
            match deed {
                Deed::SetTimer { timer, label, due, service } => {
                    self.timers.insert(
                        timer.clone(),
                        Timer {
                            label: *label,
                            due: *due,
                            service: *service,
                            set_at: commit.at,
                            may_be_gone: false,
                        },
                    );
                }
                Deed::CancelledTimer { outcome: CancelOutcome::Muted, .. } => {}
                Deed::CancelledTimer { timer: name, outcome, began } => {
                    let Some(timer) = self.timers.get_mut(name) else { continue };
                    let is_cancelled = *outcome == CancelOutcome::Cancelled;
                    // The transaction may not have seen it.
                    if timer.set_at >= *began
                        || timer.may_be_gone
                        || erasures.concern(&name.0, timer.set_at)
                    {
                        timer.may_be_gone |= is_cancelled;
                        continue;
                    }
                    ensure!(
                        is_cancelled,
                        "Timers and ticks fire once",
                        "`document {number}` met a waiting timer, and was told {outcome:?}"
                    );
                    self.timers.remove(name);
                }
                Deed::Arrived { label, key, began } => {
                    self.arrivals.insert(
                        *label,
                        Arrival {
                            key: key.clone(),
                            began: *began,
                            committed_at: commit.at,
                            is_overtaken: false,
                        },
                    );
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Judges a new event that nobody has published. Gives a time before which its publish did not begin.
    pub fn see_event(
        &mut self,
        picture: &Picture,
        commit: &Commit<'_>,
        id: &str,
        event: &EventView,
        label: u64,
    ) -> Result<Millis, Violation> {
        ensure!(
            commit.who.0 == Role::Worker,
            "Atomic",
            "`{id}` has committed without its transaction"
        );
        if event.event_type == "tick" {
            return self.see_tick(picture, id, event);
        }
        if let Some(arrival) = self.arrivals.remove(&label) {
            let is_earlier = |it: &Arrival| {
                it.key == arrival.key && it.key.is_some() && it.committed_at < arrival.began
            };
            // An erasure deletes documents unseen, so one that is overtaken is at fault only once it is adopted.
            ensure!(
                !arrival.is_overtaken,
                "The intake loses nothing",
                "`{id}` was overtaken by its key"
            );
            self.arrivals.values_mut().for_each(|it| it.is_overtaken |= is_earlier(it));
            self.adopted_at = commit.at;
            return Ok(arrival.began);
        }
        let timer = self.timers.extract_if(.., |_, it| it.label == label).next();
        ensure!(
            timer.is_some(),
            "Timers and ticks fire once",
            "`{id}` comes of no waiting timer or document"
        );
        let ((key, _), timer) = timer.unwrap();
        ensure!(
            commit.at + CLOCK_ERROR >= timer.due,
            "Timers and ticks fire once",
            "`{id}` came before {}",
            timer.due
        );
        if let Some(service) = timer.service {
            // What an operator brings back meanwhile does not conflict with the firing.
            let mut unfinished =
                picture.unfinished[service].get(&key).into_iter().flat_map(|it| it.values());
            let earlier =
                unfinished.find(|it| picture.delivery(it, service).unwrap().reopened.is_none());
            ensure!(
                earlier.is_none(),
                "Timers and ticks fire once",
                "`{id}` came before `{}` was handled",
                earlier.unwrap()
            );
        }
        self.fired_at = commit.at;
        Ok(timer.due - CLOCK_ERROR)
    }

    fn see_tick(
        &mut self,
        picture: &Picture,
        id: &str,
        event: &EventView,
    ) -> Result<Millis, Violation> {
        let interval = millis_of(picture.mix.ticks.unwrap());
        // An event is never planned for later than its publisher's clock shows.
        let planned = (millis_at(event.planned_at.unwrap()) + interval / 2) / interval * interval;
        if let Some(last) = self.last_tick.replace(planned) {
            ensure!(
                planned == last + interval,
                "Timers and ticks fire once",
                "`{id}` is for {planned}, after {last}"
            );
        }
        Ok(planned - CLOCK_ERROR)
    }
}
