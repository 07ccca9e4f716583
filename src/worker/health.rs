//! Whether a worker can work, for readiness probes.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use super::Control;
use crate::common::task::lock;
use crate::{Error, Result};

/// Tells whether a worker can work. It is cheap to clone, and asking it touches no database.
#[derive(Clone)]
pub struct Health(Arc<Mutex<Weak<Control>>>);

impl Health {
    /// Succeeds while the worker runs, is not shutting down, and each of its parts got through to
    /// the database on its latest try. It fails within five seconds if the database stops
    /// answering, and while all of a mail worker's transports are down. It also fails while a
    /// subscriber [with history](crate::Subscriber::with_history) waits for its replay to begin.
    /// Handlers' failures and pauses do not count.
    pub fn check(&self) -> Result<()> {
        let problem = match lock(&self.0).upgrade() {
            None => "it is not running".into(),
            Some(control) if control.stop.is_cancelled() => "it is shutting down".into(),
            Some(control) => match lock(&control.troubles.0).first_key_value() {
                None => return Ok(()),
                Some(((part, step), trouble)) => format!("the step `{step}` of `{part}` {trouble}"),
            },
        };
        Err(Error::Unready { problem })
    }

    pub(super) fn unstarted() -> Self {
        Self(Arc::default())
    }

    /// Whether anybody besides the worker holds a clone of this handle.
    pub(super) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    pub(super) fn follow(&self, control: &Arc<Control>) {
        *lock(&self.0) = Arc::downgrade(control);
    }
}

/// What is wrong with each step of each part.
#[derive(Default)]
pub(super) struct Troubles(Mutex<BTreeMap<(String, &'static str), String>>);

impl Troubles {
    pub fn expect_claim(&self, part: &str) {
        lock(&self.0).insert((part.into(), "claim"), "has not been answered yet".into());
    }

    /// Records the latest result of a step that its part retries until it succeeds.
    pub fn note<T>(&self, part: &str, step: &'static str, result: &Result<T>) {
        self.set(part, step, result.as_ref().err().map(|error| format!("failed: {error}")));
    }

    pub fn set(&self, part: &str, step: &'static str, problem: Option<String>) {
        let mut all = lock(&self.0);
        match problem {
            None => all.retain(|at, _| (at.0.as_str(), at.1) != (part, step)),
            Some(problem) => drop(all.insert((part.into(), step), problem)),
        }
    }
}

opaque_debug!(Health);
