//! Completes single deliveries of all of a worker's subscribers in one write.
//!
//! The write is a [shared call](super::shared). Any completion that is not certainly stored goes to
//! the subscriber's own [settler](super::settle), which can find out what happened.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::Instant;
use uuid::Uuid;

use super::leases::RunLease;
use super::named_session::{NamedSession, WORTH_A_TRANSACTION};
use super::run::Item;
use super::settlement::Settlement;
use super::verify::{all_open_rows, heads_among};
use crate::bus::lanes::Lanes;
use crate::common::task::{DATABASE_WAIT, detached, lock};
use crate::store::Change;
use crate::worker::{Batcher, Flush, LINGER, Lease, SHARED_WAIT};
use crate::{RelayBus, Result};

/// Nothing is known to wait for a fresh delivery, so its completion waits this long for others.
const FRESH_LINGER: Duration = Duration::from_millis(50);

pub(super) struct Completer<S: Send + 'static>(Batcher<SharedWriter<S>>);

impl<S: Send + 'static> Completer<S> {
    pub async fn new(bus: &RelayBus<S>) -> Result<Self> {
        let session = NamedSession::new(bus).await?;
        let (is_awaited, writing_since) = Default::default();
        let writer = SharedWriter { bus: bus.clone(), session, is_awaited, writing_since };
        Ok(Self(Batcher::new(writer)))
    }

    /// The session that a lease should name if this completer will probably end it.
    pub fn session_id(&self) -> Option<Uuid> {
        self.0.writer.session.id()
    }

    /// Completes the delivery that holds `lease`, and returns whether that is certainly stored. It
    /// does not try while the current write is overdue.
    pub async fn complete(&self, lease: &Lease<RunLease>, item: &Item) -> bool {
        if lock(&self.0.writer.writing_since).is_some_and(|since| since.elapsed() > SHARED_WAIT) {
            return false;
        }
        let lease = lease.pin().await;
        let completion = Completion {
            subscriber: item.row.subscriber.clone(),
            settlement: Settlement::new(&lease, std::slice::from_ref(item)),
            was_fresh: item.row.is_fresh,
        };
        self.0.submit(completion).await == Some(true)
    }

    /// Flushes completions sooner. It is called when a key waits for a running head, whose
    /// completion may be in the current batch or the next.
    pub fn hurry(&self) {
        self.0.writer.is_awaited.store(true, Ordering::Release);
        self.0.flush_by(Instant::now() + LINGER);
    }
}

struct SharedWriter<S: Send + 'static> {
    bus: RelayBus<S>,
    session: NamedSession<S>,
    /// Whether a claim has met a running head since the last write.
    is_awaited: AtomicBool,
    writing_since: Mutex<Option<Instant>>,
}

struct Completion {
    subscriber: String,
    settlement: Settlement,
    was_fresh: bool,
}

#[async_trait]
impl<S: Send + 'static> Flush for SharedWriter<S> {
    type Item = Completion;
    type Answer = bool;

    fn linger(&self, completion: &Completion) -> Duration {
        let may_linger = completion.was_fresh && !self.is_awaited.load(Ordering::Acquire);
        if may_linger { FRESH_LINGER } else { LINGER }
    }

    async fn flush(self: Arc<Self>, batch: Vec<Completion>) -> Vec<bool> {
        let count = batch.len();
        let is_named = |it: &Completion| it.settlement.lease.mark.session == self.session.id();
        let in_transaction = count >= WORTH_A_TRANSACTION && batch.iter().all(is_named);
        // A transaction never waits for a lock, so it gets the full timeout. If it were abandoned
        // early, the settlers' writes would wait for it, and could take the connection that its
        // commit needs.
        let limit = if in_transaction { DATABASE_WAIT } else { SHARED_WAIT };
        self.is_awaited.store(false, Ordering::Release);
        *lock(&self.writing_since) = Some(Instant::now());
        let writer = self.clone();
        let written = detached(limit, async move { writer.write(&batch, in_transaction).await });
        let are_stored = written.await.unwrap_or(false);
        *lock(&self.writing_since) = None;
        vec![are_stored; count]
    }
}

impl<S: Send + 'static> SharedWriter<S> {
    /// Returns whether all completions were stored.
    async fn write(&self, batch: &[Completion], in_transaction: bool) -> Result<bool> {
        let bus = &self.bus;
        let mut freed = BTreeMap::new();
        let changes = Change::group(batch.iter().flat_map(|it| {
            let new_keys = || Lanes::of(bus, &it.subscriber).freed_keys();
            it.settlement.row_changes(freed.entry(&it.subscriber).or_insert_with(new_keys))
        }));
        let mut session = bus.session().await?;
        let are_stored = if in_transaction {
            self.session.commit(&changes, batch.len(), 1, &mut session).await?
        } else {
            bus.apply(&mut session.conn()?, &changes).await? == batch.len()
        };

        let conn = &mut session.conn()?;
        let keys = batch.iter().map(|it| (&*it.subscriber, &it.settlement.lease.target.route));
        let open = all_open_rows(bus, conn, &Vec::from_iter(keys)).await?;
        for (subscriber, freed) in freed {
            let lanes = Lanes::of(bus, subscriber);
            let Some(open) = &open else {
                lanes.unpark(conn, freed).await?;
                continue;
            };
            lanes.unpark_these(conn, &heads_among(open, subscriber, &freed.routes())).await?;
            freed.all_clear();
        }
        Ok(are_stored)
    }
}
