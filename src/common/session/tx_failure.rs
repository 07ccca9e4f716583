//! Why one try at a transaction did not reach its commit, and why a handler's tries all failed.

use std::error::Error as StdError;

use mongodb::error::TRANSIENT_TRANSACTION_ERROR;

use crate::common::error::{chain, is_outage, is_transient_transaction_error, server_code};
use crate::common::failure;
use crate::{Error, HandlerError};

const WRITE_CONFLICT: i32 = 112;
/// `NoSuchTransaction`, and `TransactionExceededLifetimeLimitSeconds`.
const ENDED: [i32; 2] = [251, 290];

pub(crate) enum TxFailure<E> {
    /// Another try may succeed.
    Transient(Transient),
    /// The error's text contains the driver's label for a transient error. The text is all that
    /// survives wrapping with `#[error(transparent)]` or `to_string`. A user's own text could
    /// contain the label too, so the error counts as transient only if the server has indeed ended
    /// the transaction.
    Labelled(E),
    Final(E),
}

/// Why a try failed, if a retry may succeed.
pub(crate) enum Transient {
    Conflict,
    /// The server ended the transaction, as it does with one that is open too long.
    Ended,
    /// A failover or a dropped connection. This variant and `Other` hold the error's message.
    Outage(String),
    Other(String),
}

/// Why a handler's transaction did not commit, after all its tries.
pub(crate) enum NotCommitted {
    /// The handler returned an error, panicked or ran out of time.
    Failed(HandlerError),
    /// The work was taken away or the worker is stopping. Nobody is to blame.
    Interrupted,
    /// The store failed at this step, and the handler is not to blame.
    Store(&'static str, Error),
    /// The handler reported no error, but the transaction failed.
    Transaction(Error),
}

impl NotCommitted {
    /// The failure to record for the attempt, unless it was interrupted.
    pub fn into_failure(self) -> Option<HandlerError> {
        match self {
            Self::Failed(error) => Some(error),
            Self::Interrupted => None,
            Self::Store(_, error) | Self::Transaction(error) => {
                Some(HandlerError::retry(error).code("transaction"))
            }
        }
    }
}

impl From<Error> for NotCommitted {
    fn from(error: Error) -> Self {
        Self::Transaction(error)
    }
}

impl<E> TxFailure<E> {
    /// Classifies a user's error, which `as_cause` exposes as a standard error. Wrapping hides the
    /// driver's labels, so the whole chain of sources is searched. The outermost error of this
    /// crate or of the driver decides.
    pub fn of_wrapped(error: E, as_cause: impl Fn(&E) -> &(dyn StdError + 'static)) -> Self {
        let known = chain(as_cause(&error)).find_map(|link| match link.downcast_ref::<Error>() {
            Some(ours) => Some(Transient::of(ours)),
            None => link.downcast_ref().map(Transient::of_driver),
        });
        let shows_label = |link| failure::clip(link).contains(TRANSIENT_TRANSACTION_ERROR);
        match known {
            Some(Some(transient)) => Self::Transient(transient),
            None if chain(as_cause(&error)).any(shows_label) => Self::Labelled(error),
            _ => Self::Final(error),
        }
    }

    pub fn map<F>(self, convert: impl FnOnce(E) -> F) -> TxFailure<F> {
        match self {
            Self::Transient(transient) => TxFailure::Transient(transient),
            Self::Labelled(error) => TxFailure::Labelled(convert(error)),
            Self::Final(error) => TxFailure::Final(convert(error)),
        }
    }
}

impl<E: From<Error>> From<Error> for TxFailure<E> {
    fn from(error: Error) -> Self {
        Transient::of(&error).map_or_else(|| Self::Final(error.into()), Self::Transient)
    }
}

impl Transient {
    pub fn of(error: &Error) -> Option<Self> {
        match error {
            Error::Database(error) => Self::of_driver(error),
            Error::Conflict => Some(Self::Conflict),
            other => other.is_transient().then(|| Self::Other(other.to_string())),
        }
    }

    fn of_driver(error: &mongodb::error::Error) -> Option<Self> {
        is_transient_transaction_error(error).then(|| match server_code(&error.kind) {
            Some(WRITE_CONFLICT) => Self::Conflict,
            Some(code) if ENDED.contains(&code) => Self::Ended,
            _ if is_outage(&error.kind) => Self::Outage(failure::clip(&error.kind)),
            _ => Self::Other(failure::clip(&error.kind)),
        })
    }
}
