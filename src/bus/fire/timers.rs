//! Fires the timers of a page's keys.
//!
//! A due timer is *blocked* while an event that has not been handled yet might still cancel it.
//! That is either an unfinished delivery of its key to the subscriber that set the timer, or a
//! document of its key in the intake. The key's later timers wait behind it. These conditions are
//! read in the transaction that fires the timer. Whoever publishes on the key meanwhile conflicts
//! with that transaction at the key's counter, so no event slips in between.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::page::{DuePage, Fired, PageBudget};
use crate::bus::publish::Firing;
use crate::common::clock::Timestamp;
use crate::common::session::Conn;
use crate::store::{Route, StoredTimer, TimerId, TimerQuery, UpTo};
use crate::{Error, RelayBus, Result, Tx};

pub(super) async fn fire_page<S: Send + 'static>(
    tx: &mut Tx<S>,
    page: &DuePage,
    budget: &mut PageBudget,
    now: Timestamp,
) -> Result<Fired> {
    let (bus, conn) = (tx.bus(), &mut tx.session.conn()?);
    let keys = page.keys();
    let limit = keys.len() + page.most_events;
    let query = TimerQuery { keys: Some(&keys), after: None, due_by: now, limit };
    let due = bus.store().timers(conn, &query).await?;
    let of_keys = Vec::from_iter(due.chunk_by(|a, b| a.id.key == b.id.key));
    let unfinished =
        unfinished_keys(&bus, conn, of_keys.iter().map(|timers| &timers[0]).collect()).await?;
    let in_intake = intake_since(&bus, conn, &keys).await?;

    let mut fired = Fired { is_cut_short: due.len() >= limit, ..Fired::default() };
    let mut chosen = Vec::new();
    for timers in of_keys {
        let key = &timers[0].id.key;
        let may_fire = |(position, timer): &(usize, &StoredTimer)| {
            // A timer that a handler set can fire only as the first of its key. Otherwise it must
            // wait until the events of the earlier timers have been handled.
            let is_next =
                if *position == 0 { !unfinished.contains(key) } else { timer.set_by.is_none() };
            is_next
                && !waits_for_intake(
                    timer.due_at,
                    timer.set_by.is_some(),
                    in_intake.get(key).copied(),
                )
        };
        let ready = timers.iter().enumerate().take_while(may_fire).map(|(_, timer)| timer);
        let before = chosen.len();
        chosen.extend(
            ready.take_while(|it| budget.take(&it.event_type, it.bytes)).map(|it| it.id.clone()),
        );
        if chosen.len() == before && budget.is_full() {
            break;
        }
        fired.examined.insert(Route::of_key(key));
    }
    let ids = fire_timers(tx, &chosen).await?;
    fired.events = ids.len();
    fired.served = ids.iter().map(|id| Route::of_key(&id.key)).collect();
    Ok(fired)
}

/// Whether a timer must wait for its key's documents in the intake, of which the first was inserted at `since`.
/// A handler's timer waits for all of them, as it does for the key's deliveries.
pub(in crate::bus) fn waits_for_intake(
    due_at: Timestamp,
    is_handlers: bool,
    since: Option<Timestamp>,
) -> bool {
    since.is_some_and(|since| is_handlers || since < due_at)
}

/// For each of these keys, the time of its first document in the intake that waits or holds the key
/// back. Keys without such a document are left out.
pub(in crate::bus) async fn intake_since<S: Send + 'static>(
    bus: &RelayBus<S>,
    conn: &mut Conn<'_, S>,
    keys: &[&str],
) -> Result<HashMap<String, Timestamp>> {
    let mut firsts = bus.store().first_arrivals(conn, keys).await?;
    let with_documents = Vec::from_iter(firsts.iter().map(|(key, _)| key.as_str()));
    if !with_documents.is_empty() {
        let holding = bus.store().holding(conn, &with_documents).await?;
        firsts.extend(
            holding.into_iter().filter_map(|it| Some((it.key?, Some(it.at.unwrap_or_default())))),
        );
    }
    let mut since = HashMap::<String, Timestamp>::new();
    for (key, at) in firsts.into_iter().filter_map(|(key, at)| Some((key, at?))) {
        since.entry(key).and_modify(|known| *known = at.min(*known)).or_insert(at);
    }
    Ok(since)
}

/// The keys of the timers whose setting subscriber (`set_by`) has an unfinished delivery of that
/// key.
async fn unfinished_keys<S: Send + 'static>(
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
    let mut unfinished = HashSet::new();
    for (subscriber, routes) in by_subscriber {
        let keys = Vec::from_iter(routes.iter().map(UpTo::end));
        let heads = bus.store().heads(conn, subscriber, &keys).await?;
        unfinished.extend(heads.iter().filter_map(|head| head.route().key()).map(String::from));
    }
    Ok(unfinished)
}

/// Turns those of the timers that exist into events, in this order, and gives their ids.
pub(in crate::bus) async fn fire_timers<'i, S: Send + 'static>(
    tx: &mut Tx<S>,
    ids: &'i [TimerId],
) -> Result<Vec<&'i TimerId>> {
    if ids.is_empty() {
        return Ok(Vec::new());
    }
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
    tx.fire(&Vec::from_iter(firings)).await.map(|()| present)
}
