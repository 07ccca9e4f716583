//! Random histories of publishes, failures, crashes and requeues, held against promise 3.
//!
//! The judge is a model of each key: the set of its unfinished events. A handler may be called only
//! for the lowest of them. After a crash, what was handled but not acknowledged returns to the set.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::*;

#[derive(Clone, Copy, Debug)]
enum Answer {
    Fail,
    Defer,
    Die,
    /// The process dies in the handler.
    Crash,
}

#[derive(Clone, Debug)]
enum Step {
    /// Events by key, each with the answers that it gets before it succeeds.
    Publish(Vec<(u8, Vec<Answer>)>),
    Work,
    /// Long enough for every retry to fall due and every lease to expire.
    Wait,
    Requeue,
}

fn histories() -> impl Strategy<Value = (bool, Vec<Step>)> {
    let answer =
        prop::sample::select(&[Answer::Fail, Answer::Defer, Answer::Die, Answer::Crash][..]);
    let script = prop_oneof![4 => Just(vec![]), 1 => prop::collection::vec(answer, 1..3)];
    let step = prop_oneof![
        3 => prop::collection::vec((0..3_u8, script), 1..12).prop_map(Step::Publish),
        3 => Just(Step::Work),
        2 => Just(Step::Wait),
        1 => Just(Step::Requeue),
    ];
    (any::<bool>(), prop::collection::vec(step, 8..20))
}

#[derive(Default)]
struct Model {
    holds_key: bool,
    scripts: BTreeMap<String, VecDeque<Answer>>,
    unfinished: BTreeMap<String, BTreeSet<u64>>,
    /// The label of each crash.
    killers: Vec<String>,
    succeeded: BTreeSet<String>,
    violations: Vec<String>,
    /// Whether the process has died, after which nothing in it counts.
    has_crashed: bool,
}

impl Model {
    fn call(&mut self, key: &str, sequence: u64, label: &str) -> Option<Answer> {
        if self.has_crashed {
            return Some(Answer::Crash);
        }
        let open = self.unfinished.entry(key.into()).or_default();
        // Two crashes of its own and one in a batch make a dead letter, which `compare` then checks.
        let kills = |n: &u64| self.killers.iter().filter(|it| **it == format!("{key}{n}")).count();
        open.retain(|n| self.holds_key || *n >= sequence || kills(n) < 2);
        if open.first() != Some(&sequence) {
            self.violations.push(format!("{label} ran while its key had {open:?} unfinished"));
        }
        let answer = self.scripts.get_mut(label).and_then(VecDeque::pop_front);
        match answer {
            None => drop((open.remove(&sequence), self.succeeded.insert(label.into()))),
            Some(Answer::Die) if !self.holds_key => drop(open.remove(&sequence)),
            Some(Answer::Crash) => {
                self.has_crashed = true;
                self.killers.push(label.into());
            }
            Some(_) => {}
        }
        answer
    }

    /// Takes over what the store holds. Only a crash or a requeue may bring an event back, and a
    /// crash only the latest that were handled.
    fn compare(&mut self, stored: &[Delivery], may_return: impl Fn(&Delivery) -> bool) {
        for delivery in stored {
            let key = delivery.key.clone().unwrap();
            let sequence = delivery.sequence.unwrap();
            let open = self.unfinished.entry(key).or_default();
            match (delivery.state.is_finished(), open.contains(&sequence)) {
                (false, false) if may_return(delivery) => drop(open.insert(sequence)),
                (true, true) if delivery.crashes == 3 => drop(open.remove(&sequence)),
                (true, false) | (false, true) => {}
                _ => self.violations.push(format!("the model disagrees about {delivery:?}")),
            }
        }
    }
}

