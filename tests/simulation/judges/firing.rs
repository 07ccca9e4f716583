//! Judges the timers of "Timers and ticks fire once", and tells which origin a worker's new event has.

use std::collections::BTreeMap;

use relaybus::CancelOutcome;
use relaybus::testing::simulation::EventView;

use super::erasure::Erasures;
use super::intake::Intake;
use super::picture::Picture;
use super::ticks::Ticks;
use super::{CLOCK_ERROR, Commit, Verdict, Violation, ensure};
use crate::history::{Deed, Millis, Role, TimerName};

#[derive(Default)]
pub(super) struct Firing {
    pub timers: BTreeMap<TimerName, Timer>,
    pub ticks: Ticks,
    pub intake: Intake,
    /// When each key's timers last fired.
    pub fired_at: BTreeMap<String, Millis>,
}

pub(super) struct Timer {
    pub label: u64,
    pub due: Millis,
    pub service: Option<usize>,
    pub set_at: Millis,
    pub may_be_gone: bool,
}

impl Firing {
    pub fn see_deeds(&mut self, erasures: &Erasures, commit: &Commit<'_>) -> Verdict {
        self.ticks.allow_drops(commit.at);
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
            return self.ticks.see_event(picture, id, event, label);
        }
        if let Some(began) = self.intake.see_event(commit, id, label)? {
            return Ok(began);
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
        self.intake.see_timer(id, &key, &timer)?;
        self.fired_at.insert(key, commit.at);
        Ok(timer.due - CLOCK_ERROR)
    }

    /// Follows the judgement of the commit's events.
    pub fn see_writes(&mut self, erasures: &Erasures, commit: &Commit<'_>) -> Verdict {
        self.ticks.see_writes(commit)?;
        self.intake.see_writes(erasures, commit)
    }
}
