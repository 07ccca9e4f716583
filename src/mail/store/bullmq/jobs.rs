//! Adding, claiming and writing jobs.

use std::collections::HashMap;
use std::time::SystemTime;

use bullmq::{BulkJob, JobOptions};
use serde_json::json;

use super::connection::{Connection, bullmq_error};
use super::stored::{self, Envelope, Fields, MAX_DATA_BYTES, StoredJob, millis};
use crate::mail::ids::Ids;
use crate::mail::store::{Claim, Guard, Update};
use crate::mail::{Job, JobId, JobState, codes};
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
            jobs.extend(found.into_iter().map(|it| Some(it?.decode(self.queue.name()))));
        }
        Ok(jobs)
    }

    pub async fn insert(&self, jobs: &[Job]) -> Result<Vec<Option<Job>>> {
        let mut found = self.add(jobs).await?;
        for (job, found) in jobs.iter().zip(&mut found) {
            // The key is held for another program's job, which may have been removed since.
            if found.as_ref().is_some_and(|it| it.stub_of.is_some()) {
                let freed: Vec<bool> = self.run("free_keys", json!({ "ids": [job.id] })).await?;
                if freed == [true] {
                    *found = self.add(std::slice::from_ref(job)).await?.pop().flatten();
                }
            }
        }
        let other = |(job, found): (&Job, Option<StoredJob>)| {
            let problem = "its id names one of BullMQ's own keys, or it was removed at once";
            let found = found.ok_or_else(|| Error::Job {
                job: job.id.to_string(),
                problem: format!("was not stored: {problem}"),
            })?;
            Ok((found.first_revision != job.progress.revision).then_some(found.job))
        };
        jobs.iter().zip(found).map(other).collect()
    }

    /// Gives what has each job's id afterwards, since BullMQ answers alike for one that was taken.
    async fn add(&self, jobs: &[Job]) -> Result<Vec<Option<StoredJob>>> {
        let bulk_job = |job: &Job| {
            let added_at = millis(job.enqueued_at);
            let options = JobOptions {
                job_id: Some(job.id.to_string()),
                priority: stored::rank(job.priority),
                timestamp: added_at.try_into().ok(),
                delay: (millis(job.progress.due_at) - added_at).try_into().ok(),
                ..JobOptions::default()
            };
            BulkJob::with_options("mail", Envelope { relaybus: job }, options)
        };
        self.queue.add_bulk(jobs.iter().map(bulk_job).collect()).await.map_err(bullmq_error)?;
        self.read(&Vec::from_iter(jobs.iter().map(|job| job.id.as_str()))).await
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
            let StoredJob { mut job, foreign_key, foreign_time, .. } =
                fields.decode(self.queue.name());
            // Somebody may have promoted it.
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
                // BullMQ knows nothing of a `scheduledAt` in the data.
                None if progress.due_at > claim.now => progress.waiting(),
                earlier => {
                    let reused = earlier.map(|it| Error::KeyReused { job: it.id.to_string() });
                    job.unreadable = job.unreadable.or(reused.map(|error| error.to_string()));
                    jobs.push(job);
                    continue;
                }
            };
            let mut update = Update::new(job.id, Guard::Token(claim.token.clone()), progress);
            update.drop_data = update.progress.state == JobState::Cancelled;
            put_back.push(update);
        }
        self.update(&put_back, claim.now).await?;
        Ok(jobs)
    }

    /// Gives another program's job the id that its key stands for, or returns the job that has it.
    async fn earlier_with_key(&self, job: &Job, key: &str) -> Result<Option<Job>> {
        let id = Ids::default().of_key(self.queue.name(), job.tenant.as_deref(), key)?;
        let stub = stored::stub(&Job { id: id.as_str().into(), ..job.stub() }, job.scheduled_at);
        let arguments =
            json!({ "id": id, "owner": job.id, "stub": stub, "maxBytes": MAX_DATA_BYTES });
        let found = self.run::<Fields>("reserve", arguments).await?.decode(self.queue.name());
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
        // A checkpoint that a crash of the server undid would let the mail go a second time.
        if updates.iter().any(|update| update.progress.state == JobState::Sending) {
            self.run_durably("update", arguments).await
        } else {
            self.run("update", arguments).await
        }
    }
}
