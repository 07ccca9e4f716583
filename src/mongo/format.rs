//! The version of the stored format. `docs/storage.md` describes it.

use mongodb::Collection;
use mongodb::bson::{Bson, Document, doc};

use super::READ_TIME;
use crate::{Error, Result};

/// Raise it when an earlier release would misread what this one writes.
const VERSION: i32 = 1;

/// Refuses a store that a later release has taken over. Says whether it has a version yet.
pub(super) async fn check(home: &Collection<Document>) -> Result<bool> {
    let Some(stored) = home.find_one(doc! { "_id": "format" }).max_time(READ_TIME).await? else {
        return Ok(false);
    };
    let version = stored.get("version").unwrap_or(&Bson::Null);
    let number = version.as_i32().map(f64::from).or(version.as_f64());
    if number == Some(VERSION.into()) || version.as_i64() == Some(VERSION.into()) {
        return Ok(true);
    }
    let problem = format!(
        "`{}` is in format {:.20}, and this release reads format {VERSION}; upgrade relaybus",
        home.name(),
        version.to_string(),
    );
    Err(Error::Format { problem })
}

pub(super) async fn stamp(home: &Collection<Document>) -> Result<()> {
    let version = doc! { "$setOnInsert": { "version": VERSION } };
    Ok(home.update_one(doc! { "_id": "format" }, version).upsert(true).await.map(drop)?)
}
