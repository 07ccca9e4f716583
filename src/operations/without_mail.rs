//! What the answers say about mail in a build without it: the same as for a bus with no outbox.

use std::time::SystemTime;

use serde_json::{Value, json};

use super::{Admin, Answer};
use crate::EventRecord;

impl<S> Admin<S> {
    pub fn mail_queue(&self) -> Option<&str> {
        None
    }

    pub(super) async fn mail_stats(&self) -> Answer {
        Ok(Value::Null)
    }

    pub(super) async fn mail_of_event(&self, _event_id: &str) -> Answer {
        Ok(json!([]))
    }

    pub(super) async fn mail_of_key(
        &self,
        _: &[EventRecord],
        _subscriber: Option<&str>,
        _job: Option<&str>,
    ) -> Answer {
        Ok(json!([]))
    }

    pub(super) async fn purged_mail(&self, _: &[EventRecord], _job: Option<&str>) -> Answer {
        Ok(json!([]))
    }

    pub(super) async fn event_of_mail(&self, _job: &str) -> Answer<Option<Option<String>>> {
        Ok(None)
    }

    pub(super) async fn mail_time(&self) -> Answer<SystemTime> {
        Ok(SystemTime::now())
    }
}
