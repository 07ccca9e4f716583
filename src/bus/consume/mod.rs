//! One subscriber's deliveries, as a source for the lease loop. See `docs/architecture.md` for an
//! overview.
//!
//! Only the *head* of a key, its unfinished delivery with the lowest sequence, is ever leased. That
//! lease covers the due *followers* read under it, and together they are a *run*. An unkeyed
//! delivery is a run of one.
//!
//! | Part | Does | Keeps |
//! |---|---|---|
//! | [`Claimer`] | Leases runs | When to scan |
//! | [`scan::Scanner`] | Finds what is due | How deep to claim, and whose turn it is |
//! | [`admit`] | Applies turns, pauses and rate limits | Which tenants are [blocked](blocked_tenants) |
//! | [`plain`], [`group`] | Call the handlers | Nothing |
//! | [`Grouping`] | Sizes groups, and makes them take turns | How often they fail and conflict |
//! | [`Settler`] | Stores their outcomes | The session that leases name |
//! | [`park::Parker`] | Moves blocked followers out of the claim's way | How long they have clogged it |
//! | [`SharedCalls`] | Polls, claims and completes for all of a worker's subscribers that keep up | The session that their leases name |
//! | [`HookRunner`] | Calls the hook for each dead letter, until that commits | Nothing |
//! | [`Recovery`] | Takes back expired leases, and sweeps the parked lane | The sweep's place |

mod admit;
mod batch;
mod bisection;
mod blocked_tenants;
mod claim;
mod commit;
mod complete;
mod consumer;
mod dead_letter;
mod group;
mod grouping;
mod leases;
mod named_session;
mod park;
mod plain;
mod poll;
mod recover;
mod scan;
mod settle;
mod shared;
mod size;
mod skip;
mod survey;
mod sweep;
mod take;
mod turns;
mod verify;
mod walk;

use std::sync::Arc;

use async_trait::async_trait;
use uuid::Uuid;

use self::blocked_tenants::LimitTerms;
use self::claim::Claimer;
use self::consumer::Consumer;
use self::dead_letter::HookRunner;
use self::grouping::Grouping;
use self::leases::RunLease;
use self::recover::Recovery;
use self::settle::Settler;
pub(super) use self::shared::SharedCalls;
use super::subscriber::Handlers;
use super::{AnySubscriber, RelayBus};
use crate::Result;
use crate::common::clock::Timestamp;
use crate::common::session::Session;
use crate::store::{Row, StoredEvent};
use crate::worker::{
    Admission, Claimed, Control, Headroom, Leased, Permit, Slot, Source, SourceSettings, Timing,
    WorkerPart,
};

/// The most rows that recovery, the sweep or parking deals with in one step.
const PAGE_ROWS: usize = 512;

pub(crate) struct DeliverySource<S: Send + 'static> {
    consumer: Arc<Consumer<S>>,
    handlers: Handlers<S>,
    claimer: Claimer<S>,
    settler: Settler<S>,
    recovery: Recovery<S>,
    grouping: Grouping,
}

pub(crate) struct Run {
    items: Vec<Item>,
    /// Whether the run was found through hints instead of a scan, which means that its subscriber
    /// is keeping up.
    was_hinted: bool,
    /// The probation permit, which is held until the run's suspects have been settled.
    permit: Option<Permit>,
}

/// A delivery and its event, unless somebody deleted that.
struct Item {
    row: Row,
    event: Option<Arc<StoredEvent>>,
    /// The subscription's generation and limit terms at the time of the claim.
    generation: u32,
    terms: LimitTerms,
}

impl Item {
    fn has_type_of(&self, other: &Self) -> bool {
        self.row.subscribed_as() == other.row.subscribed_as()
    }
}

impl<S: Send + 'static> DeliverySource<S> {
    pub(super) async fn new(
        bus: &RelayBus<S>,
        subscriber: AnySubscriber<S>,
        timing: Timing,
        worker: Uuid,
        shared: &Arc<SharedCalls<S>>,
    ) -> Result<Self> {
        let (consumer, handlers) = Consumer::of(bus, subscriber, timing, shared);
        let is_transactional = matches!(handlers, Handlers::Transactional(_));
        Ok(Self {
            handlers,
            claimer: Claimer::new(&consumer, worker),
            settler: Settler::new(&consumer, is_transactional).await?,
            recovery: Recovery::new(&consumer),
            grouping: Grouping::new(),
            consumer,
        })
    }

    /// The part that calls the subscriber's hook for dead letters, if it has one.
    pub(super) fn hook_runner(&self) -> Option<Arc<dyn WorkerPart>> {
        let hook = self.consumer.dead_letter_hook.clone()?;
        Some(Arc::new(HookRunner { consumer: self.consumer.clone(), hook }))
    }
}

#[async_trait]
impl<S: Send + 'static> Source for DeliverySource<S> {
    type LeaseId = RunLease;
    type Run = Run;

    fn settings(&self) -> &SourceSettings {
        &self.consumer.settings
    }

    fn headroom(&self) -> Option<&Arc<Headroom>> {
        self.consumer.bus.0.headroom.as_ref()
    }

    async fn claim(&self, admission: Admission, control: &Arc<Control>) -> Result<Claimed<Self>> {
        self.claimer.claim(admission, &self.settler, control).await
    }

    async fn renew(&self, leases: &[RunLease], until: Timestamp) -> Result<Vec<Option<bool>>> {
        let bus = &self.consumer.bus;
        let mut session = Session::open(&bus.backend().renewals).await?;
        let held = leases::extend(bus, &mut session.conn()?, leases, until, None).await?;
        Ok(held.into_iter().map(Some).collect())
    }

    async fn run(self: Arc<Self>, slice: Vec<Leased<Self>>, slot: Slot) {
        let Self { consumer, settler, .. } = &*self;
        let has_suspects = slice.iter().any(|leased| leased.run.permit.is_some());
        match &self.handlers {
            Handlers::Plain(handlers) => plain::run(consumer, handlers, settler, slice, slot).await,
            Handlers::Transactional(handlers) => {
                group::run(consumer, handlers, settler, &self.grouping, slice, slot).await
            }
        }
        // Claims may have skipped other suspects while this slice held the permit.
        if has_suspects {
            consumer.signals.ask_for_scan();
        }
    }

    async fn give_back(&self, leases: &[RunLease]) -> Result<()> {
        leases::give_back(&self.consumer.bus, leases).await
    }

    async fn recover(&self, control: &Control) -> Result<bool> {
        self.recovery.run(control).await
    }
}
