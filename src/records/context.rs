//! What a handler and the hooks know about a record.

use std::sync::{Arc, Weak};
use std::time::Duration;

use mongodb::bson::{Bson, Document};

use super::store::{RecordLeaseId, Records};
use crate::common::task::{DATABASE_WAIT, detached};
use crate::worker::Lease;
use crate::{CancellationToken, Result};

/// What a handler knows about its record and the attempt.
#[derive(Clone)]
pub struct RecordContext {
    pub(super) records: Arc<Records>,
    pub(super) lease_id: RecordLeaseId,
    pub(super) lease: Weak<Lease<RecordLeaseId>>,
    pub(super) lease_length: Duration,
    pub(super) document: Arc<Document>,
    pub(super) attempt: u32,
    pub(super) is_last_attempt: bool,
    pub(super) cancellation: CancellationToken,
}

impl RecordContext {
    /// The record's `_id`.
    pub fn id(&self) -> &Bson {
        &self.lease_id.id
    }

    /// The whole record, as it was when it was claimed.
    pub fn document(&self) -> &Document {
        &self.document
    }

    /// The number of this attempt, from 1.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// Whether this is the last attempt, so that a failure is final.
    pub fn is_last_attempt(&self) -> bool {
        self.is_last_attempt
    }

    /// The lease's token. Records that were claimed together share it, so guard a write of your own
    /// by the id and the token.
    pub fn lease_token(&self) -> &str {
        &self.lease_id.token
    }

    /// Cancelled when the handler should stop: its record was cancelled or deleted, its lease is
    /// lost or about to end, or the worker's grace period at shutdown is ending.
    pub fn cancellation(&self) -> &CancellationToken {
        &self.cancellation
    }

    /// Renews the lease now, and says whether the record is still this handler's. Leases renew by
    /// themselves, so this is for making sure before a step that cannot be undone.
    ///
    /// In a transactional handler it only checks the lease, since a renewal would conflict with the
    /// commit.
    pub async fn heartbeat(&self) -> Result<bool> {
        let Some(lease) = self.lease.upgrade().filter(|lease| lease.is_usable()) else {
            return Ok(false);
        };
        let records = self.records.clone();
        let lease_ids = [self.lease_id.clone()];
        let length = self.lease_length;
        detached(DATABASE_WAIT, async move {
            let pinned = lease.try_pin();
            let now = records.clock.synced().await?;
            let (held, until) = match pinned {
                Some(_) => (records.extend(&lease_ids, now + length, None).await?, now + length),
                None => {
                    (records.confirm(&mut records.session().await?, &lease_ids, now).await?, now)
                }
            };
            lease.renewed(held == [true], until);
            Ok(held == [true])
        })
        .await
    }
}

opaque_debug!(RecordContext);
