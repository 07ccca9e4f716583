//! The event of every row, and the record of what the handlers did with it.

use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use relaybus::Event;
use serde::{Deserialize, Serialize};

/// 200 bytes of JSON, give or take the digits.
#[derive(Clone, Serialize, Deserialize)]
pub struct Tick {
    pub n: u32,
    pub key: Option<u32>,
    pub padding: String,
}

impl Tick {
    pub fn new(n: u32, keys: Option<u32>) -> Self {
        Self { n, key: keys.map(|keys| n % keys), padding: "x".repeat(166) }
    }
}

impl Event for Tick {
    const NAME: &str = "tick";

    fn key(&self) -> Option<String> {
        self.key.map(|key| key.to_string())
    }
}

/// Microseconds, on a clock that all processes share.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64
}

#[derive(Clone, Default)]
pub struct Seen(Arc<Mutex<Record>>);

#[derive(Default)]
struct Record {
    calls: Vec<(u64, u32)>,
    has_succeeded: Vec<bool>,
    succeeded: u32,
}

impl Seen {
    /// A handler has got item `n`.
    pub fn call(&self, n: u32) {
        self.0.lock().unwrap().calls.push((now(), n));
    }

    /// A handler has succeeded with item `n`.
    pub fn succeed(&self, n: u32) {
        let Record { has_succeeded, succeeded, .. } = &mut *self.0.lock().unwrap();
        has_succeeded.resize(has_succeeded.len().max(n as usize + 1), false);
        *succeeded += u32::from(!std::mem::replace(&mut has_succeeded[n as usize], true));
    }

    /// Both at once.
    pub fn note(&self, n: u32) {
        self.call(n);
        self.succeed(n);
    }

    /// How many different items a handler has succeeded with.
    pub fn succeeded(&self) -> u32 {
        self.0.lock().unwrap().succeeded
    }

    pub fn take_calls(&self) -> Vec<(u64, u32)> {
        std::mem::take(&mut self.0.lock().unwrap().calls)
    }
}
