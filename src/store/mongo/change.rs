//! A [`Change`] as an update statement.
//!
//! Two fields follow from the state, and exist only to keep the partial indexes small: `lane`
//! while a row is pending, and `open` while a row with a key is unfinished.

use mongodb::bson::{Bson, Document, doc};

use super::documents;
use crate::Failure;
use crate::common::clock::Timestamp;
use crate::mongo::{Statement, binary, failure_document, push_failure};
use crate::store::{Change, DeliveryState, Effect, FinalState, Guard, PutOff, PutOffCause};

/// One statement for all the targets, or one for each.
pub(super) fn statements(
    change: &Change,
    is_sharded: bool,
    one_by_one: bool,
    now: Timestamp,
) -> Vec<Statement> {
    let guard = guard(change.guard, now);
    let update = effect(&change.effect, now).0;
    let guarded = |mut filter: Document| {
        filter.extend(guard.clone());
        filter
    };
    if one_by_one || change.targets.len() <= 1 {
        let filters =
            change.targets.iter().map(|it| doc! { "_id": &it.id, "route": it.route.as_str() });
        return filters.map(|filter| Statement::one(guarded(filter), update.clone())).collect();
    }
    vec![Statement::all(guarded(documents::only(&change.targets, is_sharded)), update)]
}

fn guard(guard: Guard, now: Timestamp) -> Document {
    let pending = DeliveryState::Pending.as_str();
    let running = DeliveryState::Running.as_str();
    match guard {
        Guard::Due { suspect } => {
            doc! { "state": pending, "dueAt": { "$lte": now }, "suspect": suspect }
        }
        Guard::Fresh => doc! { "state": pending, "dueAt": { "$lte": now }, "fresh": true },
        Guard::Holder(token) => doc! { "state": running, "lease.token": binary(token) },
        Guard::LiveHolder(token) => {
            doc! { "state": running, "lease.token": binary(token), "lease.until": { "$gt": now } }
        }
        Guard::ExpiredHolder(token) => {
            doc! { "state": running, "lease.token": binary(token), "lease.until": { "$lte": now } }
        }
        Guard::PendingReplay => doc! { "state": pending, "replayed": { "$exists": true } },
        Guard::HookDueAt(due_at) => {
            doc! { "putOff.cause": documents::cause(PutOffCause::Hook), "dueAt": due_at }
        }
        Guard::In(state) => doc! { "state": state.as_str() },
    }
}

fn effect(effect: &Effect, now: Timestamp) -> UpdateDocument {
    let update = UpdateDocument(Document::new());
    match effect {
        Effect::Lease(lease) => {
            update.enter(DeliveryState::Running, now).set("lease", documents::lease(lease))
        }
        // `$max`, because a renewal that timed out may still be applied after a later one.
        Effect::Extend { until, session: None } => update.with("$max", "lease.until", *until),
        Effect::Extend { until, session: Some(session) } => {
            update.with("$max", "lease.until", *until).set("lease.session", binary(*session))
        }
        Effect::Release => update.enter(DeliveryState::Pending, now).unset("lease"),
        Effect::Finish(finish) => update.end(finish.final_state(), now),
        Effect::Reschedule { due_at, failure, put_off } => {
            let update = update.enter(DeliveryState::Pending, now).passed();
            update.put_off(*due_at, put_off).charge("attempts", failure.as_ref())
        }
        Effect::RescheduleHook { due_at, put_off } => update.put_off(*due_at, put_off),
        Effect::Recover { crash } => {
            let update =
                update.enter(DeliveryState::Pending, now).unset("lease").set("suspect", true);
            update.charge("crashes", crash.as_ref())
        }
        Effect::Suspect { again } => {
            update.set("suspect", true).with("$max", "crashes", i32::from(*again))
        }
        Effect::Requeue { keyed, keeps_delay: false } => {
            update.reopen(*keyed, now).due(now).unset("lease")
        }
        Effect::Requeue { keyed, keeps_delay: true } => {
            update.reopen(*keyed, now).add("requeues").unset("lease")
        }
        Effect::RunNow => update.due(now),
        Effect::Rerun { keyed, replayed } => {
            update.reopen(*keyed, now).due(now).set("replayed", documents::replayed(*replayed))
        }
        Effect::Refile { event_type, pattern: Some(pattern) } => {
            update.set("type", pattern).set("eventType", event_type).unset("fresh")
        }
        Effect::Refile { event_type, pattern: None } => {
            update.set("type", event_type).unset("eventType").unset("fresh")
        }
        Effect::Park => update.set("lane", "parked"),
        Effect::Unpark => update.set("lane", "ready"),
        Effect::MoveToTenantLane => update.set("lane", "tenant").with("$max", "tenant", ""),
        Effect::ReplaceFailures { failures, answer } => {
            let update =
                update.set("failures", Vec::from_iter(failures.iter().map(failure_document)));
            answer
                .iter()
                .fold(update, |update, it| update.set("putOff.answer", failure_document(it)))
        }
        Effect::Touch => update.add("touches"),
    }
}

