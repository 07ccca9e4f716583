//! A transactional handler's attempt at a record.
//!
//! The record is completed *after* the handler, in the same transaction. So the application can
//! still change or cancel the record meanwhile, and the commit then fails.

use super::outcome::{RecordOutcome, undecodable};
use super::source::RecordSource;
use super::store::RecordLeaseId;
use super::worker::TransactionalRecordFn;
use super::{Record, RecordContext};
use crate::common::session::{Attempts, TxFailure};
use crate::common::task::{DATABASE_WAIT, detached, nesting};
use crate::worker::{HandlerStopped, Lease, Slot, Source};
use crate::{HandlerError, RelayBus, Tx};

impl<R: Record> RecordSource<R> {
    pub(super) async fn transact(
        &self,
        bus: &RelayBus,
        handler: &TransactionalRecordFn<R>,
        lease: &Lease<RecordLeaseId>,
        cx: &RecordContext,
        slot: &Slot,
    ) -> RecordOutcome {
        let mut tx = match bus.lease_session().await {
            Ok(session) => Tx::new(bus, session),
            Err(error) => return error.into(),
        };
        let _no_renewal = lease.pin().await;
        let mut attempts = Attempts::within(self.worker.handler_timeout());
        let outcome = loop {
            let result = self.try_once(&mut tx, handler, lease, cx, slot).await;
            let result = tx.fail_if_interrupted(result).await;
            match attempts.conclude(&mut tx.session, result).await {
                Some(Ok(())) => break RecordOutcome::Committed,
                Some(Err(_)) if attempts.ran_out_in_outage() => {
                    // The abort may not have reached the server. Giving the record back would then
                    // block on the open transaction, so the session is reset first.
                    tx.session.reset().await;
                    slot.back_off(&self.settings().name, "commit", &attempts.expired()).await;
                    break RecordOutcome::Untouched;
                }
                Some(Err(outcome)) => break outcome,
                None => {}
            }
        };
        if matches!(outcome, RecordOutcome::Committed) {
            tx.wake_subscribers();
        }
        outcome
    }

    async fn try_once(
        &self,
        tx: &mut Tx,
        handler: &TransactionalRecordFn<R>,
        lease: &Lease<RecordLeaseId>,
        cx: &RecordContext,
        slot: &Slot,
    ) -> Result<(), TxFailure<RecordOutcome>> {
        let records = &self.records;
        let session_id = tx.name_session().await?;
        let extender = records.clone();
        let lease_ids = [cx.lease_id.clone()];
        let length = cx.lease_length;
        let extending = detached(DATABASE_WAIT, async move {
            let until = extender.clock.synced().await? + length;
            Ok((extender.extend(&lease_ids, until, session_id).await? == [true], until))
        });
        let (is_held, until) = match extending.await {
            Ok(extended) => extended,
            Err(error) if error.is_refusal() => return Err(error.into()),
            Err(error) => {
                slot.back_off(&self.settings().name, "begin", &error).await;
                return Err(TxFailure::Final(RecordOutcome::Untouched));
            }
        };
        lease.renewed(is_held, until);

        // The record is read again on each try. The limits of `guard_handler` cover this whole
        // block, and so the queue's own steps as well as the handler.
        let mut early = None;
        let mut is_settled = false;
        let whole = async {
            tx.begin_for_handler(true).await?;
            let record = match records
                .read::<R>(tx.session(), &[cx.id()], &cx.lease_id.token)
                .await?
                .pop()
            {
                Some((_, Ok(record))) => record,
                other => {
                    early = Some(
                        other
                            .and_then(|read| read.1.err())
                            .map_or(RecordOutcome::Untouched, undecodable),
                    );
                    return Ok(());
                }
            };
            let returned = nesting::scope(handler(record, cx.clone(), &mut *tx)).await;
            tx.unless_ended(returned).await?;
            is_settled = records.complete_if_owner(&mut tx.session.conn()?, &cx.lease_id).await?;
            Ok(())
        };
        let timeout = self.worker.handler_timeout();
        let returned = slot.guard_handler(&[lease], timeout, &cx.cancellation, whole).await;
        match tx.after_handler(returned, slot, &self.settings().name).await {
            Ok(Ok(())) if is_settled => Ok(()),
            Ok(Ok(())) if early.is_none() => {
                let problem = "the handler changed the record's state or lease; use `release_on_return` for that";
                Err(TxFailure::Final(RecordOutcome::Failed(HandlerError::fatal(problem))))
            }
            Ok(Ok(())) | Err(HandlerStopped::Interrupted) => {
                Err(TxFailure::Final(early.unwrap_or(RecordOutcome::Untouched)))
            }
            Ok(Err(error)) => {
                Err(TxFailure::of_wrapped(error, |error| error.as_ref()).map(RecordOutcome::Failed))
            }
            Err(HandlerStopped::Failed(error)) => {
                Err(TxFailure::Final(RecordOutcome::Failed(error)))
            }
        }
    }
}
