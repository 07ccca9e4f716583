//! The record queue.

mod collections;
mod leases;
mod schemas;
mod stats;
mod transactional;

use std::sync::Arc;

use mongodb::Collection;
use mongodb::bson::{Bson, DateTime, Document, doc};
use relaybus::records::*;
use relaybus::testing::{ManualClock, TestDatabase};
use relaybus::*;

use crate::support::*;

/// A collection of notes with `status`, `runAfter`, `attempts` and `error`.
#[derive(Clone)]
struct Shelf {
    db: Arc<TestDatabase>,
    notes: Collection<Document>,
    clock: ManualClock,
    log: Log,
}

pub fn queue(notes: &Collection<Document>) -> RecordQueue<Note> {
    RecordQueue::new(notes.clone_with_type())
        .fields(
            Fields::default()
                .state("status")
                .available_at("runAfter")
                .attempt("attempts")
                .last_error("error"),
        )
        .states(States::default().queued("pending").active("$processing").completed("done"))
}

/// A pending note whose id is its label.
pub fn pending(label: &str) -> Document {
    doc! { "_id": label, "label": label, "status": "pending" }
}

impl Shelf {
    async fn of(records: impl IntoIterator<Item = Document>) -> Self {
        let db = Arc::new(test_database().await.unwrap());
        let notes = db.collection("notes");
        notes.insert_many(records).await.unwrap();
        Self { db, notes, clock: ManualClock::new(), log: Log::default() }
    }

    /// A worker that writes down every note, and then does what `script` says.
    fn worker<Fut>(
        &self,
        script: impl Fn(String, RecordContext, Self) -> Fut + Clone + Send + Sync + 'static,
    ) -> RecordWorker<Note>
    where
        Fut: Future<Output = HandlerResult> + Send + 'static,
    {
        let handler = move |shelf: Self, note: Note, cx| {
            shelf.log.push(&note.label);
            script(note.label, cx, shelf)
        };
        queue(&self.notes)
            .worker(self.clone(), handler)
            .clock(self.clock.clone())
            .poll_interval(50 * MILLI)
    }

    fn recorder(&self) -> RecordWorker<Note> {
        self.worker(async |_, _, _| Ok(()))
    }

    /// The same collection, for a process whose clock is `ahead` and whose log is its own.
    fn peer(&self, ahead: std::time::Duration) -> Self {
        Self {
            clock: ManualClock::at(self.clock.now() + ahead),
            log: Log::default(),
            ..self.clone()
        }
    }

    async fn get(&self, id: &str) -> Document {
        self.notes.find_one(doc! { "_id": id }).await.unwrap().unwrap()
    }

    async fn status(&self, id: &str) -> String {
        self.get(id).await.get_str("status").unwrap().into()
    }

    async fn set(&self, id: &str, fields: Document) {
        self.notes.update_one(doc! { "_id": id }, doc! { "$set": fields }).await.unwrap();
    }
}

async fn drain(worker: RecordWorker<Note>) -> Report {
    Worker::from(worker).drain().await.unwrap()
}

async fn hang(_: String, _: RecordContext, _: Shelf) -> HandlerResult {
    std::future::pending().await
}
