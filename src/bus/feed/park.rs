//! Moves blocked followers out of the claim's way. `lanes` brings them back.
//!
//! Parking costs a write for each row, so it starts only once a clog has lasted. It runs beside
//! the claims, a page at a time, and for a limited time.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::Feed;
use super::obstacles::Obstacles;
use super::survey::Survey;
use crate::store::{Change, DeliveryState, Effect, Guard};
use crate::task::{DATABASE_WAIT, detached, lock};
use crate::{Error, Result};

/// This many stuck followers are a clog, even if the scan can still see past them.
const CLOG_ROWS: usize = 32;
const CLOG_TIME: Duration = Duration::from_millis(100);
const PAGE_ROWS: usize = 1024;
const PASS_TIME: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Parking {
    /// How many covered followers the last scan met. The next one reads that much further.
    pub covered: usize,
    clogged_since: Option<Instant>,
    is_under_way: bool,
    /// What the last pass failed with, until a recovery has reported it.
    pub error: Option<Error>,
}

impl<S: Send + 'static> Feed<S> {
    /// Learns from a claim's survey, and parks if it is time to. Says when to look again.
    pub(super) fn watch_for_clog(
        self: &Arc<Self>,
        survey: &Survey<'_>,
        budget_was_filled: bool,
    ) -> Option<Duration> {
        let blocked = survey.blocked();
        // Followers hide other keys even while their own is flowing.
        let hides_work =
            survey.is_full && !budget_was_filled && 2 * blocked.followers >= survey.due.len();
        let mut parking = lock(&self.parking);
        let sees_further_next_time = survey.is_full && blocked.covered > parking.covered;
        parking.covered = blocked.covered;
        if blocked.stuck < CLOG_ROWS && !hides_work {
            parking.clogged_since = None;
            return None;
        }
        let lasted = parking.clogged_since.get_or_insert_with(Instant::now).elapsed();
        if lasted >= CLOG_TIME && !parking.is_under_way {
            parking.is_under_way = true;
            tokio::spawn(
                self.clone().park_and_wake(survey.types().into(), survey.obstacles().clone()),
            );
        }
        Some(if sees_further_next_time { Duration::ZERO } else { CLOG_TIME })
    }

    async fn park_and_wake(self: Arc<Self>, types: Vec<String>, obstacles: Obstacles) {
        let feed = self.clone();
        let pass = detached(DATABASE_WAIT, async move { feed.park(&types, &obstacles).await });
        let parked = pass.await.unwrap_or_else(|error| {
            // It may have parked a head.
            self.sweep.hurry();
            lock(&self.parking).error = Some(error);
            0
        });
        lock(&self.parking).is_under_way = false;
        if parked > 0 {
            self.settings.wake.notify_one();
        }
    }

    /// One pass. Counts the rows that it parked.
    async fn park(&self, types: &[String], obstacles: &Obstacles) -> Result<usize> {
        let (started, mut parked) = (Instant::now(), 0);
        let mut covered = lock(&self.parking).covered;
        let mut session = self.bus.session().await?;
        let conn = &mut session.conn()?;
        loop {
            let survey = self.survey(conn, types, obstacles, true, PAGE_ROWS + covered).await?;
            let blocked = survey.blocked();
            let targets: Vec<_> = blocked.parkable.iter().map(|row| row.target.clone()).collect();
            let mut routes: Vec<_> = targets.iter().map(|target| target.route.clone()).collect();
            routes.dedup();
            let change =
                Change { targets, guard: Guard::In(DeliveryState::Pending), effect: Effect::Park };
            let written = self.bus.store().apply(conn, &[change], survey.now).await;
            // A head may have finished meanwhile, and a write that failed may have landed.
            self.bus.unpark_heads_of_parked(conn, self.id(), &routes).await?;
            if written.as_ref().is_err_and(Error::waited_too_long) {
                self.note_locked(blocked.parkable.iter().map(|row| row.target.clone())).await?;
            }
            let page = written?;
            parked += page;
            covered = blocked.covered;
            if !survey.is_full || page < PAGE_ROWS / 2 || started.elapsed() > PASS_TIME {
                return Ok(parked);
            }
        }
    }
}
