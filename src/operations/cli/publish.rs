//! The command as a publisher.

use std::path::PathBuf;

use clap::Args;

use super::stores::Stores;
use super::summary::Summary;
use super::terminal::{Terminal, tell};
use crate::common::text;
use crate::{Draft, Error, limits};

#[derive(Args)]
pub(super) struct PublishArgs {
    /// The event's type, such as order.placed
    #[arg(value_name = "TYPE")]
    event_type: String,
    /// Its payload as JSON, or - for the standard input
    file: PathBuf,
    /// Events of one key are handled in order
    #[arg(long)]
    key: Option<String>,
    /// An id of your own, under which a repeat adds nothing
    #[arg(long)]
    id: Option<String>,
    /// The customer or account that it belongs to
    #[arg(long)]
    tenant: Option<String>,
    /// A person that it is about. It can be repeated
    #[arg(long = "subject", value_name = "ID")]
    subjects: Vec<String>,
}

impl PublishArgs {
    pub async fn run(self, stores: &Stores, terminal: Terminal) -> anyhow::Result<()> {
        // The file may be in UTF-16, which takes two bytes for most characters.
        let payload =
            text::read_argument(&self.file, 2 * limits::PAYLOAD_BYTES + 2).map_err(|error| {
                Error::invalid("payload file", format!("{}: {error}", self.file.display()))
            })?;
        let mut draft = Draft::json(self.event_type.trim(), payload);
        draft = self.key.into_iter().fold(draft, Draft::key);
        draft = self.id.into_iter().fold(draft, Draft::id);
        draft = self.tenant.into_iter().fold(draft, Draft::tenant);
        draft = self.subjects.iter().map(|id| id.trim()).fold(draft, Draft::about);
        let bus = stores.bus().await?;
        let published = bus.transaction(async |tx| tx.publish(draft).await).await?;
        if published.duplicate {
            tell("The event with this id had been published already, so nothing was added.");
        }
        let id = &published.id;
        terminal.say(&Summary::Publish { id, duplicate: published.duplicate }, id)
    }
}
