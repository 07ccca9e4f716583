//! Claiming a batch of runs: size, survey, admit, lease, verify, load.
//!
//! The steps use causally consistent sessions, so each sees the writes before it on any shard.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use uuid::Uuid;

use super::admit::{Entrants, admit};
use super::agenda::{Agenda, Look};
use super::closures::{Closure, LimitTerms};
use super::consumer::Consumer;
use super::leases::{self, RunLease};
use super::scan::{Remainder, ScanNotes, Scanner};
use super::size::{Size, run_length};
use super::skip::SkipList;
use super::survey::{Survey, Takeable};
use super::verify::Fronts;
use super::{DeliverySource, Item, Run};
use crate::Result;
use crate::common::session::{Conn, Session};
use crate::common::task::lock;
use crate::store::{LeaseMark, Row, StoredEvent, Subscription};
use crate::worker::{Admission, Budget, Claimed, Control, Lease, Leased, Suspicion};

/// By their ids.
type Events = HashMap<String, Arc<StoredEvent>>;

pub(super) struct Claimer<S: Send + 'static> {
    consumer: Arc<Consumer<S>>,
    worker: Uuid,
    agenda: Agenda,
    scanner: Scanner<S>,
    skip_list: Arc<SkipList>,
}

/// What one claim knows by the time that it writes.
struct ClaimPlan<'c> {
    subscription: &'c Subscription,
    survey: &'c Survey,
    entrants: &'c Entrants<'c>,
    budget: Budget,
    mark: LeaseMark,
}

