#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]
#![warn(missing_docs, missing_debug_implementations)]

#[macro_use]
mod macros;

// Vocabulary.
mod clock;
mod error;
mod event;
mod failure;
mod handler;
pub mod limits;
mod mute;
mod nesting;
mod obstacle;
mod page;
mod payload;
mod program;
mod retry;
mod session;
mod task;
mod telemetry;

// Each of these may use the ones before it, and none after it.
mod worker;

mod mongo;

mod store;

mod bus;

pub mod records;

#[cfg(feature = "mail")]
pub mod mail;

#[cfg(feature = "dashboard")]
mod admin;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;

#[cfg(feature = "testing")]
pub mod testing;

pub use async_trait::async_trait;
pub use mongodb;
pub use serde_json;
pub use tokio_util::sync::CancellationToken;

#[cfg(feature = "dashboard")]
pub use self::admin::Dashboard;
pub use self::bus::*;
pub use self::clock::Clock;
pub use self::error::{BoxError, Cause, Error, Result};
pub use self::event::{Event, Headers, TraceContext};
pub use self::failure::Failure;
pub use self::handler::{HandlerError, HandlerResult};
pub use self::mongo::CollectionSchema;
pub use self::obstacle::{Obstacle, ObstacleKind};
pub use self::page::{Cursor, List, Page};
pub use self::retry::Retry;
pub use self::store::mongo::MongoEventStore;
pub use self::store::{DeliveryState, EventStore};
pub use self::worker::{Health, Report, Worker};

/// Compiles the code in the manual.
#[cfg(doctest)]
#[doc = include_str!("../docs/publishing.md")]
#[doc = include_str!("../docs/subscribing.md")]
#[doc = include_str!("../docs/operations.md")]
struct Manual;

#[cfg(all(doctest, feature = "dashboard", feature = "mail"))]
#[doc = include_str!("../docs/dashboard.md")]
#[doc = include_str!("../docs/telemetry.md")]
struct ManualWithAxum;

#[cfg(all(doctest, feature = "mail"))]
#[doc = include_str!("../docs/templates.md")]
#[doc = include_str!("../docs/transports.md")]
#[doc = include_str!("../docs/testing.md")]
struct ManualWithMail;
