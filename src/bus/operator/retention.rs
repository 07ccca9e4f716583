//! How long finished work is kept.
//!
//! A retention is stored with the data, once for each subscriber of the worker that set it. Every
//! purge obeys the longest stored retention, so no process can cut another's history short. A
//! service changes its retention by storing a new one under the same subscribers. A subscriber
//! whose worker sets none counts as having the default, unless an operator or a worker without
//! subscribers has set a retention for the whole store.
//!
//! A worker without subscribers is known only by its program's name, which another service may
//! share. So its setting is stored under that name plus the periods themselves, and expires unless
//! a worker keeps renewing it.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Operator;
use crate::common::clock::Timestamp;
use crate::common::task::{DATABASE_WAIT, declared, program, retry_idempotent};
use crate::store::{DeliveryState, Periods, RetentionPolicy, RetentionSetting, Row};
use crate::{Error, RelayBus, Result, limits};

const DEFAULT: Periods =
    Periods { finished: Duration::from_hours(7 * 24), dead: None, idle_keys: None };

/// The prefix of the owner's name in a setting that applies to the whole store. No subscriber's id
/// can begin with this character.
const WHOLE_STORE: char = '@';
const OPERATOR: &str = "@operator";

/// How long finished deliveries are kept, and with them their events.
///
/// The default stands for [the stored retention](Operator::retention), whatever that is. A dead
/// letter that holds its key is never purged.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Retention {
    periods: Option<Periods>,
    pub(super) batch_size: usize,
}

/// The retention that every purge obeys.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoredRetention {
    /// How long completed and cancelled deliveries are kept. If it is `None`, nothing is purged.
    /// That is so in a store that was migrated from format 1, until somebody sets a retention.
    pub finished: Option<Duration>,
    /// How long dead letters are kept. If it is `None`, they stay until somebody requeues or
    /// cancels them.
    pub dead: Option<Duration>,
    /// How long the counters of [idle keys](Retention::idle_keys) are kept. Without it they stay for good.
    pub idle_keys: Option<Duration>,
    /// The [programs](crate::WorkerBuilder::program) that have set a retention. If the list is
    /// empty, the default applies.
    pub set_by: Vec<String>,
}

impl Default for Retention {
    fn default() -> Self {
        Self { periods: None, batch_size: 500 }
    }
}

impl Retention {
    /// Keeps completed and cancelled deliveries for `finished`, and dead letters until somebody
    /// requeues or cancels them.
    pub fn of(finished: Duration) -> Self {
        Self { periods: Some(Periods { finished, ..DEFAULT }), ..Self::default() }
    }

    /// Like [`of`](Self::of), but dead letters are purged too, after `dead`, which must not be
    /// shorter than `finished`.
    pub fn new(finished: Duration, dead: Duration) -> Self {
        Self { periods: Some(Periods { finished, dead: Some(dead), ..DEFAULT }), ..Self::default() }
    }

    /// Also purges the counter of a key that has no retained event, and has had none published for `idle`. Such a
    /// key's sequence begins at 1 again. It suits keys that are used once, such as the ids of orders.
    pub fn idle_keys(self, idle: Duration) -> Self {
        Self {
            periods: Some(Periods { idle_keys: Some(idle), ..self.periods.unwrap_or(DEFAULT) }),
            ..self
        }
    }

    /// About how many deliveries one transaction deletes. The default is 500.
    pub fn batch_size(self, batch_size: usize) -> Self {
        Self { batch_size, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        limits::check_range("purge batch size", self.batch_size, 1..=5000)?;
        let Periods { finished, dead, idle_keys } = self.periods.unwrap_or(DEFAULT);
        limits::check_range(
            "retention of idle keys",
            idle_keys.unwrap_or_default(),
            Duration::ZERO..=limits::DELAY,
        )?;
        limits::check_range("retention", finished, Duration::ZERO..=limits::DELAY)?;
        let dead = dead.unwrap_or(finished);
        limits::check_range("retention of dead letters", dead, finished..=limits::DELAY)
    }

    /// A retention that keeps this batch size, and leaves the periods to the stored retention.
    pub(in crate::bus) fn as_stored(&self) -> Self {
        Self { periods: None, ..*self }
    }

    /// The periods that apply when a purge asks for this retention under the stored `policy`. It is
    /// `None` if the purge may delete nothing.
    pub(super) fn under(&self, policy: &RetentionPolicy) -> Option<Periods> {
        if policy.settings.is_empty() {
            return policy.default_applies.then(|| self.periods.unwrap_or(DEFAULT));
        }
        let stored = policy.settings.values().map(|setting| setting.periods);
        stored.chain(self.periods).reduce(|a, b| Periods {
            finished: a.finished.max(b.finished),
            dead: a.dead.zip(b.dead).map(|(a, b)| a.max(b)),
            idle_keys: a.idle_keys.zip(b.idle_keys).map(|(a, b)| a.max(b)),
        })
    }
}

/// The name under which the setting of a worker without subscribers is stored. It consists of the
/// program's name and the periods.
fn worker_owner(program: &str, periods: Option<Periods>) -> String {
    let keys =
        periods.and_then(|it| it.idle_keys).map(|idle| format!(":keys:{}", idle.as_millis()));
    let periods = periods.into_iter().flat_map(|it| [Some(it.finished), it.dead]).flatten();
    let lengths = String::from_iter(periods.map(|period| format!(":{}", period.as_millis())));
    format!("{WHOLE_STORE}worker:{}{lengths}{}", program.escape_debug(), keys.unwrap_or_default())
}

impl Periods {
    /// The time from which the `finished` period is counted for this row, or `None` if the row must
    /// not be purged. For a dead letter the time is moved later, so that the row is kept for the
    /// `dead` period.
    pub(super) fn quiet_since(self, row: &Row) -> Option<Timestamp> {
        let finished_at = row.finished_at.filter(|_| row.state.is_finished())?;
        match row.state {
            DeliveryState::Dead => Some(finished_at + self.dead?.saturating_sub(self.finished)),
            _ => Some(finished_at),
        }
    }
}

impl<S: Send + 'static> Operator<S> {
    /// The retention that every purge obeys: the longest that any service has set.
    pub async fn retention(&self) -> Result<StoredRetention> {
        self.retention_with(&Retention::default()).await
    }

