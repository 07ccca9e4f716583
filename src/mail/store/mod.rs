//! Where an outbox keeps its jobs. Implement [`OutboxStore`] to keep them somewhere else, and test
//! the implementation with `testing::outbox_contract`.

#[cfg(feature = "bullmq")]
mod bullmq;
mod filter;
mod gates;
mod heartbeat;
#[cfg(feature = "testing")]
pub(crate) mod memory;
mod mongo;
mod policy;
mod requests;

use std::time::SystemTime;

use async_trait::async_trait;

#[cfg(feature = "bullmq")]
pub use self::bullmq::BullMqOutbox;
pub use self::filter::Jobs;
pub use self::gates::{Gates, MailPause};
pub(super) use self::heartbeat::MailStatus;
pub use self::heartbeat::{MailHeartbeat, Outage};
pub use self::mongo::MongoOutbox;
pub use self::policy::{KeepData, QueuePolicy};
pub(super) use self::policy::{KeyFingerprint, MailPeriods};
pub use self::requests::{Claim, Count, JobGuard, Lane, Update};
use super::{Job, JobId, JobState, Scope};
use crate::{CancellationToken, Result};

/// A store of mail jobs. It keeps no policy: the outbox and its worker decide, and the store makes
/// each guarded write atomic and durable.
///
/// Job ids are unique across queues. Times are whole milliseconds, except for the send rate. A
/// method has a default only where a store may do without the feature.
#[async_trait]
pub trait OutboxStore: Send + Sync + 'static {
    /// What a caller's transaction goes through. A store without transactions uses `()`.
    type Session: Send + 'static;

    /// Gets ready to serve a queue, or says what is missing. It must be safe to repeat.
    async fn connect(&self, queue: &str) -> Result<()>;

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

    /// The jobs with these ids in any order, except those that have been [retired](Self::retire).
    async fn get(&self, ids: &[JobId]) -> Result<Vec<Job>>;

    /// The lanes that have [waiting](super::Progress::is_waiting) jobs, each with its soonest due time.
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

    /// A page of the jobs in one state, in descending order of their finishing time and then their
    /// id. A job that is not finished has the Unix epoch as that time. `after` is the cursor: the time
    /// and id of the previous page's last job. The jobs' data may be left out.
    ///
    /// A store must apply the filter's state, and may ignore the rest of the filter, which the outbox
    /// applies itself.
    async fn find(
        &self,
        queue: &str,
        filter: &Jobs,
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

    /// The pauses that last beyond `now`, and the latest start that is booked under the send rate.
    async fn gates(&self, queue: &str, now: SystemTime) -> Result<Gates>;

    /// Makes a pause last at least until the given time, or ends it if `until` is `None`. Store the
    /// scope through `serde`, so that scopes which later releases add will work too.
    async fn set_pause(&self, queue: &str, scope: &Scope, until: Option<SystemTime>) -> Result<()>;

    /// Sets [`Gates::last_start`], to the microsecond, if it still is `seen`. Says whether it did.
    async fn book(
        &self,
        queue: &str,
        seen: Option<SystemTime>,
        last_start: SystemTime,
    ) -> Result<bool>;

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

    /// One job, as the caller's transaction sees it, or else its [stub](Self::retire) with an empty
    /// revision. A session that is in no transaction must be refused.
    async fn get_in(&self, session: &mut Self::Session, id: &JobId) -> Result<Option<Job>>;

    /// Applies one update in the caller's transaction if its guard holds, and says whether it did.
    async fn update_in(&self, session: &mut Self::Session, update: &Update) -> Result<bool>;

    /// Like [`purge`](Self::purge), except that each job which is not [keyless](Job::keyless)
    /// leaves a stub, so that its idempotency key stays taken. Only `insert` and `get_in` see
    /// stubs. A stub has the job's id, queue, state, finishing time and digest, and whether the
    /// digest is sealed.
    async fn retire(
        &self,
        queue: &str,
        state: JobState,
        cutoff: SystemTime,
        limit: usize,
    ) -> Result<u64>;

    /// Deletes up to `limit` stubs of jobs that finished by `cutoff`, and counts them.
    async fn purge_stubs(&self, queue: &str, cutoff: SystemTime, limit: usize) -> Result<u64>;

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
    fn location(&self, queue: &str) -> String;

    /// Whether the store sorts jobs into lanes by [`Lane::of`], as it does by default.
    ///
    /// A store that does not has a single lane, which it serves by priority. Tenants are then not
    /// scheduled fairly, a single tenant cannot be paused, and a job that a worker cannot send is put
    /// off for a while.
    fn has_lanes(&self) -> bool {
        true
    }

    /// For each reason that [`put_off_by`](super::Progress::put_off_by) gives, the job with the earliest
    /// [`queued_at`](super::Progress::queued_at). Their data may be left out.
    async fn longest_put_off(&self, queue: &str) -> Result<Vec<Job>>;

    /// The queue's policy, which is the default one until another is stored. A caller whose
    /// transaction holds a connection passes its session, since it must not wait for a second one.
    async fn policy(&self, session: Option<&mut Self::Session>, queue: &str)
    -> Result<QueuePolicy>;

    /// Stores `policy` if its revision is one more than the stored one's, and says whether it did.
    async fn replace_policy(&self, queue: &str, policy: &QueuePolicy) -> Result<bool>;

    /// Stores a heartbeat in place of its worker's last one, and deletes those that ended over a
    /// minute ago.
    async fn beat(&self, queue: &str, heartbeat: &MailHeartbeat) -> Result<()>;

    /// The heartbeats that last beyond `time`.
    async fn heartbeats(&self, queue: &str, time: SystemTime) -> Result<Vec<MailHeartbeat>>;
}
