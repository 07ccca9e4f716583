//! The queries that timers, schedules and the intake share in memory, and the firing leases.

use std::collections::BTreeSet;

use async_trait::async_trait;
use mongodb::bson::{Bson, Document};
use uuid::Uuid;

use super::intake::{id_of, is_waiting, row_of, size_of};
use super::{Conn, MemorySession, ONLY, Step, Tables};
use crate::Result;
use crate::common::clock::Timestamp;
use crate::store::arrival::{self, PARKED};
use crate::store::{
    DocumentId, DueItem, DueOrder, DueQueries, DueQuery, EventTemplate, FiringLeases, Gap,
    LeaseRequest, Origin, Route, StoredSchedule, StoredTimer,
};

#[async_trait]
impl DueQueries<MemorySession> for Tables {
    /// Unlike MongoDB, this sorts a tenant or a key by its text, whichever BSON type it is stored
    /// as.
    async fn due(&self, conn: &mut Conn<'_>, query: &DueQuery<'_>) -> Result<Vec<DueItem>> {
        let is_parked = matches!(query.order, DueOrder::Parked { .. });
        let read = |db: &Step<'_>| {
            let mut found = Vec::new();
            for (mut item, tenant) in self.due_items(db, query.origin, query.due_by) {
                let (group, after) = match &query.order {
                    DueOrder::Oldest { from } if Some(item.moment) < *from => continue,
                    DueOrder::Oldest { .. } => (String::new(), &None),
                    DueOrder::ByTenant { after } => (tenant.unwrap_or_default(), after),
                    DueOrder::Parked { after } => (item.route.as_str().into(), after),
                };
                if item.is_parked == is_parked
                    && Some(group.as_str()) > after.as_ref().and_then(Bson::as_str)
                    && !query.except.contains(&&item.route)
                {
                    item.cursor = Some(group.as_str().into());
                    found.push((group, item));
                }
            }
            found.sort_by(|(a, first), (b, second)| (a, first.moment).cmp(&(b, second.moment)));
            found.into_iter().take(query.limit).map(|(_, item)| item).collect()
        };
        self.client.read(conn.session, "due", read).await
    }

    async fn park(
        &self,
        conn: &mut Conn<'_>,
        origin: Origin,
        ids: &[&DocumentId],
        now: Timestamp,
    ) -> Result<usize> {
        let park_timer = |(timer, event): &(StoredTimer, EventTemplate)| {
            let may_park = timer.due_at <= now && !timer.is_parked;
            may_park.then(|| (StoredTimer { is_parked: true, ..timer.clone() }, event.clone()))
        };
        let park_schedule = |it: &StoredSchedule| {
            let may_park = it.next_at.is_some_and(|at| at <= now) && !it.is_parked;
            may_park.then(|| StoredSchedule { is_parked: true, ..it.clone() })
        };
        let park_document = |it: &Document| {
            let mut parked = it.clone();
            (is_waiting(it) && parked.insert(PARKED, true).is_none()).then_some(parked)
        };
        let write = self.client.write_each(conn.session, "park", ids, |db, id| match origin {
            Origin::Timers => db.edit(self.timers, &row_of(id), park_timer),
            Origin::Schedules => db.edit(self.schedules, &row_of(id), park_schedule),
            Origin::Intake => db.edit(self.intake, &row_of(id), park_document),
        });
        Ok(write.await?.into_iter().map(usize::from).sum())
    }

    async fn take_firing_lease(&self, request: &LeaseRequest<'_>) -> Result<FiringLeases> {
        let LeaseRequest { lease, replaces, now, gap_before } = *request;
        let write = |db: &mut Step<'_>| {
            let mut leases = db.get(self.firing, ONLY).cloned().unwrap_or_default();
            leases.all.retain(|it| !replaces.contains(&it.token));
            let rivals = leases.all.iter().filter(|it| it.origin == lease.origin && it.until > now);
            let taken = BTreeSet::from_iter(rivals.flat_map(|it| &it.routes));
            let mut own = lease.clone();
            own.routes.retain(|route| !taken.contains(route));
            leases.all.push(own);
            if leases.taken_at <= gap_before {
                leases.gaps.push(Gap { from: leases.taken_at, until: now });
                leases.gaps.drain(..leases.gaps.len().saturating_sub(Gap::KEPT));
            }
            leases.taken_at = now;
            db.put(self.firing, ONLY, leases.clone()).map(|()| leases)
        };
        self.client.write_alone("take_firing_lease", write).await
    }

    async fn end_firing_leases(&self, tokens: &[Uuid]) -> Result<()> {
        let without = |leases: &FiringLeases| {
            let mut rest = leases.clone();
            rest.all.retain(|it| !tokens.contains(&it.token));
            Some(rest)
        };
        let write = |db: &mut Step<'_>| db.edit(self.firing, ONLY, without).map(drop);
        self.client.write_alone("end_firing_leases", write).await
    }

    async fn firing_leases(&self) -> Result<FiringLeases> {
        let read = |db: &Step<'_>| db.get(self.firing, ONLY).cloned().unwrap_or_default();
        self.client.read_alone("firing_leases", read).await
    }
}

impl Tables {
    /// All that is due, parked or not, each with its tenant.
    fn due_items(
        &self,
        db: &Step<'_>,
        origin: Origin,
        due_by: Timestamp,
    ) -> Vec<(DueItem, Option<String>)> {
        let of_template = |id: &str, event: &EventTemplate, at: Timestamp, is_parked| {
            let item = DueItem {
                id: DocumentId::of_text(id),
                route: Route::of_key(&event.key),
                event_type: event.event_type.clone(),
                bytes: event.bytes(),
                moment: at.into(),
                is_parked,
                cursor: None,
            };
            (item, event.tenant.clone())
        };
        let of_document = |document: &Document| {
            let id = id_of(document);
            let item = DueItem {
                route: arrival::route_of(document.get("key"), &id),
                id,
                event_type: document.get_str("type").unwrap_or_default().into(),
                bytes: size_of(document),
                moment: arrival::moment_of(document.get("ts")),
                is_parked: document.contains_key(PARKED),
                cursor: None,
            };
            (item, arrival::key_of(document.get("tenant")))
        };
        match origin {
            Origin::Timers => (db.all(self.timers).filter(|(it, _)| it.due_at <= due_by))
                .map(|(it, event)| of_template(&it.id.text(), event, it.due_at, it.is_parked))
                .collect(),
            Origin::Schedules => (db.all(self.schedules))
                .filter_map(|it| Some((it, it.next_at.filter(|at| *at <= due_by)?)))
                .map(|(it, at)| of_template(&it.terms.name, &it.terms.event, at, it.is_parked))
                .collect(),
            Origin::Intake => {
                db.all(self.intake).filter(|it| is_waiting(it)).map(of_document).collect()
            }
        }
    }
}
