//! Other people's documents, and what handlers' answers do to them.

use mongodb::IndexModel;
use mongodb::bson::oid::ObjectId;
use mongodb::options::IndexOptions;

use super::*;

#[tokio::test]
async fn any_id_and_any_way_of_having_no_lease_works_and_nothing_else_changes() -> Test {
    let ids: [Bson; 7] = [
        ObjectId::new().into(),
        1.into(),
        2.5.into(),
        "$id".into(),
        doc! { "a": 1, "b": [2] }.into(),
        DateTime::now().into(),
        Bson::Null,
    ];
    let leases = [
        doc! {},
        doc! { "queue": null, "runAfter": null, "attempts": null },
        doc! { "queue": { "lease": null, "mine": 1 } },
        doc! { "queue": { "lease": { "token": null, "owner": null, "expiresAt": null } } },
    ];
    let own = doc! { "label": "x", "price": "$cents", "big": 1_i64, "nested": { "a.b": [{ "$c": 1.0 }] } };
    let records = ids.iter().zip(leases.iter().cycle()).map(|(id, lease)| {
        with(with(doc! { "_id": id, "status": "pending" }, own.clone()), lease.clone())
    });
    let shelf =
        Shelf::of(records.chain([with(pending("other"), doc! { "status": "draft" })])).await;
    assert_eq!(drain(shelf.recorder().concurrency(3)).await.completed, 7);
    assert_eq!(shelf.log.count("x"), 7);
    for id in ids {
        let mut record = shelf.notes.find_one(doc! { "_id": &id }).await?.unwrap();
        let queue = record.remove("queue").unwrap();
        assert!(
            queue.as_document().unwrap().get_datetime("completedAt").is_ok()
                && !queue.to_string().contains("token")
        );
        record = record
            .into_iter()
            .filter(|(name, value)| name == "_id" || *value != Bson::Null)
            .collect();
        assert_eq!(record, with(doc! { "_id": id, "status": "done" }, own.clone()));
    }
    assert_eq!(shelf.notes.count_documents(doc! { "queue.mine": 1 }).await?, 2);
    assert_eq!(shelf.get("other").await, with(pending("other"), doc! { "status": "draft" }));
    Ok(())
}

#[tokio::test]
async fn the_default_schema_needs_no_mapping() -> Test {
    let shelf =
        Shelf::of([doc! { "_id": "a", "label": "a", "queue": { "state": "queued" } }]).await;
    let look = async |(), _: Note, cx: RecordContext| {
        assert_eq!(
            cx.document().get_document("queue")?.get_document("lease")?.get_str("owner")?,
            "w1"
        );
        Ok(())
    };
    drain(RecordQueue::new(shelf.notes.clone_with_type()).worker((), look).worker_id("w1")).await;
    assert_eq!(shelf.get("a").await.get_document("queue")?.get_str("state")?, "completed");
    Ok(())
}

#[tokio::test]
async fn each_answer_has_its_effect_and_its_hook() {
    let shelf = Shelf::of(["a", "b", "c", "d", "e", "f"].map(pending)).await;
    let hooks = Log::default();
    let [claim, complete, retry, fail] = [(); 4].map(|()| hooks.clone());
    let worker = shelf.worker(async |label: String, _, _| match label.as_str() {
        "a" => Err("$label".into()),
        "b" => Err(HandlerError::fatal("gone")),
        "c" => Err(HandlerError::retry_after(HOUR, "throttled")),
        "d" => Err(HandlerError::defer(MINUTE)),
        "e" => panic!("boom"),
        _ => Ok(()),
    });
    let worker = (worker.retry(Retry::fixed(SECOND).jitter(0.0)))
        .on_claim(move |_| claim.push("claim"))
        .on_complete(move |cx| complete.push(format!("complete {}", cx.id())))
        .on_retry(move |cx, failure| retry.push(format!("retry {} {}", cx.id(), failure.code)))
        .on_fail(move |cx, failure| {
            fail.push(format!("fail {} {}", cx.id(), failure.code));
            panic!("a hook's panic is contained");
        });
    let report = drain(worker).await;
    assert_eq!((report.retried, report.dead, report.deferred, report.completed), (3, 1, 1, 1));
    for (id, expected) in [
        ("a", "pending 1 1 $label"),
        ("b", "failed 1 0 gone"),
        ("c", "pending 1 3600 throttled"),
        ("d", "pending 0 60 -"),
        ("e", "pending 1 1 boom"),
        ("f", "done 0 0 -"),
    ] {
        let record = shelf.get(id).await;
        let due_in = |due: &DateTime| {
            due.to_system_time().duration_since(shelf.clock.now()).unwrap().as_secs()
        };
        let attempts = record.get_i32("attempts").unwrap_or(0);
        let wait = record.get_datetime("runAfter").map_or(0, due_in);
        assert_eq!(
            format!(
                "{} {attempts} {wait} {}",
                shelf.status(id).await,
                record.get_str("error").unwrap_or("-")
            ),
            expected
        );
    }
    let expected = [
        r#"complete "f""#,
        r#"fail "b" fatal"#,
        r#"retry "a" error"#,
        r#"retry "c" error"#,
        r#"retry "e" panic"#,
    ];
    assert_eq!((hooks.count("claim"), &hooks.sorted()[6..]), (6, &expected.map(String::from)[..]));
}

