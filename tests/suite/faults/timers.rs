//! Races and faults around the firing of timers.

use std::time::Duration;

use super::cost::profile;
use super::*;

async fn set_timers(bus: &RelayBus, delay: Duration, labels: &[String]) -> Test {
    let set_all = bus.transaction(async |tx| {
        for label in labels {
            tx.set_timer("t", delay, note(label)).await?;
        }
        Ok(())
    });
    set_all.await
}

fn on(collection: &str, mut fault: Document) -> Document {
    fault.insert("namespace", format!("stage.relaybus_{collection}"));
    fault
}

#[tokio::test]
async fn a_payment_or_a_cancellation_during_the_firing_wins() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let saga = TxSubscriber::new("s", log.clone()).on(async |log: Log, e: Note, _, tx: &mut Tx| {
        log.push(&e.label);
        match e.label.as_str() {
            "a1" => tx.set_timer("t", Duration::ZERO, memo("a9")).await?,
            _ => drop(tx.cancel_timer("t", "a").await?),
        }
        Ok(())
    });
    let worker = stage.victim.worker().subscribe(saga).poll_interval(50 * MILLI).register().await?;
    // The firing has found the key free, and is about to delete the timer.
    let fault = stage.fail(1, on("timers", block("delete", 1500))).await;
    publish(&stage.bus, ["a1"]).await?;
    let running = Running::start(worker);
    fault.reached(1).await;
    stage.bus.operator().pause("s").await?;
    publish(&stage.bus, ["a2"]).await?;
    let lease = stage.db.collection::<Document>("relaybus_subscriptions");
    eventually(0, async || lease.count_documents(doc! { "leases.routes": "k:a" }).await.unwrap())
        .await;
    stage.bus.operator().resume("s").await?;
    log.has("a2").await;

    let fault = stage.fail(1, on("timers", block("delete", 1000))).await;
    eventually(0, async || stage.bus.operator().timers(None).await.unwrap().items.len()).await;
    stage.bus.transaction(async |tx| tx.set_timer("t", Duration::ZERO, memo("b9")).await).await?;
    fault.reached(1).await;
    assert_eq!(stage.bus.operator().cancel_timer("t", "b").await?, CancelOutcome::Cancelled);
    running.stop().await;
    assert!(stage.bus.operator().events(&Events::all().event_type("memo")).await?.items.is_empty());
    Ok(())
}

#[tokio::test]
async fn a_locked_key_or_a_mangled_timer_holds_up_no_other() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let (worker, _) = watched_recorder(&stage.bus, &log).await?;
    let labels = ["a9", "b9", "c9", "d9", "e9"].map(String::from);
    set_timers(&stage.bus, Duration::ZERO, &labels).await?;
    let timers = stage.db.collection::<Document>("relaybus_timers");
    timers.update_one(doc! { "key": "b" }, doc! { "$set": { "bytes": "many" } }).await?;
    timers.update_one(doc! { "key": "d" }, doc! { "$set": { "event": 7 } }).await?;
    let mut session = stage.open_transaction().await?;
    stage.bus.join(&mut session).publish(note("c1")).await?;
    worker.drain().await?;
    assert_eq!(log.sorted(), ["a9", "e9"]);
    session.commit_transaction().await?;
    worker.drain().await?;
    assert_eq!(log.of_key("c"), ["c1", "c9"]);
    Ok(())
}

#[tokio::test]
async fn a_worker_that_dies_while_firing_holds_only_its_keys_and_for_one_lease() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let (survivor, _) = watched_recorder(&stage.bus, &log).await?;
    set_timers(&stage.bus, Duration::ZERO, &["a1".into()]).await?;
    let fault = stage.fail(1, block("commitTransaction", 60_000)).await;
    let _frozen = Running::start(stage.victim.worker().without_purge().register().await?);
    fault.reached(1).await;
    // Until the test ends the lease, it cannot run out however slow the machine is.
    let leases = stage.db.collection::<Document>("relaybus_subscriptions");
    let end_lease_at = |millis| {
        let until =
            doc! { "$set": { "leases.$.until": mongodb::bson::DateTime::from_millis(millis) } };
        leases.update_one(doc! { "leases.routes": "k:a" }, until)
    };
    assert_eq!(end_lease_at(i64::MAX / 2).await?.modified_count, 1);
    set_timers(&stage.bus, Duration::ZERO, &["b1".into()]).await?;
    stage.db.collection("relaybus_intake").insert_one(arrival("c1")).await?;
    let _running = Running::start(survivor);
    log.reaches(2).await;
    assert_eq!(log.sorted(), ["b1", "c1"]);

    end_lease_at(0).await?;
    let next = stage.bus.transaction(async |tx| tx.publish(note("a2")).await);
    next.deadline(20 * SECOND).await?;
    log.reaches(4).await;
    assert_eq!(log.sorted(), ["a1", "a2", "b1", "c1"]);
    Ok(())
}

#[tokio::test]
async fn a_worker_that_dies_in_a_tick_keeps_none_from_starting_with_new_terms() -> Test {
    let stage = Stage::new().await;
    let declaring = |bus: &RelayBus, interval| {
        let schedule = Schedule::every("tick", interval, note("1"));
        bus.worker().schedule(schedule).lease(SECOND).without_purge().register()
    };
    let doomed = declaring(&stage.victim, SECOND).await?;
    let fault = stage.fail(1, block("commitTransaction", 60_000)).await;
    let _frozen = Running::start(doomed);
    fault.reached(1).await;
    drop(declaring(&stage.bus, HOUR).await?);
    let schedules = stage.db.collection::<Document>("relaybus_schedules");
    assert_eq!(schedules.count_documents(doc! { "recurrence.everyMillis": 3_600_000 }).await?, 1);
    Ok(())
}

#[tokio::test]
async fn waiting_timers_cost_neither_a_claim_nor_a_firing_anything() -> Test {
    let stage = Stage::new().await;
    let (worker, _) = watched_recorder(&stage.victim, &Log::default()).await?;
    let probe = async || {
        set_timers(&stage.bus, Duration::ZERO, &["a1".into()]).await?;
        profile(&stage, async { Ok(worker.drain().await.map(drop)?) }).await
    };
    let (bare, _) = probe().await?;
    set_timers(&stage.bus, DAY, &Vec::from_iter((0..500).map(|n| format!("k{n}-")))).await?;
    let (beside, _) = probe().await?;
    assert!(beside < bare + 50, "{bare} examined alone, and {beside} beside 500 timers");
    Ok(())
}
