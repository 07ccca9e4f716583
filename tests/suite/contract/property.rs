//! Random histories of publishes, failures, crashes and requeues, held against order per key and the rate limits.
//!
//! The judge is a model of each key: the set of its unfinished events. A handler may be called only
//! for the lowest of them. After a crash, what was handled but not acknowledged returns to the set.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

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
    /// So many minutes.
    Tarry(u32),
    Requeue,
}

/// The most starts in an hour, where there are limits.
const ALL_STARTS: u32 = 6;
const TENANT_STARTS: u32 = 3;

fn histories(has_limits: bool) -> impl Strategy<Value = (bool, Vec<Step>)> {
    let (most_events, tarrying) = if has_limits { (4, 6) } else { (12, 1) };
    let answer =
        prop::sample::select(&[Answer::Fail, Answer::Defer, Answer::Die, Answer::Crash][..]);
    let script = prop_oneof![most_events as u32 / 3 => Just(vec![]), 1 => prop::collection::vec(answer, 1..3)];
    let step = prop_oneof![
        3 => prop::collection::vec((0..3_u8, script), 1..most_events).prop_map(Step::Publish),
        3 => Just(Step::Work),
        2 => Just(Step::Wait),
        tarrying => (1..25_u32).prop_map(Step::Tarry),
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
    /// When each call began, and for which tenant.
    starts: Vec<(SystemTime, String)>,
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

    fn check_limits(&mut self, now: SystemTime, tenant: &str) {
        self.starts.push((now, tenant.into()));
        let recent = Vec::from_iter(self.starts.iter().filter(|(at, _)| *at + HOUR > now));
        let own = recent.iter().filter(|(_, other)| other == tenant).count();
        if recent.len() > ALL_STARTS as usize || own > TENANT_STARTS as usize {
            self.violations.push(format!("too many starts in an hour: {recent:?}"));
        }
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
async fn play(holds_key: bool, has_limits: bool, steps: Vec<Step>) -> anyhow::Result<u32> {
    let (_place, kit) = setup().await;
    let model = Arc::new(Mutex::new(Model { holds_key, ..Model::default() }));
    let crashed = Log::default();
    let state = (model.clone(), crashed.clone(), kit.clock().clone());
    let subscriber = Subscriber::new("s", state).on(
        async move |(model, crashed, clock): (Arc<Mutex<Model>>, Log, ManualClock),
                    e: Note,
                    cx: Context| {
            if has_limits {
                model.lock().unwrap().check_limits(clock.now(), cx.tenant().unwrap());
            }
            let answer =
                model.lock().unwrap().call(cx.key().unwrap(), cx.sequence().unwrap(), &e.label);
            match answer {
                None => Ok(()),
                Some(Answer::Fail) => Err("again".into()),
                Some(Answer::Defer) if has_limits => Err(HandlerError::pause_tenant(15 * MINUTE)),
                Some(Answer::Defer) => Err(HandlerError::defer(SECOND)),
                Some(Answer::Die) => Err(HandlerError::fatal("no")),
                Some(Answer::Crash) => {
                    crashed.push("crash");
                    std::future::pending().await
                }
            }
        },
    );
    let subscriber = match has_limits {
        true => {
            subscriber.fair().rate_limit(ALL_STARTS, HOUR).tenant_rate_limit(TENANT_STARTS, HOUR)
        }
        false => subscriber,
    };
    kit.subscribe(if holds_key { subscriber } else { subscriber.release_key_when_dead() }).await?;

    let mut counts = [0; 3];
    let mut steps = VecDeque::from(steps);
    for _ in 0..3000 {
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
                    // One key has a tenant of its own, and the others change theirs.
                    let tenant = if key == 'a' { 2 } else { *count / 2 % 2 };
                    Draft::from(note(format!("{key}{count}"))).tenant(tenant.to_string())
                });
                let drafts = Vec::from_iter(labels);
                kit.bus().transaction(async |tx| tx.publish_all(drafts).await).await?;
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
            Step::Tarry(minutes) => {
                kit.clock().advance(MINUTE * minutes);
                steps.push_front(Step::Work);
            }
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
            steps
                .extend([6, 5, 11, 11, 11, 11].map(Step::Tarry).into_iter().filter(|_| has_limits));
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
    check_histories(false);
}

#[test]
fn every_history_keeps_the_limits_too() {
    check_histories(true);
}

fn check_histories(has_limits: bool) {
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
    let result = TestRunner::new(config).run(&histories(has_limits), |(holds_key, steps)| {
        let reached = rig::runtime().block_on(play(holds_key, has_limits, steps));
        crashes
            .set(crashes.get() + reached.map_err(|error| TestCaseError::fail(error.to_string()))?);
        Ok(())
    });
    assert!(result.is_ok(), "with RELAYBUS_SEED={seed}: {}", result.unwrap_err());
    assert!(crashes.get() > 0, "no history reached a crash");
}
