//! Stores the schedules that code declares, so that a rolling deploy does not make them flap.
//!
//! Terms that no code has declared before take effect at once. Terms that have been replaced come back
//! only when no worker has declared their successor for a while, as after a rollback. So an old process
//! that restarts during a deploy changes nothing. What an operator sets stays until the code changes.

use std::sync::Mutex;
use std::time::Duration;

use futures::FutureExt;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{Calendar, Schedule};
use crate::common::clock::Timestamp;
use crate::common::task::{DATABASE_WAIT, detached, lock};
use crate::store::{Recurrence, ScheduleTerms, StoredSchedule};
use crate::{Error, RelayBus, Result};

/// How often a worker declares its schedules again.
const RENEWAL: Duration = Duration::from_secs(30);
/// Terms that nobody has declared for this long give way to earlier ones.
const LAPSE: Duration = Duration::from_secs(120);
const REMEMBERED: usize = 16;

#[derive(Default)]
pub(in crate::bus) struct Declarations {
    all: Vec<ScheduleTerms>,
    declared_at: Mutex<Timestamp>,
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

    /// When a worker registers.
    pub async fn store<S: Send + 'static>(&self, bus: &RelayBus<S>) -> Result<()> {
        self.declare_all(bus, true).await
    }

    /// Now and then after that. It leaves a schedule away that an operator has removed.
    pub(super) async fn renew<S: Send + 'static>(&self, bus: &RelayBus<S>) -> Result<()> {
        let is_due = bus.backend().clock.now().since(*lock(&self.declared_at)) >= RENEWAL;
        if is_due { self.declare_all(bus, false).await } else { Ok(()) }
    }

    async fn declare_all<S: Send + 'static>(&self, bus: &RelayBus<S>, creates: bool) -> Result<()> {
        let now = bus.backend().clock.synced().await?;
        *lock(&self.declared_at) = now;
        for terms in &self.all {
            let context = (bus.clone(), terms.clone(), now, creates);
            let mut session = bus.session().await?;
            let declaring = async move {
                let work = session.transact(&context, |(bus, terms, now, creates), session| {
                    async move {
                        let conn = &mut session.conn()?;
                        let stored = bus.store().schedule(conn, &terms.name).await?;
                        if (*creates || stored.is_some())
                            && let Some(schedule) = declared(stored, terms, *now)?
                        {
                            bus.store().put_schedule(conn, &schedule).await?;
                        }
                        Ok(())
                    }
                    .boxed()
                });
                work.await
            };
            detached(2 * DATABASE_WAIT, declaring).await?;
        }
        Ok(())
    }
}

/// What a declaration makes of a schedule, unless it changes nothing.
fn declared(
    stored: Option<StoredSchedule>,
    terms: &ScheduleTerms,
    now: Timestamp,
) -> Result<Option<StoredSchedule>> {
    let own = fingerprint(terms);
    if let Some(stored) = &stored {
        let age = now.since(stored.declared_at);
        if stored.declarations.last() == Some(&own) {
            return Ok(
                (age >= RENEWAL / 2).then(|| StoredSchedule { declared_at: now, ..stored.clone() })
            );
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
