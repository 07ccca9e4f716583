//! A provider's bad day costs time, and no mail or attempt.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use relaybus::ObstacleKind;
use tokio::time::Instant;

use super::script::{Act, Server};
use super::*;

type Mood = Arc<dyn Fn(&Message) -> Option<SendError> + Send + Sync>;

/// A provider whose refusals a test can change. It notes when it is offered a mail.
#[derive(Clone)]
pub(super) struct Provider {
    mood: Arc<Mutex<Mood>>,
    offers: Arc<Mutex<Vec<Instant>>>,
    accepted: MemoryTransport,
}

impl Provider {
    pub fn refusing(mood: impl Fn(&Message) -> Option<SendError> + Send + Sync + 'static) -> Self {
        let mood: Mood = Arc::new(mood);
        Self {
            mood: Arc::new(Mutex::new(mood)),
            offers: Arc::default(),
            accepted: MemoryTransport::new(),
        }
    }

    pub fn down(kind: SendErrorKind) -> Self {
        Self::refusing(move |_| Some(SendError::new(kind, "not today")))
    }

    pub fn recover(&self) {
        *self.mood.lock().unwrap() = Arc::new(|_| None);
    }

    pub fn take_offers(&self) -> usize {
        std::mem::take(&mut *self.offers.lock().unwrap()).len()
    }
}

#[async_trait]
impl Transport for Provider {
    async fn prepare<'a>(
        &'a self,
        message: &'a Message,
    ) -> Result<Box<dyn Prepared + 'a>, SendError> {
        self.offers.lock().unwrap().push(Instant::now());
        let refusal = self.mood.lock().unwrap()(message);
        match refusal {
            Some(error) => Err(error),
            None if message.subject == "stalls" => {
                tokio::time::sleep(900 * MILLI).await;
                self.accepted.prepare(message).await
            }
            None => self.accepted.prepare(message).await,
        }
    }
}

impl Desk {
    pub(super) async fn send_many(&self, mail: MailBuilder, count: usize) {
        self.outbox.send_all(vec![mail.build().unwrap(); count]).await.unwrap();
    }

    /// Lets the worker look for work every 30 seconds, so many times.
    pub(super) async fn pass(&self, worker: &Worker, rounds: usize) {
        for _ in 0..rounds {
            self.clock.advance(30 * SECOND);
            worker.drain().await.unwrap();
        }
    }

    pub(super) fn attempts_spent(&self) -> u32 {
        self.store.jobs().iter().map(|job| job.progress.attempts).sum()
    }
}

#[tokio::test]
async fn in_each_kind_of_outage_mail_waits_uncharged_behind_one_probe() -> Test {
    use SendErrorKind::*;
    for kind in [Unreachable, Auth, Configuration, RateLimited, Temporary] {
        let desk = Desk::new().await;
        let provider = Provider::down(kind);
        let worker = Worker::from(desk.outbox.worker(provider.clone()));
        desk.send_many(hello("x").max_attempts(1), 50).await;
        worker.drain().await?;
        assert!(provider.take_offers() <= 8, "{kind:?}");
        desk.pass(&worker, 20).await;
        assert_eq!(provider.take_offers(), 20, "{kind:?}");
        desk.clock.advance(30 * DAY);
        worker.drain().await?;
        assert_eq!((desk.outbox.stats().await?.due, desk.attempts_spent()), (50, 0), "{kind:?}");

        provider.recover();
        desk.pass(&worker, 1).await;
        assert_eq!(provider.accepted.sent().len(), 50, "{kind:?}");
    }
    Ok(())
}

#[tokio::test]
async fn a_wrong_password_fails_one_login_at_a_time_and_a_new_worker_tries_at_once() -> Test {
    let desk = Desk::new().await;
    let server = Server::start().await;
    desk.send_many(hello("x").max_attempts(1), 20).await;
    let worker = Worker::from(desk.outbox.worker(Smtp::from_url(&server.url("wrong"))?));
    worker.drain().await?;
    assert_eq!(server.log.count("connect"), 1);
    desk.pass(&worker, 3).await;
    assert_eq!(server.log.count("connect"), 4);
    assert_eq!(desk.drain(server.transport()).await.completed, 20);
    Ok(())
}

#[tokio::test]
async fn a_server_that_defers_every_mail_spends_no_attempt() -> Test {
    for stage in ["MAIL", "RCPT", "dot"] {
        let desk = Desk::new().await;
        let server = Server::start().await;
        for number in 0..12 {
            desk.send(Mail::with_subject("x").text("x").to(format!("{number}@example.com"))).await;
            server.once(stage, Act::Reply(b"451 try again later"));
        }
        let worker = Worker::from(desk.outbox.worker(server.transport()).concurrency(1));
        while !server.has_played_every_cue() {
            desk.pass(&worker, 1).await;
            assert_eq!(desk.attempts_spent(), 0, "{stage}");
        }
        desk.pass(&worker, 1).await;
        assert_eq!(server.log.count("accepted"), 12, "{stage}");
    }
    Ok(())
}

