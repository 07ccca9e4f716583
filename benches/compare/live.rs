//! Live traffic: business transactions with one event each, and subscribers that keep up.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::Result;
use mongodb::Database;
use relaybus::RelayBus;
use relaybus::testing::MongoServer;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use crate::crew::PATIENCE;
use crate::handlers::{Kind, Work};
use crate::interfaces::Interface;
use crate::publishing::{PUBLISHERS, insert_order};
use crate::sample::{Sample, percentile_ms};
use crate::server;
use crate::stage::Stage;
use crate::tick::{Tick, now};

/// Time for new workers to come to rest, and to learn of each other.
const WARM_UP: Duration = Duration::from_secs(3);
const STEADY_RATE: u32 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Traffic {
    pub subscribers: u32,
    pub replicas: usize,
    pub work: Work,
    /// Without a number, each order has a key of its own.
    pub keys: Option<u32>,
    /// Whether orders come at a low and even rate, and not as fast as they can.
    pub is_steady: bool,
    /// Without one, each order publishes an event for the subscribers.
    pub interface: Option<Interface>,
}

impl Traffic {
    pub const fn full(subscribers: u32, replicas: usize) -> Self {
        let (work, keys, interface) = (Work::Nothing, None, None);
        Self { subscribers, replicas, work, keys, is_steady: false, interface }
    }

    pub const fn through(self, interface: Interface) -> Self {
        Self { interface: Some(interface), ..self }
    }

    pub const fn steady(subscribers: u32, replicas: usize) -> Self {
        Self { is_steady: true, ..Self::full(subscribers, replicas) }
    }

    /// Orders a second until all are handled. At the steady rate, it is the commands for each order.
    pub async fn measure(self) -> Result<Sample> {
        let Self { subscribers, replicas, work, is_steady, .. } = self;
        let orders = if is_steady { 6 * STEADY_RATE } else { 6000 };
        let kind = match self.interface {
            Some(interface) => Kind::Through(interface, work),
            None => Kind::Live { subscribers, events: orders, work },
        };
        let stage = Stage::on(MongoServer::shared().await?, kind).await?;
        let mut crew = stage.start(kind, replicas).await?;
        sleep(WARM_UP).await;
        let (commands, cpu) =
            (server::commands(&stage.db).await?, server::cpu_seconds(&stage.db).await?);
        let begun = self.place_orders(orders, &stage.db, &stage.bus).await?;
        let progress = crew.reach(orders * subscribers, PATIENCE).await;
        let commands = (server::commands(&stage.db).await? - commands) / f64::from(orders);
        let cpu = (server::cpu_seconds(&stage.db).await? - cpu) / f64::from(orders);
        let outcome = crew.stop(progress).await?;

        let wait = |(time, item): &(u64, u32)| time.saturating_sub(begun[(item % orders) as usize]);
        let waits = Vec::from_iter(outcome.calls.iter().map(wait));
        let took = outcome.calls.last().map_or(0, |(time, _)| time - begun[0]);
        let rate = f64::from(progress.handled / subscribers) * 1e6 / took as f64;
        Ok(outcome
            .sample(if is_steady { commands } else { rate })
            .note("commands", commands)
            .note("server_ms", cpu * 1000.0)
            .note("p50_ms", percentile_ms(&waits, 50))
            .note("p99_ms", percentile_ms(&waits, 99))
            .note("least_share", outcome.per_item(outcome.fewest_calls as f64)))
    }

    /// Gives the time at which each order's transaction began, plus the delay of its work.
    async fn place_orders(self, orders: u32, db: &Database, bus: &RelayBus) -> Result<Vec<u64>> {
        let (next, started) = (Arc::new(AtomicU32::new(0)), Instant::now());
        let delay = self.interface.map_or(0, |it| it.delay().as_micros() as u64);
        let publisher = |_| {
            let (next, db, bus) = (next.clone(), db.clone(), bus.clone());
            async move {
                let mut begun = Vec::new();
                while let Some(n) =
                    Some(next.fetch_add(1, Ordering::Relaxed)).filter(|n| *n < orders)
                {
                    if self.is_steady {
                        sleep_until(started + Duration::from_secs(n.into()) / STEADY_RATE).await;
                    }
                    begun.push((n, now() + delay));
                    let (db, tick) = (db.clone(), Tick::new(n, self.keys.or(Some(orders))));
                    bus.transaction(async move |tx| {
                        insert_order(&db, n, tx.session()).await?;
                        match self.interface {
                            Some(interface) => interface.write(tick, &db, tx).await,
                            None => Ok(tx.publish(tick).await.map(drop)?),
                        }
                    })
                    .await?;
                }
                anyhow::Ok(begun)
            }
        };
        let all = JoinSet::from_iter((0..PUBLISHERS).map(publisher)).join_all().await;
        let mut begun = all.into_iter().collect::<Result<Vec<_>>>()?.concat();
        begun.sort_unstable();
        Ok(begun.into_iter().map(|(_, time)| time).collect())
    }
}
