//! Which deliveries an operator means.

use crate::store::{Listing, Route, State};
use crate::{Result, limits};

/// Selects deliveries, for listing or repairing them. Each call narrows the selection.
#[derive(Clone, Debug)]
#[must_use]
pub struct Deliveries {
    pub(super) subscriber: Option<String>,
    states: Vec<State>,
    key: Option<String>,
    event_type: Option<String>,
    event_id: Option<String>,
}

impl Deliveries {
    /// The deliveries of every subscriber.
    pub fn all() -> Self {
        let states = State::ALL.into();
        Self { subscriber: None, states, key: None, event_type: None, event_id: None }
    }

    /// The deliveries of one subscriber.
    pub fn of(subscriber: impl Into<String>) -> Self {
        Self { subscriber: Some(subscriber.into()), ..Self::all() }
    }

    /// Only dead letters, whether or not they hold their key.
    pub fn dead(self) -> Self {
        self.states(&[State::Dead, State::Held])
    }

    /// Only those in this state.
    pub fn state(self, state: State) -> Self {
        self.states(&[state])
    }

    /// Only those of this key.
    pub fn key(self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// Only those of events that were published under this name.
    pub fn event_type(self, name: impl Into<String>) -> Self {
        Self { event_type: Some(name.into()), ..self }
    }

    /// Only those of this event.
    pub fn event(self, id: impl Into<String>) -> Self {
        Self { event_id: Some(id.into()), ..self }
    }

    pub(super) fn states(mut self, states: &[State]) -> Self {
        self.states.retain(|state| states.contains(state));
        self
    }

    pub(super) fn listing(&self, subscriber: &str, limit: usize) -> Result<Listing> {
        for (what, text) in
            [("key", &self.key), ("event type", &self.event_type), ("event id", &self.event_id)]
        {
            text.as_ref().map_or(Ok(()), |text| limits::check_id(what, text, limits::ID_BYTES))?;
        }
        Ok(Listing {
            subscriber: subscriber.into(),
            states: self.states.clone(),
            route: self.key.as_deref().map(Route::of_key),
            types: self.event_type.clone().map(|name| vec![name]),
            event_id: self.event_id.clone(),
            after: None,
            limit,
        })
    }
}
