//! What all the actors of a run share: the clock, the database, the history and the processes.

use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use relaybus::testing::MemorySession;
use relaybus::testing::simulation::{MemoryDatabase, Process};
use relaybus::{CancellationToken, Clock};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use crate::history::{Deed, Entry, Fact, History, Millis, Role, Who, epoch, millis_of};
use crate::mix::Mix;
use crate::race::Trap;

/// How much longer a process stays frozen if no cue comes.
const CUE_WAIT: Duration = Duration::from_secs(4);

pub struct World {
    pub mix: Mix,
    /// As it is reached with no network in between.
    pub database: MemoryDatabase,
    pub history: Mutex<History>,
    /// Whether every call to the database goes into the history.
    pub is_traced: bool,
    /// Once this is set, no new fault comes and no handler misbehaves, but for those that fail for good.
    pub is_calm: AtomicBool,
    /// Once this is set, those succeed too.
    pub is_mended: AtomicBool,
    /// Until when there is no primary, a majority lags, the downstream is away, and the provider is down.
    pub election_until: AtomicI64,
    pub lag_until: AtomicI64,
    pub outage_until: AtomicI64,
    pub provider_down_until: AtomicI64,
    /// How many events the publishers have made up.
    pub published: AtomicU64,
    /// How many deliveries were unfinished when the judges last looked.
    pub backlog: AtomicU64,
    /// Told of each call that is the mix's cue.
    pub cue: Notify,
    pub trap: Trap,
    started: Instant,
    numbers: AtomicU64,
    nodes: Mutex<Vec<Arc<Node>>>,
}

/// A process.
pub struct Node {
    pub who: Who,
    pub process: Process,
    /// Cancelled to ask it to shut down.
    pub stop: CancellationToken,
    /// Cancelled when it has ended, in whichever way.
    pub gone: CancellationToken,
    /// Until when it cannot reach the database.
    pub cut_off_until: AtomicI64,
    /// How far its host's clock is ahead of the server's.
    pub skew: Arc<AtomicI64>,
    /// Whether it runs the earlier version of the program.
    pub is_outdated: AtomicBool,
    pub is_publishing: AtomicBool,
    is_frozen: AtomicBool,
}

/// The server's clock, or that of a host. It has the run's start, and how many milliseconds it is ahead.
pub struct SimulatedClock(pub Instant, pub Arc<AtomicI64>);

impl Clock for SimulatedClock {
    fn now(&self) -> SystemTime {
        let (time, skew) = (epoch() + self.0.elapsed(), self.1.load(Relaxed));
        let span = Duration::from_millis(skew.unsigned_abs());
        if skew < 0 { time - span } else { time + span }
    }
}

impl World {
    pub fn new(mix: Mix, is_traced: bool) -> Arc<Self> {
        let started = Instant::now();
        let world = Arc::new(Self {
            mix,
            database: MemoryDatabase::new(SimulatedClock(started, Arc::default())),
            history: Mutex::default(),
            is_traced,
            is_calm: AtomicBool::default(),
            is_mended: AtomicBool::default(),
            election_until: AtomicI64::default(),
            lag_until: AtomicI64::default(),
            outage_until: AtomicI64::default(),
            provider_down_until: AtomicI64::default(),
            published: AtomicU64::default(),
            backlog: AtomicU64::default(),
            cue: Notify::new(),
            trap: Trap::default(),
            started,
            numbers: AtomicU64::new(1),
            nodes: Mutex::default(),
        });
        let weak = Arc::downgrade(&world);
        world.database.observe(move |commit, write| {
            if let Some(world) = weak.upgrade() {
                world.trap.see_write(&write);
                world.history.lock().unwrap().push_write(
                    world.now(),
                    world.current(),
                    commit,
                    write,
                );
            }
        });
        world
    }

    pub fn now(&self) -> Millis {
        millis_of(self.started.elapsed())
    }

    /// How long it is until a time, if that is to come.
    pub fn time_until(&self, time: &AtomicI64) -> Option<Duration> {
        let left = time.load(Relaxed) - self.now();
        (left > 0).then(|| Duration::from_millis(left as u64))
    }

    pub fn set_until(&self, time: &AtomicI64, span: Duration) {
        time.fetch_max(self.now() + millis_of(span), Relaxed);
    }

