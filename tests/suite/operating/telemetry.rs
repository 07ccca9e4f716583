//! Spans, links and metrics. Each test has a process of its own, since tracers and recorders are global.

use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use opentelemetry::trace::{SpanKind, Status, TracerProvider};
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider, SpanData};
use relaybus::mail::transport::MemoryTransport;
use relaybus::testing::TestBus;
use relaybus::{HandlerError, Subscriber, TraceContext};
use tracing::Instrument;
use tracing_subscriber::layer::SubscriberExt;

use crate::mail::hello;
use crate::support::*;

/// Publishes a note that the subscriber `confirm` answers with a mail, and that `broken` fails on.
async fn place_an_order() -> Test {
    let kit = TestBus::memory();
    let outbox = kit.outbox().sender("shop@example.com").await?;
    kit.subscribe(
        outbox.subscriber("confirm", ()).on(async |(), _: Note, _| Ok(vec![hello("x").build()?])),
    )
    .await?;
    let broken = async |(), e: Note, _| Err(HandlerError::fatal(e.label).code("declined"));
    kit.subscribe(Subscriber::new("broken", ()).on(broken)).await?;
    kit.add(outbox.worker(MemoryTransport::new())).await;
    publish(kit.bus(), ["private1"]).instrument(tracing::info_span!("request")).await?;
    kit.clock().advance(MINUTE);
    Ok(kit.drain().await.map(drop)?)
}

async fn has_passed_alone() -> bool {
    child_role().is_none() && {
        assert!(child_process("alone").status().await.unwrap().success());
        true
    }
}

fn attribute(span: &SpanData, name: &str) -> Option<String> {
    span.attributes.iter().find(|it| it.key.as_str() == name).map(|it| it.value.to_string())
}

#[tokio::test]
async fn links_lead_from_the_mail_to_the_handler_to_the_publisher() -> Test {
    if has_passed_alone().await {
        return Ok(());
    }
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer))?;
    place_an_order().await?;
    let memos = || ["a1", "b1"].map(memo);
    TestBus::memory().bus().transaction(async |tx| tx.publish_all(memos()).await).await?;

    let spans = exporter.get_finished_spans()?;
    let named = |name: &str| spans.iter().find(|it| it.name == name).expect(name);
    let handler = |id: &str| {
        let group =
            |it: &&SpanData| attribute(it, "messaging.consumer.group.name").as_deref() == Some(id);
        spans.iter().find(group).expect(id)
    };
    let send = named("send note");
    let confirm = handler("confirm");
    let mail = named("process mail");
    assert_eq!(send.parent_span_id, named("request").span_context.span_id());
    for (from, to) in [(mail, confirm), (confirm, send)] {
        let ids = |it: &opentelemetry::trace::SpanContext| (it.trace_id(), it.span_id());
        assert_eq!(ids(&from.links.links[0].span_context), ids(&to.span_context));
        assert_ne!(from.span_context.trace_id(), to.span_context.trace_id());
    }
    assert_eq!([&send.span_kind, &confirm.span_kind], [&SpanKind::Producer, &SpanKind::Consumer]);
    assert_eq!(attribute(confirm, "messaging.operation.type").unwrap(), "process");
    assert_eq!(
        attribute(confirm, "messaging.message.id").unwrap(),
        attribute(send, "messaging.message.id").unwrap()
    );

    let batch = named("send memo");
    for (span, name, number) in
        [(confirm, "relaybus.attempt", 1), (batch, "messaging.batch.message_count", 2)]
    {
        let found = span.attributes.iter().find(|it| it.key.as_str() == name).expect(name);
        assert_eq!(found.value, opentelemetry::Value::I64(number));
    }

    let broken = handler("broken");
    assert!(matches!(broken.status, Status::Error { .. }) && confirm.status == Status::Unset);
    assert_eq!(attribute(broken, "error.type").unwrap(), "declined");
    let all = format!("{spans:?}");
    assert!(!all.contains("private") && !all.contains("@example.com"), "{all}");
    Ok(())
}

