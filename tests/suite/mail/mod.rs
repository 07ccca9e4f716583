//! The mail pipeline.

#[cfg(feature = "bullmq")]
mod bullmq;
#[cfg(feature = "cli")]
mod command;
mod compose;
mod databases;
mod doubt;
mod evidence;
mod mailpit;
mod outages;
mod outcomes;
mod own_parts;
#[cfg(feature = "resend")]
mod resend;
pub mod script;
mod security;
#[cfg(feature = "ses")]
mod ses;
mod smtp;
mod stores;
mod templates;
#[cfg(feature = "cli")]
mod work_command;

use async_trait::async_trait;
use relaybus::mail::transport::*;
use relaybus::mail::*;
use relaybus::testing::{ManualClock, MemoryOutbox, MemorySession};
use relaybus::{Clock, Error, Report, Worker};

use crate::support::*;

pub fn hello(subject: &str) -> MailBuilder {
    Mail::with_subject(subject).text("Hello.").to("ada@example.com")
}

/// An outbox in memory, on a manual clock.
struct Desk {
    clock: ManualClock,
    store: MemoryOutbox,
    outbox: Outbox<MemorySession>,
}

impl Desk {
    async fn new() -> Self {
        let clock = ManualClock::new();
        let store = MemoryOutbox::new().clock(clock.clone());
        Self { outbox: builder(&store).await.unwrap(), clock, store }
    }

    async fn send(&self, mail: MailBuilder) -> JobId {
        self.clock.advance(MILLI);
        self.outbox.send(mail.build().unwrap()).await.unwrap().id
    }

    async fn drain(&self, transport: impl Transport) -> Report {
        drain(self.outbox.worker(transport)).await
    }

    async fn job(&self, id: &JobId) -> Job {
        self.outbox.get(id).await.unwrap().unwrap()
    }

    /// The job's state, attempts and latest code.
    async fn outcome(&self, id: &JobId) -> String {
        let job = self.job(id).await;
        format!(
            "{} {} {}",
            job.state(),
            job.progress.attempts,
            job.failure().map_or("-", |failure| &failure.code)
        )
    }
}

fn builder(store: &MemoryOutbox) -> OutboxBuilder<MemorySession> {
    Outbox::builder(store.clone()).sender("Shop <shop@example.com>")
}

async fn drain(worker: MailWorker<MemorySession>) -> Report {
    Worker::from(worker).drain().await.unwrap()
}

fn subjects(transport: &MemoryTransport) -> Vec<String> {
    transport.sent().into_iter().map(|message| message.subject).collect()
}

/// A transport that logs its steps, and waits at one of them until the log has "go".
#[derive(Clone)]
pub struct Gated {
    pub log: Log,
    pub waits_at: &'static str,
}

struct Open(Gated);

impl Gated {
    async fn step(&self, step: &str) {
        self.log.push(step);
        if step == self.waits_at {
            self.log.has("go").await;
        }
    }
}

#[async_trait]
impl Transport for Gated {
    async fn prepare<'a>(&'a self, _: &'a Message) -> Result<Box<dyn Prepared + 'a>, SendError> {
        self.step("prepare").await;
        Ok(Box::new(Open(self.clone())))
    }
}

#[async_trait]
impl Prepared for Open {
    async fn hand_over(self: Box<Self>) -> Result<Receipt, SendError> {
        self.0.step("hand over").await;
        Ok(Receipt::new("gated"))
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.0.log.push("hung up");
    }
}
