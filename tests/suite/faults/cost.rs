//! What queries cost, in index keys and documents that the server examined.

use futures::TryStreamExt;

use super::*;

/// The profiler's entries for the victim's commands during `work`.
pub async fn commands(
    stage: &Stage,
    work: impl Future<Output = Test>,
) -> anyhow::Result<Vec<Document>> {
    let entries = stage.db.collection::<Document>("system.profile");
    // A command that began under the last profile may end just now, and create a small one again.
    eventually(true, async || {
        entries.drop().await.unwrap();
        stage.db.create_collection("system.profile").capped(true).size(64 << 20).await.is_ok()
    })
    .await;
    stage.db.run_command(doc! { "profile": 2 }).await?;
    work.await?;
    stage.db.run_command(doc! { "profile": 0 }).await?;
    Ok(entries.find(doc! { "appName": "victim" }).await?.try_collect().await?)
}

pub fn number(entry: &Document, field: &str) -> i64 {
    entry.get_i32(field).map(i64::from).or(entry.get_i64(field)).unwrap_or(0)
}

/// What those commands examined, and how many there were.
pub async fn profile(
    stage: &Stage,
    work: impl Future<Output = Test>,
) -> anyhow::Result<(i64, usize)> {
    let entries = commands(stage, work).await?;
    let examined = entries
        .iter()
        .map(|entry| number(entry, "keysExamined").max(number(entry, "docsExamined")));
    assert!(entries.iter().all(|entry| !entry.contains_key("hasSortStage")), "{entries:#?}");
    Ok((examined.sum(), entries.len()))
}

#[tokio::test]
async fn claims_and_lists_cost_the_same_beside_any_clutter() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let bus = &stage.bus;
    let ops = stage.victim.operator();
    let both = recorder("s", &log).on(async |_, _: Memo, _| Ok(()));
    drop(bus.worker().subscribe(both).subscribe(recorder("other", &log)).register().await?);
    let worker = stage.victim.worker().subscribe(recorder("s", &log)).register().await?;
    let drain = async || Ok(worker.drain().await.map(drop)?);
    let probe = async || {
        publish(bus, ["1", "x1", "x2", "y1"]).await?;
        profile(&stage, drain()).await
    };
    let (bare, _) = probe().await?;

    // Finished, delayed, of an unknown type, parked on one key, and parked on many.
    publish_backlog(bus, notes(series("", 2000))).await?;
    let (_, commands) = profile(&stage, drain()).await?;
    assert!(commands < 200, "{commands} commands for 2,000 deliveries");
    let keys = || (0..1000).map(|n| format!("k{n}-")).chain(["hot".into()]);
    let delayed = || keys().map(|key| Draft::from(note(key)).delay(DAY));
    let clutter = || {
        Vec::from_iter(
            delayed().chain(series("", 2000).into_iter().map(|label| memo(label).into())),
        )
    };
    publish_backlog(bus, clutter()).await?;
    publish_backlog(bus, notes(keys().chain(series("hot", 2000)))).await?;
    let parked = stage.deliveries();
    eventually(true, async || {
        drain().await.unwrap();
        parked.count_documents(doc! { "lane": "parked" }).await.unwrap() == 3001
    })
    .await;

    // The sweep reads one page of the parked lane in each of a drain's two rounds.
    let (cluttered, _) = probe().await?;
    assert!(cluttered < bare + 2 * 3 * 512, "{bare} examined without clutter, {cluttered} with it");

    // One more follower makes the claim look up the head of the hot key.
    publish(bus, ["hot"]).await?;
    let filter = Deliveries::of("s");
    let deep = ops.list(&filter.clone().key("hot")).limit(1000).await?.next;
    for after in [None, deep] {
        let page = async { Ok(ops.list(&filter).limit(20).after(after).await.map(drop)?) };
        let (examined, _) = profile(&stage, page).await?;
        assert!(examined < 60, "{examined} examined for a page of 20");
    }
    let (with_hot_key, _) = probe().await?;
    assert!(
        with_hot_key < bare + 2 * 3 * 512,
        "{with_hot_key} examined with the hot key in the scan"
    );
    Ok(())
}

#[cfg(feature = "mail")]
#[tokio::test]
async fn an_erasure_costs_the_same_beside_ten_times_as_much_other_data() -> Test {
    use relaybus::mail::{Outbox, audit::MongoAudit};

    let stage = Stage::new().await;
    let outbox = Outbox::mongo(&stage.db)
        .sender("shop@example.com")
        .audit(MongoAudit::new(&stage.db))
        .await?;
    drop(stage.bus.worker().subscribe(recorder("s", &Log::default())).register().await?);
    // Each person has something of every kind, under a subject, a key and a tenant of their name.
    let store = async |people: Vec<String>| {
        let of = |name: &String| Draft::from(note("1")).key(name).tenant(name).about(name);
        publish_backlog(&stage.bus, people.iter().map(of)).await?;
        let planning = stage.bus.transaction(async |tx| {
            for name in &people {
                tx.set_timer("t", DAY, of(name)).await?;
                tx.set_schedule(Schedule::every(name, DAY, of(name))).await?;
            }
            Ok::<_, Error>(())
        });
        planning.deadline(PATIENCE).await?;
        let mail =
            |name: &String| crate::mail::hello(name).tenant(name).about(name).build().unwrap();
        outbox.send_all(people.iter().map(mail).collect()).await?;
        let document = |name: &String| {
            with(arrival("1"), doc! { "key": name, "tenant": name, "subjects": [name] })
        };
        stage.db.collection("relaybus_intake").insert_many(people.iter().map(document)).await?;
        anyhow::Ok(())
    };
    let (ops, mut costs) = (stage.victim.operator(), Vec::new());
    for (round, others) in [("few", 15), ("many", 135)] {
        let [subject, key, tenant] = ["s", "k", "t"].map(|kind| format!("{round}-{kind}"));
        store([series(round, others), vec![subject.clone(), key.clone(), tenant.clone()]].concat())
            .await?;
        let erase = async {
            for erasure in
                [ops.erase_subject(subject), ops.erase_key(key), ops.erase_tenant(tenant)]
            {
                let it = erasure.cancel_unfinished().await?;
                assert_eq!([it.events, it.timers, it.schedules, it.intake], [1; 4]);
            }
            Ok(())
        };
        let entries = commands(&stage, erase).await?;
        costs.push(
            entries
                .iter()
                .map(|it| number(it, "keysExamined").max(number(it, "docsExamined")))
                .sum::<i64>(),
        );
    }
    assert!(costs[1] <= costs[0] + 20, "{costs:?}");
    Ok(())
}
