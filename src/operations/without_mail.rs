//! The stand-in for `operations::mail` in a build without the feature `mail`. It answers as for a
//! bus with no outbox.

use std::time::SystemTime;

use super::search::{FoundMail, MailSearch};
use super::views::MailQueueView;
use super::{Admin, Answer};

impl<S> Admin<S> {
    pub fn mail_queue(&self) -> Option<&str> {
        None
    }

    pub(super) async fn mail_stats(&self) -> Answer<Vec<MailQueueView>> {
        Ok(Vec::new())
    }

    pub(super) async fn find_mail(&self, _: MailSearch<'_>) -> Answer<FoundMail> {
        Ok(FoundMail::default())
    }

    pub(super) async fn event_of_mail(&self, _job: &str) -> Answer<Option<Option<String>>> {
        Ok(None)
    }

    pub(super) async fn mail_time(&self) -> Answer<SystemTime> {
        Ok(SystemTime::now())
    }
}
