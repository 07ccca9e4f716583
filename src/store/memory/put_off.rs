//! Deliveries that are put off, in memory.

use async_trait::async_trait;

use super::{MemorySession, Tables};
use crate::Result;
use crate::common::session::Conn;
use crate::store::{PutOffQueries, PutOffQuery, Row};

#[async_trait]
impl PutOffQueries<MemorySession> for Tables {
    async fn put_off(
        &self,
        conn: &mut Conn<'_, MemorySession>,
        query: &PutOffQuery<'_>,
    ) -> Result<Vec<Row>> {
        let mut rows = self.select(conn, query.subscriber, |row| {
            row.put_off_for(query.cause).is_some_and(|it| it.since >= query.since)
                && query.due.is_none_or(|(due_by, types)| {
                    row.due_at <= due_by && types.iter().any(|it| it == row.subscribed_as())
                })
        });
        rows.sort_by_key(Row::first_due_at);
        rows.truncate(query.limit);
        Ok(rows)
    }
}
