//! An audit trail in memory.

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;

use super::{About, AuditSink, Entry};
use crate::common::task::lock;
use crate::{Failure, Result};

const MAX_ENTRIES: usize = 100_000;

/// Keeps the latest 100,000 entries in memory. Clones share them.
///
/// It rolls back with the memory outbox's transactions, and with no others.
#[derive(Clone, Debug, Default)]
pub struct MemoryAudit(Arc<Mutex<(VecDeque<Entry>, HashSet<String>)>>);

impl MemoryAudit {
    /// An empty trail.
    pub fn new() -> Self {
        Self::default()
    }

    fn add(&self, new: &[Entry]) {
        let (entries, ids) = &mut *lock(&self.0);
        entries.extend(new.iter().filter(|entry| ids.insert(entry.id.clone())).cloned());
        for oldest in entries.drain(..entries.len().saturating_sub(MAX_ENTRIES)) {
            ids.remove(&oldest.id);
        }
    }
}

#[async_trait]
impl<S: Send + 'static> AuditSink<S> for MemoryAudit {
    #[cfg_attr(not(feature = "testing"), expect(unused_variables))]
    async fn record(&self, session: Option<&mut S>, entries: &[Entry]) -> Result<()> {
        #[cfg(feature = "testing")]
        if let Some(session) = session.and_then(|session| {
            (session as &mut dyn std::any::Any)
                .downcast_mut::<crate::store::memory::MemorySession>()
        }) {
            let trail = self.clone();
            let entries = entries.to_vec();
            session.on_commit(move || trail.add(&entries));
            return Ok(());
        }
        self.add(entries);
        Ok(())
    }

    async fn erase(&self, trails: &[About]) -> Result<()> {
        for entry in &mut lock(&self.0).0 {
            if trails.iter().any(|about| about.includes(entry)) {
                Failure::erase(entry.failure.as_mut_slice());
            }
        }
        Ok(())
    }

    async fn trail(&self, about: &About, limit: usize) -> Result<Vec<Entry>> {
        let mut entries: Vec<_> =
            lock(&self.0).0.iter().filter(|it| about.includes(it)).cloned().collect();
        entries.sort_by(|a, b| (a.at, &a.id).cmp(&(b.at, &b.id)));
        Ok(entries.split_off(entries.len().saturating_sub(limit)))
    }
}
