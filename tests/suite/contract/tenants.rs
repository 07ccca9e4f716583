//! Tenants: where they come from, their turns, their slots and their pauses.

use serde::{Deserialize, Serialize};

use super::*;

#[derive(Serialize, Deserialize)]
struct Owned(String);

impl Event for Owned {
    const NAME: &str = "owned";

    fn tenant(&self) -> Option<String> {
        Some(self.0.clone())
    }
}

fn position(log: &Log, label: &str) -> usize {
    log.all().iter().position(|it| it == label).expect(label)
}

async fn obstacles(kit: &Kit, key: &str) -> Vec<(ObstacleKind, Option<String>)> {
    let found = kit.bus().operator().why("s", key).await.unwrap().obstacles.into_iter();
    found.filter(|it| it.kind != ObstacleKind::NoWorker).map(|it| (it.kind, it.detail)).collect()
}

#[tokio::test]
async fn what_a_handler_publishes_inherits_the_tenant() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let relay = TxSubscriber::new("relay", ()).on(async |(), _: Owned, _, tx: &mut Tx<Session>| {
        tx.publish(memo("inherited")).await?;
        tx.publish(memo("named")).tenant("other").await?;
        Ok(tx.set_timer("later", SECOND, memo("timer")).await?)
    });
    let plain = Subscriber::new("plain", kit.bus().clone()).on(
        async |bus: RelayBus<Session>, _: Owned, _| {
            Ok(bus.transaction(async |tx| tx.publish(memo("plain")).await.map(drop)).await?)
        },
    );
    let witness = Subscriber::new("s", log.clone()).on(async |log: Log, e: Memo, cx: Context| {
        log.push(format!("{} {}", e.label, cx.tenant().unwrap_or("none")));
        Ok(())
    });
    kit.subscribe(relay).await?;
    kit.subscribe(plain).await?;
    kit.subscribe(witness).await?;
    let first = || [Draft::from(Owned("acme".into())), memo("outside").into()];
    kit.bus().transaction(async |tx| tx.publish_all(first()).await).await?;
    kit.drain().await?;
    kit.clock().advance(SECOND);
    kit.drain().await?;
    assert_eq!(
        log.sorted(),
        ["inherited acme", "named other", "outside none", "plain acme", "timer acme"]
    );

    let ops = kit.bus().operator();
    assert_eq!(ops.events(&Events::all().tenant("acme")).await?.items.len(), 4);
    let listed = ops.list(&Deliveries::all().tenant("other")).await?.items;
    assert_eq!(Vec::from_iter(listed.iter().map(|it| it.tenant.as_deref())), [Some("other")]);
    Ok(())
}

#[tokio::test]
async fn an_id_is_not_reused_for_another_tenant_and_a_tenant_has_a_name() -> Test {
    let (_place, kit) = setup().await;
    let publish = async |tenant: &str| {
        let draft = Draft::from(note("1")).id("same").tenant(tenant);
        kit.bus().transaction(async |tx| tx.publish(draft).await).await
    };
    assert!(!publish("a").await?.duplicate && publish("a").await?.duplicate);
    assert!(matches!(publish("b").await, Err(Error::IdReused { .. })));
    assert!(matches!(publish("").await, Err(Error::Invalid { what: "tenant", .. })));
    Ok(())
}

#[tokio::test]
async fn a_quiet_tenant_passes_a_backlog_whenever_that_was_published() -> Test {
    for was_fair in [true, false] {
        let (_place, kit) = setup().await;
        let log = Log::default();
        let subscriber = || recorder("s", &log).concurrency(1);
        drop(worker(&kit, if was_fair { subscriber().fair() } else { subscriber() }).await);
        publish_backlog(kit.bus(), notes(series("", 1200)).map(|it| it.tenant("bulk"))).await?;
        let fair = worker(&kit, subscriber().fair()).await;
        kit.clock().advance(SECOND);
        publish_for(kit.bus(), "quiet", ["q1"]).await?;
        publish(kit.bus(), ["n1"]).await?;
        assert_eq!(fair.drain().await?.completed, 1202);
        assert!(position(&log, "q1") < 5 && position(&log, "n1") < 5, "{was_fair}");
    }
    Ok(())
}

