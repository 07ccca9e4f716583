//! Resolving, cancelling and hurrying one mail, or all that a filter selects.

use clap::Args;

use super::stores::{MailStore, tell_of_other_queues};
use crate::Changed;
use crate::mail::{JobState, Jobs};
use crate::operations::cli::exit::WorkLeft;
use crate::operations::cli::repair::Confirmation;
use crate::operations::cli::tables::layout::counted;
use crate::operations::cli::tables::mail as tables;
use crate::operations::cli::terminal::Terminal;
use crate::operations::mail::{JobSelection, MailAction};
use crate::operations::views::{MailChangedView, UtcTime};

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
    #[command(flatten)]
    confirmation: Confirmation,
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
        let mut narrowed = filter.clone();
        let repair = async |options| action.on_all(outbox, &mut narrowed, options).await;
        let plan = |found: &Changed| plan(action, &filter, found.changed) + &left_alone(found);
        let result = self.confirmation.run(repair, plan).await?;
        let view = MailChangedView::from(&result);
        if self.confirmation.dry_run {
            return terminal.say(&view, plan(&result));
        }
        terminal.say(
            &view,
            format!("Changed {}.{}", counted(result.changed, "mail"), left_alone(&result)),
        )?;
        // `run-now` skips mail that is already due, which is not a failure.
        if result.skipped > 0 && action != MailAction::RunNow {
            return Err(WorkLeft(format!("left out {}", counted(result.skipped, "mail"))).into());
        }
        Ok(())
    }
}

fn plan(action: MailAction, filter: &Jobs, count: u64) -> String {
    let mut selected = format!("{} in the state {}", counted(count, "mail"), filter.state);
    if let Some(tenant) = &filter.tenant {
        selected += &format!(", of the tenant {tenant:?}");
    }
    if let Some(code) = &filter.failure_code {
        selected += &format!(", with the code {code:?}");
    }
    if let Some(since) = filter.since {
        selected += &format!(", since {}", UtcTime(since));
    }
    if let Some(until) = filter.until {
        selected += &format!(", until {}", UtcTime(until));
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

fn left_alone(result: &Changed) -> String {
    match result.skipped {
        0 => String::new(),
        count => format!(" It does not apply to {count} more; repair one by its id to see why."),
    }
}
