//! What uneven load and a slow database cost, in commands, rows and calls.

use std::time::Instant;

use super::cost::{commands, number, profile};
use super::*;

pub fn is_on(entry: &Document, collection: &str) -> bool {
    entry.get_str("ns").is_ok_and(|name| name == format!("stage.relaybus_{collection}"))
}

pub fn many_recorders(bus: &RelayBus, count: usize, log: &Log) -> WorkerBuilder {
    let ids = series("s", count);
    ids.iter().fold(bus.worker().without_purge(), |worker, id| worker.subscribe(recorder(id, log)))
}

/// Makes each read of the victim take a while, as if the database were far away.
async fn slow_reads(stage: &Stage, millis: i32) -> FailPoint {
    stage.fail(i32::MAX, block("find", millis)).await
}

/// A subscriber whose handler is too slow to be claimed ahead. At `held9` it waits for the word `go`.
fn slow_recorder(log: &Log) -> Subscriber<Log> {
    Subscriber::new("s", log.clone()).on(async |log: Log, e: Note, _| {
        log.push(&e.label);
        tokio::time::sleep(260 * MILLI).await;
        if e.label == "held9" {
            log.has("go").await;
        }
        Ok(())
    })
}

pub async fn count_in(stage: &Stage, state: &str) -> u64 {
    stage.deliveries().count_documents(doc! { "state": state }).await.unwrap()
}

#[tokio::test]
async fn a_workers_subscribers_claim_a_few_at_a_time() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let uri = format!("{}&appName=victim&maxPoolSize=100", stage.server.uri());
    let worker = many_recorders(&RelayBus::mongo(&connect(&uri).await).await?, 60, &log);
    let worker = worker.register().await?;
    publish(&stage.bus, ["1"]).await?;
    let fault = stage.fail(i32::MAX, on_deliveries(block("update", 2500))).await;
    let started = Instant::now();
    let running = Running::start(worker);
    // Each second, those that are stuck make room for as many more.
    fault.reached(30).await;
    assert!(started.elapsed() >= SECOND, "half of all leases were on their way at once");
    stage.fail(0, block("update", 0)).await;
    log.reaches(60).await;
    assert_eq!((running.stop().await.completed, log.all().len()), (60, 60));
    Ok(())
}

#[tokio::test]
async fn claims_that_are_slow_to_load_take_fewer_bytes() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let worker = stage.victim.worker().subscribe(recorder("s", &log)).lease(8 * SECOND);
    let worker = worker.register().await?;
    publish(&stage.bus, series(&"1".repeat(250_000), 4)).await?;
    let mut fault = block("find", 1500);
    fault.insert("namespace", "stage.relaybus_events");
    stage.fail(2, fault).await;
    let entries = commands(&stage, async { Ok(worker.drain().await.map(drop)?) }).await?;
    let loads = entries.iter().filter(|entry| is_on(entry, "events"));
    let loads = Vec::from_iter(loads.map(|entry| number(entry, "nreturned")));
    assert!(loads.len() > 1 && loads[1] < loads[0], "{loads:?}");
    assert_eq!(log.all().len(), 4);
    Ok(())
}

#[tokio::test]
async fn a_deep_key_hides_no_other_and_costs_the_same_at_any_depth() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let hanging = Subscriber::new("s", log.clone()).on(async |log: Log, e: Note, _| {
        log.push(e.label);
        std::future::pending().await
    });
    let worker = stage.victim.worker().subscribe(hanging).without_purge().register().await?;
    for key in ["a", "m"] {
        publish_backlog(&stage.bus, notes(series(key, 1500))).await?;
    }
    publish(&stage.bus, ["7", "z1"]).await?;
    let (examined, _) = profile(&stage, async {
        let _running = Running::start(worker);
        log.reaches(4).await;
        Ok(())
    })
    .await?;
    assert_eq!(log.sorted(), ["7", "a1", "m1", "z1"]);
    assert!(examined < 1000, "{examined} examined");
    assert_eq!(stage.deliveries().count_documents(doc! { "lane": "parked" }).await?, 0);
    Ok(())
}

