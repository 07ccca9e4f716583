//! Publishing inside a transaction.

mod append;
mod call;
mod cancel;
mod draft;
mod inherit;
mod key_queues;
mod names;
mod publisher;
mod schedules;
mod scope;
mod stand_ins;
mod timers;
mod transaction;
mod tx;

pub(super) use self::append::Firing;
pub use self::append::Published;
pub use self::cancel::CancelOutcome;
pub(super) use self::draft::Checked;
pub use self::draft::{Draft, IntoDraft};
pub(super) use self::key_queues::KeyQueues;
pub use self::publisher::Publisher;
pub(super) use self::stand_ins::StandIns;
pub use self::timers::When;
pub(super) use self::timers::timer_id;
pub use self::transaction::{Transaction, TxFn};
pub use self::tx::{Joined, Publish, Tx};
