//! Waiting until a subscriber has handled an event.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::RelayBus;
use crate::common::task::{DATABASE_WAIT, detached};
use crate::store::DeliveryState::{self, Completed, Pending, Running};
use crate::store::Target;
use crate::{Error, Result, Retry, limits};

const LOOKS: Retry = Retry::exponential(Duration::from_millis(2), Duration::from_millis(100));

impl<S: Send + 'static> RelayBus<S> {
    /// Waits until a subscriber has completed an event, so that a request can read its own write. Call it
    /// after the commit. What a transactional handler wrote is then there for a read on the primary.
    ///
    /// It fails with [`Error::NotHandled`] at the `deadline`, and at once if the delivery is dead or cancelled,
    /// or the event is not for that subscriber.
    ///
    /// ```no_run
    /// # async fn place(bus: relaybus::RelayBus, placed: relaybus::Draft) -> relaybus::Result<()> {
    /// let published = bus.transaction(async |tx| tx.publish(placed).await).await?;
    /// bus.wait_until_handled("totals", &published.id, std::time::Duration::from_secs(2)).await
    /// # }
    /// ```
    pub async fn wait_until_handled(
        &self,
        subscriber: &str,
        event_id: &str,
        deadline: Duration,
    ) -> Result<()> {
        limits::check_name("subscriber id", subscriber)?;
        limits::check_id("event id", event_id, limits::ID_BYTES)?;
        limits::check_wait("deadline", deadline)?;
        let refusal = |is_pending, problem| Error::NotHandled {
            subscriber: subscriber.into(),
            is_pending,
            problem,
        };
        let mut latest = "the database has not answered".to_owned();
        let watch = async {
            let mut target = None;
            for look in 1.. {
                let reading =
                    self.clone().look_at(subscriber.into(), event_id.into(), target.take());
                latest = match detached(DATABASE_WAIT, reading).await {
                    Ok(Sight::Delivery(_, Completed)) => break,
                    Ok(Sight::Delivery(found, state @ (Pending | Running))) => {
                        target = Some(found);
                        format!("its delivery is {state}")
                    }
                    Ok(Sight::Delivery(_, state)) => {
                        let problem =
                            format!("its delivery is {state}; `relaybus event` shows why");
                        return Err(refusal(false, problem));
                    }
                    Ok(Sight::NoDelivery) => {
                        let problem = "it has no delivery of it; check its id and its event types";
                        return Err(refusal(false, problem.into()));
                    }
                    Ok(Sight::NoEvent) => {
                        "there is no such event; wait only after the commit".into()
                    }
                    Err(error) if error.is_retryable() => error.to_string(),
                    Err(error) => return Err(error),
                };
                sleep(LOOKS.delay(look)).await;
            }
            Ok(())
        };
        let outcome = timeout_at(Instant::now() + deadline, watch).await;
        outcome.unwrap_or_else(|_| Err(refusal(true, format!("after {deadline:?}, {latest}"))))
    }

    /// The event is read only until its delivery's `target` is known.
    async fn look_at(
        self,
        subscriber: String,
        event_id: String,
        target: Option<Target>,
    ) -> Result<Sight> {
        let mut session = self.session().await?;
        let conn = &mut session.conn()?;
        let target = match target {
            Some(target) => target,
            None => match self.store().contents(conn, &[&event_id]).await?.pop() {
                Some(event) => event.target(&subscriber),
                None => return Ok(Sight::NoEvent),
            },
        };
        let row = self.store().rows(conn, &[target]).await?.pop();
        Ok(row.map_or(Sight::NoDelivery, |row| Sight::Delivery(row.target, row.state)))
    }
}

enum Sight {
    /// It may yet be committed, or adopted from the intake.
    NoEvent,
    NoDelivery,
    Delivery(Target, DeliveryState),
}
