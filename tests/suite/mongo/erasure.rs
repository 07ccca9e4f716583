//! Random chains of events, batches, timers, schedules, mail and purges. One subject is then erased, and the judge
//! searches every collection for each person's marker.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use relaybus::mail::audit::MongoAudit;
use relaybus::mail::store::MongoOutbox;
use relaybus::mail::transport::{Prepared, SendError, SendErrorKind, Transport};
use relaybus::mail::{MailBuilder, MailRetention, Message, Outbox};
use relaybus::testing::{ManualClock, TestBus};
use serde::{Deserialize, Serialize};

use super::*;
use crate::mail::hello;

const PEOPLE: usize = 3;

/// What a handler does next with a person's marker.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Hop {
    Publish,
    /// The next event goes to the batch handler.
    Batch,
    Timer,
    Schedule,
    Mail,
    Die,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Link {
    marker: String,
    /// It sets the chain's keys and names apart from those of others.
    chain: usize,
    hops: Vec<Hop>,
}

#[derive(Clone, Debug)]
enum Step {
    Begin {
        person: usize,
        hops: Vec<Hop>,
        by_intake: bool,
    },
    Work,
    /// So many days pass, and what is old enough is purged.
    Age(u32),
}

fn histories() -> impl Strategy<Value = Vec<Step>> {
    use Hop::*;
    let hop = prop::sample::select(
        &[Publish, Publish, Batch, Batch, Timer, Schedule, Mail, Mail, Die][..],
    );
    let begin = (0..PEOPLE, prop::collection::vec(hop, 2..7), any::<bool>());
    let step = prop_oneof![
        5 => begin.prop_map(|(person, hops, by_intake)| Step::Begin { person, hops, by_intake }),
        2 => Just(Step::Work),
        2 => (1..10_u32).prop_map(Step::Age),
    ];
    prop::collection::vec(step, 20..30)
}

fn marker(person: usize) -> String {
    format!("marker-of-{person}")
}

impl Link {
    fn draft(&self, name: &str) -> Draft {
        let key = format!("{}/{}", self.chain, self.hops.len());
        Draft::json(name, serde_json::json!(self)).key(key).header("copy", &self.marker)
    }

    /// `cause` is given in a batch.
    async fn follow(
        mut self,
        cause: Option<&Context>,
        outbox: &Outbox,
        tx: &mut Tx,
    ) -> HandlerResult {
        let next = |link: &Self, name| cause.into_iter().fold(link.draft(name), Draft::caused_by);
        // A schedule's tick ends it, and its chain goes on.
        tx.remove_schedule(&self.chain.to_string()).await?;
        match self.hops.pop() {
            None => {}
            Some(Hop::Publish) => drop(tx.publish(next(&self, "single")).await?),
            Some(Hop::Batch) => drop(tx.publish(next(&self, "batched")).await?),
            Some(Hop::Timer) => tx.set_timer("t", 8 * DAY, next(&self, "single")).await?,
            Some(Hop::Schedule) => {
                tx.set_schedule(Schedule::every(
                    self.chain.to_string(),
                    12 * DAY,
                    next(&self, "single"),
                ))
                .await?
            }
            Some(Hop::Mail) => {
                let mail = cause.into_iter().fold(hello(&self.marker), MailBuilder::caused_by);
                outbox.enqueue(tx.session(), mail.build()?).await?;
                tx.publish(next(&self, "single")).await?;
            }
            Some(Hop::Die) => return Err(HandlerError::fatal(self.marker)),
        }
        Ok(())
    }
}

/// Gives the collections that had the erased marker.
async fn check(steps: Vec<Step>) -> anyhow::Result<Vec<String>> {
    let (db, clock) = (test_database().await?, ManualClock::new());
    let kit = TestBus::new(MongoEventStore::new(&db), clock.clone()).await?;
    // The erasure is not told of this outbox.
    let store = MongoOutbox::new(&db).prefix("other_").clock(clock.clone());
    let outbox = Outbox::builder(store)
        .sender("shop@example.com")
        .audit(MongoAudit::new(&db).prefix("other_"));
    let outbox = outbox.retention(MailRetention::new(DAY, 9 * DAY)).await?;
    let follower = TxSubscriber::new("s", outbox.clone())
        .on_matching("single", async |outbox: Outbox, link: Link, _, tx: &mut Tx| {
            link.follow(None, &outbox, tx).await
        })
        .on_batch_matching(
            "batched",
            async |outbox: Outbox, batch: Vec<(Link, Context)>, tx: &mut Tx| {
                for (link, cx) in batch {
                    link.follow(Some(&cx), &outbox, tx).await?;
                }
                Ok(())
            },
        );
    kit.subscribe(follower).await?;
    kit.add(outbox.worker(Refusing)).await;
    let ops = kit.bus().operator();
    for (chain, step) in steps.into_iter().enumerate() {
        match step {
            Step::Begin { person, hops, by_intake } => {
                let (link, subject) =
                    (Link { marker: marker(person), chain, hops }, person.to_string());
                if by_intake {
                    let payload = mongodb::bson::Bson::try_from(serde_json::json!(link))?;
                    let fields =
                        doc! { "type": "single", "payload": payload, "subjects": [subject] };
                    collection(&db, "intake").insert_one(with(arrival("1"), fields)).await?;
                } else {
                    let first = link.draft("batched").about(subject);
                    kit.bus().transaction(async |tx| tx.publish(first).await).await?;
                }
            }
            Step::Work => drop(kit.drain().await?),
            Step::Age(days) => {
                clock.advance(days * DAY);
                ops.purge(Retention::default()).await?;
                outbox.purge().await?;
            }
        }
    }
    let holding = |text: &str, person| {
        Vec::from_iter(text.lines().filter(|it| it.contains(&marker(person))).map(String::from))
    };
    let before = stored_text(&db).await?;
    ops.erase_subject("0").cancel_unfinished().await?;
    let after = stored_text(&db).await?;
    anyhow::ensure!(holding(&after, 0).is_empty(), "this is left: {:#?}", holding(&after, 0));
    for other in 1..PEOPLE {
        anyhow::ensure!(holding(&after, other) == holding(&before, other), "{other} has lost data");
    }
    Ok(holding(&before, 0).iter().filter_map(|line| Some(line.split_once(' ')?.0.into())).collect())
}

/// Refuses each mail with a text that quotes it.
struct Refusing;

#[async_trait::async_trait]
impl Transport for Refusing {
    async fn prepare<'a>(
        &'a self,
        message: &'a Message,
    ) -> Result<Box<dyn Prepared + 'a>, SendError> {
        Err(SendError::new(SendErrorKind::Rejected, &message.subject))
    }
}

#[test]
fn an_erased_subject_is_in_no_collection_and_everybody_else_is_untouched() {
    let cases = setting("RELAYBUS_CASES", 5);
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(seed()),
        failure_persistence: None,
        max_shrink_iters: 20,
        ..Config::default()
    };
    let (runtime, reached) = (mongo_rig::runtime(), Log::default());
    let outcome = TestRunner::new(config).run(&histories(), |steps| {
        let collections =
            runtime.block_on(check(steps)).map_err(|it| TestCaseError::fail(format!("{it:#}")))?;
        collections.into_iter().for_each(|name| reached.push(name));
        Ok(())
    });
    outcome.unwrap();
    let reached = std::collections::BTreeSet::from_iter(reached.all());
    assert!(seed() != 1 || reached.len() == 7, "the marker was only in {reached:?}");
}
