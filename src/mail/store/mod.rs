//! Where an outbox keeps its jobs. Implement [`OutboxStore`] to keep them somewhere else, and hold
//! it to `testing::outbox_contract`.

#[cfg(feature = "testing")]
pub(crate) mod memory;
mod mongo;

use std::time::{Duration, SystemTime};

use async_trait::async_trait;

pub use self::mongo::MongoOutbox;
use super::job::new_revision;
use super::{Job, JobId, JobState, Priority, Progress, Scope};
use crate::{CancellationToken, Result};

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

    /// The time that all the workers of this store agree on.
    fn now(&self) -> SystemTime;

    /// Brings [`now`](Self::now) up to date, if it is an estimate. It is called often.
    async fn sync_clock(&self) -> Result<()> {
        Ok(())
    }

    /// Stores each job whose id is free. For every other, it returns the job that has the id,
    /// without failing the transaction. A session that is in no transaction must be refused.
    async fn insert(
        &self,
        session: Option<&mut Self::Session>,
        jobs: &[Job],
    ) -> Result<Vec<Option<Job>>>;

    /// One job.
    async fn get(&self, id: &JobId) -> Result<Option<Job>>;

    /// The lanes that have [waiting](Progress::is_waiting) jobs, each with its soonest due time.
    async fn lanes(&self, queue: &str) -> Result<Vec<(Lane, SystemTime)>>;

    /// Leases the jobs of each lane that have been due longest, and returns them as they are now.
    /// It sets their token and their lease's end, and makes the token their revision.
    async fn claim(&self, claim: &Claim) -> Result<Vec<Job>>;

    /// Moves the end of each lease that has this token and is live at `now`, and gives the job a new
    /// revision. It changes nothing else. Says of each whether it did.
    async fn renew(
        &self,
        leases: &[(JobId, String)],
        now: SystemTime,
        until: SystemTime,
    ) -> Result<Vec<bool>>;

    /// Applies each update whose guard holds. Says of each whether the job now has its revision,
    /// which makes it safe to repeat. Those that make a job `Sending` must not be applied before
    /// any other that precedes them.
    async fn update(&self, updates: &[Update]) -> Result<Vec<bool>>;

    /// Jobs whose lease ended by `now`. Their data may be left out.
    async fn expired(&self, queue: &str, now: SystemTime, limit: usize) -> Result<Vec<Job>>;

    /// Finished jobs in one state, by their finishing time and then their id, latest first, from
    /// after the given pair. Their data may be left out.
    async fn finished(
        &self,
        queue: &str,
        state: JobState,
        after: Option<(SystemTime, JobId)>,
        limit: usize,
    ) -> Result<Vec<Job>>;

    /// Up to `limit` jobs that answer these events. Their data may be left out.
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

    /// Makes a pause last at least until the given time, or ends it. Store the scope through
    /// `serde`, and those of later releases will work too.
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
}

/// The jobs of one tenant and one priority.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Lane {
    /// The tenant.
    pub tenant: Option<String>,
    /// The priority.
    pub priority: Priority,
}

impl Lane {
    /// A lane by its parts.
    pub fn new(tenant: Option<String>, priority: Priority) -> Self {
        Self { tenant, priority }
    }

    /// The lane that a job is in.
    pub fn of(job: &Job) -> Self {
        Self { tenant: job.tenant.clone(), priority: job.priority }
    }
}

/// A request for leases.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Claim {
    /// The queue.
    pub queue: String,
    /// The most jobs to take from each lane.
    pub lanes: Vec<(Lane, usize)>,
    /// The most bytes of data to take. The first job may exceed it.
    pub bytes: usize,
    /// Jobs due by this time can be taken.
    pub now: SystemTime,
    /// The leases' token.
    pub token: String,
    /// The leases' end.
    pub until: SystemTime,
}

impl Claim {
    /// A test for the sizes of jobs in the order that they are taken: whether each still fits.
    pub fn fits(&self) -> impl FnMut(usize) -> bool + use<> {
        let (limit, mut taken) = (self.bytes, None);
        move |bytes| {
            let total = taken.map_or(bytes, |taken: usize| taken.saturating_add(bytes));
            taken.replace(total).is_none() || total <= limit
        }
    }
}

/// A guarded replacement of a job's progress.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Update {
    /// The job.
    pub id: JobId,
    /// What must hold of its progress now.
    pub guard: Guard,
    /// Its progress afterwards.
    pub progress: Progress,
    /// Whether its data is dropped too.
    pub drop_data: bool,
}

impl Update {
    pub(crate) fn new(id: JobId, guard: Guard, progress: Progress) -> Self {
        Self {
            id,
            guard,
            progress: Progress { revision: new_revision(), ..progress },
            drop_data: false,
        }
    }
}

/// What must hold for an [`Update`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Guard {
    /// The job has this token, whether or not its lease has ended.
    Token(String),
    /// The job has this token, and its lease lasts beyond this time.
    LiveLease(String, SystemTime),
    /// The job has this revision.
    Revision(String),
}

impl Guard {
    /// Whether it holds of `progress`.
    pub fn holds(&self, progress: &Progress) -> bool {
        match self {
            Self::Token(token) => progress.token.as_ref() == Some(token),
            Self::LiveLease(token, now) => {
                progress.token.as_ref() == Some(token) && progress.lease_until > Some(*now)
            }
            Self::Revision(revision) => progress.revision == *revision,
        }
    }
}

/// Which jobs to count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Count {
    /// Those that wait, and are due by this time.
    Due(SystemTime),
    /// Those that wait, and are due after this time.
    Delayed(SystemTime),
    /// Those with a lease.
    Leased,
    /// Those in this state.
    In(JobState),
}

impl Count {
    /// Whether a job with this progress is counted.
    pub fn includes(self, progress: &Progress) -> bool {
        match self {
            Self::Due(now) => progress.is_waiting() && progress.due_at <= now,
            Self::Delayed(now) => progress.is_waiting() && progress.due_at > now,
            Self::Leased => progress.lease_until.is_some(),
            Self::In(state) => progress.state == state,
        }
    }
}

/// What holds a queue back.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gates {
    /// What is paused, and until when.
    pub pauses: Vec<(Scope, SystemTime)>,
    /// The end of the last [booking](OutboxStore::book).
    pub booked_until: Option<SystemTime>,
}

impl Gates {
    pub(crate) fn is_paused(&self, lane: &Lane) -> bool {
        self.paused_until(lane).is_some()
    }

    pub(crate) fn paused_until(&self, lane: &Lane) -> Option<SystemTime> {
        let covering = self.pauses.iter().filter(|(scope, _)| match scope {
            Scope::Queue => true,
            Scope::Tenant(tenant) => lane.tenant.as_ref() == Some(tenant),
        });
        covering.map(|(_, until)| *until).max()
    }
}