#[tokio::test]
async fn running_and_waiting_keys_hide_no_other_and_no_claim_reads_them_all() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let worker = stage.victim.worker().subscribe(recorder("s", &log)).register().await?;
    let running = (0..40).flat_map(|key| series(&format!("r{key}-"), 16));
    publish_backlog(&stage.bus, notes(running.chain(["z1".into()]))).await?;
    let id = mongodb::bson::Uuid::new();
    let never = mongodb::bson::DateTime::from_millis(1 << 42);
    let lease = doc! { "token": id, "worker": id, "since": never, "until": never, "span": 16 };
    let heads = doc! { "sequence": 1, "route": { "$regex": "^k:r" } };
    set(&stage, heads, doc! { "state": "running", "lane": null, "lease": lease }).await?;
    publish_backlog(&stage.bus, notes(spread("d", 1500)).map(|it| it.delay(DAY))).await?;

    let commands = cost::commands(&stage, async { Ok(worker.drain().await.map(drop)?) }).await?;
    let is_walk = |entry: &&Document| {
        entry
            .get_str("planSummary")
            .is_ok_and(|plan| plan.starts_with("DISTINCT_SCAN") && plan.contains("state"))
    };
    let walked = commands.iter().filter(is_walk).map(|it| number(it, "keysExamined")).max();
    assert!(matches!(walked, Some(1..750)), "one claim read {walked:?} of 1,500 waiting keys");
    assert_eq!(log.all(), ["z1"]);
    Ok(())
}

#[tokio::test]
async fn a_slow_key_keeps_its_lease_and_stores_its_progress() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let worker = stage.victim.worker().subscribe(slow_recorder(&log)).register().await?;
    publish(&stage.bus, series("held", 9)).await?;
    slow_reads(&stage, 50).await;
    let running = Running::start(worker);
    log.has("held9").await;
    eventually(true, async || count_in(&stage, "completed").await > 4).await;
    log.push("go");
    eventually(9, async || count_in(&stage, "completed").await).await;
    assert_eq!((running.stop().await.completed, log.of_key("held")), (9, series("held", 9)));
    let claims = stage.deliveries().distinct("lease.token", doc! {}).await?;
    assert!(claims.len() <= 3, "{} claims for nine events", claims.len());
    Ok(())
}

#[tokio::test]
async fn a_long_run_gives_way_to_another_key_and_to_a_pause() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let worker = stage.victim.worker().subscribe(slow_recorder(&log).concurrency(1));
    let worker = worker.register().await?;
    publish(&stage.bus, series("a", 30)).await?;
    slow_reads(&stage, 50).await;
    let _running = Running::start(worker);
    let is_in_long_run = async || {
        let long = doc! { "state": "running", "lease.span": { "$gt": 12 } };
        stage.deliveries().count_documents(long).await.unwrap() == 1
    };
    eventually(true, is_in_long_run).await;
    stage.bus.operator().pause("s").await?;
    let at_pause = log.all().len();
    eventually(0, async || count_in(&stage, "running").await).await;
    assert!(log.all().len() <= at_pause + 1, "{:?}", log.all());

    stage.bus.operator().resume("s").await?;
    eventually(true, is_in_long_run).await;
    // It is due before the rest of the other key, so it is next once the slot is free.
    publish(&stage.bus, ["b1"]).await?;
    let long_ago = doc! { "dueAt": mongodb::bson::DateTime::from_millis(0) };
    set(&stage, doc! { "route": "k:b" }, long_ago).await?;
    let at_publish = log.all().len();
    log.has("b1").await;
    assert!(log.all().len() <= at_publish + 10, "{:?}", log.all());
    Ok(())
}

