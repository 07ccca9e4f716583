//! What firing and adopting cost, in commands, documents and bytes.

use std::time::Duration;

use super::cost::{commands, number};
use super::*;

fn collection(stage: &Stage, name: &str) -> Collection<Document> {
    stage.db.collection(&format!("relaybus_{name}"))
}

async fn drained(stage: &Stage, worker: &Worker) -> anyhow::Result<Vec<Document>> {
    commands(stage, async { Ok(worker.drain().await.map(drop)?) }).await
}

/// The profiler lists each statement of the one command that advances a page's counters.
fn count(entries: Vec<Document>) -> usize {
    let is_counter = |it: &Document| {
        it.get_str("ns") == Ok("stage.relaybus_keys") && it.get_str("op") == Ok("update")
    };
    entries.iter().filter(|it| !is_counter(it)).count()
}

fn examined(entries: &[Document]) -> i64 {
    entries.iter().map(|it| number(it, "keysExamined").max(number(it, "docsExamined"))).sum()
}

/// Has the server replace the one document of a collection by so many, with these fields. `$n` is each one's number.
async fn multiply(stage: &Stage, name: &str, count: i32, fields: Document) -> Test {
    let collection = collection(stage, name);
    let original = collection.find_one(doc! {}).await?.unwrap();
    let copies = [
        doc! { "$set": { "n": { "$range": [0, count] } } },
        doc! { "$unwind": "$n" },
        doc! { "$set": fields },
        doc! { "$unset": "n" },
        doc! { "$merge": collection.name() },
    ];
    collection.aggregate(copies).await?;
    collection.delete_one(doc! { "_id": original.get("_id") }).await?;
    Ok(())
}

/// So many documents in the intake, as if they had been inserted long ago.
async fn flood(stage: &Stage, count: i32, fields: Document) -> Test {
    let document = |increment: i32| {
        let ts = mongodb::bson::Timestamp { time: 1, increment: increment.unsigned_abs() };
        with(with(arrival("k1"), doc! { "ts": ts }), fields.clone())
    };
    Ok(collection(stage, "intake").insert_many((1..=count).map(document)).await.map(drop)?)
}

#[tokio::test]
async fn schedules_cost_what_timers_do_and_their_ticks_drain_as_other_events_do() -> Test {
    let stage = Stage::new().await;
    let worker = stage.victim.worker().without_purge().register().await?;
    let key = doc! { "$toString": "$n" };
    stage.bus.transaction(async |tx| tx.set_timer("t", Duration::ZERO, memo("a1")).await).await?;
    let fields = doc! { "_id": { "$concat": ["t/", &key] }, "key": &key, "event.key": &key };
    multiply(&stage, "timers", 1000, fields).await?;
    let of_timers = count(drained(&stage, &worker).await?);

    let ops = stage.bus.operator();
    ops.set_schedule(Schedule::every("s", 1000 * DAY, memo("a1")).missed(Missed::All)).await?;
    multiply(&stage, "schedules", 1000, doc! { "_id": &key, "event.key": &key, "nextAt": "$$NOW" })
        .await?;
    let of_schedules = count(drained(&stage, &worker).await?);
    assert_eq!(collection(&stage, "events").count_documents(doc! {}).await?, 2000);
    assert!(
        of_timers < 70 && of_schedules < 70,
        "{of_timers} commands, and {of_schedules} for schedules"
    );

    let (worker, _) = watched_recorder(&stage.victim, &Log::default()).await?;
    ops.set_schedule(Schedule::every("owing", HOUR, note("b1")).missed(Missed::All)).await?;
    let earlier =
        vec![doc! { "$set": { "nextAt": { "$subtract": ["$nextAt", 500 * 3_600_000_i64] } } }];
    collection(&stage, "schedules").update_one(doc! { "_id": "owing" }, earlier).await?;
    let of_ticks = count(drained(&stage, &worker).await?);
    assert!(
        ops.stats("s").await?.completed >= 500 && of_ticks < 250,
        "{of_ticks} commands for 500 ticks"
    );
    Ok(())
}

