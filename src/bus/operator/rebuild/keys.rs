//! Finds and repairs keys whose counter was lost, or restored to an earlier value.
//!
//! Events that were published after the damage reuse the sequence numbers of earlier events. Their
//! publish times are still right, so a key's events are renumbered in the order of those times.

use std::collections::{BTreeSet, HashMap};

use futures::FutureExt;

use super::{Mode, Operator};
use crate::bus::lanes::Lanes;
use crate::common::session::{Conn, Session};
use crate::store::{EventQuery, Route, StoredEvent};
use crate::{RelayBus, Result, limits};

const PAGE_EVENTS: usize = 500;

impl<S: Send + 'static> Operator<S> {
    /// Counts the keys that are damaged.
    pub(super) async fn compare_keys(&self, mode: Mode) -> Result<u64> {
        let mut from = Some((String::new(), 0));
        let mut latest_damaged = None;
        let mut count = 0;
        while let Some(start) = from {
            let page = self.query(start, |bus, conn, start| damaged_keys(bus, conn, start).boxed());
            let (damaged, next) = page.await?;
            from = next;
            for key in damaged {
                // A key with many events can appear on several pages, and must be counted only
                // once.
                if latest_damaged.replace(key.clone()).as_ref() == Some(&key) {
                    continue;
                }
                count += 1;
                while mode == Mode::Rebuild && !self.reorder(&key).await? {}
            }
        }
        Ok(count)
    }

    /// Raises a key's counter, and renumbers a page of its events. Says whether the key is in order now.
    async fn reorder(&self, key: &str) -> Result<bool> {
        let (key, route) = (key.to_owned(), Route::of_key(key));
        self.call(|bus, mut session| async move {
            let page = (&bus, &key);
            let renumbered =
                session.transact(&page, |(bus, key), it| renumber(bus, it, key).boxed());
            let renumbered = renumbered.await?;
            // Renumbering may have given the key another head, which may be parked. Only the same
            // session is sure to see that on every shard.
            for subscriber in BTreeSet::from_iter(renumbered.iter().flat_map(|it| &it.subscribers))
            {
                Lanes::of(&bus, subscriber).unpark_heads(&mut session.conn()?, &[&route]).await?;
            }
            Ok(renumbered.len() < PAGE_EVENTS)
        })
        .await
    }
}

/// The damaged keys on one page, and where the next begins. Pages overlap by an event, so that
/// every two neighbours are compared.
async fn damaged_keys<S: Send + 'static>(
    bus: &RelayBus<S>,
    conn: &mut Conn<'_, S>,
    (key, sequence): &(String, i64),
) -> Result<(BTreeSet<String>, Option<(String, i64)>)> {
    let events = bus.store().keyed_events(conn, (key, *sequence), PAGE_EVENTS).await?;
    let by_key = Vec::from_iter(events.chunk_by(|a, b| a.key == b.key));
    let keys = Vec::from_iter(by_key.iter().filter_map(|events| events[0].key.as_deref()));
    // The counters are read after the events, so that a concurrent publish cannot make a
    // healthy counter seem to lag behind them.
    let counters = bus.store().counters_of(conn, &keys).await?;
    let counters: HashMap<_, _> = counters.iter().map(|it| (&*it.key, it.sequence)).collect();
    let is_damaged = |key: &str, events: &[StoredEvent]| {
        let is_misplaced =
            |pair: &[StoredEvent]| pair[0].sequence == pair[1].sequence || pair[0].at > pair[1].at;
        counters.get(key) < events.last().map(|last| &last.sequence)
            || events.windows(2).any(is_misplaced)
    };
    let damaged = keys.iter().zip(&by_key).filter(|(key, events)| is_damaged(key, events));
    let damaged = damaged.map(|(key, _)| key.to_string()).collect();

    let next = events.get(PAGE_EVENTS - 1).and_then(|last| {
        let has_moved = (last.key.as_ref()?, last.sequence) != (key, *sequence);
        Some((last.key.clone()?, last.sequence + i64::from(!has_moved)))
    });
    Ok((damaged, next))
}

/// Renumbers the latest of the misnumbered events first. That frees the numbers that the
/// earlier events need, and the next call computes the same numbers for the remaining events.
async fn renumber<S: Send + 'static>(
    bus: &RelayBus<S>,
    session: &mut Session<S>,
    key: &str,
) -> Result<Vec<StoredEvent>> {
    let (store, conn) = (bus.store(), &mut session.conn()?);
    let all = EventQuery { key: Some(key.into()), ..EventQuery::latest(limits::COUNT as usize) };
    let mut events = store.search(conn, &all).await?;
    events.sort_by_key(|event| (event.at, event.sequence));
    let Some(latest_at) = events.last().map(|event| event.at) else { return Ok(Vec::new()) };
    let mut highest = 0;
    let mut misnumbered = Vec::new();
    for event in events {
        highest = event.sequence.max(highest + 1);
        if event.sequence != highest {
            misnumbered.push(StoredEvent { sequence: highest, ..event });
        }
    }
    let counted = store.counters_of(conn, &[key]).await?.pop().map_or(0, |it| it.sequence);
    store.advance_keys(conn, &[(key, (highest - counted).max(0))], latest_at).await?;
    // A publisher that has taken a number since this transaction began must conflict with it.
    store.touch_key(conn, key).await?;
    let page = misnumbered.split_off(misnumbered.len().saturating_sub(PAGE_EVENTS));
    store.renumber(conn, &page).await.map(|()| page)
}