#[tokio::test]
async fn a_backlog_from_before_is_sorted_so_that_its_tenants_take_turns_too() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    drop(worker(&kit, recorder("s", &log)).await);
    publish_for(kit.bus(), "bulk", series("", 500)).await?;
    kit.clock().advance(SECOND);
    publish_for(kit.bus(), "quiet", ["q1"]).await?;
    let stuck = scripted(&log, async |label, _, log| {
        if label != "q1" {
            log.has("q1").await;
        }
        Ok(())
    });
    assert_eq!(worker(&kit, stuck.fair()).await.drain().await?.completed, 501);
    Ok(())
}

#[tokio::test]
async fn more_tenants_than_a_claim_reads_each_get_a_turn_before_any_is_done() -> Test {
    const TENANTS: usize = 40;
    let (_place, kit) = setup().await;
    let log = Log::default();
    let slow = scripted(&log, async |_, _, _| {
        tokio::time::sleep(MILLI).await;
        Ok(())
    });
    let worker = worker(&kit, slow.fair().concurrency(2)).await;
    for tenant in 0..TENANTS {
        publish_for(kit.bus(), &format!("t{tenant}"), spread(&format!("t{tenant}/"), 30)).await?;
    }
    assert_eq!(worker.drain().await?.completed, 30 * TENANTS as u64);
    let all = log.all();
    let of = |tenant: usize| move |label: &String| label.starts_with(&format!("t{tenant}/"));
    let last_to_begin = (0..TENANTS).filter_map(|it| all.iter().position(of(it))).max();
    let first_to_end = (0..TENANTS).filter_map(|it| all.iter().rposition(of(it))).min();
    assert!(last_to_begin < first_to_end, "{last_to_begin:?} {first_to_end:?}");
    Ok(())
}

#[tokio::test]
async fn order_per_key_wins_over_turns_and_pauses() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    kit.subscribe(recorder("s", &log).fair()).await?;
    warm_up_by_drain(&kit).await?;
    for (tenant, label) in [("z", "a1"), ("paused", "a2"), ("b", "a3"), ("b", "b1")] {
        publish_for(kit.bus(), tenant, [label]).await?;
    }
    let ops = kit.bus().operator();
    ops.pause_tenant("s", "paused").await?;
    kit.drain().await?;
    assert_eq!((log.of_key("a"), log.count("b1")), (series("a", 1), 1));
    assert_eq!(
        obstacles(&kit, "a").await,
        [(ObstacleKind::TenantPaused, Some("the tenant \"paused\"".into()))]
    );
    ops.resume_tenant("s", "paused").await?;
    kit.drain().await?;
    assert_eq!(log.of_key("a"), series("a", 3));
    Ok(())
}

/// Lets the kit's worker measure that its handler is quick, so that it claims runs.
async fn warm_up_by_drain(kit: &Kit) -> Test {
    publish(kit.bus(), series("", 50)).await?;
    Ok(kit.drain().await.map(drop)?)
}

#[tokio::test]
async fn a_tenant_whose_handlers_hang_leaves_slots_to_the_others() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let hanging = scripted(&log, async |label, _, log| {
        if label.starts_with('h') {
            log.has("go").await;
        }
        Ok(())
    });
    let running = Running::start(worker(&kit, hanging.fair().concurrency(4)).await);
    warm_up(&kit).await?;
    publish_for(kit.bus(), "hanging", spread("h", 100)).await?;
    log.reaches(203).await;
    for label in series("q", 20) {
        publish_for(kit.bus(), "quiet", [&label]).await?;
        log.has(&label).await;
    }
    assert_eq!(log.all().iter().filter(|it| it.starts_with('h')).count(), 3);
    log.push("go");
    log.reaches(321).await;
    running.stop().await;
    Ok(())
}

