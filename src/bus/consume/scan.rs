//! Scans for due deliveries when hints are not enough, and tunes each scan by the results of the
//! last.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::admit::AdmittedHeads;
use super::consumer::Consumer;
use super::park::Parker;
use super::size::{MIN_SCAN, Size, Sizer};
use super::skip::SkipList;
use super::survey::{Reach, Survey, Takeable, is_cut_off};
use super::turns::{TenantPages, TenantRing};
use super::walk::Walk;
use crate::Result;
use crate::common::session::Conn;
use crate::common::task::lock;
use crate::worker::{Admission, Control};

/// The hints for other keys may be queued behind those of a key with a long backlog, so the walk is
/// repeated this often.
const WALK_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct Scanner<S: Send + 'static> {
    consumer: Arc<Consumer<S>>,
    pub sizer: Mutex<Sizer>,
    pub ring: TenantRing,
    walk: Walk,
    parker: Arc<Parker<S>>,
}

/// What a scan found out besides its rows.
#[derive(Default)]
pub(super) struct ScanNotes {
    /// Present if the scan read the tenants' lanes.
    pages: Option<TenantPages>,
    needs_sorting: bool,
}

/// What a claim leaves behind.
#[derive(Clone, Copy)]
pub(super) struct Remainder {
    /// Whether there may be due work that the claim has not seen.
    pub has_unseen: bool,
    /// When to scan again, if that is sooner than the next poll.
    pub again_in: Option<Duration>,
}

impl<S: Send + 'static> Scanner<S> {
    pub fn new(consumer: &Arc<Consumer<S>>, skip_list: &Arc<SkipList>) -> Self {
        Self {
            consumer: consumer.clone(),
            sizer: Mutex::new(Sizer::new()),
            ring: TenantRing::default(),
            walk: Walk::default(),
            parker: Parker::new(consumer, skip_list),
        }
    }

    pub async fn scan(
        &self,
        conn: &mut Conn<'_, S>,
        takeable: Takeable,
        admission: &Admission,
        size: &Size,
    ) -> Result<(Survey, ScanNotes)> {
        let consumer = &*self.consumer;
        let with_suspects = admission.takes_suspects();
        let limit = if takeable.by_tenant { MIN_SCAN } else { size.scan };
        let mut rows = takeable.scan_ready(consumer, conn, with_suspects, limit).await?;
        let mut is_full = is_cut_off(&rows, limit, consumer.now());
        let mut notes = ScanNotes::default();
        if takeable.by_tenant {
            let reach = Reach { rows: size.scan, items: admission.budget.items, with_suspects };
            let mut pages = self.ring.read(consumer, conn, &takeable, reach).await?;
            rows.append(&mut pages.rows);
            notes.needs_sorting = is_full;
            is_full |= pages.is_full;
            notes.pages = Some(pages);
        }
        let mut survey = Survey::of_scan(consumer, conn, takeable, rows, is_full).await?;
        let wanted = size.runs.min(consumer.policy.concurrency);
        self.walk.widen(consumer, conn, &mut survey, wanted).await?;
        Ok((survey, notes))
    }

    /// Updates the sizer, the parker and the tenant ring from a scan and the heads that were
    /// admitted.
    pub fn learn(
        &self,
        survey: &Survey,
        notes: &ScanNotes,
        admitted_heads: &AdmittedHeads<'_>,
        control: &Arc<Control>,
    ) -> Remainder {
        let was_cut_short = admitted_heads.admitted.left_some || admitted_heads.is_cut_short;
        let clog_wait = match notes.needs_sorting {
            true => Some(self.parker.start_sorting(&survey.takeable, control)),
            false => {
                self.clog_wait(survey, was_cut_short || !admitted_heads.starts.is_empty(), control)
            }
        };
        let was_walked = survey.is_full && survey.saw_all;
        let waits = [clog_wait, was_walked.then_some(WALK_INTERVAL), survey.next_due_in()];
        let again_in = waits.into_iter().flatten().min();
        let remainder = Remainder { has_unseen: !survey.saw_all, again_in };
        let Some(pages) = &notes.pages else { return remainder };
        self.ring.advance(pages, admitted_heads, was_cut_short);
        if !remainder.has_unseen || clog_wait.is_some() {
            return remainder;
        }
        match self.ring.take_rest() {
            true => Remainder { has_unseen: false, again_in },
            false => Remainder { has_unseen: true, again_in: None },
        }
    }

    /// Checks for a clog. While followers fill the scan, returns when to scan again.
    fn clog_wait(
        &self,
        survey: &Survey,
        had_enough: bool,
        control: &Arc<Control>,
    ) -> Option<Duration> {
        let blocked = survey.blocked_rows();
        let was_walked = survey.is_full && survey.saw_all;
        lock(&self.sizer).passed_over = if was_walked { 0 } else { blocked.passed_over };
        self.parker.observe(survey, &blocked, had_enough, control)
    }
}
