//! Stores the schedules that code declares, so that a rolling deploy does not make them flap.
//!
//! A schedule's *terms* are its definition. Terms that no code has declared before take effect at
//! once. Terms that have been replaced come back only when no worker has declared their successor
//! for a while, as after a rollback. So an old process that restarts during a deploy changes
//! nothing. Terms that an operator sets stay in force until the code's terms change.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use super::lease::LeaseHolder;
use crate::bus::schedule::with_terms;
use crate::common::clock::Timestamp;
use crate::common::session::Attempts;
use crate::common::task::{DATABASE_WAIT, detached, lock, retry_idempotent};
use crate::store::{Origin, Recurrence, ScheduleTerms, StoredSchedule};
use crate::worker::{Control, Timing, WorkerPart};
use crate::{Error, RelayBus, Result, Schedule, Tx};

/// How often a worker declares its schedules again.
const RENEWAL: Duration = Duration::from_secs(30);
/// If no worker has declared the current terms for this long, earlier terms may replace them.
const LAPSE: Duration = Duration::from_secs(120);
const REMEMBERED: usize = 16;
/// How long a declaration is tried under one lease.
const TRY_TIME: Duration = Duration::from_millis(500);

/// Checks the schedules that a worker declares, and gives their terms.
pub(in crate::bus) fn declared_terms(schedules: Vec<Schedule>) -> Result<Vec<ScheduleTerms>> {
    let all = schedules.into_iter().map(Schedule::into_terms).collect::<Result<Vec<_>>>()?;
    let mut names = HashSet::new();
    if let Some(ScheduleTerms { name, .. }) = all.iter().find(|it| !names.insert(&it.name)) {
        let problem = format!("{name:?} is declared twice; give each its own");
        return Err(Error::invalid("schedule name", problem));
    }
    Ok(all)
}

/// The part of a worker that declares its schedules again and again.
pub(in crate::bus) struct Declarer<S> {
    bus: RelayBus<S>,
    timing: Timing,
    all: Vec<ScheduleTerms>,
    renewed_at: Mutex<Timestamp>,
}

/// Why a worker declares its schedules.
#[derive(Clone, Copy, PartialEq)]
enum Occasion {
    /// The worker is starting. It stores new or changed terms, and leaves the renewal of unchanged
    /// terms to its running loop.
    Registering,
    /// The periodic renewal. It does not recreate a schedule that an operator has removed.
    Renewing,
}

impl<S: Send + 'static> Declarer<S> {
    /// Stores the schedules that are new or have changed. Gives the part that renews them, if there are any.
    pub async fn register(
        bus: &RelayBus<S>,
        timing: Timing,
        all: Vec<ScheduleTerms>,
    ) -> Result<Option<Arc<dyn WorkerPart>>> {
        let declarer =
            Arc::new(Self { bus: bus.clone(), timing, all, renewed_at: Mutex::default() });
        for position in 0..declarer.all.len() {
            let register =
                || declarer.clone().declare(position, Occasion::Registering, Arc::default());
            retry_idempotent(2 * DATABASE_WAIT, register).await?;
        }
        Ok((!declarer.all.is_empty()).then_some(declarer as _))
    }

    /// Stores or renews the schedule at `position`.
    ///
    /// A worker that died while firing a tick leaves the schedule locked by its open transaction.
    /// So each try first takes a firing lease, which kills the dead worker's sessions once that
    /// worker's lease has expired. `faults::timers` tests such a death. Only registration keeps
    /// trying for that long, since a renewal is repeated later anyway.
    async fn declare(
        self: Arc<Self>,
        position: usize,
        occasion: Occasion,
        control: Arc<Control>,
    ) -> Result<()> {
        let (bus, terms) = (&self.bus, &self.all[position]);
        let context = (terms, occasion, bus.backend().clock.synced().await?);
        let stored = bus.store().schedule(&mut bus.session().await?.conn()?, &terms.name).await?;
        if declared(stored, context)?.is_none() {
            return Ok(());
        }
        let (mut lease, started) =
            (LeaseHolder::new(bus, Origin::Schedules, self.timing), Instant::now());
        loop {
            let mut tx =
                lease.take(Vec::new(), Vec::new(), 1, &control).await?.transactions.remove(0);
            let mut attempts = Attempts::within(TRY_TIME);
            match tx.run(&mut attempts, &context, |it, tx| write(tx, *it).boxed()).await {
                Err(Error::Deadline { .. })
                    if occasion == Occasion::Registering && started.elapsed() < DATABASE_WAIT => {}
                written => return written.and(lease.end().await),
            }
        }
    }
}