#[tokio::test]
async fn a_blocked_key_hides_nothing_of_its_tenant_or_of_the_others() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let failing = scripted(&log, async |label, _, _| match label.ends_with("x1") {
        true => Err(HandlerError::fatal("no")),
        false => Ok(()),
    });
    kit.subscribe(failing.fair()).await?;
    // More keys than one page of the walk, so that only parking can clear the way.
    let blocked = |n| (0..300).map(move |key| format!("k{key}x{n}"));
    publish_for(kit.bus(), "a", (1..=3).flat_map(blocked)).await?;
    kit.clock().advance(SECOND);
    publish_for(kit.bus(), "a", ["z1"]).await?;
    for tenant in 0..20 {
        publish_for(kit.bus(), &format!("t{tenant}"), series(&format!("t{tenant}x"), 10)).await?;
        publish_for(kit.bus(), &format!("t{tenant}"), [format!("y{tenant}-1")]).await?;
    }
    let report = kit.drain().await?;
    assert_eq!((report.completed, report.dead), (21, 320));
    Ok(())
}

#[tokio::test]
async fn a_handler_pauses_its_tenant_in_every_process_at_no_cost() -> Test {
    let (place, kit) = setup().await;
    let log = Log::default();
    let throttled = || {
        scripted(&log, async |label, _, log| match label == "a1" && log.count("a1") == 1 {
            true => Err(HandlerError::pause_tenant(MINUTE)),
            false => Ok(()),
        })
    };
    kit.subscribe(throttled()).await?;
    publish_for(kit.bus(), "a", ["a1"]).await?;
    assert_eq!(kit.drain().await?.deferred, 1);

    let other = peer(&place, &kit).await;
    other.subscribe(throttled()).await?;
    publish_for(kit.bus(), "a", spread("x", 100)).await?;
    publish_for(kit.bus(), "b", ["b1"]).await?;
    let report = other.drain().await?;
    assert_eq!(
        (report.completed, report.deferred, log.all()),
        (1, 0, vec!["a1".into(), "b1".into()])
    );
    let stats = kit.bus().operator().stats("s").await?;
    let [tenant] = &stats.tenants[..] else { panic!("{stats:?}") };
    assert_eq!((&*tenant.tenant, tenant.pending, stats.due), ("a", 101, 100));
    assert_eq!(tenant.paused_until, Some(kit.clock().now() + MINUTE));

    other.clock().advance(MINUTE);
    assert_eq!(other.drain().await?.completed, 101);
    assert!(states(kit.bus()).await.iter().all(|it| *it == (DeliveryState::Completed, 1)));
    Ok(())
}

#[tokio::test]
async fn a_pause_stops_what_was_claimed_ahead_and_only_its_own_tenant() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let throttled = scripted(&log, async |_, cx, _| match cx.tenant() {
        Some("a") => Err(HandlerError::pause_tenant(MINUTE)),
        _ => Ok(()),
    });
    let running = Running::start(worker(&kit, throttled.concurrency(1)).await);
    warm_up(&kit).await?;
    publish_for(kit.bus(), "a", spread("a", 100)).await?;
    publish_for(kit.bus(), "b", spread("b", 100)).await?;
    log.reaches(301).await;
    let report = running.stop().await;
    assert_eq!((report.completed, report.deferred), (300, 1));
    Ok(())
}

#[tokio::test]
async fn a_batch_of_several_tenants_is_searched_for_the_one_to_pause() -> Test {
    let (_place, kit) = setup().await;
    let batches = Subscriber::new("s", ()).on_batch(async |(), batch: Vec<(Note, Context)>| {
        match batch.iter().any(|(_, cx)| cx.tenant() == Some("b")) {
            true => Err(HandlerError::pause_tenant(MINUTE)),
            false => Ok(()),
        }
    });
    kit.subscribe(batches).await?;
    for tenant in ["a", "b", "c"] {
        publish_for(kit.bus(), tenant, spread(tenant, 5)).await?;
    }
    assert_eq!(kit.drain().await?.completed, 10);
    let tenants = kit.bus().operator().stats("s").await?.tenants;
    assert_eq!(Vec::from_iter(tenants.iter().map(|it| (&*it.tenant, it.paused))), [("b", true)]);
    Ok(())
}

