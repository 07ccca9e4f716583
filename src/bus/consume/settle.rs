//! Stores the outcomes of runs, many at a time.
//!
//! A few single deliveries take a plain write, guarded by token. Runs take a transaction that
//! aborts unless the head's token matches and every follower is still pending, since followers
//! carry no lease.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use uuid::Uuid;

use super::consumer::Consumer;
use super::leases::{self, RunLease};
use super::named_session::{NamedSession, WORTH_A_TRANSACTION};
use super::run::Item;
use super::settlement::{RunStop, Settlement};
use crate::Result;
use crate::common::bisect::Bisect;
use crate::common::session::{Conn, Session};
use crate::common::task::{DATABASE_WAIT, detached, lock};
use crate::store::{Amendment, FreedKeys, Row, TenantChange};
use crate::worker::{Batcher, Control, Flush, Lease};

pub(super) struct Settler<S: Send + 'static>(Batcher<Writer<S>>);

impl<S: Send + 'static> Settler<S> {
    pub async fn new(consumer: &Arc<Consumer<S>>) -> Result<Self> {
        let session = NamedSession::new(&consumer.bus).await?;
        Ok(Self(Batcher::new(Writer { consumer: consumer.clone(), session })))
    }

    /// The session that a lease should name if this settler will probably end it.
    pub fn session_id(&self) -> Option<Uuid> {
        self.0.writer.session.id()
    }

    /// Completes the deliveries in `done`, stores the outcome at which the run stopped, and ends
    /// the lease. With neither, it gives the lease back.
    pub async fn settle(
        &self,
        lease: &Lease<RunLease>,
        done: &[Item],
        stop: Option<RunStop>,
        control: &Arc<Control>,
    ) {
        let lease = lease.pin().await;
        let settlement = Settlement { stop, ..Settlement::new(&lease, done) };
        self.0.submit((settlement, control.clone())).await;
    }

    /// Completes the first deliveries of a run, and moves its lease to the `next`. Says whether
    /// that was stored. Otherwise the lease counts as lost, and has yet to be settled.
    pub async fn advance(
        &self,
        lease: &Lease<RunLease>,
        done: &[Item],
        next: &Item,
        control: &Arc<Control>,
    ) -> bool {
        let mut stored = lease.pin().await;
        let moved = stored.moved_to(&next.row, lease.until());
        let settlement =
            Settlement { moved: Some(moved.clone()), ..Settlement::new(&stored, done) };
        let is_stored = self.0.submit((settlement, control.clone())).await == Some(true);
        lease.renewed(is_stored, moved.mark.until);
        if is_stored {
            *stored = moved;
        }
        is_stored
    }
}

struct Writer<S: Send + 'static> {
    consumer: Arc<Consumer<S>>,
    session: NamedSession<S>,
}

#[async_trait]
impl<S: Send + 'static> Flush for Writer<S> {
    type Item = (Settlement, Arc<Control>);
    type Answer = bool;

    async fn flush(self: Arc<Self>, items: Vec<Self::Item>) -> Vec<bool> {
        let (batch, controls): (Vec<_>, Vec<_>) = items.into_iter().unzip();
        let batch = Arc::new(batch);
        let settings = &self.consumer.settings;
        let write =
            || detached(DATABASE_WAIT, self.clone().write(batch.clone(), controls[0].clone()));
        // Retry for one lease duration at most, since the leases have expired by then.
        let stored = controls[0].persist(&settings.name, settings.timing.lease, write).await;
        let stored = stored.unwrap_or_else(|| vec![false; batch.len()]);
        for ((settlement, control), is_stored) in batch.iter().zip(&controls).zip(&stored) {
            control.count(&settings.meter, |report| settlement.count(*is_stored, report));
        }
        if stored.contains(&false) || batch.iter().any(Settlement::puts_back) {
            self.consumer.signals.ask_for_scan();
        }
        if batch.iter().any(Settlement::makes_dead_letter) {
            self.consumer.new_dead_letter.notify_one();
        }
        stored
    }
}

