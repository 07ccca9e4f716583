//! What an operator can change.

use serde_json::json;

use super::input::{RepairKind, Selection, Subject};
use super::{Admin, Answer, Refusal, views};
use crate::{Deliveries, Error, Operator, Repair};

impl RepairKind {
    pub fn of<'o, S: Send + 'static>(
        self,
        operator: &'o Operator<S>,
        filter: &Deliveries,
    ) -> Repair<'o, S> {
        match self {
            Self::Requeue => operator.requeue(filter),
            Self::Bury => operator.bury(filter),
            Self::RunNow => operator.run_now(filter),
            Self::Cancel => operator.cancel(filter),
        }
    }
}

impl<S: Send + 'static> Admin<S> {
    /// A filter for the one selected delivery, if that still has the revision that the user saw.
    /// It names the state, so a repair passes over the delivery if somebody moves it on after this.
    pub async fn delivery_as_seen(
        &self,
        selection: Selection,
        revision: &str,
    ) -> Answer<Deliveries> {
        if selection.subscriber.is_none() || selection.event.is_none() {
            let problem = "it belongs to one delivery; select that by `subscriber` and `event`";
            return Err(Error::invalid("revision", problem).into());
        }
        let filter = selection.filter()?;
        match self.operator()?.list(&filter).await?.items.first() {
            Some(found) if views::delivery(found)["revision"] == revision => {
                Ok(filter.state(found.state))
            }
            _ => Err(Refusal::Stale("delivery")),
        }
    }

    pub async fn resume_keeping_type_pauses(&self, subscriber: &str) -> Answer {
        self.operator()?.resume_keeping_type_pauses(subscriber).await?;
        Ok(json!({ "subscriber": subscriber, "type": null, "tenant": null, "paused": false }))
    }

    pub async fn set_paused(&self, subject: &Subject, paused: bool) -> Answer {
        let operator = self.operator()?;
        let Subject { subscriber: id, event_type, tenant } = subject;
        match (event_type, tenant, paused) {
            (None, None, true) => operator.pause(id).await?,
            (None, None, false) => operator.resume(id).await?,
            (Some(name), None, true) => operator.pause_event_type(id, name).await?,
            (Some(name), None, false) => operator.resume_event_type(id, name).await?,
            (None, Some(tenant), true) => operator.pause_tenant(id, tenant).await?,
            (None, Some(tenant), false) => operator.resume_tenant(id, tenant).await?,
            (Some(_), Some(_), _) => {
                let problem = "it is for an event type or for a tenant; name only one";
                return Err(Error::invalid("pause", problem).into());
            }
        }
        Ok(json!({ "subscriber": id, "type": event_type, "tenant": tenant, "paused": paused }))
    }
}
