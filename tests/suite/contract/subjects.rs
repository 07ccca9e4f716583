//! Finding all of one person's data: by subjects, through purges, and among the output of batches.

use std::collections::BTreeSet;

use mongodb::bson::doc;
use relaybus::mail::transport::{MemoryTransport, SendError, SendErrorKind};
use relaybus::mail::{JobState, Outbox};
use serde_json::{Value, json};

use super::*;
use crate::mail::hello;

type Mailer = Outbox<Session>;

async fn outbox(place: &Place, kit: &Kit) -> Result<Mailer> {
    Outbox::builder(place.outbox_store(kit.clock())).sender("shop@example.com").await
}

async fn send(kit: &Kit, drafts: impl IntoIterator<Item = Draft>) -> Result<Vec<Published>> {
    let drafts = Vec::from_iter(drafts);
    kit.bus().transaction(async |tx| tx.publish_all(drafts).await).await
}

fn about(subject: &str, label: &str) -> Draft {
    Draft::from(note(label)).id(label).about(subject)
}

/// The labels of the memos that still have theirs.
async fn memos(kit: &Kit) -> BTreeSet<String> {
    kit.published::<Memo>().await.into_iter().map(|it| it.label).collect()
}

fn counts(it: &Erased) -> [u64; 5] {
    [it.events, it.timers, it.schedules, it.intake, it.mails]
}

/// Answers each note with a memo, a timer, a schedule and a mail, all under other keys.
fn spreader(outbox: &Mailer) -> TxSubscriber<Mailer, Session> {
    TxSubscriber::new("s", outbox.clone()).on(
        async |outbox: Mailer, Note { label }, _, tx: &mut Tx<Session>| {
            tx.publish(memo(format!("now-{label}"))).await?;
            tx.set_timer("t", 100 * DAY, memo(format!("timer-{label}"))).await?;
            let tick = memo(format!("tick-{label}"));
            tx.set_schedule(Schedule::every(&label, 3000 * DAY, tick)).await?;
            outbox.enqueue(tx.session(), hello(&label).build()?).await?;
            Ok(())
        },
    )
}

#[tokio::test]
async fn what_descends_from_a_subject_a_key_or_a_tenant_is_found_after_its_cause_is_purged() -> Test
{
    let (place, kit) = setup().await;
    let (ops, outbox) = (kit.bus().operator(), outbox(&place, &kit).await?);
    kit.subscribe(spreader(&outbox)).await?;
    // The memos stay, since their deliveries are unfinished.
    let slow =
        Subscriber::new("slow", ()).on(async |(), _: Memo, _| Err(HandlerError::defer(99 * DAY)));
    kit.subscribe(slow).await?;
    let transport = MemoryTransport::new();
    (0..4).for_each(|_| transport.fail_next(SendError::new(SendErrorKind::Unknown, "it hung up")));
    kit.add(outbox.worker(transport)).await;
    send(
        &kit,
        [
            about("ada", "a1"),
            note("b1").into(),
            Draft::from(note("c1")).tenant("cy"),
            about("dan", "d1"),
        ],
    )
    .await?;
    for _ in 0..8 {
        kit.drain().await?;
        kit.clock().advance(DAY);
    }
    assert_eq!(outbox.stats().await?.delivery_unknown, 4);
    assert_eq!(ops.purge(Retention::default()).await?.events, 4);

    for erasure in [ops.erase_subject("ada"), ops.erase_key("b"), ops.erase_tenant("cy")] {
        let erased = erasure.with_mail(&outbox).cancel_unfinished().await?;
        assert_eq!(counts(&erased), [1, 1, 1, 0, 1]);
        let kinds = Vec::from_iter(erased.cancelled.iter().map(|it| it.kind));
        assert_eq!(
            kinds,
            [DataKind::Schedule, DataKind::Timer, DataKind::Delivery, DataKind::Mail]
        );
    }
    assert_eq!(memos(&kit).await, ["now-d1".into()].into());
    assert_eq!((ops.timers(None).await?.items.len(), ops.schedules().await?.items.len()), (1, 1));
    let mut with_data = 0;
    for job in outbox.list(JobState::DeliveryUnknown).await?.items {
        with_data += usize::from(outbox.get(job.id).await?.unwrap().data.is_some());
    }
    assert_eq!(with_data, 1);
    Ok(())
}

