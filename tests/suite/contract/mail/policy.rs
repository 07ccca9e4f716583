//! What is stored with a queue holds for every process.

use serde_json::{Value, json};

use super::*;

impl Office {
    async fn edit_policy(&self, edit: impl FnOnce(&mut Value)) -> Test {
        let stored = self.store.policy(None, "mail").await?;
        let mut policy = serde_json::to_value(&stored)?;
        edit(&mut policy);
        policy["revision"] = json!(stored.revision + 1);
        assert!(self.store.replace_policy("mail", &serde_json::from_value(policy)?).await?);
        Ok(())
    }

    /// Leaves the jobs as a release without policies would have.
    async fn forget_policy(&self) -> Test {
        self.edit_policy(|policy| *policy = json!({})).await
    }
}

fn keyed(subject: &str) -> Mail {
    hello(subject).idempotency_key("k").tenant("ada").correlation_id("ada").build().unwrap()
}

#[tokio::test]
async fn a_process_at_default_settings_obeys_the_stored_retention() -> Test {
    let office = Office::new().await;
    let plain = office.process().await?;
    let worker = Worker::from(plain.worker(MemoryTransport::new()));
    assert_eq!(plain.retention().await?.effective, Some(MailRetention::default()));
    let long = MailRetention::new(90 * DAY, 90 * DAY).keep_data(KeepData::All);
    let owner = office.process().retention(long.clone()).await?;
    let later = office.process().await?;

    let id = send(&owner, hello("x")).await;
    worker.drain().await?;
    office.clock.advance(89 * DAY);
    assert_eq!((plain.purge().await?.jobs, later.purge().await?.jobs), (0, 0));
    assert!(job(&plain, &id).await.data.is_some());
    assert_eq!(later.retention().await?.effective, Some(long));
    office.clock.advance(DAY);
    assert_eq!(plain.purge().await?.jobs, 1);
    Ok(())
}

#[tokio::test]
async fn the_longest_setting_counts_also_among_programs_of_one_name() -> Test {
    let office = Office::new().await;
    let long = MailRetention::new(90 * DAY, HOUR).keep_data(KeepData::All);
    let billing = office.process().retention(long).await?;
    let short = MailRetention::new(DAY, 2 * DAY);
    let shop = office.process().retention(short.clone()).await?;
    let longest = MailRetention::new(90 * DAY, 2 * DAY).keep_data(KeepData::All);
    send(&billing, hello("x")).await;
    drain(shop.worker(MemoryTransport::new())).await;
    office.clock.advance(89 * DAY);
    assert_eq!(shop.purge().await?.jobs, 0);

    // A purge declares its outbox's setting again.
    billing.purge().await?;
    for (wait, expected) in [(89 * DAY, longest), (2 * DAY, short.clone())] {
        office.clock.advance(wait);
        shop.purge().await?;
        assert_eq!(shop.retention().await?.effective, Some(expected));
    }
    office.clock.advance(999 * DAY);
    assert_eq!(shop.retention().await?.effective, Some(short), "the last one stays");

    shop.set_retention(MailRetention::new(HOUR, HOUR)).await?;
    billing.purge().await?;
    assert_eq!(shop.retention().await?.effective, Some(MailRetention::new(HOUR, HOUR)));
    Ok(())
}

#[tokio::test]
async fn a_setting_without_a_time_lapses_only_once_its_program_has_set_another() -> Test {
    let office = Office::new().await;
    let days = |count| MailRetention::new(count * DAY, count * DAY);
    office.process().retention(days(90)).await?;
    office
        .edit_policy(|policy| {
            policy["retentions"][0]["declaredAtMillis"].take();
        })
        .await?;
    office.clock.advance(999 * DAY);
    let shop = office.process().retention(days(1)).await?;
    for (wait, expected) in [(89, 90), (2, 1)] {
        office.clock.advance(wait * DAY);
        shop.purge().await?;
        assert_eq!(shop.retention().await?.effective, Some(days(expected)));
    }
    Ok(())
}

#[tokio::test]
async fn a_queue_that_is_older_than_its_policy_loses_nothing_until_its_owner_speaks() -> Test {
    let office = Office::new().await;
    let earlier = office.process().await?;
    let id = send(&earlier, hello("x")).await;
    office.forget_policy().await?;
    let retention = office.process().await?.retention().await?.effective;
    assert_eq!(retention, Some(MailRetention::default()), "nothing has finished yet");

    earlier.cancel(send(&earlier, hello("x")).await).await?;
    office.forget_policy().await?;
    let plain = office.process().await?;
    drain(plain.worker(MemoryTransport::new())).await;
    office.clock.advance(999 * DAY);
    assert_eq!((plain.retention().await?.effective, plain.purge().await?.jobs), (None, 0));
    assert!(job(&plain, &id).await.data.is_some());

    office.process().retention(MailRetention::default()).await?;
    assert_eq!(plain.purge().await?.jobs, 2);
    Ok(())
}

