//! Deliveries, in pages and in groups.

use std::collections::BTreeMap;
use std::time::SystemTime;

use futures::future::join_all;

use super::{Deliveries, Operator};
use crate::store::{DeliveryState, Listing, Route, Row};
use crate::{Failure, List, Result, limits};

/// How many dead letters of each subscriber are sorted into groups.
const GROUPED: usize = 10_000;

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
    /// The event's tenant.
    pub tenant: Option<String>,
    /// The event's place among the events of its key.
    pub sequence: Option<u64>,
    /// Where it stands.
    pub state: DeliveryState,
    /// The attempts that have ended since it was published or requeued.
    pub attempts: u32,
    /// How many times in a row a worker has died while running this delivery as a suspect. A
    /// delivery becomes a suspect when its lease first expires, and that first expiry is not
    /// counted.
    pub crashes: u32,
    /// Whether it comes through a replay.
    pub replayed: bool,
    /// When its event was published.
    pub published_at: SystemTime,
    /// When it is due, or when it was last due.
    pub due_at: SystemTime,
    /// When it finished.
    pub finished_at: Option<SystemTime>,
    /// Its last five failures, oldest first.
    pub failures: Vec<Failure>,
}

impl Delivery {
    /// Its latest failure.
    pub fn failure(&self) -> Option<&Failure> {
        self.failures.last()
    }

    pub(super) fn of(row: Row) -> Self {
        let key = row.route().key().map(str::to_owned);
        Self {
            sequence: key.as_ref().and(row.sequence.try_into().ok()),
            key,
            tenant: row.tenant,
            event_id: row.event_id,
            event_type: row.event_type,
            subscriber: row.subscriber,
            state: row.state,
            attempts: row.attempts,
            crashes: row.crashes,
            replayed: row.replayed.is_some(),
            published_at: row.created_at.into(),
            due_at: row.due_at.into(),
            finished_at: row.finished_at.map(Into::into),
            failures: row.failures,
        }
    }
}

/// The dead letters of one subscriber and event type that ended in the same failure code.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeadLetters {
    /// How many there are.
    pub count: u64,
    /// Whether the subscriber has more dead letters than were examined, so that `count` may be too
    /// low.
    pub partial: bool,
    /// The one that failed last.
    pub latest: Delivery,
}

impl<S: Send + 'static> Operator<S> {
    /// Lists deliveries by subscriber: the unkeyed ones by event id, then each key's in order.
    pub fn list(&self, filter: &Deliveries) -> List<'_, Delivery> {
        let filter = filter.clone();
        let read = move |limit, after: Option<(String, Route, i64)>| async move {
            let mut rows = Vec::new();
            for subscriber in self.subscribers_in(&filter).await? {
                if rows.len() >= limit || after.as_ref().is_some_and(|at| subscriber < at.0) {
                    continue;
                }
                let mut listing = filter.listing(&subscriber, limit - rows.len())?;
                let here = after.clone().filter(|at| at.0 == subscriber);
                listing.after = here.map(|(_, route, sequence)| (route, sequence));
                rows.append(&mut self.rows(&filter, listing).await?);
            }
            let rows = join_all(rows.into_iter().map(|row| self.shown(row))).await;
            Ok(rows.into_iter().map(Delivery::of).collect())
        };
        List::new(read, |it| {
            let route = Route::of(it.key.as_deref(), &it.event_id);
            (it.subscriber.clone(), route, it.sequence.unwrap_or(0).cast_signed())
        })
    }

    /// Groups the selected dead letters, the largest group first. It looks at no more than 10,000
    /// for each subscriber.
    pub async fn dead_letters(&self, filter: &Deliveries) -> Result<Vec<DeadLetters>> {
        let filter = filter.clone().dead();
        let mut all = Vec::new();
        for subscriber in self.subscribers_in(&filter).await? {
            let mut listing = filter.listing(&subscriber, limits::PAGE_ITEMS)?;
            let mut groups = BTreeMap::<_, (u64, Row)>::new();
            let mut seen = 0;
            while seen < GROUPED {
                let rows = self.rows(&filter, listing.clone()).await?;
                let Some(last) = rows.last() else { break };
                listing.after = Some((last.route().clone(), last.sequence));
                seen += rows.len();
                for row in rows {
                    let code = row.failures.last().map(|failure| failure.code.clone());
                    let (count, latest) = groups
                        .entry((row.event_type.clone(), code))
                        .or_insert_with(|| (0, row.clone()));
                    *count += 1;
                    if row.failures.last().map(|it| it.at) > latest.failures.last().map(|it| it.at)
                    {
                        *latest = row;
                    }
                }
            }

            for (count, latest) in groups.into_values() {
                let latest = Delivery::of(self.shown(latest).await);
                all.push(DeadLetters { count, partial: seen >= GROUPED, latest });
            }
        }
        all.sort_by_key(|group| std::cmp::Reverse(group.count));
        Ok(all)
    }

    /// A page of one subscriber's rows.
    pub(super) async fn rows(&self, filter: &Deliveries, listing: Listing) -> Result<Vec<Row>> {
        let event_id = filter.event_id.clone();
        self.call(|bus, mut session| async move {
            let store = bus.store();
            let conn = &mut session.conn()?;
            match event_id {
                _ if listing.states.is_empty() => Ok(Vec::new()),
                None => store.list(conn, &listing).await,
                Some(id) => {
                    let Some(event) = store.events(conn, &[&id]).await?.pop() else {
                        return Ok(Vec::new());
                    };
                    let rows = store.full_rows(conn, &[event.target(&listing.subscriber)]).await?;
                    Ok(rows.into_iter().filter(|row| listing.matches(row)).collect())
                }
            }
        })
        .await
    }
}
