//! Resend's API, played by a server on loopback.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;
use axum::{Json, Router};
use serde_json::{Value, json};

use super::*;

/// A status that stands for no answer at all.
const SILENCE: u16 = 0;

type Requests = Arc<Mutex<Vec<(HeaderMap, Value)>>>;

/// Gives the statuses in turn, each with its error's name.
async fn resend(answers: &[(u16, &'static str)]) -> (Resend, Requests) {
    let (requests, answers) =
        (Requests::default(), Arc::new(Mutex::new(VecDeque::from(answers.to_vec()))));
    let seen = requests.clone();
    let emails = move |headers: HeaderMap, Json(body): Json<Value>| async move {
        seen.lock().unwrap().push((headers, body));
        let (status, name) = answers.lock().unwrap().pop_front().unwrap();
        let Ok(status) = StatusCode::from_u16(status) else { return std::future::pending().await };
        let body = if status.is_success() {
            json!({ "id": "49a3999c" })
        } else {
            json!({ "name": name, "message": "no" })
        };
        (status, [("retry-after", "7200")], Json(body))
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, Router::new().route("/emails", post(emails))).into_future());
    (Resend::new("re_key").unwrap().base_url(&url).unwrap().timeout(2 * SECOND).unwrap(), requests)
}

#[tokio::test]
async fn a_request_has_the_published_form_and_keeps_its_key() {
    let (desk, (transport, requests)) =
        (Desk::new().await, resend(&[(429, "rate_limit_exceeded"), (200, "")]).await);
    let mail = hello("Hi").bcc(("Doe, Zoë", "zoe@example.com")).header("X-Order", "7");
    let id =
        desk.send(mail.attach(Attachment::bytes("a.png", "image/png", "png").inline("logo"))).await;
    for accepted in [0, 0, 1] {
        assert_eq!(desk.drain(transport.clone()).await.completed, accepted);
        desk.clock.advance(90 * MINUTE);
    }
    let (job, requests) = (desk.job(&id).await, requests.lock().unwrap().clone());
    assert_eq!(job.progress.provider_id.as_deref(), Some("49a3999c"));
    let (headers, body) = &requests[0];
    let key = headers["idempotency-key"].to_str().unwrap();
    assert!(requests[1] == requests[0] && key.starts_with(id.as_str()));
    assert_eq!(headers["authorization"], "Bearer re_key");
    let expected = json!({
        "from": "\"Shop\" <shop@example.com>",
        "to": ["ada@example.com"],
        "bcc": ["\"Doe, Zoë\" <zoe@example.com>"],
        "subject": "Hi",
        "text": "Hello.",
        "headers": { "X-Order": "7", "Message-ID": format!("<{key}@example.com>") },
        "attachments": [{ "filename": "a.png", "content": "cG5n", "content_type": "image/png", "content_id": "logo" }],
    });
    assert_eq!(*body, expected);
}

#[tokio::test]
async fn each_answer_has_its_outcome() {
    let unknown = "delivery_unknown 1 delivery_unknown";
    let cases: [(&[_], _); _] = [
        (&[(422, "missing_required_field")], "failed 1 transport.rejected"),
        (&[(401, "missing_api_key")], "queued 0 transport.auth"),
        (&[(403, "invalid_api_key")], "queued 0 transport.auth"),
        (&[(403, "validation_error")], "queued 0 transport.configuration"),
        (&[(429, "daily_quota_exceeded")], "queued 1 transport.rate_limited"),
        (&[(503, "service_unavailable")], "queued 1 transport.temporary"),
        (&[(SILENCE, ""), (409, "concurrent_idempotent_requests"), (200, "")], "accepted 1 -"),
        (&[(500, "application_error"); 3], unknown),
        (&[(503, ""); 3], unknown),
        // A refusal of the repeat says nothing about the first request.
        (&[(SILENCE, ""), (429, "rate_limit_exceeded"), (401, "missing_api_key")], unknown),
    ];
    let checks = cases.map(async |(answers, expected)| {
        let (desk, (transport, requests)) = (Desk::new().await, resend(answers).await);
        let id = desk.send(hello("x")).await;
        desk.drain(transport).await;
        assert_eq!(
            (desk.outcome(&id).await.as_str(), requests.lock().unwrap().len()),
            (expected, answers.len())
        );
    });
    futures::future::join_all(checks).await;
}

#[tokio::test]
async fn a_server_that_cannot_be_reached_has_surely_got_nothing() -> Test {
    // Bound and not listening, so the port stays ours and refuses.
    let socket = tokio::net::TcpSocket::new_v4()?;
    socket.bind("127.0.0.1:0".parse()?)?;
    let desk = Desk::new().await;
    let id = desk.send(hello("x")).await;
    desk.drain(Resend::new("re_key")?.base_url(&format!("http://{}", socket.local_addr()?))?).await;
    assert_eq!(desk.outcome(&id).await, "queued 1 transport.temporary");
    Ok(())
}

#[test]
fn settings_that_could_not_work_safely_are_refused() -> Test {
    let resend = || Resend::new("re_key");
    let (instant, endless) =
        (resend()?.timeout(std::time::Duration::ZERO), resend()?.timeout(2 * DAY));
    for refused in [resend()?.base_url("http://example.com"), instant, endless] {
        assert!(matches!(refused, Err(Error::Invalid { .. })));
    }
    Ok(())
}