#[tokio::test]
async fn a_lone_event_is_claimed_without_a_scan() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let worker = stage.victim.worker().subscribe(recorder("s", &log)).poll_interval(HOUR);
    let _running = Running::start(worker.without_purge().register().await?);
    let handle = async |label: &str| {
        publish(&stage.bus, [label]).await?;
        log.has(label).await;
        eventually(0, async || count_in(&stage, "running").await).await;
        tokio::time::sleep(300 * MILLI).await;
        Ok(())
    };
    handle("a1").await?;
    // What an earlier event set off can come late, so each kind gets several tries.
    let mut count = 1;
    for key in ["a", ""] {
        until_reached(async || {
            count += 1;
            let mut entries = commands(&stage, handle(&format!("{key}{count}"))).await?;
            entries.retain(|entry| is_on(entry, "deliveries") || is_on(entry, "events"));
            let uses = |entry: &Document, field: &str| {
                entry.get_str("planSummary").is_ok_and(|index| index.contains(field))
            };
            let has_scanned = entries.iter().any(|entry| uses(entry, "suspect: 1"));
            entries.retain(|entry| {
                let is_recovery = uses(entry, "state: 1") || uses(entry, "lane: 1");
                !is_recovery && entry.get_str("op").ok() != Some("getmore")
            });
            Ok(!has_scanned && (1..=8).contains(&entries.len()))
        })
        .await?;
    }
    Ok(())
}

/// Waits for a second in which the victim polls several times, and no subscriber does by itself.
async fn until_polls_are_shared(stage: &Stage) {
    eventually((0, true), async || {
        let second = async {
            tokio::time::sleep(SECOND).await;
            Ok(())
        };
        let mut entries = commands(stage, second).await.unwrap();
        entries.retain(|entry| is_on(entry, "deliveries"));
        let is_shared = |entry: &&Document| entry.to_string().contains("$subscriber");
        let shared = entries.iter().filter(is_shared).count();
        (entries.len() - shared, (3..30).contains(&shared))
    })
    .await;
}

#[tokio::test]
async fn a_shared_poll_finds_work_in_a_tenants_lane() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let fair = |id| recorder(id, &log).fair();
    let worker = stage.victim.worker().subscribe(fair("s")).subscribe(fair("t")).without_purge();
    let worker = worker.without_change_stream().poll_interval(100 * MILLI).register().await?;
    let running = Running::start(worker);
    until_polls_are_shared(&stage).await;
    publish_for(&stage.bus, "a", ["1"]).await?;
    log.reaches(2).await;
    assert_eq!(running.stop().await.completed, 2);
    Ok(())
}

#[tokio::test]
async fn idle_subscribers_share_their_polls_and_still_find_work() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let worker = many_recorders(&stage.victim, 20, &log).without_change_stream();
    let worker = worker.poll_interval(100 * MILLI).lease(2 * SECOND).register().await?;
    let _running = Running::start(worker);
    until_polls_are_shared(&stage).await;

    publish(&stage.bus, ["a1"]).await?;
    eventually(20, async || count_in(&stage, "completed").await).await;
    until_polls_are_shared(&stage).await;
    set(&stage, doc! {}, doc! { "open": true }).await?;
    abandon_head(&stage).await?;
    log.reaches(40).await;
    Ok(())
}

#[tokio::test]
async fn one_subscribers_backlog_hides_no_others_work_from_a_shared_poll() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let memos = |id| Subscriber::new(id, ()).on(async |(), _: Memo, _| Ok(()));
    drop(stage.bus.worker().subscribe(memos("s")).register().await?);
    let worker = stage.victim.worker().subscribe(recorder("s", &log)).subscribe(memos("t"));
    let worker = worker.without_change_stream().poll_interval(500 * MILLI).register().await?;
    let running = Running::start(worker);
    // This worker's `s` leaves its memos alone. They come first in the index, and fill a page of every poll.
    for (more, completed) in [(100, 100), (1, 101), (1, 102)] {
        publish_backlog(&stage.bus, (0..more).map(|_| Draft::from(memo("1")))).await?;
        eventually(completed, async || count_in(&stage, "completed").await).await;
        tokio::time::sleep(SECOND).await;
    }
    assert_eq!(running.stop().await.completed, 102);
    Ok(())
}

