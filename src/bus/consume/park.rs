//! Moves blocked followers out of the claim's way, and sorts rows into their tenants' lanes.
//!
//! A scan reads the rows that came due first. If those all wait behind their heads, they *clog* the
//! scan and hide the other keys. Parking costs a write for each row, so it starts only once a clog
//! has lasted. Keys that make progress are not parked as long as the walk can see past them.
//! Parking runs in the background, a page at a time and for a limited time.
//!
//! A subscriber that is served by tenant still has a ready lane, for retries, delays, replays and
//! rows from before it was served by tenant. Those rows are claimed from the ready lane while they
//! are few, and moved to their tenants' lanes once they fill a scan.

use std::ops::Bound::Included;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use super::consumer::Consumer;
use super::survey::{BlockedRows, Survey, Takeable, is_cut_off};
use super::turns::MIN_PAGE_ROWS;
use crate::common::session::Conn;
use crate::common::task::{DATABASE_WAIT, detached, lock, spawn};
use crate::store::{DeliveryLane, Row};
use crate::worker::Control;
use crate::{Error, Result};

/// The most rows that parking moves in one write.
const PAGE_ROWS: usize = 512;
/// This many stuck followers are a clog, even if the scan can still see past them.
const CLOG_ROWS: usize = 32;
const CLOG_TIME: Duration = Duration::from_millis(100);
const PASS_TIME: Duration = Duration::from_millis(500);

pub(super) struct Parker<S: Send + 'static> {
    consumer: Arc<Consumer<S>>,
    clogged_since: Mutex<Option<Instant>>,
    /// Held by the pass that is under way.
    parking: Arc<tokio::sync::Mutex<()>>,
}

/// Whether followers clog the scan. Even keys that make progress do, if followers make up at least
/// half of a full scan and the claim found less work than it had room for.
fn is_clogged(survey: &Survey, blocked: &BlockedRows<'_>, budget_was_filled: bool) -> bool {
    let hides_work =
        !survey.saw_all && !budget_was_filled && 2 * blocked.followers >= survey.due.len();
    hides_work || blocked.stuck >= if survey.takeable.by_tenant { MIN_PAGE_ROWS } else { CLOG_ROWS }
}

/// The tenant whose lane has the most of these rows, unless the ready lane has more.
fn busiest_lane(rows: &[&Row]) -> Option<String> {
    let lanes = rows.iter().map(|row| row.is_in(DeliveryLane::Tenant).then(|| row.tenant_name()));
    let mut lanes = Vec::from_iter(lanes);
    lanes.sort_unstable();
    lanes.chunk_by(|a, b| a == b).max_by_key(|same| same.len())?[0].map(Into::into)
}

