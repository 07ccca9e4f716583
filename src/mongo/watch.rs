//! Hints from a change stream.

use std::time::Duration;

use futures::FutureExt;
use mongodb::Collection;
use mongodb::bson::{Document, RawDocumentBuf, doc};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::common::task::per_runtime::RuntimeCount;
use crate::common::task::{DATABASE_WAIT, detached};
use crate::{Error, Result};

/// A stream that waits on the server holds a connection, and the driver's default pool has ten. So only a few wait there.
const MOST_WAITING: usize = 3;
static WAITING_STREAMS: RuntimeCount = RuntimeCount::new();
/// The others ask this often, and hold no connection in between.
const ASK_INTERVAL: Duration = Duration::from_millis(200);
/// While answer after answer holds several commits, a stream rests this many times as long as it has waited for the last. So the
/// busier the server is, the more changes the next answer holds, and the work that they lead to shares its commands.
const PAUSE_FACTOR: u32 = 5;
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// What a stream tells.
pub(crate) enum Heard {
    /// Any earlier change has been missed. A stream that waits on the server hears of later ones at once.
    Opened { is_waiting: bool },
    /// Those of one answer of the server.
    Changes(Vec<RawDocumentBuf>),
}

/// Tells `wake` of these `fields` of the changes that match `filter`, until the stream ends or
/// `stop` is cancelled.
pub(crate) async fn watch(
    collection: Collection<Document>,
    filter: Document,
    fields: &[&str],
    wake: &(dyn Fn(Heard) + Sync),
    stop: CancellationToken,
) -> Result<()> {
    let filter = doc! { "$or": [filter, { "operationType": "invalidate" }] };
    let fields = fields.iter().chain(&["clusterTime"]).map(|field| (field.to_string(), 1.into()));
    let pipeline = [doc! { "$match": filter }, doc! { "$project": Document::from_iter(fields) }];
    let may_wait = WAITING_STREAMS.add(MOST_WAITING);
    let wait = Duration::from_millis(if may_wait.is_some() { 1000 } else { 1 });
    let opening =
        async move { Ok(collection.watch().pipeline(pipeline).max_await_time(wait).await?) };
    let mut stream = detached(DATABASE_WAIT, opening).await?.with_type::<RawDocumentBuf>();
    wake(Heard::Opened { is_waiting: may_wait.is_some() });
    let (mut changes, mut waited, mut was_busy) = (Vec::new(), Duration::ZERO, false);
    while stream.is_alive() && !stop.is_cancelled() {
        tokio::task::coop::consume_budget().await;
        let mut next = Box::pin(async move { Ok((stream.next_if_any().await?, stream)) });
        // The driver does not tell where an answer ends, except by having to wait for the next.
        let change;
        (change, stream) = match (&mut next).now_or_never() {
            Some(buffered) => buffered?,
            None => {
                let is_busy = are_of_several_commits(&changes);
                if !changes.is_empty() {
                    wake(Heard::Changes(std::mem::take(&mut changes)));
                }
                if std::mem::replace(&mut was_busy, is_busy) && is_busy {
                    tokio::time::sleep(LONGEST_PAUSE.min(PAUSE_FACTOR * waited)).await;
                }
                let asked = Instant::now();
                // The server answers after the wait, with or without a change.
                let answer = detached(DATABASE_WAIT, next).await?;
                waited = asked.elapsed();
                answer
            }
        };
        if change.is_none() && may_wait.is_none() {
            tokio::time::sleep(ASK_INTERVAL).await;
        }
        changes.extend(change);
    }
    Ok(())
}

fn are_of_several_commits(changes: &[RawDocumentBuf]) -> bool {
    let time = |change: &RawDocumentBuf| change.get_timestamp("clusterTime").ok();
    changes.first().map(time) != changes.last().map(time)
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
