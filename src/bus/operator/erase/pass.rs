//! One walk over an owner's events and all that they have caused.

use std::collections::BTreeSet;

use super::events::EventPage;
use super::{Erased, Erasure, ErasureMode};
use crate::Result;
use crate::store::{EventPlace, EventQuery, PAYLOADS_AT_ONCE, StoredEvent, TimersOf, Whose};

pub(super) struct Pass<'e, S> {
    erasure: &'e Erasure<'e, S>,
    mode: ErasureMode,
    pub total: Erased,
    /// Those of the erasure's fields that some event has. It is absent until a payload has been seen.
    pub fields_found: Option<BTreeSet<String>>,
}

impl<'e, S: Send + 'static> Pass<'e, S> {
    pub async fn run(erasure: &'e Erasure<'e, S>, mode: ErasureMode) -> Result<Self> {
        let mut pass = Self { erasure, mode, total: Erased::default(), fields_found: None };
        // These first, since each can become an event.
        pass.intake().await?;
        pass.timers(TimersOf::Owner(erasure.owner.clone())).await?;
        pass.walk().await?;
        for dependent in &erasure.dependents {
            dependent.erase_rest(&erasure.owner, mode, &mut pass.total).await?;
        }
        Ok(pass)
    }

    /// An event has one cause, so leaving out the owner's own among the consequences visits each once. The
    /// latest come first, so that a key which a cancellation frees has nothing left to run.
    async fn walk(&mut self) -> Result<()> {
        let Erasure { operator, owner, .. } = self.erasure;
        let any = EventQuery::latest(PAYLOADS_AT_ONCE);
        let mut queries = vec![match owner.clone() {
            Whose::Key(key) => EventQuery { key: Some(key), ..any.clone() },
            Whose::Tenant(tenant) => EventQuery { tenant: Some(tenant), ..any.clone() },
        }];
        while let Some(query) = queries.pop() {
            let mut events = operator.search(query.clone()).await?;
            let rest = events.get(PAYLOADS_AT_ONCE - 1).map(EventPlace::of);
            if query.causes.is_some() {
                events.retain(|it| !owner.has(it.key.as_deref(), it.tenant.as_deref()));
            }
            queries.extend(rest.map(|last| EventQuery { after: Some(last), ..query }));
            if !events.is_empty() {
                let ids = Vec::from_iter(events.iter().map(|event| event.id.clone()));
                self.page(&events, &ids).await?;
                queries.push(EventQuery { causes: Some(ids), ..any.clone() });
            }
        }
        Ok(())
    }

    async fn page(&mut self, events: &[StoredEvent], ids: &[String]) -> Result<()> {
        let Erasure { operator, owner, fields, dependents, .. } = self.erasure;
        let page = EventPage { ids: ids.into(), fields: fields.clone(), mode: self.mode };
        let outcome = operator.call(|bus, session| page.erase(bus, session)).await?;
        self.total.events += outcome.erased;
        self.total.unfinished += outcome.unfinished;
        if let Some(found) = outcome.fields_found {
            self.fields_found.get_or_insert_default().extend(found);
        }
        self.timers(TimersOf::Causes(ids.into(), owner.clone())).await?;
        for dependent in dependents {
            dependent.erase_for_events(events, owner, self.mode, &mut self.total).await?;
        }
        Ok(())
    }

    async fn timers(&mut self, which: TimersOf) -> Result<()> {
        let deletes = self.deletes();
        let count = self.erasure.operator.call(|bus, mut session| async move {
            let conn = &mut session.conn()?;
            if deletes {
                bus.store().delete_timers_of(conn, &which).await
            } else {
                bus.store().count_timers(conn, &which).await
            }
        });
        let count = count.await?;
        self.total.timers += count;
        self.total.unfinished += if deletes { 0 } else { count };
        Ok(())
    }

    async fn intake(&mut self) -> Result<()> {
        let (deletes, owner) = (self.deletes(), self.erasure.owner.clone());
        let count = self.erasure.operator.call(|bus, mut session| async move {
            let conn = &mut session.conn()?;
            if deletes {
                bus.store().delete_arrivals_of(conn, &owner).await
            } else {
                bus.store().count_arrivals_of(conn, &owner).await
            }
        });
        self.total.intake = count.await?;
        self.total.unfinished += if deletes { 0 } else { self.total.intake };
        Ok(())
    }

    fn deletes(&self) -> bool {
        self.mode.cancels && !self.mode.is_dry
    }
}
