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
        let is_hex = |part: &str| part.bytes().all(|b| matches!(b, b'0'..=b'9' | b'a'..=b'f'));
        limits::check_id("traceparent", traceparent, limits::ID_BYTES)?;
        let lengths = traceparent.split('-').take(4).filter(|part| is_hex(part)).map(str::len);
        if !lengths.eq([2, 32, 16, 2]) {
            let form = "use 2, 32, 16 and 2 lower-case hex digits, joined by `-`";
            return Err(Error::invalid("traceparent", form));
        }
        let state = tracestate.filter(|state| !state.is_empty());
        state.map_or(Ok(()), |state| limits::check_id("tracestate", state, limits::ID_BYTES))?;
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
