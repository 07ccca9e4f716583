//! The outcome table, the hooks, and the order of sending.

use relaybus::mail::audit::{About, AuditSink, Entry, MemoryAudit, Stage};
use relaybus::{HandlerError, Retry};

use super::*;

fn failing(kinds: &[SendErrorKind]) -> MemoryTransport {
    let transport = MemoryTransport::new();
    kinds
        .iter()
        .for_each(|kind| transport.fail_next(SendError::new(*kind, "no <ada@example.com> here")));
    transport
}

#[tokio::test]
async fn each_answer_of_a_transport_has_its_outcome() {
    for (kind, expected, waits) in [
        (SendErrorKind::Temporary, "queued 1 transport.temporary", 0..=30),
        (SendErrorKind::RateLimited, "queued 0 transport.rate_limited", 1..=1),
        (SendErrorKind::Rejected, "failed 1 transport.rejected", 0..=0),
        (SendErrorKind::Auth, "queued 0 transport.auth", 0..=0),
        (SendErrorKind::Configuration, "queued 0 transport.configuration", 0..=0),
        (SendErrorKind::Unreachable, "queued 0 transport.unreachable", 0..=0),
        (SendErrorKind::Sender, "queued 0 transport.sender", 0..=0),
        (SendErrorKind::Unknown, "delivery_unknown 1 delivery_unknown", 0..=0),
    ] {
        let desk = Desk::new().await;
        let id = desk.send(hello("x")).await;
        desk.drain(failing(&[kind])).await;
        let job = desk.job(&id).await;
        assert_eq!(desk.outcome(&id).await, expected);
        assert!(
            waits
                .contains(&job.progress.due_at.duration_since(desk.clock.now()).unwrap().as_secs())
        );
        assert_eq!(
            (job.failure().unwrap().message.as_str(), job.data.is_some()),
            ("no <address> here", true)
        );
    }
}

#[tokio::test]
async fn retries_end_with_the_attempts_or_the_expiry() {
    let desk = Desk::new().await;
    let temporary = [SendErrorKind::Temporary; 20];
    let full = || SendError::new(SendErrorKind::Temporary, "mailbox full").about_mail();
    let usual = desk.send(hello("x")).await;
    let short = desk.send(hello("x").max_attempts(2)).await;
    for _ in 0..7 {
        desk.drain(super::outages::Provider::refusing(move |_| Some(full()))).await;
        desk.clock.advance(HOUR);
    }
    assert_eq!(desk.outcome(&usual).await, "failed 5 queue.attempts_exhausted");
    assert_eq!(desk.outcome(&short).await, "failed 2 queue.attempts_exhausted");

    let late = desk.send(hello("x").expires_at(desk.clock.now())).await;
    let soon = desk.send(hello("x").expires_at(desk.clock.now() + MINUTE)).await;
    drain(desk.outbox.worker(failing(&temporary)).retry(Retry::fixed(HOUR))).await;
    assert_eq!(
        [desk.outcome(&late).await, desk.outcome(&soon).await],
        ["failed 1 queue.expired", "failed 1 queue.expired"]
    );
    assert!(
        desk.outbox
            .resolve(&late, Resolution::SendAgain)
            .await
            .unwrap_err()
            .to_string()
            .contains("has expired")
    );
}

#[tokio::test]
async fn a_providers_rate_limit_holds_back_what_the_worker_is_told_to() -> Test {
    for (throttle, expected) in [
        (Throttle::Job, &["same", "other"][..]),
        (Throttle::Tenant, &["other"]),
        (Throttle::Queue, &[]),
    ] {
        let desk = Desk::new().await;
        let transport = MemoryTransport::new();
        let worker = || desk.outbox.worker(transport.clone()).throttle(throttle).concurrency(1);
        transport
            .fail_next(SendError::new(SendErrorKind::RateLimited, "slow down").retry_after(HOUR));
        desk.send(hello("first").tenant("a").max_attempts(1)).await;
        drain(worker()).await;
        desk.send(hello("same").tenant("a")).await;
        desk.send(hello("other").tenant("b")).await;
        desk.clock.advance(59 * MINUTE);
        drain(worker()).await;
        assert_eq!(subjects(&transport), expected);
        desk.clock.advance(MINUTE);
        drain(worker()).await;
        assert_eq!(transport.sent().len(), 3);
    }
    Ok(())
}

