//! A worker leaves to others what it cannot send.

use super::*;

fn key(id: &str) -> SigningKey {
    SigningKey::new(id, id.repeat(32).as_bytes()).unwrap()
}

fn templates(name: &str) -> Templates {
    Templates::embedded([(format!("{name}.txt").as_str(), "Hello.")]).unwrap()
}

type Build = fn(OutboxBuilder<Session>) -> OutboxBuilder<Session>;
type Equip = fn(MailWorker<Session>) -> MailWorker<Session>;

/// How a process is set up.
#[derive(Clone, Copy)]
struct Setup(Build, Equip);

const BARE: Setup = Setup(|outbox| outbox, |worker| worker);

#[tokio::test]
async fn mail_waits_uncharged_for_a_worker_that_has_what_it_needs() -> Test {
    let keys = |build: Build| Setup(build, |worker| worker);
    let tools = |equip: Equip| Setup(|outbox| outbox, equip);
    let templated = Mail::template("new", &()).subject("x").to("ada@example.com").build()?;
    let attached = hello("x").attach(Attachment::reference("a.txt", "text/plain", "a")).build()?;
    let plain = hello("x").build()?;
    let sealing = keys(|it| it.codec(AesGcm::new(&[2; 32]).unwrap()));
    let old_signing = keys(|it| it.signing_key(key("old")));
    let new_templates = tools(|it| it.templates(templates("new")));
    let cases = [
        (&plain, sealing, BARE, "no codec"),
        (&plain, sealing, keys(|it| it.codec(AesGcm::new(&[1; 32]).unwrap())), "sealing keys"),
        (&plain, keys(|it| it.signing_key(key("new"))), old_signing, "signing key `new`"),
        (&plain, BARE, old_signing, "not signed"),
        (&templated, new_templates, BARE, "`new`"),
        (&templated, new_templates, tools(|it| it.templates(templates("old"))), "new"),
        (&attached, tools(|it| it.attachments(async |_, _| Ok(vec![1]))), BARE, "resolver"),
    ];
    let office = Office::new().await;
    for (position, (mail, able, unable, missing)) in cases.into_iter().enumerate() {
        let sent = MemoryTransport::new();
        let open = async |Setup(build, equip)| {
            let outbox = build(office.process().queue(format!("queue-{position}"))).await.unwrap();
            let worker = Worker::from(equip(outbox.worker(sent.clone())));
            (outbox, worker)
        };
        let (outbox, able) = open(able).await;
        let (_, unable) = open(unable).await;
        let id = outbox.send_all(vec![mail.clone(); 12]).await?.remove(0)?.id;
        assert_eq!(unable.drain().await?.deferred, 12, "{missing}");
        assert_eq!(unable.drain().await?.deferred, 0, "it passes over them");
        office.clock.advance(30 * DAY);
        assert_eq!(unable.drain().await?.deferred, 1, "one probe, and no end to the wait");

        let waiting = job(&outbox, &id).await;
        let why = outbox.why(&waiting).await?.remove(0);
        assert_eq!((why.kind, waiting.progress.attempts), (ObstacleKind::MailNeedsWorker, 0));
        assert!(why.detail.as_ref().unwrap().contains(missing), "{why:?}");
        assert_eq!(able.drain().await?.completed, 12, "with no delay");
    }
    Ok(())
}

#[tokio::test]
async fn mail_that_waits_for_a_worker_holds_up_no_other_and_obeys_pause_and_expiry() -> Test {
    let office = Office::new().await;
    let outbox = office.process().await?;
    let sent = MemoryTransport::new();
    let templated = || Mail::template("new", &()).subject("x").to("ada@example.com").tenant("a:/");
    let short_lived = send(&outbox, templated().expires_at(office.clock.now() + MINUTE)).await;
    let unable = Worker::from(outbox.worker(sent.clone()));
    unable.drain().await?;
    office.clock.advance(MINUTE);
    send(&outbox, templated()).await;
    send(&outbox, hello("ready").tenant("a:/")).await;
    assert_eq!(unable.drain().await?.completed, 1);
    assert_eq!(job(&outbox, &short_lived).await.failure().unwrap().code, codes::EXPIRED);

    let able = || outbox.worker(sent.clone()).templates(templates("new"));
    outbox.pause(Scope::Tenant("a:/".into())).await?;
    assert_eq!(drain(able()).await.completed, 0);
    assert_eq!(outbox.list(Jobs::in_state(JobState::Queued).tenant("a:/")).await?.items.len(), 1);
    outbox.resume(Scope::Tenant("a:/".into())).await?;
    assert_eq!(drain(able()).await.completed, 1);
    Ok(())
}
