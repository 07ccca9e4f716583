//! Claiming a batch of runs: size, survey, admit, lease, verify, load.
//!
//! The steps use causally consistent sessions, so each sees the writes before it on any shard.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use uuid::Uuid;

use super::agenda::{Agenda, Look};
use super::consumer::Consumer;
use super::leases::{self, RunLease};
use super::park::Parker;
use super::size::{Size, Sizer, run_length};
use super::skip::SkipList;
use super::survey::{Survey, Takeable};
use super::verify::Fronts;
use super::walk::Walk;
use super::{DeliverySource, Item, Run};
use crate::Result;
use crate::common::session::{Conn, Session};
use crate::common::task::lock;
use crate::store::{LeaseMark, Row, StoredEvent, Subscription};
use crate::worker::{Admission, Admitted, Budget, Claimed, Control, Lease, Leased, Suspicion};

/// The hints for other keys may lag behind those of a deep one, so the walk is repeated this often.
const WALK_INTERVAL: Duration = Duration::from_millis(250);

/// By their ids.
type Events = HashMap<String, Arc<StoredEvent>>;

pub(super) struct Claimer<S> {
    consumer: Arc<Consumer<S>>,
    worker: Uuid,
    agenda: Agenda,
    sizer: Mutex<Sizer>,
    walk: Walk,
    skip_list: Arc<SkipList>,
    parker: Arc<Parker<S>>,
}

/// What one claim knows by the time that it writes.
struct ClaimPlan<'c> {
    subscription: &'c Subscription,
    survey: &'c Survey,
    admitted: &'c Admitted<&'c Row>,
    budget: Budget,
    mark: LeaseMark,
}

