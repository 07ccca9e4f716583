//! Deletes finished work.
//!
//! An event and its deliveries go in one transaction, and only when all of them are finished and
//! past retention. A requeue writes one of those rows, so it and the purge cannot both commit. An
//! event that has to stay is put back in the line, so a purge does not read it again each time.

use std::collections::HashMap;
use std::time::Duration;

use super::Operator;
use crate::clock::Timestamp;
use crate::session::{Attempts, Conn, Setback};
use crate::store::{Row, State, StoredEvent};
use crate::task::{DATABASE_WAIT, detached};
use crate::{Error, RelayBus, Result, limits};

const DAY: Duration = Duration::from_secs(24 * 3600);

/// How long finished deliveries are kept, and with them their events.
///
/// The default is 7 days, and 30 days for dead letters. Held ones are never purged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Retention {
    finished: Duration,
    dead: Duration,
    batch_size: usize,
}

impl Default for Retention {
    fn default() -> Self {
        Self::new(7 * DAY, 30 * DAY)
    }
}

impl Retention {
    /// Keeps completed and cancelled deliveries for `finished`, and dead letters for `dead`, which
    /// must not be shorter.
    pub const fn new(finished: Duration, dead: Duration) -> Self {
        Self { finished, dead, batch_size: 500 }
    }

    /// About how many deliveries one transaction deletes. The default is 500.
    pub const fn batch_size(self, batch_size: usize) -> Self {
        Self { batch_size, ..self }
    }

    pub(in crate::bus) fn check(&self) -> Result<()> {
        limits::check_range("purge batch size", self.batch_size, 1..=5000)?;
        limits::check_range("retention", self.finished, Duration::ZERO..=limits::DELAY)?;
        limits::check_range("retention of dead letters", self.dead, self.finished..=limits::DELAY)
    }

    /// The time from which the usual retention would let the row go, if it is finished.
    fn quiet_since(&self, row: &Row) -> Option<Timestamp> {
        let longer =
            if row.state == State::Dead { self.dead - self.finished } else { Duration::ZERO };
        Some(row.finished_at.filter(|_| row.state.is_finished())? + longer)
    }
}

/// What a purge deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Purged {
    /// The number of events.
    pub events: u64,
    /// The number of their deliveries.
    pub deliveries: u64,
}

/// One pass over the events that were old enough when it began.
#[derive(Clone)]
struct Pass {
    retention: Retention,
    now: Timestamp,
    after: Option<(Timestamp, String)>,
    purged: Purged,
    is_done: bool,
}

impl<S: Send + 'static> Operator<S> {
    /// Deletes the events whose deliveries are all finished and past `retention`. Workers do this
    /// on a schedule.
    pub async fn purge(&self, retention: Retention) -> Result<Purged> {
        retention.check()?;
        let now = self.0.backend().clock.synced().await?;
        let mut pass =
            Pass { retention, now, after: None, purged: Purged::default(), is_done: false };
        while !pass.is_done {
            pass = detached(2 * DATABASE_WAIT, self.0.clone().purge_page(pass)).await?;
        }
        Ok(pass.purged)
    }
}

impl<S: Send + 'static> RelayBus<S> {
    async fn purge_page(self, pass: Pass) -> Result<Pass> {
        let (mut session, mut attempts) = (self.session().await?, Attempts::within(DATABASE_WAIT));
        loop {
            let result = async {
                session.begin().await?;
                self.purge_in(&mut session.conn()?, pass.clone()).await
            };
            let result = result.await.map_err(Setback::<Error>::from);
            if let Some(outcome) = attempts.conclude(&mut session, result).await {
                return outcome;
            }
        }
    }

    async fn purge_in(&self, conn: &mut Conn<'_, S>, mut pass: Pass) -> Result<Pass> {
        let (store, Pass { retention, now, .. }) = (self.store(), &pass);
        let (retention, now, cutoff) = (*retention, *now, *now - retention.finished);
        let after = pass.after.as_ref().map(|(time, id)| (*time, id.as_str()));
        let mut events = store.quiet_events(conn, cutoff, after, retention.batch_size).await?;
        let mut room = retention.batch_size;
        events.retain(|event| {
            let fits = room > 0;
            room = room.saturating_sub(event.subscribers.len());
            fits
        });
        let Some(last) = events.last() else { return Ok(Pass { is_done: true, ..pass }) };
        pass.after = Some((last.quiet_since, last.id.clone()));

        let targets: Vec<_> = events.iter().flat_map(StoredEvent::targets).collect();
        let rows = store.rows(conn, &targets).await?;
        let mut kept = HashMap::<&str, Timestamp>::new();
        for row in &rows {
            let quiet_since = retention.quiet_since(row);
            if quiet_since.is_none_or(|time| time > cutoff) {
                // Never later than now, so that a shorter retention takes effect in good time.
                let time = quiet_since.map_or(now, |time| time.min(now));
                kept.entry(&row.event_id).and_modify(|t| *t = time.max(*t)).or_insert(time);
            }
        }
        let is_doomed = |id: &str| !kept.contains_key(id);
        let ids: Vec<_> =
            events.iter().map(|event| event.id.as_str()).filter(|id| is_doomed(id)).collect();
        let doomed = rows.iter().filter(|row| is_doomed(&row.event_id));
        let doomed: Vec<_> = doomed.map(|row| row.target.clone()).collect();
        if !ids.is_empty() {
            store.delete(conn, &ids, &doomed).await?;
        }
        store.set_quiet_since(conn, &Vec::from_iter(kept)).await?;
        pass.purged.events += ids.len() as u64;
        pass.purged.deliveries += doomed.len() as u64;
        Ok(pass)
    }
}
