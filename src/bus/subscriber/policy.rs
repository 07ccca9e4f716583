//! The settings that a subscriber runs under.

use std::sync::Arc;
use std::time::Duration;

use crate::store::Rates;
use crate::{Error, Retry};

pub(crate) struct Policy {
    pub id: Arc<str>,
    pub concurrency: usize,
    pub timeout: Option<Duration>,
    pub retry: Retry,
    pub hold_key_when_dead: bool,
    pub with_history: bool,
    pub group_commit: bool,
    pub batch_size: usize,
    pub is_fair: bool,
    pub rates: Rates,
    /// An error in the extra settings of a built-in subscriber, such as a relay. Registering fails
    /// with this error.
    pub refusal: Option<Error>,
}

impl Policy {
    pub const PLAIN_TIMEOUT: Duration = Duration::from_secs(60);

    pub(super) fn new(id: String, concurrency: usize) -> Self {
        Self {
            id: id.into(),
            concurrency,
            timeout: None,
            retry: Retry::default(),
            hold_key_when_dead: true,
            with_history: false,
            group_commit: true,
            batch_size: 256,
            is_fair: false,
            rates: Rates::default(),
            refusal: None,
        }
    }
}

/// Defines the setters that all subscribers share, for a type with a `policy` method.
macro_rules! subscriber_settings {
    () => {
        /// How many handlers run at once in this worker. The default is 16 for a plain subscriber,
        /// and 4 for a transactional one.
        pub fn concurrency(mut self, concurrency: usize) -> Self {
            self.policy().concurrency = concurrency;
            self
        }

        /// How long a handler may run. It is then dropped, which costs an attempt.
        ///
        /// The default is a minute for a plain subscriber. A transactional one's lease cannot be
        /// renewed while it runs, so its default and its limit are two thirds of the lease.
        pub fn timeout(mut self, timeout: std::time::Duration) -> Self {
            self.policy().timeout = Some(timeout);
            self
        }

        /// How failures are retried.
        pub fn retry(mut self, retry: $crate::Retry) -> Self {
            self.policy().retry = retry;
            self
        }

        /// Serves [tenants](crate::Event::tenant) in turn, and keeps any one of them from taking all of a
        /// worker's slots. Order per key still comes first. A batch or a commit then has one tenant.
        pub fn fair(mut self) -> Self {
            self.policy().is_fair = true;
            self
        }

        /// Starts at most `starts` deliveries in any `period`, evenly spaced, over all processes. A retry
        /// is a start too. An operator can [set another limit](crate::Operator::set_rate_limit).
        pub fn rate_limit(mut self, starts: u32, period: std::time::Duration) -> Self {
            self.policy().rates.all = Some($crate::Rate::new(starts, period));
            self
        }

        /// Like [`rate_limit`](Self::rate_limit), but for each tenant separately. It does not apply
        /// to events without a tenant.
        pub fn tenant_rate_limit(mut self, starts: u32, period: std::time::Duration) -> Self {
            self.policy().rates.each_tenant = Some($crate::Rate::new(starts, period));
            self
        }

        /// Makes a dead letter hold back its key until an operator requeues, buries or cancels it.
        /// This is the default, except for a mail subscriber.
        pub fn hold_key_when_dead(mut self) -> Self {
            self.policy().hold_key_when_dead = true;
            self
        }

        /// Lets a key's later events run although one has become a dead letter, for a subscriber
        /// that does not need strict order. A requeue then runs the dead letter after events that
        /// followed it.
        pub fn release_key_when_dead(mut self) -> Self {
            self.policy().hold_key_when_dead = false;
            self
        }

        /// Makes a new subscriber wait for a [replay](crate::Operator::replay), so that it gets the
        /// retained events before any later one. Its worker's [health](crate::Health) fails until that begins.
        /// If there are no earlier events, it starts by itself. This changes nothing once the subscriber exists.
        pub fn with_history(mut self) -> Self {
            self.policy().with_history = true;
            self
        }
    };
}
pub(crate) use subscriber_settings;
