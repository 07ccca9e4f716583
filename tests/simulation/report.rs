//! What is printed of many runs, and of one that fails.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::logs::RARE_BRANCHES;
use crate::run::{Outcome, run};

/// How many lines of a failure's story are printed.
const STORY_LINES: usize = 60;
/// Lines with these belong to every story.
const FAULTS: [&str; 5] = ["Died", "Froze", "Thawed", " brings ", " fails over"];

pub struct Totals {
    started: Instant,
    seeds: u64,
    events: u64,
    length: Duration,
    /// In how many seeds each message was logged.
    messages: BTreeMap<String, u64>,
    failures: BTreeSet<u64>,
}

impl Totals {
    pub fn new() -> Self {
        let (messages, failures) = Default::default();
        Self {
            started: Instant::now(),
            seeds: 0,
            events: 0,
            length: Duration::ZERO,
            messages,
            failures,
        }
    }

    pub fn add(&mut self, seed: u64, outcome: Outcome) {
        self.seeds += 1;
        let millions = self.events / 1_000_000;
        self.events += outcome.events;
        if self.events / 1_000_000 > millions {
            println!(
                "{} events after {} seeds and {} s",
                self.events,
                self.seeds,
                self.started.elapsed().as_secs()
            );
        }
        self.length += outcome.length;
        outcome
            .messages
            .into_keys()
            .for_each(|message| *self.messages.entry(message).or_default() += 1);
        if let Err(violation) = outcome.verdict {
            println!("In the seed {seed}, {violation}");
            self.failures.insert(seed);
        }
    }

    pub fn wants_more(&self, events: u64, failures: u64) -> bool {
        self.events < events && (self.failures.len() as u64) < failures
    }

    pub fn first_failure(&self) -> Option<u64> {
        self.failures.first().copied()
    }

    pub fn unreached(&self) -> Vec<&str> {
        RARE_BRANCHES.iter().copied().filter(|it| !self.messages.contains_key(*it)).collect()
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { seeds, events, .. } = self;
        let (hours, took) = (self.length.as_secs_f64() / 3600.0, self.started.elapsed().as_secs());
        writeln!(
            f,
            "{seeds} seeds committed {events} events in {hours:.1} simulated hours, which took {took} s."
        )?;
        writeln!(f, "So many of them reached each rare branch:")?;
        for branch in RARE_BRANCHES {
            writeln!(f, "{:>7}  {branch}", self.messages.get(*branch).unwrap_or(&0))?;
        }
        Ok(())
    }
}

/// Runs a seed with its trace, and writes that to a file. If it fails, this panics with the story of what is concerned.
pub fn replay(seed: u64) {
    let Outcome { verdict, trace, .. } = run(seed, true);
    let file = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("simulation-{seed}.txt"));
    std::fs::write(&file, trace.join("\n")).unwrap();
    println!("The whole trace of the seed {seed} is in {}", file.display());
    let Err(violation) = verdict else { return };
    let names = Vec::from_iter(violation.text.split('`').skip(1).step_by(2));
    let story = Vec::from_iter(trace.iter().filter_map(|line| about(line, &names)));
    let story = story[story.len().saturating_sub(STORY_LINES)..].join("\n");
    panic!("\n{story}\n\n{violation}\nRELAYBUS_SEED={seed} replays this.");
}

/// The line if it is about any of these, with no other rows of a commit.
fn about(line: &str, names: &[&str]) -> Option<String> {
    let is_named = |text: &&str| names.iter().any(|name| text.contains(name));
    match line.split_once(" commits ") {
        _ if FAULTS.iter().any(|fault| line.contains(fault)) => Some(line.into()),
        _ if !is_named(&line) => None,
        Some((who, rows)) => Some(format!(
            "{who} commits {}",
            Vec::from_iter(rows.split("; ").filter(is_named)).join("; ")
        )),
        None => Some(format!("{line:.200}")),
    }
}
