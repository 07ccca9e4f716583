//! Finds the work that a few deep keys hide from a scan.
//!
//! A scan reads rows in the order in which they came due, so it sees little else while a key has a
//! long backlog. The walk reads one pending row of each key instead, which costs the same for any
//! backlog. If the keys do not fit into one page, the next claim continues from a cursor.

use std::sync::Mutex;

use super::consumer::Consumer;
use super::survey::Survey;
use crate::Result;
use crate::common::session::Conn;
use crate::common::task::lock;
use crate::store::Route;

const PAGE_ROUTES: usize = 256;

/// The walk's cursor: the last route that it read, or `None` at the start.
#[derive(Default)]
pub(super) struct Walk(Mutex<Option<Route>>);

impl Walk {
    /// Adds a page of further keys to the survey, if its scan was full, consisted mostly of
    /// followers, and found fewer runs than are `wanted`.
    pub async fn widen<S: Send + 'static>(
        &self,
        consumer: &Consumer<S>,
        conn: &mut Conn<'_, S>,
        survey: &mut Survey,
        wanted: usize,
    ) -> Result<()> {
        let found = survey.candidates().count();
        if !survey.is_full || found >= wanted || 2 * found > survey.due.len() {
            return Ok(());
        }
        let after = lock(&self.0).clone();
        let store = consumer.bus.store();
        let page = store.first_pending(conn, consumer.id(), after.as_ref(), PAGE_ROUTES).await?;
        *lock(&self.0) = page.rows.last().filter(|_| !page.is_last).map(|row| row.route().clone());
        survey.saw_all = after.is_none() && page.is_last;
        survey.add(consumer, conn, page.rows).await
    }
}