#[tokio::test]
async fn the_classify_hook_overrules_all_but_doubt() {
    for (kind, verdict, expected) in [
        (SendErrorKind::Rejected, Some(Verdict::Retry), "queued 1 transport.rejected"),
        (SendErrorKind::Temporary, Some(Verdict::Fail), "failed 1 transport.temporary"),
        (SendErrorKind::Auth, Some(Verdict::DeliveryUnknown), "delivery_unknown 1 transport.auth"),
        (SendErrorKind::Rejected, None, "failed 1 transport.rejected"),
        (SendErrorKind::Unknown, Some(Verdict::Retry), "delivery_unknown 1 delivery_unknown"),
    ] {
        let desk = Desk::new().await;
        let id = desk.send(hello("x")).await;
        drain(desk.outbox.worker(failing(&[kind])).classify(move |_, _| verdict)).await;
        assert_eq!(desk.outcome(&id).await, expected);
    }
}

#[tokio::test]
async fn doubt_about_one_recipient_of_a_refused_mail_waits_for_an_operator() {
    let desk = Desk::new().await;
    let transport = MemoryTransport::new();
    let id = desk.send(hello("x").cc("bob@example.com")).await;
    let mut refusal = SendError::new(SendErrorKind::Temporary, "later");
    refusal.refused.push(("bob@example.com".into(), SendError::new(SendErrorKind::Rejected, "no")));
    transport.fail_next(refusal);
    let doubt = |error: &SendError, _: &Job| {
        (error.kind == SendErrorKind::Rejected).then_some(Verdict::DeliveryUnknown)
    };
    drain(desk.outbox.worker(transport.clone()).classify(doubt)).await;
    assert_eq!(desk.outcome(&id).await, "delivery_unknown 1 transport.rejected");
    let recipients = desk.job(&id).await.progress.recipients;
    assert_eq!(recipients, [RecipientState::Pending, RecipientState::Unknown]);

    desk.outbox.resolve(id.clone(), Resolution::Accepted).await.unwrap();
    drain(desk.outbox.worker(transport.clone())).await;
    let sent = Vec::from_iter(transport.sent().into_iter().flat_map(|mail| mail.recipients));
    assert_eq!(sent, ["ada@example.com"], "whoever was in no doubt still gets it");
    assert_eq!(desk.job(&id).await.state(), JobState::Accepted);
}

struct Moody;

#[async_trait]
impl Renderer for Moody {
    async fn render(&self, request: RenderRequest<'_>) -> Result<Rendered, RenderError> {
        match request.template {
            "broken" => Err(RenderError::Invalid("no".into())),
            "away" => Err(RenderError::Unavailable("no".into())),
            "hangs" => std::future::pending().await,
            "panics" => panic!("no"),
            "empty" => Ok(Rendered::default().subject("x")),
            _ => Ok(Rendered::default().text("x")),
        }
    }
}

#[tokio::test]
async fn each_fault_before_the_transport_has_its_outcome() {
    let desk = Desk::new().await;
    let sent = MemoryTransport::new();
    let template = |name| Mail::template(name, &()).to("a@example.com");
    let attaching = |reference| {
        hello("attached").attach(Attachment::reference("a.pdf", "application/pdf", reference))
    };
    for (mail, expected) in [
        (template("broken"), "failed 1 render.failed"),
        (template("away"), "queued 1 render.unavailable"),
        (template("hangs"), "queued 1 queue.timeout"),
        (template("panics"), "failed 1 queue.thrown"),
        (template("empty"), "failed 1 queue.invalid_message"),
        (template("bodies"), "failed 1 render.no_subject"),
        (template("bodies").subject("own"), "accepted 1 -"),
        (attaching("down"), "queued 1 queue.attachment_failed"),
        (attaching("gone"), "failed 1 queue.attachment_failed"),
        (attaching("huge"), "failed 1 queue.invalid_message"),
        (attaching("fine"), "accepted 1 -"),
        (hello("x").cc("blocked@example.com"), "failed 1 queue.refused"),
    ] {
        let id = desk.send(mail).await;
        let worker = desk
            .outbox
            .worker(sent.clone())
            .templates(Moody)
            .timeout(SECOND)
            .retry(Retry::fixed(HOUR));
        let worker =
            worker.check(
                |letter, _| if letter.cc.is_empty() { Ok(()) } else { Err("suppressed".into()) },
            );
        let resolve = async |reference: String, _| match reference.as_str() {
            "down" => Err("no".into()),
            "gone" => Err(HandlerError::fatal("no")),
            "huge" => Ok(vec![0; relaybus::limits::MAIL_BYTES]),
            _ => Ok(b"%PDF".to_vec()),
        };
        drain(worker.attachments(resolve)).await;
        assert_eq!(desk.outcome(&id).await, expected);
    }
    assert_eq!(
        (subjects(&sent), &sent.sent()[1].attachments[0].bytes[..]),
        (vec!["own".into(), "attached".into()], &b"%PDF"[..])
    );
}

