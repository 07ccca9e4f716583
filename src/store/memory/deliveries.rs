//! Deliveries in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeBounds;

use async_trait::async_trait;

use super::effects::{changed, passes};
use super::table::first;
use super::{Conn, MemorySession, Step, Tables};
use crate::common::clock::Timestamp;
use crate::store::{
    Change, DeliveryLane, DeliveryQueries, DeliveryState, Effect, Listing, News, PutOffQuery,
    Route, RoutePage, Row, RowKind, Scan, Soonest, Target, TenantScan, UpTo, Wake,
};
use crate::{CancellationToken, Result};

#[async_trait]
impl DeliveryQueries<MemorySession> for Tables {
    async fn apply(
        &self,
        conn: &mut Conn<'_>,
        changes: &[Change],
        now: Timestamp,
    ) -> Result<usize> {
        let mut singles = Vec::new();
        for change in changes {
            singles.extend(change.targets.iter().map(|target| (target, change)));
        }
        let write =
            self.client.write_each(conn.session, "apply", &singles, |db, (target, change)| {
                let Change { guard, effect, .. } = change;
                let edit = |row: &Row| {
                    passes(row, *guard, now).then(|| changed(row.clone(), effect.clone(), now))
                };
                let has_matched = db.edit(self.deliveries, &target.id, edit)?;
                if matches!(effect, Effect::Requeue { .. } | Effect::RunNow | Effect::Rerun { .. })
                    && let Some(row) = db.get(self.deliveries, &target.id).filter(|_| has_matched)
                {
                    let (changes, subscriber) =
                        (self.delivery_changes.clone(), row.subscriber.clone());
                    db.on_commit(move || drop(changes.send(Err(subscriber))));
                }
                Ok(usize::from(has_matched))
            });
        Ok(write.await?.into_iter().sum())
    }