    /// The retention that applies to a purge that itself asks for the retention `asked`.
    pub(crate) async fn retention_with(&self, asked: &Retention) -> Result<StoredRetention> {
        let policy = self.bus.retention_policy().await?;
        let periods = asked.under(&policy);
        let set_by: BTreeSet<_> = policy.settings.into_values().map(|it| it.set_by).collect();
        Ok(StoredRetention {
            finished: periods.map(|periods| periods.finished),
            dead: periods.and_then(|periods| periods.dead),
            idle_keys: periods.and_then(|periods| periods.idle_keys),
            set_by: set_by.into_iter().collect(),
        })
    }

    /// Replaces all stored retentions with this one, even if it is shorter. A worker that
    /// [has a retention of its own](crate::WorkerBuilder::retention) stores it again when it next
    /// registers.
    pub async fn set_retention(&self, retention: Retention) -> Result<()> {
        retention.check()?;
        let problem = "it names no period; use `Retention::of` or `Retention::new`";
        let periods = retention.periods.ok_or_else(|| Error::invalid("retention", problem))?;
        let setting = RetentionSetting { periods, set_by: program::name(), declared_at: None };
        self.bus.store_retention(vec![OPERATOR.into()], setting, true).await
    }
}

impl<S: Send + 'static> RelayBus<S> {
    /// Stores a worker's retention, if it has one.
    pub(in crate::bus) async fn register_retention(
        &self,
        retention: &Retention,
        subscribers: Vec<String>,
        program: &str,
    ) -> Result<()> {
        let Some(periods) = retention.periods else { return Ok(()) };
        if subscribers.is_empty() {
            // Release 2 stored the setting under the program's name alone, with no expiry. Give
            // such a setting a declaration time, so that it expires.
            let by_name = worker_owner(program, None);
            let earlier = self.stored_policy().await?.settings.remove(&by_name);
            if let Some(earlier) = earlier.filter(|it| it.declared_at.is_none()) {
                self.declare_retention(by_name, earlier.periods, program).await?;
            }
            self.declare_retention(worker_owner(program, Some(periods)), periods, program).await?;
        } else {
            let setting = RetentionSetting { periods, set_by: program.into(), declared_at: None };
            self.store_retention(subscribers, setting, false).await?;
        }
        if retention.under(&self.retention_policy().await?) != Some(periods) {
            tracing::info!(
                "a longer retention than this worker's is stored, and counts; see `relaybus retention`"
            );
        }
        Ok(())
    }

    /// Keeps the setting of a worker without subscribers from expiring, unless an operator has
    /// replaced it.
    pub(in crate::bus) async fn renew_retention(
        &self,
        retention: &Retention,
        program: &str,
    ) -> Result<()> {
        let Some(periods) = retention.periods else { return Ok(()) };
        let owner = worker_owner(program, Some(periods));
        if self.stored_policy().await?.settings.contains_key(&owner) {
            self.declare_retention(owner, periods, program).await?;
        }
        Ok(())
    }

    async fn declare_retention(
        &self,
        owner: String,
        periods: Periods,
        program: &str,
    ) -> Result<()> {
        let declared_at = Some(self.backend().clock.synced().await?);
        let setting = RetentionSetting { periods, set_by: program.into(), declared_at };
        self.store_retention(vec![owner], setting, false).await
    }

    async fn stored_policy(&self) -> Result<RetentionPolicy> {
        let read = |bus: Self| async move { bus.store().retention().await };
        retry_idempotent(DATABASE_WAIT, || read(self.clone())).await
    }

    /// The stored settings that have not expired, plus the default for each subscriber that it
    /// applies to.
    pub(super) async fn retention_policy(&self) -> Result<RetentionPolicy> {
        let mut policy = self.stored_policy().await?;
        let in_force =
            declared::in_force(policy.settings, self.backend().clock.now(), |(_, it)| {
                (it.periods.dead.unwrap_or(it.periods.finished), it.declared_at)
            });
        policy.settings = in_force.into_iter().collect();
        let is_by_subscriber = policy.settings.keys().all(|owner| !owner.starts_with(WHOLE_STORE));
        if is_by_subscriber && !policy.settings.is_empty() {
            for subscription in self.operator().peek().await? {
                let set_by = format!("the default of `{}`", subscription.id);
                let default = RetentionSetting { periods: DEFAULT, set_by, declared_at: None };
                policy.settings.entry(subscription.id).or_insert(default);
            }
        }
        Ok(policy)
    }

    async fn store_retention(
        &self,
        owners: Vec<String>,
        setting: RetentionSetting,
        replaces_all: bool,
    ) -> Result<()> {
        let write = |bus: Self, owners: Vec<String>, setting| async move {
            bus.store().set_retention(&owners, &setting, replaces_all).await
        };
        retry_idempotent(DATABASE_WAIT, || write(self.clone(), owners.clone(), setting.clone()))
            .await
    }
}
