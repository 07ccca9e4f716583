//! A store that has only the methods without a default.

use std::time::{Duration, SystemTime};

use relaybus::Result;
use relaybus::mail::store::*;
use relaybus::testing::outbox_contract;

use super::*;
use crate::sources::Working;

#[derive(Clone)]
struct Minimal(MemoryOutbox);

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) -> $answer:ty;)*) => {
        #[async_trait]
        impl OutboxStore for Minimal {
            type Session = MemorySession;

            fn now(&self) -> SystemTime {
                self.0.now()
            }

            $(async fn $name(&self, $($argument: $type),*) -> Result<$answer> {
                self.0.$name($($argument),*).await
            })*
        }
    };
}

forward! {
    insert(session: Option<&mut MemorySession>, jobs: &[Job]) -> Vec<Option<Job>>;
    get(id: &JobId) -> Option<Job>;
    lanes(queue: &str) -> Vec<(Lane, SystemTime)>;
    claim(claim: &Claim) -> Vec<Job>;
    renew(leases: &[(JobId, String)], now: SystemTime, until: SystemTime) -> Vec<bool>;
    update(updates: &[Update]) -> Vec<bool>;
    expired(queue: &str, now: SystemTime, limit: usize) -> Vec<Job>;
    finished(queue: &str, state: JobState, after: Option<(SystemTime, JobId)>, limit: usize) -> Vec<Job>;
    of_events(queue: &str, events: &[String], limit: usize) -> Vec<Job>;
    count(queue: &str, which: Count, limit: u64) -> u64;
    purge(queue: &str, state: JobState, cutoff: SystemTime, limit: usize) -> u64;
    gates(queue: &str, now: SystemTime) -> Gates;
    set_pause(queue: &str, scope: &Scope, until: Option<SystemTime>) -> ();
    book(queue: &str, now: SystemTime, span: Duration) -> SystemTime;
}

#[tokio::test]
async fn it_keeps_the_contract() -> Test {
    let clock = ManualClock::new();
    Ok(outbox_contract::check(Minimal(MemoryOutbox::new().clock(clock.clone())), clock).await?)
}

#[tokio::test]
async fn a_short_lived_mail_is_put_off_for_a_worker_that_can_open_it() -> Test {
    let desk = Desk::new().await;
    let process = || Outbox::builder(Minimal(desk.store.clone())).sender("shop@example.com");
    let sealed = process().codec(AesGcm::new(&[1; 32])?).await?;
    sealed.send(hello("code").expires_at(desk.clock.now() + 2 * MINUTE).build()?).await?;
    assert_eq!(drain(process().await?.worker(MemoryTransport::new())).await.deferred, 1);
    desk.clock.advance(MINUTE);
    assert_eq!(drain(sealed.worker(MemoryTransport::new())).await.completed, 1);
    let refusal = sealed.list(JobState::Queued).await.unwrap_err();
    assert!(refusal.to_string().contains("OutboxStore::find"), "{refusal}");
    Ok(())
}

#[tokio::test]
async fn a_job_that_is_kept_for_its_key_loses_its_data_on_time() -> Test {
    let desk = Desk::new().await;
    let outbox = Outbox::builder(Minimal(desk.store.clone())).await?;
    let id = desk.send(hello("x").idempotency_key("k")).await;
    drain(outbox.worker(Console::new()).check(|_, _| Err("no".into()))).await;
    for (wait, has_data) in [(7 * DAY - MILLI, true), (MILLI, false), (DAY, false)] {
        desk.clock.advance(wait);
        outbox.purge().await?;
        assert_eq!(desk.job(&id).await.data.is_some(), has_data);
    }
    Ok(())
}

#[tokio::test]
async fn mails_that_have_crashed_as_suspects_run_one_at_a_time_beside_fresh_mail() -> Test {
    for has_lanes_by_need in [false, true] {
        let desk = Desk::new().await;
        let log = Log::default();
        let minimal = Outbox::builder(Minimal(desk.store.clone())).await?;
        let outbox = if has_lanes_by_need { &desk.outbox } else { &minimal };
        let start = || Running::start(outbox.worker(Working::new(&log)).concurrency(2));
        desk.send(hello("poison")).await;
        desk.send(hello("poison")).await;
        for crashes in 1..=2 {
            let running = start();
            log.reaches(2 * crashes).await;
            running.crash().await;
            desk.clock.advance(MINUTE);
        }
        let running = start();
        log.reaches(5).await;
        desk.send(hello("fresh")).await;
        log.reaches(6).await;
        assert_eq!(log.all()[4..], ["poison", "fresh"]);
        running.crash().await;
    }
    Ok(())
}
