//! Judges each change of a delivery: "Ordered", "Effectively once", "Fenced" and "Nothing is lost or stranded".

use std::collections::{HashMap, HashSet};

use relaybus::DeliveryState::{Cancelled, Completed, Dead, Held, Pending, Running};
use relaybus::testing::simulation::{DeliverySeen, Write};

use super::picture::{Delivery, Picture};
use super::{CLOCK_ERROR, Commit, Verdict, ensure};
use crate::history::{Deed, Role, millis_at, millis_of};

/// A delivery, by its event and its service.
type Name<'n> = (&'n str, usize);

struct Judge<'j> {
    picture: &'j Picture,
    commit: &'j Commit<'j>,
    /// The deliveries that transactional handlers have had in this commit, each with its place among those.
    handled: HashMap<Name<'j>, usize>,
    hooked: HashSet<Name<'j>>,
    completed: HashSet<Name<'j>>,
}

pub(super) fn see_commit(picture: &Picture, commit: &Commit<'_>) -> Verdict {
    let mut judge = Judge {
        picture,
        commit,
        handled: HashMap::new(),
        hooked: HashSet::new(),
        completed: HashSet::new(),
    };
    let mut changes = Vec::new();
    for write in commit.writes {
        match write {
            Write::Delivery(id, after) => {
                let name = picture.split(id);
                let Some(before) = picture.delivery(name.0, name.1) else { continue };
                if before.view.state != Completed
                    && after.as_ref().is_some_and(|it| it.state == Completed)
                {
                    judge.completed.insert(name);
                }
                changes.push((name, before, after));
            }
            Write::Event(id, None) => judge.see_purged_event(id)?,
            _ => {}
        }
    }
    judge.see_deeds()?;
    for (name, before, after) in changes {
        match after {
            Some(after) => judge.see_change(name, before, after)?,
            None => judge.see_purge(name, before)?,
        }
    }
    ensure!(
        judge.hooked.is_empty(),
        "Effectively once",
        "a hook has committed in vain for `{}`",
        judge.hooked.iter().min().unwrap().0
    );
    Ok(())
}

