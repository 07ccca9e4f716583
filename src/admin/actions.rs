//! What an operator can change.

use serde_json::json;

use super::input::{RepairKind, ResolutionName, Subject, Tenant};
use super::{Admin, Answer};
use crate::{Deliveries, Operator, Repair};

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
    pub async fn set_paused(&self, subject: &Subject, paused: bool) -> Answer {
        let (operator, Subject { subscriber: id, event_type }) = (self.operator()?, subject);
        match (event_type, paused) {
            (None, true) => operator.pause(id).await?,
            (None, false) => operator.resume(id).await?,
            (Some(name), true) => operator.pause_event_type(id, name).await?,
            (Some(name), false) => operator.resume_event_type(id, name).await?,
        }
        Ok(json!({ "subscriber": id, "type": event_type, "paused": paused }))
    }

    pub async fn set_mail_paused(&self, of: &Tenant, paused: bool) -> Answer {
        let (outbox, scope) = (self.outbox()?, of.scope());
        if paused {
            outbox.pause(scope).await?
        } else {
            outbox.resume(scope).await?
        }
        Ok(json!({ "queue": outbox.queue(), "tenant": of.tenant, "paused": paused }))
    }

    pub async fn resolve(&self, job: &str, resolution: ResolutionName) -> Answer {
        self.outbox()?.resolve(job, resolution.into()).await?;
        self.job(job).await
    }
}
