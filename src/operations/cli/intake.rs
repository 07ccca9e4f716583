//! The commands for documents of the intake that have been set aside. The comments here are their help.

use clap::{Args, Subcommand};
use serde_json::json;

use super::tables;
use super::terminal::{Consent, Terminal};
use crate::operations::input::Paging;
use crate::operations::{Admin, Refusal, views};
use crate::{Error, SetAsideFilter};

#[derive(Subcommand)]
pub(super) enum IntakeCommand {
    /// List the documents that have been set aside, with their reasons
    List {
        /// Only of this key
        #[arg(long)]
        key: Option<String>,
        #[command(flatten)]
        paging: Paging,
    },
    /// Have repaired documents adopted, each in its place in its key
    Retry(Which),
    /// Delete documents that have been set aside, so that their keys go on without them
    Discard {
        #[command(flatten)]
        which: Which,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Args)]
#[group(multiple = false)]
pub(super) struct Which {
    /// The document's _id, as `relaybus intake list` shows it
    #[arg(allow_negative_numbers = true)]
    id: Option<String>,
    /// Those of this key instead
    #[arg(long)]
    key: Option<String>,
    /// All of them instead
    #[arg(long)]
    all: bool,
}

impl IntakeCommand {
    pub async fn run(self, admin: Admin, terminal: Terminal) -> anyhow::Result<()> {
        let operator = admin.operator()?;
        match self {
            Self::List { key, paging } => {
                let page = paging
                    .of(operator.set_aside(key.map_or(SetAsideFilter::All, SetAsideFilter::Key)));
                terminal.show(&views::page(&page.await?, views::set_aside), tables::set_aside)
            }
            Self::Retry(which) => {
                let (filter, _) = which.find(&admin).await?;
                let retried = operator.retry_set_aside(filter).await?;
                terminal.show(&json!({ "retried": retried }), |_| {
                    format!(
                        "Retried {}. A worker sets aside again what is still malformed.",
                        documents(retried)
                    )
                })
            }
            Self::Discard { which, consent } => {
                let (filter, count) = which.find(&admin).await?;
                if count > 0 {
                    consent.ask(format_args!(
                        "This deletes {} for good, with no event.",
                        documents(count)
                    ))?;
                }
                let discarded =
                    if count > 0 { operator.discard_set_aside(filter).await? } else { 0 };
                terminal.show(&json!({ "discarded": discarded }), |_| {
                    format!("Discarded {}.", documents(discarded))
                })
            }
        }
    }
}

impl Which {
    /// Returns the filter, and how many documents it selects. Fails if an id or a key selects none.
    async fn find(self, admin: &Admin) -> Result<(SetAsideFilter, u64), Refusal> {
        let operator = admin.operator()?;
        let (count, filter) = match self {
            Self { id: Some(id), .. } => {
                let filter = SetAsideFilter::Id(id);
                (operator.set_aside(filter.clone()).await?.items.len() as u64, filter)
            }
            Self { key: Some(key), .. } => {
                (operator.intake(Some(&key)).await?.set_aside, SetAsideFilter::Key(key))
            }
            Self { all: true, .. } => {
                return Ok((SetAsideFilter::All, operator.intake(None).await?.set_aside));
            }
            _ => {
                return Err(Error::invalid(
                    "request",
                    "it selects no document; give an _id, --key or --all",
                )
                .into());
            }
        };
        let missing = "no such document is set aside; `relaybus intake list` shows those that are";
        if count == 0 { Err(Refusal::NotFound(missing.into())) } else { Ok((filter, count)) }
    }
}

fn documents(count: u64) -> String {
    format!("{count} document{}", if count == 1 { "" } else { "s" })
}
