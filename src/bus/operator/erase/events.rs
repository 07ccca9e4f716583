//! Erases one page of events, with the failure texts of their deliveries.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use futures::FutureExt;
use serde::Serialize;

use super::contents::{ExportedContents, blank_fields, needs_opening, unopened};
use crate::bus::operator::events::rows_by_event;
use crate::bus::operator::repair::{RepairAction, Repairer};
use crate::common::erasure::{
    Action, DataItem, DataKind, ErasureTally, ErasureTerms, exported_failure, exported_time,
};
use crate::common::session::Conn;
use crate::store::{Change, DeliveryState, Effect, ErasedPart, Guard, Row, StoredEvent};
use crate::{Failure, Operator, RelayBus, Result};

#[derive(Clone)]
struct EventPage {
    ids: Vec<String>,
    is_mixed: bool,
    terms: Arc<ErasureTerms>,
    /// The ids of the deliveries that the erasure tried to cancel beforehand. Each is reported as
    /// cancelled only if it is in that state.
    tried_to_cancel: HashSet<String>,
}

/// An event that has something to erase, with the erasure already applied to this copy.
struct EventCandidate {
    event: StoredEvent,
    /// Its finished deliveries.
    finished: Vec<Row>,
    /// Its unfinished deliveries and dead letters, which still need the data that is to be erased.
    unfinished: Vec<Row>,
}

impl<S: Send + 'static> Operator<S> {
    pub(crate) async fn erase_events(
        &self,
        ids: Vec<String>,
        is_mixed: bool,
        terms: Arc<ErasureTerms>,
    ) -> Result<ErasureTally> {
        let mut page = EventPage { ids, is_mixed, terms, tried_to_cancel: HashSet::new() };
        if page.terms.action != Action::Erase {
            return self.query(page, |bus, conn, page| page.erase(bus, conn).boxed()).await;
        }
        if page.terms.cancels {
            let reading = page.clone();
            let candidates = self.call(|bus, mut session| async move {
                reading.candidates(&bus, &mut session.conn()?, &mut ErasureTally::default()).await
            });
            let mut by_subscriber = BTreeMap::<_, Vec<_>>::new();
            for row in candidates.await?.into_iter().flat_map(|it| it.unfinished) {
                page.tried_to_cancel.insert(row.target.id.clone());
                by_subscriber.entry(row.subscriber.clone()).or_default().push(row);
            }
            for (subscriber, rows) in by_subscriber {
                let repairer = Repairer::new(&self.bus, &subscriber, RepairAction::Cancel);
                repairer.repair(rows, u64::MAX).await?;
            }
        }
        if !page.terms.fields.is_empty() {
            // The rest of each payload is written back, so this process must know whether the store
            // has been sealed meanwhile. Refreshing the subscriptions also refreshes that state.
            self.bus.subscriptions().await?;
        }
        self.atomically(page, |bus, conn, page| page.erase(bus, conn).boxed()).await
    }
}

