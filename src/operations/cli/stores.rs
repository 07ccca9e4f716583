//! The stores that the command works on.

use clap::Args;
use mongodb::Database;

use super::environment::database;
#[cfg(feature = "mail")]
use crate::mail::{Outbox, OutboxBuilder, audit::MongoAudit, store::MongoOutbox};
use crate::mongo::{self, checkup};
use crate::operations::Admin;
use crate::{CollectionSchema, MongoEventStore, RelayBus, Result};

#[derive(Args, Clone)]
pub(super) struct Stores {
    /// What the names of the collections begin with [default: relaybus_]. With --bullmq, it is BullMQ's
    /// prefix [default: bull]
    #[arg(long, global = true)]
    pub prefix: Option<String>,
    /// The mail queue
    #[cfg(feature = "mail")]
    #[arg(long, global = true, default_value = "mail")]
    pub queue: String,
    /// Seal the events, timers and schedules from now on, with RELAYBUS_SEALING_KEYS. The store remembers this
    #[cfg(feature = "mail")]
    #[arg(long, global = true)]
    pub seal_events: bool,
}

/// Whether `collections` includes any collection of the store with this `schema`.
fn is_in_use(schema: &[CollectionSchema], collections: &[String]) -> bool {
    schema.iter().any(|it| collections.contains(&it.name))
}

/// Adds the sealing keys from the environment as a standby codec. The keys may be meant only for
/// mail, so they seal events only if the store is already sealed.
fn with_keys(events: MongoEventStore) -> Result<MongoEventStore> {
    #[cfg(feature = "mail")]
    let events = super::keys::codec()?.into_iter().fold(events, MongoEventStore::standby_codec);
    Ok(events)
}

impl Stores {
    /// Opens the bus and the outbox, each only if it exists. This creates nothing, so a mistyped
    /// database or prefix leaves no trace.
    pub async fn admin(&self) -> Result<Admin> {
        let db = database().await?;
        let collections = self.collections(&db).await?;
        let events = self.events(&db);
        let mut admin = Admin::new(None);
        if is_in_use(&events.schema(), &collections) {
            admin.operator = Some(
                RelayBus::new(with_keys(events)?.manual_schema().without_key()).await?.operator(),
            );
        }
        #[cfg(feature = "mail")]
        {
            admin.outbox = self.outbox_in_use(&db, &collections).await?;
        }
        Ok(admin)
    }

    /// The bus, which is set up if need be.
    pub async fn bus(&self) -> Result<RelayBus> {
        RelayBus::new(self.sealing_as_asked().await?).await
    }

    pub async fn sealing_as_asked(&self) -> Result<MongoEventStore> {
        let events = self.events(&database().await?);
        #[cfg(feature = "mail")]
        if self.seal_events {
            let problem = "there is no key; set RELAYBUS_SEALING_KEYS, say to the output of `openssl rand -base64 32`";
            return Ok(events.codec(
                super::keys::codec()?
                    .ok_or_else(|| crate::Error::invalid("--seal-events", problem))?,
            ));
        }
        with_keys(events)
    }

    pub async fn set_up(&self, shard: bool) -> Result<()> {
        let db = database().await?;
        let events = self.events(&db);
        if shard {
            events.shard().await?
        } else {
            events.setup().await?
        };
        #[cfg(feature = "mail")]
        self.set_up_mail(&db, shard).await?;
        #[cfg(feature = "mail")]
        if self.seal_events {
            self.bus().await?;
        }
        Ok(())
    }

    pub async fn schema_in_use(&self, db: &Database) -> Result<Vec<CollectionSchema>> {
        let collections = self.collections(db).await?;
        let schemas = [
            self.events(db).schema(),
            #[cfg(feature = "mail")]
            self.mail(db).schema(),
            #[cfg(feature = "mail")]
            self.audit(db).schema(),
        ];
        Ok(schemas.into_iter().filter(|schema| is_in_use(schema, &collections)).flatten().collect())
    }

    pub fn collection_prefix(&self) -> &str {
        self.prefix.as_deref().unwrap_or(mongo::DEFAULT_PREFIX)
    }

    fn events(&self, db: &Database) -> MongoEventStore {
        MongoEventStore::new(db).prefix(self.collection_prefix())
    }

    pub async fn collections(&self, db: &Database) -> Result<Vec<String>> {
        mongo::check_prefix(self.collection_prefix())?;
        checkup::collection_names(db).await
    }
}

#[cfg(feature = "mail")]
impl Stores {
    /// The outbox, if the database has one. This creates nothing.
    pub async fn outbox_in_use(
        &self,
        db: &Database,
        collections: &[String],
    ) -> Result<Option<Outbox>> {
        if !is_in_use(&self.mail(db).schema(), collections) {
            return Ok(None);
        }
        Ok(Some(self.operators_outbox(db, collections).await?))
    }

    pub fn operators_outbox(&self, db: &Database, collections: &[String]) -> OutboxBuilder {
        let outbox =
            Outbox::builder(self.mail(db).manual_schema()).queue(&self.queue).for_operator();
        let audit = self.audit(db).manual_schema();
        if is_in_use(&audit.schema(), collections) { outbox.audit(audit) } else { outbox }
    }

    async fn set_up_mail(&self, db: &Database, shard: bool) -> Result<()> {
        let mail = self.mail(db);
        let audit = self.audit(db);
        if shard {
            tokio::try_join!(mail.shard(), audit.shard())?;
        } else {
            tokio::try_join!(mail.setup(), audit.setup())?;
        }
        Ok(())
    }

    pub fn mail(&self, db: &Database) -> MongoOutbox {
        MongoOutbox::new(db).prefix(self.collection_prefix())
    }

    pub fn audit(&self, db: &Database) -> MongoAudit {
        MongoAudit::new(db).prefix(self.collection_prefix())
    }
}
