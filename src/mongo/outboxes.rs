//! Finds the outboxes in a bus's database that belong to that bus. A bus needs this even if it is
//! built without the `mail` feature.

use std::collections::BTreeSet;

use mongodb::bson::{Document, doc};
use mongodb::{Collection, Database};

use super::READ_TIME;
use crate::Result;

/// The id of the document, among the subscriptions, that lists the outboxes which a bus's handlers have used.
pub(crate) const ERASURE_NOTES: &str = "erasure";

/// The prefixes of the collections that hold mail.
pub(crate) struct MailPrefixes {
    pub outboxes: BTreeSet<String>,
    /// An audit trail may have another prefix than its outbox.
    pub trails: BTreeSet<String>,
}

impl MailPrefixes {
    pub fn jobs(&self, db: &Database) -> Vec<Collection<Document>> {
        self.outboxes.iter().map(|prefix| db.collection(&format!("{prefix}mail"))).collect()
    }

    pub fn trail_entries(&self, db: &Database) -> Vec<Collection<Document>> {
        self.trails.iter().map(|prefix| db.collection(&format!("{prefix}mail_audit"))).collect()
    }
}

/// How an outbox in MongoDB is named to a bus and to an operator.
pub(crate) fn location(db: &Database, prefix: &str) -> String {
    format!("mongodb:{}/{prefix}", db.name())
}

/// The outboxes and audit trails that belong to the bus with the prefix `bus`. One that has the
/// prefix of another bus is left out, since the same key may mean another person there, unless this
/// bus's handlers have used that outbox too.
pub(crate) async fn beside_bus(db: &Database, bus: &str) -> Result<MailPrefixes> {
    let names = db.list_collection_names().authorized_collections(true).await?;
    let notes = db.collection::<Document>(&format!("{bus}subscriptions"));
    let notes = notes
        .find_one(doc! { "_id": ERASURE_NOTES })
        .max_time(READ_TIME)
        .await?
        .unwrap_or_default();
    let used = notes.get_array("outboxes").cloned().unwrap_or_default();
    let is_covered = |prefix: &&str| {
        *prefix == bus
            || !names.contains(&format!("{prefix}deliveries"))
            || used.contains(&location(db, prefix).into())
    };
    let with = |suffix| {
        names
            .iter()
            .filter_map(|name| name.strip_suffix(suffix))
            .filter(is_covered)
            .map(Into::into)
            .collect()
    };
    Ok(MailPrefixes { outboxes: with("mail_gates"), trails: with("mail_audit") })
}
