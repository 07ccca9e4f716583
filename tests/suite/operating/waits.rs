//! Work that is put off has its age and its cause in `stats` and in `doctor`.

use relaybus::mail::transport::{MemoryTransport, SendError, SendErrorKind};
use relaybus::*;
use serde_json::json;

use super::site::Site;
use crate::mail::hello;
use crate::support::*;

#[tokio::test]
async fn an_outage_and_a_failing_hook_are_problems_with_their_causes() -> Test {
    let site = Site::new().await?;
    let bus = RelayBus::mongo(&site.db).await?;
    let away = Subscriber::new("away", ())
        .on(async |(), _: Note, _| Err(HandlerError::unavailable("unknown issuer")));
    let hooked = Subscriber::new("hooked", ())
        .on(async |(), _: Note, _| Err(HandlerError::fatal("no")))
        .on_dead_letter(async |(), _, _, _| Err(HandlerError::retry("the ledger is locked")));
    let _running = Running::start(bus.worker().subscribe(away).subscribe(hooked).register().await?);
    publish(&bus, spread("a", 10)).await?;
    for (id, kind) in [("away", ObstacleKind::Unavailable), ("hooked", ObstacleKind::HookFailing)] {
        let waits = async || bus.operator().stats(id).await.unwrap().waits;
        eventually(true, async || waits().await.iter().any(|it| it.kind == kind)).await;
    }

    let waits = site.json("stats away").await["subscribers"][0]["waits"].take();
    let outage = waits.as_array().unwrap().iter().find(|it| it["kind"] == "unavailable").unwrap();
    assert!(outage["ageSeconds"].as_f64().unwrap() > 0.0 && outage["fault"] == true, "{outage}");
    let causes =
        ["unknown issuer", "Bring the downstream back", "the ledger is locked", "Fix the hook"];
    site.says("stats", 0, &[&causes[..], &["DOWNSTREAM AWAY", "away: waiting for"]].concat()).await;
    let findings = site.says("doctor", 3, &causes).await;
    let is_problem =
        |cause| findings.lines().any(|it| it.starts_with("problem") && it.contains(cause));
    assert!(causes.into_iter().all(is_problem) && !findings.contains("is served"), "{findings}");
    Ok(())
}

#[tokio::test]
async fn the_doctor_checks_a_mail_queue() -> Test {
    let site = Site::new().await?;
    let outbox = site.outbox("mail").await?;
    site.says("doctor", 0, &["`mail` has no mail, and no worker"]).await;
    outbox.send(hello("x").build()?).await?;
    site.says("doctor", 3, &["`mail` has no worker, and 1 mails are due"]).await;

    let transport = MemoryTransport::new();
    for _ in 0..1000 {
        transport.fail_next(SendError::new(SendErrorKind::Auth, "535 wrong password"));
    }
    let running = Running::start(outbox.worker(transport));
    eventually(json!("mail_transport_down"), async || {
        site.json("stats").await["mail"]["waits"][0]["kind"].clone()
    })
    .await;
    site.says("stats", 0, &["mail queue mail: waiting for"]).await;
    site.says("doctor", 3, &["535 wrong password"]).await;
    running.stop().await;

    let _running = Running::start(outbox.worker(MemoryTransport::new()));
    let state = async || outbox.stats().await.map(|it| (it.accepted, it.workers)).unwrap();
    eventually((1, 1), state).await;
    site.says("doctor", 0, &["`mail` is served"]).await;
    Ok(())
}
