//! Queries about deliveries.

use std::ops::Bound;

use async_trait::async_trait;
use mongodb::bson::{Bson, Document, RawDocumentBuf, doc};
use mongodb::options::{self, FindOptions};
use mongodb::{ClientSession, SessionCursor};

use serde::de::DeserializeOwned;

use super::documents::{self, Grouped, Projected, RowDocument, between};

use super::{Conn, MongoStore, change, indexes};
use crate::CancellationToken;
use crate::common::clock::Timestamp;
use crate::mongo::{self, Heard, READ_TIME, Statement, collect, collect_salvaging, int};
use crate::store::{
    Change, DeliveryQueries, DeliveryState, Listing, News, PutOffQuery, Route, RoutePage, Row,
    RowKind, Scan, Soonest, Target, TenantScan, UpTo, Wake, subscriber_of,
};
use crate::{Error, Result};

/// More than any claim or page returns.
const BATCH_SIZE: u32 = 8192;

/// How many rows are sampled to estimate the earliest due time in the parked lane, and for each
/// type in the tenants' lanes. Only the ready lane is indexed by due time, and needs no sample.
const SAMPLE: i32 = 5000;

const BAD_VALUE: i64 = 2;
const TYPE_MISMATCH: i64 = 14;

#[async_trait]
impl DeliveryQueries<ClientSession> for MongoStore {
    async fn apply(
        &self,
        conn: &mut Conn<'_>,
        changes: &[Change],
        now: Timestamp,
    ) -> Result<usize> {
        // Outside a transaction, `mongos` broadcasts a multi-document write to all shards without
        // checking which shard owns each row. It then counts the orphaned copies that a chunk
        // migration left behind, and can miss a row that is being migrated.
        let one_by_one = self.is_sharded && !conn.in_transaction;
        let changes = &*self.seal_failures(changes).await?;
        let statements = changes
            .iter()
            .flat_map(|change| change::statements(change, self.is_sharded, one_by_one, now));
        let statements = Vec::from_iter(statements);
        let applied = mongo::update(conn, self.namespace(&self.deliveries), statements).await;
        if matches!(applied, Err(Error::Write { code: BAD_VALUE | TYPE_MISMATCH, .. }))
            && !conn.in_transaction
        {
            self.reset_mangled_counters(conn, changes).await?;
        }
        applied
    }

    async fn rows(&self, conn: &mut Conn<'_>, targets: &[Target]) -> Result<Vec<Row>> {
        self.find(conn, documents::only(targets, self.is_sharded), using(doc! { "_id": 1 })).await
    }

    async fn full_rows(&self, conn: &mut Conn<'_>, targets: &[Target]) -> Result<Vec<Row>> {
        let options = mongo::first(targets.len(), doc! { "_id": 1 }, doc! { "_id": 1 });
        self.find(conn, documents::only(targets, self.is_sharded), options).await
    }

    async fn scan(&self, conn: &mut Conn<'_>, scan: &Scan<'_>) -> Result<Vec<Row>> {
        let mut filter = ready(scan.subscriber, scan.types, scan.with_suspects, scan.due_by);
        filter.extend(nameable());
        self.find(conn, filter, first_rows(scan.limit, indexes::claim(), doc! { "dueAt": 1 })).await
    }

    async fn scan_tenants(&self, conn: &mut Conn<'_>, scan: &TenantScan<'_>) -> Result<Vec<Row>> {
        let mut tenants = match scan.tenants.0 {
            Bound::Included(first) => doc! { "$gte": first },
            Bound::Excluded(before) => doc! { "$gt": before },
            Bound::Unbounded => doc! { "$gte": "" },
        };
        match scan.tenants.1 {
            Bound::Included(last) => tenants.insert("$lte", last),
            Bound::Excluded(beyond) => tenants.insert("$lt", beyond),
            Bound::Unbounded => None,
        };
        if !scan.except.is_empty() {
            tenants.insert("$nin", scan.except);
        }
        let mut filter = in_tenant_lanes(scan.subscriber, Some(scan.types));
        filter.insert("tenant", tenants);
        filter.extend(nameable());
        if !scan.with_suspects {
            filter.insert("suspect", false);
        }
        let order = doc! { "tenant": 1, "dueAt": 1 };
        self.find(conn, filter, first_rows(scan.limit, indexes::tenant_lanes(), order)).await
    }

