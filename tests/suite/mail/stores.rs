//! The order of sending, and the age and cause of each wait, on every store.

use relaybus::ObstacleKind::{
    self, MailNeedsWorker, MailPaused, MailRepeating, MailRetrying, MailSenderRefused,
    MailThrottled, MailTransportDown,
};
use relaybus::mail::store::MongoOutbox;

use super::outages::Provider;
use super::*;

/// Makes a test of each function for each store. They get an empty outbox and its clock.
macro_rules! on_each_store {
    ($($case:ident),*) => {$(
        mod $case {
            use super::*;

            #[tokio::test]
            async fn memory() -> Test {
                let Desk { clock, outbox, .. } = Desk::new().await;
                $case(outbox, clock).await
            }

            #[tokio::test]
            async fn mongo() -> Test {
                let (db, clock) = (test_database().await?, ManualClock::new());
                let store = MongoOutbox::new(&db).clock(clock.clone());
                $case(Outbox::builder(store).sender("shop@example.com").await?, clock).await
            }

            #[cfg(feature = "bullmq")]
            #[tokio::test]
            async fn bullmq() -> Test {
                let (valkey, clock) = (relaybus::testing::Valkey::start().await?, ManualClock::new());
                let store = store::BullMqOutbox::new(&valkey.url()).clock(clock.clone());
                $case(Outbox::builder(store).sender("shop@example.com").await?, clock).await
            }
        }
    )*};
}

on_each_store!(
    a_newsletter_goes_last_and_keeps_a_tenth,
    the_lag_grows_through_an_outage_whatever_probes_do,
    each_cause_of_a_wait_has_its_age,
    bad_mail_keeps_no_good_mail_waiting
);

async fn a_newsletter_goes_last_and_keeps_a_tenth<S: Send + 'static>(
    outbox: Outbox<S>,
    clock: ManualClock,
) -> Test {
    let news = |tenant| hello("news").tenant(format!("t{tenant}")).priority(Priority::Low).build();
    outbox.send_all((0..100).map(news).collect::<Result<_, _>>()?).await?;
    clock.advance(SECOND);
    outbox.send_all(vec![hello("confirmation").tenant("z").build()?; 180]).await?;
    let sent = MemoryTransport::new();
    // Slow enough that the worker needs many claims.
    let slow = |_: &Letter, _: &Job| {
        std::thread::sleep(10 * MILLI);
        Ok(())
    };
    Worker::from(outbox.worker(sent.clone()).concurrency(1).check(slow)).drain().await?;
    let sent = subjects(&sent);
    let until_last = sent.iter().rposition(|subject| subject == "confirmation").unwrap() + 1;
    assert_eq!((sent.iter().position(|it| it == "news") >= Some(9), sent.len()), (true, 280));
    // Mail that a slow worker gives back and claims again earns the newsletter a share twice.
    assert!((10..=45).contains(&(until_last - 180)), "{} went among them", until_last - 180);
    Ok(())
}

async fn the_lag_grows_through_an_outage_whatever_probes_do<S: Send + 'static>(
    outbox: Outbox<S>,
    clock: ManualClock,
) -> Test {
    let provider = Provider::down(SendErrorKind::Unreachable);
    let worker = Worker::from(outbox.worker(provider.clone()));
    outbox.send_all(vec![hello("x").build()?; 2]).await?;
    let began = clock.now();
    for minutes in 1..=11 {
        clock.advance(MINUTE);
        worker.drain().await?;
        let stats = outbox.stats().await?;
        assert_eq!((stats.oldest_due, provider.take_offers()), (Some(minutes * MINUTE), 1));
        assert_eq!((stats.waits[0].kind, stats.waits[0].since), (MailTransportDown, began));
    }
    provider.recover();
    clock.advance(MINUTE);
    worker.drain().await?;
    let stats = outbox.stats().await?;
    assert_eq!((stats.oldest_due, stats.waits), (None, vec![]));
    Ok(())
}

async fn each_cause_of_a_wait_has_its_age<S: Send + 'static>(
    outbox: Outbox<S>,
    clock: ManualClock,
) -> Test {
    let refusal = |kind| Some(SendError::new(kind, "no").retry_after(DAY));
    let lost = SendError::new(SendErrorKind::Unknown, "500").repeatable("ours", DAY);
    let templated = Mail::template("new", &()).subject("x").to("ada@example.com");
    outbox.send(hello("later").scheduled_at(clock.now() + DAY).build()?).await?;
    let mut expected = Vec::<(ObstacleKind, _)>::new();
    for (kind, mail, refusal) in [
        (MailRetrying, hello("x"), refusal(SendErrorKind::Temporary)),
        (MailThrottled, hello("x"), refusal(SendErrorKind::RateLimited)),
        (MailRepeating, hello("x"), Some(lost.retry_after(HOUR))),
        (MailNeedsWorker, templated, None),
        (MailSenderRefused, hello("x"), refusal(SendErrorKind::Sender)),
    ] {
        expected.push((kind, clock.now()));
        outbox.send(mail.build()?).await?;
        let provider = super::doubt::Keyed::new("ours");
        refusal.into_iter().for_each(|error| provider.1.fail_next(error));
        Worker::from(outbox.worker(provider)).drain().await?;
        clock.advance(SECOND);
    }
    outbox.pause(Scope::Queue).await?;
    outbox.send(hello("held").build()?).await?;
    expected.push((MailPaused, clock.now()));
    clock.advance(SECOND);

    let stats = outbox.stats().await?;
    let mut waits = Vec::from_iter(stats.waits.iter().map(|wait| (wait.kind, wait.since)));
    waits.sort_by_key(|(_, since)| *since);
    assert_eq!(waits, expected);
    assert!(stats.waits.iter().all(|wait| wait.detail.is_some()));
    assert_eq!(stats.oldest_due, Some(5 * SECOND), "a mail that awaits its own retry is no lag");
    Ok(())
}

async fn bad_mail_keeps_no_good_mail_waiting<S: Send + 'static>(
    outbox: Outbox<S>,
    clock: ManualClock,
) -> Test {
    let denied = || SendError::new(SendErrorKind::Rejected, "denied").unclear();
    let provider = Provider::refusing(move |it| (it.subject == "bad").then(denied));
    let worker = Worker::from(outbox.worker(provider.clone()).concurrency(1));
    outbox.send_all(vec![hello("bad").build()?; 6]).await?;
    let pass = async |rounds| {
        for _ in 0..rounds {
            clock.advance(30 * SECOND);
            worker.drain().await.unwrap();
        }
        provider.take_offers()
    };
    pass(10).await;
    assert_eq!((pass(4).await, outbox.stats().await?.failed), (4, 0), "one probe at a time");
    outbox.send(hello("good").build()?).await?;
    assert_eq!(worker.drain().await?.completed, 1);
    pass(1).await;
    assert_eq!(outbox.stats().await?.failed, 6);
    Ok(())
}
