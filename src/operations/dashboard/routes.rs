//! The dashboard's routes. `docs/dashboard.md` lists them.

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};

use super::assets;
use super::json::{ById, change, list, problem, query};
use super::state::SharedDashboard;
use crate::Changed;
use crate::operations::input::{PauseTarget, Selection};
use crate::operations::repair::{RepairKind, RepairOptions};
use crate::operations::timers::ScheduleAction;
use crate::operations::views::{Overview, PauseView, UtcTime};
use crate::operations::{Admin, Answer, Refusal};

const BODY_BYTES: usize = 32 * 1024;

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
    tenant: Option<String>,
    #[serde(default)]
    keep_type_pauses: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NoFields {}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ChangingSchedule {
    name: String,
    action: ScheduleAction,
}

#[derive(Serialize)]
struct NowView {
    now: UtcTime,
}

#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "camelCase")]
pub(super) struct StatsView {
    #[serde(flatten)]
    overview: Overview,
    read_only: bool,
}

pub(super) fn router<S: Send + 'static, T: Clone + Send + Sync + 'static>(
    dashboard: SharedDashboard<S>,
) -> Router<T> {
    let read_only = dashboard.access.is_read_only;
    let stats = move |it: Admin<S>, of: BySubscriber| async move {
        Ok(StatsView { overview: it.stats(of.subscriber).await?, read_only })
    };
    let now = async |it: Admin<S>, _: NoFields| Ok(NowView { now: UtcTime(it.now().await?) });
    let why = async |it: Admin<S>, of: ByKey| it.why(of.subscriber, &of.key).await;
    let schedules = async |it: Admin<S>, _: NoFields, page| it.schedules(None, page).await;
    let change_schedule =
        async |it: Admin<S>, to: ChangingSchedule| it.change_schedule(&to.name, to.action).await;
    let routes: Router<SharedDashboard<S>> = assets::router()
        .route("/api/now", query(now))
        .route("/api/stats", query(stats))
        .route("/api/deliveries", list(Admin::deliveries))
        .route("/api/dead", query(Admin::dead_letters))
        .route("/api/events", list(Admin::events))
        .route("/api/event", query(async |it: Admin<S>, of: ById| it.event(&of.id).await))
        .route("/api/why", query(why))
        .route("/api/repair", change(repair))
        .route("/api/pause", change(async |it: Admin<S>, of| it.set_paused(of, true).await))
        .route("/api/resume", change(resume))
        .route("/api/timers", list(Admin::timers))
        .route("/api/timer/fire", change(Admin::fire_timer))
        .route("/api/timer/cancel", change(Admin::cancel_timer))
        .route("/api/schedules", list(schedules))
        .route("/api/schedule", change(change_schedule));
    #[cfg(feature = "mail")]
    let routes = routes.merge(super::mail::routes());
    let guarded = routes.route_layer(from_fn_with_state(dashboard.clone(), guard));
    guarded.layer(DefaultBodyLimit::max(BODY_BYTES)).with_state(dashboard)
}

async fn repair<S: Send + 'static>(admin: Admin<S>, it: Repairing) -> Answer<Changed> {
    let operator = admin.operator()?;
    let filter = match &it.revision {
        Some(revision) => admin.delivery_as_seen(it.select, revision).await?,
        None => it.action.filter(it.select, it.all)?,
    };
    let options = RepairOptions { dry_run: it.dry_run, at_most: it.at_most };
    let result = it.action.of(&operator, &filter, options).await?;
    if it.revision.is_some() && result == Changed::default() {
        return Err(Refusal::Stale("delivery"));
    }
    Ok(result)
}

async fn resume<S: Send + 'static>(
    admin: Admin<S>,
    it: Resuming,
) -> Answer<PauseView<PauseTarget>> {
    let Resuming { subscriber, event_type, tenant, keep_type_pauses } = it;
    let target = PauseTarget { subscriber, event_type, tenant };
    if keep_type_pauses && target.event_type.is_none() && target.tenant.is_none() {
        return admin.resume_keeping_type_pauses(target).await;
    }
    admin.set_paused(target, false).await
}

async fn guard<S: Send + 'static>(
    State(dashboard): State<SharedDashboard<S>>,
    request: Request,
    next: Next,
) -> Response {
    let (head, body) = request.into_parts();
    let mut response = match dashboard.access.check(&head) {
        Ok(()) => next.run(Request::from_parts(head, body)).await,
        // The page is served without the token too. It holds no data, and prompts the user for the
        // token.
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
