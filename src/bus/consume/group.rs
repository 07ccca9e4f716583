//! Runs a transactional subscriber's slice, several deliveries to a [commit](super::commit).
//!
//! - **A member that fails or is slow** is taken out and runs alone, and the rest are regrouped.
//!   The members before it run where no untried member can roll them back: in a group of their own,
//!   or at the end of the slice. A delivery is charged only when it fails alone, and its key stops
//!   there. After a batch handler's error, the group is [bisected](super::bisection) to find that
//!   delivery.
//! - **A transient error** charges nobody. After a few, the members run one by one. A member that
//!   then runs out of time is charged, unless the database has failed meanwhile.
//! - **A commit with an unknown result** gives back each lease at both its old and its new row. The
//!   token guard matches only where the lease really is.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::future::join_all;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::bisection::{Bisection, stride};
use super::commit::{Committer, GroupError, GroupPart, Member};
use super::consumer::Consumer;
use super::grouping::Grouping;
use super::leases::{self, RunLease};
use super::named_session::NextSession;
use super::run::{Item, Run};
use super::settle::Settler;
use super::settlement::RunStop;
use crate::bus::subscriber::{HandlerTable, TransactionalFn};
use crate::common::handler::ENDED_BY_HANDLER;
use crate::common::outcome::Outcome;
use crate::common::session::NotCommitted;
use crate::common::task::{DATABASE_WAIT, detached};
use crate::store::{FreedKeys, Row};
use crate::worker::{Lease, Leased, Slot};
use crate::{Error, HandlerError, Result, Tx};

/// Where groups are smaller than this, one write to all leases of a slice is cheaper than one for
/// each group.
const SMALL_GROUP: usize = 16;

/// What is left of a run.
struct Rest<'r> {
    lease: &'r Lease<RunLease>,
    items: &'r [Item],
}

struct Runner<'r, S: Send + 'static> {
    consumer: &'r Arc<Consumer<S>>,
    committer: Committer<'r, S>,
    queue: VecDeque<Rest<'r>>,
    /// This many deliveries at the back of the queue have succeeded in a group that was rolled
    /// back.
    postponed: usize,
    bisection: Bisection,
    /// Whether an aborted transaction may still be open. The driver does not report a lost abort,
    /// and a settlement would wait for that transaction. The session's next transaction ends it,
    /// and after the last group the session is reset.
    may_be_open: bool,
    /// The runs that have ended, which are settled while the next groups run. The channel holds at
    /// most one entry for each run.
    ended: UnboundedSender<EndedRun<'r>>,
}

/// A run that ends without a commit, and what becomes of its first delivery.
type EndedRun<'r> = (&'r Lease<RunLease>, Option<RunStop>);

/// A transactional subscriber's handlers, and what its slices share.
pub(super) struct Groups<S: Send + 'static> {
    pub handlers: HandlerTable<TransactionalFn<S>>,
    pub grouping: Grouping,
    pub next_session: NextSession<S>,
}

pub(super) async fn run<S: Send + 'static>(
    consumer: &Arc<Consumer<S>>,
    Groups { handlers, grouping, next_session }: &Groups<S>,
    settler: &Settler<S>,
    slice: Vec<Leased<Run>>,
    slot: Slot,
) {
    let tx = match next_session.take(&consumer.bus).await {
        Ok(session) => Tx::new(&consumer.bus, session),
        Err(error) => return slot.control.report_error(consumer.id(), "begin", &error),
    };
    let control = slot.control.clone();
    let (ended, mut to_settle) = unbounded_channel();
    let runner = Runner {
        consumer,
        queue: slice.iter().map(|run| Rest { lease: &run.lease, items: &run.run.items }).collect(),
        postponed: 0,
        bisection: Bisection::new(slot.slice_items),
        may_be_open: false,
        ended,
        committer: Committer { consumer, handlers, grouping, slot, tx },
    };
    let settle_each = async {
        let mut runs = Vec::new();
        while to_settle.recv_many(&mut runs, usize::MAX).await > 0 {
            let mut settling = Vec::new();
            for (lease, stop) in runs.drain(..) {
                settling.push(settler.settle(lease, &[], stop, &control));
            }
            join_all(settling).await;
        }
    };
    tokio::join!(runner.run(), settle_each);
}

