//! Code that the whole crate shares. The first group of modules defines types of the public API,
//! and the second group holds helpers.

#[macro_use]
mod macros;

pub(crate) mod clock;
pub(crate) mod erasure;
pub(crate) mod error;
pub(crate) mod event;
pub(crate) mod failure;
pub(crate) mod handler;
pub mod limits;
pub(crate) mod obstacle;
pub(crate) mod page;
pub(crate) mod pattern;
pub(crate) mod rate;
pub(crate) mod repair;
pub(crate) mod retention;
pub(crate) mod retry;

pub(crate) mod bisect;
#[cfg(feature = "http")]
pub(crate) mod http;
#[cfg(any(feature = "bullmq", feature = "dashboard"))]
pub(crate) mod instant;
pub(crate) mod lineage;
pub(crate) mod outcome;
pub(crate) mod payload;
pub(crate) mod server_clock;
pub(crate) mod session;
pub(crate) mod skipped;
pub(crate) mod task;
pub(crate) mod telemetry;
#[cfg(any(feature = "mail", feature = "cli"))]
pub(crate) mod text;
pub(crate) mod versioned;
