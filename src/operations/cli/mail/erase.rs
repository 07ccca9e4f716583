//! Mail's part of `relaybus erase`. It covers every queue, since a person's mail may be in any.

use clap::Args;

use crate::erasure::ErasureTarget;
use crate::mail::Outbox;
use crate::operations::cli::environment::database;
use crate::operations::cli::keys::with_keys;
use crate::operations::cli::stores::Stores;
use crate::{Erasure, Result};

#[derive(Args)]
pub(in crate::operations::cli) struct MailErasureArgs {
    /// All mail from or to this address, also if no event caused it. Sealed mail needs
    /// RELAYBUS_SEALING_KEYS. It can be repeated
    #[arg(long = "address", value_name = "EMAIL", group = "whose")]
    addresses: Vec<String>,
    /// Also erase in the BullMQ queue named by --queue, in this Redis or Valkey
    #[arg(long, value_name = "URL", env = "RELAYBUS_BULLMQ_URL", hide_env_values = true)]
    bullmq: Option<String>,
}

#[derive(Clone, Default)]
pub(in crate::operations::cli) struct Queues {
    /// Whether there is a database to look in.
    pub uses_mongodb: bool,
    in_mongodb: Vec<Outbox>,
    in_bullmq: Option<Outbox<()>>,
}

impl MailErasureArgs {
    /// Opens the mail queues to erase in. Also returns the `Stores` to use for MongoDB, which lack
    /// `--prefix` if that flag was meant only for BullMQ.
    pub async fn queues(&self, stores: &Stores) -> Result<(Queues, Stores)> {
        let (mut queues, mut stores) = (Queues::default(), stores.clone());
        if let Some(url) = &self.bullmq {
            let (outbox, beside) = super::stores::bullmq_to_erase(url, &stores).await?;
            (queues.in_bullmq, stores) = (Some(outbox), beside);
        }
        if self.bullmq.is_some() && std::env::var_os("MONGODB_URI").is_none() {
            return Ok((queues, stores));
        }
        queues.uses_mongodb = true;
        let db = database().await?;
        let collections = stores.collections(&db).await?;
        if stores.outbox_in_use(&db, &collections).await?.is_some() {
            let mut names = stores.mail(&db).manual_schema().queue_names().await?;
            names.insert(stores.queue.clone());
            for name in names {
                let outbox = stores.operators_outbox(&db, &collections).queue(name);
                queues.in_mongodb.push(with_keys(outbox)?.await?);
            }
        }
        Ok((queues, stores))
    }
}

impl Queues {
    pub fn is_empty(&self) -> bool {
        self.in_mongodb.is_empty() && self.in_bullmq.is_none()
    }

    /// Adds the queues to `erasure`. One MongoDB queue is enough, since a search by lineage there
    /// covers every queue at once.
    pub fn join<'o>(&self, erasure: Erasure<'o>) -> Erasure<'o> {
        let erasure = self.in_mongodb.iter().take(1).fold(erasure, Erasure::with_mail);
        self.in_bullmq.iter().fold(erasure, Erasure::with_mail)
    }

    pub fn of_addresses(&self, asked: &MailErasureArgs) -> impl Iterator<Item = Erasure<'_>> {
        asked.addresses.iter().map(|address| {
            let erasure = Erasure::new(ErasureTarget::Address(address.as_str().into()), None);
            self.in_bullmq
                .iter()
                .fold(self.in_mongodb.iter().fold(erasure, Erasure::with_mail), Erasure::with_mail)
        })
    }
}
