//! Several updates in one round trip, under a time limit.

use std::time::Duration;

use mongodb::bson::{Bson, Document, doc};
use mongodb::{ClientSession, Database};

use super::integer;
use crate::common::failure;
use crate::common::session::Conn;
use crate::{Error, Result};

/// The server-side time limit of a write outside a transaction. Without a limit, the write would
/// block for as long as an open transaction has locked one of its documents.
pub(crate) const WRITE_TIME: Duration = Duration::from_secs(3);

/// One update of a command.
pub(crate) struct Statement(Document);

impl Statement {
    pub fn all(filter: Document, change: impl Into<Bson>) -> Self {
        Self(doc! { "q": filter, "u": change.into(), "multi": true })
    }

    pub fn one(filter: Document, change: Document) -> Self {
        Self(doc! { "q": filter, "u": change })
    }

    pub fn upsert(filter: Document, change: impl Into<Bson>) -> Self {
        Self(doc! { "q": filter, "u": change.into(), "upsert": true })
    }
}

/// Runs the statements and counts the documents that they matched or inserted. After an error,
/// any of them may have been applied.
///
/// This is a bare command because the driver's `update_many` takes one statement and no time limit.
pub(crate) async fn update(
    conn: &mut Conn<'_, ClientSession>,
    (database, collection): (&str, &str),
    statements: Vec<Statement>,
) -> Result<usize> {
    let db = conn.session.client().database(database);
    Ok(number(&run(conn, (&db, collection), statements).await?, "n").try_into().unwrap_or(0))
}

/// Inserts the documents whose `_id` does not exist yet, and returns their positions. It uses
/// upserts, because an insert would abort the transaction on a duplicate `_id`.
///
/// It takes the store's own handle, so that the driver refuses a session of another client. That
/// client may lead to another cluster, where nobody would look for the documents.
#[cfg(feature = "mail")]
pub(crate) async fn insert_absent(
    conn: &mut Conn<'_, ClientSession>,
    namespace: (&Database, &str),
    documents: Vec<Document>,
) -> Result<std::collections::HashSet<usize>> {
    let upserts = documents.into_iter().map(|mut document| {
        let id = document.remove("_id");
        Statement::upsert(doc! { "_id": id }, doc! { "$setOnInsert": document })
    });
    let reply = run(conn, namespace, upserts.collect()).await?;
    let upserted = reply.get_array("upserted").into_iter().flatten().filter_map(Bson::as_document);
    Ok(upserted.filter_map(|upsert| number(upsert, "index").try_into().ok()).collect())
}

async fn run(
    conn: &mut Conn<'_, ClientSession>,
    (db, collection): (&Database, &str),
    statements: Vec<Statement>,
) -> Result<Document> {
    let updates: Vec<_> = statements.into_iter().map(|statement| statement.0).collect();
    if updates.is_empty() {
        return Ok(Document::new());
    }
    let mut command = doc! { "update": collection, "updates": updates };
    if !conn.in_transaction {
        // Unordered, so that a statement which fails does not stop the others.
        command.insert("ordered", false);
        command.insert("maxTimeMS", WRITE_TIME.as_millis() as i32);
        command.insert("writeConcern", doc! { "w": "majority" });
    }
    let reply = db.run_command(command).session(&mut *conn.session).await?;
    // The command reports these beside `ok: 1`.
    let write_error = reply.get_array("writeErrors").ok().and_then(|errors| errors.first());
    if let Some(error) = write_error.and_then(Bson::as_document) {
        return Err(Error::Write { code: number(error, "code"), message: message(error) });
    }
    if let Ok(error) = reply.get_document("writeConcernError") {
        return Err(Error::Unconfirmed { code: number(error, "code"), message: message(error) });
    }
    Ok(reply)
}

/// An error's message, cut off before the values of a duplicate key, since the message is logged.
fn message(error: &Document) -> String {
    let text = error.get_str("errmsg").unwrap_or_default();
    failure::clip(text.split(" dup key:").next().unwrap_or_default())
}

fn number(document: &Document, field: &str) -> i64 {
    document.get(field).and_then(integer).unwrap_or(0)
}
