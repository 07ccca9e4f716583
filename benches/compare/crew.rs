//! Runs worker processes, and checks what they handled.

use std::collections::HashMap;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mongodb::Database;
use relaybus::testing::MongoServer;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::worker::{JOB_VARIABLE, Job, Kind, Testimony, now};

const PATIENCE: Duration = Duration::from_secs(900);

pub struct Crew {
    children: Vec<Child>,
    handled: watch::Receiver<u32>,
    testimonies: JoinSet<Result<Testimony>>,
    started: u64,
}

pub struct Outcome {
    /// From the start until the last outcome was stored.
    pub elapsed: Duration,
    pub peak_kib: Option<u64>,
    /// When each item reached its handler.
    pub seen: Vec<(u64, u32)>,
}

impl Crew {
    pub async fn start(db: &Database, kind: Kind, processes: usize) -> Result<Self> {
        let job = Job { uri: MongoServer::shared().await?.uri_for(db.name()), kind };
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
            lines.next_line().await?.context("a worker did not start")?;
            testimonies.spawn(listen(lines, total.clone()));
        }
        let started = now();
        for input in children.iter_mut().filter_map(|child| child.stdin.as_mut()) {
            input.write_all(b"go\n").await?;
        }
        Ok(Self { children, handled, testimonies, started })
    }

    /// Waits for the items `0..count`, and checks that each came once and in the order of its key.
    pub async fn finish(mut self, count: u32, keys: Option<u32>) -> Result<Outcome> {
        tokio::time::timeout(PATIENCE, self.handled.wait_for(|handled| *handled >= count))
            .await??;
        self.children.iter_mut().for_each(|child| drop(child.stdin.take()));
        let all = self.testimonies.join_all().await.into_iter().collect::<Result<Vec<_>>>()?;
        ensure!(
            all.iter().map(|it| it.completed).sum::<u64>() == u64::from(count),
            "not all completed"
        );
        let mut seen = Vec::from_iter(all.iter().flat_map(|it| it.seen.iter().copied()));
        seen.sort_by_key(|(time, _)| *time);
        let mut last_of_key = HashMap::new();
        for (_, n) in &seen {
            let before = last_of_key.insert(keys.map_or(*n, |keys| n % keys), *n);
            ensure!(*n < count && before < Some(*n), "{n} came after {before:?}");
        }
        ensure!(seen.len() == count as usize, "{} of {count} were handled", seen.len());
        let ended = all.iter().map(|it| it.ended).max().unwrap_or_default();
        let peak_kib = all.iter().filter_map(|it| it.peak_kib).max();
        Ok(Outcome { elapsed: Duration::from_micros(ended - self.started), peak_kib, seen })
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
