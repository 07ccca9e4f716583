//! The outbox and its audit trail, as the command opens them.

use mongodb::{ClientSession, Database};

use super::keys::with_keys;
use crate::Result;
use crate::mail::audit::MongoAudit;
use crate::mail::store::MongoOutbox;
use crate::mail::{Outbox, OutboxBuilder};
use crate::operations::Admin;
use crate::operations::cli::environment::database;
use crate::operations::cli::stores::{Stores, is_in_use};

/// Where the `mail` commands find their queue.
pub(super) trait MailStore {
    type Session: Send + 'static;

    /// An outbox that sets itself up, with the keys from the environment.
    async fn outbox(&self) -> Result<OutboxBuilder<Self::Session>>;

    async fn admin(&self) -> Result<Admin<Self::Session>>;
}

impl MailStore for Stores {
    type Session = ClientSession;

    async fn outbox(&self) -> Result<OutboxBuilder> {
        let db = database().await?;
        with_keys(Outbox::builder(self.mail(&db)).queue(&self.queue).audit(self.audit(&db)))
    }

    async fn admin(&self) -> Result<Admin> {
        Stores::admin(self).await
    }
}

#[cfg(feature = "bullmq")]
pub(super) struct BullMqQueue<'a> {
    pub store: crate::mail::store::BullMqOutbox,
    pub name: &'a str,
}

#[cfg(feature = "bullmq")]
impl BullMqQueue<'_> {
    fn builder(&self) -> OutboxBuilder<()> {
        Outbox::builder(self.store.clone()).queue(self.name).audit(self.store.clone())
    }
}

#[cfg(feature = "bullmq")]
impl MailStore for BullMqQueue<'_> {
    type Session = ();

    async fn outbox(&self) -> Result<OutboxBuilder<()>> {
        with_keys(self.builder())
    }

    async fn admin(&self) -> Result<Admin<()>> {
        Ok(Admin { outbox: Some(self.builder().for_operator().await?), ..Admin::new(None) })
    }
}

#[cfg(feature = "bullmq")]
pub(super) async fn bullmq_with_keys(url: &str, name: &str) -> Result<Outbox<()>> {
    let store = crate::mail::store::BullMqOutbox::new(url);
    BullMqQueue { store, name }.outbox().await?.for_operator().await
}

#[cfg(not(feature = "bullmq"))]
pub(super) async fn bullmq_with_keys(_url: &str, _name: &str) -> Result<Outbox<()>> {
    Err(without_bullmq())
}

#[cfg(not(feature = "bullmq"))]
pub(super) fn without_bullmq() -> crate::Error {
    crate::Error::invalid("--bullmq", "this command was built without the feature `bullmq`")
}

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
