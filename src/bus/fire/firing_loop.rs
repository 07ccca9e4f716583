//! The rounds in which one worker fires the items of one origin.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use futures::future::join_all;
use tokio::time::Instant;

use super::contention::Contention;
use super::lease::{LeaseHolder, TakenKeys};
use super::page::{DuePage, PageBudget};
use super::read_planner::{FireTotals, ReadOrder, ReadPlanner, Visit};
use super::retries::Retries;
use super::ticks::GRACE;
use super::transaction::{self, PageRefusal};
use crate::common::task::detached;
use crate::store::{DueItem, DueQuery, Moment, Origin, Route};
use crate::worker::{Control, Timing};
use crate::{RelayBus, Result};

/// How long a round spends on its retries before it looks for new items again.
const RETRY_TIME: Duration = Duration::from_millis(50);
/// With at least this many keys, a page is fired in two concurrent transactions. The server then
/// works on one while the worker prepares the other.
const PARALLEL_KEYS: usize = 200;
/// Most transactions commit within this time of writing an item.
const USUAL_COMMIT_TIME: Duration = Duration::from_secs(1);
/// How long shutdown waits for the firing lease to be released. The wait is short, since the lease
/// expires by itself anyway.
const END_WAIT: Duration = Duration::from_secs(1);

pub(super) struct FiringLoop<S> {
    bus: RelayBus<S>,
    origin: Origin,
    poll: Duration,
    is_draining: bool,
    planner: ReadPlanner,
    retries: Retries,
    lease: LeaseHolder<S>,
    contention: Contention,
}

/// What one read found.
#[derive(Default)]
struct ReadSummary {
    has_any: bool,
    is_full: bool,
    /// When the first item comes due that is not due yet.
    next_due: Option<Instant>,
}

