//! Claiming a batch of runs: size, survey, admit, and then [lease, verify and load](super::take).
//!
//! A claim that was only woken looks where its hints point. Hints can be lost, and nobody hints at what merely
//! comes due, so a claim whose time has come scans.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use uuid::Uuid;

use super::admit::{Entrants, admit};
use super::closures::{Closure, LimitTerms};
use super::consumer::Consumer;
use super::leases::{self, RunLease};
use super::scan::{Remainder, Scanner};
use super::shared::Poll;
use super::size::run_length;
use super::skip::SkipList;
use super::survey::{Survey, Takeable};
use super::take::{Bid, Taken};
use super::verify::Verified;
use super::{DeliverySource, Item, Run};
use crate::Result;
use crate::common::session::Conn;
use crate::common::task::lock;
use crate::store::{LeaseMark, Row, Subscription};
use crate::worker::{Admission, Claimed, Control, Lease, Leased, Suspicion};

/// What has been left to other processes is looked for after this long, since they may be busy or dead.
const PEER_WAIT: Duration = Duration::from_millis(250);

pub(super) struct Claimer<S: Send + 'static> {
    consumer: Arc<Consumer<S>>,
    worker: Uuid,
    scanner: Scanner<S>,
    skip_list: Arc<SkipList>,
    /// Whether a claim has ended before its look, or has failed. Only a scan makes up for that.
    has_missed: AtomicBool,
    is_idle: AtomicBool,
}

