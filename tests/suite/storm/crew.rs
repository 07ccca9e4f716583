//! Three worker processes, each of which is started again when it dies.

use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::SystemTime;

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use super::app::Settings;
use crate::support::*;

/// How far each worker's wall clock is off, in seconds.
const SKEWS: [i64; 3] = [0, 420, -420];

pub struct Crew {
    /// The id of each worker's process, while it is running.
    pids: Vec<watch::Receiver<Option<u32>>>,
    /// How each process ended: `exit 0`, or `signal 9`.
    pub endings: Log,
    /// The errors that they lived through.
    pub errors: Log,
    _keepers: Vec<AbortOnDropHandle<()>>,
}

impl Crew {
    /// The first worker takes no poison, so it can outlive the others.
    pub async fn start(settings: &Settings, directory: &Path) -> Self {
        let endings = Log::default();
        let errors = Log::default();
        let mut pids = Vec::new();
        let mut keepers = Vec::new();
        for (position, skew) in SKEWS.into_iter().enumerate() {
            let settings = Settings { takes_poison: position > 0, ..settings.clone() };
            let mut command = child_process(&serde_json::to_string(&settings).unwrap());
            let preload =
                if cfg!(target_os = "macos") { "DYLD_INSERT_LIBRARIES" } else { "LD_PRELOAD" };
            command.env(preload, skewing_library(skew, directory)).current_dir(directory);
            command.stdin(Stdio::piped()).stderr(Stdio::piped());
            let (pid, receiver) = watch::channel(None);
            let keeper = Keeper {
                pid: Arc::new(pid),
                skew,
                endings: endings.clone(),
                errors: errors.clone(),
            };
            keepers.push(AbortOnDropHandle::new(tokio::spawn(keeper.keep(command))));
            pids.push(receiver);
        }
        let crew = Self { pids, endings, errors, _keepers: keepers };
        for worker in 0..SKEWS.len() {
            crew.pid(worker).await;
        }
        crew
    }

    /// How often each kind of error came, by its first words.
    pub fn complaints(&self) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        self.errors
            .all()
            .iter()
            .for_each(|error| *counts.entry(format!("{error:.80}")).or_default() += 1);
        counts
    }

    /// Waits until the worker is running.
    async fn pid(&self, worker: usize) -> u32 {
        let mut pid = self.pids[worker].clone();
        let running = tokio::time::timeout(PATIENCE, pid.wait_for(Option::is_some)).await;
        running.unwrap_or_else(|_| panic!("no worker: {:#?}", self.complaints())).unwrap().unwrap()
    }

    /// Says whether the process was still there.
    pub async fn signal(&self, worker: usize, signal: &str) -> bool {
        let kill = format!("kill -{signal} {}", self.pid(worker).await);
        Command::new("/bin/sh").args(["-c", &kill]).output().unwrap().status.success()
    }

    /// The resident memory of the first worker, in KiB.
    pub async fn memory(&self) -> u64 {
        let pid = self.pid(0).await.to_string();
        let resident = match std::fs::read_to_string(format!("/proc/{pid}/status")) {
            Ok(status) => status.split("VmRSS:").nth(1).unwrap().to_owned(),
            Err(_) => {
                let ps = Command::new("ps").args(["-o", "rss=", "-p", &pid]).output().unwrap();
                String::from_utf8(ps.stdout).unwrap()
            }
        };
        resident.split_whitespace().next().unwrap().parse().unwrap()
    }
}

struct Keeper {
    pid: Arc<watch::Sender<Option<u32>>>,
    skew: i64,
    endings: Log,
    errors: Log,
}

impl Keeper {
    async fn keep(self, mut command: tokio::process::Command) {
        loop {
            let mut child = command.spawn().unwrap();
            let _lifeline = child.stdin.take();
            let said = child.stderr.take().unwrap();
            let mut lines = BufReader::new(said).lines();
            while let Ok(Some(line)) = lines.next_line().await {
                let Some(told) = line.strip_prefix("running at ") else {
                    self.errors.push(line);
                    continue;
                };
                let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
                let skew = told.parse::<i64>().unwrap() - now;
                assert!(
                    (skew - self.skew).abs() < 60,
                    "a clock is {skew} s off, not {}",
                    self.skew
                );
                self.pid.send_replace(child.id());
            }
            // Before the wait, after which the system may give the id to another process.
            self.pid.send_replace(None);
            let status = child.wait().await.unwrap();
            self.endings.push(match status.signal() {
                Some(signal) => format!("signal {signal}"),
                None => format!("exit {}", status.code().unwrap()),
            });
        }
    }
}

/// Rust links through `cc`, so it is there wherever these tests were built.
fn skewing_library(seconds: i64, directory: &Path) -> PathBuf {
    let source = directory.join("skew.c");
    let library = directory.join(format!("skew{seconds}.so"));
    std::fs::write(&source, include_str!("skew.c")).unwrap();
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", &format!("-DSKEW={seconds}"), "-o"]).args([&library, &source]);
    assert!(cc.arg("-ldl").status().expect("there is no `cc`").success());
    library
}
