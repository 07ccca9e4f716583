//! What a release has stored must open whole in every later one.
//!
//! Each fixture is a database as a module's `scene` left it, and must never change. To make the
//! fixtures of a new format, name their folder in `RELAYBUS_WRITE_FIXTURES`.

mod additions;
mod lineage;
mod migrating;
mod options;
mod states;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures::TryStreamExt;
use mongodb::bson::Bson;
use relaybus::mail::store::MongoOutbox;
use relaybus::mail::transport::{MemoryTransport, SendError, SendErrorKind};
use relaybus::mail::*;
use relaybus::testing::{ManualClock, TestBus};

use super::*;

/// Far enough ahead that the server's own clock expires no audit entry.
fn start() -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(4_000_000_000)
}

async fn load(fixture: &str) -> anyhow::Result<TestDatabase> {
    let db = test_database().await?;
    let collections: BTreeMap<String, Vec<Document>> = serde_json::from_str(fixture)?;
    for (name, documents) in collections.into_iter().filter(|(_, all)| !all.is_empty()) {
        db.collection::<Document>(&name).insert_many(documents).await?;
    }
    Ok(db)
}

/// The database that `scene` leaves today. If fixtures are asked for, it is written to `file`.
async fn play(
    scene: impl AsyncFnOnce(&TestDatabase) -> Test,
    file: &str,
) -> anyhow::Result<TestDatabase> {
    let db = test_database().await?;
    scene(&db).await?;
    if let Some(folder) = std::env::var_os("RELAYBUS_WRITE_FIXTURES") {
        std::fs::write(Path::new(&folder).join(file), dump(&db).await?)?;
    }
    Ok(db)
}

async fn dump(db: &TestDatabase) -> anyhow::Result<String> {
    let mut collections = Vec::new();
    for name in BTreeSet::from_iter(db.list_collection_names().await?) {
        let documents = db.collection::<Document>(&name).find(doc! {}).await?;
        let lines: Vec<_> =
            documents.map_ok(|it| extended_json(it.into()).to_string()).try_collect().await?;
        collections.push(format!("\"{name}\": [\n{}\n]", lines.join(",\n")));
    }
    Ok(format!("{{\n{}\n}}\n", collections.join(",\n")))
}

/// JSON that keeps each value's BSON type.
fn extended_json(value: Bson) -> serde_json::Value {
    match value {
        Bson::Document(fields) => {
            fields.into_iter().map(|(name, it)| (name, extended_json(it))).collect()
        }
        Bson::Array(items) => items.into_iter().map(extended_json).collect(),
        Bson::Int64(number) => serde_json::json!({ "$numberLong": number.to_string() }),
        other => serde_json::json!(other),
    }
}
