//! Why a subscriber's work is put off, and since when.

use std::time::{Duration, SystemTime};

use super::Operator;
use crate::bus::rates::{pacer_of, rate_of};
use crate::common::clock::Timestamp;
use crate::store::{
    LimitRecord, PutOffCause, PutOffQuery, Rates, Row, Served, Soonest, Subscription, WHOLE,
};
use crate::{Obstacle, ObstacleKind, Result};

/// How many pending deliveries are sampled to find the tenants that have a backlog.
const SAMPLED_ROWS: usize = 1000;

/// If a dead letter's hook has neither failed nor committed after this long, either no worker calls
/// it, or it crashes the workers that do.
const FIRST_CALL_TIME: Duration = Duration::from_secs(60);

/// Why a subscriber's work waits. For each cause, it has the wait that began first.
pub(super) struct Waits {
    pub obstacles: Vec<Obstacle>,
    /// How long the oldest work has been due. Work that a handler has put off without spending an
    /// attempt still counts as due.
    pub lag: Option<Duration>,
}

impl<S: Send + 'static> Operator<S> {
    pub(super) async fn waits(
        &self,
        subscription: &Subscription,
        workers: &[Served],
        soonest: &[Soonest],
    ) -> Result<Waits> {
        let now = self.now().await?;
        let put_off = self.longest_put_off(&subscription.id).await?;
        let unsettled = put_off.iter().filter(|row| row.put_off_for(PutOffCause::Hook).is_none());
        let due = soonest.iter().filter(|it| it.due_at <= now);
        let times = due.clone().map(|it| it.due_at).chain(unsettled.map(Row::lags_since));
        let first_due = times.min().filter(|at| *at <= now);

        let mut obstacles = Vec::new();
        for Soonest { event_type, due_at } in due {
            obstacles.extend(of_subscriber(event_type, *due_at, subscription, workers, now));
        }
        // `Stats::workers` already shows that there is no worker, and a worker that only drains
        // writes no heartbeat, so it would look absent.
        obstacles.retain(|it| it.kind != ObstacleKind::NoWorker);
        obstacles
            .extend(put_off.iter().filter_map(|row| of_put_off(row, subscription, workers, now)));
        if let Some(first_due) = first_due {
            obstacles.extend(self.limits_in_the_way(subscription, first_due, now).await?);
        }
        let obstacles = Obstacle::first_of_each_kind(obstacles);
        Ok(Waits { obstacles, lag: first_due.map(|due_at| now.since(due_at)) })
    }

    /// For each cause, the row that has been put off for longest.
    pub(super) async fn longest_put_off(&self, subscriber: &str) -> Result<Vec<Row>> {
        use PutOffCause::{Deferred, Hook, Outage, Retry};
        let (id, operator) = (subscriber.to_owned(), self.clone());
        self.call(|bus, mut session| async move {
            let mut rows = Vec::new();
            for cause in [Retry, Deferred, Outage, Hook] {
                let since = Timestamp(0);
                let query = PutOffQuery { subscriber: &id, cause, since, due: None, limit: 1 };
                for row in bus.store().put_off(&mut session.conn()?, &query).await? {
                    rows.push(operator.shown(row).await);
                }
            }
            Ok(rows)
        })
        .await
    }

    /// The limit on the whole subscriber, and those pauses and limits of tenants that hold work back now.
    async fn limits_in_the_way(
        &self,
        subscription: &Subscription,
        first_due: Timestamp,
        now: Timestamp,
    ) -> Result<Vec<Obstacle>> {
        let rates = subscription.rates_in_force();
        if !subscription.by_tenant && rates.all.is_none() {
            return Ok(Vec::new());
        }
        let id = subscription.id.clone();
        self.call(|bus, mut session| async move {
            let (store, conn) = (bus.store(), &mut session.conn()?);
            let backlogs = store.backlogs(conn, &id, SAMPLED_ROWS).await?;
            let tenants = backlogs.iter().map(|(tenant, _)| tenant.as_str());
            let records =
                bus.limits().limits(conn, &id, &Vec::from_iter(tenants.chain([WHOLE]))).await?;
            Ok(records.iter().filter_map(|it| of_limit(it, Some(first_due), rates, now)).collect())
        })
        .await
    }
}

