//! The lease loop that all kinds of work share. It makes no queries of its own.
//!
//! A [`Source`] lends *runs*: opaque pieces of work, each under one [`Lease`]. The loop decides how
//! much to claim from the measured speed of the work, hands runs to free slots, renews their
//! leases, and gives back what it will not start. What a run holds, in which order, and how it is
//! settled is the source's business.
//!
//! - **Whose clock counts.** The source's, which for MongoDB is the server's.
//! - **A failed claim** is reported, and tried again after a growing pause.
//! - **A failed renewal** is tried again until the lease nears its end. The handler is then asked
//!   to stop, and dropped when the lease ends. An expired lease is never renewed.
//! - **Shutdown** stops claiming, gives back unstarted runs, and keeps renewing the started ones
//!   until they finish or the grace period ends.

mod admission;
mod batcher;
#[cfg(any(feature = "mail", feature = "relay"))]
mod blame;
mod breaker;
mod budget;
mod capacity;
mod chores;
mod coalescer;
mod control;
mod downstream;
mod engine;
mod guard;
mod handle;
mod headroom;
mod health;
mod heartbeat;
mod lease;
mod pace;
mod probation;
mod queue;
mod rate;
mod report;
mod settings;
mod shares;
mod slot;
mod source;
mod turns;

pub(crate) use self::admission::{Admission, Admitted, Candidate, Paced};
pub(crate) use self::batcher::{Batcher, Flush, LINGER};
#[cfg(any(feature = "mail", feature = "relay"))]
pub(crate) use self::blame::{Blame, Evidence, UnclearFailure};
pub(crate) use self::breaker::{Breaker, Circuit, Pass};
pub(crate) use self::budget::{Budget, LongRuns};
pub(crate) use self::chores::{Chore, ChoreFn, GAUGE_COUNT_LIMIT, chore};
pub(crate) use self::coalescer::{Coalescer, SHARED_WAIT, try_once};
pub(crate) use self::control::{Control, OUTAGE_BACKOFF, WorkerPart};
pub(crate) use self::downstream::Downstream;
pub(crate) use self::engine::LeaseLoop;
pub(crate) use self::guard::{HandlerStopped, guard};
pub use self::handle::Worker;
pub(crate) use self::headroom::{ConnectionPool, Headroom};
pub use self::health::Health;
pub(crate) use self::heartbeat::{Heartbeat, HeartbeatWriter, RESTART_TIME, reads_gauges};
pub(crate) use self::lease::{Lease, Leased, LeasedWork, Pinned};
pub(crate) use self::probation::{MAX_CRASHES, MAX_SUSPECTS, Permit, Probation, Suspicion};
pub(crate) use self::rate::{ClaimForecast, Pacer, Pacers, RateSlot};
pub(crate) use self::report::Meter;
pub use self::report::Report;
pub(crate) use self::settings::{SourceSettings, Timing, worker_settings};
pub(crate) use self::shares::Vacancies;
pub(crate) use self::slot::{PATIENCE, Slot};
pub(crate) use self::source::{Claimed, Source};
#[cfg(feature = "mail")]
pub(crate) use self::turns::in_turn;
