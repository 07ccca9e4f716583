//! Claiming records.
//!
//! A claim scans for due records, leases them in one write that repeats the scan's conditions, and
//! reads back by token. Another worker may lease a record between the scan and the write, and the
//! repeated conditions then leave it out.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use futures::future::join_all;
use mongodb::bson::{Bson, Document};
use uuid::Uuid;

use super::filter::RecordFilter;
use super::refusals::Refusals;
use super::store::{DecodedRecord, NewLease, RecordHeader, RecordLeaseId, Records, key_of};
use super::{Fields, Record};
use crate::common::clock::Timestamp;
use crate::common::task::{DATABASE_WAIT, detached, lock};
use crate::worker::{
    Admission, Admitted, Candidate, Claimed, Control, Lease, Leased, LeasedWork, Permit,
    SourceSettings, Suspicion,
};
use crate::{Error, Result};

const VALIDATION_FAILED: i64 = 121;

pub(super) struct ClaimedRecord<R> {
    pub document: Arc<Document>,
    pub record: Result<R, String>,
    pub due_at: Option<Timestamp>,
    pub permit: Option<Permit>,
}

impl<R: Record> LeasedWork for ClaimedRecord<R> {
    type LeaseId = RecordLeaseId;
}

pub(super) struct RecordClaimer {
    records: Arc<Records>,
    settings: Arc<SourceSettings>,
    pub filter: RecordFilter,
    /// What leases name as their owner.
    owner: String,
    /// Every lease that this worker may still hold.
    leases: Mutex<Vec<(RecordLeaseId, Weak<Lease<RecordLeaseId>>)>>,
    /// When the earliest retry that this worker has scheduled is due, so that the worker can claim
    /// it without waiting for a poll.
    next_retry: Mutex<Option<Timestamp>>,
    refusals: Mutex<Refusals>,
}

impl RecordClaimer {
    pub fn new(
        records: &Arc<Records>,
        settings: &Arc<SourceSettings>,
        filter: RecordFilter,
        owner: String,
    ) -> Self {
        let (records, settings) = (records.clone(), settings.clone());
        let (leases, next_retry, refusals) = Default::default();
        Self { records, settings, filter, owner, leases, next_retry, refusals }
    }

    pub fn note_retry(&self, due_at: Timestamp) {
        let mut next_retry = lock(&self.next_retry);
        *next_retry = Some(next_retry.map_or(due_at, |sooner| sooner.min(due_at)));
    }

