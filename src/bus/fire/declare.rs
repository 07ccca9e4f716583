//! Stores the schedules that code declares, so that a rolling deploy does not make them flap.
//!
//! Terms that no code has declared before take effect at once. Terms that have been replaced come back
//! only when no worker has declared their successor for a while, as after a rollback. So an old process
//! that restarts during a deploy changes nothing. What an operator sets stays until the code changes.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use super::{Calendar, Firer, Schedule};
use crate::common::clock::Timestamp;
use crate::common::session::Attempts;
use crate::common::task::{DATABASE_WAIT, lock, retry_idempotent};
use crate::store::{Recurrence, ScheduleTerms, StoredSchedule};
use crate::worker::Control;
use crate::{Error, Result, Tx};

/// How often a worker declares its schedules again.
const RENEWAL: Duration = Duration::from_secs(30);
/// Terms that nobody has declared for this long give way to earlier ones.
const LAPSE: Duration = Duration::from_secs(120);
const REMEMBERED: usize = 16;
/// How long a declaration is tried under one lease.
const TRY_TIME: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(in crate::bus) struct Declarations {
    all: Vec<ScheduleTerms>,
    renewed_at: Mutex<Timestamp>,
}

impl Declarations {
    pub fn new(schedules: &[Schedule]) -> Result<Self> {
        let mut all = Vec::<ScheduleTerms>::new();
        for schedule in schedules {
            let terms = schedule.clone().into_terms()?;
            if all.iter().any(|other| other.name == terms.name) {
                let problem = format!("`{}` is declared twice; give each its own", terms.name);
                return Err(Error::invalid("schedule name", problem));
            }
            all.push(terms);
        }
        Ok(Self { all, ..Self::default() })
    }
}

/// Why a worker declares its schedules.
#[derive(Clone, Copy, PartialEq)]
enum Occasion {
    /// It stores new terms, and leaves it to its first round to renew the others.
    Registering,
    /// It leaves a schedule away that an operator has removed.
    Renewing,
}

impl<S: Send + 'static> Firer<S> {
    /// Stores the schedules that are new or have changed.
    pub(in crate::bus) async fn register(self: &Arc<Self>) -> Result<()> {
        for position in 0..self.declarations.all.len() {
            let declare = |firer: Arc<Self>| async move {
                let terms = &firer.declarations.all[position];
                firer.declare(terms, Occasion::Registering, &Control::default()).await
            };
            retry_idempotent(2 * DATABASE_WAIT, || declare(self.clone())).await?;
        }
        Ok(())
    }

    pub(super) async fn renew_declarations(&self, control: &Control) -> Result<()> {
        let Declarations { all, renewed_at } = &self.declarations;
        let now = self.bus.backend().clock.now();
        if now.since(*lock(renewed_at)) >= RENEWAL {
            *lock(renewed_at) = now;
            for terms in all {
                self.declare(terms, Occasion::Renewing, control).await?;
            }
        }
        Ok(())
    }

    /// A worker that died in a tick still holds the schedule, and taking the firing lease ends that. While
    /// another has the lease, this goes on without it. `faults::timers` stages such a death.
    async fn declare(
        &self,
        terms: &ScheduleTerms,
        occasion: Occasion,
        control: &Control,
    ) -> Result<()> {
        let context = (terms, occasion, self.now().await?);
        let mut session = self.bus.session().await?;
        let stored = self.bus.store().schedule(&mut session.conn()?, &terms.name).await?;
        if declared(stored, context)?.is_none() {
            return Ok(());
        }
        let mut unleased = Tx::new(&self.bus, session);
        let started = Instant::now();
        loop {
            let mut lease = self.take_lease(control).await?;
            let tx = lease.as_mut().map_or(&mut unleased, |(_, tx)| tx);
            let mut attempts = Attempts::within(TRY_TIME);
            let written = tx.run(&mut attempts, &context, |it, tx| write(tx, *it).boxed()).await;
            if let Some((token, _)) = lease {
                self.end_lease(token).await?;
            }
            match written {
                Err(Error::Deadline { .. }) if started.elapsed() < DATABASE_WAIT => {}
                written => return written,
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

/// What a declaration makes of a schedule, unless it changes nothing.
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

/// A schedule under new terms. It stays paused if it was, and a tick that is overdue is not forgotten.
pub(in crate::bus) fn with_terms(
    stored: Option<StoredSchedule>,
    terms: ScheduleTerms,
    now: Timestamp,
) -> Result<StoredSchedule> {
    let calendar = Calendar::new(&terms.recurrence)?;
    let Some(stored) = stored else {
        let next_at = calendar.next_after(now);
        let declared_at = Timestamp::default();
        return Ok(StoredSchedule {
            terms,
            next_at,
            last_at: None,
            declarations: Vec::new(),
            declared_at,
        });
    };
    let next_at = match stored.next_at {
        Some(next_at) if next_at > now => {
            calendar.next_after(now.max(stored.last_at.unwrap_or(now)))
        }
        overdue_or_paused => overdue_or_paused,
    };
    Ok(StoredSchedule { terms, next_at, ..stored })
}

/// The same for equal terms, however a payload's maps were iterated.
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
    terms.sort_all_objects();
    hex::encode(&Sha256::digest(terms.to_string())[..16])
}
