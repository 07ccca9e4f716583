//! Runs a transactional subscriber's handlers, several deliveries to a commit.
//!
//! A transaction *begins* by completing its members, guarded by token, and aborts unless all
//! match. From then on nobody can take them, so the handlers' writes commit exactly once. A run
//! that goes on after the commit has its lease moved to its next delivery.
//!
//! - **Leases** cannot be renewed meanwhile. They are extended first, and made to name the session,
//!   which whoever finds one expired will kill.
//! - **A transient error** charges nobody. After a few, or after a handler's error, the members run
//!   again singly. Only one that fails by itself is charged, and its key stops there. After a
//!   batch handler's error, the group is halved until one does.
//! - **A handler that commits** would complete members that have not run. So a transaction that
//!   concerns more than one delivery is guarded: that commit fails, and so does the handler.
//! - **A commit with an unknown result** gives back the leases wherever they may be. The tokens
//!   then show what happened.

use std::collections::VecDeque;
use std::slice;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tracing::Instrument;

use super::batch::Batch;
use super::consumer::Consumer;
use super::leases::{self, RunLease};
use super::settle::{Settlement, Settler};
use super::{DeliverySource, Item};
use crate::bus::publish::ENDED_BY_HANDLER;
use crate::bus::subscriber::{HandlerTable, TransactionalFn};
use crate::common::clock::Timestamp;
use crate::common::session::{Attempts, Transient, TxFailure};
use crate::common::task::mute::MutedSession;
use crate::common::task::{DATABASE_WAIT, detached, mute, nesting};
use crate::store::{DeliveryState, FreedKeys, Row, Target};
use crate::worker::{HandlerStopped, Lease, Leased, Pinned, Slot};
use crate::{Error, HandlerError, Result, Tx};

/// How often a group meets a transient error before its members run singly.
const GROUP_TRIES: u32 = 3;
/// No member starts once a group has been open this long.
const GROUP_TIME: Duration = Duration::from_secs(1);

type TxHandlers<S> = HandlerTable<TransactionalFn<S>>;

/// What is left of a run.
struct Rest<'r> {
    lease: &'r Lease<RunLease>,
    items: &'r [Item],
}

/// A run's share of a group.
struct Share<'r> {
    lease: &'r Lease<RunLease>,
    stored: Pinned<RunLease>,
    members: &'r [Item],
    /// The members, and all that follow them.
    items: &'r [Item],
}

/// Why a group did not commit.
enum GroupError {
    /// The member at this position of this share failed.
    Member { share: usize, position: usize, error: HandlerError },
    /// A batch handler failed, over any of its events.
    Batch(HandlerError),
    /// A lease was lost, or time ran out. Nobody is to blame.
    Interrupted,
    /// The store failed before any handler ran.
    Unprepared(Error),
    /// The handlers returned, and the transaction failed all the same.
    Uncommitted(Error),
}

impl From<Error> for GroupError {
    fn from(error: Error) -> Self {
        Self::Uncommitted(error)
    }
}

struct Runner<'r, S: Send + 'static> {
    consumer: &'r Arc<Consumer<S>>,
    handlers: &'r TxHandlers<S>,
    settler: &'r Settler<S>,
    slot: Slot,
    tx: Tx<S>,
    queue: VecDeque<Rest<'r>>,
    group_size: usize,
    /// How many groups must run before the slice may yield, for a failure to be charged.
    groups_owed: usize,
}

pub(super) async fn run<S: Send + 'static>(
    consumer: &Arc<Consumer<S>>,
    handlers: &TxHandlers<S>,
    settler: &Settler<S>,
    slice: Vec<Leased<DeliverySource<S>>>,
    slot: Slot,
) {
    let session = match consumer.bus.lease_session().await {
        Ok(session) => session,
        Err(error) => return slot.control.report_error(consumer.id(), "begin", &error),
    };
    let mut runner = Runner {
        consumer,
        handlers,
        settler,
        tx: Tx::new(&consumer.bus, session),
        queue: slice.iter().map(|run| Rest { lease: &run.lease, items: &run.run.items }).collect(),
        group_size: slot.slice_items,
        groups_owed: 0,
        slot,
    };
    while runner.goes_on(slice.len()).await {
        runner.run_next_group().await;
    }
    runner.give_back_from(0).await;
}

