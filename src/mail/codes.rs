//! The stable codes of a mail's failures, as found in [`Failure::code`](crate::Failure::code).

macro_rules! codes {
    ($($name:ident = $code:literal: $meaning:literal,)*) => {
        $(#[doc = $meaning] pub const $name: &str = $code;)*

        /// Every code.
        pub const ALL: &[&str] = &[$($name),*];
    };
}

codes! {
    DELIVERY_UNKNOWN = "delivery_unknown": "The mail was handed over, and no clear answer came.",
    ABORTED = "queue.aborted": "The worker stopped or died after the checkpoint.",
    ATTEMPTS_EXHAUSTED = "queue.attempts_exhausted": "The last attempt failed.",
    ATTACHMENT_FAILED = "queue.attachment_failed": "The attachment resolver failed.",
    ATTACHMENT_UNRESOLVED = "queue.attachment_unresolved": "An attachment is a reference, and the worker has no resolver.",
    CODEC_FAILED = "queue.codec_failed": "The codec could not open the job.",
    CODEC_MISSING = "queue.codec_missing": "The job is sealed, and the worker has no codec.",
    DUPLICATE = "queue.duplicate": "Another program added a mail whose idempotency key an earlier job has.",
    EXPIRED = "queue.expired": "The mail is past its expiry, or its retry would be.",
    HASH_MISMATCH = "queue.hash_mismatch": "The job's data is not what was enqueued.",
    INVALID_JOB = "queue.invalid_job": "The job's data is no mail.",
    INVALID_MESSAGE = "queue.invalid_message": "The rendered mail is empty or too large.",
    REDELIVERY_EXHAUSTED = "queue.redelivery_exhausted": "Workers keep dying while they build this mail.",
    REFUSED = "queue.refused": "The check hook refused the mail.",
    RESOLVED = "queue.resolved": "An operator declared that the mail did not go out.",
    SIGNATURE_INVALID = "queue.signature_invalid": "The job is not as its key signed it.",
    SIGNING_KEY_MISSING = "queue.signing_key_missing": "The job is unsigned, or signed with a key that the worker lacks.",
    STORE_FULL = "queue.store_full": "Redis has reached its maxmemory, so no mail is claimed.",
    TRANSPORT_MISSING = "queue.transport_missing": "The mail is in doubt at a provider that the worker has no transport to.",
    THROWN = "queue.thrown": "A hook, renderer or transport panicked before the checkpoint.",
    TIMEOUT = "queue.timeout": "A step before the checkpoint ran out of time.",
    UNSUPPORTED_VERSION = "queue.unsupported_version": "A later release wrote the job.",
    WITHDRAWN = "queue.withdrawn": "The mail was withdrawn after it had failed, and cannot be sent again.",
    RENDER_FAILED = "render.failed": "The template cannot render this mail.",
    TEMPLATE_MISSING = "render.template_missing": "The worker lacks the template, or something that it uses.",
    RENDER_UNAVAILABLE = "render.unavailable": "The renderer cannot reach its templates for now.",
    NO_RENDERER = "render.no_renderer": "The job names a template, and the worker has none.",
    NO_SUBJECT = "render.no_subject": "Neither the job nor its template gives a subject.",
    AUDIT_FAILED = "audit.failed": "A strict audit sink failed before the checkpoint.",
    AUTH = "transport.auth": "The provider refused the credentials.",
    CONFIGURATION = "transport.configuration": "The transport's settings do not fit the provider.",
    UNREACHABLE = "transport.unreachable": "The provider cannot be reached, or takes no mail from anybody for now.",
    SENDER = "transport.sender": "The provider refuses the mail's sender.",
    RATE_LIMITED = "transport.rate_limited": "The provider asks for fewer mails.",
    REJECTED = "transport.rejected": "The provider refused the mail, or a recipient, for good.",
    UNSUPPORTED = "transport.unsupported": "The transport cannot carry this mail, though another might.",
    TEMPORARY = "transport.temporary": "The provider could not take the mail, or a recipient, for now.",
}
