//! What lies between the page and the dashboard. It can hold requests back, and lose the answers to `POST`s.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tokio::sync::watch;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Condition {
    #[default]
    Good,
    /// A request waits until the condition changes.
    Stalled,
    /// So does every `GET`.
    Frozen,
    /// A request is carried out, and a proxy answers in its place.
    GatewayTimeout,
    /// A request is carried out, and the connection closes with no answer.
    HangUp,
}

#[derive(Default)]
pub struct Network {
    condition: watch::Sender<Condition>,
    posts: watch::Sender<usize>,
}

impl Network {
    pub fn set(&self, condition: Condition) {
        self.condition.send_replace(condition);
    }

    /// How many `POST`s have arrived, dry runs included.
    pub fn posts(&self) -> usize {
        *self.posts.borrow()
    }

    pub async fn has_posts(&self, count: usize) {
        self.posts.subscribe().wait_for(|posts| *posts >= count).await.unwrap();
    }

    pub async fn carry(State(network): State<Arc<Self>>, request: Request, next: Next) -> Response {
        let mut conditions = network.condition.subscribe();
        conditions.wait_for(|it| *it != Condition::Frozen).await.unwrap();
        if request.method() != Method::POST {
            return next.run(request).await;
        }
        network.posts.send_modify(|posts| *posts += 1);
        let condition = *conditions.wait_for(|it| *it != Condition::Stalled).await.unwrap();
        let response = next.run(request).await;
        match condition {
            Condition::Good | Condition::Stalled | Condition::Frozen => response,
            Condition::GatewayTimeout => (StatusCode::GATEWAY_TIMEOUT, "Timeout").into_response(),
            // This ends the connection's task without a message.
            Condition::HangUp => std::panic::resume_unwind(Box::new(())),
        }
    }
}