impl<S: Send + 'static> Claimer<S> {
    pub fn new(consumer: &Arc<Consumer<S>>, worker: Uuid) -> Self {
        let skip_list = Arc::<SkipList>::default();
        Self {
            consumer: consumer.clone(),
            worker,
            scanner: Scanner::new(consumer, &skip_list),
            skip_list,
            has_missed: AtomicBool::new(true),
            is_idle: AtomicBool::new(false),
        }
    }

    /// The leases will name `settler_session`, whose transactions store most outcomes.
    pub async fn claim(
        &self,
        admission: Admission,
        settler_session: Option<Uuid>,
        control: &Arc<Control>,
    ) -> Result<Claimed<DeliverySource<S>>> {
        let consumer = &*self.consumer;
        if let Some(nothing) = self.unless_open(&admission).await? {
            self.has_missed.fetch_or(admission.is_due, Ordering::AcqRel);
            return Ok(nothing);
        }
        let hints = consumer.signals.take_hints();
        let mut peer_wait = hints.left_some.then_some(PEER_WAIT);
        let has_opened = lock(&consumer.closures).take_opening();
        // A drain always scans, since it ends when a claim finds nothing.
        let scans = self.has_missed.swap(true, Ordering::AcqRel)
            || has_opened
            || hints.need_scan
            || control.draining
            || admission.is_due && !self.stays_idle().await;
        if !scans && hints.routes.is_empty() {
            self.has_missed.store(false, Ordering::Release);
            return Ok(Claimed { again_in: peer_wait, ..Claimed::nothing() });
        }

        let mut _turn = None;
        if scans && admission.budget.is_small() {
            _turn = control.stop.run_until_cancelled(consumer.shared.turn()).await.flatten();
            if _turn.is_none() {
                return Ok(Claimed { backlog: true, ..Claimed::nothing() });
            }
        }
        let subscription = consumer.bus.subscription(consumer.id()).await?;
        let mut session = consumer.bus.session().await?;
        let conn = &mut session.conn()?;
        let Some(takeable) = self.takeable(conn, &subscription, &admission).await? else {
            return Ok(Claimed::nothing());
        };
        let budget = admission.budget;
        let size = lock(&self.scanner.sizer).size(budget);
        let (survey, notes) = if scans {
            let (survey, notes) = self.scanner.scan(conn, takeable, &admission, &size).await?;
            self.is_idle.store(survey.is_idle(&consumer.types), Ordering::Release);
            (Arc::new(survey), Some(notes))
        } else {
            let hints = hints.routes.into_values().collect();
            (Arc::new(Survey::of_hints(consumer, conn, takeable, hints).await?), None)
        };

        if survey.has_running_head() {
            consumer.shared.hurry_completions();
        }

        let mut due = Vec::from_iter(survey.candidates());
        if scans && !survey.is_full && !control.draining {
            let is_new = |row: &Row| row.is_fresh && survey.now.since(row.created_at) < PEER_WAIT;
            let is_anothers = |row: &Row| is_new(row) && !consumer.signals.is_own(row.route());
            if due.extract_if(.., |it| is_anothers(it.item)).count() > 0 {
                peer_wait = Some(PEER_WAIT);
            }
        }
        if subscription.by_tenant {
            self.scanner.ring.arrange(&mut due);
        }
        let entrants = admit(consumer, conn, &subscription, &admission, due, size.runs).await?;
        let heads = &entrants.admitted.items;
        let are_all = survey.saw_all && !entrants.admitted.left_some && !entrants.is_cut_short;
        // A follower would start without a booking.
        let span = if entrants.starts.is_empty() { run_length(heads, are_all, budget) } else { 1 };
        let mark = LeaseMark {
            token: Uuid::new_v4(),
            since: survey.now,
            until: consumer.now() + consumer.settings.timing.lease,
            worker: self.worker,
            span,
            session: match scans || span > 1 {
                true => settler_session,
                false => consumer.shared.completions.writer.session.id(),
            },
        };
        let heads = heads.iter().copied().cloned().collect();
        let mut bid = Bid { heads, mark, survey: survey.clone(), budget, was_shared: false };
        let taken = self.take(&mut bid, &subscription, !scans).await?;
        let runs = self.lend(taken, bid.mark, &subscription, &entrants);

        let remainder = match &notes {
            Some(notes) => self.scanner.learn(&survey, notes, &entrants, control),
            None => Remainder { has_unseen: false, again_in: survey.next_due_in() },
        };
        let backlog = remainder.has_unseen || entrants.admitted.left_some;
        consumer.signals.is_behind.store(survey.is_full || control.draining, Ordering::Release);
        self.has_missed.store(backlog, Ordering::Release);
        let closures = lock(&consumer.closures);
        let opens_in = closures.opens_in(consumer.now()).filter(|_| !backlog);
        let again_in = [remainder.again_in, opens_in, peer_wait.filter(|_| !backlog)];
        let again_in = again_in.into_iter().flatten().min();
        Ok(Claimed { runs, backlog, again_in, is_limited: closures.is_limited() })
    }

    /// Whether the last scan met nothing, and a shared poll finds nothing now.
    async fn stays_idle(&self) -> bool {
        self.is_idle.load(Ordering::Acquire)
            && self.consumer.shared.finds_nothing(Poll::Ready, self.consumer.id()).await
    }

    /// Gives the claim's answer at once, if what is known of the limits lets nothing start.
    async fn unless_open(
        &self,
        admission: &Admission,
    ) -> Result<Option<Claimed<DeliverySource<S>>>> {
        let consumer = &*self.consumer;
        if lock(&consumer.closures).is_empty() {
            return Ok(None);
        }
        let terms = LimitTerms::of(&consumer.bus.subscription(consumer.id()).await?);
        let mut closures = lock(&consumer.closures);
        closures.adopt(terms);
        closures.update(consumer.now(), &admission.vacancies);
        let is_paced = terms.rates.all.or(terms.rates.each_tenant).is_some();
        let is_busy = is_paced && admission.vacancies.prompt_items() == 0;
        Ok(closures
            .limited_for(consumer.now())
            .map(Claimed::limited)
            .or(is_busy.then(Claimed::nothing)))
    }

    /// Gives nothing if the subscriber may take nothing.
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
        Ok(Some(Takeable {
            types,
            skipped: self.skip_list.refresh(consumer, conn).await?,
            closed: self.closed_tenants(subscription, admission),
            by_tenant: subscription.by_tenant,
        }))
    }

    fn closed_tenants(
        &self,
        subscription: &Subscription,
        admission: &Admission,
    ) -> BTreeSet<String> {
        let mut closures = lock(&self.consumer.closures);
        closures.adopt(LimitTerms::of(subscription));
        for tenant in admission.vacancies.crowded() {
            closures.close(tenant, Closure::Crowded { is_paced: false });
        }
        closures.tenants()
    }

    /// Gives back whatever it leases and may not run.
    async fn take(
        &self,
        bid: &mut Bid,
        subscription: &Subscription,
        may_share: bool,
    ) -> Result<Taken> {
        let taken = self.take_and_check(bid, subscription, may_share).await;
        if let Err(error) = &taken {
            // The lease may have landed all the same. If this fails too, it expires.
            let _ = self.give_back(&bid.heads, bid.mark).await;
            if error.waited_too_long() {
                self.skip_list.add_locked(&self.consumer.bus, &Vec::from_iter(&bid.heads)).await?;
            }
        }
        taken
    }

    async fn take_and_check(
        &self,
        bid: &mut Bid,
        subscription: &Subscription,
        may_share: bool,
    ) -> Result<Taken> {
        let mut taken = Taken::default();
        if !bid.heads.is_empty() {
            taken = self.consumer.shared.take(bid, may_share).await?;
            if self.has_met_a_replay(subscription).await? {
                tracing::debug!("a claim met a replay, and gives its leases back");
                self.give_back(&bid.heads, bid.mark).await?;
                return Ok(Taken::default());
            }
        }
        let Verified { runs, contested } = &taken.verified;
        if !contested.is_empty() {
            tracing::debug!("a claim gives way on a contested key");
        }
        self.give_back(contested, bid.mark).await?;
        self.skip_list.add_contested(contested);
        lock(&self.scanner.sizer).learn_depth(runs, bid.mark.span, bid.survey.is_full);
        Ok(taken)
    }

    /// A replay closes the gate, and then looks for leases. A claim writes its leases, and then looks at
    /// the gate. So one of the two sees the other, and no handler runs while its delivery is reset.
    /// `faults::replays::a_claim_whose_lease_lands_after_the_gate_runs_nothing` stages this.
    async fn has_met_a_replay(&self, before: &Subscription) -> Result<bool> {
        let all = self.consumer.bus.subscriptions().await?;
        let now = all.iter().find(|it| it.id == before.id);
        Ok(now.is_some_and(|now| now.gate.is_some() || now.generation != before.generation))
    }

    fn lend(
        &self,
        Taken { verified, events }: Taken,
        mark: LeaseMark,
        subscription: &Subscription,
        entrants: &Entrants<'_>,
    ) -> Vec<Leased<DeliverySource<S>>> {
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
                start: entrants.starts.get(head.target.id.as_str()).copied(),
                items: rows.len(),
                bytes: rows.iter().map(|row| row.bytes).sum(),
                run: Run {
                    permit: entrants.admitted.permit.clone().filter(|_| head.suspect),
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
