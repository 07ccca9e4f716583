//! Queries about the collection's indexes.

use std::time::SystemTime;

use futures::TryStreamExt;
use mongodb::IndexModel;
use mongodb::bson::{Bson, Document, doc};
use mongodb::options::{IndexOptions, ReadPreference};

use super::Records;
use crate::mongo::has_same_keys;
use crate::{Error, Result};

impl Records {
    pub async fn create_missing(&self, wanted: Vec<IndexModel>) -> Result<()> {
        // Listing fails if the collection does not exist yet. If it failed for another reason,
        // creating the indexes reports that error.
        let present: Vec<_> = match self.collection.list_indexes().await {
            Ok(cursor) => cursor.try_collect().await?,
            Err(_) => Vec::new(),
        };
        let mut missing = Vec::new();
        for index in wanted {
            missing.extend(unless_present(index, &present)?);
        }
        if !missing.is_empty() {
            self.collection.create_indexes(missing).await?;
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

/// The index to create, unless the collection has one with its keys that every claim can use.
fn unless_present(mut wanted: IndexModel, present: &[IndexModel]) -> Result<Option<IndexModel>> {
    let options = |index: &IndexModel| index.options.clone().unwrap_or_default();
    // Queries have the collection's collation, which is also that of its `_id` index.
    let by_id = present.iter().map(options).find(|it| it.name.as_deref() == Some("_id_"));
    let default_collation = by_id.as_ref().and_then(collation);
    let is_complete = |it: &&IndexOptions| {
        it.partial_filter_expression.is_none()
            && it.sparse != Some(true)
            && collation(it) == default_collation
    };

    let twins = Vec::from_iter(present.iter().filter(|it| has_same_keys(&wanted, it)).map(options));
    if twins.iter().filter(is_complete).any(|it| it.hidden != Some(true)) {
        return Ok(None);
    }
    if let Some(hidden) = twins.iter().find(is_complete) {
        let name = hidden.name.as_deref().unwrap_or_default();
        let problem =
            format!("the index `{name}` is hidden, so claims cannot use it; unhide it or drop it");
        return Err(Error::Schema { problem });
    }
    if !twins.is_empty() {
        // An existing index with these keys probably has the default name, so the new index needs
        // another.
        let fields = Vec::from_iter(
            wanted.keys.iter().map(|(field, direction)| format!("{field}_{direction}")),
        );
        wanted.options =
            Some(IndexOptions::builder().name(format!("relaybus_{}", fields.join("_"))).build());
    }
    Ok(Some(wanted))
}

/// An index's collation as text that can be compared. The locale `simple` means no collation.
fn collation(index: &IndexOptions) -> Option<String> {
    index.collation.as_ref().filter(|it| it.locale != "simple").map(|it| format!("{it:?}"))
}

/// Whether a query plan has a collection scan or an in-memory sort, or uses an index that is not
/// partial and lacks the state field.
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
