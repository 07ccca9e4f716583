//! Pages of deliveries.

use std::time::SystemTime;

use futures::future::BoxFuture;
use mongodb::ClientSession;
use serde::{Deserialize, Serialize};

use super::{Deliveries, Operator};
use crate::store::{Listing, Route, Row, State};
use crate::task::{DATABASE_WAIT, detached};
use crate::{Failure, Result, limits};

/// One event on its way to one subscriber.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Delivery {
    /// The event's id.
    pub event_id: String,
    /// The name that the event was published under.
    pub event_type: String,
    /// The subscriber's id.
    pub subscriber: String,
    /// The event's key.
    pub key: Option<String>,
    /// The event's place among the events of its key.
    pub sequence: Option<u64>,
    /// Where it stands.
    pub state: State,
    /// The attempts that have ended since it was published or requeued.
    pub attempts: u32,
    /// How often in a row a worker died while running it under suspicion.
    pub crashes: u32,
    /// When its event was published.
    pub created_at: SystemTime,
    /// When it is due, or last was.
    pub due_at: SystemTime,
    /// When it finished.
    pub finished_at: Option<SystemTime>,
    /// Its last five failures, oldest first.
    pub errors: Vec<Failure>,
}

impl Delivery {
    /// Its latest failure.
    pub fn error(&self) -> Option<&Failure> {
        self.errors.last()
    }

    fn of(row: Row) -> Self {
        let key = row.route().key().map(str::to_owned);
        Self {
            sequence: key.as_ref().and(row.sequence.try_into().ok()),
            key,
            event_id: row.event_id,
            event_type: row.event_type,
            subscriber: row.subscriber,
            state: row.state,
            attempts: row.attempts,
            crashes: row.crashes,
            created_at: row.created_at.into(),
            due_at: row.due_at.into(),
            finished_at: row.finished_at.map(Into::into),
            errors: row.errors,
        }
    }
}

/// A page of a list.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Page<T, C = Cursor> {
    /// The page's items.
    pub items: Vec<T>,
    /// Where the next page begins, unless this is the last.
    pub next: Option<C>,
}

/// A place in a list of deliveries. It can be serialized, to pass it through a client.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    subscriber: String,
    route: Route,
    sequence: i64,
}

/// A request for a page of deliveries, which runs when it is awaited.
#[must_use = "a list is read only when it is awaited"]
pub struct List<'o, S = ClientSession> {
    operator: &'o Operator<S>,
    filter: Deliveries,
    limit: usize,
    after: Option<Cursor>,
}

impl<S> List<'_, S> {
    /// The most items on the page. The default is 100.
    pub fn limit(self, limit: usize) -> Self {
        Self { limit, ..self }
    }

    /// Goes on from an earlier page's [`next`](Page::next).
    pub fn after(self, cursor: impl Into<Option<Cursor>>) -> Self {
        Self { after: cursor.into(), ..self }
    }
}

impl<'o, S: Send + 'static> IntoFuture for List<'o, S> {
    type Output = Result<Page<Delivery>>;
    type IntoFuture = BoxFuture<'o, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { operator, filter, limit, after } = self;
        Box::pin(async move {
            limits::check_range("page limit", limit, 1..=limits::PAGE_ITEMS)?;
            let mut rows = Vec::new();
            for subscriber in operator.subscribers_in(&filter).await? {
                if rows.len() > limit || after.as_ref().is_some_and(|at| subscriber < at.subscriber)
                {
                    continue;
                }
                // One row more shows whether there is another page.
                let mut listing = filter.listing(&subscriber, limit + 1 - rows.len())?;
                let here = after.clone().filter(|at| at.subscriber == subscriber);
                listing.after = here.map(|at| (at.route, at.sequence));
                rows.append(&mut operator.rows(listing).await?);
            }
            let has_more = rows.drain(limit.min(rows.len())..).count() > 0;
            let next = rows.last().filter(|_| has_more).map(|row| Cursor {
                subscriber: row.subscriber.clone(),
                route: row.route().clone(),
                sequence: row.sequence,
            });
            Ok(Page { items: rows.into_iter().map(Delivery::of).collect(), next })
        })
    }
}

impl<S: Send + 'static> Operator<S> {
    /// Lists deliveries by subscriber: the unkeyed ones by event id, then each key's in order.
    pub fn list(&self, filter: &Deliveries) -> List<'_, S> {
        List { operator: self, filter: filter.clone(), limit: 100, after: None }
    }

    pub(super) async fn subscribers_in(&self, filter: &Deliveries) -> Result<Vec<String>> {
        match &filter.subscriber {
            Some(subscriber) => Ok(vec![self.subscription(subscriber).await?.id]),
            None => self.subscribers().await,
        }
    }

    pub(super) async fn rows(&self, mut listing: Listing) -> Result<Vec<Row>> {
        let bus = self.0.clone();
        detached(DATABASE_WAIT, async move {
            let mut session = bus.session().await?;
            let conn = &mut session.conn()?;
            // An event tells its route, which narrows the search to one key of the index.
            if let (Some(id), None) = (&listing.event_id, &listing.route) {
                let events = bus.store().events(conn, &[id]).await?;
                listing.route =
                    events.iter().flat_map(|event| event.targets()).next().map(|t| t.route);
            }
            if listing.states.is_empty() {
                return Ok(Vec::new());
            }
            bus.store().list(conn, &listing).await
        })
        .await
    }
}

opaque_debug!(List<'o, S>);
