//! Taking back the records of workers that died.

use super::Record;
use super::source::RecordSource;
use super::store::both;
use crate::Result;
use crate::worker::{Control, Source};

const RECOVERY_PAGE: usize = 512;

impl<R: Record> RecordSource<R> {
    pub(super) async fn reclaim(&self, control: &Control) -> Result<usize> {
        let records = &self.records;
        let now = self.settings().clock.synced().await?;
        // Records outside the filter belong to other workers, which may have turned reclaiming off.
        let filter = both(records.expired(now), self.worker.current_filter().await?);
        let expired = records.scan(filter, None, RECOVERY_PAGE).await?;
        // A transaction that its dead process left open blocks every write to its record.
        if let Err(error) = records.kill_sessions(&expired).await {
            control.report_error(&self.settings().name, "kill_sessions", &error);
        }
        let mut pending = Vec::new();
        let mut dead = Vec::new();
        let path = &records.fields.crashes;
        for record in &expired {
            let (suspicion, crashes) = records.suspicion(record);
            let after = suspicion.after_expiry(crashes);
            if !after.is_given_up {
                let queued = records.entering(&records.states.queued, now);
                pending.push((record, queued.set(path, after.crashes.cast_signed())));
            } else {
                let why = "its worker died or froze each time that it ran";
                dead.push((record, records.failed(why, now)));
            }
        }
        let pending = records.patch_if_expired(&pending, now).await?;
        let dead = records.patch_if_expired(&dead, now).await?;
        control.count_recovery(self.settings(), pending, dead);
        Ok(pending + dead)
    }
}