impl<S: Send + 'static> FiringLoop<S> {
    pub fn new(bus: &RelayBus<S>, origin: Origin, timing: Timing, is_draining: bool) -> Self {
        // Schedules are polled at least twice within `GRACE`, so that a running worker takes a
        // lease soon enough after a tick for the tick not to count as missed.
        let poll =
            if origin == Origin::Schedules { timing.poll.min(GRACE / 2) } else { timing.poll };
        Self {
            bus: bus.clone(),
            origin,
            poll,
            is_draining,
            planner: ReadPlanner::new(poll, is_draining),
            retries: Retries::new(is_draining),
            lease: LeaseHolder::new(bus, origin, timing),
            contention: Contention::default(),
        }
    }

    /// Fires a page in each read order that is due, and then some retries. Gives the time until the
    /// next round, or nothing at the end of a drain.
    pub async fn round(&mut self, control: &Control) -> Result<Option<Duration>> {
        let oldest = self.visit(ReadOrder::Oldest, control).await?;
        if oldest.is_full {
            self.visit(ReadOrder::Tenants, control).await?;
        }
        self.visit(ReadOrder::Parked, control).await?;
        let retries = self.retries.take_due();
        let retried = self.fire(retries, RETRY_TIME, control).await?;
        self.planner.note(retried);
        if oldest.has_any || retried.fired > 0 {
            return Ok(Some(Duration::ZERO));
        }

        let now = Instant::now();
        // A draining worker waits for other workers' keys for only one lease duration, since those
        // workers may have died.
        let patience = if self.is_draining { self.lease.duration } else { Duration::MAX };
        let contended =
            self.contention.pause(patience).inspect(|at| self.planner.revisit_parked(*at));
        let unfinished = [contended, self.retries.next_due(), self.planner.next_due()];
        let to_come =
            [oldest.next_due, Some(now + self.poll)].map(|at| at.filter(|_| !self.is_draining));
        let next = unfinished.into_iter().chain(to_come).flatten().min();
        let pause = next.map(|at| at.saturating_duration_since(Instant::now()));
        if pause.is_some_and(|pause| !pause.is_zero()) {
            self.give_keys_back(control).await?;
        }
        Ok(pause)
    }

    /// Releases the loop's lease. When draining, it returns the error of any key that has failed
    /// for a reason other than a conflict.
    pub async fn end(self) -> Result<()> {
        let Self { mut lease, retries, is_draining, .. } = self;
        let _ = detached(END_WAIT, async move { lease.end().await }).await;
        retries.into_error().filter(|_| is_draining).map_or(Ok(()), Err)
    }

    /// Reads a page and tries once to fire it. Does nothing while `read_order` is throttled.
    async fn visit(&mut self, read_order: ReadOrder, control: &Control) -> Result<ReadSummary> {
        let Some((order, limit)) = self.planner.open(read_order) else {
            return Ok(ReadSummary::default());
        };
        let now = self.bus.backend().clock.synced().await?;
        let started = Instant::now();
        let except =
            Vec::from_iter(self.retries.routes().into_iter().chain(&self.contention.left_out));
        let has_left_out = !except.is_empty();
        let due_by = if read_order == ReadOrder::Oldest { now + self.poll } else { now };
        let query = DueQuery { origin: self.origin, order, due_by, except: &except, limit };
        let mut items = self.read(&query).await?;
        let read_time = started.elapsed();

        let recent = Moment::from(now - USUAL_COMMIT_TIME);
        let floor = items.first().map_or(recent, |first| first.moment.min(recent));
        let is_due = |item: &DueItem| self.origin == Origin::Intake || item.moment.at <= now;
        let later = items.split_off(items.iter().take_while(|item| is_due(item)).count());
        let next_due = later.first().map(|item| started + item.moment.at.since(now));
        let is_full = self.cut_to_a_page(&mut items, limit).await?;
        if is_full && read_order != ReadOrder::Oldest {
            leave_last_for_next_page(&mut items);
        }
        let next = items.last().filter(|_| is_full).and_then(|item| item.cursor.clone());
        let page = DuePage::new(items, limit);
        let keys = page.routes().len();

        let totals =
            self.fire(Vec::from_iter((keys > 0).then_some(page)), Duration::ZERO, control).await?;
        let fire_time = started.elapsed() - read_time;
        self.planner.learn(
            read_order,
            Visit { floor, next, keys, has_left_out, read_time, fire_time, totals },
        );
        Ok(ReadSummary { has_any: keys > 0, is_full, next_due })
    }

    async fn read(&self, query: &DueQuery<'_>) -> Result<Vec<DueItem>> {
        if self.retries.is_full() {
            return Ok(Vec::new());
        }
        let mut session = self.bus.session().await?;
        let items = self.bus.store().due(&mut session.conn()?, query).await?;
        if self.origin == Origin::Intake && !items.is_empty() {
            self.bus.0.wakes.intake_in_use.cancel();
        }
        Ok(items)
    }

    /// Drops the items that one transaction has no room for, and says whether more may be due.
    async fn cut_to_a_page(&self, items: &mut Vec<DueItem>, limit: usize) -> Result<bool> {
        if items.is_empty() {
            return Ok(false);
        }
        let mut budget = PageBudget::new(limit, self.bus.subscriptions().await?);
        items.retain(|item| budget.take(&item.event_type, item.bytes));
        Ok(budget.is_full() || items.len() >= limit)
    }

    /// Leases the pages' keys, and tries to fire at least one page. Until `time` has passed, it
    /// continues with the other pages, and with the halves of any page that the database refuses.
    /// The pages that remain go to the retry queue.
    async fn fire(
        &mut self,
        mut pages: Vec<DuePage>,
        time: Duration,
        control: &Control,
    ) -> Result<FireTotals> {
        let mut totals = FireTotals::default();
        if pages.is_empty() {
            return Ok(totals);
        }
        let routes = Vec::from_iter(pages.iter().flat_map(DuePage::routes).cloned());
        let mut locked = self.retries.locked();
        locked.extend(pages.iter().filter(|it| it.is_locked()).flat_map(DuePage::routes).cloned());
        let at_once = if routes.len() < PARALLEL_KEYS { 1 } else { 2 };
        let TakenKeys { mut transactions, of_others, clock } =
            self.lease.take(routes.clone(), locked, at_once, control).await?;
        let has_lost = routes.iter().any(|route| of_others.contains(route));
        if has_lost {
            tracing::debug!("another worker has taken some keys of a page");
            self.leave_to_others(&mut pages, &of_others);
        }
        if pages.len() < at_once {
            pages = pages.into_iter().flat_map(DuePage::parts).collect();
        }
        let mut pages = VecDeque::from(pages);
        self.contention.note_lease(has_lost, of_others);

        let (origin, started, mut outcome) = (self.origin, Instant::now(), Ok(()));
        while !pages.is_empty() && outcome.is_ok() {
            let tried = Vec::from_iter(pages.drain(..at_once.min(pages.len())));
            let tries = transactions.iter_mut().zip(&tried);
            let tries =
                Vec::from_iter(tries.map(|(tx, page)| transaction::fire(tx, origin, page, &clock)));
            for (result, mut page) in join_all(tries).await.into_iter().zip(tried) {
                match result {
                    Ok(fired) => {
                        self.retries.note_success(&page);
                        totals.fired += fired.events.max(fired.served.len());
                        totals.parked += fired.parked;
                        page.items.retain(|item| fired.is_left_over(&item.route));
                        pages.extend(Some(page).filter(|rest| !rest.items.is_empty()));
                    }
                    Err(PageRefusal::Other(error))
                        if error.is_fatal() || self.retries.all_fail(&page) =>
                    {
                        pages.extend(page.parts());
                        outcome = Err(error);
                    }
                    Err(refusal) => {
                        if let PageRefusal::Other(error) = &refusal {
                            control.report_error("worker", "fire", error);
                            totals.has_failed = true;
                        }
                        pages.extend(self.retries.add_refused(page, refusal, started));
                    }
                }
            }
            if started.elapsed() >= time || control.stop.is_cancelled() {
                break;
            }
        }
        pages.into_iter().for_each(|page| self.retries.add(page));
        if totals.fired > 0 {
            self.contention.note_progress();
            control.note_progress();
        }
        outcome.map(|()| totals)
    }

    /// Removes from `pages` the keys that other workers have leased. A page that has already failed
    /// goes back to the retry queue instead, and keeps its backoff. Otherwise two workers would
    /// take a failing key from each other forever, and each would restart the backoff.
    fn leave_to_others(&mut self, pages: &mut Vec<DuePage>, taken: &BTreeSet<Route>) {
        let is_taken = |item: &DueItem| taken.contains(&item.route);
        for page in pages.extract_if(.., |it| it.failures > 0 && it.items.iter().any(is_taken)) {
            self.retries.add_failed(page, None, Instant::now());
        }
        pages.iter_mut().for_each(|page| page.items.retain(|item| !is_taken(item)));
        pages.retain(|page| !page.items.is_empty());
    }

    /// Releases the leased keys. If some keys are locked by open transactions, it keeps an empty
    /// lease that lists them, so that operators can see them.
    async fn give_keys_back(&mut self, control: &Control) -> Result<()> {
        let locked = self.retries.locked();
        if locked.is_empty() {
            return self.lease.end().await;
        }
        self.lease.take(Vec::new(), locked, 0, control).await.map(drop)
    }
}

/// Drops from a full page the items of its last tenant or key, unless they are the only items. That
/// tenant or key may have a backlog, which then gets a page of its own, and does not slow down the
/// tenants or keys before it.
fn leave_last_for_next_page(items: &mut Vec<DueItem>) {
    let last = items.last().map(|item| item.cursor.clone());
    if let Some(position) = items.iter().rposition(|item| Some(&item.cursor) != last.as_ref()) {
        items.truncate(position + 1);
    }
}
