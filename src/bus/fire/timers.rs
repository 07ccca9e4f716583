//! Fires the timers that are due, a page at a time.
//!
//! A due timer is *blocked* while the subscriber that set it has an unfinished delivery of its key, and so are
//! the key's later timers. That is read in the transaction that fires. Whoever publishes on the key
//! meanwhile conflicts with it at the key's counter, so no event slips in between.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Mutex;
use std::time::Duration;

use futures::FutureExt;
use tokio::time::Instant;

use super::{BUSY_PAUSE, Firer, PAGE_BYTES, PAGE_EVENTS, Round};
use crate::bus::publish::Firing;
use crate::common::clock::Timestamp;
use crate::common::session::Conn;
use crate::common::task::lock;
use crate::store::{Route, StoredTimer, TimerId, TimerQuery, UpTo};
use crate::worker::Control;
use crate::{Error, RelayBus, Result, Tx};

/// While more than a page of timers are blocked, most laps read only those that came due this recently.
const RECENT: Duration = Duration::from_secs(10);
/// A lap then reads them all once in this time for each, and at least once a minute.
const REST_PER_BLOCKED: Duration = Duration::from_millis(1);
const MAX_REST: Duration = Duration::from_secs(60);

/// A lap that fires one of so many timers is worth repeating at once, as where their events are large.
const READS_PER_FIRING: usize = PAGE_EVENTS / 2;

/// A worker's way through the due timers. Blocked ones cost no writes, and so each lap meets them again.
#[derive(Default)]
pub(super) struct TimerLaps(Mutex<Lap>);

#[derive(Default)]
struct Lap {
    after: Option<(Timestamp, String)>,
    /// How many timers this lap has left unfired, if it began at the first.
    left: Option<usize>,
    fired: usize,
    /// Until when laps begin with the recent timers.
    rests_until: Option<Instant>,
}

impl TimerLaps {
    pub fn start_over(&self) {
        *lock(&self.0) = Lap::default();
    }

    /// Where the next page begins.
    fn place(&self, now: Timestamp) -> Option<(Timestamp, String)> {
        let mut lap = lock(&self.0);
        if lap.after.is_none() {
            let is_resting = lap.rests_until.is_some_and(|until| Instant::now() < until);
            lap.left = (!is_resting).then_some(0);
            return is_resting.then(|| (now - RECENT, String::new()));
        }
        lap.after.clone()
    }

    /// Moves past a page, or ends the lap if that has no `next`. Says whether to go on at once.
    fn advance(&self, next: Option<(Timestamp, String)>, read: usize, fired: usize) -> bool {
        let mut lap = lock(&self.0);
        lap.left = lap.left.map(|left| left + read.saturating_sub(fired));
        lap.fired += fired;
        lap.after = next;
        if lap.after.is_some() {
            return true;
        }
        let fired = std::mem::take(&mut lap.fired);
        let Some(left) = lap.left else { return false };
        let rest = REST_PER_BLOCKED.mul_f64(left as f64).min(MAX_REST);
        let rests = left > PAGE_EVENTS.max(fired * READS_PER_FIRING);
        lap.rests_until = rests.then(|| Instant::now() + rest);
        // For what a page had no room for, or what stood behind a timer that has now fired.
        !rests && fired > 0 && left > 0
    }
}

impl<S: Send + 'static> Firer<S> {
    /// While the intake is behind, only the timers from before its oldest document fire. A later one might
    /// have been cancelled by what waits there.
    pub(super) async fn fire_page(&self, round: &mut Round, control: &Control) -> Result<()> {
        let oldest = round.intake_since;
        let now = self.now().await?.min(oldest.unwrap_or(Timestamp::NEVER));
        let mut session = self.bus.session().await?;
        let conn = &mut session.conn()?;
        let due_by = now + self.timing.poll;
        let query =
            TimerQuery { keys: None, after: self.laps.place(now), due_by, limit: PAGE_EVENTS };
        let mut due = self.bus.store().timers(conn, &query).await?;
        let later = due.split_off(due.partition_point(|timer| timer.due_at <= now));
        later.first().filter(|_| oldest.is_none()).inspect(|timer| round.come_back(timer.due_at));

        let keys = BTreeSet::from_iter(due.iter().map(|timer| timer.id.key.as_str()));
        let ready = ready(&self.bus, conn, &Vec::from_iter(keys), now).await?;
        let mut fired = 0;
        if !ready.is_empty() {
            let Some((token, mut tx)) = self.take_lease(control).await? else {
                round.come_back(self.now().await? + BUSY_PAUSE);
                return Ok(());
            };
            let mut keys = Vec::from_iter(ready.into_iter().map(|id| id.key));
            keys.dedup();
            let result = self.fire_keys(&mut tx, &keys, now).await;
            let ended = self.end_lease(token).await;
            fired = result?;
            ended?;
        }
        round.has_fired |= fired > 0;
        // Mangled timers are missing from a page, so one that is half full may not be the last.
        let next = due.last().filter(|_| later.is_empty() && 2 * due.len() > PAGE_EVENTS);
        if self.laps.advance(next.map(StoredTimer::place), due.len(), fired) {
            round.come_back(now);
        }
        Ok(())
    }

    /// Fires what is ready of these keys, and counts it.
    async fn fire_keys(&self, tx: &mut Tx<S>, keys: &[String], now: Timestamp) -> Result<usize> {
        let deadline = Instant::now() + self.lease_time() / 2;
        let firing = self.in_halves(tx, keys, deadline, |keys, tx| {
            async move {
                let keys = Vec::from_iter(keys.iter().map(String::as_str));
                let ready = ready(&tx.bus(), &mut tx.session.conn()?, &keys, now).await?;
                fire_timers(tx, &ready).await
            }
            .boxed()
        });
        Ok(firing.await?.0)
    }
}

