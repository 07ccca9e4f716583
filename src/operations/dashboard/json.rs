//! Reading a request's fields, and answering in JSON.

use axum::Json;
use axum::extract::rejection::{JsonRejection, QueryRejection};
use axum::extract::{Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::SharedDashboard;
use crate::Error;
use crate::common::failure::clip;
use crate::operations::input::Paging;
use crate::operations::{Answer, Refusal};

type QueryFields = Map<String, Value>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ById {
    pub id: String,
}

/// A `GET` that takes the fields of `Q` from the query string.
pub(super) fn query<
    S: Send + 'static,
    Q: DeserializeOwned + Send,
    Fut: Future<Output = Answer> + Send,
>(
    answer: impl FnOnce(SharedDashboard<S>, Q) -> Fut + Clone + Send + Sync + 'static,
) -> MethodRouter<SharedDashboard<S>> {
    get(move |State(dashboard), fields: Result<Query<QueryFields>, QueryRejection>| async move {
        let Query(fields) = fields.map_err(|error| bad_query(error.body_text()))?;
        answer(dashboard, parse(fields)?).await.map(Json)
    })
}

/// The same, with `limit` and `after`.
pub(super) fn list<
    S: Send + 'static,
    Q: DeserializeOwned + Send,
    Fut: Future<Output = Answer> + Send,
>(
    answer: impl FnOnce(SharedDashboard<S>, Q, Paging) -> Fut + Clone + Send + Sync + 'static,
) -> MethodRouter<SharedDashboard<S>> {
    query(async move |dashboard, mut fields: QueryFields| {
        let mut take = |name| Some(fields.remove(name)?.as_str()?.to_owned());
        let limit = take("limit").map_or(Ok(Paging::LIMIT), |it| it.parse());
        let after = take("after");
        let limit = limit.map_err(|_| bad_query("`limit` must be a number"))?;
        answer(dashboard, parse(fields)?, Paging { limit, after }).await
    })
}

fn parse<Q: DeserializeOwned>(fields: QueryFields) -> Answer<Q> {
    serde_json::from_value(fields.into()).map_err(bad_query)
}

fn bad_query(problem: impl std::fmt::Display) -> Refusal {
    Error::invalid("query", clip(problem)).into()
}

/// A `POST` of JSON, which no form on another site can send.
pub(super) fn change<
    S: Send + 'static,
    B: DeserializeOwned + Send + 'static,
    Fut: Future<Output = Answer> + Send,
>(
    answer: impl FnOnce(SharedDashboard<S>, B) -> Fut + Clone + Send + Sync + 'static,
) -> MethodRouter<SharedDashboard<S>> {
    post(move |State(dashboard), body: Result<Json<B>, JsonRejection>| async move {
        match body {
            Ok(Json(body)) => answer(dashboard, body).await.map(Json).into_response(),
            Err(refused) => problem(refused.status(), &refused.body_text()),
        }
    })
}

pub(super) fn problem(status: StatusCode, why: &str) -> Response {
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
            Self::Stale(_) | Self::Failed(Error::Job { .. } | Error::Changed { .. }) => {
                StatusCode::CONFLICT
            }
            Self::Failed(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        problem(status, &self.to_string())
    }
}
