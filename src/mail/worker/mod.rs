//! The mail worker: a source for the lease loop.
//!
//! A job goes through *verify, render, attach, build* ([`build`]), then *prepare, checkpoint, hand
//! over* ([`attempt`]), and its outcome is stored ([`outcome`]).
//!
//! The checkpoint divides a job's life. Before it, whatever happens is a retry. After it, anything
//! but a clear answer from the provider is `delivery_unknown`, and no hook can change that.

mod attempt;
mod build;
mod outcome;
mod rate;
mod source;
mod turns;
mod writes;

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use mongodb::ClientSession;

use self::source::MailSource;
use super::transport::{SendError, Transport};
use super::{Job, Letter, Outbox, Renderer};
use crate::worker::{Chore, LeaseLoop, Part, Timing, Watcher, worker_settings};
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
    /// That mail alone.
    Job,
    /// Its tenant's mail too.
    Tenant,
    /// The whole queue.
    Queue,
}

/// Sends an outbox's mail. Turn it into a [`Worker`], or add it to one with [`Worker::and`].
#[must_use = "a worker does nothing until it is run"]
pub struct MailWorker<S = ClientSession> {
    outbox: Outbox<S>,
    transport: Box<dyn Transport>,
    renderer: Option<Box<dyn Renderer>>,
    resolver: Option<Resolver>,
    check: Option<Check>,
    classify: Option<Classify>,
    concurrency: usize,
    timing: Timing,
    timeout: Duration,
    retry: Retry,
    operator_delay: Duration,
    rate: Option<(u32, Duration)>,
    throttle: Throttle,
    change_stream: bool,
    purges: bool,
}

impl<S: Send + 'static> Outbox<S> {
    /// Begins a worker that sends through `transport`. Any number of processes may run one.
    pub fn worker(&self, transport: impl Transport) -> MailWorker<S> {
        MailWorker {
            outbox: self.clone(),
            transport: Box::new(transport),
            renderer: None,
            resolver: None,
            check: None,
            classify: None,
            concurrency: 8,
            timing: Timing::default(),
            timeout: Duration::from_secs(300),
            retry: Retry::exponential(Duration::from_secs(30), Duration::from_secs(3600))
                .jitter(1.0)
                .attempts(5),
            operator_delay: Duration::from_secs(300),
            rate: None,
            throttle: Throttle::Job,
            change_stream: true,
            purges: true,
        }
    }
}

impl<S: Send + 'static> MailWorker<S> {
    /// What renders the mails that name a template.
    pub fn templates(self, renderer: impl Renderer) -> Self {
        Self { renderer: Some(Box::new(renderer)), ..self }
    }

    /// What fetches an attachment by its reference. Whoever can write to the store can name any
    /// reference, so never take one for a path or a URL unchecked.
    ///
    /// Its errors are those of a handler: retried unless they are fatal.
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

    /// Overrules what a transport's refusal means, or returns `None` to leave it. It is not asked
    /// about a mail that may have gone out.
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

    /// How temporary failures are retried. The default is 5 attempts, with random waits of up to 30
    /// seconds, doubling up to an hour.
    pub fn retry(self, retry: Retry) -> Self {
        Self { retry, ..self }
    }

    /// How long a mail waits after a fault that only an operator can mend, such as a wrong
    /// password. That costs no attempt. The default is 5 minutes.
    pub fn operator_delay(self, operator_delay: Duration) -> Self {
        Self { operator_delay, ..self }
    }

    /// Starts at most `mails` in any `period`, evenly spaced, over all the workers of the queue.
    /// Give each of them the same limit.
    pub fn rate_limit(self, mails: u32, period: Duration) -> Self {
        Self { rate: Some((mails, period)), ..self }
    }

    /// What waits when the provider asks for fewer mails. The default is that mail alone.
    pub fn throttle(self, throttle: Throttle) -> Self {
        Self { throttle, ..self }
    }

    /// How long building, preparing and handing over may each take. The default is 5 minutes.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    worker_settings!();

    /// Leaves purging to others. Of all the workers that purge a queue, the shortest retention counts.
    pub fn without_purge(self) -> Self {
        Self { purges: false, ..self }
    }

    fn check_settings(&self) -> Result<()> {
        self.timing.check()?;
        self.retry.check()?;
        limits::check_range("concurrency", self.concurrency, 1..=limits::CONCURRENCY)?;
        limits::check_wait("timeout", self.timeout)?;
        limits::check_wait("operator delay", self.operator_delay)?;
        self.rate.map_or(Ok(()), |(mails, period)| {
            limits::check_range("mails of the rate limit", mails, 1..=u32::MAX)?;
            limits::check_wait("period of the rate limit", period)
        })
    }
}

impl<S: Send + 'static> From<MailWorker<S>> for Worker {
    fn from(worker: MailWorker<S>) -> Self {
        if let Err(error) = worker.check_settings() {
            return Self::refusing(error);
        }
        let (outbox, change_stream, purges) =
            (worker.outbox.clone(), worker.change_stream, worker.purges);
        let source = Arc::new(MailSource::new(worker));
        let purge = move || {
            let outbox = outbox.clone();
            async move { outbox.purge().await.map(drop) }.boxed()
        };
        let mut parts: Vec<Arc<dyn Part>> = vec![Arc::new(LeaseLoop(source.clone()))];
        if purges {
            parts.push(Arc::new(Chore {
                step: "purge_mail",
                interval: PURGE_INTERVAL,
                work: purge,
            }));
        }
        if change_stream {
            parts.push(Arc::new(Watcher(move |stop| source.clone().watch(stop).boxed())));
        }
        Self::new(parts)
    }
}

opaque_debug!(MailWorker<S>);
