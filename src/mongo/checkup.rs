//! Checks on a whole MongoDB deployment, for the command-line tool.

use std::collections::BTreeSet;

use mongodb::Database;
use mongodb::bson::{Bson, Document, doc};
use uuid::Uuid;

use super::{CollectionSchema, Schema, Topology, hello, kill_sessions, validator};
use crate::common::task::{DATABASE_WAIT, retry_idempotent};
use crate::{Error, Result};

/// The privilege actions that the crate needs on its collections once they exist.
const ACTIONS: [&str; 6] = ["changeStream", "find", "insert", "listIndexes", "remove", "update"];

pub(crate) struct ServerInfo {
    pub topology: Topology,
    pub version: String,
    /// The number of data-bearing members, if the server is a replica set.
    pub members: usize,
    pub arbiters: usize,
}

async fn command(db: &Database, command: Document) -> Result<Document> {
    let run = |db: Database, command| async move { Ok(db.run_command(command).await?) };
    retry_idempotent(DATABASE_WAIT, || run(db.clone(), command.clone())).await
}

pub(crate) async fn server(db: &Database) -> Result<ServerInfo> {
    let hello = retry_idempotent(DATABASE_WAIT, || hello(db.clone())).await?;
    let build = command(db, doc! { "buildInfo": 1 }).await?;
    let count = |field| hello.get_array(field).map_or(0, Vec::len);
    Ok(ServerInfo {
        topology: Topology::told_by(&hello),
        version: build.get_str("version").unwrap_or_default().into(),
        members: count("hosts") + count("passives"),
        arbiters: count("arbiters"),
    })
}

/// Whether the server lets this client end the transactions of a worker that has died.
pub(crate) async fn can_kill_sessions(db: &Database) -> Result<bool> {
    let kill = |db: Database| async move { kill_sessions(db.client(), &[Uuid::new_v4()]).await };
    retry_idempotent(DATABASE_WAIT, || kill(db.clone())).await
}

pub(crate) async fn collection_names(db: &Database) -> Result<Vec<String>> {
    let list = |db: Database| async move {
        Ok(db.list_collection_names().authorized_collections(true).await?)
    };
    retry_idempotent(DATABASE_WAIT, || list(db.clone())).await
}

pub(crate) async fn estimated_count(db: &Database, collection: &str) -> Result<u64> {
    let count =
        |it: mongodb::Collection<Document>| async move { Ok(it.estimated_document_count().await?) };
    retry_idempotent(DATABASE_WAIT, || count(db.collection(collection))).await
}

/// What is wrong with a collection or its indexes.
pub(crate) async fn schema_problem(
    db: &Database,
    wanted: &CollectionSchema,
) -> Result<Option<String>> {
    let schema =
        Schema { db: db.clone(), collections: vec![wanted.clone()], create: false, format: None };
    match schema.ensure().await {
        Err(Error::Schema { problem }) => Ok(Some(problem)),
        checked => checked.map(|()| None),
    }
}

/// What to do about a collection whose validator is missing or outdated, if there is one.
pub(crate) async fn outdated_validator(
    db: &Database,
    collections: &[CollectionSchema],
) -> Result<Option<String>> {
    for wanted in collections {
        let check =
            |db: Database, wanted| async move { validator::is_outdated(&db, &wanted).await };
        if retry_idempotent(DATABASE_WAIT, || check(db.clone(), wanted.clone())).await? {
            return Ok(Some(validator::problem(wanted)));
        }
    }
    Ok(None)
}

/// What the user may not do to at least one of these collections. `None` if nobody is logged in.
pub(crate) async fn missing_actions(
    db: &Database,
    collections: &[CollectionSchema],
) -> Result<Option<BTreeSet<&'static str>>> {
    let status = command(db, doc! { "connectionStatus": 1, "showPrivileges": true }).await?;
    let list =
        |field| status.get_document("authInfo").ok().and_then(|info| info.get_array(field).ok());
    if list("authenticatedUsers").is_none_or(Vec::is_empty) {
        return Ok(None);
    }
    let privileges = list("authenticatedUserPrivileges").into_iter().flatten();
    let privileges = Vec::from_iter(privileges.filter_map(Bson::as_document));
    let is_missing = |action: &&str| {
        collections.iter().any(|it| {
            !privileges.iter().any(|privilege| grants(privilege, db.name(), &it.name, action))
        })
    };
    Ok(Some(ACTIONS.into_iter().filter(is_missing).collect()))
}

fn grants(privilege: &Document, db: &str, collection: &str, action: &str) -> bool {
    let (Ok(resource), Ok(actions)) =
        (privilege.get_document("resource"), privilege.get_array("actions"))
    else {
        return false;
    };
    // An empty name stands for any.
    let covers = |field, name| resource.get_str(field).is_ok_and(|it| it.is_empty() || it == name);
    (resource.contains_key("anyResource") || covers("db", db) && covers("collection", collection))
        && actions.iter().filter_map(Bson::as_str).any(|it| it == action || it == "anyAction")
}
