//! The dashboard's side of mail.

use axum::Router;
use axum::routing::MethodRouter;
use serde::Deserialize;

use super::json::{ById, change, list, query};
use super::{Dashboard, SharedDashboard};
use crate::mail::Outbox;
use crate::operations::Answer;
use crate::operations::mail::{JobSelection, MailAction, ResolutionName, views};
use crate::operations::views::time;

impl<S: Send + 'static> Dashboard<S> {
    /// Shows this outbox's mail too.
    pub fn outbox(mut self, outbox: &Outbox<S>) -> Self {
        self.admin.outbox = Some(outbox.clone());
        self
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct RepairingMail {
    action: MailAction,
    select: JobSelection,
    #[serde(default)]
    dry_run: bool,
    at_most: Option<u64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct OneJob {
    id: String,
    revision: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Resolving {
    id: String,
    resolution: ResolutionName,
    revision: Option<String>,
}

pub(super) fn routes<S: Send + 'static>() -> Router<SharedDashboard<S>> {
    Router::new()
        .route(
            "/api/mail/jobs",
            list(async |it: SharedDashboard<S>, of, page| it.admin.jobs(of, page).await),
        )
        .route(
            "/api/mail/job",
            query(async |it: SharedDashboard<S>, of: ById| it.admin.job(&of.id).await),
        )
        .route(
            "/api/mail/pause",
            change(async |it: SharedDashboard<S>, of| it.admin.set_mail_paused(&of, true).await),
        )
        .route(
            "/api/mail/resume",
            change(async |it: SharedDashboard<S>, of| it.admin.set_mail_paused(&of, false).await),
        )
        .route("/api/mail/repair", change(repair_mail))
        .route("/api/mail/cancel", on_one_job(MailAction::Cancel))
        .route("/api/mail/run_now", on_one_job(MailAction::RunNow))
        .route(
            "/api/mail/resolve",
            change(async |it: SharedDashboard<S>, of: Resolving| {
                it.admin.repair_job(&of.id, of.resolution.into(), of.revision.as_deref()).await
            }),
        )
}

async fn repair_mail<S: Send + 'static>(
    dashboard: SharedDashboard<S>,
    it: RepairingMail,
) -> Answer {
    let outbox = dashboard.admin.outbox()?;
    let filter = it.select.filter()?;
    if it.dry_run {
        let (counted, found) = it.action.dry_run(outbox, filter).await?;
        let mut answer = views::changed(&found);
        answer["until"] = counted.until.map(time).into();
        return Ok(answer);
    }
    let mut repair = it.action.on_all(outbox, &filter);
    if let Some(confirmed) = it.at_most {
        repair = repair.at_most(confirmed);
    }
    Ok(views::changed(&repair.await?))
}

fn on_one_job<S: Send + 'static>(action: MailAction) -> MethodRouter<SharedDashboard<S>> {
    change(move |dashboard: SharedDashboard<S>, job: OneJob| async move {
        dashboard.admin.repair_job(&job.id, action, job.revision.as_deref()).await
    })
}