#[tokio::test]
async fn a_resolver_is_asked_again_within_a_day_and_for_a_week() {
    let desk = Desk::new().await;
    let id = desk.send(hello("x").attach(Attachment::reference("a", "text/plain", "a"))).await;
    // The week begins with the first deferral, however long the mail has waited for a worker.
    desk.clock.advance(10 * DAY);
    for day in 0..=7 {
        let worker = desk.outbox.worker(MemoryTransport::new());
        let report =
            drain(worker.attachments(async |_, _| Err(HandlerError::defer(30 * DAY)))).await;
        assert_eq!((report.deferred, report.dead), (u64::from(day < 7), u64::from(day == 7)));
        let waits = desk.outbox.stats().await.unwrap().waits;
        let causes = Vec::from_iter(waits.iter().map(|wait| wait.kind.as_str()));
        assert_eq!(causes, if day < 7 { vec!["mail_retrying"] } else { vec![] });
        desk.clock.advance(DAY);
    }
    assert_eq!(desk.outcome(&id).await, "failed 0 queue.attachment_failed");
}

#[tokio::test]
async fn shutdown_gives_back_a_mail_before_the_checkpoint_and_doubts_one_after_it() {
    for (step, expected) in
        [("prepare", "queued 0 -"), ("hand over", "delivery_unknown 1 queue.aborted")]
    {
        let desk = Desk::new().await;
        let log = Log::default();
        let id = desk.send(hello("x")).await;
        let worker = Worker::from(desk.outbox.worker(Gated { log: log.clone(), waits_at: step }));
        let running = Running::start(worker.grace(SECOND));
        log.has(step).await;
        assert_eq!(running.stop().await.abandoned, 1);
        eventually(expected.to_owned(), async || desk.outcome(&id).await).await;
        assert_eq!(desk.outbox.stats().await.unwrap().running, 0);
    }
}

#[tokio::test]
async fn a_mail_that_kills_its_worker_fails_unsent() {
    let desk = Desk::new().await;
    let log = Log::default();
    let id = desk.send(hello("x")).await;
    for crashes in 1..=4 {
        let running =
            Running::start(desk.outbox.worker(Gated { log: log.clone(), waits_at: "prepare" }));
        log.reaches(crashes).await;
        running.crash().await;
        desk.clock.advance(MINUTE);
    }
    assert_eq!(desk.drain(Console::new()).await.dead, 1);
    assert_eq!(desk.outcome(&id).await, "failed 0 queue.redelivery_exhausted");
}

#[tokio::test]
async fn an_operator_decides_about_failures_and_doubts() -> Test {
    let desk = Desk::new().await;
    for (kind, resolution, expected, sends) in [
        (SendErrorKind::Rejected, Resolution::SendAgain, JobState::Accepted, 1),
        (SendErrorKind::Unknown, Resolution::SendAgain, JobState::Accepted, 1),
        (SendErrorKind::Unknown, Resolution::Accepted, JobState::Accepted, 0),
        (SendErrorKind::Unknown, Resolution::Failed, JobState::Failed, 0),
    ] {
        let id = desk.send(hello("x")).await;
        let transport = failing(&[kind]);
        assert!(matches!(desk.outbox.resolve(&id, resolution).await, Err(Error::Job { .. })));
        desk.drain(transport.clone()).await;
        desk.outbox.resolve(&id, resolution).await?;
        desk.drain(transport.clone()).await;
        assert_eq!((desk.job(&id).await.state(), transport.sent().len()), (expected, sends));
    }

    let forgetful =
        builder(&desk.store).retention(MailRetention::default().keep_data(KeepData::None)).await?;
    let ids = [desk.send(hello("x")).await, desk.send(hello("x")).await];
    drain(
        forgetful
            .worker(failing(&[SendErrorKind::Rejected, SendErrorKind::Unknown]))
            .concurrency(1),
    )
    .await;
    assert!(
        forgetful
            .resolve(&ids[0], Resolution::SendAgain)
            .await
            .unwrap_err()
            .to_string()
            .contains("data dropped")
    );
    forgetful.resolve(&ids[1], Resolution::SendAgain).await?;
    desk.clock.advance(MINUTE);
    let stats = desk.outbox.stats().await?;
    assert_eq!(
        (stats.due, stats.accepted, stats.failed, stats.oldest_due),
        (1, 3, 2, Some(MINUTE))
    );
    Ok(())
}