#[tokio::test]
async fn subjects_come_from_types_drafts_timers_schedules_the_intake_and_mail() -> Test {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Transfer(String, String);
    impl Event for Transfer {
        const NAME: &str = "transfer";

        fn subjects(&self) -> Vec<String> {
            vec![self.0.clone(), self.1.clone()]
        }
    }
    let (place, kit) = setup().await;
    let (ops, outbox, log) = (kit.bus().operator(), outbox(&place, &kit).await?, Log::default());
    let watcher = Subscriber::new("s", log.clone()).on_matching(
        "*",
        async |log: Log, _: Value, cx: Context| {
            log.push(Vec::from_iter(cx.subjects()).join("+"));
            Ok(())
        },
    );
    kit.subscribe(watcher).await?;
    let plan = async |suffix: &str| {
        let of = |key: &str| Draft::from(note(format!("{key}{suffix}"))).about("7");
        kit.bus()
            .transaction(async |tx| {
                tx.set_timer("t", HOUR, of("timer")).await?;
                tx.set_schedule(Schedule::every(suffix, HOUR, of("tick"))).await
            })
            .await?;
        let document = with(arrival("intake1"), doc! { "subjects": [7, "bob"] });
        place.insert_arrival(&mut place.session().await, document).await
    };
    send(&kit, [Draft::from(Transfer("7".into(), "bob".into())).about("cy"), about("007", "a1")])
        .await?;
    plan("1").await?;
    kit.clock().advance(HOUR);
    kit.drain().await?;
    assert_eq!(log.sorted(), ["007", "7", "7", "7+bob", "7+bob+cy"]);

    plan("2").await?;
    outbox.send(hello("hi").about("7").build()?).await?;
    let erase = |subject| ops.erase_subject(subject).with_mail(&outbox);
    let refusal = erase("7").await.unwrap_err().to_string();
    assert!(
        refusal.contains("unfinished (5 in all)") && refusal.contains("the schedule \"2\""),
        "{refusal}"
    );
    assert_eq!(counts(&erase("007").cancel_unfinished().await?), [1, 0, 0, 0, 0]);
    assert_eq!(counts(&erase("7").cancel_unfinished().await?), [4, 1, 2, 1, 1]);
    kit.clock().advance(DAY);
    assert_eq!(kit.drain().await?.completed, 0);

    for bad in [vec![String::new()], series("s", limits::SUBJECTS + 1)] {
        let draft = bad.into_iter().fold(Draft::from(note("1")), Draft::about);
        assert!(send(&kit, [draft]).await.unwrap_err().to_string().contains("subject"));
    }
    Ok(())
}

