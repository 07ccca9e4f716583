//! An event in the JSON format of [CloudEvents 1.0](https://github.com/cloudevents/spec).

use serde::Serialize;
use serde_json::value::RawValue;

use crate::common::clock::Timestamp;
use crate::{Context, TraceContext};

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
    /// The extensions that it has. The format allows only plain values, and no integer beyond 32 bits.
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
            // The standard `sequence` counts for the whole source.
            ("keysequence", sequence.as_deref()),
            ("tenant", cx.tenant()),
            ("causationid", cx.causation_id()),
            ("traceparent", cx.trace().map(TraceContext::traceparent)),
            ("tracestate", cx.trace().and_then(TraceContext::tracestate)),
            ("headers", headers.as_deref()),
        ];
        let present =
            extensions.into_iter().filter_map(|(name, value)| Some((name.into(), value?.into())));
        Ok(Self {
            specversion: "1.0",
            id: cx.event_id(),
            source,
            event_type: cx.event_type(),
            time: Timestamp::from(cx.published_at()).to_string(),
            datacontenttype: "application/json",
            correlationid: cx.correlation_id(),
            extensions: present.collect(),
            data: serde_json::from_str(cx.payload_json())?,
        })
    }
}
