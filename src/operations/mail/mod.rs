//! The operations on mail. `without_mail.rs` stands in for this module in a build without mail.

mod find;
mod jobs;
mod queues;
mod repair;

pub(crate) use self::jobs::JobSelection;
pub(crate) use self::queues::MailPauseTarget;
pub(crate) use self::repair::{MailAction, ResolutionName};
