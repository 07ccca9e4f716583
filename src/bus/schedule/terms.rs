//! What a change of its terms does to a schedule's next tick.

use super::Calendar;
use crate::Result;
use crate::common::clock::Timestamp;
use crate::store::{Recurrence, ScheduleTerms, StoredSchedule};

/// A schedule under new terms. It stays paused if it was, and a tick that is overdue is not forgotten.
pub(in crate::bus) fn with_terms(
    stored: Option<StoredSchedule>,
    terms: ScheduleTerms,
    now: Timestamp,
) -> Result<StoredSchedule> {
    let calendar = Calendar::new(&terms.recurrence)?;
    let Some(stored) = stored else {
        return Ok(StoredSchedule {
            terms,
            next_at: calendar.next_after(now),
            last_at: None,
            declarations: Vec::new(),
            declared_at: Timestamp::default(),
            moved_at: None,
            is_parked: false,
        });
    };
    let mut schedule = StoredSchedule { is_parked: false, ..stored };
    if let Some(planned) =
        schedule.next_at.filter(|_| schedule.terms.recurrence != terms.recurrence)
    {
        schedule.next_at = next_tick(&schedule, planned, &terms.recurrence, &calendar, now);
        if planned > now && schedule.next_at.is_some_and(|at| at <= now) {
            schedule.moved_at = Some(now);
        }
    }
    Ok(StoredSchedule { terms, ..schedule })
}

/// The next tick under a new recurrence. If only the zone changes, each local time that the
/// expression names still gets exactly one tick. So the `planned` tick keeps its local time, even
/// if that time has already passed in the new zone.
fn next_tick(
    stored: &StoredSchedule,
    planned: Timestamp,
    recurrence: &Recurrence,
    calendar: &Calendar,
    now: Timestamp,
) -> Option<Timestamp> {
    let earlier = Calendar::new(&stored.terms.recurrence).ok();
    let moved = |time| calendar.same_local_time(time, earlier.as_ref()?);
    let has_same_expression = matches!(
        (&stored.terms.recurrence, recurrence),
        (Recurrence::Cron { expression: old, .. }, Recurrence::Cron { expression: new, .. }) if old == new
    );
    match moved(Timestamp(planned.0 - 1)).filter(|_| has_same_expression) {
        // A schedule that has never ticked cannot repeat a local time, so it may take an earlier
        // tick, as long as that is still in the future.
        Some(just_before) if stored.last_at.is_none() => calendar.next_after(just_before.min(now)),
        Some(just_before) => calendar.next_after(just_before),
        None if planned <= now => Some(planned),
        None => {
            calendar.next_after(stored.last_at.map_or(now, |at| moved(at).unwrap_or(at).max(now)))
        }
    }
}
