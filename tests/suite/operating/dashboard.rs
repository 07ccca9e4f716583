//! The dashboard's routes and guards. Its page is tested in `tests/browser`.

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::Request;
use relaybus::testing::{MemorySession, TestBus};
use relaybus::{Dashboard, Deliveries};
use serde_json::{Value, json};
use tower::ServiceExt;

use crate::support::*;

const JSON: (&str, &str) = ("content-type", "application/json");
const LOCAL: (&str, &str) = ("host", "localhost:3000");
const CHANGES: [&str; 12] = [
    "repair",
    "pause",
    "resume",
    "timer/fire",
    "timer/cancel",
    "schedule",
    "mail/pause",
    "mail/resume",
    "mail/resolve",
    "mail/cancel",
    "mail/run_now",
    "mail/repair",
];

/// A bus with one dead letter, and its dashboard under `/ops`.
async fn mounted(
    set: fn(Dashboard<MemorySession>) -> Dashboard<MemorySession>,
) -> (TestBus, Router) {
    let kit = TestBus::memory();
    kit.subscribe(recorder("s", &Log::default())).await.unwrap();
    publish(kit.bus(), ["<script>1"]).await.unwrap();
    kit.bus().operator().bury(&Deliveries::all()).await.unwrap();
    let router =
        Router::new().nest("/ops", set(Dashboard::new(kit.bus()).behind_own_login()).router());
    (kit, router)
}

async fn call(app: &Router, line: &str, headers: &[(&str, &str)], body: Value) -> (u16, Value) {
    let (method, path) = line.split_once(' ').unwrap();
    let request = Request::builder().method(method).uri(format!("/ops{path}"));
    let request =
        headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    let response =
        app.clone().oneshot(request.body(Body::from(body.to_string())).unwrap()).await.unwrap();
    let status = response.status().as_u16();
    let bytes = to_bytes(response.into_body(), usize::MAX).await.unwrap();
    (status, serde_json::from_slice(&bytes).unwrap_or_default())
}

fn requeue() -> Value {
    json!({ "action": "requeue", "select": { "subscriber": "s" } })
}

/// Those of the routes that this build has.
fn built<'r>(routes: &[&'r str]) -> Vec<&'r str> {
    let is_built = |route: &&str| cfg!(feature = "mail") || !route.starts_with("mail/");
    routes.iter().copied().filter(is_built).collect()
}

async fn dead(kit: &TestBus) -> u64 {
    kit.bus().operator().stats("s").await.unwrap().dead
}

#[tokio::test]
async fn it_is_closed_until_it_is_told_who_may_enter() {
    let (kit, _) = mounted(|it| it).await;
    let closed = Dashboard::new(kit.bus()).allow_host("ops.example.com");
    let app = Router::new().nest("/ops", closed.router());
    let reads = ["stats", "deliveries", "dead", "events", "event", "why", "mail/jobs", "mail/job"];
    let mut lines = vec!["GET ".to_owned(), "GET /assets/main.js".to_owned()];
    lines.extend(built(&reads).iter().map(|route| format!("GET /api/{route}")));
    lines.extend(built(&CHANGES).iter().map(|route| format!("POST /api/{route}")));
    for line in lines {
        for host in ["localhost", "127.0.0.1:80", "ops.example.com", "other.example.com"] {
            let (status, answer) = call(&app, &line, &[("host", host), JSON], requeue()).await;
            let error = answer["error"].as_str().unwrap_or_default();
            assert_eq!(status, 403, "{line} at {host}");
            assert!(error.contains("::token") && error.contains("::behind_own_login"), "{error}");
        }
    }
    assert_eq!(dead(&kit).await, 1);
}

