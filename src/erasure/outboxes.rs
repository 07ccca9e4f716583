//! Which outboxes an erasure covers.

#[cfg(feature = "mail")]
use std::sync::Arc;

use crate::common::task::{DATABASE_WAIT, retry_idempotent};
#[cfg(feature = "mail")]
use crate::mail::{ErasableMail, Outbox, OutboxBuilder, audit::MongoAudit, store::MongoOutbox};
use crate::mongo::outboxes;
use crate::store::Home;
use crate::{Operator, Result};

#[derive(Default)]
pub(super) struct Outboxes {
    /// The outboxes to search. Those that the caller has passed in come first, since they have the
    /// application's codecs and audit sinks.
    #[cfg(feature = "mail")]
    pub open: Vec<Arc<dyn ErasableMail>>,
    /// The locations of the outboxes in the bus's database.
    beside_bus: Vec<String>,
}

impl Outboxes {
    /// Finds and opens the outboxes in the bus's database.
    pub async fn add_those_of<S: Send + 'static>(&mut self, operator: &Operator<S>) -> Result<()> {
        match operator.home() {
            Home::Mongo { db, prefix } => {
                let find =
                    |db, prefix: String| async move { outboxes::beside_bus(&db, &prefix).await };
                let found =
                    retry_idempotent(DATABASE_WAIT, || find(db.clone(), prefix.clone())).await?;
                for outbox in &found.outboxes {
                    self.beside_bus.push(outboxes::location(db, outbox));
                    #[cfg(feature = "mail")]
                    for builder in builders(db, outbox, &found) {
                        self.open.push(Arc::new(builder.with_codec_of(operator.sealer()).await?));
                    }
                }
            }
            #[cfg(all(feature = "testing", feature = "mail"))]
            Home::Memory(stores) => {
                let copy = |store: &Box<dyn std::any::Any + Send>| {
                    store.downcast_ref::<crate::mail::store::memory::MemoryOutbox>().cloned()
                };
                let stores =
                    Vec::from_iter(crate::common::task::lock(stores).iter().filter_map(copy));
                for store in stores {
                    let outbox = Outbox::builder(store).for_operator().await?;
                    self.beside_bus.push(outbox.location());
                    self.open.push(Arc::new(outbox));
                }
            }
            #[cfg(all(feature = "testing", not(feature = "mail")))]
            Home::Memory(_) => {}
        }
        Ok(())
    }

    #[cfg(feature = "mail")]
    pub fn is_beside_bus(&self, location: &str) -> bool {
        self.beside_bus.iter().any(|it| it == location)
    }

    /// The locations of the outboxes that the erasure should cover, but has not opened. It should
    /// cover those that the bus's handlers have `used`, and those in the bus's database.
    pub fn missing(&self, used: Vec<String>) -> Vec<String> {
        let all =
            std::collections::BTreeSet::from_iter(used.into_iter().chain(self.beside_bus.clone()))
                .into_iter();
        #[cfg(feature = "mail")]
        let all =
            all.filter(|location| self.open.iter().all(|outbox| outbox.location() != *location));
        all.collect()
    }
}

/// Builders for the outbox with this prefix, one for each audit trail that the outbox may write to.
/// They create no collections or indexes, so a read-only user can make a dry run.
#[cfg(feature = "mail")]
fn builders(
    db: &mongodb::Database,
    prefix: &str,
    found: &outboxes::MailPrefixes,
) -> Vec<OutboxBuilder> {
    let outbox =
        || Outbox::builder(MongoOutbox::new(db).prefix(prefix).manual_schema()).for_operator();
    let trails =
        found.trails.iter().filter(|trail| *trail == prefix || !found.outboxes.contains(*trail));
    let audited = Vec::from_iter(
        trails.map(|trail| outbox().audit(MongoAudit::new(db).prefix(trail).manual_schema())),
    );
    if audited.is_empty() { vec![outbox()] } else { audited }
}
