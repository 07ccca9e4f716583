//! Promise 1, and the options of a publish.

use std::collections::{HashMap, HashSet};

use anyhow::bail;
use serde::{Deserialize, Serialize};

use super::*;

#[tokio::test]
async fn an_event_exists_exactly_when_its_transaction_committed() -> Test {
    let (place, kit) = setup().await;
    let log = Log::default();
    kit.subscribe(recorder("s", &log)).await?;
    for label in ["a1", "a2", "a3"] {
        let result = kit.bus().transaction(async |tx| {
            place.write(tx.session(), label).await?;
            tx.publish(note(label)).await?;
            if label == "a2" {
                bail!("out of stock");
            }
            Ok(())
        });
        assert_eq!(result.await.is_ok(), label != "a2");
    }
    assert_eq!(kit.drain().await?.completed, 2);
    assert_eq!(log.all(), ["a1", "a3"]);
    assert_eq!(place.written().await, ["a1", "a3"]);
    assert_eq!(deliveries(kit.bus()).await[1].sequence, Some(2));
    Ok(())
}

#[tokio::test]
async fn the_callers_own_transaction_decides() -> Test {
    let (place, kit) = setup().await;
    let log = Log::default();
    kit.subscribe(recorder("s", &log)).await?;
    let mut session = place.session().await;
    let refused = kit.bus().join(&mut session).publish(note("a0")).await;
    assert!(matches!(refused, Err(Error::NoTransaction)), "{refused:?}");

    rig::begin(&mut session).await;
    kit.bus().join(&mut session).publish(note("a1")).await?;
    rig::abort(&mut session).await;

    rig::begin(&mut session).await;
    let mut tx = kit.bus().join(&mut session);
    tx.publish(note("a2")).await?;
    assert_eq!(kit.drain().await?.completed, 0);
    rig::commit(&mut session).await?;

    let too_late = kit.bus().join(&mut session).publish(note("a3")).await;
    assert!(matches!(too_late, Err(Error::NoTransaction)), "{too_late:?}");
    kit.drain().await?;
    assert_eq!(log.all(), ["a2"]);
    Ok(())
}

#[tokio::test]
async fn work_that_ends_its_own_transaction_is_refused() -> Test {
    let (_place, kit) = setup().await;
    let result = kit.bus().transaction(async |tx| {
        tx.publish(note("a1")).await?;
        rig::abort(tx.session()).await;
        assert!(matches!(tx.publish(note("a2")).await, Err(Error::NoTransaction)));
        Ok::<_, Error>(())
    });
    assert!(matches!(result.await, Err(Error::NoTransaction)));
    assert_eq!(kit.published::<Note>().await, []);
    Ok(())
}

#[tokio::test]
async fn transient_errors_rerun_the_work_until_its_deadline() -> Test {
    let (place, kit) = setup().await;
    let tries = Log::default();
    let work = async |tx: &mut Tx<Session>| {
        tries.push("try");
        place.write(tx.session(), "once").await?;
        tx.publish(note("a1")).await
    };
    kit.fail_next_commits(3);
    kit.bus().transaction(work).await?;
    assert_eq!(tries.count("try"), 4);

    kit.fail_next_commits(u32::MAX);
    let result = kit.bus().transaction(work).deadline(200 * MILLI).await;
    assert!(matches!(result, Err(Error::Deadline { .. })), "{result:?}");
    assert_eq!(place.written().await, ["once"]);
    assert_eq!(kit.published::<Note>().await, [note("a1")]);
    Ok(())
}

#[tokio::test]
async fn work_that_hangs_or_is_dropped_leaves_its_key_free() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let hang = async |tx: &mut Tx<Session>| {
        tx.publish(note("a0")).await?;
        log.push("published");
        std::future::pending::<Result<()>>().await
    };
    tokio::select! {
        _ = kit.bus().transaction(hang).into_future() => unreachable!(),
        () = log.has("published") => {}
    }
    let result = kit.bus().transaction(hang).deadline(SECOND).await;
    assert!(matches!(result, Err(Error::Deadline { .. })), "{result:?}");
    // A transaction left open would hold the key for a minute, which is past this deadline.
    publish(kit.bus(), ["a1"]).await?;
    assert_eq!(kit.published::<Note>().await, [note("a1")]);
    Ok(())
}

#[tokio::test]
async fn a_batch_mixes_types_and_is_refused_whole() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let both = recorder("s", &log).on(async |log: Log, e: Memo, cx: Context| {
        log.push(format!("{}#{}", e.label, cx.sequence().unwrap()));
        Ok(())
    });
    kit.subscribe(both.concurrency(1)).await?;
    let work = kit.bus().transaction(async |tx| {
        let refused = tx.publish_all([note("a0").into(), Draft::from(note("b0")).key("")]).await;
        assert!(matches!(refused, Err(Error::Invalid { what: "key", .. })), "{refused:?}");
        let drafts =
            [note("a1").into(), note("b1").into(), memo("a2").into(), Draft::from(note("a3"))];
        tx.publish_all(drafts).await
    });
    assert_eq!(work.await?.len(), 4);
    kit.drain().await?;
    assert_eq!(
        log.all().into_iter().filter(|l| l != "b1").collect::<Vec<_>>(),
        ["a1", "a2#2", "a3"]
    );
    Ok(())
}

