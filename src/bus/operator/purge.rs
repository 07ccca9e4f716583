//! Deletes finished work.
//!
//! An event and its deliveries are deleted in one transaction, and only when all of the deliveries
//! are finished and past retention. A requeue writes one of those deliveries, so a requeue and a
//! purge of the same event cannot both commit. An event that has to stay gets a later
//! `quiet_since`, so that the following purges do not read it again each time.
//!
//! A purge goes through the event types one by one, since each may have a period of its own.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, SystemTime};

use futures::FutureExt;
use futures::future::BoxFuture;
use mongodb::ClientSession;

use super::{Deliveries, OnProgress, Operator, Query, Retention};
use crate::common::clock::Timestamp;
use crate::common::pattern;
use crate::common::session::Conn;
use crate::store::{DeliveryState, EventPeriods, EventQuery, Row, Store, StoredEvent};
use crate::{Result, limits};

const PAGE_KEYS: usize = 200;
/// A worker's purge stops looking for idle keys after this many pages in which fewer than a tenth
/// of the keys were idle. It stores a cursor, from which the next purge continues. So purges keep
/// pace with new keys, and read few of the keys that are in use.
const MAX_SPARSE_PAGES: usize = 10;

/// How long a shared lineage is kept after it was last seen in use. A purge cannot see whether mail
/// outside this database refers to it, but such mail has usually been deleted by then.
const SHARED_LIFE: Duration = Duration::from_hours(30 * 24);
const SHARED_PER_PAGE: usize = 50;

/// What a purge deleted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Purged {
    /// The number of events.
    pub events: u64,
    /// The number of their deliveries.
    pub deliveries: u64,
    /// The number of [idle keys](Purge::idle_keys).
    pub keys: u64,
    /// Whether it ended early, because a subscriber awaits a replay.
    pub stopped_by_replay: bool,
    /// Whether it could delete nothing, because the store has [no retention](Operator::retention) yet.
    pub awaits_retention: bool,
}

/// How far back events are retained.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Retained {
    /// When the oldest retained event was published.
    pub oldest: Option<SystemTime>,
    /// When the latest purged event was published. The history has gaps up to this time, and is
    /// complete after it.
    pub purged_through: Option<SystemTime>,
}

/// A purge that runs when it is awaited. See [`Operator::purge`].
#[must_use = "a purge runs only when it is awaited"]
pub struct Purge<'o, S = ClientSession> {
    operator: &'o Operator<S>,
    retention: Retention,
    idle_keys: Option<Duration>,
    /// Whether this is a worker's periodic purge, which spreads the search for idle keys over
    /// several runs.
    pub(in crate::bus) is_routine: bool,
    on_progress: OnProgress<'o, Purged>,
}

/// The next page of one type's events that were old enough when the purge began.
struct PurgePage {
    event_type: String,
    /// How long the type's completed and cancelled deliveries are kept.
    finished: Duration,
    /// How long its dead letters are kept, unless that is for ever.
    dead: Option<Duration>,
    batch_size: usize,
    now: Timestamp,
    after: Option<(Timestamp, String)>,
}

/// What was deleted of a page, and the place of its last event.
struct PurgedPage {
    events: u64,
    deliveries: u64,
    last: (Timestamp, String),
}

