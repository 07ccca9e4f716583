//! Records as a source of work for the lease loop.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::join_all;
use mongodb::bson::Document;

use super::refusals::Refusals;
use super::settle::RecordSettler;
use super::store::{RecordLeaseId, Records, both};
use super::{Record, RecordWorker};
use crate::common::clock::Timestamp;
use crate::common::task::{DATABASE_WAIT, detached, lock};
use crate::mongo;
use crate::worker::{
    Admission, Batcher, Claimed, Control, Downstream, Headroom, Lease, Leased, Meter, Permit, Slot,
    Source, SourceSettings,
};
use crate::{CancellationToken, Error, Result};

pub(super) struct RecordSource<R: Record> {
    pub worker: RecordWorker<R>,
    pub records: Arc<Records>,
    pub settings: SourceSettings,
    headroom: Arc<Headroom>,
    pub settler: Batcher<RecordSettler>,
    /// Every lease that this worker may still hold.
    pub leases: Mutex<Vec<(RecordLeaseId, Weak<Lease<RecordLeaseId>>)>>,
    /// When the earliest retry that this worker has scheduled is due, so that the worker can claim
    /// it without waiting for a poll.
    pub next_retry: Mutex<Option<Timestamp>>,
    pub refusals: Mutex<Refusals>,
    has_checked_plan: AtomicBool,
}

pub(super) struct ClaimedRecord<R> {
    pub document: Arc<Document>,
    pub record: Result<R, String>,
    pub due_at: Option<Timestamp>,
    pub permit: Option<Permit>,
}

impl<R: Record> RecordWorker<R> {
    pub(super) fn records(&self) -> Records {
        let collection = &self.queue.collection;
        let namespace = self.queue.collection.namespace();
        let db = mongo::majority(collection.client(), &namespace.db);
        let renewal_db =
            mongo::majority(self.renewal_client.as_ref().unwrap_or(db.client()), db.name());
        Records {
            collection: db.collection(&namespace.coll),
            fields: self.queue.fields.clone(),
            states: self.queue.states.clone(),
            time_format: self.queue.time_format,
            clock: mongo::clock(self.clock.clone(), &renewal_db),
            handlers_own_state: self.release_on_return,
            db,
            renewal_db,
        }
    }

    pub(super) async fn current_filter(&self) -> Result<Document> {
        let Some(make) = &self.filter_with else { return Ok(self.filter.clone()) };
        let made = AssertUnwindSafe(async { make().await }).catch_unwind().await;
        let made = made.unwrap_or_else(|_| Err("it panicked".into()));
        Ok(both(
            self.filter.clone(),
            made.map_err(|error| Error::extension("claim filter", error))?,
        ))
    }
}

impl<R: Record> RecordSource<R> {
    pub fn new(worker: RecordWorker<R>) -> Self {
        let records = Arc::new(worker.records());
        let name = format!("records of {}", records.collection.name());
        let settings = SourceSettings {
            downstream: Downstream::new(&name, records.clock.clone()),
            name,
            meter: Meter::new("records", records.collection.name()),
            concurrency: worker.concurrency,
            slice: 1..=1,
            prefetch: worker.reclaim,
            shares_slots: false,
            timing: worker.timing,
            clock: records.clock.clone(),
            wake: Arc::default(),
        };
        Self {
            headroom: Headroom::new(Arc::new(records.db.client().clone())),
            settler: Batcher::new(RecordSettler(records.clone())),
            leases: Mutex::default(),
            next_retry: Mutex::default(),
            has_checked_plan: AtomicBool::new(false),
            refusals: Mutex::default(),
            worker,
            records,
            settings,
        }
    }

    pub async fn watch(self: Arc<Self>, stop: CancellationToken) -> Result<()> {
        self.records.watch(&|| self.settings.wake.notify_one(), stop).await
    }

    /// Marks leases as lost if their records were cancelled, deleted or leased by another worker.
    /// That signals their handlers to stop.
    pub async fn check_running(self: Arc<Self>) -> Result<()> {
        self.forget_ended_leases();
        let (lease_ids, leases): (Vec<_>, Vec<_>) = lock(&self.leases).iter().cloned().unzip();
        if lease_ids.is_empty() {
            return Ok(());
        }
        let records = self.records.clone();
        let asking = async move {
            records.confirm(&mut records.session().await?, &lease_ids, Timestamp(0)).await
        };
        for (lease, is_held) in leases.iter().zip(detached(DATABASE_WAIT, asking).await?) {
            if let Some(lease) = lease.upgrade() {
                lease.renewed(is_held, Timestamp(0));
            }
        }
        Ok(())
    }

    pub fn forget_ended_leases(&self) {
        lock(&self.leases).retain(|(_, lease)| lease.strong_count() > 0);
    }
}

#[async_trait]
impl<R: Record> Source for RecordSource<R> {
    type LeaseId = RecordLeaseId;
    type Run = ClaimedRecord<R>;

    fn settings(&self) -> &SourceSettings {
        &self.settings
    }

    fn headroom(&self) -> Option<&Arc<Headroom>> {
        Some(&self.headroom)
    }

    async fn claim(&self, admission: Admission, control: &Arc<Control>) -> Result<Claimed<Self>> {
        self.claim_records(admission, control).await
    }

    async fn renew(
        &self,
        lease_ids: &[RecordLeaseId],
        until: Timestamp,
    ) -> Result<Vec<Option<bool>>> {
        let extend = |lease_ids| self.records.extend(lease_ids, until, None);
        match extend(lease_ids).await {
            Err(error) if error.may_be_caused_by_one_document() && lease_ids.len() > 1 => {
                let each = join_all(Vec::from_iter(lease_ids.chunks(1).map(extend))).await;
                Ok(each.into_iter().map(|held| held.ok()?.pop()).collect())
            }
            held => Ok(held?.into_iter().map(Some).collect()),
        }
    }

    async fn run(self: Arc<Self>, slice: Vec<Leased<Self>>, slot: Slot) {
        // `settings.slice` limits a slice to one record.
        if let Some(Leased { lease, run, .. }) = slice.into_iter().next() {
            self.work(&lease, run, slot).await;
        }
    }

    async fn give_back(&self, lease_ids: &[RecordLeaseId]) -> Result<()> {
        self.records.give_back(lease_ids).await
    }

    async fn recover(&self, control: &Control) -> Result<bool> {
        let reclaimed = if self.worker.reclaim { self.reclaim(control).await? } else { 0 };
        if !self.has_checked_plan.swap(true, Ordering::Relaxed)
            && self.worker.would_scan().await.unwrap_or(false)
        {
            let part = &self.settings.name;
            tracing::warn!(
                part,
                "every claim will read the whole backlog; call `create_indexes` on the worker"
            );
        }
        Ok(reclaimed > 0)
    }
}
