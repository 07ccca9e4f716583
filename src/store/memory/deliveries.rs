//! Deliveries in memory.

use std::collections::HashSet;
use std::ops::RangeBounds;

use async_trait::async_trait;

use super::{MemorySession, Tables};
use crate::CancellationToken;
use crate::common::clock::Timestamp;
use crate::store::{
    Among, Change, DeliveryLane, DeliveryQueries, DeliveryState, Effect, FinalState, Guard,
    Listing, PutOff, PutOffCause, Route, RoutePage, Row, Scan, Soonest, Sought, Tally, Target,
    TenantScan, UpTo, Wake,
};
use crate::{Failure, Result};

type Conn<'s> = crate::common::session::Conn<'s, MemorySession>;

#[async_trait]
impl DeliveryQueries<MemorySession> for Tables {
    async fn apply(
        &self,
        conn: &mut Conn<'_>,
        changes: &[Change],
        now: Timestamp,
    ) -> Result<usize> {
        let mut rows = self.deliveries.view(conn.session);
        let mut matched = 0;
        for Change { targets, guard, effect } in changes {
            for target in targets {
                if let Some(row) = rows.get(&target.id).filter(|row| passes(row, *guard, now)) {
                    let changed = changed(row.clone(), effect.clone(), now);
                    rows.put(&target.id, Some(changed))?;
                    matched += 1;
                }
            }
        }
        Ok(matched)
    }

    async fn rows(&self, conn: &mut Conn<'_>, targets: &[Target]) -> Result<Vec<Row>> {
        let rows = self.deliveries.view(conn.session);
        Ok(targets.iter().filter_map(|target| rows.get(&target.id).cloned()).collect())
    }

    async fn full_rows(&self, conn: &mut Conn<'_>, targets: &[Target]) -> Result<Vec<Row>> {
        self.rows(conn, targets).await
    }

    async fn scan(&self, conn: &mut Conn<'_>, scan: &Scan<'_>) -> Result<Vec<Row>> {
        let mut rows = self.select(conn, scan.subscriber, |row| {
            is_ready(row, scan.types, scan.due_by) && (scan.with_suspects || !row.suspect)
        });
        rows.sort_by(|a, b| (a.due_at, &a.target.id).cmp(&(b.due_at, &b.target.id)));
        rows.truncate(scan.limit);
        Ok(rows)
    }

    async fn scan_tenants(&self, conn: &mut Conn<'_>, scan: &TenantScan<'_>) -> Result<Vec<Row>> {
        let mut rows = self.select(conn, scan.subscriber, |row| {
            is_in_tenant_lane(row, Some(scan.types))
                && (scan.with_suspects || !row.suspect)
                && RangeBounds::<str>::contains(&scan.tenants, row.tenant_name())
                && !scan.except.contains(&row.tenant_name())
        });
        rows.sort_by(|a, b| {
            (&a.tenant, a.due_at, &a.target.id).cmp(&(&b.tenant, b.due_at, &b.target.id))
        });
        rows.truncate(scan.limit);
        Ok(rows)
    }