impl PurgePage {
    /// Purges the page, which must happen in a transaction. Returns `None` if the page is empty.
    async fn purge<S: Send + 'static>(
        &self,
        store: &dyn Store<S>,
        conn: &mut Conn<'_, S>,
    ) -> Result<Option<PurgedPage>> {
        let PurgePage { batch_size, now, .. } = *self;
        let cutoff = now - self.finished;
        let after = self.after.as_ref().map(|(time, id)| (*time, id.as_str()));
        let mut events =
            store.quiet_events(conn, &self.event_type, cutoff, after, batch_size).await?;
        let mut room = batch_size;
        events.retain(|event| {
            let fits = room > 0;
            room = room.saturating_sub(event.subscribers.len());
            fits
        });
        let Some(last) = events.last() else { return Ok(None) };
        let last = (last.quiet_since, last.id.clone());

        let targets: Vec<_> = events.iter().flat_map(StoredEvent::targets).collect();
        let rows = store.rows(conn, &targets).await?;
        let mut kept = BTreeMap::<&str, Timestamp>::new();
        for row in &rows {
            let quiet_since = self.quiet_since(row);
            if quiet_since.is_none_or(|time| time > cutoff) {
                // The new `quiet_since` is never in the future, so that the event is examined again
                // in time if the retention is shortened.
                let time = quiet_since.map_or(now, |time| time.min(now));
                kept.entry(&row.event_id).and_modify(|t| *t = time.max(*t)).or_insert(time);
            }
        }
        // An event with a missing delivery is kept. The delivery may have been unfinished, and a
        // rebuild needs the event to restore it.
        let present: HashSet<_> = rows.iter().map(|row| &row.target.id).collect();
        let damaged = events.iter().filter(|it| it.targets().any(|at| !present.contains(&at.id)));
        kept.extend(damaged.map(|event| (event.id.as_str(), now)));
        let is_doomed = |id: &str| !kept.contains_key(id);
        let ids: Vec<_> =
            events.iter().map(|event| event.id.as_str()).filter(|id| is_doomed(id)).collect();
        let doomed = rows.iter().filter(|row| is_doomed(&row.event_id));
        assert!(
            doomed.clone().all(|row| row.state.is_finished()),
            "a purge would delete unfinished work"
        );
        let doomed: Vec<_> = doomed.map(|row| row.target.clone()).collect();
        if let Some(latest) = events.iter().filter(|it| is_doomed(&it.id)).map(|it| it.at).max() {
            store.delete(conn, &ids, &doomed).await?;
            store.note_purged(conn, &self.event_type, latest).await?;
        }
        store.set_quiet_since(conn, &Vec::from_iter(kept)).await?;
        Ok(Some(PurgedPage { events: ids.len() as u64, deliveries: doomed.len() as u64, last }))
    }

    /// The time from which the `finished` period is counted for this row, or `None` if the row must
    /// not be purged. For a dead letter the time is moved later, so that the row is kept for the
    /// `dead` period.
    fn quiet_since(&self, row: &Row) -> Option<Timestamp> {
        let finished_at = row.finished_at.filter(|_| row.state.is_finished())?;
        match row.state {
            DeliveryState::Dead => Some(finished_at + self.dead?.saturating_sub(self.finished)),
            _ => Some(finished_at),
        }
    }
}

impl<S: Send + 'static> Operator<S> {
    /// Deletes the events whose deliveries are all finished and past retention. Workers do this on a
    /// schedule. It deletes nothing while a subscriber [awaits a replay](crate::Stats::awaits_replay).
    ///
    /// It obeys [the stored retention](Self::retention). The `retention` argument can always
    /// lengthen that period, but can shorten it only if nobody has stored a retention.
    pub fn purge(&self, retention: Retention) -> Purge<'_, S> {
        Purge {
            operator: self,
            retention,
            idle_keys: None,
            is_routine: false,
            on_progress: Box::new(|_| ()),
        }
    }

    /// How far back events are retained.
    pub async fn retained(&self) -> Result<Retained> {
        let oldest =
            self.search(EventQuery { oldest_first: true, ..EventQuery::latest(1) }).await?;
        Ok(Retained {
            oldest: oldest.first().map(|event| event.at.into()),
            purged_through: self.purged_through(&["*".into()]).await?.map(Into::into),
        })
    }

    /// When the latest purged event of any of these types or patterns was published.
    pub(super) async fn purged_through(&self, types: &[String]) -> Result<Option<Timestamp>> {
        let read = self.query((), |bus, conn, ()| bus.store().purged_through(conn));
        let is_asked = |name: &str| name == "*" || pattern::any_covers(types, name);
        Ok(read.await?.into_iter().filter(|(name, _)| is_asked(name)).map(|(_, time)| time).max())
    }

    /// The event types that have any event which a purge must look at.
    async fn types_to_purge(&self, periods: EventPeriods, now: Timestamp) -> Result<Vec<String>> {
        self.call(|bus, mut session| async move {
            let (store, conn) = (bus.store(), &mut session.conn()?);
            let mut types = Vec::new();
            for name in store.event_types(conn).await? {
                if let Some(period) = periods.of_type(&name).finite()
                    && !store.quiet_events(conn, &name, now - period, None, 1).await?.is_empty()
                {
                    types.push(name);
                }
            }
            Ok(types)
        })
        .await
    }

    /// Deletes the shared lineages that nothing refers to any more.
    async fn purge_shared_lineages(&self, now: Timestamp) -> Result<()> {
        let page: Query<S, Timestamp, usize> = |bus, conn, now| {
            bus.store().purge_shared(conn, *now - SHARED_LIFE, *now, SHARED_PER_PAGE)
        };
        while self.atomically(now, page).await? == SHARED_PER_PAGE {}
        Ok(())
    }
}

