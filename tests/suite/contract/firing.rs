//! What holds alike for timers, ticks and the documents of the intake.

use std::time::Duration;

use mongodb::bson::doc;
use serde_json::json;

use super::*;

#[derive(Clone, Copy, Debug)]
enum Origin {
    Timer,
    Schedule,
    Intake,
}

const ORIGINS: [Origin; 3] = [Origin::Timer, Origin::Schedule, Origin::Intake];

/// Stores something that becomes a note within a day, and only one before the clock has moved by another.
async fn store(
    place: &Place,
    kit: &Kit,
    origin: Origin,
    label: &str,
    tenant: &str,
    bytes: usize,
) -> Test {
    let (key, padding) = (key_of(label).unwrap(), "x".repeat(bytes));
    let draft = Draft::json(Note::NAME, json!({ "label": label, "padding": padding }))
        .key(key)
        .tenant(tenant);
    let bus = kit.bus();
    match origin {
        Origin::Timer => {
            bus.transaction(async |tx| tx.set_timer("t", Duration::ZERO, draft).await).await?
        }
        Origin::Schedule => {
            bus.transaction(async |tx| tx.set_schedule(Schedule::every(label, DAY, draft)).await)
                .await?
        }
        Origin::Intake => {
            let document = with(arrival(label), doc! { "tenant": tenant, "_padding": padding });
            place.insert_arrival(&mut place.session().await, document).await?
        }
    }
    Ok(())
}

/// In the order of their ids, which is that of their making.
async fn fired(kit: &Kit) -> Vec<String> {
    let mut events = kit.bus().operator().events(&Events::all()).await.unwrap().items;
    events.sort_by(|a, b| a.id.cmp(&b.id));
    events.into_iter().filter_map(|event| event.key).collect()
}

#[tokio::test]
async fn another_tenant_passes_a_backlog() -> Test {
    for origin in ORIGINS {
        let (place, kit) = setup().await;
        // Five of these fill a page.
        for label in spread("k", 16) {
            store(&place, &kit, origin, &label, "flooding", 200_000).await?;
        }
        kit.clock().advance(MILLI);
        store(&place, &kit, origin, "quiet1", "another", 0).await?;
        kit.clock().advance(DAY - MILLI);
        kit.drain().await?;
        let keys = fired(&kit).await;
        let position = keys.iter().position(|key| key == "quiet");
        assert!(keys.len() == 17 && position <= Some(10), "{origin:?}: {keys:?}");
    }
    Ok(())
}

#[tokio::test]
async fn only_the_keys_that_are_locked_wait() -> Test {
    for origin in ORIGINS {
        let (place, kit) = setup().await;
        let (locked, free) = (spread("k", 6), ["a1", "k3-x1", "z1"].map(String::from));
        for label in locked.iter().chain(&free) {
            store(&place, &kit, origin, label, "t", 0).await?;
        }
        let mut session = place.session().await;
        rig::begin(&mut session).await;
        kit.bus().join(&mut session).publish_all(locked.iter().map(memo)).await?;
        kit.clock().advance(DAY);
        kit.drain().await?;
        let mut keys = fired(&kit).await;
        keys.sort();
        assert_eq!(keys, ["a", "k3-x", "z"], "{origin:?}");
        rig::commit(&mut session).await?;
        kit.drain().await?;
        assert_eq!(kit.published::<Note>().await.len(), 9, "{origin:?}");
    }
    Ok(())
}

#[tokio::test]
async fn drains_that_meet_at_keys_which_cannot_fire_come_to_an_end() -> Test {
    let (place, kit) = setup().await;
    let malformed = with(arrival("a1"), doc! { "payload": f64::NAN });
    place.insert_arrival(&mut place.session().await, malformed).await?;
    for origin in ORIGINS {
        store(&place, &kit, origin, "a2", "t", 0).await?;
    }
    kit.clock().advance(DAY);
    kit.bus().transaction(async |tx| tx.set_timer("t", Duration::ZERO, note("a3")).await).await?;
    let peers = [peer(&place, &kit).await, peer(&place, &kit).await];
    for _ in 0..3 {
        let drains = async { tokio::try_join!(kit.drain(), peers[0].drain(), peers[1].drain()) };
        tokio::time::timeout(PATIENCE, drains).await??;
    }
    assert_eq!(fired(&kit).await, ["a"], "only the tick does not wait for the intake");
    Ok(())
}
