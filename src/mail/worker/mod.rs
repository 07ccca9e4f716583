//! The mail worker: a source for the lease loop.
//!
//! A job goes through *verify, render, attach, build* ([`build`]), then *prepare, checkpoint, hand
//! over* ([`attempt`]), and its outcome is stored ([`outcome`]).
//!
//! The checkpoint divides an attempt in two. Before the checkpoint the mail cannot have gone out,
//! so it is always safe to retry. After the checkpoint, anything but a clear answer from the
//! provider makes the job `delivery_unknown`, and no hook can change that. The one exception is a
//! provider with idempotency keys: the worker repeats the request for as long as the provider
//! remembers the key.
//!
//! Only a fault of the mail itself costs an attempt ([`answer`]). While the transport is down, or
//! the worker lacks what a job [`needs`], the affected jobs stay due, and the worker claims only
//! one of them at a time as a probe ([`probes`]). A job that failed while no other mail got through
//! waits in that way too. Jobs whose worker died while holding them are [`suspects`].

mod answer;
mod attempt;
mod build;
mod heartbeat;
#[cfg(feature = "cli")]
mod idle;
mod lane_cache;
mod needs;
mod outcome;
mod probes;
mod rate;
mod recovery;
mod refunds;
mod source;
mod suspects;
mod turns;
mod unsent;
mod writes;

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use mongodb::ClientSession;
use uuid::Uuid;

use self::heartbeat::MailHeartbeats;
use self::source::MailSource;
use super::transport::{Failover, SendError, Transport};
use super::{Job, Letter, Outbox, Renderer};
use crate::Rate;
use crate::worker::{
    Gauges, LeaseLoop, PeriodicTask, Ping, Source, Timing, Watcher, WorkerPart, worker_settings,
};
use crate::{BoxError, HandlerResult, Result, Retry, Worker, limits};

const PURGE_INTERVAL: Duration = Duration::from_secs(600);

type Resolver =
    Box<dyn Fn(String, Job) -> BoxFuture<'static, HandlerResult<Vec<u8>>> + Send + Sync>;
type Check = Box<dyn Fn(&Letter, &Job) -> Result<(), BoxError> + Send + Sync>;
type Classify = Box<dyn Fn(&SendError, &Job) -> Option<Verdict> + Send + Sync>;

/// What a [classify hook](MailWorker::classify) decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// Try again with backoff, if attempts are left.
    Retry,
    /// Give up.
    Fail,
    /// Leave it to an operator.
    DeliveryUnknown,
}

/// What waits when a provider asks for fewer mails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Throttle {
    /// Only the mail that was throttled. If several in a row are throttled, the transport counts as
    /// down, and all mail waits.
    Job,
    /// All mail of the throttled mail's tenant, in every worker. Other tenants are not affected.
    Tenant,
    /// The whole queue, in every worker.
    Queue,
}

/// Sends an outbox's mail. Turn it into a [`Worker`], or add it to one with [`Worker::and`].
#[must_use = "a worker does nothing until it is run"]
pub struct MailWorker<S = ClientSession> {
    outbox: Outbox<S>,
    transport: Failover,
    renderer: Option<Box<dyn Renderer>>,
    resolver: Option<Resolver>,
    check: Option<Check>,
    classify: Option<Classify>,
    concurrency: usize,
    timing: Timing,
    build_timeout: Duration,
    transport_timeout: Duration,
    retry: Retry,
    operator_delay: Duration,
    rate_limit: Option<Rate>,
    throttle: Throttle,
    change_stream: bool,
    purges: bool,
}

impl<S: Send + 'static> Outbox<S> {
    /// Begins a worker that sends through `transport`. Any number of processes may run one.
    pub fn worker(&self, transport: impl Transport) -> MailWorker<S> {
        MailWorker {
            outbox: self.clone(),
            transport: Failover::new(transport),
            renderer: None,
            resolver: None,
            check: None,
            classify: None,
            concurrency: 8,
            timing: Timing::default(),
            build_timeout: Duration::from_secs(300),
            // SMTP allows 10 minutes for the last reply alone, and the transports time each stage.
            transport_timeout: Duration::from_secs(1800),
            retry: Retry::exponential(Duration::from_secs(30), Duration::from_secs(3600))
                .jitter(1.0)
                .attempts(5),
            operator_delay: Duration::from_secs(300),
            rate_limit: None,
            throttle: Throttle::Job,
            change_stream: true,
            purges: true,
        }
    }
}