#[tokio::test]
async fn outcomes_lag_and_durations_are_measured() -> Test {
    if has_passed_alone().await {
        return Ok(());
    }
    let recorder = DebuggingRecorder::new();
    let snapshots = recorder.snapshotter();
    recorder.install()?;
    place_an_order().await?;

    let mut found =
        Vec::from_iter(snapshots.snapshot().into_vec().into_iter().map(|(key, _, _, value)| {
            let name = key.key().name();
            let labels = Vec::from_iter(key.key().labels().map(|it| it.value()));
            let value = match value {
                DebugValue::Histogram(lags) if name.contains("lag") => format!("{}s", lags[0]),
                DebugValue::Histogram(durations) => format!("{}x", durations.len()),
                DebugValue::Counter(count) => count.to_string(),
                DebugValue::Gauge(_) => "0".into(),
            };
            format!("{name} {} {value}", labels.join(","))
        }));
    assert!(found.contains(&"relaybus_handled_total subscriber,confirm,dead 0".into()));
    found.retain(|line| !line.ends_with(" 0"));
    found.sort();
    assert_eq!(
        found,
        [
            "relaybus_duration_seconds mail,mail 1x",
            "relaybus_duration_seconds subscriber,broken 1x",
            "relaybus_duration_seconds subscriber,confirm 1x",
            "relaybus_handled_total mail,mail,completed 1",
            "relaybus_handled_total subscriber,broken,dead 1",
            "relaybus_handled_total subscriber,confirm,completed 1",
            "relaybus_lag_seconds mail,mail 0s",
            "relaybus_lag_seconds subscriber,broken 60s",
            "relaybus_lag_seconds subscriber,confirm 60s",
            "relaybus_published_total note 1",
        ]
    );
    Ok(())
}

#[tokio::test]
async fn a_histogram_comes_back_after_its_exporter_has_forgotten_it() -> Test {
    let kit = TestBus::memory();
    kit.subscribe(recorder("s", &Log::default())).await?;
    // The second recorder knows none of the first one's handles, like an exporter after its time-out.
    for _ in 0..2 {
        let exporter = DebuggingRecorder::new();
        let _on_this_thread = metrics::set_default_local_recorder(&exporter);
        publish(kit.bus(), ["a1"]).await?;
        kit.drain().await?;
        let metrics = exporter.snapshotter().snapshot().into_vec();
        let histograms = metrics
            .iter()
            .filter(|it| matches!(&it.3, DebugValue::Histogram(all) if all.len() == 1));
        assert_eq!(histograms.count(), 2, "{metrics:?}");
    }
    Ok(())
}

#[cfg(feature = "cli")]
#[tokio::test(start_paused = true)]
async fn a_producer_exports_its_queues_gauges_until_a_worker_does() -> Test {
    let exporter = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _on_this_thread = metrics::set_default_local_recorder(&exporter);
    let shows = async |gauge: &str, value: u32| {
        let line = format!("relaybus_{gauge}{{kind=\"mail\",name=\"mail\"}} {value}\n");
        eventually(true, async || exporter.handle().render().contains(&line)).await;
    };
    let outbox = TestBus::memory().outbox().sender("shop@example.com").await?;
    outbox.send(hello("x").build()?).await?;
    shows("backlog", 1).await;
    shows("workers", 0).await;
    assert!(exporter.handle().render().contains("# HELP relaybus_backlog "));

    let running = Running::start(outbox.worker(MemoryTransport::new()));
    shows("workers", 1).await;
    shows("backlog", 0).await;
    running.stop().await;
    outbox.send(hello("y").build()?).await?;
    shows("backlog", 1).await;
    drop(outbox);
    shows("backlog", 0).await;
    Ok(())
}

#[test]
fn a_traceparent_that_the_standard_forbids_is_refused() {
    let trace = "0af7651916cd43dd8448eb211c80319c";
    let parent = "b7ad6b7169203331";
    for (traceparent, cause) in [
        (format!("ff-{trace}-{parent}-01"), "`ff`"),
        (format!("00-{:032}-{parent}-01", 0), "zeros"),
        (format!("00-{trace}-{:016}-01", 0), "zeros"),
        (format!("00-{trace}-{parent}-01-more"), "hex digits"),
        (format!("01-{trace}-{parent}-01-\r\nx"), "hex digits"),
        (format!("00-{}-{parent}-01", trace.to_uppercase()), "lower-case"),
    ] {
        let error = TraceContext::new(&traceparent, None).unwrap_err().to_string();
        assert!(error.contains(cause), "{traceparent}: {error}");
    }
    for traceparent in
        [format!(" 00-{trace}-{parent}-00\n"), format!("01-{trace}-{parent}-01-more")]
    {
        assert_eq!(
            TraceContext::new(&traceparent, None).unwrap().traceparent(),
            traceparent.trim()
        );
    }
}

#[tokio::test]
async fn the_ticks_that_are_dropped_after_downtime_are_counted() -> Test {
    if has_passed_alone().await {
        return Ok(());
    }
    let recorder = DebuggingRecorder::new();
    let snapshots = recorder.snapshotter();
    recorder.install()?;
    let kit = TestBus::memory();
    kit.schedule(relaybus::Schedule::every("interval", HOUR, note("a1"))).await?;
    kit.schedule(relaybus::Schedule::cron("cron", "0 * * * *", note("b1"))).await?;
    kit.clock().advance(DAY);
    kit.drain().await?;
    let all = snapshots.snapshot().into_vec();
    let missed = all.iter().find(|(key, ..)| key.key().name() == "relaybus_missed_ticks_total");
    assert_eq!(missed.map(|(.., value)| value), Some(&DebugValue::Counter(2 * 23)));
    Ok(())
}
