//! A subscriber as one worker runs it: what all the parts share, and what both kinds
//! of subscriber do before and after a handler's call.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{Notify, OnceCell};
use tracing::Span;

use super::bisection::{Bisection, Streaks};
use super::blocked_tenants::{BlockedTenants, LimitTerms};
use super::run::{Batch, Item};
use super::settlement::RunStop;
use super::skip::SkipList;
use crate::bus::lanes::Lanes;
use crate::bus::subscriber::{DeadLetterFn, Handlers, Policy};
use crate::bus::wakes::Signals;
use crate::common::clock::Timestamp;
use crate::common::handler::{EndedAttempt, OutageWait, RetryRequest};
use crate::common::lineage::LineageRegistry;
use crate::common::outcome::Outcome;
use crate::common::task::handling::Handling;
use crate::common::task::lock;
use crate::common::telemetry::spans::{self, ProcessSpan};
use crate::store::{DeadEnd, HandlerPause, Row, TenantPause};
use crate::worker::{Downstream, HandlerStopped, MAX_CRASHES, Meter, Slot, SourceSettings, Timing};
use crate::{
    AnySubscriber, CancellationToken, Context, Failure, HandlerError, HandlerResult, RelayBus,
};

/// How long a sealed event is put off when the worker lacks the key to open it.
const UNOPENED_WAIT: Duration = Duration::from_secs(1);

pub(super) struct Consumer<S: Send + 'static> {
    pub bus: RelayBus<S>,
    /// The bus without its session type, for contexts and handler calls.
    registry: Arc<dyn LineageRegistry>,
    pub lanes: Lanes<S>,
    pub signals: Arc<Signals>,
    pub skip_list: SkipList<S>,
    pub streaks: Streaks,
    pub blocked_tenants: Mutex<BlockedTenants>,
    /// The pause of the whole subscriber that a handler has asked for, until it is stored.
    pub unstored_pause: Mutex<Option<HandlerPause>>,
    pub policy: Policy,
    pub dead_letter_hook: Option<Arc<DeadLetterFn<S>>>,
    /// Notified when a dead letter has been stored.
    pub new_dead_letter: Notify,
    /// The names and patterns that this process has handlers for.
    pub types: Vec<String>,
    pub timeout: Duration,
    pub settings: SourceSettings,
}

