//! Claiming and recovering records.
//!
//! A claim scans for due records, leases them in one write that repeats the scan's conditions, and
//! reads back by token.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::join_all;
use mongodb::bson::{Bson, Document};
use uuid::Uuid;

use super::refusals::Refusals;
use super::schema::{Counter, get};
use super::settle::Settler;
use super::store::{Glimpse, Hold, Read, Records, Terms, both, key_of};
use super::{Fields, Record, RecordWorker};
use crate::clock::Timestamp;
use crate::mongo::{self, ServerClock};
use crate::task::{DATABASE_WAIT, detached, lock};
use crate::worker::{
    Batcher, Budget, Choice, Claimed, Control, Headroom, Lease, Leased, Meter, Permit, Probation,
    Settings, Slot, Source, Suspicion,
};
use crate::{CancellationToken, Error, Result};

const VALIDATION_FAILED: i64 = 121;

pub(super) struct RecordSource<R: Record> {
    pub worker: RecordWorker<R>,
    pub records: Arc<Records>,
    settings: Settings,
    headroom: Arc<Headroom>,
    pub settler: Batcher<Settler>,
    /// Every lease that this worker may still hold.
    leases: Mutex<Vec<(Hold, Weak<Lease<Hold>>)>>,
    /// The soonest of its own retries, which should not wait for a poll.
    pub next_retry: Mutex<Option<Timestamp>>,
    refusals: Mutex<Refusals>,
    has_checked_plan: AtomicBool,
    unreported: Mutex<Unreported>,
}

/// What the running claim has met, for the worker's report and its error hooks.
#[derive(Default)]
struct Unreported {
    failed_misfits: u64,
    refusals: Vec<Error>,
}

pub(super) struct Run<R> {
    pub document: Arc<Document>,
    pub record: Result<R, String>,
    pub due_at: Option<Timestamp>,
    pub permit: Option<Permit>,
}

impl<R: Record> RecordWorker<R> {
    pub(super) fn records(&self) -> Records {
        let (collection, namespace) = (&self.queue.collection, self.queue.collection.namespace());
        let db = mongo::majority(collection.client(), &namespace.db);
        let renewal_db =
            mongo::majority(self.renewal_client.as_ref().unwrap_or(db.client()), db.name());
        Records {
            collection: db.collection(&namespace.coll),
            fields: self.queue.fields.clone(),
            states: self.queue.states.clone(),
            time_format: self.queue.time_format,
            clock: ServerClock::unless(self.clock.clone(), &renewal_db),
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
        let settings = Settings {
            name: format!("records of {}", records.collection.name()),
            meter: Meter::new("records", records.collection.name()),
            concurrency: worker.concurrency,
            slice: 1..=1,
            prefetch: worker.reclaim,
            timing: worker.timing,
            clock: records.clock.clone(),
            wake: Arc::default(),
        };
        Self {
            headroom: Headroom::new(Arc::new(records.db.client().clone())),
            settler: Batcher::new(Settler(records.clone())),
            leases: Mutex::default(),
            next_retry: Mutex::default(),
            has_checked_plan: AtomicBool::new(false),
            refusals: Mutex::default(),
            unreported: Mutex::default(),
            worker,
            records,
            settings,
        }
    }

    pub async fn watch(self: Arc<Self>, stop: CancellationToken) -> Result<()> {
        self.records.watch(&|| self.settings.wake.notify_one(), stop).await
    }

    /// Ends the leases of records that were cancelled, deleted or taken, which tells their handlers.
    pub async fn check_running(self: Arc<Self>) -> Result<()> {
        let (holds, leases): (Vec<_>, Vec<_>) = self.live_leases().iter().cloned().unzip();
        if holds.is_empty() {
            return Ok(());
        }
        let records = self.records.clone();
        let asking = async move {
            records.confirm(&mut records.session().await?, &holds, Timestamp(0)).await
        };
        for (lease, is_held) in leases.iter().zip(detached(DATABASE_WAIT, asking).await?) {
            lease.upgrade().inspect(|lease| lease.renewed(is_held, Timestamp(0)));
        }
        Ok(())
    }

    fn live_leases(&self) -> std::sync::MutexGuard<'_, Vec<(Hold, Weak<Lease<Hold>>)>> {
        let mut leases = lock(&self.leases);
        leases.retain(|(_, lease)| lease.strong_count() > 0);
        leases
    }

