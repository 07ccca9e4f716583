//! Taking back the records of workers that died.
//!
//! Crashes are judged as on the bus: the first expiry makes a record a suspect, and only a
//! suspect's expiry counts.

use mongodb::bson::Bson;
use uuid::Uuid;

use super::Record;
use super::schema::{Counter, get};
use super::source::RecordSource;
use super::store::{Glimpse, both};
use crate::worker::{Control, MAX_CRASHES, Source};
use crate::{Result, mongo};

const RECOVERY_PAGE: usize = 512;

impl<R: Record> RecordSource<R> {
    pub(super) async fn reclaim(&self, control: &Control) -> Result<usize> {
        let (records, now) = (&self.records, self.settings().clock.synced().await?);
        // Records outside the filter are other workers' business, and those may not reclaim.
        let filter = both(records.expired(now), self.worker.current_filter().await?);
        let expired = records.scan(filter, None, RECOVERY_PAGE).await?;
        let sessions = expired.iter().filter_map(|record| {
            match get(&record.fields, &records.fields.lease_session)? {
                Bson::Binary(id) => Uuid::from_slice(&id.bytes).ok(),
                _ => None,
            }
        });
        // A transaction that its dead process left open blocks every write to its record.
        if let Err(error) =
            mongo::kill_sessions(records.db.client(), &Vec::from_iter(sessions)).await
        {
            control.report_error(&self.settings().name, "kill sessions", &error);
        }
        let (mut back, mut dead) = (Vec::new(), Vec::new());
        for Glimpse { id, fields: record, .. } in &expired {
            let (fields, guard) = (&records.fields, records.expired_as_in(record, now));
            let counted = get(record, &fields.crashes).and(Counter::at(record, &fields.crashes));
            let crashes = counted.map_or(0, |crashes| crashes.value.saturating_add(1));
            if crashes < MAX_CRASHES {
                let queued = records
                    .entering(&records.states.queued, now)
                    .set(&fields.crashes, crashes.cast_signed());
                back.push(queued.on([id], guard));
            } else {
                let why = "its worker died or froze each time that it ran";
                dead.push(records.failed(why, now).on([id], guard));
            }
        }
        let session = &mut records.session().await?;
        let (back, died) =
            (records.write(session, back).await?, records.write(session, dead).await?);
        if back + died > 0 {
            tracing::warn!(part = self.settings().name, back, died, "took back expired leases");
            control.count(&self.settings().meter, |report| report.dead += died as u64);
        }
        Ok(back + died)
    }
}
