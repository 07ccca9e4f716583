//! Listing, counting and purging jobs.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::FutureExt;
use serde_json::{Value, json};

use super::connection::Connection;
use super::jobs::READ_JOBS;
use super::stored::{self, STUB, entry};
use crate::mail::{Job, JobId, JobState, Jobs};
use crate::{Error, Result};

/// How many ids one command reads of a list.
const SCAN_IDS: usize = 10_000;

/// How long the later pages of a list use the ids that its first page read.
const IDS_KEPT: Duration = Duration::from_secs(30);

/// The script's arguments for a range of the index of finished jobs: the entries of `state` that
/// sort before `end`.
pub(super) fn range(state: &str, end: Option<(SystemTime, JobId)>, limit: usize) -> Value {
    let end = end.map_or_else(|| format!("{state};"), |(time, id)| entry(state, time, &id));
    json!({ "from": format!("[{state}:"), "to": format!("({end}"), "limit": limit })
}

/// Fails an erasure's search if a job's data could not be read, because nothing then tells whose
/// data the job holds.
pub(super) fn check_searchable(filter: &Jobs, jobs: &[Job]) -> Result<()> {
    let Some(job) = jobs.iter().find(|job| filter.is_for_erasure && stored::is_unread(job)) else {
        return Ok(());
    };
    let problem = format!(
        "the data of the job {} is too large to search, or no text; drop it with `relaybus mail \
         cancel`, or remove the job with BullMQ",
        job.id
    );
    Err(Error::NotErased { problem })
}

impl Connection {
    /// The jobs and stubs that are there, without their data.
    pub async fn read_without_data(&self, ids: &[String]) -> Result<Vec<Job>> {
        let mut jobs = Vec::new();
        for ids in ids.chunks(READ_JOBS) {
            let found = self.read(ids).await?.into_iter().flatten();
            jobs.extend(found.map(|it| Job { data: None, ..it.job }));
        }
        Ok(jobs)
    }

    pub async fn finished(
        &self,
        state: &str,
        after: Option<(SystemTime, JobId)>,
        limit: usize,
    ) -> Result<Vec<Job>> {
        let ids: Vec<String> = self.run("latest_finished", range(state, after, limit)).await?;
        self.read_without_data(&ids).await
    }

    pub async fn unfinished(
        &self,
        filter: &Jobs,
        after: Option<JobId>,
        limit: usize,
    ) -> Result<Vec<Job>> {
        let ids = match filter.state {
            JobState::Queued => self.unfinished_ids(filter.is_for_erasure, after.is_none()).await?,
            _ => {
                let mut ids = BTreeSet::new();
                self.scan_set("relaybus:leases", &mut ids).await?;
                Arc::new(ids)
            }
        };
        let end = after.as_ref().map_or(Bound::Unbounded, |id| Bound::Excluded(id.as_str()));
        let mut ids = ids.range::<str, _>((Bound::Unbounded, end)).rev();
        let mut jobs = Vec::new();
        while jobs.len() < limit {
            let page = Vec::from_iter(ids.by_ref().take(READ_JOBS).cloned());
            if page.is_empty() {
                break;
            }
            let found = self.read_without_data(&page).await?;
            check_searchable(filter, &found)?;
            jobs.extend(found.into_iter().filter(|job| filter.includes(job)));
        }
        jobs.truncate(limit);
        Ok(jobs)
    }

    /// The ids of the unfinished jobs. A first page reads them anew, and later pages use the cache.
    /// The lock allows one read at a time, so an older read cannot overwrite a newer one, and no
    /// page gets ids from before its listing began.
    async fn unfinished_ids(
        &self,
        is_for_erasure: bool,
        is_first_page: bool,
    ) -> Result<Arc<BTreeSet<String>>> {
        let kept = if is_for_erasure { &self.erasable } else { &self.unfinished };
        let mut last_read = kept.lock().await;
        if let Some(ids) = last_read.upgrade().filter(|_| !is_first_page) {
            return Ok(ids);
        }
        let mut ids = BTreeSet::new();
        // Read BullMQ's lists in the order that a job passes through them, so that a job which
        // moves meanwhile is not missed. `paused` is read twice, because a resume moves it to
        // `wait` and a pause moves it back.
        for set in ["waiting-children", "delayed", "prioritized"] {
            self.scan_set(set, &mut ids).await?;
        }
        for list in ["paused", "wait", "paused", "active"] {
            self.scan_list(list, &mut ids).await?;
        }
        if is_for_erasure {
            self.scan_keys(&mut ids).await?;
        }
        let ids = Arc::new(ids);
        *last_read = Arc::downgrade(&ids);
        let kept = ids.clone();
        tokio::spawn(tokio::time::sleep(IDS_KEPT).map(|()| drop(kept)));
        Ok(ids)
    }

    /// Adds the ids of all the queue's jobs and stubs, whatever list they are in.
    async fn scan_keys(&self, ids: &mut BTreeSet<String>) -> Result<()> {
        let mut cursor = "0".to_owned();
        loop {
            let page: Vec<String>;
            (cursor, page) = self.run("scan", json!({ "cursor": cursor })).await?;
            ids.extend(page);
            if cursor == "0" {
                return Ok(());
            }
        }
    }

    async fn scan_set(&self, name: &str, ids: &mut BTreeSet<String>) -> Result<()> {
        let mut cursor = 0;
        loop {
            let mut scan = redis::cmd("ZSCAN");
            scan.arg(self.key(name)).arg(cursor).arg("COUNT").arg(SCAN_IDS);
            let (next, page): (u64, Vec<(String, String)>) = self.command(&scan).await?;
            ids.extend(page.into_iter().map(|(id, _)| id));
            if next == 0 {
                return Ok(());
            }
            cursor = next;
        }
    }

    async fn scan_list(&self, name: &str, ids: &mut BTreeSet<String>) -> Result<()> {
        let mut start = 0;
        loop {
            let mut read = redis::cmd("LRANGE");
            read.arg(self.key(name)).arg(start).arg(start + SCAN_IDS - 1);
            let page: Vec<String> = self.command(&read).await?;
            let is_last = page.len() < SCAN_IDS;
            ids.extend(page);
            if is_last {
                return Ok(());
            }
            start += SCAN_IDS;
        }
    }

    /// Deletes up to `limit` jobs that finished in `state` by `cutoff`, and counts them. With the
    /// state [`STUB`] it deletes stubs. A stub that holds the idempotency key of a job which still
    /// exists is kept, and its date is moved to `now`.
    pub async fn delete_old(
        &self,
        state: &str,
        leaves_stub: fn(&Job) -> bool,
        cutoff: SystemTime,
        limit: usize,
        now: SystemTime,
    ) -> Result<u64> {
        let end = (cutoff + Duration::from_millis(1), JobId::from(""));
        let deletion = |job: Job| {
            let finished_at = job.progress.finished_at.filter(|_| leaves_stub(&job));
            let stub = finished_at.map(|time| stored::stub(&job, time));
            json!({ "id": job.id, "revision": job.progress.revision, "stub": stub })
        };
        let jobs = self.finished(state, Some(end), limit).await?;
        let arguments = json!({
            "jobs": Vec::from_iter(jobs.into_iter().map(deletion)),
            "state": state,
            "stubsOfNow": entry(STUB, now, &"".into()),
        });
        let deleted: Vec<u64> = self.run("delete", arguments).await?;
        Ok(deleted.iter().sum())
    }
}
