//! Events without a Rust type, and subscribers to patterns.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::*;

async fn publish_json(kit: &Kit, names: impl IntoIterator<Item: Into<String>>) -> Test {
    let drafts =
        Vec::from_iter(names.into_iter().map(|name| Draft::json(name, json!({ "n": 1 })).key("k")));
    Ok(kit.bus().transaction(async |tx| tx.publish_all(drafts).await.map(drop)).await?)
}

fn with_pattern(subscriber: Subscriber<Log>, pattern: &'static str) -> Subscriber<Log> {
    subscriber.on_matching(pattern, async move |log: Log, _: Value, cx: Context| {
        log.push(format!("{} by {pattern}", cx.event_type()));
        Ok(())
    })
}

#[tokio::test]
async fn each_event_goes_to_its_narrowest_handler_in_the_order_of_its_key() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let patterns = ["*", "order.*", "order.line.*", "order.paid"];
    kit.subscribe(patterns.into_iter().fold(recorder("s", &log), with_pattern)).await?;
    publish_json(&kit, ["order.line.added", "order", "order.paid", "order.placed"]).await?;
    publish(kit.bus(), ["k1"]).await?;
    kit.bus().transaction(async |tx| tx.publish(memo("k2")).await).await?;
    kit.drain().await?;
    let expected = [
        "order.line.added by order.line.*",
        "order by *",
        "order.paid by order.paid",
        "order.placed by order.*",
        "k1",
        "memo by *",
    ];
    assert_eq!(log.all(), expected);
    for (name, count) in [("order.placed", 1), ("order.*", 3), ("*", 6)] {
        let listed = kit.bus().operator().list(&Deliveries::of("s").event_type(name)).await?;
        assert_eq!(listed.items.len(), count, "{name}");
    }
    Ok(())
}

#[tokio::test]
async fn a_pattern_takes_any_number_of_types_in_batches_and_transactions() -> Test {
    let (place, kit) = setup().await;
    let log = Log::default();
    let batches = Subscriber::new("s", log.clone()).on_batch_matching(
        "t*",
        async |log: Log, batch: Vec<(Value, Context)>| {
            log.push(batch.len().to_string());
            Ok(())
        },
    );
    let writing = TxSubscriber::new("tx", place.clone())
        .on_matching("t1*", async |place: Place, _: Value, cx: Context, tx: &mut Tx<Session>| {
            Ok(place.write(tx.session(), cx.event_type()).await?)
        })
        .on_batch_matching(
            "t2*",
            async |place: Place, batch: Vec<(Value, Context)>, tx: &mut Tx<Session>| {
                for (_, cx) in batch {
                    place.write(tx.session(), cx.event_type()).await?;
                }
                Ok(())
            },
        );
    kit.subscribe(batches).await?;
    kit.subscribe(writing).await?;
    publish_json(&kit, series("t", 250)).await?;
    kit.drain().await?;
    assert_eq!(log.all(), ["250"]);
    let mut expected = series("t", 250);
    expected.retain(|name| name.starts_with("t1") || name.starts_with("t2"));
    assert_eq!(place.written().await, expected);
    Ok(())
}

#[tokio::test]
async fn a_pattern_is_replayed_paused_and_removed() -> Test {
    let (_place, kit) = setup().await;
    let (log, ops) = (Log::default(), kit.bus().operator());
    publish_json(&kit, ["order.placed", "user.joined", "order.paid"]).await?;
    kit.subscribe(with_pattern(Subscriber::new("s", log.clone()), "order.*").with_history())
        .await?;
    assert_eq!(ops.replay("s").await?.added, 2);
    kit.drain().await?;
    assert_eq!(log.all(), ["order.placed by order.*", "order.paid by order.*"]);

    ops.pause_event_type("s", "order.*").await?;
    publish_json(&kit, ["order.shipped"]).await?;
    assert_eq!(kit.drain().await?.completed, 0);
    assert_eq!(ops.why("s", "k").await?.obstacles[0].kind, ObstacleKind::Paused);
    assert!(
        ops.pause_event_type("s", "order.shipped")
            .await
            .unwrap_err()
            .to_string()
            .contains("order.*")
    );
    assert_eq!(ops.remove_event_type("s", "order.*").await?.changed, 1);
    publish_json(&kit, ["order.shipped"]).await?;
    assert_eq!(ops.stats("s").await?.pending, 0);
    Ok(())
}

