//! Collections as they are found: their forms of time, their indexes and their validators.

use mongodb::IndexModel;
use mongodb::options::{Collation, IndexOptions};

use super::*;

#[tokio::test]
async fn records_that_fail_at_their_claim_are_counted() {
    let due_times = [Bson::from("2020-01-01T00:00:00Z"), 1_577_836_800.into()];
    let records = series("", 50).into_iter().zip(due_times.iter().cycle());
    let shelf =
        Shelf::of(records.map(|(id, due)| with(pending(&id), doc! { "runAfter": due }))).await;
    assert_eq!(drain(shelf.recorder()).await.dead, 50);
    assert!(shelf.get("1").await.get_str("error").unwrap().contains("`time_format`"));
}

#[tokio::test]
async fn a_due_time_is_read_and_written_in_the_form_that_the_collection_has() -> Test {
    const NOW: i64 = 1_927_616_400; // 2031-01-31T09:00:00Z
    let cases: [(TimeFormat, [Bson; 5]); 4] = [
        (
            TimeFormat::Seconds,
            [
                (NOW as i32).into(),
                (NOW as f64 + 0.5).into(),
                "soon".into(),
                Bson::Null,
                (NOW + 60).into(),
            ],
        ),
        (
            TimeFormat::Milliseconds,
            [
                (NOW as f64 * 1e3).into(),
                (NOW * 1000 + 1).into(),
                DateTime::MAX.into(),
                Bson::Null,
                (NOW * 1000 + 60_000).into(),
            ],
        ),
        (
            TimeFormat::Text,
            [
                "2031-01-31T22:59:59+14:00".into(),
                "2031-01-31T04:00:01-0500".into(),
                "whenever".into(),
                Bson::Null,
                "2031-01-31T09:01:00Z".into(),
            ],
        ),
        (
            TimeFormat::Text,
            [
                "2031-01-31 09:00:00".into(),
                "2031-01-31T09:00:00.001Z".into(),
                NOW.into(),
                Bson::Null,
                "2031-01-31T09:01:00Z".into(),
            ],
        ),
    ];
    for (format, [due, later, misfit, none, retry_at]) in cases {
        let records = [("due", due), ("later", later), ("misfit", misfit), ("none", none)];
        let shelf =
            Shelf::of(records.map(|(id, time)| with(pending(id), doc! { "runAfter": time }))).await;
        let clock = ManualClock::at(DateTime::from_millis(NOW * 1000).to_system_time());
        let worker = || {
            let handler = async |log: Log, note: Note, _| {
                log.push(note.label);
                Err(HandlerError::defer(MINUTE))
            };
            queue(&shelf.notes)
                .time_format(format)
                .worker(shelf.log.clone(), handler)
                .clock(clock.clone())
        };
        worker().create_indexes().await?;
        assert!(!worker().would_scan().await?, "{format:?}");

        let report = drain(worker()).await;
        assert_eq!(
            (report.dead, shelf.log.sorted()),
            (1, vec!["due".into(), "none".into()]),
            "{format:?}"
        );
        assert_eq!(shelf.get("due").await.get("runAfter"), Some(&retry_at));
        clock.advance(MINUTE);
        assert_eq!(drain(worker()).await.deferred, 3, "{format:?}");
    }
    Ok(())
}

#[tokio::test]
async fn an_index_that_claims_cannot_use_is_joined_by_one_that_they_can_or_is_named() -> Test {
    let options = IndexOptions::builder;
    let german = || Collation::builder().locale("de").build();
    let shelf = Shelf::of([pending("a")]).await;
    for (default_collation, twin, indexes_after) in [
        (None, options().partial_filter_expression(doc! { "region": "eu" }).build(), Some(4)),
        (None, options().collation(german()).build(), Some(4)),
        (None, options().sparse(true).build(), Some(4)),
        (None, options().hidden(true).build(), None),
        (Some(german()), options().name("mine".to_owned()).build(), Some(3)),
    ] {
        shelf.notes.drop().await?;
        let mut creating = shelf.db.create_collection("notes");
        if let Some(collation) = default_collation {
            creating = creating.collation(collation);
        }
        creating.await?;
        let worker = shelf.recorder();
        let keys = worker.indexes().remove(0).keys;
        shelf
            .notes
            .create_index(IndexModel::builder().keys(keys).options(twin.clone()).build())
            .await?;

        let Some(indexes_after) = indexes_after else {
            let error = worker.create_indexes().await.unwrap_err().to_string();
            assert!(error.contains("`status_1_runAfter_1__id_1` is hidden"), "{error}");
            continue;
        };
        for _ in 0..2 {
            worker.create_indexes().await?;
        }
        assert_eq!(shelf.notes.list_index_names().await?.len(), indexes_after, "{twin:?}");
        assert!(!worker.would_scan().await?, "{twin:?}");
    }
    Ok(())
}

/// A worker, and the errors that its hook hears of.
fn watched(worker: Worker) -> (Worker, Log) {
    let errors = Log::default();
    let heard = errors.clone();
    (worker.on_error(move |error| heard.push(error.to_string())), errors)
}

async fn validate(shelf: &Shelf, validator: Document) -> Test {
    shelf.db.run_command(doc! { "collMod": "notes", "validator": validator }).await?;
    Ok(())
}

#[tokio::test]
async fn a_validator_that_refuses_every_claim_fails_the_drain_and_the_health() -> Test {
    let shelf = Shelf::of(["a", "b", "c"].map(pending)).await;
    validate(&shelf, doc! { "status": { "$in": ["pending", "done"] } }).await?;
    let error = Worker::from(shelf.recorder()).drain().await.unwrap_err().to_string();
    assert!(error.contains(r#"allow the value "$processing" in `status`"#), "{error}");

    let (worker, errors) = watched(shelf.recorder().into());
    let health = worker.health();
    let _running = Running::start(worker);
    let blames_validator =
        async || health.check().is_err_and(|it| it.to_string().contains("validator"));
    eventually(true, blames_validator).await;
    assert!(errors.all().iter().any(|error| error.contains("code 121")), "{:?}", errors.all());

    validate(&shelf, doc! {}).await?;
    shelf.notes.insert_one(pending("d")).await?;
    shelf.log.has("d").await;
    eventually(true, async || health.check().is_ok()).await;
    Ok(())
}

#[tokio::test]
async fn a_record_that_is_itself_invalid_is_reported_and_fails_no_worker() -> Test {
    let shelf = Shelf::of([with(pending("old"), doc! { "cents": "12" })]).await;
    validate(&shelf, doc! { "$jsonSchema": { "properties": { "cents": { "bsonType": "int" } } } })
        .await?;
    let (worker, errors) = watched(shelf.recorder().into());
    assert_eq!(worker.drain().await?, Report::default());
    assert!(
        matches!(&errors.all()[..], [error] if error.contains("code 121")),
        "{:?}",
        errors.all()
    );
    Ok(())
}
