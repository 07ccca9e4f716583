//! What a storm throws at its workers and servers. Each fault shows that it was reached.

use mongodb::bson::{Bson, Document, doc};

use super::app::Poison;
use super::scene::Scene;
use crate::support::cluster::insist;
use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Kill,
    Terminate,
    Freeze,
    Poison,
    StepDown,
    KillPrimary,
    DropConnections,
    TransientErrors,
    UnknownCommits,
}

impl Fault {
    pub const ALL: [Self; 9] = [
        Self::Kill,
        Self::Terminate,
        Self::Freeze,
        Self::Poison,
        Self::StepDown,
        Self::KillPrimary,
        Self::DropConnections,
        Self::TransientErrors,
        Self::UnknownCommits,
    ];

    pub async fn strike(self, scene: &Scene, random: &mut fastrand::Rng) -> Test {
        let cluster = &scene.cluster;
        let crew = &scene.crew;
        match self {
            Self::Kill => end(scene, random.usize(1..3), "KILL", "signal 9").await,
            Self::Terminate => end(scene, random.usize(1..3), "TERM", "exit 0").await,
            Self::Freeze => {
                let worker = random.usize(0..3);
                while !crew.signal(worker, "STOP").await {}
                tokio::time::sleep(scene.lease.mul_f32(1.3 + random.f32())).await;
                crew.signal(worker, "CONT").await;
            }
            Self::Poison => {
                let aborts = crew.endings.count("signal 6");
                scene.bus.transaction(async |tx| tx.publish(Poison).await).await?;
                eventually(true, async || crew.endings.count("signal 6") > aborts).await;
            }
            Self::StepDown => {
                let old = cluster.primary().await;
                let admin = scene.db.client().database("admin");
                let step_down = doc! { "replSetStepDown": 5, "secondaryCatchUpPeriodSecs": 4 };
                insist(&admin, step_down).await;
                eventually(true, async || cluster.primary().await != old).await;
            }
            Self::KillPrimary => {
                let old = cluster.primary().await;
                cluster.kill(old);
                assert_ne!(cluster.primary().await, old);
                cluster.restart(old).await;
            }
            Self::DropConnections => {
                let commands =
                    [WRITES.as_slice(), &["find", "aggregate", "abortTransaction"]].concat();
                misbehave(scene, 0.05, doc! { "failCommands": commands, "closeConnection": true })
                    .await;
            }
            Self::TransientErrors => {
                let labels = ["TransientTransactionError"];
                let conflict = doc! { "failCommands": &WRITES[..], "errorCode": 112, "errorLabels": &labels[..] };
                misbehave(scene, 0.2, conflict).await;
            }
            Self::UnknownCommits => {
                let error = doc! { "code": 64, "errmsg": "waiting for replication timed out" };
                let commands = ["commitTransaction", "update"];
                misbehave(
                    scene,
                    0.4,
                    doc! { "failCommands": &commands[..], "writeConcernError": error },
                )
                .await;
            }
        }
        Ok(())
    }
}

const WRITES: [&str; 5] = ["insert", "update", "findAndModify", "bulkWrite", "commitTransaction"];

/// Signals a worker until one has ended as expected. Poison may get to it first.
async fn end(scene: &Scene, worker: usize, signal: &str, ending: &str) {
    let endings = &scene.crew.endings;
    let before = endings.count(ending);
    while endings.count(ending) == before {
        let all = endings.all().len();
        scene.crew.signal(worker, signal).await;
        endings.reaches(all + 1).await;
    }
}

/// Makes a share of the victims' commands misbehave, for a lease and at least ten times.
async fn misbehave(scene: &Scene, share: f64, mut data: Document) {
    let admin = scene.cluster.direct(scene.cluster.primary().await).await;
    data.insert("appName", "victim");
    let configure = async |mode: Bson| {
        let command = doc! { "configureFailPoint": "failCommand", "mode": mode, "data": &data };
        let reply = insist(&admin, command).await;
        reply.get_i64("count").or(reply.get_i32("count").map(i64::from)).unwrap()
    };
    let mode = Bson::from(doc! { "activationProbability": share });
    let mut reached = 0;
    let before = configure(mode.clone()).await;
    tokio::time::sleep(scene.lease).await;
    eventually(true, async || {
        reached = configure(mode.clone()).await - before;
        reached >= 10
    })
    .await;
    configure("off".into()).await;
}
