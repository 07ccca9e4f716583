//! A handler whose mail can never be enqueued is not tried again.

use anyhow::Context as _;

use super::*;

#[tokio::test]
async fn what_is_wrong_with_the_mail_itself_is_fatal_at_once() -> Test {
    let (place, kit) = setup().await;
    let outbox = outbox(&place, kit.clock()).await?;
    let confirm = async |(), e: Note, _| {
        let mail = match e.label.as_str() {
            "a1" => hello("x").to("ada.example.com").build()?,
            "a2" => hello("x").from("shop").build().context("in other words")?,
            "a3" => hello("x").header("Bad Name", "x").build()?,
            "a4" => hello("x").text("x".repeat(300 << 10)).build()?,
            _ => hello("x").build()?,
        };
        Ok(vec![mail])
    };
    kit.subscribe(outbox.subscriber("s", ()).on(confirm)).await?;
    publish(kit.bus(), ["a1", "a2", "a3", "a4", "a5"]).await?;
    let report = kit.drain().await?;
    assert_eq!((report.dead, report.retried, outbox.stats().await?.due), (4, 0, 1));
    Ok(())
}

#[tokio::test]
async fn what_a_deploy_can_repair_is_retried() -> Test {
    let (place, kit) = setup().await;
    let store = place.outbox_store(kit.clock());
    let open = |queue| Outbox::builder(store.clone()).queue(queue);
    open("sealed").codec(AesGcm::new(&[1; 32])?).await?;
    let without_codec = open("sealed").sender("shop@example.com").await?;
    let without_sender = open("plain").await?;
    let confirm = async |(), _: Note, _| Ok(vec![hello("x").build()?]);
    kit.subscribe(without_codec.subscriber("s", ()).on(confirm)).await?;
    kit.subscribe(without_sender.subscriber("t", ()).on(confirm)).await?;
    publish(kit.bus(), ["a1"]).await?;
    let report = kit.drain().await?;
    assert_eq!((report.dead, report.retried), (0, 2));
    Ok(())
}
