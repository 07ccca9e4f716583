//! Finding mail, and changing one or many.

use RecipientState::{Accepted, Rejected};

use super::*;

async fn listed(outbox: &Outbox<Session>, filter: Jobs) -> Vec<JobId> {
    let mut ids = Vec::new();
    let mut after = None;
    loop {
        let page = outbox.list(&filter).limit(2).after(after).await.unwrap();
        ids.extend(page.items.into_iter().map(|job| job.id));
        after = page.next;
        if after.is_none() {
            ids.sort();
            return ids;
        }
    }
}

#[tokio::test]
async fn jobs_are_listed_by_state_tenant_code_and_time() -> Test {
    let office = Office::new().await;
    let outbox = office.process().await?;
    let start = office.clock.now();
    let mut failed = Vec::new();
    let mut queued = Vec::new();
    for (tenant, kind) in [
        ("a.", SendErrorKind::Rejected),
        ("a.", SendErrorKind::Temporary),
        ("ab", SendErrorKind::Rejected),
        ("ü:a.", SendErrorKind::Rejected),
        ("a.", SendErrorKind::Rejected),
    ] {
        failed.push(refused(&outbox, hello("x").tenant(tenant).max_attempts(1), kind).await);
        queued.push(send(&outbox, hello("x").tenant(tenant).scheduled_at(start + DAY)).await);
        office.clock.advance(MINUTE);
    }
    for (state, ids) in [(JobState::Failed, &failed), (JobState::Queued, &queued)] {
        let all = || Jobs::in_state(state);
        for (filter, positions) in [
            (all(), &[0, 1, 2, 3, 4][..]),
            (all().tenant("a."), &[0, 1, 4]),
            (all().tenant("ü:a."), &[3]),
            (all().since(start + MINUTE).until(start + 4 * MINUTE), &[1, 2, 3]),
        ] {
            let expected = Vec::from_iter(positions.iter().map(|at| ids[*at].clone()));
            assert_eq!(listed(&outbox, filter.clone()).await, expected, "{filter:?}");
        }
    }
    let with_code = |code| Jobs::in_state(JobState::Failed).failure_code(code);
    assert_eq!(listed(&outbox, with_code(codes::ATTEMPTS_EXHAUSTED)).await, failed[1..2]);
    assert_eq!(listed(&outbox, with_code(codes::TEMPORARY)).await, [], "only the latest counts");
    Ok(())
}

#[tokio::test]
async fn many_are_resolved_at_once_and_no_more_than_were_confirmed() -> Test {
    let office = Office::new().await;
    let outbox = office.process().await?;
    let sent = MemoryTransport::new();
    for _ in 0..5 {
        outbox.send_all(vec![hello("x").build()?; 46]).await?;
    }
    send(&outbox, hello("x").expires_at(office.clock.now() + MINUTE)).await;
    drain(outbox.worker(sent.clone()).check(|_, _| Err("no".into()))).await;
    office.clock.advance(HOUR);

    let again = || outbox.resolve_all(JobState::Failed, Resolution::SendAgain);
    let preview = again().dry_run().await?;
    assert_eq!((preview.changed, preview.skipped), (230, 1));
    assert!(matches!(again().at_most(229).await, Err(Error::Changed { found: 230, .. })));
    assert_eq!(outbox.stats().await?.failed, 231);
    assert_eq!(again().at_most(230).await?.changed, 230);
    assert_eq!(drain(outbox.worker(sent)).await.completed, 230);
    let wrong_state = outbox.resolve_all(JobState::Accepted, Resolution::SendAgain).await;
    assert!(matches!(wrong_state, Err(Error::Invalid { .. })));
    assert_eq!(outbox.cancel_all(JobState::Failed).await?.changed, 1);
    Ok(())
}

#[tokio::test]
async fn queued_mail_is_cancelled_or_run_now() -> Test {
    let office = Office::new().await;
    let outbox = office.process().await?;
    let sent = MemoryTransport::new();
    let later =
        |name| hello(name).tenant(name).idempotency_key("k").scheduled_at(office.clock.now() + DAY);
    let cancelled = send(&outbox, later("cancelled")).await;
    outbox.cancel(&cancelled).await?;
    outbox.run_now(send(&outbox, later("one")).await).await?;
    send(&outbox, later("many")).await;
    let hurried = outbox.run_all_now(JobState::Queued).await?;
    assert_eq!((hurried.changed, hurried.skipped), (1, 1));
    assert_eq!(drain(outbox.worker(sent.clone())).await.completed, 2);
    assert_eq!(sent.sent()[0].date, office.clock.now(), "it is not dated tomorrow");

    assert!(matches!(outbox.cancel(&sent.sent()[0].job).await, Err(Error::Job { .. })));
    assert_eq!((job(&outbox, &cancelled).await.data, outbox.stats().await?.cancelled), (None, 1));
    office.clock.advance(2 * DAY);
    assert_eq!(outbox.purge().await?.jobs, 3);
    let again = outbox.send(later("cancelled").build()?).await?;
    assert!(again.cancelled && again.duplicate && !again.muted);
    assert!(!outbox.send(later("one").build()?).await?.cancelled);
    Ok(())
}

