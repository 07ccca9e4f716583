//! Putting a mail together.

use std::sync::Arc;
use std::time::SystemTime;

use serde::Serialize;

use super::{Address, Attachment, Letter, Mailbox, Priority, context, headers};
use crate::common::lineage::{self, Lineage, LineageRegistry};
use crate::common::telemetry::spans;
use crate::{Context, Error, Result, TraceContext, limits};

/// A checked mail, ready to be enqueued.
///
/// ```
/// use relaybus::mail::Mail;
///
/// let ready = Mail::with_subject("Hello").text("Hi, Ada.").to("ada@example.com").build()?;
/// let templated = Mail::template("welcome", &serde_json::json!({ "name": "Ada" }))
///     .to(("Ada", "ada@example.com"))
///     .locale("de-CH")
///     .build()?;
/// # Ok::<_, relaybus::Error>(())
/// ```
#[derive(Clone)]
pub struct Mail {
    pub(super) letter: Letter,
    pub(super) options: QueueOptions,
}

/// How a mail is queued, as opposed to what it says.
#[derive(Clone, Default)]
pub(super) struct QueueOptions {
    pub key: Option<String>,
    pub priority: Priority,
    pub tenant: Option<String>,
    pub correlation_id: Option<String>,
    pub trace: Option<TraceContext>,
    pub scheduled_at: Option<SystemTime>,
    pub expires_at: Option<SystemTime>,
    pub max_attempts: Option<u32>,
    pub origin: Option<HandlerCall>,
    pub subjects: Vec<String>,
    pub cause: Option<MailCause>,
}

/// The event that a mail descends from.
#[derive(Clone)]
pub(super) struct MailCause {
    pub subscriber: String,
    pub event_id: String,
    pub lineage: Lineage,
    /// The bus of that event.
    pub registry: Arc<dyn LineageRegistry>,
}

impl QueueOptions {
    pub fn set_cause(&mut self, cx: &Context) {
        let mut lineage = cx.passed_on();
        lineage.extend(self.cause.take().into_iter().flat_map(|earlier| earlier.lineage));
        self.cause = Some(MailCause {
            subscriber: cx.subscriber().into(),
            event_id: cx.event_id().into(),
            lineage,
            registry: cx.registry.clone(),
        });
        self.tenant = self.tenant.take().or_else(|| cx.tenant().map(Into::into));
        self.correlation_id.get_or_insert_with(|| cx.correlation_id().into());
        self.trace =
            (self.trace.take()).or_else(spans::current_trace).or_else(|| cx.trace().cloned());
    }
}

/// The handler call that asked for a mail.
#[derive(Clone)]
pub(super) struct HandlerCall {
    pub subscriber: String,
    pub event_id: String,
    /// Tells the event from an earlier one that had its id and was purged.
    pub published_at: SystemTime,
    pub position: usize,
    /// The subscriber's generation if the delivery is replayed, and otherwise 0. It gives the mails
    /// of a rerun other ids than those of the first run.
    pub generation: u32,
}

/// A mail that is still taking fields. Nothing is refused before [`build`](Self::build).
#[must_use]
pub struct MailBuilder {
    letter: Letter,
    options: QueueOptions,
    first_error: Option<Error>,
}

impl Mail {
    /// A mail that the worker renders from a template. `context` must serialize as a map.
    pub fn template(name: impl Into<String>, context: &impl Serialize) -> MailBuilder {
        let mut builder = MailBuilder::blank();
        builder.letter.template = Some(name.into());
        builder.set(context::to_map(context), |letter, values| letter.context = values)
    }

    /// A mail with ready content. Give it [`text`](MailBuilder::text), [`html`](MailBuilder::html)
    /// or both.
    pub fn with_subject(subject: impl Into<String>) -> MailBuilder {
        MailBuilder::blank().subject(subject)
    }

    /// What the mail says, and to whom.
    pub fn letter(&self) -> &Letter {
        &self.letter
    }
}

impl MailBuilder {
    pub(crate) fn blank() -> Self {
        Self { letter: Letter::default(), options: QueueOptions::default(), first_error: None }
    }

    /// The sender, in place of the outbox's.
    pub fn from(self, sender: impl Into<Mailbox>) -> Self {
        self.set(sender.into().check("`from` address", 0), |letter, address| {
            letter.from = Some(address)
        })
    }

    /// Adds a recipient.
    pub fn to(self, recipient: impl Into<Mailbox>) -> Self {
        self.add("`to` address", recipient.into(), |letter| &mut letter.to)
    }

    /// Adds a recipient of a copy.
    pub fn cc(self, recipient: impl Into<Mailbox>) -> Self {
        self.add("`cc` address", recipient.into(), |letter| &mut letter.cc)
    }

    /// Adds a recipient whom the others do not see.
    pub fn bcc(self, recipient: impl Into<Mailbox>) -> Self {
        self.add("`bcc` address", recipient.into(), |letter| &mut letter.bcc)
    }

    /// Adds an address for replies.
    pub fn reply_to(self, address: impl Into<Mailbox>) -> Self {
        self.add("reply-to address", address.into(), |letter| &mut letter.reply_to)
    }

    /// The subject, in place of the template's.
    pub fn subject(mut self, subject: impl Into<String>) -> Self {
        self.letter.subject = Some(subject.into());
        self
    }

    /// The plain text.
    pub fn text(mut self, text: impl Into<String>) -> Self {
        self.letter.text = Some(text.into());
        self
    }

