//! What live traffic costs in commands, and that the calls which subscribers share let none hold up another.

use super::cost::{commands, number};
use super::load::{count_in, is_on, many_recorders};
use super::*;
use crate::records::{pending, queue};

/// Starts a worker that only its change stream can wake, and waits until that is open.
async fn listening(stage: &Stage, worker: WorkerBuilder) -> anyhow::Result<Running> {
    let workers = stage.db.collection::<Document>("relaybus_workers");
    let streams = async || workers.count_documents(doc! { "stream": { "$type": "string" } }).await;
    let before = streams().await?;
    let running = Running::start(worker.poll_interval(HOUR).register().await?);
    eventually(before + 1, async || streams().await.unwrap()).await;
    Ok(running)
}

/// The victim's commands for one event, which so many subscribers get.
async fn cost_of(stage: &Stage, label: &str, subscribers: u64) -> anyhow::Result<Vec<Document>> {
    let completed = count_in(stage, "completed").await;
    let handle = async {
        publish(&stage.bus, [label]).await?;
        eventually(completed + subscribers, async || count_in(stage, "completed").await).await;
        tokio::time::sleep(100 * MILLI).await;
        Ok(())
    };
    let mut entries = commands(stage, handle).await?;
    entries.retain(|entry| is_on(entry, "deliveries") || is_on(entry, "events"));
    entries.retain(|entry| entry.get_str("op").ok() != Some("getmore"));
    Ok(entries)
}

#[tokio::test]
async fn ten_subscribers_take_an_event_with_the_commands_of_one() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let running = listening(&stage, many_recorders(&stage.victim, 10, &log)).await?;
    // Recovery and the stream's opening can fall beside an event, so each kind gets several tries.
    let mut key = String::new();
    until_reached(async || {
        key.push('k');
        let first = cost_of(&stage, &format!("{key}1"), 10).await?;
        let second = cost_of(&stage, &format!("{key}2"), 10).await?;
        // A lease, a load, a completion and a look at the key. A later event also takes a survey and a check.
        let reads = second.iter().filter(|it| it.get_str("op").ok() == Some("query")).count();
        Ok((first.len(), reads) == (4, 4))
    })
    .await?;
    assert_eq!(running.stop().await.completed, 20 * key.len() as u64);
    assert_eq!(log.all().len(), 20 * key.len());
    Ok(())
}

#[tokio::test]
async fn a_transactional_subscriber_takes_an_event_with_one_write_before_its_transaction() -> Test {
    let stage = Stage::new().await;
    let subscriber = TxSubscriber::new("s", ()).on(async |(), _: Note, _, _| Ok(()));
    let running = listening(&stage, stage.victim.worker().subscribe(subscriber)).await?;
    for label in ["a1", "a2", "1"] {
        let entries = cost_of(&stage, label, 1).await?;
        // The lease and the completion.
        assert_eq!(entries.iter().filter(|it| it.contains_key("nMatched")).count(), 2);
    }
    assert_eq!(running.stop().await.completed, 3);
    Ok(())
}

#[tokio::test]
async fn a_lone_record_is_followed_by_one_scan_that_finds_nothing() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let chores = stage.db.collection("chores");
    let handler = async |log: Log, _, _| {
        log.push("done");
        Ok(())
    };
    let worker = queue(&stage.victims_db.collection("chores")).worker(log.clone(), handler);
    chores.insert_one(pending("0")).await?;
    let running = Running::start(worker.poll_interval(HOUR).concurrency(2));
    log.reaches(1).await;
    // On a busy machine the record may outlast the wait for the next claim, so this takes several tries.
    until_reached(async || {
        let count = log.all().len();
        let handle = async {
            chores.insert_one(pending(&count.to_string())).await?;
            log.reaches(count + 1).await;
            tokio::time::sleep(200 * MILLI).await;
            Ok(())
        };
        let entries = commands(&stage, handle).await?;
        let is_scan =
            |it: &&Document| it.get_document("command").is_ok_and(|it| it.contains_key("sort"));
        let found =
            Vec::from_iter(entries.iter().filter(is_scan).map(|it| number(it, "nreturned")));
        Ok(found == [1, 0])
    })
    .await?;
    running.stop().await;
    Ok(())
}