#[tokio::test]
async fn a_batchs_output_belongs_to_its_cause_or_else_waits_for_a_decision() -> Test {
    let (place, kit) = setup().await;
    let (ops, outbox) = (kit.bus().operator(), outbox(&place, &kit).await?);
    let digest = TxSubscriber::new("s", outbox.clone()).on_batch(
        async |outbox: Mailer, batch: Vec<(Note, Context)>, tx: &mut Tx<Session>| {
            for (Note { label }, cx) in &batch {
                tx.publish(Draft::from(memo(label)).caused_by(cx)).await?;
                outbox.enqueue(tx.session(), hello(label).caused_by(cx).build()?).await?;
            }
            for id in ["names", "total"] {
                tx.publish(Draft::from(memo(id)).id(id)).await?;
            }
            outbox.enqueue(tx.session(), hello("digest").build()?).await?;
            Ok(())
        },
    );
    kit.subscribe(digest.concurrency(1)).await?;
    // What comes of a mixed event is mixed too.
    let copier = TxSubscriber::new("t", ()).on(async |(), e: Memo, _, tx: &mut Tx<Session>| {
        if e.label == "names" {
            tx.publish(Draft::from(memo("copy")).id("copy")).await?;
        }
        Ok(())
    });
    kit.subscribe(copier).await?;
    let batch = [("ada", "a1"), ("bob", "a2"), ("cy", "a3")];
    send(&kit, batch.map(|(subject, label)| about(subject, label))).await?;
    kit.drain().await?;

    let erase = |subject| ops.erase_subject(subject).with_mail(&outbox).cancel_unfinished();
    let plan = erase("ada").dry_run().await?;
    let [events @ .., mail] = &plan.mixed[..] else { panic!("{plan:?}") };
    assert_eq!(
        BTreeSet::from_iter(events.iter().map(|it| &it.id[..])),
        ["copy", "names", "total"].into()
    );
    assert_eq!((mail.kind, counts(&plan)), (DataKind::Mail, [2, 0, 0, 0, 1]));
    for undecided in [erase("ada"), erase("ada").include("names").exempt("total").exempt("copy")] {
        let refusal = undecided.await.unwrap_err().to_string();
        assert!(refusal.contains("nothing was changed") && refusal.contains(&mail.id), "{refusal}");
    }
    assert!(erase("ada").export().await.is_err());
    assert_eq!(counts(&erase("bob").exempt_mixed().await?), [2, 0, 0, 0, 1]);
    assert_eq!(counts(&erase("ada").exempt("total").include_mixed().await?), [4, 0, 0, 0, 2]);
    assert_eq!(memos(&kit).await, ["a3".into(), "total".into()].into());
    // All of the batch had this key, so nothing is in doubt.
    assert_eq!(
        counts(&ops.erase_key("a").with_mail(&outbox).cancel_unfinished().await?),
        [3, 0, 0, 0, 1]
    );
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_task_that_borrows_the_transaction_or_names_the_cause_passes_the_subjects_on() -> Test {
    let (place, kit) = setup().await;
    let outbox = outbox(&place, &kit).await?;
    let handler = TxSubscriber::new("s", outbox.clone()).on(
        async |outbox: Mailer, _: Note, _, tx: &mut Tx<Session>| {
            let work = async {
                tx.publish(memo("borrowed")).await?;
                outbox.enqueue(tx.session(), hello("hi").build()?).await
            };
            let runtime = tokio::runtime::Handle::current();
            // Another thread has none of the handler's task-local values.
            tokio::task::block_in_place(|| {
                std::thread::scope(|it| it.spawn(|| runtime.block_on(work)).join().unwrap())
            })?;
            Ok(())
        },
    );
    kit.subscribe(handler).await?;
    send(&kit, [about("ada", "a1")]).await?;
    kit.drain().await?;
    send(
        &kit,
        [
            Draft::from(memo("named")).causation_id("a1"),
            Draft::from(memo("other")).causation_id("request-7"),
        ],
    )
    .await?;
    let erasure = kit.bus().operator();
    let erased = erasure.erase_subject("ada").with_mail(&outbox).cancel_unfinished().await?;
    assert_eq!((counts(&erased), memos(&kit).await), ([3, 0, 0, 0, 1], ["other".into()].into()));
    Ok(())
}

#[tokio::test]
async fn a_chain_through_any_number_of_keys_keeps_its_first_after_purges() -> Test {
    const LINKS: usize = 300;
    let (_place, kit) = setup().await;
    let ops = kit.bus().operator();
    let relay = TxSubscriber::new("s", ()).on(async |(), e: Note, _, tx: &mut Tx<Session>| {
        match e.label.parse::<usize>()? {
            LINKS => tx.set_timer("end", 365 * DAY, memo("z1")).await?,
            n => {
                drop(tx.publish(Draft::from(note((n + 1).to_string())).key(format!("k{n}"))).await?)
            }
        }
        Ok(())
    });
    kit.subscribe(relay).await?;
    send(&kit, [about("ada", "0").key("first")]).await?;
    kit.drain().await?;
    for purged in [LINKS as u64 + 1, 0] {
        kit.clock().advance(40 * DAY);
        assert_eq!(ops.purge(Retention::default()).await?.events, purged);
    }
    for erasure in [ops.erase_subject("ada"), ops.erase_key("first"), ops.erase_key("k290")] {
        assert_eq!(erasure.dry_run().await?.timers, 1);
    }
    assert_eq!(ops.erase_key("k").dry_run().await?.timers, 0);
    Ok(())
}

#[tokio::test]
async fn an_export_has_all_that_an_erasure_takes_and_the_hook_runs_once_nothing_is_left() -> Test {
    let (place, kit) = setup().await;
    let (ops, outbox) = (kit.bus().operator(), outbox(&place, &kit).await?);
    kit.subscribe(spreader(&outbox)).await?;
    kit.subscribe(
        Subscriber::new("t", ()).on(async |(), _: Note, _| Err(HandlerError::fatal("too rich"))),
    )
    .await?;
    let rich = r#"{"label":"a1","cents":123456789012345678901234567890}"#;
    let first = Draft::json("note", rich).id("a1").key("a").about("ada").header("ip", "192.0.2.7");
    send(&kit, [first, about("bob", "b1")]).await?;
    kit.drain().await?;
    let of_ada = || ops.erase_subject("ada").with_mail(&outbox);
    let export = of_ada().export().await?;
    assert!(export.contains(rich) && !export.contains("bob"), "{export}");
    let items: Vec<Value> = serde_json::from_str(&export)?;
    let kinds = Vec::from_iter(items.iter().map(|it| it["kind"].as_str().unwrap()));
    assert_eq!(kinds, ["schedule", "timer", "event", "event", "mail"]);
    let first = items.iter().rfind(|it| it["id"] == "a1").unwrap();
    assert_eq!(
        [&first["headers"]["ip"], &first["failures"][0]["message"]],
        ["192.0.2.7", "too rich"]
    );
    assert_eq!(
        (&items[1]["payload"], &items[4]["subjects"]),
        (&json!({ "label": "timer-a1" }), &json!(["ada"]))
    );

    let log = Log::default();
    let hook = |fails: bool| {
        let log = log.clone();
        async move |events: Vec<DataItem>| {
            log.push(
                Vec::from_iter(BTreeSet::from_iter(events.into_iter().filter_map(|it| it.key)))
                    .join(" "),
            );
            if fails { Err("the index is away".into()) } else { Ok(()) }
        }
    };
    of_ada().with_hook(hook(false)).dry_run().await?;
    of_ada().with_hook(hook(false)).await.unwrap_err();
    assert_eq!(log.all().len(), 0);
    let failure = of_ada().cancel_unfinished().with_hook(hook(true)).await.unwrap_err().to_string();
    assert!(
        failure.contains("the index is away") && failure.contains("cancelled the schedule"),
        "{failure}"
    );
    of_ada().with_hook(hook(false)).await?;
    assert_eq!((log.all(), of_ada().export().await?), (vec!["a now-a".into(); 2], "[]".into()));
    Ok(())
}

#[tokio::test]
async fn output_with_two_causes_is_erased_with_either_and_the_hook_hears_of_what_is_included()
-> Test {
    let (place, kit) = setup().await;
    let (ops, outbox) = (kit.bus().operator(), outbox(&place, &kit).await?);
    let pairs = TxSubscriber::new("s", outbox.clone()).on_batch(
        async |outbox: Mailer, batch: Vec<(Note, Context)>, tx: &mut Tx<Session>| {
            let [(_, one), (_, other)] = &batch[..] else {
                return Err(HandlerError::fatal("no pair"));
            };
            tx.publish(Draft::from(memo("pair")).caused_by(one).caused_by(other)).await?;
            outbox
                .enqueue(tx.session(), hello("pair").caused_by(one).caused_by(other).build()?)
                .await?;
            Ok(tx.publish(Draft::from(memo("mixed")).id("mixed")).await.map(drop)?)
        },
    );
    kit.subscribe(pairs.concurrency(1)).await?;
    send(&kit, [about("ada", "a1"), about("bob", "a2")]).await?;
    kit.drain().await?;
    let erase = |subject| ops.erase_subject(subject).with_mail(&outbox).cancel_unfinished();
    for subject in ["ada", "bob"] {
        assert_eq!(counts(&erase(subject).dry_run().await?), [2, 0, 0, 0, 1], "{subject}");
    }
    let hook = async |events: Vec<DataItem>| {
        assert!(events.iter().any(|it| it.id == "mixed"), "{events:?}");
        Ok(())
    };
    assert_eq!(erase("ada").include_mixed().with_hook(hook).await?.events, 3);
    Ok(())
}

#[tokio::test]
async fn a_schedule_that_code_declares_stops_an_erasure_until_it_is_removed() -> Test {
    let (_place, kit) = setup().await;
    let ops = kit.bus().operator();
    kit.schedule(Schedule::every("report", DAY, Draft::from(note("a1")).about("ada"))).await?;
    assert_eq!(ops.erase_subject("ada").dry_run().await?.declared_schedules, ["report"]);
    let refusal = ops.erase_subject("ada").cancel_unfinished().await.unwrap_err().to_string();
    assert!(refusal.contains("take them out of the code"), "{refusal}");
    assert!(ops.erase_subject("ada").export().await?.contains("report"));
    ops.remove_schedule("report").await?;
    Ok(ops.erase_subject("ada").await.map(drop)?)
}
