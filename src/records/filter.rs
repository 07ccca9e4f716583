//! Which records belong to a worker, and which of them it claims first.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use mongodb::bson::Document;

use super::store::{Records, both};
use crate::{BoxError, Error, Result};

type FilterFn = dyn Fn() -> BoxFuture<'static, Result<Document, BoxError>> + Send + Sync;

#[derive(Clone, Default)]
pub(super) struct RecordFilter {
    pub fixed: Document,
    pub sort: Document,
    /// The user's function that makes a further filter for each claim.
    pub make: Option<Arc<FilterFn>>,
}

impl RecordFilter {
    pub async fn current(&self) -> Result<Document> {
        let Some(make) = &self.make else { return Ok(self.fixed.clone()) };
        let made = AssertUnwindSafe(async { make().await }).catch_unwind().await;
        let made = made.unwrap_or_else(|_| Err("it panicked".into()));
        let made = made.map_err(|error| Error::extension("claim filter", error))?;
        Ok(both(self.fixed.clone(), made))
    }

    /// Whether every claim reads the whole backlog, for want of an index.
    pub async fn would_scan(&self, records: &Records) -> Result<bool> {
        records.would_scan(&self.current().await?, self.sort.clone()).await
    }
}
