//! Judges "Isolated" and "Nothing is lost or stranded": while no fault comes, no work that could run may stall.
//!
//! Work is sorted into lines: each subscriber's, or each of its tenants' if it is fair, each key's timers and
//! intake, each schedule, and the mail. A line that has work must get somewhere within the time that the docs state.

use std::collections::{BTreeMap, BTreeSet};

use relaybus::DeliveryState;
use relaybus::mail::JobState;

use super::firing::Firing;
use super::{Judges, Verdict, ensure};
use crate::history::{Millis, millis_at, millis_of};

/// The longest pause after failed steps, and the waits for a locked row on top of that.
const BACKOFF: Millis = 5000 + 3000 + 2000;
/// The longest wait for a probe of a downstream or a provider that was away.
const PROBE_WAIT: Millis = 30_000;
/// The same for a provider that has lost its answers.
const DOUBT_WAIT: Millis = 300_000;
/// Nobody waits for a hook that is put off for longer. An operator requeues its dead letter instead.
const HOOK_WAIT: Millis = 10_000;

#[derive(Default)]
pub struct Progress {
    /// Since when each line has had work at every look.
    busy_since: BTreeMap<String, Millis>,
    /// Until when there was a reason to wait that the docs allow for.
    excused_until: Millis,
}

/// The work of one line.
struct Line {
    name: String,
    /// One piece of its work.
    example: String,
    /// When the first of its work is due.
    due: Millis,
    /// When it last got anywhere, or could next be expected to.
    moved_at: Millis,
}

impl Progress {
    pub fn excuse(&mut self, now: Millis) {
        self.excused_until = now;
    }

    /// Says whether there is work left that needs no operator.
    pub fn look(&mut self, judges: &Judges, now: Millis) -> Result<bool, super::Violation> {
        let lines = lines(judges, now);
        self.busy_since.retain(|name, _| lines.iter().any(|it| it.name == *name && it.due <= now));
        lines
            .iter()
            .filter(|it| it.due <= now)
            .try_for_each(|line| self.judge(judges, line, now))?;
        Ok(!lines.is_empty() || !judges.firing.intake.documents.is_empty())
    }

    fn judge(&mut self, judges: &Judges, line: &Line, now: Millis) -> Verdict {
        let mix = &judges.picture.mix;
        let limit = if mix.is_gentle {
            2 * millis_of(mix.poll) + 1000
        } else {
            2 * millis_of(mix.lease) + BACKOFF
        };
        let busy_since = *self.busy_since.entry(line.name.clone()).or_insert(now);
        let since = busy_since.max(line.moved_at).max(self.excused_until);
        let Line { name, example, .. } = line;
        ensure!(
            now - since <= limit,
            "Nothing is lost or stranded",
            "{name} has stalled since {since}, with `{example}`"
        );
        Ok(())
    }
}

fn lines(judges: &Judges, now: Millis) -> Vec<Line> {
    let Judges { picture, firing, erasures, mails, .. } = judges;
    let probed_by = picture.last_outage.map_or(0, |at| at + PROBE_WAIT);
    let mut lines = BTreeMap::<String, Line>::new();
    let mut add = |name: String, example: &dyn Fn() -> String, due, moved_at| {
        if lines.get(&name).is_none_or(|known| due < known.due) {
            lines.insert(name.clone(), Line { name, example: example(), due, moved_at });
        }
    };
    for (position, service) in picture.mix.services.iter().enumerate() {
        let progress = &picture.progress[position];
        let latest = progress.values().copied().max().unwrap_or(0);
        // Under a limit, each worker may give every other tenant a start first.
        let turns = picture.mix.tenants as Millis * picture.mix.workers as Millis;
        let round = service.rate.map_or(0, |rate| turns * 1100 / Millis::from(rate));
        for (id, event, delivery) in picture.heads(position) {
            let due = millis_at(delivery.view.due_at);
            if delivery.view.state == DeliveryState::Held
                && !(delivery.view.awaits_hook && due < now + HOOK_WAIT)
            {
                continue;
            }
            let tenant = &event.view.tenant;
            let (name, moved_at) = match service.is_fair {
                true => (
                    format!("{} for {tenant:?}", service.id),
                    progress.get(tenant).copied().unwrap_or(0) + round,
                ),
                false => (service.id.into(), latest),
            };
            add(name, &|| id.into(), due, moved_at.max(probed_by));
        }
    }
    let mail_moved_at =
        mails.progress.max(probed_by).max(mails.last_fault.map_or(0, |at| at + DOUBT_WAIT));
    for job in mails.jobs().filter(|it| matches!(it.state(), JobState::Queued | JobState::Sending))
    {
        add("mail".into(), &|| job.id.to_string(), millis_at(job.progress.due_at), mail_moved_at);
    }
    let Firing { intake, ticks, .. } = firing;
    let adopted_at =
        |key: Option<&String>| intake.moved_at.get(&key.cloned()).copied().unwrap_or(0);
    for ((key, name), timer) in firing
        .timers
        .iter()
        .filter(|((key, _), it)| !it.may_be_gone && !erasures.concern(key, it.set_at))
    {
        // A key's timers fire in order, so any of them may be what waits for its subscriber.
        let of_key = firing.timers.iter().filter(|((other, _), _)| other == key);
        let mut services = of_key.filter_map(|(_, it)| it.service);
        if !services.any(|it| picture.unfinished[it].contains_key(key)) && !intake.holds(key) {
            let example = || format!("(\"{key}\", \"{name}\")");
            let moved_at =
                firing.fired_at.get(key).copied().unwrap_or(0).max(adopted_at(Some(key)));
            add(format!("the timers of {key}"), &example, timer.due, moved_at);
        }
    }
    let held = BTreeSet::from_iter(
        intake.documents.values().filter(|it| it.is_set_aside).filter_map(|it| it.key.as_ref()),
    );
    for it in intake.documents.values() {
        if !it.is_set_aside && !it.key.as_ref().is_some_and(|key| held.contains(key)) {
            let example = || format!("label\": {}", it.label);
            add(format!("the intake of {:?}", it.key), &example, 0, adopted_at(it.key.as_ref()));
        }
    }
    for (name, it) in &ticks.schedules {
        let due = it.done_until + millis_of(picture.mix.tick_interval);
        add(format!("the schedule {name}"), &|| format!("schedule {name}"), due, it.moved_at);
    }
    lines.into_values().collect()
}