impl<'o, S: Send + 'static> Purge<'o, S> {
    /// Also deletes the counters of keys that have no retained event, and have had none published
    /// for this long. Such a key's sequence begins at 1 again. Without this call,
    /// [the retention](Retention::idle_keys) decides whether counters are deleted.
    pub fn idle_keys(self, idle: Duration) -> Self {
        Self { idle_keys: Some(idle), ..self }
    }

    /// Calls `hook` with the totals so far, after each page.
    pub fn on_progress(self, hook: impl FnMut(&Purged) + Send + 'o) -> Self {
        Self { on_progress: Box::new(hook), ..self }
    }

    async fn run(mut self) -> Result<Purged> {
        let operator = self.operator;
        self.retention.check()?;
        // A worker cancels what its own subscribers have left unfinished, but a removed subscriber
        // has no worker.
        for it in operator.bus.subscriptions().await?.iter().filter(|it| it.removed) {
            operator.cancel_removed(Deliveries::of(&it.id)).await?;
        }
        let now = operator.now().await?;
        // An idle tenant's reserved time slot has no effect any more after twice the longest period
        // that a rate limit can have.
        let idle = now - 2 * limits::WAIT;
        operator.query(idle, |bus, conn, it| bus.limits().delete_idle_limits(conn, *it)).await?;
        operator.purge_shared_lineages(now).await?;
        let mut purged = Purged::default();
        let Some(periods) = self.periods(&mut purged).await? else { return Ok(purged) };
        for event_type in operator.types_to_purge(periods, now).await? {
            let mut after = None;
            loop {
                // The periods are read for each page, since somebody may lengthen them or begin a
                // replay while a long purge runs.
                let Some(periods) = self.periods(&mut purged).await? else { return Ok(purged) };
                let Some(finished) = periods.of_type(&event_type).finite() else { break };
                let (event_type, dead) = (event_type.clone(), periods.dead.finite());
                let batch_size = self.retention.batch_size;
                let page = PurgePage { event_type, finished, dead, batch_size, now, after };
                let page =
                    operator.atomically(page, |bus, conn, it| it.purge(bus.store(), conn).boxed());
                let Some(page) = page.await? else { break };
                purged.events += page.events;
                purged.deliveries += page.deliveries;
                (self.on_progress)(&purged);
                after = Some(page.last);
            }
        }
        let Some(periods) = self.periods(&mut purged).await? else { return Ok(purged) };
        match self.idle_keys.or(periods.idle_keys.finite()) {
            Some(idle) => self.purge_idle_keys(now - idle, purged).await,
            None => Ok(purged),
        }
    }

    /// The periods that apply now. If nothing may be purged, it notes the reason in `purged`.
    async fn periods(&mut self, purged: &mut Purged) -> Result<Option<EventPeriods>> {
        if self.operator.bus.subscriptions().await?.iter().any(|it| it.gate.is_some()) {
            purged.stopped_by_replay = true;
            return Ok(None);
        }
        let periods = self.retention.under(&self.operator.retention_settings().await?);
        purged.awaits_retention = periods.is_none();
        Ok(periods)
    }

    async fn purge_idle_keys(mut self, cutoff: Timestamp, mut purged: Purged) -> Result<Purged> {
        let Self { operator, is_routine, .. } = self;
        let mut after = String::new();
        if is_routine {
            after = operator.query((), |bus, conn, ()| bus.store().key_cursor(conn)).await?;
        }
        let mut sparse_pages = 0;
        loop {
            let page = operator.call(|bus, mut session| async move {
                let conn = &mut session.conn()?;
                let mut counters = bus.store().counters(conn, &after, PAGE_KEYS).await?;
                let last = counters.last().map(|counter| counter.key.clone());
                counters.retain(|counter| counter.at <= cutoff);
                Ok((bus.store().delete_unused(conn, &counters).await?, last))
            });
            let (deleted, last) = page.await?;
            purged.keys += deleted;
            (self.on_progress)(&purged);
            sparse_pages += usize::from(is_routine && deleted * 10 < PAGE_KEYS as u64);
            after = last.unwrap_or_default();
            if after.is_empty() || sparse_pages == MAX_SPARSE_PAGES {
                break;
            }
        }
        if is_routine {
            operator.query(after, |bus, conn, it| bus.store().set_key_cursor(conn, it)).await?;
        }
        Ok(purged)
    }
}

impl<'o, S: Send + 'static> IntoFuture for Purge<'o, S> {
    type Output = Result<Purged>;
    type IntoFuture = BoxFuture<'o, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run())
    }
}

opaque_debug!(Purge<'o, S>);
