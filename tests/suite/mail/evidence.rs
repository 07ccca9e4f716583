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
                assert_eq!(desk.outbox.stats().await?.failed, failed, "{kind:?}");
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
    desk.send_many(hello("x").tenant("a"), 50).await;
    worker.drain().await?;
    assert_eq!((provider.take_offers(), desk.attempts_spent()), (3, 0));
    desk.send_many(hello("x").tenant("b"), 5).await;
    assert_eq!(worker.drain().await?.completed, 5);

    provider.recover();
    desk.pass(&worker, 1).await;
    let stats = desk.outbox.stats().await?;
    assert_eq!(
        (stats.accepted, stats.failed),
        (52, 3),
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
