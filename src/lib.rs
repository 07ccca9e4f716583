//! A transactional event bus on MongoDB. You publish typed events inside your own transaction. If that commits,
//! every subscriber gets them, in order per key. If it rolls back, nobody does.
//!
//! | To | Begin at |
//! |---|---|
//! | Define and publish an event | [`Event`], [`RelayBus::transaction`] |
//! | Handle it at least once | [`Subscriber`] |
//! | Handle it exactly once, with writes to MongoDB | [`TxSubscriber`] |
//! | Run subscribers | [`RelayBus::worker`], [`Worker`] |
//! | Publish later, or at fixed times | [`Tx::set_timer`], [`Schedule`] |
//! | Find and repair what is stuck, replay, and erase | [`Operator`] |
//! | Work off a collection of your own | [`records`] |
#![cfg_attr(feature = "mail", doc = "| Send mail | [`mail`] |")]
#![cfg_attr(feature = "relay", doc = "| Post events to a URL | [`relay`] |")]
#![cfg_attr(feature = "dashboard", doc = "| See it all in a browser | [`Dashboard`] |")]
#![cfg_attr(feature = "testing", doc = "| Test your code | [`testing`] |")]
//!
//! The manual is in the folder `docs` of this crate's source, and begins with `tutorial.md`.

#![forbid(unsafe_code)]
#![warn(missing_docs, missing_debug_implementations)]

// Each of these may use the ones before it, and none after it.
#[macro_use]
mod common;

mod worker;

mod mongo;

mod store;

mod bus;

pub mod records;

#[cfg(feature = "relay")]
pub mod relay;

#[cfg(feature = "mail")]
pub mod mail;

mod erasure;

#[cfg(feature = "dashboard")]
mod operations;

#[cfg(feature = "testing")]
pub mod testing;

pub use async_trait::async_trait;
pub use mongodb;
pub use serde_json;
pub use tokio_util::sync::CancellationToken;

pub use self::bus::{
    AnySubscriber, CancelOutcome, Context, Damage, DeadLetters, Deliveries, Delivery, Draft,
    EventRecord, Events, Explanation, Intake, IntoDraft, Joined, Operator, Publish, Published,
    Publisher, Purge, Purged, RateScope, RelayBus, Replay, ReplayProgress, Resealed, Retained,
    Retention, Schedule, ScheduleRecord, SetAside, SetAsideFilter, Stats, StoredRetention,
    Subscriber, TenantStats, Timer, Transaction, Tx, TxBatchHandler, TxFn, TxHandler, TxSubscriber,
    When, WorkerBuilder,
};
pub use self::common::clock::Clock;
pub use self::common::erasure::{DataItem, DataKind, Erased};
pub use self::common::error::{BoxError, Cause, Error, Result};
pub use self::common::event::{Event, Headers, TraceContext};
pub use self::common::failure::Failure;
pub use self::common::handler::{HandlerError, HandlerResult};
pub use self::common::limits;
pub use self::common::obstacle::{Obstacle, ObstacleKind};
pub use self::common::page::{Cursor, List, Page};
pub use self::common::rate::Rate;
pub use self::common::repair::{Changed, Repair};
pub use self::common::retention::FOREVER;
pub use self::common::retry::Retry;
pub use self::erasure::Erasure;
pub use self::mongo::CollectionSchema;
#[cfg(feature = "dashboard")]
pub use self::operations::Dashboard;
#[cfg(feature = "cli")]
pub use self::operations::cli;
pub use self::store::mongo::MongoEventStore;
pub use self::store::{DeliveryState, EventStore, Missed};
pub use self::worker::{Health, Report, Worker};

/// Compiles the code in the manual.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/records.md")]
#[doc = include_str!("../docs/publishing.md")]
#[doc = include_str!("../docs/subscribing.md")]
#[doc = include_str!("../docs/timers.md")]
#[doc = include_str!("../docs/tenants.md")]
#[doc = include_str!("../docs/languages.md")]
#[doc = include_str!("../docs/operations.md")]
struct Manual;

#[cfg(all(doctest, feature = "dashboard", feature = "mail"))]
#[doc = include_str!("../docs/dashboard.md")]
#[doc = include_str!("../docs/telemetry.md")]
struct ManualWithAxum;

#[cfg(all(doctest, feature = "mail"))]
#[doc = include_str!("../docs/mail.md")]
#[doc = include_str!("../docs/erasure.md")]
#[doc = include_str!("../docs/sealing.md")]
#[doc = include_str!("../docs/templates.md")]
#[doc = include_str!("../docs/transports.md")]
#[doc = include_str!("../docs/testing.md")]
struct ManualWithMail;

#[cfg(all(doctest, feature = "bullmq"))]
#[doc = include_str!("../docs/bullmq.md")]
struct ManualWithBullMq;
