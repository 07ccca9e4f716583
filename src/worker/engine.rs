//! The lease loop's state and its event loop.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use futures::future::{BoxFuture, OptionFuture};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt, TryFutureExt};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior};

use super::budget::SMALL_CLAIM_ITEMS;
use super::capacity::Quota;
use super::headroom::HandlerPermit;
use super::pace::{Load, Pace};
use super::queue::{Next, RunQueue};
use super::shares::Shares;
use super::slot::{Freed, PATIENCE};
use super::source::{ClaimResult, LeaseIdOf, claim, give_back, renew};
use super::{
    Admission, Claimed, Control, Lease, Leased, LeasedWork, OUTAGE_BACKOFF, Probation, Slot,
    Source, Vacancies, WorkerPart,
};
use crate::common::clock::Timestamp;
use crate::common::task::{DATABASE_WAIT, attached, detached, in_this_process};
use crate::{Error, Result};

/// The shortest pause after a claim that brought nothing, so that the loop cannot spin whatever the
/// source answers.
const MIN_PAUSE: Duration = Duration::from_millis(5);

/// A claim that seems to have taken all the due work is followed by another after this long. If it
/// followed at once, live traffic would cost an empty claim after each item.
const FOLLOW_UP: Duration = Duration::from_millis(50);

/// The lease loop over a worker's sources of one kind. They run in one task and poll at the same
/// times, which lets them [share calls](super::Coalescer).
pub(crate) struct LeaseLoop<S>(pub Vec<Arc<S>>);

#[async_trait]
impl<S: Source> WorkerPart for LeaseLoop<S> {
    fn claims_as(&self) -> Vec<&str> {
        self.0.iter().map(|source| source.settings().name.as_str()).collect()
    }

    async fn run(self: Arc<Self>, control: Arc<Control>) -> Result<()> {
        let (began, probation) = (Instant::now(), Probation::new(&control.probation));
        let run = |source: &Arc<S>| {
            run(source.clone(), control.clone(), probation.clone(), began)
                .inspect_err(|_| control.stop.cancel())
        };
        let all = FuturesUnordered::from_iter(self.0.iter().map(run));
        all.fold(Ok(()), async |outcome, ended| outcome.and(ended)).await
    }
}

async fn run<S: Source>(
    source: Arc<S>,
    control: Arc<Control>,
    probation: Probation,
    began: Instant,
) -> Result<()> {
    let (freed, mut free_slots) = unbounded_channel();
    let settings = source.settings();
    let lease = settings.timing.lease;
    let mut engine = Engine {
        pace: Pace::new(settings.concurrency, settings.slice.clone(), settings.prefetch, lease),
        shares: settings.shares_slots.then(|| Shares::new(settings.concurrency)),
        clock_reading: (settings.clock.now(), Instant::now()),
        quota: Quota::new(&control.capacity),
        is_slot_wanted: Arc::default(),
        source: source.clone(),
        control: control.clone(),
        probation,
        freed,
        began,
        steps: JoinSet::new(),
        calls: FuturesUnordered::new(),
        queue: RunQueue::new(),
        leases: Vec::new(),
        load: Load::default(),
        claim_at: Instant::now(),
        recover_at: Instant::now(),
        claiming: false,
        renewing: false,
        recovering: false,
        stopping: false,
        woken: false,
        exhausted: false,
        is_behind: false,
        failed_claims: 0,
        failed_recoveries: 0,
        outcome: Ok(()),
    };
    settings.meter.start_counters();
    let mut ticks = tokio::time::interval_at(began, (lease / 8).min(PATIENCE / 2));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    let mut room_changes = source.headroom().map(|headroom| headroom.changes());
    loop {
        // Read these before `advance`. Otherwise a deadline could pass between `advance` and the
        // read, and no timer would wake the loop for it.
        let (next_start, now) = (engine.queue.next_start(), Instant::now());
        engine.advance();
        if engine.is_done() {
            assert!(engine.queue.is_empty(), "the loop ends with claimed work in its queue");
            return engine.outcome;
        }
        let awaits_claim = !engine.claiming && engine.claim_at > now;
        let awaits_recovery = engine.recover_at > now;
        let awaits_room = engine.next_to_start().is_some();
        tokio::select! {
            Some(step) = engine.steps.join_next() => engine.finish(step.map_err(Error::task)?),
            Some(step) = engine.calls.next() => engine.finish(step),
            Some(freed) = free_slots.recv() => engine.free(freed),
            () = settings.wake.notified(), if !engine.woken => engine.woken = true,
            () = tokio::time::sleep_until(engine.claim_at), if awaits_claim => {}
            () = tokio::time::sleep_until(engine.recover_at), if awaits_recovery => {}
            Some(()) = OptionFuture::from(next_start.map(tokio::time::sleep_until)) => {}
            Some(_) = OptionFuture::from(room_changes.as_mut().map(|it| it.changed())), if awaits_room => {}
            _ = ticks.tick() => engine.tick(),
            () = control.stop.cancelled(), if !engine.stopping => engine.stopping = true,
        }
    }
}

