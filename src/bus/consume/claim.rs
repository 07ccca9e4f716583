//! Claiming a batch of runs: size, survey, admit, and then [lease, verify and load](super::take).
//!
//! A claim reads only the keys that it has hints for, unless there is a reason to scan:
//!
//! - The time of a planned scan has come (`Hints::scan_at`). A scan is planned for now if the
//!   previous claim left a backlog or failed, if a pause or a rate limit has ended, and after a
//!   retry, a requeue or too many hints. It is planned for later if a claim saw work that is not due
//!   yet.
//! - The poll, which makes up for lost hints, has found a ready row.
//! - The worker is draining, and so ends when a claim finds nothing.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::time::Instant;
use uuid::Uuid;

use super::admit::admit;
use super::blocked_tenants::{BlockReason, LimitTerms};
use super::consumer::Consumer;
use super::leases::{self, RunLease};
use super::poll::Poll;
use super::run::{Item, Run};
use super::scan::Scanner;
use super::shared::SharedCalls;
use super::size::run_length;
use super::survey::{Survey, Takeable};
use super::take::{HeadsRequest, Taken};
use super::verify::Verified;
use crate::Result;
use crate::bus::wakes::Hints;
use crate::common::session::Conn;
use crate::common::task::lock;
use crate::store::{Hint, LeaseMark, Row, Subscription};
use crate::worker::{Admission, Claimed, Control, Lease, Leased, Paced, Suspicion};

/// Gives the session that new leases should name, by whether their completions may share a write
/// with those of other subscribers.
type SessionForLeases<'s> = &'s (dyn Fn(bool) -> Option<Uuid> + Sync);

pub(super) struct Claimer<S: Send + 'static> {
    consumer: Arc<Consumer<S>>,
    shared: Arc<SharedCalls<S>>,
    worker: Uuid,
    scanner: Scanner<S>,
}

