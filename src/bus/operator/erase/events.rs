//! Erases one page of events, with the failure texts of their deliveries.

use std::collections::{BTreeMap, BTreeSet};

use futures::FutureExt;

use super::ErasureMode;
use crate::common::payload::blank;
use crate::common::session::{Conn, Session};
use crate::store::{Change, DeliveryState, Effect, ErasedPart, Guard, Row, StoredEvent};
use crate::{Failure, RelayBus, Result, limits};

pub(super) struct EventPage {
    pub ids: Vec<String>,
    pub fields: Vec<String>,
    pub mode: ErasureMode,
}

#[derive(Default)]
pub(super) struct PageOutcome {
    pub erased: u64,
    /// In deliveries.
    pub unfinished: u64,
    pub fields_found: Option<BTreeSet<String>>,
}

/// A dead letter counts too, since it waits to be requeued.
fn is_unfinished(row: &Row) -> bool {
    !matches!(row.state, DeliveryState::Completed | DeliveryState::Cancelled)
}

impl EventPage {
    pub async fn erase<S: Send + 'static>(
        self,
        bus: RelayBus<S>,
        mut session: Session<S>,
    ) -> Result<PageOutcome> {
        if self.mode.is_dry {
            return self.erase_finished(&bus, &mut session.conn()?).await;
        }
        if self.mode.cancels {
            let mut by_subscriber = BTreeMap::<_, Vec<_>>::new();
            let events = self.read(&bus, &mut session.conn()?).await?;
            for row in events.into_iter().flat_map(|(_, rows)| rows).filter(is_unfinished) {
                by_subscriber.entry(row.subscriber.clone()).or_default().push(row);
            }
            for (subscriber, rows) in by_subscriber {
                bus.operator().cancel_page(subscriber, rows).await?;
            }
        }
        // A session of its own, which sees those cancellations.
        let mut session = bus.session().await?;
        let page = (&self, &bus);
        session
            .transact(&page, |(page, bus), session| {
                async move { page.erase_finished(bus, &mut session.conn()?).await }.boxed()
            })
            .await
    }

    async fn read<S: Send + 'static>(
        &self,
        bus: &RelayBus<S>,
        conn: &mut Conn<'_, S>,
    ) -> Result<Vec<(StoredEvent, Vec<Row>)>> {
        let ids = Vec::from_iter(self.ids.iter().map(String::as_str));
        let events = bus.store().events(conn, &ids).await?;
        let targets = Vec::from_iter(events.iter().flat_map(StoredEvent::targets));
        let mut rows = BTreeMap::<_, Vec<_>>::new();
        for targets in targets.chunks(limits::PAGE_ITEMS) {
            for row in bus.store().full_rows(conn, targets).await? {
                rows.entry(row.event_id.clone()).or_default().push(row);
            }
        }
        let with_rows = |event: StoredEvent| {
            let rows = rows.remove(&event.id).unwrap_or_default();
            (event, rows)
        };
        Ok(events.into_iter().map(with_rows).collect())
    }

    /// It writes every delivery of what it erases, and so conflicts with a requeue or a replay of those.
    async fn erase_finished<S: Send + 'static>(
        &self,
        bus: &RelayBus<S>,
        conn: &mut Conn<'_, S>,
    ) -> Result<PageOutcome> {
        let mut outcome = PageOutcome::default();
        let (mut events, mut changes) = (Vec::new(), Vec::new());
        for (mut event, mut rows) in self.read(bus, conn).await? {
            let unfinished = rows.iter().filter(|row| is_unfinished(row)).count() as u64;
            let mut has_changed = self.erase_contents(&mut event, &mut outcome.fields_found);
            rows.iter_mut().for_each(|row| has_changed |= Failure::erase(&mut row.failures));
            outcome.unfinished += unfinished;
            if has_changed && (unfinished == 0 || self.mode.is_dry) {
                events.push(event);
                changes.extend(rows.into_iter().map(|Row { target, state, failures, .. }| {
                    let effect = if failures.is_empty() {
                        Effect::Touch
                    } else {
                        Effect::ReplaceFailures(failures)
                    };
                    (target, Guard::In(state), effect)
                }));
            }
        }
        outcome.erased = events.len() as u64;
        if !self.mode.is_dry && !events.is_empty() {
            bus.store().store_erased(conn, &events).await?;
            bus.apply(conn, &Change::group(changes)).await?;
        }
        Ok(outcome)
    }

    /// Says whether there was anything to erase.
    fn erase_contents(
        &self,
        event: &mut StoredEvent,
        fields_found: &mut Option<BTreeSet<String>>,
    ) -> bool {
        if event.is_erased() {
            return false;
        }
        if self.fields.is_empty() {
            event.payload = "null".into();
            event.headers.clear();
            event.erased = Some(ErasedPart::Whole);
            return true;
        }
        let before = (event.payload.clone(), event.headers.clone());
        let found = fields_found.get_or_insert_default();
        for field in &self.fields {
            let in_payload = blank::field(&event.payload, field).map(|new| event.payload = new);
            let in_headers = event.headers.get_mut(field).map(String::clear);
            found.extend(in_payload.or(in_headers).map(|()| field.clone()));
        }
        event.erased = Some(ErasedPart::Fields);
        (&before.0, &before.1) != (&event.payload, &event.headers)
    }
}
