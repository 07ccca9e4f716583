//! An outbox on BullMQ, in a real Valkey.

#[cfg(feature = "cli")]
mod command;
mod foreign;
mod job_files;
mod lists;
mod server;

use ::bullmq::options::RedisConnectionOptions;
use ::bullmq::{Queue, QueueOptions};
use relaybus::mail::audit::About;
use relaybus::mail::store::BullMqOutbox;
use relaybus::testing::{TestBus, Valkey, outbox_contract};
use relaybus::{HandlerError, Subscriber};

use super::*;

struct Rig {
    valkey: Valkey,
    clock: ManualClock,
    outbox: Outbox<()>,
    /// The same queue, as any other program sees it.
    queue: Queue,
    transport: MemoryTransport,
}

impl Rig {
    async fn new() -> anyhow::Result<Self> {
        Self::with(|outbox| outbox).await
    }

    async fn with(
        set: impl FnOnce(OutboxBuilder<()>) -> OutboxBuilder<()>,
    ) -> anyhow::Result<Self> {
        let valkey = Valkey::start().await?;
        let clock = ManualClock::new();
        let store = BullMqOutbox::new(&valkey.url()).clock(clock.clone());
        let outbox = Outbox::builder(store.clone()).audit(store).sender("shop@example.com");
        let outbox = set(outbox).await?;
        let queue = queue_at(&valkey).await?;
        Ok(Self { valkey, clock, outbox, queue, transport: MemoryTransport::new() })
    }

    async fn send(&self, mail: MailBuilder) -> anyhow::Result<JobId> {
        self.clock.advance(MILLI);
        Ok(self.outbox.send(mail.build()?).await?.id)
    }

    /// The subjects of all that has been sent so far.
    async fn drain(&self) -> anyhow::Result<Vec<String>> {
        Worker::from(self.outbox.worker(self.transport.clone()).concurrency(1)).drain().await?;
        Ok(subjects(&self.transport))
    }

    async fn job(&self, id: impl Into<JobId>) -> Job {
        self.outbox.get(id).await.unwrap().unwrap()
    }

    async fn redis(&self, command: &mut redis::Cmd) -> anyhow::Result<()> {
        Ok(self.queue.connection().cmd(command).await?)
    }

    async fn configure(&self, setting: &str, value: &str) -> anyhow::Result<()> {
        self.redis(redis::cmd("CONFIG").arg("SET").arg(setting).arg(value)).await
    }

    /// One of the server's figures.
    async fn info(&self, name: &str) -> anyhow::Result<String> {
        let info: redis::InfoDict =
            self.queue.connection().cmd(redis::cmd("INFO").arg("all")).await?;
        Ok(info.get(name).unwrap())
    }
}

async fn queue_at(valkey: &Valkey) -> anyhow::Result<Queue> {
    let connection = RedisConnectionOptions { url: valkey.url(), ..Default::default() };
    Ok(Queue::with_options("mail", QueueOptions { connection, ..Default::default() }).await?)
}

#[tokio::test]
async fn it_keeps_the_contract_of_a_store() -> Test {
    let valkey = Valkey::start().await?;
    let clock = ManualClock::new();
    let new_store = || BullMqOutbox::new(&valkey.url()).clock(clock.clone());
    Ok(outbox_contract::check_each(new_store, clock.clone()).await?)
}

#[tokio::test]
async fn priorities_schedules_expiry_and_pauses_hold() -> Test {
    let rig = Rig::new().await?;
    let soon = rig.clock.now() + HOUR;
    rig.send(hello("low").priority(Priority::Low)).await?;
    rig.send(hello("later").scheduled_at(soon)).await?;
    let hurried = rig.send(hello("hurried").scheduled_at(soon)).await?;
    let cancelled = rig.send(hello("cancelled")).await?;
    let stale = rig.send(hello("stale").expires_at(rig.clock.now() + SECOND)).await?;
    rig.send(hello("normal")).await?;
    rig.send(hello("high").priority(Priority::High)).await?;
    let first = rig.outbox.list(JobState::Queued).limit(4).await?;
    let rest = rig.outbox.list(JobState::Queued).after(first.next).await?;
    assert_eq!((first.items.len(), rest.items.len()), (4, 3));

    rig.outbox.cancel(&cancelled).await?;
    rig.outbox.pause(Scope::Queue).await?;
    assert!(rig.queue.is_paused().await?);
    rig.clock.advance(MINUTE);
    assert_eq!(rig.drain().await?, [""; 0]);
    let stats = rig.outbox.stats().await?;
    assert_eq!((stats.due, stats.delayed, stats.cancelled), (4, 2, 1));
    assert_eq!(stats.oldest_due.map(|lag| lag.as_secs()), Some(60));
    assert_eq!(stats.pauses[0].since, Some(rig.clock.now() - MINUTE));
    rig.queue.resume().await?;
    assert_eq!(rig.drain().await?, ["high", "normal", "low"]);
    assert_eq!(rig.job(stale).await.failure().unwrap().code, codes::EXPIRED);

    rig.outbox.run_now(&hurried).await?;
    assert_eq!(rig.drain().await?[3..], ["hurried"]);
    rig.clock.advance(HOUR);
    assert_eq!(rig.drain().await?[4..], ["later"]);
    let counts = rig.queue.get_job_counts().await?;
    assert_eq!((counts.completed, counts.failed, counts.active, counts.delayed), (5, 2, 0, 0));
    let trail = rig.outbox.trail(About::Job(hurried)).await?;
    let stages = Vec::from_iter(trail.iter().map(|entry| entry.stage.as_str()));
    assert_eq!(stages, ["queued", "queued", "rendered", "submitted", "accepted"]);
    Ok(())
}