    /// Marks leases as lost if their records were cancelled, deleted or leased by another worker.
    /// That signals their handlers to stop.
    pub async fn check_running(&self) -> Result<()> {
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

    fn forget_ended_leases(&self) {
        lock(&self.leases).retain(|(_, lease)| lease.strong_count() > 0);
    }

    pub async fn claim<R: Record>(
        &self,
        admission: Admission,
        control: &Control,
    ) -> Result<Claimed<ClaimedRecord<R>>> {
        let budget = admission.budget;
        let records = &self.records;
        let filter = self.filter.current().await?;
        let now = self.settings.clock.synced().await?;
        let skipped = lock(&self.refusals).skipped.current(now);
        let one_by_one = lock(&self.refusals).take_single_leases(budget.items);

        let due = records.except(records.due(now, &filter), skipped, admission.takes_suspects());
        let limit = one_by_one.unwrap_or(budget.items);
        let mut found = records.scan(due.clone(), Some(self.filter.sort.clone()), limit).await?;
        let (has_found, is_full) = (!found.is_empty(), found.len() >= limit);
        lock(&self.next_retry).take_if(|time| *time <= now);

        let misfits =
            found.extract_if(.., |record| records.schema_problem(record).is_some()).collect();
        self.fail_misfits(misfits, &due, now, control).await?;

        let candidates = found.iter().map(|record| Candidate {
            item: &record.id,
            bytes: record.bytes,
            suspicion: records.suspicion(record).0,
        });
        let Admitted { items: ids, permit, left_some } = admission.admit(candidates, limit);

        // The clock is read again, since a scan that lacks its index may have taken a large part of
        // the lease's duration.
        let leased_at = self.settings.clock.steady();
        let terms = NewLease {
            token: &Uuid::new_v4().simple().to_string().into(),
            owner: &self.owner,
            now: leased_at,
            until: leased_at + self.settings.timing.lease,
        };
        let batch_size = if one_by_one.is_some() { 1 } else { limit };
        let mut leased = self.lease_in_batches(&ids, batch_size, &due, terms, control).await?;
        self.fail_if_stuck(has_found, !leased.is_empty())?;

        let mut runs = Vec::new();
        for header in found {
            let (suspicion, _) = records.suspicion(&header);
            let RecordHeader { id, bytes, due_at, .. } = header;
            let Some((document, record)) = leased.remove(&key_of(&id)) else { continue };
            let lease_id = RecordLeaseId { id, token: terms.token.clone() };
            let lease = Lease::new(lease_id.clone(), terms.until, &self.settings);
            lock(&self.leases).push((lease_id, Arc::downgrade(&lease)));
            let permit = permit.clone().filter(|_| suspicion != Suspicion::None);
            let run = ClaimedRecord { document: Arc::new(document), record, due_at, permit };
            let alone = suspicion == Suspicion::Strong;
            runs.push(Leased { lease, run, items: 1, bytes, alone, tenant: None, start: None });
        }
        self.forget_ended_leases();
        if has_found {
            return Ok(Claimed::of(runs, !is_full && !left_some));
        }
        let again_in = lock(&self.next_retry).map(|time| time.since(now));
        Ok(Claimed { again_in, ..Claimed::nothing() })
    }

    async fn fail_misfits(
        &self,
        misfits: Vec<RecordHeader>,
        due: &Document,
        now: Timestamp,
        control: &Control,
    ) -> Result<()> {
        if misfits.is_empty() {
            return Ok(());
        }
        for error in misfits.iter().filter_map(|it| self.records.schema_problem(it)) {
            tracing::error!(part = self.settings.name, error, "a record cannot be worked");
        }
        match self.records.fail_if_due(&misfits, due, now).await {
            Err(error) if error.may_be_caused_by_one_document() => {
                self.skip(misfits.iter().map(|record| &record.id), error, control)
            }
            failed => {
                let failed = failed? as u64;
                control.count(&self.settings.meter, |report| report.dead += failed);
            }
        }
        Ok(())
    }

    /// Returns the leased records, keyed by the [`key_of`] of their ids. It fails only if every
    /// batch fails, since the records that the successful batches have leased must still run.
    async fn lease_in_batches<R: Record>(
        &self,
        ids: &[&Bson],
        batch_size: usize,
        due: &Document,
        terms: NewLease<'_>,
        control: &Control,
    ) -> Result<HashMap<String, DecodedRecord<R>>> {
        let batches = Vec::from_iter(
            ids.chunks(batch_size.max(1)).map(|ids| self.lease(ids, due, terms, control)),
        );
        let (leased, failed): (Vec<_>, Vec<_>) =
            join_all(batches).await.into_iter().partition(Result::is_ok);
        if leased.is_empty()
            && let Some(Err(error)) = failed.into_iter().next()
        {
            return Err(error);
        }
        let records = leased.into_iter().flatten().flatten();
        Ok(records.filter_map(|read| Some((key_of(read.0.get("_id")?), read))).collect())
    }

    async fn lease<R: Record>(
        &self,
        ids: &[&Bson],
        due: &Document,
        terms: NewLease<'_>,
        control: &Control,
    ) -> Result<Vec<DecodedRecord<R>>> {
        let leased = self.records.lease_if_due(ids, due.clone(), terms).await;
        match (leased, ids) {
            (Err(error), [id]) if error.may_be_caused_by_one_document() => {
                if matches!(error, Error::Write { code: VALIDATION_FAILED, .. }) {
                    self.examine_validator(id).await;
                }
                self.skip([*id], error, control);
            }
            (Err(error), _) if error.may_be_caused_by_one_document() => {
                lock(&self.refusals).suspect_batch(ids.len())
            }
            (leased, _) => return leased,
        }
        Ok(Vec::new())
    }

    /// Finds out whether the validator rejects the record as it is stored, or only the fields that
    /// a lease writes.
    async fn examine_validator(&self, refused: &Bson) {
        let is_known = lock(&self.refusals).is_lease_invalid();
        // If the validator cannot be read, as for lack of privileges, assume the worse case: the
        // record is valid, and the lease is what gets rejected.
        if !is_known && self.records.is_valid(refused).await.unwrap_or(true) {
            lock(&self.refusals).note_invalid_lease();
        }
    }

    fn skip<'i>(&self, ids: impl IntoIterator<Item = &'i Bson>, error: Error, control: &Control) {
        tracing::error!(part = self.settings.name, %error, "a record cannot be written, and is passed over for now");
        for id in ids {
            lock(&self.refusals).skipped.add(id.clone(), self.records.clock.steady());
        }
        if error.is_refusal() {
            control.report_error(&self.settings.name, "claim", &error);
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
