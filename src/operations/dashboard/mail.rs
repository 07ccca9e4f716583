//! The dashboard's side of mail.

use axum::Router;
use axum::routing::MethodRouter;
use serde::Deserialize;

use super::json::{ById, change, list, query};
use super::{Dashboard, SharedDashboard};
use crate::mail::Outbox;
use crate::operations::mail::{JobSelection, MailAction, ResolutionName, Tenant, views};
use crate::operations::views::time;
use crate::operations::{Admin, Answer};

impl<S: Send + 'static> Dashboard<S> {
    /// Shows this outbox's mail too, and that of the other queues in its store.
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

async fn repair_mail<S: Send + 'static>(admin: Admin<S>, it: RepairingMail) -> Answer {
    let admin = admin.in_queue(it.select.queue.as_deref()).await?;
    let outbox = admin.outbox()?;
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
    change(move |admin: Admin<S>, job: OneJob| async move {
        admin.in_queue_of(&job.id).await?.repair_job(&job.id, action, job.revision.as_deref()).await
    })
}

fn set_paused<S: Send + 'static>(paused: bool) -> MethodRouter<SharedDashboard<S>> {
    change(move |admin: Admin<S>, of: Tenant| async move {
        admin.in_queue(of.queue.as_deref()).await?.set_mail_paused(&of, paused).await
    })
}