    async fn heads(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        keys: &[UpTo<'_>],
    ) -> Result<Vec<Row>> {
        match keys {
            [] => Ok(Vec::new()),
            [key] => self.open_rows(conn, &[subscriber], &[key.route], 1).await,
            _ if self.is_sharded => self.probe_heads(conn, subscriber, keys).await,
            _ => {
                let routes = any_of(&Vec::from_iter(keys.iter().map(|key| key.route)));
                let filter = doc! { "subscriber": subscriber, "open": true, "route": routes };
                self.skip_to_firsts(conn, filter, indexes::order(), keys.len()).await
            }
        }
    }

    async fn prefixes(&self, conn: &mut Conn<'_>, heads: &[&Row], span: usize) -> Result<Vec<Row>> {
        match heads.first() {
            None => Ok(Vec::new()),
            Some(head) if span == 1 => {
                self.heads(conn, &head.subscriber, &UpTo::first_of(heads.iter().copied())).await
            }
            Some(head) => self.read_prefixes(conn, &head.subscriber, heads, span).await,
        }
    }

    async fn open_rows(
        &self,
        conn: &mut Conn<'_>,
        subscribers: &[&str],
        routes: &[&Route],
        limit: usize,
    ) -> Result<Vec<Row>> {
        let filter =
            doc! { "subscriber": { "$in": subscribers }, "open": true, "route": any_of(routes) };
        self.find(conn, filter, first_rows(limit, indexes::order(), indexes::order())).await
    }

    async fn first_pending(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        after: Option<&Route>,
        limit: usize,
    ) -> Result<RoutePage> {
        let after = after.map_or("", Route::as_str);
        if self.is_sharded {
            return self.probe_pending(conn, subscriber, after, limit).await;
        }
        let filter = pending_after(subscriber, after);
        let rows = self.skip_to_firsts(conn, filter, indexes::state(), limit).await?;
        Ok(RoutePage { is_last: rows.len() < limit, rows })
    }

    async fn subscribers_with(
        &self,
        conn: &mut Conn<'_>,
        subscribers: &[String],
        row_kind: RowKind<'_>,
        limit: usize,
    ) -> Result<Vec<String>> {
        let (filter, index) = of_kind(doc! { "$in": subscribers }, row_kind);
        let pipeline = vec![
            doc! { "$match": filter },
            doc! { "$limit": int(limit) },
            doc! { "$project": { "_id": 0, "value": "$subscriber" } },
        ];
        let found: Vec<Grouped<String>> = self.aggregate(conn, pipeline, index).await?;
        Ok(found.into_iter().map(|it| it.value).collect())
    }

    async fn leased(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        routes: &[&Route],
    ) -> Result<Vec<Row>> {
        let mut filter = in_state(subscriber, DeliveryState::Running);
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
        let (filter, index) = of_kind(subscriber, RowKind::Expired { by: now });
        self.find(conn, filter, first_rows(limit, index, doc! { "route": 1 })).await
    }

    async fn parked_routes(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        after: Option<&Route>,
        rows: usize,
    ) -> Result<Vec<Route>> {
        let route = doc! { "$gt": after.map_or("", Route::as_str) };
        let pipeline = vec![
            doc! { "$match": { "subscriber": subscriber, "lane": "parked", "route": route } },
            doc! { "$sort": { "route": 1 } },
            doc! { "$limit": int(rows) },
            doc! { "$group": { "_id": "$route", "value": { "$first": "$route" } } },
        ];
        let found: Vec<Grouped<Route>> = self.aggregate(conn, pipeline, indexes::parked()).await?;
        let mut routes: Vec<_> = found.into_iter().map(|route| route.value).collect();
        routes.sort();
        Ok(routes)
    }

    async fn put_off(&self, conn: &mut Conn<'_>, query: &PutOffQuery<'_>) -> Result<Vec<Row>> {
        let mut filter = doc! {
            "subscriber": query.subscriber,
            "putOff.cause": documents::cause(query.cause),
            "putOff.since": { "$gte": query.since },
        };
        if let Some((due_by, types)) = query.due {
            filter.extend(doc! { "dueAt": { "$lte": due_by }, "type": { "$in": types } });
        }
        let options = mongo::first(query.limit, indexes::put_off(), doc! { "putOff.since": 1 });
        self.find(conn, filter, options).await
    }

    async fn list(&self, conn: &mut Conn<'_>, listing: &Listing) -> Result<Vec<Row>> {
        let mut common = doc! { "subscriber": &listing.subscriber };
        if let Some(types) = &listing.types {
            // A nested `$or` would keep the server from merging the ranges below.
            let misses = Vec::from_iter(types.iter().map(|asked| of_other_type(asked)));
            common.insert("$nor", [doc! { "$and": misses }].as_slice());
        }
        listing.tenant.as_ref().map(|tenant| common.insert("tenant", tenant));
        listing.published.as_ref().map(|it| common.insert("createdAt", between(it.start, it.end)));
        if let Some(code) = &listing.failure_code {
            common.insert(
                "$expr",
                doc! { "$eq": [{ "$last": "$failures.code" }, { "$literal": code }] },
            );
        }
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
        // One sorted index range for each combination of state and cursor condition. The server
        // merges the ranges.
        let ranges = listing.states.iter().flat_map(|state| {
            places.iter().map(|place| {
                let mut range = common.clone();
                range.insert("state", state.as_str());
                range.extend(place.clone());
                range
            })
        });
        let filter = doc! { "$or": Vec::from_iter(ranges) };
        let options =
            mongo::first(listing.limit, indexes::state(), doc! { "route": 1, "sequence": 1 });
        self.find(conn, filter, options).await
    }

    async fn count(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        row_kind: RowKind<'_>,
        limit: u64,
    ) -> Result<u64> {
        self.count_up_to(conn, &self.deliveries, of_kind(subscriber, row_kind), limit).await
    }

    async fn soonest(&self, conn: &mut Conn<'_>, subscriber: &str) -> Result<Vec<Soonest>> {
        let sample = vec![
            doc! { "$match": { "subscriber": subscriber, "lane": "parked" } },
            doc! { "$limit": SAMPLE },
            doc! { "$group": { "_id": "$type", "dueAt": { "$min": "$dueAt" } } },
        ];
        let mut found: Vec<Soonest> = self.aggregate(conn, sample, indexes::parked()).await?;
        for suspect in [false, true] {
            let mut after = String::new();
            loop {
                let filter = doc! {
                    "subscriber": subscriber,
                    "lane": "ready",
                    "suspect": suspect,
                    "type": { "$gt": after },
                };
                let options = first_rows(1, indexes::claim(), doc! { "type": 1, "dueAt": 1 });
                let Some(row) = self.find(conn, filter, options).await?.pop() else { break };
                after = row.subscribed_as().into();
                found.push(Soonest { event_type: after.clone(), due_at: row.due_at });
            }
        }
        found.append(&mut self.soonest_of_tenants(conn, subscriber).await?);
        Ok(found)
    }

    async fn backlogs(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        sample: usize,
    ) -> Result<Vec<(String, u64)>> {
        let pipeline = vec![
            doc! { "$match": in_state(subscriber, DeliveryState::Pending) },
            doc! { "$limit": int(sample) },
            doc! { "$match": { "tenant": { "$gt": "" } } },
            doc! { "$group": { "_id": "$tenant", "value": { "$sum": 1 } } },
        ];
        let found: Vec<Projected<u64>> = self.aggregate(conn, pipeline, indexes::state()).await?;
        Ok(found.into_iter().map(|it| (it.id, it.value)).collect())
    }

    async fn watch(&self, wake: Wake<'_>, stop: CancellationToken) -> Result<()> {
        let requeued = doc! { "updateDescription.updatedFields.requeues": { "$exists": true } };
        let filter = doc! { "$or": [{ "operationType": "insert" }, requeued] };
        let tell = |heard: Heard| match heard {
            // Through `mongos`, a stream lags by seconds while a shard is idle.
            Heard::Opened { is_waiting } => {
                wake(News::Opened { is_prompt: is_waiting && !self.is_sharded });
            }
            Heard::Changes(changes) => {
                // All are decoded first, so that their subscribers wake together.
                Vec::from_iter(changes.iter().map(news_in)).into_iter().for_each(wake);
            }
        };
        let fields = ["documentKey", "fullDocument"];
        mongo::watch(self.deliveries.clone(), filter, &fields, &tell, stop).await
    }
}

impl MongoStore {
    pub(super) async fn find(
        &self,
        conn: &mut Conn<'_>,
        filter: Document,
        options: FindOptions,
    ) -> Result<Vec<Row>> {
        let rows = self.deliveries.clone_with_type::<RowDocument>();
        let cursor = rows.find(filter).with_options(options).session(&mut *conn.session).await;
        let cursor = self.schema.check_index(cursor).await?;
        collect_salvaging(cursor, conn.session, documents::salvage_row).await
    }