/// Returns how many crashes it reached.
async fn play(holds_key: bool, steps: Vec<Step>) -> anyhow::Result<u32> {
    let (_place, kit) = setup().await;
    let model = Arc::new(Mutex::new(Model { holds_key, ..Model::default() }));
    let crashed = Log::default();
    let state = (model.clone(), crashed.clone());
    let subscriber = Subscriber::new("s", state).on(
        async |(model, crashed): (Arc<Mutex<Model>>, Log), e: Note, cx: Context| {
            let answer =
                model.lock().unwrap().call(cx.key().unwrap(), cx.sequence().unwrap(), &e.label);
            match answer {
                None => Ok(()),
                Some(Answer::Fail) => Err("again".into()),
                Some(Answer::Defer) => Err(HandlerError::defer(SECOND)),
                Some(Answer::Die) => Err(HandlerError::fatal("no")),
                Some(Answer::Crash) => {
                    crashed.push("crash");
                    std::future::pending().await
                }
            }
        },
    );
    kit.subscribe(if holds_key { subscriber } else { subscriber.release_key_when_dead() }).await?;

    let mut counts = [0; 3];
    let mut steps = VecDeque::from(steps);
    for _ in 0..1000 {
        let Some(step) = steps.pop_front() else { break };
        let is_requeue = matches!(step, Step::Requeue);
        match step {
            Step::Publish(events) => {
                let labels = events.into_iter().map(|(key, script)| {
                    let count = &mut counts[usize::from(key)];
                    let key = char::from(b'a' + key);
                    *count += 1;
                    let mut model = model.lock().unwrap();
                    model.scripts.insert(format!("{key}{count}"), script.into());
                    model.unfinished.entry(key.into()).or_default().insert(*count);
                    format!("{key}{count}")
                });
                publish(kit.bus(), Vec::from_iter(labels)).await?;
            }
            Step::Work => {
                let seen = crashed.all().len();
                tokio::select! {
                    report = kit.drain() => drop(report?),
                    // Writes that were on their way still land, as they would after a real crash.
                    () = crashed.reaches(seen + 1) => kit_settles(&kit).await,
                }
            }
            Step::Wait => kit.clock().advance(2 * HOUR),
            Step::Requeue => _ = kit.bus().operator().requeue(&Deliveries::all()).await?,
        }
        let stored = deliveries(kit.bus()).await;
        let mut model = model.lock().unwrap();
        let has_crashed = std::mem::take(&mut model.has_crashed);
        model.compare(&stored, |delivery| has_crashed || (is_requeue && delivery.attempts == 0));
        anyhow::ensure!(model.violations.is_empty(), "{:#?}", model.violations);
        // Once the history is over, the backlog must clear.
        if steps.is_empty()
            && stored.iter().any(|delivery| delivery.state != DeliveryState::Completed)
        {
            steps.extend([Step::Wait, Step::Requeue, Step::Work]);
        }
    }
    let model = model.lock().unwrap();
    anyhow::ensure!(
        steps.is_empty() && model.succeeded.len() == model.scripts.len(),
        "work was stranded"
    );
    Ok(model.killers.len() as u32)
}

/// Waits until the store has stopped changing.
async fn kit_settles(kit: &Kit) {
    let mut last = Vec::new();
    eventually(true, async || {
        tokio::time::sleep(rig::QUIET).await;
        let now = states(kit.bus()).await;
        std::mem::replace(&mut last, now) == last
    })
    .await;
}

#[test]
fn every_history_keeps_each_key_in_order_and_strands_nothing() {
    let seed = seed();
    let rng_seed = RngSeed::Fixed(seed);
    let config = Config {
        cases: rig::HISTORIES,
        rng_seed,
        failure_persistence: None,
        max_shrink_time: 30_000,
        ..Config::default()
    };
    let crashes = std::cell::Cell::new(0);
    let result = TestRunner::new(config).run(&histories(), |(holds_key, steps)| {
        let reached = rig::runtime().block_on(play(holds_key, steps));
        crashes
            .set(crashes.get() + reached.map_err(|error| TestCaseError::fail(error.to_string()))?);
        Ok(())
    });
    assert!(result.is_ok(), "with RELAYBUS_SEED={seed}: {}", result.unwrap_err());
    assert!(crashes.get() > 0, "no history reached a crash");
}
