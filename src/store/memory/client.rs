//! Calls to the server. Without a network they take no time, unless they have to wait for a lock.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use tokio::sync::broadcast::{Receiver, error::RecvError};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use uuid::Uuid;

use super::network::{self, Cut, Fate, Network};
use super::server::{Server, Step};
use super::session::{MemorySession, Starter};
use crate::common::clock::TimeSource;
use crate::common::server_clock::ServerClock;
use crate::common::session::{CommitError, Transactor};
use crate::common::task::lock;
use crate::mongo::WRITE_TIME;
use crate::{CancellationToken, Clock, Error, Result};

/// One process's access to a server.
#[derive(Clone, Default)]
pub(crate) struct Client {
    pub server: Arc<Server>,
    pub(super) network: Option<Arc<dyn Network>>,
    /// The ids of the sessions that have been dropped. As in the driver, the latest is used first.
    idle_sessions: Arc<Mutex<Vec<Uuid>>>,
}

impl Client {
    /// Another process's client of the same server.
    pub fn through(&self, network: Arc<dyn Network>) -> Self {
        Self { server: self.server.clone(), network: Some(network), idle_sessions: Arc::default() }
    }

    /// The server's `clock`, which has to be measured if there is a network in between.
    pub fn time_source(&self, clock: Arc<dyn Clock>) -> Arc<dyn TimeSource> {
        if self.network.is_none() {
            return Arc::new(clock);
        }
        let client = self.clone();
        Arc::new(ServerClock::new(move || {
            let (client, clock) = (client.clone(), clock.clone());
            async move { client.command("hello", || Clock::now(&*clock).into()).await }.boxed()
        }))
    }

    /// A call that belongs to no session, and touches no table.
    pub(super) async fn command<T>(
        &self,
        call: &'static str,
        run: impl FnOnce() -> T,
    ) -> Result<T> {
        let fate = self.send(call, None).await?;
        receive(fate, false, Ok(run())).await
    }

