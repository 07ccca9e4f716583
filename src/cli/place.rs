//! The stores that the command works on.

use mongodb::{ClientSession, Database};

use super::environment::{database, with_keys};
use crate::admin::Admin;
use crate::mail::audit::MongoAudit;
use crate::mail::store::MongoOutbox;
use crate::mail::{Outbox, OutboxBuilder};
use crate::mongo::{self, checkup};
use crate::{CollectionSchema, MongoEventStore, RelayBus, Result, limits};

/// Where in the database things are.
pub(super) struct Place {
    pub prefix: String,
    pub queue: String,
}

/// Which stores a database has.
struct Stores {
    bus: Option<MongoEventStore>,
    mail: Option<MongoOutbox>,
    audit: Option<MongoAudit>,
}

impl Place {
    /// An outbox that sets itself up.
    pub async fn outbox(&self) -> Result<Outbox> {
        self.outbox_builder().await?.await
    }

    /// The same for a worker, which needs no id secret and has no say in the queue's policy.
    pub async fn worker_outbox(&self) -> Result<Outbox> {
        self.outbox_builder().await?.for_operator().await
    }

    async fn outbox_builder(&self) -> Result<OutboxBuilder> {
        let (_, mail, audit) = self.stores(&database().await?);
        with_keys(Outbox::builder(mail).queue(&self.queue).audit(audit))
    }

    /// Whatever is there. Looking creates nothing, so a mistyped name leaves no trace.
    pub async fn admin(&self) -> Result<Admin<ClientSession>> {
        let Stores { bus, mail, audit } = self.stores_in_use(&database().await?).await?;
        let mut admin = Admin { operator: None, outbox: None, count_limit: limits::COUNT };
        if let Some(bus) = bus {
            admin.operator = Some(RelayBus::new(bus.manual_schema()).await?.operator());
        }
        if let Some(mail) = mail {
            let outbox = Outbox::builder(mail.manual_schema()).queue(&self.queue).for_operator();
            let audit = audit.map(MongoAudit::manual_schema);
            admin.outbox = Some(audit.into_iter().fold(outbox, OutboxBuilder::audit).await?);
        }
        Ok(admin)
    }

    pub async fn set_up(&self, shard: bool) -> Result<()> {
        let (bus, mail, audit) = self.stores(&database().await?);
        if shard {
            return tokio::try_join!(bus.shard(), mail.shard(), audit.shard()).map(drop);
        }
        tokio::try_join!(bus.setup(), mail.setup(), audit.setup()).map(drop)
    }

    pub async fn schema_in_use(&self, db: &Database) -> Result<Vec<CollectionSchema>> {
        let Stores { bus, mail, audit } = self.stores_in_use(db).await?;
        let all =
            [bus.map(|it| it.schema()), mail.map(|it| it.schema()), audit.map(|it| it.schema())];
        Ok(all.into_iter().flatten().flatten().collect())
    }

    fn stores(&self, db: &Database) -> (MongoEventStore, MongoOutbox, MongoAudit) {
        let prefix = &self.prefix;
        (
            MongoEventStore::new(db).prefix(prefix),
            MongoOutbox::new(db).prefix(prefix),
            MongoAudit::new(db).prefix(prefix),
        )
    }

    async fn stores_in_use(&self, db: &Database) -> Result<Stores> {
        mongo::check_prefix(&self.prefix)?;
        let (names, (bus, mail, audit)) = (checkup::collection_names(db).await?, self.stores(db));
        let exists =
            |schema: Vec<CollectionSchema>| schema.iter().any(|it| names.contains(&it.name));
        Ok(Stores {
            bus: exists(bus.schema()).then_some(bus),
            mail: exists(mail.schema()).then_some(mail),
            audit: exists(audit.schema()).then_some(audit),
        })
    }
}
