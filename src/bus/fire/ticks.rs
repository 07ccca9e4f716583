//! Publishes the ticks of a page's keys.
//!
//! A tick is missed only if no worker was running at its time, no matter how long running workers
//! then take to reach it. The firing leases show when workers were running: a worker keeps taking
//! leases while anything is due, so a long gap between two leases is downtime.

use std::collections::HashMap;
use std::time::Duration;

use super::page::{DuePage, Fired, PageBudget};
use crate::bus::publish::Firing;
use crate::bus::schedule::Calendar;
use crate::common::clock::Timestamp;
use crate::store::{Gap, Missed, Recurrence, Route, StoredSchedule, TickTimes};
use crate::{Result, Tx};

/// A tick is missed if no worker was running within this time after it.
pub(super) const GRACE: Duration = Duration::from_secs(10);

/// The current time and the recent downtimes, which together decide which ticks to publish.
pub(super) struct TickClock {
    pub now: Timestamp,
    pub gaps: Vec<Gap>,
}

/// The ticks to publish for one schedule.
struct Plan {
    ticks: Vec<Timestamp>,
    /// The schedule's next tick after `ticks`.
    next_at: Option<Timestamp>,
    /// How many missed ticks before `ticks` are skipped.
    dropped: u64,
}

/// The inputs of a plan. Many schedules have equal inputs, so this is the key under which plans are
/// cached.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Standing<'s> {
    recurrence: &'s Recurrence,
    missed: Missed,
    next_at: Timestamp,
    moved_at: Option<Timestamp>,
}

pub(super) async fn fire_page<S: Send + 'static>(
    tx: &mut Tx<S>,
    page: &DuePage,
    budget: &mut PageBudget,
    clock: &TickClock,
) -> Result<Fired> {
    let (bus, conn) = (tx.bus(), &mut tx.session.conn()?);
    let limit = page.items.len();
    let due = bus.store().due_schedules(conn, &page.keys(), clock.now, limit).await?;
    let ticks_each = (page.most_events / due.len().max(1)).max(1);
    let mut fired = Fired { is_cut_short: due.len() >= limit, ..Fired::default() };
    let (mut plans, mut firings, mut advanced) = (HashMap::new(), Vec::new(), Vec::new());
    for schedule in &due {
        let (event, standing) = (&schedule.terms.event, Standing::of(schedule));
        let plan = match plans.entry(standing).or_insert_with(|| standing.plan(clock, ticks_each)) {
            Ok(plan) => &*plan,
            Err(error) => {
                tracing::error!(event.event_type, %error, "a schedule is passed over; set it again");
                fired.examined.insert(Route::of_key(&event.key));
                continue;
            }
        };
        let fitting =
            plan.ticks.iter().take_while(|_| budget.take(&event.event_type, event.bytes()));
        let ticks = Vec::from_iter(fitting.copied());
        if ticks.is_empty() && budget.is_full() {
            break;
        }
        let next_at = plan.ticks.get(ticks.len()).copied().or(plan.next_at);
        advanced.push((
            schedule.terms.name.as_str(),
            TickTimes { next_at, last_at: ticks.last().copied() },
        ));
        firings.extend(ticks.into_iter().map(|planned_at| Firing {
            event: event.clone(),
            planned_at,
            timer: None,
        }));
        fired.served.insert(Route::of_key(&event.key));
        fired
            .missed_ticks
            .extend((plan.dropped > 0).then(|| (event.event_type.clone(), plan.dropped)));
    }
    bus.store().advance_schedules(conn, &advanced).await?;
    fired.events = firings.len();
    tx.fire(&firings).await.map(|()| fired)
}

impl<'s> Standing<'s> {
    fn of(StoredSchedule { terms, next_at, moved_at, .. }: &'s StoredSchedule) -> Self {
        let next_at = next_at.unwrap_or(Timestamp::NEVER);
        Self { recurrence: &terms.recurrence, missed: terms.missed, next_at, moved_at: *moved_at }
    }

    /// Plans up to `most` ticks. The plan stops before any later missed tick, which the next plan
    /// then begins with.
    fn plan(self, clock: &TickClock, most: usize) -> Result<Plan> {
        let calendar = Calendar::new(self.recurrence)?;
        let mut ticks = Vec::new();
        let mut next_at = match (self.missed_in(self.next_at, clock), self.missed) {
            (Some(gap), Missed::Latest) => {
                ticks.push(calendar.latest(self.next_at, gap.until.min(clock.now)));
                calendar.next_after(ticks[0])
            }
            (Some(gap), _) => calendar.next_after(gap.until - GRACE),
            (None, _) => Some(self.next_at),
        };
        let dropped =
            calendar.count(self.next_at, ticks.first().copied().or(next_at).unwrap_or(clock.now));
        let is_owed =
            |tick: &Timestamp| *tick <= clock.now && self.missed_in(*tick, clock).is_none();
        while let Some(tick) = next_at.filter(|tick| ticks.len() < most && is_owed(tick)) {
            ticks.push(tick);
            next_at = calendar.next_after(tick);
        }
        Ok(Plan { ticks, next_at, dropped })
    }

    /// The downtime for which a tick is dropped, if there is one.
    fn missed_in(self, tick: Timestamp, clock: &TickClock) -> Option<Gap> {
        let due_at = tick.max(self.moved_at.unwrap_or(tick));
        let gap = clock.gaps.iter().find(|gap| gap.from < due_at && due_at + GRACE <= gap.until);
        gap.copied().filter(|_| self.missed != Missed::All)
    }
}
