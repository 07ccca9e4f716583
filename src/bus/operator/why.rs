//! What holds up a key.

use super::stats::served;
use super::waits::{of_limit, of_put_off, of_subscriber};
use super::{Deliveries, Delivery, Operator};
use crate::common::clock::Timestamp;
use crate::common::pattern;
use crate::store::{DeliveryState, LimitRecord, PutOffCause, Route, Row, Served, UpTo, WHOLE};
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
    /// The key's first twenty dead letters that do not hold it back.
    pub dead_letters: Vec<Delivery>,
}

impl<S: Send + 'static> Operator<S> {
    /// Tells what holds up a key for a subscriber, since when, and what would free it.
    pub async fn why(&self, subscriber: &str, key: &str) -> Result<Explanation> {
        self.explain(subscriber, Route::of_key(key), Deliveries::of(subscriber).key(key)).await
    }

    /// Like `why`, for an event without a key.
    #[cfg(feature = "dashboard")]
    pub(crate) async fn why_unkeyed(
        &self,
        subscriber: &str,
        event_id: &str,
    ) -> Result<Explanation> {
        let of_event = Deliveries::of(subscriber).event(event_id);
        self.explain(subscriber, Route::of(None, event_id), of_event).await
    }

    async fn explain(
        &self,
        subscriber: &str,
        route: Route,
        of_route: Deliveries,
    ) -> Result<Explanation> {
        let dead = of_route.state(DeliveryState::Dead);
        let dead_letters = self.list(&dead).limit(DEAD_LETTERS_SHOWN).await?.items;
        let id = subscriber.to_owned();
        let front = self.call(|bus, mut session| async move {
            let store = bus.store();
            let conn = &mut session.conn()?;
            let head = match route.unkeyed_target(&id) {
                Some(only) => Some(only),
                None => {
                    store.heads(conn, &id, &[UpTo::end(&route)]).await?.pop().map(|it| it.target)
                }
            };
            let Some(head) = head else { return Ok(None) };
            let leased = store.leased(conn, &id, &[&route]).await?;
            Ok(store.full_rows(conn, &[head]).await?.pop().map(|head| (head, leased)))
        });
        let Some((head, leased)) = front.await?.filter(|(head, _)| !head.state.is_finished())
        else {
            return Ok(Explanation { head: None, obstacles: Vec::new(), dead_letters });
        };
        let (head, now) = (self.shown(head).await, self.now().await?);
        let subscription = self.subscription(subscriber).await?;
        let workers = served(&self.live_workers(now).await?, subscriber);
        let mut obstacles = Vec::from_iter(leased.iter().filter_map(|row| of_lease(row, now)));
        obstacles.extend(of_put_off(&head, &subscription, &workers, now));
        obstacles.extend(of_state(&head, now));
        if !head.is_live(now) {
            let name = head.subscribed_as();
            let mut general = of_subscriber(name, head.created_at, &subscription, &workers, now);
            let due_since =
                Some(head.due_at).filter(|at| head.state == DeliveryState::Pending && *at <= now);
            for record in self.limits_on(&head).await? {
                general.extend(of_limit(&record, due_since, subscription.rates_in_force(), now));
            }
            if obstacles.iter().all(|it| it.kind != ObstacleKind::Unavailable) {
                general.extend(self.outage_before(&head, &workers).await?);
            }
            obstacles
                .extend(general.into_iter().map(|it| Obstacle { id: head.event_id.clone(), ..it }));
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

    /// An outage that blocks `head`, which is so only if every worker that could run it reports
    /// one. The description of the outage comes from a row that was put off because of it, if there
    /// is one.
    async fn outage_before(&self, head: &Row, workers: &[Served]) -> Result<Option<Obstacle>> {
        let able = workers.iter().filter(|it| pattern::any_covers(&it.types, head.subscribed_as()));
        let outages: Option<Vec<_>> = able.map(|worker| worker.outage.as_ref()).collect();
        let Some(first) = outages.into_iter().flatten().min_by_key(|outage| outage.since) else {
            return Ok(None);
        };
        let rows = self.longest_put_off(&head.subscriber).await?;
        let answer =
            rows.iter().find_map(|row| row.put_off_for(PutOffCause::Outage)?.answer.as_ref());
        let detail = Some(answer.map_or_else(|| first.code.clone(), ToString::to_string));
        Ok(Some(Obstacle {
            detail,
            ..obstacle(ObstacleKind::Unavailable, head, first.since, None)
        }))
    }

    async fn limits_on(&self, row: &Row) -> Result<Vec<LimitRecord>> {
        let (id, tenant) = (row.subscriber.clone(), row.tenant.clone());
        self.call(|bus, mut session| async move {
            let names = Vec::from_iter([WHOLE].into_iter().chain(tenant.as_deref()));
            bus.limits().limits(&mut session.conn()?, &id, &names).await
        })
        .await
    }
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
        DeliveryState::Pending if head.due_at <= now || head.put_off.is_some() => None,
        // Formats 1 and 2 did not mark what was put off.
        DeliveryState::Pending if head.attempts > 0 => {
            Some(obstacle(ObstacleKind::Retrying, head, failed_at, due_at))
        }
        DeliveryState::Pending => {
            Some(obstacle(ObstacleKind::Delayed, head, head.created_at, due_at))
        }
        _ => None,
    }
}
