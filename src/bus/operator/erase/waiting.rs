//! Erases timers, schedules and the documents of the intake. All of them are unfinished work, so
//! erasing one means deleting it.

use std::sync::Arc;

use futures::FutureExt;

use super::contents::{ExportedContents, blank_fields, needs_opening, unopened};
use crate::common::erasure::{Action, DataItem, DataKind, ErasureTally, ErasureTerms};
use crate::common::session::Conn;
use crate::store::{DocumentId, EventTemplate, Origin, Owner, WaitingItem};
use crate::{Operator, RelayBus, Result, limits};

struct WaitingPage {
    origin: Origin,
    owner: Owner,
    ids: Vec<DocumentId>,
    is_mixed: bool,
    terms: Arc<ErasureTerms>,
}

impl<S: Send + 'static> Operator<S> {
    /// The ids of an owner's items of one origin.
    pub(crate) async fn owned(&self, origin: Origin, owner: Owner) -> Result<Vec<DocumentId>> {
        self.query((origin, owner), |bus, conn, (origin, owner)| {
            bus.store().owned(conn, *origin, owner, limits::COUNT as usize)
        })
        .await
    }

    pub(crate) async fn erase_waiting(
        &self,
        (origin, owner): (Origin, Owner),
        ids: Vec<DocumentId>,
        is_mixed: bool,
        terms: Arc<ErasureTerms>,
    ) -> Result<ErasureTally> {
        let page = WaitingPage { origin, owner, ids, is_mixed, terms };
        if !page.terms.may_cancel() {
            return self.query(page, |bus, conn, page| page.erase(bus, conn).boxed()).await;
        }
        // The transaction ensures that the erasure does not delete a timer that has meanwhile been
        // set again for another person, and does not report one that has meanwhile fired.
        self.atomically(page, |bus, conn, page| page.erase(bus, conn).boxed()).await
    }
}

impl WaitingPage {
    async fn erase<S: Send + 'static>(
        &self,
        bus: &RelayBus<S>,
        conn: &mut Conn<'_, S>,
    ) -> Result<ErasureTally> {
        let Self { origin, owner, ids, is_mixed, terms } = self;
        let (mut findings, mut doomed) = (ErasureTally::default(), Vec::new());
        for mut waiting in bus.store().waiting_items(conn, *origin, owner, ids).await? {
            let item = self.item_of(&waiting);
            let event = &mut waiting.event;
            if needs_opening(terms) {
                bus.sealer().open_template(event).await.map_err(|it| unopened(&item, it))?;
            }
            let EventTemplate { tenant, lineage, headers, payload, .. } = event;
            // The fields of a malformed document cannot be read, so it is assumed to hold the data.
            let holds_data = terms.fields.is_empty()
                || blank_fields(&terms.fields, payload, headers, &mut findings)
                || !waiting.is_whole;
            if !holds_data || !terms.takes(&item, *is_mixed, &mut findings) {
                continue;
            }
            if terms.action == Action::Export {
                let contents = ExportedContents::new(tenant.as_deref(), lineage, headers, payload);
                findings.export(&item, contents)?;
            } else if waiting.is_declared {
                findings.erased.declared_schedules.push(item.id);
                continue;
            }
            let erased = &mut findings.erased;
            *match origin {
                Origin::Timers => &mut erased.timers,
                Origin::Schedules => &mut erased.schedules,
                Origin::Intake => &mut erased.intake,
            } += u64::from(terms.may_cancel() || terms.action != Action::Erase);
            if terms.may_cancel() {
                erased.cancelled.push(item);
                doomed.push(waiting.id);
            } else {
                findings.note_unfinished(item, terms);
            }
        }
        if !doomed.is_empty() {
            bus.store().delete_items(conn, *origin, &doomed).await?;
        }
        Ok(findings)
    }

    fn item_of(&self, WaitingItem { id, event, .. }: &WaitingItem) -> DataItem {
        let name = id.value().and_then(|name| Some(name.as_str()?.to_owned()));
        let (kind, name) = match self.origin {
            Origin::Timers => (DataKind::Timer, name),
            Origin::Schedules => (DataKind::Schedule, name),
            Origin::Intake => (DataKind::Intake, None),
        };
        let unless_empty = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        DataItem {
            kind,
            id: name.unwrap_or_else(|| id.as_str().into()),
            key: unless_empty(&event.key),
            event_type: unless_empty(&event.event_type),
            subscriber: None,
        }
    }
}
