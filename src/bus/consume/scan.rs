//! Scans for due deliveries when hints are not enough, and tunes each scan by the results of the
//! last.
//!
//! A scan reads rows in the order in which they came due, so it sees little else while a key has a
//! long backlog. The *walk* then reads one pending row of each key, which costs the same for any
//! backlog. If the keys do not fit into one page, the next claim continues from a cursor.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::consumer::Consumer;
use super::park::Parker;
use super::run::Run;
use super::size::{MIN_SCAN, Size, Sizer};
use super::survey::{Survey, Takeable, is_cut_off};
use super::turns::{TenantPages, TenantRing};
use crate::Result;
use crate::common::session::Conn;
use crate::common::task::lock;
use crate::store::{Route, Row, UpTo};
use crate::worker::{Claimed, Control, Paced};

/// The hints for other keys may be queued behind those of a key with a long backlog, so the walk is
/// repeated this often.
const WALK_INTERVAL: Duration = Duration::from_millis(250);
/// The most keys that one page of the walk reads.
const WALK_ROUTES: usize = 256;

pub(super) struct Scanner<S: Send + 'static> {
    consumer: Arc<Consumer<S>>,
    pub sizer: Mutex<Sizer>,
    pub ring: TenantRing,
    /// The last route that the walk read, or `None` at the start.
    walked_to: Mutex<Option<Route>>,
    parker: Arc<Parker<S>>,
}

impl<S: Send + 'static> Scanner<S> {
    pub fn new(consumer: &Arc<Consumer<S>>) -> Self {
        Self {
            consumer: consumer.clone(),
            sizer: Mutex::new(Sizer::new()),
            ring: TenantRing::default(),
            walked_to: Mutex::default(),
            parker: Parker::new(consumer),
        }
    }

    /// Scans for a claim that may take `items` deliveries. Also returns what was read of the
    /// tenants' lanes, if the subscriber is served by tenant.
    pub async fn scan(
        &self,
        conn: &mut Conn<'_, S>,
        takeable: Takeable,
        items: usize,
        size: &Size,
    ) -> Result<(Survey, Option<TenantPages>)> {
        let consumer = &*self.consumer;
        let limit = if takeable.by_tenant { MIN_SCAN } else { size.scan };
        let mut rows = takeable.scan_ready(consumer, conn, limit).await?;
        let mut is_full = is_cut_off(&rows, limit, consumer.now());
        let mut of_tenants = None;
        if takeable.by_tenant {
            let mut pages = self.ring.read(consumer, conn, &takeable, size.scan, items).await?;
            rows.append(&mut pages.rows);
            pages.needs_sorting = is_full;
            is_full |= pages.is_full;
            of_tenants = Some(pages);
        }
        let mut survey = Survey::of_scan(consumer, conn, takeable, rows, is_full).await?;
        let wanted = size.runs.min(consumer.policy.concurrency);
        // Walk if the scan consisted mostly of followers, and found fewer runs than are wanted.
        let found = survey.candidates().count();
        if is_full && found < wanted && 2 * found <= survey.due.len() {
            self.walk(conn, &mut survey).await?;
        }
        Ok((survey, of_tenants))
    }

    /// Adds a page of further keys to the survey.
    async fn walk(&self, conn: &mut Conn<'_, S>, survey: &mut Survey) -> Result<()> {
        let (store, id) = (self.consumer.bus.store(), self.consumer.id());
        let after = lock(&self.walked_to).clone();
        let mut page = store.first_pending(conn, id, after.as_ref(), WALK_ROUTES).await?;
        let last = page.rows.last().filter(|_| !page.is_last);
        *lock(&self.walked_to) = last.map(|row| row.route().clone());
        survey.saw_all = after.is_none() && page.is_last;
        page.rows.retain(|row| !survey.heads.contains_key(row.route()));
        let heads = store.heads(conn, id, &UpTo::first_of(&page.rows)).await?;
        survey.add(page.rows, heads);
        Ok(())
    }

    /// Updates the sizer, the parker and the tenant ring from a scan and the heads that were
    /// admitted. Returns a claim without runs, which says whether there may be due work that the
    /// scan has not seen, and when to scan again.
    pub fn learn(
        &self,
        survey: &Survey,
        pages: Option<TenantPages>,
        chosen: &Paced<&Row>,
        control: &Arc<Control>,
    ) -> Claimed<Run> {
        let was_walked = survey.is_full && survey.saw_all;
        let clog_wait = if pages.as_ref().is_some_and(|it| it.needs_sorting) {
            Some(self.parker.start_sorting(survey, control))
        } else {
            let blocked = survey.blocked_rows();
            lock(&self.sizer).passed_over = if was_walked { 0 } else { blocked.passed_over };
            let had_enough = chosen.is_cut_short() || !chosen.starts.is_empty();
            self.parker.observe(survey, &blocked, had_enough, control)
        };
        let waits = [clog_wait, was_walked.then_some(WALK_INTERVAL), survey.next_due_in()];
        let again_in = waits.into_iter().flatten().min();
        let left = Claimed { backlog: !survey.saw_all, again_in, ..Claimed::nothing() };
        let Some(pages) = pages else { return left };
        self.ring.advance(&pages, chosen);
        if !left.backlog || clog_wait.is_some() {
            return left;
        }
        match self.ring.take_rest() {
            true => Claimed { backlog: false, ..left },
            false => Claimed { again_in: None, ..left },
        }
    }
}
