//! The gauges in a real outage. `.ci/alerts` tests the alert rules on the series that are checked here.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use metrics_exporter_prometheus::PrometheusBuilder;
use relaybus::mail::Outbox;
use relaybus::mail::store::MongoOutbox;
use relaybus::mail::transport::Smtp;
use relaybus::relay::{Relay, Webhook};
use relaybus::testing::ManualClock;
use relaybus::*;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::mail::hello;
use crate::support::*;

const SECRET: &str = "whsec_dGhlIHJlbGF5J3MgdGVzdCBzZWNyZXQh";
const RULE_TEST: &str = include_str!("../../prometheus/outage.test.yml");

/// A server that gives every caller one answer and hangs up.
struct Away {
    address: String,
    callers: Arc<AtomicUsize>,
    _serving: AbortOnDropHandle<()>,
}

impl Away {
    async fn answering(answer: &'static str) -> std::io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let (address, callers) =
            (listener.local_addr()?.to_string(), Arc::<AtomicUsize>::default());
        let count = callers.clone();
        let serving = tokio::spawn(async move {
            while let Ok((mut caller, _)) = listener.accept().await {
                let _ = caller.write_all(answer.as_bytes()).await;
                count.fetch_add(1, Ordering::AcqRel);
            }
        });
        Ok(Self { address, callers, _serving: AbortOnDropHandle::new(serving) })
    }

    async fn is_called(&self) {
        eventually(true, async || self.callers.swap(0, Ordering::AcqRel) > 0).await;
    }
}

#[tokio::test]
async fn an_outage_with_little_waiting_gives_the_series_that_the_rules_are_tested_on() -> Test {
    let exporter = PrometheusBuilder::new().build_recorder();
    let _on_this_thread = metrics::set_default_local_recorder(&exporter);
    let (endpoint, smtp) =
        (Away::answering("").await?, Away::answering("421 4.3.2 away\r\n").await?);
    let (db, clock) = (test_database().await?, ManualClock::new());
    let bus = RelayBus::new(MongoEventStore::new(&db).clock(clock.clone())).await?;
    let outbox = Outbox::builder(MongoOutbox::new(&db).clock(clock.clone()));
    let outbox = outbox.sender("shop@example.com").await?;

    let webhook = Webhook::new(&format!("http://{}/", endpoint.address))?;
    let relay = Relay::new("billing", webhook.secret(SECRET)?).matching("*");
    let events =
        bus.worker().subscribe(relay).lease(HOUR).poll_interval(50 * MILLI).register().await?;
    let mail = outbox.worker(Smtp::from_url(&format!("smtp://{}", smtp.address))?);
    publish(&bus, ["a1", "b1", "c1"]).await?;
    outbox.send(hello("waits").build()?).await?;
    let _running = Running::start(events.and(mail.lease(HOUR).poll_interval(50 * MILLI)));

    // The relay's last failure, which tells an outage, takes a moment.
    let is_outage = |it: &Obstacle| it.kind == ObstacleKind::Unavailable;
    eventually(true, async || {
        bus.operator().stats("billing").await.unwrap().waits.iter().any(is_outage)
    })
    .await;
    let mut series = BTreeMap::<String, String>::new();
    for minutes in [3, 6, 9, 12] {
        tokio::join!(endpoint.is_called(), smtp.is_called());
        // A probe that ended after the clock has moved would put the next one off for good.
        eventually((0, 0), async || {
            let mail = outbox.stats().await.unwrap();
            (bus.operator().stats("billing").await.unwrap().running, mail.running)
        })
        .await;
        clock.advance(3 * MINUTE);
        let age = format!(" {}", minutes * 60);
        let of_that_age = || {
            let text = exporter.handle().render();
            let lines = text.lines().filter_map(|line| line.strip_suffix(&age));
            Vec::from_iter(lines.filter(|it| is_tested(it)).map(String::from))
        };
        eventually(4, async || of_that_age().len()).await;
        of_that_age().into_iter().for_each(|name| *series.entry(name).or_default() += &age);
    }
    let lines = series
        .iter()
        .map(|(name, values)| format!("      - series: '{name}'\n        values: _{values}\n"));
    let recorded = String::from_iter(lines);
    assert!(RULE_TEST.contains(&format!("input_series:\n{recorded}    promql")), "{recorded}");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_timer_that_waits_behind_a_dead_letter_has_a_gauge() -> Test {
    let exporter = PrometheusBuilder::new().build_recorder();
    let _on_this_thread = metrics::set_default_local_recorder(&exporter);
    let kit = testing::TestBus::memory();
    let reminding =
        TxSubscriber::new("s", ()).on(async |(), e: Note, _, tx| match e.label.as_str() {
            "a1" => Ok(tx.set_timer("reminder", MINUTE, memo("a3")).await?),
            _ => Err(HandlerError::fatal("no")),
        });
    let _running =
        Running::start(kit.bus().worker().subscribe(reminding).lease(DAY).register().await?);
    publish(kit.bus(), ["a1", "a2"]).await?;
    eventually(1, async || kit.bus().operator().stats("s").await.unwrap().held).await;
    kit.clock().advance(11 * MINUTE);
    let line = r#"relaybus_waiting_seconds{kind="intake",name="intake",cause="timer_blocked"} 600"#;
    eventually(true, async || exporter.handle().render().contains(line)).await;
    Ok(())
}

fn is_tested(series: &str) -> bool {
    series.starts_with("relaybus_oldest_due_seconds")
        || series.starts_with("relaybus_waiting_seconds") && !series.contains("deferred")
}
