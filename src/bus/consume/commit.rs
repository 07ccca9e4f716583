//! One transaction of a transactional subscriber, for a group of deliveries.
//!
//! The transaction *begins* by completing its members, guarded by the lease's token, and aborts
//! unless all match. From then on nobody else can take them, so the handlers' writes commit exactly
//! once. A run that goes on after the commit has its lease moved to its next delivery.
//!
//! - **Leases** cannot be renewed during the transaction. They are extended first, and made to name
//!   its session, so that the worker that finds one expired can kill the session.
//! - **A handler that commits** would complete members that have not run. So a transaction that
//!   concerns more than one delivery is guarded: that commit fails, and so does the handler.

use std::slice;
use std::sync::Arc;

use tokio::time::Instant;
use tracing::Instrument;
use uuid::Uuid;

use super::consumer::Consumer;
use super::grouping::Grouping;
use super::leases::{self, RunLease};
use super::run::{Batch, Item};
use super::settlement::Settlement;
use crate::bus::subscriber::{HandlerTable, TransactionalFn};
use crate::common::clock::Timestamp;
use crate::common::session::{Attempts, NotCommitted, Transient, TxFailure};
use crate::common::task::{DATABASE_WAIT, detached};
use crate::store::{DeliveryState, FreedKeys, Target};
use crate::worker::{Lease, PATIENCE, Pinned, Slot};
use crate::{Error, HandlerError, Result, Tx};

/// How many tries a group of several deliveries gets when it meets transient errors.
const GROUP_TRIES: u32 = 3;

/// The deliveries of one run that are in a group.
pub(super) struct GroupPart<'r> {
    pub lease: &'r Lease<RunLease>,
    pub stored: Pinned<RunLease>,
    pub members: &'r [Item],
    /// The members, and the rest of the run after them.
    pub items: &'r [Item],
}

/// The position of one member in a group.
#[derive(Clone, Copy)]
pub(super) struct Member {
    pub part: usize,
    pub position: usize,
}

/// Why a group did not commit.
pub(super) enum GroupError {
    Failed(Member, HandlerError),
    /// A batch handler failed, and any of its events may be the cause.
    Batch(HandlerError),
    /// This member succeeded, and took most of the group's time.
    Slow(Member),
    /// This many calls together used up the group's time.
    Late {
        calls: usize,
    },
    /// No single member is known to be the cause.
    Whole(NotCommitted),
}

const INTERRUPTED: GroupError = GroupError::Whole(NotCommitted::Interrupted);

impl GroupError {
    fn at_begin(error: Error) -> Self {
        NotCommitted::Store("begin", error).into()
    }
}

impl<E: Into<NotCommitted>> From<E> for GroupError {
    fn from(cause: E) -> Self {
        Self::Whole(cause.into())
    }
}

/// Runs the transactions of one slice.
pub(super) struct Committer<'r, S: Send + 'static> {
    pub consumer: &'r Arc<Consumer<S>>,
    pub handlers: &'r HandlerTable<TransactionalFn<S>>,
    pub grouping: &'r Grouping,
    pub slot: Slot,
    pub tx: Tx<S>,
}

