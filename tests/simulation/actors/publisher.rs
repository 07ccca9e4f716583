//! A service that publishes, sets timers and schedules and enqueues mail in its transactions, and one that uses the intake.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use mongodb::bson::doc;
use relaybus::testing::MemorySession;
use relaybus::{CancelOutcome, Draft, Error, Missed, Schedule};
use tokio::time::{sleep, timeout};

use super::Program;
use crate::app::{self, Body, MISSPELT, TIMER_NAMES, Tx, Typed};
use crate::chance::{chance, millis, one_of, spread, weighted};
use crate::history::{Deed, Fact, Millis, millis_of};

/// Publishers wait while more deliveries are unfinished, since each read of the memory store looks at all of those.
const MOST_BACKLOG: u64 = 800;
/// More would make a run little else than ticks.
const MOST_SCHEDULES: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Business {
    Publish,
    PublishAndRollBack,
    /// Under ids of its own, and once more.
    PublishTwice,
    PublishDelayed,
    /// In a session of its own, with a timeout whose error it ignores.
    PublishCarelessly,
    CancelDelayed,
    SetTimer,
    CancelTimer,
    /// Sets or removes the schedule of a key.
    Schedule,
    Mail,
    Intake,
}

impl Business {
    pub const ALL: &[(u32, Self)] = &[
        (1, Self::PublishAndRollBack),
        (1, Self::PublishTwice),
        (2, Self::PublishDelayed),
        (2, Self::PublishCarelessly),
        (2, Self::CancelDelayed),
        (3, Self::SetTimer),
        (2, Self::CancelTimer),
        (1, Self::Schedule),
        (4, Self::Mail),
        (3, Self::Intake),
    ];
}

/// An event that has been made up.
#[derive(Clone)]
struct Plan {
    body: Body,
    key: Option<String>,
    tenant: Option<String>,
}

/// Goes on until the faults stop.
pub async fn publish(program: Program) -> relaybus::Result<bool> {
    let world = &program.world;
    let mut delayed = Vec::new();
    program.node.is_publishing.store(true, Relaxed);
    while !world.is_calm() && world.published.load(Relaxed) < world.mix.events {
        if world.backlog.load(Relaxed) > MOST_BACKLOG {
            sleep(Duration::from_millis(100)).await;
            continue;
        }
        let business = weighted(&world.mix.business);
        let plans = program.plan(business);
        match business {
            Business::PublishCarelessly => program.publish_carelessly(&plans).await,
            Business::Intake => program.insert(&plans).await,
            Business::PublishTwice => {
                program.transact(business, &plans, None).await;
                program.transact(business, &plans, None).await;
            }
            _ => {
                let cancelled = delayed.pop_if(|_| business == Business::CancelDelayed);
                delayed.extend(program.transact(business, &plans, cancelled).await);
            }
        }
        sleep(Duration::from_millis(fastrand::u64(..=world.mix.pause))).await;
    }
    program.node.is_publishing.store(false, Relaxed);
    Ok(true)
}

impl Program {
    fn plan(&self, business: Business) -> Vec<Plan> {
        let (world, mix) = (&self.world, &self.world.mix);
        let count = match business {
            Business::Publish if mix.is_bulk => fastrand::u64(1..=mix.burst),
            Business::Publish => spread(1..=mix.burst),
            Business::Intake => spread(1..=mix.burst.min(20)),
            _ => spread(1..=3),
        };
        world.published.fetch_add(count, Relaxed);
        let plan = |_| {
            let key = fastrand::u64(..mix.keys);
            let quirk =
                (!mix.quirks.is_empty() && chance(mix.quirk_share)).then(|| weighted(&mix.quirks));
            let owner = if mix.mixes_tenants { spread(0..=8) } else { key };
            Plan {
                body: Body { label: world.number(), quirk },
                key: (!chance(mix.unkeyed_share)).then(|| format!("k{key}")),
                tenant: owner.checked_rem(mix.tenants).map(|tenant| format!("t{tenant}")),
            }
        };
        (0..count).map(plan).collect()
    }

    /// Gives the id of a delayed event, if it has published one.
    async fn transact(
        &self,
        business: Business,
        plans: &[Plan],
        cancelled: Option<String>,
    ) -> Option<String> {
        let deed = self.world.intend(Deed::Business);
        let outcome = self.bus.transaction(async |tx| {
            let opened = self.world.now();
            self.database.put(tx.session(), &deed.to_string(), "").await?;
            let delayed =
                self.do_business(tx, business, plans, cancelled.as_deref(), opened).await?;
            let slow_share = if cancelled.is_some() { 0.3 } else { self.world.mix.slow_share };
            if !self.world.mix.is_gentle && chance(slow_share) {
                sleep(one_of(&[millis(50..=2000), millis(3000..=8000)])).await;
            }
            match business {
                Business::PublishAndRollBack => Err(Error::extension("shop", "out of stock")),
                _ => Ok(delayed),
            }
        });
        let outcome = outcome.await;
        if !matches!(outcome, Err(Error::CommitUnknown { .. })) {
            self.world.record(Fact::Told { deed, is_committed: outcome.is_ok() });
        }
        outcome.ok().flatten()
    }