/// What a task of the loop reports.
enum LoopStep<S: Source> {
    Claimed(Option<ClaimResult<S>>),
    Settled { weight: Weight, cut_off: bool },
    GaveBack(Weight, Result<()>),
    Renewed(Result<()>),
    Recovered(Result<bool>),
}

#[derive(Clone, Copy)]
struct Weight {
    items: usize,
    bytes: usize,
}

impl Weight {
    fn of<R: LeasedWork>(runs: &[Leased<R>]) -> Self {
        let sum = |part: fn(&Leased<R>) -> usize| runs.iter().map(part).sum();
        Self { items: sum(|run| run.items), bytes: sum(|run| run.bytes) }
    }
}

struct Engine<S: Source> {
    source: Arc<S>,
    control: Arc<Control>,
    probation: Probation,
    /// When the loop began. Polls and recoveries are scheduled from this instant.
    began: Instant,
    steps: JoinSet<LoopStep<S>>,
    /// The steps that run in the loop's own task.
    calls: FuturesUnordered<BoxFuture<'static, LoopStep<S>>>,
    freed: UnboundedSender<Freed>,
    queue: RunQueue<S::Run>,
    /// Present if no tenant may take all the slots.
    shares: Option<Shares>,
    leases: Vec<Weak<Lease<LeaseIdOf<S>>>>,
    pace: Pace,
    load: Load,
    quota: Quota,
    /// Tells the slots whether other work may be waiting for one of them.
    is_slot_wanted: Arc<AtomicBool>,
    claim_at: Instant,
    recover_at: Instant,
    /// The last reading of the source's clock, and when that value was first seen.
    clock_reading: (Timestamp, Instant),
    claiming: bool,
    renewing: bool,
    recovering: bool,
    stopping: bool,
    /// Something has happened since the last claim began that may have made work due.
    woken: bool,
    /// The last claim found nothing, and left no due work behind.
    exhausted: bool,
    /// The last claim filled more than half of its budget, and more than half of a small claim's.
    is_behind: bool,
    failed_claims: u32,
    failed_recoveries: u32,
    outcome: Result<()>,
}

impl<S: Source> Engine<S> {
    fn is_done(&self) -> bool {
        let drained = self.control.draining && self.exhausted && !self.woken;
        (self.stopping || drained)
            && !self.claiming
            && !self.recovering
            && self.load.held_items == 0
    }

    /// Starts whatever the state allows.
    fn advance(&mut self) {
        if self.stopping {
            let queued = self.queue.take_stale(|_, _| true);
            return self.give_back(queued);
        }
        let lapsed = self.queue.take_lapsed(|| self.source.settings().clock.now());
        if !lapsed.is_empty() {
            tracing::debug!("a booked start has lapsed");
        }
        self.give_back(lapsed);
        while let Some(next) = self.next_to_start() {
            match self.source.headroom().map(|headroom| headroom.take()) {
                Some(None) => break,
                handler_permit => self.start_slice(next, handler_permit.flatten()),
            }
        }
        let now = Instant::now();
        if !self.recovering && now >= self.recover_at {
            self.start_recovery();
        }
        // Hints do not shorten the pause after a failure.
        let is_due = now >= self.claim_at || (self.woken && self.failed_claims == 0);
        if is_due && !self.claiming {
            self.start_claim();
        }
        let cannot_look = is_due && !self.claiming;
        self.is_slot_wanted.store(cannot_look || !self.queue.is_empty(), Ordering::Release);
    }

