//! Operations as text in and JSON out. The command and the dashboard both stand on this, so they
//! take the same filters and show the same fields.

mod actions;
mod dashboard;
pub(crate) mod input;
pub(crate) mod mail;
mod queries;
pub(crate) mod span;
pub(crate) mod time;
pub(crate) mod views;

pub use self::dashboard::Dashboard;
use crate::mail::Outbox;
use crate::{Error, Operator};

/// A bus, an outbox, or both.
pub(crate) struct Admin<S> {
    pub operator: Option<Operator<S>>,
    pub outbox: Option<Outbox<S>>,
    pub count_limit: u64,
}

pub(crate) type Answer<T = serde_json::Value> = Result<T, Refusal>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("{0}")]
    NotFound(String),
    #[error("the delivery has changed since it was shown; look at it again")]
    Stale,
    #[error(transparent)]
    Failed(#[from] Error),
}

impl<S: Send + 'static> Admin<S> {
    pub fn operator(&self) -> Answer<Operator<S>> {
        let missing = "there is no bus here; check the database and the collection prefix";
        let operator = self.operator.clone().ok_or_else(|| Refusal::NotFound(missing.into()))?;
        Ok(operator.count_up_to(self.count_limit))
    }

    pub fn outbox(&self) -> Answer<&Outbox<S>> {
        let missing = "there is no outbox here; check the database and the collection prefix";
        self.outbox.as_ref().ok_or_else(|| Refusal::NotFound(missing.into()))
    }
}
