//! Transactions on the driver's sessions, and users' own error types.

use std::task::Poll;

use anyhow::Context as _;
use axum::extract::State;
use axum::response::IntoResponse;
use axum::routing::post;
use axum::{Json, Router};
use futures::FutureExt;
use mongodb::Collection;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

#[derive(Debug, thiserror::Error)]
enum ApiError {
    #[error("bus")]
    Bus(#[from] Error),
    #[error("database")]
    Database(#[from] mongodb::error::Error),
}

#[derive(Debug, thiserror::Error)]
enum SeeThrough {
    #[error(transparent)]
    Bus(#[from] Error),
    #[error(transparent)]
    Database(#[from] mongodb::error::Error),
    #[error("no product is called {0}")]
    Unknown(&'static str),
}

impl IntoResponse for ApiError {
    fn into_response(self) -> axum::response::Response {
        self.to_string().into_response()
    }
}

type Shop = (RelayBus, Collection<Note>);

async fn place(
    State((bus, orders)): State<Shop>,
    Json(order): Json<Note>,
) -> Result<String, ApiError> {
    let id = format!("order:{}", order.label);
    bus.transaction(async |tx| {
        orders.insert_one(&order).session(tx.session()).await?;
        tx.cancel(&id).await?;
        tx.publish_all([memo("1"), memo("2")].iter().map(Draft::new)).await?;
        Ok(tx.publish(order).id(&id).await?.id)
    })
    .deadline(5 * SECOND)
    .await
}

#[tokio::test]
async fn a_transaction_runs_in_an_axum_handler_and_in_a_task() -> Test {
    let (db, bus) = setup().await;
    let shop: Shop = (bus, db.collection("orders"));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let mut client = tokio::net::TcpStream::connect(listener.local_addr()?).await?;
    let router = Router::new().route("/", post(place)).with_state(shop.clone());
    tokio::spawn(axum::serve(listener, router).into_future());
    let head = "POST / HTTP/1.0\r\ncontent-type: application/json\r\ncontent-length: 14";
    client.write_all(format!("{head}\r\n\r\n{{\"label\":\"a1\"}}").as_bytes()).await?;
    let mut response = String::new();
    client.read_to_string(&mut response).await?;
    assert!(response.ends_with("order:a1"), "{response}");

    assert_eq!(tokio::spawn(place(State(shop), Json(note("a2")))).await??, "order:a2");
    assert_eq!(collection(&db, "events").count_documents(doc! {}).await?, 6);
    Ok(())
}

#[tokio::test]
async fn a_write_conflict_is_retried_through_any_wrapping() -> Test {
    let (db, bus) = setup().await;
    let log = Log::default();
    let counter = db.collection::<Document>("counter");
    counter.insert_one(doc! { "n": 0 }).await?;
    // The first try of each caller meets a write that came after its snapshot.
    let bump = async |who: &str, tx: &mut Tx| {
        let add = |n: i32| counter.update_one(doc! {}, doc! { "$inc": { "n": n, "writes": 1 } });
        counter.find_one(doc! {}).session(tx.session()).await?;
        log.push(who);
        if log.count(who) == 1 {
            add(0).await?;
        }
        add(1).session(tx.session()).await.map(drop)
    };
    bus.transaction(async |tx| Ok::<_, ApiError>(bump("thiserror", tx).await?)).await?;
    bus.transaction(async |tx| bump("anyhow", tx).await.context("bumping")).await?;
    bus.transaction(async |tx| Ok::<_, BoxError>(bump("boxed", tx).await?)).await.unwrap();
    let as_handler =
        async |tx: &mut Tx| Ok::<_, HandlerError>(bump("handler", tx).await.context("x")?);
    bus.transaction(as_handler).await.unwrap();
    bus.transaction(async |tx| Ok::<_, SeeThrough>(bump("transparent", tx).await?)).await?;
    assert_eq!(log.all().len(), 10);
    assert_eq!(counter.find_one(doc! {}).await?.unwrap().get_i32("n")?, 5);

    let users_text = bus.transaction(async |tx| {
        log.push("label");
        tx.publish(note("a1")).await?;
        Err::<(), _>(SeeThrough::Unknown("TransientTransactionError"))
    });
    assert!(matches!(users_text.await, Err(SeeThrough::Unknown(_))));
    assert_eq!(log.count("label"), 1);
    Ok(())
}

#[tokio::test]
async fn an_ignored_database_error_ends_in_an_error_that_says_so() -> Test {
    let (db, bus) = setup().await;
    let orders = db.collection("orders");
    orders.insert_one(doc! { "_id": 1 }).await?;
    let work = bus.transaction(async |tx| {
        tx.publish(note("a1")).await?;
        assert!(orders.insert_one(doc! { "_id": 1 }).session(tx.session()).await.is_err());
        Ok::<_, Error>(())
    });
    assert!(matches!(work.await, Err(Error::Aborted)));
    assert_eq!(collection(&db, "events").count_documents(doc! {}).await?, 0);
    Ok(())
}

#[tokio::test]
async fn a_publish_that_was_dropped_halfway_commits_nothing() -> Test {
    let (db, bus) = setup().await;
    let work = bus.transaction(async |tx| {
        // The first publish leaves nothing for the second to wait for but its write.
        tx.publish(note("a1")).await?;
        assert!(tx.publish(note("a2")).into_future().now_or_never().is_none());
        Ok::<_, Error>(())
    });
    publish(&bus, ["a0"]).await?;
    let result = work.await;
    assert!(matches!(result, Err(Error::PublishInterrupted)), "{result:?}");
    publish(&bus, ["a3"]).await?;
    assert_eq!(
        collection(&db, "events").distinct("sequence", doc! {}).await?,
        [1_i64.into(), 2_i64.into()]
    );
    Ok(())
}

/// `.ci/run` also runs this on MongoDB 7.0, where an event and its deliveries take two commands.
#[tokio::test]
async fn a_publish_that_is_dropped_in_a_callers_session_cannot_be_committed() -> Test {
    let (db, bus) = setup().await;
    let log = Log::default();
    let worker = bus.worker().subscribe(recorder("s", &log)).register().await?;
    let orders = db.collection::<Document>("orders");
    db.create_collection("orders").await?;
    let mut session = db.client().start_session().await?;
    let mut dropped = 0;
    // Drops the publish at each point where it waits, until it gets through.
    loop {
        session.start_transaction().await?;
        orders.insert_one(doc! {}).session(&mut session).await?;
        let mut joined = bus.join(&mut session);
        // So that the publish has nothing to prepare, and is under way from its first poll.
        joined.cancel("nothing").await?;
        let mut publishing = joined.publish(note(format!("k{dropped}k1"))).into_future();
        let mut polls = 0;
        let finished = std::future::poll_fn(|cx| {
            polls += 1;
            match publishing.poll_unpin(cx) {
                Poll::Pending if polls <= dropped => Poll::Pending,
                answer => Poll::Ready(answer),
            }
        });
        let finished = finished.await;
        drop(publishing);
        if let Poll::Ready(published) = finished {
            published?;
            break session.commit_transaction().await?;
        }
        if dropped % 2 == 1 {
            assert!(orders.insert_one(doc! {}).session(&mut session).await.is_err());
        }
        let refusal = Error::from(session.commit_transaction().await.unwrap_err());
        assert!(refusal.is_transient(), "{refusal}");
        dropped += 1;
    }
    assert!(dropped >= 3, "it was dropped at only {dropped} points");
    assert_eq!(worker.drain().await?.completed, 1);
    for collection in [orders, collection(&db, "events"), collection(&db, "keys")] {
        assert_eq!(collection.count_documents(doc! {}).await?, 1, "{}", collection.name());
    }
    Ok(())
}

#[tokio::test]
async fn a_bus_does_not_keep_its_client_from_shutting_down() -> Test {
    let server = relaybus::testing::MongoServer::start_in_memory().await?;
    let client = mongodb::Client::with_uri_str(server.uri()).await?;
    let bus = RelayBus::mongo(&client.database("shop")).await?;
    let mut session = client.start_session().await?;
    session.start_transaction().await?;
    bus.join(&mut session).publish(note("a1")).await?;
    session.commit_transaction().await?;
    drop(session);
    tokio::time::timeout(60 * SECOND, client.shutdown().into_future()).await?;
    assert!(bus.ping().await.is_err());
    Ok(())
}

#[tokio::test]
async fn a_batch_is_refused_as_soon_as_it_passes_its_limit() -> Test {
    let (_db, bus) = setup().await;
    let log = Log::default();
    let headers = |n: usize| {
        log.push("encoded");
        Draft::from(note(n.to_string())).header("h", "x".repeat(limits::HEADER_BYTES - 1))
    };
    let refused = bus.transaction(async |tx| tx.publish_all((0..10_000).map(headers)).await).await;
    assert!(refused.unwrap_err().to_string().contains("bytes; split it"));
    assert_eq!(log.all().len(), limits::BATCH_BYTES / limits::HEADER_BYTES);
    Ok(())
}