#[tokio::test]
async fn a_key_outlasts_its_job_and_keeps_nothing_else() -> Test {
    let office = Office::new().await;
    let outbox = office.process().retention(MailRetention::new(HOUR, HOUR)).await?;
    let transport = MemoryTransport::new();
    transport.fail_next(SendError::new(SendErrorKind::Rejected, "no"));
    let id = outbox.send(keyed("x")).await?.id;
    let whole = job(&outbox, &id).await;
    drain(outbox.worker(transport.clone())).await;
    office.clock.advance(29 * DAY);
    assert_eq!(outbox.purge().await?.jobs, 1);

    assert_eq!((outbox.get(&id).await?, outbox.stats().await?.failed), (None, 0));
    assert!(outbox.send(keyed("x")).await?.duplicate);
    assert!(matches!(outbox.send(keyed("other")).await, Err(Error::KeyReused { .. })));
    let stub = serde_json::to_string(&office.store.insert(None, &[whole]).await?)?;
    assert!(!stub.contains("ada") && stub.contains(id.as_str()), "{stub}");
    assert_eq!(drain(outbox.worker(transport)).await.completed, 0);
    Ok(())
}

type Setting = fn(OutboxBuilder<Session>) -> OutboxBuilder<Session>;

const WAYS_TO_MAKE_IDS: [Setting; 4] = [
    |outbox| outbox,
    |outbox| outbox.id_secret(&[1; 32]),
    |outbox| outbox.id_secret(&[2; 32]),
    |outbox| outbox.id_format(|seed| format!("mail-{seed}")),
];

#[tokio::test]
async fn a_process_that_would_derive_other_ids_is_refused() -> Test {
    let office = Office::new().await;
    for (position, first) in WAYS_TO_MAKE_IDS.iter().enumerate() {
        let queue = format!("queue-{position}");
        first(office.process().queue(&queue)).await?;
        for (other, second) in WAYS_TO_MAKE_IDS.iter().enumerate() {
            let refusal = second(office.process().queue(&queue)).await.err();
            let names_secret = refusal.map(|error| error.to_string().contains("id_secret"));
            assert_eq!(names_secret, (other != position).then_some(true));
        }
    }
    Ok(())
}

#[tokio::test]
async fn in_an_older_queue_a_process_without_the_secret_locks_out_no_producer() -> Test {
    let office = Office::new().await;
    let secret = || office.process().id_secret(&[1; 32]);
    secret().await?.send(keyed("x")).await?;
    office.forget_policy().await?;
    let early = office.process().await?;
    assert!(secret().await?.send(keyed("x")).await?.duplicate);
    assert!(early.send(keyed("x")).await.is_err() && office.process().await.is_err());

    // Where there never was a secret, the first mail with a key settles that.
    office.forget_policy().await?;
    office.process().await?.send(keyed("x")).await?;
    assert!(secret().await.is_err());
    Ok(())
}

#[tokio::test]
async fn a_sealed_queue_takes_no_mail_in_clear_until_its_sealing_is_ended() -> Test {
    let office = Office::new().await;
    office.process().codec(AesGcm::new(&[1; 32])?).await?;
    let refusal = office.process().await?.send(keyed("x")).await.unwrap_err();
    assert!(refusal.to_string().contains("in clear"), "{refusal}");
    assert_eq!(office.process().stop_sealing().await?.stats().await?.due, 0);
    office.process().await?.send(keyed("x")).await?;
    Ok(())
}

#[tokio::test]
async fn a_producer_that_runs_without_a_codec_notices_that_its_queue_is_sealed() -> Test {
    let office = Office::new().await;
    let early = office.process().await?;
    early.send(keyed("x")).await?;
    office.process().codec(AesGcm::new(&[1; 32])?).await?;
    office.clock.advance(10 * SECOND);
    let session = &mut office.place.session().await;
    rig::begin(session).await;
    for refusal in [early.send(keyed("x")).await, early.enqueue(session, keyed("x")).await] {
        assert!(refusal.unwrap_err().to_string().contains("in clear"));
    }
    Ok(())
}

#[tokio::test]
async fn a_signing_key_with_the_wrong_secret_is_refused() -> Test {
    let office = Office::new().await;
    let with = |id, byte| office.process().signing_key(SigningKey::new(id, &[byte; 32]).unwrap());
    with("a", 1).await?;
    assert!(with("a", 2).await.unwrap_err().to_string().contains("another secret"));
    with("b", 2).await?;
    with("a", 1).await?;
    Ok(())
}

#[tokio::test]
async fn a_worker_without_a_rate_limit_keeps_that_of_the_others() -> Test {
    let office = Office::new().await;
    let outbox = office.process().await?;
    let sent = MemoryTransport::new();
    let limited = Running::start(outbox.worker(sent.clone()).rate_limit(1, HOUR));
    eventually(1, async || outbox.stats().await.unwrap().workers).await;
    let unlimited = Running::start(outbox.worker(sent.clone()).poll_interval(10 * MILLI));
    eventually(2, async || outbox.stats().await.unwrap().workers).await;
    outbox.pause(Scope::Queue).await?;
    outbox.send_all(vec![hello("x").build()?; 20]).await?;
    outbox.resume(Scope::Queue).await?;
    eventually(true, async || !sent.sent().is_empty()).await;
    drain(outbox.worker(sent.clone())).await;
    unlimited.stop().await;
    limited.stop().await;
    assert_eq!((sent.sent().len(), outbox.stats().await?.workers), (1, 0));
    Ok(())
}
