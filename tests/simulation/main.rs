//! A deterministic simulation of the whole protocol. `docs/testing.md` tells how to use it.
//!
//! A seed picks a [mix](mix). The [actors](actors) then run the crate's own code in simulated processes, against
//! a model of MongoDB behind a faulty [network](network), and the [judges](judges) read the [history](history).

mod actors;
mod app;
mod chance;
mod history;
mod judges;
mod logs;
mod mix;
mod network;
mod race;
mod report;
mod run;
mod scenes;
mod world;

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

use self::report::Totals;
use self::run::run;

/// How many events the seeds have in all, unless `RELAYBUS_EVENTS` says otherwise.
const EVENTS: u64 = 15_000;
/// A run of this many must reach every rare branch.
const LONG_RUN_EVENTS: u64 = 1_000_000;

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(
        text.trim()
            .replace(['_', ','], "")
            .parse()
            .unwrap_or_else(|_| panic!("{name} is {text:?}; give a whole number")),
    )
}

#[test]
fn every_promise_holds_under_faults() {
    let (first_seed, events) = (setting("RELAYBUS_SEED"), setting("RELAYBUS_EVENTS"));
    if let (Some(seed), None) = (first_seed, events) {
        return report::replay(seed);
    }
    let (next_seed, events) = (AtomicU64::new(first_seed.unwrap_or(1)), events.unwrap_or(EVENTS));
    let failures = setting("RELAYBUS_FAILURES").unwrap_or(1);
    let totals = Mutex::new(Totals::new());
    let work = || {
        while totals.lock().unwrap().wants_more(events, failures) {
            let seed = next_seed.fetch_add(1, Relaxed);
            let outcome = run(seed, false);
            totals.lock().unwrap().add(seed, outcome);
        }
    };
    thread::scope(|scope| {
        (0..thread::available_parallelism().map_or(1, usize::from))
            .for_each(|_| drop(scope.spawn(work)))
    });

    let totals = totals.into_inner().unwrap();
    println!("{totals}");
    if let Some(seed) = totals.first_failure() {
        report::replay(seed);
        panic!("the seed {seed} failed once, and passed when it was replayed");
    }
    let unreached = totals.unreached();
    assert!(
        events < LONG_RUN_EVENTS || unreached.is_empty(),
        "these were never reached: {unreached:#?}"
    );
}

#[test]
fn a_seed_gives_the_same_run_twice() {
    for seed in 1..=setting("RELAYBUS_REPEATS").unwrap_or(3) {
        let (first, second) =
            (run(seed, true), thread::spawn(move || run(seed, true)).join().unwrap());
        assert!(first.trace.len() > 1000, "the seed {seed} did next to nothing");
        let difference = first.trace.iter().zip(&second.trace).find(|(one, other)| one != other);
        assert_eq!(difference, None, "the seed {seed}");
        assert_eq!(first.trace.len(), second.trace.len(), "the seed {seed}");
        let untraced = run(seed, false);
        assert_eq!(
            (untraced.messages, untraced.length),
            (first.messages, first.length),
            "tracing changes the seed {seed}"
        );
    }
}
