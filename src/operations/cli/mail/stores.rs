//! The outbox and its audit trail, as the command opens them.

use mongodb::Database;

use super::keys::with_keys;
use crate::Result;
use crate::mail::audit::MongoAudit;
use crate::mail::store::MongoOutbox;
use crate::mail::{Outbox, OutboxBuilder};
use crate::operations::cli::environment::database;
use crate::operations::cli::stores::{Stores, is_in_use};

impl Stores {
    /// An outbox that sets itself up.
    pub(super) async fn outbox(&self) -> Result<Outbox> {
        self.outbox_builder().await?.await
    }

    /// The same for a worker, which needs no id secret and has no say in the queue's policy.
    pub(super) async fn worker_outbox(&self) -> Result<Outbox> {
        self.outbox_builder().await?.for_operator().await
    }

    async fn outbox_builder(&self) -> Result<OutboxBuilder> {
        let db = database().await?;
        with_keys(Outbox::builder(self.mail(&db)).queue(&self.queue).audit(self.audit(&db)))
    }

    /// The outbox, if the database has one. This creates nothing.
    pub async fn outbox_in_use(
        &self,
        db: &Database,
        collections: &[String],
    ) -> Result<Option<Outbox>> {
        let mail = self.mail(db).manual_schema();
        if !is_in_use(&mail.schema(), collections) {
            return Ok(None);
        }
        let mut outbox = Outbox::builder(mail).queue(&self.queue).for_operator();
        let audit = self.audit(db).manual_schema();
        if is_in_use(&audit.schema(), collections) {
            outbox = outbox.audit(audit);
        }
        Ok(Some(outbox.await?))
    }

    pub async fn set_up_mail(&self, db: &Database, shard: bool) -> Result<()> {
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
        MongoOutbox::new(db).prefix(&self.prefix)
    }

    pub fn audit(&self, db: &Database) -> MongoAudit {
        MongoAudit::new(db).prefix(&self.prefix)
    }
}
