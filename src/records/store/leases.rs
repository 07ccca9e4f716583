//! Taking, renewing and ending the leases of records.

use std::collections::HashMap;
use std::sync::Arc;

use futures::TryStreamExt;
use mongodb::ClientSession;
use mongodb::bson::{Bson, Document, doc};
use uuid::Uuid;

use super::{DecodedRecord, Patch, RecordHeader, RecordLeaseId, Records, among, both, key_of};
use crate::Result;
use crate::common::clock::Timestamp;
use crate::mongo::{self, Statement, binary};
use crate::records::schema::get;
use crate::records::{Fields, Record};

/// A lease that is about to be written.
#[derive(Clone, Copy)]
pub(in crate::records) struct NewLease<'a> {
    pub token: &'a Arc<str>,
    pub owner: &'a str,
    pub now: Timestamp,
    pub until: Timestamp,
}

impl Records {
    /// Leases those of `ids` that still match `due`, and reads them.
    pub async fn lease_if_due<R: Record>(
        &self,
        ids: &[&Bson],
        due: Document,
        NewLease { token, owner, now, until }: NewLease<'_>,
    ) -> Result<Vec<DecodedRecord<R>>> {
        let fields = &self.fields;
        let lease = Patch::default()
            .set(&fields.state, &self.states.active)
            .set(&fields.updated_at, now)
            .set(&fields.lease_token, &**token)
            .set(&fields.lease_owner, owner)
            .set(&fields.lease_expires_at, until)
            .remove([fields.lease_session.as_str()]);
        let session = &mut self.session().await?;
        let leased = async {
            match self.write(session, vec![lease.on(ids.iter().copied(), due)]).await? {
                0 => Ok(Vec::new()),
                _ => self.read(session, ids, token).await,
            }
        };
        let leased = leased.await;
        if leased.is_err() {
            // The write may have landed. If this fails too, the leases expire.
            let lease_id = |id: &&Bson| RecordLeaseId { id: (*id).clone(), token: token.clone() };
            let _ = self.give_back(&Vec::from_iter(ids.iter().map(lease_id))).await;
        }
        leased
    }

    /// Whether a record passes the collection's validator as it is now.
    pub async fn is_valid(&self, id: &Bson) -> Result<bool> {
        let listing = self.db.list_collections().filter(doc! { "name": self.collection.name() });
        let validator = listing.await?.try_next().await?.and_then(|it| it.options.validator);
        let filter = both(among([id]), validator.unwrap_or_default());
        Ok(self.count(filter, 1).await? == 1)
    }

    /// Says of each lease whether it is still its holder's, and lasts at least until `until`.
    pub async fn confirm(
        &self,
        session: &mut ClientSession,
        lease_ids: &[RecordLeaseId],
        until: Timestamp,
    ) -> Result<Vec<bool>> {
        let guards = Vec::from_iter(by_token(lease_ids).into_keys().map(|token| self.owned(token)));
        let guard = doc! { "$or": guards, &self.fields.lease_expires_at: { "$gte": until } };
        let ids = lease_ids.iter().map(|lease_id| &lease_id.id).collect();
        let found = self.queue_fields_of(session, ids, guard).await?;
        let token_of = |lease_id: &RecordLeaseId| {
            get(found.get(&key_of(&lease_id.id))?, &self.fields.lease_token)?.as_str()
        };
        Ok(lease_ids.iter().map(|lease_id| token_of(lease_id) == Some(&lease_id.token)).collect())
    }

    /// Moves the end of live leases, and says of each whether it is still held.
    pub async fn extend(
        &self,
        lease_ids: &[RecordLeaseId],
        until: Timestamp,
        session_id: Option<Uuid>,
    ) -> Result<Vec<bool>> {
        let Fields { lease_expires_at, lease_session, .. } = &self.fields;
        let mut change = doc! { "$max": { lease_expires_at: until } };
        if let Some(id) = session_id {
            change.insert("$set", doc! { lease_session: binary(id) });
        }
        let extend = |(token, ids): (&str, Vec<&Bson>)| {
            let is_live = doc! { lease_expires_at: { "$gt": self.clock.now() } };
            Statement::all(
                doc! { "$and": [among(ids), self.owned(token), is_live] },
                change.clone(),
            )
        };
        let statements = by_token(lease_ids).into_iter().map(extend).collect();
        let session = &mut mongo::causal_session(self.renewal_db.client()).await?;
        if self.write(session, statements).await? == lease_ids.len() {
            return Ok(vec![true; lease_ids.len()]);
        }
        self.confirm(session, lease_ids, until).await
    }

    /// Queues leased records again as they were.
    pub async fn give_back(&self, lease_ids: &[RecordLeaseId]) -> Result<()> {
        let queued = self.entering(&self.states.queued, self.clock.now());
        let statements = by_token(lease_ids)
            .into_iter()
            .map(|(token, ids)| queued.on(ids, self.held(token)))
            .collect();
        self.write(&mut self.session().await?, statements).await.map(drop)
    }

    /// Ends the transactions that the leases of these records name.
    pub async fn kill_sessions(&self, records: &[RecordHeader]) -> Result<()> {
        let sessions = records.iter().filter_map(|record| {
            match get(&record.fields, &self.fields.lease_session)? {
                Bson::Binary(id) => Uuid::from_slice(&id.bytes).ok(),
                _ => None,
            }
        });
        mongo::kill_sessions(self.db.client(), &Vec::from_iter(sessions)).await.map(drop)
    }

    /// Patches each record that is expired, and under the same lease as when it was read.
    pub async fn patch_if_expired(
        &self,
        patches: &[(&RecordHeader, Patch)],
        now: Timestamp,
    ) -> Result<usize> {
        let token = &self.fields.lease_token;
        let statements = patches.iter().map(|(record, patch)| {
            let is_same = doc! { token: { "$eq": get(&record.fields, token) } };
            patch.on([&record.id], both(self.expired(now), is_same))
        });
        self.write(&mut self.session().await?, statements.collect()).await
    }
}

fn by_token(lease_ids: &[RecordLeaseId]) -> HashMap<&str, Vec<&Bson>> {
    let mut by_token = HashMap::<_, Vec<_>>::new();
    for lease_id in lease_ids {
        by_token.entry(&*lease_id.token).or_default().push(&lease_id.id);
    }
    by_token
}