impl<'r, S: Send + 'static> Committer<'r, S> {
    /// Runs and commits a group. After a transient error, several deliveries are retried a few
    /// times, and a single delivery until its timeout.
    pub async fn commit(
        &mut self,
        group: &mut [GroupPart<'r>],
        size: usize,
        freed: &mut FreedKeys,
    ) -> Result<(), GroupError> {
        assert!(group.iter().all(|part| !part.members.is_empty()), "a share of a group is empty");
        let tries = if size > 1 { GROUP_TRIES } else { u32::MAX };
        let mut attempts = Attempts::within(self.consumer.timeout).at_most(tries);
        loop {
            // Slow handlers take turns only after a conflict of their own, since they would hold up
            // the other groups, perhaps needlessly.
            let takes_turns = self.slot.slice_items > 1 || attempts.has_conflicted();
            let asked = Instant::now();
            let turn = if takes_turns { self.grouping.turn().await } else { None };
            attempts.extend_deadline(asked.elapsed());
            self.extend_leases(group).await?;
            let began = self.begin_by_completing(group, freed).await;
            let calls_handlers = began.is_ok();
            let calling = async {
                began?;
                self.call_members(group).await?;
                self.check_same_transaction(&group[0].members[0].row.target, &attempts).await
            };
            let result = calling.await;
            match self.tx.end_try(&mut attempts, result).await {
                Some(Err(GroupError::Whole(
                    NotCommitted::Transaction(error) | NotCommitted::Store(_, error),
                ))) if size == 1 && !calls_handlers => return Err(GroupError::at_begin(error)),
                // One member's write may be what hangs. So a group is split, where giving it back
                // would let the same group form again.
                Some(Err(GroupError::Whole(NotCommitted::Store(_, error))))
                    if size > 1 && attempts.ran_out_in_outage() =>
                {
                    return Err(GroupError::Whole(NotCommitted::Transaction(error)));
                }
                Some(outcome) => return outcome,
                None if size > 1 && turn.is_none() && attempts.has_conflicted() => {
                    self.grouping.note_conflict();
                }
                None => {}
            }
        }
    }

    /// Extends the leases if any could expire before a handler's timeout, and makes sure that
    /// recovery can find the session.
    async fn extend_leases(&mut self, group: &mut [GroupPart<'r>]) -> Result<(), GroupError> {
        let session = self.tx.name_session().await.map_err(GroupError::at_begin)?;
        let mut parts = Vec::from_iter(group.iter_mut());
        let is_short = parts.iter().any(|part| part.lease.usable() <= self.consumer.timeout);
        if !is_short {
            // Recovery reads leases with the same expiry in the order of their routes, so only the
            // first of them needs to name the session.
            parts.sort_by(|a, b| {
                (a.lease.until(), &a.stored.target.route)
                    .cmp(&(b.lease.until(), &b.stored.target.route))
            });
            parts.dedup_by_key(|part| part.lease.until());
            parts.retain(|part| part.stored.mark.session != session);
        }
        self.write_leases(parts, session, is_short).await
    }

    /// Makes all of these leases name the session in one write, which saves a write for each of
    /// many small groups.
    pub async fn name_session_in(&mut self, parts: &mut [GroupPart<'r>]) -> Result<(), GroupError> {
        let session = self.tx.name_session().await.map_err(GroupError::at_begin)?;
        let others = parts.iter_mut().filter(|part| part.stored.mark.session != session);
        self.write_leases(others.collect(), session, false).await
    }

    async fn write_leases(
        &mut self,
        parts: Vec<&mut GroupPart<'r>>,
        session: Option<Uuid>,
        renews: bool,
    ) -> Result<(), GroupError> {
        if parts.is_empty() {
            return Ok(());
        }
        let consumer = self.consumer.clone();
        let mut until = Timestamp::default();
        let leases: Vec<_> = parts.iter().map(|part| part.stored.clone()).collect();
        let extending = detached(DATABASE_WAIT, async move {
            if renews {
                until = consumer.settings.clock.synced().await? + consumer.settings.timing.lease;
            }
            let mut own = consumer.bus.session().await?;
            let conn = &mut own.conn()?;
            Ok((leases::extend(&consumer.bus, conn, &leases, until, session).await?, until))
        });
        let (held, until) = extending.await.map_err(GroupError::at_begin)?;
        for (part, held) in parts.into_iter().zip(&held) {
            part.lease.renewed(*held, until);
            part.stored.mark.session = session;
        }
        if held.contains(&false) { Err(INTERRUPTED) } else { Ok(()) }
    }

    async fn call_members(&mut self, group: &[GroupPart<'r>]) -> Result<(), TxFailure<GroupError>> {
        let mut left = Vec::from_iter(group.iter().map(|part| part.members));
        let (opened, mut calls, mut slow) = (Instant::now(), 0, None);
        while let Some(batch) = Batch::next(self.handlers, &left, self.consumer.policy.batch_size) {
            let leases = Vec::from_iter(batch.parts.iter().map(|(part, _)| group[*part].lease));
            // No member starts once the others have waited for too long.
            if calls > 0 && opened.elapsed() > PATIENCE {
                return Err(TxFailure::Final(slow.unwrap_or(GroupError::Late { calls })));
            }
            let is_usable = leases.iter().all(|lease| lease.is_usable());
            let is_paused = batch.items().any(|item| self.consumer.is_paused(item));
            if !is_usable || is_paused || self.slot.control.hurry.is_cancelled() {
                return Err(TxFailure::Final(INTERRUPTED));
            }
            let part = batch.parts[0].0;
            let member = Member { part, position: group[part].members.len() - left[part].len() };
            let started = Instant::now();
            let blame = |cause| match cause {
                NotCommitted::Failed(error) if batch.is_for_many => GroupError::Batch(error),
                NotCommitted::Failed(error) => GroupError::Failed(member, error),
                other => GroupError::Whole(other),
            };
            self.call(&batch, &leases).await.map_err(|failure| failure.map(blame))?;
            calls += 1;
            slow = slow.or((started.elapsed() > PATIENCE / 2).then_some(GroupError::Slow(member)));
            batch.take_from(&mut left);
        }
        Ok(())
    }

    /// Checks that the session is still in the transaction that completed the members. A handler
    /// may have aborted it and started its own. Committing that one would apply writes without
    /// their completions, and they would be applied again. `contract::misuse` tests this.
    async fn check_same_transaction(
        &mut self,
        completed: &Target,
        attempts: &Attempts,
    ) -> Result<(), TxFailure<GroupError>> {
        let store = self.consumer.bus.store();
        let session = &mut self.tx.session;
        let reading = async { store.rows(&mut session.conn()?, slice::from_ref(completed)).await };
        let failure = match tokio::time::timeout(DATABASE_WAIT, reading).await {
            Ok(Ok(rows)) if rows.iter().any(|row| row.state == DeliveryState::Completed) => {
                return Ok(());
            }
            Ok(Ok(_)) => TxFailure::Final(Error::NoTransaction.into()),
            Ok(Err(error)) => match Transient::of(&error) {
                // A failover aborts the transaction once, so retry once. A handler that ignores a
                // database error aborts it on every try.
                Some(Transient::Ended) if attempts.was_ended() => TxFailure::Final(error.into()),
                _ => error.into(),
            },
            Err(_) => {
                let error = Error::Timeout { limit: DATABASE_WAIT };
                TxFailure::Final(match self.consumer.bus.answers().await {
                    true => error.into(),
                    false => NotCommitted::Store("commit", error).into(),
                })
            }
        };
        self.tx.session.reset().await;
        Err(failure)
    }

    async fn begin_by_completing(
        &mut self,
        group: &[GroupPart<'r>],
        freed: &mut FreedKeys,
    ) -> Result<(), TxFailure<GroupError>> {
        let settlements: Vec<_> = group.iter().map(GroupPart::settlement).collect();
        let (changes, rows) = Settlement::changes(&settlements, freed);
        let completing = async {
            self.tx.begin_for_handler(rows > 1).await?;
            self.consumer.bus.apply(&mut self.tx.session.conn()?, &changes).await
        };
        let stop = match tokio::time::timeout(DATABASE_WAIT, completing).await {
            Ok(Ok(matched)) if matched == rows => return Ok(()),
            Ok(Ok(_)) => INTERRUPTED,
            Ok(Err(error)) => match Transient::of(&error) {
                Some(transient) => return Err(TxFailure::Transient(transient)),
                None => GroupError::at_begin(error),
            },
            Err(_) => {
                self.tx.session.reset().await;
                GroupError::at_begin(Error::Timeout { limit: DATABASE_WAIT })
            }
        };
        Err(TxFailure::Final(stop))
    }

    async fn call(
        &mut self,
        batch: &Batch<'_, '_, TransactionalFn<S>>,
        leases: &[&Lease<RunLease>],
    ) -> Result<(), TxFailure<NotCommitted>> {
        let Self { consumer, slot, tx, .. } = self;
        let cancellation = slot.cancellation();
        let (handler, contexts, span) = (consumer.prepare(batch, &cancellation))
            .map_err(|error| TxFailure::Final(NotCommitted::Failed(error)))?;
        tx.set_cause((!batch.is_for_many).then(|| contexts[0].event.clone()));
        let call = tx.call_handler(Some(consumer.handling(batch)), |tx| handler(contexts, tx));
        let guarded = slot.guard_handler(leases, consumer.timeout, &cancellation, call);
        let returned = guarded.instrument(span).await;
        consumer.note_call(batch, &returned);
        let returned = tx.after_handler(returned, slot, consumer.id()).await;
        tx.check_call(returned).await
    }
}

impl GroupPart<'_> {
    /// Where the lease is after the commit, if the run goes on.
    pub fn moved_lease(&self) -> Option<RunLease> {
        Some(self.stored.moved_to(&self.items.get(self.members.len())?.row, self.lease.until()))
    }

    fn settlement(&self) -> Settlement {
        Settlement { moved: self.moved_lease(), ..Settlement::new(&self.stored, self.members) }
    }
}
