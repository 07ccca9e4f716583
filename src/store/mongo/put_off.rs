//! The mark of a delivery that is put off, and the search for those that have it.

use async_trait::async_trait;
use mongodb::ClientSession;
use mongodb::bson::{self, Document, doc};
use serde::Deserialize;

use super::{MongoStore, indexes};
use crate::Result;
use crate::common::clock::Timestamp;
use crate::common::session::Conn;
use crate::mongo::{self, FailureDocument, binary, failure_document, uuid_of};
use crate::store::{PutOff, PutOffCause, PutOffQueries, PutOffQuery, Row};

#[derive(Deserialize)]
pub(super) struct PutOffDocument {
    since: Timestamp,
    cause: PutOffCause,
    answer: Option<FailureDocument>,
    session: Option<bson::Uuid>,
}

impl From<PutOffDocument> for PutOff {
    fn from(PutOffDocument { since, cause, answer, session }: PutOffDocument) -> Self {
        Self { since, cause, answer: answer.map(Into::into), session: session.map(uuid_of) }
    }
}

pub(super) fn document(put_off: &PutOff) -> Document {
    let mut document = doc! { "since": put_off.since, "cause": cause(put_off.cause) };
    put_off.answer.as_ref().map(|answer| document.insert("answer", failure_document(answer)));
    put_off.session.map(|session| document.insert("session", binary(session)));
    document
}

pub(super) fn cause(cause: PutOffCause) -> &'static str {
    match cause {
        PutOffCause::Retry => "retry",
        PutOffCause::Deferred => "deferred",
        PutOffCause::Outage => "outage",
        PutOffCause::Hook => "hook",
    }
}

#[async_trait]
impl PutOffQueries<ClientSession> for MongoStore {
    async fn put_off(
        &self,
        conn: &mut Conn<'_, ClientSession>,
        query: &PutOffQuery<'_>,
    ) -> Result<Vec<Row>> {
        let mut filter = doc! {
            "subscriber": query.subscriber,
            "putOff.cause": cause(query.cause),
            "putOff.since": { "$gte": query.since },
        };
        if let Some((due_by, types)) = query.due {
            filter.extend(doc! { "dueAt": { "$lte": due_by }, "type": { "$in": types } });
        }
        let options = mongo::first(query.limit, indexes::put_off(), doc! { "putOff.since": 1 });
        self.find(conn, filter, options).await
    }
}