/// The obstacle that explains why a worker has put this row off. It is `None` if the row is not put
/// off, or if that cause does not hold it up at present.
pub(super) fn of_put_off(
    row: &Row,
    subscription: &Subscription,
    workers: &[Served],
    now: Timestamp,
) -> Option<Obstacle> {
    let put_off = row.put_off.as_deref()?;
    let kind = match put_off.cause {
        PutOffCause::Retry => ObstacleKind::Retrying,
        PutOffCause::Deferred => ObstacleKind::Deferred,
        PutOffCause::Outage => ObstacleKind::Unavailable,
        PutOffCause::Hook => ObstacleKind::HookFailing,
    };
    // After an outage, the rows that met it wait for their turn like any others.
    let is_over = kind == ObstacleKind::Unavailable
        && row.due_at <= now
        && subscription.handler_pause_at(now).is_none()
        && !workers.is_empty()
        && workers.iter().all(|worker| worker.outage.is_none());
    // A hook is first called moments after the delivery becomes a dead letter, unless a pause or a
    // replay holds it back. Neither wait means that the hook is failing.
    let is_fresh = kind == ObstacleKind::HookFailing
        && put_off.answer.is_none()
        && (now.since(put_off.since) < FIRST_CALL_TIME
            || !subscription.is_open_for(row.subscribed_as()));
    let answer = match kind {
        ObstacleKind::Retrying => row.failures.last(),
        _ => put_off.answer.as_ref(),
    };
    // During an outage, or while a hook fails, the due time is only that of the next try. It does
    // not tell when the wait will end.
    let has_end = matches!(kind, ObstacleKind::Retrying | ObstacleKind::Deferred);
    let until = Some(row.due_at).filter(|at| has_end && *at > now && row.running().is_none());
    (!is_over && !is_fresh).then(|| Obstacle {
        detail: answer.map(ToString::to_string),
        ..Obstacle::new(kind, &row.event_id, put_off.since, until)
    })
}

/// The obstacle that a tenant's pause or a rate limit puts in the way of pending work. `due_since`
/// is when that work became due. A rate limit is no obstacle to work that is not due.
pub(super) fn of_limit(
    record: &LimitRecord,
    due_since: Option<Timestamp>,
    rates: Rates,
    now: Timestamp,
) -> Option<Obstacle> {
    let owner = match record.tenant.as_str() {
        WHOLE => "the subscriber".into(),
        tenant => format!("the tenant {tenant:?}"),
    };
    if let Some(pause) = record.pause_at(now) {
        return Some(of_pause(ObstacleKind::TenantPaused, pause.at, pause.until, owner));
    }
    pacer_of(record, rates).filter(|pacer| pacer.next > SystemTime::from(now))?;
    let detail = Some(format!("{owner} may start {}", rate_of(record, rates)?));
    Some(Obstacle { detail, ..Obstacle::new(ObstacleKind::RateLimited, "", due_since?, None) })
}

fn of_pause(kind: ObstacleKind, at: Timestamp, until: Timestamp, detail: String) -> Obstacle {
    let until = Some(until).filter(|until| *until < Timestamp::NEVER);
    Obstacle { detail: Some(detail), ..Obstacle::new(kind, "", at, until) }
}

/// The obstacles that keep the subscriber from running any work of the event type or pattern
/// `name`. An obstacle with no start time of its own is dated `waiting_since`.
pub(super) fn of_subscriber(
    name: &str,
    waiting_since: Timestamp,
    subscription: &Subscription,
    workers: &[Served],
    now: Timestamp,
) -> Vec<Obstacle> {
    let lack = match workers {
        _ if subscription.has_removed(name) => Some(ObstacleKind::Removed),
        [] => Some(ObstacleKind::NoWorker),
        _ if workers.iter().any(|it| subscription.is_handled_by(&it.types, name)) => None,
        _ => Some(ObstacleKind::UnknownType),
    };
    let all = [
        subscription.pause_of(name).map(|pause| (ObstacleKind::Paused, pause.at)),
        subscription.gate.as_ref().map(|gate| (ObstacleKind::Replay, gate.at)),
        lack.map(|kind| (kind, waiting_since)),
    ];
    let all = all.into_iter().flatten().map(|(kind, since)| Obstacle::new(kind, "", since, None));
    let by_handler = subscription.handler_pause_at(now);
    all.chain(
        by_handler.map(|it| of_pause(ObstacleKind::Paused, it.at, it.until, it.reason.clone())),
    )
    .collect()
}
