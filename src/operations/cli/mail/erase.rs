//! Mail's part of `relaybus erase`. It covers every queue, since a person's mail may be in any.

use clap::Args;

use super::keys::with_keys;
use crate::mail::Outbox;
use crate::operations::cli::environment::database;
use crate::operations::cli::stores::Stores;
use crate::{Erased, Erasure, Result};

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

#[derive(Default)]
pub(in crate::operations::cli) struct Queues {
    in_mongodb: Vec<Outbox>,
    in_bullmq: Option<Outbox<()>>,
}

impl MailErasureArgs {
    /// The queues, and the stores that the flags mean in MongoDB.
    pub async fn queues(&self, stores: &Stores, has_events: bool) -> Result<(Queues, Stores)> {
        let (mut queues, mut stores) = (Queues::default(), stores.clone());
        if let Some(url) = &self.bullmq {
            let (outbox, beside) = super::stores::bullmq_to_erase(url, &stores).await?;
            (queues.in_bullmq, stores) = (Some(outbox), beside);
        }
        if !has_events && self.bullmq.is_some() && std::env::var_os("MONGODB_URI").is_none() {
            return Ok((queues, stores));
        }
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
    pub fn join<'o>(&'o self, erasure: Erasure<'o>) -> Erasure<'o> {
        let erasure = self.in_mongodb.iter().fold(erasure, Erasure::with_mail);
        self.in_bullmq.iter().fold(erasure, Erasure::with_mail)
    }

    pub async fn erase_addresses(
        &self,
        asked: &MailErasureArgs,
        cancels: bool,
        is_dry: bool,
        total: &mut Erased,
    ) -> Result<()> {
        for address in &asked.addresses {
            for outbox in &self.in_mongodb {
                erase_address(outbox, address, cancels, is_dry, total).await?;
            }
            if let Some(outbox) = &self.in_bullmq {
                erase_address(outbox, address, cancels, is_dry, total).await?;
            }
        }
        Ok(())
    }
}

async fn erase_address<S: Send + 'static>(
    outbox: &Outbox<S>,
    address: &str,
    cancels: bool,
    is_dry: bool,
    total: &mut Erased,
) -> Result<()> {
    let erasure = outbox.erase_address(address);
    let erasure = if cancels { erasure.cancel_unfinished() } else { erasure };
    let Erased { mails, unfinished, .. } = if is_dry { erasure.dry_run() } else { erasure }.await?;
    total.mails += mails;
    total.unfinished += unfinished;
    Ok(())
}
