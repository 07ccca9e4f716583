//! An open transaction as the steps of a publish see it, and what they note in it for its commit.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::key_queues::KeyTurns;
use crate::common::clock::Timestamp;
use crate::common::session::Conn;
use crate::common::task::handling::{self, Handling};
use crate::common::task::{DATABASE_WAIT, detached, spawn};
use crate::store::{Hint, Origin, Row, StoredEvent, Subscription};
use crate::{Error, RelayBus, Result};

/// How long a call waits for a read outside its transaction before it checks whether the connection
/// pool is exhausted.
const SLOW_READ: Duration = Duration::from_secs(1);
/// Enough time for the pool to serve a request if it has a free connection.
const POOL_TIME: Duration = Duration::from_millis(100);
/// A timer or a tick that is due within this time wakes the local workers. It is twice the default
/// poll interval.
const SOON: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct TxState {
    /// The event that is being handled.
    pub cause: Option<Arc<StoredEvent>>,
    /// The new rows and the hints to pass to this process's workers after the commit.
    pub inserted: Vec<Row>,
    pub hints: Vec<Hint>,
    /// The origins in which this transaction stored an item that may be due before the next poll.
    pub due_soon: Vec<Origin>,
    /// The transaction's place in the per-key queues. Only [`RelayBus::transaction`] has one, since
    /// it can wait between its tries.
    pub turns: Option<KeyTurns>,
    /// Why the transaction must not commit.
    pub interruption: Option<Interruption>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Interruption {
    Transient,
    Lasting,
}

impl TxState {
    /// This process's workers are told of a timer or a tick that is due soon. Their polls find the others.
    pub fn note_due(&mut self, origin: Origin, due_at: Timestamp, now: Timestamp) {
        if due_at <= now + SOON && !self.due_soon.contains(&origin) {
            self.due_soon.push(origin);
        }
    }

    /// Runs operations on the session. Unless they succeed, the transaction must not commit.
    pub async fn track<T>(&mut self, operations: impl Future<Output = Result<T>>) -> Result<T> {
        match self.interruption {
            None => self.interruption = Some(Interruption::Lasting),
            Some(Interruption::Lasting) => return Err(Error::PublishInterrupted),
            Some(Interruption::Transient) => return Err(Error::Conflict),
        }
        let result = operations.await;
        self.interruption = match &result {
            Ok(_) => None,
            Err(error) if error.is_transient() => Some(Interruption::Transient),
            Err(_) => Some(Interruption::Lasting),
        };
        result
    }
}

/// An open transaction, borrowed for the length of one call.
pub(super) struct TxScope<'t, S: Send + 'static> {
    pub bus: &'t RelayBus<S>,
    pub conn: Conn<'t, S>,
    pub state: &'t mut TxState,
}

impl<'t, S: Send + 'static> TxScope<'t, S> {
    pub fn new(bus: &'t RelayBus<S>, session: &'t mut S, state: &'t mut TxState) -> Self {
        Self { bus, conn: Conn { session, in_transaction: true }, state }
    }

    /// The handler call that the caller is in, if any.
    pub fn handling(&self) -> Option<Arc<Handling>> {
        handling::of_session(self.conn.session)
    }

    /// Whether the caller is a handler that a replay has muted, whose calls must change nothing.
    pub fn is_muted(&self) -> bool {
        handling::is_muted_in(self.conn.session)
    }

    /// The subscriptions, with every change that returned before this call began.
    pub async fn subscriptions(&mut self) -> Result<Arc<[Subscription]>> {
        if let Some(copy) = self.bus.cached_subscriptions() {
            return Ok(copy);
        }
        let bus = self.bus.clone();
        self.outside(async move { bus.subscriptions().await }).await
    }

    /// Waits for a call that needs a connection beside the transaction's.
    ///
    /// Behind a load balancer, a transaction pins its connection. If transactions that wait here
    /// have pinned all of the pool's connections, none would ever be released. To detect that
    /// deadlock, this requests a connection, and then reads in the transaction. The pool serves
    /// requests in order, so if the read finishes first, the transaction has a pinned connection
    /// and the pool has no free one.
    pub async fn outside<T: Send + 'static>(
        &mut self,
        call: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let Some(pool) = self.bus.backend().pool.clone() else { return call.await };
        let mut call = std::pin::pin!(detached(DATABASE_WAIT, call));
        if let Ok(result) = timeout(SLOW_READ, &mut call).await {
            return result;
        }
        let transactor = &self.bus.backend().own;
        let check = async {
            let mut request = spawn(async move { pool.borrow().await });
            if timeout(POOL_TIME, &mut request).await.is_ok() {
                return Ok(());
            }
            self.state.track(async { Ok(transactor.is_alive(self.conn.session).await) }).await?;
            sleep(POOL_TIME).await;
            if request.is_finished() { Ok(()) } else { Err(Error::PoolExhausted) }
        };
        tokio::try_join!(call, check).map(|(value, ())| value)
    }
}
