//! Finding due jobs and leasing them, along the claim index.

use std::time::{Duration, SystemTime};

use futures::future::join_all;
use futures::{StreamExt, TryStreamExt, stream};
use mongodb::bson::{DateTime, Document, doc};
use mongodb::options::Hint;
use serde::Deserialize;
use tokio::time::Instant;

use super::documents::{self, date, lane_name, read_job};
use super::jobs::JobHeader;
use super::{MongoOutbox, claim_index};
use crate::Result;
use crate::common::clock::Timestamp;
use crate::common::task::lock;
use crate::mail::Job;
use crate::mail::store::{Claim, Lane};
use crate::mongo::{READ_TIME, Statement, Topology, first_with, probe_size};

/// The time limit for `lease_one_by_one`, and how many of its writes run at once.
const ONE_BY_ONE_TIME: Duration = Duration::from_secs(2);
const ONE_BY_ONE_WRITES: usize = 4;

/// The job of a lane that is due first.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct LaneHead {
    lane: String,
    due_at: Timestamp,
}

impl MongoOutbox {
    pub(super) async fn waiting_lanes(&self, queue: &str) -> Result<Vec<(Lane, SystemTime)>> {
        let mut waiting = self.claimable(queue);
        let has_locked = waiting.contains_key("_id");
        // These bounds match only a string `lane` and a date `dueAt`, which leaves out malformed
        // jobs.
        waiting.extend(doc! { "lane": { "$gt": "" }, "dueAt": { "$gte": DateTime::MIN } });
        let fronts = if has_locked || self.topology.get() == Some(&Topology::Sharded) {
            self.probe_fronts(waiting).await?
        } else {
            self.skip_to_fronts(waiting).await?
        };
        let parse = |it: &LaneHead| Some((documents::parse_lane(&it.lane)?, it.due_at.into()));
        Ok(fronts.iter().filter_map(parse).collect())
    }

    /// A filter for the waiting jobs that are not known to be locked.
    fn claimable(&self, queue: &str) -> Document {
        let mut filter = doc! { "queue": queue, "waiting": true };
        let locked = lock(&self.locked).current(self.clock.now());
        if !locked.is_empty() {
            filter.insert("_id", doc! { "$nin": locked });
        }
        filter
    }

    async fn skip_to_fronts(&self, waiting: Document) -> Result<Vec<LaneHead>> {
        // Only with exactly this pipeline does the server skip through the index, and read one key
        // for each lane.
        let pipeline = [
            doc! { "$match": waiting },
            doc! { "$sort": { "lane": 1, "dueAt": 1 } },
            doc! { "$group": { "_id": "$lane", "dueAt": { "$first": "$dueAt" } } },
            doc! { "$set": { "lane": "$_id" } },
        ];
        let jobs = self.jobs::<Document>();
        let query = jobs.aggregate(pipeline).hint(Hint::Keys(claim_index())).max_time(READ_TIME);
        Ok(self.checking_schema(query.with_type().await).await?.try_collect().await?)
    }

    /// Finds each lane's first job where `skip_to_fronts` would be slow: the server cannot skip
    /// from lane to lane on a sharded cluster, or with a condition outside the index. This reads a
    /// few jobs in the index's order, and repeats the query from the lane after the last of them.
    async fn probe_fronts(&self, mut waiting: Document) -> Result<Vec<LaneHead>> {
        let mut fronts = Vec::new();
        let mut limit = probe_size(0);
        loop {
            let fields = doc! { "lane": 1, "dueAt": 1 };
            let options = first_with(limit, claim_index(), fields.clone(), fields);
            let mut page = self.read::<LaneHead>(waiting.clone(), options).await?;
            let reached = page.get(limit - 1).map(|last| last.lane.clone());
            page.dedup_by(|later, first| later.lane == first.lane);
            limit = probe_size(page.len());
            fronts.append(&mut page);
            let Some(reached) = reached else { return Ok(fronts) };
            waiting.insert("lane", doc! { "$gt": reached });
        }
    }

