//! What an event, a timer or a schedule inherits from whatever has caused it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::scope::TxScope;
use crate::Result;
use crate::common::lineage::{self, Ancestor, Lineage, LineageRegistry, SharedLineage};
use crate::common::task::handling::Handling;
use crate::store::{EventTemplate, PAYLOADS_AT_ONCE};

/// The fields of a new event, timer or schedule that inheritance reads or fills in.
pub(super) struct Heir<'h> {
    pub key: Option<&'h str>,
    pub tenant: &'h mut Option<String>,
    /// The cause that its publisher has named.
    pub cause: Option<&'h str>,
    /// The labels that its publisher has given it, to which the inherited ones are added.
    pub lineage: &'h mut Lineage,
}

/// Fills in the tenant and the lineage of each heir. This makes no call to the store if the
/// publisher is not a handler and names no cause.
pub(super) async fn inherit<S: Send + 'static>(
    scope: &mut TxScope<'_, S>,
    heirs: Vec<Heir<'_>>,
) -> Result<()> {
    let handling = scope.handling();
    let causes =
        lineages_of(scope, heirs.iter().filter_map(|it| it.cause).collect(), handling.as_deref())
            .await?;
    let mut overflows = BTreeMap::new();
    for Heir { key, tenant, cause, lineage } in heirs {
        let of_cause = cause.and_then(|id| causes.get(id));
        lineage.extend(of_cause.into_iter().flatten().cloned());
        if let Some(handling) = &handling {
            *tenant = tenant.take().or_else(|| handling.tenant.clone());
            lineage.extend(handling.inheritance(of_cause.is_some()).await?);
        }
        if !lineage.is_empty() {
            overflows.extend(SharedLineage::overflow_of(lineage).map(|it| (it.label.clone(), it)));
            lineage::own_labels(key, tenant.as_deref()).for_each(|own| _ = lineage.remove(&own));
        }
    }
    for shared in overflows.into_values() {
        let bus = scope.bus.clone();
        scope.outside(async move { bus.share(shared).await }).await?;
    }
    Ok(())
}

/// Like [`inherit`], for a timer or a schedule. It also loads the subscriptions,
/// which is how this process learns whether the store is sealed.
pub(super) async fn inherit_for_later<S: Send + 'static>(
    scope: &mut TxScope<'_, S>,
    event: &mut EventTemplate,
) -> Result<()> {
    scope.subscriptions().await?;
    let EventTemplate { key, tenant, causation_id, lineage, .. } = event;
    inherit(scope, vec![Heir { key: Some(key), tenant, cause: causation_id.as_deref(), lineage }])
        .await
}

/// What each of these events passes on. An id that belongs to no event is left out.
async fn lineages_of<S: Send + 'static>(
    scope: &mut TxScope<'_, S>,
    mut ids: BTreeSet<&str>,
    handling: Option<&Handling>,
) -> Result<HashMap<String, Lineage>> {
    let entry = |event: &dyn Ancestor| (event.id().to_owned(), event.passed_on());
    let handled = handling.iter().flat_map(|it| &it.events).filter(|event| ids.remove(event.id()));
    let mut lineages = HashMap::from_iter(handled.map(|event| entry(&**event)));
    for ids in Vec::from_iter(ids).chunks(PAYLOADS_AT_ONCE) {
        let events =
            scope.state.track(scope.bus.store().envelopes_of(&mut scope.conn, ids)).await?;
        lineages.extend(events.iter().map(|event| entry(event)));
    }
    Ok(lineages)
}
