//! What an operator can change.

use serde_json::json;

use super::input::{PauseTarget, RepairKind, Selection};
use super::{Admin, Answer, Refusal, views, with_notes};
use crate::common::pattern;
use crate::{Deliveries, DeliveryState, Error, Operator, Repair, Result, Stats};

impl RepairKind {
    /// Applies `check_takes` to each selected state. If the repair applies to at least one of the
    /// states, the selection may also name states that the repair leads to, which is harmless.
    pub fn check_takes_all(self, states: &[DeliveryState]) -> Result<()> {
        let is_reached = |state| match self {
            Self::Requeue => [DeliveryState::Pending, DeliveryState::Running].contains(&state),
            Self::RunNow => state == DeliveryState::Running,
            Self::Bury => state == DeliveryState::Dead,
            Self::Cancel => state == DeliveryState::Cancelled,
        };
        let takes_any = states.iter().any(|state| self.check_takes(*state).is_ok());
        let mut others = states.iter().filter(|state| !(takes_any && is_reached(**state)));
        others.try_for_each(|state| self.check_takes(*state))
    }

    /// Refuses a state that the repair does not apply to, with an error that says what to do
    /// instead.
    pub fn check_takes(self, state: DeliveryState) -> Result<()> {
        use DeliveryState::{Cancelled, Completed, Dead, Held, Pending, Running};
        let problem = match (self, state) {
            (Self::Requeue, Dead | Held | Cancelled)
            | (Self::Bury, Pending | Running | Held)
            | (Self::RunNow, Pending)
            | (Self::Cancel, Pending | Running | Held | Dead) => return Ok(()),
            (Self::Requeue | Self::RunNow, Completed) => {
                "has been handled; to run it again, use `relaybus replay ID --rerun --since TIME`"
            }
            (Self::Requeue, Pending) => "is queued already; to end its wait, run it now",
            (Self::Requeue | Self::RunNow, Running) => "has started already; wait for its outcome",
            (Self::RunNow, Dead | Held | Cancelled) => "has no wait to end; requeue it",
            (Self::Bury, Dead) => "is a dead letter already, and holds no key; select `held` ones",
            (Self::Bury | Self::Cancel, Completed | Cancelled) => {
                "has ended already; select unfinished ones"
            }
        };
        Err(Error::invalid("state", format!("a {} delivery {problem}", state.as_str())))
    }

    pub fn of<'o, S: Send + 'static>(
        self,
        operator: &'o Operator<S>,
        filter: &Deliveries,
    ) -> Repair<'o> {
        match self {
            Self::Requeue => operator.requeue(filter),
            Self::Bury => operator.bury(filter),
            Self::RunNow => operator.run_now(filter),
            Self::Cancel => operator.cancel(filter),
        }
    }
}

impl<S: Send + 'static> Admin<S> {
    /// A filter for the one selected delivery, if the delivery still has the revision that the user
    /// saw. The filter names the current state, so a repair skips the delivery if its state changes
    /// after this check.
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
        let operator = self.operator()?;
        operator.resume_keeping_type_pauses(subscriber).await?;
        let note = still_paused(&operator.count_up_to(1).stats(subscriber).await?);
        let answer =
            json!({ "subscriber": subscriber, "type": null, "tenant": null, "paused": false });
        Ok(with_notes(answer, Vec::from_iter(note)))
    }

    pub async fn set_paused(&self, target: &PauseTarget, paused: bool) -> Answer {
        let operator = self.operator()?;
        let PauseTarget { subscriber: id, event_type, tenant } = target;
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
        let stats = operator.count_up_to(1).stats(id).await?;
        let note =
            if paused { not_paused(&stats, event_type.as_deref()) } else { still_paused(&stats) };
        let answer =
            json!({ "subscriber": id, "type": event_type, "tenant": tenant, "paused": paused });
        Ok(with_notes(answer, Vec::from_iter(note)))
    }
}

/// A note that names the event types which the pause of a pattern does not stop, because they have
/// a more specific subscription of their own.
fn not_paused(it: &Stats, asked: Option<&str>) -> Option<String> {
    let asked = asked.filter(|_| !it.paused)?;
    let goes_on = |name: &&String| pattern::covers(asked, name) && !it.paused_types.contains(name);
    let names =
        Vec::from_iter(it.event_types.iter().filter(goes_on).map(String::as_str)).join(", ");
    (!names.is_empty()).then(|| format!("Not paused, being subscribed to separately: {names}."))
}

fn still_paused(it: &Stats) -> Option<String> {
    let whole = it.paused.then(|| "the whole subscriber".to_owned());
    let tenants =
        it.tenants.iter().filter(|it| it.paused).map(|it| format!("the tenant {:?}", it.tenant));
    let all = Vec::from_iter(whole.into_iter().chain(it.paused_types.clone()).chain(tenants));
    (!all.is_empty()).then(|| format!("Still paused: {}.", all.join(", ")))
}
