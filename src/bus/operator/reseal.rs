//! Rewrites all stored contents, so that they are sealed with the current key.
//!
//! Each page is read and written in one transaction. So it conflicts with a concurrent erasure, and
//! cannot restore erased data.

use std::time::Duration;

use futures::FutureExt;

use super::Operator;
use crate::common::clock::Timestamp;
use crate::common::session::Conn;
use crate::common::task::{DATABASE_WAIT, retry_idempotent};
use crate::store::{Change, Effect, Guard, PAYLOADS_AT_ONCE, StoredEvent, TimerQuery};
use crate::{Error, RelayBus, Result, limits};

/// What [`Operator::reseal`] has written.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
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
            return Err(Error::invalid(
                "request",
                "this process has no sealing key; give it the store's keys",
            ));
        }
        self.bus.subscriptions().await?;
        self.bus.sealer().sealing_cipher()?;
        // A transaction that is still open may have written an event in clear, or with the old key.
        if !self.await_transactions(Duration::ZERO).await? {
            return Err(Error::invalid(
                "request",
                "it has waited ten minutes for an old transaction; end that, and run it again",
            ));
        }
        let mut total = Resealed::default();
        // Timers and schedules are resealed before events, since a timer can become an event
        // meanwhile.
        let mut after = None;
        while let Some((count, last)) = self.transact(after, |after, tx| {
            async move { reseal_timers(&tx.bus(), &mut tx.session.conn()?, after.clone()).await }.boxed()
        }).await? {
            (total.timers, after) = (total.timers + count, Some(last));
        }
        let mut after = String::new();
        while let Some((count, last)) = self
            .transact(after, |after, tx| {
                async move { reseal_schedules(&tx.bus(), &mut tx.session.conn()?, after).await }
                    .boxed()
            })
            .await?
        {
            (total.schedules, after) = (total.schedules + count, last);
        }
        let mut after = String::new();
        while let Some((count, last)) = self
            .transact(after, |after, tx| {
                async move { reseal_events(&tx.bus(), &mut tx.session.conn()?, after).await }
                    .boxed()
            })
            .await?
        {
            (total.events, after) = (total.events + count, last);
        }
        let renew = |bus: RelayBus<S>| async move { bus.store().renew_key_check().await };
        retry_idempotent(DATABASE_WAIT, || renew(self.bus.clone())).await.map(|()| total)
    }
}

/// The number of items that a page has resealed, and the cursor for the next page. It is `None`
/// after the last page.
type Page<T> = Result<Option<(u64, T)>>;

async fn reseal_timers<S: Send + 'static>(
    bus: &RelayBus<S>,
    conn: &mut Conn<'_, S>,
    after: Option<(Timestamp, String)>,
) -> Page<(Timestamp, String)> {
    let query = TimerQuery { keys: None, after, due_by: Timestamp::NEVER, limit: PAYLOADS_AT_ONCE };
    let timers = bus.store().timers(conn, &query).await?;
    for (timer, mut event) in
        bus.store().full_timers(conn, &Vec::from_iter(timers.iter().map(|it| &it.id))).await?
    {
        bus.sealer().open_template(&mut event).await?;
        bus.store().put_timer(conn, &timer, &event).await?;
    }
    Ok(timers.last().map(|last| (timers.len() as u64, last.place())))
}

async fn reseal_schedules<S: Send + 'static>(
    bus: &RelayBus<S>,
    conn: &mut Conn<'_, S>,
    after: &str,
) -> Page<String> {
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
) -> Page<String> {
    let store = bus.store();
    let mut ids = store.event_ids(conn, after, PAYLOADS_AT_ONCE).await?;
    let mut events = store.events(conn, &Vec::from_iter(ids.iter().map(String::as_str))).await?;
    events.retain(|event| !event.is_erased());
    for event in &mut events {
        let unopened = |why| {
            Error::extension(
                "codec",
                format!(
                    "the event {:?} stays as it is, since {why}; mend it or erase its key, and run this again",
                    event.id
                ),
            )
        };
        if event.unreadable.is_some() {
            return Err(unopened("it is malformed".into()));
        }
        let mut opened = event.clone();
        bus.sealer().open_event(&mut opened).await.map_err(|it| unopened(it.why))?;
        *event = opened;
    }
    store.store_contents(conn, &events).await?;
    let mut changes = Vec::new();
    for targets in
        Vec::from_iter(events.iter().flat_map(StoredEvent::targets)).chunks(limits::PAGE_ITEMS)
    {
        for mut row in store.full_rows(conn, targets).await? {
            bus.sealer().open_failures(&mut row).await?;
            let (failures, answer) = (row.failures, row.put_off.and_then(|it| it.answer));
            if row.unreadable.is_none() && (answer.is_some() || !failures.is_empty()) {
                let effect = Effect::ReplaceFailures { failures, answer };
                changes.push(Change {
                    targets: vec![row.target],
                    guard: Guard::In(row.state),
                    effect,
                });
            }
        }
    }
    bus.apply(conn, &changes).await?;
    Ok(ids.pop().map(|last| (events.len() as u64, last)))
}
