//! How long a trail in MongoDB keeps its entries. The setting is a document among them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use mongodb::bson::{Document, doc};
use mongodb::{ClientSession, Collection};
use serde::Deserialize;
use tokio::time::Instant;

use crate::common::clock::Timestamp;
use crate::common::task::{DATABASE_WAIT, lock, program, retry_idempotent};
use crate::mongo::{self, READ_TIME};
use crate::{Result, limits};

const DEFAULT: Duration = Duration::from_hours(30 * 24);

/// The setting is read again at this age.
const MAX_AGE: Duration = Duration::from_secs(60);

/// The retention in force, as last read. Clones share it.
#[derive(Clone, Default)]
pub(super) struct TrailRetention(Arc<Mutex<Option<(Instant, Duration)>>>);

#[derive(Deserialize)]
struct RetentionDocument {
    /// Milliseconds, by the program that set them.
    programs: BTreeMap<String, u64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Lifetime {
    at: Timestamp,
    expires_at: Timestamp,
}

impl TrailRetention {
    /// Replaces this program's setting.
    pub async fn set(&self, trail: &Collection<Document>, retention: Duration) -> Result<()> {
        // A dot or a dollar sign would make the name a path.
        let field = format!("programs.{}", program::name().replace(['.', '$'], "/"));
        let change = doc! { "$set": { field: (Timestamp(0) + retention).0 } };
        let write = || {
            let trail = trail.clone();
            let change = change.clone();
            async move { Ok(trail.update_one(settings(), change).upsert(true).await?) }
        };
        match retry_idempotent(DATABASE_WAIT, write).await {
            Err(error) if !crate::mail::outbox::is_read_only(&error) => return Err(error),
            _ => *lock(&self.0) = None,
        }
        Ok(())
    }

    /// It reads in the caller's session, since a transaction must not wait for a second connection.
    pub async fn get(
        &self,
        trail: &Collection<Document>,
        session: &mut ClientSession,
    ) -> Result<Duration> {
        let known = *lock(&self.0);
        if let Some((read_at, retention)) = known
            && read_at.elapsed() < MAX_AGE
        {
            return Ok(retention);
        }
        let retention = read(trail, session).await?.min(limits::DELAY);
        *lock(&self.0) = Some((Instant::now(), retention));
        Ok(retention)
    }
}

fn settings() -> Document {
    doc! { "_id": "retention" }
}

async fn read(trail: &Collection<Document>, session: &mut ClientSession) -> Result<Duration> {
    let stored = trail.find_one(settings()).max_time(READ_TIME).session(&mut *session).await?;
    let stored = stored.and_then(|it| mongo::decode::<RetentionDocument>(it).ok());
    if let Some(longest) = stored.and_then(|it| it.programs.into_values().max()) {
        return Ok(Duration::from_millis(longest));
    }
    // Until its owner's setting is stored, the trail's own entries show what that was.
    let last_to_go = trail.find_one(doc! {}).sort(doc! { "expiresAt": -1 }).max_time(READ_TIME);
    let lifetime =
        last_to_go.session(session).await?.and_then(|it| mongo::decode::<Lifetime>(it).ok());
    Ok(lifetime.map_or(DEFAULT, |it| it.expires_at.since(it.at).max(DEFAULT)))
}