    fn spawn(&mut self, step: impl Future<Output = LoopStep<S>> + Send + 'static) {
        self.steps.spawn(in_this_process(step));
    }

    fn start_recovery(&mut self) {
        self.recovering = true;
        let source = self.source.clone();
        let control = self.control.clone();
        let recovery = attached(DATABASE_WAIT, async move { source.recover(&control).await });
        self.calls.push(recovery.map(LoopStep::Recovered).boxed());
    }

    /// Starts a claim, unless there is no room for more work.
    fn start_claim(&mut self) {
        let load = Load { queued_runs: self.queue.runs(), ..self.load };
        let is_crowded = self.shares.is_some() && self.next_to_start().is_none();
        let for_others = || self.pace.budget_for_others(load).filter(|_| is_crowded);
        let budget = self.pace.budget(load).or_else(for_others);
        let Some(budget) = budget.filter(|it| self.quota.has_room(*it)) else { return };
        self.claiming = true;
        self.woken = false;
        let turn = self.quota.grant(budget, self.is_behind);
        let vacancy = self.pace.vacancy(load, self.queue.urgent_items());
        let mut admission = Admission::new(budget, self.probation.clone(), self.pace.claim_time());
        admission.vacancies = match &self.shares {
            Some(shares) => shares.vacancies(vacancy, &self.queue.items_by_tenant()),
            None => Vacancies::unshared(vacancy),
        };
        admission.is_due = self.claim_at <= Instant::now();
        if admission.is_due {
            self.claim_at = self.next_of_every(self.source.settings().timing.poll);
        }
        let claim = claim(self.source.clone(), turn, admission, self.control.clone());
        // Decoding a large claim would hold up the loop.
        if self.is_behind {
            self.spawn(claim.map(LoopStep::Claimed));
        } else {
            self.calls.push(claim.map(LoopStep::Claimed).boxed());
        }
    }

    /// The next multiple of `period` since the loop began. All sources of the loop get the same
    /// instants.
    fn next_of_every(&self, period: Duration) -> Instant {
        let now = Instant::now();
        let into_period = (now - self.began).as_nanos() % period.as_nanos();
        now + period - Duration::from_nanos(into_period as u64)
    }

    fn next_to_start(&self) -> Option<Next> {
        let free = self.source.settings().concurrency.checked_sub(self.load.busy_slots + 1)? + 1;
        self.queue.next(|tenant| match (&self.shares, tenant) {
            (Some(shares), Some(tenant)) => shares.may_start(tenant, free),
            _ => true,
        })
    }

    fn start_slice(&mut self, next: Next, handler_permit: Option<HandlerPermit>) {
        let slice_items = match next {
            // Keep the slice minimal, since a run that waited behind others in its slot would miss
            // its booked start.
            Next::Urgent(_) => *self.source.settings().slice.start(),
            Next::Turn(_) => self.pace.slice_items(),
        };
        let slice = self.queue.take(next, slice_items);
        let weight = Weight::of(&slice);
        let items = weight.items;
        let tenant = slice.first().and_then(|run| run.tenant.clone());
        if let (Some(shares), Some(tenant)) = (&mut self.shares, &tenant) {
            shares.take(tenant);
        }
        self.load.queued_items -= items;
        self.load.items_in_slots += items;
        self.load.busy_slots += 1;
        let settings = self.source.settings();
        assert!(self.load.busy_slots <= settings.concurrency, "a slice started without a slot");
        let slot = Slot {
            control: self.control.clone(),
            meter: settings.meter.clone(),
            downstream: settings.downstream.clone(),
            slice_items,
            started: Instant::now(),
            handler_permit,
            tenant,
            items_given: items,
            items_run: 0,
            in_handlers: Default::default(),
            cut_off: Arc::default(),
            is_wanted: self.is_slot_wanted.clone(),
            freed: self.freed.clone(),
        };
        let cut_off = slot.cut_off.clone();
        let run = self.source.clone().run(slice, slot);
        self.spawn(async move {
            run.await;
            LoopStep::Settled { weight, cut_off: cut_off.load(Ordering::Acquire) }
        });
    }

