//! Judges the ticks of "Timers and ticks fire once".

use std::collections::BTreeMap;

use relaybus::testing::simulation::{EventView, Write};

use super::picture::Picture;
use super::{CLOCK_ERROR, Commit, Verdict, Violation, ensure};
use crate::actors::worker::SCHEDULE;
use crate::app::Body;
use crate::history::{Deed, Millis, millis_at, millis_of};

/// A tick may be dropped if no worker was there for so long.
const GRACE: Millis = 10_000;

#[derive(Default)]
pub(super) struct Ticks {
    pub schedules: BTreeMap<String, Schedule>,
}

pub(super) struct Schedule {
    label: u64,
    /// For when its latest tick was planned, unless it may drop the next.
    last_tick: Option<Millis>,
    /// It owes no tick from before this time.
    pub done_until: Millis,
    /// When it was last written.
    pub moved_at: Millis,
}

impl Ticks {
    /// Gives a time before which the tick's publish did not begin.
    pub fn see_event(
        &mut self,
        picture: &Picture,
        id: &str,
        event: &EventView,
        label: u64,
    ) -> Result<Millis, Violation> {
        let schedule = self.schedules.values_mut().find(|it| it.label == label);
        ensure!(
            schedule.is_some(),
            "Timers and ticks fire once",
            "`{id}` comes of no present schedule"
        );
        let (schedule, interval) = (schedule.unwrap(), millis_of(picture.mix.tick_interval));
        // An event is never planned for later than its publisher's clock shows.
        let planned = (millis_at(event.planned_at.unwrap()) + interval / 2) / interval * interval;
        if let Some(last) = schedule.last_tick.replace(planned) {
            ensure!(
                planned == last + interval,
                "Timers and ticks fire once",
                "`{id}` is for {planned}, after {last}"
            );
        }
        schedule.done_until = planned;
        Ok(planned - CLOCK_ERROR)
    }

    pub fn see_writes(&mut self, commit: &Commit<'_>) -> Verdict {
        for write in commit.writes {
            let Write::Schedule(name, payload) = write else { continue };
            let Some(payload) = payload else {
                self.schedules.remove(name);
                continue;
            };
            let label = serde_json::from_str::<Body>(payload).unwrap().label;
            let new = Schedule { label, last_tick: None, done_until: commit.at, moved_at: 0 };
            let schedule = self.schedules.entry(name.clone()).or_insert(new);
            (schedule.label, schedule.moved_at) = (label, commit.at);
        }
        for (number, deed) in &commit.deeds {
            let Deed::Scheduled { name, label } = deed else { continue };
            let stored = self.schedules.get(name).map(|it| it.label);
            // A removal takes nothing that was set after its transaction began.
            let is_written =
                commit.writes.iter().any(|it| matches!(it, Write::Schedule(of, _) if of == name));
            ensure!(
                stored == *label || label.is_none() && !is_written,
                "Atomic",
                "`document {number}` committed without its schedule"
            );
        }
        Ok(())
    }

    /// Lets each schedule that may drop ticks do so, if one is so late that no worker may have been there.
    pub fn allow_drops(&mut self, now: Millis) {
        for (_, schedule) in self.schedules.iter_mut().filter(|(name, _)| *name != SCHEDULE) {
            schedule.last_tick.take_if(|last| *last + GRACE <= now + CLOCK_ERROR);
        }
    }
}
