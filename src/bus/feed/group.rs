//! Runs a transactional subscriber's handlers, several deliveries to a commit.
//!
//! A transaction *begins* by completing its members, guarded by token, and aborts unless all
//! match. From then on nobody can take them, so the handlers' writes commit exactly once. A run
//! that goes on after the commit has its lease moved to its next delivery.
//!
//! - **Leases** cannot be renewed meanwhile. They are extended first, and made to name the session.
//!   Whoever finds one expired kills that session, so a session that a lease may still name is
//!   kept away from the driver's pool.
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
use super::settle::Settlement;
use super::{Feed, Hold, Item};
use crate::bus::publish::ENDED_BY_HANDLER;
use crate::bus::subscriber::{HandlerTable, TransactionalFn};
use crate::clock::Timestamp;
use crate::mute::MutedSession;
use crate::session::{Attempts, Setback, Transient};
use crate::store::{DeliveryState, Effect, LeaseMark, Route, Target};
use crate::task::{DATABASE_WAIT, detached};
use crate::worker::{Halt, Lease, Leased, Pinned, Slot, Source};
use crate::{Error, HandlerError, Result, Tx, mute, nesting};

/// How often a group meets a transient error before its members run singly.
const GROUP_TRIES: u32 = 3;
/// No member starts once a group has been open this long.
const GROUP_TIME: Duration = Duration::from_secs(1);

type Handlers<S> = HandlerTable<TransactionalFn<S>>;

/// What is left of a run.
struct Rest<'r> {
    lease: &'r Lease<Hold>,
    items: &'r [Item],
}

/// A run's share of a group.
struct Share<'r> {
    lease: &'r Lease<Hold>,
    hold: Pinned<Hold>,
    members: &'r [Item],
    /// The members, and all that follow them.
    items: &'r [Item],
}

/// Why a group did not commit.
enum Stop {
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

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Uncommitted(error)
    }
}

struct Runner<'r, S: Send + 'static> {
    feed: &'r Arc<Feed<S>>,
    handlers: &'r Handlers<S>,
    slot: Slot,
    tx: Tx<S>,
    queue: VecDeque<Rest<'r>>,
    group_size: usize,
    /// How many groups must run before the slice may yield, for a failure to be charged.
    owed: usize,
    /// Whether a lease may be left that names the session.
    leaves_lease: bool,
}

impl<S: Send + 'static> Feed<S> {
    pub(super) async fn run_grouped(
        self: &Arc<Self>,
        handlers: &Handlers<S>,
        slice: Vec<Leased<Self>>,
        slot: Slot,
    ) {
        let session = match self.bus.session().await {
            Ok(session) => session,
            Err(error) => return slot.control.report_error(self.id(), "begin", &error),
        };
        let queue =
            slice.iter().map(|run| Rest { lease: &run.lease, items: &run.run.items }).collect();
        let (tx, group_size) = (Tx::new(&self.bus, session), slot.slice_items);
        let mut runner = Runner {
            feed: self,
            handlers,
            slot,
            tx,
            queue,
            group_size,
            owed: 0,
            leaves_lease: false,
        };
        while runner.goes_on() {
            runner.run_next_group().await;
        }
        runner.give_back_from(0).await;
        if runner.leaves_lease {
            runner.tx.session.retire();
        }
    }
}

