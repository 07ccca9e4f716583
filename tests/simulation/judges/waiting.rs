//! Judges "Waiting shows": what an operator is told must agree with what has been committed.

use std::collections::HashMap;

use relaybus::DeliveryState::{Held, Pending, Running};
use relaybus::mail::{Job, JobState, Outbox};
use relaybus::testing::MemorySession;
use relaybus::testing::simulation::Write;
use relaybus::{Obstacle, ObstacleKind as Kind, Stats};

use super::picture::{Delivery, Picture};
use super::{CLOCK_ERROR, Commit, Judges, Verdict, ensure};
use crate::app::Bus;
use crate::history::{Millis, Role, millis_at, millis_of};

/// So many keys of each service, and so many mails, are asked about in one inspection.
const SAMPLE: usize = 3;

/// The deliveries that a worker has put off, by their event and their service.
#[derive(Default)]
pub(super) struct Waits(HashMap<(String, usize), Wait>);

struct Wait {
    /// When it was first put off. It had been due by then, so no age that is shown may count from later.
    since: Millis,
    /// Whether it cost an attempt the last time.
    is_charged: bool,
}

impl Wait {
    fn kinds(&self) -> &'static [Kind] {
        if self.is_charged { &[Kind::Retrying] } else { &[Kind::Deferred, Kind::Unavailable] }
    }
}

impl Waits {
    pub fn see_commit(&mut self, picture: &Picture, commit: &Commit<'_>) {
        for write in commit.writes {
            let Write::Delivery(id, Some(after)) = write else { continue };
            let (id, service) = picture.split(id);
            let Some(before) = picture.delivery(id, service).map(|it| &it.view) else { continue };
            let is_charged = after.attempts > before.attempts;
            let has_moved = is_charged || after.due_at != before.due_at;
            // What an operator has made due may begin anew, as in a rerun.
            if !matches!(after.state, Pending | Running)
                || has_moved && commit.who.0 != Role::Worker
            {
                if !self.0.is_empty() {
                    self.0.remove(&(id.into(), service));
                }
            } else if has_moved {
                let first = Wait { since: commit.at, is_charged };
                self.0.entry((id.into(), service)).or_insert(first).is_charged = is_charged;
            }
        }
    }
}

/// Whether one of the obstacles has one of these causes, and an age that counts from `since` or earlier.
fn shows<'o>(all: impl IntoIterator<Item = &'o Obstacle>, kinds: &[Kind], since: Millis) -> bool {
    all.into_iter().any(|it| kinds.contains(&it.kind) && millis_at(it.since) <= since + CLOCK_ERROR)
}

impl Judges {
    /// Asks as an operator does. The verdict counts only if the judges had seen every commit, and none came meanwhile.
    pub async fn inspect(
        &self,
        bus: &Bus,
        outbox: Option<&Outbox<MemorySession>>,
        now: Millis,
    ) -> Verdict {
        for (position, service) in self.picture.mix.services.iter().enumerate() {
            // A subscriber that has not registered has nothing to show.
            if self.picture.deliveries_of(position).next().is_some() {
                self.judge_stats(position, &bus.operator().stats(service.id).await.unwrap(), now)?;
                self.inspect_keys(bus, position, now).await?;
            }
        }
        match outbox {
            Some(outbox) => self.inspect_mail(outbox, now).await,
            None => Ok(()),
        }
    }

    /// The wait of a delivery that is put off until after `now`.
    fn wait_of(&self, id: &str, service: usize, it: &Delivery, now: Millis) -> Option<&Wait> {
        let is_waiting = it.view.state == Pending && millis_at(it.view.due_at) > now;
        self.waits.0.get(&(id.into(), service)).filter(|_| is_waiting)
    }

