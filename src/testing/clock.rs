//! A clock that moves by hand.

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use crate::Clock;
use crate::common::clock::Timestamp;
use crate::common::task::lock;

/// A clock that stands still until it is advanced. Clones show the same time.
///
/// Delays, retries, leases and retention follow it. Handlers' timeouts follow Tokio's clock.
#[derive(Clone, Debug)]
pub struct ManualClock(Arc<Mutex<Timestamp>>);

impl ManualClock {
    /// A clock that shows the present.
    pub fn new() -> Self {
        Self::at(SystemTime::now())
    }

    /// A clock that shows `time`, to the millisecond.
    pub fn at(time: SystemTime) -> Self {
        Self(Arc::new(Mutex::new(time.into())))
    }

    /// Moves the clock ahead.
    pub fn advance(&self, span: Duration) {
        let mut now = lock(&self.0);
        *now = *now + span;
    }
}

impl Default for ManualClock {
    fn default() -> Self {
        Self::new()
    }
}

impl Clock for ManualClock {
    fn now(&self) -> SystemTime {
        (*lock(&self.0)).into()
    }
}
