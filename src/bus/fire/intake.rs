//! Adopts the documents of the intake as events.
//!
//! The server stamps each document as it is inserted. If A committed before B's transaction began, or won a
//! conflict against it, then A has the earlier stamp, and any snapshot that shows B shows A. So a page is read
//! from one snapshot, in the order of the stamps, and always from the start: a slow transaction appears behind
//! any cursor. One transaction then deletes documents and publishes their events, so each is adopted once.
//! `mongo::intake` stages these races.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use futures::FutureExt;
use mongodb::bson::Bson;
use tokio::time::{Instant, sleep};

use super::{BUSY_PAUSE, Firer, PAGE_BYTES, PAGE_EVENTS, Round};
use crate::bus::publish::Checked;
use crate::common::clock::Timestamp;
use crate::common::failure;
use crate::common::session::Attempts;
use crate::common::task::{DATABASE_WAIT, lock};
use crate::store::{Arrival, ArrivedEvent};
use crate::worker::Control;
use crate::{Draft, Error, Result, Tx};

const REUSED: &str = "its `id` belongs to an event with other content; give each event its own id";

/// The documents of one key, or all those without one, in their order.
#[derive(Default)]
struct KeyPart {
    stored_keys: Vec<Bson>,
    documents: Vec<(Bson, Checked)>,
}

/// The `_id` of a document, and what is wrong with it.
type Malformed = (Bson, String);

/// The keys that conflict with somebody's open transaction. They are passed over until the end of the
/// intake has been reached, which may take several rounds.
#[derive(Default)]
pub(super) struct StuckKeys {
    names: HashSet<Option<String>>,
    stored: Vec<Bson>,
}

impl<S: Send + 'static> Firer<S> {
    /// Adopts for a while, and notes in the round since when the documents have waited that it leaves.
    pub(super) async fn adopt(&self, round: &mut Round, control: &Control) -> Result<()> {
        round.intake_since = self.oldest_arrival().await?;
        if round.intake_since.is_none() {
            return Ok(());
        }
        self.bus.0.wakes.intake_in_use.cancel();
        let asked = Instant::now();
        let (token, mut tx) = loop {
            match self.take_lease(control).await? {
                Some(lease) => break lease,
                // Its holder may have died, and a drain would leave the documents to nobody.
                None if control.draining && asked.elapsed() < self.lease_time() + BUSY_PAUSE => {
                    sleep(BUSY_PAUSE).await
                }
                None => {
                    round.come_back(self.now().await? + BUSY_PAUSE);
                    return Ok(());
                }
            }
        };
        let result = self.adopt_pages(&mut tx, round, control).await;
        let ended = self.end_lease(token).await;
        result.and(ended)
    }

    async fn oldest_arrival(&self) -> Result<Option<Timestamp>> {
        let mut session = self.bus.session().await?;
        let first = self.bus.store().arrivals(&mut session.conn()?, &[], 1, 1).await?.pop();
        Ok(first.map(|it| it.at))
    }

    async fn adopt_pages(
        &self,
        tx: &mut Tx<S>,
        round: &mut Round,
        control: &Control,
    ) -> Result<()> {
        let deadline = Instant::now() + self.lease_time() / 2;
        let mut stuck = std::mem::take(&mut *lock(&self.stuck));
        loop {
            let mut attempts = Attempts::within(DATABASE_WAIT);
            let read = tx.run(&mut attempts, &stuck.stored, |except, tx| {
                async move {
                    tx.bus()
                        .store()
                        .arrivals(&mut tx.session.conn()?, except, PAGE_EVENTS, PAGE_BYTES)
                        .await
                }
                .boxed()
            });
            let page = read.await?;
            if page.is_empty() && stuck.names.is_empty() {
                round.intake_since = None;
                return Ok(());
            }
            if page.is_empty() || Instant::now() >= deadline || control.stop.is_cancelled() {
                let pause = if page.is_empty() { BUSY_PAUSE } else { Duration::ZERO };
                round.come_back(self.now().await? + pause);
                round.intake_since = self.oldest_arrival().await?;
                if !page.is_empty() {
                    *lock(&self.stuck) = stuck;
                }
                return Ok(());
            }
            let (parts, malformed) = sort_out(page, &mut stuck);
            let parts = Vec::from_iter(parts);
            let (adopted, conflicted) = self
                .in_halves(tx, &parts, deadline, |parts, tx| adopt_parts(parts, tx).boxed())
                .await?;
            round.has_fired |= adopted + self.set_aside(tx, &malformed).await? > 0;
            for (name, part) in conflicted {
                stuck.names.insert(name.clone());
                stuck.stored.extend_from_slice(&part.stored_keys);
            }
        }
    }

    async fn set_aside(&self, tx: &mut Tx<S>, malformed: &[Malformed]) -> Result<usize> {
        let reasons = Vec::from_iter(malformed.iter().map(|(id, reason)| (id, reason.as_str())));
        let documents = self.bus.store().set_aside(&mut tx.session.conn()?, &reasons).await?;
        warn_of(documents);
        Ok(documents)
    }
}

