//! What holds up a key.

use std::time::SystemTime;

use super::{Deliveries, Delivery, Operator};
use crate::bus::rates::{pacer_of, rate_of};
use crate::common::clock::Timestamp;
use crate::common::pattern;
use crate::store::{
    DeliveryState, LimitRecord, Rates, Route, Row, Served, Subscription, UpTo, WHOLE,
};
use crate::{Obstacle, ObstacleKind, Result};

const DEAD_LETTERS_SHOWN: usize = 20;

/// Where one key of one subscriber stands.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Explanation {
    /// The key's first unfinished delivery. Without one, nothing waits.
    pub head: Option<Delivery>,
    /// All that stands between that delivery and its completion.
    pub obstacles: Vec<Obstacle>,
    /// The first twenty dead letters that the key has gone on without.
    pub dead_letters: Vec<Delivery>,
}

impl<S: Send + 'static> Operator<S> {
    /// Tells what holds up a key for a subscriber, since when, and what would free it.
    pub async fn why(&self, subscriber: &str, key: &str) -> Result<Explanation> {
        let dead = Deliveries::of(subscriber).key(key).state(DeliveryState::Dead);
        let dead_letters = self.list(&dead).limit(DEAD_LETTERS_SHOWN).await?.items;
        let id = subscriber.to_owned();
        let route = Route::of_key(key);
        let front = self.call(|bus, mut session| async move {
            let store = bus.store();
            let conn = &mut session.conn()?;
            let Some(head) = store.heads(conn, &id, &[UpTo::end(&route)]).await?.pop() else {
                return Ok(None);
            };
            let leased = store.leased(conn, &id, &[&route]).await?;
            Ok(store.full_rows(conn, &[head.target]).await?.pop().map(|head| (head, leased)))
        });
        let Some((head, leased)) = front.await?.filter(|(head, _)| !head.state.is_finished())
        else {
            return Ok(Explanation { head: None, obstacles: Vec::new(), dead_letters });
        };
        let now = self.now().await?;
        let subscription = self.subscription(subscriber).await?;
        let mut obstacles = Vec::from_iter(leased.iter().filter_map(|row| of_lease(row, now)));
        obstacles.extend(of_state(&head, now));
        if !head.is_live(now) {
            obstacles.extend(of_subscriber(&head, &subscription, &self.workers(subscriber).await?));
            for record in self.limits_on(&head).await? {
                obstacles.extend(of_limit(&head, &record, subscription.rates_in_force(), now));
            }
        }
        if obstacles.is_empty() {
            let largest = self.backlogs(subscriber).await?.into_iter().next();
            let other = largest.filter(|(tenant, _)| tenant != head.tenant_name());
            let detail = other
                .map(|(tenant, rows)| format!("the tenant {tenant:?} has at least {rows} pending"));
            obstacles.push(Obstacle {
                detail,
                ..obstacle(ObstacleKind::Backlog, &head, head.due_at, None)
            });
        }
        Ok(Explanation { head: Some(Delivery::of(head)), obstacles, dead_letters })
    }

    async fn limits_on(&self, row: &Row) -> Result<Vec<LimitRecord>> {
        let (id, tenant) = (row.subscriber.clone(), row.tenant.clone());
        self.call(|bus, mut session| async move {
            let names = Vec::from_iter([WHOLE].into_iter().chain(tenant.as_deref()));
            bus.store().limits(&mut session.conn()?, &id, &names).await
        })
        .await
    }
}

fn of_limit(head: &Row, record: &LimitRecord, rates: Rates, now: Timestamp) -> Option<Obstacle> {
    let owner = match record.tenant.as_str() {
        WHOLE => "the subscriber".into(),
        tenant => format!("the tenant {tenant:?}"),
    };
    if let Some(pause) = record.pause_at(now) {
        let until = Some(pause.until).filter(|until| *until < Timestamp::NEVER);
        return Some(Obstacle {
            detail: Some(owner),
            ..obstacle(ObstacleKind::TenantPaused, head, pause.at, until)
        });
    }
    let is_due = head.state == DeliveryState::Pending && head.due_at <= now;
    pacer_of(record, rates).filter(|pacer| is_due && pacer.next > SystemTime::from(now))?;
    let detail = Some(format!("{owner} may start {}", rate_of(record, rates)?));
    Some(Obstacle { detail, ..obstacle(ObstacleKind::RateLimited, head, head.due_at, None) })
}

fn obstacle(kind: ObstacleKind, row: &Row, since: Timestamp, until: Option<Timestamp>) -> Obstacle {
    Obstacle::new(kind, &row.event_id, since, until)
}

fn of_lease(row: &Row, now: Timestamp) -> Option<Obstacle> {
    let lease = row.running()?;
    Some(match row.is_live(now) {
        true => obstacle(ObstacleKind::Running, row, lease.since, None),
        false => obstacle(ObstacleKind::LeaseExpired, row, lease.until, None),
    })
}

fn of_state(head: &Row, now: Timestamp) -> Option<Obstacle> {
    let failed_at = head.failures.last().map_or(head.created_at, |failure| failure.at.into());
    let due_at = Some(head.due_at);
    match head.state {
        DeliveryState::Held => Some(obstacle(ObstacleKind::Held, head, failed_at, None)),
        DeliveryState::Pending if head.due_at <= now => None,
        DeliveryState::Pending if head.attempts > 0 => {
            Some(obstacle(ObstacleKind::Retrying, head, failed_at, due_at))
        }
        DeliveryState::Pending => {
            Some(obstacle(ObstacleKind::Delayed, head, head.created_at, due_at))
        }
        _ => None,
    }
}

fn of_subscriber(head: &Row, subscription: &Subscription, workers: &[Served]) -> Vec<Obstacle> {
    let name = head.subscribed_as();
    let waiting_since = Some(head.created_at);
    let lack = match workers {
        _ if subscription.has_removed(name) => Some(ObstacleKind::Removed),
        [] => Some(ObstacleKind::NoWorker),
        _ if workers.iter().any(|it| subscription.is_handled_by(&it.types, name)) => None,
        _ => Some(ObstacleKind::UnknownType),
    };
    let all = [
        subscription.pause_of(name).map(|pause| (ObstacleKind::Paused, pause.at)),
        subscription.gate.as_ref().map(|gate| (ObstacleKind::Replay, gate.at)),
        lack.zip(waiting_since),
    ];
    let all = all.into_iter().flatten().map(|(kind, since)| obstacle(kind, head, since, None));
    all.chain(of_outage(head, workers)).collect()
}

/// Only if it stops every worker that could run the head.
fn of_outage(head: &Row, workers: &[Served]) -> Option<Obstacle> {
    let able =
        workers.iter().filter(|worker| pattern::any_covers(&worker.types, head.subscribed_as()));
    let outages: Option<Vec<_>> = able.map(|worker| worker.outage.as_ref()).collect();
    let first = outages?.into_iter().min_by_key(|outage| outage.since)?;
    let detail = Some(first.code.clone());
    Some(Obstacle { detail, ..obstacle(ObstacleKind::Unavailable, head, first.since, None) })
}
