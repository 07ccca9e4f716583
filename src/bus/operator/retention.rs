//! How long finished work is kept. [`crate::common::retention`] has the rules that mail shares.
//!
//! A worker stores its retention once for each of its subscribers, so a service changes its own by
//! storing a new one. A subscriber whose worker sets none counts as having the default, unless an
//! operator or a worker without subscribers has set a retention for the whole store.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Operator;
use crate::common::pattern;
use crate::common::retention::{Period, Periods, Settings};
use crate::common::task::program;
use crate::common::versioned;
use crate::store::{EventPeriods, EventRetention};
use crate::{Error, Event, RelayBus, Result, limits};

/// The most event types and patterns that one retention can name.
const MAX_TYPES: usize = 100;

/// How long finished deliveries are kept, and with them their events. Any period may be
/// [`FOREVER`](crate::FOREVER).
///
/// The default stands for [the stored retention](Operator::retention), whatever that is. A dead
/// letter that holds its key is never purged.
///
/// ```
/// # use std::time::Duration;
/// use relaybus::{FOREVER, Retention};
///
/// let retention = Retention::of(Duration::from_hours(7 * 24)).event_type("order.*", FOREVER);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Retention {
    pub(crate) periods: Option<EventPeriods>,
    pub(super) batch_size: usize,
}

/// The retention that every purge obeys.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoredRetention {
    /// How long completed and cancelled deliveries are kept. If it is `None`, nothing is purged.
    /// That is so in a store that was migrated from format 1, until somebody sets a retention.
    pub finished: Option<Duration>,
    /// The event types and patterns that have [a period of their own](Retention::event_type).
    pub by_type: BTreeMap<String, Duration>,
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
        Self::default().with(|periods| periods.finished = Period::new(finished))
    }

    /// Like [`of`](Self::of), but dead letters are purged too, after `dead`, which must not be
    /// shorter than `finished`.
    pub fn new(finished: Duration, dead: Duration) -> Self {
        Self::of(finished).with(|periods| periods.dead = Period::new(dead))
    }

    /// Keeps the events of one type, or of a pattern such as `order.*`, for a period of their own.
    /// Where several patterns cover a type, the narrowest counts. Its dead letters are kept at least
    /// as long.
    pub fn event_type(self, name: impl Into<String>, period: Duration) -> Self {
        self.with(|periods| periods.by_type.extend([(name.into(), Period::new(period))]))
    }

    /// Like [`event_type`](Self::event_type), for the name of `E` and for its former names.
    pub fn event<E: Event>(self, period: Duration) -> Self {
        let names = [E::NAME].into_iter().chain(E::FORMER_NAMES.iter().copied());
        names.fold(self, |retention, name| retention.event_type(name, period))
    }

    /// Also purges the counter of a key that has no retained event, and has had none published for `idle`. Such a
    /// key's sequence begins at 1 again. It suits keys that are used once, such as the ids of orders.
    pub fn idle_keys(self, idle: Duration) -> Self {
        self.with(|periods| periods.idle_keys = Period::new(idle))
    }

    /// About how many deliveries one transaction deletes. The default is 500.
    pub fn batch_size(self, batch_size: usize) -> Self {
        Self { batch_size, ..self }
    }

    fn with(mut self, change: impl FnOnce(&mut EventPeriods)) -> Self {
        change(self.periods.get_or_insert_default());
        self
    }

    pub(crate) fn check(&self) -> Result<()> {
        limits::check_range("purge batch size", self.batch_size, 1..=5000)?;
        let Some(EventPeriods { finished, by_type, dead, idle_keys }) = &self.periods else {
            return Ok(());
        };
        limits::check_range("number of event types in a retention", by_type.len(), 0..=MAX_TYPES)?;
        for (name, period) in by_type {
            pattern::check(name)?;
            period.check("retention of an event type", Duration::ZERO)?;
        }
        idle_keys.check("retention of idle keys", Duration::ZERO)?;
        finished.check("retention", Duration::ZERO)?;
        dead.check("retention of dead letters", finished.length())
    }

    /// A retention that keeps this batch size, and leaves the periods to the stored retention.
    pub(in crate::bus) fn as_stored(&self) -> Self {
        Self { periods: None, ..*self }
    }

    /// The periods that apply when a purge asks for this retention under the `stored` settings. It
    /// is `None` if the purge may delete nothing. A purge may undercut only a new store's default.
    pub(super) fn under(&self, stored: &Settings<EventPeriods>) -> Option<EventPeriods> {
        let longest = stored.longest()?;
        Some(match self.periods.clone() {
            Some(asked) if stored.set_by().is_empty() => asked,
            Some(asked) => longest.longest(asked),
            None => longest,
        })
    }
}

