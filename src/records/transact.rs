//! A transactional handler's attempt at a record.
//!
//! The record is completed *after* the handler, in the same transaction. So the application can
//! still change or cancel the record meanwhile, and the commit then fails.

use std::time::Duration;

use futures::future::BoxFuture;

use super::store::RecordLeaseId;
use super::{Record, RecordContext};
use crate::common::session::{Attempts, NotCommitted, TxFailure};
use crate::common::task::{DATABASE_WAIT, detached};
use crate::worker::{Lease, Slot};
use crate::{Error, HandlerError, HandlerResult, RelayBus, Tx};

pub(super) type TransactionalRecordFn<R> =
    Box<dyn for<'t> Fn(R, RecordContext, &'t mut Tx) -> BoxFuture<'t, HandlerResult> + Send + Sync>;

pub(super) fn undecodable(problem: String) -> HandlerError {
    HandlerError::fatal(format!("the record does not decode: {problem}")).code("decode")
}

pub(super) struct RecordTransaction<'a, R> {
    /// Names the source in logs.
    pub part: &'a str,
    pub handler: &'a TransactionalRecordFn<R>,
    pub timeout: Duration,
    pub lease: &'a Lease<RecordLeaseId>,
    pub cx: &'a RecordContext,
    pub slot: &'a Slot,
}

impl<R: Record> RecordTransaction<'_, R> {
    /// Returns `Ok` once the record's completion has committed, and `None` if the record is to be
    /// given back uncharged.
    pub async fn run(&self, bus: &RelayBus) -> Option<HandlerResult> {
        match self.commit(bus).await {
            Ok(()) => Some(Ok(())),
            Err(NotCommitted::Store(step, error)) => {
                self.slot.back_off(self.part, step, &error).await;
                None
            }
            // It is safe to give the record back even if the commit went through. That write is
            // guarded by the lease's token, which the commit removes.
            Err(NotCommitted::Transaction(Error::CommitUnknown { .. } | Error::Timeout { .. })) => {
                None
            }
            Err(cause) => cause.into_failure().map(Err),
        }
    }

    async fn commit(&self, bus: &RelayBus) -> Result<(), NotCommitted> {
        let mut tx = Tx::new(bus, bus.lease_session().await?);
        let _no_renewal = self.lease.pin().await;
        let mut attempts = Attempts::within(self.timeout);
        loop {
            let result = self.try_once(&mut tx).await;
            if let Some(ended) = tx.end_try(&mut attempts, result).await {
                return ended;
            }
        }
    }

    /// Extends the lease, which cannot be renewed during the transaction, and makes it name the
    /// session.
    async fn extend_lease(&self, tx: &mut Tx) -> Result<(), TxFailure<NotCommitted>> {
        let session_id = tx.name_session().await?;
        let RecordContext { records, lease_id, lease_length, .. } = self.cx.clone();
        let extending = detached(DATABASE_WAIT, async move {
            let until = records.clock.synced().await? + lease_length;
            Ok((records.extend(&[lease_id], until, session_id).await? == [true], until))
        });
        let (is_held, until) = extending.await.map_err(|error| match error.is_refusal() {
            true => error.into(),
            false => TxFailure::Final(NotCommitted::Store("begin", error)),
        })?;
        self.lease.renewed(is_held, until);
        Ok(())
    }

    async fn try_once(&self, tx: &mut Tx) -> Result<(), TxFailure<NotCommitted>> {
        let Self { part, handler, timeout, lease, cx, slot } = *self;
        let RecordContext { records, lease_id, .. } = cx;
        self.extend_lease(tx).await?;

        // The record is read again on each try. The limits of `guard_handler` cover this whole
        // block, and so the queue's own steps as well as the handler. If one of those steps rules
        // out the commit, that is kept apart from the block's result, which counts as the handler's.
        let mut obstacle = None;
        let whole = async {
            tx.begin_for_handler(true).await?;
            match records.read::<R>(tx.session(), &[cx.id()], &lease_id.token).await?.pop() {
                None => obstacle = Some(NotCommitted::Interrupted),
                Some((_, Err(problem))) => {
                    obstacle = Some(NotCommitted::Failed(undecodable(problem)))
                }
                Some((_, Ok(record))) => {
                    tx.call_handler(None, |tx| handler(record, cx.clone(), tx)).await?;
                    if !records.complete_if_owner(&mut tx.session.conn()?, lease_id).await? {
                        let problem = "the handler changed the record's state or lease; use \
                                       `release_on_return` for that";
                        obstacle = Some(NotCommitted::Failed(HandlerError::fatal(problem)));
                    }
                }
            }
            Ok(())
        };
        let returned = slot.guard_handler(&[lease], timeout, &cx.cancellation, whole).await;
        let returned = tx.after_handler(returned, slot, part).await;
        tx.check_call(returned).await?;
        obstacle.map_or(Ok(()), |cause| Err(TxFailure::Final(cause)))
    }
}
