//! Stores the outcomes of records, many at a time.

use std::sync::Arc;

use async_trait::async_trait;
use futures::future::join_all;

use super::store::{RecordChange, RecordSettlement, Records};
use crate::common::task::{DATABASE_WAIT, detached};
use crate::worker::Flush;
use crate::{Error, Failure, Result};

/// What became of a settlement.
#[derive(Clone)]
pub(super) enum Settled {
    Stored,
    /// Its lease was gone.
    Lost,
    /// The collection refused it, and the record has failed instead.
    Refused(Failure),
}

pub(super) struct RecordSettler(pub Arc<Records>);

#[async_trait]
impl Flush for RecordSettler {
    type Item = RecordSettlement;
    type Answer = Result<Settled, Arc<Error>>;

    async fn flush(self: Arc<Self>, batch: Vec<RecordSettlement>) -> Vec<Self::Answer> {
        match self.write(batch.clone()).await {
            Ok(stored) => stored.into_iter().map(Ok).collect(),
            Err(error) if error.may_be_caused_by_one_document() => {
                join_all(Vec::from_iter(batch.into_iter().map(|one| self.write_alone(one)))).await
            }
            Err(error) => vec![Err(Arc::new(error)); batch.len()],
        }
    }
}

impl RecordSettler {
    async fn write(&self, batch: Vec<RecordSettlement>) -> Result<Vec<Settled>> {
        let records = self.0.clone();
        let stored = detached(DATABASE_WAIT, async move { records.settle(&batch).await }).await?;
        Ok(stored.into_iter().map(|it| if it { Settled::Stored } else { Settled::Lost }).collect())
    }

    /// Stores one outcome. If the collection refuses the write, the record is marked as failed
    /// instead, since it would otherwise run again.
    async fn write_alone(&self, one: RecordSettlement) -> Result<Settled, Arc<Error>> {
        let error = match self.write(vec![one.clone()]).await {
            Err(error) if error.is_refusal() => error,
            written => return Ok(written?.pop().unwrap_or(Settled::Lost)),
        };
        let now = self.0.clock.now();
        let failure = Failure::new("fatal", format!("its outcome was not stored: {error}"), now);
        let change = RecordChange::Other(self.0.failed(&failure.message, now));
        Ok(match self.write(vec![RecordSettlement { change, ..one }]).await?[..] {
            [Settled::Stored] => Settled::Refused(failure),
            _ => Settled::Lost,
        })
    }
}
