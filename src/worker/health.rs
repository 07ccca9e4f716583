//! Whether a worker can work, for readiness probes.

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
            Some(control) => match lock(&control.troubles).first_key_value() {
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

opaque_debug!(Health);
