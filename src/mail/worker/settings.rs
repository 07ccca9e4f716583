//! What a program tells its mail worker: the transport, the hooks and the settings.

use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use mongodb::ClientSession;

use crate::common::clock::{TimeSource, Timestamp};
use crate::mail::transport::{Failover, SendError, Transport};
use crate::mail::{Job, Letter, Outbox, Renderer};
use crate::worker::{Timing, worker_settings};
use crate::{BoxError, HandlerResult, Rate, Result, Retry};

pub(super) type Resolver =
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

/// Sends an outbox's mail. [`build`](Self::build) turns it into a [`Worker`](crate::Worker).
#[must_use = "a worker does nothing until it is run"]
pub struct MailWorker<S = ClientSession> {
    pub(super) outbox: Outbox<S>,
    pub(super) transport: Failover,
    pub(super) renderer: Option<Box<dyn Renderer>>,
    pub(super) resolver: Option<Resolver>,
    pub(super) check: Option<Check>,
    pub(super) classify: Option<Classify>,
    pub(super) concurrency: usize,
    pub(super) timing: Timing,
    pub(super) build_timeout: Duration,
    pub(super) transport_timeout: Duration,
    pub(super) retry: Retry,
    pub(super) operator_delay: Duration,
    pub(super) rate_limit: Option<Rate>,
    pub(super) throttle: Throttle,
    pub(super) change_stream: bool,
    pub(super) purges: bool,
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

    pub(super) fn now(&self) -> Timestamp {
        self.outbox.0.now()
    }

    pub(super) fn retry_for(&self, job: &Job) -> Retry {
        job.max_attempts.map_or(self.retry, |max| self.retry.attempts(max))
    }
}

opaque_debug!(MailWorker<S>);