impl<S: Send + 'static> Writer<S> {
    /// Returns for each settlement whether it is stored. It is safe to repeat, since every change
    /// is guarded by a lease that it ends.
    /// `faults::claims::a_settlement_that_is_repeated_counts_once` tests that.
    async fn write(
        self: Arc<Self>,
        batch: Arc<Vec<Settlement>>,
        control: Arc<Control>,
    ) -> Result<Vec<bool>> {
        let Consumer { bus, lanes, .. } = &*self.consumer;
        let own_session = self.session.id();
        let shares_a_commit = |it: &&Settlement| {
            it.has_followers()
                || batch.len() >= WORTH_A_TRANSACTION && it.lease.mark.session == own_session
        };
        let (runs, singles): (Vec<_>, Vec<_>) = batch.iter().partition(shares_a_commit);
        let mut freed = lanes.freed_keys();
        let (changes, rows) = Settlement::changes(singles, &mut freed);
        let mut session = bus.session().await?;
        self.store_pauses(&mut session.conn()?).await?;
        let mut of_runs = bus.session().await?;
        let write_singles = async { bus.apply(&mut session.conn()?, &changes).await };
        let (matched, all_runs) =
            tokio::join!(write_singles, self.write_runs(&mut of_runs, &runs, &mut freed));
        session.follow(&of_runs);
        let conn = &mut session.conn()?;
        let stored = match (matched? == rows, all_runs?) {
            (true, true) => vec![true; batch.len()],
            _ => self.read_back(conn, &batch).await?,
        };
        if let Err(error) = lanes.unpark(conn, freed).await {
            control.report_error(self.consumer.id(), "unpark", &error);
        }
        Ok(stored)
    }

    /// Stores the pauses that handlers have asked for. This must happen before their leases end.
    async fn store_pauses(&self, conn: &mut Conn<'_, S>) -> Result<()> {
        let consumer = &*self.consumer;
        let (store, id) = (consumer.bus.store(), consumer.id());
        let whole = lock(&consumer.unstored_pause).clone();
        if let Some(pause) = whole {
            store.amend(id, &Amendment::PauseForHandler(pause.clone())).await?;
            lock(&consumer.unstored_pause).take_if(|latest| *latest == pause);
        }
        let pauses = lock(&consumer.blocked_tenants).unstored_pauses();
        if pauses.is_empty() {
            return Ok(());
        }
        let changes =
            pauses.iter().map(|(tenant, pause)| (tenant.as_str(), TenantChange::Pause(*pause)));
        self.consumer.bus.limits().change_tenants(conn, id, &Vec::from_iter(changes)).await?;
        if !consumer.bus.subscription(id).await?.by_tenant {
            store.amend(id, &Amendment::ServeByTenant).await?;
        }
        lock(&consumer.blocked_tenants).note_stored(&pauses);
        Ok(())
    }

    /// Returns whether every run was stored. If a batch's guards do not all match, it is retried
    /// without the runs that have lost their lease, or halved if there are none. Halving alone
    /// would cost a transaction for each lost lease, and the other leases would expire meanwhile.
    async fn write_runs(
        &self,
        session: &mut Session<S>,
        runs: &[&Settlement],
        freed: &mut FreedKeys,
    ) -> Result<bool> {
        let mut parts = Bisect::new(runs.to_vec());
        let mut stored = 0;
        while let Some(part) = parts.next() {
            let (changes, rows) = Settlement::changes(part.iter().copied(), freed);
            if self.session.commit(&changes, rows, u32::MAX, session).await? {
                stored += part.len();
            } else if part.len() > 1 {
                tracing::debug!("a commit of several runs did not match, and is split");
                let heads = self.heads(&mut session.conn()?, &part).await?;
                let held = Vec::from_iter(part.iter().copied().filter(|it| heads.holds(it)));
                if held.len() < part.len() {
                    parts.retry(held);
                } else {
                    parts.split(part);
                }
            }
        }
        Ok(stored == runs.len())
    }

    /// Finds out which settlements took effect, on this try or on one whose reply was lost. If a
    /// head still has our lease, one of its followers was changed by somebody else. That lease is
    /// given back, unless its run is still going on.
    async fn read_back(&self, conn: &mut Conn<'_, S>, batch: &[Settlement]) -> Result<Vec<bool>> {
        tracing::debug!("a settlement did not match, and is read back");
        let heads = self.heads(conn, &Vec::from_iter(batch)).await?;
        let stuck = batch.iter().filter(|it| heads.holds(it) && it.moved.is_none());
        let stuck = stuck.map(|it| it.lease.clone());
        leases::give_back(&self.consumer.bus, &Vec::from_iter(stuck)).await?;
        Ok(batch.iter().map(|it| heads.shows(it)).collect())
    }

    async fn heads(&self, conn: &mut Conn<'_, S>, settlements: &[&Settlement]) -> Result<Heads> {
        let targets = Vec::from_iter(settlements.iter().map(|it| it.lease.target.clone()));
        let rows = self.consumer.bus.store().rows(conn, &targets).await?;
        Ok(Heads(rows.into_iter().map(|row| (row.target.id.clone(), row)).collect()))
    }
}

/// The rows that held some settlements' leases, as they are now, by their ids.
struct Heads(HashMap<String, Row>);

impl Heads {
    fn holds(&self, Settlement { lease, .. }: &Settlement) -> bool {
        self.0.get(&lease.target.id).is_some_and(|row| row.is_held_by(lease.mark.token))
    }

    /// Whether the settlement was stored. A settled row keeps the mark of its last lease, so the
    /// token shows who settled it.
    fn shows(&self, settlement: &Settlement) -> bool {
        let mark = self.0.get(&settlement.lease.target.id).and_then(|row| row.lease);
        mark.is_some_and(|mark| mark.token == settlement.lease.mark.token)
            && !self.holds(settlement)
    }
}
