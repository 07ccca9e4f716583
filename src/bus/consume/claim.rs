//! Claiming a batch of runs: size, survey, admit, lease, verify, load.
//!
//! The steps share one causally consistent session, so each sees the writes before it on any shard.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use uuid::Uuid;

use super::consumer::Consumer;
use super::leases::{self, RunLease};
use super::park::Parker;
use super::size::{Sizer, run_length};
use super::skip::SkipList;
use super::survey::{Survey, Takeable};
use super::verify::Fronts;
use super::{DeliverySource, Item, Run};
use crate::Result;
use crate::common::session::{Conn, Session};
use crate::common::task::lock;
use crate::store::{LeaseMark, Row, Subscription};
use crate::worker::{
    Admission, Admitted, Budget, Claimed, Control, Lease, Leased, Permit, Suspicion,
};

pub(super) struct Claimer<S> {
    consumer: Arc<Consumer<S>>,
    worker: Uuid,
    sizer: Mutex<Sizer>,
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
            sizer: Mutex::new(Sizer::new()),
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
        let subscription = consumer.bus.subscription(consumer.id()).await?;
        let types = subscription.open_among(&consumer.types);
        if types.is_empty() {
            return Ok(Claimed::nothing());
        }
        let mut session = consumer.bus.lease_session().await?;
        let conn = &mut session.conn()?;
        let budget = admission.budget;

        let size = lock(&self.sizer).size(budget);
        let takeable = Takeable { types, skipped: self.skip_list.refresh(consumer, conn).await? };
        let survey =
            Survey::read(consumer, conn, takeable, admission.takes_suspects(), size.scan).await?;
        let admitted = admission.admit(survey.candidates(), size.runs);
        let mark = LeaseMark {
            token: Uuid::new_v4(),
            since: survey.now,
            until: consumer.now() + consumer.settings.timing.lease,
            worker: self.worker,
            span: run_length(&admitted.items, budget),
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

        let blocked = survey.blocked();
        let passed_over =
            std::mem::replace(&mut lock(&self.sizer).passed_over, blocked.passed_over);
        let clog_wait = self.parker.observe(&survey, &blocked, admitted.left_some, control);
        // The next scan will read further than this one did.
        let sees_more = survey.is_full && blocked.passed_over > passed_over;
        let clog_wait = clog_wait.map(|wait| if sees_more { Default::default() } else { wait });
        let again_in = [clog_wait, survey.next_due_in].into_iter().flatten().min();
        Ok(Claimed { runs, backlog: survey.is_full || admitted.left_some, again_in })
    }

    async fn lease_verify_load(
        &self,
        session: &mut Session<S>,
        claim: &ClaimPlan<'_>,
    ) -> Result<Vec<Leased<DeliverySource<S>>>> {
        let ClaimPlan { subscription, survey, admitted, budget, mark } = *claim;
        let leased = leases::take(&self.consumer.bus, session, &admitted.items, mark).await?;
        if !leased.is_empty() && self.has_met_a_replay(subscription).await? {
            self.give_back(&leased, mark).await?;
            return Ok(Vec::new());
        }

        let conn = &mut session.conn()?;
        let fronts = Fronts::read(&self.consumer, conn, &leased, mark).await?;
        let verified = fronts.verify(&leased, mark, survey, budget);
        self.give_back(&verified.contested, mark).await?;
        self.skip_list.add_contested(&verified.contested);
        lock(&self.sizer).learn_depth(&verified.runs, mark.span, survey.is_full);

        self.load(conn, verified.runs, mark, admitted.permit.as_ref(), subscription.generation)
            .await
    }

    /// A replay closes the gate, and then looks for leases. A claim writes its leases, and then looks at
    /// the gate. So one of the two sees the other, and no handler runs while its delivery is reset.
    /// `faults::replays::a_claim_whose_lease_lands_after_the_gate_runs_nothing` stages this.
    async fn has_met_a_replay(&self, before: &Subscription) -> Result<bool> {
        let all = self.consumer.bus.subscriptions().await?;
        let now = all.iter().find(|it| it.id == before.id);
        Ok(now.is_some_and(|now| now.gate.is_some() || now.generation != before.generation))
    }

    /// Reads the runs' events.
    async fn load(
        &self,
        conn: &mut Conn<'_, S>,
        runs: Vec<Vec<Row>>,
        mark: LeaseMark,
        permit: Option<&Permit>,
        generation: u32,
    ) -> Result<Vec<Leased<DeliverySource<S>>>> {
        if runs.is_empty() {
            return Ok(Vec::new());
        }
        let ids: Vec<_> = runs.iter().flatten().map(|row| row.event_id.as_str()).collect();
        let events = self.consumer.bus.store().events(conn, &ids).await?;
        let mut events: HashMap<_, _> =
            events.into_iter().map(|event| (event.id.clone(), Arc::new(event))).collect();
        let leased = runs.into_iter().map(|rows| {
            let head = &rows[0];
            Leased {
                lease: Lease::new(RunLease::of(head, mark), mark.until, &self.consumer.settings),
                alone: head.suspicion() == Suspicion::Strong,
                items: rows.len(),
                bytes: rows.iter().map(|row| row.bytes).sum(),
                run: Run {
                    _permit: permit.filter(|_| head.suspect).cloned(),
                    items: Vec::from_iter(rows.into_iter().map(|row| Item {
                        event: events.remove(&row.event_id),
                        row,
                        generation,
                    })),
                },
            }
        });
        Ok(leased.collect())
    }

    async fn give_back(&self, heads: &[&Row], mark: LeaseMark) -> Result<()> {
        let leases = Vec::from_iter(heads.iter().map(|head| RunLease::of(head, mark)));
        leases::give_back(&self.consumer.bus, &leases).await
    }
}
