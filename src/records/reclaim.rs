//! Taking back the records of workers that died.
//!
//! Crashes are judged as on the bus: the first expiry makes a record a suspect, and only a
//! suspect's expiry counts.

use super::Record;
use super::schema::{Counter, get};
use super::source::RecordSource;
use super::store::both;
use crate::Result;
use crate::worker::{Control, MAX_CRASHES, Source};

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
            let counted = get(&record.fields, path).and(Counter::at(&record.fields, path));
            let crashes = counted.map_or(0, |crashes| crashes.value.saturating_add(1));
            if crashes < MAX_CRASHES {
                let queued = records.entering(&records.states.queued, now);
                pending.push((record, queued.set(path, crashes.cast_signed())));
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