    fn suspicion(&self, record: &Document) -> Suspicion {
        let crashes = &self.records.fields.crashes;
        let count = Counter::at(record, crashes).map_or(0, |counter| counter.value);
        Suspicion::of(get(record, crashes).is_some(), count)
    }

    async fn fail_misfits(
        &self,
        misfits: Vec<Glimpse>,
        due: &Document,
        now: Timestamp,
    ) -> Result<()> {
        if misfits.is_empty() {
            return Ok(());
        }
        for error in misfits.iter().filter_map(|it| self.records.misfit(it)) {
            tracing::error!(part = self.settings.name, error, "a record cannot be worked");
        }
        match self.records.fail_if_due(&misfits, due, now).await {
            Err(error) if error.may_lie_with_one() => {
                self.skip(misfits.iter().map(|record| &record.id), error)
            }
            failed => lock(&self.unreported).failed_misfits += failed? as u64,
        }
        Ok(())
    }

    async fn lease(
        &self,
        ids: &[&Bson],
        due: Document,
        token: &Arc<str>,
        now: Timestamp,
    ) -> Result<Vec<Read<R>>> {
        let (owner, until) = (&self.worker.worker_id, now + self.settings.timing.lease);
        let leased = self.records.lease_if_due(ids, due, Terms { token, owner, now, until }).await;
        match (leased, ids) {
            (Err(error), [id]) if error.may_lie_with_one() => {
                if matches!(error, Error::Write { code: VALIDATION_FAILED, .. }) {
                    self.examine_validator(id).await;
                }
                self.skip([*id], error);
            }
            (Err(error), _) if error.may_lie_with_one() => {
                lock(&self.refusals).suspect_batch(ids.len())
            }
            (leased, _) => return leased,
        }
        Ok(Vec::new())
    }

    /// Finds out whether the validator objects to the record, or to what a lease writes.
    async fn examine_validator(&self, refused: &Bson) {
        let is_known = lock(&self.refusals).is_lease_invalid();
        // A user who may not read the validator gets the more cautious answer.
        if !is_known && self.records.is_valid(refused).await.unwrap_or(true) {
            lock(&self.refusals).note_invalid_lease();
        }
    }

    fn skip<'i>(&self, ids: impl IntoIterator<Item = &'i Bson>, error: Error) {
        tracing::error!(part = self.settings.name, %error, "a record cannot be written, and is passed over for now");
        for id in ids {
            lock(&self.refusals).skip(id.clone());
        }
        if error.is_refusal() {
            lock(&self.unreported).refusals.push(error);
        }
    }

    fn fail_if_stuck(&self, has_found: bool, has_leased: bool) -> Result<()> {
        if !lock(&self.refusals).note_claim(has_found, has_leased) {
            return Ok(());
        }
        let Fields { state, updated_at, lease_token, lease_owner, lease_expires_at, .. } =
            &self.records.fields;
        let message = format!(
            "the collection's validator lets no record be claimed; allow the value {:?} in `{state}`, \
             and the fields `{updated_at}`, `{lease_token}`, `{lease_owner}` and `{lease_expires_at}`",
            self.records.states.active
        );
        Err(Error::Write { code: VALIDATION_FAILED, message })
    }
}

#[async_trait]
impl<R: Record> Source for RecordSource<R> {
    type Hold = Hold;
    type Run = Run<R>;

    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn headroom(&self) -> Option<&Arc<Headroom>> {
        Some(&self.headroom)
    }

