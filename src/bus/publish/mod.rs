//! Publishing inside a transaction.

mod append;
mod call;
mod cancel;
mod draft;
mod key_queues;
mod publisher;
mod stand_ins;
mod transaction;
mod tx;

pub use self::append::Published;
pub use self::cancel::CancelOutcome;
pub use self::draft::{Draft, IntoDraft};
pub(super) use self::key_queues::KeyQueues;
pub use self::publisher::Publisher;
pub(super) use self::stand_ins::StandIns;
pub use self::transaction::{Transaction, TxFn};
pub(super) use self::tx::ENDED_BY_HANDLER;
pub use self::tx::{Joined, Publish, Tx};
