//! The relay, against a real HTTP server.

mod faults;

use std::sync::{Arc, Mutex};

use axum::Router;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::IntoResponse;
use relaybus::relay::{Relay, Webhook};
use relaybus::testing::TestBus;
use relaybus::*;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use crate::support::*;

/// The Standard Webhooks libraries verify the signatures themselves, in `tests/languages`.
const SECRET: &str = "whsec_dGhlIHJlbGF5J3MgdGVzdCBzZWNyZXQh";

/// It answers with the status and the wait that are set for an event's id or for `*`, or else with 200.
struct Endpoint {
    url: String,
    requests: Arc<Mutex<Vec<(HeaderMap, Value)>>>,
    answers: Arc<Mutex<Value>>,
    _serving: AbortOnDropHandle<std::io::Result<()>>,
}

impl Endpoint {
    async fn new() -> Self {
        let (requests, answers) = (Arc::<Mutex<Vec<_>>>::default(), Arc::<Mutex<Value>>::default());
        let (seen, script) = (requests.clone(), answers.clone());
        let answer = async move |uri: Uri, headers: HeaderMap, body: String| {
            assert_eq!(uri.path(), "/events", "a redirect was followed");
            let event: Value = serde_json::from_str(&body).unwrap();
            let script = script.lock().unwrap().clone();
            let answer = script.get(event["id"].as_str().unwrap()).unwrap_or(&script["*"]).clone();
            seen.lock().unwrap().push((headers, event));
            if answer == "hang" {
                std::future::pending::<()>().await;
            }
            let status = StatusCode::from_u16(answer[0].as_u64().unwrap_or(200) as u16).unwrap();
            let wait = answer[1].as_u64().map(|wait| [("retry-after", wait.to_string())]);
            (status, wait, [("location", "/elsewhere")], "because").into_response()
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/events?token=hush", listener.local_addr().unwrap());
        let serving =
            tokio::spawn(axum::serve(listener, Router::new().fallback(answer)).into_future());
        Self { url, requests, answers, _serving: AbortOnDropHandle::new(serving) }
    }

    fn answer(&self, answers: Value) {
        *self.answers.lock().unwrap() = answers;
    }

    fn take(&self) -> Vec<(HeaderMap, Value)> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }

    async fn kit(&self) -> Result<TestBus> {
        let kit = TestBus::memory();
        let webhook = Webhook::new(&self.url)?.secret(SECRET)?.secret(" c2Vjb25k\n")?;
        kit.subscribe(Relay::new("s", webhook).matching("*").timeout(4 * SECOND)).await?;
        Ok(kit)
    }
}

async fn send(kit: &TestBus, drafts: impl IntoIterator<Item = Draft>) -> Test {
    let drafts = Vec::from_iter(drafts);
    Ok(kit.bus().transaction(async |tx| tx.publish_all(drafts).await.map(drop)).await?)
}

fn named(label: &str) -> Draft {
    Draft::from(note(label)).id(label)
}

