//! The stored retention, which works alike for events, mail and the audit trail.
//!
//! A retention is stored with the data, as a list of settings, and the longest of them counts. So no
//! process can cut another's history short. A setting is one of four kinds.
//!
//! | Kind | It counts until |
//! |---|---|
//! | The default of a new store | Any other setting is stored |
//! | An operator's | An operator replaces it |
//! | A subscriber's | That subscriber's worker stores another, or an operator does |
//! | A program's | It *lapses*, or an operator replaces it |
//!
//! Two programs may have the same name, so a program's new setting cannot safely replace its old
//! one. Instead each process *declares* its setting again at intervals, and a setting lapses once
//! nobody has declared it for as long as it keeps data.

use std::collections::BTreeSet;
#[cfg(feature = "mail")]
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::common::clock::Timestamp;
use crate::common::versioned::Versioned;
use crate::{Result, limits};

/// As a period of retention, this keeps data for ever.
pub const FOREVER: Duration = Duration::MAX;

/// How often a process declares its setting again.
pub(crate) const RENEWAL: Duration = Duration::from_mins(10);

/// The least time for which a declaration stays in force, so that even a short retention survives a
/// few missed renewals.
const MIN_LIFE: Duration = Duration::from_hours(1);

/// How long one kind of data is kept. It is stored in milliseconds, and as null for [`FOREVER`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "Option<u64>", into = "Option<u64>")]
pub(crate) struct Period(Duration);

impl Period {
    pub const FOREVER: Self = Self(FOREVER);

    pub fn new(length: Duration) -> Self {
        Self::from(u64::try_from(length.as_millis()).ok())
    }

    pub fn length(self) -> Duration {
        self.0
    }

    /// The length, unless it is for ever.
    pub fn finite(self) -> Option<Duration> {
        (self != Self::FOREVER).then_some(self.0)
    }

    #[cfg(feature = "cli")]
    pub fn seconds(self) -> Option<f64> {
        self.finite().map(|length| length.as_secs_f64())
    }

    /// Refuses a period below `least`, or a finite one that is absurdly long.
    pub fn check(self, what: &'static str, least: Duration) -> Result<()> {
        self.finite().map_or(Ok(()), |length| {
            limits::check_range(what, length, least.min(limits::DELAY)..=limits::DELAY)
        })
    }
}

impl From<Option<u64>> for Period {
    fn from(millis: Option<u64>) -> Self {
        Self(millis.map_or(FOREVER, Duration::from_millis))
    }
}

impl From<Period> for Option<u64> {
    fn from(period: Period) -> Self {
        period.0.as_millis().try_into().ok()
    }
}

/// What a setting says: one period for each kind of data in a store.
pub(crate) trait Periods: Clone + Default + PartialEq + Send + Sync + 'static {
    /// Periods that keep all that either of the two keeps.
    fn longest(self, other: Self) -> Self;

    /// How long a program's setting with these periods outlives its last declaration.
    fn lifetime(&self) -> Period;
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Setting<P> {
    /// The program that stored it, or `None` for the default of a new store.
    program: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    subscriber: Option<String>,
    /// When a process last declared the setting. An operator's has `Timestamp::NEVER`. A setting
    /// without this time does not lapse: it is a subscriber's, or a program's from format 2.
    declared_at_millis: Option<i64>,
    #[serde(flatten)]
    periods: P,
}

impl<P: Periods> Setting<P> {
    fn of(program: &str, periods: P, declared_at: Option<Timestamp>) -> Self {
        let declared_at_millis = declared_at.map(|time| time.0);
        Self { program: Some(program.into()), subscriber: None, declared_at_millis, periods }
    }

    fn is_of_program(&self, program: &str) -> bool {
        self.subscriber.is_none() && self.program.as_deref() == Some(program)
    }

    fn has_lapsed(&self, now: Timestamp) -> bool {
        let life = self.periods.lifetime().length().max(MIN_LIFE);
        self.declared_at_millis.is_some_and(|millis| now > Timestamp(millis) + life)
    }
}

/// The settings of one store. While there are none, nothing may be purged: the store had data
/// before it had a retention, and the default might delete what its owner wants to keep.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Settings<P>(Vec<Setting<P>>);

impl<P: Periods> Settings<P> {
    /// The settings of a store that has no data yet.
    pub fn of_new_store() -> Self {
        let periods = P::default();
        Self(vec![Setting { program: None, subscriber: None, declared_at_millis: None, periods }])
    }