    async fn heads(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        keys: &[UpTo<'_>],
    ) -> Result<Vec<Row>> {
        Ok(self.first_open(conn, subscriber, keys.iter().map(|key| key.route).collect(), 1))
    }

    async fn prefixes(&self, conn: &mut Conn<'_>, heads: &[&Row], span: usize) -> Result<Vec<Row>> {
        let subscriber = heads.first().map_or("", |head| &head.subscriber);
        Ok(self.first_open(conn, subscriber, heads.iter().map(|head| head.route()).collect(), span))
    }

    async fn open_rows(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        routes: &[&Route],
        limit: usize,
    ) -> Result<Vec<Row>> {
        let mut rows = self.first_open(conn, subscriber, routes.iter().copied().collect(), limit);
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
        let mut rows = self.select(conn, subscriber, |row| {
            row.state == DeliveryState::Pending && Some(row.route()) > after
        });
        rows.dedup_by(|later, first| later.route() == first.route());
        rows.truncate(limit);
        Ok(RoutePage { is_last: rows.len() < limit, rows })
    }

    async fn owners(
        &self,
        conn: &mut Conn<'_>,
        subscribers: &[String],
        sought: Sought<'_>,
        limit: usize,
    ) -> Result<Vec<String>> {
        let is_sought = |row: &Row| match sought {
            Sought::Ready { types, due_by } => is_ready(row, types, due_by),
            Sought::InTenantLanes { types } => is_in_tenant_lane(row, types),
            Sought::Expired { by } => row.running().is_some_and(|lease| lease.until <= by),
            Sought::Parked => row.is_in(DeliveryLane::Parked),
        };
        let rows = subscribers.iter().flat_map(|id| self.select(conn, id, is_sought));
        Ok(rows.take(limit).map(|row| row.subscriber).collect())
    }

    async fn leased(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        routes: &[&Route],
    ) -> Result<Vec<Row>> {
        Ok(self.select(conn, subscriber, |row| {
            row.running().is_some() && routes.contains(&row.route())
        }))
    }

    async fn expired(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        now: Timestamp,
        limit: usize,
    ) -> Result<Vec<Row>> {
        let mut rows = self
            .select(conn, subscriber, |row| row.running().is_some_and(|lease| lease.until <= now));
        rows.truncate(limit);
        Ok(rows)
    }

    async fn parked_routes(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        among: Among<'_>,
    ) -> Result<Vec<Route>> {
        let parked =
            self.select(conn, subscriber, |row| row.is_in(DeliveryLane::Parked)).into_iter();
        let parked = parked.map(|row| row.target.route);
        let mut routes: Vec<_> = match among {
            Among::These(routes) => parked.filter(|route| routes.contains(&route)).collect(),
            Among::Page { after, rows } => {
                parked.filter(|route| Some(route) > after).take(rows).collect()
            }
        };
        routes.dedup();
        Ok(routes)
    }

    async fn list(&self, conn: &mut Conn<'_>, listing: &Listing) -> Result<Vec<Row>> {
        let mut rows = self.select(conn, &listing.subscriber, |row| listing.matches(row));
        rows.truncate(listing.limit);
        Ok(rows)
    }

    async fn count(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        tally: Tally<'_>,
        limit: u64,
    ) -> Result<u64> {
        let rows = self.select(conn, subscriber, |row| match tally {
            Tally::In(state) => row.state == state,
            Tally::Ready { types, due_by } => is_ready(row, types, due_by),
            Tally::InTenantLanes => is_in_tenant_lane(row, None),
            Tally::Parked => row.is_in(DeliveryLane::Parked),
            Tally::Retrying => row.state == DeliveryState::Pending && row.attempts > 0,
        });
        Ok(limit.min(rows.len() as u64))
    }

    async fn soonest(&self, conn: &mut Conn<'_>, subscriber: &str) -> Result<Vec<Soonest>> {
        let pending =
            self.select(conn, subscriber, |row| row.state == DeliveryState::Pending).into_iter();
        Ok(pending
            .map(|row| Soonest { event_type: row.subscribed_as().into(), due_at: row.due_at })
            .collect())
    }

    /// Publishers wake the workers of their own bus, and other buses poll.
    async fn watch(&self, _: Wake<'_>, stop: CancellationToken) -> Result<()> {
        stop.cancelled().await;
        Ok(())
    }
}

impl Tables {
    /// A subscriber's matching rows, by route and sequence.
    pub(super) fn select(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        keep: impl Fn(&Row) -> bool,
    ) -> Vec<Row> {
        let view = self.deliveries.view(conn.session);
        let mut rows: Vec<_> =
            view.all().filter(|row| row.subscriber == subscriber && keep(row)).cloned().collect();
        rows.sort_by(|a, b| (a.route(), a.sequence).cmp(&(b.route(), b.sequence)));
        rows
    }