    pub(super) async fn lease(&self, claim: &Claim) -> Result<Vec<Job>> {
        let scans = claim.lanes.iter().map(|(lane, count)| {
            let mut filter = self.claimable(&claim.queue);
            filter.extend(doc! { "lane": lane_name(lane), "dueAt": { "$lte": date(claim.now) } });
            let options =
                first_with(*count, claim_index(), doc! { "dueAt": 1 }, doc! { "bytes": 1 });
            self.read::<JobHeader>(filter, options)
        });
        let due: Vec<_> =
            join_all(Vec::from_iter(scans)).await.into_iter().collect::<Result<_>>()?;
        let mut fits = claim.fits();
        let fitting = due.iter().flatten().take_while(|job| fits(job.bytes()));
        let ids = Vec::from_iter(fitting.map(|job| job.id.as_str()));
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let leased = match self.lease_together(claim, &ids).await {
            Err(error) if error.waited_too_long() => self.lease_one_by_one(claim, &ids).await,
            leased => leased,
        };
        if leased.is_err() {
            // The write may have landed. If this fails too, the leases expire.
            let ours = doc! { "_id": { "$in": &ids }, "token": &claim.token };
            let release =
                doc! { "$set": { "waiting": true }, "$unset": { "token": "", "leaseUntil": "" } };
            let _ =
                self.write(&mut self.session().await?, vec![Statement::all(ours, release)]).await;
        }
        let mut jobs = leased?;
        jobs.sort_by_key(|job| job.progress.due_at);
        Ok(jobs)
    }

    /// Leases those of the jobs that are still due, and reads all of them that have the claim's token.
    async fn lease_together(&self, claim: &Claim, ids: &[&str]) -> Result<Vec<Job>> {
        let token = &claim.token;
        let due =
            doc! { "_id": { "$in": ids }, "waiting": true, "dueAt": { "$lte": date(claim.now) } };
        let lease = doc! {
            "$set": { "token": token, "revision": token, "leaseUntil": date(claim.until) },
            "$unset": { "waiting": "" },
        };
        let session = &mut self.session().await?;
        self.write(session, vec![Statement::all(due, lease)]).await?;
        let leased = self.read_back(session, doc! { "token": token }, ids, None).await?;
        Ok(leased.into_iter().map(read_job).collect())
    }

    /// The fallback for when the write that leases all the jobs has timed out, because an open
    /// transaction, such as a withdrawal, has locked one of them. This finds the locked jobs, so
    /// that claims skip them for a while. Otherwise every later claim would choose those jobs
    /// again, and no mail would leave. `sources::a_locked_item_holds_up_no_other` tests this.
    async fn lease_one_by_one(&self, claim: &Claim, ids: &[&str]) -> Result<Vec<Job>> {
        let deadline = Instant::now() + ONE_BY_ONE_TIME;
        let leases = ids.iter().map(|id| async move {
            if Instant::now() > deadline {
                // Time is up, so only read the job. The write for all jobs may have leased it
                // before that write reached the locked one.
                let ours = doc! { "token": &claim.token };
                let leased = self.read_back(&mut self.session().await?, ours, &[id], None).await?;
                return Ok(leased.into_iter().map(read_job).collect());
            }
            match self.lease_together(claim, &[id]).await {
                Err(error) if error.waited_too_long() => {
                    tracing::warn!(job = id, "an open transaction has locked a mail, which waits");
                    lock(&self.locked).add(id.to_string(), self.clock.steady());
                    Ok(Vec::new())
                }
                leased => leased,
            }
        });
        let leases = stream::iter(Vec::from_iter(leases)).buffer_unordered(ONE_BY_ONE_WRITES);
        let results: Vec<Result<Vec<Job>>> = leases.collect().await;
        Ok(results.into_iter().collect::<Result<Vec<_>>>()?.concat())
    }
}
