//! The dashboard's side of mail.

use axum::Router;
use axum::routing::MethodRouter;
use serde::Deserialize;

use super::json::{ById, change, list, query};
use super::state::SharedDashboard;
use crate::operations::mail::{JobSelection, MailAction, MailPauseTarget, ResolutionName};
use crate::operations::repair::RepairOptions;
use crate::operations::views::{MailChangedView, UtcTime};
use crate::operations::{Admin, Answer};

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
    let jobs = async |it: Admin<S>, of: JobSelection, page| {
        it.in_queue(of.queue.as_deref()).await?.jobs(of, page).await
    };
    let job = async |it: Admin<S>, of: ById| it.in_queue_of(&of.id).await?.job(&of.id).await;
    Router::new()
        .route("/api/mail/jobs", list(jobs))
        .route("/api/mail/job", query(job))
        .route("/api/mail/pause", set_paused(true))
        .route("/api/mail/resume", set_paused(false))
        .route("/api/mail/repair", change(repair_mail))
        .route("/api/mail/cancel", on_one_job(MailAction::Cancel))
        .route("/api/mail/run_now", on_one_job(MailAction::RunNow))
        .route(
            "/api/mail/resolve",
            change(async |it: Admin<S>, of: Resolving| {
                let it = it.in_queue_of(&of.id).await?;
                it.repair_job(&of.id, of.resolution.into(), of.revision.as_deref()).await
            }),
        )
}

async fn repair_mail<S: Send + 'static>(
    admin: Admin<S>,
    it: RepairingMail,
) -> Answer<MailChangedView> {
    let admin = admin.in_queue(it.select.queue.as_deref()).await?;
    let mut filter = it.select.filter()?;
    let options = RepairOptions { dry_run: it.dry_run, at_most: it.at_most };
    let result = it.action.on_all(admin.outbox()?, &mut filter, options).await?;
    let until = it.dry_run.then(|| filter.until.map(UtcTime));
    Ok(MailChangedView { until, ..MailChangedView::from(&result) })
}

fn on_one_job<S: Send + 'static>(action: MailAction) -> MethodRouter<SharedDashboard<S>> {
    change(move |admin: Admin<S>, job: OneJob| async move {
        admin.in_queue_of(&job.id).await?.repair_job(&job.id, action, job.revision.as_deref()).await
    })
}

fn set_paused<S: Send + 'static>(paused: bool) -> MethodRouter<SharedDashboard<S>> {
    change(move |admin: Admin<S>, of: MailPauseTarget| async move {
        admin.in_queue(of.queue.as_deref()).await?.set_mail_paused(of, paused).await
    })
}
