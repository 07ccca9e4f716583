//! Lost answers and rollbacks, staged on MongoDB and on the simulation's model of it with the same outcome.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use relaybus::testing::ManualClock;
use relaybus::testing::simulation::{Cut, Fate, MemoryDatabase, Network};

use super::commits::unconfirmed;
use super::*;
use crate::support::cluster::{Cluster, TURN, insist};

/// Gives the next call of some name a fate.
#[derive(Clone, Default)]
struct Script(Arc<Mutex<Option<(&'static str, Fate)>>>);

impl Script {
    fn next(&self, call: &'static str, fate: Fate) {
        *self.0.lock().unwrap() = Some((call, fate));
    }

    async fn is_played(&self) {
        eventually(true, async || self.0.lock().unwrap().is_none()).await;
    }
}

impl Network for Script {
    fn fate(&self, call: &'static str) -> Fate {
        self.0.lock().unwrap().take_if(|(name, _)| *name == call).unwrap_or_default().1
    }

    fn hint_delay(&self) -> Option<Duration> {
        Some(Duration::ZERO)
    }

    fn may_kill_sessions(&self) -> bool {
        true
    }
}

fn model() -> (MemoryDatabase, Script) {
    let script = Script::default();
    (MemoryDatabase::new(ManualClock::new()).through(script.clone()), script)
}

async fn events_of<S: Send + 'static>(bus: &RelayBus<S>) -> Vec<String> {
    bus.operator().events(&Events::all()).await.unwrap().items.into_iter().map(|it| it.id).collect()
}

/// `lose` makes the answer to the next commit, or else to the next plain write of a delivery, get lost.
async fn a_lost_answer_hides_a_write_that_has_landed<S: Send + 'static>(
    bus: &RelayBus<S>,
    lose: impl AsyncFn(bool),
) -> Test {
    let log = Log::default();
    let worker = bus.worker().subscribe(recorder("s", &log)).without_purge().register().await?;
    lose(true).await;
    let work = async |tx: &mut Tx<S>| {
        log.push("try");
        tx.publish(note("a1")).await
    };
    bus.transaction(work).await?;
    assert_eq!(
        (log.count("try"), events_of(bus).await.len()),
        (1, 1),
        "only the commit is repeated"
    );

    lose(false).await;
    worker.drain().await.expect_err("the claim's lease goes unanswered");
    assert_eq!(states(bus).await, [(DeliveryState::Pending, 0)], "and is given back");
    assert_eq!(log.count("a1"), 0);
    Ok(())
}

#[tokio::test]
async fn mongodb_hides_a_write_behind_a_lost_answer() -> Test {
    let stage = Stage::new().await;
    let lose = async |is_commit| {
        let fault = if is_commit {
            unconfirmed("commitTransaction")
        } else {
            on_deliveries(unconfirmed("update"))
        };
        stage.fail(1, fault).await;
    };
    a_lost_answer_hides_a_write_that_has_landed(&stage.victim, lose).await
}

#[tokio::test(start_paused = true)]
async fn the_model_hides_a_write_behind_a_lost_answer() -> Test {
    let (database, script) = model();
    let lose = async |is_commit| {
        script.is_played().await;
        script.next(
            if is_commit { "commit" } else { "apply" },
            Fate { cut: Some(Cut::Answer), ..Fate::default() },
        );
    };
    a_lost_answer_hides_a_write_that_has_landed(&RelayBus::new(database.store()).await?, lose).await
}

/// After `cut_off`, nothing reaches a majority. `committed` waits until the primary has the commit.
async fn a_commit_without_a_majority_is_unseen_and_then_rolled_back<S: Send + 'static>(
    bus: &RelayBus<S>,
    cut_off: impl Future<Output = ()>,
    committed: impl Future<Output = ()>,
    fail_over: impl Future<Output = ()>,
) -> Test {
    let log = Log::default();
    let work = async |tx: &mut Tx<S>| {
        let id = format!("try {}", log.count("published") + 1);
        tx.publish(note("a1")).id(id).await?;
        log.push("published");
        log.has("cut off").await;
        Ok::<_, Error>(())
    };
    let faults = async {
        log.has("published").await;
        cut_off.await;
        log.push("cut off");
        committed.await;
        assert!(events_of(bus).await.is_empty(), "a read sees only what a majority has");
        fail_over.await;
    };
    tokio::join!(bus.transaction(work).deadline(2 * PATIENCE).into_future(), faults).0?;
    assert_eq!(events_of(bus).await, ["try 2"]);
    Ok(())
}

#[tokio::test]
async fn mongodb_rolls_back_what_no_majority_has() -> Test {
    let _turn = TURN.lock().await;
    let cluster = Cluster::replica_set(3).await;
    let bus = RelayBus::mongo(&cluster.client().await.database("stage")).await?;
    let primary = cluster.primary().await;
    let others = Vec::from_iter((0..3).filter(|member| *member != primary));
    let replication = |mode| doc! { "configureFailPoint": "stopReplProducer", "mode": mode };
    let cut_off = async {
        for member in &others {
            let admin = cluster.direct(*member).await;
            let before = cost::number(&insist(&admin, replication("alwaysOn")).await, "count");
            insist(&admin, doc! { "waitForFailPoint": "stopReplProducer", "timesEntered": before + 1, "maxTimeMS": 60_000 }).await;
        }
    };
    let committed = async {
        let local = cluster
            .direct(primary)
            .await
            .client()
            .database("stage")
            .collection::<Document>("relaybus_events");
        eventually(1, async || local.count_documents(doc! {}).await.unwrap()).await;
    };
    let fail_over = async {
        cluster.kill(primary);
        for member in &others {
            insist(&cluster.direct(*member).await, replication("off")).await;
        }
    };
    a_commit_without_a_majority_is_unseen_and_then_rolled_back(&bus, cut_off, committed, fail_over)
        .await
}

#[tokio::test(start_paused = true)]
async fn the_model_rolls_back_what_no_majority_has() -> Test {
    let (database, script) = model();
    let bus = RelayBus::new(database.store()).await?;
    let cut_off = async { script.next("commit", Fate { lag: 5 * SECOND, ..Fate::default() }) };
    let fail_over = async { database.fail_over() };
    a_commit_without_a_majority_is_unseen_and_then_rolled_back(
        &bus,
        cut_off,
        script.is_played(),
        fail_over,
    )
    .await
}
