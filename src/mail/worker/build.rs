//! From a job to a message: verify, render, attach, build.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::settings::{MailWorker, Resolver};
use super::unsent::{NextStep, Unsent};
use crate::common::clock::Timestamp;
use crate::common::failure;
use crate::common::handler::RetryRequest;
use crate::limits;
use crate::mail::letter::Content;
use crate::mail::message::one_line;
use crate::mail::transport::SendContext;
use crate::mail::vault::OpenError;
use crate::mail::{
    Attachment, File, Job, Letter, Message, RecipientState, RenderError, RenderRequest, Rendered,
    Renderer, codes,
};

/// How long a mail waits when the attachment resolver is unavailable. Only that mail waits, since
/// other mail may not need the resolver.
const RESOLVER_WAIT: std::time::Duration = std::time::Duration::from_secs(30);

/// What an attempt knows once it has built its mail.
pub(super) struct BuiltAddresses {
    pub sender: String,
    /// Every recipient, in the order of the job's progress.
    pub everyone: Vec<String>,
    pub built_at: Timestamp,
}

pub(super) async fn build<S: Send + 'static>(
    worker: &MailWorker<S>,
    job: &Job,
    send_context: SendContext,
) -> Result<(Message, BuiltAddresses), Unsent> {
    let letter = verify(worker, job).await?;
    let Rendered { subject, text, html } =
        render(worker.renderer.as_deref(), &letter, job.tenant.as_deref()).await?;
    let subject = one_line(&letter.subject.clone().or(subject).unwrap_or_default());
    if subject.is_empty() {
        return Err(Unsent::fatal(
            codes::NO_SUBJECT,
            "give the mail a subject, or its template a .subject file",
        ));
    }
    if text.is_none() && html.is_none() {
        return Err(Unsent::fatal(
            codes::INVALID_MESSAGE,
            "the renderer gave neither text nor HTML",
        ));
    }
    let mut bytes = text.iter().chain(&html).map(String::len).sum::<usize>();
    let mut attachments = Vec::new();
    for attachment in &letter.attachments {
        let file = attach(worker.resolver.as_ref(), attachment, job).await?;
        bytes += file.bytes.len();
        check_size(bytes)?;
        attachments.push(file);
    }
    check_size(bytes)?;

    let everyone: Vec<String> = letter.recipients().into_iter().map(Into::into).collect();
    let Letter { from, to, cc, bcc, reply_to, headers, .. } = letter;
    let from = from.filter(|_| everyone.len() == job.progress.recipients.len());
    let from = from
        .ok_or_else(|| Unsent::fatal(codes::INVALID_JOB, "its sender or a recipient is missing"))?;
    // A repeat goes to the recipients in doubt, who are exactly those of the first hand-over.
    let addressed = if job.progress.repeat.is_some() {
        RecipientState::Unknown
    } else {
        RecipientState::Pending
    };
    let pending =
        everyone.iter().zip(&job.progress.recipients).filter(|(_, state)| **state == addressed);
    let message = Message {
        job: job.id.clone(),
        tenant: job.tenant.clone(),
        // The time is included so that an idempotency key which is reused after its job was
        // purged gets a new Message-ID.
        message_id: format!("{}.{}@{}", job.id, Timestamp::from(job.scheduled_at).0, from.domain()),
        // If an operator has run the mail before its scheduled time, that time would be a date
        // in the future.
        date: job.scheduled_at.min(job.progress.queued_at),
        recipients: pending.map(|(email, _)| email.clone()).collect(),
        from,
        to,
        cc,
        bcc,
        reply_to,
        subject,
        text,
        html,
        headers,
        attachments,
        send_context,
    };
    let sender = message.from.email.clone();
    Ok((message, BuiltAddresses { sender, everyone, built_at: worker.now() }))
}

async fn verify<S>(worker: &MailWorker<S>, job: &Job) -> Result<Letter, Unsent> {
    let letter = worker.outbox.0.vault.unlock(job).await.map_err(|locked| match locked {
        OpenError::NotHere { need, code, why } => Unsent::lacking(&need, code, why),
        OpenError::Never(code, why) => Unsent::fatal(code, why),
    })?;
    if let Some(check) = &worker.check {
        check(&letter, job)
            .map_err(|error| Unsent::fatal(codes::REFUSED, failure::describe(&*error)))?;
    }
    Ok(letter)
}

async fn render(
    renderer: Option<&dyn Renderer>,
    letter: &Letter,
    tenant: Option<&str>,
) -> Result<Rendered, Unsent> {
    let Some(template) = &letter.template else {
        return Ok(Rendered {
            subject: None,
            text: letter.text.clone(),
            html: letter.html.clone(),
        });
    };
    let Some(renderer) = renderer else {
        let problem = format!("give the worker templates, with `{template}` among them");
        return Err(Unsent::lacking("renderer", codes::NO_RENDERER, problem));
    };
    let request = RenderRequest::new(template, letter.locale.as_deref(), &letter.context);
    renderer.render(RenderRequest { tenant, ..request }).await.map_err(|error| match error {
        RenderError::Invalid(why) => Unsent::fatal(codes::RENDER_FAILED, why),
        RenderError::Missing(why) => {
            Unsent::lacking(&format!("template {template}"), codes::TEMPLATE_MISSING, why)
        }
        RenderError::Unavailable(why) => {
            Unsent::new(NextStep::Retry(None), codes::RENDER_UNAVAILABLE, why)
        }
    })
}

async fn attach(
    resolver: Option<&Resolver>,
    attachment: &Attachment,
    job: &Job,
) -> Result<File, Unsent> {
    let Attachment { filename, content_type, content_id, content } = attachment.clone();
    let bytes = match (content, resolver) {
        (Content::Base64(text), _) => BASE64_STANDARD
            .decode(text)
            .map_err(|_| Unsent::fatal(codes::INVALID_JOB, "an attachment is garbled"))?,
        (Content::Reference(_), None) => {
            return Err(Unsent::lacking(
                "attachments",
                codes::ATTACHMENT_UNRESOLVED,
                "give the worker a resolver for attachments",
            ));
        }
        (Content::Reference(reference), Some(resolve)) => {
            resolve(reference, job.clone()).await.map_err(|error| {
                let next = match error.next {
                    RetryRequest::Retry => NextStep::Retry(None),
                    RetryRequest::RetryAfter(wait) => NextStep::Retry(Some(wait)),
                    RetryRequest::Defer(wait) | RetryRequest::PauseTenant(wait) => {
                        NextStep::Defer(wait.min(limits::WAIT))
                    }
                    RetryRequest::Unavailable(_) => NextStep::Defer(RESOLVER_WAIT),
                    RetryRequest::GiveUp => NextStep::Fail,
                };
                Unsent::new(next, codes::ATTACHMENT_FAILED, error)
            })?
        }
    };
    Ok(File::new(filename, content_type, content_id, bytes))
}

fn check_size(bytes: usize) -> Result<(), Unsent> {
    let problem = || format!("with its attachments it has more than {} bytes", limits::MAIL_BYTES);
    (bytes <= limits::MAIL_BYTES)
        .then_some(())
        .ok_or_else(|| Unsent::fatal(codes::INVALID_MESSAGE, problem()))
}
