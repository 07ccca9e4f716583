//! The rows of one table, each with as many of its versions as somebody may still read.

use std::any::Any;
use std::collections::BTreeMap;
use std::marker::PhantomData;

use crate::{Error, Result};

/// Counts a server's commits.
pub(crate) type Version = u64;

/// The number of a transaction on its server.
pub(super) type Writer = u64;

/// Told of each committed row, or of its deletion.
pub(crate) type Observer<V> = Box<dyn Fn(Version, &str, Option<&V>) + Send>;

/// Names a table of a server.
pub(crate) struct Table<V>(pub(super) usize, pub(super) PhantomData<fn() -> V>);

impl<V> Clone for Table<V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<V> Copy for Table<V> {}

/// What somebody sees: all that was committed up to a version, and their own writes.
#[derive(Clone, Copy)]
pub(super) struct Snapshot {
    pub at: Version,
    pub writer: Writer,
}

pub(super) struct Rows<V> {
    active: BTreeMap<String, Versions<V>>,
    /// Finished rows that are identical in every snapshot. Most reads skip them.
    finished: BTreeMap<String, V>,
    is_finished: fn(&V) -> bool,
    pub observer: Option<Observer<V>>,
}

/// The values of one row. An absent one is a deletion.
struct Versions<V> {
    /// The oldest first.
    committed: Vec<(Version, Option<V>)>,
    /// An uncommitted write, which locks the row.
    staged: Option<(Writer, Option<V>)>,
}

impl<V> Versions<V> {
    fn seen_by(&self, snapshot: Snapshot) -> Option<&V> {
        match &self.staged {
            Some((writer, value)) if *writer == snapshot.writer => value.as_ref(),
            _ => self.committed.iter().rfind(|(at, _)| *at <= snapshot.at)?.1.as_ref(),
        }
    }

    fn conflicts_with(&self, snapshot: Snapshot) -> bool {
        self.staged.as_ref().is_some_and(|(writer, _)| *writer != snapshot.writer)
            || self.committed.last().is_some_and(|(at, _)| *at > snapshot.at)
    }
}

impl<V> Rows<V> {
    pub fn new(is_finished: fn(&V) -> bool) -> Self {
        Self { active: BTreeMap::new(), finished: BTreeMap::new(), is_finished, observer: None }
    }

    pub fn get(&self, id: &str, snapshot: Snapshot) -> Option<&V> {
        self.active.get(id).map_or_else(|| self.finished.get(id), |row| row.seen_by(snapshot))
    }

    pub fn active(&self, snapshot: Snapshot) -> impl Iterator<Item = &V> {
        self.active.values().filter_map(move |row| row.seen_by(snapshot))
    }

    pub fn finished(&self) -> impl Iterator<Item = &V> {
        self.finished.values()
    }

    #[cfg(feature = "mail")]
    pub fn conflicts(&self, id: &str, snapshot: Snapshot) -> bool {
        self.active.get(id).is_some_and(|row| row.conflicts_with(snapshot))
    }

    /// Locks a row with its new value, and says whether the lock is new.
    pub fn stage(&mut self, id: &str, value: Option<V>, snapshot: Snapshot) -> Result<bool> {
        let staged = (snapshot.writer, value);
        match self.active.get_mut(id) {
            Some(row) if row.conflicts_with(snapshot) => Err(Error::Conflict),
            Some(row) => Ok(row.staged.replace(staged).is_none()),
            None => {
                let committed = Vec::from_iter(self.finished.remove(id).map(|it| (0, Some(it))));
                self.active.insert(id.into(), Versions { committed, staged: Some(staged) });
                Ok(true)
            }
        }
    }
}

/// What a server does with the rows of any table.
pub(super) trait AnyRows: Any + Send {
    fn commit(&mut self, id: &str, version: Version);
    fn abort(&mut self, id: &str);
    /// Takes back the row's latest commit.
    fn roll_back(&mut self, id: &str);
    /// Drops the row's versions that no snapshot at `oldest` or later can see.
    fn prune(&mut self, id: &str, oldest: Version);
}

impl<V: Send + 'static> AnyRows for Rows<V> {
    fn commit(&mut self, id: &str, version: Version) {
        let Some(row) = self.active.get_mut(id) else { return };
        let Some((_, value)) = row.staged.take() else { return };
        if let Some(observer) = &self.observer {
            observer(version, id, value.as_ref());
        }
        row.committed.push((version, value));
    }

    fn abort(&mut self, id: &str) {
        self.active.get_mut(id).map(|row| row.staged.take());
    }

    fn roll_back(&mut self, id: &str) {
        self.active.get_mut(id).map(|row| row.committed.pop());
    }

    fn prune(&mut self, id: &str, oldest: Version) {
        let Some(row) = self.active.get_mut(id) else { return };
        let seen_by_all = row.committed.partition_point(|(at, _)| *at <= oldest);
        row.committed.drain(..seen_by_all.saturating_sub(1));
        let is_at_rest = match &row.committed[..] {
            [] => true,
            [(at, value)] => *at <= oldest && value.as_ref().is_none_or(self.is_finished),
            _ => false,
        };
        if is_at_rest
            && row.staged.is_none()
            && let Some((id, mut row)) = self.active.remove_entry(id)
        {
            self.finished.extend(row.committed.pop().and_then(|(_, value)| Some((id, value?))));
        }
    }
}

/// Clones the first `limit` rows in the given order. The sort is stable.
pub(super) fn first<'r, V: Clone + 'r, K: Ord>(
    rows: impl IntoIterator<Item = &'r V>,
    limit: usize,
    order: impl Fn(&'r V) -> K,
) -> Vec<V> {
    let mut rows = Vec::from_iter(rows);
    rows.sort_by_key(|row| order(row));
    rows.into_iter().take(limit).cloned().collect()
}