#[tokio::test]
async fn a_token_is_checked_and_then_asked_for_even_behind_a_login() {
    let (kit, app) = mounted(|it| it.token("0123456789abcdef\n").unwrap().behind_own_login()).await;
    for (line, given, status) in [
        ("GET ", "", 401),
        ("GET /assets/main.js", "", 200),
        ("GET /api/stats", "", 401),
        ("GET /api/stats", "Bearer ", 401),
        ("GET /api/stats", "Basic 0123456789abcdef", 401),
        ("POST /api/repair", "Bearer 0123456789abcdeg", 401),
        ("GET /api/stats", "Bearer 0123456789abcdef", 200),
        ("GET /api/stats", "bearer 0123456789abcdef", 200),
    ] {
        let headers = [LOCAL, JSON, ("authorization", given)];
        assert_eq!(call(&app, line, &headers, requeue()).await.0, status, "{line} with {given:?}");
    }
    assert_eq!(dead(&kit).await, 1);

    for weak in ["", "short", &" ".repeat(20), "two words in this token", &"x".repeat(513)] {
        let error = Dashboard::new(kit.bus()).token(weak).unwrap_err().to_string();
        assert!(error.contains("16 to 512"), "{weak:?}: {error}");
    }
}

#[tokio::test]
async fn a_repair_that_goes_beyond_what_was_seen_is_a_conflict() {
    let (kit, app) = mounted(|it| it).await;
    publish(kit.bus(), ["b1"]).await.unwrap();
    kit.bus().operator().bury(&Deliveries::all()).await.unwrap();
    let (_, page) = call(&app, "GET /api/deliveries", &[LOCAL], Value::Null).await;
    let row = &page["items"][0];
    let one = json!({ "subscriber": "s", "event": row["eventId"] });
    let all = json!({ "subscriber": "s" });
    for (body, status, still_dead) in [
        (json!({ "action": "requeue", "select": all, "atMost": 1 }), 409, 2),
        (json!({ "action": "requeue", "select": all, "revision": row["revision"] }), 400, 2),
        (json!({ "action": "requeue", "select": one, "revision": "another" }), 409, 2),
        (json!({ "action": "requeue", "select": one, "revision": row["revision"] }), 200, 1),
        (json!({ "action": "cancel", "select": one, "revision": row["revision"] }), 409, 1),
        (json!({ "action": "requeue", "select": all, "atMost": 1 }), 200, 0),
    ] {
        let (found, answer) = call(&app, "POST /api/repair", &[LOCAL, JSON], body.clone()).await;
        assert_eq!((found, dead(&kit).await), (status, still_dead), "{body}: {answer}");
    }
}

#[tokio::test]
async fn a_change_needs_a_post_from_the_page_itself() {
    let (kit, app) = mounted(|it| it.allow_host("ops.example.com")).await;
    for (line, headers, status) in [
        ("GET /api/repair", vec![LOCAL, JSON], 405),
        ("POST /api/repair", vec![LOCAL, ("content-type", "text/plain")], 415),
        ("POST /api/repair", vec![LOCAL, JSON, ("origin", "https://other.example.com")], 403),
        ("POST /api/repair", vec![LOCAL, JSON, ("origin", "http://localhost:3001")], 403),
        ("POST /api/repair", vec![LOCAL, JSON, ("origin", "null")], 403),
        ("POST /api/repair", vec![LOCAL, JSON, ("sec-fetch-site", "same-site")], 403),
        (
            "POST /api/repair",
            vec![JSON, ("host", "other.example.com"), ("origin", "http://other.example.com")],
            403,
        ),
        ("GET /api/stats", vec![("host", "localhost.example.com")], 403),
        ("GET /api/stats", vec![], 403),
    ] {
        assert_eq!(call(&app, line, &headers, requeue()).await.0, status, "{line} {headers:?}");
    }
    assert_eq!(dead(&kit).await, 1);

    for (headers, changed) in [
        (vec![JSON, ("host", "ops.example.com"), ("origin", "https://ops.example.com")], 1),
        (vec![JSON, ("host", "127.0.0.1:80"), ("origin", "https://ops.example.com")], 0),
        (vec![JSON, ("host", "[::1]:80"), ("sec-fetch-site", "same-origin")], 0),
    ] {
        let answer = call(&app, "POST /api/repair", &headers, requeue()).await;
        assert_eq!(
            answer,
            (200, json!({ "changed": changed, "busy": 0, "skipped": 0 })),
            "{headers:?}"
        );
    }
}

