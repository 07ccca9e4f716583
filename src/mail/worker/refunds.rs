//! Refunding the attempts that mails spent on an outage before the worker recognized it as one.
//!
//! The first few mails that fail for an unclear reason are each charged an attempt, since each
//! failure might be that mail's own. If it turns out that nothing gets through, they get their
//! attempt back, and wait with the later mails for [`Need::evidence`].

use std::sync::Mutex;
use std::time::Duration;

use super::needs::Need;
use super::writes::BatchedWrites;
use crate::common::clock::Timestamp;
use crate::common::task::lock;
use crate::mail::audit::{Entry, Stage};
use crate::mail::store::{JobGuard, Lane, Update};
use crate::mail::{Job, JobState, Progress};
use crate::worker::{Control, SourceSettings};

/// After this long, somebody may have acted on a mail's failure, so the charge stands.
const REFUND_PERIOD: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Refunds(Mutex<Vec<Refund>>);

struct Refund {
    charged_at: Timestamp,
    update: Update,
    entry: Entry,
}

impl Refunds {
    /// Remembers how to undo `charge`, which has been stored.
    pub fn note_charge(&self, job: &Job, charge: &Update, now: Timestamp) {
        let charged = charge.progress.clone();
        if charge.drop_data || !matches!(charged.state, JobState::Queued | JobState::Failed) {
            return;
        }
        let guard = JobGuard::Revision(charged.revision.clone());
        let attempts = job.progress.attempts;
        let need = Some(Need::evidence().tag);
        let lane = Some(Lane { need: need.clone(), ..Lane::of(job) });
        let mut progress = Progress { attempts, due_at: now.into(), need, ..charged.waiting() };
        if charge.progress.state == JobState::Failed {
            // Remove the last failure, which only records that the mail was given up.
            progress.failures.pop();
        }
        let mut refunds = lock(&self.0);
        refunds.retain(|it| it.update.id != job.id && now.since(it.charged_at) < REFUND_PERIOD);
        refunds.push(Refund {
            charged_at: now,
            update: Update { lane, ..Update::new(job.id.clone(), guard, progress) },
            entry: Entry::new(job, Stage::Queued, attempts, now.into()),
        });
    }

    /// A mail got through, so the charges were right.
    pub fn clear(&self) {
        lock(&self.0).clear();
    }

    /// Refunds the recent charges, and returns the audit entries for the refunds.
    pub async fn refund<S: Send + 'static>(
        &self,
        writes: &BatchedWrites<S>,
        settings: &SourceSettings,
        control: &Control,
    ) -> Vec<Entry> {
        let refunds = std::mem::take(&mut *lock(&self.0));
        let mut entries = Vec::new();
        for Refund { charged_at, update, entry } in refunds {
            if settings.clock.now().since(charged_at) >= REFUND_PERIOD {
                continue;
            }
            match writes.write(update).await {
                Ok(true) => entries.push(entry),
                Ok(false) => {}
                Err(error) => control.report_error(&settings.name, "refund", &error),
            }
        }
        entries
    }
}
