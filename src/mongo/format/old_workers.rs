//! Finding the workers that a migration must not run beside.
//!
//! Release 1 looks at the format only when it connects, so its workers would go on, and purge by
//! their own settings. Those of release 2 would stop within seconds, and their publishers would fail.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::TryStreamExt;
use mongodb::bson::{Bson, Document, doc};
use mongodb::options::{ReadConcern, ReadPreference};

use super::stamps::{BUS, Format, OUTBOX, Stamps};
use crate::common::clock::Timestamp;
use crate::mongo::{READ_TIME, clock, is_not_offered, majority};
use crate::{Result, limits};

/// A change stream is invisible to `$currentOp` between two of its requests, so the check runs a
/// second time after this pause.
const LOOK_AGAIN: Duration = Duration::from_millis(100);

/// Describes the workers that are still running, or returns `None` if there are none.
pub(super) async fn describe(format: &Format, outdated: &Stamps) -> Result<Option<String>> {
    let now = clock(None, &format.db).synced().await?;
    let mut found = Vec::new();
    if outdated.contains_key(BUS)
        && let Some(ids) = served_subscribers(format, now).await?
    {
        found.push(format!("a worker of the subscribers {ids:?}"));
    }
    if outdated.contains_key(OUTBOX)
        && (has_mail_heartbeat(format, now).await?
            || has_leased_mail(format, now).await?
            || has_watching_mail_worker(format).await?)
    {
        found.push("a mail worker".into());
    }
    Ok((!found.is_empty()).then(|| found.join(" and ")))
}

/// A filter for an expiry time that has not passed. No lease is longer than a day, so a later
/// expiry comes from a test's clock and not from a live worker.
fn live(now: Timestamp) -> Document {
    doc! { "$exists": true, "$gt": now, "$lte": now + limits::WAIT }
}

/// The subscribers of the workers that have a live heartbeat. `None` if there is no such worker.
async fn served_subscribers(format: &Format, now: Timestamp) -> Result<Option<BTreeSet<String>>> {
    let workers = format.collection("workers");
    let alive = workers.find(doc! { "until": live(now) }).limit(100).max_time(READ_TIME).await?;
    let alive: Vec<Document> = alive.try_collect().await?;
    let served = alive.iter().filter_map(|worker| worker.get_array("subscribers").ok()).flatten();
    let ids = served.filter_map(Bson::as_document).filter_map(|it| it.get_str("id").ok());
    Ok((!alive.is_empty()).then(|| ids.map(String::from).collect()))
}

async fn has_mail_heartbeat(format: &Format, now: Timestamp) -> Result<bool> {
    let alive = doc! { "_id": { "$regex": "^/worker/" }, "until": live(now) };
    Ok(format.collection(OUTBOX).find_one(alive).max_time(READ_TIME).await?.is_some())
}

async fn has_leased_mail(format: &Format, now: Timestamp) -> Result<bool> {
    // Naming the queue lets the server use its index of leased jobs.
    let leased = doc! { "queue": { "$gte": "" }, "leaseUntil": live(now) };
    Ok(format.collection("mail").find_one(leased).max_time(READ_TIME).await?.is_some())
}

/// An idle mail worker of release 1 writes nothing, and shows only by its change stream.
async fn has_watching_mail_worker(format: &Format) -> Result<bool> {
    for pause in [Duration::ZERO, LOOK_AGAIN] {
        tokio::time::sleep(pause).await;
        let requests = cursor_requests(format).await?;
        if requests.iter().any(|request| request.to_string().contains("fullDocument.queue")) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The `getMore` operations that are running on the mail collection. It returns those of all users
/// if this user may see them, or else the user's own, or else none.
async fn cursor_requests(format: &Format) -> Result<Vec<Document>> {
    let admin = majority(format.db.client(), "admin");
    let namespace = format.collection("mail").namespace().to_string();
    for whose in [doc! { "allUsers": true }, doc! { "localOps": true }] {
        let pipeline = [
            doc! { "$currentOp": whose },
            doc! { "$match": { "op": "getmore", "ns": &namespace } },
            doc! { "$limit": 100 },
        ];
        let query = admin.aggregate(pipeline).read_concern(ReadConcern::local());
        match query.selection_criteria(ReadPreference::Primary.into()).await {
            Ok(requests) => return Ok(requests.try_collect().await?),
            Err(refusal) if is_not_offered(&refusal) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(Vec::new())
}
