//! Reading a request's fields, and answering in JSON.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Json;
use axum::extract::rejection::{JsonRejection, QueryRejection};
use axum::extract::{Query, RawQuery, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::state::SharedDashboard;
use crate::Error;
use crate::common::failure::clip;
use crate::common::instant::with_zone;
use crate::operations::input::Paging;
use crate::operations::{Admin, Answer, Refusal};

const SENT_AT: &str = "relaybus-sent-at";
const MAX_DELAY: Duration = Duration::from_secs(10);

type QueryPairs = Query<Vec<(String, String)>>;
type QueryFields = BTreeMap<String, String>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ById {
    pub id: String,
}

/// A `GET` that takes the fields of `Q` from the query string.
pub(super) fn query<
    S: Send + 'static,
    Q: DeserializeOwned + Send,
    A: Serialize,
    Fut: Future<Output = Answer<A>> + Send,
>(
    answer: impl FnOnce(Admin<S>, Q) -> Fut + Clone + Send + Sync + 'static,
) -> MethodRouter<SharedDashboard<S>> {
    get(
        move |State(dashboard): State<SharedDashboard<S>>,
              pairs: Result<QueryPairs, QueryRejection>| async move {
            let Query(pairs) = pairs.map_err(|error| bad_query(error.body_text()))?;
            let mut fields = QueryFields::new();
            for (name, value) in pairs {
                if fields.insert(name.clone(), value).is_some() {
                    return Err(bad_query(format!("`{name}` is given twice; give it once")));
                }
            }
            let fields = parse(fields)?;
            answer(dashboard.admin().await?, fields).await.map(Json)
        },
    )
}

/// Like `query`, and also reads the paging fields `limit` and `after`.
pub(super) fn list<
    S: Send + 'static,
    Q: DeserializeOwned + Send,
    A: Serialize,
    Fut: Future<Output = Answer<A>> + Send,
>(
    answer: impl FnOnce(Admin<S>, Q, Paging) -> Fut + Clone + Send + Sync + 'static,
) -> MethodRouter<SharedDashboard<S>> {
    query(async move |admin, mut fields: QueryFields| {
        let limit = fields.remove("limit").map_or(Ok(Paging::LIMIT), |it| it.parse());
        let after = fields.remove("after");
        let limit = limit.map_err(|_| bad_query("`limit` must be a number"))?;
        answer(admin, parse(fields)?, Paging { limit, after }).await
    })
}

fn parse<Q: DeserializeOwned>(fields: QueryFields) -> Answer<Q> {
    serde_json::to_value(fields).and_then(serde_json::from_value).map_err(bad_query)
}

fn bad_query(problem: impl std::fmt::Display) -> Refusal {
    Error::invalid("query", clip(problem)).into()
}

/// A `POST` of JSON, which no form on another site can send.
pub(super) fn change<
    S: Send + 'static,
    B: DeserializeOwned + Send + 'static,
    A: Serialize,
    Fut: Future<Output = Answer<A>> + Send,
>(
    answer: impl FnOnce(Admin<S>, B) -> Fut + Clone + Send + Sync + 'static,
) -> MethodRouter<SharedDashboard<S>> {
    post(
        move |State(dashboard): State<SharedDashboard<S>>,
              RawQuery(query): RawQuery,
              headers: HeaderMap,
              body: Result<Json<B>, JsonRejection>| async move {
            if query.is_some_and(|it| !it.is_empty()) {
                return Err(bad_query("a change takes none; put its fields into the body"));
            }
            let admin = dashboard.admin().await?;
            if let Err(why) = check_prompt(&admin, &headers).await {
                return Ok(problem(StatusCode::CONFLICT, &why));
            }
            Ok(match body {
                Ok(Json(body)) => Json(answer(admin, body).await?).into_response(),
                Err(refused) => problem(refused.status(), &refused.body_text()),
            })
        },
    )
}

/// Refuses a change that took longer than `MAX_DELAY` to arrive. The page sends the store's time
/// with each change. A request that was held up by a frozen server or a network outage must not
/// take effect when nobody expects it any more.
async fn check_prompt<S: Send + 'static>(
    admin: &Admin<S>,
    headers: &HeaderMap,
) -> Result<(), String> {
    let Some(header) = headers.get(SENT_AT) else { return Ok(()) };
    let sent_at =
        header.to_str().ok().and_then(with_zone).ok_or(format!("`{SENT_AT}` is no time"))?;
    let now = admin.now().await.map_err(|error| format!("{error}. Nothing was changed"))?;
    match now.duration_since(sent_at) {
        Ok(delay) if delay > MAX_DELAY => Err(format!(
            "it took {} s to arrive, so nothing was changed; look again, and repeat it",
            delay.as_secs()
        )),
        _ => Ok(()),
    }
}

#[derive(Serialize)]
struct ErrorView {
    error: String,
}

pub(super) fn problem(status: StatusCode, why: &str) -> Response {
    (status, Json(ErrorView { error: clip(why) })).into_response()
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status = match &self {
            Self::NotFound(_)
            | Self::Failed(Error::UnknownSubscriber { .. } | Error::UnknownJob { .. }) => {
                StatusCode::NOT_FOUND
            }
            Self::Failed(Error::Invalid { .. }) => StatusCode::BAD_REQUEST,
            Self::Stale(_) | Self::Failed(Error::Job { .. } | Error::Changed { .. }) => {
                StatusCode::CONFLICT
            }
            Self::Failed(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        problem(status, &self.to_string())
    }
}
