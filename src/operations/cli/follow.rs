//! The stores of a long-running command. They are reopened when collections are created or dropped,
//! since the bus or the outbox may be set up only after the command has started.

use std::time::Duration;

use mongodb::Database;
use tokio::sync::Mutex;

use super::environment::database;
use super::stores::Stores;
use crate::operations::Admin;
use crate::{Error, Result};

/// The timeout for listing the collections. It is short, so that the dashboard reports within
/// seconds that the database does not answer.
const PATIENCE: Duration = Duration::from_secs(3);

pub(super) struct ReopeningStores {
    stores: Stores,
    db: Database,
    /// The names of the collections at the time when the stores were opened, and the opened stores.
    opened: Mutex<(Vec<String>, Admin)>,
}

impl ReopeningStores {
    pub async fn open(stores: Stores) -> Result<Self> {
        let db = database().await?;
        let opened = Mutex::new((collections(&stores, &db).await?, stores.admin().await?));
        Ok(Self { stores, db, opened })
    }

    /// Returns the stores, after reopening them if a collection has been created or dropped.
    pub async fn admin(&self) -> Result<Admin> {
        let listing = tokio::time::timeout(PATIENCE, collections(&self.stores, &self.db));
        let collections = listing.await.map_err(|_| Error::Timeout { limit: PATIENCE })??;
        let mut opened = self.opened.lock().await;
        if opened.0 != collections {
            *opened = (collections, self.stores.admin().await?);
        }
        Ok(opened.1.clone())
    }
}

async fn collections(stores: &Stores, db: &Database) -> Result<Vec<String>> {
    let mut names = stores.collections(db).await?;
    names.sort();
    Ok(names)
}
