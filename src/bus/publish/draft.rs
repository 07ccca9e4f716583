//! An event on its way to being published.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use crate::common::lineage::{self, Lineage};
use crate::common::payload::Payload;
use crate::store::{EventTemplate, header_bytes};
use crate::{Error, Event, Headers, Result, TraceContext, limits};

/// An event of any type with its options, for [`publish_all`](crate::Tx::publish_all).
#[derive(Clone)]
#[must_use]
pub struct Draft {
    payload: Result<Payload, String>,
    pub(super) options: Options,
}

#[derive(Clone, Default)]
pub(in crate::bus) struct Options {
    pub event_type: Cow<'static, str>,
    pub former_names: &'static [&'static str],
    pub id: Option<String>,
    pub key: Option<String>,
    pub tenant: Option<String>,
    pub subjects: Vec<String>,
    /// The labels that `caused_by` has added. `Draft::check` adds those of the subjects.
    pub lineage: Lineage,
    pub delay: Option<Duration>,
    pub headers: Headers,
    pub correlation_id: Option<String>,
    pub causation_id: Option<String>,
    pub trace: Option<TraceContext>,
}

/// Defines the methods that set an event's options, for a type with an `options` method.
macro_rules! event_options {
    () => {
        /// Publishes under an id of your own. Publishing the same type, key and payload under it
        /// again is a duplicate and stores nothing; anything else is an
        /// [error](crate::Error::IdReused). That holds until the event is purged.
        pub fn id(mut self, id: impl Into<String>) -> Self {
            self.options().id = Some(id.into());
            self
        }

        /// Orders the event by this key instead of its [own](crate::Event::key).
        pub fn key(mut self, key: impl Into<String>) -> Self {
            self.options().key = Some(key.into());
            self
        }

        /// Publishes the event without a key.
        pub fn unkeyed(mut self) -> Self {
            self.options().key = None;
            self
        }

        /// Names the event's tenant instead of its [own](crate::Event::tenant).
        pub fn tenant(mut self, tenant: impl Into<String>) -> Self {
            self.options().tenant = Some(tenant.into());
            self
        }

        /// Names a person that the event is about, beside its own [subjects](crate::Event::subjects).
        pub fn about(mut self, subject: impl Into<String>) -> Self {
            self.options().subjects.push(subject.into());
            self
        }

        /// Delivers the event no sooner than this. Until then it can be cancelled, and it holds
        /// back the later events of its key. For a timeout or a reminder, [set a timer](crate::Tx::set_timer).
        pub fn delay(mut self, delay: std::time::Duration) -> Self {
            self.options().delay = Some(delay);
            self
        }

        /// Sets a header.
        pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
            self.options().headers.insert(name.into(), value.into());
            self
        }

        /// Sets the [correlation id](crate::Context::correlation_id).
        pub fn correlation_id(mut self, id: impl Into<String>) -> Self {
            self.options().correlation_id = Some(id.into());
            self
        }

        /// Sets the [causation id](crate::Context::causation_id). If it is the id of a retained
        /// event, an erasure of that event's data erases this event too.
        pub fn causation_id(mut self, id: impl Into<String>) -> Self {
            self.options().causation_id = Some(id.into());
            self
        }

        /// Carries on a handled event's correlation id, trace, tenant and subjects, with that event as the cause.
        /// What the event has of its own stays. Only a batch handler needs this, and a task that a handler has spawned.
        pub fn caused_by(mut self, cx: &$crate::Context) -> Self {
            let options = self.options();
            options.correlation_id.get_or_insert_with(|| cx.correlation_id().into());
            options.causation_id.get_or_insert_with(|| cx.event_id().into());
            options.trace = options.trace.take().or_else(|| cx.trace().cloned());
            options.lineage.extend(cx.passed_on());
            options.tenant = options.tenant.take().or_else(|| cx.tenant().map(Into::into));
            self
        }

        /// Stores this trace context with the event, in place of the current span's or the cause's.
        pub fn trace(mut self, trace: $crate::TraceContext) -> Self {
            self.options().trace = Some(trace);
            self
        }
    };
}
pub(super) use event_options;

impl Draft {
    /// Encodes `event`. If it cannot be stored, publishing says so.
    pub fn new<E: Event>(event: &E) -> Self {
        let options = Options {
            event_type: E::NAME.into(),
            former_names: E::FORMER_NAMES,
            key: event.key(),
            tenant: event.tenant(),
            subjects: event.subjects(),
            ..Options::default()
        };
        Self { payload: Payload::encode(event), options }
    }

