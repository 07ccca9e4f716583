//! Rewrites all stored contents, so that they are sealed with the current key.
//!
//! Each page is read and written in one transaction. So it conflicts with a concurrent erasure, and
//! cannot restore erased data.

use std::time::Duration;

use futures::FutureExt;

use super::events::rows_by_event;
use super::{Operator, Query};
use crate::common::clock::Timestamp;
use crate::common::session::Conn;
use crate::store::{Change, Effect, Guard, PAYLOADS_AT_ONCE, TimerQuery};
use crate::{Error, RelayBus, Result};

/// What [`Operator::reseal`] has written.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Resealed {
    /// The events, each with the failure texts of its deliveries.
    pub events: u64,
    /// The timers.
    pub timers: u64,
    /// The schedules.
    pub schedules: u64,
}

impl<S: Send + 'static> Operator<S> {
    /// Seals every event, failure text, timer and schedule with the current key, including those
    /// that are stored in clear. If sealing has been turned off for the store, it writes them all
    /// in clear instead. Mail is not changed.
    ///
    /// Run it once every process seals with the new key. After it has returned, the bus needs no
    /// earlier key. It can run while workers do, and can be interrupted and run again.
    pub async fn reseal(&self) -> Result<Resealed> {
        if self.bus.sealer().cipher().is_none() {
            let problem = "this process has no sealing key; give it the store's keys";
            return Err(Error::invalid("request", problem));
        }
        self.bus.subscriptions().await?;
        self.bus.sealer().sealing_cipher()?;
        // A transaction that is still open may have written an event in clear, or with the old key.
        if !self.await_transactions(Duration::ZERO).await? {
            let problem =
                "it has waited ten minutes for an old transaction; end that, and run it again";
            return Err(Error::invalid("request", problem));
        }

        // Timers and schedules are resealed before events, since a timer can become an event
        // meanwhile.
        let timers =
            self.reseal_all(|bus, conn, after| reseal_timers(bus, conn, after).boxed()).await?;
        let schedules = self
            .reseal_all(|bus, conn, after: &String| reseal_schedules(bus, conn, after).boxed())
            .await?;
        let events = self
            .reseal_all(|bus, conn, after: &String| reseal_events(bus, conn, after).boxed())
            .await?;
        self.bus.retry((), |bus, ()| bus.store().renew_key_check()).await?;
        Ok(Resealed { events, timers, schedules })
    }

    /// Reseals page after page from the default cursor on, and counts the items.
    async fn reseal_all<C: Default + Send + Sync + 'static>(
        &self,
        page: Query<S, C, Page<C>>,
    ) -> Result<u64> {
        let (mut total, mut after) = (0, C::default());
        while let Some((count, last)) = self.atomically(after, page).await? {
            (total, after) = (total + count, last);
        }
        Ok(total)
    }
}

/// The number of items that a page has resealed, and the cursor for the next page. It is `None`
/// after the last page.
type Page<C> = Option<(u64, C)>;

async fn reseal_timers<S: Send + 'static>(
    bus: &RelayBus<S>,
    conn: &mut Conn<'_, S>,
    after: &Option<(Timestamp, String)>,
) -> Result<Page<Option<(Timestamp, String)>>> {
    let after = after.clone();
    let query = TimerQuery { keys: None, after, due_by: Timestamp::NEVER, limit: PAYLOADS_AT_ONCE };
    let timers = bus.store().timers(conn, &query).await?;
    for (timer, mut event) in
        bus.store().full_timers(conn, &Vec::from_iter(timers.iter().map(|it| &it.id))).await?
    {
        bus.sealer().open_template(&mut event).await?;
        bus.store().put_timer(conn, &timer, &event).await?;
    }
    Ok(timers.last().map(|last| (timers.len() as u64, Some(last.place()))))
}

async fn reseal_schedules<S: Send + 'static>(
    bus: &RelayBus<S>,
    conn: &mut Conn<'_, S>,
    after: &str,
) -> Result<Page<String>> {
    let mut schedules = bus.store().schedules(conn, None, after, PAYLOADS_AT_ONCE).await?;
    for schedule in &mut schedules {
        bus.sealer().open_template(&mut schedule.terms.event).await?;
        bus.store().put_schedule(conn, schedule).await?;
    }
    Ok(schedules.last().map(|last| (schedules.len() as u64, last.terms.name.clone())))
}

async fn reseal_events<S: Send + 'static>(
    bus: &RelayBus<S>,
    conn: &mut Conn<'_, S>,
    after: &str,
) -> Result<Page<String>> {
    let store = bus.store();
    let mut ids = store.event_ids(conn, after, PAYLOADS_AT_ONCE).await?;
    let mut events = store.events(conn, &Vec::from_iter(ids.iter().map(String::as_str))).await?;
    events.retain(|event| !event.is_erased());
    for event in &mut events {
        let id = event.id.clone();
        let unopened = |why: &str| {
            let remedy = "mend it or erase its key, and run this again";
            Error::extension(
                "codec",
                format!("the event {id:?} stays as it is, since {why}; {remedy}"),
            )
        };
        if event.unreadable.is_some() {
            return Err(unopened("it is malformed"));
        }
        bus.sealer().open_event(event).await.map_err(|it| unopened(&it.why))?;
    }
    store.store_contents(conn, &events).await?;
    let mut changes = Vec::new();
    for mut row in rows_by_event(bus, conn, &events).await?.into_values().flatten() {
        bus.sealer().open_failures(&mut row).await?;
        let (failures, answer) = (row.failures, row.put_off.and_then(|it| it.answer));
        if row.unreadable.is_none() && (answer.is_some() || !failures.is_empty()) {
            let effect = Effect::ReplaceFailures { failures, answer };
            changes.push(Change { targets: vec![row.target], guard: Guard::In(row.state), effect });
        }
    }
    bus.apply(conn, &changes).await?;
    Ok(ids.pop().map(|last| (events.len() as u64, last)))
}