impl<S: Send + 'static> Claimer<S> {
    pub fn new(consumer: &Arc<Consumer<S>>, shared: &Arc<SharedCalls<S>>, worker: Uuid) -> Self {
        consumer.signals.scan_by(Instant::now());
        let scanner = Scanner::new(consumer);
        Self { consumer: consumer.clone(), shared: shared.clone(), worker, scanner }
    }

    pub async fn claim(
        &self,
        admission: Admission,
        session_for: SessionForLeases<'_>,
        control: &Arc<Control>,
    ) -> Result<Claimed<Run>> {
        let Consumer { signals, blocked_tenants, .. } = &*self.consumer;
        if let Some(nothing) = self.answer_if_blocked(&admission).await? {
            if admission.is_due {
                signals.scan_by(Instant::now());
            }
            return Ok(nothing);
        }
        if lock(blocked_tenants).take_unblocked() {
            signals.scan_by(Instant::now());
        }
        let Hints { routes, scan_at } = signals.take_hints();
        let scans = scan_at.is_some_and(|at| at <= Instant::now())
            || control.draining
            || admission.is_due
                && self.shared.poller.may_find(Poll::Ready, self.consumer.id()).await;

        let mut _turn = None;
        if scans && admission.budget.is_small() {
            _turn = control.stop.run_until_cancelled(self.shared.turn()).await.flatten();
            if _turn.is_none() {
                signals.scan_by(Instant::now());
                return Ok(Claimed { backlog: true, ..Claimed::nothing() });
            }
        }
        let found = match (!scans).then(|| Vec::from_iter(routes.into_values())) {
            Some(hints) if hints.is_empty() => Ok(Some(Claimed::nothing())),
            hints => self.find_and_take(hints, &admission, session_for, control).await,
        };
        let now = Instant::now();
        let Ok(Some(claimed)) = found else {
            // This claim's hints are lost, so the next one has to scan.
            signals.scan_by(now);
            return found.map(|_| Claimed::nothing());
        };
        let wanted = claimed.again_in.and_then(|wait| now.checked_add(wait));
        let next_scan =
            wanted.into_iter().chain(scan_at.filter(|_| !scans && !claimed.backlog)).min();
        if let Some(time) = if claimed.backlog { Some(now) } else { next_scan } {
            signals.scan_by(time);
        }
        Ok(Claimed { again_in: next_scan.map(|at| at - now), ..claimed })
    }

    /// Surveys the keys in `hints`, or scans if that is `None`, and leases what is admitted.
    /// Returns `None` while the subscriber is paused.
    async fn find_and_take(
        &self,
        hints: Option<Vec<Hint>>,
        admission: &Admission,
        session_for: SessionForLeases<'_>,
        control: &Arc<Control>,
    ) -> Result<Option<Claimed<Run>>> {
        let (consumer, budget, scans) = (&*self.consumer, admission.budget, hints.is_none());
        let subscription = consumer.bus.subscription(consumer.id()).await?;
        let mut session = consumer.bus.session().await?;
        let conn = &mut session.conn()?;
        let Some(takeable) = self.takeable(conn, &subscription, admission).await? else {
            return Ok(None);
        };
        let size = lock(&self.scanner.sizer).size(budget);
        let (survey, pages) = match hints {
            Some(hints) => {
                let read_shared = |routes| self.shared.heads(consumer.id(), routes);
                (Survey::of_hints(consumer, conn, takeable, hints, read_shared).await?, None)
            }
            None => self.scanner.scan(conn, takeable, budget.items, &size).await?,
        };
        let survey = Arc::new(survey);
        if survey.has_running_head() {
            self.shared.completer.hurry();
        }

        let mut due = Vec::from_iter(survey.candidates());
        if subscription.by_tenant {
            self.scanner.ring.arrange(&mut due);
        }
        let chosen = admit(consumer, conn, &subscription, admission, due, size.runs).await?;
        let heads = &chosen.admitted.items;
        let are_all = survey.saw_all && !chosen.is_cut_short();
        // Under a rate limit only heads may run, since no start has been booked for a follower.
        let span = if chosen.starts.is_empty() { run_length(heads, are_all, budget) } else { 1 };
        let mark = LeaseMark {
            token: Uuid::new_v4(),
            since: survey.now,
            until: consumer.now() + consumer.settings.timing.lease,
            worker: self.worker,
            span,
            session: session_for(!scans && span == 1),
        };
        let heads = heads.iter().copied().cloned().collect();
        let mut request =
            HeadsRequest { heads, mark, survey: survey.clone(), budget, was_shared: false };
        let taken = self.take(&mut request, &subscription, !scans).await;
        if let Err(error) = &taken {
            // The lease may have been written despite the error. If giving it back fails too, it
            // expires.
            let _ = self.give_back(&request.heads, request.mark).await;
            if error.waited_too_long() {
                consumer.skip_list.add_locked(&chosen.admitted.items).await?;
            }
        }
        let taken = taken?;
        let has_yielded = taken.has_yielded;
        let runs = self.lend(taken, request.mark, &subscription, &chosen, !scans);

        let left = match scans {
            true => self.scanner.learn(&survey, pages, &chosen, control),
            false => Claimed { again_in: survey.next_due_in(), ..Claimed::nothing() },
        };
        let backlog = left.backlog || chosen.admitted.left_some || has_yielded;
        let blocked_tenants = lock(&consumer.blocked_tenants);
        let unblocks_in = blocked_tenants.unblocks_in(consumer.now()).filter(|_| !backlog);
        let again_in = left.again_in.into_iter().chain(unblocks_in).min();
        let is_limited = blocked_tenants.is_limited();
        Ok(Some(Claimed { runs, backlog, again_in, is_limited, is_unsure: false }))
    }

    /// Returns an empty claim without a scan, if the known rate limits let nothing start.
    async fn answer_if_blocked(&self, admission: &Admission) -> Result<Option<Claimed<Run>>> {
        let consumer = &*self.consumer;
        if lock(&consumer.blocked_tenants).is_empty() {
            return Ok(None);
        }
        let terms = LimitTerms::of(&consumer.bus.subscription(consumer.id()).await?);
        let mut blocked_tenants = lock(&consumer.blocked_tenants);
        blocked_tenants.set_terms(terms);
        blocked_tenants.update(consumer.now(), &admission.vacancies);
        let is_paced = terms.rates.all.or(terms.rates.each_tenant).is_some();
        let is_busy = is_paced && admission.vacancies.prompt_items() == 0;
        let limited = blocked_tenants.limited_for(consumer.now()).map(Claimed::limited);
        Ok(limited.or(is_busy.then(Claimed::nothing)))
    }

    /// What this claim may take, or `None` if the subscriber may take nothing.
    async fn takeable(
        &self,
        conn: &mut Conn<'_, S>,
        subscription: &Subscription,
        admission: &Admission,
    ) -> Result<Option<Takeable>> {
        let consumer = &*self.consumer;
        let types = subscription.open_among(&consumer.types);
        if types.is_empty() || subscription.handler_pause_at(consumer.now()).is_some() {
            return Ok(None);
        }
        let skipped = consumer.skip_list.refresh(conn, consumer.id()).await?;
        let mut blocked = lock(&consumer.blocked_tenants);
        blocked.set_terms(LimitTerms::of(subscription));
        for tenant in admission.vacancies.crowded() {
            blocked.block(tenant, BlockReason::Crowded { is_paced: false });
        }
        let (blocked_tenants, by_tenant) = (blocked.tenants(), subscription.by_tenant);
        let with_suspects = admission.takes_suspects();
        Ok(Some(Takeable { types, skipped, blocked_tenants, by_tenant, with_suspects }))
    }

    /// Leases and verifies the requested heads, and gives back any that may not run.
    async fn take(
        &self,
        request: &mut HeadsRequest,
        subscription: &Subscription,
        may_share: bool,
    ) -> Result<Taken> {
        let mut taken = Taken::default();
        if !request.heads.is_empty() {
            taken = self.shared.take(request, may_share).await?;
            if self.has_met_a_replay(subscription).await? {
                tracing::debug!("a claim met a replay, and gives its leases back");
                self.give_back(&request.heads, request.mark).await?;
                return Ok(Taken::default());
            }
        }
        let Verified { runs, contested } = &taken.verified;
        if !contested.is_empty() {
            tracing::debug!("a claim gives way on a contested key");
        }
        self.give_back(contested, request.mark).await?;
        self.consumer.skip_list.add_contested(contested);
        lock(&self.scanner.sizer).learn_depth(runs, request.mark.span, request.survey.is_full);
        Ok(taken)
    }

    /// Whether a replay has begun since `before` was read. A replay closes the gate and then looks
    /// for leases, while a claim writes its leases and then checks the gate. So one of them sees
    /// the other, and no handler runs while its delivery is reset. The check may use cached
    /// subscriptions, which is safe only because the replay waits for every cache to expire before
    /// it looks. `faults::replays::a_claim_whose_lease_lands_after_the_gate_runs_nothing` tests
    /// this.
    async fn has_met_a_replay(&self, before: &Subscription) -> Result<bool> {
        let all = self.consumer.bus.subscriptions().await?;
        let now = all.iter().find(|it| it.id == before.id);
        Ok(now.is_some_and(|now| now.gate.is_some() || now.generation != before.generation))
    }

    fn lend(
        &self,
        Taken { verified, events, .. }: Taken,
        mark: LeaseMark,
        subscription: &Subscription,
        chosen: &Paced<&Row>,
        was_hinted: bool,
    ) -> Vec<Leased<Run>> {
        let starts = chosen.starts.iter().map(|(head, start)| (&head.target.id, *start));
        let starts = HashMap::<_, _>::from_iter(starts);
        let item = |row: Row| Item {
            event: events.get(&row.event_id).cloned(),
            row,
            generation: subscription.generation,
            terms: LimitTerms::of(subscription),
        };
        let lend = |rows: Vec<Row>| {
            let head = &rows[0];
            assert!(rows.len() <= mark.span.max(1), "a run is longer than its lease covers");
            assert!(rows.iter().all(|row| row.route() == head.route()), "a run has one key");
            Leased {
                lease: Lease::new(RunLease::of(head, mark), mark.until, &self.consumer.settings),
                alone: head.suspicion() == Suspicion::Strong,
                tenant: self.consumer.policy.is_fair.then(|| head.tenant_name().into()),
                start: starts.get(&head.target.id).copied(),
                items: rows.len(),
                bytes: rows.iter().map(|row| row.bytes).sum(),
                run: Run {
                    was_hinted,
                    permit: chosen.admitted.permit.clone().filter(|_| head.suspect),
                    items: rows.into_iter().map(item).collect(),
                },
            }
        };
        verified.runs.into_iter().map(lend).collect()
    }

    async fn give_back(&self, heads: &[Row], mark: LeaseMark) -> Result<()> {
        let leases = Vec::from_iter(heads.iter().map(|head| RunLease::of(head, mark)));
        leases::give_back(&self.consumer.bus, &leases).await
    }
}
