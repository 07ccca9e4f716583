//! What a transaction says when it runs out of time, or its commit is not confirmed.

use mongodb::options::{Acknowledgment, TransactionOptions, WriteConcern};

use super::proxy::{Link, Proxy};
use super::*;

fn problem_of<T: std::fmt::Debug>(result: Result<T>) -> String {
    match result {
        Err(Error::Deadline { problem, .. }) => problem,
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn a_deadline_names_what_the_time_went_on() -> Test {
    let stage = Stage::new().await;
    let briefly = async |bus: &RelayBus, pause| {
        let work = bus.transaction(async |tx| {
            tx.publish(note("a1")).await?;
            tokio::time::sleep(pause).await;
            Ok(())
        });
        problem_of(work.deadline(2 * SECOND).await)
    };
    assert!(briefly(&stage.bus, HOUR).await.contains("its work took that long"));

    let mut rival = stage.open_transaction().await?;
    eventually(true, async || {
        let _ = rival.abort_transaction().await;
        rival.start_transaction().await.unwrap();
        stage.bus.join(&mut rival).publish(note("a2")).await.is_ok()
    })
    .await;
    assert!(briefly(&stage.bus, MILLI).await.contains("spread its writes"));
    rival.abort_transaction().await?;

    let proxy = Proxy::to(stage.server.port().unwrap()).await;
    let db = connect(&format!("mongodb://127.0.0.1:{}/?directConnection=true", proxy.port)).await;
    let cut_off = RelayBus::mongo(&db).await?;
    proxy.set(Link::Down);
    assert!(briefly(&cut_off, MILLI).await.contains("up and reachable"));

    let short_life = doc! { "setParameter": 1, "transactionLifetimeLimitSeconds": 1 };
    stage.db.client().database("admin").run_command(short_life).await?;
    let outliving = stage.bus.transaction(async |tx| {
        loop {
            tx.publish(note("1")).await?;
            tokio::time::sleep(100 * MILLI).await;
        }
    });
    let problem = problem_of::<()>(outliving.deadline(4 * SECOND).await);
    assert!(problem.contains("transactionLifetimeLimitSeconds"), "{problem}");
    Ok(())
}

#[tokio::test]
async fn a_commit_is_not_repeated_under_another_write_concern() -> Test {
    let stage = Stage::new().await;
    let unknown = Acknowledgment::Custom("nowhere".into());
    for (concern, code) in
        [(WriteConcern::from(unknown), "code 79"), (WriteConcern::nodes(3), "code 100")]
    {
        let options = TransactionOptions::builder().write_concern(concern).build();
        let bus =
            RelayBus::new(MongoEventStore::new(&stage.db).transaction_options(options)).await?;
        let result = bus.transaction(async |tx| tx.publish(note("1")).await).await;
        let Err(Error::CommitUnknown { source, .. }) = result else { panic!("{result:?}") };
        assert!(source.to_string().contains(code), "{source}");
    }
    let fault =
        stage.fail(1, doc! { "failCommands": ["commitTransaction"], "errorCode": 50 }).await;
    let result = stage.victim.transaction(async |tx| tx.publish(note("2")).await).await;
    assert!(matches!(result, Err(Error::CommitUnknown { .. })), "{result:?}");
    fault.reached(1).await;
    Ok(())
}
