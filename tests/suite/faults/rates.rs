//! Races over rate limits, and what tenants and limits cost.

use super::cost::{commands, number};
use super::*;

#[tokio::test]
async fn two_claims_that_read_the_same_record_book_one_start() -> Test {
    let race = async |is_for_tenants| {
        let stage = Stage::new().await;
        let log = Log::default();
        let limited = || match is_for_tenants {
            true => recorder("s", &log).tenant_rate_limit(1, HOUR),
            false => recorder("s", &log).rate_limit(1, HOUR),
        };
        // Each takes another type, so that only the booking stands between them.
        let memos = Subscriber::new("s", log.clone()).on(async |log: Log, e: Memo, _| {
            log.push(e.label);
            Ok(())
        });
        // On a clock that stands still, a drain does not wait for the limit.
        let clock = testing::ManualClock::new();
        let bus_on = |db| RelayBus::new(MongoEventStore::new(db).clock(clock.clone()));
        let (bus, victim) = (bus_on(&stage.db).await?, bus_on(&stage.victims_db).await?);
        let rival = bus.worker().subscribe(memos).register().await?;
        let victim = victim.worker().subscribe(limited()).without_purge().register().await?;
        publish_for(&bus, "a", ["a1"]).await?;
        publish_for(&bus, "b", ["b1"]).await?;
        bus.transaction(async |tx| tx.publish(memo("m1")).tenant("a").await).await?;

        let mut fault = block("update", 1500);
        fault.insert("namespace", "stage.relaybus_limits");
        let fault = stage.fail(1, fault).await;
        let overtake = async {
            fault.reached(1).await;
            rival.drain().await
        };
        tokio::try_join!(victim.drain(), overtake)?;
        assert_eq!(log.all().len(), 1 + usize::from(is_for_tenants), "{:?}", log.all());
        Ok(log.sorted() == if is_for_tenants { &["b1", "m1"][..] } else { &["m1"] })
    };
    for is_for_tenants in [false, true] {
        until_reached(async || race(is_for_tenants).await).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_tenant_at_its_limit_costs_no_writes_and_no_reads_of_its_backlog() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let limited = recorder("s", &log).fair().tenant_rate_limit(1, HOUR);
    let worker = stage.victim.worker().subscribe(limited).poll_interval(50 * MILLI).without_purge();
    let running = Running::start(worker.register().await?);
    let backlog = notes(spread("a", 500).into_iter().chain(series("hot", 500)));
    publish_backlog(&stage.bus, backlog.map(|it| it.tenant("bulk"))).await?;
    eventually(1, async || stage.bus.operator().stats("s").await.unwrap().completed).await;
    tokio::time::sleep(300 * MILLI).await;
    let entries = commands(&stage, async {
        publish_for(&stage.bus, "bulk", spread("b", 10)).await?;
        tokio::time::sleep(SECOND).await;
        Ok(())
    });
    let mut entries = entries.await?;
    running.stop().await;
    let is_about_work = |ns: &str| ns.ends_with("deliveries") || ns.ends_with("limits");
    entries.retain(|it| {
        it.get_str("ns").is_ok_and(is_about_work) && it.get_str("op").ok() != Some("getmore")
    });
    assert!(entries.len() > 10 && entries.iter().all(|it| it.get_str("op").ok() != Some("update")));
    assert!(entries.iter().all(|it| number(it, "keysExamined") < 50), "{entries:#?}");
    Ok(())
}

#[tokio::test]
async fn a_claim_costs_the_same_with_ten_tenants_and_with_thousands() -> Test {
    let stage = Stage::new().await;
    let mut costs = Vec::new();
    for tenants in [10, 2000] {
        let log = Log::default();
        let id = format!("s{tenants}");
        let worker = stage.victim.worker().subscribe(recorder(&id, &log).fair()).register().await?;
        let draft = |n: u32| Draft::from(note(n.to_string())).tenant(format!("t{}", n % tenants));
        publish_backlog(&stage.bus, (0..2000).map(draft)).await?;
        let entries = commands(&stage, async { Ok(worker.drain().await.map(drop)?) }).await?;
        assert_eq!(log.all().len(), 2000);
        let is_of_lanes =
            |it: &&Document| it.get_str("planSummary").is_ok_and(|plan| plan.contains("tenant"));
        let scans = Vec::from_iter(entries.iter().filter(is_of_lanes));
        assert!(scans.iter().all(|it| !it.contains_key("hasSortStage")));
        costs.push((scans.len(), scans.iter().map(|it| number(it, "keysExamined")).sum::<i64>()));
        stage.bus.operator().remove(&id).await?;
    }
    assert!(
        costs.iter().all(|(scans, keys)| (1..300).contains(scans) && *keys < 8000),
        "{costs:?}"
    );
    Ok(())
}

#[tokio::test]
async fn a_subscription_that_has_forgotten_its_tenants_lanes_serves_them_again() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    drop(stage.bus.worker().subscribe(recorder("s", &log).fair()).register().await?);
    publish_for(&stage.bus, "a", ["a1"]).await?;
    let forget = doc! { "$unset": { "subscribers.s.byTenant": "" } };
    let subscriptions = stage.db.collection::<Document>("relaybus_subscriptions");
    assert_eq!(
        subscriptions.update_one(doc! { "_id": "subscriptions" }, forget).await?.modified_count,
        1
    );
    let worker = stage.bus.worker().subscribe(recorder("s", &log)).register().await?;
    assert_eq!(worker.drain().await?.completed, 1);
    Ok(())
}