impl<'r, S: Send + 'static> Runner<'r, S> {
    async fn goes_on(&mut self, runs: usize) -> bool {
        let Some(next) = self.queue.front().map(|rest| &rest.items[0]) else { return false };
        self.consumer.goes_on(&self.slot, runs, self.groups_owed > 0, next).await
    }

    async fn run_next_group(&mut self) {
        let mut group = Vec::new();
        let mut room = self.group_size;
        while let Some(Rest { lease, items }) = self.queue.pop_front_if(|_| room > 0) {
            let members = &items[..items.len().min(room)];
            room -= members.len();
            group.push(Share { lease, stored: lease.pin().await, members, items });
        }
        let size = self.group_size - room;
        self.groups_owed = self.groups_owed.saturating_sub(1);
        let mut freed = self.consumer.lanes.freed_keys();
        match self.commit(&mut group, size, &mut freed).await {
            Ok(()) => self.advance(group, size, freed).await,
            Err(GroupError::Uncommitted(error @ Error::CommitUnknown { .. })) => {
                self.slot.control.report_error(self.consumer.id(), "commit", &error);
                self.slot
                    .control
                    .count(&self.consumer.settings.meter, |report| report.lost += size as u64);
                let moved = group.iter().filter_map(Share::moved_lease);
                let leases = group.iter().map(|share| share.stored.clone()).chain(moved).collect();
                self.give_back(leases).await;
            }
            Err(GroupError::Unprepared(error)) => {
                self.slot.back_off(self.consumer.id(), "begin", &error).await;
                self.requeue(group);
                self.give_back_from(0).await;
            }
            Err(GroupError::Batch(_)) if size > 1 => {
                self.group_size = size.div_ceil(2);
                self.groups_owed = 2;
                self.requeue(group);
            }
            Err(stop) if size > 1 => self.fall_back(group, &stop).await,
            Err(stop) => self.charge(group.remove(0), stop).await,
        }
    }

    async fn commit(
        &mut self,
        group: &mut [Share<'r>],
        size: usize,
        freed: &mut FreedKeys,
    ) -> Result<(), GroupError> {
        let tries = if size > 1 { GROUP_TRIES } else { u32::MAX };
        let mut attempts = Attempts::within(self.consumer.timeout).at_most(tries);
        loop {
            self.extend_leases(group).await?;
            let began = self.begin_by_completing(group, freed).await;
            let calls_handlers = began.is_ok();
            let result = if calls_handlers { self.call_members(group).await } else { began };
            match attempts.conclude(&mut self.tx.session, result).await {
                Some(Err(GroupError::Uncommitted(error))) if size == 1 && !calls_handlers => {
                    return Err(GroupError::Unprepared(error));
                }
                Some(outcome) => return outcome,
                None => {}
            }
        }
    }

    /// Makes every lease outlast a handler, and sees to it that recovery will find the session.
    async fn extend_leases(&mut self, group: &mut [Share<'r>]) -> Result<(), GroupError> {
        let session = self.tx.name_session().await.map_err(GroupError::Unprepared)?;
        let consumer = self.consumer.clone();
        let mut shares = Vec::from_iter(group.iter_mut());
        let is_short = shares.iter().any(|share| share.lease.usable() <= consumer.timeout);
        let mut until = Timestamp::default();
        if !is_short {
            // Recovery meets the leases that end together in the order of their routes, so it is enough
            // that the first of them names the session.
            shares.sort_by(|a, b| {
                (a.lease.until(), &a.stored.target.route)
                    .cmp(&(b.lease.until(), &b.stored.target.route))
            });
            shares.dedup_by_key(|share| share.lease.until());
            shares.retain(|share| share.stored.mark.session != session);
        }
        if shares.is_empty() {
            return Ok(());
        }
        let leases: Vec<_> = shares.iter().map(|share| share.stored.clone()).collect();
        let extending = detached(DATABASE_WAIT, async move {
            if is_short {
                until = consumer.settings.clock.synced().await? + consumer.settings.timing.lease;
            }
            let mut own = consumer.bus.session().await?;
            let conn = &mut own.conn()?;
            Ok((leases::extend(&consumer.bus, conn, &leases, until, session).await?, until))
        });
        let (held, until) = extending.await.map_err(GroupError::Unprepared)?;
        for (share, held) in shares.into_iter().zip(&held) {
            share.lease.renewed(*held, until);
            share.stored.mark.session = session;
        }
        if held.contains(&false) { Err(GroupError::Interrupted) } else { Ok(()) }
    }

    async fn call_members(&mut self, group: &[Share<'r>]) -> Result<(), TxFailure<GroupError>> {
        let mut left = Vec::from_iter(group.iter().map(|share| share.members));
        let opened = Instant::now();
        let mut is_first = true;
        while let Some(batch) = Batch::next(self.handlers, &left, self.consumer.policy.batch_size) {
            let leases = Vec::from_iter(batch.parts.iter().map(|(share, _)| group[*share].lease));
            let is_late = !std::mem::take(&mut is_first) && opened.elapsed() > GROUP_TIME;
            let is_usable = leases.iter().all(|lease| lease.is_usable());
            if is_late || !is_usable || self.slot.control.hurry.is_cancelled() {
                return Err(TxFailure::Final(GroupError::Interrupted));
            }
            let share = batch.parts[0].0;
            let position = group[share].members.len() - left[share].len();
            let result = self.call(&batch, &leases).await.map_err(|halt| match halt {
                HandlerStopped::Interrupted => TxFailure::Final(GroupError::Interrupted),
                HandlerStopped::Failed(error) => TxFailure::of_wrapped(error, |error| {
                    error.as_ref()
                })
                .map(|error| match batch.is_for_many {
                    true => GroupError::Batch(error),
                    false => GroupError::Member { share, position, error },
                }),
            });
            self.tx.vet(result).await?;
            batch.take_from(&mut left);
        }
        self.check_same_transaction(&group[0].members[0].row.target).await
    }

    /// A handler may have aborted the transaction, and started one with options of its own. To commit
    /// that would apply writes without their completions, and they would be applied again.
    /// `contract::misuse` stages this.
    async fn check_same_transaction(
        &mut self,
        completed: &Target,
    ) -> Result<(), TxFailure<GroupError>> {
        let store = self.consumer.bus.store();
        let session = &mut self.tx.session;
        let reading = async { store.rows(&mut session.conn()?, slice::from_ref(completed)).await };
        let error = match tokio::time::timeout(DATABASE_WAIT, reading).await {
            Ok(Ok(rows)) if rows.iter().any(|row| row.state == DeliveryState::Completed) => {
                return Ok(());
            }
            Ok(Ok(_)) => Error::NoTransaction,
            Ok(Err(error)) => error,
            Err(_) => Error::Timeout { limit: DATABASE_WAIT },
        };
        self.tx.session.reset().await;
        Err(TxFailure::Final(GroupError::Uncommitted(error)))
    }

    async fn begin_by_completing(
        &mut self,
        group: &[Share<'r>],
        freed: &mut FreedKeys,
    ) -> Result<(), TxFailure<GroupError>> {
        let settlements: Vec<_> = group.iter().map(Share::settlement).collect();
        let (changes, rows) = Settlement::changes(&settlements, freed);
        let completing = async {
            self.tx.begin_for_handler(rows > 1).await?;
            self.consumer.bus.apply(&mut self.tx.session.conn()?, &changes).await
        };
        let stop = match tokio::time::timeout(DATABASE_WAIT, completing).await {
            Ok(Ok(matched)) if matched == rows => return Ok(()),
            Ok(Ok(_)) => GroupError::Interrupted,
            Ok(Err(error)) => match Transient::of(&error) {
                Some(transient) => return Err(TxFailure::Transient(transient)),
                None => GroupError::Unprepared(error),
            },
            Err(_) => {
                self.tx.session.reset().await;
                GroupError::Unprepared(Error::Timeout { limit: DATABASE_WAIT })
            }
        };
        Err(TxFailure::Final(stop))
    }

    async fn call(
        &mut self,
        batch: &Batch<'_, '_, TransactionalFn<S>>,
        leases: &[&Lease<RunLease>],
    ) -> Result<(), HandlerStopped> {
        let cancellation = self.slot.cancellation();
        let tx = &mut self.tx;
        let (handler, contexts, span) =
            self.consumer.prepare(batch, &cancellation).map_err(HandlerStopped::Failed)?;
        tx.set_cause((!batch.is_for_many).then(|| contexts[0].event.clone()));
        let _muted = batch.is_muted().then(|| MutedSession::new(tx.session()));
        let call =
            mute::scope(batch.is_muted(), nesting::scope(async { handler(contexts, tx).await }));
        let guarded = self.slot.guard_handler(leases, self.consumer.timeout, &cancellation, call);
        let returned = guarded.instrument(span).await;
        if returned.is_err() {
            // The handler has been dropped, perhaps with an operation on its way.
            self.tx.session.reset().await;
        }
        self.tx.unless_ended(returned?).await.map_err(HandlerStopped::Failed)
    }

    /// Goes on after a commit.
    async fn advance(&mut self, group: Vec<Share<'r>>, size: usize, freed: FreedKeys) {
        self.tx.wake_subscribers();
        self.slot.ran(size);
        let meter = &self.consumer.settings.meter;
        self.slot.control.count(meter, |report| report.completed += size as u64);
        for mut share in group {
            if let Some(moved) = share.moved_lease() {
                *share.stored = moved;
                let items = &share.items[share.members.len()..];
                self.queue.push_front(Rest { lease: share.lease, items });
            }
        }
        if let Err(error) = self.unpark(freed).await {
            self.slot.control.report_error(self.consumer.id(), "unpark", &error);
        }
    }

    async fn unpark(&mut self, freed: FreedKeys) -> Result<()> {
        if freed.routes().is_empty() {
            return Ok(());
        }
        let consumer = self.consumer.clone();
        let mut session = consumer.bus.session().await?;
        session.follow(&self.tx.session);
        let unparking = async move { consumer.lanes.unpark(&mut session.conn()?, freed).await };
        detached(DATABASE_WAIT, unparking).await
    }

    /// Lines up the members of a failed group to run singly, the culprit's run first.
    async fn fall_back(&mut self, mut group: Vec<Share<'r>>, error: &GroupError) {
        if let GroupError::Member { share, position, .. } = *error {
            group.swap(0, share);
            self.groups_owed = position + 1;
        }
        self.group_size = 1;
        self.requeue(group);
        // The others have waited long enough, and the culprit may take as long again.
        if self.slot.is_overdue() {
            self.give_back_from(1).await;
        }
    }

    /// Settles a delivery that failed by itself, which ends its run.
    async fn charge(&mut self, share: Share<'r>, stop: GroupError) {
        let row = &share.members[0].row;
        let lease = share.lease;
        drop(share);
        // The driver does not say if an abort got lost, and the settlement would wait for it.
        self.tx.session.reset().await;
        let error = match stop {
            GroupError::Member { error, .. } => Some(error),
            GroupError::Batch(error) => {
                self.group_size = self.slot.slice_items;
                Some(error)
            }
            GroupError::Uncommitted(Error::NoTransaction) => {
                let problem = "the handler started a transaction anew; leave that to the bus";
                Some(HandlerError::retry(problem).code(ENDED_BY_HANDLER))
            }
            GroupError::Uncommitted(error) => Some(HandlerError::retry(error).code("transaction")),
            GroupError::Interrupted | GroupError::Unprepared(_) => None,
        };
        if error.as_ref().is_some_and(|error| error.code == ENDED_BY_HANDLER) {
            // If its commit went through, the delivery is completed and can store no failure.
            let Row { subscriber: part, event_id, .. } = row;
            tracing::error!(part, event_id, "a handler ended its transaction by itself");
        }
        let step = error.map(|error| (row.target.clone(), self.consumer.outcome_of(row, &error)));
        self.slot.ran(1);
        self.groups_owed = 0;
        self.settler.settle(lease, Vec::from_iter(step), &self.slot.control).await;
    }

    fn requeue(&mut self, group: Vec<Share<'r>>) {
        for Share { lease, items, .. } in group.into_iter().rev() {
            self.queue.push_front(Rest { lease, items });
        }
    }

    async fn give_back_from(&mut self, position: usize) {
        let mut leases = Vec::new();
        for rest in self.queue.split_off(position.min(self.queue.len())) {
            leases.push(rest.lease.pin().await.clone());
        }
        self.give_back(leases).await;
    }

    async fn give_back(&mut self, leases: Vec<RunLease>) {
        if leases.is_empty() {
            return;
        }
        let bus = self.consumer.bus.clone();
        let giving = detached(DATABASE_WAIT, async move { leases::give_back(&bus, &leases).await });
        if let Err(error) = giving.await {
            self.slot.control.report_error(self.consumer.id(), "give_back", &error);
        }
    }
}

impl Share<'_> {
    /// Where the lease is after the commit, if the run goes on.
    fn moved_lease(&self) -> Option<RunLease> {
        Some(self.stored.moved_to(&self.items.get(self.members.len())?.row, self.lease.until()))
    }

    fn settlement(&self) -> Settlement {
        Settlement::completing(&self.stored, self.members, self.moved_lease())
    }
}
