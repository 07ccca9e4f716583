//! Mail that may have gone out: who is in doubt, and when a provider may be asked again.

use RecipientState::{Accepted, Pending, Unknown};
use relaybus::ObstacleKind;

use super::script::{Act, Server};
use super::*;

/// A provider with idempotency keys, known by its account.
#[derive(Clone)]
pub(super) struct Keyed(&'static str, pub MemoryTransport);

impl Keyed {
    pub fn new(account: &'static str) -> Self {
        Self(account, MemoryTransport::new())
    }

    fn lose_next_answer(&self) {
        self.1.fail_next(SendError::new(SendErrorKind::Unknown, "500").repeatable(self.0, DAY));
    }
}

#[async_trait]
impl Transport for Keyed {
    async fn prepare<'a>(
        &'a self,
        message: &'a Message,
    ) -> Result<Box<dyn Prepared + 'a>, SendError> {
        self.1.prepare(message).await
    }

    fn deduplicates(&self, account: &str) -> bool {
        account == self.0
    }
}

async fn in_doubt_at(provider: &Keyed, mail: MailBuilder) -> (Desk, JobId) {
    let desk = Desk::new().await;
    let id = desk.send(mail).await;
    provider.lose_next_answer();
    desk.drain(provider.clone()).await;
    assert_eq!(desk.outcome(&id).await, "queued 0 delivery_unknown");
    desk.clock.advance(MINUTE);
    (desk, id)
}

#[tokio::test]
async fn a_mail_in_doubt_goes_again_only_through_the_account_that_has_its_key() -> Test {
    let provider = Keyed::new("ours");
    let other = Keyed::new("theirs");
    let (desk, id) = in_doubt_at(&provider, hello("x")).await;
    assert_eq!(desk.outbox.why(&desk.job(&id).await).await?[0].kind, ObstacleKind::MailRepeating);
    assert!(desk.outbox.cancel(&id).await.is_err());

    desk.drain(other.clone()).await;
    assert_eq!(desk.outcome(&id).await, "queued 0 queue.transport_missing");
    let failover = || Failover::new(other.clone()).or(provider.clone()).or(other.clone());
    provider.1.fail_next(SendError::new(SendErrorKind::Unreachable, "refused"));
    desk.drain(failover()).await;
    assert_eq!(desk.job(&id).await.progress.recipients, [Unknown]);
    desk.drain(failover()).await;
    let job = desk.job(&id).await;
    assert_eq!((job.state(), job.progress.recipients), (JobState::Accepted, vec![Accepted]));
    assert_eq!((provider.1.sent().len(), other.1.sent().len()), (1, 0));
    Ok(())
}

#[tokio::test]
async fn whatever_ends_the_repeats_leaves_the_mail_to_an_operator() {
    let refusal = |kind| Some(SendError::new(kind, "no").about_mail());
    for (wait, answer) in [
        (DAY, None),
        (2 * HOUR, None),
        (SECOND, refusal(SendErrorKind::Rejected)),
        (SECOND, refusal(SendErrorKind::Temporary)),
        (SECOND, refusal(SendErrorKind::Unknown)),
    ] {
        let provider = Keyed::new("ours");
        let lifetime = if wait == DAY { 9 * DAY } else { HOUR };
        let mail = hello("x").max_attempts(1).expires_at(ManualClock::new().now() + lifetime);
        let (desk, id) = in_doubt_at(&provider, mail).await;
        // A later doubt does not renew the key.
        provider.lose_next_answer();
        desk.drain(provider.clone()).await;
        desk.clock.advance(wait.max(2 * MINUTE) - MINUTE);
        if let Some(answer) = answer {
            provider.1.fail_next(answer);
        }
        desk.drain(provider.clone()).await;
        let state = desk.job(&id).await.state();
        assert_eq!((state, provider.1.sent().len()), (JobState::DeliveryUnknown, 0), "{wait:?}");
    }
}

#[tokio::test]
async fn a_transport_that_does_not_own_the_account_is_not_asked_again() {
    let desk = Desk::new().await;
    let provider = Keyed::new("ours");
    let id = desk.send(hello("x")).await;
    provider.lose_next_answer();
    desk.drain(provider.1).await;
    assert_eq!(desk.outcome(&id).await, "delivery_unknown 1 delivery_unknown");
}

#[tokio::test]
async fn a_recipient_who_was_refused_is_in_no_doubt_however_the_answer_is_lost() -> Test {
    for loss in ["hang-up", "timeout", "crash"] {
        let desk = Desk::new().await;
        let server = Server::start().await;
        let id = desk.send(hello("x").cc("bob@example.com")).await;
        server.once("RCPT TO:<bob", Act::Reply(b"451 later"));
        server.once("dot", if loss == "hang-up" { Act::HangUp } else { Act::Stall });
        let timeout = if loss == "timeout" { SECOND } else { HOUR };
        let running = Running::start(desk.outbox.worker(server.transport()).timeout(timeout));
        server.log.has("dot").await;
        if loss == "crash" {
            running.crash().await;
            desk.clock.advance(MINUTE);
            desk.drain(server.transport()).await;
        } else {
            running.stop().await;
        }
        assert_eq!(desk.job(&id).await.progress.recipients, [Unknown, Pending], "{loss}");

        desk.outbox.resolve(&id, Resolution::Accepted).await?;
        desk.drain(server.transport()).await;
        let tries = |name| server.log.count(&format!("RCPT TO:<{name}@example.com>"));
        assert_eq!((tries("ada"), tries("bob")), (1, 2), "{loss}");
        assert_eq!(desk.job(&id).await.state(), JobState::Accepted);
    }
    Ok(())
}

#[tokio::test]
async fn failover_does_not_reach_a_recipient_whom_the_checkpoint_left_out() {
    let desk = Desk::new().await;
    let server = Server::start().await;
    let second = MemoryTransport::new();
    let id = desk.send(hello("x").cc("bob@example.com")).await;
    server.once("RCPT TO:<bob", Act::Reply(b"451 later"));
    server.once("dot", Act::Reply(b"451 later"));
    desk.drain(Failover::new(server.transport()).or(second.clone())).await;
    assert_eq!(desk.job(&id).await.progress.recipients, [Pending, Pending]);
    assert_eq!(second.sent().len(), 0);
}

#[tokio::test]
async fn a_providers_id_loses_only_the_mails_own_addresses() {
    let desk = Desk::new().await;
    let server = Server::start().await;
    let id = desk.send(hello("x")).await;
    server.once(
        "dot",
        Act::Reply(b"250 <1.2@mx.example.net> for <ADA@example.com> shop@example.com"),
    );
    desk.drain(server.transport()).await;
    let stored = desk.job(&id).await.progress.provider_id;
    assert_eq!(stored.unwrap(), "<1.2@mx.example.net> for <address> <address>");
}
