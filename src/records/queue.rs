//! A collection, and how it maps onto a queue.

use mongodb::Collection;
use serde::de::DeserializeOwned;

use super::{Fields, States, TimeFormat};

/// A type that the documents of a collection decode to.
pub trait Record: DeserializeOwned + Send + Sync + 'static {}

impl<R: DeserializeOwned + Send + Sync + 'static> Record for R {}

/// An existing collection, seen as a queue of its own documents.
#[must_use]
pub struct RecordQueue<R: Record> {
    pub(super) collection: Collection<R>,
    pub(super) fields: Fields,
    pub(super) states: States,
    pub(super) time_format: TimeFormat,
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