    async fn claim(self: Arc<Self>, budget: Budget, probation: Probation) -> Result<Claimed<Self>> {
        let (records, filter) = (&self.records, self.worker.current_filter().await?);
        let now = self.settings.clock.synced().await?;

        let (skipped, careful) = {
            let mut refusals = lock(&self.refusals);
            (refusals.skipped(), refusals.take_care(budget.items))
        };
        let due = records.except(records.due(now, &filter), skipped, probation.is_free());
        let limit = careful.unwrap_or(budget.items);
        let mut found = records.scan(due.clone(), Some(self.worker.sort.clone()), limit).await?;
        lock(&self.next_retry).take_if(|time| *time <= now);
        let (backlog, again_in) =
            (!found.is_empty(), lock(&self.next_retry).map(|time| time.since(now)));
        let misfits = found.extract_if(.., |record| records.misfit(record).is_some()).collect();
        self.fail_misfits(misfits, &due, now).await?;
        let each = found.iter().map(|it| (&it.id, it.bytes, self.suspicion(&it.fields)));
        let Choice { items: ids, permit, .. } = probation.choose(each, budget);
        if ids.is_empty() {
            self.fail_if_stuck(backlog, false)?;
            return Ok(Claimed {
                runs: Vec::new(),
                backlog,
                again_in: again_in.filter(|_| !backlog),
            });
        }

        let token: Arc<str> = Uuid::new_v4().simple().to_string().into();
        // Read again, since a scan without its index may have taken much of a lease.
        let now = self.settings.clock.now();
        let batches = ids.chunks(if careful.is_some() { 1 } else { ids.len() });
        let leased =
            join_all(Vec::from_iter(batches.map(|ids| self.lease(ids, due.clone(), &token, now))))
                .await;
        let (leased, failed): (Vec<_>, Vec<_>) = leased.into_iter().partition(Result::is_ok);
        if leased.is_empty()
            && let Some(Err(error)) = failed.into_iter().next()
        {
            return Err(error);
        }
        let leased = leased.into_iter().flatten().flatten();
        let mut leased: HashMap<_, _> =
            leased.filter_map(|read| Some((key_of(read.0.get("_id")?), read))).collect();
        self.fail_if_stuck(true, !leased.is_empty())?;
        let runs = found.into_iter().filter_map(|Glimpse { id, bytes, due_at, fields }| {
            let (document, record) = leased.remove(&key_of(&id))?;
            let (hold, suspicion) = (Hold { id, token: token.clone() }, self.suspicion(&fields));
            let lease = Lease::new(hold.clone(), now + self.settings.timing.lease, &self.settings);
            lock(&self.leases).push((hold, Arc::downgrade(&lease)));
            let run = Run {
                document: Arc::new(document),
                record,
                due_at,
                permit: permit.clone().filter(|_| suspicion != Suspicion::None),
            };
            Some(Leased { lease, run, items: 1, bytes, alone: suspicion == Suspicion::Strong })
        });
        drop(self.live_leases());
        Ok(Claimed { runs: runs.collect(), backlog, again_in: None })
    }

    fn after_claim(&self, control: &Control) {
        let Unreported { failed_misfits, refusals } = std::mem::take(&mut *lock(&self.unreported));
        control.count(&self.settings.meter, |report| report.dead += failed_misfits);
        for error in refusals {
            control.report_error(&self.settings.name, "claim", &error);
        }
    }

    async fn renew(&self, holds: &[Hold], until: Timestamp) -> Result<Vec<Option<bool>>> {
        let extend = |holds| self.records.extend(holds, until, None);
        match extend(holds).await {
            Err(error) if error.may_lie_with_one() && holds.len() > 1 => {
                let each = join_all(Vec::from_iter(holds.chunks(1).map(extend))).await;
                Ok(each.into_iter().map(|held| held.ok()?.pop()).collect())
            }
            held => Ok(held?.into_iter().map(Some).collect()),
        }
    }

    async fn run(self: Arc<Self>, slice: Vec<Leased<Self>>, slot: Slot) {
        // A slice is one record, by its settings.
        if let Some(Leased { lease, run, .. }) = slice.into_iter().next() {
            self.work(&lease, run, slot).await;
        }
    }

    async fn give_back(&self, holds: &[Hold]) -> Result<()> {
        self.records.give_back(holds).await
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
