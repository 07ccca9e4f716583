//! Spans with OpenTelemetry's names for messaging, and the links between them.
//!
//! A handler may run days after its publisher and share a call with other events. So its span is
//! the root of a trace, and links to the publisher's.

use tracing::field::Empty;
use tracing::{Span, info_span};

pub(crate) use self::context::{current_trace, link};

/// The span for publishing `count` events. `event_type` is `None` if they have different types.
pub(crate) fn send(event_type: Option<&str>, count: usize) -> Span {
    info_span!(
        "send",
        otel.name = %format_args!("send {}", event_type.unwrap_or("events")),
        otel.kind = "producer",
        otel.status_code = Empty,
        "error.type" = Empty,
        messaging.system = "relaybus",
        messaging.operation.name = "send",
        messaging.operation.type = "send",
        messaging.destination.name = event_type,
        messaging.message.id = Empty,
        messaging.batch.message_count = batch_size(count),
    )
}

/// One call of a handler, or one attempt at a mail.
pub(crate) struct ProcessSpan<'a> {
    /// The event type, mail queue or collection.
    pub destination: &'a str,
    pub subscriber: Option<&'a str>,
    pub id: Option<&'a str>,
    pub count: usize,
    pub attempt: u32,
}

impl ProcessSpan<'_> {
    pub fn span(self) -> Span {
        let Self { destination, subscriber, id, count, attempt } = self;
        info_span!(
            parent: None,
            "process",
            otel.name = %format_args!("process {destination}"),
            otel.kind = "consumer",
            otel.status_code = Empty,
            messaging.system = "relaybus",
            messaging.operation.name = "process",
            messaging.operation.type = "process",
            messaging.destination.name = destination,
            messaging.consumer.group.name = subscriber,
            messaging.message.id = id,
            messaging.batch.message_count = batch_size(count),
            relaybus.attempt = i64::from(attempt),
            "error.type" = Empty,
        )
    }
}

/// OpenTelemetry has only signed integers, and its layer exports an unsigned one as text.
fn batch_size(count: usize) -> Option<i64> {
    i64::try_from(count).ok().filter(|count| *count > 1)
}

/// Marks a span as failed. Only the error's code is recorded, since its text may quote the payload.
pub(crate) fn fail(span: &Span, code: &str) {
    span.record("otel.status_code", "error").record("error.type", code);
}

#[cfg(feature = "opentelemetry")]
mod context {
    use opentelemetry::trace::{SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId};
    use tracing::Span;
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    use crate::TraceContext;

    /// The context of the current span, if a tracer records it.
    pub(crate) fn current_trace() -> Option<TraceContext> {
        let context = Span::current().context();
        let span = context.span();
        let it = Some(span.span_context()).filter(|it| it.is_valid())?;
        let parent = format!("00-{}-{}-{:02x}", it.trace_id(), it.span_id(), it.trace_flags());
        // A state beyond the limit is dropped, as the standard allows.
        let with_state = TraceContext::new(&parent, Some(&it.trace_state().header()));
        with_state.or_else(|_| TraceContext::new(&parent, None)).ok()
    }

    pub(crate) fn link(span: &Span, trace: Option<&TraceContext>) {
        if let Some(linked) = trace.filter(|_| !span.is_disabled()).and_then(parse) {
            span.add_link(linked);
        }
    }

    fn parse(trace: &TraceContext) -> Option<SpanContext> {
        let mut parts = trace.traceparent().split('-').skip(1);
        Some(SpanContext::new(
            TraceId::from_hex(parts.next()?).ok()?,
            SpanId::from_hex(parts.next()?).ok()?,
            TraceFlags::new(u8::from_str_radix(parts.next()?, 16).ok()?),
            true,
            trace.tracestate().and_then(|state| state.parse().ok()).unwrap_or_default(),
        ))
    }
}

#[cfg(not(feature = "opentelemetry"))]
mod context {
    use crate::TraceContext;

    pub(crate) fn current_trace() -> Option<TraceContext> {
        None
    }

    pub(crate) fn link(_: &tracing::Span, _: Option<&TraceContext>) {}
}
