//! Real processes under real faults, with live publishers. Each test has servers of its own.
//!
//! `RELAYBUS_SEED` picks the order and the targets of the faults, and `RELAYBUS_SOAK_MINUTES` makes
//! the storm go on for that long.

pub mod app;
#[path = "../../../examples/ledger/books.rs"]
mod books;
mod clock;
mod crew;
mod faults;
mod intake;
#[path = "../../../examples/ledger/judge.rs"]
mod judge;
mod ledger;
mod resume;
pub mod scene;
mod tenants;

use std::collections::BTreeMap;
use std::time::Instant;

use relaybus::Deliveries;

use self::faults::Fault;
use self::scene::{BACKLOG, Scene};
use crate::support::cluster::{Cluster, TURN};
use crate::support::*;

#[tokio::test]
async fn every_promise_holds_while_workers_and_servers_die() -> Test {
    if let Some(role) = child_role() {
        return app::serve(&role).await;
    }
    let _turn = TURN.lock().await;
    let seed = seed();
    let soak = MINUTE * setting("RELAYBUS_SOAK_MINUTES", 0);
    println!("RELAYBUS_SEED={seed}");
    let scene = Scene::on(Cluster::replica_set(3).await, 2 * SECOND).await?;
    let mut struck = BTreeMap::<Fault, u64>::new();
    let mut memory = Vec::new();
    let storm = async {
        let started = Instant::now();
        let mut random = fastrand::Rng::with_seed(seed);
        let mut round = Fault::ALL;
        while struck.is_empty() || started.elapsed() < soak {
            random.shuffle(&mut round);
            for fault in round {
                tokio::time::sleep(MILLI * random.u32(300..1500)).await;
                println!("{:6.1?} {fault:?}", started.elapsed());
                fault.strike(&scene, &mut random).await?;
                *struck.entry(fault).or_default() += 1;
                memory.push(scene.crew.memory().await);
            }
        }
        Ok(())
    };
    scene.under_load(seed, storm).await?;
    let found = scene.reckon().await?;

    let faults = struck.values().sum::<u64>();
    let deaths = scene.crew.endings.all().len();
    println!("{faults} faults, {deaths} ended processes, and {:#?}", scene.crew.complaints());
    assert!(found.unknown_mails <= faults * app::SEND_CONCURRENCY as u64);
    let dead = scene.bus.operator().list(&Deliveries::all().dead()).limit(1000).await?.items;
    assert!(
        dead.iter().all(|it| it.subscriber == "fragile" && it.failure().unwrap().code == "crash")
    );
    assert_eq!(dead.len() as u64, struck[&Fault::Poison]);

    // The first third is for warming up.
    let peaks =
        Vec::from_iter(memory.chunks(memory.len() / 3).map(|part| part.iter().max().unwrap()));
    println!("the first worker's peak memory in each third, in KiB: {peaks:?}");
    assert!(*peaks[2] <= peaks[1] + peaks[1] / 5);
    Ok(())
}

#[tokio::test]
async fn every_promise_holds_when_the_faults_meet_a_backlog() -> Test {
    if let Some(role) = child_role() {
        return app::serve(&role).await;
    }
    let _turn = TURN.lock().await;
    let mut scene = Scene::on(Cluster::replica_set(1).await, 2 * SECOND).await?;
    scene.holds_back = false;
    let storm = async {
        let mut random = fastrand::Rng::with_seed(seed());
        let ops = scene.bus.operator();
        ops.pause("project").await?;
        eventually(true, async || ops.stats("project").await.unwrap().pending > 3 * BACKLOG).await;
        ops.resume("project").await?;
        for fault in [Fault::Kill, Fault::Freeze, Fault::Terminate, Fault::Kill] {
            tokio::time::sleep(MILLI * random.u32(100..500)).await;
            fault.strike(&scene, &mut random).await?;
        }
        Ok(())
    };
    scene.under_load(seed(), storm).await?;
    assert!(scene.reckon().await?.unknown_mails <= 4 * app::SEND_CONCURRENCY as u64);
    Ok(())
}

#[tokio::test]
async fn with_no_fault_nothing_runs_twice_even_across_restarts() -> Test {
    if let Some(role) = child_role() {
        return app::serve(&role).await;
    }
    let _turn = TURN.lock().await;
    let scene = Scene::on(Cluster::replica_set(1).await, 30 * SECOND).await?;
    let restarts = async {
        let mut random = fastrand::Rng::with_seed(seed());
        for _ in 0..3 {
            tokio::time::sleep(SECOND).await;
            Fault::Terminate.strike(&scene, &mut random).await?;
        }
        Ok(())
    };
    scene.under_load(seed(), restarts).await?;
    let found = scene.reckon().await?;
    assert_eq!((found.repeated, found.unknown_mails), (0, 0));
    Ok(())
}
