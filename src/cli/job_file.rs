//! A mail as a JSON file.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::SystemTime;
use std::{fmt, io};

use base64::prelude::{BASE64_STANDARD, Engine};
use mongodb::bson::DateTime;
use serde::{Deserialize, Deserializer, de};

use crate::clock::Timestamp;
use crate::mail::{Attachment, Mail, MailBuilder, Priority, text};
use crate::{Error, Result, payload};

pub(super) const HELP: &str = "\
Fields:
  from, to, cc, bcc, replyTo   One address or a list, as \"a@example.com\" or \"Name <a@example.com>\"
  subject, text, html          Ready content
  template, context, locale    Or a template's name, an object of its values, and a language
  headers                      An object of further headers
  attachments                  A list of {filename, contentType, contentId, and base64 content or ref}
  idempotencyKey               Enqueues the mail only once
  priority                     high, normal or low
  scheduledAt, expiresAt       Times such as 2030-01-31T09:00:00Z
  tenant (or tenantId), correlationId, maxAttempts";

const MAX_FILE_BYTES: usize = 4 * 1024 * 1024;

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    rename_all = "camelCase",
    expecting = "a JSON object with a mail's fields"
)]
struct JobFile {
    from: Option<Addresses>,
    to: Option<Addresses>,
    cc: Option<Addresses>,
    bcc: Option<Addresses>,
    reply_to: Option<Addresses>,
    subject: Option<String>,
    text: Option<String>,
    html: Option<String>,
    template: Option<String>,
    context: Option<serde_json::Map<String, serde_json::Value>>,
    locale: Option<String>,
    headers: Option<BTreeMap<String, String>>,
    attachments: Option<Vec<AttachmentField>>,
    idempotency_key: Option<String>,
    priority: Option<Priority>,
    scheduled_at: Option<String>,
    expires_at: Option<String>,
    #[serde(alias = "tenant")]
    tenant_id: Option<String>,
    correlation_id: Option<String>,
    max_attempts: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct AttachmentField {
    filename: String,
    content_type: Option<String>,
    content_id: Option<String>,
    content: Option<String>,
    #[serde(rename = "ref")]
    reference: Option<String>,
}

struct Addresses(Vec<String>);

impl<'de> Deserialize<'de> for Addresses {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct OneOrMany;

        impl<'de> de::Visitor<'de> for OneOrMany {
            type Value = Vec<String>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an address or a list of addresses")
            }

            fn visit_str<E>(self, one: &str) -> Result<Self::Value, E> {
                Ok(vec![one.into()])
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, many: A) -> Result<Self::Value, A::Error> {
                Vec::deserialize(de::value::SeqAccessDeserializer::new(many))
            }
        }

        deserializer.deserialize_any(OneOrMany).map(Self)
    }
}

pub(super) fn read(path: &Path) -> Result<Mail> {
    let json = match path.to_str() {
        Some("-") => text::read(io::stdin(), MAX_FILE_BYTES),
        _ => text::read_file(path, MAX_FILE_BYTES),
    };
    let json = json.map_err(|error| Error::invalid("job file", error.to_string()))?;
    // Serde would take a list for the fields in their order.
    if !json.trim_start().starts_with('{') {
        return Err(Error::invalid(
            "job file",
            "it must hold one JSON object, with a mail's fields",
        ));
    }
    payload::decode::<JobFile>(&json)
        .map_err(|problem| Error::invalid("job file", problem))?
        .into_mail()
}

/// Applies `set` to each of the values that a field has.
fn with<T>(
    mail: MailBuilder,
    values: impl IntoIterator<Item = T>,
    set: fn(MailBuilder, T) -> MailBuilder,
) -> MailBuilder {
    values.into_iter().fold(mail, set)
}

impl JobFile {
    fn into_mail(self) -> Result<Mail> {
        let mut mail = match (self.template, self.context) {
            (Some(template), context) => Mail::template(template, &context),
            (None, None) => MailBuilder::blank(),
            (None, Some(_)) => {
                return Err(Error::invalid("context", "there is no `template` to use it"));
            }
        };
        let each = |field: Option<Addresses>| field.map_or_else(Vec::new, |addresses| addresses.0);
        let [from]: [String; 1] = each(self.from)
            .try_into()
            .map_err(|_| Error::invalid("`from` address", "give exactly one"))?;
        mail = mail.from(from);
        mail = with(mail, each(self.to), MailBuilder::to);
        mail = with(mail, each(self.cc), MailBuilder::cc);
        mail = with(mail, each(self.bcc), MailBuilder::bcc);
        mail = with(mail, each(self.reply_to), MailBuilder::reply_to);
        mail = with(mail, self.subject, MailBuilder::subject);
        mail = with(mail, self.text, MailBuilder::text);
        mail = with(mail, self.html, MailBuilder::html);
        mail = with(mail, self.locale, MailBuilder::locale);
        mail = with(mail, self.headers.unwrap_or_default(), |mail, (name, value)| {
            mail.header(name, value)
        });
        mail = with(mail, self.idempotency_key, MailBuilder::idempotency_key);
        mail = with(mail, self.priority, MailBuilder::priority);
        mail = with(mail, time("scheduledAt", self.scheduled_at)?, MailBuilder::scheduled_at);
        mail = with(mail, time("expiresAt", self.expires_at)?, MailBuilder::expires_at);
        mail = with(mail, self.tenant_id, MailBuilder::tenant);
        mail = with(mail, self.correlation_id, MailBuilder::correlation_id);
        mail = with(mail, self.max_attempts, MailBuilder::max_attempts);
        for field in self.attachments.unwrap_or_default() {
            mail = mail.attach(field.into_attachment()?);
        }
        mail.build()
    }
}

fn time(field: &'static str, text: Option<String>) -> Result<Option<SystemTime>> {
    let form = || Error::invalid(field, "write it with its time zone, like 2030-01-31T09:00:00Z");
    let parsed = text
        .map(|text| DateTime::parse_rfc3339_str(text.trim()).map_err(|_| form()))
        .transpose()?;
    Ok(parsed.map(|time| Timestamp(time.timestamp_millis()).into()))
}

impl AttachmentField {
    fn into_attachment(self) -> Result<Attachment> {
        let content_type = self.content_type.unwrap_or_else(|| "application/octet-stream".into());
        let attachment = match (self.content, self.reference) {
            (Some(content), None) => {
                let bytes =
                    BASE64_STANDARD.decode(content.replace(|c: char| c.is_ascii_whitespace(), ""));
                let bytes = bytes
                    .map_err(|_| Error::invalid("attachment", "its `content` must be base64"))?;
                Attachment::bytes(self.filename, content_type, bytes)
            }
            (None, Some(reference)) => {
                Attachment::reference(self.filename, content_type, reference)
            }
            _ => return Err(Error::invalid("attachment", "give it either `content` or `ref`")),
        };
        Ok(self.content_id.into_iter().fold(attachment, Attachment::inline))
    }
}
