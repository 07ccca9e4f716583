//! The stand-ins for the views of mail in a build without the feature `mail`. The answers keep
//! their fields for mail, which are empty.

pub(crate) type MailQueueView = ();
pub(crate) type ExplainedJob = ();
pub(crate) type PurgedJob = ();
