//! What can go wrong, and which of it is worth another try.

use std::error::Error as StdError;
use std::time::Duration;

use mongodb::error::{
    ErrorKind, TRANSIENT_TRANSACTION_ERROR, UNKNOWN_TRANSACTION_COMMIT_RESULT, WriteFailure,
};

/// The server's error codes for a network failure, a shutdown and a change of primary.
const OUTAGE_CODES: [i64; 11] = [6, 7, 89, 91, 189, 9001, 10107, 11600, 11602, 13435, 13436];

/// Any error that can cross tasks.
pub type BoxError = Box<dyn StdError + Send + Sync>;

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error of this crate. Its text names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument or a setting is out of bounds. Nothing was written.
    #[error("invalid {what}: {problem}")]
    #[non_exhaustive]
    Invalid {
        /// The argument or setting at fault.
        what: &'static str,
        /// What is wrong with it.
        problem: String,
    },

    /// A handler would not get this payload back as it is. Nothing was written.
    #[error("the payload of `{event_type}` cannot be stored: {problem}")]
    #[non_exhaustive]
    Payload {
        /// The event's declared name.
        event_type: &'static str,
        /// What is wrong with it.
        problem: String,
    },

    /// The chosen id belongs to an event with another type, key or payload. Nothing was written.
    #[error("the id {id:?} belongs to an event with other content; give each event its own id")]
    #[non_exhaustive]
    IdReused {
        /// The id that was chosen twice.
        id: String,
    },

    /// The idempotency key belongs to a mail with other content. Nothing was written for it.
    #[error(
        "the idempotency key belongs to job {job}, which is another mail; give each mail its own key"
    )]
    #[non_exhaustive]
    KeyReused {
        /// The id of the job that has the key.
        job: String,
    },

    /// The queue has no such mail job.
    #[error("there is no job {job:?} in the queue `{queue}`; it may have been purged")]
    #[non_exhaustive]
    UnknownJob {
        /// The id that was asked for.
        job: String,
        /// The queue's name.
        queue: String,
    },

    /// A mail job is in no state for what was asked.
    #[error("mail job {job} {problem}")]
    #[non_exhaustive]
    Job {
        /// The job's id.
        job: String,
        /// What stands in the way.
        problem: String,
    },

    /// Something that the application plugged in failed: a store, a sink, a codec or a filter.
    #[error("the {what} failed: {source}")]
    #[non_exhaustive]
    Extension {
        /// Which kind of thing it was.
        what: &'static str,
        /// Its error.
        source: BoxError,
        /// Whether it said that the same call may succeed soon.
        is_temporary: bool,
    },

    /// No subscriber has registered under this id.
    #[error("there is no subscriber {id:?}; check the id, the database and the collection prefix")]
    #[non_exhaustive]
    UnknownSubscriber {
        /// The id that was asked for.
        id: String,
    },

    /// A subscriber has not handled the event that was waited for.
    #[error("`{subscriber}` has not handled the event: {problem}")]
    #[non_exhaustive]
    NotHandled {
        /// The subscriber's id.
        subscriber: String,
        /// Whether the wait merely timed out, so that the subscriber may still handle the event.
        is_pending: bool,
        /// Where the event stands.
        problem: String,
    },

    /// A replay could not go on. Its subscriber stays stopped until it has been finished.
    #[error("the replay of `{subscriber}` {problem}")]
    #[non_exhaustive]
    Replay {
        /// The subscriber's id.
        subscriber: String,
        /// What stands in the way.
        problem: String,
    },

    /// An erasure was refused, or could not finish. It can be run again.
    #[error("the data is not erased: {problem}")]
    #[non_exhaustive]
    NotErased {
        /// What stands in the way, and the remedy.
        problem: String,
    },

    /// The session has no open transaction.
    #[error(
        "the session is not in a transaction; use `bus.transaction` and leave the commit to it, \
         or call `start_transaction` before `bus.join`"
    )]
    NoTransaction,

    /// A transaction was begun inside another one, or inside a transactional handler.
    #[error(
        "a transaction cannot begin inside another one or inside a transactional handler, since it \
         would commit again on each retry; pass `tx` on, as `&mut impl relaybus::Publisher`, or \
         mark one that is safe to repeat as `independent()`"
    )]
    NestedTransaction,

    /// The transaction holds a connection, and the bus got no second one for a read of its own.
    #[error(
        "every connection of the pool is held by a transaction, as happens behind a load balancer; \
         run this transaction again, and raise `maxPoolSize`"
    )]
    PoolExhausted,

    /// More matched than an operator had confirmed. Nothing was changed.
    #[error(
        "{found} match by now, and only {confirmed} were confirmed, so nothing was changed; look \
         again, or narrow the selection"
    )]
    #[non_exhaustive]
    Changed {
        /// How many were confirmed.
        confirmed: u64,
        /// How many match.
        found: u64,
    },

    /// The server cannot run transactions.
    #[error(
        "this MongoDB has no transactions, being standalone or not yet initiated; start it with \
         `--replSet rs0` and run `rs.initiate()` (one member is enough)"
    )]
    Standalone,

    /// A collection or an index is missing or not as needed.
    #[error("the schema is not ready: {problem}")]
    #[non_exhaustive]
    Schema {
        /// What is wrong, and how to fix it.
        problem: String,
    },

    /// The data is in a later format, or in an earlier one that was not migrated. Nothing was written.
    #[error("the stored format is not supported: {problem}")]
    #[non_exhaustive]
    Format {
        /// Which format was found.
        problem: String,
    },

    /// The store's events are sealed, and this process lacks the key. Nothing was written.
    #[error("the events are sealed: {problem}")]
    #[non_exhaustive]
    Sealed {
        /// What the process lacks, and the remedy.
        problem: String,
    },

    /// A publish failed or was dropped halfway, so the transaction was rolled back.
    #[error(
        "a publish failed or was dropped after its first write, so the transaction was rolled \
         back; await every publish and pass its error on"
    )]
    PublishInterrupted,

    /// The transaction collided with another one. Running it again should succeed.
    #[error("the transaction conflicted with another one; run it again")]
    Conflict,

    /// The server kept aborting the transaction although its code reported no error.
    #[error(
        "the server aborted the transaction on every try; a failed operation aborts it, so pass \
         each database error on instead of ignoring it. So does being open for over a minute"
    )]
    Aborted,

    /// The transaction did not commit in time, and was rolled back.
    #[error("the transaction did not commit within {limit:?} and was rolled back: {problem}")]
    #[non_exhaustive]
    Deadline {
        /// The time that it had.
        limit: Duration,
        /// What used up the time, and the remedy.
        problem: String,
    },

    /// The commit was sent and no answer came. It may have taken effect.
    #[error("the commit's result is unknown; look at the data before running the work again")]
    #[non_exhaustive]
    CommitUnknown {
        /// The last error.
        source: BoxError,
    },

    /// The database did not answer. A write may still have landed.
    #[error("the database did not answer within {limit:?}; check that it is up and reachable")]
    #[non_exhaustive]
    Timeout {
        /// How long the call waited.
        limit: Duration,
    },

    /// The driver reported an error.
    #[error("database error: {}", .0.kind)]
    Database(#[source] mongodb::error::Error),

    /// The server refused a write.
    #[error("the database refused a write with code {code}: {message}")]
    #[non_exhaustive]
    Write {
        /// MongoDB's error code.
        code: i64,
        /// MongoDB's error text.
        message: String,
    },

    /// The primary took a write, and a majority did not confirm it in time.
    #[error(
        "a write may or may not have taken effect; no majority confirmed it (code {code}: {message})"
    )]
    #[non_exhaustive]
    Unconfirmed {
        /// MongoDB's error code.
        code: i64,
        /// MongoDB's error text.
        message: String,
    },

    /// A worker cannot work at this moment.
    #[error("the worker is not ready: {problem}")]
    #[non_exhaustive]
    Unready {
        /// Why not.
        problem: String,
    },

    /// The test kit could not find or start a server.
    #[error("no test server: {problem}")]
    #[non_exhaustive]
    TestServer {
        /// What was tried, and what would work.
        problem: String,
    },

    /// One of this crate's own tasks panicked, or its runtime shut down.
    #[error("a task of relaybus ended early: {problem}")]
    #[non_exhaustive]
    Task {
        /// How the task ended.
        problem: String,
    },
}

