//! A queue that works the documents of an existing collection in place, by their own status field.
//!
//! [`Fields`] and [`States`] map it onto your schema. A [`RecordWorker`] then leases each due document, calls
//! your handler, and stores the outcome in the same document.
//!
//! ```no_run
//! use relaybus::mongodb::Database;
//! use relaybus::records::{Fields, RecordContext, RecordQueue, States};
//! use relaybus::{HandlerResult, Worker};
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
//!     Worker::from(worker).run_until(tokio::signal::ctrl_c()).await.map(drop)
//! }
//! ```

mod claim;
mod context;
mod indexes;
mod outcome;
mod reclaim;
mod refusals;
mod run;
mod schema;
mod settle;
mod source;
mod store;
mod time_format;
mod transact;
mod worker;

use mongodb::Collection;
use serde::de::DeserializeOwned;

pub use self::context::RecordContext;
pub use self::schema::{Fields, States};
pub use self::time_format::TimeFormat;
pub use self::worker::{RecordFn, RecordWorker};

/// A type that the documents of a collection decode to.
pub trait Record: DeserializeOwned + Send + Sync + 'static {}

impl<R: DeserializeOwned + Send + Sync + 'static> Record for R {}

/// An existing collection, seen as a queue of its own documents.
#[must_use]
pub struct RecordQueue<R: Record> {
    collection: Collection<R>,
    fields: Fields,
    states: States,
    time_format: TimeFormat,
}

impl<R: Record> RecordQueue<R> {
    /// A queue over `collection`, with its fields under `queue.` until they are mapped.
    pub fn new(collection: Collection<R>) -> Self {
        Self {
            collection,
            fields: Fields::default(),
            states: States::default(),
            time_format: TimeFormat::Date,
        }
    }

    /// Where the queue's fields are.
    pub fn fields(self, fields: Fields) -> Self {
        Self { fields, ..self }
    }

    /// What the states are called.
    pub fn states(self, states: States) -> Self {
        Self { states, ..self }
    }

    /// The form in which the collection keeps due times. The default is a BSON date.
    pub fn time_format(self, time_format: TimeFormat) -> Self {
        Self { time_format, ..self }
    }
}

impl<R: Record> Clone for RecordQueue<R> {
    fn clone(&self) -> Self {
        Self {
            collection: self.collection.clone(),
            fields: self.fields.clone(),
            states: self.states.clone(),
            time_format: self.time_format,
        }
    }
}

opaque_debug!(RecordQueue<R> where R: Record);
