//! The outbox in transactions, and promise 9 on each store.

mod invalid;
mod needs;
mod policy;
mod repair;

use std::sync::Arc;

use relaybus::mail::audit::{About, Stage};
use relaybus::mail::store::OutboxStore;
use relaybus::mail::transport::{MemoryTransport, SendError, SendErrorKind};
use relaybus::mail::*;
use relaybus::testing::outbox_contract;

use super::*;
use crate::mail::{Gated, hello};

fn outbox(place: &Place, clock: &ManualClock) -> OutboxBuilder<Session> {
    Outbox::builder(place.outbox_store(clock)).sender("shop@example.com")
}

/// One queue, which any number of processes can open.
struct Office {
    place: Place,
    clock: ManualClock,
    store: Arc<dyn OutboxStore<Session = Session>>,
    open: Box<dyn Fn() -> OutboxBuilder<Session>>,
}

impl Office {
    async fn new() -> Self {
        let place = Place::new().await;
        let clock = ManualClock::new();
        let store = place.outbox_store(&clock);
        let shared = store.clone();
        let open = Box::new(move || Outbox::builder(shared.clone()));
        Self { place, clock, store: Arc::new(store), open }
    }

    fn process(&self) -> OutboxBuilder<Session> {
        (self.open)().sender("shop@example.com")
    }
}

async fn drain(worker: MailWorker<Session>) -> Report {
    Worker::from(worker).drain().await.unwrap()
}

async fn send(outbox: &Outbox<Session>, mail: MailBuilder) -> JobId {
    outbox.send(mail.build().unwrap()).await.unwrap().id
}

async fn job(outbox: &Outbox<Session>, id: &JobId) -> Job {
    outbox.get(id).await.unwrap().unwrap()
}

/// Sends a mail, and has the transport refuse it.
async fn refused(outbox: &Outbox<Session>, mail: MailBuilder, kind: SendErrorKind) -> JobId {
    let id = send(outbox, mail).await;
    let transport = MemoryTransport::new();
    let error = SendError::new(kind, "no");
    transport.fail_next(if kind == SendErrorKind::Temporary { error.about_mail() } else { error });
    drain(outbox.worker(transport)).await;
    id
}

#[tokio::test]
async fn the_store_keeps_the_outbox_contract() -> Test {
    let place = Place::new().await;
    let clock = ManualClock::new();
    Ok(outbox_contract::check(place.outbox_store(&clock), clock).await?)
}

#[tokio::test]
async fn a_mail_and_its_audit_entry_follow_the_callers_transaction() -> Test {
    let (place, kit) = setup().await;
    let sent = MemoryTransport::new();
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
    let (place, kit) = setup().await;
    let sent = MemoryTransport::new();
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
    let place = Place::new().await;
    let clock = ManualClock::new();
    let log = Log::default();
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
    let sent = MemoryTransport::new();
    let state = async || other.get(&id).await.unwrap().unwrap().state();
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
    let place = Place::new().await;
    let clock = ManualClock::new();
    let sent = MemoryTransport::new();
    let outboxes = [outbox(&place, &clock).await?, outbox(&place, &clock).await?];
    outboxes[0].send_all(vec![hello("x").build()?; 5]).await?;
    let limited = |outbox: &Outbox<_>| {
        Running::start(outbox.worker(sent.clone()).rate_limit(1, HOUR).poll_interval(20 * MILLI))
    };
    for hour in 1..=3 {
        let running = limited(&outboxes[hour % 2]);
        eventually(hour, async || sent.sent().len()).await;
        drain(outboxes[(hour + 1) % 2].worker(sent.clone()).rate_limit(1, HOUR)).await;
        running.stop().await;
        assert_eq!(sent.sent().len(), hour);
        clock.advance(HOUR);
    }
    Ok(())
}