impl Error {
    /// Whether the call's own arguments are at fault, so that it fails in the same way every time.
    pub(crate) fn is_permanent(&self) -> bool {
        /// The `what` values that name a process's configuration, and not an argument. Such an
        /// error is not permanent, because another process or the next deploy may be configured
        /// correctly.
        const SETTINGS: [&str; 7] = [
            "BullMQ store",
            "codec",
            "id secret",
            "outbox",
            "outbox store",
            "sender",
            "signing key",
        ];
        match self {
            Self::Invalid { what, .. } => !SETTINGS.contains(what),
            Self::Payload { .. } | Self::IdReused { .. } | Self::KeyReused { .. } => true,
            _ => false,
        }
    }

    /// The error of an outbox store or an audit sink of your own.
    pub fn extension(what: &'static str, source: impl Into<BoxError>) -> Self {
        Self::Extension { what, source: source.into(), is_temporary: false }
    }

    /// Like [`extension`](Self::extension), for an error that will pass, such as a deadlock or a
    /// dropped connection. A transaction that fails with it is retried. If a strict audit sink
    /// fails with it, the mail waits without spending an attempt.
    pub fn temporary(what: &'static str, source: impl Into<BoxError>) -> Self {
        Self::Extension { what, source: source.into(), is_temporary: true }
    }

