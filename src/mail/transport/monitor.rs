//! Telling a transport's fault from a mail's, and keeping mail away from a transport that is down.
//!
//! Some failures can only be the transport's: it cannot be reached, or refuses the login. A single
//! such failure opens the transport's breaker. Other failures are clearly the mail's. The rest are
//! judged by [`Evidence`], that is, by whether other mail gets through.
//!
//! When a mail that is known to fail fails again, that says nothing new about the transport. So it
//! neither opens the breaker nor counts as the breaker's probe. Otherwise a few bad mails in a
//! quiet queue would keep the next good one waiting.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::TryFutureExt;

use super::{Fault, Prepared, Receipt, SendError, SendErrorKind, Transport};
use crate::common::clock::Timestamp;
use crate::common::task::lock;
use crate::mail::Message;
use crate::worker::{Blame, Breaker, Circuit, Evidence, Pass, UnclearFailure};
use crate::{Failure, Retry};

/// The bounds of the wait after a probe has left its mail in doubt. The wait is long, because an
/// operator has to resolve each such mail.
const SHORTEST_AFTER_DOUBT: Duration = Duration::from_secs(60);
const LONGEST_AFTER_DOUBT: Duration = Duration::from_secs(300);

/// The wait before the next probe after an unclear refusal. It can be short, because the server is
/// answering, and each mail serves as such a probe only once.
pub(in crate::mail) const QUICK_PROBE: Duration = Duration::from_millis(250);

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
    /// Of the mails that got through, the one that began last.
    latest_success: Option<Success>,
}

struct Success {
    began_at: Timestamp,
    tenant: Option<String>,
}

impl Monitored {
    pub fn new(transport: Arc<dyn Transport>, backoff: Retry) -> Self {
        let state = MonitorState {
            breaker: Breaker::new(backoff),
            evidence: Evidence::default(),
            leaves_doubt: false,
            latest_success: None,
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
        state.breaker.outage().is_some() || state.have_several_failed(now)
    }

    /// Takes a mail as far as the hand-over, or tells why the transport is down.
    pub async fn prepare<'a>(
        &'a self,
        message: &'a Message,
    ) -> Result<(Box<dyn Prepared + 'a>, TransportAttempt<'a>), SendError> {
        let mut attempt = self.admit(message)?;
        let probes_first = attempt.pass == Some(Pass::Probe) && lock(&self.state).leaves_doubt;
        let preparing = async {
            if probes_first {
                let down = |error| SendError { kind: SendErrorKind::Unreachable, ..error };
                self.transport.probe().await.map_err(down)?;
            }
            self.transport.prepare(message).await
        };
        let preparing = preparing.map_err(SendError::unsent);
        let prepared = attempt.call(preparing, SendErrorKind::Temporary).await?;
        Ok((prepared, attempt))
    }

    fn admit<'a>(&'a self, message: &'a Message) -> Result<TransportAttempt<'a>, SendError> {
        let breaker = &mut lock(&self.state).breaker;
        let began_at = (message.send_context.now)();
        if let pass @ Some(_) = breaker.admit(began_at) {
            return Ok(TransportAttempt {
                monitored: self,
                message,
                began_at,
                pass,
                if_dropped: None,
            });
        }
        let error = match breaker.outage() {
            // The outage began with other mails being rejected. This mail was never offered, so it
            // must not be reported as rejected.
            Some((_, (SendErrorKind::Rejected, failure))) => {
                SendError::new(SendErrorKind::Configuration, &failure.message)
            }
            Some((_, (kind, failure))) => SendError::new(*kind, &failure.message).unsent(),
            None => SendError::new(SendErrorKind::Unreachable, "the transport is down"),
        };
        Err(SendError { fault: Fault::Skipped, ..error })
    }
}

/// One mail's attempt at one transport. It reports the outcome to the transport's breaker.
pub(super) struct TransportAttempt<'a> {
    monitored: &'a Monitored,
    message: &'a Message,
    began_at: Timestamp,
    /// The breaker's pass, which is taken when the outcome is reported.
    pass: Option<Pass>,
    /// Set during a call on the transport: the kind of error to report if the call is dropped
    /// before it returns.
    if_dropped: Option<SendErrorKind>,
}

