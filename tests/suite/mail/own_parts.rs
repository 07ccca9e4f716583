//! An audit sink of the application's own, and an outbox that shares no transaction with the bus.

use relaybus::mail::audit::{AuditSink, Entry};
use relaybus::testing::TestBus;
use relaybus::{Context, HandlerError, Subscriber};

use super::*;

/// Fails for now as often as its log has "fail", less the times that it has failed.
struct Flaky(Log);

#[async_trait]
impl AuditSink<MemorySession> for Flaky {
    async fn record(&self, _: Option<&mut MemorySession>, _: &[Entry]) -> relaybus::Result<()> {
        if self.0.count("failed") < self.0.count("fail") {
            self.0.push("failed");
            return Err(Error::temporary("audit sink", "deadlock"));
        }
        Ok(())
    }
}

#[tokio::test]
async fn a_temporary_error_repeats_the_transaction_and_costs_a_mail_no_attempt() -> Test {
    let desk = Desk::new().await;
    let log = Log::default();
    let outbox = builder(&desk.store).strict_audit(Flaky(log.clone())).await?;
    let kit = TestBus::memory();
    log.push("fail");
    let enqueue =
        kit.bus().transaction(async |tx| outbox.enqueue(tx.session(), hello("x").build()?).await);
    let id = enqueue.await?.id;
    assert_eq!([log.count("failed"), desk.store.jobs().len()], [1, 1]);

    log.push("fail");
    drain(outbox.worker(MemoryTransport::new())).await;
    assert_eq!(desk.outcome(&id).await, "queued 0 audit.failed");
    desk.clock.advance(MINUTE);
    assert_eq!(drain(outbox.worker(MemoryTransport::new())).await.completed, 1);
    Ok(())
}

#[tokio::test]
async fn a_plain_handler_that_runs_again_adds_no_second_mail() -> Test {
    let desk = Desk::new().await;
    let kit = TestBus::memory();
    let answer = async |outbox: Outbox<MemorySession>, note: Note, cx: Context| {
        outbox.send_for(&cx, vec![hello(&note.label).build()?; 2]).await?;
        if cx.attempt() == 1 { Err(HandlerError::retry("once more")) } else { Ok(()) }
    };
    kit.subscribe(Subscriber::new("s", desk.outbox.clone()).on(answer)).await?;
    publish(kit.bus(), ["1", "2"]).await?;
    assert_eq!(kit.drain().await?.retried, 2);
    kit.clock().advance(HOUR);
    assert_eq!(kit.drain().await?.completed, 2);
    assert_eq!(desk.store.jobs().len(), 4);
    Ok(())
}
