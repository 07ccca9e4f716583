//! Rows in memory, with writes that a transaction keeps to itself until it commits.
//!
//! Reads see what is committed, plus the transaction's own writes. A transaction conflicts if a
//! row that it writes was changed by anyone else since it began: the first to commit wins.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use super::MemorySession;
use crate::common::task::lock;
use crate::{Error, Result};

/// Counts writes. It is held across every read, write and commit, which makes a commit atomic
/// over any number of tables.
static VERSION: Mutex<u64> = Mutex::new(0);

pub(super) fn version() -> MutexGuard<'static, u64> {
    lock(&VERSION)
}

/// Each row with the version that wrote it.
type Rows<V> = BTreeMap<String, (u64, V)>;

pub(crate) struct Table<V>(Arc<Mutex<Rows<V>>>);

impl<V> Default for Table<V> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

/// A transaction's writes to one table.
pub(super) trait Staged: Any + Send {
    fn conflicts(&self) -> bool;
    fn commit(self: Box<Self>, version: u64);
}

struct Overlay<V> {
    table: Arc<Mutex<Rows<V>>>,
    /// Each written row: the version that it replaces, and its new value unless it was deleted.
    writes: BTreeMap<String, (Option<u64>, Option<V>)>,
}

impl<V: Send + 'static> Staged for Overlay<V> {
    fn conflicts(&self) -> bool {
        let rows = lock(&self.table);
        self.writes.iter().any(|(id, (seen, _))| rows.get(id).map(|row| row.0) != *seen)
    }

    fn commit(self: Box<Self>, version: u64) {
        let mut rows = lock(&self.table);
        for (id, (_, value)) in self.writes {
            store(&mut rows, id, version, value);
        }
    }
}

fn store<V>(rows: &mut Rows<V>, id: String, version: u64, value: Option<V>) {
    match value {
        Some(value) => rows.insert(id, (version, value)),
        None => rows.remove(&id),
    };
}

/// A table as one session sees it, for the length of one atomic step.
pub(crate) struct View<'a, V> {
    rows: MutexGuard<'a, Rows<V>>,
    version: MutexGuard<'static, u64>,
    /// The version at which the transaction began, and its writes.
    transaction: Option<(u64, &'a mut Overlay<V>)>,
}

impl<V: Send + 'static> Table<V> {
    pub fn is_in_a_transaction(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    pub fn view<'a>(&'a self, session: &'a mut MemorySession) -> View<'a, V> {
        let transaction = session.transaction.as_mut().and_then(|transaction| {
            let staged =
                transaction.tables.entry(Arc::as_ptr(&self.0).addr()).or_insert_with(|| {
                    Box::new(Overlay { table: self.0.clone(), writes: BTreeMap::new() })
                });
            Some((transaction.began, (&mut **staged as &mut dyn Any).downcast_mut()?))
        });
        let version = version();
        View { rows: lock(&self.0), version, transaction }
    }
}

impl<V> View<'_, V> {
    fn written(&self, id: &str) -> Option<Option<&V>> {
        let (_, overlay) = self.transaction.as_ref()?;
        overlay.writes.get(id).map(|(_, value)| value.as_ref())
    }

    pub fn get(&self, id: &str) -> Option<&V> {
        self.written(id).unwrap_or_else(|| self.rows.get(id).map(|(_, value)| value))
    }

    /// Every row, in no promised order.
    pub fn all(&self) -> impl Iterator<Item = &V> {
        let committed = self.rows.iter().filter(|(id, _)| self.written(id).is_none());
        let own = self.transaction.iter().flat_map(|(_, overlay)| overlay.writes.values());
        committed.map(|(_, (_, value))| value).chain(own.filter_map(|(_, value)| value.as_ref()))
    }

    /// Writes a row, or deletes it.
    pub fn put(&mut self, id: &str, value: Option<V>) -> Result<()> {
        let Some((began, overlay)) = &mut self.transaction else {
            *self.version += 1;
            store(&mut self.rows, id.into(), *self.version, value);
            return Ok(());
        };
        let seen = self.rows.get(id).map(|(version, _)| *version);
        if seen > Some(*began) {
            return Err(Error::Conflict);
        }
        overlay.writes.entry(id.into()).or_insert((seen, None)).1 = value;
        Ok(())
    }
}
