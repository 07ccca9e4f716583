//! Queries about deliveries.

use async_trait::async_trait;
use mongodb::ClientSession;
use mongodb::bson::{Document, doc};
use mongodb::options::{FindOptions, Hint};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::documents::{self, RowDocument};
use super::{MongoStore, change, indexes};
use crate::CancellationToken;
use crate::Result;
use crate::clock::Timestamp;
use crate::mongo::{self, READ_TIME, collect, int, one_batch};
use crate::store::{
    Among, Backlog, Change, Deliveries, EXACT_PREFIXES, Listing, Route, Row, Scan, State, Target,
    Wake, subscriber_of,
};

type Conn<'s> = crate::session::Conn<'s, ClientSession>;

/// More than any claim or page returns.
const BATCH_SIZE: u32 = 8192;

#[derive(Deserialize)]
struct Grouped<T> {
    value: T,
}

#[async_trait]
impl Deliveries<ClientSession> for MongoStore {
    async fn apply(
        &self,
        conn: &mut Conn<'_>,
        changes: &[Change],
        now: Timestamp,
    ) -> Result<usize> {
        let changes = changes.iter().filter(|change| !change.targets.is_empty());
        let statements: Vec<_> = changes.map(|change| change::statement(change, now)).collect();
        mongo::update(conn, self.namespace(&self.deliveries), statements).await
    }

    async fn rows(&self, conn: &mut Conn<'_>, targets: &[Target]) -> Result<Vec<Row>> {
        self.find(conn, documents::only(targets), using(doc! { "_id": 1 })).await
    }

    async fn scan(&self, conn: &mut Conn<'_>, scan: &Scan<'_>) -> Result<Vec<Row>> {
        // With a list of values for each field before `dueAt`, the server merges sorted ranges.
        let suspect = if scan.with_suspects { vec![false, true] } else { vec![false] };
        let filter = doc! {
            "subscriber": scan.subscriber,
            "lane": "ready",
            "suspect": { "$in": suspect },
            "type": { "$in": scan.types },
            "dueAt": { "$lte": scan.due_by },
        };
        self.find(conn, filter, first(scan.limit, doc! { "dueAt": 1 }, indexes::claim())).await
    }

    async fn heads(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        routes: &[&Route],
    ) -> Result<Vec<Row>> {
        // In just this form, the server reads one index key for each route.
        let pipeline = vec![
            doc! { "$match": { "subscriber": subscriber, "open": true, "route": any_of(routes) } },
            doc! { "$sort": { "route": 1, "sequence": 1 } },
            doc! { "$group": { "_id": "$route", "value": { "$first": "$$ROOT" } } },
            doc! { "$unset": "value.errors" },
        ];
        let heads: Vec<Grouped<RowDocument>> =
            self.aggregate(conn, pipeline, indexes::order()).await?;
        Ok(heads.into_iter().map(|head| head.value.into()).collect())
    }

    async fn prefixes(&self, conn: &mut Conn<'_>, heads: &[&Row], span: usize) -> Result<Vec<Row>> {
        let Some(subscriber) = heads.first().map(|head| &head.subscriber) else {
            return Ok(vec![]);
        };
        let of_key = |head: &Row| {
            doc! { "subscriber": subscriber, "open": true, "route": head.route().as_str() }
        };
        if span == 1 {
            let routes: Vec<_> = heads.iter().map(|head| head.route()).collect();
            return self.heads(conn, subscriber, &routes).await;
        }
        let mut rows = Vec::new();
        if heads.len() <= EXACT_PREFIXES {
            for head in heads {
                let options = first(span, doc! { "sequence": 1 }, indexes::order());
                rows.append(&mut self.find(conn, of_key(head), options).await?);
            }
            return Ok(rows);
        }
        // A limit applies to a whole query, so each key is bounded by a range of sequences. That
        // falls short where a subscriber skips events, and overflows only if a head is not one.
        let ranges = heads.iter().map(|head| {
            let mut range = of_key(head);
            range.insert("sequence", doc! { "$lt": head.sequence.saturating_add(int(span)) });
            range
        });
        let (filter, most) = (doc! { "$or": Vec::from_iter(ranges) }, heads.len() * span);
        let mut options = using(indexes::order());
        options.limit = Some(int(most + 1));
        rows = self.find(conn, filter, options).await?;
        rows.sort_by_key(|row| row.sequence);
        Ok(if rows.len() > most { Vec::new() } else { rows })
    }

    async fn leased(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        routes: &[&Route],
    ) -> Result<Vec<Row>> {
        let mut filter = in_state(subscriber, State::Running);
        filter.insert("route", any_of(routes));
        self.find(conn, filter, using(indexes::state())).await
    }

    async fn expired(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        now: Timestamp,
        limit: usize,
    ) -> Result<Vec<Row>> {
        let mut filter = in_state(subscriber, State::Running);
        filter.insert("lease.until", doc! { "$lte": now });
        self.find(conn, filter, first(limit, doc! { "route": 1 }, indexes::state())).await
    }