    fn free(&mut self, Freed { tenant, items_given, items_run, in_handlers, in_slot }: Freed) {
        self.load.busy_slots -= 1;
        self.load.items_in_slots -= items_given;
        self.pace.record(items_run, in_handlers, in_slot);
        if let (Some(shares), Some(tenant)) = (&mut self.shares, tenant) {
            shares.free(tenant);
        }
    }

    fn tick(&mut self) {
        // A run with a booked start is kept until that start lapses, since no other worker could
        // use the booking.
        let stale = self.queue.take_stale(|at, run| run.start.is_none() && at.elapsed() > PATIENCE);
        if !stale.is_empty() {
            tracing::debug!("claimed work has found no slot, and is given back");
            self.pace.forget();
        }
        self.give_back(stale);
        // Release the pool permits of running items, so that slow handlers do not keep other
        // sources from claiming.
        self.quota.keep_at_most(self.load.held_items.saturating_sub(self.load.items_in_slots));
        self.leases.retain(|lease| lease.strong_count() > 0);
        if !self.renewing && !self.leases.is_empty() {
            self.renewing = true;
            let renewal = renew(self.source.clone(), self.leases.clone());
            self.spawn(async { LoopStep::Renewed(renewal.await) });
        }
    }

    /// Gives back runs that the caller has already removed from the queue.
    fn give_back(&mut self, runs: Vec<Leased<S::Run>>) {
        if runs.is_empty() {
            return;
        }
        let weight = Weight::of(&runs);
        self.load.queued_items -= weight.items;
        let giving = detached(DATABASE_WAIT, give_back(self.source.clone(), runs));
        self.spawn(async move { LoopStep::GaveBack(weight, giving.await) });
    }

    fn finish(&mut self, step: LoopStep<S>) {
        match step {
            LoopStep::Claimed(result) => {
                self.claiming = false;
                match result {
                    Some(result) => self.accept(result),
                    None => self.stopping = true,
                }
            }
            LoopStep::Settled { weight, cut_off } => {
                self.let_go(weight);
                self.abandon(cut_off.into());
            }
            LoopStep::GaveBack(weight, result) => {
                self.let_go(weight);
                if let Err(error) = result {
                    if self.stopping {
                        self.abandon(weight.items as u64);
                    }
                    self.fail("give_back", error);
                }
            }
            LoopStep::Renewed(result) => {
                self.renewing = false;
                result.unwrap_or_else(|error| self.fail("renew", error));
            }
            LoopStep::Recovered(result) => self.recovered(result),
        }
    }

