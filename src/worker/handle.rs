//! The handle that users run.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::Instant;

use super::control::ErrorHook;
use super::{Control, Health, Report, WorkerPart};
use crate::common::task::in_this_process;
use crate::{Error, Result, limits};

/// Subscribers, mail workers and their chores, ready to run under one handle.
///
/// Nothing runs until [`run_until`](Self::run_until) or [`drain`](Self::drain) is awaited.
#[must_use = "a worker does nothing until it is run"]
pub struct Worker {
    parts: Vec<Arc<dyn WorkerPart>>,
    hooks: Vec<ErrorHook>,
    grace: Option<Duration>,
    /// This worker's own health handle, and then those of the workers that were added to it.
    healths: Vec<Health>,
}

impl Worker {
    const DEFAULT_GRACE: Duration = Duration::from_secs(20);

    pub(crate) fn new(parts: Vec<Arc<dyn WorkerPart>>) -> Self {
        Self { parts, hooks: Vec::new(), grace: None, healths: vec![Health::unstarted()] }
    }

    /// A worker that fails with `error` when it is run, for settings that were checked too late to
    /// return it.
    pub(crate) fn refusing(error: Error) -> Self {
        Self::new(vec![Arc::new(error)])
    }

    /// Runs `other` under this handle too. A fatal error in any part stops them all.
    pub fn and(mut self, other: impl Into<Self>) -> Self {
        let other = other.into();
        self.parts.extend(other.parts);
        self.hooks.extend(other.hooks);
        self.healths.extend(other.healths);
        self.grace = self.grace.max(other.grace);
        self
    }

    /// How long shutdown may take. The default is 20 seconds.
    ///
    /// Started handlers go on undisturbed for most of it. Two tenths before its end (two seconds
    /// at most) they are asked to stop, and one tenth before it they are dropped.
    pub fn grace(self, grace: Duration) -> Self {
        Self { grace: Some(grace), ..self }
    }

    /// Calls `hook` with each error that the worker lives through, such as a database outage.
    /// These errors are logged in any case. Handlers' errors are stored instead.
    pub fn on_error(mut self, hook: impl Fn(&Error) + Send + Sync + 'static) -> Self {
        self.hooks.push(Arc::new(hook));
        self
    }

    /// A handle for readiness probes. It covers all that runs under this worker.
    pub fn health(&self) -> Health {
        self.healths[0].clone()
    }

    /// Works until `stop` resolves, then shuts down within the [grace period](Self::grace).
    ///
    /// It outlasts a database outage. It fails only for what waiting cannot fix, such as a bad
    /// setting or a missing index. Dropping the future stops all work at once, as a crash would.
    /// Only database calls that are under way go on, and what they claim waits for its lease.
    pub async fn run_until(self, stop: impl IntoFuture) -> Result<Report> {
        let control = self.control(false);
        for part in self.parts.iter().flat_map(|part| part.claims_as()) {
            control.note_trouble(part, "claim", Some("has not been answered yet".into()));
        }
        for health in &self.healths {
            health.follow(&control);
        }
        self.supervise(&control, stop.into_future()).await?;
        Ok(control.final_report())
    }

    /// Works until nothing is due, including whatever the work itself gives rise to.
    ///
    /// It does not wait for delays, retries, the next probe of an outage or other workers, and
    /// fails if a claim does.
    pub async fn drain(&self) -> Result<Report> {
        self.drain_until(std::future::pending::<()>()).await
    }

    /// Like [`Self::drain`], but shuts down early if `stop` resolves.
    pub(crate) async fn drain_until(&self, stop: impl Future) -> Result<Report> {
        self.drain_under(self.control(true), stop).await
    }

    /// Drains, and also returns the text of the first panic that was caught.
    #[cfg(feature = "testing")]
    pub(crate) async fn drain_noting_panic(&self) -> (Result<Report>, Option<String>) {
        let control = self.control(true);
        let report = self.drain_under(control.clone(), std::future::pending::<()>()).await;
        (report, control.first_panic.get().cloned())
    }

    async fn drain_under(&self, control: Arc<Control>, stop: impl Future) -> Result<Report> {
        let mut stop = pin!(stop);
        loop {
            let before = control.progress.load(Ordering::Acquire);
            self.supervise(&control, &mut stop).await?;
            if control.stop.is_cancelled() || control.progress.load(Ordering::Acquire) == before {
                return Ok(control.final_report());
            }
        }
    }

    fn control(&self, draining: bool) -> Arc<Control> {
        let is_health_watched = self.healths.iter().any(Health::is_shared);
        let hooks = self.hooks.clone();
        Arc::new(Control { draining, is_health_watched, hooks, ..Control::default() })
    }

    async fn supervise(&self, control: &Arc<Control>, stop: impl Future) -> Result<()> {
        let grace = self.grace.unwrap_or(Self::DEFAULT_GRACE);
        limits::check_range("grace period", grace, Duration::ZERO..=limits::WAIT)?;
        // Cancel these signals if this future is dropped, so that tasks which outlive it, such as a
        // change stream's, stop too.
        let signals = [&control.stop, &control.hurry].map(|signal| signal.clone().drop_guard());
        let start = |part: &Arc<dyn WorkerPart>| in_this_process(part.clone().run(control.clone()));
        let mut parts = JoinSet::from_iter(self.parts.iter().map(start));
        let mut outcome = Ok(());
        let mut stop = pin!(stop);
        while outcome.is_ok() {
            tokio::select! {
                _ = &mut stop => break,
                () = control.stop.cancelled() => break,
                ended = parts.join_next() => match ended {
                    Some(ended) => outcome = ended.map_err(Error::task).flatten(),
                    None if control.draining => {
                        for signal in signals { signal.disarm(); }
                        return Ok(());
                    }
                    None => break,
                },
            }
        }
        outcome.and(shut_down(parts, control, grace).await)
    }
}

#[async_trait::async_trait]
impl WorkerPart for Error {
    async fn run(self: Arc<Self>, _: Arc<Control>) -> Result<()> {
        Err(match &*self {
            Self::Invalid { what, problem } => Self::invalid(what, problem),
            other => Self::invalid("worker", other.to_string()),
        })
    }
}

async fn shut_down(
    mut parts: JoinSet<Result<()>>,
    control: &Control,
    grace: Duration,
) -> Result<()> {
    let deadline = Instant::now() + grace;
    let step = (grace / 10).min(Duration::from_secs(1));
    let stages = [
        (&control.stop, deadline - 2 * step),
        (&control.hurry, deadline - step),
        (&control.cut, deadline),
    ];
    let mut outcome = Ok(());
    for (signal, until) in stages {
        signal.cancel();
        while let Ok(Some(ended)) = tokio::time::timeout_at(until, parts.join_next()).await {
            outcome = outcome.and(ended.map_err(Error::task).flatten());
        }
    }
    outcome
}

opaque_debug!(Worker);
