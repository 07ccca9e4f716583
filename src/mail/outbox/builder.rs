//! An outbox's settings.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use futures::future::BoxFuture;
use mongodb::{ClientSession, Database};

use super::{MailRetention, Outbox, OutboxState};
use crate::mail::audit::AuditSink;
use crate::mail::ids::Ids;
use crate::mail::sealed_events::codec_of;
use crate::mail::store::{MongoOutbox, OutboxStore};
use crate::mail::vault::{Vault, keyed};
use crate::mail::{Codec, Mailbox, SigningKey};
use crate::store::Sealer;
use crate::{Error, Result, limits};

const DEFAULT_SIZE_LIMIT: usize = 256 * 1024;

/// An outbox that is still taking settings. Awaiting it checks them and sets up the store.
#[must_use = "an outbox is set up only when this is awaited"]
pub struct OutboxBuilder<S = ClientSession> {
    shared: OutboxState<S>,
    first_error: Option<Error>,
}

impl Outbox {
    /// An outbox in `db`. It creates its collections and indexes if need be.
    pub fn mongo(db: &Database) -> OutboxBuilder {
        Self::builder(MongoOutbox::new(db))
    }
}

#[cfg(feature = "bullmq")]
impl Outbox<()> {
    /// An outbox on BullMQ, in the Redis or Valkey at a `redis://` or `rediss://` URL. Its
    /// [queue](OutboxBuilder::queue) is the BullMQ queue of that name.
    pub fn bullmq(url: &str) -> OutboxBuilder<()> {
        Self::builder(crate::mail::store::BullMqOutbox::new(url))
    }
}

impl<S: Send + 'static> Outbox<S> {
    /// An outbox on any store.
    pub fn builder(store: impl OutboxStore<Session = S>) -> OutboxBuilder<S> {
        OutboxBuilder { shared: OutboxState::on(Arc::new(store)), first_error: None }
    }
}

impl<S> OutboxState<S> {
    /// The default settings.
    pub(super) fn on(store: Arc<dyn OutboxStore<Session = S>>) -> Self {
        Self {
            store,
            queue: "mail".into(),
            vault: Vault::default(),
            audit: None,
            audit_is_strict: false,
            own_retention: None,
            is_for_operator: false,
            ends_sealing: false,
            unsealed_at: Mutex::default(),
            has_agreed_ids: AtomicBool::new(false),
            sender: None,
            ids: Ids::default(),
            max_job_bytes: DEFAULT_SIZE_LIMIT,
            max_attachment_bytes: DEFAULT_SIZE_LIMIT,
        }
    }
}