impl<S: Send + 'static> MailWorker<S> {
    /// Sets the renderer for mails that name a template. The worker refuses to start if the
    /// renderer fails its [check](Renderer::check).
    pub fn templates(self, renderer: impl Renderer) -> Self {
        Self { renderer: Some(Box::new(renderer)), ..self }
    }

    /// Sets the resolver, which fetches an attachment by its reference. Whoever can write to the
    /// store can name any reference, so never use one as a path or a URL without checking it.
    ///
    /// The resolver's errors are treated like a handler's: they are retried unless they are fatal.
    pub fn attachments<F, Fut>(self, resolve: F) -> Self
    where
        F: FnOnce(String, Job) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = HandlerResult<Vec<u8>>> + Send + 'static,
    {
        Self {
            resolver: Some(Box::new(move |reference, job| resolve.clone()(reference, job).boxed())),
            ..self
        }
    }

    /// Looks at each mail before it is rendered. An error fails it for good.
    pub fn check(
        self,
        hook: impl Fn(&Letter, &Job) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self {
        Self { check: Some(Box::new(hook)), ..self }
    }

    /// Sets a hook that overrides how a transport's refusal is handled, or returns `None` to keep
    /// the default. The hook is not called for a mail that may have gone out.
    pub fn classify(
        self,
        hook: impl Fn(&SendError, &Job) -> Option<Verdict> + Send + Sync + 'static,
    ) -> Self {
        Self { classify: Some(Box::new(hook)), ..self }
    }

    /// How many mails are on their way at once. A crash leaves at most this many in doubt. The
    /// default is 8.
    pub fn concurrency(self, concurrency: usize) -> Self {
        Self { concurrency, ..self }
    }

    /// How a mail's own temporary or unclear failures are retried. The default is 5 attempts, with random waits of up to 30
    /// seconds, doubling up to an hour.
    pub fn retry(self, retry: Retry) -> Self {
        Self { retry, ..self }
    }

    /// The longest wait before the worker looks again whether an operator has fixed something, such
    /// as a missing key. The default is 5 minutes. A transport that is down is probed at least every
    /// 30 seconds.
    pub fn operator_delay(self, operator_delay: Duration) -> Self {
        Self { operator_delay, ..self }
    }

    /// Starts at most `mails` in any `period`, evenly spaced, over all the workers of the queue. If
    /// live workers have different limits, all of them obey the strictest.
    pub fn rate_limit(self, mails: u32, period: Duration) -> Self {
        Self { rate_limit: Some(Rate::new(mails, period)), ..self }
    }

    /// What waits when the provider asks for fewer mails. The default is [`Throttle::Job`].
    pub fn throttle(self, throttle: Throttle) -> Self {
        Self { throttle, ..self }
    }

    /// The timeout for each of an attempt's three steps: building the mail, preparing it in the
    /// transport, and handing it over. The default is 5 minutes for building, and 30 minutes for
    /// each of the other two.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { build_timeout: timeout, transport_timeout: timeout, ..self }
    }

    worker_settings!();

    /// Keeps this worker from purging finished jobs, so that another process must do it.
    pub fn without_purge(self) -> Self {
        Self { purges: false, ..self }
    }

    fn check_settings(&self) -> Result<()> {
        self.timing.check()?;
        self.retry.check()?;
        if self.throttle == Throttle::Tenant {
            self.outbox.check_tenants_can_pause()?;
        }
        self.renderer.as_ref().map_or(Ok(()), |renderer| renderer.check())?;
        limits::check_range("concurrency", self.concurrency, 1..=limits::CONCURRENCY)?;
        limits::check_wait("timeout", self.build_timeout)?;
        limits::check_wait("operator delay", self.operator_delay)?;
        self.rate_limit.map_or(Ok(()), Rate::check)
    }
}

impl<S: Send + 'static> From<MailWorker<S>> for Worker {
    fn from(worker: MailWorker<S>) -> Self {
        match worker.check_settings() {
            Ok(()) => worker_of(Arc::new(MailSource::new(worker))),
            Err(error) => Self::refusing(error),
        }
    }
}

fn worker_of<S: Send + 'static>(source: Arc<MailSource<S>>) -> Worker {
    let (worker, outbox) = (Uuid::now_v7(), source.worker.outbox.clone());
    let (measured, pinged) = (outbox.clone(), outbox.clone());
    let call = move || {
        let outbox = pinged.clone();
        async move { outbox.ping().await }.boxed()
    };
    let mut parts: Vec<Arc<dyn WorkerPart>> = vec![
        Arc::new(LeaseLoop(vec![source.clone()])),
        Arc::new(MailHeartbeats::new(source.clone(), worker)),
        Arc::new(Gauges(move || measured.clone().gauge_values(worker.to_string()).boxed())),
        Arc::new(Ping { part: source.settings().name.clone(), call }),
    ];
    if source.worker.purges {
        let work = move || {
            let outbox = outbox.clone();
            async move { outbox.purge().await.map(drop) }.boxed()
        };
        parts.push(Arc::new(PeriodicTask { step: "purge_mail", interval: PURGE_INTERVAL, work }));
    }
    if source.worker.change_stream {
        parts.push(Arc::new(Watcher(move |stop| source.clone().watch(stop).boxed())));
    }
    Worker::new(parts)
}

opaque_debug!(MailWorker<S>);
