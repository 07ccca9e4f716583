//! The handle that every operation starts from, and the ways in which an operation can fail.

use crate::{Error, Operator, limits};

/// The most reads that one answer runs concurrently: half of the driver's default connection pool.
pub(super) const READS_AT_ONCE: usize = 5;
/// How many of a key's events and timers `why` shows, and how many of an event's consequences are shown.
pub(super) const RELATED: usize = 20;

/// A bus, an outbox, or both.
pub(crate) struct Admin<S = mongodb::ClientSession> {
    pub operator: Option<Operator<S>>,
    #[cfg(feature = "mail")]
    pub outbox: Option<crate::mail::Outbox<S>>,
    pub count_limit: u64,
}

pub(crate) type Answer<T> = Result<T, Refusal>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("{0}")]
    NotFound(String),
    #[error("the {0} has changed since it was shown; look at it again")]
    Stale(&'static str),
    #[error(transparent)]
    Failed(#[from] Error),
}

impl<S> Clone for Admin<S> {
    fn clone(&self) -> Self {
        Self {
            operator: self.operator.clone(),
            #[cfg(feature = "mail")]
            outbox: self.outbox.clone(),
            count_limit: self.count_limit,
        }
    }
}

impl<S: Send + 'static> Admin<S> {
    pub fn new(operator: Option<Operator<S>>) -> Self {
        Self {
            operator,
            #[cfg(feature = "mail")]
            outbox: None,
            count_limit: limits::COUNT,
        }
    }

    pub fn operator(&self) -> Answer<Operator<S>> {
        let missing = "there is no bus here; check the database and the collection prefix";
        let operator = self.operator.clone().ok_or_else(|| Refusal::NotFound(missing.into()))?;
        Ok(operator.count_up_to(self.count_limit))
    }
}
