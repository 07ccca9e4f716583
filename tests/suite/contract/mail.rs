//! The outbox in transactions, and promise 9 on each store.

use relaybus::mail::audit::{About, Stage};
use relaybus::mail::transport::MemoryTransport;
use relaybus::mail::*;
use relaybus::testing::outbox_contract;

use super::*;
use crate::mail::{Gated, hello};

fn outbox(place: &Place, clock: &ManualClock) -> OutboxBuilder<Session> {
    Outbox::builder(place.outbox_store(clock)).sender("shop@example.com")
}

#[tokio::test]
async fn the_store_keeps_the_outbox_contract() -> Test {
    let (place, clock) = (Place::new().await, ManualClock::new());
    Ok(outbox_contract::check(place.outbox_store(&clock), clock).await?)
}

#[tokio::test]
async fn a_mail_and_its_audit_entry_follow_the_callers_transaction() -> Test {
    let ((place, kit), sent) = (setup().await, MemoryTransport::new());
    let outbox = outbox(&place, kit.clock()).audit(place.audit_sink()).await?;
    let keyed = |subject| hello(subject).idempotency_key("k").correlation_id("c").build().unwrap();
    let mut session = place.session().await;
    assert!(matches!(
        outbox.enqueue(&mut session, keyed("never")).await,
        Err(Error::NoTransaction)
    ));
    rig::begin(&mut session).await;
    outbox.enqueue(&mut session, keyed("rolled back")).await?;
    rig::abort(&mut session).await;
    assert_eq!(outbox.trail(About::Correlation("c".into())).await?, []);

    let id = outbox.send(keyed("kept")).await?.id;
    let work = kit.bus().transaction(async |tx| {
        assert!(outbox.enqueue(tx.session(), keyed("kept")).await?.duplicate);
        assert!(matches!(
            outbox.enqueue(tx.session(), keyed("other")).await,
            Err(Error::KeyReused { .. })
        ));
        outbox.enqueue(tx.session(), hello("second").build()?).await?;
        place.write(tx.session(), "still commits").await
    });
    work.await?;
    assert_eq!(Worker::from(outbox.worker(sent.clone())).drain().await?.completed, 2);
    assert_eq!(place.written().await, ["still commits"]);
    assert!(outbox.send(keyed("kept")).await?.duplicate, "even though its data is gone");
    let stages =
        Vec::from_iter(outbox.trail(About::Job(id)).await?.iter().map(|entry| entry.stage));
    assert_eq!(stages, [Stage::Queued, Stage::Rendered, Stage::Submitted, Stage::Accepted]);
    Ok(())
}

#[tokio::test]
async fn a_mail_subscriber_enqueues_each_mail_once() -> Test {
    let ((place, kit), sent) = (setup().await, MemoryTransport::new());
    let outbox = outbox(&place, kit.clock()).codec(AesGcm::new(&[7; 32])?).await?;
    let twice = async |(), e: Note, _| Ok(vec![hello(&e.label).build()?, hello(&e.label).build()?]);
    kit.subscribe(outbox.subscriber("s", ()).on(twice)).await?;
    kit.add(outbox.worker(sent.clone())).await;
    kit.bus()
        .transaction(async |tx| tx.publish(note("a1")).id("e").correlation_id("c").await)
        .await?;
    kit.fail_next_commits(2);
    assert_eq!(kit.drain().await?.completed, 3);

    assert_eq!(sent.sent().len(), 2);
    let job = outbox.get(&sent.sent()[0].job).await?.unwrap();
    let origin = (job.event_id.as_deref(), job.subscriber.as_deref(), job.correlation_id.as_str());
    assert_eq!((origin, job.sealed, job.data.is_none()), ((Some("e"), Some("s"), "c"), true, true));
    Ok(())
}

/// A worker that is stuck at one step, and a second process whose clock is past the lease.
async fn frozen_at(
    step: &'static str,
) -> anyhow::Result<(Place, Outbox<Session>, JobId, Log, Running)> {
    let (place, clock, log) = (Place::new().await, ManualClock::new(), Log::default());
    let frozen = outbox(&place, &clock).await?;
    let id = frozen.send(hello("x").build()?).await?.id;
    let running =
        Running::start(frozen.worker(Gated { log: log.clone(), waits_at: step }).concurrency(1));
    log.has(step).await;
    let other = outbox(&place, &ManualClock::at(clock.now() + MINUTE)).await?;
    Ok((place, other, id, log, running))
}

#[tokio::test]
async fn a_worker_that_lost_its_lease_before_the_checkpoint_hangs_up() -> Test {
    let (_place, other, _, log, running) = frozen_at("prepare").await?;
    assert_eq!(Worker::from(other.worker(MemoryTransport::new())).drain().await?.completed, 1);
    log.push("go");
    log.has("hung up").await;
    assert_eq!(running.stop().await.completed, 0);
    assert_eq!(log.count("hand over"), 0);
    Ok(())
}

#[tokio::test]
async fn a_late_receipt_settles_the_doubt() -> Test {
    let (_place, other, id, log, running) = frozen_at("hand over").await?;
    let (sent, state) =
        (MemoryTransport::new(), async || other.get(&id).await.unwrap().unwrap().state());
    assert_eq!(state().await, JobState::Sending);
    assert_eq!(Worker::from(other.worker(sent.clone())).drain().await?.dead, 1);
    assert_eq!((state().await, sent.sent().len()), (JobState::DeliveryUnknown, 0));
    log.push("go");
    assert_eq!(running.stop().await.completed, 1);
    assert_eq!(state().await, JobState::Accepted);
    Ok(())
}

#[tokio::test]
async fn a_rate_limit_is_shared_by_all_workers() -> Test {
    let (place, clock, sent) = (Place::new().await, ManualClock::new(), MemoryTransport::new());
    let outboxes = [outbox(&place, &clock).await?, outbox(&place, &clock).await?];
    outboxes[0].send_all(vec![hello("x").build()?; 5]).await?;
    let limited = |outbox: &Outbox<_>| {
        Running::start(outbox.worker(sent.clone()).rate_limit(1, HOUR).poll_interval(20 * MILLI))
    };
    let mut workers = Vec::new();
    for hour in 1..=3 {
        workers.push(limited(&outboxes[hour % 2]));
        eventually(hour, async || sent.sent().len()).await;
        workers.push(limited(&outboxes[(hour + 1) % 2]));
        tokio::time::sleep(200 * MILLI).await;
        assert_eq!(sent.sent().len(), hour);
        for worker in workers.drain(..) {
            worker.stop().await;
        }
        clock.advance(HOUR);
    }
    Ok(())
}