async fn commits(stage: &Stage) -> anyhow::Result<i64> {
    let status = stage.db.run_command(doc! { "serverStatus": 1 }).await?;
    Ok(number(status.get_document("transactions")?, "totalCommitted"))
}

#[tokio::test]
async fn the_rest_of_a_group_still_shares_commits_after_a_failure() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let failing = TxSubscriber::new("s", log.clone()).on(async |log: Log, e: Note, _, _| {
        log.push(&e.label);
        if e.label.ends_with("50") { Err(HandlerError::fatal("no")) } else { Ok(()) }
    });
    let worker = stage.bus.worker().subscribe(failing.concurrency(1)).register().await?;
    publish_backlog(&stage.bus, notes(series("", 1000))).await?;
    let before = commits(&stage).await?;
    let report = worker.drain().await?;
    assert_eq!((report.completed, report.dead, log.count("550")), (990, 10, 2));
    let commits = commits(&stage).await? - before;
    assert!(commits < 120, "{commits} commits");
    Ok(())
}

#[tokio::test]
async fn groups_that_write_one_document_take_turns() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let totals = stage.db.collection::<Document>("totals");
    totals.insert_one(doc! { "count": 0 }).await?;
    let adding = TxSubscriber::new("s", (totals.clone(), log.clone())).on(
        async |(totals, log), e: Note, _, tx: &mut Tx| {
            // Only some write, so that the handler is quick enough for groups on any machine.
            if !e.label.ends_with(['1', '6']) {
                return Ok(());
            }
            let add = totals.update_one(doc! {}, doc! { "$inc": { "count": 1 } });
            add.session(tx.session()).await.inspect_err(|_| log.push("conflict"))?;
            log.until(|conflicts| !conflicts.is_empty()).await;
            Ok(())
        },
    );
    let worker = stage.bus.worker().subscribe(adding.concurrency(8)).register().await?;
    publish_backlog(&stage.bus, notes(series("", 1000))).await?;
    let before = commits(&stage).await?;
    let started = Instant::now();
    assert_eq!(worker.drain().await?.completed, 1000);
    assert_eq!(totals.count_documents(doc! { "count": 200 }).await?, 1);
    let (conflicts, commits) = (log.count("conflict"), commits(&stage).await? - before);
    // From time to time the groups try again without turns.
    let most = 50 + 10 * started.elapsed().as_secs() as usize;
    assert!((1..most).contains(&conflicts), "{conflicts} conflicts, {commits} commits");
    Ok(())
}

#[cfg(feature = "mail")]
#[tokio::test]
async fn tenants_whose_mail_is_for_tomorrow_cost_a_claim_nothing() -> Test {
    use relaybus::mail::transport::MemoryTransport;
    use relaybus::mail::{Mail, Outbox};

    let stage = Stage::new().await;
    let outbox = Outbox::mongo(&stage.victims_db).sender("shop@example.com").await?;
    let mail =
        |tenant: &str| Mail::with_subject("Hi").text("Hi").to("to@example.com").tenant(tenant);
    let tomorrow = std::time::SystemTime::now() + DAY;
    // In small batches, since a busy test server needs more than a write's time limit for a full one.
    for tenants in series("t", 2000).chunks(100) {
        let later = tenants.iter().map(|tenant| mail(tenant).scheduled_at(tomorrow).build());
        outbox.send_all(later.collect::<Result<_>>()?).await?;
    }
    let due = series("t", 320).into_iter().map(|tenant| mail(&tenant).build());
    outbox.send_all(due.collect::<Result<_>>()?).await?;
    let worker = Worker::from(outbox.worker(MemoryTransport::default()));
    let started = Instant::now();
    let entries = commands(&stage, async {
        assert_eq!(worker.drain().await?.completed, 320);
        Ok(())
    })
    .await?;
    let readings = entries.iter().filter(|entry| number(entry, "keysExamined") > 1600).count();
    // A list of so many lanes is used for nearly half a second, however many claims that is.
    let most = 8 + started.elapsed().as_millis() as usize / 400;
    assert!((1..=most).contains(&readings), "{readings} readings of the lanes in over 20 claims");
    Ok(())
}