impl<S: Send + 'static> Parker<S> {
    pub fn new(consumer: &Arc<Consumer<S>>) -> Arc<Self> {
        Arc::new(Self {
            consumer: consumer.clone(),
            clogged_since: Mutex::default(),
            parking: Arc::default(),
        })
    }

    /// Checks a claim's survey for a clog, and starts parking once the clog has lasted. During a
    /// clog, returns when to scan again.
    pub fn observe(
        self: &Arc<Self>,
        survey: &Survey,
        blocked: &BlockedRows<'_>,
        budget_was_filled: bool,
        control: &Arc<Control>,
    ) -> Option<Duration> {
        let mut since = lock(&self.clogged_since);
        if !is_clogged(survey, blocked, budget_was_filled) {
            *since = None;
            return None;
        }
        // Park a tenant's lane at once. The next claim may read other tenants, so there is no way
        // to time how long this lane stays clogged.
        let is_passing_by = survey.takeable.by_tenant && blocked.stuck >= MIN_PAGE_ROWS;
        if is_passing_by || since.get_or_insert_with(Instant::now).elapsed() >= CLOG_TIME {
            let lane = busiest_lane(&blocked.parkable);
            let pass = self.clone().park(survey.takeable.clone(), lane, blocked.passed_over);
            self.start(pass, control);
        }
        Some(CLOG_TIME)
    }

    /// Starts moving rows from a full ready lane to their tenants' lanes. Returns when to scan
    /// again.
    pub fn start_sorting(self: &Arc<Self>, survey: &Survey, control: &Arc<Control>) -> Duration {
        self.start(self.clone().sort(survey.takeable.clone()), control);
        CLOG_TIME
    }

    /// Runs `pass` in the background, unless another is under way. A pass returns how many rows it
    /// moved.
    fn start(
        &self,
        pass: impl Future<Output = Result<usize>> + Send + 'static,
        control: &Arc<Control>,
    ) {
        let Ok(turn) = self.parking.clone().try_lock_owned() else { return };
        let (consumer, control) = (self.consumer.clone(), control.clone());
        spawn(async move {
            let moved = detached(DATABASE_WAIT, pass).await;
            drop(turn);
            match moved {
                Ok(0) => {}
                Ok(_) => consumer.signals.ask_for_scan(),
                Err(error) => control.report_error(consumer.id(), "park", &error),
            }
        });
    }

    async fn park(
        self: Arc<Self>,
        takeable: Takeable,
        lane: Option<String>,
        mut passed_over: usize,
    ) -> Result<usize> {
        let started = Instant::now();
        let mut session = self.consumer.bus.session().await?;
        let conn = &mut session.conn()?;
        let mut parked = 0;
        loop {
            let survey =
                self.survey(conn, &takeable, lane.as_deref(), PAGE_ROWS + passed_over).await?;
            let blocked = survey.blocked_rows();
            let followers = blocked.parkable.iter().map(|row| row.target.clone()).collect();
            let written = self.consumer.lanes.park(conn, followers).await;
            let page = self.unless_locked(written, &blocked.parkable).await?;
            parked += page;
            passed_over = blocked.passed_over;
            if !survey.is_full || page < PAGE_ROWS / 2 || started.elapsed() > PASS_TIME {
                return Ok(parked);
            }
        }
    }

    async fn sort(self: Arc<Self>, takeable: Takeable) -> Result<usize> {
        let started = Instant::now();
        let mut session = self.consumer.bus.session().await?;
        let conn = &mut session.conn()?;
        let (mut sorted, mut passed_over) = (0, 0);
        loop {
            let survey = self.survey(conn, &takeable, None, PAGE_ROWS + passed_over).await?;
            let rows = Vec::from_iter(survey.movable());
            let written = self.consumer.lanes.sort(conn, &rows).await;
            sorted += self.unless_locked(written, &rows).await?;
            tracing::debug!("due deliveries were sorted into the lanes of their tenants");
            passed_over = survey.due.len() - rows.len();
            if !survey.is_full || started.elapsed() > PASS_TIME {
                return Ok(sorted);
            }
        }
    }

    /// Surveys the lane of the tenant `lane`, or the ready lane if that is `None`.
    async fn survey(
        &self,
        conn: &mut Conn<'_, S>,
        takeable: &Takeable,
        lane: Option<&str>,
        limit: usize,
    ) -> Result<Survey> {
        let consumer = &*self.consumer;
        let takeable = Takeable { with_suspects: true, ..takeable.clone() };
        let rows = match lane.map(Included) {
            Some(tenant) => takeable.scan_tenants(consumer, conn, (tenant, tenant), limit).await?,
            None => takeable.scan_ready(consumer, conn, limit).await?,
        };
        let is_full = is_cut_off(&rows, limit, consumer.now());
        Survey::of_scan(consumer, conn, takeable, rows, is_full).await
    }

    /// Returns the result of a write to `rows`. If the write timed out, first finds the locked rows
    /// and adds them to the skip list.
    async fn unless_locked(&self, written: Result<usize>, rows: &[&Row]) -> Result<usize> {
        if written.as_ref().is_err_and(Error::waited_too_long) {
            self.consumer.skip_list.add_locked(rows).await?;
        }
        written
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clog_is_many_stuck_rows_or_a_full_scan_of_followers_that_left_slots_idle() {
        let mut survey = Survey::example("a2 a3 b1 c1", Vec::new());
        survey.saw_all = true;
        let blocked = |stuck, followers| BlockedRows { stuck, followers, ..BlockedRows::default() };
        assert!(is_clogged(&survey, &blocked(CLOG_ROWS, 0), true));
        assert!(!is_clogged(&survey, &blocked(2, 2), false), "the scan saw everything");
        survey.saw_all = false;
        assert!(is_clogged(&survey, &blocked(0, 2), false));
        assert!(!is_clogged(&survey, &blocked(0, 2), true), "no slot is idle");
        assert!(!is_clogged(&survey, &blocked(0, 1), false));
    }
}
