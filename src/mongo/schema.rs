//! Creating and checking collections, indexes and validators. No collection or index is dropped here.

use std::time::Duration;

use futures::TryStreamExt;
use mongodb::bson::{Document, doc};
use mongodb::options::{CreateCollectionOptions, ValidationLevel};
use mongodb::{Database, IndexModel};

use super::collection::{CollectionSchema, describe, is_present};
use super::format::{Format, migrate};
use super::{Topology, code_of, validator};
use crate::common::task::{detached, retry_idempotent};
use crate::{Error, Result};

const BAD_VALUE: i32 = 2;
const NAMESPACE_NOT_FOUND: i32 = 26;
const NAMESPACE_EXISTS: i32 = 48;

/// An index on a large collection takes a while to build.
pub(crate) const SETUP_WAIT: Duration = Duration::from_secs(600);

/// The collections of one store.
#[derive(Clone)]
pub(crate) struct Schema {
    pub db: Database,
    pub collections: Vec<CollectionSchema>,
    /// Whether to create missing collections and indexes. Otherwise they are reported as errors.
    pub create: bool,
    /// The stored format, if the store is versioned. An older format is migrated if `create` is
    /// set, and is an error otherwise.
    pub format: Option<Format>,
}

impl Schema {
    pub async fn ensure(&self) -> Result<()> {
        retry_idempotent(SETUP_WAIT, || {
            let schema = self.clone();
            async move { schema.ensure_once().await }
        })
        .await
    }

    async fn ensure_once(&self) -> Result<()> {
        match &self.format {
            Some(format) if self.create => migrate(format).await?,
            Some(format) => format.require_current().await?,
            None => {}
        }
        let each = self.collections.iter().map(|wanted| self.ensure_collection(wanted));
        futures::future::join_all(each).await.into_iter().collect::<Result<()>>()?;
        match &self.format {
            Some(format) => format.stamp().await,
            None => Ok(()),
        }
    }

    /// Shards each collection that has a shard key, after making sure of the schema.
    pub async fn shard(&self) -> Result<()> {
        if Topology::of(&self.db).await? != Topology::Sharded {
            let problem = "this MongoDB is no sharded cluster; connect to a `mongos`";
            return Err(Error::invalid("request to shard", problem));
        }
        self.ensure().await?;
        for CollectionSchema { name, shard_key, .. } in self.collections.clone() {
            let (db, Some(field)) = (self.db.clone(), shard_key) else { continue };
            detached(SETUP_WAIT, async move {
                // `shardCollection` creates the shard key's index only if the collection is empty.
                let key = doc! { field: "hashed" };
                let index = IndexModel::builder().keys(key.clone()).build();
                db.collection::<Document>(&name).create_index(index).await?;
                let command =
                    doc! { "shardCollection": format!("{}.{name}", db.name()), "key": key };
                Ok(db.client().database("admin").run_command(command).await?)
            })
            .await?;
        }
        Ok(())
    }

    /// Passes on the result of a query that has an index hint. If the query failed because the
    /// index is missing, as after a dropped collection, the schema is first recreated or reported
    /// as broken.
    pub async fn check_index<T>(&self, result: mongodb::error::Result<T>) -> Result<T> {
        if result.as_ref().is_err_and(|error| code_of(error) == Some(BAD_VALUE)) {
            self.ensure().await?;
        }
        Ok(result?)
    }

    async fn ensure_collection(&self, wanted: &CollectionSchema) -> Result<()> {
        let name = &wanted.name;
        let collection = self.db.collection::<Document>(name);
        let present: Vec<IndexModel> = match collection.list_indexes().await {
            Ok(indexes) => indexes.try_collect().await?,
            Err(error) if code_of(&error) != Some(NAMESPACE_NOT_FOUND) => return Err(error.into()),
            Err(_) if !self.create => return Err(missing(format!("the collection `{name}`"))),
            // Transactions that create a collection on the fly conflict with each other.
            Err(_) => {
                match self.db.create_collection(name).with_options(options_of(wanted)).await {
                    Err(error) if code_of(&error) != Some(NAMESPACE_EXISTS) => {
                        return Err(error.into());
                    }
                    _ => Vec::new(),
                }
            }
        };
        if !present.is_empty() {
            validator::update(&self.db, wanted, self.create).await?;
        }
        let mut absent = Vec::new();
        for index in &wanted.indexes {
            if !is_present(name, index, &present)? {
                absent.push(index.clone());
            }
        }
        match absent.first() {
            None => Ok(()),
            Some(_) if self.create => Ok(collection.create_indexes(absent).await.map(drop)?),
            Some(index) => Err(missing(format!("the index {} on `{name}`", describe(index)))),
        }
    }
}

/// The validation level is `moderate`, so that a worker can still update a malformed document that
/// is already stored, to mark it as malformed.
fn options_of(wanted: &CollectionSchema) -> CreateCollectionOptions {
    let level = wanted.validator.as_ref().map(|_| ValidationLevel::Moderate);
    CreateCollectionOptions::builder()
        .validator(wanted.validator.clone())
        .validation_level(level)
        .build()
}

fn missing(what: String) -> Error {
    Error::Schema {
        problem: format!("{what} is missing; create it, call `setup`, or run `relaybus setup`"),
    }
}