impl TransportAttempt<'_> {
    pub async fn hand_over(&mut self, mail: Box<dyn Prepared + '_>) -> Result<Receipt, SendError> {
        let receipt = self.call(mail.hand_over(), SendErrorKind::Unknown).await?;
        self.succeed();
        Ok(receipt)
    }

    /// Awaits a call on the transport, and reports it if it fails.
    async fn call<T>(
        &mut self,
        call: impl Future<Output = Result<T, SendError>>,
        if_dropped: SendErrorKind,
    ) -> Result<T, SendError> {
        self.if_dropped = Some(if_dropped);
        let answer = call.await;
        self.if_dropped = None;
        answer.map_err(|error| SendError { fault: self.fail(&error), ..error })
    }

    fn succeed(&mut self) {
        let mut state = lock(&self.monitored.state);
        state.evidence.succeed((self.message.send_context.now)());
        if state.latest_success.as_ref().is_none_or(|it| it.began_at <= self.began_at) {
            let tenant = self.message.tenant.clone();
            state.latest_success = Some(Success { began_at: self.began_at, tenant });
        }
        if let Some(pass) = self.pass.take() {
            state.note_up(pass);
        }
        if state.breaker.outage().is_none() {
            state.leaves_doubt = false;
        }
    }

    fn fail(&mut self, error: &SendError) -> Fault {
        let Some(pass) = self.pass.take() else { return Fault::Mail };
        lock(&self.monitored.state).judge(error, self.message, pass)
    }
}

impl Drop for TransportAttempt<'_> {
    fn drop(&mut self) {
        if let Some(kind) = self.if_dropped {
            // The worker's timeout has dropped the call.
            self.fail(&SendError::new(kind, "the transport did not answer in time"));
        } else if let Some(pass) = self.pass {
            lock(&self.monitored.state).breaker.abandon(pass);
        }
    }
}

impl MonitorState {
    fn judge(&mut self, error: &SendError, message: &Message, pass: Pass) -> Fault {
        use SendErrorKind::*;
        let now = (message.send_context.now)();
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
            RateLimited => message.send_context.is_throttled_by_tenant,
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
        let send_context = &message.send_context;
        let earlier = send_context.last_failure.as_ref().filter(|it| it.code == error.kind.code());
        let is_set_aside =
            send_context.is_set_aside && earlier.is_some() && !error.leaves_for_operator();
        let is_known = is_set_aside || self.evidence.is_known(failure);
        let blame = self.evidence.fail(failure);
        let was_down = self.breaker.outage().is_some();
        let success = self.latest_success.as_ref();
        // Repeated failures of a single tenant count as an outage too, unless the latest success
        // was another tenant's mail.
        let is_only_tenant = blame == Blame::Group
            && message.tenant.is_some()
            && success.is_none_or(|it| it.tenant == message.tenant);
        let is_outage = was_down
            || blame == Blame::Downstream
            || is_only_tenant
            || (error.kind == SendErrorKind::Configuration && !error.is_unclear);
        // A success counts only if that mail began after this mail's earlier failure. One that was
        // already in flight does not show that the transport has worked since.
        let others_get_through = success
            .is_some_and(|it| earlier.is_none_or(|failure| it.began_at >= failure.at.into()));
        let fault = match blame {
            // Another mail has got through since this mail last failed, but an outage may have
            // begun after that success.
            Blame::Item if was_down || self.have_several_failed(now) => Fault::Unexplained,
            Blame::Item if others_get_through => Fault::Mail,
            Blame::Item | Blame::Undecided if !is_outage && !is_set_aside => Fault::Undecided,
            _ if is_known => Fault::Unexplained,
            _ if !is_outage => Fault::Group,
            _ => {
                self.note_down(error, pass, now);
                let is_answer = error.is_unclear
                    || (error.kind == SendErrorKind::Temporary && error.status.is_some());
                let may_hurry = !self.leaves_doubt && error.retry_after.is_none();
                if (is_answer || is_only_tenant) && may_hurry && (pass == Pass::Probe || !was_down)
                {
                    self.breaker.probe_by(now + QUICK_PROBE);
                }
                return Fault::Unexplained;
            }
        };
        self.breaker.abandon(pass);
        fault
    }

    /// Whether several mails have failed since the last one got through.
    fn have_several_failed(&self, now: Timestamp) -> bool {
        matches!(self.evidence.review(now), Blame::Group | Blame::Downstream)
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

/// Describes a failure for [`Evidence`]. Its group is the mail's tenant or, without a tenant, the
/// mail's recipients if all of them were refused.
fn unclear_failure(error: &SendError, message: &Message) -> UnclearFailure {
    let code = error.kind.code();
    if error.leaves_for_operator() {
        // Give each mail in doubt a random identity and no group, so that a few of them count as an
        // outage. Gathering more evidence would put more mails in doubt.
        return UnclearFailure::new(fastrand::u64(..), code);
    }
    let are_all_refused = error.refused.len() == message.recipients.len();
    UnclearFailure::new(&message.job, code)
        .in_group(are_all_refused.then_some(&message.recipients))
        .in_group(message.tenant.as_ref())
}