    fn judge_stats(&self, service: usize, stats: &Stats, now: Millis) -> Verdict {
        let name = self.picture.mix.services[service].id;
        for (state, shown) in
            [(Pending, stats.pending), (Running, stats.running), (Held, stats.held)]
        {
            let stored = self.picture.deliveries_of(service).filter(|it| it.1.view.state == state);
            let stored = stored.count() as u64;
            ensure!(
                shown == stored,
                "Waiting shows",
                "{name} shows {shown} {state}, and has {stored}"
            );
        }
        for (id, _, head) in self.picture.heads(service) {
            let Some(wait) = self.wait_of(id, service, head, now) else { continue };
            let lag = stats.oldest_due.map_or(0, millis_of);
            ensure!(
                wait.is_charged || lag + CLOCK_ERROR >= now - wait.since,
                "Waiting shows",
                "{name} shows a lag of {lag}, and `{id}` has been put off since {}",
                wait.since
            );
            // Of an outage only the oldest delivery is looked at, and that may be due again.
            let may_be_over = !wait.is_charged && self.picture.last_outage.is_some();
            ensure!(
                may_be_over || shows(&stats.waits, wait.kinds(), wait.since),
                "Waiting shows",
                "`{id}` has been put off since {}, and {name} shows {:?}",
                wait.since,
                stats.waits
            );
        }
        Ok(())
    }

    async fn inspect_keys(&self, bus: &Bus, service: usize, now: Millis) -> Verdict {
        let name = self.picture.mix.services[service].id;
        let heads = self.picture.heads(service);
        let mut heads = Vec::from_iter(
            heads.filter_map(|(id, event, it)| Some((id, event.view.key.as_ref()?, it))),
        );
        fastrand::shuffle(&mut heads);
        // Most are merely due.
        heads
            .sort_by_key(|(_, _, it)| it.view.state == Pending && millis_at(it.view.due_at) <= now);
        for (id, key, head) in heads.into_iter().take(SAMPLE) {
            let obstacles = bus.operator().why(name, key).await.unwrap().obstacles;
            let mut own = obstacles.iter().filter(|it| it.id == id);
            let is_shown = match (head.view.state, self.wait_of(id, service, head, now)) {
                (_, Some(wait)) => shows(own, wait.kinds(), wait.since),
                (Held, _) => shows(own, &[Kind::Held], now),
                (Running, _) => shows(own, &[Kind::Running, Kind::LeaseExpired], now),
                _ if millis_at(head.view.due_at) > now + CLOCK_ERROR => {
                    shows(own, &[Kind::Delayed], now)
                }
                // A later delivery that still runs may be what is in its way.
                _ => {
                    own.next().is_some()
                        || shows(&obstacles, &[Kind::Running, Kind::LeaseExpired], now)
                }
            };
            ensure!(
                is_shown,
                "Waiting shows",
                "`{id}` is {} and holds {key} of {name}, which shows {obstacles:?}",
                head.view.state
            );
        }
        Ok(())
    }

    async fn inspect_mail(&self, outbox: &Outbox<MemorySession>, now: Millis) -> Verdict {
        let stats = outbox.stats().await.unwrap();
        let count = |state| self.mails.jobs().filter(|it| it.state() == state).count() as u64;
        let shown = (stats.due + stats.delayed + stats.running, stats.delivery_unknown);
        let stored =
            (count(JobState::Queued) + count(JobState::Sending), count(JobState::DeliveryUnknown));
        ensure!(
            shown == stored,
            "Waiting shows",
            "the mail queue shows {shown:?} unfinished and in doubt, and has {stored:?}"
        );
        let is_put_off = |job: &&Job| {
            job.progress.is_waiting()
                && millis_at(job.progress.due_at) > now + CLOCK_ERROR
                && job.failure().is_some()
        };
        for job in self.mails.jobs().filter(is_put_off).take(SAMPLE) {
            let failed_at = millis_at(job.failure().unwrap().at);
            let why = outbox.why(job).await.unwrap();
            let cause = why.iter().find(|it| it.kind != Kind::MailPaused && it.detail.is_some());
            let kinds = Vec::from_iter(cause.map(|it| it.kind));
            ensure!(
                shows(cause, &kinds, failed_at) && shows(&stats.waits, &kinds, failed_at),
                "Waiting shows",
                "`{}` was put off at {failed_at}; it shows {why:?}, and its queue {:?}",
                job.id,
                stats.waits
            );
        }
        Ok(())
    }
}
