//! The writes of a replay.
//!
//! Each page is one transaction, which also advances the replay's stored cursor, its *mark*. So two
//! processes that work on one replay never write a page twice, and neither writes a page after the
//! last one.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use tokio::time::Instant;

use crate::common::clock::Timestamp;
use crate::common::session::{Conn, Session};
use crate::common::task::{DATABASE_WAIT, detached, lock};
use crate::store::{
    Change, DeliveryState, Effect, EventPlace, EventQuery, Guard, PAYLOADS_AT_ONCE, ReplayCursor,
    ReplayPlan, Replayed, Row, StoredEvent, Subscription,
};
use crate::{Error, RelayBus, Result};

/// How long a transaction can stay open. By default, MongoDB allows one minute, and checks for
/// expired transactions every 30 seconds.
pub(super) const TRANSACTION_LIFE: Duration = Duration::from_secs(90);
pub(super) const PAGE_EVENTS: usize = 500;
/// An allowance for clock skew between publishers. An event whose time is this much later than a
/// subscriber's registration, or than the start of its replay, is sure to have been published with
/// a delivery for that subscriber.
pub(super) const CLOCK_MARGIN: Duration = Duration::from_secs(60);

pub(super) struct Pager<S: Send + 'static> {
    bus: RelayBus<S>,
    subscription: Subscription,
    plan: ReplayPlan,
    until: Timestamp,
    /// The session in which the pages are written. The mark stores its id, so that a process that
    /// resumes the replay after a crash can kill it.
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

    /// Writes the next page. An interrupted replay may have left a transaction open that cannot be
    /// killed. Every page conflicts with that transaction until the server ends it, so a missed
    /// deadline is retried for up to `TRANSACTION_LIFE`.
    pub async fn next(self: &Arc<Self>) -> Result<ReplayCursor> {
        let started = Instant::now();
        loop {
            match detached(3 * DATABASE_WAIT, self.clone().try_next()).await {
                Err(Error::Deadline { .. }) if started.elapsed() < TRANSACTION_LIFE => {}
                outcome => return outcome,
            }
        }
    }

    async fn try_next(self: Arc<Self>) -> Result<ReplayCursor> {
        let mut session = lock(&self.session).take().ok_or(Error::NoTransaction)?;
        let outcome = session.transact(&self, |pager, session| pager.step(session).boxed()).await;
        *lock(&self.session) = Some(session);
        outcome
    }

    async fn step(&self, session: &mut Session<S>) -> Result<ReplayCursor> {
        let bus = self.bus.clone();
        let id = self.subscription.id.clone();
        let own = bus.name_session(session);
        let conn = &mut session.conn()?;
        let stored = bus.store().replay_mark(conn, &id).await?;
        // The subscription must be read after the mark. Otherwise this step could overwrite the
        // mark of a later replay.
        let Subscription { gate, types, .. } = bus.subscription(&id).await?;
        let covers = |known: &[String]| types.iter().all(|name| known.contains(name));
        let is_current = gate.and_then(|gate| gate.plan).is_some_and(|it| it.id == self.plan.id);
        let mark = match stored.filter(|mark| mark.plan == self.plan.id) {
            Some(mark) if mark.done => return Ok(mark),
            _ if !is_current => return Err(overtaken(&id)),
            _ if !covers(&self.subscription.types) => {
                return Err(refusal(&id, "must take in a type that a deploy has added; resume it"));
            }
            // The subscriber has gained an event type, so the replay starts over. While the gate is
            // closed, repeating a page changes nothing.
            Some(mark) if !covers(&mark.types) => {
                ReplayCursor { types, event: String::new(), ..mark }
            }
            Some(mark) if mark.session == own => {
                // Change the mark first, which locks it. Otherwise a second process could abort
                // this page by writing its own session into the mark, this process would then abort
                // that one's page likewise, and neither would progress.
                let locked = ReplayCursor { session: None, ..mark.clone() };
                bus.store().set_replay_mark(conn, &id, &locked).await?;
                self.write_page(conn, mark).await?
            }
            // The session's id is committed to the mark before the session writes any page.
            Some(mark) => ReplayCursor { session: own, ..mark },
            None => ReplayCursor {
                plan: self.plan.id.clone(),
                types,
                session: own,
                ..ReplayCursor::default()
            },
        };
        bus.store().set_replay_mark(conn, &id, &mark).await.map(|()| mark)
    }

    async fn write_page(
        &self,
        conn: &mut Conn<'_, S>,
        mut mark: ReplayCursor,
    ) -> Result<ReplayCursor> {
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
                let effect = |it: &StoredEvent| Effect::Rerun { keyed: it.key.is_some(), replayed };
                Change::group(had.iter().map(|event| (event.target(id), guard, effect(event))))
            };
            // Deliveries that an earlier replay has left pending take on this replay's setting for
            // muting side effects.
            store.apply(conn, &rerun(Guard::PendingReplay), now).await?;
            mark.reset +=
                store.apply(conn, &rerun(Guard::In(DeliveryState::Completed)), now).await? as u64;
        }
        Ok(mark)
    }
}

pub(super) fn refusal(subscriber: &str, problem: &str) -> Error {
    Error::Replay { subscriber: subscriber.into(), problem: problem.into() }
}

pub(super) fn overtaken(subscriber: &str) -> Error {
    let problem = "was ended by somebody else, or the subscriber was removed; look at its stats";
    refusal(subscriber, problem)
}
