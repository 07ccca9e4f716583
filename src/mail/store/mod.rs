//! Where an outbox keeps its jobs. Implement [`OutboxStore`] to keep them somewhere else, and test
//! the implementation with `testing::outbox_contract`.

#[cfg(feature = "bullmq")]
mod bullmq;
mod filter;
mod heartbeat;
#[cfg(feature = "testing")]
pub(crate) mod memory;
mod mongo;
mod policy;
mod requests;

use std::time::{Duration, SystemTime};

use async_trait::async_trait;

#[cfg(feature = "bullmq")]
pub use self::bullmq::BullMqOutbox;
pub use self::filter::Jobs;
pub use self::heartbeat::{Heartbeat, Outage};
pub use self::mongo::MongoOutbox;
pub use self::policy::{KeepData, QueuePolicy};
pub(super) use self::policy::{KeyFingerprint, MailRetentionSetting};
pub use self::requests::{Claim, Count, Gates, Guard, Lane, Update};
use super::{Job, JobId, JobState, Progress, Scope};
use crate::{CancellationToken, Error, Result};

/// A store of mail jobs. It keeps no policy: the outbox and its worker decide, and the store makes
/// each guarded write atomic and durable.
///
/// Job ids are unique across queues. Times are whole milliseconds, except for the send rate. Any
/// method that a later release adds will have a default.
#[async_trait]
pub trait OutboxStore: Send + Sync + 'static {
    /// What a caller's transaction goes through. A store without transactions uses `()`.
    type Session: Send + 'static;

    /// Gets ready, or says what is missing. It is called once, and must be safe to repeat.
    async fn connect(&self) -> Result<()> {
        Ok(())
    }

    /// Like [`connect`](Self::connect), for a store that must know its queue. The outbox calls this
    /// method, which by default calls `connect`.
    async fn connect_to(&self, queue: &str) -> Result<()> {
        let _ = queue;
        self.connect().await
    }

    /// The time that all the workers of this store agree on.
    fn now(&self) -> SystemTime;

    /// Brings [`now`](Self::now) up to date, if it is an estimate. It is called often.
    async fn sync_clock(&self) -> Result<()> {
        Ok(())
    }

    /// Tells the store that a worker's step has failed. Another server may be answering by now, so the
    /// next [`sync_clock`](Self::sync_clock) should measure the time again.
    fn invalidate_clock(&self) {}

    /// Stores each job whose id is free, and answers `None` for it. For a job whose id is taken, it
    /// answers with the existing job, without failing the transaction. A session that is in no
    /// transaction must be refused.
    async fn insert(
        &self,
        session: Option<&mut Self::Session>,
        jobs: &[Job],
    ) -> Result<Vec<Option<Job>>>;

    /// One job, unless it has been [retired](Self::retire).
    async fn get(&self, id: &JobId) -> Result<Option<Job>>;

    /// Like [`get`](Self::get) for several ids. The jobs may come in any order.
    async fn get_all(&self, ids: &[JobId]) -> Result<Vec<Job>> {
        let mut jobs = Vec::new();
        for id in ids {
            jobs.extend(self.get(id).await?);
        }
        Ok(jobs)
    }

    /// The lanes that have [waiting](Progress::is_waiting) jobs, each with its soonest due time.
    async fn lanes(&self, queue: &str) -> Result<Vec<(Lane, SystemTime)>>;

    /// Leases the jobs of each lane that have been due longest, and returns them as they are after
    /// that write. It sets their token and their lease's end, and makes the token their revision.
    async fn claim(&self, claim: &Claim) -> Result<Vec<Job>>;

    /// Extends to `until` each lease that has the given token and is live at `now`, and gives its
    /// job a new revision. It changes nothing else. Returns for each lease whether it was extended.
    async fn renew(
        &self,
        leases: &[(JobId, String)],
        now: SystemTime,
        until: SystemTime,
    ) -> Result<Vec<bool>>;

    /// Applies each update whose guard holds. Returns for each update whether its job now has the
    /// update's revision, which makes the call safe to repeat. An update that makes a job `Sending`
    /// must not be applied before any other update that precedes it in `updates`.
    async fn update(&self, updates: &[Update]) -> Result<Vec<bool>>;

    /// Jobs whose lease ended by `now`. Their data may be left out.
    async fn expired(&self, queue: &str, now: SystemTime, limit: usize) -> Result<Vec<Job>>;

    /// A page of the finished jobs in one state, in descending order of their finishing time and
    /// then their id. `after` is the cursor: the time and id of the previous page's last job. The
    /// jobs' data may be left out.
    async fn finished(
        &self,
        queue: &str,
        state: JobState,
        after: Option<(SystemTime, JobId)>,
        limit: usize,
    ) -> Result<Vec<Job>>;

    /// Up to `limit` jobs that the handlers of these events enqueued. Their data may be left out.
    async fn of_events(&self, queue: &str, events: &[String], limit: usize) -> Result<Vec<Job>>;

    /// Counts jobs, and stops at `limit`.
    async fn count(&self, queue: &str, which: Count, limit: u64) -> Result<u64>;

    /// Deletes up to `limit` jobs that finished in this state by `cutoff`, and counts them.
    async fn purge(
        &self,
        queue: &str,
        state: JobState,
        cutoff: SystemTime,
        limit: usize,
    ) -> Result<u64>;

    /// The pauses that last beyond `now`, and when the send rate allows the next mail.
    async fn gates(&self, queue: &str, now: SystemTime) -> Result<Gates>;

    /// Makes a pause last at least until the given time, or ends it if `until` is `None`. Store the
    /// scope through `serde`, so that scopes which later releases add will work too.
    async fn set_pause(&self, queue: &str, scope: &Scope, until: Option<SystemTime>) -> Result<()>;

    /// Books `span` of sending time, from the end of the last booking or from `now`, whichever is
    /// later. Returns the start, to the microsecond.
    async fn book(&self, queue: &str, now: SystemTime, span: Duration) -> Result<SystemTime>;

    /// Calls `wake` whenever jobs may have been added, until `stop` is cancelled. If it returns
    /// sooner, it is called again. Workers poll in any case.
    async fn watch(
        &self,
        queue: &str,
        wake: &(dyn Fn() + Sync),
        stop: CancellationToken,
    ) -> Result<()> {
        let _ = (queue, wake);
        stop.cancelled().await;
        Ok(())
    }

    /// Like [`finished`](Self::finished), for any state. In the order and the cursor, a job that is
    /// not finished has the Unix epoch as its finishing time. A store must apply the filter's
    /// state, and may ignore the rest of the filter, which the outbox applies itself.
    ///
    /// By default, only finished jobs can be listed.
    async fn find(
        &self,
        queue: &str,
        filter: &Jobs,
        after: Option<(SystemTime, JobId)>,
        limit: usize,
    ) -> Result<Vec<Job>> {
        if !filter.state.is_finished() {
            return Err(lacks("find", "list jobs that are not finished"));
        }
        self.finished(queue, filter.state, after, limit).await
    }

    /// One job, as the caller's transaction sees it, or else its [stub](Self::retire) with an empty
    /// revision. A session that is in no transaction must be refused.
    ///
    /// By default, no transaction can withdraw a mail.
    async fn get_in(&self, session: &mut Self::Session, id: &JobId) -> Result<Option<Job>> {
        let _ = (session, id);
        Err(lacks("get_in", "withdraw a mail in a transaction"))
    }

    /// Applies one update in the caller's transaction if its guard holds, and says whether it did.
    async fn update_in(&self, session: &mut Self::Session, update: &Update) -> Result<bool> {
        let _ = (session, update);
        Err(lacks("update_in", "withdraw a mail in a transaction"))
    }

    /// Like [`purge`](Self::purge), except that each job which is not [keyless](Job::keyless)
    /// leaves a stub, so that its idempotency key stays taken. Only `insert` and `get_in` see
    /// stubs. A stub has the job's id, queue, state, finishing time and digest, and whether the
    /// digest is sealed.
    ///
    /// By default it only drops the jobs' data and returns 0, so the jobs themselves stay until
    /// their keys expire.
    async fn retire(
        &self,
        queue: &str,
        state: JobState,
        cutoff: SystemTime,
        limit: usize,
    ) -> Result<u64> {
        drop_data_of_old(self, queue, state, cutoff, limit).await?;
        Ok(0)
    }

    /// Deletes up to `limit` stubs of jobs that finished by `cutoff`, and counts them.
    async fn purge_stubs(&self, queue: &str, cutoff: SystemTime, limit: usize) -> Result<u64> {
        let _ = (queue, cutoff, limit);
        Ok(0)
    }

    /// The names of the queues that have any job, so that an operator is shown all of them.
    ///
    /// By default the store names none, and only an outbox's own queue is known.
    async fn queues(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Up to `limit` jobs of any queue that have this correlation id. Their data may be left out.
    ///
    /// By default the store cannot search for them, and answers `None`.
    async fn of_correlation(&self, id: &str, limit: usize) -> Result<Option<Vec<Job>>> {
        let _ = (id, limit);
        Ok(None)
    }

    /// Up to `limit` jobs of any queue whose [lineage](Job::lineage) has any of these labels, in the order of their
    /// ids, from after the given one. Their data may be left out.
    ///
    /// By default the store cannot search for them, and answers `None`. An erasure then reads the whole queue
    /// through [`find`](Self::find).
    async fn of_lineage(
        &self,
        labels: &[String],
        after: Option<&JobId>,
        limit: usize,
    ) -> Result<Option<Vec<Job>>> {
        let _ = (labels, after, limit);
        Ok(None)
    }

    /// A name for the jobs that an erasure through this outbox covers: the whole store if it
    /// implements [`of_lineage`](Self::of_lineage), and otherwise this queue. The name must be
    /// equal in every process, and hold no secret. A bus whose handlers have enqueued here
    /// remembers the name, and refuses an erasure that does not include this outbox.
    fn location(&self, queue: &str) -> String {
        format!("queue:{queue}")
    }

    /// Whether the store sorts jobs into lanes by tenant and priority, as it does by default.
    ///
    /// A store that does not has a single lane, which it serves by priority. Tenants are then not
    /// scheduled fairly, and a single tenant cannot be paused.
    fn has_lanes_by_tenant(&self) -> bool {
        true
    }

    /// Whether the store keeps [`Progress::need`], and sorts jobs into lanes by [`Lane::of`].
    ///
    /// By default, a job that a worker cannot send is put off for a while instead.
    fn has_lanes_by_need(&self) -> bool {
        false
    }

    /// For each reason that [`Progress::put_off_by`] gives, the job with the earliest
    /// [`queued_at`](Progress::queued_at). Their data may be left out.
    ///
    /// By default there are none, so a queue's numbers show only its pauses and its workers' outages.
    async fn longest_put_off(&self, queue: &str) -> Result<Vec<Job>> {
        let _ = queue;
        Ok(Vec::new())
    }

    /// The queue's policy, which is the default one until another is stored.
    ///
    /// By default the store keeps none and answers `None`, so each process follows its own settings.
    async fn policy(&self, queue: &str) -> Result<Option<QueuePolicy>> {
        let _ = queue;
        Ok(None)
    }

    /// Like [`policy`](Self::policy), for a caller whose transaction holds a connection and must
    /// not wait for a second one.
    async fn policy_in(
        &self,
        session: &mut Self::Session,
        queue: &str,
    ) -> Result<Option<QueuePolicy>> {
        let _ = session;
        self.policy(queue).await
    }

    /// Stores `policy` if its revision is one more than the stored one's, and says whether it did.
    async fn replace_policy(&self, queue: &str, policy: &QueuePolicy) -> Result<bool> {
        let _ = (queue, policy);
        Err(lacks("replace_policy", "keep a queue's policy"))
    }

    /// Stores a heartbeat in place of its worker's last one. By default none is kept.
    async fn beat(&self, queue: &str, heartbeat: &Heartbeat) -> Result<()> {
        let _ = (queue, heartbeat);
        Ok(())
    }

    /// The heartbeats that last beyond `time`.
    async fn heartbeats(&self, queue: &str, time: SystemTime) -> Result<Vec<Heartbeat>> {
        let _ = (queue, time);
        Ok(Vec::new())
    }

    /// Deletes the heartbeats that ended by `cutoff`.
    async fn purge_heartbeats(&self, queue: &str, cutoff: SystemTime) -> Result<()> {
        let _ = (queue, cutoff);
        Ok(())
    }
}

