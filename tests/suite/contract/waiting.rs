//! Waiting until a subscriber has handled an event.

use super::*;

#[tokio::test]
async fn a_request_reads_its_own_write_or_is_told_why_not() -> Test {
    let (place, kit) = setup().await;
    let (bus, log) = (kit.bus(), Log::default());
    let gated = scripted_tx(&place, &log, async |label, _, log| {
        log.has("go").await;
        if label == "bad" { Err(HandlerError::fatal("no")) } else { Ok(()) }
    });
    let running = Running::start(worker(&kit, gated).await);
    for label in ["good", "bad"] {
        bus.transaction(async |tx| tx.publish(note(label)).id(label).await).await?;
    }
    let refusal = async |subscriber, id, deadline| match bus
        .wait_until_handled(subscriber, id, deadline)
        .await
    {
        Err(Error::NotHandled { is_pending, problem, .. }) => (is_pending, problem),
        other => panic!("{other:?}"),
    };
    assert!(
        refusal("s", "good", 50 * MILLI).await.0 && refusal("s", "unknown", 50 * MILLI).await.0
    );
    assert!(!refusal("other", "good", PATIENCE).await.0);

    let (handled, ()) =
        tokio::join!(bus.wait_until_handled("s", "good", PATIENCE), async { log.push("go") });
    handled?;
    assert_eq!(place.written().await, ["good"]);
    assert_eq!(
        refusal("s", "bad", PATIENCE).await,
        (false, "its delivery is held; `relaybus event` shows why".into())
    );
    running.stop().await;
    Ok(())
}
