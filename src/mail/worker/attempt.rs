//! One attempt at a mail, up to the provider's answer.

use std::sync::Arc;

use tokio::time::Instant;
use tracing::{Instrument, Span};

use super::build::Built;
use super::outcome::{Ending, Fate, Fault, Sent};
use super::source::{Hold, MailSource, Run};
use super::writes::Recording;
use crate::mail::audit::{Entry, Stage};
use crate::mail::store::Guard;
use crate::mail::transport::{SendError, SendErrorKind};
use crate::mail::{Job, JobState, Progress, codes};
use crate::telemetry::spans::{self, Process};
use crate::worker::{Halt, Lease, Permit, Slot, Source};

/// An attempt in progress.
struct Attempt<'a, S: Send + 'static> {
    source: &'a MailSource<S>,
    lease: &'a Arc<Lease<Hold>>,
    job: &'a Job,
    slot: &'a Slot,
    /// Audit entries that have not been written yet.
    entries: Vec<Entry>,
    recording: Option<Recording>,
    everyone: Vec<String>,
}

impl<S: Send + 'static> MailSource<S> {
    pub(super) async fn attempt(&self, lease: &Arc<Lease<Hold>>, run: &Run, slot: &Slot) -> Ending {
        let mut attempt = Attempt {
            source: self,
            lease,
            job: &run.job,
            slot,
            entries: Vec::new(),
            recording: None,
            everyone: Vec::new(),
        };
        let (Run { job, .. }, instruments) = (run, &self.settings().meter.instruments);
        instruments.record_lag(self.now().since(job.progress.due_at.into()));
        let (span, started) = (span_of(job), Instant::now());
        let result = attempt.run(run).instrument(span.clone()).await;
        instruments.record_duration(started.elapsed());
        match &result {
            Ok(Ok(_)) => {}
            Ok(Err(error)) => spans::fail(&span, error.kind.code()),
            Err(fault) => spans::fail(&span, fault.code),
        }
        let Attempt { entries, recording, everyone, .. } = attempt;
        Ending { result, everyone, entries, recording }
    }
}

fn span_of(job: &Job) -> Span {
    let (id, attempt) = (Some(job.id.as_str()), job.progress.attempts.saturating_add(1));
    let span = Process { destination: &job.queue, subscriber: None, id, count: 1, attempt }.span();
    spans::link(&span, job.trace.as_ref());
    span
}

impl<S: Send + 'static> Attempt<'_, S> {
    async fn run(&mut self, run: &Run) -> Result<Sent, Fault> {
        let (worker, stop) = (&self.source.worker, &self.slot.control.stop);
        if let Some(time) = run.not_before {
            stop.run_until_cancelled(tokio::time::sleep_until(time)).await;
        }
        if stop.is_cancelled() || !self.lease.is_usable() {
            return Err(Fault::interrupted());
        }
        tracing::debug!(job = %self.job.id, "began a mail");
        self.check_expiry()?;
        let _probation = self.begin_probation().await?;
        let building = worker.build(self.job, Arc::downgrade(self.lease));
        let Built { message, everyone } = self.before_checkpoint(building).await??;
        self.everyone = everyone;
        self.note(Stage::Rendered);

        let prepared = match self.before_checkpoint(worker.transport.prepare(&message)).await? {
            Ok(prepared) => prepared,
            Err(error) => return Ok(Err(error.unsent())),
        };
        self.check_expiry()?;
        self.note(Stage::Submitted);
        if worker.outbox.0.audit_is_strict {
            let recorded = self.source.record(std::mem::take(&mut self.entries)).await;
            recorded.map_err(|error| Fault::new(Fate::Retry(None), codes::AUDIT_FAILED, error))?;
        }
        self.advance("checkpoint", |progress| progress.state = JobState::Sending).await?;
        // Somebody may have declared the mail unknown by now, and an operator may be sending it.
        if !self.lease.is_usable() {
            return Err(Fault::interrupted());
        }

        // A lenient audit holds up no mail, and should still show this one if the process dies.
        self.recording = Some(self.source.record(std::mem::take(&mut self.entries)));
        // Not bound by the lease: an answer that comes late still settles the doubt.
        let (cancellation, hand_over) =
            (self.slot.cancellation(), async { prepared.hand_over().await });
        let answer =
            self.slot.guard::<_, Hold>(&[], worker.timeout, &cancellation, hand_over).await;
        match answer {
            Ok(sent) => Ok(sent),
            Err(Halt::Failed(error)) => Ok(Err(SendError::new(SendErrorKind::Unknown, error))),
            Err(Halt::Interrupted) => Err(Fault::new(
                Fate::Unknown,
                codes::ABORTED,
                "its worker stopped while handing it over",
            )),
        }
    }

    /// Suspects run one at a time, each charged in advance for the crash that it may cause.
    async fn begin_probation(&self) -> Result<Option<Permit>, Fault> {
        if !self.job.progress.suspect {
            return Ok(None);
        }
        let turn =
            self.slot.control.stop.run_until_cancelled(self.slot.control.probation.wait()).await;
        let permit = turn.flatten().ok_or_else(Fault::interrupted)?;
        self.advance("probation", |progress| progress.crashes = progress.crashes.saturating_add(1))
            .await?;
        Ok(Some(permit))
    }

    async fn before_checkpoint<T>(&self, step: impl Future<Output = T>) -> Result<T, Fault> {
        let (timeout, cancellation) = (self.source.worker.timeout, self.slot.cancellation());
        self.slot.guard(&[&**self.lease], timeout, &cancellation, step).await.map_err(|halt| {
            match halt {
                Halt::Failed(error) if error.code == "timeout" => {
                    Fault::new(Fate::Retry(None), codes::TIMEOUT, error)
                }
                Halt::Failed(error) => Fault::fatal(codes::THROWN, error),
                Halt::Interrupted => Fault::interrupted(),
            }
        })
    }

    /// Stores a change under a live lease. If that is not confirmed, the attempt must not go on.
    async fn advance(
        &self,
        step: &'static str,
        change: impl FnOnce(&mut Progress),
    ) -> Result<(), Fault> {
        let mut hold = self.lease.pin().await;
        let mut progress =
            Progress { lease_until: Some(self.lease.until().into()), ..hold.progress.clone() };
        change(&mut progress);
        let guard = Guard::LiveLease(hold.token.clone(), self.source.now().into());
        match self.source.write(hold.update(step, guard, progress.clone())).await {
            Ok(true) => {
                hold.progress = progress;
                return Ok(());
            }
            Ok(false) => {}
            Err(error) => {
                self.slot.control.report_error(&self.source.settings().name, step, &error)
            }
        }
        Err(Fault::interrupted())
    }

    fn check_expiry(&self) -> Result<(), Fault> {
        let has_expired = self.job.is_expired_at(self.source.now());
        if has_expired {
            Err(Fault::fatal(codes::EXPIRED, "it was not sent before its expiry"))
        } else {
            Ok(())
        }
    }

    fn note(&mut self, stage: Stage) {
        if self.source.worker.outbox.0.audit.is_some() {
            let attempt = self.job.progress.attempts.saturating_add(1);
            self.entries.push(Entry::new(self.job, stage, attempt, self.source.now().into()));
        }
    }
}