#[async_trait]
impl<S: Send + 'static> WorkerPart for Declarer<S> {
    async fn run(self: Arc<Self>, control: Arc<Control>) -> Result<()> {
        loop {
            let now = self.bus.backend().clock.now();
            if now.since(*lock(&self.renewed_at)) >= RENEWAL {
                *lock(&self.renewed_at) = now;
                for position in (0..self.all.len()).take_while(|_| !control.stop.is_cancelled()) {
                    let renewal =
                        self.clone().declare(position, Occasion::Renewing, control.clone());
                    if let Err(error) = detached(2 * DATABASE_WAIT, renewal).await {
                        control.report_error("worker", "declare", &error);
                    }
                }
            }
            if !control.rest(self.timing.poll.min(RENEWAL)).await {
                return Ok(());
            }
        }
    }
}

type Declaration<'t> = (&'t ScheduleTerms, Occasion, Timestamp);

async fn write<S: Send + 'static>(tx: &mut Tx<S>, declaration: Declaration<'_>) -> Result<()> {
    let bus = tx.bus();
    let conn = &mut tx.session.conn()?;
    match declared(bus.store().schedule(conn, &declaration.0.name).await?, declaration)? {
        Some(schedule) => bus.store().put_schedule(conn, &schedule).await,
        None => Ok(()),
    }
}

/// The schedule to store after a declaration, or `None` if the declaration changes nothing.
fn declared(
    stored: Option<StoredSchedule>,
    (terms, occasion, now): Declaration<'_>,
) -> Result<Option<StoredSchedule>> {
    if stored.is_none() && occasion == Occasion::Renewing {
        return Ok(None);
    }
    let own = fingerprint(terms);
    if let Some(stored) = &stored {
        let age = now.since(stored.declared_at);
        if stored.declarations.last() == Some(&own) {
            let renews = occasion == Occasion::Renewing && age >= RENEWAL / 2;
            return Ok(renews.then(|| StoredSchedule { declared_at: now, ..stored.clone() }));
        }
        if stored.declarations.contains(&own) && age < LAPSE {
            return Ok(None);
        }
    }
    let mut schedule = with_terms(stored, terms.clone(), now)?;
    let declarations = &mut schedule.declarations;
    declarations.retain(|other| *other != own);
    declarations.push(own);
    declarations.drain(..declarations.len().saturating_sub(REMEMBERED));
    Ok(Some(StoredSchedule { declared_at: now, ..schedule }))
}

/// A hash that is equal for equal terms, whatever the order of the keys in the payload's maps.
fn fingerprint(ScheduleTerms { recurrence, missed, event, .. }: &ScheduleTerms) -> String {
    let recurrence = match recurrence {
        Recurrence::Cron { expression, zone } => json!([expression, zone]),
        Recurrence::Every(interval) => json!(interval.as_secs_f64()),
    };
    let payload = serde_json::from_str::<Value>(&event.payload).unwrap_or_default();
    let mut terms = json!([
        recurrence,
        missed,
        event.event_type,
        event.former_names,
        event.key,
        event.tenant,
        event.headers,
        payload
    ]);
    // Format 2 had no lineage, and its fingerprints must stay the same.
    if let Some(terms) = terms.as_array_mut().filter(|_| !event.lineage.is_empty()) {
        terms.push(json!(event.lineage));
    }
    terms.sort_all_objects();
    hex::encode(&Sha256::digest(terms.to_string())[..16])
}
