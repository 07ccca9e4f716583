//! What only MongoDB has.

mod damage;
#[cfg(feature = "mail")]
mod erasure;
#[cfg(feature = "mail")]
mod format;
mod intake;
mod mangled;
#[cfg(feature = "mail")]
mod outboxes;
mod running;
#[cfg(feature = "mail")]
mod sealing;
mod setup;
mod stored;
mod transactions;

use mongodb::bson::{Document, doc};
use relaybus::testing::TestDatabase;
use relaybus::*;

use crate::support::*;

async fn setup() -> (TestDatabase, RelayBus) {
    let db = test_database().await.unwrap();
    let bus = RelayBus::mongo(&db).await.unwrap();
    (db, bus)
}

fn collection(db: &TestDatabase, name: &str) -> mongodb::Collection<Document> {
    db.collection(&format!("relaybus_{name}"))
}
