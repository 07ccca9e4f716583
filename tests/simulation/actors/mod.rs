//! The programs of a run, and what befalls them.

pub mod chaos;
pub mod operator;
mod provider;
pub mod publisher;
pub mod worker;

use std::sync::Arc;

use relaybus::mail::Outbox;
use relaybus::testing::MemorySession;
use relaybus::testing::simulation::MemoryDatabase;
use tokio::time::sleep;

use crate::app::Bus;
use crate::chance::millis;
use crate::history::Role;
use crate::network;
use crate::world::{Node, World};

/// What a process has once it has connected.
#[derive(Clone)]
pub struct Program {
    pub world: Arc<World>,
    pub node: Arc<Node>,
    pub database: MemoryDatabase,
    pub bus: Bus,
    pub outbox: Option<Outbox<MemorySession>>,
}

impl Program {
    async fn connect(world: Arc<World>, node: Arc<Node>) -> relaybus::Result<Self> {
        let database = network::connect(&world, &node);
        let bus = Bus::new(database.store()).await?;
        let outbox = outbox_on(&world, &database).await?;
        Ok(Self { world, node, database, bus, outbox })
    }
}

/// The outbox, if the mix has mail.
pub async fn outbox_on(
    world: &Arc<World>,
    database: &MemoryDatabase,
) -> relaybus::Result<Option<Outbox<MemorySession>>> {
    if !world.mix.has_mail {
        return Ok(None);
    }
    let numbers = Arc::downgrade(world);
    let new_id = move || format!("m{:06}", numbers.upgrade().map_or(0, |world| world.number()));
    let builder = Outbox::builder(database.outbox()).sender("shop@example.com");
    builder.id_generator(new_id).await.map(Some)
}

/// Runs `main` in a new process. It gives what that returned, unless it failed or was killed.
pub async fn run_process<T: Send + 'static, Fut>(
    world: &Arc<World>,
    role: Role,
    main: impl FnOnce(Program) -> Fut + Send + 'static,
) -> Option<T>
where
    Fut: Future<Output = relaybus::Result<T>> + Send,
{
    let node = world.start_node(role);
    let connecting = Program::connect(world.clone(), node.clone());
    let task = tokio::spawn(node.process.clone().run(async move { main(connecting.await?).await }));
    let ended = node.gone.run_until_cancelled(task).await;
    world.kill(&node);
    ended?
        .ok()?
        .inspect_err(|error| world.note(|| format!("{} has failed: {error}", node.who)))
        .ok()
}

/// The same again and again, until it returns `true`.
pub async fn supervise<Fut>(
    world: Arc<World>,
    role: Role,
    main: impl FnOnce(Program) -> Fut + Clone + Send + 'static,
) where
    Fut: Future<Output = relaybus::Result<bool>> + Send,
{
    while run_process(&world, role, main.clone()).await != Some(true) {
        sleep(millis(10..=if world.is_calm() { 100 } else { 2000 })).await;
    }
}
