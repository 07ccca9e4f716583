//! What waits in the intake, and what has been set aside there.

use std::time::{Duration, SystemTime};

use super::Operator;
use crate::store::{DocumentId, Origin, SetAsideQuery, StoredSetAside};
use crate::{List, Obstacle, ObstacleKind, Result, limits};

const EXAMPLES: usize = 20;

/// The documents that other programs have inserted into the intake, and that have not become events
/// yet.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Intake {
    /// How many wait to be adopted.
    pub waiting: u64,
    /// How many of the waiting documents a worker has found to be blocked by an earlier document of
    /// their key that is set aside.
    pub held: u64,
    /// How long the oldest has waited, to the second.
    pub oldest: Option<Duration>,
    /// How many are malformed. They stay until somebody [retries](Operator::retry_set_aside) or
    /// [discards](Operator::discard_set_aside) them.
    pub set_aside: u64,
    /// Up to twenty of the documents that are set aside.
    pub examples: Vec<SetAside>,
    /// What holds up the key's documents, if one key was asked for.
    pub obstacles: Vec<Obstacle>,
}

/// A document of the intake that cannot become an event.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SetAside {
    /// Its `_id`, as a shell would write it. One of an unusual type begins with `bson:` or `hash:`.
    pub id: String,
    /// What is wrong with it.
    pub reason: String,
    /// Its key, if it has one that can be read.
    pub key: Option<String>,
    /// Its event type, if it has one that can be read.
    pub event_type: Option<String>,
    /// When it was inserted, to the second.
    pub inserted_at: Option<SystemTime>,
    /// Whether the later documents of its key wait for it. They do, unless it was set aside by
    /// release 2.
    pub holds_key: bool,
    /// Its offset in the list that returned it, which serves as the cursor for the next page.
    position: usize,
}

/// Selects among the documents that have been set aside.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SetAsideFilter {
    /// All of them.
    All,
    /// Those of this key.
    Key(String),
    /// The one with this [id](SetAside::id). The quotes or the `ObjectId(…)` around it may be left out.
    Id(String),
}

impl SetAside {
    fn of(stored: StoredSetAside, position: usize) -> Self {
        let StoredSetAside { id, key, event_type, at, reason, holds_key } = stored;
        Self {
            id: id.as_str().into(),
            reason,
            key,
            event_type,
            inserted_at: at.map(Into::into),
            holds_key,
            position,
        }
    }
}

impl<S: Send + 'static> Operator<S> {
    /// Counts the intake's documents, or those of one key. Each count stops at the [limit](Self::count_up_to).
    pub async fn intake(&self, key: Option<&str>) -> Result<Intake> {
        key.map_or(Ok(()), |key| limits::check_id("key", key, limits::ID_BYTES))?;
        let (owned, limit, now) = (key.map(str::to_owned), self.count_limit, self.now().await?);
        let counts = self.query((owned, limit), |bus, conn, (key, limit)| {
            bus.store().count_intake(conn, key.as_deref(), *limit)
        });
        let counts = counts.await?;
        let mut intake = Intake {
            waiting: counts.waiting,
            held: counts.parked,
            oldest: counts.oldest.map(|at| now.since(at)),
            set_aside: counts.set_aside,
            ..Intake::default()
        };
        if counts.set_aside > 0 {
            let filter = key.map_or(SetAsideFilter::All, |key| SetAsideFilter::Key(key.into()));
            intake.examples = self.set_aside(filter).limit(EXAMPLES).await?.items;
        }
        let Some(key) = key else { return Ok(intake) };
        if counts.set_aside > 0 {
            let owned = key.to_owned();
            let holding = self.call(|bus, mut session| async move {
                bus.store().holding(&mut session.conn()?, &[&owned]).await
            });
            intake.obstacles.extend(holding.await?.into_iter().map(|it| Obstacle {
                detail: Some(it.reason),
                ..Obstacle::new(ObstacleKind::SetAside, it.id.as_str(), it.at.unwrap_or(now), None)
            }));
        }
        if let Some(since) = counts.oldest
            && self.is_locked(key).await?
        {
            intake.obstacles.push(Obstacle::new(ObstacleKind::KeyLocked, "", since, None));
        }
        Ok(intake)
    }

    /// Lists documents that have been set aside. The cursor is an offset, so after you retry or
    /// discard any documents, list again from the start.
    pub fn set_aside(&self, filter: SetAsideFilter) -> List<'_, SetAside> {
        let read = move |limit, last: Option<u32>| async move {
            let (which, skip) =
                (self.selection(filter).await?, last.map_or(0, |last| last as usize + 1));
            let found = self.query((which, skip, limit), |bus, conn, (which, skip, limit)| {
                bus.store().list_set_aside(conn, which, *skip, *limit)
            });
            Ok((skip..)
                .zip(found.await?)
                .map(|(position, it)| SetAside::of(it, position))
                .collect())
        };
        List::new(read, |it| u32::try_from(it.position).unwrap_or(u32::MAX))
    }

    /// Returns documents that were set aside to the intake's queue, each at its original position
    /// within its key, and counts them. Repair them first: a worker sets a document aside again if
    /// it is still malformed.
    pub async fn retry_set_aside(&self, filter: SetAsideFilter) -> Result<u64> {
        let which = self.selection(filter).await?;
        let retried = self.query(which, |bus, conn, it| bus.store().retry_set_aside(conn, it));
        retried.await.inspect(|_| self.bus.0.wakes.firing(Origin::Intake).notify_one())
    }

    /// Deletes documents that were set aside, and counts them. They never become events, and the
    /// later documents of their keys stop waiting for them.
    pub async fn discard_set_aside(&self, filter: SetAsideFilter) -> Result<u64> {
        let which = self.selection(filter).await?;
        self.query(which, |bus, conn, it| bus.store().delete_set_aside(conn, it)).await
    }

    async fn selection(&self, filter: SetAsideFilter) -> Result<SetAsideQuery> {
        let id = match filter {
            SetAsideFilter::All => return Ok(SetAsideQuery::All),
            SetAsideFilter::Key(key) => {
                return limits::check_id("key", &key, limits::ID_BYTES)
                    .map(|()| SetAsideQuery::Key(key));
            }
            SetAsideFilter::Id(id) => id,
        };
        limits::check_id("document id", id.trim(), DocumentId::MAX_BYTES)?;
        let [as_listed, otherwise] = SetAsideQuery::readings_of_id(id.trim());
        self.call(|bus, mut session| async move {
            let found = bus.store().list_set_aside(&mut session.conn()?, &as_listed, 0, 1).await?;
            Ok(if found.is_empty() { otherwise } else { as_listed })
        })
        .await
    }
}