#[tokio::test]
async fn mail_goes_by_priority_and_tenants_take_turns_within_each() {
    let desk = Desk::new().await;
    let sent = MemoryTransport::new();
    desk.send(hello("b-low").tenant("b").priority(Priority::Low)).await;
    for subject in ["a1", "a2", "a3", "a4", "b1", "c1"] {
        desk.send(hello(subject).tenant(&subject[..1])).await;
    }
    desk.send(hello("code").tenant("z").priority(Priority::High)).await;
    desk.send(hello("later").priority(Priority::High).scheduled_at(desk.clock.now() + HOUR)).await;
    // A slow transport, so that the worker claims no more than it starts.
    let slow = |_: &Letter, _: &Job| {
        std::thread::sleep(260 * MILLI);
        Ok(())
    };
    drain(desk.outbox.worker(sent.clone()).concurrency(1).check(slow)).await;
    assert_eq!(subjects(&sent), ["code", "a1", "b1", "c1", "a2", "a3", "a4", "b-low"]);
}

#[tokio::test]
async fn a_campaign_does_not_hold_back_another_tenant() -> Test {
    let desk = Desk::new().await;
    let sent = MemoryTransport::new();
    desk.outbox.send_all(vec![hello("campaign").tenant("a").build()?; 300]).await?;
    for _ in 0..3 {
        desk.send(hello("receipt").tenant("b")).await;
    }
    drain(desk.outbox.worker(sent.clone()).concurrency(1)).await;
    assert_eq!(subjects(&sent)[..7].iter().filter(|subject| *subject == "receipt").count(), 3);
    Ok(())
}

struct BrokenSink;

#[async_trait]
impl AuditSink<MemorySession> for BrokenSink {
    async fn record(&self, _: Option<&mut MemorySession>, _: &[Entry]) -> relaybus::Result<()> {
        Err(Error::extension("audit sink", "disk full"))
    }
}

#[tokio::test]
async fn only_a_strict_audit_holds_up_a_mail() -> Test {
    let desk = Desk::new().await;
    let sent = MemoryTransport::new();
    let audit = MemoryAudit::new();
    let strict = builder(&desk.store).strict_audit(BrokenSink).await?;
    let lenient = builder(&desk.store).audit(BrokenSink).await?;
    assert!(strict.send(hello("x").build()?).await.is_err() && desk.store.jobs().is_empty());
    let id = lenient.send(hello("x").build()?).await?.id;
    drain(strict.worker(sent.clone())).await;
    assert_eq!((desk.outcome(&id).await.as_str(), sent.sent().len()), ("queued 1 audit.failed", 0));

    desk.clock.advance(HOUR);
    let working = builder(&desk.store).strict_audit(audit).await?;
    drain(working.worker(failing(&[SendErrorKind::Temporary]))).await;
    let trail = working.trail(About::Job(id.clone())).await?;
    let trail = Vec::from_iter(
        trail
            .into_iter()
            .map(|entry| (entry.stage, entry.attempt, entry.failure.map(|failure| failure.code))),
    );
    let retry = (Stage::Queued, 2, Some(codes::TEMPORARY.into()));
    assert_eq!(trail, [(Stage::Rendered, 2, None), (Stage::Submitted, 2, None), retry]);

    desk.clock.advance(HOUR);
    assert_eq!(drain(lenient.worker(sent)).await.completed, 1);
    Ok(())
}

