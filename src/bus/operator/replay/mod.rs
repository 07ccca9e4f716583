//! Gives a subscriber the retained events that it never got, or all of them again.
//!
//! 1. The plan goes into the subscription, which closes the **gate**. Deliveries keep collecting,
//!    none is claimed, and purges stop.
//! 2. The replay [waits](quiet) until no worker holds a delivery, and no publish that began
//!    before the subscriber registered can still commit.
//! 3. It goes through the events [page by page](pages), and then opens the gate.
//!
//! The replay's whole state is stored, so any process can resume it after another has died.

mod history;
mod pages;
mod quiet;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::future::BoxFuture;
use mongodb::ClientSession;
use uuid::Uuid;

use self::pages::{Pager, overtaken, refusal};
use super::{OnProgress, Operator, Retained};
use crate::common::clock::Timestamp;
use crate::store::{Amendment, ReplayGate, ReplayPlan, Subscription};
use crate::{Error, Result};

/// A replay that runs when it is awaited. See [`Operator::replay`].
#[must_use = "a replay runs only when it is awaited"]
pub struct Replay<'o, S = ClientSession> {
    operator: &'o Operator<S>,
    subscriber: String,
    since: Option<Timestamp>,
    rerun: bool,
    effects: bool,
    is_resuming: bool,
    on_progress: OnProgress<'o, ReplayProgress>,
}

/// How far a replay has come, over all the calls that have worked on it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReplayProgress {
    /// How far back events are retained.
    pub retained: Retained,
    /// The subscriber's [generation](crate::Context::generation).
    pub generation: u32,
    /// The deliveries that it has written, for events that had none.
    pub added: u64,
    /// The completed deliveries that it has made pending again.
    pub reset: u64,
    /// The [erased](Operator::erase_key) events that it has passed over.
    pub erased: u64,
    /// The time of the last event that it has dealt with.
    pub reached: Option<SystemTime>,
}

impl<S: Send + 'static> Operator<S> {
    /// Gives a subscriber the retained events of its types that it has no delivery of, in key order.
    /// It returns once they are written; workers then run them.
    ///
    /// The subscriber is stopped meanwhile, and **stays stopped if the replay is interrupted**.
    /// Then call [`resume_replay`](Self::resume_replay). Unless the subscriber registered
    /// [with history](crate::Subscriber::with_history), it may already have handled events that are
    /// later than the replayed ones.
    pub fn replay(&self, subscriber: impl Into<String>) -> Replay<'_, S> {
        Replay {
            operator: self,
            subscriber: subscriber.into(),
            since: None,
            rerun: false,
            effects: false,
            is_resuming: false,
            on_progress: Box::new(|_| ()),
        }
    }

    /// Finishes a replay that was interrupted, with the options that it began with. If the replay
    /// had in fact ended, this does nothing, whereas starting a new rerun would run everything once
    /// more.
    pub fn resume_replay(&self, subscriber: impl Into<String>) -> Replay<'_, S> {
        Replay { is_resuming: true, ..self.replay(subscriber) }
    }
}

