//! The stores of a command that runs for long, during which they may come into being.

use std::time::Duration;

use mongodb::Database;
use tokio::sync::Mutex;

use super::environment::database;
use super::stores::Stores;
use crate::operations::Admin;
use crate::{Error, Result};

/// The dashboard says within seconds when the database does not answer.
const PATIENCE: Duration = Duration::from_secs(3);

pub(super) struct FollowedStores {
    stores: Stores,
    db: Database,
    /// The stores as they were opened, and the collections that there were then.
    opened: Mutex<(Vec<String>, Admin)>,
}

impl FollowedStores {
    pub async fn open(stores: Stores) -> Result<Self> {
        let db = database().await?;
        let opened = Mutex::new((collections(&stores, &db).await?, stores.admin().await?));
        Ok(Self { stores, db, opened })
    }

    /// Opens them again if a collection has come or gone.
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
