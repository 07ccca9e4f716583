//! Publishes the ticks of the schedules that are due.

use std::time::Duration;

use futures::FutureExt;
use tokio::time::Instant;

use super::{BUSY_PAUSE, Calendar, Firer, PAGE_BYTES, PAGE_EVENTS, Round};
use crate::bus::publish::Firing;
use crate::common::clock::Timestamp;
use crate::common::session::Attempts;
use crate::store::Missed;
use crate::worker::Control;
use crate::{Error, Result, Tx};

/// A tick that has not been published by then has been missed.
const GRACE: Duration = Duration::from_secs(10);
/// How long one schedule is tried while others conflict with it. The next poll tries it again.
const SCHEDULE_TIME: Duration = Duration::from_millis(250);

impl<S: Send + 'static> Firer<S> {
    pub(super) async fn tick(&self, round: &mut Round, control: &Control) -> Result<()> {
        let now = self.now().await?;
        let mut session = self.bus.session().await?;
        let due_by = now + self.timing.poll;
        let mut due =
            self.bus.store().due_schedules(&mut session.conn()?, due_by, PAGE_EVENTS).await?;
        let later = due.split_off(due.partition_point(|(_, next_at)| *next_at <= now));
        later.first().inspect(|(_, next_at)| round.come_back(*next_at));
        if due.is_empty() {
            return Ok(());
        }
        let Some((token, mut tx)) = self.take_lease(control).await? else {
            round.come_back(now + BUSY_PAUSE);
            return Ok(());
        };
        let deadline = Instant::now() + self.lease_time() / 2;
        let mut outcome = Ok(());
        for (name, _) in due.into_iter().take_while(|_| Instant::now() < deadline) {
            let mut attempts = Attempts::within(SCHEDULE_TIME);
            let context = (name, now);
            let advanced =
                tx.run(&mut attempts, &context, |(name, now), tx| advance(tx, name, *now).boxed());
            match advanced.await {
                Ok(false) => {}
                // Its next tick, and those of the schedules beyond the deadline, are not known yet.
                Ok(true) => {
                    round.has_fired = true;
                    round.come_back(now);
                }
                Err(Error::Deadline { .. }) if attempts.has_conflicted() => {}
                Err(error @ Error::Invalid { .. }) => {
                    control.report_error(&context.0, "fire", &error)
                }
                Err(error) => {
                    outcome = Err(error);
                    break;
                }
            }
        }
        outcome.and(self.end_lease(token).await)
    }
}

/// Publishes what a schedule owes and moves it on, unless another worker has. Says whether it did.
async fn advance<S: Send + 'static>(tx: &mut Tx<S>, name: &str, now: Timestamp) -> Result<bool> {
    let bus = tx.bus();
    let conn = &mut tx.session.conn()?;
    let Some(mut schedule) = bus.store().schedule(conn, name).await? else { return Ok(false) };
    let Some(first) = schedule.next_at.filter(|at| *at <= now) else { return Ok(false) };
    let terms = &schedule.terms;
    let calendar = Calendar::new(&terms.recurrence)?;
    let most = (PAGE_BYTES / terms.event.bytes().max(1)).clamp(1, PAGE_EVENTS);
    let ticks = owed(&calendar, terms.missed, first, now, most);
    let firing = |planned_at: &Timestamp| Firing {
        event: terms.event.clone(),
        planned_at: *planned_at,
        timer: None,
    };
    let firings = Vec::from_iter(ticks.iter().map(firing));
    schedule.next_at = calendar.next_after(ticks.last().copied().unwrap_or(now));
    schedule.last_at = ticks.last().copied().or(schedule.last_at);
    bus.store().put_schedule(conn, &schedule).await?;
    tx.fire(&firings).await.map(|()| true)
}

/// The planned times to publish, of the ticks from `first` up to `now`.
fn owed(
    calendar: &Calendar,
    missed: Missed,
    first: Timestamp,
    now: Timestamp,
    most: usize,
) -> Vec<Timestamp> {
    let start = match missed {
        _ if now.since(first) < GRACE => Some(first),
        Missed::All => Some(first),
        Missed::Latest => Some(calendar.latest(first, now)),
        Missed::None => calendar.next_after(now - GRACE),
    };
    let ticks = std::iter::successors(start, |tick| calendar.next_after(*tick));
    ticks.take_while(|tick| *tick <= now).take(most).collect()
}
