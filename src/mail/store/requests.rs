//! What an outbox asks of its store about jobs, and what it is told.

use std::time::SystemTime;

use crate::mail::job::new_revision;
use crate::mail::{Job, JobId, JobState, Priority, Progress};

/// The jobs of one tenant and one priority that have the same need, or none.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Lane {
    /// The tenant.
    pub tenant: Option<String>,
    /// The priority.
    pub priority: Priority,
    /// The jobs' [`need`](Progress::need). A worker that cannot meet the need skips the whole lane.
    pub need: Option<String>,
}

impl Lane {
    /// A lane by its parts.
    pub fn new(tenant: Option<String>, priority: Priority) -> Self {
        Self { tenant, priority, need: None }
    }

    /// The lane that a job is in.
    pub fn of(job: &Job) -> Self {
        Self { tenant: job.tenant.clone(), priority: job.priority, need: job.progress.need.clone() }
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
    /// A function that applies the claim's byte limit. Call it with each job's size, in the order
    /// that the jobs are taken, and it says whether that job still fits. The first job always does.
    pub fn fits(&self) -> impl FnMut(usize) -> bool + use<> {
        let limit = self.bytes;
        let mut taken = None;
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
    pub guard: JobGuard,
    /// Its progress afterwards.
    pub progress: Progress,
    /// Whether its data is dropped too.
    pub drop_data: bool,
    /// Its lane afterwards, if its need changes.
    pub lane: Option<Lane>,
}

impl Update {
    pub(crate) fn new(id: JobId, guard: JobGuard, progress: Progress) -> Self {
        Self {
            id,
            guard,
            progress: Progress { revision: new_revision(), ..progress },
            drop_data: false,
            lane: None,
        }
    }
}

/// What must hold for an [`Update`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum JobGuard {
    /// The job has this token, whether or not its lease has ended.
    Token(String),
    /// The job has this token, and its lease lasts beyond this time.
    LiveLease(String, SystemTime),
    /// The job has this revision.
    Revision(String),
}

impl JobGuard {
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
