//! The tries at one transaction: when to commit, when to try again, and when to give up.

use std::time::Duration;

use futures::future::BoxFuture;
use tokio::time::Instant;

use super::owned::{BACKOFF, Session};
use super::transactor::CommitError;
use super::tx_failure::{Transient, TxFailure};
use crate::common::task::DATABASE_WAIT;
use crate::{Error, Result};

/// A commit that has been sent gets this long to answer, however near the deadline is.
const COMMIT_WAIT: Duration = Duration::from_secs(5);

/// How many times in a row a commit may find the transaction already aborted, although the work
/// reported no error. A failover causes that once or twice. More often means that the work ignores
/// a database error.
const SILENT_ABORTS: u32 = 8;

pub(crate) struct Attempts {
    limit: Duration,
    deadline: Instant,
    max_tries: u32,
    tries: u32,
    silent_aborts: u32,
    /// Why the latest try failed.
    latest: Option<Transient>,
    has_met_outage: bool,
    has_run_out: bool,
}

impl Attempts {
    pub fn within(limit: Duration) -> Self {
        Self {
            limit,
            deadline: Instant::now() + limit,
            max_tries: u32::MAX,
            tries: 0,
            silent_aborts: 0,
            latest: None,
            has_met_outage: false,
            has_run_out: false,
        }
    }

    pub fn at_most(self, max_tries: u32) -> Self {
        Self { max_tries, ..self }
    }

    /// Extends the deadline, so that `wait` does not count against the time limit.
    pub fn extend_deadline(&mut self, wait: Duration) {
        self.deadline += wait;
    }

    pub fn remaining(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    /// Whether the latest try failed with a write conflict.
    pub fn has_conflicted(&self) -> bool {
        matches!(self.latest, Some(Transient::Conflict))
    }

    /// Whether the server ended the latest try.
    pub fn was_ended(&self) -> bool {
        matches!(self.latest, Some(Transient::Ended))
    }

    /// Whether the time has run out, and at least one try failed because of a database
    /// outage. The work is then not to blame.
    pub fn ran_out_in_outage(&self) -> bool {
        self.has_run_out && self.tries < self.max_tries && self.has_met_outage
    }

    /// The error for a missed deadline, which says what used up the time.
    pub fn expired(&self) -> Error {
        let problem = match &self.latest {
            None => "its work took that long; shorten it, or raise its deadline".into(),
            Some(Transient::Conflict) => {
                "it kept conflicting with others; spread its writes over more keys, or raise its deadline".into()
            }
            Some(Transient::Ended) => {
                "the server ended its last try, as it does with one that is open for longer than \
                 `transactionLifetimeLimitSeconds`, a minute by default; shorten its work"
                    .into()
            }
            Some(Transient::Outage(error) | Transient::Other(error)) => {
                format!("its last try failed with \"{error}\"; check that the database is up and reachable")
            }
        };
        Error::Deadline { limit: self.limit, problem }
    }

    /// The error for a missed deadline if the database is known to be unreachable.
    pub fn expired_unanswered(&self) -> Error {
        let problem = "the database does not answer; check that it is up and reachable".into();
        Error::Deadline { limit: self.limit, problem }
    }

    /// Commits if the work's `result` is `Ok`, and aborts otherwise. Returns `None`, after a
    /// backoff, if the caller should try again.
    pub async fn conclude<S: Send + 'static, T, E: From<Error>>(
        &mut self,
        session: &mut Session<S>,
        result: Result<T, TxFailure<E>>,
    ) -> Option<Result<T, E>> {
        let failure = match result {
            Ok(value) => match self.commit(session).await {
                Ok(()) => return Some(Ok(value)),
                Err(error) => error.into(),
            },
            Err(failure) => self.abort(session, failure).await,
        };
        self.latest = match failure {
            TxFailure::Transient(transient) => Some(transient),
            TxFailure::Labelled(error) | TxFailure::Final(error) => return Some(Err(error)),
        };
        self.has_met_outage |= matches!(self.latest, Some(Transient::Outage(_)));
        self.tries += 1;
        let pause = BACKOFF.delay(self.tries);
        self.has_run_out = self.tries >= self.max_tries || pause >= self.remaining();
        if self.has_run_out {
            return Some(Err(self.expired().into()));
        }
        tokio::time::sleep(pause).await;
        None
    }

    async fn abort<S: Send + 'static, E>(
        &mut self,
        session: &mut Session<S>,
        mut failure: TxFailure<E>,
    ) -> TxFailure<E> {
        self.silent_aborts = 0;
        if matches!(failure, TxFailure::Labelled(_)) && !session.is_alive().await {
            failure = TxFailure::Transient(Transient::Conflict);
        }
        if session.in_transaction {
            session.abort().await;
        }
        failure
    }

    async fn commit<S: Send + 'static>(&mut self, session: &mut Session<S>) -> Result<(), Error> {
        session.commit(self.remaining().max(COMMIT_WAIT)).await.map_err(|error| match error {
            CommitError::Refused(error) => error,
            CommitError::Unknown(error) | CommitError::Unconfirmed(error) => {
                Error::CommitUnknown { source: error.into() }
            }
            CommitError::Aborted(error) => {
                self.silent_aborts += 1;
                if self.silent_aborts < SILENT_ABORTS { error } else { Error::Aborted }
            }
        })
    }
}

impl<S: Send + 'static> Session<S> {
    /// Runs the crate's own work in a transaction, and again after a transient error. The work
    /// borrows through `context`, since a closure cannot lend what it has captured.
    pub async fn transact<C: Sync, T>(
        &mut self,
        context: &C,
        work: impl for<'a> Fn(&'a C, &'a mut Self) -> BoxFuture<'a, Result<T>>,
    ) -> Result<T> {
        let mut attempts = Attempts::within(DATABASE_WAIT);
        loop {
            let result = match self.begin().await {
                Ok(()) => work(context, self).await,
                Err(error) => Err(error),
            };
            if let Some(outcome) = attempts.conclude(self, result.map_err(TxFailure::from)).await {
                return outcome;
            }
        }
    }
}