    pub fn is_calm(&self) -> bool {
        self.is_calm.load(Relaxed)
    }

    /// A number that nothing else in this run has.
    pub fn number(&self) -> u64 {
        self.numbers.fetch_add(1, Relaxed)
    }

    /// Adds to the history, in the name of the process that is running.
    pub fn record(&self, fact: Fact) {
        self.record_of(self.current(), fact);
    }

    pub fn record_of(&self, who: Who, fact: Fact) {
        self.history.lock().unwrap().push(Entry { at: self.now(), who, fact });
    }

    pub fn note(&self, text: impl FnOnce() -> String) {
        if self.is_traced {
            self.record(Fact::Note(text()));
        }
    }

    fn current(&self) -> Who {
        Process::current().map_or(Who(Role::Fate, 0), |process| self.who_is(&process))
    }

    pub fn who_is(&self, process: &Process) -> Who {
        self.nodes.lock().unwrap()[process.id()].who
    }

    /// Announces a deed, and gives the number of its document.
    pub fn intend(&self, deed: Deed) -> u64 {
        let number = self.number();
        self.record(Fact::Intends(number, deed));
        number
    }

    /// Writes a deed's document in a transaction, so that the judges see whether and with what it commits.
    pub async fn witness(
        &self,
        database: &MemoryDatabase,
        session: &mut MemorySession,
        deed: Deed,
    ) -> relaybus::Result<()> {
        database.put(session, &self.intend(deed).to_string(), "").await
    }

    pub fn start_node(&self, role: Role) -> Arc<Node> {
        let mut nodes = self.nodes.lock().unwrap();
        let skew = Arc::new(AtomicI64::new(fastrand::i64(-300_000..300_000)));
        let node = Arc::new(Node {
            who: Who(role, nodes.len()),
            process: Process::new(nodes.len(), SimulatedClock(self.started, skew.clone())),
            stop: CancellationToken::new(),
            gone: CancellationToken::new(),
            cut_off_until: AtomicI64::default(),
            skew,
            is_outdated: AtomicBool::default(),
            is_publishing: AtomicBool::default(),
            is_frozen: AtomicBool::default(),
        });
        nodes.push(node.clone());
        node
    }

    pub fn live_nodes(&self) -> Vec<Arc<Node>> {
        self.nodes.lock().unwrap().iter().filter(|it| !it.gone.is_cancelled()).cloned().collect()
    }

    /// Whether some process is frozen or cut off, or the database is not itself yet.
    pub fn is_disturbed(&self) -> bool {
        let lasting =
            [&self.election_until, &self.lag_until, &self.outage_until, &self.provider_down_until];
        let is_away = |it: &Arc<Node>| {
            it.is_frozen.load(Relaxed) || self.time_until(&it.cut_off_until).is_some()
        };
        lasting.iter().any(|it| self.time_until(it).is_some())
            || self.live_nodes().iter().any(is_away)
    }

    pub fn kill(&self, node: &Node) {
        if !node.gone.is_cancelled() {
            node.process.kill();
            node.gone.cancel();
            self.record_of(node.who, Fact::Died);
        }
    }

    pub fn freeze(self: &Arc<Self>, node: &Arc<Node>, span: Duration) {
        if node.is_frozen.swap(true, Relaxed) {
            return;
        }
        node.process.freeze();
        self.record_of(node.who, Fact::Froze);
        let (world, node) = (self.clone(), node.clone());
        tokio::spawn(async move {
            sleep(span).await;
            if world.mix.cue.is_some() && !world.is_calm() {
                let _ = timeout(CUE_WAIT, world.cue.notified()).await;
            }
            world.record_of(node.who, Fact::Thawed);
            node.is_frozen.store(false, Relaxed);
            node.process.thaw();
        });
    }

    /// Elects another primary, which takes this long.
    pub fn fail_over(&self, span: Duration) {
        self.note(|| format!("the primary fails over, for {span:?}"));
        self.history.lock().unwrap().roll_back_to(self.database.replicated());
        self.database.fail_over();
        self.record_of(Who(Role::Fate, 0), Fact::MailWriteMayFail { until: self.now() });
        self.set_until(&self.election_until, span);
    }
}
