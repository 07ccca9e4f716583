//! Deliveries that are put off, in memory.

use async_trait::async_trait;

use super::deliveries::first;
use super::{Conn, MemorySession, Step, Tables};
use crate::Result;
use crate::store::{PutOffQueries, PutOffQuery, Row};

#[async_trait]
impl PutOffQueries<MemorySession> for Tables {
    async fn put_off(&self, conn: &mut Conn<'_>, query: &PutOffQuery<'_>) -> Result<Vec<Row>> {
        let is_wanted = |row: &&Row| {
            row.put_off_for(query.cause).is_some_and(|it| it.since >= query.since)
                && query.due.is_none_or(|(due_by, types)| {
                    row.due_at <= due_by && types.iter().any(|it| it == row.subscribed_as())
                })
        };
        let read = |db: &Step<'_>| {
            let rows = self.unfinished(db, query.subscriber).filter(is_wanted);
            first(rows, query.limit, Row::first_due_at)
        };
        self.client.read(conn.session, "put_off", read).await
    }
}