impl<'r, S: Send + 'static> Runner<'r, S> {
    fn goes_on(&self) -> bool {
        self.slot.may_start(self.owed > 0) && !self.queue.is_empty()
    }

    async fn run_next_group(&mut self) {
        let (mut group, mut room) = (Vec::new(), self.group_size);
        while let Some(Rest { lease, items }) = self.queue.pop_front_if(|_| room > 0) {
            let members = &items[..items.len().min(room)];
            room -= members.len();
            group.push(Share { lease, hold: lease.pin().await, members, items });
        }
        let size = self.group_size - room;
        self.owed = self.owed.saturating_sub(1);
        match self.commit(&mut group, size).await {
            Ok(()) => self.advance(group, size).await,
            Err(Stop::Uncommitted(error @ Error::CommitUnknown { .. })) => {
                self.slot.control.report_error(self.feed.id(), "commit", &error);
                self.slot
                    .control
                    .count(&self.feed.settings.meter, |report| report.lost += size as u64);
                self.feed.sweep.hurry();
                let moved = group.iter().filter_map(Share::moved_hold);
                let holds = group.iter().map(|share| share.hold.clone()).chain(moved).collect();
                self.give_back(holds).await;
            }
            Err(Stop::Unprepared(error)) => {
                self.slot.back_off(self.feed.id(), "begin", &error).await;
                self.requeue(group);
                self.give_back_from(0).await;
            }
            Err(Stop::Batch(_)) if size > 1 => {
                (self.group_size, self.owed) = (size.div_ceil(2), 2);
                self.requeue(group);
            }
            Err(stop) if size > 1 => self.fall_back(group, &stop).await,
            Err(stop) => self.charge(group.remove(0), stop).await,
        }
    }

    async fn commit(&mut self, group: &mut [Share<'r>], size: usize) -> Result<(), Stop> {
        let tries = if size > 1 { GROUP_TRIES } else { u32::MAX };
        let mut attempts = Attempts::within(self.feed.timeout).at_most(tries);
        loop {
            self.extend_leases(group).await?;
            let began = self.begin_by_completing(group).await;
            let calls_handlers = began.is_ok();
            let result = if calls_handlers { self.call_members(group).await } else { began };
            match attempts.conclude(&mut self.tx.session, result).await {
                Some(Err(Stop::Uncommitted(error))) if size == 1 && !calls_handlers => {
                    return Err(Stop::Unprepared(error));
                }
                Some(outcome) => return outcome,
                None => {}
            }
        }
    }

    /// Makes every lease outlast a handler, and sees to it that recovery will find the session.
    async fn extend_leases(&mut self, group: &mut [Share<'r>]) -> Result<(), Stop> {
        self.tx.session.revive().await.map_err(Stop::Unprepared)?;
        let (feed, session) = (self.feed.clone(), self.tx.session.id());
        let mut shares = Vec::from_iter(group.iter_mut());
        let is_short = shares.iter().any(|share| share.lease.usable() <= feed.timeout);
        let mut until = Timestamp::default();
        if !is_short {
            // Of the leases that end together, recovery meets the first route first.
            shares.sort_by(|a, b| {
                (a.lease.until(), &a.hold.target.route)
                    .cmp(&(b.lease.until(), &b.hold.target.route))
            });
            shares.dedup_by_key(|share| share.lease.until());
            shares.retain(|share| share.hold.mark.session != session);
        }
        if shares.is_empty() {
            return Ok(());
        }
        let holds: Vec<_> = shares.iter().map(|share| share.hold.clone()).collect();
        let extending = detached(DATABASE_WAIT, async move {
            if is_short {
                until = feed.settings.clock.synced().await? + feed.settings.timing.lease;
            }
            let mut own = feed.bus.session().await?;
            Ok((feed.extend(&mut own.conn()?, &holds, until, session).await?, until))
        });
        let (held, until) = extending.await.map_err(Stop::Unprepared)?;
        for (share, held) in shares.into_iter().zip(&held) {
            share.lease.renewed(*held, until);
            share.hold.mark.session = session;
        }
        if held.contains(&false) { Err(Stop::Interrupted) } else { Ok(()) }
    }

    async fn call_members(&mut self, group: &[Share<'r>]) -> Result<(), Setback<Stop>> {
        let mut left = Vec::from_iter(group.iter().map(|share| share.members));
        let (opened, mut is_first) = (Instant::now(), true);
        while let Some(batch) = Batch::next(self.handlers, &left, self.feed.policy.batch_size) {
            let leases = Vec::from_iter(batch.parts.iter().map(|(share, _)| group[*share].lease));
            let is_late = !std::mem::take(&mut is_first) && opened.elapsed() > GROUP_TIME;
            let is_usable = leases.iter().all(|lease| lease.is_usable());
            if is_late || !is_usable || self.slot.control.hurry.is_cancelled() {
                return Err(Setback::Final(Stop::Interrupted));
            }
            let share = batch.parts[0].0;
            let position = group[share].members.len() - left[share].len();
            let result = self.call(&batch, &leases).await.map_err(|halt| match halt {
                Halt::Interrupted => Setback::Final(Stop::Interrupted),
                Halt::Failed(error) => {
                    Setback::of_wrapped(error, |error| error.as_ref()).map(|error| {
                        match batch.is_for_many {
                            true => Stop::Batch(error),
                            false => Stop::Member { share, position, error },
                        }
                    })
                }
            });
            self.tx.vet(result).await?;
            batch.take_from(&mut left);
        }
        match group {
            [Share { members: [_], .. }] | [] => Ok(()),
            [first, ..] => self.check_same_transaction(&first.members[0].row.target).await,
        }
    }

    /// A handler may have aborted the transaction, and started one with options of its own. To commit
    /// that would apply the later members' writes without their completions, and they would run twice.
    async fn check_same_transaction(&mut self, completed: &Target) -> Result<(), Setback<Stop>> {
        let (store, session) = (self.feed.bus.store(), &mut self.tx.session);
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
        Err(Setback::Final(Stop::Uncommitted(error)))
    }

    async fn begin_by_completing(&mut self, group: &[Share<'r>]) -> Result<(), Setback<Stop>> {
        let settlements: Vec<_> = group.iter().map(Share::settlement).collect();
        let (changes, rows) = Settlement::changes(&settlements);
        let (feed, tx) = (self.feed, &mut self.tx);
        let completing = async {
            tx.begin_for_handler(rows > 1).await?;
            feed.bus
                .store()
                .apply(&mut tx.session.conn()?, &changes, feed.settings.clock.now())
                .await
        };
        let stop = match tokio::time::timeout(DATABASE_WAIT, completing).await {
            Ok(Ok(matched)) if matched == rows => return Ok(()),
            Ok(Ok(_)) => Stop::Interrupted,
            Ok(Err(error)) => match Transient::of(&error) {
                Some(transient) => return Err(Setback::Transient(transient)),
                None => Stop::Unprepared(error),
            },
            Err(_) => {
                self.tx.session.reset().await;
                Stop::Unprepared(Error::Timeout { limit: DATABASE_WAIT })
            }
        };
        Err(Setback::Final(stop))
    }

    async fn call(
        &mut self,
        batch: &Batch<'_, '_, TransactionalFn<S>>,
        leases: &[&Lease<Hold>],
    ) -> Result<(), Halt> {
        let (cancellation, tx) = (self.slot.cancellation(), &mut self.tx);
        let (handler, contexts, span) =
            self.feed.prepare(batch, &cancellation).map_err(Halt::Failed)?;
        tx.set_cause((!batch.is_for_many).then(|| contexts[0].event.clone()));
        let _muted = batch.is_muted().then(|| MutedSession::new(tx.session()));
        let call =
            mute::scope(batch.is_muted(), nesting::scope(async { handler(contexts, tx).await }));
        let guarded = self.slot.guard_handler(leases, self.feed.timeout, &cancellation, call);
        let returned = guarded.instrument(span).await;
        if returned.is_err() {
            // The handler has been dropped, perhaps with an operation on its way.
            self.tx.session.reset().await;
        }
        self.tx.unless_ended(returned?).await.map_err(Halt::Failed)
    }

    /// Goes on after a commit.
    async fn advance(&mut self, group: Vec<Share<'r>>, size: usize) {
        self.tx.wake_subscribers();
        self.slot.ran(size);
        self.slot
            .control
            .count(&self.feed.settings.meter, |report| report.completed += size as u64);
        let mut finished = Vec::<Route>::new();
        for mut share in group {
            self.leaves_lease |= !share.lease.is_usable();
            let Some(moved) = share.moved_hold() else {
                finished.push(share.hold.target.route.clone());
                continue;
            };
            *share.hold = moved;
            self.queue.push_front(Rest {
                lease: share.lease,
                items: &share.items[share.members.len()..],
            });
        }
        if finished.iter().any(Route::is_keyed)
            && let Err(error) = self.unpark(finished).await
        {
            self.feed.sweep.hurry();
            self.slot.control.report_error(self.feed.id(), "unpark", &error);
        }
    }

    async fn unpark(&mut self, routes: Vec<Route>) -> Result<usize> {
        let (feed, mut session) = (self.feed.clone(), self.feed.bus.session().await?);
        session.follow(&self.tx.session);
        detached(DATABASE_WAIT, async move {
            feed.bus.unpark_heads(&mut session.conn()?, feed.id(), &Vec::from_iter(&routes)).await
        })
        .await
    }

    /// Lines up the members of a failed group to run singly, the culprit's run first.
    async fn fall_back(&mut self, mut group: Vec<Share<'r>>, stop: &Stop) {
        if let Stop::Member { share, position, .. } = *stop {
            group.swap(0, share);
            self.owed = position + 1;
        }
        self.group_size = 1;
        self.requeue(group);
        // The others have waited long enough, and the culprit may take as long again.
        if self.slot.is_overdue() {
            self.give_back_from(1).await;
        }
    }

    /// Settles a delivery that failed by itself, which ends its run.
    async fn charge(&mut self, share: Share<'r>, stop: Stop) {
        let (row, lease) = (&share.members[0].row, share.lease);
        drop(share);
        // The driver does not say if an abort got lost, and the settlement would wait for it.
        self.tx.session.reset().await;
        let error = match stop {
            Stop::Member { error, .. } => Some(error),
            Stop::Batch(error) => {
                self.group_size = self.slot.slice_items;
                Some(error)
            }
            Stop::Uncommitted(Error::NoTransaction) => {
                let problem = "the handler started a transaction anew; leave that to the bus";
                Some(HandlerError::retry(problem).code(ENDED_BY_HANDLER))
            }
            Stop::Uncommitted(error) => Some(HandlerError::retry(error).code("transaction")),
            Stop::Interrupted | Stop::Unprepared(_) => None,
        };
        if error.as_ref().is_some_and(|error| error.code == ENDED_BY_HANDLER) {
            // If its commit went through, the delivery is completed and can store no failure.
            let (part, event_id) = (self.feed.id(), row.event_id.as_str());
            tracing::error!(part, event_id, "a handler ended its transaction by itself");
        }
        let step = error.map(|error| (row.target.clone(), self.feed.verdict(row, &error)));
        self.slot.ran(1);
        self.owed = 0;
        let is_stored = self.feed.settle(lease, Vec::from_iter(step), &self.slot.control).await;
        self.leaves_lease |= !is_stored || !lease.is_usable();
    }

    fn requeue(&mut self, group: Vec<Share<'r>>) {
        for Share { lease, items, .. } in group.into_iter().rev() {
            self.queue.push_front(Rest { lease, items });
        }
    }

    async fn give_back_from(&mut self, position: usize) {
        let mut holds = Vec::new();
        for rest in self.queue.split_off(position.min(self.queue.len())) {
            self.leaves_lease |= !rest.lease.is_usable();
            holds.push(rest.lease.pin().await.clone());
        }
        self.give_back(holds).await;
    }

    async fn give_back(&mut self, holds: Vec<Hold>) {
        if holds.is_empty() {
            return;
        }
        let feed = self.feed.clone();
        if let Err(error) =
            detached(DATABASE_WAIT, async move { feed.give_back(&holds).await }).await
        {
            self.leaves_lease = true;
            self.slot.control.report_error(self.feed.id(), "give_back", &error);
        }
    }
}

impl Share<'_> {
    /// Where the lease is after the commit, if the run goes on.
    fn moved_hold(&self) -> Option<Hold> {
        let target = self.items.get(self.members.len())?.row.target.clone();
        Some(Hold { target, mark: LeaseMark { until: self.lease.until(), ..self.hold.mark } })
    }

    fn settlement(&self) -> Settlement {
        let completions =
            self.members.iter().map(|item| (item.row.target.clone(), Effect::Complete));
        let moved = self.moved_hold().map(|hold| (hold.target, Effect::Lease(hold.mark)));
        let LeaseMark { token, session, .. } = self.hold.mark;
        Settlement { token, session, steps: completions.chain(moved).collect() }
    }
}
