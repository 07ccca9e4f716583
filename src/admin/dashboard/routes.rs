//! The dashboard's routes. `docs/dashboard.md` lists them.

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::MethodRouter;
use serde::Deserialize;

use super::json::{change, list, problem, query};
use super::{Shared, assets};
use crate::Changed;
use crate::admin::input::{RepairKind, ResolutionName, Selection, Subject};
use crate::admin::mail::{JobSelection, MailAction};
use crate::admin::{Answer, Refusal, views};

const BODY_BYTES: usize = 32 * 1024;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ById {
    id: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct BySubscriber {
    subscriber: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ByKey {
    key: String,
    subscriber: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Repairing {
    action: RepairKind,
    select: Selection,
    #[serde(default)]
    all: bool,
    #[serde(default)]
    dry_run: bool,
    /// How many deliveries the user has confirmed.
    at_most: Option<u64>,
    /// The revision of the one delivery that the user saw.
    revision: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Resuming {
    subscriber: String,
    #[serde(rename = "type")]
    event_type: Option<String>,
    #[serde(default)]
    keep_type_pauses: bool,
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

pub(super) fn router<S: Send + 'static, T: Clone + Send + Sync + 'static>(
    dashboard: Shared<S>,
) -> Router<T> {
    let routes: Router<Shared<S>> = assets::router()
        .route("/api/stats", query(stats))
        .route(
            "/api/deliveries",
            list(async |it: Shared<S>, of, page| it.admin.deliveries(of, page).await),
        )
        .route("/api/dead", query(async |it: Shared<S>, of| it.admin.dead_letters(of).await))
        .route("/api/events", list(async |it: Shared<S>, of, page| it.admin.events(of, page).await))
        .route("/api/event", query(async |it: Shared<S>, of: ById| it.admin.event(&of.id).await))
        .route(
            "/api/why",
            query(async |it: Shared<S>, of: ByKey| it.admin.why(of.subscriber, &of.key).await),
        )
        .route(
            "/api/mail/jobs",
            list(async |it: Shared<S>, of, page| it.admin.jobs(of, page).await),
        )
        .route("/api/mail/job", query(async |it: Shared<S>, of: ById| it.admin.job(&of.id).await))
        .route("/api/repair", change(repair))
        .route("/api/pause", change(async |it: Shared<S>, of| it.admin.set_paused(&of, true).await))
        .route("/api/resume", change(resume))
        .route(
            "/api/mail/pause",
            change(async |it: Shared<S>, of| it.admin.set_mail_paused(&of, true).await),
        )
        .route(
            "/api/mail/resume",
            change(async |it: Shared<S>, of| it.admin.set_mail_paused(&of, false).await),
        )
        .route("/api/mail/repair", change(repair_mail))
        .route("/api/mail/cancel", on_one_job(MailAction::Cancel))
        .route("/api/mail/run_now", on_one_job(MailAction::RunNow))
        .route(
            "/api/mail/resolve",
            change(async |it: Shared<S>, of: Resolving| {
                it.admin.repair_job(&of.id, of.resolution.into(), of.revision.as_deref()).await
            }),
        );
    let guarded = routes.route_layer(from_fn_with_state(dashboard.clone(), guard));
    guarded.layer(DefaultBodyLimit::max(BODY_BYTES)).with_state(dashboard)
}

async fn stats<S: Send + 'static>(dashboard: Shared<S>, of: BySubscriber) -> Answer {
    let mut stats = dashboard.admin.stats(of.subscriber).await?;
    stats["readOnly"] = dashboard.guard.is_read_only.into();
    Ok(stats)
}

async fn repair<S: Send + 'static>(dashboard: Shared<S>, it: Repairing) -> Answer {
    let operator = dashboard.admin.operator()?;
    let filter = match &it.revision {
        Some(revision) => dashboard.admin.delivery_as_seen(it.select, revision).await?,
        None => it.select.filter_to_change(it.all)?,
    };
    let mut repair = it.action.of(&operator, &filter);
    if let Some(confirmed) = it.at_most {
        repair = repair.at_most(confirmed);
    }
    if it.dry_run {
        repair = repair.dry_run();
    }
    let result = repair.await?;
    if it.revision.is_some() && result == Changed::default() {
        return Err(Refusal::Stale);
    }
    Ok(views::changed(&result))
}

async fn repair_mail<S: Send + 'static>(dashboard: Shared<S>, it: RepairingMail) -> Answer {
    let outbox = dashboard.admin.outbox()?;
    let filter = it.select.filter()?;
    if it.dry_run {
        let (counted, found) = it.action.dry_run(outbox, filter).await?;
        let mut answer = views::mail_changed(&found);
        answer["until"] = counted.until.map(views::time).into();
        return Ok(answer);
    }
    let mut repair = it.action.on_all(outbox, &filter);
    if let Some(confirmed) = it.at_most {
        repair = repair.at_most(confirmed);
    }
    Ok(views::mail_changed(&repair.await?))
}

fn on_one_job<S: Send + 'static>(action: MailAction) -> MethodRouter<Shared<S>> {
    change(move |dashboard: Shared<S>, job: OneJob| async move {
        dashboard.admin.repair_job(&job.id, action, job.revision.as_deref()).await
    })
}

async fn resume<S: Send + 'static>(dashboard: Shared<S>, it: Resuming) -> Answer {
    let Resuming { subscriber, event_type, keep_type_pauses } = it;
    if keep_type_pauses && event_type.is_none() {
        return dashboard.admin.resume_keeping_type_pauses(&subscriber).await;
    }
    dashboard.admin.set_paused(&Subject { subscriber, event_type }, false).await
}

async fn guard<S: Send + 'static>(
    State(dashboard): State<Shared<S>>,
    request: Request,
    next: Next,
) -> Response {
    let (head, body) = request.into_parts();
    let mut response = match dashboard.guard.check(&head) {
        Ok(()) => next.run(Request::from_parts(head, body)).await,
        // The page holds no data, and asks for the token.
        Err((status @ StatusCode::UNAUTHORIZED, why)) => {
            let body = if head.uri.path() == "/" { assets::page() } else { problem(status, why) };
            (status, [(header::WWW_AUTHENTICATE, "Bearer")], body).into_response()
        }
        Err((status, why)) => problem(status, why),
    };
    for (name, value) in [
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