impl<S: Send + 'static> Claimer<S> {
    pub fn new(consumer: &Arc<Consumer<S>>, worker: Uuid) -> Self {
        let skip_list = Arc::<SkipList>::default();
        let parker = Parker::new(consumer, &skip_list);
        Self {
            consumer: consumer.clone(),
            worker,
            agenda: Agenda::new(),
            sizer: Mutex::new(Sizer::new()),
            walk: Walk::default(),
            skip_list,
            parker,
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
        let look = self.agenda.begin(consumer, control.draining).await;
        if matches!(look, Look::Nowhere) {
            let again_in = Some(self.agenda.end(&look, None, poll));
            return Ok(Claimed { again_in, ..Claimed::nothing() });
        }
        let mut session = consumer.bus.lease_session().await?;
        let budget = admission.budget;
        let size = lock(&self.sizer).size(budget);
        let surveyed = self.survey(&mut session.conn()?, &look, &admission, &size).await?;
        let Some((subscription, survey)) = surveyed else { return Ok(Claimed::nothing()) };

        let admitted = admission.admit(survey.candidates(), size.runs);
        let backlog = !survey.saw_all || admitted.left_some;
        let mark = LeaseMark {
            token: Uuid::new_v4(),
            since: survey.now,
            until: consumer.now() + consumer.settings.timing.lease,
            worker: self.worker,
            span: run_length(&admitted.items, !backlog, budget),
            session: settler_session,
        };
        let claim = ClaimPlan {
            subscription: &subscription,
            survey: &survey,
            admitted: &admitted,
            budget,
            mark,
        };
        let runs = match self.lease_verify_load(&mut session, &claim).await {
            Ok(runs) => runs,
            Err(error) => {
                // The lease may have landed all the same. If this fails too, it expires.
                let _ = self.give_back(&admitted.items, mark).await;
                if error.waited_too_long() {
                    self.skip_list.add_locked(&consumer.bus, &admitted.items).await?;
                }
                return Err(error);
            }
        };

        let clog_wait = match look {
            Look::Scan => self.learn_from_scan(&survey, admitted.left_some, control),
            _ => None,
        };
        let wait = [clog_wait, survey.next_due_in()].into_iter().flatten().min();
        let next = self.agenda.end(&look, if backlog { Some(Duration::ZERO) } else { wait }, poll);
        Ok(Claimed { runs, backlog, again_in: if backlog { wait } else { Some(next) } })
    }

    /// Gives nothing if the subscriber may take nothing.
    async fn survey(
        &self,
        conn: &mut Conn<'_, S>,
        look: &Look,
        admission: &Admission,
        size: &Size,
    ) -> Result<Option<(Subscription, Survey)>> {
        let consumer = &*self.consumer;
        let read_hinted = async {
            let Look::At(hints) = look else { return Ok(None) };
            Survey::of_hints(consumer, conn, hints).await.map(Some)
        };
        let (subscription, hinted) =
            tokio::join!(consumer.bus.subscription(consumer.id()), read_hinted);
        let subscription = subscription?;
        let types = subscription.open_among(&consumer.types);
        if types.is_empty() {
            return Ok(None);
        }
        let takeable = Takeable { types, skipped: self.skip_list.refresh(consumer, conn).await? };
        if let Some(mut survey) = hinted? {
            survey.takeable = takeable;
            return Ok(Some((subscription, survey)));
        }
        let mut survey =
            Survey::scan(consumer, conn, takeable, admission.takes_suspects(), size.scan).await?;
        self.walk
            .widen(consumer, conn, &mut survey, size.runs.min(consumer.policy.concurrency))
            .await?;
        Ok(Some((subscription, survey)))
    }

    /// While followers fill the scan, says when to scan again.
    fn learn_from_scan(
        &self,
        survey: &Survey,
        budget_was_filled: bool,
        control: &Arc<Control>,
    ) -> Option<Duration> {
        self.consumer.lookouts.ready.note(self.consumer.id(), survey.is_empty());
        let blocked = survey.blocked();
        let was_walked = survey.is_full && survey.saw_all;
        let to_pass_over = if was_walked { 0 } else { blocked.passed_over };
        let passed_over = std::mem::replace(&mut lock(&self.sizer).passed_over, to_pass_over);
        // The next scan will read further than this one did.
        let sees_more = survey.is_full && to_pass_over > passed_over;
        match self.parker.observe(survey, &blocked, budget_was_filled, control) {
            Some(_) if sees_more => Some(Duration::ZERO),
            clog_wait => clog_wait.or(was_walked.then_some(WALK_INTERVAL)),
        }
    }

    async fn lease_verify_load(
        &self,
        session: &mut Session<S>,
        claim: &ClaimPlan<'_>,
    ) -> Result<Vec<Leased<DeliverySource<S>>>> {
        let ClaimPlan { subscription, survey, admitted, budget, mark } = *claim;
        let bus = &self.consumer.bus;
        let leased = leases::take(bus, session, &admitted.items, mark).await?;
        if leased.is_empty() {
            lock(&self.sizer).learn_depth(&[], mark.span, survey.is_full);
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
            self.give_back(&leased, mark).await?;
            return Ok(Vec::new());
        }
        let verified = fronts?.verify(&leased, mark, survey, budget);
        self.give_back(&verified.contested, mark).await?;
        self.skip_list.add_contested(&verified.contested);
        lock(&self.sizer).learn_depth(&verified.runs, mark.span, survey.is_full);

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
        let events = self.consumer.bus.store().contents(conn, &ids).await?;
        Ok(events.into_iter().map(|event| (event.id.clone(), Arc::new(event))).collect())
    }

    fn lend(
        &self,
        rows: Vec<Row>,
        events: &mut Events,
        claim: &ClaimPlan<'_>,
    ) -> Leased<DeliverySource<S>> {
        let ClaimPlan { subscription, admitted, mark, .. } = *claim;
        let head = &rows[0];
        Leased {
            lease: Lease::new(RunLease::of(head, mark), mark.until, &self.consumer.settings),
            alone: head.suspicion() == Suspicion::Strong,
            items: rows.len(),
            bytes: rows.iter().map(|row| row.bytes).sum(),
            run: Run {
                permit: admitted.permit.clone().filter(|_| head.suspect),
                items: Vec::from_iter(rows.into_iter().map(|row| Item {
                    event: events.remove(&row.event_id),
                    row,
                    generation: subscription.generation,
                })),
            },
        }
    }

    async fn give_back(&self, heads: &[&Row], mark: LeaseMark) -> Result<()> {
        let leases = Vec::from_iter(heads.iter().map(|head| RunLease::of(head, mark)));
        leases::give_back(&self.consumer.bus, &leases).await
    }
}
