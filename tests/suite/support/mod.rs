//! What the tests share.

pub mod cluster;
#[cfg(feature = "cli")]
pub mod command;
pub mod memory_rig;
pub mod mongo_rig;
mod servers;
pub mod topology;

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use mongodb::bson::Document;
use relaybus::{
    CancellationToken, Deliveries, Delivery, DeliveryState, Draft, Event, RelayBus, Report,
    Subscriber, Worker,
};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::JoinHandle;

pub use self::servers::{new_client, server_uri, test_database, uri_for};

pub const MILLI: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);
pub const MINUTE: Duration = Duration::from_secs(60);
pub const HOUR: Duration = Duration::from_secs(3600);
pub const DAY: Duration = Duration::from_secs(24 * 3600);

/// How long a test waits for something that should happen, however slow the machine is.
pub const PATIENCE: Duration = Duration::from_secs(90);

pub type Test = anyhow::Result<()>;

/// A number from the environment.
pub fn setting<T: std::str::FromStr<Err: Debug>>(name: &str, default: T) -> T {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}

pub fn seed() -> u64 {
    setting("RELAYBUS_SEED", 1)
}

/// An event such as `a1`: its key is `a`. One without letters, such as `7`, has no key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Note {
    pub label: String,
}

/// A second type, with the same keys.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Memo {
    pub label: String,
}

impl Event for Note {
    const NAME: &str = "note";

    fn key(&self) -> Option<String> {
        key_of(&self.label)
    }
}

impl Event for Memo {
    const NAME: &str = "memo";

    fn key(&self) -> Option<String> {
        key_of(&self.label)
    }
}

pub fn key_of(label: &str) -> Option<String> {
    Some(label.trim_end_matches(|c: char| c.is_ascii_digit()).to_owned())
        .filter(|key| !key.is_empty())
}

pub fn note(label: impl Into<String>) -> Note {
    Note { label: label.into() }
}

pub fn memo(label: impl Into<String>) -> Memo {
    Memo { label: label.into() }
}

/// `a1` to `a3`, for `series("a", 3)`.
pub fn series(key: &str, count: usize) -> Vec<String> {
    (1..=count).map(|n| format!("{key}{n}")).collect()
}

/// Commits notes in one transaction.
pub async fn publish<S: Send + 'static>(
    bus: &RelayBus<S>,
    labels: impl IntoIterator<Item: Into<String>>,
) -> Test {
    let notes: Vec<_> = labels.into_iter().map(note).collect();
    bus.transaction(async |tx| tx.publish_all(notes).await).await?;
    Ok(())
}

/// Commits many events, in transactions that stay far within their time limits on a busy machine.
pub async fn publish_backlog<S: Send + 'static>(
    bus: &RelayBus<S>,
    events: impl IntoIterator<Item: Into<Draft>>,
) -> Test {
    for drafts in Vec::from_iter(events.into_iter().map(Into::into)).chunks(250) {
        let publishing = bus.transaction(async |tx| tx.publish_all(drafts.to_vec()).await);
        publishing.deadline(PATIENCE).await?;
    }
    Ok(())
}

/// Notes for [`publish_backlog`].
pub fn notes(labels: impl IntoIterator<Item: Into<String>>) -> impl Iterator<Item = Draft> {
    labels.into_iter().map(|label| note(label).into())
}

/// The same for a tenant.
pub async fn publish_for<S: Send + 'static>(
    bus: &RelayBus<S>,
    tenant: &str,
    labels: impl IntoIterator<Item: Into<String>>,
) -> Test {
    let drafts = Vec::from_iter(labels.into_iter().map(|it| Draft::from(note(it)).tenant(tenant)));
    bus.transaction(async |tx| tx.publish_all(drafts).await).await?;
    Ok(())
}

/// A note as another language would insert it into the intake.
pub fn arrival(label: &str) -> Document {
    let ts = mongodb::bson::Timestamp { time: 0, increment: 0 };
    mongodb::bson::doc! { "type": Note::NAME, "payload": { "label": label }, "ts": ts, "key": key_of(label) }
}

/// A document with further fields, or with other values for some.
pub fn with(mut document: Document, more: Document) -> Document {
    document.extend(more);
    document
}

/// So many labels, each of a key of its own: `a1-1`, `a2-1` and so on.
pub fn spread(prefix: &str, count: usize) -> Vec<String> {
    (1..=count).map(|n| format!("{prefix}{n}-1")).collect()
}

/// A subscriber that writes down every note.
pub fn recorder(id: &str, log: &Log) -> Subscriber<Log> {
    Subscriber::new(id, log.clone()).on(async |log: Log, e: Note, _| {
        log.push(e.label);
        Ok(())
    })
}

/// The deliveries of the subscriber `s`.
pub async fn deliveries<S: Send + 'static>(bus: &RelayBus<S>) -> Vec<Delivery> {
    bus.operator().list(&Deliveries::of("s")).limit(1000).await.unwrap().items
}

pub async fn states<S: Send + 'static>(bus: &RelayBus<S>) -> Vec<(DeliveryState, u32)> {
    deliveries(bus).await.iter().map(|delivery| (delivery.state, delivery.attempts)).collect()
}

