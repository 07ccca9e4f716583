//! Telling a transport's fault from a mail's, and keeping mail away from a transport that is down.
//!
//! Some failures can only be the transport's: it cannot be reached, or refuses the login or the
//! account. One of those opens its breaker. Others may be either's, such as a plain 4xx. They open it
//! once three different mails have failed so with no other answer in between.
//!
//! A mail that failed, saw other mail get through, and then fails in the same way is itself at fault.
//! Without that rule, a few bad mails in a quiet queue would keep a sound transport down.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::{Receipt, SendError, SendErrorKind, Transport};
use crate::common::clock::Timestamp;
use crate::common::task::lock;
use crate::mail::Message;
use crate::worker::{Breaker, Circuit, Pass};
use crate::{Failure, Retry};

/// So many different mails that fail in a row make an outage.
const STRIKES: usize = 3;

/// Failures that are further apart than this make no run.
const STRIKE_LIFETIME: Duration = Duration::from_secs(600);

/// Whose fault a failure is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::mail) enum Blame {
    Mail,
    /// The mail's, unless the next mails fail too.
    Undecided,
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
    /// Who has failed since the transport last gave another answer, and when.
    strikes: Vec<(u64, Timestamp)>,
    last_receipt: Option<Timestamp>,
}

/// What an outcome says about the transport.
enum Sign {
    Up,
    None,
    Strike,
    Down,
}

impl Monitored {
    pub fn new(transport: Arc<dyn Transport>, backoff: Retry) -> Self {
        let state = MonitorState {
            breaker: Breaker::new(backoff),
            strikes: Vec::new(),
            last_receipt: None,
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

    /// Lets a mail try the transport, or tells why that is down.
    pub fn admit<'a>(&'a self, message: &'a Message) -> Result<Trial<'a>, SendError> {
        let breaker = &mut lock(&self.state).breaker;
        if let Some(pass) = breaker.admit((message.custody.now)()) {
            return Ok(Trial { monitored: self, message, pass: Some(pass), is_unanswered: false });
        }
        let error = match breaker.outage() {
            Some((_, (kind, failure))) => SendError::new(*kind, &failure.message).unsent(),
            None => SendError::new(SendErrorKind::Unreachable, "the transport is down"),
        };
        Err(SendError { blame: Blame::Skipped, ..error })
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
        answer.map_err(|error| SendError { blame: self.fail(&error), ..error })
    }

    pub fn succeed(mut self, receipt: Receipt) -> Receipt {
        let mut state = lock(&self.monitored.state);
        state.last_receipt = Some((self.message.custody.now)());
        if let Some(pass) = self.pass.take() {
            state.note_answer(pass);
        }
        receipt
    }

    fn fail(&mut self, error: &SendError) -> Blame {
        let Some(pass) = self.pass.take() else { return Blame::Mail };
        let now = (self.message.custody.now)();
        let mut state = lock(&self.monitored.state);
        match state.sign_of(error, self.message) {
            Sign::Up => {
                state.note_answer(pass);
                return Blame::Mail;
            }
            Sign::None => {
                state.breaker.abandon(pass);
                return Blame::Mail;
            }
            Sign::Strike if !state.strike(identity(error, self.message), now) => {
                return Blame::Undecided;
            }
            Sign::Strike | Sign::Down => {}
        }
        let failure = Failure::new(error.kind.code(), error, now);
        if state.breaker.outage().is_none() {
            tracing::warn!(code = failure.code, "a mail transport is down, and mail waits for it");
        }
        state.breaker.fail(pass, now, (error.kind, failure), error.retry_after.unwrap_or_default());
        Blame::Transport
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
    fn sign_of(&self, error: &SendError, message: &Message) -> Sign {
        use SendErrorKind::*;
        let failed_before_others_went = message.custody.last_failure.as_ref().is_some_and(|last| {
            last.code == error.kind.code() && Some(Timestamp::from(last.at)) < self.last_receipt
        });
        match error.kind {
            Unreachable | Auth => Sign::Down,
            Rejected | Sender | TooManyRecipients => Sign::Up,
            Unsupported => Sign::None,
            _ if error.is_about_mail => Sign::Up,
            RateLimited if message.custody.is_throttled_by_tenant => Sign::Up,
            RateLimited => Sign::Strike,
            _ if failed_before_others_went => Sign::None,
            Configuration => Sign::Down,
            Temporary | Unknown => Sign::Strike,
        }
    }

    /// Counts a failure against the transport, and says whether that is down.
    fn strike(&mut self, who: u64, now: Timestamp) -> bool {
        if self.breaker.outage().is_some() {
            return true;
        }
        self.strikes.retain(|(other, at)| *other != who && now.since(*at) < STRIKE_LIFETIME);
        self.strikes.push((who, now));
        self.strikes.len() >= STRIKES
    }

    fn note_answer(&mut self, pass: Pass) {
        if pass == Pass::Probe {
            tracing::info!("a mail transport is up again");
        }
        self.strikes.clear();
        self.breaker.succeed(pass);
    }
}

/// Mails that are refused for the same recipients count as one.
fn identity(error: &SendError, message: &Message) -> u64 {
    let mut hasher = DefaultHasher::new();
    if error.kind == SendErrorKind::Temporary && error.refused.len() == message.recipients.len() {
        message.recipients.hash(&mut hasher);
    } else {
        message.job.hash(&mut hasher);
    }
    hasher.finish()
}
