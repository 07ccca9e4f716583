//! Telling a transport's fault from a mail's, and keeping mail away from a transport that is down.
//!
//! Some failures can only be the transport's: it cannot be reached, or refuses the login. One of those
//! opens its breaker. Others clearly lie with the mail. For the rest, the [`Evidence`] of what else gets
//! through decides.
//!
//! A mail that is known to fail shows nothing new when it fails again, so it neither opens the breaker nor
//! uses up its probe. Otherwise a few bad mails in a quiet queue would keep the next good one waiting.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::{Prepared, Receipt, SendError, SendErrorKind, Transport};
use crate::common::clock::Timestamp;
use crate::common::task::lock;
use crate::mail::Message;
use crate::worker::{Blame, Breaker, Circuit, Evidence, Pass, UnclearFailure};
use crate::{Failure, Retry};

/// The bounds of the wait after a probe has left its mail in doubt. Each such probe is work for an operator.
const SHORTEST_AFTER_DOUBT: Duration = Duration::from_secs(60);
const LONGEST_AFTER_DOUBT: Duration = Duration::from_secs(300);

/// Whose fault a failure is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::mail) enum Fault {
    Mail,
    /// The mail's, unless the next mails fail too.
    Undecided,
    /// Nothing gets through, but only a tenant or a recipient or two have been tried.
    Group,
    /// Nothing gets through, so it cannot be told whether this mail could.
    Unexplained,
    Transport,
    /// The transport is down, and the mail was not offered to it.
    Skipped,
}

/// A transport with its breaker.
pub(super) struct Monitored {
    pub transport: Arc<dyn Transport>,
    state: Mutex<MonitorState>,
}

struct MonitorState {
    breaker: Breaker<(SendErrorKind, Failure)>,
    evidence: Evidence,
    /// Whether a mail has fallen into doubt since the last one got through.
    leaves_doubt: bool,
}

impl Monitored {
    pub fn new(transport: Arc<dyn Transport>, backoff: Retry) -> Self {
        let state = MonitorState {
            breaker: Breaker::new(backoff),
            evidence: Evidence::default(),
            leaves_doubt: false,
        };
        Self { transport, state: Mutex::new(state) }
    }

    pub fn circuit(&self, now: Timestamp) -> Circuit {
        lock(&self.state).breaker.circuit(now)
    }

    /// Since when it has been down, and why.
    pub fn outage(&self) -> Option<(Timestamp, Failure)> {
        lock(&self.state).breaker.outage().map(|(since, (_, failure))| (since, failure.clone()))
    }

    /// Whether it is down, or several mails have failed since the last one got through.
    pub fn is_failing(&self, now: Timestamp) -> bool {
        let state = lock(&self.state);
        state.breaker.outage().is_some() || state.shared_blame(now).is_some()
    }

    /// Takes a mail as far as the hand-over, or tells why the transport is down.
    pub async fn prepare<'a>(
        &'a self,
        message: &'a Message,
    ) -> Result<(Box<dyn Prepared + 'a>, Trial<'a>), SendError> {
        let mut trial = self.admit(message)?;
        let probes_first = trial.pass == Some(Pass::Probe) && lock(&self.state).leaves_doubt;
        let preparing = async {
            if probes_first {
                let down = |error| SendError { kind: SendErrorKind::Unreachable, ..error };
                self.transport.probe().await.map_err(down)?;
            }
            self.transport.prepare(message).await
        };
        let prepared = trial.call(async { preparing.await.map_err(SendError::unsent) }).await?;
        Ok((prepared, trial))
    }

    fn admit<'a>(&'a self, message: &'a Message) -> Result<Trial<'a>, SendError> {
        let breaker = &mut lock(&self.state).breaker;
        if let Some(pass) = breaker.admit((message.custody.now)()) {
            return Ok(Trial { monitored: self, message, pass: Some(pass), is_unanswered: false });
        }
        let error = match breaker.outage() {
            // Other mails were refused, and this one must not pass for rejected.
            Some((_, (SendErrorKind::Rejected, failure))) => {
                SendError::new(SendErrorKind::Configuration, &failure.message)
            }
            Some((_, (kind, failure))) => SendError::new(*kind, &failure.message).unsent(),
            None => SendError::new(SendErrorKind::Unreachable, "the transport is down"),
        };
        Err(SendError { fault: Fault::Skipped, ..error })
    }
}

/// One mail's way through one transport.
pub(super) struct Trial<'a> {
    monitored: &'a Monitored,
    message: &'a Message,
    /// Until the outcome has been reported.
    pass: Option<Pass>,
    /// Whether a call on the transport is under way.
    is_unanswered: bool,
}

