//! A queue that works the documents of an existing collection in place, by their own status field.
//!
//! [`Fields`] and [`States`] map it onto your schema. A [`RecordWorker`] then leases each due document, calls
//! your handler, and stores the outcome in the same document.
//!
//! ```no_run
//! use relaybus::mongodb::Database;
//! use relaybus::records::{Fields, RecordContext, RecordQueue, States};
//! use relaybus::HandlerResult;
//!
//! #[derive(serde::Deserialize)]
//! struct Invoice { number: String }
//!
//! async fn render((): (), invoice: Invoice, cx: RecordContext) -> HandlerResult {
//!     println!("rendering {} on attempt {}", invoice.number, cx.attempt());
//!     Ok(())
//! }
//!
//! async fn serve(db: &Database) -> relaybus::Result<()> {
//!     let worker = RecordQueue::new(db.collection::<Invoice>("invoices"))
//!         .fields(Fields::default().state("status").available_at("runAfter"))
//!         .states(States::default().queued("pending").completed("done"))
//!         .worker((), render)
//!         .concurrency(8);
//!     worker.create_indexes().await?;
//!     worker.build()?.run_until(tokio::signal::ctrl_c()).await.map(drop)
//! }
//! ```

mod claim;
mod context;
mod filter;
mod indexes;
mod queue;
mod reclaim;
mod refusals;
mod run;
mod schema;
mod settle;
mod source;
mod stats;
mod store;
mod time_format;
mod transact;
mod worker;

pub use self::context::RecordContext;
pub use self::queue::RecordQueue;
pub use self::schema::{Fields, Record, States};
pub use self::stats::RecordStats;
pub use self::time_format::TimeFormat;
pub use self::worker::{RecordFn, RecordWorker};
