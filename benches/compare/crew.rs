//! Runs worker processes, and checks what they handled.

use std::collections::HashMap;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::handlers::Kind;
use crate::sample::Sample;
use crate::tick::now;
use crate::worker::{JOB_VARIABLE, Job, Testimony};

/// How long a row waits for its items before it reports what it has reached.
pub const PATIENCE: Duration = Duration::from_secs(30);
/// For a process to get ready, and to testify.
const PROCESS_WAIT: Duration = Duration::from_secs(60);

pub struct Crew {
    children: Vec<Child>,
    handled: watch::Receiver<u32>,
    testimonies: JoinSet<Result<Testimony>>,
    pub started: u64,
}

/// How far the workers had come at some time.
#[derive(Clone, Copy)]
pub struct Progress {
    pub handled: u32,
    pub wanted: u32,
    pub elapsed: Duration,
}

pub struct Outcome {
    pub progress: Progress,
    /// When each item reached a handler, in the order of time.
    pub calls: Vec<(u64, u32)>,
    pub queries: Vec<u64>,
    /// Of the process that had the fewest.
    pub fewest_calls: usize,
    completed: Option<u64>,
    ended: u64,
    peak_kib: Option<u64>,
}

impl Crew {
    pub async fn start(uri: String, kind: Kind, processes: usize) -> Result<Self> {
        let job = Job { uri, kind };
        let mut command = Command::new(std::env::current_exe()?);
        command.env(JOB_VARIABLE, serde_json::to_string(&job)?).kill_on_drop(true);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut children =
            (0..processes).map(|_| command.spawn()).collect::<Result<Vec<_>, _>>()?;
        let (total, handled) = watch::channel(0);
        let mut testimonies = JoinSet::new();
        let total = Arc::new(total);
        for child in &mut children {
            let mut lines = BufReader::new(child.stdout.take().context("no pipe")?).lines();
            timeout(PROCESS_WAIT, lines.next_line()).await??.context("a worker did not start")?;
            testimonies.spawn(listen(lines, total.clone()));
        }
        let started = now();
        for input in children.iter_mut().filter_map(|child| child.stdin.as_mut()) {
            input.write_all(b"go\n").await?;
        }
        Ok(Self { children, handled, testimonies, started })
    }

    pub fn elapsed(&self) -> Duration {
        Duration::from_micros(now().saturating_sub(self.started))
    }

    /// Waits until handlers have succeeded with `wanted` items, or for as long as `patience`.
    pub async fn reach(&mut self, wanted: u32, patience: Duration) -> Progress {
        drop(timeout(patience, self.handled.wait_for(|handled| *handled >= wanted)).await);
        Progress { handled: *self.handled.borrow(), wanted, elapsed: self.elapsed() }
    }

    pub async fn stop(mut self, progress: Progress) -> Result<Outcome> {
        self.children.iter_mut().for_each(|child| drop(child.stdin.take()));
        let all = timeout(PROCESS_WAIT, self.testimonies.join_all()).await?;
        let all = all.into_iter().collect::<Result<Vec<_>>>()?;
        let mut calls = Vec::from_iter(all.iter().flat_map(|it| it.calls.iter().copied()));
        calls.sort_by_key(|(time, _)| *time);
        Ok(Outcome {
            progress,
            calls,
            queries: all.iter().flat_map(|it| it.queries.iter().copied()).collect(),
            fewest_calls: all.iter().map(|it| it.calls.len()).min().unwrap_or_default(),
            completed: all.iter().map(|it| it.completed).sum(),
            ended: all.iter().map(|it| it.ended).max().unwrap_or_default(),
            peak_kib: all.iter().filter_map(|it| it.peak_kib).max(),
        })
    }

    /// Waits for `count` items and stops. The time runs until the last outcome is stored.
    pub async fn drain(mut self, count: u32, patience: Duration) -> Result<Outcome> {
        let started = self.started;
        let progress = self.reach(count, patience).await;
        let mut outcome = self.stop(progress).await?;
        if progress.handled >= count {
            outcome.progress.elapsed = Duration::from_micros(outcome.ended - started);
        }
        Ok(outcome)
    }
}

impl Outcome {
    /// Checks that each of the items `0..wanted` came once, and in the order of its key.
    pub fn checked(self, keys: Option<u32>) -> Result<Self> {
        let Progress { handled, wanted, .. } = self.progress;
        let mut last_of_key = HashMap::new();
        for (_, n) in &self.calls {
            let before = last_of_key.insert(keys.map_or(*n, |keys| n % keys), *n);
            ensure!(*n < wanted && before < Some(*n), "{n} came after {before:?}");
        }
        ensure!(handled < wanted || self.completed == Some(wanted.into()), "not all completed");
        Ok(self)
    }

    pub fn rate(&self) -> f64 {
        f64::from(self.progress.handled) / self.progress.elapsed.as_secs_f64()
    }

    pub fn per_item(&self, total: f64) -> f64 {
        total / f64::from(self.progress.handled)
    }

    pub fn calls_per_item(&self) -> f64 {
        self.per_item(self.calls.len() as f64)
    }

    /// Notes the workers' memory, and the items that they did not reach in time.
    pub fn sample(&self, value: f64) -> Sample {
        let mut sample = Sample::new(value);
        sample.notes.extend(self.peak_kib.map(|kib| ("peak_mb", kib as f64 * 1024e-6)));
        match self.progress.wanted.saturating_sub(self.progress.handled) {
            0 => sample,
            unfinished => sample.note("unfinished", unfinished.into()),
        }
    }
}

async fn listen(
    mut lines: Lines<BufReader<ChildStdout>>,
    total: Arc<watch::Sender<u32>>,
) -> Result<Testimony> {
    let mut before = 0;
    loop {
        let line = lines.next_line().await?.context("a worker died")?;
        let Ok(handled) = line.parse::<u32>() else { return Ok(serde_json::from_str(&line)?) };
        total.send_modify(|total| *total += handled - before);
        before = handled;
    }
}
