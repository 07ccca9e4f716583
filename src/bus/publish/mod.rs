//! Publishing inside a transaction.

mod append;
mod cancel;
mod draft;
mod transaction;
mod tx;

pub use self::append::Published;
pub use self::cancel::CancelOutcome;
pub use self::draft::{Draft, IntoDraft};
pub use self::transaction::{Transaction, TxFn};
pub use self::tx::{Joined, Publish, Tx};
