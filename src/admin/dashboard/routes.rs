//! The dashboard's routes. `docs/dashboard.md` lists them.

use std::sync::Arc;

use axum::extract::rejection::{JsonRejection, QueryRejection};
use axum::extract::{DefaultBodyLimit, Query, Request, State};
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::Dashboard;
use crate::Error;
use crate::admin::input::{Paging, RepairKind, ResolutionName, Selection};
use crate::admin::{Answer, Refusal, views};
use crate::failure::clip;

const BODY_BYTES: usize = 32 * 1024;

type Shared<S> = Arc<Dashboard<S>>;
type Fields = Map<String, Value>;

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
struct ByState {
    state: String,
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
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Resolving {
    id: String,
    resolution: ResolutionName,
}

pub(super) fn router<S: Send + 'static, T: Clone + Send + Sync + 'static>(
    dashboard: Shared<S>,
) -> Router<T> {
    let routes: Router<Shared<S>> = Router::new()
        .route("/", get(async || page()))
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
            list(async |it: Shared<S>, of: ByState, page| it.admin.jobs(&of.state, page).await),
        )
        .route("/api/mail/job", query(async |it: Shared<S>, of: ById| it.admin.job(&of.id).await))
        .route("/api/repair", change(repair))
        .route("/api/pause", change(async |it: Shared<S>, of| it.admin.set_paused(&of, true).await))
        .route(
            "/api/resume",
            change(async |it: Shared<S>, of| it.admin.set_paused(&of, false).await),
        )
        .route(
            "/api/mail/pause",
            change(async |it: Shared<S>, of| it.admin.set_mail_paused(&of, true).await),
        )
        .route(
            "/api/mail/resume",
            change(async |it: Shared<S>, of| it.admin.set_mail_paused(&of, false).await),
        )
        .route(
            "/api/mail/resolve",
            change(async |it: Shared<S>, of: Resolving| {
                it.admin.resolve(&of.id, of.resolution).await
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
    let repair = it.action.of(&operator, &it.select.filter_to_change(it.all)?);
    Ok(views::changed(&if it.dry_run { repair.dry_run() } else { repair }.await?))
}

/// A `GET` that takes the fields of `Q` from the query string.
fn query<S: Send + 'static, Q: DeserializeOwned + Send, Fut: Future<Output = Answer> + Send>(
    answer: impl FnOnce(Shared<S>, Q) -> Fut + Clone + Send + Sync + 'static,
) -> MethodRouter<Shared<S>> {
    get(move |State(dashboard), fields: Result<Query<Fields>, QueryRejection>| async move {
        let Query(fields) = fields.map_err(|error| bad_query(error.body_text()))?;
        answer(dashboard, parse(fields)?).await.map(Json)
    })
}

/// The same, with `limit` and `after`.
fn list<S: Send + 'static, Q: DeserializeOwned + Send, Fut: Future<Output = Answer> + Send>(
    answer: impl FnOnce(Shared<S>, Q, Paging) -> Fut + Clone + Send + Sync + 'static,
) -> MethodRouter<Shared<S>> {
    query(async move |dashboard, mut fields: Fields| {
        let mut take = |name| Some(fields.remove(name)?.as_str()?.to_owned());
        let (limit, after) =
            (take("limit").map_or(Ok(Paging::LIMIT), |it| it.parse()), take("after"));
        let limit = limit.map_err(|_| bad_query("`limit` must be a number"))?;
        answer(dashboard, parse(fields)?, Paging { limit, after }).await
    })
}

fn parse<Q: DeserializeOwned>(fields: Fields) -> Answer<Q> {
    serde_json::from_value(fields.into()).map_err(bad_query)
}

fn bad_query(problem: impl std::fmt::Display) -> Refusal {
    Error::invalid("query", clip(problem)).into()
}

/// A `POST` of JSON, which no form on another site can send.
fn change<
    S: Send + 'static,
    B: DeserializeOwned + Send + 'static,
    Fut: Future<Output = Answer> + Send,
>(
    answer: impl FnOnce(Shared<S>, B) -> Fut + Clone + Send + Sync + 'static,
) -> MethodRouter<Shared<S>> {
    post(move |State(dashboard), body: Result<Json<B>, JsonRejection>| async move {
        match body {
            Ok(Json(body)) => answer(dashboard, body).await.map(Json).into_response(),
            Err(refused) => problem(refused.status(), &refused.body_text()),
        }
    })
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
            let body = if head.uri.path() == "/" { page() } else { problem(status, why) };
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

/// The style and the script are in the page, so that it works under any path.
fn page() -> Response {
    let nonce = uuid::Uuid::new_v4().simple().to_string();
    let page = format!(
        include_str!("assets/page.html"),
        nonce = nonce,
        style = include_str!("assets/style.css"),
        script = concat!(
            include_str!("assets/parts.js"),
            include_str!("assets/views.js"),
            include_str!("assets/main.js")
        ),
    );
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; img-src data:; \
         connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'"
    );
    ([(header::CONTENT_SECURITY_POLICY, policy)], Html(page)).into_response()
}

fn problem(status: StatusCode, why: &str) -> Response {
    (status, Json(json!({ "error": clip(why) }))).into_response()
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status = match &self {
            Self::NotFound(_)
            | Self::Failed(Error::UnknownSubscriber { .. } | Error::UnknownJob { .. }) => {
                StatusCode::NOT_FOUND
            }
            Self::Failed(Error::Invalid { .. }) => StatusCode::BAD_REQUEST,
            Self::Failed(Error::Job { .. }) => StatusCode::CONFLICT,
            Self::Failed(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        problem(status, &self.to_string())
    }
}
