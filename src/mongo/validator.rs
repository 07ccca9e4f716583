//! Keeping a collection's validator current.
//!
//! It is missing if somebody's insert has created the collection, and outdated after an upgrade. Storing it takes
//! the privilege `collMod`, which the role `readWrite` lacks.

use futures::TryStreamExt;
use mongodb::Database;
use mongodb::bson::doc;

use super::{CollectionSchema, is_not_offered};
use crate::Result;

/// Stores the validator if it is outdated and `may_write`. If it stays outdated, the log says what to do.
pub(super) async fn update(
    db: &Database,
    wanted: &CollectionSchema,
    may_write: bool,
) -> Result<()> {
    if !is_outdated(db, wanted).await? {
        return Ok(());
    }
    if may_write {
        let change = doc! { "collMod": &wanted.name, "validator": &wanted.validator, "validationLevel": "moderate" };
        match db.run_command(change).await {
            Err(error) if is_not_offered(&error) => {}
            Err(error) => return Err(error.into()),
            Ok(_) => {
                tracing::info!(
                    collection = wanted.name,
                    "stored the current validator, in place of any other"
                );
                return Ok(());
            }
        }
    }
    tracing::warn!("{}", problem(wanted));
    Ok(())
}

/// Whether the collection lacks the current validator. A validator is identified by the title of
/// its JSON schema, so it still counts as current if a user adds rules to it. Returns `false` if
/// the user may not list collections.
pub(super) async fn is_outdated(db: &Database, wanted: &CollectionSchema) -> Result<bool> {
    let schema = wanted.validator.as_ref().and_then(|it| it.get_document("$jsonSchema").ok());
    let Some(title) = schema.and_then(|it| it.get_str("title").ok()) else { return Ok(false) };
    let listed = match db.list_collections().filter(doc! { "name": &wanted.name }).await {
        Err(error) if is_not_offered(&error) => None,
        listed => listed?.try_next().await?,
    };
    Ok(listed
        .is_some_and(|it| !it.options.validator.unwrap_or_default().to_string().contains(title)))
}

pub(super) fn problem(wanted: &CollectionSchema) -> String {
    format!(
        "the validator of `{}` is missing or from an earlier release, so it may let malformed documents in and refuse \
         good ones; run `relaybus setup`, or call `setup`, as a user who may run `collMod`, as with the role `dbAdmin`",
        wanted.name
    )
}
