//! Handlers whose writes and events commit with the record's completion.

use relaybus::testing::TestBus;

use super::*;

type Kit = TestBus<mongodb::ClientSession>;

async fn kit(shelf: &Shelf) -> Kit {
    TestBus::new(MongoEventStore::new(&shelf.db), shelf.clock.clone()).await.unwrap()
}

/// Waits for `before`, counts up its record, publishes, and waits for `after`.
fn counter(
    shelf: &Shelf,
    kit: &Kit,
    before: Option<&'static str>,
    after: Option<&'static str>,
) -> RecordWorker<Note> {
    let worker = queue(&shelf.notes).tx_worker(
        kit.bus(),
        shelf.clone(),
        async move |shelf: Shelf, note: Note, cx, tx| {
            shelf.log.push(&note.label);
            if let Some(entry) = before {
                shelf.log.has(entry).await;
            }
            shelf
                .notes
                .update_one(doc! { "_id": cx.id() }, doc! { "$inc": { "runs": 1 } })
                .session(tx.session())
                .await?;
            tx.publish(memo(&note.label)).await?;
            cx.heartbeat().await?;
            shelf.log.push("wrote");
            if let Some(entry) = after {
                shelf.log.has(entry).await;
            }
            if note.label == "flaky" && cx.attempt() == 1 { Err("no".into()) } else { Ok(()) }
        },
    );
    worker.clock(shelf.clock.clone())
}

#[tokio::test]
async fn writes_and_events_commit_once_or_not_at_all() -> Test {
    let shelf = Shelf::of([pending("flaky")]).await;
    let kit = kit(&shelf).await;
    assert_eq!(drain(counter(&shelf, &kit, None, None)).await.retried, 1);
    assert!(
        !shelf.get("flaky").await.contains_key("runs") && kit.published::<Memo>().await.is_empty()
    );

    shelf.clock.advance(HOUR);
    kit.fail_next_commits(2);
    assert_eq!(drain(counter(&shelf, &kit, None, None)).await.completed, 1);
    let record = shelf.get("flaky").await;
    assert_eq!(
        (record.get_i32("runs")?, record.get_i32("attempts")?, record.get("error")),
        (1, 1, None)
    );
    assert_eq!((shelf.log.count("flaky"), kit.published().await), (4, vec![memo("flaky")]));
    Ok(())
}

#[tokio::test]
async fn a_change_meanwhile_reruns_the_handler_and_a_cancellation_rolls_it_back() -> Test {
    let shelf = Shelf::of(["edited", "cancelled"].map(pending)).await;
    let kit = kit(&shelf).await;
    let running =
        Running::start(counter(&shelf, &kit, Some("go"), None).concurrency(2).poll_interval(HOUR));
    shelf.log.reaches(2).await;
    shelf.set("edited", doc! { "label": "new" }).await;
    shelf.set("cancelled", doc! { "status": "cancelled" }).await;
    shelf.log.push("go");
    assert_eq!(running.stop().await.completed, 1);
    assert_eq!(kit.published::<Memo>().await, [memo("new")]);
    assert_eq!(
        [shelf.status("edited").await, shelf.status("cancelled").await],
        ["done", "cancelled"]
    );
    Ok(())
}

#[tokio::test]
async fn a_frozen_workers_open_transaction_is_ended_and_commits_nothing() -> Test {
    let shelf = Shelf::of([pending("a")]).await;
    let kit = kit(&shelf).await;
    let running = Running::start(counter(&shelf, &kit, None, Some("go")));
    shelf.log.has("wrote").await;
    assert_eq!(drain(counter(&shelf.peer(MINUTE), &kit, None, None)).await.completed, 1);
    shelf.log.push("go");
    assert_eq!(running.stop().await.completed, 0);
    assert_eq!(
        (shelf.get("a").await.get_i32("runs")?, kit.published::<Memo>().await.len()),
        (1, 1)
    );
    Ok(())
}
