//! What the bus, the mail outbox and the record queue do alike about crashes, damage and locks.

use async_trait::async_trait;
use futures::future::try_join_all;
use mongodb::Collection;
use mongodb::bson::{Document, doc};
use relaybus::mail::store::MongoOutbox;
use relaybus::mail::transport::{Prepared, SendError, Transport};
use relaybus::mail::{Message, Outbox};
use relaybus::testing::ManualClock;
use relaybus::*;

use crate::mail::{Gated, hello};
use crate::records::{pending, queue};
use crate::support::topology::Deployment;
use crate::support::*;

#[derive(Clone, Copy, Debug)]
enum Kind {
    Bus,
    Mail,
    Records,
}

/// Writes the label down. A `poison` item never returns, and a `mate` not on its first run.
async fn work(log: &Log, label: &str) {
    log.push(label);
    if label.starts_with("poison") || label.starts_with("mate") && log.count(label) == 1 {
        std::future::pending().await
    }
}

async fn handle<C>(log: Log, note: Note, _: C) -> HandlerResult {
    work(&log, &note.label).await;
    Ok(())
}

/// A transport that does the same with a mail's subject, before the checkpoint.
pub struct Working(Log, Gated);

impl Working {
    pub fn new(log: &Log) -> Self {
        Self(log.clone(), Gated { log: Log::default(), waits_at: "" })
    }
}

#[async_trait]
impl Transport for Working {
    async fn prepare<'a>(&'a self, mail: &'a Message) -> Result<Box<dyn Prepared + 'a>, SendError> {
        work(&self.0, &mail.subject).await;
        self.1.prepare(mail).await
    }
}

/// One source of work, in a database of its own.
struct Rig {
    kind: Kind,
    db: Deployment,
    clock: ManualClock,
    log: Log,
}

async fn for_each_source(case: impl AsyncFn(Rig) -> Test) -> Test {
    let run = async |kind| {
        let db = Deployment::new().await;
        let rig = Rig { kind, db, clock: ManualClock::new(), log: Log::default() };
        // A subscriber gets only what is published after it has registered.
        drop(rig.worker().await?);
        case(rig).await
    };
    try_join_all([Kind::Bus, Kind::Mail, Kind::Records].map(run)).await?;
    Ok(())
}

impl Rig {
    async fn bus(&self) -> Result<RelayBus> {
        RelayBus::new(MongoEventStore::new(&self.db).clock(self.clock.clone())).await
    }

    async fn outbox(&self) -> Result<Outbox> {
        let store = MongoOutbox::new(&self.db).clock(self.clock.clone());
        Outbox::builder(store).sender("shop@example.com").await
    }

    async fn add(&self, labels: &[&str]) -> Test {
        match self.kind {
            Kind::Bus => {
                let draft = |label: &&str| Draft::from(note(*label)).id(*label);
                let drafts = || Vec::from_iter(labels.iter().map(draft));
                self.bus().await?.transaction(async |tx| tx.publish_all(drafts()).await).await?;
            }
            Kind::Mail => {
                let mails = labels.iter().map(|label| hello(label).correlation_id(*label).build());
                self.outbox().await?.send_all(mails.collect::<Result<_>>()?).await?;
            }
            Kind::Records => {
                self.items().insert_many(labels.iter().map(|label| pending(label))).await?;
            }
        }
        Ok(())
    }

    async fn worker(&self) -> Result<Worker> {
        // The clock is manual, so a short lease only makes the worker look for expired ones sooner.
        macro_rules! brisk {
            ($worker:expr) => {
                $worker.lease(4 * SECOND).poll_interval(50 * MILLI)
            };
        }
        Ok(match self.kind {
            Kind::Bus => {
                let subscriber = Subscriber::new("s", self.log.clone()).on(handle).concurrency(4);
                brisk!(self.bus().await?.worker().subscribe(subscriber)).register().await?
            }
            Kind::Mail => {
                brisk!(self.outbox().await?.worker(Working::new(&self.log)).concurrency(4)).into()
            }
            Kind::Records => {
                let worker = queue(&self.items()).worker(self.log.clone(), handle).concurrency(4);
                brisk!(worker.clock(self.clock.clone())).into()
            }
        })
    }

    fn items(&self) -> Collection<Document> {
        self.db.collection(match self.kind {
            Kind::Bus => "relaybus_deliveries",
            Kind::Mail => "relaybus_mail",
            Kind::Records => "notes",
        })
    }

    /// It lacks the shard key, which MongoDB before 7.1 demands of an `update_one`.
    fn only(&self, label: &str) -> Document {
        match self.kind {
            Kind::Bus => doc! { "event": label },
            Kind::Mail => doc! { "correlationId": label },
            Kind::Records => doc! { "_id": label },
        }
    }

    async fn is_leased(&self, label: &str) -> bool {
        let mut leased = self.only(label);
        leased.extend(match self.kind {
            Kind::Bus => doc! { "state": "running" },
            Kind::Mail => doc! { "leaseUntil": { "$type": "date" } },
            Kind::Records => doc! { "queue.lease.token": { "$type": "string" } },
        });
        self.items().find_one(leased).await.unwrap().is_some()
    }