    /// The HTML. It is sent as it is, so escape what users typed.
    pub fn html(mut self, html: impl Into<String>) -> Self {
        self.letter.html = Some(html.into());
        self
    }

    /// The language to render the template in, such as `de-CH`.
    ///
    /// It may come as a system or a browser gives it, such as `pt_BR.UTF-8` or `de-CH,de;q=0.9`.
    /// An empty one stands for the default.
    pub fn locale(mut self, locale: impl Into<String>) -> Self {
        self.letter.locale = language_tag(&locale.into());
        self
    }

    /// Adds a header, such as `List-Unsubscribe`.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.letter.headers.push((name.into(), value.into()));
        self
    }

    /// Adds an attachment.
    pub fn attach(mut self, attachment: Attachment) -> Self {
        self.letter.attachments.push(attachment);
        self
    }

    /// Enqueues the mail only once under this key. The key is remembered for as long as its job is
    /// kept, and for at least 30 days after the job has finished.
    ///
    /// Name what the mail is about, such as `reset:{request_id}`, and never an address or a token:
    /// the job's id is a hash of the key, and appears in logs and in the Message-ID.
    pub fn idempotency_key(mut self, key: impl Into<String>) -> Self {
        self.options.key = Some(key.into());
        self
    }

    /// Which mails go first.
    pub fn priority(mut self, priority: Priority) -> Self {
        self.options.priority = priority;
        self
    }

    /// Whose mail it is. Tenants take turns, can be paused one by one, and have their own keys.
    /// In a handler, the default is the event's tenant.
    pub fn tenant(mut self, tenant: impl Into<String>) -> Self {
        self.options.tenant = Some(tenant.into());
        self
    }

    /// What the mail's audit entries can be found by. The default is that of the event which it
    /// answers, or else the job's id.
    pub fn correlation_id(mut self, id: impl Into<String>) -> Self {
        self.options.correlation_id = Some(id.into());
        self
    }

    /// The trace context to store with the job. The default is that of the event which it answers.
    pub fn trace(mut self, trace: TraceContext) -> Self {
        self.options.trace = Some(trace);
        self
    }

    /// Sends the mail no sooner than this.
    pub fn scheduled_at(mut self, time: SystemTime) -> Self {
        self.options.scheduled_at = Some(time);
        self
    }

    /// Fails the mail rather than send it after this.
    pub fn expires_at(mut self, time: SystemTime) -> Self {
        self.options.expires_at = Some(time);
        self
    }

    /// The most attempts that the mail gets, in place of the worker's setting.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.options.max_attempts = Some(attempts);
        self
    }

    /// Names a person that the mail is about, in addition to the [subjects](crate::Event::subjects)
    /// that it inherits from its event. [An erasure](crate::Operator::erase_subject) of that
    /// subject then finds the mail.
    pub fn about(mut self, subject: impl Into<String>) -> Self {
        self.options.subjects.push(subject.into());
        self
    }

    /// Makes the handled event the mail's cause, so that the mail inherits its correlation id,
    /// trace, tenant and subjects. This is needed only in a batch handler, and in a task that a
    /// handler has spawned.
    pub fn caused_by(mut self, cx: &Context) -> Self {
        self.options.set_cause(cx);
        self
    }

    /// Checks the mail, and names the first field that is wrong.
    pub fn build(self) -> Result<Mail> {
        let Self { letter, options, first_error } = self;
        if let Some(error) = first_error {
            return Err(error);
        }
        letter.check()?;
        for (name, value) in &letter.headers {
            let invalid = |problem| Error::invalid("header value", format!("`{name}`: {problem}"));
            headers::encode(name, value).map_err(invalid)?;
        }
        let QueueOptions { key, tenant, correlation_id, scheduled_at, expires_at, .. } = &options;
        for (what, id) in
            [("idempotency key", key), ("tenant", tenant), ("correlation id", correlation_id)]
        {
            if let Some(id) = id {
                limits::check_id(what, id, limits::ID_BYTES)?;
            }
        }
        lineage::of_subjects(&options.subjects)?;
        limits::check_range("max attempts", options.max_attempts.unwrap_or(1), 1..=1_000_000)?;
        if scheduled_at.zip(*expires_at).is_some_and(|(scheduled, expires)| expires <= scheduled) {
            return Err(Error::invalid(
                "expiry",
                "it is not after the scheduled time, so the mail could never go",
            ));
        }
        Ok(Mail { letter, options })
    }

    fn add(
        mut self,
        field: &'static str,
        mailbox: Mailbox,
        list: fn(&mut Letter) -> &mut Vec<Address>,
    ) -> Self {
        let checked = mailbox.check(field, list(&mut self.letter).len());
        self.set(checked, |letter, address| list(letter).push(address))
    }

    fn set<T>(mut self, checked: Result<T>, set: impl FnOnce(&mut Letter, T)) -> Self {
        match checked {
            Ok(value) => set(&mut self.letter, value),
            Err(error) => self.first_error = self.first_error.or(Some(error)),
        }
        self
    }
}

/// A locale without the spaces around it, and without a charset, a variant or further choices.
fn language_tag(locale: &str) -> Option<String> {
    match locale.trim() {
        "" | "*" => None,
        locale => match locale.split_once(['.', '@', ',', ';']) {
            Some((tag, _)) if !tag.is_empty() => Some(tag.trim().replace('_', "-")),
            _ => Some(locale.into()),
        },
    }
}

opaque_debug!(Mail);
opaque_debug!(MailBuilder);