#[tokio::test]
async fn what_bullmq_cannot_do_is_refused() -> Test {
    let rig = Rig::new().await?;
    let in_transaction = rig.outbox.enqueue(&mut (), hello("x").build()?).await.unwrap_err();
    assert!(in_transaction.to_string().contains("cannot join a transaction"));
    let by_tenant = rig.outbox.worker(MemoryTransport::new()).throttle(Throttle::Tenant);
    let by_tenant = Worker::from(by_tenant).drain().await.unwrap_err();
    assert!(by_tenant.to_string().contains("cannot pause one tenant"));
    assert_eq!(rig.outbox.get("events").await?, None, "one of BullMQ's own keys");
    Ok(())
}

#[tokio::test]
async fn a_checkpoint_needs_the_jobs_lock() -> Test {
    let rig = Rig::new().await?;
    let id = rig.send(hello("x")).await?;
    let log = Log::default();
    let transport = Gated { log: log.clone(), waits_at: "prepare" };
    let worker = Running::start(rig.outbox.worker(transport).concurrency(1));
    log.has("prepare").await;
    rig.redis(redis::cmd("SET").arg(format!("bull:mail:{id}:lock")).arg("another")).await?;
    rig.outbox.pause(Scope::Queue).await?;
    log.push("go");
    log.has("hung up").await;
    worker.stop().await;
    assert_eq!((log.count("hand over"), rig.job(id).await.state()), (0, JobState::Queued));
    Ok(())
}

#[tokio::test]
async fn what_another_program_retries_is_not_sent() -> Test {
    let rig =
        Rig::with(|it| it.retention(MailRetention::default().keep_data(KeepData::All))).await?;
    let accepted = rig.send(hello("accepted")).await?;
    rig.drain().await?;
    let stalled = rig.send(hello("stalled")).await?;
    let log = Log::default();
    let transport = Gated { log: log.clone(), waits_at: "hand over" };
    let worker = Running::start(rig.outbox.worker(transport));
    log.has("hand over").await;
    worker.crash().await;

    // What BullMQ's own worker does with a job whose lock is gone.
    rig.redis(redis::cmd("DEL").arg(format!("bull:mail:{stalled}:lock"))).await?;
    rig.redis(redis::cmd("RPOPLPUSH").arg("bull:mail:active").arg("bull:mail:wait")).await?;
    assert_eq!(rig.drain().await?, ["accepted"]);
    assert_eq!(rig.job(&stalled).await.state(), JobState::Sending);
    rig.clock.advance(MINUTE);
    assert_eq!(rig.drain().await?, ["accepted"]);

    for (id, list) in [(&stalled, "failed"), (&accepted, "completed")] {
        rig.queue.get_job(id.as_str()).await?.unwrap().retry(list, None).await?;
    }
    assert_eq!(rig.queue.get_job_counts().await?.waiting, 2);
    assert_eq!(rig.drain().await?, ["accepted"]);
    assert_eq!(rig.job(&stalled).await.state(), JobState::DeliveryUnknown);
    let counts = rig.queue.get_job_counts().await?;
    assert_eq!((counts.waiting, counts.completed, counts.failed), (0, 1, 1));

    rig.outbox.resolve(&stalled, Resolution::SendAgain).await?;
    assert_eq!(rig.drain().await?, ["accepted", "stalled"]);
    assert_eq!(
        rig.queue.clean(0, 0, "completed").await?.len() as u64 + rig.outbox.stats().await?.accepted,
        2
    );
    Ok(())
}

