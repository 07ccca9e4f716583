//! Events, with what became of them.

use std::collections::BTreeMap;
#[cfg(all(feature = "dashboard", feature = "mail"))]
use std::collections::HashMap;
use std::time::SystemTime;

use super::{Delivery, Events, Operator};
use crate::common::clock::Timestamp;
use crate::common::lineage::Label;
use crate::common::session::Conn;
use crate::store::{EventPlace, EventQuery, Row, StoredEvent};
use crate::{Headers, List, RelayBus, Result, TraceContext, limits};

/// An event as it is stored.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EventRecord {
    /// Its id.
    pub id: String,
    /// The name that it was published under.
    pub event_type: String,
    /// Its key.
    pub key: Option<String>,
    /// Its tenant.
    pub tenant: Option<String>,
    /// Its [subjects](crate::Event::subjects), with those that it has inherited.
    pub subjects: Vec<String>,
    /// Its place among the events of its key.
    pub sequence: Option<u64>,
    /// When it was published.
    pub published_at: SystemTime,
    /// The end of its delay.
    pub delayed_until: Option<SystemTime>,
    /// Whether its publisher cancelled it.
    pub cancelled: bool,
    /// Whether its contents, or some of its fields, have been [erased](Operator::erase_key).
    pub erased: bool,
    /// Whether its payload and headers are left out because they are sealed and were not decrypted.
    pub sealed: bool,
    /// Its [correlation id](crate::Context::correlation_id).
    pub correlation_id: String,
    /// Its [causation id](crate::Context::causation_id).
    pub causation_id: Option<String>,
    /// Its publisher's trace context.
    pub trace: Option<TraceContext>,
    /// Its headers. A list leaves them out.
    pub headers: Headers,
    /// Its payload as JSON. A list leaves it out.
    pub payload: Option<String>,
    /// Its deliveries, by subscriber.
    pub deliveries: Vec<Delivery>,
}

impl<S: Send + 'static> Operator<S> {
    /// One event, unless there is none or it has been purged.
    pub async fn event(&self, id: &str) -> Result<Option<EventRecord>> {
        limits::check_id("event id", id, limits::ID_BYTES)?;
        let (id, operator) = (id.to_owned(), self.clone());
        self.call(|bus, mut session| async move {
            let conn = &mut session.conn()?;
            let found = bus.store().events(conn, &[&id]).await?;
            Ok(operator.records(conn, found).await?.pop())
        })
        .await
    }

    /// Lists events, latest first.
    pub fn events(&self, filter: &Events) -> List<'_, EventRecord> {
        let filter = filter.clone();
        let read = move |limit, after: Option<(i64, String, i64)>| {
            let operator = self.clone();
            self.call(move |bus, mut session| async move {
                let conn = &mut session.conn()?;
                let mut query = filter.query(limit)?;
                query.after =
                    after.map(|(at, id, sequence)| EventPlace { at: Timestamp(at), id, sequence });
                let found = bus.store().search(conn, &query).await?;
                let brief = |it| EventRecord { payload: None, headers: Headers::new(), ..it };
                Ok(operator.records(conn, found).await?.into_iter().map(brief).collect())
            })
        };
        List::new(read, |it| {
            let sequence = it.sequence.unwrap_or(0).cast_signed();
            (Timestamp::from(it.published_at).0, it.id.clone(), sequence)
        })
    }

    /// The key of each of these events that is retained and has one.
    #[cfg(all(feature = "dashboard", feature = "mail"))]
    pub(crate) async fn keys_of(&self, ids: Vec<String>) -> Result<HashMap<String, String>> {
        self.call(|bus, mut session| async move {
            let mut keys = HashMap::new();
            for ids in ids.chunks(crate::store::PAYLOADS_AT_ONCE) {
                let ids = Vec::from_iter(ids.iter().map(String::as_str));
                let events = bus.store().contents(&mut session.conn()?, &ids).await?;
                keys.extend(events.into_iter().filter_map(|it| Some((it.id, it.key?))));
            }
            Ok(keys)
        })
        .await
    }

    /// A page of events, perhaps without their payloads and headers.
    pub(crate) async fn search(&self, query: EventQuery) -> Result<Vec<StoredEvent>> {
        self.query(query, |bus, conn, query| bus.store().search(conn, query)).await
    }

    async fn records(
        &self,
        conn: &mut Conn<'_, S>,
        events: Vec<StoredEvent>,
    ) -> Result<Vec<EventRecord>> {
        let mut rows = rows_by_event(&self.bus, conn, &events).await?;
        let mut records = Vec::new();
        for mut event in events {
            let _ = self.sealer.open_event(&mut event).await;
            let mut deliveries = Vec::new();
            for row in rows.remove(&event.id).unwrap_or_default() {
                deliveries.push(Delivery::of(self.shown(row).await));
            }
            deliveries.sort_by(|a, b| a.subscriber.cmp(&b.subscriber));
            records.push(EventRecord {
                id: event.id,
                event_type: event.event_type,
                sequence: event.key.as_ref().and(event.sequence.try_into().ok()),
                key: event.key,
                tenant: event.tenant,
                published_at: event.at.into(),
                delayed_until: event.delayed_until.map(Into::into),
                cancelled: event.cancelled,
                erased: event.erased.is_some(),
                correlation_id: event.correlation_id,
                causation_id: event.causation_id,
                trace: event.trace,
                headers: event.headers,
                subjects: Label::Subject.among(&event.lineage).map(Into::into).collect(),
                sealed: event.sealed.is_some(),
                payload: Some(event.payload).filter(|_| event.sealed.is_none()),
                deliveries,
            });
        }
        Ok(records)
    }
}

/// The deliveries of these events with their failures, by the id of their event.
pub(super) async fn rows_by_event<S: Send + 'static>(
    bus: &RelayBus<S>,
    conn: &mut Conn<'_, S>,
    events: &[StoredEvent],
) -> Result<BTreeMap<String, Vec<Row>>> {
    let targets = Vec::from_iter(events.iter().flat_map(StoredEvent::targets));
    let mut rows = BTreeMap::<_, Vec<_>>::new();
    for targets in targets.chunks(limits::PAGE_ITEMS) {
        for row in bus.store().full_rows(conn, targets).await? {
            rows.entry(row.event_id.clone()).or_default().push(row);
        }
    }
    Ok(rows)
}
