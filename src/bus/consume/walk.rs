//! Finds the work that a few deep keys hide from a scan.
//!
//! A scan reads rows in the order in which they came due, so it sees little else while a key has a long
//! backlog. The walk reads one pending row of each key instead, which costs the same at any depth. If the
//! keys are too many for one page, it goes on from there in the next claim.
//!
//! Among many keys that all wait, its pages cost much and bring nothing. After such a page it therefore
//! leaves a scan alone that has met only rows of running leases, since the next scan reads past those.

use std::sync::Mutex;

use super::consumer::Consumer;
use super::survey::Survey;
use crate::Result;
use crate::common::session::Conn;
use crate::common::task::lock;
use crate::store::Route;

const PAGE_ROUTES: usize = 256;

#[derive(Default)]
pub(super) struct Walk(Mutex<Position>);

#[derive(Clone, Default)]
struct Position {
    /// The last route that it has been to, unless it is at the start.
    after: Option<Route>,
    /// Whether the page that ended there brought nothing to run.
    was_in_vain: bool,
}

impl Walk {
    /// Adds a page of keys to a survey whose scan has found fewer runs than are `wanted`, and is
    /// mostly followers.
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
        let Position { after, was_in_vain } = lock(&self.0).clone();
        if was_in_vain && survey.blocked().passed_over == survey.due.len() {
            return Ok(());
        }
        let store = consumer.bus.store();
        let page = store.first_pending(conn, consumer.id(), after.as_ref(), PAGE_ROUTES).await?;
        let end = page.rows.last().filter(|_| !page.is_last).map(|row| row.route().clone());
        survey.saw_all = after.is_none() && page.is_last;
        survey.add(consumer, conn, page.rows).await?;
        let was_in_vain = end.is_some() && survey.candidates().count() == found;
        *lock(&self.0) = Position { after: end, was_in_vain };
        Ok(())
    }
}
