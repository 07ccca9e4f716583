//! A refusal that does not say whose fault it is, judged by what else gets through.

use relaybus::ObstacleKind;

use super::outages::Provider;
use super::script::{Act, Server};
use super::*;

fn to(name: impl std::fmt::Display) -> MailBuilder {
    Mail::with_subject("x").text("x").to(format!("{name}@example.com"))
}

fn denied() -> SendError {
    SendError::new(SendErrorKind::Rejected, "denied").unclear()
}

#[tokio::test]
async fn mail_waits_while_a_server_refuses_all_of_it_in_words_that_no_table_knows() -> Test {
    for (stage, reply) in [
        ("RCPT", "554 5.7.1 <x>: Recipient address rejected: Access denied"),
        ("RCPT", "550 Administrative prohibition"),
        ("RCPT", "550 5.7.1 mailbox access is not permitted from here"),
        ("RCPT", "450 4.7.1 Recipient address rejected: Policy server is away"),
        ("DATA", "503 Valid RCPT command must precede DATA"),
        ("dot", "554 5.2.0 STOREDRV.Submission.Exception:OutboundSpamException"),
    ] {
        let desk = Desk::new().await;
        let server = Server::start().await;
        for number in 0..10 {
            desk.send(to(number).max_attempts(1)).await;
        }
        (0..24).for_each(|_| server.once(stage, Act::Reply(reply.as_bytes())));
        let worker = Worker::from(desk.outbox.worker(server.transport()));
        while !server.has_played_every_cue() {
            desk.pass(&worker, 1).await;
            let stats = desk.outbox.stats().await?;
            assert_eq!((stats.failed, desk.attempts_spent()), (0, 0), "{reply}");
            assert_eq!(stats.waits[0].kind, ObstacleKind::MailTransportDown, "{reply}");
        }
        desk.pass(&worker, 1).await;
        assert_eq!(server.log.count("accepted"), 10, "{reply}");
    }
    Ok(())
}

