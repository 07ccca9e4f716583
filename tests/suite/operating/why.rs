//! `relaybus why` finds whatever there is, and says what it has not looked at.

use std::time::Duration;

use relaybus::mail::audit::MongoAudit;
use relaybus::mail::transport::MemoryTransport;
use relaybus::mail::{MailRetention, Outbox};
use relaybus::*;
use serde_json::json;

use super::site::{Site, failing};
use crate::mail::hello;
use crate::support::*;

/// It answers the note `a1` with so many mails, and no other note with any.
fn confirming(outbox: &Outbox, mails: usize) -> impl Into<AnySubscriber> {
    outbox.subscriber(outbox.queue(), ()).on(async move |(), e: Note, _| {
        let count = if e.label == "a1" { mails } else { 0 };
        Ok((0..count).map(|_| hello("x").build()).collect::<Result<_>>()?)
    })
}

#[tokio::test]
async fn a_keys_mail_is_found_behind_many_events_and_in_every_queue() -> Test {
    let site = Site::new().await?;
    let bus = RelayBus::mongo(&site.db).await?;
    let (mail, news) = (site.outbox("mail").await?, site.outbox("news").await?);
    let worker = bus.worker().subscribe(confirming(&mail, 1)).subscribe(confirming(&news, 1));
    let worker = worker.register().await?;
    publish(&bus, ["a1"]).await?;
    let later = || series("a", limits::PAGE_ITEMS + 1).into_iter().map(memo);
    bus.transaction(async |tx| tx.publish_all(later()).await).await?;
    worker.drain().await?;

    site.says("why a", 0, &["queued, in the queue `mail`", "queued, in the queue `news`"]).await;
    let of_news = site.json("why news a").await;
    assert_eq!(json!([of_news["mail"][0]["queue"], of_news["mail"][1]]), json!(["news", null]));
    Ok(())
}

#[tokio::test]
async fn purged_mail_is_found_behind_many_events_and_more_than_fits_is_counted() -> Test {
    let site = Site::new().await?;
    let bus = RelayBus::mongo(&site.db).await?;
    let outbox = site.outbox("mail").audit(MongoAudit::new(&site.db)).await?;
    let worker = bus.worker().subscribe(confirming(&outbox, 53)).register().await?;
    publish(&bus, series("a", 25)).await?;
    worker.drain().await?;
    site.says("why a", 0, &["3 older mails are not shown, of which 3 are waiting"]).await;

    Worker::from(outbox.worker(MemoryTransport::new())).drain().await?;
    outbox.set_retention(MailRetention::new(Duration::ZERO, Duration::ZERO)).await?;
    eventually(0, async || {
        outbox.purge().await.unwrap();
        outbox.stats().await.unwrap().accepted
    })
    .await;
    site.says("why a", 0, &["Its trail ends in accepted", "3 older purged mails"]).await;
    Ok(())
}

#[tokio::test]
async fn a_removed_subscribers_dead_letter_and_an_unkeyed_event_are_explained() -> Test {
    let site = Site::new().await?;
    let bus = RelayBus::mongo(&site.db).await?;
    let worker = bus.worker().subscribe(failing("s")).register().await?;
    publish(&bus, ["a1"]).await?;
    bus.transaction(async |tx| tx.publish(note("1")).id("dead").await).await?;
    worker.drain().await?;
    bus.transaction(async |tx| tx.publish(note("2")).id("late").delay(DAY).await).await?;

    site.says("why late", 0, &["waits at event late", "delayed: ", "no_worker: "]).await;
    assert_eq!(site.json("why late").await["subscribers"][0]["head"]["eventId"], "late");
    site.says("why dead", 0, &["can be requeued", "out of stock"]).await;
    bus.operator().remove("s").await?;
    for line in ["why a", "why dead"] {
        site.says(line, 0, &["The subscriber has been removed", "out of stock"]).await;
    }
    site.says("doctor", 0, &["`s` has been removed, and its dead letters"]).await;
    Ok(())
}

#[tokio::test]
async fn a_mail_is_found_by_its_id_and_its_correlation_with_or_without_a_bus() -> Test {
    let site = Site::new().await?;
    let outbox = site.outbox("news").await?;
    let id = outbox.send(hello("x").correlation_id("a").build()?).await?.id.to_string();
    site.says("why b", 0, &["No retained mail", "no bus"]).await;
    for _ in ["without a bus", "with one"] {
        site.says(&format!("why {id}"), 0, &["the id of this mail", "mail_due"]).await;
        site.says("why a", 0, &["the id of this correlation", &id, "mail_due"]).await;
        RelayBus::mongo(&site.db).await?;
    }
    // An order's id is often both its events' key and its mail's correlation id.
    publish(&RelayBus::mongo(&site.db).await?, ["a1"]).await?;
    let answer = site.json("why a").await;
    assert_eq!(json!([answer["found"], answer["mail"][0]["id"]]), json!(["key", id]));
    Ok(())
}

#[tokio::test]
async fn an_early_event_of_a_long_correlation_is_explained() -> Test {
    let site = Site::new().await?;
    let bus = RelayBus::mongo(&site.db).await?;
    drop(bus.worker().subscribe(failing("s")).register().await?);
    bus.transaction(async |tx| tx.publish(note("a1")).correlation_id("request").await).await?;
    let later =
        || spread("b", 25).into_iter().map(|it| Draft::from(memo(it)).correlation_id("request"));
    bus.transaction(async |tx| tx.publish_all(later()).await).await?;
    site.says("why request", 0, &["Key a, s: waits at event", "no_worker: "]).await;
    Ok(())
}

#[tokio::test]
async fn an_overdue_timer_or_tick_has_its_cause() -> Test {
    let site = Site::new().await?;
    let bus = RelayBus::mongo(&site.db).await?;
    bus.transaction(async |tx| tx.set_timer("later", DAY, note("b1")).await).await?;
    assert_eq!(site.json("why b").await["timers"][0]["obstacles"], json!([]));
    site.says("schedule set digest --every 1s --type note", 0, &[]).await;
    eventually(json!("timer_no_worker"), async || {
        site.json("why schedule:digest").await["schedules"][0]["obstacles"][0]["kind"].clone()
    })
    .await;
    site.says("doctor", 3, &["timer_no_worker", "Start any worker"]).await;
    site.says("schedule remove digest", 0, &[]).await;

    bus.transaction(async |tx| tx.set_timer("payment", MILLI, note("a1")).await).await?;
    site.says("why a", 0, &["payment is due, and has not fired", "no live worker"]).await;
    site.says("stats", 0, &["timers: waiting for", "timer_no_worker"]).await;
    Ok(())
}

#[tokio::test]
async fn a_timer_behind_its_setters_dead_letter_says_so() -> Test {
    let site = Site::new().await?;
    let bus = RelayBus::mongo(&site.db).await?;
    let setter = TxSubscriber::new("s", ()).on(async |(), e: Note, _, tx| {
        if e.label == "a2" {
            return Err(HandlerError::fatal("no"));
        }
        tx.set_timer("payment", MILLI, memo("a3")).await?;
        Ok(())
    });
    let worker = bus.worker().subscribe(setter).register().await?;
    publish(&bus, ["a1", "a2"]).await?;
    worker.drain().await?;
    site.says("why a", 0, &["timer_blocked", "`s` has not finished the key"]).await;
    Ok(())
}
