//! An event in the JSON format of [CloudEvents 1.0](https://github.com/cloudevents/spec).

use reqwest::Url;
use serde::Serialize;
use serde_json::value::RawValue;

use crate::common::clock::Timestamp;
use crate::{Context, Error, Result, TraceContext, limits};

#[derive(Serialize)]
pub(super) struct CloudEvent<'c> {
    specversion: &'static str,
    id: &'c str,
    source: &'c str,
    #[serde(rename = "type")]
    event_type: &'c str,
    time: String,
    datacontenttype: &'static str,
    correlationid: &'c str,
    /// The CloudEvents extension attributes. The format allows only scalar values, and no integer
    /// beyond 32 bits.
    #[serde(flatten)]
    extensions: serde_json::Map<String, serde_json::Value>,
    data: &'c RawValue,
}

impl<'c> CloudEvent<'c> {
    pub fn of(cx: &'c Context, source: &'c str) -> serde_json::Result<Self> {
        let sequence = cx.sequence().map(|it| it.to_string());
        let headers = Some(cx.headers())
            .filter(|it| !it.is_empty())
            .map(serde_json::to_string)
            .transpose()?;
        let extensions = [
            ("partitionkey", cx.key()),
            // The standard `sequence` attribute orders all events of a source, and ours orders only
            // those of one key.
            ("keysequence", sequence.as_deref()),
            ("tenant", cx.tenant()),
            ("causationid", cx.causation_id()),
            ("traceparent", cx.trace().map(TraceContext::traceparent)),
            ("tracestate", cx.trace().and_then(TraceContext::tracestate)),
            ("headers", headers.as_deref()),
        ];
        let present =
            extensions.into_iter().filter_map(|(name, value)| Some((name.into(), value?.into())));
        // The event of a timer or a tick is dated at its planned time, however late it fires. A
        // delayed event is dated at its publish, since the delay only postpones its delivery.
        let time = cx.planned_at().map_or(cx.published_at(), |it| it.min(cx.published_at()));
        Ok(Self {
            specversion: "1.0",
            id: cx.event_id(),
            source,
            event_type: cx.event_type(),
            time: Timestamp::from(time).to_string(),
            datacontenttype: "application/json",
            correlationid: cx.correlation_id(),
            extensions: present.collect(),
            data: serde_json::from_str(cx.payload_json())?,
        })
    }
}

/// The format asks for a URI reference that is not empty, and its SDKs refuse an event with any other.
pub(super) fn check_source(source: &str) -> Result<()> {
    const WHAT: &str = "CloudEvents source";
    limits::check_id(WHAT, source, limits::ID_BYTES)?;
    if is_uri_reference(source) {
        return Ok(());
    }
    let problem = "it is no URI reference; write it like /shop/orders, urn:shop:orders or \
                   https://shop.example.com, and percent-encode spaces and other characters";
    Err(Error::invalid(WHAT, problem))
}

/// `Url` silently repairs much of what RFC 3986 forbids. So this function checks the characters
/// itself, and uses `Url` only to check the structure.
fn is_uri_reference(text: &str) -> bool {
    let is_allowed = |b: u8| b.is_ascii_alphanumeric() || b"-._~:/?#@!$&'()*+,;=%".contains(&b);
    let is_escape = |rest: &str| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    // A colon before the first slash can only end a scheme.
    let has_scheme = text.split(['/', '?', '#']).next().is_some_and(|it| it.contains(':'));
    let base = Url::parse("relative://host/").ok().filter(|_| !has_scheme);
    text.bytes().all(is_allowed)
        && text.split('%').skip(1).all(is_escape)
        && ['#', '@'].iter().all(|it| text.matches(*it).count() <= 1)
        && Url::options().base_url(base.as_ref()).parse(text).is_ok()
}