#[tokio::test]
async fn a_few_bad_mails_keep_no_good_one_waiting_in_this_worker_or_the_next() -> Test {
    use SendErrorKind::*;
    for (refusal, failed) in [
        (denied(), 6),
        (SendError::new(Temporary, "no"), 0),
        (SendError::new(Configuration, "no"), 0),
        (SendError::new(Configuration, "no").unclear(), 0),
        (SendError::new(Sender, "no"), 0),
    ] {
        for is_restarted in [false, true] {
            let desk = Desk::new().await;
            let kind = refusal.kind;
            let refusal = refusal.clone();
            let provider =
                Provider::refusing(move |it| (it.subject == "bad").then(|| refusal.clone()));
            let new_worker = || Worker::from(desk.outbox.worker(provider.clone()).concurrency(1));
            let worker = new_worker();
            desk.send_many(hello("bad"), 6).await;
            desk.pass(&worker, 20).await;
            assert_eq!((desk.outbox.stats().await?.due, desk.attempts_spent()), (6, 0), "{kind:?}");

            desk.send(hello("good")).await;
            let worker = if is_restarted { new_worker() } else { worker };
            assert_eq!(worker.drain().await?.completed, 1, "{kind:?} {is_restarted}");
            if !is_restarted {
                let stats = desk.outbox.stats().await?;
                assert_eq!(stats.failed, failed, "{kind:?}");
                assert!(stats.waits.iter().all(|it| it.kind != ObstacleKind::MailTransportDown));
            }
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_tenant_whose_mail_all_fails_waits_alone_behind_a_probe() -> Test {
    let desk = Desk::new().await;
    let provider = Provider::refusing(|it| (it.tenant.as_deref() == Some("a")).then(denied));
    let worker = Worker::from(desk.outbox.worker(provider.clone()).concurrency(1));
    desk.send(hello("x").tenant("b")).await;
    worker.drain().await?;
    desk.send_many(hello("x").tenant("a"), 50).await;
    worker.drain().await?;
    assert_eq!((provider.take_offers(), desk.attempts_spent()), (1 + 3, 1));
    desk.send_many(hello("x").tenant("b"), 5).await;
    assert_eq!(worker.drain().await?.completed, 5);

    provider.recover();
    desk.pass(&worker, 1).await;
    let stats = desk.outbox.stats().await?;
    assert_eq!(
        (stats.accepted, stats.failed),
        (53, 3),
        "only those that failed twice are given up"
    );
    Ok(())
}

#[tokio::test]
async fn the_last_success_before_an_outage_condemns_no_mail() -> Test {
    let desk = Desk::new().await;
    let provider = Provider::refusing(|it| (it.subject != "last").then(denied));
    let worker = Worker::from(desk.outbox.worker(provider.clone()).concurrency(1));
    for subject in ["early", "last", "1", "2", "3"] {
        desk.send(hello(subject)).await;
    }
    desk.clock.advance(MILLI);
    desk.pass(&worker, 5).await;
    provider.recover();
    desk.pass(&worker, 1).await;
    assert_eq!(desk.outbox.stats().await?.accepted, 5);
    Ok(())
}

#[tokio::test]
async fn an_unclear_refusal_takes_the_next_transport_and_gives_up_no_recipient() -> Test {
    let desk = Desk::new().await;
    let server = Server::start().await;
    let refuse = || {
        server.once("RCPT TO:<ada", Act::Reply(b"550 5.1.1 no"));
        server.once("RCPT TO:<bob", Act::Reply(b"554 5.7.1 no"));
    };
    let id = desk.send(hello("x").cc("bob@example.com")).await;
    refuse();
    desk.drain(server.transport()).await;
    assert_eq!(desk.outcome(&id).await, "queued 1 transport.rejected");

    desk.clock.advance(MINUTE);
    let next = MemoryTransport::new();
    refuse();
    desk.drain(Failover::new(server.transport()).or(next.clone())).await;
    assert_eq!(next.sent()[0].recipients, ["bob@example.com"]);
    Ok(())
}

#[tokio::test]
async fn probes_that_cost_a_mail_are_rare_and_mail_that_is_sent_again_is_no_exception() -> Test {
    let desk = Desk::new().await;
    let transport = MemoryTransport::new();
    (0..99).for_each(|_| transport.fail_next(SendError::new(SendErrorKind::Unknown, "cut off")));
    let worker = Worker::from(desk.outbox.worker(transport).concurrency(1));
    desk.send_many(hello("x").tenant("a"), 20).await;
    let in_doubt = async || desk.outbox.stats().await.unwrap().delivery_unknown;
    worker.drain().await?;
    assert_eq!(in_doubt().await, 3);
    desk.pass(&worker, 20).await;
    assert_eq!(in_doubt().await, 3 + 4);

    for job in desk.store.jobs() {
        match job.state() {
            JobState::Queued => desk.outbox.cancel(&job.id).await.map(drop)?,
            _ => desk.outbox.resolve(&job.id, Resolution::SendAgain).await?,
        }
    }
    desk.clock.advance(HOUR);
    worker.drain().await?;
    assert_eq!(in_doubt().await, 1);
    Ok(())
}

#[tokio::test]
async fn a_mail_alone_keeps_its_last_attempt_until_another_shows_whose_fault_it_is() -> Test {
    for (refusal, code) in [
        (denied(), codes::REJECTED),
        (SendError::new(SendErrorKind::Temporary, "no"), codes::ATTEMPTS_EXHAUSTED),
    ] {
        let desk = Desk::new().await;
        let provider = Provider::refusing(move |it| (it.subject == "bad").then(|| refusal.clone()));
        let worker = Worker::from(desk.outbox.worker(provider));
        let id = desk.send(hello("bad")).await;
        desk.pass(&worker, 40).await;
        assert!(desk.outcome(&id).await.starts_with("queued 4"), "{code}");
        desk.send(hello("good")).await;
        worker.drain().await?;
        assert_eq!(desk.outcome(&id).await, format!("failed 5 {code}"));
    }
    Ok(())
}

#[tokio::test]
async fn a_good_mail_behind_a_hundred_untried_bad_ones_goes_within_a_minute() -> Test {
    for tenant in [None, Some("a")] {
        let desk = Desk::new().await;
        let provider = Provider::refusing(|it| (it.subject == "bad").then(denied));
        let worker = Worker::from(desk.outbox.worker(provider).concurrency(1));
        let mail = |subject| tenant.into_iter().fold(hello(subject), MailBuilder::tenant);
        desk.send(hello("good").tenant("b")).await;
        worker.drain().await?;
        desk.send_many(mail("bad"), 100).await;
        let id = desk.send(mail("good")).await;
        for _ in 0..2 * 60 {
            worker.drain().await?;
            desk.clock.advance(500 * MILLI);
        }
        assert_eq!(desk.job(&id).await.state(), JobState::Accepted, "{tenant:?}");
    }
    Ok(())
}

#[tokio::test]
async fn the_failures_of_the_only_tenant_are_an_outage() -> Test {
    let desk = Desk::new().await;
    desk.send_many(hello("x").tenant("a"), 20).await;
    let first = Provider::down(SendErrorKind::Temporary);
    let worker = desk.outbox.worker(Failover::new(first.clone()).or(MemoryTransport::new()));
    assert_eq!((drain(worker.concurrency(1)).await.completed, first.take_offers()), (20, 3));

    desk.send_many(hello("x").tenant("a"), 20).await;
    let worker = Worker::from(desk.outbox.worker(first));
    let health = worker.health();
    let running = Running::start(worker);
    eventually(true, async || desk.outbox.stats().await.unwrap().transport_down).await;
    assert!(health.check().is_err());
    running.stop().await;
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_slow_success_from_before_an_outage_condemns_no_mail() -> Test {
    for bad_mails in [1, 5] {
        let desk = Desk::new().await;
        let clock = desk.clock.clone();
        let provider = Provider::refusing(move |it| {
            (it.subject == "bad").then(denied).inspect(|_| clock.advance(MILLI))
        });
        let worker = Worker::from(desk.outbox.worker(provider.clone()));
        desk.send(hello("first")).await;
        worker.drain().await?;
        desk.send(hello("stalls")).await;
        desk.clock.advance(MILLI);
        desk.send_many(hello("bad"), bad_mails).await;
        assert_eq!(worker.drain().await?.completed, 1);
        desk.pass(&worker, 10).await;
        assert_eq!(desk.outbox.stats().await?.failed, 0, "{bad_mails}");
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_server_that_hangs_at_the_hand_over_leaves_only_three_in_doubt() -> Test {
    let desk = Desk::new().await;
    let hanging = Gated { log: Log::default(), waits_at: "hand over" };
    desk.send_many(hello("x").tenant("a"), 20).await;
    let worker = Worker::from(desk.outbox.worker(hanging).concurrency(1).timeout(SECOND));
    for _ in 0..4 {
        worker.drain().await?;
        desk.clock.advance(SECOND);
    }
    assert_eq!(desk.outbox.stats().await?.delivery_unknown, 3 + 1, "and one probe");
    Ok(())
}
