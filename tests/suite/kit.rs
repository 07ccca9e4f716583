//! The test kit itself, and the servers that it starts.

use std::process::Stdio;

use futures::future::BoxFuture;
use mongodb::Collection;
use mongodb::bson::{Document, doc};
use relaybus::testing::{MongoServer, TestBus};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpStream;

use crate::support::*;

#[tokio::test]
#[should_panic(expected = "found 0 among 1 published events:\n  note {\"label\":\"a1\"}")]
async fn a_failed_assertion_shows_what_was_published() {
    let kit = TestBus::memory();
    publish(kit.bus(), ["a1"]).await.unwrap();
    kit.assert_not_published(|_: &Memo| true).await;
    kit.assert_published_once(|e: &Note| e.label == "a2").await;
}

#[tokio::test]
async fn a_kit_on_mongodb_takes_its_database_with_it() -> Test {
    let kit = TestBus::mongo().await?;
    let db = kit.database().clone();
    assert_eq!(db.list_collection_names().await?.len(), 10);
    drop(kit);
    assert_eq!(db.list_collection_names().await?, [""; 0]);
    Ok(())
}

#[cfg(unix)]
#[tokio::test]
async fn a_server_dies_with_its_parent() -> Test {
    if child_role().is_some() {
        let server = MongoServer::start_standalone().await?;
        println!("\nport {}", server.port().unwrap());
        std::future::pending::<()>().await;
    }
    let mut parent = child_process("parent").stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(parent.stdout.take().unwrap()).lines();
    let port: u16 = loop {
        if let Some(port) = lines.next_line().await?.unwrap().strip_prefix("port ") {
            break port.parse()?;
        }
    };
    let is_up = async || TcpStream::connect(("127.0.0.1", port)).await.is_ok();
    assert!(is_up().await);
    parent.kill().await?;
    eventually(false, is_up).await;
    Ok(())
}

#[tokio::test]
async fn a_machine_with_no_way_to_mongodb_is_told_the_ways() -> Test {
    if child_role().is_some() {
        return Ok(MongoServer::shared().await.map(drop)?);
    }
    let empty = tempfile::tempdir()?;
    let mut bare = child_process("bare");
    bare.env_remove("MONGODB_URI").env("PATH", empty.path()).env("XDG_CACHE_HOME", empty.path());
    bare.env("DOCKER_HOST", format!("unix://{}/none.sock", empty.path().display()));
    let said = String::from_utf8(bare.stderr(Stdio::piped()).output().await?.stderr)?;
    for way in ["MONGODB_URI", "`mongod` on the PATH", "Docker", "`micromamba` on the PATH"] {
        assert!(said.contains(way), "{said}");
    }
    Ok(())
}

#[cfg(feature = "mail")]
#[tokio::test]
async fn a_kit_in_memory_runs_mail_on_its_clock_and_shows_none_of_it_raw() -> Test {
    use relaybus::Clock;
    use relaybus::mail::audit::LogAudit;
    use relaybus::mail::{Console, Mail};

    if child_role().is_some() {
        let kit = TestBus::memory();
        let outbox = kit.outbox().sender("shop@example.com").strict_audit(LogAudit::new()).await?;
        kit.add(outbox.worker(Console::new())).await;
        let mail = Mail::with_subject("Hi").text("\u{1b}[2Jcleared").to("ada@example.com");
        outbox.send(mail.scheduled_at(kit.clock().now() + HOUR).build()?).await?;
        assert_eq!(kit.drain().await?.completed, 0);
        kit.clock().advance(HOUR);
        assert_eq!(kit.drain().await?.completed, 1);
        return Ok(());
    }
    let output = child_process("console").stdout(Stdio::piped()).output().await?;
    let printed = String::from_utf8(output.stdout)?;
    assert!(output.status.success() && printed.contains("│ \u{fffd}[2Jcleared"), "{printed}");
    Ok(())
}

#[tokio::test]
async fn a_test_database_has_a_name_that_atlas_allows() -> Test {
    assert!(relaybus::testing::TestDatabase::new().await?.name().len() <= 38);
    Ok(())
}

