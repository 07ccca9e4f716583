//! What queries cost, in index keys and documents that the server examined.

use futures::TryStreamExt;

use super::*;

/// The profiler's entries for the victim's commands during `work`.
pub async fn commands(
    stage: &Stage,
    work: impl Future<Output = Test>,
) -> anyhow::Result<Vec<Document>> {
    let entries = stage.db.collection::<Document>("system.profile");
    entries.drop().await?;
    stage.db.create_collection("system.profile").capped(true).size(64 << 20).await?;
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
