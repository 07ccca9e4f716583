//! What may happen to a call on its way to the server and back, and the errors that the driver then gives.

use std::io;
use std::time::Duration;

use futures::future::BoxFuture;
use mongodb::bson::doc;
use mongodb::error::{ErrorKind, TRANSIENT_TRANSACTION_ERROR, WriteFailure};

use crate::Error;

const MAX_TIME_EXPIRED: i64 = 50;
const PRIMARY_STEPPED_DOWN: i32 = 189;
const NO_SUCH_TRANSACTION: i32 = 251;

/// The simulated network between one process and the server.
pub trait Network: Send + Sync + 'static {
    /// Decides the delays and the failure, if any, of the next call, whose name is `call`.
    fn fate(&self, call: &'static str) -> Fate;

    /// What the next call has to wait for before it sets out, if anything.
    fn hold(&self, _call: &'static str) -> Option<BoxFuture<'static, ()>> {
        None
    }

    /// The delay of the next change notifications, or `None` if they are lost.
    fn hint_delay(&self) -> Option<Duration>;

    /// Whether the server lets this process kill sessions.
    fn may_kill_sessions(&self) -> bool;
}

/// What becomes of one call.
#[derive(Clone, Copy, Debug, Default)]
pub struct Fate {
    /// How long its request takes.
    pub there: Duration,
    /// How long a write to several rows outside a transaction pauses halfway.
    pub halfway: Duration,
    /// How long its writes take to reach a majority.
    pub lag: Duration,
    /// How long its answer takes.
    pub back: Duration,
    /// Where its connection drops.
    pub cut: Option<Cut>,
}

/// Where a connection drops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cut {
    /// The server does nothing.
    Request,
    /// A plain write changes only the first half of its rows. Any other call loses its answer.
    Halfway,
    /// The server does all of it.
    Answer,
}

pub(super) fn dropped_connection(in_transaction: bool) -> Error {
    match in_transaction {
        true => transient(PRIMARY_STEPPED_DOWN, "the connection was dropped"),
        false => Error::Database(io::ErrorKind::ConnectionReset.into()),
    }
}

pub(super) fn ended_transaction() -> Error {
    transient(NO_SUCH_TRANSACTION, "the transaction has been aborted")
}

pub(super) fn unconfirmed() -> Error {
    let message = "the primary stepped down".into();
    Error::Unconfirmed { code: PRIMARY_STEPPED_DOWN.into(), message }
}

pub(super) fn waited_too_long() -> Error {
    let message = "an open transaction has locked the row".into();
    Error::Write { code: MAX_TIME_EXPIRED, message }
}

/// Builds a driver error with the transient label. It is a write concern error, since that is the
/// only kind that can be given a label from outside the driver.
fn transient(code: i32, message: &str) -> Error {
    let reply =
        doc! { "code": code, "errmsg": message, "errorLabels": [TRANSIENT_TRANSACTION_ERROR] };
    crate::mongo::decode(reply).map_or(Error::Conflict, |error| {
        Error::Database(ErrorKind::Write(WriteFailure::WriteConcernError(error)).into())
    })
}
