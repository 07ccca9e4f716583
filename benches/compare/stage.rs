//! A fresh database, and the work that a row puts into it.

use anyhow::Result;
use mongodb::bson::doc;
use relaybus::mail::{Mail, MailBuilder, Outbox};
use relaybus::testing::{MongoServer, TestDatabase};
use relaybus::{Draft, RelayBus};

use crate::crew::Crew;
use crate::handlers::{Kind, record_worker};
use crate::tick::{Seen, Tick};
use crate::worker::{bus, worker};

/// How many deliveries are seeded in one transaction.
pub const BATCH: usize = 2000;
const MAIL_BATCH: usize = 1000;

pub struct Stage {
    pub db: TestDatabase,
    pub bus: RelayBus,
    uri: String,
}

impl Stage {
    /// On the shared server, with the subscriber registered.
    pub async fn new() -> Result<Self> {
        Self::on(MongoServer::shared().await?, Kind::Plain).await
    }

    /// With the subscribers of `kind` registered.
    pub async fn on(server: &MongoServer, kind: Kind) -> Result<Self> {
        let db = TestDatabase::at(server.uri()).await?;
        db.create_collection("rows").await?;
        db.create_collection("effects").await?;
        let bus = bus(kind, &db).await?;
        drop(worker(kind, &db, &Seen::default()).await?);
        Ok(Self { uri: server.uri_for(db.name()), db, bus })
    }

    pub async fn start(&self, kind: Kind, processes: usize) -> Result<Crew> {
        Crew::start(self.uri.clone(), kind, processes).await
    }

    pub async fn publish(&self, count: u32, draft: impl Fn(u32) -> Draft + Sync) -> Result<()> {
        self.publish_by(BATCH, count, draft).await
    }

    /// Publishes `batch` events in each transaction.
    pub async fn publish_by(
        &self,
        batch: usize,
        count: u32,
        draft: impl Fn(u32) -> Draft + Sync,
    ) -> Result<()> {
        for start in (0..count).step_by(batch) {
            let drafts = || Vec::from_iter((start..count).take(batch).map(&draft));
            self.bus.transaction(async |tx| tx.publish_all(drafts()).await).await?;
        }
        Ok(())
    }

    pub async fn send(
        &self,
        count: u32,
        finish: impl Fn(u32, MailBuilder) -> MailBuilder,
    ) -> Result<()> {
        let outbox = Outbox::mongo(&self.db).sender("bench@example.com").await?;
        send(&outbox, count, finish).await
    }

    /// Stores the items `0..count` for a worker of `kind`.
    pub async fn seed(&self, kind: Kind, count: u32, keys: Option<u32>) -> Result<()> {
        match kind {
            Kind::Mail => self.send(count, |_, mail| mail).await,
            Kind::Records => {
                record_worker(&self.db, &Seen::default()).create_indexes().await?;
                let record = |n| doc! { "n": n, "padding": Tick::new(n, None).padding, "queue": { "state": "queued" } };
                self.db.collection("records").insert_many((0..count).map(record)).await?;
                Ok(())
            }
            _ => self.publish(count, |n| Tick::new(n, keys).into()).await,
        }
    }
}

pub async fn send<S: Send + 'static>(
    outbox: &Outbox<S>,
    count: u32,
    finish: impl Fn(u32, MailBuilder) -> MailBuilder,
) -> Result<()> {
    let mail = |n: u32| {
        let mail = Mail::with_subject(n.to_string()).text("x".repeat(200));
        finish(n, mail.to("to@example.com")).build()
    };
    for start in (0..count).step_by(MAIL_BATCH) {
        let mails = (start..count).take(MAIL_BATCH).map(mail).collect::<Result<_, _>>()?;
        outbox.send_all(mails).await?;
    }
    Ok(())
}
