//! A kit for testing code that uses the bus: a store in memory, a throwaway MongoDB, a clock that
//! moves by hand, and assertions. It runs the production code; only time and faults are staged.
//!
//! ```
//! use std::time::Duration;
//! use relaybus::testing::TestBus;
//! use relaybus::{Event, TxSubscriber};
//!
//! #[derive(serde::Serialize, serde::Deserialize)]
//! struct Overdue(String);
//! impl Event for Overdue { const NAME: &str = "order.overdue"; }
//!
//! #[derive(serde::Serialize, serde::Deserialize)]
//! struct Chased(String);
//! impl Event for Chased { const NAME: &str = "order.chased"; }
//!
//! # #[tokio::main] async fn main() -> relaybus::Result<()> {
//! let hour = Duration::from_secs(3600);
//! let kit = TestBus::memory();
//! kit.subscribe(TxSubscriber::new("chase", ()).on(async |_, e: Overdue, _, tx| {
//!     tx.publish(Chased(e.0)).await?;
//!     Ok(())
//! })).await?;
//!
//! kit.bus().transaction(async |tx| tx.publish(Overdue("o1".into())).delay(hour).await).await?;
//! assert_eq!(kit.drain().await?.completed, 0);
//!
//! kit.clock().advance(hour);
//! kit.fail_next_commits(2);
//! assert_eq!(kit.drain().await?.completed, 1);
//! kit.assert_published_once(|e: &Chased| e.0 == "o1").await;
//! # Ok(()) }
//! ```

mod bus;
mod clock;
mod database;
mod faults;
#[cfg(feature = "mail")]
pub mod outbox_contract;
mod server;
pub mod simulation;
mod stray_writes;

pub use self::bus::{FitsKit, TestBus};
pub use self::clock::ManualClock;
pub use self::database::TestDatabase;
pub use self::server::{Mailpit, MongoHost, MongoServer, Valkey};
#[cfg(feature = "mail")]
pub use crate::mail::store::memory::MemoryOutbox;
pub use crate::store::memory::{MemoryEventStore, MemorySession};
