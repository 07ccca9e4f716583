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
mod lane_cache;
mod needs;
mod outcome;
mod probes;
mod rate;
mod recovery;
mod refunds;
mod settings;
mod source;
mod suspects;
mod turns;
mod unsent;
mod writes;

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use uuid::Uuid;

use self::heartbeat::MailHeartbeats;
pub use self::settings::{MailWorker, Throttle, Verdict};
use self::source::MailSource;
use super::Outbox;
use crate::worker::{Chore, ChoreFn, LeaseLoop, Source, WorkerPart, chore};
use crate::{Rate, Result, Worker, limits};

const PURGE_INTERVAL: Duration = Duration::from_secs(600);

impl<S: Send + 'static> MailWorker<S> {
    /// Checks the settings, and makes the worker.
    pub fn build(self) -> Result<Worker> {
        self.check_settings()?;
        Ok(worker_of(Arc::new(MailSource::new(self))))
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

    /// Works until `stop` resolves, or until no mail is running and none is due that it could send.
    /// Unlike a drain, it writes heartbeats, purges, and waits for the jobs that other workers have
    /// leased.
    #[cfg(feature = "cli")]
    pub(crate) async fn run_until_idle(
        self,
        stop: impl Future<Output = ()>,
    ) -> Result<crate::Report> {
        self.check_settings()?;
        let source = Arc::new(MailSource::new(self));
        let mut ending = Ok(());
        let stop = async {
            tokio::select! {
                () = stop => {}
                idle = until_idle(&source) => ending = idle,
            }
        };
        let report = worker_of(source.clone()).run_until(stop).await?;
        ending.map(|()| report)
    }
}

/// Like [`MailWorker::build`], but a bad setting is refused only when the worker is run.
impl<S: Send + 'static> From<MailWorker<S>> for Worker {
    fn from(worker: MailWorker<S>) -> Self {
        worker.build().unwrap_or_else(Self::refusing)
    }
}

fn worker_of<S: Send + 'static>(source: Arc<MailSource<S>>) -> Worker {
    let (worker, outbox) = (Uuid::now_v7(), source.worker.outbox.clone());
    let (name, reader) = (source.settings().name.clone(), (outbox.clone(), worker.to_string()));
    let mut parts: Vec<Arc<dyn WorkerPart>> = vec![
        Arc::new(LeaseLoop(vec![source.clone()])),
        Arc::new(MailHeartbeats::new(source.worker.clone(), source.settings(), worker)),
        chore(
            reader,
            Chore::Gauges(|(outbox, own)| outbox.clone().gauge_values(own.clone()).boxed()),
        ),
        chore(outbox.clone(), Chore::Ping(name, |outbox| outbox.ping().boxed())),
    ];
    if source.worker.purges {
        let work: ChoreFn<Outbox<S>, _> = |it| Box::pin(async { it.purge().await.map(drop) });
        let purge = Chore::Periodic { step: "purge_mail", interval: PURGE_INTERVAL, work };
        parts.push(chore(outbox, purge));
    }
    if source.worker.change_stream {
        parts.push(chore(source, Chore::Watch(|source, stop| source.clone().watch(stop).boxed())));
    }
    Worker::new(parts)
}

#[cfg(feature = "cli")]
async fn until_idle<S: Send + 'static>(source: &Arc<MailSource<S>>) -> Result<()> {
    const INTERVAL: Duration = Duration::from_millis(100);
    let worker = &source.worker;
    loop {
        tokio::time::sleep(INTERVAL).await;
        let source = source.clone();
        let is_blocked = move |lane: &super::store::Lane| {
            heartbeat::status_of(&source.worker).is_blocked
                || lane.need.as_ref().is_some_and(|need| source.probes.cause(need).is_some())
        };
        if worker.outbox.is_idle_but_for(is_blocked).await? {
            // Purge here, because stopping the worker would cancel the background purge that began
            // at its start.
            return if worker.purges { worker.outbox.purge().await.map(drop) } else { Ok(()) };
        }
    }
}