/// Drops the data of the jobs that finished by `cutoff`, latest first, and stops at a page that an
/// earlier purge has already handled. Handled jobs are marked by a special revision, because a
/// listed job may come without its data even if it still has some.
async fn drop_data_of_old<T: OutboxStore + ?Sized>(
    store: &T,
    queue: &str,
    state: JobState,
    cutoff: SystemTime,
    page_jobs: usize,
) -> Result<()> {
    const DONE: &str = "retired";
    let mut after = Some((cutoff + Duration::from_millis(1), JobId::from("")));
    loop {
        let page = store.finished(queue, state, after, page_jobs).await?;
        after = page.last().and_then(|job| Some((job.progress.finished_at?, job.id.clone())));
        let drop_data = |job: Job| Update {
            id: job.id,
            guard: Guard::Revision(job.progress.revision.clone()),
            progress: Progress { revision: DONE.into(), ..job.progress },
            drop_data: true,
            lane: None,
        };
        let updates = Vec::from_iter(
            page.into_iter().filter(|job| job.progress.revision != DONE).map(drop_data),
        );
        if updates.is_empty() || !store.update(&updates).await?.contains(&true) {
            return Ok(());
        }
    }
}

fn lacks(method: &str, ability: &str) -> Error {
    Error::invalid(
        "outbox store",
        format!("it cannot {ability}; implement `OutboxStore::{method}`"),
    )
}