#[tokio::test]
async fn a_withdrawal_follows_its_transaction() -> Test {
    let office = Office::new().await;
    let outbox = office.process().audit(office.place.audit_sink()).await?;
    let id = send(&outbox, hello("x").tenant("t").idempotency_key("k")).await;
    let session = &mut office.place.session().await;
    assert!(matches!(outbox.withdraw(session, Some("t"), "k").await, Err(Error::NoTransaction)));
    rig::begin(session).await;
    assert_eq!(outbox.withdraw(session, Some("t"), "k").await?, Withdrawal::Withdrawn);
    rig::abort(session).await;
    assert_eq!(job(&outbox, &id).await.state(), JobState::Queued);

    rig::begin(session).await;
    assert_eq!(outbox.withdraw(session, None, "k").await?, Withdrawal::NotFound);
    assert_eq!(outbox.withdraw(session, Some("t"), "k").await?, Withdrawal::Withdrawn);
    rig::commit(session).await?;
    assert_eq!(drain(outbox.worker(MemoryTransport::new())).await.completed, 0);
    assert_eq!(job(&outbox, &id).await.data, None);
    assert_eq!(outbox.trail(About::Job(id)).await?.pop().unwrap().stage, Stage::Cancelled);
    Ok(())
}

#[tokio::test]
async fn a_failed_mail_that_is_withdrawn_stays_failed_and_is_not_sent_again() -> Test {
    let office = Office::new().await;
    let outbox = office.process().await?;
    let id = refused(&outbox, hello("x").idempotency_key("k"), SendErrorKind::Rejected).await;
    let before = job(&outbox, &id).await;
    let session = &mut office.place.session().await;
    rig::begin(session).await;
    for _ in 0..2 {
        assert_eq!(outbox.withdraw(session, None, "k").await?, Withdrawal::Withdrawn);
    }
    rig::commit(session).await?;

    assert_eq!(outbox.list(JobState::Failed).await?.items[0].failure(), before.failure());
    assert_eq!(job(&outbox, &id).await.data, before.data);
    let refusal = outbox.resolve(&id, Resolution::SendAgain).await.unwrap_err();
    assert!(refusal.to_string().contains("was withdrawn"), "{refusal}");
    Ok(())
}

#[tokio::test]
async fn a_withdrawal_knows_what_became_of_a_purged_mail() -> Test {
    let office = Office::new().await;
    let outbox = office.process().await?;
    let transport = MemoryTransport::new();
    transport.fail_next(SendError::new(SendErrorKind::Rejected, "no"));
    for key in ["failed", "sent"] {
        send(&outbox, hello("x").idempotency_key(key)).await;
        drain(outbox.worker(transport.clone())).await;
    }
    office.clock.advance(8 * DAY);
    assert_eq!(outbox.purge().await?.jobs, 2);
    let session = &mut office.place.session().await;
    rig::begin(session).await;
    assert_eq!(outbox.withdraw(session, None, "failed").await?, Withdrawal::Withdrawn);
    assert_eq!(outbox.withdraw(session, None, "sent").await?, Withdrawal::TooLate);
    Ok(())
}

#[tokio::test]
async fn a_withdrawal_wins_until_the_checkpoint() -> Test {
    for (step, answer, state) in [
        ("prepare", Withdrawal::Withdrawn, JobState::Cancelled),
        ("hand over", Withdrawal::TooLate, JobState::Accepted),
    ] {
        let office = Office::new().await;
        let log = Log::default();
        let outbox = office.process().await?;
        let id = send(&outbox, hello("x").idempotency_key("k")).await;
        let running = Running::start(outbox.worker(Gated { log: log.clone(), waits_at: step }));
        log.has(step).await;
        let session = &mut office.place.session().await;
        rig::begin(session).await;
        assert_eq!(outbox.withdraw(session, None, "k").await?, answer);
        rig::commit(session).await?;
        log.push("go");
        log.has("hung up").await;
        running.stop().await;
        assert_eq!(job(&outbox, &id).await.state(), state);
        assert_eq!(log.count("hand over"), usize::from(state == JobState::Accepted));
    }
    Ok(())
}

#[tokio::test]
async fn recipients_and_the_trail_follow_an_operators_decision() -> Test {
    let office = Office::new().await;
    let outbox = office.process().audit(office.place.audit_sink()).await?;
    for (kind, resolution, expected) in [
        (SendErrorKind::Temporary, Resolution::Accepted, Accepted),
        (SendErrorKind::Rejected, Resolution::Accepted, Accepted),
        (SendErrorKind::Unknown, Resolution::Accepted, Accepted),
        (SendErrorKind::Unknown, Resolution::Failed, Rejected),
    ] {
        let id = refused(&outbox, hello("x").cc("bob@example.com").max_attempts(1), kind).await;
        outbox.resolve(&id, resolution).await?;
        assert_eq!(job(&outbox, &id).await.progress.recipients, [expected; 2]);
        let trail = outbox.trail(About::Job(id)).await?;
        let by_operator = Vec::from_iter(trail.iter().map(|entry| entry.by_operator));
        assert_eq!(by_operator, [false, false, false, false, true]);
    }
    Ok(())
}

#[tokio::test]
async fn a_decision_about_a_state_that_is_gone_is_refused() -> Test {
    let office = Office::new().await;
    let outbox = office.process().await?;
    let id = refused(&outbox, hello("x"), SendErrorKind::Unknown).await;
    let seen = job(&outbox, &id).await.progress.revision;
    outbox.resolve_unchanged(&id, &seen, Resolution::Failed).await?;
    let second = outbox.resolve_unchanged(&id, &seen, Resolution::SendAgain).await;
    assert!(outbox.cancel_unchanged(&id, &seen).await.is_err());
    assert!(matches!(second, Err(Error::Job { .. })));
    assert_eq!(job(&outbox, &id).await.state(), JobState::Failed);
    Ok(())
}
