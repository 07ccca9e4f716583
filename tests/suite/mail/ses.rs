//! The refusals of Amazon SES, played by a server on loopback. The test `languages` sends through moto.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use axum::http::{HeaderMap, StatusCode};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use serde_json::{Value, json};

use super::smtp::{message, send};
use super::*;

type Requests = Arc<Mutex<Vec<(HeaderMap, Value)>>>;

/// A server that always gives this status, with its error as `name: message`.
pub(super) async fn serve(status: u16, error: &'static str) -> (String, Requests) {
    serve_with(move |_| answer(status, error)).await
}

fn answer(status: u16, error: &str) -> Response {
    let (name, message) = error.split_once(": ").unwrap_or((error, "no"));
    let body = json!({ "MessageId": "0100", "message": message });
    (StatusCode::from_u16(status).unwrap(), [("x-amzn-errortype", name)], Json(body))
        .into_response()
}

async fn serve_with(
    answer: impl Fn(&Value) -> Response + Clone + Send + Sync + 'static,
) -> (String, Requests) {
    let requests = Requests::default();
    let seen = requests.clone();
    let handler = move |headers: HeaderMap, Json(body): Json<Value>| async move {
        let response = answer(&body);
        seen.lock().unwrap().push((headers, body));
        response
    };
    (listen(Router::new().route("/v2/email/outbound-emails", post(handler))).await, requests)
}

pub(super) async fn listen(router: Router) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, router).into_future());
    url
}

fn ses(url: &str) -> relaybus::Result<Ses> {
    Ses::new(" EU-West-1", AwsCredentials::new("AKID", "secret").session_token("t"))?.base_url(url)
}

#[tokio::test]
async fn many_recipients_go_in_rounds_and_each_gets_the_mail_once() -> Test {
    let desk = Desk::new().await;
    let (url, requests) = serve(200, "").await;
    let mail = (0..60).fold(hello("x"), |mail, n| mail.bcc(format!("r{n}@example.com")));
    let id = desk.send(mail).await;
    desk.drain(ses(&url)?.configuration_set("events")?).await;
    let job = desk.job(&id).await;
    assert_eq!(
        (job.state(), job.progress.provider_id.as_deref()),
        (JobState::Accepted, Some("0100"))
    );
    let requests = requests.lock().unwrap();
    let count =
        |(_, body): &(_, Value)| body["Destination"]["ToAddresses"].as_array().unwrap().len();
    assert_eq!(Vec::from_iter(requests.iter().map(count)), [50, 11]);
    let (headers, body) = &requests[0];
    assert!(headers["authorization"].to_str()?.contains("/eu-west-1/ses/aws4_request"));
    assert_eq!(headers["x-amz-security-token"], "t");
    assert_eq!(
        (&body["EmailTags"][0]["Value"], &body["ConfigurationSetName"]),
        (&json!(id), &json!("events"))
    );
    Ok(())
}

#[tokio::test]
async fn each_refusal_has_its_kind_and_none_is_repeated() -> Test {
    use SendErrorKind::*;
    let message = message(hello("x")).await;
    for (status, error, kind) in [
        (400, "MessageRejected: Not verified in region EU-WEST-1: shop@example.com", Sender),
        (400, "MessageRejected: Not verified in region EU-WEST-1: workshop@example.com", Rejected),
        (400, "MailFromDomainNotVerifiedException", Sender),
        (400, "SendingPausedException:http://internal", Configuration),
        (400, "aws#LimitExceededException", RateLimited),
        (400, "BadRequestException", Rejected),
        (403, "InvalidSignatureException", Auth),
        (404, "NotFoundException", Configuration),
        (429, "TooManyRequestsException", RateLimited),
        (500, "InternalFailure", Unknown),
        (500, "ServiceUnavailable", Unknown),
        (502, "AccessDeniedException", Unknown),
        (503, "", Unknown),
        (503, "ServiceUnavailable", Unreachable),
        (503, "ServiceUnavailableException:http://internal", Unreachable),
        (403, "AccessDeniedException: on resource 'arn:aws:ses:x:1:identity/example.com'", Sender),
        (403, "AccessDeniedException: User 'ada@example.com' may not send", Auth),
    ] {
        let (url, requests) = serve(status, error).await;
        let refusal = send(&ses(&url)?, &message).await.unwrap_err();
        assert_eq!((refusal.kind, requests.lock().unwrap().len()), (kind, 1), "{error}");
        assert!(!refusal.message.contains("@example"), "{refusal}");
    }
    Ok(())
}

