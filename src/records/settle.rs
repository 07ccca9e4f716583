//! Stores the outcomes of records, many at a time.

use std::sync::Arc;

use async_trait::async_trait;
use futures::future::join_all;
use mongodb::bson::Document;

use super::schema::Counter;
use super::store::{Patch, RecordLeaseId, RecordSettlement, Records};
use crate::common::outcome::Outcome;
use crate::common::task::{DATABASE_WAIT, detached};
use crate::worker::{Batcher, Control, Flush, Lease, SourceSettings};
use crate::{Error, Failure, Result};

pub(super) struct RecordSettler {
    records: Arc<Records>,
    settings: Arc<SourceSettings>,
    batcher: Batcher<Arc<Records>>,
}

impl RecordSettler {
    pub fn new(records: &Arc<Records>, settings: &Arc<SourceSettings>) -> Self {
        let batcher = Batcher::new(records.clone());
        Self { records: records.clone(), settings: settings.clone(), batcher }
    }

    /// Stores the outcome of an attempt at the record that was `claimed`, and retries for up to the
    /// duration of a lease. Returns the outcome that was stored, or `None` if the lease was lost.
    ///
    /// If the collection refuses the write, the record is marked as failed instead, since it would
    /// otherwise run again.
    pub async fn settle(
        &self,
        lease: &Lease<RecordLeaseId>,
        claimed: &Document,
        outcome: &Outcome,
        control: &Control,
    ) -> Option<Outcome> {
        let lease_id = lease.pin().await;
        let patch = self.patch_for(outcome, claimed);
        let submit = |patch, is_done| {
            self.batcher.submit(RecordSettlement { lease_id: lease_id.clone(), patch, is_done })
        };
        let is_done = matches!(outcome, Outcome::Done);
        let write = || async {
            let error = match submit(patch.clone(), is_done).await.unwrap_or(Ok(false)) {
                Err(error) if error.is_refusal() => error,
                written => return written.map(|is_stored| is_stored.then(|| outcome.clone())),
            };
            let now = self.records.clock.now();
            let failure =
                Failure::new("fatal", format!("its outcome was not stored: {error}"), now);
            let failed = submit(self.records.failed(&failure.message, now), false).await;
            Ok(failed.unwrap_or(Ok(false))?.then_some(Outcome::Dead(failure)))
        };
        control.persist(&self.settings.name, self.settings.timing.lease, write).await.flatten()
    }

    fn patch_for(&self, outcome: &Outcome, claimed: &Document) -> Patch {
        let records = &*self.records;
        let (fields, now) = (&records.fields, records.clock.now());
        let queued = || records.entering(&records.states.queued, now);
        let queued_for = |due_at| {
            let queued = queued().set(&fields.available_at, records.time_format.encode(due_at));
            queued.remove([fields.crashes.as_str()])
        };
        let charged = |patch: Patch| {
            let attempts = Counter::at(claimed, &fields.attempt);
            patch.set(&fields.attempt, attempts.map_or(1.into(), |counter| counter.plus_one()))
        };
        match outcome {
            Outcome::Done => records.done(now),
            Outcome::Retry { due_at, failure } => {
                charged(queued_for(*due_at).set(&fields.last_error, &failure.message))
            }
            Outcome::Defer { due_at, .. } => queued_for(*due_at),
            Outcome::Dead(failure) => charged(records.failed(&failure.message, now)),
            Outcome::Interrupted => queued(),
        }
    }
}

#[async_trait]
impl Flush for Arc<Records> {
    type Item = RecordSettlement;
    /// Whether the settlement took effect.
    type Answer = Result<bool, Arc<Error>>;

    async fn flush(self: Arc<Self>, batch: Vec<RecordSettlement>) -> Vec<Self::Answer> {
        let write = |batch: Vec<RecordSettlement>| {
            let records = self.clone();
            detached(DATABASE_WAIT, async move { records.settle(&batch).await })
        };
        match write(batch.clone()).await {
            Ok(stored) => stored.into_iter().map(Ok).collect(),
            Err(error) if error.may_be_caused_by_one_document() => {
                let singles = Vec::from_iter(batch.into_iter().map(|one| write(vec![one])));
                join_all(singles).await.into_iter().map(|stored| Ok(stored? == [true])).collect()
            }
            Err(error) => vec![Err(Arc::new(error)); batch.len()],
        }
    }
}
