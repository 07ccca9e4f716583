//! A mail outbox. It stores each mail in the transaction that gives rise to it, and a worker sends it later.
//!
//! Build a [`Mail`], and give it to an [`Outbox`]: from an event with [`Outbox::subscriber`], in your transaction with
//! [`Outbox::enqueue`], or by itself with [`Outbox::send`]. A [`MailWorker`] renders it with [`Templates`], and hands
//! it to a [`transport`]. One that may have gone out is never sent again blindly, and waits for [`Outbox::resolve`].
//!
//! ```no_run
//! use relaybus::mail::{Mail, Outbox, Smtp};
//!
//! # async fn run(db: relaybus::mongodb::Database) -> relaybus::Result<()> {
//! let outbox = Outbox::mongo(&db).sender("Shop <shop@example.com>").await?;
//! let mail = Mail::with_subject("Welcome").text("Glad to have you.").to("ada@example.com");
//! outbox.send(mail.idempotency_key("welcome-7").build()?).await?;
//!
//! let worker = relaybus::Worker::from(outbox.worker(Smtp::from_url("smtp://localhost:1025")?));
//! worker.run_until(tokio::signal::ctrl_c()).await?;
//! # Ok(()) }
//! ```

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
mod sealed_events;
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
    Enqueued, MailPurged, MailRetention, MailStats, Outbox, OutboxBuilder, Resolution,
    StoredMailRetention, Withdrawal,
};
pub(crate) use self::outbox::{ErasableMail, QueueScan};
pub use self::store::{Jobs, KeepData, MailPause, Outage};
pub use self::subscriber::MailSubscriber;
pub use self::templates::{
    RenderError, RenderRequest, Rendered, Renderer, TemplateCall, Templates,
};
pub use self::transport::{Console, Smtp};
pub use self::vault::SigningKey;
pub use self::worker::{MailWorker, Throttle, Verdict};
