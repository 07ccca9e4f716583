//! Stores the outcomes of records, many at a time.

use std::sync::Arc;

use async_trait::async_trait;
use futures::future::join_all;
use mongodb::bson::{Bson, doc};

use super::store::{Hold, Patch, Records, key_of};
use crate::clock::Timestamp;
use crate::task::{DATABASE_WAIT, detached};
use crate::worker::Flush;
use crate::{Error, Result};

#[derive(Clone)]
pub(super) struct Settlement {
    pub hold: Hold,
    pub change: Change,
}

#[derive(Clone, PartialEq)]
pub(super) enum Change {
    /// The handler's success, at this time.
    Done(Timestamp),
    Other(Patch),
}

impl Records {
    /// What a handler's success writes.
    pub fn done(&self, now: Timestamp) -> Patch {
        let fields = &self.fields;
        if self.handlers_own_state {
            return self.unleased(now).remove([fields.crashes.as_str()]);
        }
        let completed = self.entering(&self.states.completed, now).set(&fields.completed_at, now);
        completed.remove([&*fields.last_error, &fields.crashes])
    }

    pub fn failed(&self, message: &str, now: Timestamp) -> Patch {
        let failed = self.entering(&self.states.failed, now).set(&self.fields.failed_at, now);
        failed.set(&self.fields.last_error, message).remove([self.fields.crashes.as_str()])
    }

    /// Says of each settlement whether it took effect.
    async fn settle(&self, batch: &[Settlement]) -> Result<Vec<bool>> {
        let mut groups = Vec::<(&Settlement, Vec<&Bson>)>::new();
        for one in batch {
            match groups
                .iter_mut()
                .find(|(first, _)| first.hold.token == one.hold.token && first.change == one.change)
            {
                Some((_, ids)) => ids.push(&one.hold.id),
                None => groups.push((one, vec![&one.hold.id])),
            }
        }
        let (now, session) = (self.clock.now(), &mut self.session().await?);
        let statements = groups.iter().map(|(Settlement { hold, change }, ids)| match change {
            Change::Done(at) => self.done(*at).on(ids.iter().copied(), self.owned(&hold.token)),
            Change::Other(patch) => patch.on(ids.iter().copied(), self.held(&hold.token)),
        });
        if self.write(session, statements.collect()).await? == batch.len() {
            return Ok(vec![true; batch.len()]);
        }

        let stored = self
            .glance(session, Vec::from_iter(batch.iter().map(|one| &one.hold.id)), doc! {})
            .await?;
        let took_effect = batch.iter().map(|Settlement { hold, change }| {
            let patch = match change {
                Change::Done(at) => &self.done(*at),
                Change::Other(patch) => patch,
            };
            stored.get(&key_of(&hold.id)).is_some_and(|record| patch.is_in(record))
        });
        // A record that was cancelled by its state alone still has the lease's fields.
        let unleased = self.unleased(now);
        let tidy = groups
            .iter()
            .map(|(first, ids)| unleased.on(ids.iter().copied(), self.marked(&first.hold.token)));
        self.write(session, tidy.collect()).await?;
        Ok(took_effect.collect())
    }
}

pub(super) struct Settler(pub Arc<Records>);

#[async_trait]
impl Flush for Settler {
    type Item = Settlement;
    type Answer = Result<bool, Arc<Error>>;

    async fn flush(self: Arc<Self>, batch: Vec<Settlement>) -> Vec<Self::Answer> {
        match self.write(batch.clone()).await {
            Ok(stored) => stored.into_iter().map(Ok).collect(),
            Err(error) if error.may_lie_with_one() => {
                join_all(Vec::from_iter(batch.into_iter().map(|one| self.write_alone(one)))).await
            }
            Err(error) => vec![Err(Arc::new(error)); batch.len()],
        }
    }
}

impl Settler {
    async fn write(&self, batch: Vec<Settlement>) -> Result<Vec<bool>> {
        let records = self.0.clone();
        detached(DATABASE_WAIT, async move { records.settle(&batch).await }).await
    }

    /// An outcome that the collection refuses fails its record, which would otherwise run again.
    async fn write_alone(&self, one: Settlement) -> Result<bool, Arc<Error>> {
        match self.write(vec![one.clone()]).await {
            Err(error) if error.is_refusal() => {
                let failed = self
                    .0
                    .failed(&format!("its outcome was not stored: {error}"), self.0.clock.now());
                self.write(vec![Settlement { change: Change::Other(failed), ..one }]).await?;
                Ok(false)
            }
            stored => Ok(stored? == [true]),
        }
    }
}
