//! The indexes that make a claim cost the same at any backlog.

use std::time::SystemTime;

use futures::TryStreamExt;
use mongodb::IndexModel;
use mongodb::bson::{Bson, Document, doc};
use mongodb::options::ReadPreference;

use super::store::Records;
use super::{Fields, Record, RecordWorker};
use crate::Result;
use crate::mongo::{SETUP_WAIT, has_same_keys};
use crate::task::{DATABASE_WAIT, detached};

impl<R: Record> RecordWorker<R> {
    /// The indexes that this worker needs: one for claims, and one for expired leases unless it
    /// does not reclaim.
    ///
    /// The first has the [filter](Self::filter)'s equality fields, the state, the sort and the due
    /// time. For a [filter that changes](Self::filter_with), put its equality fields in front.
    pub fn indexes(&self) -> Vec<IndexModel> {
        let Fields { state, available_at, lease_expires_at, .. } = &self.queue.fields;
        let equal = self
            .filter
            .iter()
            .filter(|(field, value)| !field.starts_with('$') && is_equality(value));
        let mut claim: Document = equal.map(|(field, _)| (field.clone(), 1.into())).collect();
        claim.insert(state, 1);
        for (field, direction) in self.sort.iter().chain([(available_at, &Bson::Int32(1))]) {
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
    pub async fn create_indexes(&self) -> Result<()> {
        self.check()?;
        let (collection, mut wanted) = (self.records().collection, self.indexes());
        detached(SETUP_WAIT, async move {
            // Listing fails if there is no collection yet. Creating then shows any other cause.
            if let Ok(present) = collection.list_indexes().await {
                let present: Vec<_> = present.try_collect().await?;
                wanted.retain(|index| !present.iter().any(|other| has_same_keys(index, other)));
            }
            if !wanted.is_empty() {
                collection.create_indexes(wanted).await?;
            }
            Ok(())
        })
        .await
    }

    /// Whether every claim would read or sort the whole backlog, for want of an index. A worker
    /// asks this when it starts, and logs a warning.
    pub async fn would_scan(&self) -> Result<bool> {
        self.check()?;
        let (records, filter, sort) =
            (self.records(), self.current_filter().await?, self.sort.clone());
        detached(DATABASE_WAIT, async move { records.would_scan(&filter, sort).await }).await
    }
}

impl Records {
    async fn would_scan(&self, filter: &Document, sort: Document) -> Result<bool> {
        let due = self.due(SystemTime::now().into(), filter);
        let find = doc! { "find": self.collection.name(), "filter": due, "sort": sort, "limit": 1 };
        let explain = self.db.run_command(doc! { "explain": find, "verbosity": "queryPlanner" });
        let plans = explain.selection_criteria(ReadPreference::Primary.into()).await?;
        // On a small backlog a poor plan may win, so any good one counts.
        let planner = plans.get_document("queryPlanner").ok();
        let rejected = planner.and_then(|planner| planner.get_array("rejectedPlans").ok());
        let mut plans = planner
            .and_then(|planner| planner.get("winningPlan"))
            .into_iter()
            .chain(rejected.into_iter().flatten());
        Ok(plans.all(|plan| scans(plan, &self.fields.state)))
    }
}

/// Whether a plan reads or sorts everything, or walks an index that does not tell the state.
fn scans(plan: &Bson, state: &str) -> bool {
    match plan {
        Bson::Document(stage) => {
            let ignores_state =
                stage.get_document("keyPattern").is_ok_and(|keys| !keys.contains_key(state))
                    && stage.get_bool("isPartial").ok() != Some(true);
            matches!(stage.get_str("stage"), Ok("COLLSCAN" | "SORT"))
                || ignores_state
                || stage.iter().any(|(name, inner)| name != "rejectedPlans" && scans(inner, state))
        }
        Bson::Array(stages) => stages.iter().any(|stage| scans(stage, state)),
        _ => false,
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
