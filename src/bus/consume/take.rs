//! The second half of a claim: lease, verify and load. The claims of several subscribers may go
//! through it as one.
//!
//! The steps use causally consistent sessions, so each sees the writes before it on any shard.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use futures::future::join_all;

use super::leases;
use super::survey::Survey;
use super::verify::{KeyPrefixes, Verified};
use crate::common::session::Conn;
use crate::store::{LeaseMark, Row, StoredEvent, Unopened};
use crate::worker::Budget;
use crate::{RelayBus, Result};

/// The heads that one subscriber's claim wants.
#[derive(Clone)]
pub(super) struct HeadsRequest {
    pub heads: Vec<Row>,
    pub mark: LeaseMark,
    pub survey: Arc<Survey>,
    pub budget: Budget,
    /// Whether `mark` comes from a write that several requests share. Such a write may have leased
    /// some of the heads already. It never uses a transaction, since it may be abandoned.
    pub was_shared: bool,
}

/// The runs and events that a request has obtained.
#[derive(Default)]
pub(super) struct Taken {
    pub verified: Verified,
    /// The loaded events, by id.
    pub events: Arc<HashMap<String, Arc<StoredEvent>>>,
    /// Whether the claim lost the first of many heads, and did not try the others, which may be free.
    pub has_yielded: bool,
}

/// Leases, verifies and loads for each of the requests, which must all have the same token.
pub(super) async fn take<S: Send + 'static>(
    bus: &RelayBus<S>,
    requests: &[HeadsRequest],
) -> Result<Vec<Taken>> {
    let wanted =
        requests.iter().flat_map(|request| request.heads.iter().map(|head| (head, request.mark)));
    let (wanted, was_shared) =
        (Vec::from_iter(wanted), requests.iter().any(|request| request.was_shared));
    let mut session = bus.lease_session().await?;
    let leased = leases::take(bus, &mut session, &wanted, was_shared).await?;
    let has_yielded = leased.is_none();
    let Some(leased) = leased.filter(|heads| !heads.is_empty()) else {
        return Ok(requests.iter().map(|_| Taken { has_yielded, ..Taken::default() }).collect());
    };

    let mut beside = bus.session().await?;
    beside.follow(&session);
    let (conn, beside) = (&mut session.conn()?, &mut beside.conn()?);
    let may_be_shallow = requests.iter().all(|request| !request.survey.is_full);
    let of_heads = BTreeSet::from_iter(leased.iter().map(|(head, _)| head.event_id.as_str()));
    let (key_prefixes, events) = tokio::join!(
        KeyPrefixes::read(bus, conn, &leased, may_be_shallow),
        load(bus, beside, &of_heads)
    );
    let (mut key_prefixes, mut events) = (key_prefixes?, events?);

    let verify = |request: &HeadsRequest| {
        let is_own =
            |head: &&Row| request.heads.first().is_some_and(|it| it.subscriber == head.subscriber);
        let own = Vec::from_iter(leased.iter().map(|(head, _)| *head).filter(is_own));
        key_prefixes.verify(&own, request.mark, &request.survey, request.budget)
    };
    let verified = Vec::from_iter(requests.iter().map(verify));
    let followers = verified.iter().flat_map(|it| &it.runs).flat_map(|run| &run[1..]);
    let of_followers = BTreeSet::from_iter(followers.map(|row| row.event_id.as_str()));
    events.extend(load(bus, conn, &(&of_followers - &of_heads)).await?);
    let events = events.into_iter().map(|event| (event.id.clone(), Arc::new(event)));
    let events = Arc::new(HashMap::from_iter(events));
    let taken = |verified| Taken { verified, events: events.clone(), has_yielded };
    Ok(verified.into_iter().map(taken).collect())
}

/// Loads events for their handlers. An event that cannot be unsealed stays marked as sealed, and
/// reaches no handler.
pub(super) async fn load<S: Send + 'static>(
    bus: &RelayBus<S>,
    conn: &mut Conn<'_, S>,
    ids: &BTreeSet<&str>,
) -> Result<Vec<StoredEvent>> {
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let mut events = bus.store().contents(conn, &Vec::from_iter(ids.iter().copied())).await?;
    let sealed = events.iter_mut().filter(|event| event.sealed.is_some());
    join_all(Vec::from_iter(sealed.map(|event| open(bus, event)))).await;
    Ok(events)
}

async fn open<S: Send + 'static>(bus: &RelayBus<S>, event: &mut StoredEvent) {
    match bus.sealer().open_event(event).await {
        Err(Unopened { why, is_lasting: true }) => {
            event.unreadable = Some(format!("in its event, {why}"));
        }
        Err(Unopened { why, .. }) => {
            let event_type = &event.event_type;
            tracing::warn!(event_type, why, "a sealed event is left to other workers");
        }
        Ok(()) => {}
    }
}
