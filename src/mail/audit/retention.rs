//! How long an audit trail in MongoDB keeps its entries. The settings are one document in the
//! entries' own collection, and [`crate::common::retention`] has their rules.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Once};
use std::time::Duration;

use mongodb::bson::{Document, doc};
use mongodb::{ClientSession, Collection};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::common::clock::Timestamp;
use crate::common::retention::{Period, Periods, Settings, keep_declaring};
use crate::common::task::{lock, program};
use crate::common::versioned::{self, Versioned};
use crate::mongo::{self, READ_TIME, VersionedDocument};
use crate::{Error, Result};

/// How long the stored setting is cached.
const MAX_AGE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct TrailPeriod {
    #[serde(rename = "entriesMillis")]
    entries: Period,
}

impl Default for TrailPeriod {
    fn default() -> Self {
        Self { entries: Period::new(Duration::from_hours(30 * 24)) }
    }
}

impl Periods for TrailPeriod {
    fn longest(self, other: Self) -> Self {
        Self { entries: self.entries.max(other.entries) }
    }

    fn lifetime(&self) -> Period {
        self.entries
    }
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct TrailDocument {
    revision: i64,
    retentions: Settings<TrailPeriod>,
    /// The settings of format 2, by the program's name with slashes for its dots. A trail has no
    /// format version of its own, so whoever reads the document moves them to `retentions`.
    programs: BTreeMap<String, Period>,
}

impl TrailDocument {
    fn settings(&mut self) -> &mut Settings<TrailPeriod> {
        for (program, entries) in std::mem::take(&mut self.programs) {
            self.retentions.add(&program.replace('/', "."), TrailPeriod { entries }, None);
        }
        &mut self.retentions
    }
}

impl Versioned for TrailDocument {
    fn revision(&mut self) -> &mut i64 {
        &mut self.revision
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Lifetime {
    at: Timestamp,
    expires_at: Timestamp,
}

pub(super) struct TrailRetention {
    /// The retention in force, as last read.
    known: Mutex<Option<(Instant, Duration)>>,
    renewal: Once,
}

impl TrailRetention {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { known: Mutex::default(), renewal: Once::new() })
    }

    /// Declares this process's setting, now and for as long as `self` lives.
    pub async fn set(self: &Arc<Self>, trail: Collection<Document>, entries: Period) -> Result<()> {
        match declare(trail.clone(), entries).await {
            Err(error) if mongo::is_read_only(&error) => return Ok(()),
            Err(error @ Error::Schema { .. }) => {
                tracing::warn!(%error, "the trail's retention is not stored")
            }
            declared => declared?,
        }
        *lock(&self.known) = None;
        self.renewal.call_once(|| keep_declaring(self, move |_| declare(trail.clone(), entries)));
        Ok(())
    }

    /// The retention in force. If it is not cached, it is read in the caller's session.
    pub async fn get(
        &self,
        trail: &Collection<Document>,
        session: &mut ClientSession,
    ) -> Result<Duration> {
        let known = *lock(&self.known);
        if let Some((read_at, retention)) = known
            && read_at.elapsed() < MAX_AGE
        {
            return Ok(retention);
        }
        let retention = read(trail, session).await?;
        *lock(&self.known) = Some((Instant::now(), retention));
        Ok(retention)
    }
}

fn document_in(trail: &Collection<Document>) -> VersionedDocument {
    VersionedDocument { collection: trail.clone(), id: "retention".into() }
}

async fn declare(trail: Collection<Document>, entries: Period) -> Result<()> {
    let db = mongo::majority(trail.client(), &trail.namespace().db);
    let now = mongo::clock(None, &db).synced().await?;
    let replace = |new: TrailDocument| document_in(&trail).replace(new.revision, new);
    let declare = |stored: &mut TrailDocument| {
        stored.settings().declare(&program::name(), &TrailPeriod { entries }, now);
        Ok(())
    };
    versioned::amend(|| document_in(&trail).read(None), replace, declare).await.map(drop)
}

async fn read(trail: &Collection<Document>, session: &mut ClientSession) -> Result<Duration> {
    let mut stored = match document_in(trail).read(Some(session)).await {
        // A damaged setting must not cost the entries, or hold up mail.
        Err(Error::Schema { .. }) => TrailDocument::default(),
        stored => stored?,
    };
    // The times come from the server's clock, so the latest of them stands for the current time.
    let now = stored.settings().last_declared();
    if let Some(longest) = stored.retentions.in_force(now).longest() {
        return Ok(longest.entries.length());
    }
    // No setting is stored yet. Infer the retention from the entry that expires last, and use at
    // least the default.
    let last_to_go = trail.find_one(doc! {}).sort(doc! { "expiresAt": -1 }).max_time(READ_TIME);
    let lifetime =
        last_to_go.session(session).await?.and_then(|it| mongo::decode::<Lifetime>(it).ok());
    let default = TrailPeriod::default().entries.length();
    Ok(lifetime.map_or(default, |it| it.expires_at.since(it.at).max(default)))
}
