//! The relay, against a real HTTP server.

#[cfg(feature = "cli")]
mod command;
mod faults;
mod settings;

use std::sync::{Arc, Mutex};

use axum::Router;
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::IntoResponse;
use mongodb::bson::DateTime;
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
        let webhook =
            Webhook::new(&self.url)?.secret(SECRET)?.secret(" dGhlIHNlY29uZCBzZWNyZXQ\n")?;
        kit.subscribe(Relay::new("s", webhook).matching("*").timeout(MINUTE)).await?;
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
    assert_eq!(headers["content-type"], "application/json");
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
async fn a_closed_port_costs_no_attempt() -> Test {
    let reserved = tokio::net::TcpSocket::new_v4()?;
    reserved.bind("127.0.0.1:0".parse()?)?;
    let kit = TestBus::memory();
    let webhook = Webhook::new(&format!("http://{}/", reserved.local_addr()?))?.secret(SECRET)?;
    kit.subscribe(Relay::new("s", webhook).matching("note")).await?;
    send(&kit, [named("1")]).await?;
    assert_eq!(kit.drain().await?.deferred, 1);
    assert_eq!(states(kit.bus()).await, [(DeliveryState::Pending, 0)]);
    Ok(())
}

#[tokio::test]
async fn a_replay_posts_what_it_adds_and_what_it_runs_again() -> Test {
    let endpoint = Endpoint::new().await;
    let kit = TestBus::memory();
    send(&kit, [named("a1")]).await?;
    let webhook = Webhook::new(&endpoint.url)?.secret(SECRET)?;
    kit.subscribe(Relay::new("s", webhook).matching("*").with_history()).await?;
    send(&kit, [named("a2")]).await?;
    let ops = kit.bus().operator();
    for replay in [ops.replay("s"), ops.replay("s").rerun()] {
        replay.await?;
        kit.drain().await?;
        let posted = Vec::from_iter(endpoint.take().into_iter().map(|(_, it)| it["id"].clone()));
        assert_eq!(posted, ["a1", "a2"]);
    }
    Ok(())
}

#[tokio::test]
async fn ticks_and_timers_carry_their_planned_time_and_a_delayed_event_that_of_its_publish() -> Test
{
    let endpoint = Endpoint::new().await;
    let kit = endpoint.kit().await?;
    let start = kit.clock().now();
    kit.schedule(Schedule::every("hourly", HOUR, note("tick1")).missed(Missed::All)).await?;
    let work = async |tx: &mut Tx<_>| {
        tx.set_timer("t", 5 * MINUTE, note("timer1")).await?;
        tx.publish(note("delayed1")).delay(HOUR).await
    };
    kit.bus().transaction(work).await?;
    kit.clock().advance(6 * HOUR);
    kit.drain().await?;

    let events = endpoint.take();
    let times = |key: &str| {
        let of_key = events.iter().map(|(_, it)| it).filter(|it| it["partitionkey"] == key);
        let time = |it: &Value| DateTime::parse_rfc3339_str(it["time"].as_str().unwrap()).unwrap();
        Vec::from_iter(of_key.map(time).map(DateTime::to_system_time))
    };
    let ticks = times("tick");
    assert_eq!(ticks, Vec::from_iter((0..6).map(|n| ticks[0] + n * HOUR)));
    assert!(ticks[0] <= start + HOUR);
    assert_eq!((times("timer"), times("delayed")), (vec![start + 5 * MINUTE], vec![start]));
    Ok(())
}

#[cfg(feature = "mail")]
#[tokio::test]
async fn a_sealed_event_is_posted_opened() -> Test {
    let (endpoint, db) = (Endpoint::new().await, test_database().await?);
    let store = relaybus::MongoEventStore::new(&db).codec(relaybus::mail::AesGcm::new(&[1; 32])?);
    let kit = TestBus::new(store, relaybus::testing::ManualClock::new()).await?;
    kit.subscribe(Relay::new("s", Webhook::new(&endpoint.url)?.secret(SECRET)?).matching("*"))
        .await?;
    kit.bus()
        .transaction(async |tx| tx.publish(Draft::from(note("a-sealed-label")).key("a")).await)
        .await?;
    kit.drain().await?;
    assert!(endpoint.take()[0].1.to_string().contains("a-sealed-label"));
    assert!(!stored_text(&db).await?.contains("sealed-label"));
    Ok(())
}