/// Those of the keys' timers that may fire now, by key and in order, for up to a page.
async fn ready<S: Send + 'static>(
    bus: &RelayBus<S>,
    conn: &mut Conn<'_, S>,
    keys: &[&str],
    now: Timestamp,
) -> Result<Vec<TimerId>> {
    if keys.is_empty() {
        return Ok(Vec::new());
    }
    let mut due = Vec::new();
    let mut unread = keys;
    // A key with many timers fills a query, and must not hide the keys after it.
    while !unread.is_empty() && due.len() < 16 * PAGE_EVENTS {
        let limit = unread.len() + PAGE_EVENTS;
        let query = TimerQuery { keys: Some(unread), after: None, due_by: now, limit };
        let mut timers = bus.store().timers(conn, &query).await?;
        let reached = timers.get(limit - 1).map(|timer| timer.id.key.as_str());
        unread = &unread[unread.partition_point(|key| reached.is_none_or(|it| *key <= it))..];
        due.append(&mut timers);
    }
    let of_keys = Vec::from_iter(due.chunk_by(|a, b| a.id.key == b.id.key));
    let blocked =
        blocked_keys(bus, conn, of_keys.iter().map(|timers| &timers[0]).collect()).await?;
    // Only a key's first timer may be a handler's, since it waits for the events of those before it.
    let ready =
        of_keys.iter().filter(|timers| !blocked.contains(&timers[0].id.key)).flat_map(|timers| {
            &timers[..1 + timers[1..].iter().take_while(|timer| timer.set_by.is_none()).count()]
        });
    let mut bytes = 0;
    let fitting = ready.take(PAGE_EVENTS).take_while(|timer| {
        let has_room = bytes < PAGE_BYTES;
        bytes = bytes.saturating_add(timer.bytes);
        has_room
    });
    Ok(fitting.map(|timer| timer.id.clone()).collect())
}

/// The keys of those timers whose subscriber has an unfinished delivery of that key.
async fn blocked_keys<S: Send + 'static>(
    bus: &RelayBus<S>,
    conn: &mut Conn<'_, S>,
    timers: Vec<&StoredTimer>,
) -> Result<HashSet<String>> {
    let mut by_subscriber = BTreeMap::<&str, Vec<Route>>::new();
    for timer in timers {
        if let Some(subscriber) = &timer.set_by {
            by_subscriber.entry(subscriber).or_default().push(Route::of_key(&timer.id.key));
        }
    }
    let mut blocked = HashSet::new();
    for (subscriber, routes) in by_subscriber {
        let keys = Vec::from_iter(routes.iter().map(UpTo::end));
        let heads = bus.store().heads(conn, subscriber, &keys).await?;
        blocked.extend(heads.iter().filter_map(|head| head.route().key()).map(String::from));
    }
    Ok(blocked)
}

/// Turns those of the timers that exist into events, in this order, and counts them.
pub(in crate::bus) async fn fire_timers<S: Send + 'static>(
    tx: &mut Tx<S>,
    ids: &[TimerId],
) -> Result<usize> {
    let bus = tx.bus();
    let conn = &mut tx.session.conn()?;
    let stored = bus.store().full_timers(conn, &Vec::from_iter(ids)).await?;
    let mut stored: HashMap<_, _> = stored.into_iter().map(|it| (it.0.id.clone(), it)).collect();
    let present = Vec::from_iter(ids.iter().filter(|id| stored.contains_key(id)));
    if bus.store().delete_timers(conn, &present).await? < present.len() {
        return Err(Error::Conflict);
    }
    let firings = present.iter().filter_map(|id| stored.remove(id)).map(|(timer, event)| Firing {
        event,
        planned_at: timer.due_at,
        timer: Some(timer.id.name),
    });
    tx.fire(&Vec::from_iter(firings)).await.map(|()| present.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn many_blocked_timers_are_read_seldom_also_while_others_fire() {
        let laps = TimerLaps::default();
        let now = Timestamp(1_000_000);
        assert_eq!(laps.place(now), None);
        assert!(laps.advance(None, 2000, 1000), "the others may be ready now");
        assert_eq!(laps.place(now), None);
        assert!(!laps.advance(None, 2001, 1));
        assert_eq!(laps.place(now), Some((now - RECENT, String::new())));
        tokio::time::advance(2000 * REST_PER_BLOCKED).await;
        assert_eq!(laps.place(now), None);
    }
}
