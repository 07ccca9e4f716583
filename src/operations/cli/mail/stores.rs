//! The outbox and its audit trail, as the command opens them.

use mongodb::ClientSession;

use crate::Result;
use crate::mail::{Outbox, OutboxBuilder};
use crate::operations::Admin;
use crate::operations::cli::environment::database;
use crate::operations::cli::keys::with_keys;
use crate::operations::cli::stores::Stores;
use crate::operations::cli::terminal::tell;
#[cfg(feature = "bullmq")]
use crate::{mail::store::BullMqOutbox, mongo, operations::cli::environment::variable};

/// Where the `mail` commands find their queue.
pub(super) trait MailStore {
    type Session: Send + 'static;

    /// An outbox that sets itself up, with the keys from the environment.
    async fn outbox(&self) -> Result<OutboxBuilder<Self::Session>>;

    async fn admin(&self) -> Result<Admin<Self::Session>>;
}

impl MailStore for Stores {
    type Session = ClientSession;

    async fn outbox(&self) -> Result<OutboxBuilder> {
        let db = database().await?;
        with_keys(Outbox::builder(self.mail(&db)).queue(&self.queue).audit(self.audit(&db)))
    }

    async fn admin(&self) -> Result<Admin> {
        Stores::admin(self).await
    }
}

#[cfg(feature = "bullmq")]
pub(super) struct BullMqQueue<'a> {
    store: BullMqOutbox,
    name: &'a str,
}

#[cfg(feature = "bullmq")]
impl<'a> BullMqQueue<'a> {
    pub fn new(url: &str, stores: &'a Stores) -> Self {
        let store = stores.prefix.iter().fold(BullMqOutbox::new(url), BullMqOutbox::prefix);
        Self { store, name: &stores.queue }
    }

    fn builder(&self, store: BullMqOutbox) -> OutboxBuilder<()> {
        Outbox::builder(store.clone()).queue(self.name).audit(store)
    }

    fn operators_outbox(&self) -> OutboxBuilder<()> {
        self.builder(self.store.clone().for_operator()).for_operator()
    }
}

#[cfg(feature = "bullmq")]
impl MailStore for BullMqQueue<'_> {
    type Session = ();

    async fn outbox(&self) -> Result<OutboxBuilder<()>> {
        // Other programs may be the only producers, and they store no retention.
        self.operators_outbox().await?.begin_retention().await?;
        with_keys(self.builder(self.store.clone()))
    }

    async fn admin(&self) -> Result<Admin<()>> {
        let outbox = self.operators_outbox().await?;
        if let Some(absence) = self.store.absence().await? {
            tell(format_args!("{absence}. If you expected one, check --queue and --prefix."));
        }
        Ok(Admin { outbox: Some(outbox), ..Admin::new(None) })
    }
}

/// The BullMQ queue for an erasure, and the stores in MongoDB beside it.
///
/// `--prefix` is taken as BullMQ's prefix, and also as MongoDB's if collections with that prefix
/// exist. If the Redis URL has a prefix of its own, the flag applies only to MongoDB.
#[cfg(feature = "bullmq")]
pub(super) async fn bullmq_to_erase(url: &str, stores: &Stores) -> Result<(Outbox<()>, Stores)> {
    let without_prefix = Stores { prefix: None, ..stores.clone() };
    let is_in_url = BullMqOutbox::new(url).has_prefix_in_url();
    let queue = BullMqQueue::new(url, if is_in_url { &without_prefix } else { stores });
    let outbox = with_keys(queue.operators_outbox())?.await?;
    if let Some(absence) = queue.store.absence().await? {
        let problem = format!(
            "{absence}, so nothing was erased; check --queue and --prefix. If --prefix is only for \
             MongoDB, add ?prefix=bull to the Redis URL"
        );
        return Err(crate::Error::invalid("--bullmq", problem));
    }
    let is_for_mongodb = !is_in_url && variable("MONGODB_URI")?.is_some();
    let Some(prefix) = stores.prefix.as_deref().filter(|_| is_for_mongodb) else {
        return Ok((outbox, stores.clone()));
    };
    let db = database().await?;
    if mongo::check_prefix(prefix).is_ok() && !stores.schema_in_use(&db).await?.is_empty() {
        return Ok((outbox, stores.clone()));
    }
    let collections = without_prefix.collections(&db).await?;
    let mut outboxes = collections.iter().filter_map(|name| name.strip_suffix("mail_gates"));
    let usual = mongo::DEFAULT_PREFIX;
    if let Some(similar) = outboxes.find(|it| it.starts_with(prefix) && *it != usual) {
        let problem = format!(
            "MongoDB has mail under `{similar}`, and none under `{prefix}`, so nothing was erased; give \
             the collections' prefix with --prefix, and BullMQ's with ?prefix={prefix} in the Redis URL"
        );
        return Err(crate::Error::invalid("--prefix", problem));
    }
    tell(format_args!(
        "`{prefix}` is BullMQ's prefix. In MongoDB, this erases only under `{usual}`."
    ));
    Ok((outbox, without_prefix.clone()))
}

#[cfg(not(feature = "bullmq"))]
pub(super) async fn bullmq_to_erase(_url: &str, _stores: &Stores) -> Result<(Outbox<()>, Stores)> {
    Err(without_bullmq())
}

#[cfg(not(feature = "bullmq"))]
pub(super) fn without_bullmq() -> crate::Error {
    crate::Error::invalid("--bullmq", "this command was built without the feature `bullmq`")
}

/// Names the store's other queues, for a command that works on only one. A mistyped queue name
/// would otherwise look like an empty queue.
pub(in crate::operations::cli) async fn tell_of_other_queues<S: Send + 'static>(
    admin: &Admin<S>,
) -> Result<()> {
    let Some(outbox) = &admin.outbox else { return Ok(()) };
    let queues = outbox.every_queue().await?;
    let others = Vec::from_iter(queues.iter().skip(1).map(Outbox::queue)).join("`, `");
    if !others.is_empty() {
        tell(format_args!(
            "This is only about the queue `{}`. For the mail in `{others}`, name that with --queue.",
            outbox.queue()
        ));
    }
    Ok(())
}
