//! What an erasure does with a payload and its headers, whether they are an event's, a timer's or a schedule's.

use serde::Serialize;
use serde_json::value::RawValue;

use crate::common::erasure::{Action, DataItem, ErasureTally, ErasureTerms, exported_json};
use crate::common::lineage::{Label, Lineage};
use crate::common::payload::blank;
use crate::store::Unopened;
use crate::{Error, Headers};

/// The contents of an event, a timer or a schedule, as an export shows them.
#[derive(Serialize)]
pub(super) struct ExportedContents<'e> {
    tenant: Option<&'e str>,
    subjects: Vec<&'e str>,
    headers: &'e Headers,
    payload: Option<Box<RawValue>>,
}

impl<'e> ExportedContents<'e> {
    pub fn new(
        tenant: Option<&'e str>,
        lineage: &'e Lineage,
        headers: &'e Headers,
        payload: &str,
    ) -> Self {
        Self {
            tenant,
            subjects: Label::Subject.among(lineage).collect(),
            headers,
            payload: exported_json(payload),
        }
    }
}

/// Whether sealed contents must be decrypted first. An export and an erasure of single fields have
/// to read them, but an erasure of whole payloads needs no sealing key.
pub(super) fn needs_opening(terms: &ErasureTerms) -> bool {
    terms.action == Action::Export || !terms.fields.is_empty()
}

pub(super) fn unopened(item: &DataItem, Unopened { why, .. }: Unopened) -> Error {
    Error::invalid(
        "request",
        format!("{item} cannot be read, since {why}; give this process the sealing keys"),
    )
}

/// Blanks `fields` in the payload and the headers, and returns whether that changed anything.
pub(super) fn blank_fields(
    fields: &[String],
    payload: &mut String,
    headers: &mut Headers,
    findings: &mut ErasureTally,
) -> bool {
    let before = (payload.clone(), headers.clone());
    let found = findings.fields_found.get_or_insert_default();
    for field in fields {
        let in_payload = blank::field(payload, field).map(|new| *payload = new);
        let in_headers = headers.get_mut(field).map(String::clear);
        found.extend(in_payload.or(in_headers).map(|()| field.clone()));
    }
    (&before.0, &before.1) != (&*payload, &*headers)
}