#[tokio::test]
async fn what_is_beyond_a_limit_is_refused_by_name() -> Test {
    let (_place, kit) = setup().await;
    let draft = || Draft::from(note("a1"));
    let long = "x".repeat(limits::ID_BYTES + 1);
    let work = kit.bus().transaction(async |tx| {
        let many_headers = (0..=limits::HEADERS).fold(draft(), |d, n| d.header(n.to_string(), ""));
        for (cause, draft) in [
            ("key", draft().key(&long)),
            ("event id", draft().id("")),
            ("correlation id", draft().correlation_id(&long)),
            ("causation id", draft().causation_id(&long)),
            ("header name", draft().header(&long, "")),
            ("bytes of headers", draft().header("h", "x".repeat(limits::HEADER_BYTES))),
            ("number of headers", many_headers),
            ("delay", draft().delay(std::time::Duration::MAX)),
            ("the limit is 262144", Draft::from(note("1".repeat(limits::PAYLOAD_BYTES)))),
        ] {
            let error = tx.publish(draft).await.unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
        let endless = tx.publish_all(std::iter::repeat(note("1"))).await;
        assert!(matches!(endless, Err(Error::Invalid { what: "batch", .. })));
        tx.publish(draft().key(&long[1..])).await
    });
    work.await?;
    assert_eq!(kit.published::<Note>().await.len(), 1);
    Ok(())
}

#[derive(Serialize, Deserialize)]
struct Basket {
    counts: HashMap<String, u32>,
    tags: HashSet<u32>,
    list: Vec<u32>,
}

impl Event for Basket {
    const NAME: &str = "basket";
}

#[tokio::test]
async fn a_chosen_id_tells_a_duplicate_from_other_content() -> Test {
    let (place, kit) = setup().await;
    let other = peer(&place, &kit).await;
    let basket = |entries: u32| Basket {
        counts: (0..entries).map(|n| (n.to_string(), n)).collect(),
        tags: (0..20).collect(),
        list: vec![1, 2],
    };
    assert_ne!(serde_json::to_string(&basket(20))?, serde_json::to_string(&basket(20))?);
    let first = kit.bus().transaction(async |tx| tx.publish(basket(20)).id("b").await).await?;
    assert_eq!((first.id.as_str(), first.duplicate), ("b", false));

    let work = other.bus().transaction(async |tx| {
        assert!(tx.publish(basket(20)).id("b").header("try", "2").await?.duplicate);
        let reversed = Basket { list: vec![2, 1], ..basket(20) };
        let keyed = Draft::from(basket(20)).key("k");
        for different in [basket(21).into(), reversed.into(), keyed, Draft::from(note("1"))] {
            assert!(matches!(tx.publish(different).id("b").await, Err(Error::IdReused { .. })));
        }
        tx.publish_all([1, 2].map(|_| Draft::from(note("a1")).id("twice"))).await
    });
    assert_eq!(Vec::from_iter(work.await?.iter().map(|p| p.duplicate)), [false, true]);
    assert_eq!(
        (kit.published::<Basket>().await.len(), kit.published::<Note>().await.len()),
        (1, 1)
    );
    Ok(())
}

#[tokio::test]
async fn publishers_that_race_for_one_id_store_one_event() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let racer = async |tx: &mut Tx<Session>| {
        // Neither commits before both have written.
        let published = tx.publish(note("1")).id("same").await;
        log.push("began");
        log.reaches(2).await;
        published
    };
    let (a, b) = tokio::try_join!(kit.bus().transaction(racer), kit.bus().transaction(racer))?;
    assert_ne!(a.duplicate, b.duplicate);
    assert!(log.count("began") > 2, "no conflict was reached");
    assert_eq!(kit.published::<Note>().await.len(), 1);
    Ok(())
}

