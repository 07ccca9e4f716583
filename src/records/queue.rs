//! A collection, and how it maps onto a queue.

use std::sync::Arc;

use mongodb::{Client, Collection};

use super::store::Records;
use super::{Fields, Record, States, TimeFormat};
use crate::{Clock, Result, mongo};

/// An existing collection, seen as a queue of its own documents.
#[must_use]
pub struct RecordQueue<R: Record> {
    pub(super) collection: Collection<R>,
    pub(super) fields: Fields,
    pub(super) states: States,
    time_format: TimeFormat,
    clock: Option<Arc<dyn Clock>>,
}

impl<R: Record> RecordQueue<R> {
    /// A queue over `collection`, with its fields under `queue.` until they are mapped.
    pub fn new(collection: Collection<R>) -> Self {
        Self {
            collection,
            fields: Fields::default(),
            states: States::default(),
            time_format: TimeFormat::Date,
            clock: None,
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

    /// Follows `clock` instead of the server's. For tests.
    pub fn clock(self, clock: impl Clock) -> Self {
        Self { clock: Some(Arc::new(clock)), ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        self.fields.check().and_then(|()| self.states.check())
    }

    pub(super) fn records(&self, renewal_client: Option<&Client>) -> Records {
        let namespace = self.collection.namespace();
        let db = mongo::majority(self.collection.client(), &namespace.db);
        let renewal_db = mongo::majority(renewal_client.unwrap_or(db.client()), db.name());
        Records {
            collection: db.collection(&namespace.coll),
            fields: self.fields.clone(),
            states: self.states.clone(),
            time_format: self.time_format,
            clock: mongo::clock(self.clock.clone(), &renewal_db),
            handlers_own_state: false,
            db,
            renewal_db,
        }
    }
}

impl<R: Record> Clone for RecordQueue<R> {
    fn clone(&self) -> Self {
        Self {
            collection: self.collection.clone(),
            fields: self.fields.clone(),
            states: self.states.clone(),
            time_format: self.time_format,
            clock: self.clock.clone(),
        }
    }
}

opaque_debug!(RecordQueue<R> where R: Record);
