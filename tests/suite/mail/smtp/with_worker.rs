//! A server's bad day, as the worker and its jobs live through it.

use super::session::skip;
use super::*;

#[tokio::test]
async fn mail_outlasts_a_port_that_refuses_connections_for_an_hour() -> Test {
    // Bound and not listening, so the port stays ours and refuses.
    let socket = tokio::net::TcpSocket::new_v4()?;
    socket.bind("127.0.0.1:0".parse()?)?;
    let smtp = Smtp::from_url(&format!("smtp://{}", socket.local_addr()?))?;
    let desk = Desk::new().await;
    desk.outbox.send_all(vec![hello("x").max_attempts(1).build()?; 100]).await?;
    let worker = Worker::from(desk.outbox.worker(smtp));
    for _ in 0..6 {
        assert_eq!(worker.drain().await?.deferred, 1);
        desk.clock.advance(10 * MINUTE);
    }

    let server = Server::on(socket.listen(16)?);
    assert_eq!(worker.drain().await?.completed, 100);
    assert_eq!(server.log.count("accepted"), 100);
    Ok(())
}

#[tokio::test]
async fn a_quota_or_a_refused_account_makes_mail_wait_or_take_the_next_transport() {
    for (reply, code) in [
        ("454 Throttling failure: Daily message quota exceeded", "rate_limited"),
        ("550 5.4.5 Daily user sending limit exceeded.", "rate_limited"),
        ("554 Access denied", "configuration"),
        ("554 Message rejected: Email address is not verified", "sender"),
    ] {
        let desk = Desk::new().await;
        let server = Server::start().await;
        let id = desk.send(hello("x").max_attempts(1)).await;
        server.once("dot", Act::Reply(reply.as_bytes()));
        desk.drain(server.transport()).await;
        assert_eq!(desk.outcome(&id).await, format!("queued 0 transport.{code}"));

        desk.clock.advance(HOUR);
        let next = MemoryTransport::new();
        server.once("dot", Act::Reply(reply.as_bytes()));
        desk.drain(Failover::new(server.transport()).or(next.clone())).await;
        assert!(server.has_played_every_cue() && next.sent().len() == 1, "{reply}");
    }
}

#[tokio::test]
async fn a_fault_of_the_relay_is_an_outage_even_if_it_names_each_recipient() {
    let desk = Desk::new().await;
    let server = Server::start().await;
    let mut ids = Vec::new();
    for n in 0..3 {
        let mail = Mail::with_subject("x").text("x").to(format!("{n}@example.com"));
        ids.push(desk.send(mail).await);
        let reply = b"451 4.3.5 Recipient address rejected: Server configuration problem";
        server.once("RCPT", Act::Reply(reply));
    }
    desk.drain(server.transport()).await;
    let mut outcomes = Vec::new();
    for id in &ids {
        outcomes.push(desk.outcome(id).await);
    }
    assert!(outcomes.contains(&"queued 0 transport.temporary".into()), "{outcomes:?}");
}

#[tokio::test]
async fn a_hundred_recipients_get_one_copy_each_from_a_server_that_takes_ten() {
    let desk = Desk::new().await;
    let server = Server::start().await;
    let mail = Mail::with_subject("x").text("x").max_attempts(1);
    let id = desk.send((0..100).fold(mail, |mail, n| mail.to(format!("{n}@example.com")))).await;
    for eleventh in (10..100).step_by(10) {
        let cue = format!("RCPT TO:<{eleventh}@").leak();
        server.once(cue, Act::Reply(b"452 4.5.3 Error: too many recipients"));
    }
    for _ in 0..10 {
        desk.drain(server.transport()).await;
        desk.clock.advance(SECOND);
    }
    let job = desk.job(&id).await;
    assert_eq!((job.state(), job.progress.attempts), (JobState::Accepted, 1));
    assert_eq!(job.progress.recipients, [RecipientState::Accepted; 100]);
    let named = server.log.all().into_iter().filter(|line| line.starts_with("RCPT"));
    assert_eq!((named.count(), server.log.count("accepted")), (100 + 9, 10));
}

#[tokio::test]
async fn a_worker_at_default_settings_waits_nine_minutes_for_the_final_reply() {
    let desk = Desk::new().await;
    let server = Server::start().await;
    let id = desk.send(hello("x")).await;
    server.once("dot", Act::ReplyAfter(9 * MINUTE));
    let wait = async {
        server.log.has("dot").await;
        for _ in 0..9 * 12 {
            desk.clock.advance(5 * SECOND);
            skip(5 * SECOND).await;
            tokio::time::sleep(MILLI).await;
        }
    };
    tokio::join!(desk.drain(server.transport()), wait);
    assert_eq!(desk.outcome(&id).await, "accepted 1 -");
}
