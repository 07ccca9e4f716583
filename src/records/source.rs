//! Records as a source of work for the lease loop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::join_all;

use super::claim::{ClaimedRecord, RecordClaimer};
use super::reclaim::reclaim;
use super::run::RecordRunner;
use super::settle::RecordSettler;
use super::stats::gauge_values;
use super::store::{RecordLeaseId, Records};
use super::{Record, RecordWorker};
use crate::common::clock::Timestamp;
use crate::worker::{
    Admission, Chore, ChoreFn, Claimed, Control, Downstream, Headroom, LeaseLoop, Leased, Meter,
    Slot, Source, SourceSettings, Timing, chore,
};
use crate::{CancellationToken, Result, Worker};

struct RecordSource<R: Record> {
    records: Arc<Records>,
    settings: Arc<SourceSettings>,
    headroom: Arc<Headroom>,
    claimer: Arc<RecordClaimer>,
    runner: RecordRunner<R>,
    reclaims: bool,
    has_checked_plan: AtomicBool,
}

/// Like [`RecordWorker::build`], but a bad setting is refused only when the worker is run.
impl<R: Record> From<RecordWorker<R>> for Worker {
    fn from(worker: RecordWorker<R>) -> Self {
        worker.build().unwrap_or_else(Self::refusing)
    }
}

impl<R: Record> RecordWorker<R> {
    /// Checks the settings, and makes the worker.
    pub fn build(self) -> Result<Worker> {
        self.check()?;
        let change_stream = self.change_stream;
        let Timing { lease, poll } = self.timing;
        let source = Arc::new(RecordSource::new(self));
        let (name, records) = (source.settings.name.clone(), source.records.clone());
        let measured = (records.clone(), source.claimer.filter.clone());
        let work: ChoreFn<Arc<RecordClaimer>, _> = |claimer| claimer.check_running().boxed();
        let check = Chore::Periodic { step: "check_running", interval: poll.min(lease / 4), work };
        let mut parts = vec![
            chore(records, Chore::Ping(name, |records| records.ping().boxed())),
            Arc::new(LeaseLoop(vec![source.clone()])),
            chore(
                measured,
                Chore::Gauges(|(records, filter)| gauge_values(records, filter).boxed()),
            ),
            chore(source.claimer.clone(), check),
        ];
        if change_stream {
            parts.push(chore(source, Chore::Watch(|source, stop| source.watch(stop).boxed())));
        }
        Ok(Worker::new(parts))
    }
}

impl<R: Record> RecordSource<R> {
    fn new(worker: RecordWorker<R>) -> Self {
        let records = Arc::new(worker.records());
        let name = format!("records of {}", records.collection.name());
        let settings = Arc::new(SourceSettings {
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
        });
        let runner = RecordRunner {
            records: records.clone(),
            settings: settings.clone(),
            settler: RecordSettler::new(&records, &settings),
            timeout: worker.handler_timeout(),
            handler: worker.handler,
            retry: worker.retry,
            hooks: worker.hooks,
            may_repeat: worker.reclaim,
        };
        let RecordWorker { filter, worker_id, reclaim, .. } = worker;
        Self {
            headroom: Headroom::new(Arc::new(records.db.client().clone())),
            claimer: Arc::new(RecordClaimer::new(&records, &settings, filter, worker_id)),
            runner,
            reclaims: reclaim,
            has_checked_plan: AtomicBool::new(false),
            records,
            settings,
        }
    }

    async fn watch(&self, stop: CancellationToken) -> Result<()> {
        self.records.watch(&|| self.settings.wake.notify_one(), stop).await
    }
}

#[async_trait]
impl<R: Record> Source for RecordSource<R> {
    type Run = ClaimedRecord<R>;

    fn settings(&self) -> &SourceSettings {
        &self.settings
    }

    fn headroom(&self) -> Option<&Arc<Headroom>> {
        Some(&self.headroom)
    }

    async fn claim(
        &self,
        admission: Admission,
        control: &Arc<Control>,
    ) -> Result<Claimed<Self::Run>> {
        self.claimer.claim(admission, control).await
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

    async fn run(self: Arc<Self>, slice: Vec<Leased<Self::Run>>, slot: Slot) {
        // `settings.slice` limits a slice to one record.
        if let Some(Leased { lease, run, .. }) = slice.into_iter().next()
            && let Some(due_at) = self.runner.run(&lease, run, slot).await
        {
            self.claimer.note_retry(due_at);
        }
    }

    async fn give_back(&self, lease_ids: &[RecordLeaseId]) -> Result<()> {
        self.records.give_back(lease_ids).await
    }

    async fn recover(&self, control: &Control) -> Result<bool> {
        let Self { records, settings, claimer, .. } = self;
        let has_reclaimed =
            self.reclaims && reclaim(records, settings, &claimer.filter, control).await?;
        if !self.has_checked_plan.swap(true, Ordering::Relaxed)
            && claimer.filter.would_scan(records).await.unwrap_or(false)
        {
            let part = &self.settings.name;
            tracing::warn!(
                part,
                "every claim will read the whole backlog; call `create_indexes` on the worker"
            );
        }
        Ok(has_reclaimed)
    }
}
