//! The ways in which the head of a key could be left parked.

use futures::TryStreamExt;

use super::commits::unconfirmed;
use super::*;

/// An open transaction that has cancelled an event.
async fn cancelling(stage: &Stage, id: &str) -> anyhow::Result<ClientSession> {
    let mut session = stage.open_transaction().await?;
    assert_eq!(stage.bus.join(&mut session).cancel(id).await?, CancelOutcome::Cancelled);
    Ok(session)
}

#[tokio::test]
async fn a_head_that_finishes_while_its_followers_are_parked_strands_nothing() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let worker =
        stage.victim.worker().subscribe(recorder("s", &log)).poll_interval(HOUR).register().await?;
    stage.bus.transaction(async |tx| tx.publish(note("a1")).id("a1").delay(DAY).await).await?;
    publish(&stage.bus, series("a", 100).split_off(1)).await?;

    let block = doc! { "failCommands": ["update"], "blockConnection": true, "blockTimeMS": 1000 };
    let fault = stage.fail(1, on_deliveries(block)).await;
    let _running = Running::start(worker);
    fault.reached(1).await;
    stage.bus.operator().pause("s").await?;
    assert_eq!(stage.bus.operator().bury(&Deliveries::of("s").event("a1")).await?.changed, 1);
    let deliveries = stage.deliveries();
    let lanes = async || {
        let count = async |lane| deliveries.count_documents(doc! { "lane": lane }).await.unwrap();
        (count("ready").await, count("parked").await)
    };
    eventually((1, 98), lanes).await;
    Ok(())
}

#[tokio::test]
async fn a_head_that_finishes_during_the_cancellation_behind_it_strands_nothing() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    drop(stage.bus.worker().subscribe(recorder("s", &log)).register().await?);
    let drafts = || {
        [
            Draft::from(note("a1")).id("a1"),
            Draft::from(note("a2")).id("a2").delay(DAY),
            note("a3").into(),
        ]
    };
    stage.bus.transaction(async |tx| tx.publish_all(drafts()).await).await?;
    set(&stage, doc! { "sequence": 3 }, doc! { "lane": "parked" }).await?;

    let mut session = cancelling(&stage, "a2").await?;
    stage.bus.operator().bury(&Deliveries::all().event("a1")).await?;
    session.commit_transaction().await?;
    assert_eq!(stage.deliveries().count_documents(doc! { "lane": "ready" }).await?, 1);
    Ok(())
}

#[tokio::test]
async fn a_new_worker_finds_a_parked_head_behind_any_number_of_blocked_keys() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let worker = stage.bus.worker().subscribe(recorder("s", &log)).register().await?;
    let blocked = || (0..1500).map(|n| format!("k{n}-"));
    let heads = || blocked().map(|key| Draft::from(note(key)).delay(DAY));
    publish_backlog(&stage.bus, heads()).await?;
    publish_backlog(&stage.bus, notes(blocked().chain(["z1".into()]))).await?;
    set(&stage, doc! { "delayed": null }, doc! { "lane": "parked" }).await?;
    worker.drain().await?;
    assert_eq!(log.all(), ["z1"]);
    Ok(())
}

#[tokio::test]
async fn nothing_is_published_behind_a_last_event_while_it_is_being_cancelled() -> Test {
    let stage = Stage::new().await;
    drop(stage.bus.worker().subscribe(recorder("s", &Log::default())).register().await?);
    stage.bus.transaction(async |tx| tx.publish(note("a1")).id("a1").delay(DAY).await).await?;
    let mut session = cancelling(&stage, "a1").await?;

    // It could be parked behind a1, and the cancellation would never look again.
    let next = || stage.bus.transaction(async |tx| tx.publish(note("a2")).await);
    assert!(matches!(next().deadline(SECOND / 2).await, Err(Error::Deadline { .. })));
    session.commit_transaction().await?;
    next().await?;
    assert_eq!(deliveries(&stage.bus).await[1].sequence, Some(2));
    Ok(())
}