#[tokio::test]
async fn credentials_are_fetched_again_near_their_end_and_after_a_refusal() -> Test {
    let message = message(hello("x")).await;
    for (status, error, life, fetches) in
        [(200, "", HOUR, 1), (200, "", MINUTE, 2), (403, "ExpiredTokenException", HOUR, 2)]
    {
        let log = Log::default();
        let fetched = log.clone();
        let ses = Ses::fetching_credentials("eu-west-1", move || {
            fetched.push("fetch");
            async move { Ok(AwsCredentials::new("a", "b").expires_at(SystemTime::now() + life)) }
        })?;
        let ses = ses.base_url(&serve(status, error).await.0)?;
        for _ in 0..2 {
            assert_eq!(send(&ses, &message).await.is_ok(), status == 200);
        }
        assert_eq!(log.count("fetch"), fetches);
    }
    Ok(())
}

#[tokio::test]
async fn a_policy_that_leaves_out_a_recipient_holds_up_no_other_mail() -> Test {
    for identity in ["qa@mail.other.test", "mail.other.test", "Other.test"] {
        let desk = Desk::new().await;
        let (url, _) = serve_with(move |body| {
            if body["Destination"]["ToAddresses"][0] == "ada@example.com" {
                return answer(200, "");
            }
            let resource = format!("arn:aws:ses:eu-west-1:1:identity/{identity}");
            answer(403, &format!("AccessDeniedException: not authorized on resource `{resource}'"))
        })
        .await;
        let bad = Mail::with_subject("x").text("x").to("qa@mail.other.test").max_attempts(1);
        desk.send_many(bad, 6).await;
        desk.send(hello("good")).await;
        let report = drain(desk.outbox.worker(ses(&url)?).concurrency(1)).await;
        assert_eq!((report.completed, report.dead), (1, 6), "{identity}");
    }
    Ok(())
}

#[tokio::test]
async fn no_more_mail_falls_into_doubt_until_a_probe_without_one_is_answered() -> Test {
    let cases: [(fn() -> Response, u64); 4] = [
        (|| answer(503, "ServiceUnavailable"), 0),
        (|| answer(500, "InternalFailure"), 3),
        (|| Html("<h1>Welcome to the hotel</h1>").into_response(), 3),
        (|| Json(json!({ "MessageId": "" })).into_response(), 3),
    ];
    for (trouble, in_doubt) in cases {
        let desk = Desk::new().await;
        let is_well = Arc::new(AtomicBool::new(false));
        let has_recovered = is_well.clone();
        let (url, _) = serve_with(move |body| match has_recovered.load(Ordering::SeqCst) {
            false => trouble(),
            true if body["Content"].is_null() => answer(400, "BadRequestException"),
            true => answer(200, ""),
        })
        .await;
        let worker = Worker::from(desk.outbox.worker(ses(&url)?).concurrency(1));
        desk.send_many(hello("x"), 20).await;
        desk.pass(&worker, 20).await;
        is_well.store(true, Ordering::SeqCst);
        assert_eq!(desk.outbox.stats().await?.accepted, 0);
        desk.pass(&worker, 1).await;
        let stats = desk.outbox.stats().await?;
        assert_eq!((stats.delivery_unknown, stats.accepted), (in_doubt, 20 - in_doubt));
    }
    Ok(())
}
