//! One run: traffic and faults, then calm, in which all work must finish, and then an operator's repairs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use relaybus::mail::Outbox;
use relaybus::testing::MemorySession;
use relaybus::{Retention, SetAsideFilter};
use tokio::runtime::{Builder, RngSeed};
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::actors::operator::{self, Replays};
use crate::actors::{chaos, outbox_on, publisher, supervise, worker};
use crate::app::Bus;
use crate::chance::chance;
use crate::history::{Millis, Role};
use crate::judges::{Judges, Progress, Verdict, Violation, ensure};
use crate::logs;
use crate::mix::Mix;
use crate::world::World;

const LOOK_INTERVAL: Duration = Duration::from_millis(500);
/// After this share of the looks, an operator asks what waits.
const INSPECTED_SHARE: f64 = 0.5;
/// No run takes this long.
const PATIENCE: Millis = 1_200_000;

pub struct Outcome {
    pub verdict: Verdict,
    pub events: u64,
    pub length: Duration,
    /// How often each message was logged.
    pub messages: BTreeMap<String, u64>,
    /// One line for each entry of the history, if that was asked for.
    pub trace: Vec<String>,
}

/// Runs `scene` on one thread and a simulated clock, with all chance drawn from the seed.
pub fn seeded<T>(seed: u64, scene: impl Future<Output = T>) -> T {
    fastrand::seed(seed);
    let mut runtime = Builder::new_current_thread();
    runtime.enable_time().start_paused(true).rng_seed(RngSeed::from_bytes(&seed.to_le_bytes()));
    runtime.build().unwrap().block_on(scene)
}

pub fn run(seed: u64, is_traced: bool) -> Outcome {
    seeded(seed, async {
        let world = World::new(Mix::draw(seed), is_traced);
        logs::listen(&world);
        world.note(|| format!("draws {:?}", world.mix));
        let judges = Judges::new(&world.mix);
        let mut run = Run { world, judges, progress: Progress::default(), trace: Vec::new() };
        let verdict = run.play().await;
        Outcome {
            verdict,
            events: run.judges.picture.committed_events,
            length: Duration::from_millis(run.world.now() as u64),
            messages: logs::stop_listening().messages,
            trace: run.trace,
        }
    })
}

struct Run {
    world: Arc<World>,
    judges: Judges,
    progress: Progress,
    trace: Vec<String>,
}

impl Run {
    async fn play(&mut self) -> Verdict {
        let world = self.world.clone();
        let mix = &world.mix;
        // It reaches the database with no network in between, so it sees no fault and takes no time.
        let inspector = Bus::new(world.database.store()).await.unwrap();
        inspector.operator().set_retention(Retention::of(mix.retention)).await.unwrap();
        let outbox = outbox_on(&world, &world.database).await.unwrap();
        let replays = Replays::default();

        for _ in 0..mix.workers {
            tokio::spawn(supervise(world.clone(), Role::Worker, worker::work));
        }
        let mut actors = vec![tokio::spawn(chaos::wreak(world.clone()))];
        for _ in 0..mix.publishers {
            actors.push(tokio::spawn(supervise(
                world.clone(),
                Role::Publisher,
                publisher::publish,
            )));
        }
        for _ in 0..mix.operators {
            let replays = replays.clone();
            let interfere = move |program| operator::interfere(program, replays);
            actors.push(tokio::spawn(supervise(world.clone(), Role::Operator, interfere)));
        }
        while world.now() < mix.length.as_millis() as Millis {
            self.pass_time().await?;
            if mix.is_gentle {
                self.progress.look(&self.judges, world.now())?;
            }
            if !mix.is_bulk && chance(INSPECTED_SHARE) {
                self.inspect(&inspector, outbox.as_ref()).await?;
            }
        }

        world.note(|| "stops the faults, and deploys the later version everywhere".into());
        world.is_calm.store(true, Relaxed);
        world
            .live_nodes()
            .iter()
            .filter(|it| it.is_outdated.load(Relaxed))
            .for_each(|it| it.stop.cancel());
        let reopen = move |program| operator::reopen(program, replays);
        self.await_actors(actors).await?;
        self.await_actors(vec![tokio::spawn(supervise(world.clone(), Role::Operator, reopen))])
            .await?;
        self.await_work(&inspector).await?;
        self.inspect(&inspector, outbox.as_ref()).await?;

        world.is_mended.store(true, Relaxed);
        for round in 0.. {
            if !self.judges.needs_mending() {
                break;
            }
            ensure!(
                round < 3,
                "Nothing is lost or stranded",
                "dead letters or mails in doubt keep coming"
            );
            self.await_actors(vec![tokio::spawn(supervise(
                world.clone(),
                Role::Operator,
                operator::mend,
            ))])
            .await?;
            self.await_work(&inspector).await?;
        }
        Ok(())
    }