#[tokio::test]
async fn a_deploy_from_names_to_a_pattern_strands_nothing() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    drop(worker(&kit, with_pattern(recorder("s", &log), "order.*")).await);
    publish(kit.bus(), ["k1"]).await?;
    publish_json(&kit, ["order.placed"]).await?;
    worker(&kit, with_pattern(Subscriber::new("s", log.clone()), "*")).await.drain().await?;
    assert_eq!(log.all(), ["note by *", "order.placed by *"]);
    Ok(())
}

#[tokio::test]
async fn json_arrives_as_it_was_written_or_is_refused() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    let raw = Subscriber::new("s", log.clone()).on_matching(
        " * ",
        async |log: Log, _: Value, cx: Context| {
            log.push(cx.payload_json());
            Ok(())
        },
    );
    kit.subscribe(raw).await?;
    let publish = async |name: &str, json: &str| {
        let draft = Draft::json(name, json).id("same");
        kit.bus().transaction(async |tx| tx.publish(draft).await).await
    };
    let text = r#"{"b": 123456789012345678901234567890, "a": 0.10}"#;
    assert!(
        !publish("big", text).await?.duplicate
            && publish("big", &text.replace(' ', "")).await?.duplicate
    );
    kit.drain().await?;
    assert_eq!(log.all(), [text]);
    for (name, json, cause) in [
        ("a b", "1", "only ASCII"),
        ("a*", "1", "only ASCII"),
        ("a", "{'a': 1}", "line 1 column 2"),
    ] {
        let error = publish(name, json).await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let error = kit.subscribe(with_pattern(Subscriber::new("t", log), "*.paid")).await.unwrap_err();
    assert!(error.to_string().contains("only at its end"), "{error}");
    Ok(())
}

#[tokio::test]
async fn a_renamed_event_waits_for_the_deploy_that_knows_its_new_field_even_beside_a_pattern()
-> Test {
    #[derive(Serialize, Deserialize)]
    struct Priced {
        label: String,
        currency: Option<String>,
    }

    impl Event for Priced {
        const NAME: &str = "note.v2";
        const FORMER_NAMES: &[&str] = &["note"];
    }

    let (_place, kit) = setup().await;
    let log = Log::default();
    let old = worker(&kit, with_pattern(recorder("s", &log), "*")).await;
    let priced = || Priced { label: "1".into(), currency: Some("JPY".into()) };
    kit.bus().transaction(async |tx| tx.publish(priced()).await).await?;
    assert_eq!(old.drain().await?.completed, 0);
    let new = Subscriber::new("s", log.clone()).on(async |log: Log, e: Priced, _| {
        log.push(e.currency.unwrap_or_default());
        Ok(())
    });
    worker(&kit, new).await.drain().await?;
    assert_eq!(log.all(), ["JPY"]);
    Ok(())
}

#[tokio::test]
async fn narrowing_a_pattern_keeps_what_is_still_wanted() -> Test {
    let (_place, kit) = setup().await;
    let log = Log::default();
    drop(worker(&kit, with_pattern(Subscriber::new("s", Log::default()), "*")).await);
    publish(kit.bus(), ["a1"]).await?;
    kit.bus().transaction(async |tx| tx.publish(memo("a2")).await).await?;
    publish(kit.bus(), ["a3"]).await?;
    let narrow = worker(&kit, recorder("s", &log)).await;
    assert_eq!(kit.bus().operator().remove_event_type("s", "*").await?.changed, 1);
    narrow.drain().await?;
    assert_eq!(log.all(), ["a1", "a3"]);

    kit.bus().operator().replay("s").rerun().await?;
    narrow.drain().await?;
    assert_eq!(log.all()[2..], ["a1", "a3"]);
    Ok(())
}
