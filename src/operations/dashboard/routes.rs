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
use crate::operations::views::{ChangedView, Overview, PauseView, UtcTime};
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
struct OfKey {
    key: Option<String>,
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
    let is_read_only = dashboard.access.is_read_only;
    let routes: Router<SharedDashboard<S>> = assets::router()
        .route("/api/now", query(now))
        .route("/api/stats", query(move |admin, of| stats(admin, of, is_read_only)))
        .route(
            "/api/deliveries",
            list(async |it: Admin<S>, of, page| it.deliveries(of, page).await),
        )
        .route("/api/dead", query(async |it: Admin<S>, of| it.dead_letters(of).await))
        .route("/api/events", list(async |it: Admin<S>, of, page| it.events(of, page).await))
        .route("/api/event", query(async |it: Admin<S>, of: ById| it.event(&of.id).await))
        .route(
            "/api/why",
            query(async |it: Admin<S>, of: ByKey| it.why(of.subscriber, &of.key).await),
        )
        .route("/api/repair", change(repair))
        .route("/api/pause", change(async |it: Admin<S>, of| it.set_paused(of, true).await))
        .route("/api/resume", change(resume))
        .merge(timer_routes());
    #[cfg(feature = "mail")]
    let routes = routes.merge(super::mail::routes());
    let guarded = routes.route_layer(from_fn_with_state(dashboard.clone(), guard));
    guarded.layer(DefaultBodyLimit::max(BODY_BYTES)).with_state(dashboard)
}

fn timer_routes<S: Send + 'static>() -> Router<SharedDashboard<S>> {
    let timers = async |it: Admin<S>, of: OfKey, page| it.timers(of.key, page).await;
    let fire = async |it: Admin<S>, which| it.fire_timer(which).await;
    let cancel = async |it: Admin<S>, which| it.cancel_timer(which).await;
    let schedules = async |it: Admin<S>, _: NoFields, page| it.schedules(None, page).await;
    let change_schedule =
        async |it: Admin<S>, to: ChangingSchedule| it.change_schedule(&to.name, to.action).await;
    Router::new()
        .route("/api/timers", list(timers))
        .route("/api/timer/fire", change(fire))
        .route("/api/timer/cancel", change(cancel))
        .route("/api/schedules", list(schedules))
        .route("/api/schedule", change(change_schedule))
}

async fn now<S: Send + 'static>(admin: Admin<S>, _: NoFields) -> Answer<NowView> {
    Ok(NowView { now: UtcTime(admin.now().await?) })
}

async fn stats<S: Send + 'static>(
    admin: Admin<S>,
    of: BySubscriber,
    read_only: bool,
) -> Answer<StatsView> {
    Ok(StatsView { overview: admin.stats(of.subscriber).await?, read_only })
}

async fn repair<S: Send + 'static>(admin: Admin<S>, it: Repairing) -> Answer<ChangedView> {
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
    Ok(ChangedView::from(&result))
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
