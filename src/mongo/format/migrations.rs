//! The steps from each format to the next.
//!
//! Each step must be safe to repeat, to interrupt, and to run in two processes at once, even if the
//! other process has already finished migrating and started its workers. No step may change an
//! event's contents. New collections and indexes need no step, since set-up creates whatever is
//! missing.

use futures::FutureExt;
use futures::future::BoxFuture;
use mongodb::bson::{Document, doc};

use super::stamps::{BUS, Format, OUTBOX, Stamps, VERSION};
use super::{lineage, old_workers};
use crate::common::clock::Timestamp;
use crate::mongo::code_of;
use crate::{Error, Result};

/// One step. Its second argument holds the stamps of the stores that are outdated.
type Migration = for<'f> fn(&'f Format, &'f Stamps) -> BoxFuture<'f, Result<()>>;

/// The first leads from format 1 to format 2, and so on.
const MIGRATIONS: [Migration; VERSION as usize - 1] = [
    |format, outdated| to_format_2(format, outdated).boxed(),
    |format, outdated| to_format_3(format, outdated).boxed(),
];

/// Brings the store up to this release's format.
///
/// The stamps are raised only after a step's writes, and are never lowered. So an interrupted
/// step starts over, and two processes may run the same step at once.
pub(in crate::mongo) async fn migrate(format: &Format) -> Result<()> {
    let outdated = format.outdated_stamps().await?;
    let Some(&found) = outdated.values().min() else { return Ok(()) };
    if let Some(workers) = old_workers::describe(format, &outdated).await? {
        // Another process may have migrated meanwhile, and these may be its new workers.
        if format.outdated_stamps().await?.is_empty() {
            return Ok(());
        }
        let problem = format!(
            "the store is in format {found}, and cannot move to format {VERSION} while the \
             earlier release still runs {workers}; stop every such process, and try again. One \
             that was killed counts until its lease ends, which is 30 seconds by default"
        );
        return Err(Error::Format { problem });
    }
    for (version, migration) in (2..).zip(MIGRATIONS).filter(|(version, _)| *version > found) {
        migration(format, &outdated).await?;
        for home in outdated.keys() {
            format.raise_stamp(home, version).await?;
        }
        tracing::info!(version, "migrated the store to a new format");
    }
    Ok(())
}

async fn to_format_2(format: &Format, outdated: &Stamps) -> Result<()> {
    if !outdated.contains_key(BUS) {
        return Ok(());
    }
    let notes = format.collection(BUS);

    // Format 1 did not store the retention, so the default could cut somebody's history short.
    let undecided = doc! { "$setOnInsert": { "defaultApplies": false } };
    notes.update_one(doc! { "_id": "retention" }, undecided).upsert(true).await?;

    // Nor did it store when a subscriber last had a worker. All have just been stopped for this
    // migration, and none of them should look abandoned.
    let subscriptions = doc! { "_id": "subscriptions" };
    let stored = notes.find_one(subscriptions.clone()).await?.unwrap_or_default();
    let entries = stored.get_document("subscribers").into_iter().flat_map(Document::keys);
    let served: Document =
        entries.map(|entry| (format!("subscribers.{entry}.servedAt"), true.into())).collect();
    if !served.is_empty() {
        notes.update_one(subscriptions, doc! { "$currentDate": served }).await?;
    }
    Ok(())
}

/// Format 3 adds lineages, and stores the bus's retention and mail's send rate in the form that the
/// other one has. It also replaces some indexes, and the old ones are dropped because they would only
/// slow writes down.
async fn to_format_3(format: &Format, outdated: &Stamps) -> Result<()> {
    if outdated.contains_key(OUTBOX) {
        lineage::fill_in_outbox(format).await?;
        // The end of the last booking stands in for its last start, so the next mail is never early.
        let rename = doc! { "$rename": { "bookedUntilMicros": "lastStartMicros" } };
        format.collection(OUTBOX).update_many(doc! {}, rename).await?;
    }
    if outdated.contains_key(BUS) {
        lineage::fill_in_bus(format).await?;
        list_retentions(format).await?;
    }
    let replaced = [
        ("events", doc! { "quietSince": 1, "_id": 1 }),
        ("timers", doc! { "event.causationId": 1, "_id": 1 }),
        ("timers", doc! { "dueAt": 1, "_id": 1 }),
        ("timers", doc! { "event.tenant": 1, "_id": 1 }),
        ("schedules", doc! { "nextAt": 1 }),
        ("intake", doc! { "setAside": 1, "ts": 1 }),
    ];
    for (name, keys) in replaced.into_iter().filter(|_| outdated.contains_key(BUS)) {
        let collection = format.collection(name);
        let drop = doc! { "dropIndexes": collection.name(), "index": keys };
        // An index that is gone already, or that this user may not drop, does no harm.
        if let Err(error) = format.db.run_command(drop).await
            && code_of(&error).is_none()
        {
            return Err(error.into());
        }
    }
    Ok(())
}

/// Format 2 kept the bus's retention settings in a map, under a subscriber's id with slashes for its
/// dots, under `@operator`, or under `@worker:` and a program. A flag stood for the default.
async fn list_retentions(format: &Format) -> Result<()> {
    let notes = format.collection(BUS);
    let unlisted = doc! { "_id": "retention", "retentions": { "$exists": false } };
    let Some(stored) = notes.find_one(unlisted.clone()).await? else { return Ok(()) };
    let mut retentions = Vec::new();
    for (owner, setting) in stored.get_document("settings").into_iter().flatten() {
        let mut setting = setting.as_document().cloned().unwrap_or_default();
        let program = setting.remove("setBy");
        setting.insert("program", program);
        if owner == "@operator" {
            setting.insert("declaredAtMillis", Timestamp::NEVER.0);
        } else if !owner.starts_with('@') {
            setting.insert("subscriber", owner.replace('/', "."));
        }
        retentions.push(setting);
    }
    if retentions.is_empty() && stored.get_bool("defaultApplies").is_ok_and(|applies| applies) {
        const WEEK_MILLIS: i64 = 7 * 24 * 60 * 60 * 1000;
        retentions.push(doc! { "finishedMillis": WEEK_MILLIS });
    }
    let change = doc! {
        "$set": { "retentions": retentions },
        "$unset": { "settings": "", "defaultApplies": "" },
    };
    Ok(notes.update_one(unlisted, change).await.map(drop)?)
}