impl<S: Send + 'static> Operator<S> {
    /// The retention that every purge obeys: the longest that any service has set.
    pub async fn retention(&self) -> Result<StoredRetention> {
        self.retention_with(&Retention::default()).await
    }

    /// The retention that applies to a purge that itself asks for the retention `asked`.
    pub(crate) async fn retention_with(&self, asked: &Retention) -> Result<StoredRetention> {
        let settings = self.retention_settings().await?;
        let Some(periods) = asked.under(&settings) else { return Ok(StoredRetention::default()) };
        Ok(StoredRetention {
            finished: Some(periods.finished.length()),
            by_type: periods.by_type.into_iter().map(|(name, it)| (name, it.length())).collect(),
            dead: periods.dead.finite(),
            idle_keys: periods.idle_keys.finite(),
            set_by: settings.set_by(),
        })
    }

    /// Replaces all stored retentions with this one, even if it is shorter. A worker that
    /// [has a retention of its own](crate::WorkerBuilder::retention) stores it again when it next
    /// registers.
    pub async fn set_retention(&self, retention: Retention) -> Result<()> {
        retention.check()?;
        let problem = "it names no period; use `Retention::of` or `Retention::new`";
        let periods = retention.periods.ok_or_else(|| Error::invalid("retention", problem))?;
        let new = Settings::of_operator(&program::name(), periods);
        self.amend_retention(|settings| settings.clone_from(&new)).await
    }

    /// Stores a worker's retention, if it has one.
    pub(in crate::bus) async fn register_retention(
        &self,
        retention: &Retention,
        subscribers: &[String],
        program: &str,
    ) -> Result<()> {
        let Some(periods) = &retention.periods else { return Ok(()) };
        let now = self.now().await?;
        let register = |settings: &mut Settings<_>| match subscribers {
            [] => settings.declare(program, periods, now),
            ids => ids.iter().for_each(|id| settings.set_for(id, program, periods)),
        };
        self.amend_retention(register).await?;
        if retention.under(&self.retention_settings().await?) != retention.periods {
            tracing::info!(
                "a longer retention than this worker's is stored, and counts; see `relaybus retention`"
            );
        }
        Ok(())
    }

    /// Keeps the setting of a worker without subscribers from lapsing, unless an operator has
    /// replaced it.
    pub(in crate::bus) async fn renew_retention(
        self,
        retention: &Retention,
        program: &str,
    ) -> Result<()> {
        let Some(periods) = &retention.periods else { return Ok(()) };
        let now = self.now().await?;
        self.amend_retention(|settings| _ = settings.renew(program, periods, now)).await
    }

    /// The stored settings that have not lapsed, plus the default for each subscriber that it
    /// applies to.
    pub(super) async fn retention_settings(&self) -> Result<Settings<EventPeriods>> {
        let stored = self.bus.retry((), |bus, ()| bus.store().retention()).await?;
        let mut settings = stored.retentions.in_force(self.bus.backend().clock.now());
        if let Some(with_setting) = settings.clone().only_subscribers() {
            let subscriptions = self.peek().await?;
            for id in subscriptions.iter().map(|it| &*it.id).filter(|id| !with_setting.contains(id))
            {
                settings.set_for(id, &format!("the default of `{id}`"), &EventPeriods::default());
            }
        }
        Ok(settings)
    }

    async fn amend_retention(&self, change: impl Fn(&mut Settings<EventPeriods>)) -> Result<()> {
        let read = |bus: RelayBus<S>| async move { bus.store().retention().await };
        let replace = |new: EventRetention| {
            let bus = self.bus.clone();
            async move { bus.store().replace_retention(&new).await }
        };
        let change = |stored: &mut EventRetention| {
            change(&mut stored.retentions);
            Ok(())
        };
        versioned::amend(|| read(self.bus.clone()), replace, change).await.map(drop)
    }
}