    /// Lets the actors go on for a moment, and judges what they have done.
    async fn pass_time(&mut self) -> Verdict {
        sleep(LOOK_INTERVAL).await;
        let replicated = self.world.database.replicated();
        let entries = self.world.history.lock().unwrap().take_settled(replicated);
        for entry in entries {
            self.trace.extend(self.world.is_traced.then(|| entry.to_string()));
            self.judges.see(entry)?;
        }
        self.world.backlog.store(self.judges.picture.backlog(), Relaxed);
        ensure!(
            self.world.now() < PATIENCE,
            "Bounded",
            "the run never ends, as if a `publisher`, the `operator` or some work went round in circles"
        );
        let is_exposed = self.world.database.has_exposed_application();
        ensure!(!is_exposed, "Isolated", "a worker could kill a transaction of the application");
        logs::first_panic().map_or(Ok(()), |text| Err(Violation { promise: "An assertion", text }))
    }

    async fn await_actors(&mut self, actors: Vec<JoinHandle<()>>) -> Verdict {
        while !actors.iter().all(JoinHandle::is_finished)
            || self.world.is_disturbed()
            || self.world.live_nodes().iter().any(|it| it.is_publishing.load(Relaxed))
        {
            self.pass_time().await?;
        }
        Ok(())
    }

    /// Waits until all that needs no operator has finished. It discards malformed documents, and removes each
    /// schedule once that has caught up.
    async fn await_work(&mut self, inspector: &Bus) -> Verdict {
        let began = self.world.now();
        self.progress = Progress::default();
        loop {
            self.pass_time().await?;
            let now = self.world.now();
            if self.is_held_up() {
                self.progress.excuse(now);
            }
            let operator = inspector.operator();
            let discarded = operator.discard_set_aside(SetAsideFilter::All).await;
            self.world.note(|| format!("discards: {:?}", discarded.map_err(|it| it.to_string())));
            for name in self.judges.schedules_up_to(began) {
                let removed = operator.remove_schedule(&name).await;
                self.world.note(|| format!("removes: {:?}", removed.map_err(|it| it.to_string())));
            }
            if !self.progress.look(&self.judges, now)?
                && self.world.history.lock().unwrap().has_no_commit()
            {
                return Ok(());
            }
        }
    }

    /// Whether a transaction has been left open that, as the docs say, only the server's minute ends.
    fn is_held_up(&self) -> bool {
        let world = &self.world;
        world.database.open_transactions().into_iter().any(|(process, age)| {
            let is_workers = process.is_some_and(|it| world.who_is(&it).0 == Role::Worker);
            age > LOOK_INTERVAL && (!is_workers || !world.mix.may_kill_sessions)
        })
    }

    /// Judges "Waiting shows", if the judges' picture is that of the store from the first question to the last.
    async fn inspect(&self, bus: &Bus, outbox: Option<&Outbox<MemorySession>>) -> Verdict {
        let (world, began) = (&self.world, self.world.now());
        let is_current = || world.history.lock().unwrap().has_no_commit() && world.now() == began;
        if !is_current() {
            return Ok(());
        }
        let verdict = self.judges.inspect(bus, outbox, began).await;
        if is_current() { verdict } else { Ok(()) }
    }
}
