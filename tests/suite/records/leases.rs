//! CancelOutcome, crashes, renewal and waking up.

use super::*;

async fn wait_for_go(_: String, _: RecordContext, shelf: Shelf) -> HandlerResult {
    shelf.log.has("go").await;
    Ok(())
}

#[tokio::test]
async fn settling_keeps_what_the_application_did_meanwhile() -> Test {
    let shelf = Shelf::of(["edited", "cancelled", "deleted"].map(pending)).await;
    // No look for cancellations comes in between, so only the settlement's own guard is at work.
    let running =
        Running::start(shelf.worker(wait_for_go).concurrency(3).poll_interval(HOUR).lease(HOUR));
    shelf.log.reaches(3).await;
    shelf.set("edited", doc! { "label": "new" }).await;
    shelf.set("cancelled", doc! { "status": "cancelled" }).await;
    shelf.notes.delete_one(doc! { "_id": "deleted" }).await?;
    shelf.log.push("go");
    shelf.notes.insert_one(pending("next")).await?;
    shelf.log.has("next").await;
    let report = running.stop().await;
    assert_eq!((report.completed, report.lost), (2, 2));
    assert_eq!(
        (shelf.get("edited").await.get_str("label")?, &*shelf.status("edited").await),
        ("new", "done")
    );
    let cancelled = shelf.get("cancelled").await;
    assert!(
        cancelled.get_str("status")? == "cancelled" && !cancelled.to_string().contains("token"),
        "{cancelled}"
    );
    assert_eq!(shelf.notes.count_documents(doc! {}).await?, 3);
    Ok(())
}

#[tokio::test]
async fn a_cancelled_deleted_or_taken_record_trips_its_handlers_token() -> Test {
    let shelf = Shelf::of(["cancelled", "deleted", "taken"].map(pending)).await;
    let attentive = shelf.worker(async |label, cx: RecordContext, shelf: Shelf| {
        cx.cancellation().cancelled().await;
        shelf.log.push(format!("{label} {}", cx.heartbeat().await?));
        Err("stopped".into())
    });
    // It leaves the record that is taken from it to the other worker.
    let running = Running::start(attentive.concurrency(3).filter(doc! { "queue.crashes": null }));
    shelf.log.reaches(3).await;
    shelf.set("cancelled", doc! { "status": "cancelled" }).await;
    shelf.log.has("cancelled false").await;
    shelf.notes.delete_one(doc! { "_id": "deleted" }).await?;
    shelf.log.has("deleted false").await;
    assert_eq!(shelf.log.all().len(), 5);
    assert_eq!(drain(shelf.peer(MINUTE).recorder()).await.completed, 1);
    shelf.log.has("taken false").await;
    assert_eq!(running.stop().await.lost, 3);
    assert_eq!(
        [shelf.status("cancelled").await, shelf.status("taken").await],
        ["cancelled", "done"]
    );
    Ok(())
}

#[tokio::test]
async fn a_lease_renews_by_itself_on_the_servers_clock() {
    let shelf = Shelf::of([pending("a")]).await;
    let slow = async |log: Log, _: Note, _| {
        log.push("began");
        tokio::time::sleep(4 * SECOND).await;
        Ok(())
    };
    let workers = [(); 2].map(|()| {
        Running::start(queue(&shelf.notes).worker(shelf.log.clone(), slow).lease(1500 * MILLI))
    });
    eventually("done".to_owned(), async || shelf.status("a").await).await;
    assert_eq!(shelf.log.all(), ["began"]);
    drop(workers);
}

#[tokio::test]
async fn a_record_that_keeps_killing_its_worker_fails_alone() -> Test {
    let shelf = Shelf::of(["killer", "mate"].map(pending)).await;
    for crashes in 1..=4 {
        let worker = shelf.worker(async |label, _, shelf: Shelf| {
            if label == "killer" || shelf.log.count("mate") == 1 {
                std::future::pending().await
            } else {
                Ok(())
            }
        });
        let running = Running::start(worker.concurrency(2));
        shelf
            .log
            .until(|log| {
                log.iter().filter(|label| *label == "killer").count() == crashes && log.len() > 1
            })
            .await;
        running.crash().await;
        shelf.clock.advance(MINUTE);
    }
    let report = drain(shelf.recorder()).await;
    assert_eq!((report.dead, shelf.status("mate").await), (1, "done".into()));
    assert!(shelf.get("killer").await.get_str("error")?.contains("died"));
    assert!(!shelf.get("mate").await.to_string().contains("crashes"));
    Ok(())
}

