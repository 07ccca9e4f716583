//! Operations as text in and JSON out. The command and the dashboard both stand on this, so they
//! take the same filters and show the same fields.

mod actions;
#[cfg(feature = "cli")]
pub mod cli;
mod dashboard;
pub(crate) mod duration;
pub(crate) mod input;
#[cfg_attr(not(feature = "mail"), path = "without_mail.rs")]
pub(crate) mod mail;
mod queries;
mod search;
pub(crate) mod time;
mod timers;
pub(crate) mod views;
mod why;

pub use self::dashboard::Dashboard;
use crate::{Error, Operator, limits};

/// A bus, an outbox, or both.
pub(crate) struct Admin<S = mongodb::ClientSession> {
    pub operator: Option<Operator<S>>,
    #[cfg(feature = "mail")]
    pub outbox: Option<crate::mail::Outbox<S>>,
    pub count_limit: u64,
}

pub(crate) type Answer<T = serde_json::Value> = Result<T, Refusal>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("{0}")]
    NotFound(String),
    #[error("the {0} has changed since it was shown; look at it again")]
    Stale(&'static str),
    #[error(transparent)]
    Failed(#[from] Error),
}

/// Adds sentences that tell what an answer leaves out, or what a change has not done.
pub(crate) fn with_notes(mut answer: serde_json::Value, notes: Vec<String>) -> serde_json::Value {
    if !notes.is_empty() {
        answer["notes"] = notes.into();
    }
    answer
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
