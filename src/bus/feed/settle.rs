//! Stores the outcomes of runs, many at a time.
//!
//! A few single deliveries take a plain write, guarded by token. Runs take a transaction that
//! aborts unless the head's token matches and every follower is still pending, since followers
//! carry no lease. Leases name the session of those transactions, so that a process which dies in
//! one blocks nobody for longer than its lease.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use uuid::Uuid;

use super::sweep::Sweep;
use super::{Feed, Hold};
use crate::session::{Attempts, Conn, Session, Setback};
use crate::store::{Change, DeliveryState, Effect, Guard, Row, Target};
use crate::task::{DATABASE_WAIT, detached, lock};
use crate::worker::{Control, Flush, Lease, Meter, Settings};
use crate::{Error, RelayBus, Report, Result};

/// From this many settlements on, one commit costs the server less than one for each row.
const WORTH_A_TRANSACTION: usize = 32;

/// The changes to a prefix of a run. The first is to the row that holds the lease.
#[derive(Clone)]
pub(super) struct Settlement {
    pub token: Uuid,
    /// The session that its lease names.
    pub session: Option<Uuid>,
    pub steps: Vec<(Target, Effect)>,
}

impl Settlement {
    /// The guarded changes, and how many rows they must match.
    pub fn changes<'a>(all: impl IntoIterator<Item = &'a Self>) -> (Vec<Change>, usize) {
        let changes = Change::group(all.into_iter().flat_map(|settlement| {
            settlement.steps.iter().enumerate().map(|(position, (target, effect))| {
                let holder = Guard::Holder(settlement.token);
                let guard = if position == 0 { holder } else { Guard::In(DeliveryState::Pending) };
                (target.clone(), guard, effect.clone())
            })
        }));
        let rows = changes.iter().map(|change| change.targets.len()).sum();
        (changes, rows)
    }

    fn head(&self) -> &Target {
        &self.steps[0].0
    }

    fn count(&self, is_stored: bool, report: &mut Report) {
        for (_, effect) in &self.steps {
            *match effect {
                Effect::Release => continue,
                _ if !is_stored => &mut report.lost,
                Effect::Reschedule { failure: None, .. } => &mut report.deferred,
                Effect::Reschedule { .. } => &mut report.retried,
                Effect::Fail { .. } => &mut report.dead,
                _ => &mut report.completed,
            } += 1;
        }
    }
}

impl<S: Send + 'static> Feed<S> {
    /// Stores `steps` and ends the lease, or just ends it. Says whether that took effect.
    pub(super) async fn settle(
        &self,
        lease: &Lease<Hold>,
        mut steps: Vec<(Target, Effect)>,
        control: &Arc<Control>,
    ) -> bool {
        let hold = lease.pin().await;
        if steps.is_empty() {
            steps.push((hold.target.clone(), Effect::Release));
        }
        let settlement = Settlement { token: hold.mark.token, session: hold.mark.session, steps };
        self.settler.submit((settlement, control.clone())).await.unwrap_or(false)
    }
}

pub(super) struct Settler<S: Send + 'static> {
    bus: RelayBus<S>,
    subscriber: Arc<str>,
    meter: Arc<Meter>,
    /// How long a failing write is repeated. By then the leases are gone.
    patience: Duration,
    session: Mutex<Option<Session<S>>>,
    session_id: Mutex<Option<Uuid>>,
    sweep: Arc<Sweep>,
}

impl<S: Send + 'static> Drop for Settler<S> {
    fn drop(&mut self) {
        lock(&self.session).take().into_iter().for_each(Session::retire);
    }
}

#[async_trait]
impl<S: Send + 'static> Flush for Settler<S> {
    type Item = (Settlement, Arc<Control>);
    type Answer = bool;

    async fn flush(self: Arc<Self>, items: Vec<Self::Item>) -> Vec<bool> {
        let (batch, controls): (Vec<_>, Vec<_>) = items.into_iter().unzip();
        let (batch, control) = (Arc::new(batch), &controls[0]);
        let write = || detached(DATABASE_WAIT, self.clone().write(batch.clone(), control.clone()));
        let stored = control.persist(&self.subscriber, self.patience, write).await;
        let stored = stored.unwrap_or_else(|| {
            self.sweep.hurry();
            vec![false; batch.len()]
        });
        for ((settlement, control), is_stored) in batch.iter().zip(&controls).zip(&stored) {
            control.count(&self.meter, |report| settlement.count(*is_stored, report));
        }
        stored
    }
}

