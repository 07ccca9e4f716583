//! Events, and what travels with them.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result, limits};

/// Something that happened, as a type that can be published and handled.
///
/// ```
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Placed { order: String, cents: i64 }
///
/// impl relaybus::Event for Placed {
///     const NAME: &str = "order.placed";
///     fn key(&self) -> Option<String> { Some(self.order.clone()) }
/// }
/// ```
pub trait Event: Serialize + DeserializeOwned + Send + 'static {
    /// The name that the event is stored under, so the Rust type can be renamed freely.
    const NAME: &str;

    /// Names that the event used to have. Events stored under them still reach its handlers.
    const FORMER_NAMES: &[&str] = &[];

    /// The key that orders this event. A subscriber gets the events of one key one at a time, in
    /// commit order. Events without a key have no order.
    fn key(&self) -> Option<String> {
        None
    }

    /// The customer or account that this event belongs to. A subscriber can serve tenants in turn, limit
    /// them and pause them. Without one, an event that a handler publishes has the tenant of the handled event.
    fn tenant(&self) -> Option<String> {
        None
    }

    /// The people that this event is about. Use opaque ids, which mean nothing without your own
    /// tables. Whatever the event's handlers publish, schedule or mail inherits these subjects, so
    /// that [an erasure](crate::Operator::erase_subject) finds it all.
    fn subjects(&self) -> Vec<String> {
        Vec::new()
    }
}

/// An event's name, then its former names.
pub(crate) fn names_of<E: Event>() -> impl Iterator<Item = &'static str> {
    std::iter::once(E::NAME).chain(E::FORMER_NAMES.iter().copied())
}

/// Text that travels beside a payload, by name.
pub type Headers = BTreeMap<String, String>;

/// A [W3C trace context](https://www.w3.org/TR/trace-context/), carried from a publisher to its
/// handlers and on to what they publish.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, serde::Deserialize)]
pub struct TraceContext {
    pub(crate) parent: String,
    pub(crate) state: Option<String>,
}

impl TraceContext {
    /// Takes the values of the `traceparent` and `tracestate` headers.
    pub fn new(traceparent: &str, tracestate: Option<&str>) -> Result<Self> {
        let traceparent = traceparent.trim();
        limits::check_id("traceparent", traceparent, limits::ID_BYTES)?;
        check_traceparent(traceparent).map_err(|problem| Error::invalid("traceparent", problem))?;
        let state = tracestate.filter(|state| !state.is_empty());
        if let Some(state) = state {
            limits::check_id("tracestate", state, limits::ID_BYTES)?;
        }
        Ok(Self { parent: traceparent.into(), state: state.map(Into::into) })
    }

    /// The value of the `traceparent` header.
    pub fn traceparent(&self) -> &str {
        &self.parent
    }

    /// The value of the `tracestate` header.
    pub fn tracestate(&self) -> Option<&str> {
        self.state.as_deref()
    }
}

/// The rules of the standard's sections 3.2.2 and 3.2.4.
fn check_traceparent(traceparent: &str) -> Result<(), &'static str> {
    const FORM: &str = "use 2, 32, 16 and 2 lower-case hex digits, joined by `-`";
    let is_hex = |part: &str, digits| {
        part.len() == digits && part.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'))
    };
    let is_zero = |id: &str| id.bytes().all(|b| b == b'0');

    let parts = Vec::from_iter(traceparent.split('-'));
    let [version, trace_id, parent_id, flags, ref more @ ..] = parts[..] else { return Err(FORM) };
    if !(is_hex(version, 2) && is_hex(trace_id, 32) && is_hex(parent_id, 16) && is_hex(flags, 2)) {
        return Err(FORM);
    }
    // Only a later version may have more fields.
    if !more.is_empty() && (version == "00" || !traceparent.bytes().all(|b| b.is_ascii_graphic())) {
        return Err(FORM);
    }
    if version == "ff" {
        return Err("the version `ff` is forbidden; begin a new trace in place of this one");
    }
    if is_zero(trace_id) || is_zero(parent_id) {
        return Err("an id of only zeros stands for no trace; pass no context then");
    }
    Ok(())
}