    /// An operator's setting, in place of all others.
    pub fn of_operator(program: &str, periods: P) -> Self {
        Self(vec![Setting::of(program, periods, Some(Timestamp::NEVER))])
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds a program's setting. Without a time it does not lapse, until a program of that name
    /// declares one.
    pub fn add(&mut self, program: &str, periods: P, declared_at: Option<Timestamp>) {
        self.0.retain(|setting| setting.program.is_some());
        self.0.push(Setting::of(program, periods, declared_at));
    }

    /// Adds a program's setting, or renews it.
    pub fn declare(&mut self, program: &str, periods: &P, now: Timestamp) {
        for namesake in self.0.iter_mut().filter(|setting| setting.is_of_program(program)) {
            namesake.declared_at_millis.get_or_insert(now.0);
        }
        if !self.renew(program, periods, now) {
            self.add(program, periods.clone(), Some(now));
        }
    }

    /// Keeps a program's setting from lapsing, and returns whether it is still stored. A recent
    /// declaration is left unchanged, so that many processes cause few writes.
    pub fn renew(&mut self, program: &str, periods: &P, now: Timestamp) -> bool {
        let is_own = |it: &&mut Setting<P>| it.is_of_program(program) && it.periods == *periods;
        let Some(own) = self.0.iter_mut().find(is_own) else { return false };
        if own.declared_at_millis < Some((now - RENEWAL / 2).0) {
            own.declared_at_millis = Some(now.0);
        }
        true
    }

    /// Replaces a subscriber's setting.
    pub fn set_for(&mut self, subscriber: &str, program: &str, periods: &P) {
        let subscriber = Some(subscriber.to_owned());
        let new = Setting { subscriber, ..Setting::of(program, periods.clone(), None) };
        self.0.retain(|setting| setting.program.is_some());
        match self.0.iter_mut().find(|setting| setting.subscriber == new.subscriber) {
            Some(old) => *old = new,
            None => self.0.push(new),
        }
    }

    /// The subscribers that have a setting, if nobody else has one.
    pub fn only_subscribers(&self) -> Option<Vec<&str>> {
        self.0
            .iter()
            .map(|it| it.subscriber.as_deref())
            .collect::<Option<_>>()
            .filter(|_| !self.is_empty())
    }

    /// The settings that have not lapsed. If all have, the most recently declared one stays, since
    /// the default might purge more.
    pub fn in_force(mut self, now: Timestamp) -> Self {
        let latest = self.last_declared();
        let has_live = self.0.iter().any(|setting| !setting.has_lapsed(now));
        self.0.retain(|setting| match has_live {
            true => !setting.has_lapsed(now),
            false => setting.declared_at_millis == Some(latest.0),
        });
        self
    }

    pub fn last_declared(&self) -> Timestamp {
        Timestamp(self.0.iter().filter_map(|it| it.declared_at_millis).max().unwrap_or(0))
    }

    /// The longest of the settings.
    pub fn longest(&self) -> Option<P> {
        self.0.iter().map(|setting| setting.periods.clone()).reduce(P::longest)
    }

    /// The programs that have stored the settings, in order.
    pub fn set_by(&self) -> Vec<String> {
        Vec::from_iter(BTreeSet::from_iter(self.0.iter().filter_map(|it| it.program.clone())))
    }
}

/// A stored document that holds only retention settings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, bound(deserialize = "P: Periods + Deserialize<'de>"))]
pub(crate) struct RetentionDocument<P> {
    pub revision: i64,
    pub retentions: Settings<P>,
}

impl<P: Periods> Versioned for RetentionDocument<P> {
    fn revision(&mut self) -> &mut i64 {
        &mut self.revision
    }
}

/// Calls `renew` at intervals, until `owner` is dropped.
#[cfg(feature = "mail")]
pub(crate) fn keep_declaring<T: Send + Sync + ?Sized + 'static, Fut>(
    owner: &Arc<T>,
    renew: impl Fn(Arc<T>) -> Fut + Send + 'static,
) where
    Fut: Future<Output = Result<()>> + Send,
{
    let owner = Arc::downgrade(owner);
    crate::common::task::spawn(async move {
        loop {
            tokio::time::sleep(RENEWAL).await;
            let Some(owner) = owner.upgrade() else { return };
            if let Err(error) = renew(owner).await {
                tracing::warn!(%error, "the retention could not be declared again, and will be later");
            }
        }
    });
}