impl<S: Send + 'static> Settler<S> {
    pub async fn new(bus: &RelayBus<S>, settings: &Settings, sweep: Arc<Sweep>) -> Result<Self> {
        let session = bus.session().await?;
        let (session_id, session) = (Mutex::new(session.id()), Mutex::new(Some(session)));
        let (subscriber, meter) = (settings.name.as_str().into(), settings.meter.clone());
        let patience = settings.timing.lease;
        Ok(Self { bus: bus.clone(), subscriber, meter, patience, session, session_id, sweep })
    }

    pub fn session_id(&self) -> Option<Uuid> {
        *lock(&self.session_id)
    }

    /// Safe to repeat, since every change is guarded by a lease that it ends.
    async fn write(
        self: Arc<Self>,
        batch: Arc<Vec<Settlement>>,
        control: Arc<Control>,
    ) -> Result<Vec<bool>> {
        let (is_large, own) = (batch.len() >= WORTH_A_TRANSACTION, self.session_id());
        let (runs, singles): (Vec<_>, Vec<_>) =
            batch.iter().partition(|s| s.steps.len() > 1 || is_large && s.session == own);
        let mut session = self.bus.session().await?;
        let (changes, rows) = Settlement::changes(singles);
        let write_singles =
            async { self.bus.store().apply(&mut session.conn()?, &changes, self.now()).await };
        let (matched, all_runs) = tokio::join!(write_singles, self.write_runs(&runs));
        lock(&self.session).as_ref().inspect(|committer| session.follow(committer));
        let conn = &mut session.conn()?;
        let stored = match (matched? == rows, all_runs?) {
            (true, true) => vec![true; batch.len()],
            _ => self.read_back(conn, &batch).await?,
        };
        let routes: Vec<_> = batch.iter().map(|settlement| &settlement.head().route).collect();
        if let Err(error) = self.bus.unpark_heads(conn, &self.subscriber, &routes).await {
            self.sweep.hurry();
            control.report_error(&self.subscriber, "unpark", &error);
        }
        Ok(stored)
    }

    /// Says whether every run was stored. A batch that does not match is rid of the runs that have
    /// lost their lease, or else halved. Halving alone would take a transaction for each of them,
    /// and the leases that wait meanwhile would be lost in turn.
    async fn write_runs(&self, runs: &[&Settlement]) -> Result<bool> {
        if runs.is_empty() {
            return Ok(true);
        }
        // It is missing while an earlier try still hangs, and leases then get to name a new one.
        let kept = lock(&self.session).take();
        let mut session = match kept {
            Some(session) => session,
            None => self.bus.session().await?,
        };
        session.revive().await?;
        *lock(&self.session_id) = session.id();
        let all_stored = self.commit_what_matches(&mut session, runs).await;
        match &mut *lock(&self.session) {
            Some(_) => session.retire(),
            place => *place = Some(session),
        }
        all_stored
    }

    async fn commit_what_matches(
        &self,
        session: &mut Session<S>,
        runs: &[&Settlement],
    ) -> Result<bool> {
        let (mut parts, mut stored) = (vec![runs.to_vec()], 0);
        while let Some(part) = parts.pop() {
            match self.commit(session, &part).await {
                Ok(()) => stored += part.len(),
                Err(Refusal::Failed(error)) => return Err(error),
                Err(Refusal::Mismatch) if part.len() == 1 => {}
                Err(Refusal::Mismatch) => {
                    let heads = self.heads(&mut session.conn()?, &part).await?;
                    let held = Vec::from_iter(part.iter().copied().filter(|it| heads.holds(it)));
                    let size =
                        if held.len() < part.len() { part.len() } else { part.len().div_ceil(2) };
                    parts.extend(held.chunks(size).map(<[_]>::to_vec));
                }
            }
        }
        Ok(stored == runs.len())
    }

    async fn commit(&self, session: &mut Session<S>, runs: &[&Settlement]) -> Result<(), Refusal> {
        let (changes, rows) = Settlement::changes(runs.iter().copied());
        let mut attempts = Attempts::within(DATABASE_WAIT / 3);
        loop {
            let result = async {
                session.begin().await?;
                let matched =
                    self.bus.store().apply(&mut session.conn()?, &changes, self.now()).await?;
                if matched == rows { Ok(()) } else { Err(Setback::Final(Refusal::Mismatch)) }
            };
            let result = result.await;
            if let Some(outcome) = attempts.conclude(session, result).await {
                return outcome;
            }
        }
    }

    /// Finds out which settlements took effect, on this try or on one whose answer was lost. A
    /// head that is still ours had a follower changed under it, and is given back.
    async fn read_back(&self, conn: &mut Conn<'_, S>, batch: &[Settlement]) -> Result<Vec<bool>> {
        let heads = self.heads(conn, &Vec::from_iter(batch)).await?;
        let stuck = batch.iter().filter(|it| heads.holds(it));
        let releases = stuck.map(|s| (s.head().clone(), Guard::Holder(s.token), Effect::Release));
        let releases = Change::group(releases);
        self.bus.store().apply(conn, &releases, self.now()).await?;
        Ok(batch.iter().map(|it| heads.shows(it)).collect())
    }

    async fn heads(&self, conn: &mut Conn<'_, S>, settlements: &[&Settlement]) -> Result<Heads> {
        let targets = Vec::from_iter(settlements.iter().map(|it| it.head().clone()));
        let rows = self.bus.store().rows(conn, &targets).await?;
        Ok(Heads(rows.into_iter().map(|row| (row.target.id.clone(), row)).collect()))
    }

    fn now(&self) -> crate::clock::Timestamp {
        self.bus.backend().clock.now()
    }
}

/// The rows that held some settlements' leases, as they are now, by their ids.
struct Heads(HashMap<String, Row>);

impl Heads {
    fn holds(&self, settlement: &Settlement) -> bool {
        self.0.get(&settlement.head().id).is_some_and(|row| row.is_held_by(settlement.token))
    }

    /// A settled row keeps the mark of its last lease.
    fn shows(&self, settlement: &Settlement) -> bool {
        let lease = self.0.get(&settlement.head().id).and_then(|row| row.lease);
        lease.is_some_and(|lease| lease.token == settlement.token) && !self.holds(settlement)
    }
}

enum Refusal {
    Mismatch,
    Failed(Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}