impl Trial<'_> {
    /// Awaits a call on the transport, and reports it if it fails.
    pub async fn call<T>(
        &mut self,
        call: impl Future<Output = Result<T, SendError>>,
    ) -> Result<T, SendError> {
        self.is_unanswered = true;
        let answer = call.await;
        self.is_unanswered = false;
        answer.map_err(|error| SendError { fault: self.fail(&error), ..error })
    }

    pub fn succeed(mut self, receipt: Receipt) -> Receipt {
        let mut state = lock(&self.monitored.state);
        state.evidence.succeed((self.message.custody.now)());
        state.leaves_doubt = false;
        if let Some(pass) = self.pass.take() {
            state.note_up(pass);
        }
        receipt
    }

    fn fail(&mut self, error: &SendError) -> Fault {
        let Some(pass) = self.pass.take() else { return Fault::Mail };
        lock(&self.monitored.state).judge(error, self.message, pass)
    }
}

impl Drop for Trial<'_> {
    fn drop(&mut self) {
        if self.is_unanswered {
            // The worker's timeout has dropped the call.
            self.fail(&SendError::new(
                SendErrorKind::Temporary,
                "the transport did not answer in time",
            ));
        } else if let Some(pass) = self.pass {
            lock(&self.monitored.state).breaker.abandon(pass);
        }
    }
}

impl MonitorState {
    fn judge(&mut self, error: &SendError, message: &Message, pass: Pass) -> Fault {
        use SendErrorKind::*;
        let now = (message.custody.now)();
        self.leaves_doubt |= error.kind == Unknown;
        let is_mails_own = match error.kind {
            Unreachable | Auth => {
                self.note_down(error, pass, now);
                return Fault::Transport;
            }
            Unsupported => {
                self.breaker.abandon(pass);
                return Fault::Mail;
            }
            Sender | TooManyRecipients => true,
            Rejected => !error.is_unclear,
            RateLimited => message.custody.is_throttled_by_tenant,
            Configuration | Temporary | Unknown => false,
        };
        if is_mails_own || error.is_about_mail {
            self.note_up(pass);
            return Fault::Mail;
        }
        if error.kind != RateLimited {
            return self.weigh(error, message, pass, now);
        }
        let blame = self.evidence.fail(UnclearFailure::new(&message.job, error.kind.code()));
        if blame != Blame::Downstream && self.breaker.outage().is_none() {
            return Fault::Undecided;
        }
        self.note_down(error, pass, now);
        Fault::Transport
    }

    /// Judges a failure that could be the mail's as well as the transport's.
    fn weigh(&mut self, error: &SendError, message: &Message, pass: Pass, now: Timestamp) -> Fault {
        let failure = unclear_failure(error, message);
        let is_set_aside = message.custody.set_aside_for.as_deref() == Some(error.kind.code())
            && !error.leaves_for_operator();
        let is_known = is_set_aside || self.evidence.is_known(failure);
        let blame = self.evidence.fail(failure);
        let is_outage = blame == Blame::Downstream
            || self.breaker.outage().is_some()
            || (error.kind == SendErrorKind::Configuration && !error.is_unclear);
        let fault = match blame {
            // The success since its last failure may have been the last one before an outage.
            Blame::Item if self.shared_blame(now).is_some() => Fault::Unexplained,
            Blame::Item => Fault::Mail,
            Blame::Undecided if !is_outage && !is_set_aside => Fault::Undecided,
            _ if is_known => Fault::Unexplained,
            _ if !is_outage => Fault::Group,
            _ => {
                self.note_down(error, pass, now);
                return Fault::Unexplained;
            }
        };
        self.breaker.abandon(pass);
        fault
    }

    fn shared_blame(&self, now: Timestamp) -> Option<Blame> {
        Some(self.evidence.review(now)).filter(|it| matches!(it, Blame::Group | Blame::Downstream))
    }

    fn note_down(&mut self, error: &SendError, pass: Pass, now: Timestamp) {
        let failure = Failure::new(error.kind.code(), error, now);
        let mut wait = error.retry_after.unwrap_or_default();
        match self.breaker.outage() {
            None => {
                tracing::warn!(
                    code = failure.code,
                    "a mail transport is down, and mail waits for it"
                );
            }
            Some((since, _)) if pass == Pass::Probe && error.leaves_for_operator() => {
                wait = wait.max(now.since(since).clamp(SHORTEST_AFTER_DOUBT, LONGEST_AFTER_DOUBT));
            }
            Some(_) => {}
        }
        self.breaker.fail(pass, now, (error.kind, failure), wait);
    }

    fn note_up(&mut self, pass: Pass) {
        if pass == Pass::Probe {
            tracing::info!("a mail transport is up again");
        }
        self.breaker.succeed(pass);
    }
}

/// Mails fail together for their tenant, or else for the recipients who were refused.
fn unclear_failure(error: &SendError, message: &Message) -> UnclearFailure {
    let code = error.kind.code();
    if error.leaves_for_operator() {
        // No further mail may fall into doubt just to show whose fault that is, so each doubt counts as new.
        return UnclearFailure::new(fastrand::u64(..), code);
    }
    let are_all_refused = error.refused.len() == message.recipients.len();
    UnclearFailure::new(&message.job, code)
        .in_group(are_all_refused.then_some(&message.recipients))
        .in_group(message.tenant.as_ref())
}
