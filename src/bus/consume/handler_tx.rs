//! The one way in which users' code runs in a transaction of the crate's: a transactional
//! subscriber's handler, a dead letter's hook, and a transactional record handler.
//!
//! Each of them completes its work in its own way, before or after the call, and so has its own
//! loop. A try always has these steps:
//!
//! 1. [`Tx::begin_for_handler`] begins the transaction.
//! 2. [`Tx::call_handler`] calls the code, under the worker's [guard](crate::worker::guard()).
//! 3. [`Tx::check_call`] decides whether the transaction may go on.
//! 4. [`Tx::end_try`] commits or aborts, and decides whether to try again.

use std::sync::Arc;

use futures::future::BoxFuture;

use crate::common::session::{Attempts, NotCommitted, TxFailure};
use crate::common::task::handling::{self, Handling, MarkedSession};
use crate::common::task::nesting;
use crate::worker::HandlerStopped;
use crate::{Error, HandlerResult, Tx};

impl<S: Send + 'static> Tx<S> {
    /// Calls users' code with this transaction. What it stores is attributed to `handling`, if it
    /// handles events. The call fails if the code has committed or aborted by itself.
    pub(crate) async fn call_handler(
        &mut self,
        handling: Option<Handling>,
        handler: impl for<'t> FnOnce(&'t mut Self) -> BoxFuture<'t, HandlerResult>,
    ) -> HandlerResult {
        let handling = handling.map(Arc::new);
        let marked = handling.as_ref().map(|it| MarkedSession::new(self.session(), it));
        let call = nesting::scope(async { handler(self).await });
        let returned = match handling {
            Some(handling) => handling::scope(handling, call).await,
            None => call.await,
        };
        drop(marked);
        self.unless_ended(returned).await
    }

    /// Turns the result of a guarded call into that of the try. An error that wraps a transient one
    /// of the database leads to another try. A publish that failed or was dropped spoils the
    /// transaction, even if the code went on.
    pub(crate) async fn check_call(
        &mut self,
        returned: Result<HandlerResult, HandlerStopped>,
    ) -> Result<(), TxFailure<NotCommitted>> {
        let result = match returned {
            Ok(Ok(())) => Ok(()),
            Ok(Err(error)) | Err(HandlerStopped::Failed(error)) => {
                Err(TxFailure::of_wrapped(error, |it| it.as_ref()).map(NotCommitted::Failed))
            }
            Err(HandlerStopped::Interrupted) => Err(TxFailure::Final(NotCommitted::Interrupted)),
        };
        self.fail_if_interrupted(result).await
    }

    /// Commits if `result` is `Ok`, and aborts otherwise. Returns `None` if the caller should try
    /// again.
    pub(crate) async fn end_try<E: From<Error> + From<NotCommitted>>(
        &mut self,
        attempts: &mut Attempts,
        result: Result<(), TxFailure<E>>,
    ) -> Option<Result<(), E>> {
        let ended = attempts.conclude(&mut self.session, result).await?;
        if ended.is_ok() {
            self.wake_subscribers();
        } else if attempts.ran_out_in_outage() {
            // The abort may have been lost, and giving the work back would then wait for the open
            // transaction.
            self.session.reset().await;
            return Some(Err(NotCommitted::Store("commit", attempts.expired()).into()));
        }
        Some(ended)
    }
}