#[tokio::test]
async fn a_read_only_dashboard_shows_all_and_changes_nothing() {
    let (kit, app) = mounted(Dashboard::read_only).await;
    for route in built(&CHANGES) {
        let (status, answer) =
            call(&app, &format!("POST /api/{route}"), &[LOCAL, JSON], requeue()).await;
        assert_eq!((status, answer["error"].as_str()), (403, Some("this dashboard is read-only")));
    }
    let (_, stats) = call(&app, "GET /api/stats", &[LOCAL], Value::Null).await;
    assert_eq!(
        (&stats["readOnly"], &stats["countLimit"], dead(&kit).await),
        (&json!(true), &json!(100_000), 1)
    );
    let (_, page) =
        call(&app, "GET /api/deliveries?key=%3Cscript%3E&limit=1", &[LOCAL], Value::Null).await;
    assert_eq!(page["items"][0]["key"], "<script>");
}

#[tokio::test]
async fn a_mistyped_filter_is_refused_and_not_taken_for_none() {
    let (kit, app) = mounted(|it| it).await;
    for (line, body, status, cause) in [
        (
            "POST /api/repair",
            json!({ "action": "requeue", "select": { "kee": "a" } }),
            422,
            "`kee`",
        ),
        ("POST /api/repair", json!({ "action": "requeue" }), 422, "`select`"),
        ("POST /api/repair", json!({ "action": "requeue", "select": { "key": "" } }), 400, "key"),
        (
            "POST /api/repair",
            json!({ "action": "requeue", "select": { "key": "k".repeat(40_000) } }),
            413,
            "limit",
        ),
        ("POST /api/repair", json!({ "action": "requeue", "select": {} }), 400, "`all`"),
        ("POST /api/pause", json!({ "subscriber": "typo" }), 404, "typo"),
        ("GET /api/deliveries?kee=a", Value::Null, 400, "`kee`"),
        ("GET /api/deliveries?state=dead&state=held", Value::Null, 400, "twice"),
        ("GET /api/dead?state=pending", Value::Null, 400, "`dead` or `held`"),
        ("POST /api/repair?dryRun=true", requeue(), 400, "into the body"),
        ("GET /api/stats?kee=a", Value::Null, 400, "`kee`"),
        ("GET /api/stats?subscriber=typo", Value::Null, 404, "typo"),
        ("GET /api/dead?limit=1", Value::Null, 400, "`limit`"),
        ("GET /api/events?since=18446744073709551615s+1000ms", Value::Null, 400, "since"),
        ("GET /api/events?limit=many", Value::Null, 400, "limit"),
        #[cfg(feature = "mail")]
        ("GET /api/mail/jobs?state=failed", Value::Null, 404, "outbox"),
    ] {
        let (found, answer) = call(&app, line, &[LOCAL, JSON], body).await;
        assert!(
            found == status && answer["error"].as_str().unwrap().contains(cause),
            "{line}: {found} {answer}"
        );
    }
    assert_eq!(dead(&kit).await, 1);
}

#[tokio::test]
async fn as_a_service_it_answers_with_and_without_a_trailing_slash() {
    let kit = TestBus::memory();
    let app =
        Router::new().nest_service("/ops", Dashboard::new(kit.bus()).behind_own_login().router());
    for line in ["GET ", "GET /", "GET /assets/main.js", "GET /api/stats"] {
        assert_eq!(call(&app, line, &[LOCAL], Value::Null).await.0, 200, "{line}");
        assert_eq!(call(&app, line, &[], Value::Null).await.0, 403, "{line}");
    }
}

#[tokio::test]
async fn a_timer_that_was_set_anew_since_it_was_shown_is_not_fired() -> Test {
    let (kit, app) = mounted(|it| it).await;
    let set = async |delay| {
        kit.bus().transaction(async |tx| tx.set_timer("t", delay, memo("a1")).await).await?;
        let (_, page) = call(&app, "GET /api/timers?key=a", &[LOCAL], Value::Null).await;
        anyhow::Ok(json!({ "name": "t", "key": "a", "dueAt": page["items"][0]["dueAt"] }))
    };
    let (shown, current) = (set(HOUR).await?, set(DAY).await?);
    for (timer, status, fired) in [(shown, 409, 0), (current, 200, 1)] {
        assert_eq!(call(&app, "POST /api/timer/fire", &[LOCAL, JSON], timer).await.0, status);
        assert_eq!(kit.published::<Memo>().await.len(), fired);
    }
    Ok(())
}
