//! A database for one test.

use std::ops::Deref;
use std::time::Duration;

use mongodb::options::ClientOptions;
use mongodb::{Client, Database};
use uuid::Uuid;

use super::{MongoServer, stray_writes};
use crate::Result;

const DROP_WAIT: Duration = Duration::from_secs(5);

/// A randomly named database on the [shared](MongoServer::shared) server. It is dropped with this
/// value, since each one holds files open on the server.
pub struct TestDatabase {
    database: Database,
    uri: String,
}

impl TestDatabase {
    /// A fresh database, with a client of its own.
    pub async fn new() -> Result<Self> {
        Self::at(MongoServer::shared().await?.uri()).await
    }

    /// Like [`new`](Self::new), but on the server at `uri`.
    pub async fn at(uri: &str) -> Result<Self> {
        Self::on(uri, ClientOptions::parse(uri).await?)
    }

    /// A fresh database whose client panics if code inside a transaction writes without the
    /// transaction's session.
    pub(super) async fn refusing_stray_writes() -> Result<Self> {
        let uri = MongoServer::shared().await?.uri();
        let mut options = ClientOptions::parse(uri).await?;
        options.command_event_handler = Some(stray_writes::monitor());
        Self::on(uri, options)
    }

    fn on(uri: &str, options: ClientOptions) -> Result<Self> {
        // Atlas's shared tiers allow a name of 38 bytes.
        let name = format!("relaybus_test_{:.24}", Uuid::new_v4().simple().to_string());
        Ok(Self { database: Client::with_options(options)?.database(&name), uri: uri.into() })
    }
}

impl Deref for TestDatabase {
    type Target = Database;

    fn deref(&self) -> &Database {
        &self.database
    }
}

impl Drop for TestDatabase {
    fn drop(&mut self) {
        // The test's runtime, and with it the client, may be shutting down. So this uses a runtime
        // and a client of its own, on a new thread, since runtimes cannot be nested.
        let uri = self.uri.clone();
        let name = self.database.name().to_owned();
        let dropping = async move { Client::with_uri_str(uri).await?.database(&name).drop().await };
        let thread = std::thread::spawn(move || {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().ok()?;
            runtime.block_on(async { tokio::time::timeout(DROP_WAIT, dropping).await }).ok()?.ok()
        });
        if !matches!(thread.join(), Ok(Some(()))) {
            tracing::warn!(database = self.database.name(), "a test database could not be dropped");
        }
    }
}

opaque_debug!(TestDatabase);
