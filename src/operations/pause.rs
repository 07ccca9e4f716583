//! Pausing and resuming a subscriber, or one of its event types or tenants.

use super::input::PauseTarget;
use super::views::PauseView;
use super::{Admin, Answer};
use crate::common::pattern;
use crate::{Error, Stats};

impl<S: Send + 'static> Admin<S> {
    pub async fn resume_keeping_type_pauses(
        &self,
        target: PauseTarget,
    ) -> Answer<PauseView<PauseTarget>> {
        let operator = self.operator()?;
        operator.resume_keeping_type_pauses(&target.subscriber).await?;
        let note = still_paused(&operator.count_up_to(1).stats(&target.subscriber).await?);
        Ok(PauseView { target, paused: false, notes: Vec::from_iter(note) })
    }

    pub async fn set_paused(
        &self,
        target: PauseTarget,
        paused: bool,
    ) -> Answer<PauseView<PauseTarget>> {
        let operator = self.operator()?;
        let PauseTarget { subscriber: id, event_type, tenant } = &target;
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
        Ok(PauseView { target, paused, notes: Vec::from_iter(note) })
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