fn warn_of(documents: usize) {
    if documents > 0 {
        tracing::error!(
            documents,
            "documents of the intake were set aside; `relaybus stats` gives the reasons"
        );
    }
}

/// Gives the parts by their keys, and the malformed documents with their reasons.
fn sort_out(
    page: Vec<Arrival>,
    stuck: &mut StuckKeys,
) -> (BTreeMap<Option<String>, KeyPart>, Vec<Malformed>) {
    let mut parts = BTreeMap::<_, KeyPart>::new();
    let mut malformed = Vec::new();
    for Arrival { id, stored_key, event, .. } in page {
        match event.and_then(check) {
            Err(reason) => malformed.push((id, failure::clip(reason))),
            // The same key in another form, such as a number for a text.
            Ok((key, _)) if stuck.names.contains(&key) => stuck.stored.push(stored_key),
            Ok((key, checked)) => {
                let part = parts.entry(key).or_default();
                if !part.stored_keys.contains(&stored_key) {
                    part.stored_keys.push(stored_key);
                }
                part.documents.push((id, checked));
            }
        }
    }
    (parts, malformed)
}

fn check(event: ArrivedEvent) -> Result<(Option<String>, Checked), String> {
    let ArrivedEvent { event_type, id, key, tenant, headers, payload } = event;
    let mut draft = Draft::json(event_type, payload);
    draft = id.into_iter().fold(draft, Draft::id);
    draft = key.iter().fold(draft, Draft::key);
    draft = tenant.into_iter().fold(draft, Draft::tenant);
    draft = headers.into_iter().fold(draft, |draft, (name, value)| draft.header(name, value));
    Ok((key, draft.check().map_err(|error| error.to_string())?))
}

/// Counts the documents. If any has gone, another worker has had it, and this transaction must not commit.
async fn adopt_parts<S: Send + 'static>(
    parts: &[(Option<String>, KeyPart)],
    tx: &mut Tx<S>,
) -> Result<usize> {
    let documents = Vec::from_iter(parts.iter().flat_map(|(_, part)| &part.documents));
    let reused = tx.adopt(documents.iter().map(|(_, checked)| checked.clone()).collect()).await?;
    let (bus, conn) = (tx.bus(), &mut tx.session.conn()?);
    let reasons = Vec::from_iter(reused.iter().map(|position| (&documents[*position].0, REUSED)));
    let set_aside = bus.store().set_aside(conn, &reasons).await?;
    let ids = Vec::from_iter(documents.iter().map(|(id, _)| id));
    if set_aside + bus.store().delete_arrivals(conn, &ids).await? < ids.len() {
        return Err(Error::Conflict);
    }
    warn_of(set_aside);
    Ok(ids.len())
}