impl<S: Send + 'static> OutboxBuilder<S> {
    /// The sender of mails that name none.
    pub fn sender(self, sender: impl Into<Mailbox>) -> Self {
        self.try_set(sender.into().check("sender", 0), |shared, sender| {
            shared.sender = Some(sender)
        })
    }

    /// The queue's name. Each queue has its own workers, keys, pauses and send rate. The default
    /// is `mail`.
    pub fn queue(mut self, name: impl Into<String>) -> Self {
        self.shared.queue = name.into();
        self
    }

    /// Adds a signing key. The first signs new jobs, and workers send only what one of them signed.
    pub fn signing_key(mut self, key: SigningKey) -> Self {
        self.shared.vault.signing_keys.push(key);
        self
    }

    /// Seals each mail's addresses, content, values and attachments before they are stored.
    ///
    /// The queue remembers this. A process that connects later without a codec cannot enqueue.
    pub fn codec(mut self, codec: impl Codec) -> Self {
        self.shared.vault.codec = Some(Arc::new(codec));
        self
    }

    /// Stores mail in clear although the queue has been sealed, and lets other processes do so.
    pub fn stop_sealing(mut self) -> Self {
        self.shared.ends_sealing = true;
        self
    }

    /// Derives job ids with a secret of at least 32 bytes, so that an id does not give away a key
    /// that can be guessed. The queue remembers a fingerprint of it, and refuses a process that has
    /// another or none.
    pub fn id_secret(self, secret: &[u8]) -> Self {
        self.try_set(keyed("id secret", secret), |shared, mac| shared.ids.secret = Some(mac))
    }

    /// Makes the ids of mails without a key. It must never repeat itself. The default is UUID
    /// version 7.
    pub fn id_generator(mut self, generate: impl Fn() -> String + Send + Sync + 'static) -> Self {
        self.shared.ids.generate = Some(Box::new(generate));
        self
    }

    /// Sets how the id of a mail with an idempotency key is formatted. `format` gets 64 hex digits,
    /// which are a hash of the queue, the tenant and the key, and its result must depend on nothing
    /// else. The queue refuses a process that has a different format. The default is a UUID.
    pub fn id_format(mut self, format: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        self.shared.ids.format = Some(Box::new(format));
        self
    }

    /// Records each mail's history in an audit trail. If the sink fails, that is logged and no mail
    /// is held up.
    pub fn audit(mut self, sink: impl AuditSink<S>) -> Self {
        self.shared.audit = Some(Arc::new(sink));
        self.shared.audit_is_strict = false;
        self
    }

    /// Like [`audit`](Self::audit), except that no mail is enqueued or handed over unless the sink
    /// has recorded it.
    pub fn strict_audit(mut self, sink: impl AuditSink<S>) -> Self {
        self.shared.audit = Some(Arc::new(sink));
        self.shared.audit_is_strict = true;
        self
    }

    /// How long finished jobs and their data are kept.
    ///
    /// The setting is stored with the queue, and applies to every process. If programs have
    /// different settings, the longest counts. Once no running program has a setting any more, it
    /// lapses after as long as the retention that it sets. [`set_retention`](Outbox::set_retention)
    /// replaces it at once.
    pub fn retention(self, retention: MailRetention) -> Self {
        self.try_set(retention.checked(), |shared, periods| shared.own_retention = Some(periods))
    }

    /// The largest mail as JSON, its attachments aside. The default is 256 KiB.
    pub fn max_job_bytes(mut self, bytes: usize) -> Self {
        self.shared.max_job_bytes = bytes;
        self
    }

    /// The most bytes of attachments that one job stores. The default is 256 KiB.
    pub fn max_attachment_bytes(mut self, bytes: usize) -> Self {
        self.shared.max_attachment_bytes = bytes;
        self
    }

    /// An outbox that inspects, repairs and sends, and cannot enqueue. It needs no id secret, and
    /// connecting it stores no policy.
    pub(crate) fn for_operator(mut self) -> Self {
        self.shared.is_for_operator = true;
        self
    }

    /// Opens sealed mail with the codec of a bus, if that has one.
    pub(crate) fn with_codec_of(mut self, bus: &Sealer) -> Self {
        self.shared.vault.codec = bus.cipher().and_then(codec_of);
        self
    }

    fn try_set<T>(mut self, checked: Result<T>, set: impl FnOnce(&mut OutboxState<S>, T)) -> Self {
        match checked {
            Ok(value) => set(&mut self.shared, value),
            Err(error) => self.first_error = self.first_error.or(Some(error)),
        }
        self
    }
}

impl<S: Send + 'static> IntoFuture for OutboxBuilder<S> {
    type Output = Result<Outbox<S>>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let (shared, first_error) = (Arc::new(self.shared), self.first_error);
        Box::pin(async move {
            first_error.map_or(Ok(()), Err)?;
            limits::check_name("queue name", &shared.queue)?;
            limits::check_range(
                "max job bytes",
                shared.max_job_bytes,
                1..=limits::MAIL_STORED_BYTES,
            )?;
            limits::check_range(
                "max attachment bytes",
                shared.max_attachment_bytes,
                0..=limits::MAIL_STORED_BYTES,
            )?;
            shared.store.connect(&shared.queue).await?;
            shared.join_queue().await?;
            if let Some(sink) = &shared.audit {
                sink.connect().await?;
            }
            let outbox = Outbox(shared);
            outbox.stand_in_for_workers();
            Ok(outbox)
        })
    }
}

opaque_debug!(OutboxBuilder<S>);
