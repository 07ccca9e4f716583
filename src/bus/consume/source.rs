//! Puts the parts of one subscriber together, as a source for the lease loop.

use std::sync::Arc;

use async_trait::async_trait;
use uuid::Uuid;

use super::claim::Claimer;
use super::consumer::Consumer;
use super::dead_letter::HookRunner;
use super::group::{self, Groups};
use super::grouping::Grouping;
use super::leases::{self, RunLease};
use super::named_session::NextSession;
use super::plain;
use super::recover::Recovery;
use super::run::Run;
use super::settle::Settler;
use super::shared::SharedCalls;
use crate::bus::subscriber::{HandlerTable, Handlers, PlainFn};
use crate::common::clock::Timestamp;
use crate::common::session::Session;
use crate::worker::{
    Admission, Claimed, Control, Headroom, Leased, Slot, Source, SourceSettings, Timing, WorkerPart,
};
use crate::{AnySubscriber, RelayBus, Result};

pub(in crate::bus) struct DeliverySource<S: Send + 'static> {
    consumer: Arc<Consumer<S>>,
    shared: Arc<SharedCalls<S>>,
    kind: SubscriberKind<S>,
    claimer: Claimer<S>,
    settler: Settler<S>,
    recovery: Recovery<S>,
}

enum SubscriberKind<S: Send + 'static> {
    Plain(HandlerTable<PlainFn>),
    Transactional(Box<Groups<S>>),
}

impl<S: Send + 'static> DeliverySource<S> {
    pub async fn new(
        bus: &RelayBus<S>,
        subscriber: AnySubscriber<S>,
        timing: Timing,
        worker: Uuid,
        shared: &Arc<SharedCalls<S>>,
    ) -> Result<Self> {
        let (consumer, handlers) = Consumer::of(bus, subscriber, timing);
        let kind = match handlers {
            Handlers::Plain(handlers) => SubscriberKind::Plain(handlers),
            Handlers::Transactional(handlers) => {
                let next_session = NextSession::new(bus).await?;
                let groups = Groups { handlers, grouping: Grouping::new(), next_session };
                SubscriberKind::Transactional(Box::new(groups))
            }
        };
        Ok(Self {
            shared: shared.clone(),
            kind,
            claimer: Claimer::new(&consumer, shared, worker),
            settler: Settler::new(&consumer).await?,
            recovery: Recovery::new(&consumer, &shared.poller),
            consumer,
        })
    }

    /// The part that calls the subscriber's hook for dead letters, if it has one.
    pub fn hook_runner(&self) -> Option<Arc<dyn WorkerPart>> {
        let hook = self.consumer.dead_letter_hook.clone()?;
        Some(Arc::new(HookRunner { consumer: self.consumer.clone(), hook }))
    }
}

#[async_trait]
impl<S: Send + 'static> Source for DeliverySource<S> {
    type Run = Run;

    fn settings(&self) -> &SourceSettings {
        &self.consumer.settings
    }

    fn headroom(&self) -> Option<&Arc<Headroom>> {
        self.consumer.bus.0.headroom.as_ref()
    }

    async fn claim(&self, admission: Admission, control: &Arc<Control>) -> Result<Claimed<Run>> {
        // New leases name the session that will probably complete them. A plain subscriber's leases
        // are completed either in the write that all subscribers share, or in one of its own.
        let session_for = |are_shared| match &self.kind {
            SubscriberKind::Transactional(groups) => groups.next_session.id(),
            SubscriberKind::Plain(_) if are_shared => self.shared.completer.session_id(),
            SubscriberKind::Plain(_) => self.settler.session_id(),
        };
        self.claimer.claim(admission, &session_for, control).await
    }

    async fn renew(&self, leases: &[RunLease], until: Timestamp) -> Result<Vec<Option<bool>>> {
        let bus = &self.consumer.bus;
        let mut session = Session::open(&bus.backend().renewals).await?;
        let held = leases::extend(bus, &mut session.conn()?, leases, until, None).await?;
        Ok(held.into_iter().map(Some).collect())
    }

    async fn run(self: Arc<Self>, slice: Vec<Leased<Run>>, slot: Slot) {
        let Self { consumer, settler, shared, .. } = &*self;
        let has_suspects = slice.iter().any(|leased| leased.run.permit.is_some());
        match &self.kind {
            SubscriberKind::Plain(handlers) => {
                plain::run(consumer, handlers, settler, &shared.completer, slice, slot).await;
            }
            SubscriberKind::Transactional(groups) => {
                group::run(consumer, groups, settler, slice, slot).await;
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
