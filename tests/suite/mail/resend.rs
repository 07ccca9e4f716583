//! Resend's API, played by a server on loopback.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use axum::http::{HeaderMap, StatusCode};
use axum::routing::{MethodRouter, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use super::smtp::{message, send};
use super::*;

/// A status that stands for no answer at all.
const SILENCE: u16 = 0;

type Requests = Arc<Mutex<Vec<(HeaderMap, Value)>>>;

/// Gives the statuses in turn, each with its error as `name: message`.
async fn resend(answers: &[(u16, &'static str)]) -> (Resend, Requests) {
    let requests = Requests::default();
    let answers = Arc::new(Mutex::new(VecDeque::from(answers.to_vec())));
    let seen = requests.clone();
    let emails = move |headers: HeaderMap, Json(body): Json<Value>| async move {
        seen.lock().unwrap().push((headers, body));
        let (status, error) = answers.lock().unwrap().pop_front().unwrap();
        let Ok(status) = StatusCode::from_u16(status) else { return std::future::pending().await };
        let body = if status.is_success() {
            json!({ "id": "49a3999c" })
        } else {
            let (name, message) = error.split_once(": ").unwrap_or((error, "no"));
            json!({ "name": name, "message": message })
        };
        (status, [("retry-after", "7200")], Json(body))
    };
    (serve(post(emails)).await, requests)
}

async fn serve(emails: MethodRouter) -> Resend {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, Router::new().route("/emails", emails)).into_future());
    Resend::new("re_key").unwrap().base_url(&url).unwrap().timeout(2 * SECOND).unwrap()
}

#[tokio::test]
async fn a_request_has_the_published_form_and_keeps_its_key() {
    let desk = Desk::new().await;
    let (transport, requests) = resend(&[(429, "rate_limit_exceeded"), (200, "")]).await;
    let mail = hello("Hi").bcc(("Doe, Zoë", "zoe@example.com")).header("X-Order", "7");
    let id =
        desk.send(mail.attach(Attachment::bytes("a.png", "image/png", "png").inline("logo"))).await;
    for accepted in [0, 0, 1] {
        assert_eq!(desk.drain(transport.clone()).await.completed, accepted);
        desk.clock.advance(90 * MINUTE);
    }
    let job = desk.job(&id).await;
    let requests = requests.lock().unwrap().clone();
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
        "headers": {
            "X-Order": "7",
            "X-Relaybus-Job": id,
            "X-PM-KeepID": "true",
            "Message-ID": format!("<{key}@example.com>"),
        },
        "attachments": [{ "filename": "a.png", "content": "cG5n", "content_type": "image/png", "content_id": "logo" }],
    });
    assert_eq!(*body, expected);
}

#[tokio::test]
async fn each_published_answer_is_laid_at_the_right_door() {
    use SendErrorKind::*;
    let message = message(hello("x")).await;
    for (status, error, expected) in [
        (400, "validation_error: API key is invalid", Auth),
        (400, "validation_error: An error was found with one or more fields", Rejected),
        (401, "missing_api_key", Auth),
        (403, "invalid_api_key", Auth),
        (403, "validation_error: The example.com domain is not verified", Sender),
        (403, "validation_error: This account is suspended", Configuration),
        (404, "not_found", Configuration),
        (409, "concurrent_idempotent_requests", Unknown),
        (409, "invalid_idempotent_request", Unknown),
        (413, "", Unsupported),
        (422, "missing_required_field", Rejected),
        (422, "invalid_from_address: Invalid `from` field.", Sender),
        (
            422,
            "validation_error: Invalid `to` field. The email address contains non-ASCII characters.",
            Unsupported,
        ),
        (429, "rate_limit_exceeded", RateLimited),
        (429, "daily_quota_exceeded", RateLimited),
        (429, "monthly_quota_exceeded", RateLimited),
        (451, "security_error", Rejected),
        (500, "application_error", Unknown),
        (502, "", Unknown),
        (503, "", Unknown),
        (503, "service_unavailable", Unreachable),
        (SILENCE, "", Unknown),
    ] {
        let (transport, requests) = resend(&[(status, error)]).await;
        assert_eq!(
            send(&transport, &message).await.unwrap_err().kind,
            expected,
            "{status} {error}"
        );
        assert_eq!(requests.lock().unwrap().len(), 1);
    }
}