#[tokio::test]
async fn replicas_share_out_new_events_and_take_over_those_of_a_dead_one() -> Test {
    let stage = Stage::new().await;
    let (logs, mut replicas) = ([Log::default(), Log::default()], Vec::new());
    for log in &logs {
        let bus = RelayBus::mongo(&stage.victims_db).await?;
        replicas.push(listening(&stage, many_recorders(&bus, 1, log).lease(HOUR)).await?);
    }
    let handled = || logs.iter().map(|log| log.all().len()).sum::<usize>();
    let mut count = 0;
    // They learn of each other within two seconds.
    until_reached(async || {
        tokio::time::sleep(SECOND).await;
        let before = logs.each_ref().map(|log| log.all().len());
        let handle = async {
            for _ in 0..8 {
                count += 1;
                publish(&stage.bus, [count.to_string()]).await?;
                eventually(count, async || handled()).await;
            }
            Ok(())
        };
        let entries = commands(&stage, handle).await?;
        let is_write = |it: &&Document| is_on(it, "deliveries") && it.contains_key("nMatched");
        let in_vain = entries.iter().filter(is_write).any(|it| number(it, "nMatched") == 0);
        Ok(!in_vain && logs.iter().zip(before).all(|(log, before)| log.all().len() > before))
    })
    .await?;

    eventually(count as u64, async || count_in(&stage, "completed").await).await;
    replicas.remove(0).crash().await;
    publish(&stage.bus, (1..=40).map(|n| (count + n).to_string())).await?;
    eventually(count + 40, async || handled()).await;
    // The survivor still counts on its peer, whose heartbeat lasts an hour. These keys lie in
    // different partitions.
    for (n, label) in [(41, "f1"), (42, "a1")] {
        let delayed = Draft::from(note(label)).delay(2 * SECOND);
        stage.bus.transaction(async |tx| tx.publish(delayed.clone()).await).await?;
        eventually(count + n, async || handled()).await;
    }
    Ok(())
}

#[tokio::test]
async fn a_locked_row_of_one_subscriber_holds_up_no_other() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let running = listening(&stage, many_recorders(&stage.victim, 3, &log)).await?;
    until_reached(async || Ok(cost_of(&stage, "1", 3).await?.len() == 3)).await?;
    let before = log.all().len();

    // The shared lease is late, and meanwhile a transaction writes one of its rows.
    let fault = stage.fail(1, on_deliveries(block("update", 200))).await;
    publish(&stage.bus, ["a1"]).await?;
    let mut lock = locking(&stage, doc! { "subscriber": "s2", "state": "pending" }).await?;
    fault.reached(1).await;
    log.reaches(before + 2).await;
    eventually(before as u64 + 2, async || count_in(&stage, "completed").await).await;
    lock.abort_transaction().await?;
    log.reaches(before + 3).await;
    running.stop().await;
    assert_eq!(log.count("a1"), 3);
    Ok(())
}

#[tokio::test]
async fn a_slow_load_holds_up_no_other_subscriber() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let memos = Subscriber::new("memos", log.clone()).on(async |log: Log, _: Memo, _| {
        log.push("memo");
        Ok(())
    });
    let worker = many_recorders(&stage.victim, 2, &log).subscribe(memos);
    let running = listening(&stage, worker).await?;
    until_reached(async || Ok(cost_of(&stage, "1", 2).await?.len() == 3)).await?;
    let before = log.all().len();

    // The shared load hangs, and so does the first that a subscriber then makes by itself.
    let mut hang = block("find", 12_000);
    hang.insert("namespace", "stage.relaybus_events");
    let fault = stage.fail(2, hang).await;
    let both = || vec![Draft::from(note("a1")), Draft::from(memo("b1"))];
    stage.bus.transaction(async |tx| tx.publish_all(both()).await).await?;
    fault.reached(2).await;
    eventually(before as u64 + 2, async || count_in(&stage, "completed").await).await;
    assert_eq!(count_in(&stage, "running").await, 1, "the third subscriber still loads");
    running.crash().await;
    Ok(())
}

