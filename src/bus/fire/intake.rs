//! Adopts the documents of the intake as events.
//!
//! The server sets each document's `ts` on insert. If document A committed before B's transaction
//! began, or won a conflict against it, then A has the earlier `ts`, and any snapshot that shows B
//! also shows A. So the adopting transaction reads each key from its first document on, in `ts`
//! order. It deletes those documents and publishes their events, so each is adopted once. A
//! malformed document is set aside, and blocks its key until an operator retries or discards it.
//! `mongo::intake` tests these races.

use std::collections::BTreeSet;

use super::page::{DuePage, Fired, PAGE_BYTES, PageBudget};
use crate::bus::publish::Checked;
use crate::common::failure;
use crate::store::{ArrivalQuery, ArrivedEvent, IntakeDocument, Route};
use crate::{Draft, Error, Result, Tx};

const REUSED: &str = "its `id` belongs to an event with other content; give each event its own id";

/// A document, with its event or else the reason to set it aside.
type Entry<'a> = (&'a IntakeDocument, Result<Checked, String>);

pub(super) async fn fire_page<S: Send + 'static>(
    tx: &mut Tx<S>,
    page: &DuePage,
    budget: &mut PageBudget,
) -> Result<Fired> {
    let (bus, conn) = (tx.bus(), &mut tx.session.conn()?);
    let holding = bus.store().holding(conn, &page.keys()).await?;
    let held =
        BTreeSet::from_iter(holding.iter().filter_map(|it| it.key.as_deref()).map(Route::of_key));
    let free = Vec::from_iter(page.items.iter().filter(|item| !held.contains(&item.route)));
    let query = ArrivalQuery {
        routes: &Vec::from_iter(BTreeSet::from_iter(free.iter().map(|item| &item.route))),
        until: free.iter().map(|item| item.moment).max().unwrap_or_default(),
        limit: free.len(),
        bytes: PAGE_BYTES,
    };
    let arrivals = bus.store().arrivals(conn, &query).await?;
    let bytes: usize = arrivals.iter().map(|it| it.bytes).sum();
    let mut fired = Fired { examined: held, ..Fired::default() };
    fired.is_cut_short =
        !arrivals.is_empty() && (arrivals.len() >= query.limit || bytes >= query.bytes);

    let mut entries = Vec::new();
    for arrival in &arrivals {
        if !budget.take(arrival.event.as_ref().map_or("", |it| &it.event_type), arrival.bytes) {
            break;
        }
        entries.push((arrival, arrival.event.as_ref().map_err(String::clone).and_then(check)));
        // The key of an unreadable document may be unknown, so any later document could have the
        // same key, and must not overtake it.
        if arrival.is_unreadable {
            fired.is_cut_short = true;
            break;
        }
    }
    publish(tx, &mut entries).await?;

    let conn = &mut tx.session.conn()?;
    let adopted = Vec::from_iter(entries.iter().filter(|(_, it)| it.is_ok()).map(|(it, _)| &it.id));
    let malformed =
        entries.iter().filter_map(|(it, event)| Some((*it, failure::clip(event.as_ref().err()?))));
    let malformed = Vec::from_iter(malformed);
    let reasons = Vec::from_iter(malformed.iter().map(|(it, reason)| (*it, reason.as_str())));
    fired.events = bus.store().delete_arrivals(conn, &adopted).await?;
    fired.set_aside = bus.store().set_aside(conn, &reasons).await?;
    // Every document that has become an event must go with this commit, or it would be adopted again.
    if fired.events + fired.set_aside != entries.len() {
        return Err(Error::Conflict);
    }
    fired.served = entries.iter().map(|(it, _)| it.route.clone()).collect();
    Ok(fired)
}

/// Publishes each key's events up to its first malformed document, and drops the entries behind that.
async fn publish<S: Send + 'static>(tx: &mut Tx<S>, entries: &mut Vec<Entry<'_>>) -> Result<()> {
    loop {
        let mut stopped = BTreeSet::new();
        entries.retain(|(it, event)| {
            !stopped.contains(&it.route) && (event.is_ok() || stopped.insert(&it.route))
        });
        let mut good =
            Vec::from_iter(entries.iter_mut().map(|(_, event)| event).filter(|it| it.is_ok()));
        let reused =
            tx.adopt(good.iter().filter_map(|it| it.as_ref().ok().cloned()).collect()).await?;
        if reused.is_empty() {
            return Ok(());
        }
        reused.into_iter().for_each(|position| *good[position] = Err(REUSED.into()));
    }
}

fn check(event: &ArrivedEvent) -> Result<Checked, String> {
    let ArrivedEvent { event_type, id, key, tenant, subjects, headers, payload } = event;
    let mut draft = Draft::json(event_type, payload);
    draft = id.iter().fold(draft, Draft::id);
    draft = key.iter().fold(draft, Draft::key);
    draft = tenant.iter().fold(draft, Draft::tenant);
    draft = subjects.iter().fold(draft, Draft::about);
    draft = headers.iter().fold(draft, |draft, (name, value)| draft.header(name, value));
    draft.check().map_err(|error| error.to_string())
}