#[tokio::test]
async fn an_event_id_that_is_used_again_after_its_purge_gets_its_own_mail() -> Test {
    let (place, kit) = setup().await;
    let sent = MemoryTransport::new();
    let outbox = outbox(&place, kit.clock()).await?;
    let confirm = async |(), e: Note, _| Ok(vec![hello(&e.label).build()?]);
    kit.subscribe(outbox.subscriber("s", ()).on(confirm)).await?;
    kit.add(outbox.worker(sent.clone())).await;
    for label in ["1", "1", "2"] {
        kit.bus().transaction(async |tx| tx.publish(note(label)).id("e").await).await?;
        assert_eq!(kit.drain().await?.completed, 2);
        kit.clock().advance(8 * DAY);
        assert_eq!(kit.bus().operator().purge(Retention::default()).await?.events, 1);
    }
    assert_eq!(sent.sent().len(), 3);
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_muted_handler_enqueues_nothing_from_another_thread_and_is_told_so() -> Test {
    let (place, kit) = setup().await;
    let log = Log::default();
    let outbox = outbox(&place, kit.clock()).await?;
    let lender = TxSubscriber::new("s", (outbox.clone(), log.clone())).on(
        async |(outbox, log): (Outbox<Session>, Log), _: Note, _, tx: &mut Tx<Session>| {
            let enqueue = outbox.enqueue(tx.session(), hello("x").build()?);
            let runtime = tokio::runtime::Handle::current();
            let enqueued = tokio::task::block_in_place(|| {
                std::thread::scope(|scope| {
                    scope.spawn(|| runtime.block_on(enqueue)).join().unwrap()
                })
            })?;
            log.push(format!("muted: {}", enqueued.muted));
            Ok(())
        },
    );
    kit.subscribe(lender).await?;
    publish(kit.bus(), ["1"]).await?;
    kit.drain().await?;
    kit.bus().operator().replay("s").rerun().await?;
    kit.drain().await?;
    assert_eq!(log.all(), ["muted: false", "muted: true"]);
    assert_eq!(outbox.stats().await?.due, 1);
    Ok(())
}

#[tokio::test]
async fn a_transaction_sends_by_itself_only_what_its_next_try_would_not_double() -> Test {
    let (place, kit) = setup().await;
    let outbox = outbox(&place, kit.clock()).await?;
    let keyless = kit.bus().transaction(async |_| outbox.send(hello("x").build()?).await).await;
    assert!(keyless.unwrap_err().to_string().contains("outbox.enqueue"));
    kit.fail_next_commits(2);
    let keyed = hello("x").idempotency_key("k").build()?;
    kit.bus().transaction(async |_| outbox.send(keyed.clone()).await).await?;
    assert_eq!(outbox.stats().await?.due, 1);
    Ok(())
}

#[tokio::test]
async fn mail_inherits_the_events_tenant_and_its_renderer_sees_that() -> Test {
    struct Branding;

    #[async_trait::async_trait]
    impl Renderer for Branding {
        async fn render(&self, request: RenderRequest<'_>) -> Result<Rendered, RenderError> {
            Ok(Rendered::default().subject(request.tenant.unwrap_or("none")).text("Hello."))
        }
    }

    let (place, kit) = setup().await;
    let outbox = outbox(&place, kit.clock()).await?;
    let mail = || Mail::template("hello", &note("x")).to("ada@example.com").build();
    kit.subscribe(
        outbox.subscriber("notices", ()).on(async move |(), _: Note, _| Ok(vec![mail()?])),
    )
    .await?;
    let by_hand = TxSubscriber::new("s", outbox.clone()).on(
        async move |outbox: Outbox<Session>, _: Note, _, tx: &mut Tx<Session>| {
            Ok(outbox.enqueue(tx.session(), mail()?).await.map(drop)?)
        },
    );
    kit.subscribe(by_hand).await?;
    publish_for(kit.bus(), "acme", ["1"]).await?;
    kit.drain().await?;
    let transport = MemoryTransport::new();
    drain(outbox.worker(transport.clone()).templates(Branding)).await;
    assert_eq!(Vec::from_iter(transport.sent().into_iter().map(|it| it.subject)), ["acme", "acme"]);
    Ok(())
}