#[tokio::test]
async fn a_burial_and_the_unparking_behind_it_commit_together() -> Test {
    let stage = Stage::new().await;
    drop(stage.bus.worker().subscribe(recorder("s", &Log::default())).register().await?);
    stage.bus.transaction(async |tx| tx.publish(note("a1")).id("a1").await).await?;
    publish(&stage.bus, ["a2"]).await?;
    set(&stage, doc! { "sequence": 2 }, doc! { "lane": "parked" }).await?;

    let mut changes = stage.deliveries().watch().await?;
    stage.bus.operator().bury(&Deliveries::all().event("a1")).await?;
    let mut time_of = async |field: &str, value: &str| loop {
        let change = changes.try_next().await.unwrap().unwrap();
        let fields = change.update_description.unwrap().updated_fields;
        if fields.get_str(field).is_ok_and(|it| it == value) {
            break change.cluster_time.unwrap();
        }
    };
    assert_eq!(time_of("state", "dead").await, time_of("lane", "ready").await);
    Ok(())
}

#[tokio::test]
async fn a_follower_in_an_open_transaction_does_not_let_its_key_hide_the_others() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let (worker, errors) = watched_recorder(&stage.bus, &log).await?;
    stage.bus.transaction(async |tx| tx.publish(note("a1")).id("a1").delay(DAY).await).await?;
    publish(&stage.bus, series("a", 200).split_off(1)).await?;
    publish(&stage.bus, ["z1"]).await?;
    let mut session = cancelling(&stage, "a1").await?;

    let _running = Running::start(worker);
    log.has("z1").await;
    errors.until(|all| all.iter().any(|error| error.contains("time limit"))).await;
    // This fails if the server had to end the transaction first.
    session.commit_transaction().await?;
    log.reaches(200).await;
    assert_eq!(log.of_key("a"), series("a", 200)[1..]);
    Ok(())
}

#[tokio::test]
async fn locked_followers_stop_neither_their_own_head_nor_other_keys() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let (worker, errors) = watched_recorder(&stage.bus, &log).await?;
    stage.bus.transaction(async |tx| tx.publish(note("a1")).delay(DAY).await).await?;
    publish(&stage.bus, series("a", 100).split_off(1)).await?;
    publish(&stage.bus, ["z1"]).await?;
    // More of them than one scan reads.
    let mut session = locking(&stage, doc! { "sequence": { "$gt": 20 } }).await?;

    let _running = Running::start(worker);
    log.has("z1").await;
    errors.until(|all| all.iter().any(|error| error.contains("time limit"))).await;
    let due = doc! { "dueAt": mongodb::bson::DateTime::from_millis(0) };
    set(&stage, doc! { "route": "k:a", "sequence": 1 }, due).await?;
    log.has("a1").await;
    // This fails if the server had to end the transaction first.
    session.commit_transaction().await?;
    eventually(true, async || log.of_key("a").contains(&"a100".into())).await;
    Ok(())
}

#[tokio::test]
async fn a_burial_on_many_keys_unparks_behind_each_after_its_commit() -> Test {
    let stage = Stage::new().await;
    drop(stage.bus.worker().subscribe(recorder("s", &Log::default())).register().await?);
    let keys = || (0..40).map(|n| format!("k{n}-"));
    stage.bus.transaction(async |tx| tx.publish_all(keys().map(note)).await).await?;
    let followers = || keys().map(|key| Draft::from(memo(key)));
    let memos = Subscriber::new("s", ()).on(async |(), _: Memo, _| Ok(()));
    drop(stage.bus.worker().subscribe(memos).register().await?);
    stage.bus.transaction(async |tx| tx.publish_all(followers()).await).await?;
    set(&stage, doc! { "sequence": 2 }, doc! { "lane": "parked" }).await?;

    let heads = Deliveries::all().event_type("note");
    assert_eq!(stage.bus.operator().bury(&heads).await?.changed, 40);
    assert_eq!(stage.deliveries().count_documents(doc! { "lane": "ready" }).await?, 40);
    Ok(())
}

#[tokio::test]
async fn a_parking_pass_that_fails_is_reported() -> Test {
    let stage = Stage::new().await;
    let worker = stage.victim.worker().subscribe(recorder("s", &Log::default())).lease(SECOND);
    let (worker, errors) = watched(worker.without_purge().register().await?);
    stage.bus.transaction(async |tx| tx.publish(note("a1")).delay(DAY).await).await?;
    publish(&stage.bus, series("a", 100).split_off(1)).await?;
    let fault = stage.fail(1, on_deliveries(unconfirmed("update"))).await;
    let _running = Running::start(worker);
    fault.reached(1).await;
    errors.until(|all| all.iter().any(|error| error.contains("code 64"))).await;
    Ok(())
}
