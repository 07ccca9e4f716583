//! The JSON of the command and of the dashboard, which scripts rely on.
//!
//! A file in `snapshots` is a series of requests, each on a line that begins with `> ` and followed
//! by its answer. They run in order, on the data that `fill` stores. To add a request, or to accept a
//! change, run these tests with `UPDATE_SNAPSHOTS=1` and read the difference.

use std::path::Path;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::Request;
use mongodb::bson::doc;
use relaybus::mail::audit::MongoAudit;
use relaybus::mail::transport::{MemoryTransport, SendError, SendErrorKind};
use relaybus::mail::{JobId, Outbox};
use relaybus::*;
use serde_json::{Value, json};
use tower::ServiceExt;

use super::site::{Site, failing};
use crate::mail::hello;
use crate::support::*;

/// The fields whose values depend on the moment, the machine or chance.
const UNSTABLE: [&str; 9] = [
    "ageSeconds",
    "completedPerSecond",
    "failedPerSecond",
    "finding",
    "next",
    "oldestDueSeconds",
    "oldestSeconds",
    "revision",
    "status",
];

struct Fixture {
    site: Site,
    bus: RelayBus,
    outbox: Outbox,
    /// The id of each mail, and the name that stands for it in a snapshot.
    mails: Vec<(JobId, &'static str)>,
}

async fn fill() -> anyhow::Result<Fixture> {
    let site = Site::new().await?;
    let bus = RelayBus::mongo(&site.db).await?;
    let outbox = site.outbox("mail").audit(MongoAudit::new(&site.db)).await?;
    let holding = Subscriber::new("stock", ())
        .on(async |(), _: Note, _| Err(HandlerError::fatal("sold out").code("stock.empty")));
    let confirming = outbox
        .subscriber("confirm", ())
        .on(async |(), _: Memo, _| Ok(vec![hello("Confirmed").tenant("acme").build()?]));
    let worker = bus.worker().subscribe(holding).subscribe(failing("ledger")).subscribe(confirming);
    let worker = worker.register().await?;
    for draft in [
        Draft::from(note("a1")).id("a1").tenant("acme").about("ada").header("source", "shop"),
        Draft::from(memo("a2")).id("a2").correlation_id("a1").causation_id("a1"),
        Draft::from(note("b1")).id("b1").delay(DAY),
        Draft::from(note("7")).id("unkeyed"),
    ] {
        bus.transaction(async |tx| tx.publish(draft).await).await?;
        worker.drain().await?;
    }
    for (id, label) in [("1", "c1"), ("2", "d1")] {
        let malformed = with(arrival(label), doc! { "_id": id, "headers": { "": "no name" } });
        site.db.collection("relaybus_intake").insert_one(malformed).await?;
        worker.drain().await?;
    }
    for (name, delay) in [("payment", DAY), ("review", 2 * DAY)] {
        bus.transaction(async |tx| tx.set_timer(name, delay, memo("a3")).await).await?;
    }
    site.says("schedule set digest --every 9000h --type memo --key a", 0, &[]).await;

    let transport = MemoryTransport::new();
    let sender = Worker::from(outbox.worker(transport.clone()));
    transport.fail_next(SendError::new(SendErrorKind::Unknown, "hung up"));
    sender.drain().await?;
    let doubtful = site.json("mail list --state delivery_unknown").await;
    let doubtful = JobId::from(doubtful["items"][0]["id"].as_str().unwrap());
    let failed = outbox.send(hello("Welcome").correlation_id("signup").build()?).await?.id;
    transport.fail_next(SendError::new(SendErrorKind::Rejected, "no such user"));
    sender.drain().await?;
    let later = hello("Reminder").correlation_id("reminder").tenant("acme");
    let later = later.scheduled_at(std::time::SystemTime::now() + DAY);
    let queued = outbox.send(later.build()?).await?.id;
    let mails = vec![(doubtful, "DOUBTFUL_MAIL"), (failed, "FAILED_MAIL"), (queued, "QUEUED_MAIL")];
    Ok(Fixture { site, bus, outbox, mails })
}

/// Replaces what differs from run to run by a constant of the same JSON type.
fn redact(name: &str, value: &mut Value) {
    let is_time = |text: &str| mongodb::bson::DateTime::parse_rfc3339_str(text).is_ok();
    match value {
        Value::String(text) if is_time(text) && text.ends_with('Z') => *text = "[time]".into(),
        Value::String(text) if UNSTABLE.contains(&name) => *text = "[text]".into(),
        Value::Number(number) if UNSTABLE.contains(&name) && number.is_f64() => *value = json!(0.0),
        Value::Array(items) => {
            // Which checks follow the first depends on the server.
            if name == "checks" {
                items.truncate(1);
            }
            items.iter_mut().for_each(|item| redact(name, item));
        }
        Value::Object(fields) => {
            fields.sort_keys();
            fields.iter_mut().for_each(|(name, value)| redact(name, value));
        }
        _ => {}
    }
}

impl Fixture {
    /// Makes each request of the snapshot, and compares the status and the body of its answer.
    async fn assert_snapshot(&self, name: &str, ask: impl AsyncFn(&str) -> (i32, String)) -> Test {
        let path = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("tests/suite/operating/snapshots")
            .join(name);
        let is_update = std::env::var_os("UPDATE_SNAPSHOTS").is_some();
        let snapshot = format!("\n{}", std::fs::read_to_string(&path)?);
        let mut updated = Vec::new();
        for entry in snapshot.split("\n> ").skip(1) {
            let (request, expected) = entry.split_once('\n').unwrap_or((entry, ""));
            let with_id =
                |text: String, (id, name): &(JobId, &str)| text.replace(name, &id.to_string());
            let with_name =
                |text: String, (id, name): &(JobId, &str)| text.replace(&id.to_string(), name);
            let (status, body) = ask(&self.mails.iter().fold(request.to_owned(), with_id)).await;
            let mut body = self.mails.iter().fold(body, with_name);
            if let Ok(mut value) = serde_json::from_str::<Value>(&body) {
                redact("", &mut value);
                body = format!("{value:#}");
            }
            let answer = format!("status {status}\n{}", body.trim_end());
            assert!(is_update || answer == expected.trim_end(), "`{request}` now gives:\n{answer}");
            updated.push(format!("> {request}\n{answer}\n"));
        }
        assert!(!updated.is_empty());
        if is_update {
            std::fs::write(path, updated.join("\n"))?;
        }
        Ok(())
    }
}

#[tokio::test]
async fn the_commands_json_is_as_in_its_snapshot() -> Test {
    let fixture = fill().await?;
    let run = async |line: &str| {
        let mut command = fixture.site.command(line);
        let output = command.current_dir(env!("CARGO_MANIFEST_DIR")).output().await.unwrap();
        (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap())
    };
    fixture.assert_snapshot("command.txt", run).await
}

#[tokio::test]
async fn the_dashboards_json_is_as_in_its_snapshot() -> Test {
    let fixture = fill().await?;
    let dashboard = Dashboard::new(&fixture.bus).outbox(&fixture.outbox).behind_own_login();
    let app: Router = dashboard.router();
    let call = async |line: &str| {
        let (method, rest) = line.split_once(' ').unwrap();
        let (path, body) = rest.split_once(' ').unwrap_or((rest, ""));
        let request = Request::builder().method(method).uri(path).header("host", "localhost");
        let request = request.header("content-type", "application/json");
        let request = request.body(Body::from(body.to_owned())).unwrap();
        let response = app.clone().oneshot(request).await.unwrap();
        let status = i32::from(response.status().as_u16());
        let bytes = to_bytes(response.into_body(), usize::MAX).await.unwrap();
        (status, String::from_utf8(bytes.to_vec()).unwrap())
    };
    fixture.assert_snapshot("dashboard.txt", call).await
}
