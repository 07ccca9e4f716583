#![doc = include_str!("../../docs/records.md")]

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
mod transact;
mod worker;

use mongodb::Collection;
use serde::de::DeserializeOwned;

pub use self::context::RecordContext;
pub use self::schema::{Fields, States};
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
}

impl<R: Record> RecordQueue<R> {
    /// A queue over `collection`, with its fields under `queue.` until they are mapped.
    pub fn new(collection: Collection<R>) -> Self {
        Self { collection, fields: Fields::default(), states: States::default() }
    }

    /// Where the queue's fields are.
    pub fn fields(self, fields: Fields) -> Self {
        Self { fields, ..self }
    }

    /// What the states are called.
    pub fn states(self, states: States) -> Self {
        Self { states, ..self }
    }
}

impl<R: Record> Clone for RecordQueue<R> {
    fn clone(&self) -> Self {
        Self {
            collection: self.collection.clone(),
            fields: self.fields.clone(),
            states: self.states.clone(),
        }
    }
}

opaque_debug!(RecordQueue<R> where R: Record);
