//! Taking back the records of workers that died.

use super::filter::RecordFilter;
use super::store::{Records, both};
use crate::Result;
use crate::worker::{Control, SourceSettings};

const RECOVERY_PAGE: usize = 512;

/// Takes back a page of expired records, and says whether there were any.
pub(super) async fn reclaim(
    records: &Records,
    settings: &SourceSettings,
    filter: &RecordFilter,
    control: &Control,
) -> Result<bool> {
    let now = settings.clock.synced().await?;
    // Records outside the filter belong to other workers, which may have turned reclaiming off.
    let filter = both(records.expired(now), filter.current().await?);
    let expired = records.scan(filter, None, RECOVERY_PAGE).await?;
    // A transaction that its dead process left open blocks every write to its record.
    if let Err(error) = records.kill_sessions(&expired).await {
        control.report_error(&settings.name, "kill_sessions", &error);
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
    control.count_recovery(settings, pending, dead);
    Ok(pending + dead > 0)
}