#[tokio::test]
async fn a_first_event_that_was_requeued_under_its_claim_waits_for_the_running_one() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let running = listening(&stage, stage.victim.worker().subscribe(recorder("s", &log))).await?;
    let ops = stage.bus.operator();

    // The claim knows a1 as fresh, and its lease is on the way.
    let fault = stage.fail(1, on_deliveries(block("update", 2500))).await;
    publish(&stage.bus, ["a1"]).await?;
    fault.reached(1).await;
    assert_eq!(ops.bury(&Deliveries::all()).await?.changed, 1);
    publish(&stage.bus, ["a2"]).await?;
    let (id, later) = (mongodb::bson::Uuid::new(), mongodb::bson::DateTime::MAX);
    let lease = doc! { "token": id, "worker": id, "since": later, "until": later, "span": 1 };
    let leased = doc! { "state": "running", "lane": null, "lease": lease };
    set(&stage, doc! { "sequence": 2 }, leased).await?;
    // Due since before the claim began, as on a host whose clock is slow.
    assert_eq!(ops.requeue(&Deliveries::all()).await?.changed, 1);
    set(&stage, doc! { "sequence": 1 }, doc! { "dueAt": mongodb::bson::DateTime::MIN }).await?;

    publish(&stage.bus, ["b1"]).await?;
    log.has("b1").await;
    running.stop().await;
    assert_eq!(log.all(), ["b1"]);
    Ok(())
}

#[tokio::test]
async fn a_shared_completion_whose_answer_is_lost_counts_once() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let waiting = |id| {
        Subscriber::new(id, log.clone()).on(async |log: Log, _: Note, _| {
            log.push("called");
            log.has("go").await;
            Ok(())
        })
    };
    let worker = stage.victim.worker().subscribe(waiting("s")).subscribe(waiting("t"));
    let running = listening(&stage, worker).await?;
    publish(&stage.bus, ["a1"]).await?;
    log.reaches(2).await;
    let fault = stage.fail(1, on_deliveries(slow_majority())).await;
    log.push("go");
    fault.reached(1).await;
    let report = running.stop().await;
    assert_eq!((report.completed, report.lost, log.count("called")), (2, 0, 2));
    assert_eq!(states(&stage.bus).await, [(DeliveryState::Completed, 1)]);
    Ok(())
}

#[tokio::test]
async fn work_that_comes_due_during_a_probe_does_not_wait_for_a_poll() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let probing = Subscriber::new("s", log.clone()).on(async |log: Log, e: Note, _| {
        log.push(&e.label);
        match (e.label.as_str(), log.count(&e.label)) {
            ("2", 1) => return Err(HandlerError::defer(4 * SECOND)),
            ("1", 1) => return Err(HandlerError::unavailable("it is away")),
            ("1", _) => tokio::time::sleep(5 * SECOND).await,
            _ => {}
        }
        Ok(())
    });
    let running = listening(&stage, stage.victim.worker().subscribe(probing)).await?;
    publish(&stage.bus, ["2"]).await?;
    log.has("2").await;
    publish(&stage.bus, ["1"]).await?;
    eventually(2, async || count_in(&stage, "completed").await).await;
    running.stop().await;
    Ok(())
}

#[tokio::test]
async fn hundreds_of_paused_tenants_cost_an_idle_worker_no_documents() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let pausing = Subscriber::new("s", log.clone()).fair().on(async |log: Log, e: Note, _| {
        log.push(e.label);
        Err(HandlerError::pause_tenant(HOUR))
    });
    let worker = stage.victim.worker().subscribe(pausing).poll_interval(200 * MILLI);
    let worker = worker.without_purge().register().await?;
    let of_tenants = |label: &'static str| {
        series("t", 600).into_iter().map(move |it| Draft::from(note(label)).tenant(it))
    };
    publish_backlog(&stage.bus, of_tenants("1")).await?;
    let running = Running::start(worker);
    log.reaches(600).await;
    publish_backlog(&stage.bus, of_tenants("2")).await?;
    until_reached(async || {
        let second = async {
            tokio::time::sleep(SECOND).await;
            Ok(())
        };
        let mut entries = commands(&stage, second).await?;
        entries.retain(|entry| is_on(entry, "deliveries"));
        let examined: i64 = entries.iter().map(|entry| number(entry, "docsExamined")).sum();
        Ok(!entries.is_empty() && examined < 50)
    })
    .await?;
    running.stop().await;
    assert_eq!(log.count("2"), 0);
    Ok(())
}
