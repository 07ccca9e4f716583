//! Writing what became of records.

use mongodb::ClientSession;
use mongodb::bson::{Bson, Document, doc};

use super::{Patch, RecordHeader, RecordLeaseId, Records, key_of};
use crate::Result;
use crate::common::clock::Timestamp;
use crate::common::session::Conn;
use crate::records::schema::obstacle;

#[derive(Clone)]
pub(in crate::records) struct RecordSettlement {
    pub lease_id: RecordLeaseId,
    pub patch: Patch,
    /// Whether the handler has succeeded. It may then have changed the record's state by itself.
    pub is_done: bool,
}

impl Records {
    /// What a handler's success writes.
    pub fn done(&self, now: Timestamp) -> Patch {
        let fields = &self.fields;
        if self.handlers_own_state {
            return self.unleased(now).remove([fields.crashes.as_str()]);
        }
        let completed = self.entering(&self.states.completed, now).set(&fields.completed_at, now);
        completed.remove([&*fields.last_error, &fields.crashes])
    }

    pub fn failed(&self, message: &str, now: Timestamp) -> Patch {
        let failed = self.entering(&self.states.failed, now).set(&self.fields.failed_at, now);
        failed.set(&self.fields.last_error, message).remove([self.fields.crashes.as_str()])
    }

    /// Completes a record in its handler's transaction. Says whether it was still the handler's.
    pub async fn complete_if_owner(
        &self,
        conn: &mut Conn<'_, ClientSession>,
        lease_id: &RecordLeaseId,
    ) -> Result<bool> {
        let done = self.done(self.clock.now()).on([&lease_id.id], self.owned(&lease_id.token));
        Ok(self.write_in(conn, vec![done]).await? == 1)
    }

    /// Marks as failed the records whose queue fields are unusable. It leaves out any field that
    /// could not be written without destroying a value of the user's.
    pub async fn fail_if_due(
        &self,
        misfits: &[RecordHeader],
        due: &Document,
        now: Timestamp,
    ) -> Result<usize> {
        let fields = &self.fields;
        let fail = |record: &RecordHeader| {
            let mut failed = Patch::default()
                .set(&fields.state, &self.states.failed)
                .set(&fields.last_error, self.schema_problem(record).unwrap_or_default())
                .set(&fields.failed_at, now)
                .set(&fields.updated_at, now);
            failed.0.retain(|(path, _)| obstacle(&record.fields, path).is_none());
            failed.on([&record.id], due.clone())
        };
        self.write(&mut self.session().await?, misfits.iter().map(fail).collect()).await
    }

    /// Says of each settlement whether it took effect.
    pub async fn settle(&self, batch: &[RecordSettlement]) -> Result<Vec<bool>> {
        let mut groups = Vec::<(&RecordSettlement, Vec<&Bson>)>::new();
        for one in batch {
            match groups.iter_mut().find(|(first, _)| {
                first.lease_id.token == one.lease_id.token && first.patch == one.patch
            }) {
                Some((_, ids)) => ids.push(&one.lease_id.id),
                None => groups.push((one, vec![&one.lease_id.id])),
            }
        }
        let now = self.clock.now();
        let session = &mut self.session().await?;
        let statements =
            groups.iter().map(|(RecordSettlement { lease_id, patch, is_done }, ids)| {
                let token = &lease_id.token;
                patch.on(
                    ids.iter().copied(),
                    if *is_done { self.owned(token) } else { self.held(token) },
                )
            });
        if self.write(session, statements.collect()).await? == batch.len() {
            return Ok(vec![true; batch.len()]);
        }

        let ids = batch.iter().map(|one| &one.lease_id.id).collect();
        let stored = self.queue_fields_of(session, ids, doc! {}).await?;
        let took_effect = batch.iter().map(|RecordSettlement { lease_id, patch, .. }| {
            stored.get(&key_of(&lease_id.id)).is_some_and(|record| patch.is_in(record))
        });
        // A record that the application cancelled by changing only its state still has the lease's
        // fields, so remove them.
        let unleased = self.unleased(now);
        let tidy = groups.iter().map(|(first, ids)| {
            unleased.on(ids.iter().copied(), self.marked(&first.lease_id.token))
        });
        self.write(session, tidy.collect()).await?;
        Ok(took_effect.collect())
    }
}