/// What has happened, in order. A test can wait for an entry, and so can a handler.
#[derive(Clone, Default)]
pub struct Log(Arc<watch::Sender<Vec<String>>>);

impl Log {
    pub fn push(&self, entry: impl Into<String>) {
        self.0.send_modify(|entries| entries.push(entry.into()));
    }

    pub fn all(&self) -> Vec<String> {
        self.0.borrow().clone()
    }

    pub fn sorted(&self) -> Vec<String> {
        let mut entries = self.all();
        entries.sort();
        entries
    }

    pub fn of_key(&self, key: &str) -> Vec<String> {
        self.all().into_iter().filter(|label| key_of(label).as_deref() == Some(key)).collect()
    }

    pub fn count(&self, entry: &str) -> usize {
        self.0.borrow().iter().filter(|other| *other == entry).count()
    }

    pub async fn until(&self, holds: impl Fn(&[String]) -> bool) {
        let mut entries = self.0.subscribe();
        let waited = tokio::time::timeout(PATIENCE, entries.wait_for(|entries| holds(entries)));
        let timed_out = waited.await.is_err();
        assert!(
            !timed_out,
            "gave up waiting, with this in the log: {:.2000}",
            self.all().join(" ")
        );
    }

    pub async fn has(&self, entry: &str) {
        self.until(|entries| entries.iter().any(|other| other == entry)).await;
    }

    pub async fn reaches(&self, length: usize) {
        self.until(|entries| entries.len() >= length).await;
    }
}

/// Waits until `look` gives `expected`.
pub async fn eventually<T: PartialEq + Debug>(expected: T, mut look: impl AsyncFnMut() -> T) {
    let deadline = tokio::time::Instant::now() + PATIENCE;
    loop {
        let asked = tokio::time::Instant::now();
        let found = look().await;
        if found == expected || tokio::time::Instant::now() > deadline {
            return assert_eq!(found, expected, "gave up waiting");
        }
        // A costly look would otherwise take the processor from what it waits for.
        tokio::time::sleep((3 * asked.elapsed()).clamp(20 * MILLI, 400 * MILLI)).await;
    }
}

/// Stages a race until it is reached, which `stage` tells. A busy machine can miss the moment.
pub async fn until_reached(mut stage: impl AsyncFnMut() -> anyhow::Result<bool>) -> Test {
    for _ in 0..8 {
        if stage().await? {
            return Ok(());
        }
    }
    anyhow::bail!("what the test stages was never reached")
}

/// A worker in the background. Dropping this stops it dead, as a crash would.
pub struct Running {
    stop: CancellationToken,
    heard: CancellationToken,
    /// Fires when the worker's hooks are dropped, which its claims and recoveries hold to their end.
    gone: CancellationToken,
    task: JoinHandle<relaybus::Result<Report>>,
}

impl Running {
    pub fn start(worker: impl Into<Worker>) -> Self {
        let stop = CancellationToken::new();
        let heard = CancellationToken::new();
        let asked = stop.clone().cancelled_owned();
        let answer = heard.clone().drop_guard();
        let signal = async {
            asked.await;
            drop(answer);
        };
        let gone = CancellationToken::new();
        let witness = gone.clone().drop_guard();
        let worker = worker.into().on_error(move |_| {
            let _held = &witness;
        });
        Self { task: tokio::spawn(worker.run_until(signal)), stop, heard, gone }
    }

    /// Returns once the worker has heard, so that it starts nothing after this.
    pub async fn begin_shutdown(&self) {
        self.stop.cancel();
        self.heard.cancelled().await;
    }

    pub async fn stop(mut self) -> Report {
        self.stop.cancel();
        tokio::time::timeout(PATIENCE, &mut self.task)
            .await
            .expect("shutdown hangs")
            .unwrap()
            .unwrap()
    }

    /// Returns once the worker can claim nothing more. A database call outlives its caller.
    pub async fn crash(mut self) {
        self.task.abort();
        assert!((&mut self.task).await.unwrap_err().is_cancelled());
        tokio::time::timeout(PATIENCE, self.gone.cancelled()).await.expect("a claim hangs");
        // Lets the other tasks that it owned be dropped too.
        tokio::time::sleep(10 * MILLI).await;
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Runs the current test again in a process of its own, where [`child_role`] gives `role`.
pub fn child_process(role: &str) -> tokio::process::Command {
    let test = std::thread::current().name().unwrap().to_owned();
    let mut command = tokio::process::Command::new(std::env::current_exe().unwrap());
    command.args([&test, "--exact", "--nocapture"]).env("RELAYBUS_TEST_ROLE", role);
    command.stdout(std::process::Stdio::null()).kill_on_drop(true);
    command
}

pub fn child_role() -> Option<String> {
    std::env::var("RELAYBUS_TEST_ROLE").ok()
}

/// Every document of a database as a line of its bytes, after its collection's name.
pub async fn stored_text(db: &mongodb::Database) -> anyhow::Result<String> {
    let mut text = String::new();
    for name in db.list_collection_names().await? {
        let mut documents = db.collection::<Document>(&name).find(Document::new()).await?;
        while documents.advance().await? {
            let bytes = String::from_utf8_lossy(documents.current().as_bytes());
            text += &format!("{name} {}\n", bytes.replace(char::is_control, " "));
        }
    }
    Ok(text)
}