#[tokio::test]
async fn a_page_is_bounded_by_its_deliveries_and_shrinks_after_a_refusal() -> Test {
    let stage = Stage::new().await;
    let subscribers = (0..120).map(|n| recorder(&format!("s{n}"), &Log::default()));
    drop(subscribers.fold(stage.bus.worker(), WorkerBuilder::subscribe).register().await?);
    let (worker, errors) = watched(stage.victim.worker().without_purge().register().await?);
    flood(&stage, 35, doc! {}).await?;
    // This is how the server refuses a transaction that is too large for its cache.
    let fault =
        stage.fail(1, doc! { "failCommands": ["commitTransaction"], "errorCode": 388 }).await;
    let entries = drained(&stage, &worker).await?;
    fault.reached(1).await;
    let is_adoption = |it: &&Document| {
        it.get_str("ns") == Ok("stage.relaybus_intake") && number(it, "ndeleted") > 0
    };
    let pages = Vec::from_iter(entries.iter().filter(is_adoption).map(|it| number(it, "ndeleted")));
    assert!(pages[..2] == [20, 20 / 2] && pages.iter().all(|events| *events <= 20), "{pages:?}");
    assert_eq!(
        (stage.deliveries().count_documents(doc! {}).await?, errors.all().len()),
        (35 * 120, 1)
    );
    Ok(())
}

#[tokio::test]
async fn each_byte_of_a_large_payload_is_read_about_once() -> Test {
    const BYTES: i64 = 30 * 200_000;
    let stage = Stage::new().await;
    let worker = stage.victim.worker().without_purge().register().await?;
    let large = Draft::json("large", format!("\"{}\"", "x".repeat(200_000))).key("a");
    for is_intake in [true, false] {
        if is_intake {
            flood(&stage, 30, doc! { "payload": "x".repeat(200_000) }).await?;
        } else {
            stage
                .bus
                .transaction(async |tx| tx.set_timer("t", Duration::ZERO, large.clone()).await)
                .await?;
            let name = doc! { "$toString": "$n" };
            multiply(
                &stage,
                "timers",
                30,
                doc! { "_id": { "$concat": [&name, "/a"] }, "name": name },
            )
            .await?;
        }
        let read: i64 =
            drained(&stage, &worker).await?.iter().map(|it| number(it, "responseLength")).sum();
        assert!(
            (BYTES..BYTES + BYTES / 10).contains(&read),
            "{read} bytes, from the intake: {is_intake}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn documents_that_wait_cost_other_keys_and_operators_nothing() -> Test {
    let stage = Stage::new().await;
    let (intake, ops) = (collection(&stage, "intake"), stage.victim.operator());
    let worker = stage.victim.worker().without_purge().register().await?;
    let probe = async || {
        intake.insert_one(arrival("a1")).await?;
        let asked = commands(&stage, async {
            assert_eq!(ops.intake(Some("a")).await?.waiting, 1);
            Ok(ops.erase_key("b").cancel_unfinished().await.map(drop)?)
        });
        let asked = examined(&asked.await?);
        stage
            .bus
            .transaction(async |tx| tx.set_timer("t", Duration::ZERO, memo("c1")).await)
            .await?;
        anyhow::Ok((asked, examined(&drained(&stage, &worker).await?)))
    };
    let bare = probe().await?;
    intake.insert_one(with(arrival("k1"), doc! { "payload": f64::NAN })).await?;
    worker.drain().await?;
    flood(&stage, 4000, doc! {}).await?;
    worker.drain().await?;
    assert_eq!(ops.intake(None).await?.held, 4000);
    let beside = probe().await?;
    // Each pass of a drain begins with a whole page of what is parked, and then leaves that key.
    assert!(
        beside.0 < bare.0 + 20 && beside.1 < bare.1 + 3 * 550,
        "{bare:?} alone, and {beside:?} beside them"
    );
    Ok(())
}

#[tokio::test]
async fn a_tenants_turn_comes_at_no_cost_whatever_type_its_name_has() -> Test {
    let stage = Stage::new().await;
    let worker = stage.victim.worker().without_purge().register().await?;
    for tenant in [Bson::Null, 7.into()] {
        flood(&stage, 1500, doc! { "tenant": tenant, "key": null }).await?;
    }
    collection(&stage, "intake")
        .insert_one(with(arrival("a1"), doc! { "tenant": "quiet" }))
        .await?;
    let entries = drained(&stage, &worker).await?;
    let is_turn = |it: &&Document| {
        it.get_str("planSummary").is_ok_and(|plan| plan.starts_with("IXSCAN { tenant"))
    };
    let turns = Vec::from_iter(entries.iter().filter(is_turn));
    let has_cursor =
        |it: &&Document| it.get_document("command").unwrap().to_string().contains("$literal");
    assert!(turns.iter().any(has_cursor), "no turn has followed another: {turns:#?}");
    assert!(
        turns.iter().all(|it| number(it, "keysExamined") <= number(it, "nreturned") + 10),
        "{turns:#?}"
    );
    assert_eq!(collection(&stage, "events").count_documents(doc! {}).await?, 3001);
    Ok(())
}