    pub async fn read<T>(
        &self,
        session: &mut MemorySession,
        call: &'static str,
        read: impl FnOnce(&Step<'_>) -> T,
    ) -> Result<T> {
        let fate = self.send(call, Some(session)).await?;
        let result = match session.in_transaction() {
            true => session.work(&self.server, |step| Ok(read(step))),
            false => Ok(self.server.state().read(read)),
        };
        receive(fate, session.in_transaction(), result).await
    }

    /// Like [`read`](Self::read), without a session.
    pub async fn read_alone<T>(
        &self,
        call: &'static str,
        read: impl FnOnce(&Step<'_>) -> T,
    ) -> Result<T> {
        self.read(&mut MemorySession::new(), call, read).await
    }

    /// A write that is atomic also outside a transaction.
    pub async fn write<T: Send>(
        &self,
        session: &mut MemorySession,
        call: &'static str,
        mut write: impl FnMut(&mut Step<'_>) -> Result<T> + Send,
    ) -> Result<T> {
        Ok(self.write_each(session, call, &[()], |step, ()| write(step)).await?.remove(0))
    }

    /// Like [`write`](Self::write), without a session.
    pub async fn write_alone<T: Send>(
        &self,
        call: &'static str,
        write: impl FnMut(&mut Step<'_>) -> Result<T> + Send,
    ) -> Result<T> {
        self.write(&mut MemorySession::new(), call, write).await
    }

    /// Writes item by item. Outside a transaction, others can come in between, and an error leaves the
    /// earlier items written.
    pub async fn write_each<I: Sync, T: Send>(
        &self,
        session: &mut MemorySession,
        call: &'static str,
        items: &[I],
        mut write: impl FnMut(&mut Step<'_>, &I) -> Result<T> + Send,
    ) -> Result<Vec<T>> {
        let mut answers = Vec::with_capacity(items.len());
        let mut write_item = |step: &mut Step<'_>, position: usize| {
            write(step, &items[position]).map(|answer| answers.push(answer))
        };
        self.run_writes(session, call, items.len(), &mut write_item).await?;
        Ok(answers)
    }

    async fn run_writes(
        &self,
        session: &mut MemorySession,
        call: &'static str,
        count: usize,
        write: WriteItem<'_>,
    ) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        let fate = self.send(call, Some(session)).await?;
        let result = match session.in_transaction() {
            true => {
                session.work(&self.server, |step| (0..count).try_for_each(|at| write(step, at)))
            }
            false => self.write_plainly(fate, count, write).await,
        };
        receive(fate, session.in_transaction(), result).await
    }

    async fn write_plainly(&self, fate: Fate, count: usize, write: WriteItem<'_>) -> Result<()> {
        let failovers = self.server.state().failovers();
        let deadline = Instant::now() + WRITE_TIME;
        let mut position = 0;
        while position < count {
            let unlocked = self.server.unlocked.notified();
            let written = {
                let mut state = self.server.state();
                if state.failovers() > failovers {
                    return Err(network::unconfirmed());
                }
                state.write(fate.lag, |step| write(step, position))
            };
            if let Err(Error::Conflict) = written {
                tracing::debug!("a plain write waits for an open transaction");
                timeout_at(deadline, unlocked).await.map_err(|_| network::waited_too_long())?;
                continue;
            }
            written?;
            position += 1;
            if position == count / 2 {
                if fate.cut == Some(Cut::Halfway) {
                    return Ok(());
                }
                pass(fate.halfway).await;
            }
        }
        self.await_majority().await;
        let has_failed_over = self.server.state().failovers() > failovers;
        if has_failed_over { Err(network::unconfirmed()) } else { Ok(()) }
    }

    /// Waits until everything committed so far has reached a majority. After a failover, it still
    /// waits until the time at which that would have happened.
    async fn await_majority(&self) {
        let replicated_at = self.server.state().replicated_at();
        if let Some(time) = replicated_at {
            sleep_until(time).await;
        }
    }

    /// Simulates a request's trip to the server, and fails if the network drops the request.
    async fn send(&self, call: &'static str, session: Option<&mut MemorySession>) -> Result<Fate> {
        let Some(network) = &self.network else { return Ok(Fate::default()) };
        if let Some(held) = network.hold(call) {
            held.await;
        }
        let fate = network.fate(call);
        pass(fate.there).await;
        if fate.cut != Some(Cut::Request) {
            return Ok(fate);
        }
        let in_transaction = session.is_some_and(MemorySession::note_lost_request);
        receive(fate, in_transaction, Ok(fate)).await
    }

    /// Calls `wake` with each change once a majority has it, and with `None` whenever changes may
    /// have been missed.
    pub async fn watch<T: Clone>(
        &self,
        mut changes: Receiver<T>,
        wake: impl Fn(Option<T>),
        stop: CancellationToken,
    ) {
        wake(None);
        while let Some(first) = stop.run_until_cancelled(changes.recv()).await {
            if matches!(first, Err(RecvError::Closed)) {
                return;
            }
            let further = Vec::from_iter((0..changes.len()).map(|_| changes.try_recv().ok()));
            let delay = self.network.as_ref().map_or(Some(Duration::ZERO), |it| it.hint_delay());
            let Some(delay) = delay else { continue };
            self.await_majority().await;
            pass(delay).await;
            [first.ok()].into_iter().chain(further).for_each(&wake);
        }
    }
}

/// Writes the item at a position.
type WriteItem<'w> = &'w mut (dyn FnMut(&mut Step<'_>, usize) -> Result<()> + Send);

/// Simulates the answer's trip back to the client, and fails if the connection drops.
async fn receive<T>(fate: Fate, in_transaction: bool, answer: Result<T>) -> Result<T> {
    pass(fate.back).await;
    if fate.cut.is_some() { Err(network::dropped_connection(in_transaction)) } else { answer }
}

async fn pass(time: Duration) {
    if !time.is_zero() {
        sleep(time).await;
    }
}

pub(super) struct MemoryTransactor {
    pub client: Client,
    pub starter: Starter,
}

impl MemoryTransactor {
    /// Ignores the result, since the driver does not report whether an abort arrived either.
    async fn send_abort(&self, session: Uuid) {
        let _ = self.client.command("abort", || self.client.server.end_session(session)).await;
    }

    /// Removes the transaction from the session without aborting it on the bus's server, which
    /// keeps it open until an abort arrives. Returns whether the transaction had started on that
    /// server.
    fn forget(&self, session: &mut MemorySession) -> bool {
        let Some(mut transaction) = session.transaction.take() else { return false };
        let is_ours = |(server, _): &mut (_, _)| Arc::ptr_eq(server, &self.client.server);
        transaction.parts.extract_if(.., is_ours).count() > 0
    }
}

#[async_trait]
impl Transactor<MemorySession> for MemoryTransactor {
    async fn open(&self) -> Result<MemorySession> {
        let mut session = MemorySession::new();
        session.id = lock(&self.client.idle_sessions).pop().unwrap_or(session.id);
        session.pool = Some(self.client.idle_sessions.clone());
        Ok(session)
    }

    async fn open_aborted(&self) -> Result<MemorySession> {
        let mut session = self.open().await?;
        session.start(Starter::Caller).is_stillborn = true;
        Ok(session)
    }

    fn id(&self, session: &MemorySession) -> Option<Uuid> {
        self.client.server.state().named.insert(session.id);
        Some(session.id)
    }

    async fn begin(&self, session: &mut MemorySession) -> Result<()> {
        session.start(self.starter);
        Ok(())
    }

    async fn in_transaction(&self, session: &mut MemorySession) -> bool {
        session.in_transaction()
    }

    async fn is_alive(&self, session: &mut MemorySession) -> Option<bool> {
        let fate = self.client.send("is_alive", Some(session)).await.ok()?;
        let is_alive = session.work(&self.client.server, |_| Ok(())).is_ok();
        receive(fate, true, Ok(is_alive)).await.ok()
    }

    async fn commit(&self, session: &mut MemorySession) -> Result<(), CommitError> {
        // As on MongoDB, nobody can commit one that a handler has started in the place of the bus's.
        session.transaction.take_if(|it| it.starter == Starter::Caller);
        let transaction = session.transaction.as_mut();
        let transaction = transaction.ok_or(CommitError::Refused(Error::NoTransaction))?;
        let fate = self.client.send("commit", None).await.map_err(CommitError::Unknown)?;
        let server = &self.client.server;
        let failovers = server.state().failovers();
        transaction.committed = transaction.committed.or_else(|| transaction.commit(fate.lag));
        self.client.await_majority().await;
        let answer = {
            let state = server.state();
            let is_committed = transaction.committed.is_some_and(|it| !state.has_lost(it));
            if state.failovers() > failovers {
                Err(network::unconfirmed())
            } else {
                Ok(is_committed)
            }
        };
        let is_committed = receive(fate, false, answer).await.map_err(CommitError::Unknown)?;
        session.transaction = None;
        if is_committed { Ok(()) } else { Err(CommitError::Aborted(network::ended_transaction())) }
    }

    async fn abort(&self, session: &mut MemorySession) {
        if self.forget(session) {
            self.send_abort(session.id).await;
        }
    }

    /// On MongoDB a reset makes up to three calls, and any one that arrives ends the transaction.
    async fn reset(&self, session: &mut MemorySession) {
        let was_open = self.forget(session);
        let may_kill = self.client.network.as_ref().is_none_or(|it| it.may_kill_sessions());
        for _ in 0..1 + u8::from(was_open) + u8::from(may_kill) {
            self.send_abort(session.id).await;
        }
    }

    async fn kill(&self, sessions: &[Uuid]) -> Result<()> {
        if sessions.is_empty()
            || self.client.network.as_ref().is_some_and(|it| !it.may_kill_sessions())
        {
            return Ok(());
        }
        self.client.command("kill", || self.client.server.kill(sessions)).await
    }
}
