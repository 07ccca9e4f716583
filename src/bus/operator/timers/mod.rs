//! Looking at timers, and firing or cancelling one.

mod overdue;

use std::time::SystemTime;

use futures::FutureExt;

use super::Operator;
use crate::bus::fire::fire_timers;
use crate::bus::publish::timer_id;
use crate::common::clock::Timestamp;
use crate::store::{StoredTimer, TimerQuery};
use crate::{CancelOutcome, List, Result, limits};

/// A timer that has not fired.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Timer {
    /// Its name, which is unique among the timers of its key.
    pub name: String,
    /// Its key.
    pub key: String,
    /// The type of the event that it becomes.
    pub event_type: String,
    /// When it is due.
    pub due_at: SystemTime,
    /// When it was last set.
    pub set_at: SystemTime,
    /// The subscriber whose handler set it. The timer does not fire while that subscriber has an
    /// unfinished delivery of the timer's key.
    pub set_by: Option<String>,
}

impl From<StoredTimer> for Timer {
    fn from(StoredTimer { id, due_at, set_at, set_by, event_type, .. }: StoredTimer) -> Self {
        Self {
            name: id.name,
            key: id.key,
            event_type,
            due_at: due_at.into(),
            set_at: set_at.into(),
            set_by,
        }
    }
}

impl<S: Send + 'static> Operator<S> {
    /// The timers of one key or of all, soonest first.
    pub fn timers(&self, key: Option<&str>) -> List<'_, Timer> {
        let key = key.map(String::from);
        let read = move |limit, after: Option<(i64, String, String)>| {
            self.call(move |bus, mut session| async move {
                key.iter().try_for_each(|key| limits::check_id("key", key, limits::ID_BYTES))?;
                let after = match after {
                    Some((due_at, name, key)) => {
                        Some((Timestamp(due_at), timer_id(&name, &key)?.text()))
                    }
                    None => None,
                };
                let keys = key.as_deref().map(|key| [key]);
                let keys = keys.as_ref().map(|keys| &keys[..]);
                let query = TimerQuery { keys, after, due_by: Timestamp::NEVER, limit };
                let timers = bus.store().timers(&mut session.conn()?, &query).await?;
                Ok(timers.into_iter().map(Timer::from).collect())
            })
        };
        List::new(read, |it| (Timestamp::from(it.due_at).0, it.name.clone(), it.key.clone()))
    }

    /// A key's timer of this name, unless it has fired or been cancelled.
    pub async fn timer(&self, name: &str, key: &str) -> Result<Option<Timer>> {
        let id = timer_id(name, key)?;
        self.call(|bus, mut session| async move {
            let mut timers = bus.store().full_timers(&mut session.conn()?, &[&id]).await?;
            Ok(timers.pop().map(|(timer, _)| timer.into()))
        })
        .await
    }

    /// Turns a timer into its event now, whatever it waits for. Says whether there was one.
    pub async fn fire_timer(&self, name: &str, key: &str) -> Result<bool> {
        let fired = self.transact([timer_id(name, key)?], |id, tx| {
            async move { Ok(!fire_timers(tx, id).await?.is_empty()) }.boxed()
        });
        fired.await
    }

    /// As [`Tx::cancel_timer`](crate::Tx::cancel_timer).
    pub async fn cancel_timer(&self, name: &str, key: &str) -> Result<CancelOutcome> {
        self.transact(timer_id(name, key)?, |id, tx| tx.cancel_timer(&id.name, &id.key)).await
    }
}