    async fn parked_routes(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        among: Among<'_>,
    ) -> Result<Vec<Route>> {
        let route = match among {
            Among::These(routes) => any_of(routes),
            Among::Page { after, .. } => doc! { "$gt": after.map_or("", Route::as_str) },
        };
        let mut pipeline = vec![
            doc! { "$match": { "subscriber": subscriber, "lane": "parked", "route": route } },
            doc! { "$sort": { "route": 1 } },
        ];
        if let Among::Page { rows, .. } = among {
            pipeline.push(doc! { "$limit": int(rows) });
        }
        pipeline.push(doc! { "$group": { "_id": "$route", "value": { "$first": "$route" } } });
        let found: Vec<Grouped<Route>> = self.aggregate(conn, pipeline, indexes::parked()).await?;
        let mut routes: Vec<_> = found.into_iter().map(|route| route.value).collect();
        routes.sort();
        Ok(routes)
    }

    async fn list(&self, conn: &mut Conn<'_>, listing: &Listing) -> Result<Vec<Row>> {
        let mut common = doc! { "subscriber": &listing.subscriber };
        listing.event_type.as_ref().map(|event_type| common.insert("type", event_type));
        listing.event_id.as_ref().map(|event_id| common.insert("event", event_id));
        let places = match (&listing.route, &listing.after) {
            (None, None) => vec![doc! {}],
            (Some(route), None) => vec![doc! { "route": route.as_str() }],
            (Some(route), Some((_, sequence))) => {
                vec![doc! { "route": route.as_str(), "sequence": { "$gt": sequence } }]
            }
            (None, Some((route, sequence))) => vec![
                doc! { "route": route.as_str(), "sequence": { "$gt": sequence } },
                doc! { "route": { "$gt": route.as_str() } },
            ],
        };
        // One sorted range of the index for each state and place, which the server merges.
        let ranges = listing.states.iter().flat_map(|state| {
            places.iter().map(|place| {
                let mut range = common.clone();
                range.insert("state", state.as_str());
                range.extend(place.clone());
                range
            })
        });
        let filter = doc! { "$or": Vec::from_iter(ranges) };
        let mut options =
            first(listing.limit, doc! { "route": 1, "sequence": 1 }, indexes::state());
        options.projection = None;
        self.find(conn, filter, options).await
    }

    async fn count(&self, conn: &mut Conn<'_>, subscriber: &str, state: State) -> Result<u64> {
        let count = self.deliveries.count_documents(in_state(subscriber, state));
        let count = count.hint(Hint::Keys(indexes::state())).max_time(READ_TIME);
        self.schema.mend(count.session(&mut *conn.session).await).await
    }

    async fn backlog(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        now: Timestamp,
    ) -> Result<Vec<Backlog>> {
        let sums = doc! {
            "_id": "$type",
            "pending": { "$sum": 1 },
            "due": { "$sum": { "$cond": [{ "$lte": ["$dueAt", now] }, 1, 0] } },
            "soonest": { "$min": "$dueAt" },
        };
        let pipeline =
            vec![doc! { "$match": in_state(subscriber, State::Pending) }, doc! { "$group": sums }];
        self.aggregate(conn, pipeline, indexes::state()).await
    }

    async fn watch(&self, wake: Wake<'_>, stop: CancellationToken) -> Result<()> {
        let requeued = doc! { "updateDescription.updatedFields.requeues": { "$exists": true } };
        let filter = doc! { "$or": [{ "operationType": "insert" }, requeued] };
        mongo::watch(self.deliveries.clone(), filter, &|id| wake(id.and_then(subscriber_of)), stop)
            .await
    }
}

impl MongoStore {
    async fn find(
        &self,
        conn: &mut Conn<'_>,
        filter: Document,
        options: FindOptions,
    ) -> Result<Vec<Row>> {
        let rows = self.deliveries.clone_with_type::<RowDocument>();
        let cursor = rows.find(filter).with_options(options).session(&mut *conn.session).await;
        collect(self.schema.mend(cursor).await?, conn.session).await
    }

    async fn aggregate<T: DeserializeOwned + Send + Sync>(
        &self,
        conn: &mut Conn<'_>,
        pipeline: Vec<Document>,
        index: Document,
    ) -> Result<Vec<T>> {
        let query = self.deliveries.aggregate(pipeline).hint(Hint::Keys(index));
        let query = query.batch_size(BATCH_SIZE).max_time(READ_TIME).with_type::<T>();
        let cursor = query.session(&mut *conn.session).await;
        collect(self.schema.mend(cursor).await?, conn.session).await
    }
}

fn using(index: Document) -> FindOptions {
    let options = FindOptions::builder().hint(Hint::Keys(index)).projection(doc! { "errors": 0 });
    options.batch_size(BATCH_SIZE).max_time(READ_TIME).build()
}

fn first(limit: usize, order: Document, index: Document) -> FindOptions {
    let mut options = using(index);
    (options.limit, options.batch_size) = (Some(int(limit)), Some(one_batch(limit)));
    options.sort = Some(order);
    options
}

fn in_state(subscriber: &str, state: State) -> Document {
    doc! { "subscriber": subscriber, "state": state.as_str() }
}

fn any_of(routes: &[&Route]) -> Document {
    doc! { "$in": Vec::from_iter(routes.iter().map(|route| route.as_str())) }
}