fn members_of(group: &[GroupPart<'_>]) -> usize {
    group.iter().map(|part| part.members.len()).sum()
}

impl<'r, S: Send + 'static> Runner<'r, S> {
    async fn run(mut self) {
        let runs = self.queue.len();
        if self.committer.grouping.best_size() < SMALL_GROUP.min(runs) {
            let mut all = self.take(usize::MAX).await;
            // An error can be ignored here, since the group with the affected lease will meet it
            // again.
            let _ = self.committer.name_session_in(&mut all).await;
            self.requeue(all);
        }
        while let Some(size) = self.next_size(runs).await {
            self.run_group(size).await;
        }
        if self.may_be_open {
            self.committer.tx.session.reset().await;
        }
        self.give_back_from(0).await;
    }

    /// The size of the next group, unless the slice ends here.
    async fn next_size(&mut self, runs: usize) -> Option<usize> {
        let next = &self.queue.front()?.items[0];
        let Committer { slot, grouping, .. } = &self.committer;
        let is_bisecting = self.bisection.is_under_way();
        let queued: usize = self.queue.iter().map(|rest| rest.items.len()).sum();
        let untried = queued.saturating_sub(self.postponed);
        let most = grouping.first_of_several(untried).filter(|_| !is_bisecting);
        let most = most.unwrap_or(usize::MAX);
        let size = self.consumer.size_for(next, &self.bisection).min(most);
        self.consumer.goes_on(slot, runs, is_bisecting, next).await.then_some(size)
    }

    /// Takes up to `most` deliveries from the front of the queue.
    async fn take(&mut self, most: usize) -> Vec<GroupPart<'r>> {
        let mut group = Vec::new();
        let mut room = most;
        while let Some(Rest { lease, items }) = self.queue.pop_front_if(|_| room > 0) {
            let members = &items[..items.len().min(room)];
            room -= members.len();
            group.push(GroupPart { lease, stored: lease.pin().await, members, items });
        }
        group
    }

    async fn run_group(&mut self, most: usize) {
        let mut group = self.take(most).await;
        let size = members_of(&group);
        let mut freed = self.consumer.lanes.freed_keys();
        match self.committer.commit(&mut group, size, &mut freed).await {
            Ok(()) => self.advance(group, size, freed).await,
            Err(GroupError::Whole(NotCommitted::Transaction(
                error @ Error::CommitUnknown { .. },
            ))) => {
                tracing::debug!("the commit of a group has an unknown result");
                self.report("commit", &error);
                self.count_completed(size, false);
                self.bisection.end();
                let moved = group.iter().filter_map(GroupPart::moved_lease);
                let leases = group.iter().map(|part| part.stored.clone()).chain(moved).collect();
                self.give_back(leases).await;
            }
            Err(GroupError::Whole(NotCommitted::Store(step, error))) => {
                self.committer.slot.back_off(self.consumer.id(), step, &error).await;
                self.requeue(group);
                self.give_back_from(0).await;
            }
            Err(stop) if size > 1 => self.regroup(group, size, stop).await,
            Err(stop) => self.charge(group.remove(0), stop).await,
        }
    }

    /// Records a successful commit, and requeues the rest of each run.
    async fn advance(&mut self, group: Vec<GroupPart<'r>>, size: usize, freed: FreedKeys) {
        self.committer.slot.ran(size);
        self.committer.grouping.record(size, 0);
        self.bisection.succeeded();
        self.may_be_open = false;
        self.count_completed(size, true);
        for mut part in group {
            if let Some(moved) = part.moved_lease() {
                *part.stored = moved;
                let items = &part.items[part.members.len()..];
                self.queue.push_front(Rest { lease: part.lease, items });
            }
        }
        if let Err(error) = self.unpark(freed).await {
            self.report("unpark", &error);
        }
    }

    async fn unpark(&mut self, freed: FreedKeys) -> Result<()> {
        if freed.routes().is_empty() {
            return Ok(());
        }
        let consumer = self.consumer.clone();
        let mut session = consumer.bus.session().await?;
        session.follow(&self.committer.tx.session);
        let unparking = async move { consumer.lanes.unpark(&mut session.conn()?, freed).await };
        detached(DATABASE_WAIT, unparking).await
    }

    /// Requeues the members of a group that did not commit, and plans the sizes of the next groups.
    async fn regroup(&mut self, mut group: Vec<GroupPart<'r>>, size: usize, stop: GroupError) {
        tracing::debug!("a group did not commit, and forms anew");
        let is_overdue = self.committer.slot.is_overdue();
        let mut others_go_back = is_overdue;
        match stop {
            GroupError::Failed(_, error) | GroupError::Batch(error) if error.is_outage() => {
                self.bisection.end();
            }
            GroupError::Failed(Member { part, position }, _)
            | GroupError::Slow(Member { part, position }) => {
                let before = if is_overdue {
                    // Keep only the culprit's run. The others have waited long enough and are given
                    // back, since the culprit may take as long again.
                    group.swap(0, part);
                    0
                } else if self.committer.slot.is_long() {
                    members_of(&group[..part])
                } else {
                    // The runs before it join the slice's last group, which spares them a commit.
                    for GroupPart { lease, items, .. } in group.drain(..part) {
                        self.postponed += items.len();
                        self.queue.push_back(Rest { lease, items });
                    }
                    0
                };
                self.bisection.isolate(before + position);
            }
            GroupError::Batch(_) => {
                self.bisection.halve(size);
                others_go_back = false;
            }
            GroupError::Late { calls } => self.bisection.limit(calls / 2),
            _ => self.bisection.limit(1),
        }
        self.requeue(group);
        if others_go_back {
            self.give_back_from(1).await;
        }
    }

    /// Ends the run of a delivery that failed by itself.
    async fn charge(&mut self, part: GroupPart<'r>, stop: GroupError) {
        let GroupPart { lease, members: [item, ..], .. } = part else { return };
        drop(part);
        self.may_be_open = true;
        self.committer.slot.ran(1);
        self.bisection.end();
        let error = match stop {
            GroupError::Failed(_, error) => {
                self.committer.grouping.record(0, 1);
                Some(error)
            }
            GroupError::Batch(error) => {
                if error.is_charged() {
                    self.sample_or_back_off(item);
                }
                Some(error)
            }
            GroupError::Whole(NotCommitted::Transaction(Error::NoTransaction)) => {
                let problem = "the handler started a transaction anew; leave that to the bus";
                Some(HandlerError::retry(problem).code(ENDED_BY_HANDLER))
            }
            GroupError::Whole(cause) => cause.into_failure(),
            GroupError::Slow(_) | GroupError::Late { .. } => None,
        };
        let row = &item.row;
        if error.as_ref().is_some_and(|error| error.code == ENDED_BY_HANDLER) {
            // Log this, because if the handler's own commit succeeded, the delivery is completed
            // and no failure can be stored on it.
            let Row { subscriber: part, event_id, .. } = row;
            tracing::error!(part, event_id, "a handler ended its transaction by itself");
        }
        let _ = self.ended.send((lease, error.map(|it| self.consumer.outcome_of(item, &it))));
    }

    fn sample_or_back_off(&mut self, failed: &Item) {
        if let Some(back_off) = self.consumer.failed_alone(&failed.row, &mut self.bisection) {
            self.queue.retain(|Rest { lease, items }| {
                let is_alike = items[0].has_type_of(failed);
                if is_alike {
                    let _ = self.ended.send((lease, Some(back_off.at(&items[0]))));
                }
                !is_alike
            });
        }
        self.queue.rotate_left(stride(self.queue.len()));
    }

    fn requeue(&mut self, group: Vec<GroupPart<'r>>) {
        for GroupPart { lease, items, .. } in group.into_iter().rev() {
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
            self.report("give_back", &error);
        }
    }

    fn report(&self, step: &'static str, error: &Error) {
        self.committer.slot.control.report_error(self.consumer.id(), step, error);
    }

    fn count_completed(&self, size: usize, is_stored: bool) {
        let (control, meter) = (&self.committer.slot.control, &self.consumer.settings.meter);
        control.count(meter, |it| it.count(&Outcome::Done, is_stored, size));
    }
}