    /// An event whose type is named at run time. The payload is JSON text, or a `serde_json::Value`. If it
    /// is no JSON, publishing says so.
    pub fn json(event_type: impl Into<String>, payload: impl fmt::Display) -> Self {
        let options = Options { event_type: event_type.into().into(), ..Options::default() };
        Self { payload: Payload::of_json(&payload.to_string()), options }
    }

    fn options(&mut self) -> &mut Options {
        &mut self.options
    }

    event_options!();

    /// Converts the draft for a timer or a schedule, which publishes it later. It gets
    /// `default_key` if it has no key of its own.
    pub(in crate::bus) fn into_template(
        self,
        default_key: Option<String>,
    ) -> Result<EventTemplate> {
        let (payload, options) = self.check()?;
        if options.id.is_some() || options.delay.is_some() {
            let problem =
                "a timer or a schedule gives it its id and its time; drop `id` and `delay`";
            return Err(Error::invalid("event", problem));
        }
        let no_key = "a timer belongs to a key; give the event one, or name it with `Draft::key`";
        Ok(EventTemplate {
            event_type: options.event_type.into(),
            former_names: options.former_names.iter().map(|name| name.to_string()).collect(),
            key: options.key.or(default_key).ok_or_else(|| Error::invalid("event", no_key))?,
            tenant: options.tenant,
            headers: options.headers,
            trace: options.trace,
            correlation_id: options.correlation_id,
            causation_id: options.causation_id,
            payload: payload.json,
            sealed: None,
            lineage: options.lineage,
        })
    }

    pub(in crate::bus) fn check(self) -> Result<Checked> {
        let Self { payload, mut options } = self;
        options.lineage.extend(lineage::of_subjects(&options.subjects)?);
        let Options { event_type, headers, .. } = &options;
        limits::check_name("event type", event_type)?;
        let ids = [
            ("event id", &options.id),
            ("key", &options.key),
            ("tenant", &options.tenant),
            ("correlation id", &options.correlation_id),
            ("causation id", &options.causation_id),
        ];
        let ids = ids.into_iter().filter_map(|(what, id)| Some((what, id.as_ref()?)));
        for (what, id) in ids.chain(headers.keys().map(|name| ("header name", name))) {
            limits::check_id(what, id, limits::ID_BYTES)?;
        }
        limits::check_range("number of headers", headers.len(), 0..=limits::HEADERS)?;
        limits::check_range("bytes of headers", header_bytes(headers), 0..=limits::HEADER_BYTES)?;
        let delay = options.delay.unwrap_or_default();
        limits::check_range("delay", delay, Duration::ZERO..=limits::DELAY)?;
        let payload = payload.map_err(|problem| match *event_type {
            Cow::Borrowed(event_type) => Error::Payload { event_type, problem },
            Cow::Owned(_) => Error::invalid("payload", problem),
        })?;
        Ok((payload, options))
    }
}

/// An event that has passed its checks.
pub(in crate::bus) type Checked = (Payload, Options);

/// Checks drafts one by one, so that no more are encoded once a limit has been passed.
pub(super) fn check_batch(drafts: impl IntoIterator<Item = Draft>) -> Result<Vec<Checked>> {
    let mut checked = Vec::new();
    let mut bytes = 0;
    for draft in drafts {
        let (payload, options) = draft.check()?;
        bytes += payload.json.len() + header_bytes(&options.headers);
        checked.push((payload, options));
        let excess = if checked.len() > limits::BATCH_EVENTS {
            format!("{} events", limits::BATCH_EVENTS)
        } else if bytes > limits::BATCH_BYTES {
            format!("{} bytes", limits::BATCH_BYTES)
        } else {
            continue;
        };
        return Err(Error::invalid("batch", format!("it has more than {excess}; split it")));
    }
    Ok(checked)
}

impl<E: Event> From<E> for Draft {
    fn from(event: E) -> Self {
        Self::new(&event)
    }
}

/// What can be published: an [`Event`], a reference to one, or a [`Draft`]. The compiler infers
/// `M`, which keeps the three apart.
#[diagnostic::on_unimplemented(note = "implement `relaybus::Event` for the type that you publish")]
pub trait IntoDraft<M> {
    /// Encodes the event.
    fn into_draft(self) -> Draft;
}

#[derive(Debug)]
pub enum Owned {}

#[derive(Debug)]
pub enum Lent {}

impl<E: Event> IntoDraft<Owned> for E {
    fn into_draft(self) -> Draft {
        Draft::new(&self)
    }
}

impl<E: Event> IntoDraft<Lent> for &E {
    fn into_draft(self) -> Draft {
        Draft::new(self)
    }
}

impl IntoDraft<Draft> for Draft {
    fn into_draft(self) -> Draft {
        self
    }
}

impl fmt::Debug for Draft {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Draft")
            .field("event_type", &self.options.event_type)
            .finish_non_exhaustive()
    }
}