#[tokio::test]
async fn a_request_in_doubt_is_repeated_under_its_key_and_through_no_other_transport() {
    let failing = (500, "application_error");
    let limited = (429, "rate_limit_exceeded");
    let concurrent = (409, "concurrent_idempotent_requests");
    let cases: [(&[_], _); _] = [
        (&[failing, failing, failing, (200, "")], JobState::Accepted),
        // A refusal of the repeat says nothing about the first request.
        (&[(502, ""), limited, concurrent, (200, "")], JobState::Accepted),
        (&[failing, (409, "invalid_idempotent_request")], JobState::DeliveryUnknown),
        // Three hours apart, eight requests fit into the 23 for which the key is trusted.
        (&[failing; 8], JobState::DeliveryUnknown),
    ];
    for (answers, expected) in cases {
        let desk = Desk::new().await;
        let (transport, requests) = resend(answers).await;
        let next = MemoryTransport::new();
        let id = desk.send(hello("x").max_attempts(1)).await;
        for _ in 0..10 {
            desk.drain(Failover::new(transport.clone()).or(next.clone())).await;
            desk.clock.advance(3 * HOUR);
        }
        assert_eq!(desk.job(&id).await.state(), expected, "{answers:?}");
        let requests = requests.lock().unwrap();
        assert_eq!((requests.len(), next.sent().len()), (answers.len(), 0), "{answers:?}");
        assert!(requests.iter().all(|request| *request == requests[0]));
    }
}

#[tokio::test]
async fn a_page_in_place_of_a_receipt_is_asked_for_again_and_probed_without_a_mail() -> Test {
    let desk = Desk::new().await;
    let bodies = Log::default();
    let seen = bodies.clone();
    let page = post(async move |body: String| {
        seen.push(body);
        "<h1>Welcome to the hotel</h1>"
    });
    let worker = Worker::from(desk.outbox.worker(serve(page).await).concurrency(1));
    desk.send_many(hello("x"), 10).await;
    desk.pass(&worker, 6).await;
    assert_eq!((bodies.all().len(), bodies.count("{}")), (3 + 5, 5));
    let stats = desk.outbox.stats().await?;
    assert_eq!((stats.accepted, stats.delivery_unknown), (0, 0));
    Ok(())
}

#[tokio::test]
async fn retry_after_may_be_a_date() -> Test {
    let date = httpdate::fmt_http_date(std::time::SystemTime::now() + 2 * HOUR);
    let busy = post(async move || (StatusCode::TOO_MANY_REQUESTS, [("retry-after", date)]));
    let error = send(&serve(busy).await, &message(hello("x")).await).await.unwrap_err();
    assert!((HOUR..=2 * HOUR).contains(&error.retry_after.unwrap()));
    Ok(())
}

#[tokio::test]
async fn what_resend_would_refuse_or_change_goes_to_the_next_transport() {
    let crowd = |count| (1..count).fold(hello("x"), |mail, n| mail.bcc(format!("{n}@example.com")));
    for (mail, is_carried) in [
        (hello("x").cc("zoë@example.com"), false),
        (hello("x").reply_to("zoë@example.com"), false),
        (hello("x").to("\"mary ann\"@example.com"), false),
        (hello("x").header("X-Tag", "a").header("x-tag", "b"), false),
        (crowd(51), false),
        (crowd(50), true),
    ] {
        let desk = Desk::new().await;
        let (transport, requests) = resend(&[(200, "")]).await;
        let next = MemoryTransport::new();
        desk.send(mail).await;
        assert_eq!(desk.drain(Failover::new(transport).or(next.clone())).await.completed, 1);
        let expected = if is_carried { (1, 0) } else { (0, 1) };
        assert_eq!((requests.lock().unwrap().len(), next.sent().len()), expected);
    }
}

#[tokio::test]
async fn a_server_that_cannot_be_reached_has_surely_got_nothing() -> Test {
    // Bound and not listening, so the port stays ours and refuses.
    let socket = tokio::net::TcpSocket::new_v4()?;
    socket.bind("127.0.0.1:0".parse()?)?;
    let desk = Desk::new().await;
    let id = desk.send(hello("x")).await;
    desk.drain(Resend::new("re_key")?.base_url(&format!("http://{}", socket.local_addr()?))?).await;
    assert_eq!(desk.outcome(&id).await, "queued 0 transport.unreachable");
    Ok(())
}

#[test]
fn settings_that_could_not_work_safely_are_refused() -> Test {
    let resend = || Resend::new("re_key");
    let instant = resend()?.timeout(std::time::Duration::ZERO);
    let endless = resend()?.timeout(2 * DAY);
    for refused in [resend()?.base_url("http://example.com"), instant, endless] {
        assert!(matches!(refused, Err(Error::Invalid { .. })));
    }
    Ok(())
}
