//! Finding due jobs and leasing them, along the claim index.

use std::time::SystemTime;

use futures::TryStreamExt;
use futures::future::join_all;
use mongodb::bson::{DateTime, Document, doc};
use mongodb::options::Hint;
use serde::Deserialize;

use super::documents::{self, date, lane_name, read_job};
use super::jobs::Brief;
use super::{MongoOutbox, claim_index};
use crate::Result;
use crate::clock::Timestamp;
use crate::mail::Job;
use crate::mail::store::{Claim, Lane};
use crate::mongo::{READ_TIME, Statement, first_with};

impl MongoOutbox {
    pub(super) async fn waiting_lanes(&self, queue: &str) -> Result<Vec<(Lane, SystemTime)>> {
        #[derive(Deserialize)]
        struct Soonest {
            #[serde(rename = "_id")]
            lane: String,
            at: Timestamp,
        }

        // In just this form, the server reads one index key for each lane. The bounds leave out
        // values of other types.
        let (lane, due_at) = (doc! { "$gte": "" }, doc! { "$gte": DateTime::MIN });
        let pipeline = [
            doc! { "$match": { "queue": queue, "waiting": true, "lane": lane, "dueAt": due_at } },
            doc! { "$sort": { "lane": 1, "dueAt": 1 } },
            doc! { "$group": { "_id": "$lane", "at": { "$first": "$dueAt" } } },
        ];
        let jobs = self.jobs::<Document>();
        let query = jobs.aggregate(pipeline).hint(Hint::Keys(claim_index())).max_time(READ_TIME);
        let lanes: Vec<Soonest> = self.mended(query.with_type().await).await?.try_collect().await?;
        Ok(lanes
            .iter()
            .filter_map(|s| Some((documents::parse_lane(&s.lane)?, s.at.into())))
            .collect())
    }

    pub(super) async fn lease(&self, claim: &Claim) -> Result<Vec<Job>> {
        let is_due = || doc! { "waiting": true, "dueAt": { "$lte": date(claim.now) } };
        let scans = claim.lanes.iter().map(|(lane, count)| {
            let mut filter = is_due();
            filter.extend(doc! { "queue": &claim.queue, "lane": lane_name(lane) });
            self.read::<Brief>(
                filter,
                first_with(*count, claim_index(), doc! { "dueAt": 1 }, doc! { "bytes": 1 }),
            )
        });
        let due: Vec<_> =
            join_all(Vec::from_iter(scans)).await.into_iter().collect::<Result<_>>()?;
        let mut fits = claim.fits();
        let ids: Vec<_> = due
            .iter()
            .flatten()
            .take_while(|job| fits(job.bytes()))
            .map(|job| job.id.as_str())
            .collect();
        if ids.is_empty() {
            return Ok(Vec::new());
        }
        let (mut chosen, ours) = (is_due(), doc! { "token": &claim.token });
        chosen.insert("_id", doc! { "$in": &ids });
        let lease = doc! { "token": &claim.token, "revision": &claim.token, "leaseUntil": date(claim.until) };
        let lease = Statement::all(chosen, doc! { "$set": lease, "$unset": { "waiting": "" } });
        let session = &mut self.session().await?;
        let leased = async {
            self.write(session, vec![lease]).await?;
            self.read_back(session, ours.clone(), &ids, None).await
        };
        match leased.await {
            Ok(leased) => {
                let mut jobs: Vec<_> = leased.into_iter().map(read_job).collect();
                jobs.sort_by_key(|job| job.progress.due_at);
                Ok(jobs)
            }
            Err(error) => {
                // The write may have landed. If this fails too, the leases expire.
                let mut filter = ours;
                filter.insert("_id", doc! { "$in": &ids });
                let release = doc! { "$set": { "waiting": true }, "$unset": { "token": "", "leaseUntil": "" } };
                let _ = self.write(session, vec![Statement::all(filter, release)]).await;
                Err(error)
            }
        }
    }
}
