//! The record queue's cost, and its life on a standalone server.

use super::*;
use crate::records::{pending, queue};

#[tokio::test]
async fn a_claim_examines_the_same_at_a_backlog_of_500_and_of_20_000() -> Test {
    let stage = Stage::new().await;
    let mut costs = Vec::new();
    let notes = stage.db.collection::<Document>("notes");
    for backlog in [500, 20_000] {
        notes.drop().await?;
        // Made on the server, which is many times quicker than sending them.
        let records = doc! { "_id": "$n", "label": "x", "status": "pending", "region": "eu" };
        let pipeline = [
            doc! { "$documents": [{ "n": { "$range": [0, backlog] } }] },
            doc! { "$unwind": "$n" },
            doc! { "$project": records },
            doc! { "$out": "notes" },
        ];
        stage.db.aggregate(pipeline).await?;
        let log = Log::default();
        let stuck =
            queue(&stage.victims_db.collection("notes")).worker(log.clone(), |log: Log, _, _| {
                log.push("began");
                std::future::pending()
            });
        let worker = stuck
            .filter(doc! { "region": "eu" })
            .concurrency(50)
            .poll_interval(HOUR)
            .lease(HOUR)
            .without_change_stream();
        worker.create_indexes().await?;
        let one_claim = async {
            let running = Running::start(worker);
            log.reaches(50).await;
            running.crash().await;
            Ok(())
        };
        costs.push(cost::profile(&stage, one_claim).await?.0);
    }
    println!("examined: {costs:?}");
    assert!(costs[0].abs_diff(costs[1]) <= 2 && (150..250).contains(&costs[1]), "{costs:?}");
    Ok(())
}

#[tokio::test]
async fn a_standalone_server_is_enough() -> Test {
    let server = MongoServer::start_standalone().await?;
    let log = Log::default();
    let notes = connect(server.uri()).await.collection("notes");
    let flaky = queue(&notes).worker(log.clone(), async |log: Log, note, cx| {
        log.push(note.label);
        if cx.heartbeat().await? && cx.attempt() == 2 { Ok(()) } else { Err("no".into()) }
    });
    let (worker, errors) = watched(flaky.retry(Retry::fixed(MILLI)).into());
    let running = Running::start(worker);
    notes.insert_many(["a", "b"].map(pending)).await?;
    log.reaches(4).await;
    assert_eq!((running.stop().await.completed, errors.all()), (2, vec![]));
    Ok(())
}