    async fn do_business(
        &self,
        tx: &mut Tx,
        business: Business,
        plans: &[Plan],
        cancelled: Option<&str>,
        opened: Millis,
    ) -> relaybus::Result<Option<String>> {
        let (first, began) = (&plans[0], self.world.now());
        let timer = (first.key.clone().unwrap_or_else(|| "k0".into()), one_of(&TIMER_NAMES));
        let mut delayed = None;
        let deed = match (business, cancelled) {
            (_, Some(event)) => match tx.cancel(event).await? {
                CancelOutcome::Cancelled => Deed::Cancelled { event: event.into() },
                _ => return Ok(None),
            },
            (Business::SetTimer, _) => {
                let delay = millis(0..=4000);
                tx.set_timer(timer.1, delay, first.draft().key(&timer.0)).await?;
                Deed::SetTimer {
                    timer,
                    label: first.body.label,
                    due: began + millis_of(delay),
                    service: None,
                }
            }
            (Business::CancelTimer, _) => Deed::CancelledTimer {
                began: opened,
                outcome: tx.cancel_timer(timer.1, &timer.0).await?,
                timer,
            },
            (Business::Schedule, _) => self.schedule(tx, first).await?,
            (Business::Mail, _) => Deed::Mailed {
                job: self.outbox.as_ref().unwrap().enqueue(tx.session(), app::mail()).await?.id,
            },
            _ => {
                let draft = |plan: &Plan| match business {
                    Business::PublishTwice => plan.draft().id(format!("c{:06}", plan.body.label)),
                    Business::PublishDelayed => plan.draft().delay(millis(10..=3000)),
                    _ => plan.draft(),
                };
                let published = tx.publish_all(Vec::from_iter(plans.iter().map(draft))).await?;
                delayed = (business == Business::PublishDelayed).then(|| published[0].id.clone());
                let new = plans.iter().zip(published).filter(|(_, it)| !it.duplicate);
                Deed::Published {
                    labels: new.map(|(plan, _)| plan.body.label).collect(),
                    began,
                    is_certain: true,
                }
            }
        };
        self.world.witness(&self.database, tx.session(), deed).await.map(|()| delayed)
    }

    async fn schedule(&self, tx: &mut Tx, plan: &Plan) -> relaybus::Result<Deed> {
        let label = plan.body.label;
        let name = format!("k{}", label % self.world.mix.keys.min(MOST_SCHEDULES));
        if chance(0.3) {
            tx.remove_schedule(&name).await?;
            return Ok(Deed::Scheduled { name, label: None });
        }
        let tick = Draft::from(Typed::<1>(Body { label, quirk: None })).key(&name);
        let tick = plan.tenant.iter().fold(tick, Draft::tenant);
        let schedule = Schedule::every(&name, self.world.mix.tick_interval, tick);
        tx.set_schedule(schedule.missed(Missed::None)).await?;
        Ok(Deed::Scheduled { name, label: Some(label) })
    }

    async fn publish_carelessly(&self, plans: &[Plan]) {
        let (labels, began) = (plans.iter().map(|it| it.body.label).collect(), self.world.now());
        let mut session = MemorySession::new();
        session.start_transaction();
        let deed = Deed::Published { labels, began, is_certain: false };
        if self.world.witness(&self.database, &mut session, deed).await.is_ok() {
            let mut joined = self.bus.join(&mut session);
            let drafts = Vec::from_iter(plans.iter().map(Plan::draft));
            let _ =
                timeout(millis(1..=6 * self.world.mix.latency), joined.publish_all(drafts)).await;
            self.commit(session);
        }
    }

    /// As a program in another language does.
    async fn insert(&self, plans: &[Plan]) {
        let (mut session, began) = (MemorySession::new(), self.world.now());
        session.start_transaction();
        for Plan { body, key, tenant } in plans {
            let payload = doc! { "label": body.label as i64 };
            let mut document =
                doc! { "type": "note", "payload": payload, "key": key, "tenant": tenant };
            if chance(self.world.mix.malformed_share) {
                document.insert(MISSPELT, 1);
            }
            if self.database.insert_arrival(&mut session, document).await.is_err() {
                return;
            }
        }
        if self.world.witness(&self.database, &mut session, Deed::Arrived { began }).await.is_err()
        {
            return;
        }
        self.commit(session);
    }

    fn commit(&self, mut session: MemorySession) {
        let outcome = session.commit_transaction();
        self.world.note(|| format!("has committed its own session: {}", outcome.is_ok()));
    }
}

impl Plan {
    fn draft(&self) -> Draft {
        let is_memo = self.body.label.is_multiple_of(16);
        let mut draft =
            if is_memo { Draft::from(Typed::<2>(self.body)) } else { Typed::<0>(self.body).into() };
        draft = self.key.iter().fold(draft, Draft::key);
        self.tenant.iter().fold(draft, Draft::tenant)
    }
}
