//! Sessions, and the one way that transactions begin, commit and are tried again.
//!
//! Whoever runs a transaction writes the loop, and [`Attempts`] makes its decisions:
//!
//! ```text
//! loop {
//!     session.begin().await?;
//!     let result = work(&mut session).await;
//!     if let Some(outcome) = attempts.conclude(&mut session, result).await { break outcome }
//! }
//! ```
//!
//! Commits and aborts run in tasks of their own, and a session that is dropped in a transaction is
//! reset. So a cancelled caller never leaves a transaction open.

mod attempts;
mod lease_sessions;
mod owned;
mod transactor;
mod tx_failure;

pub(crate) use self::attempts::Attempts;
pub(crate) use self::lease_sessions::LeaseSessions;
pub(crate) use self::owned::Session;
pub(crate) use self::transactor::{CommitError, Conn, Transactor};
pub(crate) use self::tx_failure::{NotCommitted, Transient, TxFailure};