impl<S: Send + 'static> Claimer<S> {
    pub fn new(consumer: &Arc<Consumer<S>>, worker: Uuid) -> Self {
        let skip_list = Arc::<SkipList>::default();
        Self {
            consumer: consumer.clone(),
            worker,
            agenda: Agenda::new(),
            scanner: Scanner::new(consumer, &skip_list),
            skip_list,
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
        let poll = consumer.settings.timing.poll;
        if let Some(nothing) = self.unless_open(&admission).await? {
            return Ok(nothing);
        }
        // A drain always scans, since it ends when a claim finds nothing.
        let wants_scan = lock(&consumer.closures).take_opening() || control.draining;
        let look = self.agenda.begin(consumer, wants_scan).await;
        if matches!(look, Look::Nowhere) {
            let again_in = Some(self.agenda.end(&look, None, poll));
            return Ok(Claimed { again_in, ..Claimed::nothing() });
        }
        let mut session = consumer.bus.lease_session().await?;
        let conn = &mut session.conn()?;
        let budget = admission.budget;
        let size = lock(&self.scanner.sizer).size(budget);
        let surveyed = self.survey(conn, &look, &admission, &size).await?;
        let Some((subscription, survey, notes)) = surveyed else { return Ok(Claimed::nothing()) };

        let mut due = Vec::from_iter(survey.candidates());
        if subscription.by_tenant {
            self.scanner.ring.arrange(&mut due);
        }
        let entrants = admit(consumer, conn, &subscription, &admission, due, size.runs).await?;
        let heads = &entrants.admitted.items;
        let are_all = survey.saw_all && !entrants.admitted.left_some && !entrants.is_cut_short;
        let mark = LeaseMark {
            token: Uuid::new_v4(),
            since: survey.now,
            until: consumer.now() + consumer.settings.timing.lease,
            worker: self.worker,
            // A follower would start without a booking.
            span: if entrants.starts.is_empty() { run_length(heads, are_all, budget) } else { 1 },
            session: settler_session,
        };
        let claim = ClaimPlan {
            subscription: &subscription,
            survey: &survey,
            entrants: &entrants,
            budget,
            mark,
        };
        let runs = match self.lease_verify_load(&mut session, &claim).await {
            Ok(runs) => runs,
            Err(error) => {
                // The lease may have landed all the same. If this fails too, it expires.
                let _ = self.give_back(heads, mark).await;
                if error.waited_too_long() {
                    self.skip_list.add_locked(&consumer.bus, heads).await?;
                }
                return Err(error);
            }
        };

        let remainder = match &notes {
            Some(notes) => self.scanner.learn(&survey, notes, &entrants, control),
            None => Remainder { has_unseen: false, again_in: survey.next_due_in() },
        };
        let backlog = remainder.has_unseen || entrants.admitted.left_some;
        let closures = lock(&consumer.closures);
        let opens_in = closures.opens_in(consumer.now()).filter(|wait| !backlog && *wait < poll);
        let wait = remainder.again_in.into_iter().chain(opens_in).min();
        let next = self.agenda.end(&look, if backlog { Some(Duration::ZERO) } else { wait }, poll);
        let again_in = if backlog { wait } else { Some(next) };
        Ok(Claimed { runs, backlog, again_in, is_limited: closures.is_limited() })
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

    /// Gives nothing if the subscriber may take nothing, and notes only for a scan.
    async fn survey(
        &self,
        conn: &mut Conn<'_, S>,
        look: &Look,
        admission: &Admission,
        size: &Size,
    ) -> Result<Option<(Subscription, Survey, Option<ScanNotes>)>> {
        let consumer = &*self.consumer;
        let read_hinted = async {
            let Look::At(hints) = look else { return Ok(None) };
            Survey::of_hints(consumer, conn, hints).await.map(Some)
        };
        let (subscription, hinted) =
            tokio::join!(consumer.bus.subscription(consumer.id()), read_hinted);
        let subscription = subscription?;
        let types = subscription.open_among(&consumer.types);
        if types.is_empty() || subscription.handler_pause_at(consumer.now()).is_some() {
            return Ok(None);
        }
        let takeable = Takeable {
            types,
            skipped: self.skip_list.refresh(consumer, conn).await?,
            closed: self.closed_tenants(&subscription, admission),
            by_tenant: subscription.by_tenant,
        };
        if let Some(mut survey) = hinted? {
            survey.takeable = takeable;
            return Ok(Some((subscription, survey, None)));
        }
        let (survey, notes) = self.scanner.scan(conn, takeable, admission, size).await?;
        Ok(Some((subscription, survey, Some(notes))))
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

    async fn lease_verify_load(
        &self,
        session: &mut Session<S>,
        claim: &ClaimPlan<'_>,
    ) -> Result<Vec<Leased<DeliverySource<S>>>> {
        let ClaimPlan { subscription, survey, entrants, budget, mark } = *claim;
        let bus = &self.consumer.bus;
        let leased = leases::take(bus, session, &entrants.admitted.items, mark).await?;
        if leased.is_empty() {
            lock(&self.scanner.sizer).learn_depth(&[], mark.span, survey.is_full);
            return Ok(Vec::new());
        }

        let mut beside = bus.session().await?;
        beside.follow(session);
        let (conn, beside) = (&mut session.conn()?, &mut beside.conn()?);
        let (has_met_a_replay, fronts, events) = tokio::join!(
            self.has_met_a_replay(subscription),
            Fronts::read(&self.consumer, conn, &leased, mark, !survey.is_full),
            self.events_of(beside, leased.iter().copied()),
        );
        if has_met_a_replay? {
            tracing::debug!("a claim met a replay, and gives its leases back");
            self.give_back(&leased, mark).await?;
            return Ok(Vec::new());
        }
        let verified = fronts?.verify(&leased, mark, survey, budget);
        if !verified.contested.is_empty() {
            tracing::debug!("a claim gives way on a contested key");
        }
        self.give_back(&verified.contested, mark).await?;
        self.skip_list.add_contested(&verified.contested);
        lock(&self.scanner.sizer).learn_depth(&verified.runs, mark.span, survey.is_full);

        let mut events = events?;
        events.extend(self.events_of(conn, verified.runs.iter().flat_map(|run| &run[1..])).await?);
        Ok(Vec::from_iter(verified.runs.into_iter().map(|run| self.lend(run, &mut events, claim))))
    }

    /// A replay closes the gate, and then looks for leases. A claim writes its leases, and then looks at
    /// the gate. So one of the two sees the other, and no handler runs while its delivery is reset.
    /// `faults::replays::a_claim_whose_lease_lands_after_the_gate_runs_nothing` stages this.
    async fn has_met_a_replay(&self, before: &Subscription) -> Result<bool> {
        let all = self.consumer.bus.subscriptions().await?;
        let now = all.iter().find(|it| it.id == before.id);
        Ok(now.is_some_and(|now| now.gate.is_some() || now.generation != before.generation))
    }

    async fn events_of(
        &self,
        conn: &mut Conn<'_, S>,
        rows: impl Iterator<Item = &Row>,
    ) -> Result<Events> {
        let ids = Vec::from_iter(rows.map(|row| row.event_id.as_str()));
        if ids.is_empty() {
            return Ok(Events::new());
        }
        let events = self.consumer.load(conn, &ids).await?;
        Ok(events.into_iter().map(|event| (event.id.clone(), Arc::new(event))).collect())
    }

    fn lend(
        &self,
        rows: Vec<Row>,
        events: &mut Events,
        claim: &ClaimPlan<'_>,
    ) -> Leased<DeliverySource<S>> {
        let ClaimPlan { subscription, entrants, mark, .. } = *claim;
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
                items: Vec::from_iter(rows.into_iter().map(|row| Item {
                    event: events.remove(&row.event_id),
                    row,
                    generation: subscription.generation,
                    terms: LimitTerms::of(subscription),
                })),
            },
        }
    }

    async fn give_back(&self, heads: &[&Row], mark: LeaseMark) -> Result<()> {
        let leases = Vec::from_iter(heads.iter().map(|head| RunLease::of(head, mark)));
        leases::give_back(&self.consumer.bus, &leases).await
    }
}