#[tokio::test]
async fn counters_keep_their_type_and_run_out() {
    let counters: [(&str, Bson, Bson); 4] = [
        ("a", 1.into(), 3.into()),
        ("b", 1_i64.into(), 3_i64.into()),
        ("c", 2.0.into(), 3.0.into()),
        ("d", Bson::Null, 3.into()),
    ];
    let shelf = Shelf::of(
        counters.iter().map(|(id, before, _)| with(pending(id), doc! { "attempts": before })),
    )
    .await;
    for _ in 0..4 {
        drain(shelf.worker(async |_, cx, _| {
            Err(format!("{} {}", cx.attempt(), cx.is_last_attempt()).into())
        }))
        .await;
        shelf.clock.advance(HOUR);
    }
    for (id, _, after) in counters {
        let record = shelf.get(id).await;
        assert_eq!(
            (record.get("attempts"), record.get_str("error").unwrap()),
            (Some(&after), "3 true")
        );
    }
    assert_eq!(["a", "b", "c", "d"].map(|id| shelf.log.count(id)), [2, 2, 1, 3]);
}

#[tokio::test]
async fn a_record_that_does_not_fit_fails_alone_with_its_field_named() -> Test {
    let misfits = [
        ("decode: label: ", doc! { "label": 7 }),
        ("runAfter: it must be a date", doc! { "runAfter": "2030-01-01" }),
        ("attempts: it must be a number", doc! { "attempts": "2" }),
        ("queue: it must be a document", doc! { "queue": "emails" }),
    ];
    let records = misfits.iter().map(|(cause, fields)| with(pending(cause), fields.clone()));
    let shelf = Shelf::of(records.chain([pending("z")])).await;
    let report = drain(shelf.recorder()).await;
    assert_eq!((report.completed, report.dead, shelf.log.all()), (1, 4, vec!["z".into()]));
    for (cause, fields) in misfits {
        let record = shelf.get(cause).await;
        assert!(
            record.get_str("status")? == "failed" && record.get_str("error")?.contains(cause),
            "{record}"
        );
        assert!(fields.iter().all(|(name, value)| record.get(name) == Some(value)), "{record}");
    }
    Ok(())
}

#[tokio::test]
async fn filters_and_the_sort_choose_what_runs() -> Test {
    let record = |(id, region, rank)| with(pending(id), doc! { "region": region, "rank": rank });
    let shelf =
        Shelf::of([("a", "eu", 1), ("b", "eu", 3), ("c", "us", 9), ("d", "eu", 2)].map(record))
            .await;
    let log = shelf.log.clone();
    // Nothing ranked under 3 may run before something has.
    let changing = move || {
        std::future::ready(Ok(
            doc! { "rank": { "$gte": if log.all().is_empty() { 3 } else { 0 } } },
        ))
    };
    let worker = shelf
        .recorder()
        .filter(doc! { "region": "eu" })
        .filter_with(changing)
        .sort(doc! { "rank": 1 });
    assert!(worker.would_scan().await?);
    for _ in 0..2 {
        worker.create_indexes().await?;
    }
    assert!(!worker.would_scan().await?);
    let expected =
        ["_id_", "region_1_status_1_rank_1_runAfter_1", "status_1_queue.lease.expiresAt_1"];
    assert_eq!(shelf.notes.list_index_names().await?, expected);
    drain(worker).await;
    assert_eq!(shelf.log.all(), ["b", "a", "d"]);

    let failing = Worker::from(shelf.recorder().filter_with(async || Err("flags are down".into())));
    assert!(
        failing
            .drain()
            .await
            .unwrap_err()
            .to_string()
            .contains("claim filter failed: flags are down")
    );
    Ok(())
}

