//! The commands for documents of the intake that have been set aside. The comments here are their help.

use clap::{Args, Subcommand};

use super::summary::Summary;
use super::tables::intake::set_aside;
use super::tables::layout::{counted, page};
use super::terminal::{Consent, Terminal};
use crate::operations::input::{OfKey, Paged};
use crate::operations::views::PageView;
use crate::operations::{Admin, Refusal};
use crate::{Error, SetAsideFilter};

#[derive(Subcommand)]
pub(super) enum IntakeCommand {
    /// List the documents that have been set aside, with their reasons
    List(Paged<OfKey>),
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
            Self::List(Paged { filter: OfKey { key }, paging }) => {
                let list = operator.set_aside(key.map_or(SetAsideFilter::All, SetAsideFilter::Key));
                terminal.show(&PageView::from(paging.of(list).await?), |it| page(it, set_aside))
            }
            Self::Retry(which) => {
                let (filter, _) = which.find(&admin).await?;
                let retried = operator.retry_set_aside(filter).await?;
                let count = counted(retried, "document");
                let text =
                    format!("Retried {count}. A worker sets aside again what is still malformed.");
                terminal.say(&Summary::IntakeRetry { retried }, text)
            }
            Self::Discard { which, consent } => {
                let (filter, count) = which.find(&admin).await?;
                let mut discarded = 0;
                if count > 0 {
                    let documents = counted(count, "document");
                    consent
                        .ask(format_args!("This deletes {documents} for good, with no event."))?;
                    discarded = operator.discard_set_aside(filter).await?;
                }
                let text = format!("Discarded {}.", counted(discarded, "document"));
                terminal.say(&Summary::IntakeDiscard { discarded }, text)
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
                let problem = "it selects no document; give an _id, --key or --all";
                return Err(Error::invalid("request", problem).into());
            }
        };
        let missing = "no such document is set aside; `relaybus intake list` shows those that are";
        if count == 0 { Err(Refusal::NotFound(missing.into())) } else { Ok((filter, count)) }
    }
}
