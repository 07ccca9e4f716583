//! Wakes workers through a change stream.
//!
//! A change is only a hint, and polling is the fallback. So a stream that broke or ended is never
//! resumed: a fresh one is opened after a pause, and everybody is woken to cover the gap.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use mongodb::Collection;
use mongodb::bson::{Document, doc};
use tokio::time::Instant;

use crate::Result;
use crate::task::{DATABASE_WAIT, detached};
use crate::worker::{Control, OUTAGE_BACKOFF, Part};

/// A stream that has lived this long was healthy, so the pauses start over.
const HEALTHY_AGE: Duration = Duration::from_secs(10);

pub(crate) struct Watch {
    pub collection: Collection<Document>,
    /// Matches the changes that may make work due.
    pub filter: Document,
    /// Called with the `_id` of a changed document, or with `None` if anything may have changed.
    pub wake: Box<dyn Fn(Option<&str>) + Send + Sync>,
}

#[async_trait]
impl Part for Watch {
    async fn run(self: Arc<Self>, control: Arc<Control>) -> Result<()> {
        if !control.draining {
            // Left to end by itself, so that shutdown neither waits for the driver nor drops it.
            tokio::spawn(self.keep_watching(control));
        }
        Ok(())
    }
}

impl Watch {
    async fn keep_watching(self: Arc<Self>, control: Arc<Control>) {
        let mut breaks = 0_u32;
        loop {
            let opened = Instant::now();
            if let Err(error) = self.watch(&control).await
                && !control.stop.is_cancelled()
            {
                control.report_error(self.collection.name(), "watch", &error);
            }
            breaks = if opened.elapsed() > HEALTHY_AGE { 1 } else { breaks.saturating_add(1) };
            if !control.rest(OUTAGE_BACKOFF.delay(breaks)).await {
                return;
            }
        }
    }

    async fn watch(&self, control: &Control) -> Result<()> {
        let filter = doc! { "$or": [&self.filter, { "operationType": "invalidate" }] };
        let pipeline = [doc! { "$match": filter }, doc! { "$project": { "documentKey": 1 } }];
        let collection = self.collection.clone();
        let opening = async move { Ok(collection.watch().pipeline(pipeline).await?) };
        let mut stream = detached(DATABASE_WAIT, opening).await?.with_type::<Document>();
        (self.wake)(None);
        while stream.is_alive() && !control.stop.is_cancelled() {
            let change;
            // The server answers every second, with or without a change.
            (change, stream) =
                detached(DATABASE_WAIT, async move { Ok((stream.next_if_any().await?, stream)) })
                    .await?;
            if let Some(change) = change {
                let key = change.get_document("documentKey").ok();
                (self.wake)(key.and_then(|key| key.get_str("_id").ok()));
            }
        }
        Ok(())
    }
}
