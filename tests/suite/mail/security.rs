//! Hashes, signatures, seals and versions.

use relaybus::mail::store::OutboxStore;

use super::*;

fn key(id: &str, byte: u8) -> SigningKey {
    SigningKey::new(id, &[byte; 32]).unwrap()
}

/// Enqueues through `producer`, changes the job as a writer to the store could, and lets `consumer`
/// work on it.
async fn tampered(
    producer: fn(OutboxBuilder<MemorySession>) -> OutboxBuilder<MemorySession>,
    change: fn(&mut Job),
    consumer: fn(OutboxBuilder<MemorySession>) -> OutboxBuilder<MemorySession>,
) -> String {
    let source = Desk::new().await;
    let desk = Desk::new().await;
    producer(builder(&source.store))
        .await
        .unwrap()
        .send(hello("x").build().unwrap())
        .await
        .unwrap();
    let mut job = source.store.jobs().remove(0);
    change(&mut job);
    desk.store.insert(None, std::slice::from_ref(&job)).await.unwrap();
    desk.clock.advance(SECOND);
    drain(consumer(builder(&desk.store)).await.unwrap().worker(MemoryTransport::new())).await;
    desk.outcome(&job.id).await
}

fn redirect(job: &mut Job) {
    job.data = job.data.take().map(|data| data.replace("ada@", "eve@"));
}

/// As anyone could who knows the format.
fn rehash(job: &mut Job) {
    use base64::prelude::{BASE64_STANDARD, Engine};
    job.digest =
        BASE64_STANDARD.encode(<sha2::Sha256 as sha2::Digest>::digest(job.data.as_ref().unwrap()));
}

#[tokio::test]
async fn a_changed_or_forged_job_is_not_sent() {
    let plain = |outbox| outbox;
    let signed = |outbox: OutboxBuilder<_>| outbox.signing_key(key("a", 1));
    let forge = |job: &mut Job| {
        redirect(job);
        rehash(job);
    };
    assert_eq!(tampered(plain, redirect, plain).await, "failed 1 queue.hash_mismatch");
    assert_eq!(tampered(plain, forge, plain).await, "accepted 1 -", "a hash alone stops no forger");
    for change in [forge, |job: &mut Job| job.id = "replayed".into()] {
        assert_eq!(tampered(signed, change, signed).await, "failed 1 queue.signature_invalid");
    }
    let rotated =
        |outbox: OutboxBuilder<_>| outbox.signing_key(key("b", 2)).signing_key(key("a", 1));
    assert_eq!(tampered(signed, |_| {}, rotated).await, "accepted 1 -");
    assert_eq!(tampered(rotated, |_| {}, signed).await, "queued 0 queue.signing_key_missing");
    let strip = |job: &mut Job| job.signature = None;
    assert_eq!(tampered(signed, strip, signed).await, "queued 0 queue.signing_key_missing");
}

#[tokio::test]
async fn a_job_from_a_later_release_waits_for_a_worker_that_reads_it() {
    let plain = |outbox| outbox;
    let new_field = |job: &mut Job| {
        job.data = job.data.take().map(|data| data.replacen('{', r#"{"amp":"x","#, 1));
        rehash(job);
    };
    let garbage = |job: &mut Job| {
        job.data = Some("[secret".into());
        rehash(job);
    };
    assert_eq!(
        tampered(plain, |job| job.version = 2, plain).await,
        "queued 0 queue.unsupported_version"
    );
    assert_eq!(tampered(plain, new_field, plain).await, "queued 0 queue.unsupported_version");
    assert_eq!(tampered(plain, garbage, plain).await, "failed 1 queue.invalid_job");
}

#[tokio::test]
async fn a_sealed_job_opens_only_with_its_key_and_under_its_id() {
    let sealed = |outbox: OutboxBuilder<_>| outbox.codec(AesGcm::new(&[1; 32]).unwrap());
    let other = |outbox: OutboxBuilder<_>| outbox.codec(AesGcm::new(&[2; 32]).unwrap());
    let rotated = |outbox: OutboxBuilder<_>| {
        outbox.codec(AesGcm::new(&[2; 32]).unwrap().or_open_with(&[1; 32]).unwrap())
    };
    assert_eq!(tampered(sealed, |_| {}, rotated).await, "accepted 1 -");
    assert_eq!(tampered(sealed, |_| {}, |outbox| outbox).await, "queued 0 queue.codec_missing");
    assert_eq!(tampered(sealed, |_| {}, other).await, "queued 0 queue.codec_failed");
    assert_eq!(
        tampered(sealed, |job| job.id = "moved".into(), sealed).await,
        "queued 0 queue.codec_failed"
    );
    assert_eq!(
        tampered(sealed, |job| job.data = Some("AAAA".into()), sealed).await,
        "failed 1 queue.codec_failed"
    );
    assert!(AesGcm::new(&[1; 16]).is_err() && SigningKey::new("a", &[1; 16]).is_err());
}

#[tokio::test]
async fn a_sealed_job_shows_nothing_to_guess_by_and_still_tells_a_duplicate() -> Test {
    let clear = Desk::new().await;
    let desk = Desk::new().await;
    let sealed = builder(&desk.store).codec(AesGcm::new(&[1; 32])?).await?;
    let mail = |code| hello(code).idempotency_key("k").build().unwrap();
    clear.outbox.send(mail("code 123456")).await?;
    sealed.send(mail("code 123456")).await?;
    let stored = serde_json::to_string(&desk.store.jobs())?;
    for secret in ["code 123456", "ada@", &clear.store.jobs()[0].digest] {
        assert!(!stored.contains(secret), "{stored}");
    }
    assert!(sealed.send(mail("code 123456")).await?.duplicate);
    assert!(matches!(sealed.send(mail("code 654321")).await, Err(Error::KeyReused { .. })));
    Ok(())
}