    async fn rows(&self, conn: &mut Conn<'_>, targets: &[Target]) -> Result<Vec<Row>> {
        let read = |db: &Step<'_>| {
            targets.iter().filter_map(|it| db.get(self.deliveries, &it.id).cloned()).collect()
        };
        self.client.read(conn.session, "rows", read).await
    }

    async fn full_rows(&self, conn: &mut Conn<'_>, targets: &[Target]) -> Result<Vec<Row>> {
        self.rows(conn, targets).await
    }

    async fn scan(&self, conn: &mut Conn<'_>, scan: &Scan<'_>) -> Result<Vec<Row>> {
        let read = |db: &Step<'_>| {
            let ready = RowKind::Ready { types: scan.types, due_by: scan.due_by };
            let rows = self.unfinished(db, scan.subscriber).filter(|row| is_of_kind(row, ready));
            first(rows.filter(|row| scan.with_suspects || !row.suspect), scan.limit, |row| {
                row.due_at
            })
        };
        self.client.read(conn.session, "scan", read).await
    }

    async fn scan_tenants(&self, conn: &mut Conn<'_>, scan: &TenantScan<'_>) -> Result<Vec<Row>> {
        let read = |db: &Step<'_>| {
            let rows = self.unfinished(db, scan.subscriber).filter(|row| {
                is_of_kind(row, RowKind::InTenantLanes { types: Some(scan.types) })
                    && (scan.with_suspects || !row.suspect)
                    && RangeBounds::<str>::contains(&scan.tenants, row.tenant_name())
                    && !scan.except.contains(&row.tenant_name())
            });
            first(rows, scan.limit, |row| (row.tenant_name(), row.due_at))
        };
        self.client.read(conn.session, "scan_tenants", read).await
    }

    async fn heads(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        keys: &[UpTo<'_>],
    ) -> Result<Vec<Row>> {
        let routes = Vec::from_iter(keys.iter().map(|key| key.route));
        self.fronts(conn, "heads", &[subscriber], &routes, 1).await
    }

    async fn prefixes(&self, conn: &mut Conn<'_>, heads: &[&Row], span: usize) -> Result<Vec<Row>> {
        let subscriber = heads.first().map_or("", |head| &head.subscriber);
        let routes = Vec::from_iter(heads.iter().map(|head| head.route()));
        self.fronts(conn, "prefixes", &[subscriber], &routes, span).await
    }

    async fn open_rows(
        &self,
        conn: &mut Conn<'_>,
        subscribers: &[&str],
        routes: &[&Route],
        limit: usize,
    ) -> Result<Vec<Row>> {
        let mut rows = self.fronts(conn, "open_rows", subscribers, routes, limit).await?;
        rows.truncate(limit);
        Ok(rows)
    }

    async fn first_pending(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        after: Option<&Route>,
        limit: usize,
    ) -> Result<RoutePage> {
        let read = |db: &Step<'_>| {
            let mut rows = Vec::from_iter(
                self.pending(db, subscriber).filter(|row| Some(row.route()) > after),
            );
            rows.sort_by_key(|row| place(row));
            rows.dedup_by_key(|row| row.route());
            let rows = Vec::from_iter(rows.into_iter().take(limit).cloned());
            RoutePage { is_last: rows.len() < limit, rows }
        };
        self.client.read(conn.session, "first_pending", read).await
    }

    async fn subscribers_with(
        &self,
        conn: &mut Conn<'_>,
        subscribers: &[String],
        row_kind: RowKind<'_>,
        limit: usize,
    ) -> Result<Vec<String>> {
        let is_sought = |row: &&Row| is_of_kind(row, row_kind);
        let read = |db: &Step<'_>| {
            let rows = subscribers.iter().flat_map(|id| self.unfinished(db, id)).filter(is_sought);
            rows.take(limit).map(|row| row.subscriber.clone()).collect()
        };
        self.client.read(conn.session, "owners", read).await
    }

    async fn leased(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        routes: &[&Route],
    ) -> Result<Vec<Row>> {
        let read = |db: &Step<'_>| {
            let routes = BTreeSet::from_iter(routes.iter().copied());
            let leased = self.unfinished(db, subscriber).filter(|row| row.running().is_some());
            first(leased.filter(|row| routes.contains(row.route())), usize::MAX, place)
        };
        self.client.read(conn.session, "leased", read).await
    }

    async fn expired(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        now: Timestamp,
        limit: usize,
    ) -> Result<Vec<Row>> {
        let has_expired = |row: &&Row| is_of_kind(row, RowKind::Expired { by: now });
        let read = |db: &Step<'_>| {
            first(self.unfinished(db, subscriber).filter(has_expired), limit, place)
        };
        self.client.read(conn.session, "expired", read).await
    }

    async fn parked_routes(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        after: Option<&Route>,
        rows: usize,
    ) -> Result<Vec<Route>> {
        let read = |db: &Step<'_>| {
            let parked =
                self.unfinished(db, subscriber).filter(|row| row.is_in(DeliveryLane::Parked));
            let mut routes = Vec::from_iter(parked.map(Row::route));
            routes.sort();
            routes.retain(|route| Some(*route) > after);
            routes.truncate(rows);
            routes.dedup();
            routes.into_iter().cloned().collect()
        };
        self.client.read(conn.session, "parked_routes", read).await
    }

    async fn put_off(&self, conn: &mut Conn<'_>, query: &PutOffQuery<'_>) -> Result<Vec<Row>> {
        let is_wanted = |row: &&Row| {
            row.put_off_for(query.cause).is_some_and(|it| it.since >= query.since)
                && query.due.is_none_or(|(due_by, types)| {
                    row.due_at <= due_by && types.iter().any(|it| it == row.subscribed_as())
                })
        };
        let read = |db: &Step<'_>| {
            let rows = self.unfinished(db, query.subscriber).filter(is_wanted);
            first(rows, query.limit, Row::first_due_at)
        };
        self.client.read(conn.session, "put_off", read).await
    }

    async fn list(&self, conn: &mut Conn<'_>, listing: &Listing) -> Result<Vec<Row>> {
        let is_listed = |row: &&Row| listing.matches(row);
        let read =
            |db: &Step<'_>| first(db.all(self.deliveries).filter(is_listed), listing.limit, place);
        self.client.read(conn.session, "list", read).await
    }

    async fn count(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        row_kind: RowKind<'_>,
        limit: u64,
    ) -> Result<u64> {
        let counts = |row: &&Row| row.subscriber == subscriber && is_of_kind(row, row_kind);
        let read = |db: &Step<'_>| limit.min(db.all(self.deliveries).filter(counts).count() as u64);
        self.client.read(conn.session, "count", read).await
    }

    async fn soonest(&self, conn: &mut Conn<'_>, subscriber: &str) -> Result<Vec<Soonest>> {
        let entry =
            |row: &Row| Soonest { event_type: row.subscribed_as().into(), due_at: row.due_at };
        let read = |db: &Step<'_>| self.pending(db, subscriber).map(entry).collect();
        self.client.read(conn.session, "soonest", read).await
    }

    async fn backlogs(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        sample: usize,
    ) -> Result<Vec<(String, u64)>> {
        let read = |db: &Step<'_>| {
            let mut counts = BTreeMap::<String, u64>::new();
            for tenant in
                self.pending(db, subscriber).take(sample).filter_map(|row| row.tenant.clone())
            {
                *counts.entry(tenant).or_default() += 1;
            }
            Vec::from_iter(counts)
        };
        self.client.read(conn.session, "backlogs", read).await
    }

    async fn watch(&self, wake: Wake<'_>, stop: CancellationToken) -> Result<()> {
        let tell = |change: Option<Result<Box<Row>, String>>| match change {
            Some(Ok(row)) => wake(News::Inserted(row)),
            Some(Err(subscriber)) => wake(News::Subscriber(&subscriber)),
            None => wake(News::Opened { is_prompt: true }),
        };
        self.client.watch(self.delivery_changes.subscribe(), tell, stop).await;
        Ok(())
    }
}