#[tokio::test]
async fn an_operator_sees_pauses_and_repairs_by_tenant() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let worker = worker(&kit, recorder("s", &log).on(async |_, _: Memo, _| Ok(()))).await;
    for (tenant, count) in [("a", 2), ("b", 5), ("c", 3)] {
        publish_for(kit.bus(), tenant, series(tenant, count)).await?;
    }
    let ops = kit.bus().operator();
    ops.pause_tenant("s", "a").await?;
    ops.pause_tenant("s", "idle").await?;
    let tenants = ops.stats("s").await?.tenants;
    let seen = tenants.iter().map(|it| (&*it.tenant, it.pending, it.paused));
    assert_eq!(
        Vec::from_iter(seen),
        [("b", 5, false), ("c", 3, false), ("a", 2, true), ("idle", 0, true)]
    );
    assert_eq!(ops.cancel(&Deliveries::of("s").tenant("c")).await?.changed, 3);
    assert_eq!(worker.drain().await?.completed, 5);

    // What a removed type has in a tenant's lane is cancelled too.
    kit.bus().transaction(async |tx| tx.publish(memo("m1")).tenant("a").await).await?;
    assert_eq!(ops.stats("s").await?.unknown_types, ["memo", "note"]);
    assert_eq!(ops.remove_event_type("s", Memo::NAME).await?.changed, 1);

    kit.clock().advance(30 * DAY);
    ops.purge(Retention::default()).await?;
    assert_eq!(worker.drain().await?.completed, 0);
    ops.resume("s").await?;
    assert_eq!(worker.drain().await?.completed, 2);
    assert!(matches!(ops.pause_tenant("nobody", "a").await, Err(Error::UnknownSubscriber { .. })));
    Ok(())
}

#[test]
fn idle_subscribers_find_work_in_a_tenants_lane_by_polling() -> Test {
    rig::runtime().block_on(async {
        let (place, kit) = setup().await;
        let log = Log::default();
        let both = kit
            .bus()
            .worker()
            .subscribe(recorder("s", &log).fair())
            .subscribe(recorder("t", &log).fair());
        let running = Running::start(
            both.without_change_stream().poll_interval(20 * MILLI).register().await?,
        );
        let other = peer(&place, &kit).await;
        for n in 1..=3 {
            tokio::time::sleep(100 * MILLI).await;
            publish_for(other.bus(), "a", [n.to_string()]).await?;
            log.reaches(2 * n).await;
        }
        running.stop().await;
        Ok(())
    })
}

#[tokio::test]
async fn more_paused_tenants_than_a_query_can_name_keep_no_worker_busy() -> Test {
    let (_place, kit) = setup().await;
    let throttled =
        Subscriber::new("s", ()).on(async |(), _: Note, cx: Context| match cx.tenant() {
            Some("z") => Ok(()),
            _ => Err(HandlerError::pause_tenant(HOUR)),
        });
    kit.subscribe(throttled.fair()).await?;
    // The last few are deep, and they are the ones that a query cannot leave out.
    let notes = |tenant| series(&format!("k{tenant}-"), if tenant < 290 { 1 } else { 150 });
    let of = |tenant| {
        notes(tenant)
            .into_iter()
            .map(move |it| Draft::from(note(it)).tenant(format!("t{tenant:03}")))
    };
    publish_backlog(kit.bus(), (0..300).flat_map(of)).await?;
    assert_eq!(tokio::time::timeout(PATIENCE, kit.drain()).await??.deferred, 300);
    publish_for(kit.bus(), "z", ["z1"]).await?;
    assert_eq!(tokio::time::timeout(PATIENCE, kit.drain()).await??.completed, 1);
    Ok(())
}
