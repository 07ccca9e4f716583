//! The order of the intake's documents, and those that are set aside. `mongo::intake` has what only MongoDB can store.

use mongodb::bson::{Bson, Document, doc};

use super::*;

async fn insert(place: &Place, documents: impl IntoIterator<Item = Document>) -> Test {
    for document in documents {
        place.insert_arrival(&mut place.session().await, document).await?;
    }
    Ok(())
}

fn malformed(label: &str) -> Document {
    with(arrival(label), doc! { "payload": f64::NAN })
}

#[tokio::test]
async fn a_document_that_is_set_aside_holds_back_only_its_key_until_it_is_discarded() -> Test {
    let (place, kit) = setup().await;
    let (log, ops) = (Log::default(), kit.bus().operator());
    kit.subscribe(recorder("s", &log)).await?;
    insert(&place, [arrival("a1"), malformed("a2"), arrival("a3"), arrival("b1"), malformed("7")])
        .await?;
    kit.drain().await?;
    insert(&place, [arrival("a4"), arrival("b2"), arrival("8")]).await?;
    kit.drain().await?;
    assert_eq!(log.sorted(), ["8", "a1", "b1", "b2"]);

    let of_key = ops.intake(Some("a")).await?;
    assert_eq!((of_key.waiting, of_key.held, of_key.set_aside), (2, 2, 1));
    let [obstacle] = &of_key.obstacles[..] else { panic!("{of_key:?}") };
    assert_eq!((obstacle.kind, &obstacle.id), (ObstacleKind::SetAside, &of_key.examples[0].id));
    let first = ops.set_aside(SetAsideFilter::All).limit(1).await?;
    let second = ops.set_aside(SetAsideFilter::All).after(first.next).await?;
    let mut listed = Vec::from_iter(
        first.items.iter().chain(&second.items).map(|it| (it.key.as_deref(), it.holds_key)),
    );
    listed.sort();
    assert_eq!(listed, [(None, false), (Some("a"), true)]);

    // It has not been repaired, so it is set aside again, and nothing passes it meanwhile.
    assert_eq!(ops.retry_set_aside(SetAsideFilter::Key("a".into())).await?, 1);
    assert_eq!(ops.intake(Some("a")).await?.set_aside, 0);
    kit.drain().await?;
    assert_eq!((log.of_key("a"), ops.intake(Some("a")).await?.set_aside), (series("a", 1), 1));

    assert_eq!(ops.discard_set_aside(SetAsideFilter::Id(obstacle.id.clone())).await?, 1);
    kit.drain().await?;
    assert_eq!(log.of_key("a"), ["a1", "a3", "a4"]);
    assert_eq!(ops.discard_set_aside(SetAsideFilter::All).await?, 1);
    assert_eq!(ops.intake(None).await?, Intake::default());
    Ok(())
}

#[tokio::test]
async fn a_reused_id_holds_back_its_key_in_the_same_page() -> Test {
    let (place, kit) = setup().await;
    let log = Log::default();
    kit.subscribe(recorder("s", &log)).await?;
    let with_id = |label| with(arrival(label), doc! { "id": "taken" });
    insert(&place, [with_id("a1"), with_id("a1"), with_id("a2"), arrival("a3"), arrival("b1")])
        .await?;
    kit.drain().await?;
    assert_eq!(log.sorted(), ["a1", "b1"]);
    let intake = kit.bus().operator().intake(None).await?;
    assert!(intake.held == 1 && intake.examples[0].reason.contains("other content"), "{intake:?}");
    Ok(())
}

#[tokio::test]
async fn a_timer_waits_only_for_its_own_keys_documents() -> Test {
    let (place, kit) = setup().await;
    insert(&place, [malformed("a1")]).await?;
    for label in ["a9", "b9"] {
        kit.bus().transaction(async |tx| tx.set_timer("t", DAY, memo(label)).await).await?;
    }
    kit.clock().advance(2 * DAY);
    kit.drain().await?;
    assert_eq!(kit.published::<Memo>().await, [memo("b9")]);
    kit.bus().operator().discard_set_aside(SetAsideFilter::Key("a".into())).await?;
    kit.drain().await?;
    kit.assert_published_once(|it: &Memo| it.label == "a9").await;
    Ok(())
}

#[tokio::test]
async fn a_key_keeps_its_order_across_tenants_and_spellings() -> Test {
    let (place, kit) = setup().await;
    let log = Log::default();
    kit.subscribe(recorder("s", &log)).await?;
    // Five of these fill a page, so the later tenant gets its turn while the key has earlier documents.
    let padding = "x".repeat(200_000);
    let spellings = [Bson::Int32(7), "7".into(), Bson::Double(7.0), Bson::Int64(7)];
    let documents =
        series("a", 14).into_iter().zip(spellings.iter().cycle()).map(|(label, key)| {
            let tenant = if label == "a14" { "early" } else { "late" };
            with(arrival(&label), doc! { "key": key, "tenant": tenant, "_padding": &padding })
        });
    insert(&place, documents.chain([with(arrival("b1"), doc! { "key": "007" })])).await?;
    assert_eq!(kit.bus().operator().intake(Some("007")).await?.waiting, 1);
    kit.drain().await?;
    assert_eq!(log.of_key("a"), series("a", 14));
    Ok(())
}
