//! What a record queue tells an operator.

use super::*;

fn due_in(label: &str, shelf_time: std::time::SystemTime) -> Document {
    let mut record = pending(label);
    record.insert("runAfter", DateTime::from(shelf_time));
    record
}

#[tokio::test]
async fn stats_and_why_follow_a_record_through_its_states() -> Test {
    let shelf = Shelf::of([pending("ok"), pending("retried"), pending("bad")]).await;
    let (queue, now) = (queue(&shelf.notes).clock(shelf.clock.clone()), shelf.clock.now());
    let worker = shelf.worker(async |label, _, _| match label.as_str() {
        "retried" => Err(HandlerError::retry("busy")),
        "bad" => Err(HandlerError::fatal("no such account")),
        _ => Ok(()),
    });
    worker.build()?.drain().await?;
    let lease = |end| doc! { "lease": { "expiresAt": DateTime::from(end) } };
    let others = [
        pending("undated"),
        due_in("late", now - HOUR),
        due_in("later", now + HOUR),
        doc! { "_id": "held", "status": "$processing", "queue": lease(now + MINUTE) },
        doc! { "_id": "lost", "status": "$processing", "queue": lease(now - MINUTE) },
        doc! { "_id": "draft", "status": "draft" },
    ];
    shelf.notes.insert_many(others).await?;

    let RecordStats { due, delayed, running, completed, failed, oldest_due, .. } =
        queue.stats().await?;
    assert_eq!((due, delayed, running, completed, failed), (2, 2, 2, 1, 1));
    assert_eq!(oldest_due, Some(HOUR));
    for (id, expected) in [
        ("undated", "record_due"),
        ("late", "record_due"),
        ("later", "record_delayed"),
        ("retried", "record_retrying"),
        ("held", "record_running"),
        ("lost", "record_abandoned"),
        ("bad", "record_failed"),
        ("draft", "record_not_queued"),
    ] {
        assert_eq!(queue.why(id).await?[0].kind.as_str(), expected, "{id}");
    }
    assert_eq!(queue.why("late").await?[0].since, now - HOUR);
    assert!(queue.why("bad").await?[0].detail.as_ref().unwrap().contains("no such account"));
    assert_eq!(queue.why("ok").await?, []);
    let operator = queue.why(doc! { "$ne": null }).await.unwrap_err();
    assert!(operator.to_string().contains("no record has it"), "{operator}");
    Ok(())
}

#[tokio::test]
async fn a_bad_setting_is_refused_when_the_worker_is_built() {
    let shelf = Shelf::of([pending("a")]).await;
    let refusal = shelf.recorder().concurrency(0).build().unwrap_err();
    assert!(refusal.to_string().contains("concurrency"), "{refusal}");
}

#[cfg(feature = "cli")]
#[tokio::test]
async fn each_worker_exports_the_gauges_of_its_own_records() -> Test {
    let exporter = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _on_this_thread = metrics::set_default_local_recorder(&exporter);
    let shelf = Shelf::of([doc! { "_id": "bad", "status": "failed" }]).await;
    let late = ["a", "b", "c"].map(|label| due_in(label, shelf.clock.now() - MINUTE));
    shelf.notes.insert_many(late).await?;
    let all = shelf.worker(hang).without_reclaim().build()?;
    let running = Running::start(all.and(shelf.recorder().filter(doc! { "label": "none" })));
    for (gauge, value) in [("backlog", 2), ("oldest_due_seconds", 60), ("dead_letters", 1)] {
        let line = format!("relaybus_{gauge}{{kind=\"records\",name=\"notes\"}} {value}\n");
        eventually(true, async || exporter.handle().render().contains(&line)).await;
    }
    let filtered = r#"relaybus_backlog{kind="records",name="notes#"#;
    eventually(true, async || exporter.handle().render().contains(filtered)).await;
    running.crash().await;
    Ok(())
}
