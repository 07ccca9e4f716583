#![doc = include_str!("../../docs/mail.md")]

mod address;
pub mod audit;
mod codec;
pub mod codes;
mod compose;
mod context;
mod headers;
mod ids;
mod job;
#[cfg(any(feature = "bullmq", feature = "cli"))]
pub(crate) mod job_file;
mod letter;
mod message;
mod mime;
mod new_job;
mod outbox;
pub mod store;
mod subscriber;
mod templates;
pub mod transport;
mod vault;
mod worker;

pub use self::address::{Address, Mailbox};
pub use self::codec::{AesGcm, Codec, CodecError};
pub use self::compose::{Mail, MailBuilder};
pub use self::job::{
    Job, JobId, JobState, Priority, Progress, RecipientState, Repeat, Scope, Signature,
};
pub use self::letter::{Attachment, Letter};
pub use self::message::{File, Message};
pub use self::outbox::{
    Enqueued, MailChanged, MailPause, MailPurged, MailRepair, MailRetention, MailStats, Outbox,
    OutboxBuilder, Resolution, StoredMailRetention, Withdrawal,
};
pub use self::store::{Jobs, KeepData, Outage};
pub use self::subscriber::MailSubscriber;
pub use self::templates::{
    RenderError, RenderRequest, Rendered, Renderer, TemplateCall, Templates,
};
pub use self::transport::{Console, Smtp};
pub use self::vault::SigningKey;
pub use self::worker::{MailWorker, Throttle, Verdict};
