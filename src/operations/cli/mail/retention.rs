//! `relaybus mail retention`, which is also mail's part of `relaybus retention`.

use clap::Args;
use serde::Serialize;

use crate::Result;
use crate::common::payload::named;
use crate::common::retention::Period;
use crate::mail::{KeepData, MailRetention, Outbox};
use crate::operations::cli::tables::layout::retention_line;
use crate::operations::cli::terminal::{Consent, Terminal};
use crate::operations::{Admin, Answer};

#[derive(Args)]
pub(in crate::operations::cli) struct MailRetentionArgs {
    /// Keep accepted and cancelled mail this long or `forever`
    #[arg(long, value_name = "DURATION")]
    accepted: Option<Period>,
    /// Keep failed mail this long or `forever`
    #[arg(long, value_name = "DURATION")]
    failed: Option<Period>,
    /// Which finished mail keeps its addresses and content
    #[arg(long, value_name = "WHICH", value_parser = ["none", "failed", "all"], ignore_case = true)]
    keep_data: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(in crate::operations::cli) struct MailRetentionView {
    queue: String,
    accepted_seconds: Option<f64>,
    failed_seconds: Option<f64>,
    keep_data: Option<KeepData>,
    set_by: Vec<String>,
}

impl MailRetentionArgs {
    pub async fn run<S: Send + 'static>(
        self,
        admin: Admin<S>,
        consent: Consent,
        terminal: Terminal,
    ) -> anyhow::Result<()> {
        if let Some(new) = self.changed(&admin).await? {
            consent
                .ask(format!("Every process would keep {}, and purge the rest.", describe(&new)))?;
            admin.outbox()?.set_retention(new).await?;
        }
        let (line, view) = stored(admin.outbox()?).await?;
        terminal.say(&view, line)
    }

    /// The queue's retention with these flags applied, if any is given.
    pub async fn changed<S: Send + 'static>(
        &self,
        admin: &Admin<S>,
    ) -> Answer<Option<MailRetention>> {
        if self.accepted.is_none() && self.failed.is_none() && self.keep_data.is_none() {
            return Ok(None);
        }
        let stored = admin.outbox()?.retention().await?.effective.unwrap_or_default();
        let accepted = self.accepted.map_or(stored.accepted, Period::length);
        let failed = self.failed.map_or(stored.failed, Period::length);
        let keep_data = match self.keep_data.as_deref() {
            Some(name) => named("--keep-data", &name.to_lowercase())?,
            None => stored.keep_data,
        };
        let retention = MailRetention::new(accepted, failed).keep_data(keep_data);
        retention.check()?;
        Ok(Some(retention))
    }
}

pub(in crate::operations::cli) fn describe(it: &MailRetention) -> String {
    let data = match it.keep_data {
        KeepData::None => "no job",
        KeepData::Failed => "failed jobs",
        KeepData::All => "every job",
    };
    let accepted = Period::new(it.accepted);
    let failed = Period::new(it.failed);
    format!("accepted mail {accepted}, failed mail {failed}, and the data of {data}")
}

/// The queue's stored retention, as a sentence and as a view.
pub(in crate::operations::cli) async fn stored<S: Send + 'static>(
    outbox: &Outbox<S>,
) -> Result<(String, MailRetentionView)> {
    let stored = outbox.retention().await?;
    let set_by = stored.set_by;
    let it = stored.effective.as_ref();
    let line =
        retention_line(&format!("The queue `{}`", outbox.queue()), it.map(describe), &set_by);
    let view = MailRetentionView {
        queue: outbox.queue().into(),
        accepted_seconds: it.and_then(|it| Period::new(it.accepted).seconds()),
        failed_seconds: it.and_then(|it| Period::new(it.failed).seconds()),
        keep_data: it.map(|it| it.keep_data),
        set_by,
    };
    Ok((line, view))
}