#[tokio::test]
async fn with_release_on_return_the_handler_owns_the_state() {
    let shelf = Shelf::of(["moves", "stays"].map(pending)).await;
    let mover = shelf.worker(async |label, cx: RecordContext, shelf: Shelf| {
        if label == "moves" {
            let ours = doc! { "_id": cx.id(), "queue.lease.token": cx.lease_token() };
            shelf.notes.update_one(ours, doc! { "$set": { "status": "review" } }).await?;
        }
        assert!(cx.heartbeat().await?);
        Ok(())
    });
    assert_eq!(drain(mover.release_on_return()).await.completed, 2);
    shelf.clock.advance(DAY);
    drain(shelf.recorder()).await;
    assert_eq!(
        [shelf.status("moves").await, shelf.status("stays").await],
        ["review", "$processing"]
    );
    assert_eq!(
        shelf
            .notes
            .count_documents(doc! { "queue.lease.token": { "$exists": true } })
            .await
            .unwrap(),
        0
    );
}

#[tokio::test]
async fn bad_settings_are_named() {
    let shelf = Shelf::of([pending("a")]).await;
    let mapped = |fields, states| {
        queue(&shelf.notes).fields(fields).states(states).worker((), async |(), _, _| Ok(()))
    };
    for (cause, worker) in [
        ("overlap", mapped(Fields::default().state("queue"), States::default())),
        ("overlap", mapped(Fields::default().state("a").attempt("a"), States::default())),
        ("field names joined", mapped(Fields::default().state("$where"), States::default())),
        ("field names joined", mapped(Fields::default().state("a..b"), States::default())),
        ("two states", mapped(Fields::default(), States::default().failed("queued"))),
        ("concurrency", shelf.recorder().concurrency(0)),
        ("sort", shelf.recorder().sort(doc! { "a": "up" })),
    ] {
        let error = Worker::from(worker).drain().await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

async fn make_unique(shelf: &Shelf, among: Document) -> Test {
    let options = IndexOptions::builder().unique(true).partial_filter_expression(among);
    let index = IndexModel::builder().keys(doc! { "twin": 1 }).options(options.build());
    Ok(shelf.notes.create_index(index.build()).await.map(drop)?)
}

#[tokio::test]
async fn a_record_that_cannot_be_written_holds_up_no_other() -> Test {
    let records = series("", 40).into_iter().map(|label| pending(&label));
    let shelf = Shelf::of(records.chain([with(pending("0-twin"), doc! { "twin": "x" })])).await;
    // Two active records may not be twins, and one is active already.
    make_unique(&shelf, doc! { "status": "$processing", "twin": "x" }).await?;
    shelf.notes.insert_one(doc! { "status": "$processing", "twin": "x" }).await?;
    let mut session = shelf.db.client().start_session().await?;
    session.start_transaction().await?;
    shelf
        .notes
        .update_one(doc! { "_id": "1" }, doc! { "$set": { "mine": 1 } })
        .session(&mut session)
        .await?;

    assert_eq!(drain(shelf.recorder().concurrency(4)).await.completed, 39);
    session.commit_transaction().await?;
    assert_eq!([shelf.status("0-twin").await, shelf.status("1").await], ["pending"; 2]);
    Ok(())
}

#[tokio::test]
async fn an_outcome_that_the_collection_refuses_fails_its_record_once() -> Test {
    let shelf = Shelf::of(["a", "b"].map(pending)).await;
    make_unique(&shelf, doc! { "status": "done" }).await?;
    let failures = Log::default();
    let heard = failures.clone();
    let report = drain(shelf.recorder().on_fail(move |_, failure| heard.push(&failure.code))).await;
    assert_eq!((report.completed, report.dead, report.lost), (1, 1, 0));
    assert_eq!(failures.all(), ["fatal"]);
    assert_eq!([shelf.status("a").await, shelf.status("b").await], ["done", "failed"]);
    assert!(shelf.get("b").await.get_str("error")?.contains("duplicate key"));
    assert_eq!(shelf.log.all(), ["a", "b"]);
    Ok(())
}

#[tokio::test]
async fn a_state_inside_an_array_is_no_record() {
    let shelf = Shelf::of([doc! { "label": "x", "queue": [{ "state": "queued" }] }]).await;
    let worker =
        RecordQueue::new(shelf.notes.clone_with_type()).worker((), async |(), _: Note, _| Ok(()));
    assert_eq!(drain(worker).await, Report::default());
}
