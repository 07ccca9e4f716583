//! Retention settings that stay in force for as long as some process keeps declaring them.
//!
//! Two programs may have the same name, so a shorter setting cannot safely replace a longer one.
//! Instead, each setting is stored under its value, with the time at which a process last declared
//! it.

#[cfg(feature = "mail")]
use std::sync::Arc;
use std::time::Duration;

use crate::common::clock::Timestamp;

/// How often a process declares its setting again.
pub(crate) const RENEWAL: Duration = Duration::from_mins(10);

/// The least time for which a declaration stays in force, so that even a short retention survives a
/// few missed renewals.
const MIN_LIFE: Duration = Duration::from_hours(1);

/// The settings that are still in force. A setting lapses once nobody has declared it for as long
/// as its own retention period. If all have lapsed, the most recently declared one stays, since the
/// default might purge more. `terms` returns a setting's period and the time of its last
/// declaration, which is `None` if the setting never lapses.
pub(crate) fn in_force<T>(
    settings: impl IntoIterator<Item = T>,
    now: Timestamp,
    terms: impl Fn(&T) -> (Duration, Option<Timestamp>),
) -> Vec<T> {
    let (live, lapsed): (Vec<_>, Vec<_>) = settings.into_iter().partition(|setting| {
        let (length, declared_at) = terms(setting);
        declared_at.is_none_or(|time| now <= time + length.max(MIN_LIFE))
    });
    if !live.is_empty() {
        return live;
    }
    let latest = lapsed.iter().map(|setting| terms(setting).1).max();
    lapsed.into_iter().filter(|setting| Some(terms(setting).1) == latest).collect()
}

/// Calls `renew` at intervals, until `owner` is dropped.
#[cfg(feature = "mail")]
pub(crate) fn keep_declaring<T: Send + Sync + ?Sized + 'static, Fut>(
    owner: &Arc<T>,
    renew: impl Fn(Arc<T>) -> Fut + Send + 'static,
) where
    Fut: Future<Output = crate::Result<()>> + Send,
{
    let owner = Arc::downgrade(owner);
    super::spawn(async move {
        loop {
            tokio::time::sleep(RENEWAL).await;
            let Some(owner) = owner.upgrade() else { return };
            if let Err(error) = renew(owner).await {
                tracing::warn!(%error, "the retention could not be declared again, and will be later");
            }
        }
    });
}
