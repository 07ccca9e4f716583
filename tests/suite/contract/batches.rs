//! Batch handlers.

use super::*;

type Notes = Vec<(Note, Context)>;

fn labels(batch: &Notes) -> String {
    Vec::from_iter(batch.iter().map(|(note, _)| note.label.as_str())).join(" ")
}

#[tokio::test]
async fn batches_keep_each_key_in_order_across_types() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let notes = async |log: Log, batch: Notes| {
        log.push(labels(&batch));
        Ok(())
    };
    let memos = async |log: Log, batch: Vec<(Memo, Context)>| {
        log.push(format!("memo {}", batch[0].0.label));
        Ok(())
    };
    kit.subscribe(Subscriber::new("s", log.clone()).on_batch(notes).on_batch(memos).concurrency(1))
        .await?;
    let drafts = || {
        [
            note("a1").into(),
            note("b1").into(),
            note("a2").into(),
            Draft::from(memo("a3")),
            note("a4").into(),
            note("b2").into(),
        ]
    };
    kit.bus().transaction(async |tx| tx.publish_all(drafts()).await).await?;
    assert_eq!(kit.drain().await?.completed, 6);
    let calls = log.all();
    assert!(["a1 a2 b1 b2", "b1 b2 a1 a2"].contains(&calls[0].as_str()), "{calls:?}");
    assert_eq!(calls[1..], ["memo a3", "a4"]);
    Ok(())
}

#[tokio::test]
async fn a_failed_batch_is_narrowed_down_to_the_guilty_event() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let picky =
        Subscriber::new("s", log.clone()).batch_size(8).on_batch(async |log: Log, batch: Notes| {
            log.push(labels(&batch));
            assert!(!labels(&batch).contains("a6"), "a panic is narrowed down too");
            Ok(())
        });
    kit.subscribe(picky).await?;
    publish(kit.bus(), series("a", 8)).await?;
    let report = kit.drain_allowing_panics().await?;
    assert_eq!((report.completed, report.retried), (5, 1));
    assert_eq!(
        log.all(),
        ["a1 a2 a3 a4 a5 a6 a7 a8", "a1 a2 a3 a4", "a5 a6 a7 a8", "a5 a6", "a5", "a6"]
    );
    let done = (DeliveryState::Completed, 1);
    let waiting = (DeliveryState::Pending, 0);
    assert_eq!(states(kit.bus()).await[4..], [done, (DeliveryState::Pending, 1), waiting, waiting]);
    Ok(())
}

#[tokio::test]
async fn a_deferred_batch_is_put_off_whole() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let busy = Subscriber::new("s", log.clone()).on_batch(async |log: Log, _: Notes| {
        log.push("call");
        Err(HandlerError::defer(HOUR))
    });
    kit.subscribe(busy).await?;
    publish(kit.bus(), ["1", "2", "a1", "a2"]).await?;
    assert_eq!((kit.drain().await?.deferred, log.count("call")), (3, 1));
    assert_eq!(states(kit.bus()).await, [(DeliveryState::Pending, 0); 4]);
    Ok(())
}

#[tokio::test]
async fn a_transactional_batch_takes_effect_once_around_its_guilty_event() -> Test {
    let (place, kit) = setup().await;
    let log = Log::default();
    let project = async |(place, log): (Place, Log), batch: Notes, tx: &mut Tx<Session>| {
        log.push(labels(&batch));
        for (note, cx) in &batch {
            place.write(tx.session(), &note.label).await?;
            tx.publish(memo(&note.label)).correlation_id("own").caused_by(cx).await?;
        }
        if labels(&batch).contains("a3") { Err(HandlerError::fatal("no")) } else { Ok(()) }
    };
    kit.subscribe(
        TxSubscriber::new("s", (place.clone(), log.clone()))
            .on_batch(project)
            .release_key_when_dead(),
    )
    .await?;
    let causes = Log::default();
    kit.subscribe(Subscriber::new("t", causes.clone()).on(
        async |causes: Log, e: Memo, cx: Context| {
            assert_eq!(cx.correlation_id(), "own");
            causes.push(format!("{} {}", e.label, cx.causation_id().unwrap()));
            Ok(())
        },
    ))
    .await?;
    let drafts = || series("a", 6).into_iter().map(|label| Draft::new(&note(&label)).id(label));
    kit.bus().transaction(async |tx| tx.publish_all(drafts()).await).await?;
    assert_eq!(kit.drain().await?.dead, 1);
    assert_eq!(log.all(), ["a1 a2 a3 a4 a5 a6", "a1 a2 a3", "a1 a2", "a3 a4", "a3", "a4 a5 a6"]);
    assert_eq!(place.written().await, ["a1", "a2", "a4", "a5", "a6"]);
    assert_eq!(causes.all(), ["a1 a1", "a2 a2", "a4 a4", "a5 a5", "a6 a6"]);
    Ok(())
}

#[tokio::test]
async fn a_batch_handlers_settings_are_checked() -> Test {
    let (_place, kit) = setup().await;
    let batched = || TxSubscriber::new("s", ()).on_batch(async |(), _: Notes, _| Ok(()));
    for (subscriber, remedy) in
        [(batched().batch_size(0), "use 1 to 1024"), (batched().without_group_commit(), "use `on`")]
    {
        let error = kit.subscribe(subscriber).await.unwrap_err().to_string();
        assert!(error.contains(remedy), "{error}");
    }
    Ok(())
}
