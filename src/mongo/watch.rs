//! Hints from a change stream.

use std::time::Duration;

use mongodb::Collection;
use mongodb::bson::{Document, doc};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::common::task::{DATABASE_WAIT, detached};
use crate::{Error, Result};

/// A stream that waits on the server holds a connection, and the driver's default pool has ten. The
/// driver does not tell which streams share a pool, so only a few in the whole process wait there.
static WAITING_STREAMS: Semaphore = Semaphore::const_new(3);
/// The others ask this often, and hold no connection in between.
const ASK_INTERVAL: Duration = Duration::from_millis(200);

/// Calls `wake` with these `fields` of each change that matches `filter`, until the stream ends or
/// `stop` is cancelled. It calls it with an empty change first, to cover the time before the stream.
pub(crate) async fn watch(
    collection: Collection<Document>,
    filter: Document,
    fields: &[&str],
    wake: &(dyn Fn(&Document) + Sync),
    stop: CancellationToken,
) -> Result<()> {
    let filter = doc! { "$or": [filter, { "operationType": "invalidate" }] };
    let fields = Document::from_iter(fields.iter().map(|field| (field.to_string(), 1.into())));
    let pipeline = [doc! { "$match": filter }, doc! { "$project": fields }];
    let may_wait = WAITING_STREAMS.try_acquire();
    let wait = Duration::from_millis(if may_wait.is_ok() { 1000 } else { 1 });
    let opening =
        async move { Ok(collection.watch().pipeline(pipeline).max_await_time(wait).await?) };
    let mut stream = detached(DATABASE_WAIT, opening).await?.with_type::<Document>();
    wake(&Document::new());
    while stream.is_alive() && !stop.is_cancelled() {
        let change;
        // The server answers after the wait, with or without a change.
        (change, stream) =
            detached(DATABASE_WAIT, async move { Ok((stream.next_if_any().await?, stream)) })
                .await?;
        if let Some(change) = change {
            wake(&change);
        } else if may_wait.is_err() {
            tokio::time::sleep(ASK_INTERVAL).await;
        }
    }
    Ok(())
}

/// The same without any fields. On a standalone server, which has no change streams, it only waits.
pub(crate) async fn watch_if_possible(
    collection: Collection<Document>,
    filter: Document,
    wake: &(dyn Fn() + Sync),
    stop: CancellationToken,
) -> Result<()> {
    match super::require_transactions(&collection.client().database("admin")).await {
        Err(Error::Standalone) => stop.cancelled().await,
        Err(error) => return Err(error),
        Ok(_) => watch(collection, filter, &["_id"], &|_| wake(), stop).await?,
    }
    Ok(())
}