#[tokio::test]
async fn an_event_is_a_signed_cloud_event_under_the_same_id_on_each_try() -> Test {
    let endpoint = Endpoint::new().await;
    let kit = endpoint.kit().await?;
    endpoint.answer(json!({ "*": [500] }));
    let draft =
        Draft::json("order.placed", r#"{"cents": 1250}"#).id("o.1 é").key("o1").tenant("acme");
    send(&kit, [draft.header("via", "web").causation_id("c")]).await?;
    kit.drain().await?;
    endpoint.answer(Value::Null);
    kit.clock().advance(MINUTE);
    assert_eq!(kit.drain().await?.completed, 1);

    let [(first, _), (headers, mut event)] = endpoint.take().try_into().unwrap();
    assert!(event["time"].take().as_str().unwrap().ends_with('Z'));
    let expected = json!({
        "specversion": "1.0", "id": "o.1 é", "source": "/relaybus", "type": "order.placed", "time": null,
        "datacontenttype": "application/json", "correlationid": "o.1 é", "causationid": "c", "partitionkey": "o1",
        "keysequence": "1", "tenant": "acme", "headers": r#"{"via":"web"}"#, "data": { "cents": 1250 },
    });
    assert_eq!(event, expected);
    assert_eq!(headers["content-type"], "application/cloudevents+json; charset=utf-8");
    assert!(
        headers["webhook-id"] == first["webhook-id"]
            && !headers["webhook-id"].to_str()?.contains('.')
    );
    assert_eq!(
        headers["webhook-signature"]
            .to_str()?
            .split(' ')
            .filter(|it| it.starts_with("v1,"))
            .count(),
        2
    );
    Ok(())
}

#[tokio::test]
async fn a_closed_port_costs_no_attempt_and_bad_settings_are_refused() -> Test {
    let reserved = tokio::net::TcpSocket::new_v4()?;
    reserved.bind("127.0.0.1:0".parse()?)?;
    let kit = TestBus::memory();
    let webhook = || Webhook::new(&format!("http://{}/", reserved.local_addr().unwrap()));
    kit.subscribe(Relay::new("s", webhook()?).matching("note")).await?;
    send(&kit, [named("1")]).await?;
    assert_eq!(kit.drain().await?.deferred, 1);
    assert_eq!(states(kit.bus()).await, [(DeliveryState::Pending, 0)]);

    for error in [
        Webhook::new("hush.example.com").unwrap_err(),
        webhook()?.secret("whsec_hush!").unwrap_err(),
    ] {
        assert!(
            matches!(error, Error::Invalid { .. }) && !error.to_string().contains("hush"),
            "{error}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_replay_is_quiet_unless_it_is_with_effects() -> Test {
    let endpoint = Endpoint::new().await;
    let kit = endpoint.kit().await?;
    send(&kit, [named("1")]).await?;
    kit.drain().await?;
    let ops = kit.bus().operator();
    ops.replay("s").rerun().await?;
    assert_eq!((kit.drain().await?.completed, endpoint.take().len()), (1, 1));
    ops.replay("s").rerun().with_effects().await?;
    assert_eq!((kit.drain().await?.completed, endpoint.take().len()), (1, 1));
    Ok(())
}

#[cfg(feature = "cli")]
#[tokio::test]
async fn the_command_publishes_adopts_and_relays() -> Test {
    use relaybus::testing::{MongoServer, TestDatabase};

    use crate::support::command::{fail, outputs, relaybus};

    let (endpoint, db) = (Endpoint::new().await, TestDatabase::new().await?);
    let uri = MongoServer::shared().await?.uri_for(db.name());
    let directory = tempfile::tempdir()?;
    let command = |line: &str| {
        let mut command = relaybus(&uri);
        command.args(line.split(' ')).current_dir(directory.path());
        command
    };
    let run = async |line: &str| outputs(&mut command(line), 0).await;
    let relay = format!(
        "relay s --match order.*,note --url {} --drain --fair --tenant-rate 5/s",
        endpoint.url
    );
    run(&relay).await;

    let utf16 =
        "\u{feff}{\r\n  \"city\": \"Köln\"\r\n}\r\n".encode_utf16().flat_map(u16::to_le_bytes);
    std::fs::write(directory.path().join("a.json"), Vec::from_iter(utf16))?;
    std::fs::write(directory.path().join("bad.json"), "{city: 1}")?;
    for id in ["e1", "e2", "e1"] {
        assert_eq!(
            run(&format!("publish order.placed a.json --key a --id {id} --tenant t")).await.0,
            id
        );
    }
    assert!(
        fail(&mut command("publish order.paid a.json --id e1"), 2).await.contains("other content")
    );
    assert!(fail(&mut command("publish order.paid bad.json"), 2).await.contains("line 1 column 2"));
    let intake = db.collection("relaybus_intake");
    let mut malformed = arrival("a4");
    malformed.insert("payload", f64::INFINITY);
    intake.insert_many([arrival("a3"), malformed]).await?;
    assert!(run("why a").await.0.contains("Waiting in the intake: 2"));

    let (_, log) = run(&relay).await;
    assert!(!log.contains("hush"), "{log}");
    let bodies =
        Vec::from_iter(endpoint.take().into_iter().map(|(_, event)| event["data"].clone()));
    assert_eq!(
        bodies,
        [json!({ "city": "Köln" }), json!({ "city": "Köln" }), json!({ "label": "a3" })]
    );
    assert!(run("stats").await.0.contains("SET ASIDE in the intake: 1"));
    assert!(outputs(&mut command("doctor"), 3).await.0.contains("set aside"));
    assert!(run(&relay.replace(",note", "")).await.1.contains("still subscribed"));
    Ok(())
}