#[tokio::test]
async fn a_sealed_and_signed_mail_shows_nothing_and_cannot_be_copied() -> Test {
    let key = SigningKey::new("one", &[1; 32])?;
    let codec = AesGcm::new(&[2; 32])?;
    let rig = Rig::with(|outbox| outbox.signing_key(key).codec(codec)).await?;
    let id = rig.send(hello("secret")).await?;
    let data = rig.queue.get_job(id.as_str()).await?.unwrap().data().clone();
    assert!(!data.to_string().contains("secret") && !data.to_string().contains("ada@"));
    rig.queue.add("mail", data).job_id("copy").await?;
    rig.queue.add("mail", foreign::job_file("unsigned")).job_id("unsigned").await?;
    assert_eq!(rig.drain().await?, ["secret"]);
    for (id, code) in [("copy", codes::SIGNATURE_INVALID), ("unsigned", codes::SIGNING_KEY_MISSING)]
    {
        assert_eq!(rig.job(id).await.failure().unwrap().code, code);
    }
    Ok(())
}

#[tokio::test]
async fn a_subscriber_that_runs_again_enqueues_its_mail_once() -> Test {
    let rig = Rig::new().await?;
    let kit = TestBus::memory();
    let subscriber = Subscriber::new("mailer", rig.outbox.clone());
    kit.subscribe(subscriber.on(async |outbox: Outbox<()>, note: Note, cx| {
        outbox.send_for(&cx, vec![hello(&note.label).build()?]).await?;
        if cx.attempt() == 1 { Err(HandlerError::retry("a crash")) } else { Ok(()) }
    }))
    .await?;
    publish(kit.bus(), ["a1"]).await?;
    assert_eq!(kit.drain().await?.retried, 1);
    assert_eq!(rig.drain().await?, ["a1"]);
    // Its job is purged by then, and only a stub is left.
    rig.clock.advance(2 * DAY);
    assert_eq!(rig.outbox.purge().await?.jobs, 1);
    kit.clock().advance(HOUR);
    assert_eq!(kit.drain().await?.completed, 1);
    assert_eq!(rig.drain().await?, ["a1"]);
    Ok(())
}

#[tokio::test]
async fn an_erasure_finds_an_events_mail_and_another_programs() -> Test {
    let (rig, kit) = (Rig::new().await?, TestBus::memory());
    let mailer =
        Subscriber::new("s", rig.outbox.clone()).on(async |outbox: Outbox<()>, e: Note, cx| {
            outbox
                .send_for(
                    &cx,
                    vec![Mail::with_subject(e.label).text("Hi.").to("bob@example.com").build()?],
                )
                .await
        });
    kit.subscribe(mailer).await?;
    publish_backlog(kit.bus(), [relaybus::Draft::from(note("secret")).key("k")]).await?;
    kit.drain().await?;
    rig.transport.fail_next(SendError::new(SendErrorKind::Rejected, "secret"));
    rig.drain().await?;
    let failed = rig.outbox.list(JobState::Failed).await?.items[0].id.to_string();
    let foreign = rig.queue.add("mail", foreign::job_file("secret")).await?.id().to_owned();

    let ops = kit.bus().operator();
    let refusal = ops.erase_key("k").await.unwrap_err().to_string();
    assert!(refusal.contains("bullmq:") && refusal.contains("with_mail"), "{refusal}");
    assert_eq!(ops.erase_key("k").with_mail(&rig.outbox).await?.mails, 1);
    let [gone] = &ops.erase_key("k").dry_run().await?.missing_outboxes[..] else { panic!() };
    ops.forget_outbox(gone).await?;
    ops.erase_key("k").await?;
    assert_eq!(rig.outbox.erase_address("ada@example.com").cancel_unfinished().await?.mails, 1);
    for id in [failed, foreign] {
        let key = rig.queue.keys().get(&id);
        let fields: Vec<String> = rig.queue.connection().cmd(redis::cmd("HVALS").arg(key)).await?;
        let stored = format!("{fields:?} {:?}", rig.outbox.trail(About::Job(id.into())).await?);
        assert!(!stored.contains("secret") && !stored.contains('@'), "{stored}");
    }
    Ok(())
}

#[tokio::test]
async fn a_short_lived_mail_is_put_off_for_a_worker_that_can_open_it() -> Test {
    let rig = Rig::new().await?;
    let store = BullMqOutbox::new(&rig.valkey.url()).clock(rig.clock.clone());
    let sealed =
        Outbox::builder(store).sender("shop@example.com").codec(AesGcm::new(&[1; 32])?).await?;
    sealed.send(hello("code").expires_at(rig.clock.now() + 2 * MINUTE).build()?).await?;
    let drain = async |outbox: &Outbox<()>| {
        Worker::from(outbox.worker(MemoryTransport::new())).drain().await
    };
    assert_eq!(drain(&rig.outbox).await?.deferred, 1);
    rig.clock.advance(MINUTE);
    assert_eq!(drain(&sealed).await?.completed, 1);
    Ok(())
}

#[tokio::test]
async fn crashed_mails_run_one_at_a_time_without_lanes_too() -> Test {
    let rig = Rig::new().await?;
    super::outcomes::crashed_mails_run_one_at_a_time(&rig.outbox, &rig.clock).await
}
