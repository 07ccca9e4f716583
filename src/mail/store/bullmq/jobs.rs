//! Adding, claiming and writing jobs.

use std::collections::HashMap;
use std::time::SystemTime;

use serde_json::json;

use super::connection::Connection;
use super::stored::{self, Fields, MAX_DATA_BYTES, StoredJob, millis};
use crate::mail::ids::Ids;
use crate::mail::store::{Claim, JobGuard, Lane, Update};
use crate::mail::{Job, JobId, JobState, Priority, codes};
use crate::{Error, Failure, Result};

/// How many jobs one call reads. Each comes with its data.
pub(super) const READ_JOBS: usize = 64;

impl Connection {
    /// Each job or stub, if it is there.
    pub async fn read(&self, ids: &[impl AsRef<str> + Sync]) -> Result<Vec<Option<StoredJob>>> {
        let mut jobs = Vec::new();
        for ids in ids.chunks(READ_JOBS) {
            let ids = Vec::from_iter(ids.iter().map(AsRef::as_ref));
            let arguments = json!({ "ids": ids, "maxBytes": MAX_DATA_BYTES });
            let found: Vec<Option<Fields>> = self.run("read", arguments).await?;
            jobs.extend(found.into_iter().map(|it| Some(it?.decode(&self.queue))));
        }
        Ok(jobs)
    }

    pub async fn insert(&self, jobs: &[Job], now: SystemTime) -> Result<Vec<Option<Job>>> {
        if jobs.is_empty() {
            return Ok(Vec::new());
        }
        if jobs.iter().any(|job| stored::is_numbered(job.id.as_str())) {
            let problem = "BullMQ keeps whole numbers for the jobs that it counts; add a letter";
            return Err(Error::invalid("job id", problem));
        }
        let new = Vec::from_iter(jobs.iter().map(stored::addition));
        let added: Vec<bool> =
            self.run_durably("add", json!({ "jobs": new, "now": millis(now) })).await?;
        let taken = jobs.iter().zip(&added).filter(|(_, is_added)| !**is_added);
        let taken = Vec::from_iter(taken.map(|(job, _)| job.id.as_str()));
        let mut holders = self.read(&taken).await?.into_iter();
        let other = |(job, is_added): (&Job, bool)| {
            if is_added {
                return Ok(None);
            }
            let problem = "its id names one of BullMQ's own keys, or a job that was being removed";
            let holder = holders.next().flatten().ok_or_else(|| Error::Job {
                job: job.id.to_string(),
                problem: format!("was not stored: {problem}"),
            })?;
            Ok((holder.first_revision != job.progress.revision).then_some(holder.job))
        };
        jobs.iter().zip(added).map(other).collect()
    }

    pub async fn claim(&self, claim: &Claim) -> Result<Vec<Job>> {
        let arguments = json!({
            "count": claim.lanes.iter().map(|(_, count)| count).sum::<usize>(),
            "bytes": claim.bytes,
            "now": millis(claim.now),
            "token": claim.token,
            "leaseEnd": millis(claim.until),
            "maxBytes": MAX_DATA_BYTES,
        });
        let mut jobs = Vec::new();
        let mut put_back = Vec::new();
        for fields in self.run::<Vec<Fields>>("claim", arguments).await? {
            let StoredJob { mut job, foreign_key, foreign_time, is_misplaced_low, .. } =
                fields.decode(&self.queue);
            // Somebody may have promoted the job in BullMQ, so it counts as due even if its stored
            // due time is later. Only a `scheduledAt` in another program's data overrides that.
            job.progress.due_at = foreign_time.unwrap_or(job.progress.due_at.min(claim.now));
            let earlier = match foreign_key {
                Some(key) => self.earlier_with_key(&job, &key).await?,
                None => None,
            };
            let mut progress = job.progress.clone();
            let progress = match earlier {
                // A sealed digest cannot be compared here. Either way, the job is not sent.
                Some(earlier) if earlier.sealed || earlier.digest == job.digest => {
                    let message = format!("the job {} has the same idempotency key", earlier.id);
                    progress.record(Failure::new(codes::DUPLICATE, message, claim.now.into()));
                    progress.finished(JobState::Cancelled, claim.now)
                }
                // BullMQ ignores a `scheduledAt` or a `priority` in the job's data, so it may have
                // served the job too early. Put the job back with that time and priority.
                None if progress.due_at > claim.now || is_misplaced_low => progress.waiting(),
                earlier => {
                    let reused = earlier.map(|it| Error::KeyReused { job: it.id.to_string() });
                    job.unreadable = job.unreadable.or(reused.map(|error| error.to_string()));
                    jobs.push(job);
                    continue;
                }
            };
            let mut update = Update::new(job.id, JobGuard::Token(claim.token.clone()), progress);
            update.drop_data = update.progress.state == JobState::Cancelled;
            update.lane = is_misplaced_low.then(|| Lane::new(None, Priority::Low));
            put_back.push(update);
        }
        self.update(&put_back, claim.now).await?;
        Ok(jobs)
    }

    /// Deduplicates a job that another program added. It reserves the id that the job's idempotency
    /// key derives to, by storing a stub there. If an earlier job has that id or has reserved it,
    /// that job is returned.
    async fn earlier_with_key(&self, job: &Job, key: &str) -> Result<Option<Job>> {
        let id = Ids::default().of_key(&self.queue, job.tenant.as_deref(), key)?;
        let stub = stored::stub(&Job { id: id.as_str().into(), ..job.stub() }, job.scheduled_at);
        let arguments =
            json!({ "id": id, "owner": job.id, "stub": stub, "maxBytes": MAX_DATA_BYTES });
        let found = self.run::<Fields>("reserve", arguments).await?.decode(&self.queue);
        let owner = found.stub_of.map_or(found.job.id.clone(), JobId::from);
        Ok((owner != job.id).then_some(Job { id: owner, ..found.job }))
    }

    pub async fn update(&self, updates: &[Update], now: SystemTime) -> Result<Vec<bool>> {
        if updates.is_empty() {
            return Ok(Vec::new());
        }
        let dropped = updates.iter().filter(|it| it.drop_data).map(|it| it.id.as_str());
        let mut remains = HashMap::new();
        for ids in Vec::from_iter(dropped).chunks(READ_JOBS) {
            let found = self.read(ids).await?.into_iter().flatten();
            remains.extend(found.map(|it| (it.job.id.clone(), stored::without_mail(it))));
        }
        let encode = |update: &Update| {
            stored::update(update, remains.get(&update.id).filter(|_| update.drop_data).cloned())
        };
        let encoded = Vec::from_iter(updates.iter().map(encode));
        let arguments = json!({ "updates": encoded, "now": millis(now) });
        // If a crash of the server undid a checkpoint, the mail would go a second time. If it undid an
        // operator's change, a cancelled mail would go, or erased data would be back.
        let must_last = |it: &Update| {
            it.progress.state == JobState::Sending || matches!(it.guard, JobGuard::Revision(_))
        };
        if updates.iter().any(must_last) {
            self.run_durably("update", arguments).await
        } else {
            self.run("update", arguments).await
        }
    }
}