    pub(super) async fn aggregate<T: DeserializeOwned + Send + Sync>(
        &self,
        conn: &mut Conn<'_>,
        pipeline: Vec<Document>,
        index: Document,
    ) -> Result<Vec<T>> {
        collect(self.open_pipeline::<T>(conn, pipeline, index).await?, conn.session).await
    }

    pub(super) async fn open_pipeline<T: DeserializeOwned + Send + Sync>(
        &self,
        conn: &mut Conn<'_>,
        pipeline: Vec<Document>,
        index: Document,
    ) -> Result<SessionCursor<T>> {
        let query = self.deliveries.aggregate(pipeline).hint(options::Hint::Keys(index));
        let query = query.batch_size(BATCH_SIZE).max_time(READ_TIME).with_type::<T>();
        self.schema.check_index(query.session(&mut *conn.session).await).await
    }

    async fn soonest_of_tenants(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
    ) -> Result<Vec<Soonest>> {
        let mut found = Vec::<Soonest>::new();
        loop {
            let after = found.iter().map(|it| it.event_type.as_str()).max().unwrap_or_default();
            let mut filter = in_tenant_lanes(subscriber, None);
            filter.insert("type", doc! { "$gt": after });
            let sample = vec![
                doc! { "$match": filter },
                doc! { "$sort": { "type": 1 } },
                doc! { "$limit": SAMPLE },
                doc! { "$group": { "_id": "$type", "dueAt": { "$min": "$dueAt" } } },
            ];
            let mut page = self.aggregate(conn, sample, indexes::tenant_lanes()).await?;
            if page.is_empty() {
                return Ok(found);
            }
            found.append(&mut page);
        }
    }

