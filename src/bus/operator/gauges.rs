//! The numbers that the bus's gauges show.

use super::Operator;
use super::stats::{count_due, served, sorted};
use crate::Result;
use crate::common::telemetry::{GaugeValues, ages};
use crate::store::{BusHeartbeat, DeliveryState, RowKind, Subscription};
use crate::worker::reads_gauges;

impl<S: Send + 'static> Operator<S> {
    /// Reads the gauge values of the intake and of every subscriber. Only one live worker has the
    /// job of reading them, and any other `worker` gets an empty list.
    pub(in crate::bus) async fn gauge_values(&self, worker: &str) -> Result<Vec<GaugeValues>> {
        let now = self.now().await?;
        let live = self.live_workers(now).await?;
        if !reads_gauges(worker, &live) {
            return Ok(Vec::new());
        }
        let intake = self.intake(None).await?;
        let mut all = vec![GaugeValues {
            kind: "intake",
            name: "intake".into(),
            backlog: intake.waiting,
            oldest_due: intake.oldest,
            dead_letters: intake.set_aside,
            workers: live.len().max(1) as u64,
            waits: ages(&self.firing_waits().await?, now.into()),
            ..GaugeValues::default()
        }];
        for subscription in self.peek().await?.iter().filter(|it| !it.removed) {
            all.push(self.levels_of(subscription, &live).await?);
        }
        Ok(all)
    }

    async fn levels_of(
        &self,
        subscription: &Subscription,
        live: &[BusHeartbeat],
    ) -> Result<GaugeValues> {
        let (now, limit) = (self.now().await?, self.count_limit);
        let name = subscription.id.clone();
        let (soonest, workers) = (self.soonest(&name).await?, served(live, &name));
        let waits = self.waits(subscription, &workers, &soonest).await?;
        let types = sorted(soonest.into_iter().map(|it| it.event_type));
        self.call(|bus, mut session| async move {
            let conn = &mut session.conn()?;
            let store = bus.store();
            let held = store.count(conn, &name, RowKind::In(DeliveryState::Held), limit).await?;
            let dead = store.count(conn, &name, RowKind::In(DeliveryState::Dead), limit).await?;
            let backlog = match waits.lag {
                Some(_) => count_due(&bus, conn, &name, &types, now, limit).await?,
                None => 0,
            };
            Ok(GaugeValues {
                kind: "subscriber",
                name,
                backlog,
                oldest_due: waits.lag,
                dead_letters: held + dead,
                workers: workers.len() as u64,
                held_keys: Some(held),
                unknown_mail: None,
                waits: ages(&waits.obstacles, now.into()),
            })
        })
        .await
    }
}