#[tokio::test]
async fn failover_moves_on_only_from_a_mail_that_surely_did_not_go() {
    let refusing = script::Server::start().await;
    let desk = Desk::new().await;
    for (kind, expected, second_sends) in [
        (SendErrorKind::Temporary, "accepted 1 -", 1),
        (SendErrorKind::Auth, "accepted 1 -", 1),
        (SendErrorKind::Unsupported, "accepted 1 -", 1),
        (SendErrorKind::Rejected, "failed 1 transport.rejected", 0),
        (SendErrorKind::Unknown, "delivery_unknown 1 delivery_unknown", 0),
    ] {
        let id = desk.send(hello("x")).await;
        let last = MemoryTransport::new();
        refusing.once("greeting", script::Act::HangUp);
        desk.drain(Failover::new(refusing.transport()).or(failing(&[kind])).or(last.clone())).await;
        assert_eq!((desk.outcome(&id).await.as_str(), last.sent().len()), (expected, second_sends));
    }
    let id = desk.send(hello("x")).await;
    desk.drain(
        Failover::new(failing(&[SendErrorKind::Temporary])).or(failing(&[SendErrorKind::Auth])),
    )
    .await;
    assert_eq!(desk.outcome(&id).await, "queued 1 transport.temporary");
}

#[tokio::test]
async fn a_bad_setting_stops_the_worker_by_name() {
    let worker =
        Worker::from(Desk::new().await.outbox.worker(Console::new()).rate_limit(0, SECOND));
    assert!(
        worker
            .run_until(std::future::pending::<()>())
            .await
            .unwrap_err()
            .to_string()
            .contains("rate limit")
    );
}

#[tokio::test]
async fn failover_hands_nothing_over_once_the_lease_has_run_out() {
    let desk = Desk::new().await;
    let log = Log::default();
    let id = desk.send(hello("x")).await;
    let chain = Failover::new(failing(&[SendErrorKind::Temporary]))
        .or(Gated { log: log.clone(), waits_at: "prepare" });
    let running = Running::start(desk.outbox.worker(chain));
    log.has("prepare").await;
    running.begin_shutdown().await;
    desk.clock.advance(MINUTE);
    log.push("go");
    running.stop().await;
    assert_eq!(
        (log.count("hand over"), desk.outcome(&id).await),
        (0, "queued 1 transport.temporary".into())
    );
}

struct SilentSink;

#[async_trait]
impl AuditSink<MemorySession> for SilentSink {
    async fn record(&self, _: Option<&mut MemorySession>, _: &[Entry]) -> relaybus::Result<()> {
        std::future::pending().await
    }
}

#[tokio::test(start_paused = true)]
async fn a_lenient_audit_that_hangs_delays_no_mail() -> Test {
    let desk = Desk::new().await;
    desk.outbox.send_all(vec![hello("x").build()?; 5]).await?;
    let outbox = builder(&desk.store).audit(SilentSink).await?;
    let _running = Running::start(outbox.worker(MemoryTransport::new()).concurrency(1));
    tokio::time::sleep(SECOND).await;
    assert_eq!(outbox.stats().await?.accepted, 5);
    Ok(())
}

#[tokio::test]
async fn mails_that_have_crashed_as_suspects_run_one_at_a_time_beside_fresh_mail() -> Test {
    let desk = Desk::new().await;
    crashed_mails_run_one_at_a_time(&desk.outbox, &desk.clock).await
}

pub(super) async fn crashed_mails_run_one_at_a_time<S: Send + 'static>(
    outbox: &Outbox<S>,
    clock: &ManualClock,
) -> Test {
    let log = Log::default();
    let start = || Running::start(outbox.worker(crate::sources::Working::new(&log)).concurrency(2));
    for _ in 0..2 {
        outbox.send(hello("poison").build()?).await?;
    }
    for crashes in 1..=2 {
        let running = start();
        log.reaches(2 * crashes).await;
        running.crash().await;
        clock.advance(MINUTE);
    }
    let running = start();
    log.reaches(5).await;
    outbox.send(hello("fresh").build()?).await?;
    log.reaches(6).await;
    assert_eq!(log.all()[4..], ["poison", "fresh"]);
    running.crash().await;
    Ok(())
}
