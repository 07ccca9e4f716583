//! The shapes of the JSON that the command prints and the dashboard gets. Times are RFC 3339 in UTC,
//! and durations are seconds.
//!
//! Scripts rely on these fields, so `tests/suite/operating/snapshots` pins them. The dashboard's
//! `types.d.ts` is generated from them.

mod common;
mod events;
#[cfg_attr(not(feature = "mail"), path = "without_mail.rs")]
mod mail;
mod stats;
mod timers;
mod why;

pub(crate) use self::common::*;
pub(crate) use self::events::*;
pub(crate) use self::mail::*;
pub(crate) use self::stats::*;
pub(crate) use self::timers::*;
pub(crate) use self::why::*;