impl EventPage {
    /// Erases, counts or exports the page's events. An erasure writes every delivery of each event
    /// that it erases, so that it conflicts with a concurrent requeue or replay of those
    /// deliveries.
    async fn erase<S: Send + 'static>(
        &self,
        bus: &RelayBus<S>,
        conn: &mut Conn<'_, S>,
    ) -> Result<ErasureTally> {
        let (terms, mut findings) = (&*self.terms, ErasureTally::default());
        let (mut events, mut changes) = (Vec::new(), Vec::new());
        for EventCandidate { event, finished, unfinished } in
            self.candidates(bus, conn, &mut findings).await?
        {
            let is_cancelled = |row: &&Row| {
                row.state == DeliveryState::Cancelled
                    && self.tried_to_cancel.contains(&row.target.id)
            };
            let cancelled = finished.iter().filter(is_cancelled).map(delivery_item);
            findings.erased.cancelled.extend(cancelled);
            unfinished.iter().for_each(|row| findings.note_unfinished(delivery_item(row), terms));
            if unfinished.is_empty() || terms.action != Action::Erase {
                events.push(event);
                for Row { target, state, failures, .. } in finished {
                    let effect = if failures.is_empty() {
                        Effect::Touch
                    } else {
                        Effect::ReplaceFailures { failures, answer: None }
                    };
                    changes.push((target, Guard::In(state), effect));
                }
            }
        }
        findings.erased.events = events.len() as u64;
        if terms.action == Action::Erase && !events.is_empty() {
            bus.store().store_contents(conn, &events).await?;
            bus.apply(conn, &Change::group(changes)).await?;
        }
        Ok(findings)
    }

    async fn candidates<S: Send + 'static>(
        &self,
        bus: &RelayBus<S>,
        conn: &mut Conn<'_, S>,
        findings: &mut ErasureTally,
    ) -> Result<Vec<EventCandidate>> {
        let (terms, mut candidates) = (&*self.terms, Vec::new());
        let ids = Vec::from_iter(self.ids.iter().map(String::as_str));
        let events = bus.store().events(conn, &ids).await?;
        let mut by_event = rows_by_event(bus, conn, &events).await?;
        for mut event in events {
            let mut rows = by_event.remove(&event.id).unwrap_or_default();
            let item = event_item(&event);
            if needs_opening(terms) {
                bus.sealer().open_event(&mut event).await.map_err(|it| unopened(&item, it))?;
            }
            if terms.action == Action::Export {
                for row in &mut rows {
                    bus.sealer().open_failures(row).await.map_err(|it| unopened(&item, it))?;
                }
                if !event.is_erased() && terms.takes(&item, self.is_mixed, findings) {
                    export(&item, &event, &rows, findings)?;
                }
                continue;
            }
            let has_changed = erase_contents(&mut event, &terms.fields, findings);
            let mut unfinished = Vec::from_iter(rows.extract_if(.., |row| is_unfinished(row)));
            // Work whose event has none of the fields is left alone.
            unfinished.retain(|_| has_changed || terms.fields.is_empty());
            let had_texts =
                rows.iter_mut().fold(false, |had, row| Failure::erase(&mut row.failures) | had);
            let holds_data = has_changed || had_texts || !unfinished.is_empty();
            if terms.lists_events && terms.owns(&item, self.is_mixed) == Some(true) {
                findings.events.push(item.clone());
            }
            if holds_data && terms.takes(&item, self.is_mixed, findings) {
                candidates.push(EventCandidate { event, finished: rows, unfinished });
            }
        }
        Ok(candidates)
    }
}

/// A dead letter counts as unfinished too, since it may still be requeued.
fn is_unfinished(row: &Row) -> bool {
    !matches!(row.state, DeliveryState::Completed | DeliveryState::Cancelled)
}

/// Erases the event's payload and headers, or only `fields` if any are given. Returns whether there
/// was anything to erase.
fn erase_contents(event: &mut StoredEvent, fields: &[String], findings: &mut ErasureTally) -> bool {
    if event.is_erased() {
        return false;
    }
    if !fields.is_empty() {
        event.erased = Some(ErasedPart::Fields);
        return blank_fields(fields, &mut event.payload, &mut event.headers, findings);
    }
    (event.payload, event.sealed, event.erased) = ("null".into(), None, Some(ErasedPart::Whole));
    event.headers.clear();
    true
}

fn export(
    item: &DataItem,
    event: &StoredEvent,
    rows: &[Row],
    findings: &mut ErasureTally,
) -> Result<()> {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct ExportedEvent<'e> {
        published_at: Option<String>,
        #[serde(flatten)]
        contents: ExportedContents<'e>,
        failures: Vec<serde_json::Value>,
    }
    let failures = rows
        .iter()
        .flat_map(|row| row.failures.iter().chain(row.put_off.iter().flat_map(|it| &it.answer)));
    let exported = ExportedEvent {
        published_at: exported_time(event.at.into()),
        contents: ExportedContents::new(
            event.tenant.as_deref(),
            &event.lineage,
            &event.headers,
            &event.payload,
        ),
        failures: failures.map(exported_failure).collect(),
    };
    findings.export(item, exported)
}

fn event_item(event: &StoredEvent) -> DataItem {
    DataItem {
        kind: DataKind::Event,
        id: event.id.clone(),
        key: event.key.clone(),
        event_type: Some(event.event_type.clone()),
        subscriber: None,
    }
}

fn delivery_item(row: &Row) -> DataItem {
    DataItem {
        kind: DataKind::Delivery,
        id: row.event_id.clone(),
        key: row.route().key().map(Into::into),
        event_type: Some(row.event_type.clone()),
        subscriber: Some(row.subscriber.clone()),
    }
}
