//! BullMQ 5 and 6 share a queue with an outbox.

use relaybus::Worker;
use relaybus::mail::transport::{MemoryTransport, Prepared, SendError, Transport};
use relaybus::mail::{JobState, Mail, Message, Outbox, Scope};
use relaybus::testing::Valkey;

use super::*;

const VERSIONS: [&str; 2] = ["5", "6"];

struct Queue {
    valkey: Valkey,
    outbox: Outbox<()>,
    transport: MemoryTransport,
}

impl Queue {
    async fn new() -> anyhow::Result<Self> {
        let valkey = Valkey::start().await?;
        let outbox = Outbox::bullmq(&valkey.url()).sender("shop@example.com").await?;
        Ok(Self { valkey, outbox, transport: MemoryTransport::new() })
    }

    async fn node(&self, version: &str, steps: &[&str]) -> Test {
        let mut node = program("queue.mjs");
        node.arg(version).args(steps).env("RELAYBUS_BULLMQ_URL", self.valkey.url());
        output(&mut node).await.map(drop)
    }

    async fn send(&self, subject: &str, to: &str) -> Test {
        Ok(self
            .outbox
            .send(Mail::with_subject(subject).text("Hi.").to(to).build()?)
            .await
            .map(drop)?)
    }

    /// The subjects of all that has been sent so far, sorted.
    async fn drain(&self) -> anyhow::Result<Vec<String>> {
        Worker::from(self.outbox.worker(self.transport.clone())).drain().await?;
        let mut subjects = Vec::from_iter(self.transport.sent().into_iter().map(|it| it.subject));
        subjects.sort();
        Ok(subjects)
    }
}

#[tokio::test]
async fn no_mail_is_lost_whoever_pauses_and_resumes() -> Test {
    let roles =
        [("5", "5"), ("6", "6"), ("5", "6"), ("5", "outbox"), ("outbox", "5"), ("outbox", "6")];
    for (pauser, resumer) in roles {
        let queue = Queue::new().await?;
        let producer = if pauser == "outbox" { resumer } else { pauser };
        queue.send("a", "ada@example.com").await?;
        queue.send("erased", "bob@example.com").await?;
        if pauser == "outbox" {
            queue.outbox.pause(Scope::Queue).await?;
            queue.node(producer, &["b"]).await?;
        } else {
            queue.node(pauser, &["pause", "b"]).await?;
        }
        queue.send("c", "ada@example.com").await?;
        queue.send("erased", "bob@example.com").await?;
        assert_eq!(queue.outbox.stats().await?.due, 5);
        assert_eq!(
            queue.outbox.erase_address("bob@example.com").cancel_unfinished().await?.mails,
            2
        );
        assert_eq!(queue.drain().await?, [""; 0]);

        if resumer == "outbox" {
            queue.outbox.resume(Scope::Queue).await?;
        } else {
            queue.node(resumer, &["pause", "resume"]).await?;
        }
        // Before any worker could find a lost job again.
        assert_eq!(queue.outbox.list(JobState::Queued).await?.items.len(), 3, "{pauser} {resumer}");
        assert_eq!(queue.drain().await?, ["a", "b", "c"], "{pauser} {resumer}");
    }
    Ok(())
}

#[tokio::test]
async fn mail_that_one_version_drops_from_the_list_of_another_is_found_again() -> Test {
    let queue = Queue::new().await?;
    queue.send("a", "ada@example.com").await?;
    queue.node("6", &["pause"]).await?;
    queue.node("5", &["b", "resume"]).await?;
    assert_eq!(queue.outbox.stats().await?.due, 1);
    for _ in 0..2 {
        queue.drain().await?;
    }
    assert_eq!(queue.drain().await?, ["a", "b"]);
    Ok(())
}

#[tokio::test]
async fn an_id_serves_twice_and_buffers_arrive_intact() -> Test {
    for version in VERSIONS {
        let queue = Queue::new().await?;
        queue.node(version, &["reuse=first", "reuse=while the first waits"]).await?;
        queue.drain().await?;
        queue.node(version, &["reuse=second"]).await?;
        assert_eq!(queue.drain().await?, ["first", "second"]);

        let mail = queue.transport.sent().remove(0);
        assert_eq!(mail.to[0].to_string(), "\"Ada\" <ada@example.com>");
        let files = Vec::from_iter(mail.attachments.into_iter().map(|file| file.bytes));
        assert_eq!(files, [vec![0, 255], Vec::from_iter(0..12), b"Thank you".to_vec()]);
    }
    Ok(())
}

#[tokio::test]
async fn the_job_that_a_deduplication_keeps_for_later_is_sent() -> Test {
    for version in VERSIONS {
        let queue = Queue::new().await?;
        queue.node(version, &["latest=first"]).await?;
        let (began, mut has_begun) = tokio::sync::mpsc::unbounded_channel();
        let go_on = relaybus::CancellationToken::new();
        let transport = Held { began, go_on: go_on.clone(), inner: queue.transport.clone() };
        let add_meanwhile = async {
            has_begun.recv().await;
            let _go_on = go_on.drop_guard();
            queue.node(version, &["latest=replaced", "latest=last"]).await
        };
        let worker = Worker::from(queue.outbox.worker(transport));
        let (report, added) = tokio::join!(worker.drain(), add_meanwhile);
        report?;
        added?;
        assert_eq!(queue.drain().await?, ["first", "last"]);
    }
    Ok(())
}

/// A transport that holds each mail until it is told to go on.
struct Held {
    began: tokio::sync::mpsc::UnboundedSender<()>,
    go_on: relaybus::CancellationToken,
    inner: MemoryTransport,
}

#[async_trait::async_trait]
impl Transport for Held {
    async fn prepare<'a>(&'a self, mail: &'a Message) -> Result<Box<dyn Prepared + 'a>, SendError> {
        let _ = self.began.send(());
        self.go_on.cancelled().await;
        self.inner.prepare(mail).await
    }
}
