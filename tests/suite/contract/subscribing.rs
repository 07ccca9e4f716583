//! Promise 2, and deploys that change a subscriber.

use serde::{Deserialize, Serialize};

use super::*;

#[tokio::test]
async fn a_publisher_that_knows_no_subscriber_misses_none() -> Test {
    let (place, kit) = setup().await;
    let log = Log::default();
    let publisher = peer(&place, &kit).await;
    // This leaves the publisher with as fresh a copy of the subscriptions as it can have.
    publish(publisher.bus(), ["a1"]).await?;
    kit.subscribe(recorder("s", &log)).await?;
    publish(publisher.bus(), ["a2"]).await?;
    kit.drain().await?;
    assert_eq!(log.all(), ["a2"]);
    assert_eq!(kit.published::<Note>().await.len(), 2);
    Ok(())
}

#[tokio::test]
async fn a_type_that_a_deploy_dropped_holds_its_key_until_an_operator_removes_it() -> Test {
    let (place, kit) = setup().await;
    let log = Log::default();
    let ops = kit.bus().operator();
    drop(worker(&kit, recorder("s", &log).on(async |_, _: Memo, _| Ok(()))).await);
    let running = Running::start(worker(&kit, recorder("s", &log)).await);
    let batch =
        || [Draft::from(note("k1")), memo("k2").into(), note("k3").into(), note("other1").into()];
    kit.bus().transaction(async |tx| tx.publish_all(batch()).await).await?;

    let waiting =
        async || ops.stats("s").await.map(|s| (s.completed, s.pending, s.unknown_types)).unwrap();
    eventually((2, 2, vec!["memo".to_owned()]), waiting).await;
    assert_eq!(ops.stats("s").await?.event_types, ["memo", "note"]);
    assert_eq!(states(kit.bus()).await[1..3], [(DeliveryState::Pending, 0); 2]);

    // A transaction that is open during the removal commits a straggler after it.
    let mut session = place.session().await;
    rig::begin(&mut session).await;
    kit.bus()
        .join(&mut session)
        .publish_all([Draft::from(memo("late1")), note("late2").into()])
        .await?;
    assert_eq!(ops.remove_event_type("s", "memo").await?.changed, 1);
    log.has("k3").await;
    rig::commit(&mut session).await?;
    log.has("late2").await;

    kit.bus().transaction(async |tx| tx.publish(memo("k4")).await).await?;
    running.stop().await;
    let stats = ops.stats("s").await?;
    assert_eq!(
        (stats.cancelled, stats.pending, stats.event_types),
        (2, 0, vec!["note".to_owned()])
    );
    Ok(())
}

#[tokio::test]
async fn a_renamed_event_strands_nothing_in_either_order_of_deploys() -> Test {
    #[derive(Serialize, Deserialize)]
    struct Renamed {
        label: String,
    }

    impl Event for Renamed {
        const NAME: &str = "renamed";
        const FORMER_NAMES: &[&str] = &["note"];
    }

    let (_place, kit) = setup().await;
    let log = Log::default();
    drop(worker(&kit, recorder("s", &log)).await);
    publish(kit.bus(), ["1"]).await?;
    kit.bus().transaction(async |tx| tx.publish(Renamed { label: "2".into() }).await).await?;
    kit.subscribe(Subscriber::new("s", log.clone()).on(
        async |log: Log, e: Renamed, cx: Context| {
            log.push(format!("{} {}", e.label, cx.event_type()));
            Ok(())
        },
    ))
    .await?;
    kit.drain().await?;
    assert_eq!(log.sorted(), ["1 note", "2 renamed"]);
    Ok(())
}

#[tokio::test]
async fn bad_settings_are_named_before_anything_is_stored() -> Test {
    let (place, kit) = setup().await;
    let log = Log::default();
    let with = |subscriber: Subscriber<Log>| kit.bus().worker().subscribe(subscriber);
    let good = || recorder("s", &log);
    for (cause, builder) in [
        ("subscriber id", with(recorder("a/b", &log))),
        ("subscribed twice", with(good()).subscribe(good())),
        ("number of event types", with(Subscriber::new("s", log.clone()))),
        ("two handlers", with(good().on(async |_, _: Note, _| Ok(())))),
        ("concurrency", with(good().concurrency(0))),
        ("retry attempts", with(good().retry(Retry::default().attempts(0)))),
        ("lease", with(good()).lease(MILLI)),
        ("poll interval", with(good()).poll_interval(MILLI)),
        ("retention of dead letters", with(good()).retention(Retention::new(DAY, HOUR))),
        (
            "raise the lease",
            kit.bus().worker().subscribe(scripted_tx(&place, &log, succeed).timeout(HOUR)),
        ),
    ] {
        let error = builder.register().await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(kit.bus().operator().subscribers().await?, [""; 0]);
    Ok(())
}