    /// Whether running the whole transaction again may succeed.
    ///
    /// [`RelayBus::transaction`](crate::RelayBus::transaction) does that by itself. Ask when you
    /// run a transaction of your own.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Conflict | Self::PoolExhausted => true,
            Self::Extension { is_temporary, .. } => *is_temporary,
            Self::Database(error) => is_transient_transaction_error(error),
            // `mongos` reports a killed session as the error of one write, and not of the command.
            Self::Write { code, .. } => *code == i64::from(INTERRUPTED),
            _ => false,
        }
    }

    /// Whether the error comes from a failover or a dropped connection, and not from the request
    /// itself.
    pub(crate) fn is_retryable(&self) -> bool {
        /// The other codes for which MongoDB's drivers retry a read, and `Interrupted`.
        const PASSING: [i64; 3] = [134, 262, 11601];
        let is_listed = |code| OUTAGE_CODES.contains(&code) || PASSING.contains(&code);
        match self {
            Self::Database(error) => match &*error.kind {
                ErrorKind::Io(_)
                | ErrorKind::ConnectionPoolCleared { .. }
                | ErrorKind::Write(WriteFailure::WriteConcernError(_)) => true,
                ErrorKind::Command(error) if is_listed(error.code.into()) => true,
                _ => self.is_transient(),
            },
            Self::Write { code, .. } => is_listed(*code),
            Self::Unconfirmed { .. } => true,
            Self::Extension { is_temporary, .. } => *is_temporary,
            _ => false,
        }
    }

    /// Whether a worker should stop, because waiting fixes nothing.
    pub(crate) fn is_fatal(&self) -> bool {
        matches!(
            self,
            Self::Standalone
                | Self::Schema { .. }
                | Self::Format { .. }
                | Self::Sealed { .. }
                | Self::Task { .. }
        )
    }

    /// Whether a write exceeded its `maxTimeMS`, as it does when an open transaction has locked the
    /// document.
    pub(crate) fn waited_too_long(&self) -> bool {
        const MAX_TIME_EXPIRED: i32 = 50;
        match self {
            Self::Database(error) => {
                matches!(&*error.kind, ErrorKind::Command(e) if e.code == MAX_TIME_EXPIRED)
            }
            Self::Write { code, .. } => *code == i64::from(MAX_TIME_EXPIRED),
            _ => false,
        }
    }

    /// Whether a validator or a unique index rejected a write. A retry would be rejected too.
    pub(crate) fn is_refusal(&self) -> bool {
        const VALIDATION_FAILED: i64 = 121;
        const DUPLICATE_KEY: i64 = 11000;
        matches!(self, Self::Write { code: VALIDATION_FAILED | DUPLICATE_KEY, .. })
    }

    /// Whether a write to many documents may have failed because of just one of them.
    pub(crate) fn may_be_caused_by_one_document(&self) -> bool {
        self.is_refusal() || self.waited_too_long()
    }

    pub(crate) fn invalid(what: &'static str, problem: impl Into<String>) -> Self {
        Self::Invalid { what, problem: problem.into() }
    }

    pub(crate) fn task(error: tokio::task::JoinError) -> Self {
        Self::Task { problem: error.to_string() }
    }
}