    /// Resets the counters and failure lists that have the wrong BSON type. The server refuses
    /// `$inc` or `$push` on such a field, so not even a failure could be stored for the row. After
    /// the reset, the caller's next try succeeds.
    async fn reset_mangled_counters(&self, conn: &mut Conn<'_>, changes: &[Change]) -> Result<()> {
        let targets = Vec::from_iter(changes.iter().flat_map(|change| change.targets.clone()));
        let reset = |field: &str, kind: &str, value: Bson| {
            let mut filter = documents::only(&targets, self.is_sharded);
            filter.insert(field, doc! { "$exists": true, "$not": { "$type": kind } });
            Statement::all(filter, doc! { "$set": { field: value } })
        };
        let counters = ["attempts", "crashes", "requeues", "touches"];
        let mut resets = Vec::from(counters.map(|field| reset(field, "number", 0.into())));
        resets.push(reset("failures", "array", Bson::Array(Vec::new())));
        mongo::update(conn, self.namespace(&self.deliveries), resets).await?;
        Ok(())
    }
}

/// Rows whose event's type is not one that this name or pattern covers.
fn of_other_type(asked: &str) -> Document {
    let covered = match asked.strip_suffix('*') {
        // A type's name is ASCII.
        Some(prefix) => doc! { "$gte": prefix, "$lt": format!("{prefix}\u{7f}") },
        None => doc! { "$eq": asked },
    };
    doc! { "type": { "$not": &covered }, "eventType": { "$not": &covered } }
}

/// Converts a change event. Only an insert carries the whole row. For other changes, only the
/// subscriber is known.
fn news_in(change: &RawDocumentBuf) -> News<'_> {
    let inserted = change.get_document("fullDocument").ok().and_then(|row| {
        Some(News::Inserted(Box::new(
            mongo::decode::<RowDocument>(row.try_into().ok()?).ok()?.into(),
        )))
    });
    let changed = || subscriber_of(change.get_document("documentKey").ok()?.get_str("_id").ok()?);
    inserted.or_else(|| changed().map(News::Subscriber)).unwrap_or(News::Anywhere)
}

