//! Handlers and helpers that misuse a transaction harm nobody else.

use super::*;

#[derive(Clone, Copy, Debug)]
enum Misuse {
    Commit,
    CommitAndStartAnew,
    AbortAndStartAnew,
    /// The same, with options of its own.
    AbortAndStartCarefully,
}

/// Each of the keys `a` to `c` has 10 events. The handler of `b5` misuses its session, and ignores
/// every error in doing so.
async fn run_beside(misuse: Misuse) -> Test {
    until_reached(async || stage(misuse).await).await
}

/// Says whether the culprit was in a group.
async fn stage(misuse: Misuse) -> anyhow::Result<bool> {
    let (place, kit) = setup().await;
    let log = Log::default();
    let subscriber = TxSubscriber::new("s", (place.clone(), log.clone())).on(
        async move |(place, log): (Place, Log), e: Note, _, tx| {
            log.push(&e.label);
            let session = tx.session();
            // The warm-up writes nothing, so that groups are large however slow the server is.
            if key_of(&e.label).is_some() {
                place.write(session, &e.label).await?;
            }
            if e.label == "b5" {
                match misuse {
                    Misuse::Commit | Misuse::CommitAndStartAnew => drop(rig::commit(session).await),
                    _ => rig::abort(session).await,
                }
                match misuse {
                    Misuse::Commit => {}
                    _ => {
                        rig::try_begin(session, matches!(misuse, Misuse::AbortAndStartCarefully))
                            .await
                    }
                }
            }
            Ok(())
        },
    );
    let running = Running::start(worker(&kit, subscriber.concurrency(1)).await);
    warm_up(&kit).await?;
    publish(kit.bus(), ["a", "b", "c"].map(|key| series(key, 10)).concat()).await?;
    let ops = kit.bus().operator();
    let is_through = async || {
        let stats = ops.stats("s").await.unwrap();
        let culprit = &ops.why("s", "b").await.unwrap().head;
        let is_charged = culprit.as_ref().is_some_and(|it| it.attempts == 1);
        stats.completed == 230 || is_charged && stats.completed == 224
    };
    eventually(true, is_through).await;
    running.stop().await;

    for key in ["a", "c"] {
        assert_eq!(written_of_key(&place, key).await, series(key, 10), "{misuse:?}");
    }
    // By itself, the culprit's commit harms nobody, and goes through if no lease moves on with it.
    match ops.why("s", "b").await?.head {
        None => assert_eq!(written_of_key(&place, "b").await, series("b", 10), "{misuse:?}"),
        Some(culprit) => {
            assert_eq!(written_of_key(&place, "b").await, series("b", 4), "{misuse:?}");
            assert_eq!(culprit.sequence, Some(5));
            assert_eq!(culprit.failures[0].code, "transaction_ended", "{misuse:?}");
        }
    }
    Ok(log.count("b5") > 1)
}

#[tokio::test]
async fn a_handler_that_commits_completes_no_other_delivery() -> Test {
    run_beside(Misuse::Commit).await?;
    run_beside(Misuse::CommitAndStartAnew).await
}

#[tokio::test]
async fn a_handler_that_starts_anew_doubles_no_other_delivery() -> Test {
    run_beside(Misuse::AbortAndStartAnew).await?;
    run_beside(Misuse::AbortAndStartCarefully).await
}

#[tokio::test]
async fn a_transaction_inside_another_is_refused_with_the_remedy() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let credit = async |bus: RelayBus<Session>, label: String| {
        bus.transaction(async |tx| tx.publish(memo(label)).await.map(drop)).await
    };
    let nesting = TxSubscriber::new("s", kit.bus().clone())
        .on(async move |bus, e: Note, _, _| Ok(credit(bus, e.label).await?));
    let plain = Subscriber::new("plain", kit.bus().clone())
        .on(async move |bus, _: Note, _| Ok(credit(bus, "plain".into()).await?));
    kit.subscribe(nesting).await?;
    kit.subscribe(plain).await?;
    kit.subscribe(recorder("other", &log)).await?;
    publish(kit.bus(), ["a1"]).await?;
    kit.drain().await?;
    let failure = deliveries(kit.bus()).await[0].failures[0].message.clone();
    assert!(failure.contains("pass `tx` on"), "{failure}");

    let nested =
        kit.bus().transaction(async |_| credit(kit.bus().clone(), "b1".into()).await).await;
    assert!(matches!(nested, Err(Error::NestedTransaction)), "{nested:?}");
    assert_eq!(kit.published::<Memo>().await, [memo("plain")]);

    let bus = kit.bus().clone();
    let forward = async move |_: &mut relaybus::Tx<Session>| {
        bus.transaction(async |tx| tx.publish(memo("forwarded")).await).independent().await
    };
    kit.bus().transaction(forward).await?;
    assert_eq!(kit.published::<Memo>().await.len(), 2);
    Ok(())
}

#[tokio::test]
async fn one_helper_takes_either_kind_of_transaction() -> Test {
    async fn credit(tx: &mut impl Publisher<Session>, place: &Place, label: &str) -> Result<()> {
        place.write(tx.session(), label).await?;
        tx.publish(memo(label)).id(label).delay(HOUR).await?;
        tx.publish_all([memo(label)]).await?;
        tx.cancel(label).await.map(drop)
    }

    let (place, kit) = setup().await;
    let handler = TxSubscriber::new("s", place.clone())
        .on(async |place: Place, e: Note, _, tx| Ok(credit(tx, &place, &e.label).await?));
    kit.subscribe(handler).await?;
    publish(kit.bus(), ["a1"]).await?;
    kit.drain().await?;
    kit.bus().transaction(async |tx| credit(tx, &place, "a2").await).await?;
    let mut session = place.session().await;
    rig::begin(&mut session).await;
    credit(&mut kit.bus().join(&mut session), &place, "a3").await?;
    rig::commit(&mut session).await?;
    assert_eq!(place.written().await, series("a", 3));
    assert_eq!(
        kit.published::<Memo>().await,
        series("a", 3).into_iter().map(memo).collect::<Vec<_>>()
    );
    Ok(())
}
