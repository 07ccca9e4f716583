//! Resolving, cancelling and hurrying one mail, or all that a filter selects.

use clap::Args;

use super::stores::MailStore;
use super::{tables, tell_of_other_queues};
use crate::mail::{JobState, Jobs};
use crate::operations::cli::Unfinished;
use crate::operations::cli::terminal::{Consent, Terminal};
use crate::operations::mail::{JobSelection, MailAction, views};
use crate::operations::views::time;

#[derive(Args)]
pub(in crate::operations::cli) struct JobTarget {
    /// The job's id. Without one, --state and the other filters select many
    #[arg(conflicts_with_all = ["state", "tenant", "code", "since", "until", "dry_run"])]
    id: Option<String>,
    /// Refuse if the job has changed since `mail show` printed this revision
    #[arg(long, requires = "id", conflicts_with = "state")]
    revision: Option<String>,
    #[command(flatten)]
    selection: JobSelection,
    /// Count what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    consent: Consent,
}

impl JobTarget {
    pub(super) async fn repair(
        self,
        action: MailAction,
        store: &impl MailStore,
        terminal: Terminal,
    ) -> anyhow::Result<()> {
        let admin = store.admin().await?;
        tell_of_other_queues(&admin).await?;
        if let Some(id) = &self.id {
            let job = admin.repair_job(id, action, self.revision.as_deref()).await?;
            return terminal.show(&job, tables::job);
        }
        let outbox = admin.outbox()?;
        let filter = self.selection.filter()?;
        let result = if self.consent.yes && !self.dry_run {
            action.on_all(outbox, &filter).await?
        } else {
            let (counted, found) = action.dry_run(outbox, filter.clone()).await?;
            let plan = plan(action, &filter, found.changed) + &left_alone(found);
            if self.dry_run {
                return terminal.show(&views::changed(&found), |_| plan);
            }
            if found.changed == 0 {
                found
            } else {
                self.consent.ask(plan)?;
                let mut result = action.on_all(outbox, &counted).at_most(found.changed).await?;
                // The repair stops at the last mail that it changes, and so does not count later
                // mails that it would skip. The dry run has counted them.
                result.skipped = result.skipped.max(found.skipped);
                result
            }
        };
        terminal.show(&views::changed(&result), |_| {
            format!("Changed {}.{}", mails(result.changed), left_alone(result))
        })?;
        // `run-now` skips mail that is already due, which is not a failure.
        if result.skipped > 0 && action != MailAction::RunNow {
            return Err(Unfinished(format!("left out {}", mails(result.skipped))).into());
        }
        Ok(())
    }
}

fn mails(count: u64) -> String {
    format!("{count} mail{}", if count == 1 { "" } else { "s" })
}

fn plan(action: MailAction, filter: &Jobs, count: u64) -> String {
    let mut selected = format!("{} in the state {}", mails(count), filter.state);
    if let Some(tenant) = &filter.tenant {
        selected += &format!(", of the tenant {tenant:?}");
    }
    if let Some(code) = &filter.failure_code {
        selected += &format!(", with the code {code:?}");
    }
    if let Some(since) = filter.since {
        selected += &format!(", since {}", time(since));
    }
    if let Some(until) = filter.until {
        selected += &format!(", until {}", time(until));
    }
    match action {
        MailAction::SendAgain if filter.state == JobState::DeliveryUnknown => format!(
            "This would send again {selected}. Each may have gone out already, and would then arrive twice."
        ),
        MailAction::SendAgain => format!("This would send again {selected}."),
        MailAction::Accepted => format!("This would record as sent {selected}. That is final."),
        MailAction::Failed => format!("This would record as failed {selected}."),
        MailAction::Cancel => format!("This would cancel {selected}. That is final."),
        MailAction::RunNow => format!("This would end the wait of {selected}."),
    }
}

fn left_alone(result: crate::Changed) -> String {
    match result.skipped {
        0 => String::new(),
        count => format!(" It does not apply to {count} more; repair one by its id to see why."),
    }
}