impl<'o, S: Send + 'static> Replay<'o, S> {
    /// Leaves out the events before this time. By default, all count.
    ///
    /// A rerun, and the first replay of a subscriber
    /// [with history](crate::Subscriber::with_history), are meant to rebuild state from the whole
    /// history. Once events have been purged, both are refused unless you call this method, since
    /// their result would be silently wrong.
    pub fn since(self, time: SystemTime) -> Self {
        Self { since: Some(time.into()), ..self }
    }

    /// Also runs completed deliveries again, in a new [generation](crate::Context::generation).
    /// Dead letters and cancelled deliveries stay as they are.
    pub fn rerun(self) -> Self {
        Self { rerun: true, ..self }
    }

    /// Lets the replayed handlers publish, cancel and enqueue mail. By default those calls do nothing
    /// on a handler's own task. A task that it spawns must ask [`is_replayed`](crate::Context::is_replayed).
    /// A relay posts with or without this.
    pub fn with_effects(self) -> Self {
        Self { effects: true, ..self }
    }

    /// Calls `hook` before anything is changed, and then after each page.
    pub fn on_progress(self, hook: impl FnMut(&ReplayProgress) + Send + 'o) -> Self {
        Self { on_progress: Box::new(hook), ..self }
    }

    /// Refuses a replay that is meant to rebuild from the whole history if some events of the
    /// subscriber's types have been purged, unless the caller has named a start with `since`.
    pub(crate) async fn check_history(&mut self) -> Result<()> {
        let Subscription { gate, types, .. } = self.operator.subscription(&self.subscriber).await?;
        let is_rebuilding = match gate {
            Some(ReplayGate { plan: Some(_), .. }) => false,
            Some(ReplayGate { plan: None, .. }) => true,
            None => self.rerun,
        };
        if !is_rebuilding || self.is_resuming || self.since.is_some() {
            return Ok(());
        }
        let Some(through) = self.operator.purged_through(&types).await? else { return Ok(()) };
        let start = through + Duration::from_millis(1);
        let problem = format!(
            "events from before {start} have been purged, so `{}` would be rebuilt from a part of \
             its history; if that will do, name the start with `since` or --since",
            self.subscriber
        );
        Err(Error::invalid("replay", problem))
    }

    async fn run(mut self) -> Result<ReplayProgress> {
        let operator = self.operator;
        let id = self.subscriber.clone();
        let generation = operator.subscription(&id).await?.generation;
        self.check_history().await?;
        let retained = operator.retained().await?;
        let mut progress = ReplayProgress { retained, generation, ..ReplayProgress::default() };
        (self.on_progress)(&progress);

        let Some((subscription, plan)) = self.begin().await? else { return Ok(progress) };
        progress.generation = subscription.generation;
        // The pager is created first, because it kills any transaction that an interrupted replay
        // has left open. `await_quiet` would otherwise wait for that transaction.
        let pager = Arc::new(Pager::new(&operator.bus, subscription.clone(), plan.clone()).await?);
        operator.await_quiet(&subscription).await?;
        loop {
            let mark = pager.next().await?;
            progress.added = mark.added;
            progress.reset = mark.reset;
            progress.erased = mark.erased;
            progress.reached = (!mark.event.is_empty()).then(|| mark.at.into());
            (self.on_progress)(&progress);
            if mark.done {
                return operator.amend(&id, Amendment::EndReplay(plan.id)).await.map(|()| progress);
            }
        }
    }

    /// Stores the plan, or finds the one that is under way.
    async fn begin(&mut self) -> Result<Option<(Subscription, ReplayPlan)>> {
        let Self { operator, since, rerun, effects, is_resuming, .. } = *self;
        let id = self.subscriber.as_str();
        let since = since.unwrap_or_default();
        if is_resuming {
            operator.bus.wait_for_cache_expiry().await;
        } else {
            let plan_id = Uuid::new_v4().to_string();
            let new = ReplayPlan { id: plan_id, since, rerun, effects, is_catch_up: false };
            operator.amend(id, Amendment::BeginReplay(operator.now().await?, new)).await?;
        }
        let subscription = operator.bus.subscription(id).await?;
        match subscription.gate.as_ref().map(|gate| gate.plan.clone()) {
            Some(Some(plan))
                if is_resuming
                    || (since, rerun, effects) == (plan.since, plan.rerun, plan.effects) =>
            {
                Ok(Some((subscription, plan)))
            }
            Some(Some(_)) => {
                Err(refusal(id, "has other options, and is unfinished; resume it first"))
            }
            Some(None) => {
                Err(refusal(id, "has not begun, so there is nothing to resume; begin one"))
            }
            None if is_resuming => Ok(None),
            None => Err(overtaken(id)),
        }
    }
}

impl<'o, S: Send + 'static> IntoFuture for Replay<'o, S> {
    type Output = Result<ReplayProgress>;
    type IntoFuture = BoxFuture<'o, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run())
    }
}

opaque_debug!(Replay<'o, S>);
