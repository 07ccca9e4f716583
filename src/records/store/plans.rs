//! Queries about the collection's indexes.

use std::time::SystemTime;

use futures::TryStreamExt;
use mongodb::IndexModel;
use mongodb::bson::{Bson, Document, doc};
use mongodb::options::ReadPreference;

use super::Records;
use crate::Result;
use crate::mongo::has_same_keys;

impl Records {
    pub async fn create_missing(&self, mut wanted: Vec<IndexModel>) -> Result<()> {
        // Listing fails if there is no collection yet. Creating then shows any other cause.
        if let Ok(present) = self.collection.list_indexes().await {
            let present: Vec<_> = present.try_collect().await?;
            wanted.retain(|index| !present.iter().any(|other| has_same_keys(index, other)));
        }
        if !wanted.is_empty() {
            self.collection.create_indexes(wanted).await?;
        }
        Ok(())
    }

    pub async fn would_scan(&self, filter: &Document, sort: Document) -> Result<bool> {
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
