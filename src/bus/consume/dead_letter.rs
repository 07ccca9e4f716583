//! Stores a dead letter in one transaction with what its subscriber's hook writes.
//!
//! The hook runs first, so that the delivery is locked only for the moment before the commit. If the lease
//! has been lost by then, all of it is rolled back.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::FutureExt;
use tokio::time::timeout;

use super::consumer::Consumer;
use super::settle::Settlement;
use crate::bus::subscriber::DeadLetterFn;
use crate::common::session::{Attempts, TxFailure};
use crate::common::task::handling::{self, Handling};
use crate::common::task::mute::{self, MutedSession};
use crate::common::task::{DATABASE_WAIT, nesting};
use crate::common::telemetry;
use crate::store::FreedKeys;
use crate::worker::{Control, panic_text};
use crate::{Context, Error, Failure, HandlerError, Result, Tx};

/// A call of the hook that is waiting to be made.
#[derive(Clone)]
pub(super) struct HookCall {
    pub cx: Context,
    /// Whether a replay has muted the delivery.
    pub is_muted: bool,
}

pub(super) struct DeadLetter<S: Send + 'static> {
    pub consumer: Arc<Consumer<S>>,
    pub hook: Arc<DeadLetterFn<S>>,
    pub call: HookCall,
    pub failure: Failure,
    pub settlement: Settlement,
    pub control: Arc<Control>,
}

enum NotStored {
    Database(Error),
    Hook(HandlerError),
    LeaseGone,
}

impl From<Error> for NotStored {
    fn from(error: Error) -> Self {
        Self::Database(error)
    }
}

impl<S: Send + 'static> DeadLetter<S> {
    /// Says whether it did. If not, the hook has failed or the lease is gone, and the ordinary settlement
    /// follows. After an error it is safe to repeat.
    pub async fn store(self: Arc<Self>) -> Result<bool> {
        let Consumer { bus, lanes, .. } = &*self.consumer;
        let mut tx = Tx::new(bus, bus.session().await?);
        let mut freed = lanes.freed_keys();
        let mut attempts = Attempts::within(DATABASE_WAIT);
        let outcome = loop {
            let result = self.write(&mut tx, &mut freed).await;
            let result = tx.vet(result).await;
            if let Some(outcome) = attempts.conclude(&mut tx.session, result).await {
                break outcome;
            }
        };
        match outcome {
            Ok(()) => tx.wake_subscribers(),
            Err(NotStored::LeaseGone) => return Ok(false),
            Err(NotStored::Hook(error)) => {
                self.log_failure(error.code);
                return Ok(false);
            }
            Err(NotStored::Database(Error::Aborted | Error::PublishInterrupted)) => {
                self.log_failure("transaction");
                return Ok(false);
            }
            Err(NotStored::Database(error)) => return Err(error),
        }
        if let Err(error) = lanes.unpark(&mut tx.session.conn()?, freed).await {
            self.control.report_error(self.consumer.id(), "unpark", &error);
        }
        Ok(true)
    }

    async fn write(
        &self,
        tx: &mut Tx<S>,
        freed: &mut FreedKeys,
    ) -> Result<(), TxFailure<NotStored>> {
        tx.begin_for_handler(true).await?;
        let returned = self.call_hook(tx).await;
        returned
            .map_err(|error| TxFailure::of_wrapped(error, |it| it.as_ref()).map(NotStored::Hook))?;
        let (changes, rows) = Settlement::changes([&self.settlement], freed);
        let matched = self.consumer.bus.apply(&mut tx.session.conn()?, &changes).await?;
        if matched == rows { Ok(()) } else { Err(TxFailure::Final(NotStored::LeaseGone)) }
    }

    /// The lease is not renewed meanwhile, so the hook has a third of it.
    async fn call_hook(&self, tx: &mut Tx<S>) -> Result<(), HandlerError> {
        let HookCall { cx, is_muted } = &self.call;
        tx.set_cause(Some(cx.event.clone()));
        let muted = is_muted.then(|| MutedSession::new(tx.session()));
        let tenant = cx.tenant().map(Into::into);
        let handling = Handling {
            subscriber: cx.subscriber.clone(),
            event_id: Some(cx.event_id().into()),
            timer_events: Vec::new(),
            tenant,
        };
        let call = async { (self.hook)(self.failure.clone(), cx.clone(), &mut *tx).await };
        let call = mute::scope(*is_muted, handling::scope(handling, nesting::scope(call)));
        let limit = self.consumer.settings.timing.lease / 3;
        let code = match timeout(limit, AssertUnwindSafe(call).catch_unwind()).await {
            Ok(Ok(returned)) => return tx.unless_ended(returned).await,
            Ok(Err(panic)) => {
                self.control.first_panic.get_or_init(|| panic_text(&*panic));
                "panic"
            }
            Err(_) => "timeout",
        };
        drop(muted);
        tx.session.reset().await;
        Err(HandlerError::fatal(code).code(code))
    }

    fn log_failure(&self, code: &str) {
        let (part, event_id) = (self.consumer.id(), self.call.cx.event_id());
        tracing::error!(
            part,
            event_id,
            code,
            "a dead letter's hook failed, so it is stored without that"
        );
        telemetry::count_error("dead_letter_hook");
    }
}
