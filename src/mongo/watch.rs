//! Hints from a change stream.

use std::time::Duration;

use futures::FutureExt;
use mongodb::Collection;
use mongodb::bson::{Document, RawDocumentBuf, doc};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::Topology;
use crate::Result;
use crate::common::task::per_runtime::RuntimeCount;
use crate::common::task::{DATABASE_WAIT, detached};

/// The most streams that long-poll the server. Each holds a connection, and the driver's default
/// pool has only ten.
const MOST_WAITING: usize = 3;
static WAITING_STREAMS: RuntimeCount = RuntimeCount::new();
/// Any further streams poll at this interval, and hold no connection in between.
const ASK_INTERVAL: Duration = Duration::from_millis(200);
/// The pause for each further commit in an answer, in round trips. See [`pause_after`].
const PAUSE_PER_COMMIT: u32 = 3;
/// The longest that a busy stream pauses between two requests.
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// What a change stream reports.
pub(crate) enum Heard {
    /// The stream has opened, and any earlier change was missed. With `is_waiting`, it long-polls
    /// the server and reports later changes at once.
    Opened { is_waiting: bool },
    /// The changes in one answer of the server.
    Changes(Vec<RawDocumentBuf>),
}

/// Calls `wake` with the given `fields` of each change that matches `filter`, until the stream ends
/// or `stop` is cancelled.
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
    let (mut changes, mut waits) = (Vec::new(), [Duration::ZERO; 2]);
    while stream.is_alive() && !stop.is_cancelled() {
        tokio::task::coop::consume_budget().await;
        let mut next = Box::pin(async move { Ok((stream.next_if_any().await?, stream)) });
        // The driver does not show where a batch ends. The only sign is that the next change is not
        // ready at once.
        let change;
        (change, stream) = match (&mut next).now_or_never() {
            Some(buffered) => buffered?,
            None => {
                // Estimate the round trip as the shorter of the last two requests, since a request
                // that had to wait for a change took longer.
                let pause = pause_after(&changes, waits[0].min(waits[1]));
                if !changes.is_empty() {
                    wake(Heard::Changes(std::mem::take(&mut changes)));
                }
                if !pause.is_zero() {
                    tokio::time::sleep(pause).await;
                }
                let asked = Instant::now();
                // The server answers within `max_await_time`, with or without a change.
                let answer = detached(DATABASE_WAIT, next).await?;
                waits = [asked.elapsed(), waits[0]];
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

/// How long to wait before the next request: a few round trips for each commit in the answer but
/// the first.
///
/// A pause makes the next answer larger, so more of the resulting work shares its database
/// commands. If further commits arrive within a few round trips, the server is busy, and the pauses
/// grow to their limit. Otherwise they shrink to zero.
fn pause_after(changes: &[RawDocumentBuf], round_trip: Duration) -> Duration {
    let time = |change: &RawDocumentBuf| change.get_timestamp("clusterTime").ok();
    let further_commits = changes.windows(2).filter(|two| time(&two[0]) != time(&two[1])).count();
    LONGEST_PAUSE.min(round_trip * PAUSE_PER_COMMIT * further_commits as u32)
}

/// Like [`watch`], but only reports that something has changed. On a standalone server, which has
/// no change streams, it just waits for `stop`.
pub(crate) async fn watch_if_possible(
    collection: Collection<Document>,
    filter: Document,
    wake: &(dyn Fn() + Sync),
    stop: CancellationToken,
) -> Result<()> {
    if Topology::of(&collection.client().database("admin")).await? == Topology::Standalone {
        stop.cancelled().await;
        return Ok(());
    }
    watch(collection, filter, &["_id"], &|_| wake(), stop).await
}

#[cfg(test)]
mod tests {
    use mongodb::bson::{Timestamp, rawdoc};

    use super::*;

    /// The pause at which a stream settles after a burst, if commits arrive at this `interval`.
    fn lasting_pause(interval: Duration, round_trip: Duration) -> Duration {
        (0..20).fold(LONGEST_PAUSE / 2, |pause, _| {
            let commits = (pause + round_trip).div_duration_f64(interval).ceil() as u32;
            let times = (0..commits).flat_map(|time| [Timestamp { time, increment: 1 }; 3]);
            let changes = times.map(|time| rawdoc! { "clusterTime": time });
            pause_after(&Vec::from_iter(changes), round_trip)
        })
    }

    #[test]
    fn a_stream_keeps_pausing_only_while_the_server_is_busy() {
        let millis = Duration::from_millis;
        assert_eq!(lasting_pause(millis(10), millis(1)), Duration::ZERO);
        assert_eq!(lasting_pause(millis(2), millis(1)), LONGEST_PAUSE);
    }
}