impl From<mongodb::error::Error> for Error {
    fn from(error: mongodb::error::Error) -> Self {
        match &*error.kind {
            // A caller that may repeat a commit needs the driver's error, with its label.
            ErrorKind::Write(WriteFailure::WriteConcernError(cause))
                if !error.contains_label(UNKNOWN_TRANSACTION_COMMIT_RESULT) =>
            {
                Self::Unconfirmed { code: cause.code.into(), message: cause.message.clone() }
            }
            _ => Self::Database(error),
        }
    }
}

const INTERRUPTED: i32 = 11601;

/// Whether the error ended a transaction that may succeed if it is retried. The server labels such
/// errors as transient, except for `Interrupted`, which means that somebody killed the session. A
/// kill that is meant for a worker can hit any session that the driver's pool once lent to that
/// worker.
pub(crate) fn is_transient_transaction_error(error: &mongodb::error::Error) -> bool {
    error.contains_label(TRANSIENT_TRANSACTION_ERROR)
        || matches!(&*error.kind, ErrorKind::Command(error) if error.code == INTERRUPTED)
}

/// Whether a server was out of reach, shutting down or no longer the primary.
pub(crate) fn is_outage(kind: &ErrorKind) -> bool {
    match kind {
        ErrorKind::Io(_)
        | ErrorKind::ConnectionPoolCleared { .. }
        | ErrorKind::ServerSelection { .. } => true,
        other => server_code(other).is_some_and(|code| OUTAGE_CODES.contains(&code.into())),
    }
}

/// The code with which the server failed a command, or its write concern.
pub(crate) fn server_code(kind: &ErrorKind) -> Option<i32> {
    match kind {
        ErrorKind::Command(error) => Some(error.code),
        ErrorKind::Write(WriteFailure::WriteConcernError(error)) => Some(error.code),
        _ => None,
    }
}

/// An error and its sources, outermost first. Bounded, since a chain can be a cycle.
pub(crate) fn chain<'e>(
    error: &'e (dyn StdError + 'static),
) -> impl Iterator<Item = &'e (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |&error| error.source()).take(32)
}

/// An error type that a transaction can search for a transient database error.
///
/// It is implemented for every [`std::error::Error`], and for any type that exposes one through
/// `AsRef`, such as `anyhow::Error` and [`BoxError`]. The compiler infers the marker `M`, which
/// keeps the two implementations from overlapping.
#[diagnostic::on_unimplemented(
    note = "implement `std::error::Error` or `AsRef<dyn Error + Send + Sync>` for `{Self}`"
)]
pub trait Cause<M> {
    /// The outermost error of the chain.
    fn as_cause(&self) -> &(dyn StdError + 'static);
}

#[derive(Debug)]
pub enum IsError {}

#[derive(Debug)]
pub enum LendsError {}

impl<E: StdError + 'static> Cause<IsError> for E {
    fn as_cause(&self) -> &(dyn StdError + 'static) {
        self
    }
}

impl<E: AsRef<dyn StdError + Send + Sync>> Cause<LendsError> for E {
    fn as_cause(&self) -> &(dyn StdError + 'static) {
        self.as_ref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transaction_is_retried_if_mongos_reports_its_killed_session_for_one_write() {
        let write = |code| Error::Write { code, message: String::new() };
        assert!(write(INTERRUPTED.into()).is_transient());
        assert!(!write(11000).is_transient());
    }
}
