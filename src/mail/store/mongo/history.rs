//! Listing jobs and purging them, both along the index by state.

use std::time::SystemTime;

use mongodb::bson::{Bson, Document, doc};
use mongodb::options::Hint;

use super::documents::{self, date};
use super::jobs::JobHeader;
use super::{MongoOutbox, state_index};
use crate::Result;
use crate::mail::store::Jobs;
use crate::mail::{Job, JobId};
use crate::mongo::first_with;

impl MongoOutbox {
    pub(super) async fn page_of(
        &self,
        queue: &str,
        jobs: &Jobs,
        after: Option<(SystemTime, JobId)>,
        limit: usize,
    ) -> Result<Vec<Job>> {
        let selected = selection(queue, jobs);
        let narrowed = |more: Document| doc! { "$and": [selected.clone(), more] };
        let filter = match after {
            None => selected.clone(),
            Some((_, id)) if !jobs.state.is_finished() => {
                narrowed(doc! { "_id": { "$lt": id.as_str() } })
            }
            Some((time, id)) => doc! { "$or": [
                narrowed(doc! { "finishedAt": date(time), "_id": { "$lt": id.as_str() } }),
                narrowed(doc! { "finishedAt": { "$lt": date(time) } }),
            ] },
        };
        let order = doc! { "finishedAt": -1, "_id": -1 };
        self.find_jobs(filter, first_with(limit, state_index(), order, doc! { "data": 0 })).await
    }

    /// The queues that have any job.
    pub(crate) async fn queue_names(&self) -> Result<std::collections::BTreeSet<String>> {
        let mut queues = std::collections::BTreeSet::<String>::new();
        loop {
            let next = doc! { "queue": { "$gt": queues.last().map_or("", String::as_str) } };
            let options = first_with(1, state_index(), doc! { "queue": 1 }, doc! { "queue": 1 });
            match self.find_jobs(next, options).await?.pop() {
                Some(job) => queues.insert(job.queue),
                None => return Ok(queues),
            };
        }
    }

    /// A filter for up to `limit` of the oldest documents in `state` that finished by `cutoff`, or
    /// `None` if there are none. Besides their ids, the filter repeats the state and the cutoff, so
    /// that it does not match a job that an operator sends again in the meantime.
    pub(super) async fn page_of_old(
        &self,
        queue: &str,
        state: &str,
        cutoff: SystemTime,
        limit: usize,
    ) -> Result<Option<Document>> {
        let mut old =
            doc! { "queue": queue, "state": state, "finishedAt": { "$lte": date(cutoff) } };
        let options = first_with(limit, state_index(), doc! { "finishedAt": 1 }, doc! { "_id": 1 });
        let page = self.read::<JobHeader>(old.clone(), options).await?;
        if page.is_empty() {
            return Ok(None);
        }
        old.insert("_id", doc! { "$in": Vec::from_iter(page.into_iter().map(|job| job.id)) });
        Ok(Some(old))
    }

    pub(super) async fn delete(&self, page: Option<Document>) -> Result<u64> {
        let Some(page) = page else { return Ok(0) };
        Ok(self.jobs::<()>().delete_many(page).hint(by_id()).await?.deleted_count)
    }

    pub(super) async fn retire_page(&self, page: Option<Document>) -> Result<u64> {
        let Some(page) = page else { return Ok(0) };
        let deleted = self.delete(Some(doc! { "$and": [&page, { "keyless": true }] })).await?;
        let jobs = self.jobs::<()>();
        let retired = jobs.update_many(page, documents::retirement()).hint(by_id()).await?;
        Ok(deleted + retired.matched_count)
    }
}

fn by_id() -> Hint {
    Hint::Keys(doc! { "_id": 1 })
}

/// The query for a `Jobs` filter. It matches the failure code against all of a job's failures and
/// not only the latest, so it may select too much. The outbox filters the result again.
fn selection(queue: &str, jobs: &Jobs) -> Document {
    let mut filter = doc! { "queue": queue, "state": jobs.state.as_str() };
    if let Some(tenant) = &jobs.tenant {
        filter.insert("lane", doc! { "$regex": documents::lanes_of(tenant) });
    }
    if let Some(code) = &jobs.failure_code {
        filter.insert("failures.code", code);
    }
    let mut time_field = "finishedAt";
    if !jobs.state.is_finished() {
        // An equality on `finishedAt` lets the server use the index's next field, `_id`, for the
        // order and the cursor.
        filter.insert("finishedAt", Bson::Null);
        time_field = "enqueuedAt";
    }
    let bounds = [("$gte", jobs.since), ("$lt", jobs.until)].into_iter();
    let bounds =
        Document::from_iter(bounds.filter_map(|(op, time)| Some((op.into(), date(time?)))));
    if !bounds.is_empty() {
        filter.insert(time_field, bounds);
    }
    filter
}
