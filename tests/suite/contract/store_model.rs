//! What the protocol counts on in MongoDB. The simulation runs on the memory store, which must not drift from that.

use std::pin::pin;

use tokio::time::timeout;

use super::*;

async fn transaction(place: &Place) -> Session {
    let mut session = place.session().await;
    rig::begin_at_snapshot(&mut session).await;
    session
}

async fn stored(place: &Place, id: &str) -> Option<String> {
    place.get(&mut place.session().await, id).await.unwrap()
}

#[tokio::test]
async fn a_transaction_reads_one_snapshot_and_its_own_writes() -> Test {
    let place = Place::new().await;
    place.put(&mut place.session().await, "a", "old").await?;
    let mut reader = transaction(&place).await;
    place.put(&mut place.session().await, "b", "before its first call").await?;
    assert_eq!(place.get(&mut reader, "b").await?.unwrap(), "before its first call");

    place.put(&mut place.session().await, "a", "new").await?;
    place.put(&mut place.session().await, "c", "new").await?;
    place.put(&mut reader, "d", "own").await?;
    assert_eq!(place.get(&mut reader, "a").await?.unwrap(), "old");
    assert_eq!(place.get(&mut reader, "c").await?, None);
    assert_eq!(place.get(&mut reader, "d").await?.unwrap(), "own");
    assert_eq!(stored(&place, "d").await, None);
    // What it has only read does not make it conflict.
    rig::commit(&mut reader).await?;
    assert_eq!(stored(&place, "d").await.unwrap(), "own");
    Ok(())
}

#[tokio::test]
async fn the_second_writer_of_a_row_fails_at_once_and_loses_its_whole_transaction() -> Test {
    let place = Place::new().await;
    for has_first_committed in [false, true] {
        let (mut first, mut second) = (transaction(&place).await, transaction(&place).await);
        place.put(&mut second, "other", "second").await?;
        place.put(&mut first, "row", &has_first_committed.to_string()).await?;
        if has_first_committed {
            rig::commit(&mut first).await?;
        }
        assert!(place.put(&mut second, "row", "second").await.unwrap_err().is_transient());
        assert!(place.get(&mut second, "other").await.unwrap_err().is_transient());
        assert!(rig::commit(&mut second).await.unwrap_err().is_transient());
        if !has_first_committed {
            rig::commit(&mut first).await?;
        }
        assert_eq!(stored(&place, "row").await, Some(has_first_committed.to_string()));
        assert_eq!(stored(&place, "other").await, None);
    }
    Ok(())
}

#[tokio::test]
async fn a_plain_write_waits_until_a_transaction_commits_aborts_or_is_killed() -> Test {
    let place = Place::new().await;
    for ending in ["commit", "abort", "kill"] {
        place.put(&mut place.session().await, ending, "old").await?;
        let (mut holder, mut plain) = (transaction(&place).await, place.session().await);
        place.put(&mut holder, ending, "holder").await?;
        place.put(&mut holder, &format!("{ending} witness"), "holder").await?;
        let mut write = pin!(place.put(&mut plain, ending, "plain"));
        assert!(
            timeout(200 * MILLI, &mut write).await.is_err(),
            "it has not waited for the {ending}"
        );
        assert_eq!(stored(&place, ending).await.unwrap(), "old", "a read does not wait");
        match ending {
            "commit" => rig::commit(&mut holder).await?,
            "abort" => rig::abort(&mut holder).await,
            _ => place.kill(&holder).await,
        }
        write.await?;
        assert_eq!(stored(&place, ending).await.unwrap(), "plain");
        if ending == "kill" {
            assert!(rig::commit(&mut holder).await.unwrap_err().is_transient());
        }
        assert_eq!(
            stored(&place, &format!("{ending} witness")).await.is_some(),
            ending == "commit"
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_hint_brings_work_from_another_process_and_a_poll_makes_up_for_a_lost_one() -> Test {
    for has_hints in [true, false] {
        let (place, kit) = setup().await;
        let log = Log::default();
        let builder = kit.bus().worker().subscribe(recorder("s", &log));
        let builder = match has_hints {
            true => builder.poll_interval(HOUR),
            false => builder.poll_interval(50 * MILLI).without_change_stream(),
        };
        let running = Running::start(builder.register().await?);
        let other = peer(&place, &kit).await;
        // The first may be found by the worker's first scan.
        for label in ["a1", "b1", "c1"] {
            publish(other.bus(), [label]).await?;
            log.has(label).await;
        }
        running.stop().await;
    }
    Ok(())
}

#[tokio::test]
async fn the_intake_is_adopted_in_the_order_of_its_inserts_and_not_of_their_commits() -> Test {
    let (place, kit) = setup().await;
    let log = Log::default();
    kit.subscribe(recorder("s", &log)).await?;
    let mut slow = transaction(&place).await;
    place.insert_arrival(&mut slow, arrival("a1")).await?;
    place.insert_arrival(&mut place.session().await, arrival("a2")).await?;
    let mut unfinished = transaction(&place).await;
    place.insert_arrival(&mut unfinished, arrival("a3")).await?;
    rig::commit(&mut slow).await?;
    kit.drain().await?;
    assert_eq!(log.all(), ["a1", "a2"]);
    rig::abort(&mut unfinished).await;
    Ok(())
}
