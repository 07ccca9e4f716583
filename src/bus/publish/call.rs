//! One publish call within a transaction, and how a call that fails or is dropped keeps the
//! transaction from committing.

use futures::future::BoxFuture;

use super::scope::{Interruption, TxScope};
use crate::common::session::Session;
use crate::{Error, Result};

/// One call of a user on a transaction, such as a publish or the setting of a timer.
pub(super) struct PublishCall<'t, S: Send + 'static> {
    scope: TxScope<'t, S>,
    /// Whether the caller commits, and not the bus.
    is_joined: bool,
    /// For a joined transaction, the aborted session that replaces the caller's session if the call
    /// is dropped halfway.
    stand_in: Option<S>,
    /// While this is set, dropping the call keeps the transaction from committing.
    is_under_way: bool,
}

impl<'t, S: Send + 'static> PublishCall<'t, S> {
    pub fn new(scope: TxScope<'t, S>) -> Self {
        Self { scope, is_joined: false, stand_in: None, is_under_way: false }
    }

    pub fn joined(scope: TxScope<'t, S>) -> Self {
        Self { scope, is_joined: true, stand_in: None, is_under_way: false }
    }

    /// Runs `work` on the call's arguments. If those have failed their checks, it returns that
    /// error, and the transaction is unharmed.
    pub fn run<A: Send + 't, T: Send + 't>(
        mut self,
        arguments: Result<A>,
        work: for<'a> fn(&'a mut TxScope<'t, S>, A) -> BoxFuture<'a, Result<T>>,
    ) -> BoxFuture<'t, Result<T>> {
        Box::pin(async move {
            let arguments = arguments?;
            let result = match self.enter().await {
                Ok(()) => work(&mut self.scope, arguments).await,
                Err(error) => Err(error),
            };
            self.leave().await;
            result
        })
    }

    async fn enter(&mut self) -> Result<()> {
        // After a commit or an abort, the driver would silently run each write by itself.
        if !self.scope.bus.backend().own.in_transaction(self.scope.conn.session).await {
            return Err(Error::NoTransaction);
        }
        if self.is_joined {
            self.stand_in = Some(self.get_stand_in().await?);
        }
        self.is_under_way = true;
        Ok(())
    }

    async fn get_stand_in(&mut self) -> Result<S> {
        if let Some(stand_in) = self.scope.bus.0.stand_ins.take() {
            return Ok(stand_in);
        }
        let transactor = self.scope.bus.backend().business.clone();
        self.scope.outside(async move { transactor.open_aborted().await }).await
    }

    /// After most errors the server has already aborted the transaction, and the caller can keep
    /// its session. The session is swapped only if the transaction may still be open.
    async fn leave(&mut self) {
        let TxScope { bus, conn, state } = &mut self.scope;
        let could_commit_half = self.is_joined
            && state.interruption.is_some()
            && bus.backend().own.is_alive(conn.session).await != Some(false);
        self.is_under_way = could_commit_half;
    }
}

impl<S: Send + 'static> Drop for PublishCall<'_, S> {
    fn drop(&mut self) {
        let TxScope { bus, conn, state } = &mut self.scope;
        if self.is_under_way {
            state.interruption.get_or_insert(Interruption::Lasting);
        }
        let Some(stand_in) = self.stand_in.take() else { return };
        if self.is_under_way {
            tracing::debug!(
                "a publish stopped halfway, so the transaction of its caller is rolled back"
            );
            let real = std::mem::replace(conn.session, stand_in);
            // This ends its transaction on the server, in the background.
            drop(Session::from_open_transaction(&bus.backend().own, real));
        } else {
            bus.0.stand_ins.put_back(stand_in);
        }
    }
}