#[tokio::test]
async fn what_a_handler_publishes_carries_on_the_chain() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    kit.subscribe(TxSubscriber::new("s", ()).on(async |(), _: Note, cx: Context, tx| {
        assert_eq!(cx.headers()["$via.x"], "$web");
        tx.publish(memo("1")).await?;
        Ok(())
    }))
    .await?;
    kit.subscribe(Subscriber::new("t", log.clone()).on(async |log: Log, _: Memo, cx: Context| {
        let trace = cx.trace().map(|trace| (&trace.traceparent()[..5], trace.tracestate()));
        log.push(format!(
            "{} {:?} {trace:?} {}",
            cx.correlation_id(),
            cx.causation_id(),
            cx.headers().len()
        ));
        Ok(())
    }))
    .await?;
    let trace =
        TraceContext::new("00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01", Some("a=b"))?;
    assert!(TraceContext::new("00-short", None).is_err());
    let work = kit.bus().transaction(async |tx| {
        tx.publish(note("1")).id("one").header("$via.x", "$web").await?;
        tx.publish(note("2"))
            .id("two")
            .header("$via.x", "$web")
            .correlation_id("req")
            .trace(trace)
            .await
    });
    work.await?;
    assert_eq!(kit.drain().await?.completed, 4);
    assert_eq!(
        log.sorted(),
        [r#"one Some("one") None 0"#, r#"req Some("two") Some(("00-0a", Some("a=b"))) 0"#]
    );
    Ok(())
}

#[tokio::test]
async fn a_delayed_event_can_be_cancelled_until_it_is_due() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    kit.subscribe(recorder("s", &log)).await?;
    let work = kit.bus().transaction(async |tx| {
        tx.publish(note("a1")).id("a1").delay(HOUR).await?;
        tx.publish(note("a2")).id("a2").await?;
        tx.publish(note("b1")).id("b1").delay(HOUR).await
    });
    work.await?;
    let cancel =
        async |id: &'static str| kit.bus().transaction(async |tx| tx.cancel(id).await).await;
    let rolled_back = kit.bus().transaction(async |tx| {
        tx.cancel("b1").await?;
        Err::<(), _>(Error::NoTransaction)
    });
    assert!(rolled_back.await.is_err());
    assert_eq!(kit.drain().await?.completed, 0);

    assert_eq!(cancel("a2").await?, CancelOutcome::TooLate);
    assert_eq!(cancel("a9").await?, CancelOutcome::NotFound);
    assert_eq!([cancel("a1").await?, cancel("a1").await?], [CancelOutcome::Cancelled; 2]);
    kit.drain().await?;
    assert_eq!(log.all(), ["a2"]);

    kit.clock().advance(HOUR);
    assert_eq!(cancel("b1").await?, CancelOutcome::TooLate);
    kit.drain().await?;
    assert_eq!(log.all(), ["a2", "b1"]);
    Ok(())
}

#[tokio::test]
async fn publishers_of_one_key_take_turns_in_the_order_of_their_arrival() -> Test {
    let (place, kit) = setup().await;
    let (log, tries) = (Log::default(), Log::default());
    kit.subscribe(recorder("s", &log)).await?;
    let mut publishers = tokio::task::JoinSet::new();
    for label in series("a", 20) {
        let (bus, place, tries_of_all) = (kit.bus().clone(), place.clone(), tries.clone());
        let own = label.clone();
        publishers.spawn(async move {
            bus.transaction(async move |tx| {
                place.write(tx.session(), &own).await?;
                let published = tx.publish(note(&own)).await;
                tries_of_all.push(own);
                published?;
                tries_of_all.has("go").await;
                Ok::<_, Error>(())
            })
            .await
        });
        tries.has(&label).await;
    }
    tries.push("go");
    publishers.join_all().await.into_iter().collect::<Result<()>>()?;
    kit.drain().await?;
    assert_eq!(log.all(), series("a", 20));
    assert_eq!(tries.of_key("a").len(), 1 + 2 * 19);
    Ok(())
}

#[tokio::test]
async fn a_transaction_that_keeps_failing_lets_go_of_its_key() -> Test {
    let (_place, kit) = setup().await;
    let (bus, log) = (kit.bus(), Log::default());
    let stubborn = bus.transaction(async |tx| {
        tx.publish(note("a2")).await?;
        log.push("try");
        if log.count("passed") == 0 { Err(Error::Conflict) } else { Ok(()) }
    });
    let other = async {
        log.has("try").await;
        publish(bus, ["a1"]).await.inspect(|()| log.push("passed"))
    };
    let (stubborn, other) = tokio::join!(stubborn.into_future(), other);
    stubborn.map_err(Into::into).and(other)?;
    assert_eq!(kit.published::<Note>().await, [note("a1"), note("a2")]);
    Ok(())
}

#[tokio::test]
async fn an_independent_transaction_does_not_queue_behind_its_outer_one() -> Test {
    let (_place, kit) = setup().await;
    let (bus, log) = (kit.bus(), Log::default());
    let outer = bus.transaction(async |tx| {
        log.push("try");
        if log.count("try") == 2 {
            let inner = bus.transaction(async |tx| tx.publish(note("a1")).await);
            inner.independent().deadline(5 * SECOND).await?;
        }
        tx.publish(note("a2")).await?;
        if log.count("try") == 1 { Err(Error::Conflict) } else { Ok(()) }
    });
    outer.await?;
    assert_eq!(kit.published::<Note>().await, [note("a1"), note("a2")]);
    Ok(())
}