impl Tables {
    /// In the order of their ids.
    fn unfinished<'d>(
        &self,
        db: &'d Step<'_>,
        subscriber: &'d str,
    ) -> impl Iterator<Item = &'d Row> {
        db.active(self.deliveries)
            .filter(move |row| !row.state.is_finished() && row.subscriber == subscriber)
    }

    fn pending<'d>(&self, db: &'d Step<'_>, subscriber: &'d str) -> impl Iterator<Item = &'d Row> {
        self.unfinished(db, subscriber).filter(|row| row.state == DeliveryState::Pending)
    }

    /// The first `span` unfinished rows of each key, by subscriber, route and sequence.
    async fn fronts(
        &self,
        conn: &mut Conn<'_>,
        call: &'static str,
        subscribers: &[&str],
        routes: &[&Route],
        span: usize,
    ) -> Result<Vec<Row>> {
        let keyed = routes.iter().copied().filter(|route| route.is_keyed());
        let keys = BTreeSet::from_iter(keyed);
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let read = |db: &Step<'_>| {
            let mut by_key = BTreeMap::<_, Vec<_>>::new();
            for row in subscribers.iter().flat_map(|id| self.unfinished(db, id)) {
                if keys.contains(row.route()) {
                    by_key.entry((&row.subscriber, row.route())).or_default().push(row);
                }
            }
            by_key.into_values().flat_map(|rows| first(rows, span, |row| row.sequence)).collect()
        };
        self.client.read(conn.session, call, read).await
    }
}

fn place(row: &Row) -> (&Route, i64) {
    (row.route(), row.sequence)
}

fn is_of_kind(row: &Row, row_kind: RowKind<'_>) -> bool {
    let is_among = |types: &[String]| types.iter().any(|it| it == row.subscribed_as());
    match row_kind {
        RowKind::Ready { types, due_by } => {
            row.is_in(DeliveryLane::Ready) && row.due_at <= due_by && is_among(types)
        }
        RowKind::InTenantLanes { types } => {
            row.is_in(DeliveryLane::Tenant) && types.is_none_or(is_among)
        }
        RowKind::Expired { by } => row.running().is_some_and(|lease| lease.until <= by),
        RowKind::Parked => row.is_in(DeliveryLane::Parked),
        RowKind::In(state) => row.state == state,
        RowKind::Retrying => row.state == DeliveryState::Pending && row.attempts > 0,
    }
}
