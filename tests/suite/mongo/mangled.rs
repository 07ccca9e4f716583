//! Deliveries and events whose documents do not decode.

use super::*;

#[tokio::test]
async fn whichever_field_is_mangled_other_keys_go_on_and_the_list_names_it() -> Test {
    let (db, bus) = setup().await;
    let log = Log::default();
    let worker = bus.worker().subscribe(recorder("s", &log)).register().await?;
    let damage = [
        ("bytes", doc! { "$set": { "bytes": -1 } }, DeliveryState::Held),
        ("createdAt", doc! { "$unset": { "createdAt": "" } }, DeliveryState::Held),
        ("crashes", doc! { "$set": { "crashes": [], "failures": "none" } }, DeliveryState::Held),
        // No claim finds these, so they wait for an operator.
        ("dueAt", doc! { "$set": { "dueAt": "soon" } }, DeliveryState::Pending),
        ("suspect", doc! { "$set": { "suspect": "no" } }, DeliveryState::Pending),
        ("type", doc! { "$set": { "type": 7 } }, DeliveryState::Pending),
    ];
    for (field, change, _) in &damage {
        publish(&bus, series(field, 2)).await?;
        let head = doc! { "route": format!("k:{field}"), "sequence": 1 };
        collection(&db, "deliveries").update_one(head, change.clone()).await?;
    }
    publish(&bus, ["event1", "route1", "sound1", "sound2"]).await?;
    let no_route = doc! { "$set": { "route": 7 } };
    collection(&db, "deliveries").update_one(doc! { "route": "k:route" }, no_route).await?;
    let no_headers = doc! { "$set": { "headers": 7 } };
    collection(&db, "events").update_one(doc! { "key": "event" }, no_headers).await?;

    tokio::time::timeout(PATIENCE, worker.drain()).await??;
    assert_eq!(log.all(), ["sound1", "sound2"]);
    assert_eq!(deliveries(&bus).await.len(), 16);
    let expected = damage.iter().map(|(field, _, state)| (*field, *field, *state));
    for (key, field, state) in expected.chain([("event", "headers", DeliveryState::Held)]) {
        let head = bus.operator().list(&Deliveries::of("s").key(key)).await?.items.remove(0);
        let failure = head.failures.last().expect(key);
        assert_eq!((head.state, failure.code.as_str()), (state, "unreadable"), "{key}");
        assert!(failure.message.contains(field), "{failure}");
    }
    Ok(())
}