#[tokio::test]
async fn mail_that_always_fails_uses_up_its_own_attempts() -> Test {
    for (bad_mails, is_about_mail, has_good_mail) in
        [(1, false, true), (9, true, false), (4, false, true)]
    {
        let desk = Desk::new().await;
        let provider = Provider::refusing(move |message| {
            let error = SendError::new(SendErrorKind::Temporary, "full");
            (message.subject == "bad")
                .then(|| if is_about_mail { error.about_mail() } else { error })
        });
        let worker = Worker::from(desk.outbox.worker(provider.clone()));
        desk.send_many(hello("bad"), bad_mails).await;
        for _ in 0..60 {
            desk.pass(&worker, 1).await;
            if has_good_mail {
                desk.send(hello("good")).await;
                worker.drain().await?;
            }
        }
        let stats = desk.outbox.stats().await?;
        assert_eq!((stats.failed, stats.due), (bad_mails as u64, 0), "{bad_mails} bad mails");
    }
    Ok(())
}

#[tokio::test]
async fn an_urgent_mail_that_looks_like_an_outage_does_not_keep_the_transport_down() -> Test {
    let desk = Desk::new().await;
    let provider = Provider::refusing(|message| {
        (message.subject == "bad").then(|| SendError::new(SendErrorKind::Configuration, "no relay"))
    });
    let worker = Worker::from(desk.outbox.worker(provider.clone()).concurrency(1));
    let bad = desk.send(hello("bad").priority(Priority::High)).await;
    desk.send_many(hello("good"), 5).await;
    desk.pass(&worker, 3).await;
    assert_eq!(provider.accepted.sent().len(), 5);

    for _ in 0..3 {
        desk.clock.advance(5 * MINUTE);
        worker.drain().await?;
        desk.send(hello("good")).await;
        assert_eq!(worker.drain().await?.completed, 1, "it is known to be at fault by now");
    }
    assert_eq!(desk.outcome(&bad).await, "queued 0 transport.configuration");
    Ok(())
}

#[tokio::test]
async fn a_mail_waits_out_an_outage_until_its_own_expiry() -> Test {
    let desk = Desk::new().await;
    let worker = Worker::from(desk.outbox.worker(Provider::down(SendErrorKind::Auth)));
    let id = desk.send(hello("x").expires_at(desk.clock.now() + 2 * MINUTE)).await;
    desk.pass(&worker, 3).await;
    assert_eq!(desk.outcome(&id).await, "queued 0 transport.auth");
    desk.pass(&worker, 1).await;
    assert_eq!(desk.outcome(&id).await, "failed 1 queue.expired");
    Ok(())
}

#[tokio::test]
async fn a_refused_sender_holds_up_no_other() -> Test {
    let desk = Desk::new().await;
    let provider = Provider::refusing(|message| {
        (message.from.email == "new@example.com")
            .then(|| SendError::new(SendErrorKind::Sender, "not verified"))
    });
    let worker = Worker::from(desk.outbox.worker(provider.clone()).concurrency(1));
    desk.send_many(hello("x").from("new@example.com").max_attempts(1), 40).await;
    let id = desk.send(hello("x").from("new@example.com")).await;
    desk.send_many(hello("x"), 5).await;
    assert_eq!((worker.drain().await?.completed, provider.take_offers()), (5, 6));
    desk.pass(&worker, 4).await;
    let offers = provider.take_offers();
    assert!((4..=8).contains(&offers), "{offers}: each round tries a refused and an untried mail");
    let why = desk.outbox.why(&desk.job(&id).await).await?;
    assert_eq!(why[0].kind, ObstacleKind::MailSenderRefused);

    provider.recover();
    desk.pass(&worker, 1).await;
    assert_eq!(provider.accepted.sent().len(), 46);
    Ok(())
}

#[tokio::test]
async fn failover_skips_a_transport_that_is_down_and_returns_to_it() -> Test {
    let desk = Desk::new().await;
    let first = Provider::down(SendErrorKind::Unreachable);
    let second = Provider::refusing(|message| {
        (message.subject == "odd").then(|| SendError::new(SendErrorKind::Unsupported, "no"))
    });
    let worker = Worker::from(desk.outbox.worker(Failover::new(first.clone()).or(second.clone())));
    desk.send_many(hello("x"), 30).await;
    let odd = desk.send(hello("odd")).await;
    assert_eq!((worker.drain().await?.completed, first.take_offers()), (30, 1));
    assert_eq!(desk.outcome(&odd).await, "queued 0 transport.unreachable");

    first.recover();
    desk.pass(&worker, 1).await;
    desk.send_many(hello("x"), 5).await;
    worker.drain().await?;
    assert_eq!((first.accepted.sent().len(), second.accepted.sent().len()), (6, 30));
    Ok(())
}