    fn first_open(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        routes: HashSet<&Route>,
        span: usize,
    ) -> Vec<Row> {
        let open = self.select(conn, subscriber, |row| {
            !row.state.is_finished() && row.route().is_keyed() && routes.contains(row.route())
        });
        let keys = open.chunk_by(|a, b| a.route() == b.route());
        keys.flat_map(|rows| rows.iter().take(span).cloned()).collect()
    }
}

fn is_ready(row: &Row, types: &[String], due_by: Timestamp) -> bool {
    row.is_in(DeliveryLane::Ready)
        && row.due_at <= due_by
        && types.iter().any(|it| it == row.subscribed_as())
}

fn is_in_tenant_lane(row: &Row, types: Option<&[String]>) -> bool {
    row.is_in(DeliveryLane::Tenant)
        && types.is_none_or(|types| types.iter().any(|it| it == row.subscribed_as()))
}

fn passes(row: &Row, guard: Guard, now: Timestamp) -> bool {
    let is_live = row.lease.is_some_and(|lease| lease.until > now);
    match guard {
        Guard::Due { suspect } => {
            row.state == DeliveryState::Pending && row.due_at <= now && row.suspect == suspect
        }
        Guard::Holder(token) => row.is_held_by(token),
        Guard::LiveHolder(token) => row.is_held_by(token) && is_live,
        Guard::ExpiredHolder(token) => row.is_held_by(token) && !is_live,
        Guard::PendingReplay => row.state == DeliveryState::Pending && row.replayed.is_some(),
        Guard::HookDueAt(due_at) => {
            row.put_off_for(PutOffCause::Hook).is_some() && row.due_at == due_at
        }
        Guard::In(state) => row.state == state,
    }
}

fn changed(row: Row, effect: Effect, now: Timestamp) -> Row {
    let enter = |row: Row, state: DeliveryState| Row {
        state,
        lane: DeliveryLane::Ready,
        finished_at: state.is_finished().then_some(now),
        ..row
    };
    let unleased = |row: Row| Row { lease: None, ..row };
    let passed = |row: Row| Row { suspect: false, crashes: 0, ..row };
    let attempts = row.attempts + 1;
    let crashes = row.crashes + 1;
    match effect {
        Effect::Lease(lease) => enter(Row { lease: Some(lease), ..row }, DeliveryState::Running),
        Effect::Extend { until, session } => {
            let mut row = row;
            if let Some(lease) = &mut row.lease {
                lease.until = until.max(lease.until);
                lease.session = session.or(lease.session);
            }
            row
        }
        Effect::Release => enter(unleased(row), DeliveryState::Pending),
        Effect::Finish(finish) => {
            let ended = match finish.final_state().clone() {
                FinalState::Complete => passed(Row { attempts, ..row }),
                FinalState::Fail { failure, .. } => {
                    passed(record(Row { attempts, ..row }, failure))
                }
                FinalState::Crash { failure, .. } => {
                    unleased(record(Row { crashes, ..row }, failure))
                }
                FinalState::HookDone(_) => row,
                FinalState::Bury(failure) => unleased(record(row, failure)),
                FinalState::Cancel => unleased(row),
            };
            let ended = match finish.final_state().awaits_hook() {
                true => put_off_until(ended, now, PutOff::new(PutOffCause::Hook, now)),
                false => Row { put_off: None, ..ended },
            };
            enter(ended, finish.final_state().state())
        }
        Effect::Reschedule { due_at, failure, put_off } => {
            let row = match failure {
                Some(failure) => record(Row { attempts, ..row }, failure),
                None => row,
            };
            enter(passed(put_off_until(row, due_at, put_off)), DeliveryState::Pending)
        }
        Effect::RescheduleHook { due_at, put_off } => put_off_until(row, due_at, put_off),
        Effect::Recover { crash: None } => {
            enter(unleased(Row { suspect: true, ..row }), DeliveryState::Pending)
        }
        Effect::Recover { crash: Some(failure) } => enter(
            unleased(record(Row { suspect: true, crashes, ..row }, failure)),
            DeliveryState::Pending,
        ),
        Effect::Suspect { again } => {
            Row { suspect: true, crashes: row.crashes.max(again.into()), ..row }
        }
        Effect::Requeue { keeps_delay, .. } => {
            let due_at = if keeps_delay { row.due_at } else { now };
            enter(
                unleased(Row { attempts: 0, crashes: 0, due_at, put_off: None, ..row }),
                DeliveryState::Pending,
            )
        }
        Effect::RunNow => Row { due_at: now, ..row },
        Effect::Rerun { replayed, .. } => enter(
            Row { attempts: 0, due_at: now, put_off: None, replayed: Some(replayed), ..row },
            DeliveryState::Pending,
        ),
        Effect::Refile { pattern, .. } => Row { pattern, ..row },
        Effect::Park => Row { lane: DeliveryLane::Parked, ..row },
        Effect::Sort => Row { lane: DeliveryLane::Tenant, ..row },
        Effect::Unpark => Row { lane: DeliveryLane::Ready, ..row },
        Effect::ReplaceFailures(failures) => Row { failures, ..row },
        Effect::Touch => row,
    }
}

fn record(mut row: Row, failure: Failure) -> Row {
    failure.add_to(&mut row.failures);
    row
}

fn put_off_until(row: Row, due_at: Timestamp, put_off: PutOff) -> Row {
    Row { due_at, put_off: Some(put_off.into()), ..row }
}
