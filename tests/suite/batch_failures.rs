//! Whether a batch handler fails over its events or over an outage.
//!
//! A worker looks for the answer within one slice, whose size goes by time. So these run on a paused clock.

use relaybus::testing::{MemorySession, TestBus};
use relaybus::*;

use crate::support::*;

type Notes = Vec<(Note, Context)>;

/// A batch handler of either kind that writes down each event, and fails over those that are `bad`.
fn failing_over(
    log: &Log,
    is_transactional: bool,
    bad: fn(&str, &Log) -> bool,
) -> AnySubscriber<MemorySession> {
    let handle = move |log: Log, batch: Notes| {
        batch.iter().for_each(|(note, _)| log.push(&note.label));
        let is_bad = batch.iter().any(|(note, _)| bad(&note.label, &log));
        if is_bad { Err(HandlerError::retry("no")) } else { Ok(()) }
    };
    if is_transactional {
        let handler =
            async move |log: Log, batch: Notes, _: &mut Tx<MemorySession>| handle(log, batch);
        return TxSubscriber::new("s", log.clone()).on_batch(handler).concurrency(1).into();
    }
    let handler = move |log: Log, batch: Notes| std::future::ready(handle(log, batch));
    Subscriber::new("s", log.clone()).on_batch(handler).concurrency(1).into()
}

#[tokio::test(start_paused = true)]
async fn a_batch_handler_that_fails_over_everything_backs_off_whole() -> Test {
    for is_transactional in [false, true] {
        let kit = TestBus::memory();
        let log = Log::default();
        kit.subscribe(failing_over(&log, is_transactional, |_, log| log.count("back") == 0))
            .await?;
        publish(kit.bus(), series("", 200)).await?;
        for _ in 0..4 {
            kit.drain().await?;
            kit.clock().advance(MINUTE);
        }
        log.push("back");
        assert_eq!(kit.drain().await?.completed, 200);
        let calls = log.all().len();
        assert!(calls < 4 * 200, "{calls} calls for 200 events");
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_few_bad_events_are_no_outage_once_the_handler_has_succeeded() -> Test {
    for is_transactional in [false, true] {
        let kit = TestBus::memory();
        let bad = |label: &str, _: &Log| label.starts_with('x');
        kit.subscribe(failing_over(&Log::default(), is_transactional, bad)).await?;
        publish(kit.bus(), ["1"]).await?;
        assert_eq!(kit.drain().await?.completed, 1);
        publish(kit.bus(), [spread("x", 8), series("", 1)].concat()).await?;
        let report = kit.drain().await?;
        assert_eq!((report.completed, report.retried, report.deferred), (1, 8, 0));
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn bad_events_that_lie_together_put_off_no_good_ones() -> Test {
    for is_transactional in [false, true] {
        let kit = TestBus::memory();
        let bad = |label: &str, _: &Log| label.len() == 1;
        kit.subscribe(failing_over(&Log::default(), is_transactional, bad)).await?;
        publish(kit.bus(), series("", 60)).await?;
        let report = kit.drain().await?;
        assert_eq!((report.completed, report.retried, report.deferred), (51, 9, 0));
    }
    Ok(())
}
