//! How long an audit trail in MongoDB keeps its entries. The setting is one document in the
//! entries' own collection.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use mongodb::bson::{Document, doc};
use mongodb::{ClientSession, Collection};
use serde::Deserialize;
use tokio::time::Instant;

use crate::common::clock::Timestamp;
use crate::common::task::{DATABASE_WAIT, declared, lock, program, retry_idempotent};
use crate::mongo::{self, READ_TIME};
use crate::{Result, limits};

const DEFAULT: Duration = Duration::from_hours(30 * 24);

/// How long the stored setting is cached.
const MAX_AGE: Duration = Duration::from_secs(60);

/// Clones share what they have read.
#[derive(Clone, Default)]
pub(super) struct TrailRetention(Arc<TrailRetentionInner>);

#[derive(Default)]
struct TrailRetentionInner {
    /// The retention in force, as last read.
    known: Mutex<Option<(Instant, Duration)>>,
    /// The collection in which this process declares its setting, and that setting.
    own: OnceLock<(Collection<Document>, Duration)>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RetentionDocument {
    /// When each retention was last declared. The key is the retention in milliseconds.
    declared: BTreeMap<String, Timestamp>,
    /// The retentions that release 2 stored, in milliseconds, by the name of the program.
    programs: BTreeMap<String, u64>,
}

impl RetentionDocument {
    fn longest(self) -> Option<Duration> {
        // The times come from the server's clock, so use the latest of them as the current time,
        // and not this process's clock.
        let now = self.declared.values().max().copied().unwrap_or(Timestamp(0));
        let dated = self.declared.iter().filter_map(|(it, at)| Some((it.parse().ok()?, Some(*at))));
        let all = dated.chain(self.programs.into_values().map(|millis| (millis, None)));
        let all = all.map(|(millis, at)| (Duration::from_millis(millis), at));
        declared::in_force(all, now, |terms| *terms).into_iter().map(|(length, _)| length).max()
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Lifetime {
    at: Timestamp,
    expires_at: Timestamp,
}

impl TrailRetention {
    /// Declares this process's setting, now and for as long as any clone lives.
    pub async fn set(&self, trail: &Collection<Document>, retention: Duration) -> Result<()> {
        match declare(trail, retention).await {
            Err(error) if crate::mail::outbox::is_read_only(&error) => return Ok(()),
            declared => declared?,
        }
        *lock(&self.0.known) = None;
        if self.0.own.set((trail.clone(), retention)).is_ok() {
            declared::keep_declaring(&self.0, |shared| async move {
                let Some((trail, retention)) = shared.own.get() else { return Ok(()) };
                declare(trail, *retention).await
            });
        }
        Ok(())
    }

    /// The retention in force. If it is not cached, it is read in the caller's session, because a
    /// transaction must not wait for a second connection.
    pub async fn get(
        &self,
        trail: &Collection<Document>,
        session: &mut ClientSession,
    ) -> Result<Duration> {
        let known = *lock(&self.0.known);
        if let Some((read_at, retention)) = known
            && read_at.elapsed() < MAX_AGE
        {
            return Ok(retention);
        }
        let retention = read(trail, session).await?.min(limits::DELAY);
        *lock(&self.0.known) = Some((Instant::now(), retention));
        Ok(retention)
    }
}

fn settings() -> Document {
    doc! { "_id": "retention" }
}

async fn declare(trail: &Collection<Document>, retention: Duration) -> Result<()> {
    let write = |trail: Collection<Document>| async move {
        let mut times = doc! { format!("declared.{}", retention.as_millis()): true };
        // A setting that release 2 stored under this program's name may belong to another service
        // with that name. So it is not just dropped, but declared as of now, and lapses later. Dots
        // and dollar signs are replaced, because MongoDB would read the name as a path.
        let name = program::name().replace(['.', '$'], "/");
        let stored = trail.find_one(settings()).max_time(READ_TIME).await?.unwrap_or_default();
        let stored = mongo::decode::<RetentionDocument>(stored).unwrap_or_default();
        if let Some(millis) = stored.programs.get(&name) {
            times.insert(format!("declared.{millis}"), true);
        }
        let change = doc! { "$currentDate": times, "$unset": { format!("programs.{name}"): true } };
        trail.update_one(settings(), change).upsert(true).await?;
        Ok(())
    };
    retry_idempotent(DATABASE_WAIT, || write(trail.clone())).await
}

async fn read(trail: &Collection<Document>, session: &mut ClientSession) -> Result<Duration> {
    let stored = trail.find_one(settings()).max_time(READ_TIME).session(&mut *session).await?;
    let stored = stored.and_then(|it| mongo::decode::<RetentionDocument>(it).ok());
    if let Some(longest) = stored.and_then(RetentionDocument::longest) {
        return Ok(longest);
    }
    // No setting is stored yet. Infer the retention from the entry that expires last, and use at
    // least the default.
    let last_to_go = trail.find_one(doc! {}).sort(doc! { "expiresAt": -1 }).max_time(READ_TIME);
    let lifetime =
        last_to_go.session(session).await?.and_then(|it| mongo::decode::<Lifetime>(it).ok());
    Ok(lifetime.map_or(DEFAULT, |it| it.expires_at.since(it.at).max(DEFAULT)))
}