    fn accept(&mut self, ClaimResult { claimed, grant, took }: ClaimResult<S>) {
        self.control.note_result(&self.source.settings().name, "claim", &claimed);
        let now = Instant::now();
        let Claimed { runs, mut backlog, mut again_in, is_limited, is_unsure } = match claimed {
            Ok(claimed) => claimed,
            Err(error) => {
                self.pace.record_failed_claim(took);
                self.failed_claims = self.failed_claims.saturating_add(1);
                self.claim_at = now + OUTAGE_BACKOFF.delay(self.failed_claims);
                self.fail("claim", error);
                return;
            }
        };
        self.failed_claims = 0;
        // A drain ends when nothing is due, so it must not rely on a guess.
        if is_unsure && self.control.draining {
            backlog = true;
        } else if is_unsure {
            again_in = Some(FOLLOW_UP);
        }
        // A drain waits for a rate limit, but not on a test's clock that stands still.
        let still_for =
            (is_limited && self.control.draining).then(|| self.clock_stillness()).flatten();
        let awaits_limit = is_limited && still_for.is_none_or(|span| span < MIN_PAUSE);
        let again_in = if still_for.is_some() { Some(MIN_PAUSE) } else { again_in };
        self.exhausted = runs.is_empty() && !backlog && !awaits_limit;
        let pause = match (backlog, runs.is_empty()) {
            (true, false) => Some(Duration::ZERO),
            (true, true) => Some(again_in.unwrap_or_default().max(MIN_PAUSE)),
            (false, _) => again_in.map(|wait| wait.max(MIN_PAUSE)),
        };
        if let Some(pause) = pause.filter(|it| *it < self.claim_at - now) {
            self.claim_at = now + pause;
        }

        let weight = Weight::of(&runs);
        self.load.queued_items += weight.items;
        self.load.held_items += weight.items;
        self.load.held_bytes += weight.bytes;
        if !runs.is_empty() {
            self.pace.record_claim(took, weight.bytes);
            tracing::debug!(
                part = self.source.settings().name,
                runs = runs.len(),
                items = weight.items,
                ?took,
                backlog,
                budget = ?grant.budget,
                load = ?self.load,
                "claimed"
            );
        }
        self.is_behind = 2 * weight.items > grant.budget.items.max(SMALL_CLAIM_ITEMS);
        self.quota.keep(grant);
        self.quota.hold(self.load.held_items, self.load.held_bytes);
        self.control.held.fetch_add(weight.items as u64, Ordering::AcqRel);
        self.control.progress.fetch_add(weight.items as u64, Ordering::AcqRel);
        for run in runs {
            self.leases.push(Arc::downgrade(&run.lease));
            self.queue.push(now, run);
        }
    }

    /// How long the source's clock has stood still, or `None` if it has moved since the last call.
    fn clock_stillness(&mut self) -> Option<Duration> {
        let (now, (last, since)) = (self.source.settings().clock.now(), self.clock_reading);
        if now != last {
            self.clock_reading = (now, Instant::now());
        }
        (now == last).then(|| since.elapsed())
    }

    fn recovered(&mut self, result: Result<bool>) {
        self.recovering = false;
        self.control.note_result(&self.source.settings().name, "recover", &result);
        self.recover_at = self.next_of_every(self.source.settings().timing.recovery_interval());
        match result {
            Ok(did_something) => {
                self.failed_recoveries = 0;
                if did_something {
                    self.control.note_progress();
                    self.woken = true;
                    self.recover_at = Instant::now();
                }
            }
            Err(error) => {
                self.failed_recoveries = self.failed_recoveries.saturating_add(1);
                let backoff = OUTAGE_BACKOFF.delay(self.failed_recoveries);
                self.recover_at = self.recover_at.max(Instant::now() + backoff);
                self.fail("recover", error);
            }
        }
    }

    fn abandon(&self, items: u64) {
        self.control.count(&self.source.settings().meter, |report| report.abandoned += items);
    }

    fn let_go(&mut self, weight: Weight) {
        self.load.held_items -= weight.items;
        self.load.held_bytes -= weight.bytes;
        self.quota.hold(self.load.held_items, self.load.held_bytes);
        self.control.held.fetch_sub(weight.items as u64, Ordering::AcqRel);
        // Work that waited behind these items may be claimable now. No wake-up is needed if a claim
        // is about to start anyway.
        self.woken |= self.control.draining || self.claim_at > Instant::now() + FOLLOW_UP;
    }

    fn fail(&mut self, step: &'static str, error: Error) {
        let settings = self.source.settings();
        // Do not resynchronize the clock after a timeout: the extra round trips would make a slow
        // step slower still.
        if !matches!(error, Error::Timeout { .. }) {
            settings.clock.invalidate();
        }
        if !error.is_fatal() && !self.control.draining {
            self.control.report_error(&settings.name, step, &error);
        } else if self.outcome.is_ok() {
            self.outcome = Err(error);
            self.control.stop.cancel();
        }
    }
}
