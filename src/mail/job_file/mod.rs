//! A mail as JSON: the command's job file, and the data of a job that another program adds to BullMQ.

mod attachment;
mod fields;

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use self::attachment::AttachmentField;
use self::fields::{AddressField, OneOrList, Scalar};
use crate::common::instant::instant;
use crate::common::payload::{self, named};
use crate::mail::{Mail, MailBuilder, Mailbox};
use crate::{Error, Result};

pub(crate) const MAX_BYTES: usize = 4 * 1024 * 1024;

#[derive(Default, Deserialize)]
#[serde(
    default,
    deny_unknown_fields,
    rename_all = "camelCase",
    expecting = "a JSON object with a mail's fields"
)]
struct JobFile {
    from: OneOrList<AddressField>,
    to: OneOrList<AddressField>,
    cc: OneOrList<AddressField>,
    bcc: OneOrList<AddressField>,
    reply_to: OneOrList<AddressField>,
    subject: Option<String>,
    text: Option<String>,
    html: Option<String>,
    template: Scalar,
    context: Option<serde_json::Map<String, Value>>,
    locale: Scalar,
    headers: Option<BTreeMap<String, Scalar>>,
    attachments: OneOrList<AttachmentField>,
    idempotency_key: Scalar,
    priority: Scalar,
    scheduled_at: Scalar,
    expires_at: Scalar,
    #[serde(alias = "tenant")]
    tenant_id: Scalar,
    subjects: OneOrList<Scalar>,
    correlation_id: Scalar,
    max_attempts: Scalar,
}

pub(crate) fn parse(json: &str) -> Result<Mail> {
    // Serde would also accept a JSON array, and read its items as the fields in their order.
    if !json.trim_start().starts_with('{') {
        return Err(Error::invalid(
            "job file",
            "it must hold one JSON object with a mail's fields, and begin with its `{`",
        ));
    }
    payload::decode::<JobFile>(json)
        .map_err(|problem| Error::invalid("job file", problem))?
        .into_mail()
}

/// The tenant of a job file that cannot be parsed as a mail, so that an erasure of the tenant still
/// finds the job.
#[cfg(feature = "bullmq")]
pub(crate) fn tenant_of(json: &str) -> Option<String> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct TenantFields {
        tenant_id: Option<Scalar>,
        tenant: Option<Scalar>,
    }
    let TenantFields { tenant_id, tenant } = serde_json::from_str(json).ok()?;
    let mut names = [tenant_id, tenant].into_iter().flatten().filter_map(|name| name.0);
    names.find(|name| name.len() <= crate::limits::ID_BYTES)
}

/// The subjects of a job file that cannot be parsed as a mail, so that an erasure of a subject
/// still finds the job.
#[cfg(feature = "bullmq")]
pub(crate) fn lineage_of(json: &str) -> crate::common::lineage::Lineage {
    #[derive(Deserialize)]
    struct Subjects {
        subjects: OneOrList<Scalar>,
    }
    let subjects =
        serde_json::from_str(json).map_or(Vec::new(), |Subjects { subjects }| subjects.0);
    subjects
        .iter()
        .filter_map(|id| Some(crate::common::lineage::Label::Subject.of(id.0.as_ref()?)))
        .collect()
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
        let mut mail = match (self.template.0, self.context) {
            (Some(template), context) => Mail::template(template.trim(), &context),
            (None, context) if context.as_ref().is_none_or(|it| it.is_empty()) => {
                MailBuilder::blank()
            }
            (None, _) => {
                return Err(Error::invalid("context", "there is no `template` to use it"));
            }
        };
        let [from]: [Mailbox; 1] = given(self.from)
            .try_into()
            .map_err(|_| Error::invalid("`from` address", "give exactly one"))?;
        mail = mail.from(from);
        mail = with(mail, given(self.to), MailBuilder::to);
        mail = with(mail, given(self.cc), MailBuilder::cc);
        mail = with(mail, given(self.bcc), MailBuilder::bcc);
        mail = with(mail, given(self.reply_to), MailBuilder::reply_to);
        mail = with(mail, self.subject, MailBuilder::subject);
        mail = with(mail, self.text, MailBuilder::text);
        mail = with(mail, self.html, MailBuilder::html);
        mail = with(mail, self.locale.0, MailBuilder::locale);
        mail = with(mail, self.idempotency_key.0, MailBuilder::idempotency_key);
        mail = with(mail, self.tenant_id.0, MailBuilder::tenant);
        mail = with(mail, self.subjects.0.into_iter().filter_map(|id| id.0), MailBuilder::about);
        mail = with(mail, self.correlation_id.0, MailBuilder::correlation_id);
        if let Some(name) = self.priority.0 {
            mail = mail.priority(named("priority", &name)?);
        }
        if let Some(time) = self.scheduled_at.0 {
            mail = mail.scheduled_at(instant("scheduledAt", &time)?);
        }
        if let Some(time) = self.expires_at.0 {
            mail = mail.expires_at(instant("expiresAt", &time)?);
        }
        if let Some(count) = self.max_attempts.0 {
            mail = mail.max_attempts(attempts(&count)?);
        }
        for (name, Scalar(value)) in self.headers.unwrap_or_default() {
            if let Some(value) = value {
                mail = mail.header(name, value);
            }
        }
        for (at, field) in self.attachments.0.into_iter().enumerate() {
            let at_place =
                |problem| Error::invalid("job file", format!("attachments[{at}]: {problem}"));
            mail = mail.attach(field.into_attachment().map_err(at_place)?);
        }
        mail.build()
    }
}

fn given(addresses: OneOrList<AddressField>) -> Vec<Mailbox> {
    addresses.0.into_iter().filter_map(|address| address.0).collect()
}

fn attempts(text: &str) -> Result<u32> {
    // Only one zero may follow the point, since "1.000" is a thousand in many countries.
    let whole = text.trim().trim_end_matches(".0");
    whole.parse().map_err(|_| {
        Error::invalid(
            "maxAttempts",
            format!("{:?} is no whole number from 1 up", format!("{text:.32}")),
        )
    })
}
