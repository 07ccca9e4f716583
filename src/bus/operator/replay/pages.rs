//! The writes of a replay.
//!
//! Each page is one transaction, which also moves the replay's mark. So two processes that work on
//! one replay never do a page twice, and none does a page after the last.

use std::time::Duration;

use super::overtaken;
use crate::clock::Timestamp;
use crate::session::{Attempts, Conn, Session, Setback};
use crate::store::{
    Change, Effect, EventPlace, EventQuery, Guard, Plan, ReplayMark, Replayed, Row, State,
    StoredEvent, Subscription,
};
use crate::task::{DATABASE_WAIT, detached};
use crate::{Error, RelayBus, Result};

const PAGE_EVENTS: usize = 500;
/// So many of the largest events fill a batch.
const PAYLOADS_AT_ONCE: usize = 64;
/// Later events have their deliveries, whatever their publishers' clocks say.
const CLOCK_MARGIN: Duration = Duration::from_secs(60);

pub(super) struct Pager<S: Send + 'static> {
    bus: RelayBus<S>,
    subscription: Subscription,
    plan: Plan,
    until: Timestamp,
    /// The mark names it, for whoever goes on after a crash to kill.
    session: Option<Session<S>>,
}

impl<S: Send + 'static> Pager<S> {
    pub async fn new(bus: &RelayBus<S>, subscription: Subscription, plan: Plan) -> Result<Self> {
        let (bus, until) = (bus.clone(), bus.backend().clock.synced().await? + CLOCK_MARGIN);
        detached(DATABASE_WAIT, async move {
            let mut session = bus.session().await?;
            let mark = bus.store().replay_mark(&mut session.conn()?, &subscription.id).await?;
            let last = mark.filter(|mark| !mark.done).and_then(|mark| mark.session);
            bus.backend().own.kill(last.as_slice()).await?;
            Ok(Self { bus, subscription, plan, until, session: Some(session) })
        })
        .await
    }

    pub async fn next(mut self) -> Result<(Self, ReplayMark)> {
        let mut session = self.session.take().ok_or(Error::NoTransaction)?;
        let (mut attempts, pager) = (Attempts::within(DATABASE_WAIT), &mut self);
        let outcome = loop {
            let result = pager.step(&mut session).await.map_err(Setback::<Error>::from);
            if let Some(outcome) = attempts.conclude(&mut session, result).await {
                break outcome;
            }
        };
        self.session = Some(session);
        Ok((self, outcome?))
    }

    async fn step(&mut self, session: &mut Session<S>) -> Result<ReplayMark> {
        session.begin().await?;
        let (bus, id, own) = (self.bus.clone(), self.subscription.id.clone(), session.id());
        let conn = &mut session.conn()?;
        let stored = bus.store().replay_mark(conn, &id).await?;
        // Asked after the mark was read, or this could write over that of a later replay.
        let gate = bus.subscription(&id).await?.gate;
        let is_current = gate.and_then(|gate| gate.plan).is_some_and(|it| it.id == self.plan.id);
        let mark = match stored.filter(|mark| mark.plan == self.plan.id) {
            Some(mark) if mark.done => return Ok(mark),
            _ if !is_current => return Err(overtaken(&id)),
            Some(mark) if mark.session == own => self.write_page(conn, mark).await?,
            // The session is named before it writes anything else.
            Some(mark) => ReplayMark { session: own, ..mark },
            None => {
                ReplayMark { plan: self.plan.id.clone(), session: own, ..ReplayMark::default() }
            }
        };
        bus.store().set_replay_mark(conn, &id, &mark).await.map(|()| mark)
    }

    async fn write_page(
        &mut self,
        conn: &mut Conn<'_, S>,
        mut mark: ReplayMark,
    ) -> Result<ReplayMark> {
        let (store, id, now) =
            (self.bus.store(), &self.subscription.id, self.bus.backend().clock.now());
        let after = EventPlace { at: mark.at, id: mark.event.clone(), sequence: 0 };
        let query = EventQuery {
            types: Some(self.subscription.types.clone()),
            since: self.plan.since,
            until: self.until,
            oldest_first: true,
            after: (!mark.event.is_empty()).then_some(after),
            ..EventQuery::latest(PAGE_EVENTS)
        };
        let events = store.search(conn, &query).await?;
        mark.done = events.len() < PAGE_EVENTS;
        if let Some(last) = events.last() {
            (mark.at, mark.event) = (last.at, last.id.clone());
        }
        let replayed = if self.plan.effects { Replayed::Live } else { Replayed::Muted };
        let (had, missed): (Vec<_>, Vec<_>) =
            events.iter().filter(|it| !it.cancelled).partition(|it| it.subscribers.contains(id));

        let (missed, mut rows) =
            (Vec::from_iter(missed.iter().map(|it| it.id.as_str())), Vec::new());
        for ids in missed.chunks(PAYLOADS_AT_ONCE) {
            let row =
                |event: &StoredEvent| Row { replayed: Some(replayed), ..event.new_row(id, now) };
            rows.extend(store.events(conn, ids).await?.iter().map(row));
        }
        if !rows.is_empty() {
            store.add_subscriber(conn, &missed, id).await?;
            store.insert(conn, &[], &rows).await?;
            mark.added += rows.len() as u64;
        }
        if self.plan.rerun {
            let changes = Change::group(had.iter().map(|event| {
                let effect = Effect::Rerun { keyed: event.key.is_some(), replayed };
                (event.target(id), Guard::In(State::Completed), effect)
            }));
            mark.reset += store.apply(conn, &changes, now).await? as u64;
        }
        Ok(mark)
    }
}

impl<S: Send + 'static> Drop for Pager<S> {
    fn drop(&mut self) {
        self.session.take().into_iter().for_each(|session| self.bus.retire(session));
    }
}