impl<S: Send + 'static> Consumer<S> {
    pub fn of(
        bus: &RelayBus<S>,
        subscriber: AnySubscriber<S>,
        timing: Timing,
    ) -> (Arc<Self>, Handlers<S>) {
        let timeout = subscriber.handler_timeout(timing);
        let slice = subscriber.slice_items();
        let AnySubscriber { policy, types, handlers, dead_letter_hook, .. } = subscriber;
        let signals = bus.0.wakes.of(&policy.id);
        let settings = SourceSettings {
            name: policy.id.to_string(),
            meter: Meter::new("subscriber", &policy.id),
            downstream: Downstream::new(&policy.id, bus.backend().clock.clone()),
            concurrency: policy.concurrency,
            slice,
            prefetch: true,
            shares_slots: policy.is_fair,
            timing,
            clock: bus.backend().clock.clone(),
            wake: signals.wake.clone(),
        };
        let consumer = Self {
            bus: bus.clone(),
            registry: Arc::new(bus.clone()),
            lanes: Lanes::of(bus, &policy.id),
            signals,
            skip_list: SkipList::new(bus),
            streaks: Streaks::default(),
            blocked_tenants: Mutex::default(),
            unstored_pause: Mutex::default(),
            policy,
            dead_letter_hook,
            new_dead_letter: Notify::new(),
            types,
            timeout,
            settings,
        };
        (Arc::new(consumer), handlers)
    }

    pub fn id(&self) -> &str {
        &self.policy.id
    }

    pub fn now(&self) -> Timestamp {
        self.settings.clock.steady()
    }

    /// Whether a slice with this many `runs` goes on with `next`, or gives the rest back. A long
    /// slice also checks for a pause, a changed rate limit or a replay since its claim.
    pub async fn goes_on(&self, slot: &Slot, runs: usize, is_bisecting: bool, next: &Item) -> bool {
        if !(slot.may_start(is_bisecting) || runs == 1 && slot.may_linger()) {
            return false;
        }
        if self.is_paused(next) {
            return false;
        }
        if is_bisecting || !slot.is_long() {
            return true;
        }
        let subscriptions = match self.bus.cached_subscriptions() {
            Some(copy) => copy,
            None => self.bus.subscriptions().await.unwrap_or_default(),
        };
        let own = subscriptions.iter().find(|it| it.id == self.id());
        own.is_some_and(|it| {
            it.is_open_for(next.row.subscribed_as()) && LimitTerms::of(it) == next.terms
        })
    }

    /// Whether this worker knows that the item's tenant is paused.
    pub fn is_paused(&self, item: &Item) -> bool {
        let is_paused = |tenant| lock(&self.blocked_tenants).is_paused(tenant, self.now());
        item.row.tenant.as_deref().is_some_and(is_paused)
    }

    /// How many deliveries may share the call or the commit that begins with `next`.
    pub fn size_for(&self, next: &Item, bisection: &Bisection) -> usize {
        if self.streaks.is_failing(next.row.subscribed_as()) { 1 } else { bisection.size() }
    }

    /// Records that a batch handler has failed with this row as its only event. If the slice's
    /// other deliveries of that type should back off, returns the outcome for them.
    pub fn failed_alone(&self, row: &Row, bisection: &mut Bisection) -> Option<RunStop> {
        let due_at = self.streaks.extend(row.subscribed_as(), self.now());
        let has_sampled = bisection.failed_alone();
        let due_at = due_at.filter(|_| has_sampled)?;
        let why = "the handler fails for other events of this type";
        let reason = Failure::new("deferred", why, self.now());
        Some(self.stop_with(row, Outcome::Defer { due_at, reason, is_outage: false }))
    }

    /// The handler for a batch, and what to call it with.
    pub fn prepare<'h, H: ?Sized>(
        &self,
        batch: &Batch<'_, 'h, H>,
        cancellation: &CancellationToken,
    ) -> HandlerResult<(&'h H, Vec<Context>, Span)> {
        let context = |item| self.context(item, cancellation);
        let fatal = |code, why: &str| Err(HandlerError::fatal(why.to_owned()).code(code));
        for Item { row, event, .. } in batch.items() {
            let of_event = event.as_ref().and_then(|event| event.unreadable.as_ref());
            if let Some(problem) = row.unreadable.as_ref().or(of_event) {
                return fatal(Row::UNREADABLE, problem);
            }
            if event.as_ref().is_some_and(|event| event.is_erased()) {
                return fatal("erased", "its event has been erased; cancel it");
            }
            if event.as_ref().is_some_and(|event| event.sealed.is_some()) {
                return Err(unopened());
            }
            // Storage format 2 left a delivery with too many crashes pending if its subscriber had
            // a dead-letter hook.
            if row.crashes >= MAX_CRASHES {
                return fatal("crash", "its workers kept dying or freezing in it");
            }
        }
        let contexts: Option<Vec<_>> = batch.items().map(context).collect();
        let (Some(handler), Some(contexts)) = (batch.handler, contexts) else {
            return fatal("missing_event", "its event has been deleted");
        };
        let now = self.now();
        for item in batch.items() {
            self.settings.meter.instruments.record_lag(now.since(item.row.lags_since()));
        }
        let span = self.span_of(&contexts);
        Ok((handler, contexts, span))
    }

    pub fn context(&self, item: &Item, cancellation: &CancellationToken) -> Option<Context> {
        let attempt = item.row.attempts.saturating_add(1);
        let put_off = item.row.put_off.as_ref();
        Some(Context {
            event: item.event.clone()?,
            subscriber: self.policy.id.clone(),
            attempt,
            is_last_attempt: self.policy.retry.is_last(attempt),
            generation: item.generation,
            is_replayed: item.row.replayed.is_some(),
            waited: put_off.map_or(Duration::ZERO, |it| self.now().since(it.since)),
            cancellation: cancellation.clone(),
            #[cfg(feature = "mail")]
            registry: self.registry.clone(),
        })
    }

    /// The task-local state for one call of a handler.
    pub fn handling<H: ?Sized>(&self, batch: &Batch<'_, '_, H>) -> Handling {
        let events = || batch.items().filter_map(|item| item.event.as_ref());
        let of_timers = events().filter(|it| it.timer.is_some());
        Handling {
            subscriber: self.policy.id.clone(),
            events: events().map(|event| event.clone() as _).collect(),
            is_batch: batch.is_for_many,
            timer_events: of_timers.map(|it| it.id.clone()).collect(),
            tenant: batch.only_tenant().map(Into::into),
            is_muted: batch.is_muted(),
            registry: self.registry.clone(),
            lineage: OnceCell::new(),
        }
    }

    /// Ends the event type's failure streak if a batch handler has succeeded.
    pub fn note_call<H: ?Sized>(
        &self,
        batch: &Batch<'_, '_, H>,
        returned: &Result<HandlerResult, HandlerStopped>,
    ) {
        if let (true, Ok(Ok(())), Some(first)) = (batch.is_for_many, returned, batch.items().next())
        {
            self.streaks.end(first.row.subscribed_as());
        }
    }

    fn span_of(&self, contexts: &[Context]) -> Span {
        let first = &contexts[0];
        let count = contexts.len();
        let process = ProcessSpan {
            destination: first.event_type(),
            subscriber: Some(self.id()),
            id: (count == 1).then(|| first.event_id()),
            count,
            attempt: first.attempt,
        };
        let span = process.span();
        for cx in contexts {
            spans::link(&span, cx.trace());
        }
        span
    }

    /// What becomes of a delivery whose handler did not finish.
    pub fn outcome_of(&self, item: &Item, error: &HandlerError) -> RunStop {
        let row = &item.row;
        let attempt = EndedAttempt {
            part: self.id(),
            event_type: Some(&row.event_type),
            number: row.attempts.saturating_add(1),
            now: self.now(),
        };
        let outcome = error.verdict(&self.policy.retry, attempt);
        match outcome {
            Outcome::Defer { due_at, .. } => self.note_pause(row, error, due_at),
            Outcome::Dead(_) => self.announce_dead(row),
            _ => {}
        }
        self.stop_with(row, outcome)
    }

    fn stop_with(&self, row: &Row, outcome: Outcome) -> RunStop {
        let (first_due_at, dead_end) = (row.first_due_at(), self.dead_end(row));
        RunStop { target: row.target.clone(), outcome, first_due_at, dead_end }
    }

    /// Keeps any pause that the handler has asked for, which the next settlement stores.
    fn note_pause(&self, row: &Row, error: &HandlerError, due_at: Timestamp) {
        let at = self.now();
        match (error.next, &row.tenant) {
            (RetryRequest::PauseTenant(_), Some(tenant)) => {
                lock(&self.blocked_tenants).pause(tenant, TenantPause { at, until: due_at });
            }
            (RetryRequest::Unavailable(OutageWait::Paused(span)), _) => {
                let until = span.map_or(Timestamp::NEVER, |span| at + span);
                let mut unstored = lock(&self.unstored_pause);
                if unstored.as_ref().is_none_or(|longest| longest.until < until) {
                    *unstored = Some(HandlerPause { at, until, reason: error.summary() });
                }
            }
            _ => {}
        }
    }

    pub fn announce_dead(&self, row: &Row) {
        let Row { subscriber: part, event_id, event_type, .. } = row;
        if self.lasting_dead_end(row) == DeadEnd::HoldsKey {
            tracing::error!(
                part,
                event_id,
                event_type,
                "a dead letter holds its key, whose later events wait; requeue or bury it"
            );
        } else {
            tracing::warn!(part, event_id, event_type, "a dead letter waits for an operator");
        }
    }

    /// What a new dead letter does with its key.
    pub fn dead_end(&self, row: &Row) -> DeadEnd {
        if self.dead_letter_hook.is_some() {
            DeadEnd::AwaitsHook
        } else {
            self.lasting_dead_end(row)
        }
    }

    /// What a dead letter does with its key once any hook has committed.
    pub fn lasting_dead_end(&self, row: &Row) -> DeadEnd {
        match self.policy.hold_key_when_dead && row.route().is_keyed() {
            true => DeadEnd::HoldsKey,
            false => DeadEnd::ReleasesKey,
        }
    }
}

/// The error for a sealed event that this worker cannot open, although another may. It costs no
/// attempt.
pub(super) fn unopened() -> HandlerError {
    let why = "it is sealed, and this worker's codec does not open it; give every worker the key";
    let mut error = HandlerError::retry(why).code("sealed");
    error.next = RetryRequest::Defer(UNOPENED_WAIT);
    error
}
