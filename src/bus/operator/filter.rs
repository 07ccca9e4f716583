//! Which deliveries or events an operator means.

use std::ops::Range;
use std::time::SystemTime;

use crate::common::clock::Timestamp;
use crate::common::pattern;
use crate::store::{DeliveryState, EventQuery, Listing, Route};
use crate::{Error, Result, limits};

const ALWAYS: Range<Timestamp> = Timestamp(0)..Timestamp::NEVER;

/// Selects events. Each call narrows the selection.
#[derive(Clone, Debug)]
#[must_use]
pub struct Events {
    about: EventFilter,
    cause: Option<String>,
    correlation: Option<String>,
}

/// Selects deliveries, for listing or repairing them. Each call narrows the selection.
///
/// An index serves the conditions on subscriber, state, key and event. The other conditions are
/// tested on each delivery that the index yields. So to search a large store by tenant, type or
/// time, list [`Events`] instead.
#[derive(Clone, Debug)]
#[must_use]
pub struct Deliveries {
    pub(super) subscriber: Option<String>,
    pub(super) event_id: Option<String>,
    states: Vec<DeliveryState>,
    failure_code: Option<String>,
    about: EventFilter,
}

/// The conditions on an event, which both [`Events`] and [`Deliveries`] can filter by.
#[derive(Clone, Debug)]
struct EventFilter {
    key: Option<String>,
    tenant: Option<String>,
    event_type: Option<String>,
    published: Range<Timestamp>,
}

impl EventFilter {
    const ANY: Self = Self { key: None, tenant: None, event_type: None, published: ALWAYS };

    fn check(&self, others: &[(&'static str, &Option<String>)]) -> Result<()> {
        self.event_type.as_deref().map_or(Ok(()), pattern::check)?;
        for (what, text) in [("key", &self.key), ("tenant", &self.tenant)].iter().chain(others) {
            text.as_ref().map_or(Ok(()), |text| limits::check_id(what, text, limits::ID_BYTES))?;
        }
        match self.published.start > self.published.end {
            true => Err(Error::invalid("time range", "`since` is after `until`; swap them")),
            false => Ok(()),
        }
    }

    fn types(&self) -> Option<Vec<String>> {
        self.event_type.clone().map(|name| vec![name])
    }
}

macro_rules! about_events {
    () => {
        /// Only those of this key.
        pub fn key(mut self, key: impl Into<String>) -> Self {
            self.about.key = Some(key.into());
            self
        }

        /// Only those of this tenant.
        pub fn tenant(mut self, tenant: impl Into<String>) -> Self {
            self.about.tenant = Some(tenant.into());
            self
        }

        /// Only those that were published under this name, or under any that a pattern such as
        /// `order.*` covers.
        pub fn event_type(mut self, name: impl Into<String>) -> Self {
            self.about.event_type = Some(name.into());
            self
        }

        /// Only those that were published at this time or later.
        pub fn since(mut self, time: SystemTime) -> Self {
            self.about.published.start = time.into();
            self
        }

        /// Only those that were published before this time.
        pub fn until(mut self, time: SystemTime) -> Self {
            self.about.published.end = time.into();
            self
        }
    };
}

impl Events {
    /// Every retained event.
    pub fn all() -> Self {
        Self { about: EventFilter::ANY, cause: None, correlation: None }
    }

    about_events!();

    /// Only those with this [causation id](crate::Context::causation_id).
    pub fn caused_by(self, event_id: impl Into<String>) -> Self {
        Self { cause: Some(event_id.into()), ..self }
    }

    /// Only those with this [correlation id](crate::Context::correlation_id).
    pub fn correlation_id(self, id: impl Into<String>) -> Self {
        Self { correlation: Some(id.into()), ..self }
    }

    pub(super) fn query(self, limit: usize) -> Result<EventQuery> {
        let Self { about, cause, correlation } = self;
        about.check(&[("causation id", &cause), ("correlation id", &correlation)])?;
        let types = about.types();
        let Range { start: since, end: until } = about.published;
        Ok(EventQuery {
            types,
            key: about.key,
            tenant: about.tenant,
            causes: cause.map(|id| vec![id]),
            correlation,
            since,
            until,
            ..EventQuery::latest(limit)
        })
    }
}

impl Deliveries {
    /// The deliveries of every subscriber.
    pub fn all() -> Self {
        let states = DeliveryState::ALL.into();
        Self {
            subscriber: None,
            event_id: None,
            states,
            failure_code: None,
            about: EventFilter::ANY,
        }
    }

    /// The deliveries of one subscriber.
    pub fn of(subscriber: impl Into<String>) -> Self {
        Self { subscriber: Some(subscriber.into()), ..Self::all() }
    }

    /// Only dead letters, whether or not they hold their key.
    pub fn dead(self) -> Self {
        self.states(&[DeliveryState::Dead, DeliveryState::Held])
    }

    /// Only those in this state.
    pub fn state(self, state: DeliveryState) -> Self {
        self.states(&[state])
    }

    /// Only those in one of these states.
    pub fn states(mut self, states: &[DeliveryState]) -> Self {
        self.states.retain(|state| states.contains(state));
        self
    }

    about_events!();

    /// Only those of this event.
    pub fn event(self, id: impl Into<String>) -> Self {
        Self { event_id: Some(id.into()), ..self }
    }

    /// Only those whose latest failure has this [code](crate::Failure::code).
    pub fn failure_code(self, code: impl Into<String>) -> Self {
        Self { failure_code: Some(code.into()), ..self }
    }

    pub(super) fn names_states(&self) -> bool {
        self.states != DeliveryState::ALL
    }

    pub(super) fn listing(&self, subscriber: &str, limit: usize) -> Result<Listing> {
        let about = &self.about;
        about.check(&[("event id", &self.event_id), ("failure code", &self.failure_code)])?;
        Ok(Listing {
            route: about.key.as_deref().map(Route::of_key),
            tenant: about.tenant.clone(),
            types: about.types(),
            published: Some(about.published.clone()).filter(|times| *times != ALWAYS),
            failure_code: self.failure_code.clone(),
            ..Listing::of(subscriber, &self.states, limit)
        })
    }
}