impl<'j> Judge<'j> {
    fn see_deeds(&mut self) -> Verdict {
        for deed in self.commit.deeds() {
            match deed {
                Deed::Handled { service, events } => {
                    for event in events {
                        let name = (event.as_str(), *service);
                        let is_first = self.handled.insert(name, self.handled.len()).is_none();
                        ensure!(
                            is_first,
                            "Effectively once",
                            "one commit has two effects of `{event}`"
                        );
                        ensure!(
                            self.completed.contains(&name),
                            "Effectively once",
                            "an effect of `{event}` has committed without its completion"
                        );
                    }
                }
                Deed::Hooked { service, event } => {
                    ensure!(
                        self.hooked.insert((event, *service)),
                        "Effectively once",
                        "one commit has two hooks of `{event}`"
                    );
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn see_change(&mut self, name: Name<'j>, before: &Delivery, after: &DeliverySeen) -> Verdict {
        let Self { picture, commit, .. } = *self;
        let (id, service) = name;
        let (from, to) = (before.view.state, after.state);
        let is_operator = commit.who.0 == Role::Operator;
        if let Some(lease) = picture.lease_of(picture.events[id].route(id), before)
            && after.lease.is_none_or(|(token, _)| token != lease.token)
        {
            let may_end = lease.holder == commit.who || lease.until <= commit.at + CLOCK_ERROR;
            ensure!(
                may_end,
                "Fenced",
                "{} has ended the live lease of {} on `{id}`",
                commit.who,
                lease.holder
            );
        }
        if before.view.awaits_hook && !after.awaits_hook && !is_operator {
            ensure!(
                self.hooked.remove(&name),
                "Effectively once",
                "`{id}` went on without its hook"
            );
        }
        let terms = &picture.mix.services[service];
        if !is_operator && matches!(to, Held | Dead) {
            let holds_key = terms.holds_key && picture.events[id].view.key.is_some();
            ensure!(
                (to == Held) == (holds_key || after.awaits_hook),
                "Ordered",
                "the dead letter `{id}` is {to}"
            );
            ensure!(
                from == Held || after.awaits_hook == terms.has_hook,
                "Effectively once",
                "`{id}` has lost its hook"
            );
        }
        ensure!(
            to != Pending || after.attempts < terms.attempts,
            "Bounded",
            "`{id}` is tried too often"
        );
        let withdraws = |it: &Deed| {
            matches!(
                it,
                Deed::Cancelled { .. } | Deed::SetTimer { .. } | Deed::CancelledTimer { .. }
            )
        };
        let is_allowed = match (from, to) {
            (Pending | Running, Completed) => return self.see_completion(name, before),
            (Pending | Running, _) if after.attempts > before.view.attempts => {
                return self.see_charge(name, before);
            }
            _ if from == to => true,
            (Pending, Running) | (Running, Pending) => true,
            (Running, Held | Dead)
                if after.failure.as_deref() == Some("crash") && before.view.is_suspect =>
            {
                true
            }
            (Held, Dead) if before.view.awaits_hook => true,
            (Pending | Dead, Cancelled) if commit.deeds().any(withdraws) => true,
            (Completed | Cancelled | Dead | Held, Pending) | (_, Cancelled | Dead) => is_operator,
            _ => false,
        };
        ensure!(
            is_allowed,
            "Nothing is lost or stranded",
            "{} has taken `{id}` of {} from {from} to {to}",
            commit.who,
            picture.mix.services[service].id
        );
        Ok(())
    }

    fn see_completion(&self, name: Name<'j>, before: &Delivery) -> Verdict {
        let Self { picture, commit, .. } = *self;
        let (id, service) = name;
        let lease = picture.lease_over(id, service, commit.who);
        ensure!(lease.is_some(), "Fenced", "{} has completed `{id}` without a lease", commit.who);
        let lease = lease.unwrap();
        if picture.mix.services[service].kind.is_transactional() {
            ensure!(
                self.handled.contains_key(&name),
                "Effectively once",
                "`{id}` was completed without its effect"
            );
        }
        ensure!(
            before.succeeded_under.contains(&lease.token),
            "Nothing is lost or stranded",
            "`{id}` was completed, and not handled"
        );
        // The delivery before it is judged in the same way.
        let is_in_the_way =
            |(_, it): &(&str, &Delivery)| it.reopened.is_none_or(|at| at < lease.first_commit);
        if let Some((earlier, _)) = picture.up_to(id, service).skip(1).find(is_in_the_way) {
            let is_first = self.completed.contains(&(earlier, service))
                && self.handled.get(&(earlier, service)) <= self.handled.get(&name);
            ensure!(is_first, "Ordered", "`{id}` was completed before `{earlier}`");
        }
        Ok(())
    }

    fn see_charge(&self, (id, service): Name<'j>, before: &Delivery) -> Verdict {
        let Self { picture, commit, .. } = *self;
        let lease = picture.lease_over(id, service, commit.who);
        ensure!(lease.is_some(), "Fenced", "{} has charged `{id}` without a lease", commit.who);
        // A transaction can also fail after its handler has returned.
        let is_transactional = picture.mix.services[service].kind.is_transactional();
        let under = lease.unwrap().token;
        let was_tried = before.failed_under.contains(&under)
            || is_transactional && before.succeeded_under.contains(&under);
        ensure!(
            was_tried,
            "Nothing is lost or stranded",
            "`{id}` was charged an attempt in which it did not fail"
        );
        Ok(())
    }

    fn see_purge(&self, (id, _): Name<'j>, before: &Delivery) -> Verdict {
        let DeliverySeen { state, finished_at, .. } = before.view;
        ensure!(
            matches!(state, Completed | Cancelled),
            "Nothing is lost or stranded",
            "`{id}` was purged while {state}"
        );
        let kept_until = millis_at(finished_at.unwrap()) + millis_of(self.picture.mix.retention);
        ensure!(
            kept_until <= self.commit.at + CLOCK_ERROR,
            "Nothing is lost or stranded",
            "`{id}` was purged before {kept_until}"
        );
        Ok(())
    }

    fn see_purged_event(&self, id: &str) -> Verdict {
        let deleted = |it: &&Write| matches!(it, Write::Delivery(row, None) if row.starts_with(id));
        let deliveries = self.picture.events[id].deliveries.iter().flatten().count();
        let is_whole = self.commit.writes.iter().filter(deleted).count() == deliveries;
        ensure!(
            is_whole,
            "Nothing is lost or stranded",
            "`{id}` was purged without its deliveries"
        );
        Ok(())
    }
}
