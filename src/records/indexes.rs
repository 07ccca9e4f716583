//! The indexes that make a claim cost the same at any backlog.

use mongodb::IndexModel;
use mongodb::bson::{Bson, Document, doc};

use super::{Fields, Record, RecordWorker};
use crate::Result;
use crate::common::task::{DATABASE_WAIT, detached};
use crate::mongo::SETUP_WAIT;

impl<R: Record> RecordWorker<R> {
    /// The indexes that this worker needs: one for claims, and one for expired leases unless it
    /// does not reclaim.
    ///
    /// The index for claims has the [filter](Self::filter)'s equality fields, the state, the sort
    /// and the due time. If you use a [filter that changes](Self::filter_with), put that filter's
    /// equality fields in front yourself.
    pub fn indexes(&self) -> Vec<IndexModel> {
        let Fields { state, available_at, lease_expires_at, .. } = &self.queue.fields;
        let equal = self
            .filter
            .fixed
            .iter()
            .filter(|(field, value)| !field.starts_with('$') && is_equality(value));
        let mut claim: Document = equal.map(|(field, _)| (field.clone(), 1.into())).collect();
        claim.insert(state, 1);
        for (field, direction) in self.filter.sort.iter().chain([(available_at, &Bson::Int32(1))]) {
            if !claim.contains_key(field) {
                claim.insert(field, direction);
            }
        }
        let reclaim = self.reclaim.then(|| doc! { state: 1, lease_expires_at: 1 });
        [claim]
            .into_iter()
            .chain(reclaim)
            .map(|keys| IndexModel::builder().keys(keys).build())
            .collect()
    }

    /// Creates those of the [indexes](Self::indexes) that the collection lacks under any name.
    ///
    /// An existing index with the same keys does not count if it is partial, sparse or has another
    /// collation, and a complete index is then created in addition. If the matching index is
    /// hidden, this fails.
    pub async fn create_indexes(&self) -> Result<()> {
        self.check()?;
        let records = self.records();
        let wanted = self.indexes();
        detached(SETUP_WAIT, async move { records.create_missing(wanted).await }).await
    }

    /// Whether every claim would read or sort the whole backlog, for want of an index. A worker
    /// asks this when it starts, and logs a warning.
    pub async fn would_scan(&self) -> Result<bool> {
        self.check()?;
        let records = self.records();
        let filter = self.filter.current().await?;
        let sort = self.filter.sort.clone();
        detached(DATABASE_WAIT, async move { records.would_scan(&filter, sort).await }).await
    }
}

fn is_equality(value: &Bson) -> bool {
    match value {
        Bson::Document(condition) => {
            condition.keys().all(|name| !name.starts_with('$') || name == "$eq" || name == "$in")
        }
        Bson::RegularExpression(_) => false,
        _ => true,
    }
}