/// A Docker engine whose one container keeps its port open, never answers, and then ends.
async fn engine_with_a_dying_container(requests: Log) -> anyhow::Result<std::net::SocketAddr> {
    use axum::http::Uri;
    use axum::response::IntoResponse;
    use serde_json::{Value, json};

    let answer = async move |uri: Uri, body: String| {
        let step = uri.path().rsplit('/').next().unwrap_or_default().to_owned();
        requests.push(&step);
        match step.as_str() {
            "create" => {
                let request: Value = serde_json::from_str(&body).unwrap();
                requests.push(format!(
                    "{} {}",
                    request["Env"][0], request["HostConfig"]["Ulimits"][0]["Soft"]
                ));
                let bindings = request["HostConfig"]["PortBindings"].as_object().unwrap();
                let port = bindings.values().next().unwrap()[0]["HostPort"].as_str().unwrap();
                let proxy =
                    tokio::net::TcpListener::bind(format!("127.0.0.1:{port}")).await.unwrap();
                tokio::spawn(async move {
                    while proxy.accept().await.is_ok() {
                        requests.push("probe");
                    }
                });
                axum::Json(json!({ "Id": "c1", "Warnings": [] })).into_response()
            }
            "json" => {
                let state = json!({ "Running": requests.count("probe") == 0 });
                axum::Json(json!({ "State": state, "NetworkSettings": { "Ports": {} } }))
                    .into_response()
            }
            // One frame of standard output: its stream, its length, and its text.
            "logs" => "\x01\0\0\0\0\0\0\x13Illegal instruction".into_response(),
            _ => ().into_response(),
        }
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
    Ok(address)
}

#[tokio::test]
async fn a_container_that_never_answers_shows_its_log() -> Test {
    if child_role().is_some() {
        return Ok(MongoServer::start_standalone().await.map(drop)?);
    }
    let requests = Log::default();
    let engine = engine_with_a_dying_container(requests.clone()).await?;
    let empty = tempfile::tempdir()?;
    let mut child = child_process("docker");
    child
        .env("PATH", empty.path())
        .env("HOME", empty.path())
        .env("DOCKER_HOST", format!("tcp://{engine}"));
    let said = String::from_utf8(child.stderr(Stdio::piped()).output().await?.stderr)?;
    assert!(said.contains("did not start in Docker: Illegal instruction"), "{said}");
    assert_eq!(
        requests.count(r#""GLIBC_TUNABLES=glibc.pthread.rseq=1" 64000"#),
        1,
        "{:?}",
        requests.all()
    );
    assert!(requests.count("probe") > 0, "the port was open");
    Ok(())
}

#[tokio::test]
async fn a_deep_payload_is_stored_within_the_50_levels_that_atlas_allows() -> Test {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Deep(serde_json::Value);

    impl relaybus::Event for Deep {
        const NAME: &str = "deep";
    }

    let kit = TestBus::mongo().await?;
    let events = kit.database().collection::<Document>("relaybus_events");
    for (depth, field) in [(40, "payload"), (41, "payloadJson")] {
        let deep = || Deep((0..depth).fold(1.into(), |inner, _| vec![inner].into()));
        kit.bus().transaction(async |tx| tx.publish(deep()).id(field).await).await?;
        let stored = events.find_one(doc! { "_id": field }).await?.unwrap();
        assert!(stored.contains_key(field), "{stored}");
    }
    Ok(())
}

#[tokio::test]
#[should_panic(expected = "a handler panicked: assertion `left == right` failed")]
async fn a_failed_assertion_in_a_handler_fails_the_test() {
    let kit = TestBus::memory();
    let picky = relaybus::Subscriber::new("s", ()).on(async |(), e: Note, _| {
        assert_eq!(e.label, "a2");
        Ok(())
    });
    kit.subscribe(picky).await.unwrap();
    publish(kit.bus(), ["a1"]).await.unwrap();
    kit.drain().await.unwrap();
}

#[cfg(feature = "mail")]
#[tokio::test]
async fn the_outbox_of_a_kit_on_mongodb_follows_its_clock() -> Test {
    use relaybus::Clock;
    let (kit, transport) =
        (TestBus::mongo().await?, relaybus::mail::transport::MemoryTransport::new());
    let outbox = kit.outbox().sender("shop@example.com").await?;
    kit.add(outbox.worker(transport.clone())).await;
    outbox.send(crate::mail::hello("later").scheduled_at(kit.clock().now() + DAY).build()?).await?;
    assert_eq!(kit.drain().await?.completed, 0);
    kit.clock().advance(DAY);
    assert_eq!((kit.drain().await?.completed, transport.sent().len()), (1, 1));
    Ok(())
}

async fn insert_into(totals: Collection<Document>) {
    totals.insert_one(doc! {}).await.unwrap();
}

/// Runs a transactional handler that reads without its session, counts with it, and then does `more`.
async fn count_on_the_kit(more: fn(Collection<Document>) -> BoxFuture<'static, ()>) -> Test {
    let kit = TestBus::mongo().await?;
    let totals = kit.database().collection::<Document>("totals");
    totals.insert_one(doc! { "n": 0 }).await?;
    let count = async move |totals: Collection<Document>, e: Note, _, tx: &mut relaybus::Tx| {
        totals.find_one(doc! {}).await?;
        totals.update_one(doc! {}, doc! { "$inc": { "n": 1 } }).session(tx.session()).await?;
        tx.publish(memo(e.label)).await?;
        more(totals).await;
        Ok(())
    };
    kit.subscribe(relaybus::TxSubscriber::new("s", totals).on(count)).await?;
    publish(kit.bus(), ["a1"]).await?;
    assert_eq!(kit.drain().await?.completed, 1);
    Ok(())
}

#[tokio::test]
#[should_panic(expected = "a handler panicked: `insert` on `totals` is no part of the transaction")]
async fn a_transactional_handler_that_writes_without_its_session_fails_the_test() {
    count_on_the_kit(|totals| Box::pin(insert_into(totals))).await.unwrap();
}

#[tokio::test]
#[should_panic(expected = "`findAndModify` on `totals` is no part of the transaction")]
async fn so_does_the_closure_of_a_transaction_that_writes_in_another_session() {
    let kit = TestBus::mongo().await.unwrap();
    let totals = kit.database().collection::<Document>("totals");
    let work = async |_: &mut relaybus::Tx| {
        let mut other = totals.client().start_session().await?;
        anyhow::Ok(totals.find_one_and_delete(doc! {}).session(&mut other).await?)
    };
    kit.bus().transaction(work).await.unwrap();
}

#[tokio::test]
async fn a_write_on_a_task_of_its_own_is_taken_as_meant() -> Test {
    count_on_the_kit(|totals| Box::pin(async { tokio::spawn(insert_into(totals)).await.unwrap() }))
        .await
}
