//! Evaluates a change's guard, and applies its effect, on a row in memory.

use crate::Failure;
use crate::common::clock::Timestamp;
use crate::store::{
    DeliveryLane, DeliveryState, Effect, FinalState, Guard, PutOff, PutOffCause, Row,
};

pub(super) fn passes(row: &Row, guard: Guard, now: Timestamp) -> bool {
    let is_live = row.lease.is_some_and(|lease| lease.until > now);
    match guard {
        Guard::Due { suspect } => {
            row.state == DeliveryState::Pending && row.due_at <= now && row.suspect == suspect
        }
        Guard::Fresh => row.is_fresh && row.due_at <= now,
        Guard::Holder(token) => row.is_held_by(token),
        Guard::LiveHolder(token) => row.is_held_by(token) && is_live,
        Guard::ExpiredHolder(token) => row.is_held_by(token) && !is_live,
        Guard::PendingReplay => row.state == DeliveryState::Pending && row.replayed.is_some(),
        Guard::HookDueAt(due_at) => {
            row.put_off_for(PutOffCause::Hook).is_some() && row.due_at == due_at
        }
        Guard::In(state) => row.state == state,
    }
}

pub(super) fn changed(row: Row, effect: Effect, now: Timestamp) -> Row {
    let enter = |row: Row, state: DeliveryState| Row {
        state,
        is_fresh: false,
        lane: DeliveryLane::Ready,
        finished_at: state.is_finished().then_some(now),
        ..row
    };
    let unleased = |row: Row| Row { lease: None, ..row };
    let passed = |row: Row| Row { suspect: false, crashes: 0, ..row };
    let attempts = row.attempts + 1;
    let crashes = row.crashes + 1;
    match effect {
        Effect::Lease(lease) => enter(Row { lease: Some(lease), ..row }, DeliveryState::Running),
        Effect::Extend { until, session } => {
            let mut row = row;
            if let Some(lease) = &mut row.lease {
                lease.until = until.max(lease.until);
                lease.session = session.or(lease.session);
            }
            row
        }
        Effect::Release => enter(unleased(row), DeliveryState::Pending),
        Effect::Finish(finish) => {
            let ended = match finish.final_state().clone() {
                FinalState::Complete => passed(Row { attempts, ..row }),
                FinalState::Fail { failure, .. } => {
                    passed(record(Row { attempts, ..row }, failure))
                }
                FinalState::Crash { failure, .. } => {
                    unleased(record(Row { crashes, ..row }, failure))
                }
                FinalState::HookDone(_) => row,
                FinalState::Bury(failure) => unleased(record(row, failure)),
                FinalState::Cancel => unleased(row),
            };
            let ended = match finish.final_state().awaits_hook() {
                true => put_off_until(ended, now, PutOff::new(PutOffCause::Hook, now)),
                false => Row { put_off: None, ..ended },
            };
            enter(ended, finish.final_state().state())
        }
        Effect::Reschedule { due_at, failure, put_off } => {
            let row = match failure {
                Some(failure) => record(Row { attempts, ..row }, failure),
                None => row,
            };
            enter(passed(put_off_until(row, due_at, put_off)), DeliveryState::Pending)
        }
        Effect::RescheduleHook { due_at, put_off } => put_off_until(row, due_at, put_off),
        Effect::Recover { crash: None } => {
            enter(unleased(Row { suspect: true, ..row }), DeliveryState::Pending)
        }
        Effect::Recover { crash: Some(failure) } => enter(
            unleased(record(Row { suspect: true, crashes, ..row }, failure)),
            DeliveryState::Pending,
        ),
        Effect::Suspect { again } => {
            Row { suspect: true, crashes: row.crashes.max(again.into()), ..row }
        }
        Effect::Requeue { keeps_delay, .. } => {
            let due_at = if keeps_delay { row.due_at } else { now };
            enter(
                unleased(Row { attempts: 0, crashes: 0, due_at, put_off: None, ..row }),
                DeliveryState::Pending,
            )
        }
        Effect::RunNow => Row { due_at: now, ..row },
        Effect::Rerun { replayed, .. } => enter(
            Row { attempts: 0, due_at: now, put_off: None, replayed: Some(replayed), ..row },
            DeliveryState::Pending,
        ),
        Effect::Refile { pattern, .. } => Row { pattern, is_fresh: false, ..row },
        Effect::Park => Row { lane: DeliveryLane::Parked, ..row },
        Effect::MoveToTenantLane => Row { lane: DeliveryLane::Tenant, ..row },
        Effect::Unpark => Row { lane: DeliveryLane::Ready, ..row },
        Effect::ReplaceFailures { failures, answer } => {
            let with_answer =
                |it: Box<PutOff>| Box::new(PutOff { answer: answer.or(it.answer), ..*it });
            Row { failures, put_off: row.put_off.map(with_answer), ..row }
        }
        Effect::Touch => row,
    }
}

fn record(mut row: Row, failure: Failure) -> Row {
    failure.add_to(&mut row.failures);
    row
}

fn put_off_until(row: Row, due_at: Timestamp, put_off: PutOff) -> Row {
    Row { due_at, put_off: Some(put_off.into()), ..row }
}
