//! The transaction that fires one page.

use futures::FutureExt;

use super::page::{DuePage, Fired, PageBudget};
use super::ticks::TickClock;
use super::{intake, ticks, timers};
use crate::common::session::Attempts;
use crate::common::task::DATABASE_WAIT;
use crate::common::telemetry;
use crate::store::Origin;
use crate::{Error, Result, Tx};

/// Why a page was not fired.
pub(super) enum PageRefusal {
    /// Somebody else has written one of its keys' counters, or one of its items.
    Conflict,
    Other(Error),
}

/// Tries once to publish the first items of the page's keys, and to park those of the keys that must wait.
pub(super) async fn fire<S: Send + 'static>(
    tx: &mut Tx<S>,
    origin: Origin,
    page: &DuePage,
    clock: &TickClock,
) -> Result<Fired, PageRefusal> {
    let subscriptions = tx.bus().subscriptions().await.map_err(PageRefusal::Other)?;
    let mut attempts = Attempts::within(DATABASE_WAIT).at_most(1);
    let context = (page, clock, subscriptions);
    let fired = tx.run(&mut attempts, &context, |(page, clock, subscriptions), tx| {
        let budget = PageBudget::new(page.most_events, subscriptions.clone());
        write(tx, origin, page, budget, clock).boxed()
    });
    match fired.await {
        Ok(fired) => {
            report(&fired);
            Ok(fired)
        }
        Err(_) if attempts.has_conflicted() => Err(PageRefusal::Conflict),
        Err(error) => Err(PageRefusal::Other(error)),
    }
}

async fn write<S: Send + 'static>(
    tx: &mut Tx<S>,
    origin: Origin,
    page: &DuePage,
    mut budget: PageBudget,
    clock: &TickClock,
) -> Result<Fired> {
    let (bus, now) = (tx.bus(), clock.now);
    // For a page that has been refused before, write the keys' counters first. That detects a
    // locked key before any payload is read. It also shortens the window for a conflict, so that a
    // key with constant publishes can still fire.
    let no_events = Vec::from_iter(page.keys().into_iter().map(|key| (key, 0)));
    if page.was_refused && !no_events.is_empty() {
        bus.store().advance_keys(&mut tx.session.conn()?, &no_events, now).await?;
    }
    let mut fired = match origin {
        Origin::Timers => timers::fire_page(tx, page, &mut budget, now).await?,
        Origin::Schedules => ticks::fire_page(tx, page, &mut budget, clock).await?,
        Origin::Intake => intake::fire_page(tx, page, &mut budget).await?,
    };
    fired.is_cut_short |= budget.is_full();
    let stuck = page.items.iter().filter(|item| !item.is_parked && fired.is_stuck(&item.route));
    let stuck = Vec::from_iter(stuck.map(|item| &item.id));
    fired.parked = bus.store().park(&mut tx.session.conn()?, origin, &stuck, now).await?;
    Ok(fired)
}

fn report(fired: &Fired) {
    if fired.parked > 0 {
        tracing::debug!(items = fired.parked, "items that cannot fire yet were parked");
    }
    if fired.set_aside > 0 {
        tracing::error!(
            documents = fired.set_aside,
            "documents of the intake were set aside; `relaybus intake list` gives the reasons"
        );
    }
    for (event_type, ticks) in &fired.missed_ticks {
        telemetry::count_missed_ticks(event_type, *ticks);
    }
    if let Some((event_type, _)) = fired.missed_ticks.first() {
        tracing::warn!(
            ticks = fired.missed_ticks.iter().map(|(_, ticks)| ticks).sum::<u64>(),
            schedules = fired.missed_ticks.len(),
            event_type,
            "ticks were dropped, since no worker was running at their time"
        );
    }
}
