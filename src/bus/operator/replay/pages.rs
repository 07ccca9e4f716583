//! The writes of a replay.
//!
//! Each page is one transaction, which also moves the replay's mark. So two processes that work on
//! one replay never do a page twice, and none does a page after the last.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use tokio::time::Instant;

use super::{TRANSACTION_LIFE, overtaken, refusal};
use crate::common::clock::Timestamp;
use crate::common::session::{Conn, Session};
use crate::common::task::{DATABASE_WAIT, detached, lock};
use crate::store::{
    Change, DeliveryState, Effect, EventPlace, EventQuery, Guard, PAYLOADS_AT_ONCE, ReplayMark,
    ReplayPlan, Replayed, Row, StoredEvent, Subscription,
};
use crate::{Error, RelayBus, Result};

pub(super) const PAGE_EVENTS: usize = 500;
/// Later events have their deliveries, whatever their publishers' clocks say.
pub(super) const CLOCK_MARGIN: Duration = Duration::from_secs(60);

pub(super) struct Pager<S: Send + 'static> {
    bus: RelayBus<S>,
    subscription: Subscription,
    plan: ReplayPlan,
    until: Timestamp,
    /// The mark names it, for whoever goes on after a crash to kill.
    session: Mutex<Option<Session<S>>>,
}

impl<S: Send + 'static> Pager<S> {
    pub async fn new(
        bus: &RelayBus<S>,
        subscription: Subscription,
        plan: ReplayPlan,
    ) -> Result<Self> {
        let until = bus.backend().clock.synced().await? + CLOCK_MARGIN;
        let bus = bus.clone();
        detached(DATABASE_WAIT, async move {
            let mut session = bus.lease_session().await?;
            let mark = bus.store().replay_mark(&mut session.conn()?, &subscription.id).await?;
            let last = mark.filter(|mark| !mark.done).and_then(|mark| mark.session);
            bus.backend().own.kill(last.as_slice()).await?;
            Ok(Self { bus, subscription, plan, until, session: Mutex::new(Some(session)) })
        })
        .await
    }

    /// Does the next page. If a replay was cut off in a transaction that cannot be killed, that
    /// conflicts with every page until the server ends it.
    pub async fn next(self: &Arc<Self>) -> Result<ReplayMark> {
        let started = Instant::now();
        loop {
            match detached(3 * DATABASE_WAIT, self.clone().try_next()).await {
                Err(Error::Deadline { .. }) if started.elapsed() < TRANSACTION_LIFE => {}
                outcome => return outcome,
            }
        }
    }

    async fn try_next(self: Arc<Self>) -> Result<ReplayMark> {
        let mut session = lock(&self.session).take().ok_or(Error::NoTransaction)?;
        let outcome = session.transact(&self, |pager, session| pager.step(session).boxed()).await;
        *lock(&self.session) = Some(session);
        outcome
    }

    async fn step(&self, session: &mut Session<S>) -> Result<ReplayMark> {
        let bus = self.bus.clone();
        let id = self.subscription.id.clone();
        let own = bus.name_session(session);
        let conn = &mut session.conn()?;
        let stored = bus.store().replay_mark(conn, &id).await?;
        // Asked after the mark was read, or this could write over that of a later replay.
        let Subscription { gate, types, .. } = bus.subscription(&id).await?;
        let covers = |known: &[String]| types.iter().all(|name| known.contains(name));
        let is_current = gate.and_then(|gate| gate.plan).is_some_and(|it| it.id == self.plan.id);
        let mark = match stored.filter(|mark| mark.plan == self.plan.id) {
            Some(mark) if mark.done => return Ok(mark),
            _ if !is_current => return Err(overtaken(&id)),
            _ if !covers(&self.subscription.types) => {
                return Err(refusal(&id, "must take in a type that a deploy has added; resume it"));
            }
            // Behind a closed gate, doing a page again changes nothing.
            Some(mark) if !covers(&mark.types) => {
                ReplayMark { types, event: String::new(), ..mark }
            }
            Some(mark) if mark.session == own => {
                // A change locks the mark. Without it, a second process that names its own session
                // would abort this page, then be served alike, and neither would get on.
                let locked = ReplayMark { session: None, ..mark.clone() };
                bus.store().set_replay_mark(conn, &id, &locked).await?;
                self.write_page(conn, mark).await?
            }
            // The session is named before it writes anything else.
            Some(mark) => ReplayMark { session: own, ..mark },
            None => ReplayMark {
                plan: self.plan.id.clone(),
                types,
                session: own,
                ..ReplayMark::default()
            },
        };
        bus.store().set_replay_mark(conn, &id, &mark).await.map(|()| mark)
    }

    async fn write_page(&self, conn: &mut Conn<'_, S>, mut mark: ReplayMark) -> Result<ReplayMark> {
        let store = self.bus.store();
        let id = &self.subscription.id;
        let now = self.bus.backend().clock.now();
        let after = EventPlace { at: mark.at, id: mark.event.clone(), sequence: 0 };
        let query = EventQuery {
            types: Some(mark.types.clone()),
            since: self.plan.since,
            until: self.until,
            oldest_first: true,
            after: (!mark.event.is_empty()).then_some(after),
            ..EventQuery::latest(PAGE_EVENTS)
        };
        let events = store.search(conn, &query).await?;
        mark.done = events.len() < PAGE_EVENTS;
        if let Some(last) = events.last() {
            mark.at = last.at;
            mark.event = last.id.clone();
        }
        let replayed = if self.plan.effects { Replayed::Live } else { Replayed::Muted };
        let is_wanted =
            |it: &&StoredEvent| !it.cancelled && (self.plan.rerun || !it.subscribers.contains(id));
        let (erased, whole): (Vec<_>, Vec<_>) =
            events.iter().filter(is_wanted).partition(|it| it.is_erased());
        mark.erased += erased.len() as u64;
        let (had, missed): (Vec<_>, Vec<_>) =
            whole.into_iter().partition(|it| it.subscribers.contains(id));

        let missed = Vec::from_iter(missed.iter().map(|it| it.id.as_str()));
        let mut rows = Vec::new();
        for ids in missed.chunks(PAYLOADS_AT_ONCE) {
            let replayed = (!self.plan.is_catch_up).then_some(replayed);
            let row = |event: &StoredEvent| {
                let pattern = self.subscription.pattern_for(&event.event_type);
                Row { replayed, pattern, ..event.new_row(id, now) }
            };
            rows.extend(store.events(conn, ids).await?.iter().map(row));
        }
        if !rows.is_empty() {
            store.add_subscriber(conn, &missed, id).await?;
            store.insert(conn, &[], &rows).await?;
            mark.added += rows.len() as u64;
        }
        if self.plan.rerun {
            let rerun = |guard| {
                Change::group(had.iter().map(|event| {
                    (
                        event.target(id),
                        guard,
                        Effect::Rerun { keyed: event.key.is_some(), replayed },
                    )
                }))
            };
            // What an earlier replay has left pending is muted or not as this one is.
            store.apply(conn, &rerun(Guard::PendingReplay), now).await?;
            mark.reset +=
                store.apply(conn, &rerun(Guard::In(DeliveryState::Completed)), now).await? as u64;
        }
        Ok(mark)
    }
}
