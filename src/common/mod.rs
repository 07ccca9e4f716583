//! What all share. The files here are the words of the public API, and the folders are helpers.

#[macro_use]
mod macros;

pub(crate) mod clock;
pub(crate) mod error;
pub(crate) mod event;
pub(crate) mod failure;
pub(crate) mod handler;
pub mod limits;
pub(crate) mod obstacle;
pub(crate) mod page;
pub(crate) mod rate;
pub(crate) mod retry;

pub(crate) mod payload;
pub(crate) mod session;
pub(crate) mod task;
pub(crate) mod telemetry;