#[tokio::test]
async fn without_reclaim_only_what_starts_is_claimed_and_nothing_is_repeated() -> Test {
    let shelf =
        Shelf::of(series("", 50).iter().map(String::as_str).chain(["x", "y", "z"]).map(pending))
            .await;
    let worker = || {
        let quick_then_stuck = shelf.worker(async |label: String, _, _| {
            if key_of(&label).is_some() { std::future::pending().await } else { Ok(()) }
        });
        Worker::from(quick_then_stuck.without_reclaim()).grace(SECOND)
    };
    let running = Running::start(worker());
    shelf.log.has("x").await;
    eventually(50, async || shelf.notes.count_documents(doc! { "status": "done" }).await.unwrap())
        .await;
    assert_eq!(shelf.status("y").await, "pending");
    running.crash().await;

    shelf.clock.advance(HOUR);
    let running = Running::start(worker());
    shelf.log.has("y").await;
    assert_eq!(running.stop().await.abandoned, 1);
    shelf.clock.advance(HOUR);
    drain(shelf.recorder().without_reclaim()).await;
    assert_eq!(shelf.log.all()[50..], ["x", "y", "z"]);
    assert_eq!([shelf.status("x").await, shelf.status("y").await], ["$processing"; 2]);
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn without_reclaim_a_record_that_an_outage_keeps_from_starting_is_given_back() {
    let shelf = Shelf::of(["a", "b"].map(pending)).await;
    let log = shelf.log.clone();
    // The hook runs after the last look at the downstream, and holds `b` there until `a` has met the outage.
    let hold_b = move |cx: &RecordContext| {
        if cx.id().as_str() == Some("b") {
            log.push("claimed");
            let runtime = tokio::runtime::Handle::current();
            tokio::task::block_in_place(|| runtime.block_on(log.has("away")));
        }
    };
    let worker = shelf.worker(async |_, _, shelf: Shelf| {
        shelf.log.has("claimed").await;
        Err(HandlerError::unavailable("it is down"))
    });
    let watch_a = async {
        shelf.log.has("a").await;
        eventually("pending".to_owned(), async || shelf.status("a").await).await;
        shelf.log.push("away");
    };
    tokio::join!(drain(worker.without_reclaim().concurrency(2).on_claim(hold_b)), watch_a);
    assert_eq!(shelf.log.sorted(), ["a", "away", "claimed"]);
    assert_eq!(shelf.status("b").await, "pending");
}

#[tokio::test]
async fn shutdown_has_a_deadline_and_costs_no_attempt() {
    let shelf = Shelf::of([pending("a")]).await;
    let running = Running::start(Worker::from(shelf.worker(hang)).grace(SECOND));
    shelf.log.has("a").await;
    assert_eq!(running.stop().await.abandoned, 1);
    eventually("pending".to_owned(), async || shelf.status("a").await).await;
    assert!(!shelf.get("a").await.contains_key("attempts"));
}

#[tokio::test]
async fn the_change_stream_wakes_the_worker_for_inserts_and_updates() -> Test {
    let tomorrow = DateTime::from(std::time::SystemTime::now() + DAY);
    let draft = doc! { "status": "draft" };
    let later = doc! { "runAfter": tomorrow };
    let shelf = Shelf::of([with(pending("draft"), draft), with(pending("later"), later)]).await;
    let running = Running::start(shelf.recorder().poll_interval(HOUR).lease(HOUR));
    for label in ["new", "draft", "later"] {
        tokio::time::sleep(500 * MILLI).await;
        match label {
            "new" => drop(shelf.notes.insert_one(pending(label)).await?),
            "draft" => shelf.set(label, doc! { "status": "pending" }).await,
            _ => shelf.set(label, doc! { "runAfter": null }).await,
        }
        shelf.log.has(label).await;
    }
    assert_eq!(running.stop().await.completed, 3);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_workers_run_each_record_once() {
    let mut labels = series("", 1500);
    let shelf = Shelf::of(labels.iter().map(|label| pending(label))).await;
    let (a, b) = tokio::join!(
        drain(shelf.recorder().concurrency(4)),
        drain(shelf.recorder().concurrency(4))
    );
    labels.sort();
    assert_eq!((a.completed + b.completed, shelf.log.sorted()), (1500, labels));
}

#[tokio::test]
async fn handlers_that_hold_connections_leave_one_for_renewals() -> Test {
    let shelf = Shelf::of(series("", 12).iter().map(|label| pending(label))).await;
    // An open transaction of another client makes each handler's write wait, on its connection.
    let other = new_client().await?.database(shelf.db.name());
    let totals = other.collection::<Document>("totals");
    totals.insert_one(doc! { "_id": 1 }).await?;
    let mut session = other.client().start_session().await?;
    session.start_transaction().await?;
    totals.update_one(doc! {}, doc! { "$set": { "count": 0 } }).session(&mut session).await?;

    let counting = async |(db, log): (mongodb::Database, Log), note: Note, _| {
        log.push(note.label);
        db.collection::<Document>("totals")
            .update_one(doc! {}, doc! { "$inc": { "count": 1 } })
            .await?;
        Ok(())
    };
    let state = (mongodb::Database::clone(&shelf.db), shelf.log.clone());
    let running = Running::start(
        queue(&shelf.notes).worker(state, counting).concurrency(12).lease(4 * SECOND),
    );
    shelf.log.reaches(6).await;
    let lease_end = async || {
        let first = other
            .collection::<Document>("notes")
            .find_one(doc! { "_id": "1" })
            .await
            .unwrap()
            .unwrap();
        first
            .get_document("queue")
            .unwrap()
            .get_document("lease")
            .unwrap()
            .get("expiresAt")
            .cloned()
    };
    let at_first = lease_end().await;
    eventually(true, async || lease_end().await != at_first).await;

    session.commit_transaction().await?;
    shelf.log.reaches(12).await;
    let report = running.stop().await;
    assert_eq!((report.completed, report.lost, shelf.log.all().len()), (12, 0, 12));
    Ok(())
}
