//! One subscriber's deliveries, as a source for the lease loop.
//!
//! Only the head of a key, its unfinished delivery with the lowest sequence, is ever leased. That
//! lease covers the due followers read under it, and together they are a *run*. An unkeyed
//! delivery is a run of one. Each step has a file: [`claim`], then [`plain`] or [`group`], then
//! [`settle`], with [`park`], [`sweep`] and [`recover`] off to the side.

mod batch;
mod claim;
mod group;
mod lease;
mod obstacles;
mod outcome;
mod park;
mod plain;
mod recover;
mod settle;
mod survey;
mod sweep;

use std::collections::HashSet;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use uuid::Uuid;

use self::obstacles::Obstacles;
use self::park::Parking;
use self::settle::Settler;
use self::sweep::Sweep;
use super::subscriber::{Handlers, Policy};
use super::{AnySubscriber, RelayBus};
use crate::Result;
use crate::clock::Timestamp;
use crate::session::{Conn, Session};
use crate::store::{Change, Effect, Guard, LeaseMark, Row, StoredEvent, Target};
use crate::worker::{
    Batcher, Budget, Claimed, Control, Headroom, Leased, Meter, Permit, Probation, Settings, Slot,
    Source, Timing,
};

pub(crate) struct Feed<S: Send + 'static> {
    bus: RelayBus<S>,
    policy: Policy,
    types: Vec<String>,
    handlers: Handlers<S>,
    timeout: Duration,
    settings: Settings,
    worker: Uuid,
    settler: Batcher<Settler<S>>,
    /// How many deliveries of each key the next claim hopes for.
    depth: AtomicUsize,
    parking: Mutex<Parking>,
    obstacles: Mutex<Obstacles>,
    sweep: Arc<Sweep>,
}

/// Where a run's lease is.
#[derive(Clone, Debug)]
pub(crate) struct Hold {
    pub target: Target,
    pub mark: LeaseMark,
}

pub(crate) struct Run {
    pub items: Vec<Item>,
    /// Kept until its suspects have been settled.
    _permit: Option<Permit>,
}

/// A delivery and its event, unless somebody deleted that.
pub(crate) struct Item {
    pub row: Row,
    event: Option<Arc<StoredEvent>>,
    /// The subscriber's, when it was claimed.
    generation: u32,
}

impl<S: Send + 'static> Feed<S> {
    pub(super) async fn new(
        bus: &RelayBus<S>,
        subscriber: AnySubscriber<S>,
        timing: Timing,
        worker: Uuid,
    ) -> Result<Self> {
        let timeout = subscriber.timeout(timing);
        let slice = subscriber.slice_items();
        let AnySubscriber { policy, types, handlers, .. } = subscriber;
        let settings = Settings {
            name: policy.id.to_string(),
            meter: Meter::new("subscriber", &policy.id),
            concurrency: policy.concurrency,
            slice,
            prefetch: true,
            timing,
            clock: bus.backend().clock.clone(),
            wake: bus.0.wakes.of(&policy.id),
        };
        let sweep = Arc::<Sweep>::default();
        let settler = Settler::new(bus, &settings, sweep.clone()).await?;
        Ok(Self {
            bus: bus.clone(),
            policy,
            types,
            handlers,
            timeout,
            settings,
            worker,
            settler: Batcher::new(settler),
            depth: AtomicUsize::new(1),
            parking: Mutex::default(),
            obstacles: Mutex::default(),
            sweep,
        })
    }

    fn id(&self) -> &str {
        &self.policy.id
    }

    /// Moves the end of live leases, and says of each whether it is still held.
    async fn extend(
        &self,
        conn: &mut Conn<'_, S>,
        holds: &[Hold],
        until: Timestamp,
        session: Option<Uuid>,
    ) -> Result<Vec<bool>> {
        let changes = Change::group(holds.iter().map(|hold| {
            let guard = Guard::LiveHolder(hold.mark.token);
            (hold.target.clone(), guard, Effect::Extend { until, session })
        }));
        if self.bus.store().apply(conn, &changes, self.settings.clock.now()).await? == holds.len() {
            return Ok(vec![true; holds.len()]);
        }
        let targets: Vec<_> = holds.iter().map(|hold| hold.target.clone()).collect();
        let rows = self.bus.store().rows(conn, &targets).await?;
        let extended: HashSet<_> = (rows.iter())
            .filter_map(|row| {
                Some((&row.target.id, row.running().filter(|l| l.until >= until)?.token))
            })
            .collect();
        Ok(holds
            .iter()
            .map(|hold| extended.contains(&(&hold.target.id, hold.mark.token)))
            .collect())
    }

    async fn release(&self, conn: &mut Conn<'_, S>, leases: Vec<(Target, Uuid)>) -> Result<()> {
        let singles =
            leases.into_iter().map(|(at, token)| (at, Guard::Holder(token), Effect::Release));
        let changes = Change::group(singles);
        self.bus.store().apply(conn, &changes, self.settings.clock.now()).await.map(drop)
    }
}

#[async_trait]
impl<S: Send + 'static> Source for Feed<S> {
    type Hold = Hold;
    type Run = Run;

    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn headroom(&self) -> Option<&Arc<Headroom>> {
        self.bus.0.headroom.as_ref()
    }

    async fn claim(self: Arc<Self>, budget: Budget, probation: Probation) -> Result<Claimed<Self>> {
        self.claim_runs(budget, probation).await
    }

    async fn renew(&self, holds: &[Hold], until: Timestamp) -> Result<Vec<Option<bool>>> {
        let mut session = Session::open(&self.bus.backend().renewals).await?;
        Ok(self
            .extend(&mut session.conn()?, holds, until, None)
            .await?
            .into_iter()
            .map(Some)
            .collect())
    }

    async fn run(self: Arc<Self>, slice: Vec<Leased<Self>>, slot: Slot) {
        match &self.handlers {
            Handlers::Plain(handlers) => self.run_plain(handlers, slice, slot).await,
            Handlers::Transactional(handlers) => self.run_grouped(handlers, slice, slot).await,
        }
    }

    async fn give_back(&self, holds: &[Hold]) -> Result<()> {
        let leases = holds.iter().map(|hold| (hold.target.clone(), hold.mark.token)).collect();
        self.release(&mut self.bus.session().await?.conn()?, leases).await
    }

    async fn recover(&self, control: &Control) -> Result<bool> {
        self.repair(control).await
    }
}