#[tokio::test]
async fn a_tenants_rate_limit_is_no_outage_for_the_others() -> Test {
    let desk = Desk::new().await;
    let provider = Provider::refusing(|message| {
        let error = SendError::new(SendErrorKind::RateLimited, "quota").retry_after(HOUR);
        (message.tenant.as_deref() == Some("a")).then_some(error)
    });
    let worker = Worker::from(desk.outbox.worker(provider).throttle(Throttle::Tenant));
    desk.send_many(hello("x").tenant("a"), 20).await;
    worker.drain().await?;
    desk.send_many(hello("x").tenant("b"), 3).await;
    assert_eq!(worker.drain().await?.completed, 3);
    Ok(())
}

#[tokio::test]
async fn stats_why_and_health_tell_of_an_outage_while_it_lasts() -> Test {
    let desk = Desk::new().await;
    let provider = Provider::down(SendErrorKind::Unreachable);
    desk.send(hello("x")).await;
    let id = desk.send(hello("x")).await;
    let began = desk.clock.now();
    let worker = Worker::from(desk.outbox.worker(provider.clone()).poll_interval(10 * MILLI));
    let health = worker.health();
    let running = Running::start(worker);
    let stats = async || desk.outbox.stats().await.unwrap();
    eventually((true, 0), async || (stats().await.transport_down, stats().await.running)).await;
    let outage = stats().await.outages.remove(0);
    assert_eq!((outage.since, outage.failure.message.as_str()), (began, "not today"));
    let why = desk.outbox.why(&desk.job(&id).await).await?.remove(0);
    assert_eq!((why.kind, why.since), (ObstacleKind::MailTransportDown, began));
    assert_eq!(why.detail.unwrap(), "transport.unreachable: not today");
    assert!(health.check().unwrap_err().to_string().contains("transport.unreachable"));

    provider.recover();
    desk.clock.advance(5 * SECOND);
    eventually((2, 0), async || (stats().await.accepted, stats().await.outages.len())).await;
    health.check()?;
    running.stop().await;
    Ok(())
}

#[tokio::test]
async fn recipients_that_did_not_fit_follow_at_no_cost() -> Test {
    struct TenAtATime(Log);
    struct Batch(Log, Vec<String>);

    #[async_trait]
    impl Transport for TenAtATime {
        async fn prepare<'a>(
            &'a self,
            message: &'a Message,
        ) -> Result<Box<dyn Prepared + 'a>, SendError> {
            Ok(Box::new(Batch(self.0.clone(), message.recipients.clone())))
        }
    }

    #[async_trait]
    impl Prepared for Batch {
        async fn hand_over(self: Box<Self>) -> Result<Receipt, SendError> {
            self.1.iter().take(10).for_each(|recipient| self.0.push(recipient));
            let too_many = SendError::new(SendErrorKind::TooManyRecipients, "452");
            let rest = self.1.iter().skip(10);
            Ok(rest.fold(Receipt::new("ten"), |receipt, it| receipt.except(it, too_many.clone())))
        }
    }

    let desk = Desk::new().await;
    let log = Log::default();
    let mail = (1..100).fold(hello("x"), |mail, number| mail.bcc(format!("{number}@example.com")));
    let id = desk.send(mail.max_attempts(1)).await;
    desk.drain(TenAtATime(log.clone())).await;
    assert_eq!((desk.outcome(&id).await.as_str(), log.all().len()), ("accepted 1 -", 100));
    Ok(())
}

/// Follows Tokio's clock, which a test can pause.
#[derive(Clone)]
struct PausedClock(Instant);

impl Clock for PausedClock {
    fn now(&self) -> std::time::SystemTime {
        std::time::UNIX_EPOCH + 20_000 * DAY + self.0.elapsed()
    }
}

#[tokio::test(start_paused = true)]
async fn the_rate_limit_holds_in_every_period_after_a_stall() -> Test {
    let outbox = builder(&MemoryOutbox::new().clock(PausedClock(Instant::now()))).await?;
    let provider = Provider::refusing(|_| None);
    for number in 0..200 {
        let subject = if (60..62).contains(&number) { "stalls" } else { "x" };
        outbox.send(hello(subject).build()?).await?;
        tokio::time::sleep(MILLI).await;
    }
    drain(outbox.worker(provider.clone()).concurrency(2).rate_limit(40, SECOND)).await;
    let offers = provider.offers.lock().unwrap().clone();
    let shortest: Option<Duration> = offers.windows(41).map(|run| run[40] - run[0]).min();
    assert!(offers.len() == 200 && shortest >= Some(SECOND), "41 mails in {shortest:?}");
    Ok(())
}

#[tokio::test]
async fn a_worker_whose_templates_fail_their_check_does_not_start() -> Test {
    let desk = Desk::new().await;
    let id = desk.send(hello("x")).await;
    let templates = Templates::embedded([("a.txt", "{{ 1 | money }}")])?;
    let refusal =
        Worker::from(desk.outbox.worker(Console::new()).templates(templates)).drain().await;
    assert!(refusal.unwrap_err().to_string().contains("money"));
    assert_eq!(desk.outcome(&id).await, "queued 0 -");
    Ok(())
}
