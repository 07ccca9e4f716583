//! Moves blocked followers out of the claim's way.
//!
//! A scan reads the rows that are due first. If those all wait behind their heads, they *clog* it, and
//! hide the other keys. Parking costs a write for each row, so it starts only once a clog has lasted, and
//! leaves flowing keys alone while the walk sees past them. It runs beside the claims, a page at a time,
//! and for a limited time.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use super::consumer::Consumer;
use super::skip::SkipList;
use super::survey::{Blocked, Survey, Takeable};
use crate::common::task::{DATABASE_WAIT, detached, lock};
use crate::worker::Control;
use crate::{Error, Result};

/// This many stuck followers are a clog, even if the scan can still see past them.
const CLOG_ROWS: usize = 32;
const CLOG_TIME: Duration = Duration::from_millis(100);
const PAGE_ROWS: usize = 1024;
const PASS_TIME: Duration = Duration::from_millis(500);

pub(super) struct Parker<S> {
    consumer: Arc<Consumer<S>>,
    skip_list: Arc<SkipList>,
    clogged_since: Mutex<Option<Instant>>,
    /// Held by the pass that is under way.
    parking: Arc<tokio::sync::Mutex<()>>,
}

/// A key that is flowing clogs the scan too, if most of a full scan is its followers and the claim
/// found less than it had room for.
fn is_clogged(survey: &Survey, blocked: &Blocked<'_>, budget_was_filled: bool) -> bool {
    let hides_work =
        !survey.saw_all && !budget_was_filled && 2 * blocked.followers >= survey.due.len();
    hides_work || blocked.stuck >= CLOG_ROWS
}

impl<S: Send + 'static> Parker<S> {
    pub fn new(consumer: &Arc<Consumer<S>>, skip_list: &Arc<SkipList>) -> Arc<Self> {
        Arc::new(Self {
            consumer: consumer.clone(),
            skip_list: skip_list.clone(),
            clogged_since: Mutex::default(),
            parking: Arc::default(),
        })
    }

    /// Learns from a claim's survey, and parks if it is time to. During a clog, says when to look again.
    pub fn observe(
        self: &Arc<Self>,
        survey: &Survey,
        blocked: &Blocked<'_>,
        budget_was_filled: bool,
        control: &Arc<Control>,
    ) -> Option<Duration> {
        let mut since = lock(&self.clogged_since);
        if !is_clogged(survey, blocked, budget_was_filled) {
            *since = None;
            return None;
        }
        if since.get_or_insert_with(Instant::now).elapsed() >= CLOG_TIME
            && let Ok(turn) = self.parking.clone().try_lock_owned()
        {
            let pass = self.clone().park(survey.takeable.clone(), blocked.passed_over);
            let consumer = self.consumer.clone();
            let control = control.clone();
            tokio::spawn(async move {
                let parked = detached(DATABASE_WAIT, pass).await;
                drop(turn);
                match parked {
                    Ok(0) => {}
                    Ok(_) => consumer.signals.ask_for_scan(),
                    Err(error) => control.report_error(consumer.id(), "park", &error),
                }
            });
        }
        Some(CLOG_TIME)
    }

    /// One pass. Counts the rows that it parked.
    async fn park(self: Arc<Self>, takeable: Takeable, mut passed_over: usize) -> Result<usize> {
        let consumer = &*self.consumer;
        let started = Instant::now();
        let mut session = consumer.bus.session().await?;
        let conn = &mut session.conn()?;
        let mut parked = 0;
        loop {
            let limit = PAGE_ROWS + passed_over;
            let survey = Survey::scan(consumer, conn, takeable.clone(), true, limit).await?;
            let blocked = survey.blocked();
            let followers = blocked.parkable.iter().map(|row| row.target.clone()).collect();
            let written = consumer.lanes.park(conn, followers).await;
            if written.as_ref().is_err_and(Error::waited_too_long) {
                self.skip_list.add_locked(&consumer.bus, &blocked.parkable).await?;
            }
            let page = written?;
            parked += page;
            passed_over = blocked.passed_over;
            if !survey.is_full || page < PAGE_ROWS / 2 || started.elapsed() > PASS_TIME {
                return Ok(parked);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clog_is_many_stuck_rows_or_a_full_scan_of_followers_that_left_slots_idle() {
        let mut survey = Survey::example("a2 a3 b1 c1", Vec::new());
        survey.saw_all = true;
        let blocked = |stuck, followers| Blocked { stuck, followers, ..Blocked::default() };
        assert!(is_clogged(&survey, &blocked(CLOG_ROWS, 0), true));
        assert!(!is_clogged(&survey, &blocked(2, 2), false), "the scan saw everything");
        survey.saw_all = false;
        assert!(is_clogged(&survey, &blocked(0, 2), false));
        assert!(!is_clogged(&survey, &blocked(0, 2), true), "no slot is idle");
        assert!(!is_clogged(&survey, &blocked(0, 1), false));
    }
}
