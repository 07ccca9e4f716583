//! The numbers that the bus's gauges show.

use super::Operator;
use super::stats::{count_due, sorted};
use crate::Result;
use crate::common::telemetry::Levels;
use crate::store::{DeliveryState, Tally, WorkerHeartbeat};
use crate::worker::is_reader;

impl<S: Send + 'static> Operator<S> {
    /// Those of every subscriber and of the intake, if it is this worker's job to read them.
    pub(in crate::bus) async fn levels(&self, worker: &str) -> Result<Vec<Levels>> {
        let now = self.now().await?;
        let live = self.call(|bus, _| async move { bus.store().live_workers(now).await }).await?;
        if !is_reader(worker, live.iter().filter(|it| it.has_metrics).map(|it| it.worker.as_str()))
        {
            return Ok(Vec::new());
        }
        let intake = self.intake(None).await?;
        let mut all = vec![Levels {
            kind: "intake",
            name: "intake".into(),
            backlog: intake.waiting,
            oldest_due: intake.oldest,
            dead_letters: intake.set_aside,
            workers: live.len().max(1) as u64,
            ..Levels::default()
        }];
        for subscriber in self.subscribers().await? {
            all.push(self.levels_of(subscriber, &live).await?);
        }
        Ok(all)
    }

    async fn levels_of(&self, name: String, live: &[WorkerHeartbeat]) -> Result<Levels> {
        let (now, limit) = (self.now().await?, self.count_limit);
        let soonest = self.soonest(&name).await?;
        let first_due = soonest.iter().map(|it| it.due_at).min().filter(|due_at| *due_at <= now);
        let types = sorted(soonest.into_iter().map(|it| it.event_type));
        let workers = live.iter().flat_map(|it| &it.subscribers).filter(|it| it.id == name).count();
        self.call(|bus, mut session| async move {
            let conn = &mut session.conn()?;
            let held =
                bus.store().count(conn, &name, Tally::In(DeliveryState::Held), limit).await?;
            let dead =
                bus.store().count(conn, &name, Tally::In(DeliveryState::Dead), limit).await?;
            let backlog = match first_due {
                Some(_) => count_due(&bus, conn, &name, &types, now, limit).await?,
                None => 0,
            };
            Ok(Levels {
                kind: "subscriber",
                name,
                backlog,
                oldest_due: first_due.map(|due_at| now.since(due_at)),
                dead_letters: held + dead,
                workers: workers as u64,
                held_keys: Some(held),
                unknown_mail: None,
                waits: Vec::new(),
            })
        })
        .await
    }
}