    /// Waits until the item is `done`, `failed`, `suspect` or `open`.
    async fn becomes(&self, label: &str, expected: &str) {
        let look = async || {
            let item = self.items().find_one(self.only(label)).await.unwrap().unwrap();
            let is_suspect = item.get_bool("suspect").unwrap_or(false)
                || item.get_document("queue").is_ok_and(|it| it.contains_key("crashes"));
            let state = match item.get_str("state").or(item.get_str("status")).unwrap() {
                "completed" | "accepted" | "done" => "done",
                "held" | "dead" | "failed" => "failed",
                _ if is_suspect => "suspect",
                _ => "open",
            };
            format!("{:?}: {label} is {state}", self.kind)
        };
        eventually(format!("{:?}: {label} is {expected}", self.kind), look).await;
    }
}

#[tokio::test]
async fn a_poison_item_fails_at_its_fourth_crash_and_takes_no_other_with_it() -> Test {
    for_each_source(async |rig| {
        rig.add(&["poison", "mate"]).await?;
        for crashes in 1..=4 {
            let running = Running::start(rig.worker().await?);
            eventually(crashes, async || rig.log.count("poison")).await;
            rig.log.has("mate").await;
            // A mate that shares the poison's batch gets through. Any other waits for its turn.
            eventually(crashes == 1, async || rig.is_leased("mate").await).await;
            running.crash().await;
            rig.clock.advance(MINUTE);
        }
        let running = Running::start(rig.worker().await?);
        rig.becomes("poison", "failed").await;
        rig.becomes("mate", "done").await;
        assert_eq!(running.stop().await.dead, 1, "{:?}", rig.kind);
        assert_eq!(rig.log.count("poison"), 4, "{:?}", rig.kind);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_mangled_item_fails_alone_and_unrun() -> Test {
    for_each_source(async |rig| {
        rig.add(&["before", "mangled", "after"]).await?;
        rig.items()
            .update_many(rig.only("mangled"), doc! { "$set": { "attempts": "many" } })
            .await?;
        let report = rig.worker().await?.drain().await?;
        assert_eq!([report.completed, report.dead], [2, 1], "{:?}", rig.kind);
        assert_eq!(rig.log.sorted(), ["after", "before"], "{:?}", rig.kind);
        rig.becomes("mangled", "failed").await;
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_locked_item_holds_up_no_other() -> Test {
    for_each_source(async |rig| {
        rig.add(&["locked"]).await?;
        rig.clock.advance(SECOND);
        rig.add(&["beside"]).await?;
        let mut session = rig.db.client().start_session().await?;
        session.start_transaction().await?;
        let write = doc! { "$set": { "written": true } };
        rig.items().update_many(rig.only("locked"), write).session(&mut session).await?;

        let running = Running::start(rig.worker().await?);
        rig.log.has("beside").await;
        rig.add(&["later"]).await?;
        rig.log.has("later").await;
        // This fails if the claims have waited for the server to end the transaction.
        session.commit_transaction().await?;
        running.stop().await;
        rig.clock.advance(MINUTE);
        rig.worker().await?.drain().await?;
        assert_eq!(rig.log.sorted(), ["beside", "later", "locked"], "{:?}", rig.kind);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn suspects_that_wait_for_their_turn_hold_up_no_fresh_item() -> Test {
    for_each_source(async |rig| {
        // As many as there are slots.
        let mates = ["mate-a", "mate-b", "mate-c", "mate-d"];
        rig.add(&mates).await?;
        let running = Running::start(rig.worker().await?);
        rig.log.reaches(4).await;
        running.crash().await;

        // A slow suspect of another source in the same worker takes the one permit.
        let others = rig.db.collection::<Document>("others");
        let mut slow = pending("slow");
        slow.insert("queue", doc! { "crashes": 1 });
        others.insert_one(slow).await?;
        let holder = queue(&others).worker(rig.log.clone(), async |log: Log, _: Note, _| {
            log.push("slow");
            log.has("go").await;
            Ok(())
        });
        let running = Running::start(rig.worker().await?.and(holder));
        rig.log.has("slow").await;
        rig.clock.advance(MINUTE);
        for mate in mates {
            rig.becomes(mate, "suspect").await;
        }
        rig.add(&["fresh"]).await?;
        rig.becomes("fresh", "done").await;
        assert_eq!(rig.log.all()[4..], ["slow", "fresh"], "{:?}", rig.kind);

        rig.log.push("go");
        for mate in mates {
            rig.becomes(mate, "done").await;
        }
        running.stop().await;
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_slow_suspect_of_another_source_holds_up_no_suspect_until_it_has_a_crash() -> Test {
    for_each_source(async |rig| {
        rig.add(&["mate"]).await?;
        let running = Running::start(rig.worker().await?);
        rig.log.reaches(1).await;
        running.crash().await;

        let others = rig.db.collection::<Document>("others");
        others.insert_one(with(pending("poison"), doc! { "queue": { "crashes": 0 } })).await?;
        let running =
            Running::start(rig.worker().await?.and(queue(&others).worker(rig.log.clone(), handle)));
        rig.log.has("poison").await;
        rig.clock.advance(MINUTE);
        rig.becomes("mate", "done").await;
        running.crash().await;
        Ok(())
    })
    .await
}