pub(super) fn using(index: Document) -> FindOptions {
    let options =
        FindOptions::builder().hint(options::Hint::Keys(index)).projection(doc! { "failures": 0 });
    options.batch_size(BATCH_SIZE).max_time(READ_TIME).build()
}

pub(super) fn first_rows(limit: usize, index: Document, order: Document) -> FindOptions {
    mongo::first_with(limit, index, order, doc! { "failures": 0 })
}

/// The filter for due rows in the ready lane. Each index field before `dueAt` is matched against
/// exact values, so the server can merge sorted index ranges instead of sorting.
fn ready(
    subscriber: impl Into<Bson>,
    types: &[String],
    with_suspects: bool,
    due_by: Timestamp,
) -> Document {
    let suspect = if with_suspects { vec![false, true] } else { vec![false] };
    doc! {
        "subscriber": subscriber.into(),
        "lane": "ready",
        "suspect": { "$in": suspect },
        "type": { "$in": types },
        "dueAt": { "$lte": due_by },
    }
}

fn in_tenant_lanes(subscriber: impl Into<Bson>, types: Option<&[String]>) -> Document {
    let mut filter = doc! { "subscriber": subscriber.into(), "lane": "tenant" };
    types.map(|types| filter.insert("type", doc! { "$in": types }));
    filter
}

/// Excludes the rows whose `_id` or `route` is not a string. No write could address such a row, so
/// it would stay at the front of every scan.
fn nameable() -> Document {
    doc! { "_id": { "$type": "string" }, "route": { "$type": "string" } }
}

fn in_state(subscriber: impl Into<Bson>, state: DeliveryState) -> Document {
    doc! { "subscriber": subscriber.into(), "state": state.as_str() }
}

/// The filter for a kind of row, and the index that it needs.
fn of_kind(subscriber: impl Into<Bson>, row_kind: RowKind<'_>) -> (Document, Document) {
    let subscriber: Bson = subscriber.into();
    match row_kind {
        RowKind::Ready { types, due_by } => {
            (ready(subscriber, types, true, due_by), indexes::claim())
        }
        RowKind::InTenantLanes { types } => {
            (in_tenant_lanes(subscriber, types), indexes::tenant_lanes())
        }
        RowKind::Expired { by } => {
            let mut filter = in_state(subscriber, DeliveryState::Running);
            filter.insert("lease.until", doc! { "$lte": by });
            (filter, indexes::state())
        }
        RowKind::Parked => (doc! { "subscriber": subscriber, "lane": "parked" }, indexes::parked()),
        RowKind::In(state) => (in_state(subscriber, state), indexes::state()),
        RowKind::Retrying => {
            let mut filter = in_state(subscriber, DeliveryState::Pending);
            filter.insert("attempts", doc! { "$gt": 0 });
            (filter, indexes::retrying())
        }
    }
}

pub(super) fn any_of(routes: &[&Route]) -> Document {
    doc! { "$in": Vec::from_iter(routes.iter().map(|route| route.as_str())) }
}

pub(super) fn pending_after(subscriber: &str, route: &str) -> Document {
    let mut filter = in_state(subscriber, DeliveryState::Pending);
    filter.insert("route", doc! { "$gt": route });
    filter
}