/// An update document. It is never a pipeline, in which text that starts with `$` would be run.
struct UpdateDocument(Document);

impl UpdateDocument {
    fn with(mut self, operator: &str, field: &str, value: impl Into<Bson>) -> Self {
        match self.0.get_document_mut(operator) {
            Ok(fields) => fields.insert(field, value),
            Err(_) => self.0.insert(operator, doc! { field: value.into() }),
        };
        self
    }

    fn set(self, field: &str, value: impl Into<Bson>) -> Self {
        self.with("$set", field, value)
    }

    fn unset(self, field: &str) -> Self {
        self.with("$unset", field, "")
    }

    fn add(self, counter: &str) -> Self {
        self.with("$inc", counter, 1)
    }

    fn enter(self, state: DeliveryState, now: Timestamp) -> Self {
        let update = self.set("state", state.as_str()).unset("fresh");
        match state {
            DeliveryState::Pending => update.set("lane", "ready"),
            DeliveryState::Running | DeliveryState::Held => update.unset("lane"),
            DeliveryState::Completed | DeliveryState::Cancelled | DeliveryState::Dead => {
                update.unset("lane").unset("open").set("finishedAt", now)
            }
        }
    }

    fn end(self, final_state: &FinalState, now: Timestamp) -> Self {
        let update = self.enter(final_state.state(), now);
        let update = match final_state.awaits_hook() {
            true => update.put_off(now, &PutOff::new(PutOffCause::Hook, now)),
            false => update.unset("putOff"),
        };
        match final_state {
            FinalState::Complete => update.passed().add("attempts"),
            FinalState::Fail { failure, .. } => update.passed().add("attempts").record(failure),
            FinalState::Crash { failure, .. } => {
                update.unset("lease").add("crashes").record(failure)
            }
            FinalState::HookDone(_) => update,
            FinalState::Bury(failure) => update.unset("lease").record(failure),
            FinalState::Cancel => update.unset("lease"),
        }
    }

    /// Pending, with fresh attempts.
    fn reopen(self, keyed: bool, now: Timestamp) -> Self {
        let update = if keyed { self.set("open", true) } else { self };
        update
            .enter(DeliveryState::Pending, now)
            .unset("finishedAt")
            .set("attempts", 0)
            .unset("crashes")
            .unset("putOff")
    }

    fn put_off(self, due_at: Timestamp, put_off: &PutOff) -> Self {
        self.set("dueAt", due_at).set("putOff", documents::put_off(put_off))
    }

    /// Makes the row due now. It increments `requeues`, which is the field that workers' change
    /// streams watch.
    fn due(self, now: Timestamp) -> Self {
        self.set("dueAt", now).add("requeues")
    }

    /// Clears the suspect flag and the crash count. The handler has returned, so this row does not
    /// crash its process.
    fn passed(self) -> Self {
        self.set("suspect", false).unset("crashes")
    }

    fn record(mut self, failure: &Failure) -> Self {
        self.0.insert("$push", push_failure(failure));
        self
    }

    fn charge(self, counter: &str, failure: Option<&Failure>) -> Self {
        match failure {
            Some(failure) => self.add(counter).record(failure),
            None => self,
        }
    }
}
