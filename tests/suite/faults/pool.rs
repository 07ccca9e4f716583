//! The driver's default pool of ten connections, which the crate shares with handlers and publishers.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures::future::try_join_all;
use mongodb::event::{EventHandler, cmap::CmapEvent};
use mongodb::options::ClientOptions;
use tokio::sync::Barrier;

use super::proxy::Proxy;
use super::*;
use crate::records::{pending, queue};

const POOL: usize = 10;

/// A database, and the number of its client's connections that are in use.
async fn counted(uri: &str) -> anyhow::Result<(Database, Arc<AtomicUsize>)> {
    let in_use = Arc::<AtomicUsize>::default();
    let count = in_use.clone();
    let mut options = ClientOptions::parse(uri).await?;
    options.cmap_event_handler = Some(EventHandler::callback(move |event| match event {
        CmapEvent::ConnectionCheckedOut(_) => drop(count.fetch_add(1, Ordering::AcqRel)),
        CmapEvent::ConnectionCheckedIn(_) => drop(count.fetch_sub(1, Ordering::AcqRel)),
        _ => {}
    }));
    Ok((Client::with_options(options)?.database("stage"), in_use))
}

#[tokio::test]
async fn long_queries_of_handlers_leave_the_worker_a_connection() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let state = (stage.victims_db.collection::<Document>("reports"), log.clone());
    let reporting = Subscriber::new("s", state).on(
        async |(reports, log): (Collection<Document>, Log), e: Note, _| {
            log.push(e.label);
            Ok(reports.estimated_document_count().await.map(drop)?)
        },
    );
    let worker = stage.victim.worker().subscribe(reporting).lease(3 * SECOND).register().await?;
    let fault = stage.fail(12, block("count", 4000)).await;
    publish(&stage.bus, series("", 12)).await?;
    let running = Running::start(worker);
    fault.reached(12).await;
    eventually(vec![(DeliveryState::Completed, 1); 12], async || states(&stage.bus).await).await;
    running.stop().await;
    assert_eq!(log.all().len(), 12, "a lease ran out");
    Ok(())
}

#[tokio::test]
async fn a_bus_and_a_record_worker_on_one_client_leave_it_a_connection() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    async fn report<C>(
        (reports, log): (Collection<Document>, Log),
        e: Note,
        _: C,
    ) -> HandlerResult {
        log.push(e.label);
        Ok(reports.estimated_document_count().await.map(drop)?)
    }
    let state = (stage.victims_db.collection::<Document>("reports"), log.clone());
    let reporting = Subscriber::new("s", state.clone()).on(report);
    let on_bus = stage.victim.worker().subscribe(reporting).lease(3 * SECOND).register().await?;
    let notes = stage.db.collection::<Document>("notes");
    notes.insert_many(series("r", 6).iter().map(|label| pending(label))).await?;
    let on_records = queue(&stage.victims_db.collection("notes")).worker(state, report);
    let fault = stage.fail(12, block("count", 4000)).await;
    publish(&stage.bus, series("", 6)).await?;
    let running = Running::start(on_bus.and(on_records.concurrency(6).lease(3 * SECOND)));
    fault.reached(12).await;
    eventually(vec![(DeliveryState::Completed, 1); 6], async || states(&stage.bus).await).await;
    eventually(6, async || notes.count_documents(doc! { "status": "done" }).await.unwrap()).await;
    running.stop().await;
    assert_eq!(log.all().len(), 12, "a lease ran out");
    Ok(())
}

#[tokio::test]
async fn handlers_that_begin_their_long_queries_late_get_through_at_the_second_try() -> Test {
    let stage = Stage::new().await;
    let log = Log::default();
    let state = (stage.victims_db.collection::<Document>("reports"), log.clone());
    let reporting = Subscriber::new("s", state).on(
        async |(reports, log): (Collection<Document>, Log), e: Note, _| {
            log.push(e.label);
            // Until all have been let in, since the pool looks free.
            log.reaches(12).await;
            tokio::time::sleep(300 * MILLI).await;
            Ok(reports.estimated_document_count().await.map(drop)?)
        },
    );
    let worker = stage.victim.worker().subscribe(reporting).lease(2 * SECOND).register().await?;
    let _fault = stage.fail(1000, block("count", 2500)).await;
    publish(&stage.bus, series("", 12)).await?;
    let running = Running::start(worker);
    let completed = async || stage.bus.operator().stats("s").await.unwrap().completed;
    eventually(12, completed).await;
    running.stop().await;
    assert!((13..=24).contains(&log.all().len()), "{:?}", log.all());
    Ok(())
}

#[tokio::test]
async fn handlers_that_need_no_connection_all_run_at_once() -> Test {
    let db = test_database().await?;
    let bus = RelayBus::mongo(&db).await?;
    let meeting = Subscriber::new("s", Arc::new(Barrier::new(40))).concurrency(40);
    let meeting = meeting.on(async |all: Arc<Barrier>, _: Note, _| {
        all.wait().await;
        Ok(())
    });
    let running = Running::start(bus.worker().subscribe(meeting).register().await?);
    publish(&bus, series("", 40)).await?;
    eventually(vec![(DeliveryState::Completed, 1); 40], async || states(&bus).await).await;
    running.stop().await;
    Ok(())
}

#[tokio::test]
async fn the_change_streams_of_many_workers_leave_the_pool_free() -> Test {
    let server = MongoServer::start_in_memory().await?;
    let log = Log::default();
    let (db, in_use) = counted(server.uri()).await?;
    let start = async |id: String| {
        let worker = RelayBus::mongo(&db).await?.worker().subscribe(recorder(&id, &log));
        anyhow::Ok(Running::start(worker.poll_interval(HOUR).register().await?))
    };
    let _running = try_join_all(series("s", POOL).into_iter().map(start)).await?;
    // From another process, so that only the streams can wake the workers.
    let publisher = RelayBus::mongo(&connect(server.uri()).await).await?;
    for round in 1..=2 {
        publish(&publisher, [format!("a{round}")]).await?;
        log.reaches(round * POOL).await;
    }
    let mut samples = Vec::new();
    for _ in 0..41 {
        samples.push(in_use.load(Ordering::Acquire));
        tokio::time::sleep(20 * MILLI).await;
    }
    samples.sort();
    assert!(samples[20] < POOL - 1, "{samples:?}");
    Ok(())
}

#[tokio::test]
async fn behind_a_load_balancer_nothing_keeps_a_connection_and_waits_for_another() -> Test {
    let server = MongoServer::start_in_memory().await?;
    let log = Log::default();
    let proxy = Proxy::balancing(server.port().unwrap()).await;
    let (db, in_use) =
        counted(&format!("mongodb://127.0.0.1:{}/?loadBalanced=true", proxy.port)).await?;
    let bus = RelayBus::mongo(&db).await?;
    let orders = db.collection::<Document>("orders");
    db.create_collection("orders").await?;

    // Each worker leaves a session behind that has committed, and that a lease may name.
    let registering = series("s", POOL + 2)
        .into_iter()
        .map(|id| bus.worker().subscribe(recorder(&id, &log)).register());
    let workers = try_join_all(registering).await?;
    publish(&bus, series("a", 20)).await?;
    for worker in workers {
        assert_eq!(worker.drain().await?.completed, 20);
    }
    eventually(0, async || in_use.load(Ordering::Acquire)).await;

    // Every connection is in a transaction when the copy of the subscriptions runs out.
    let all_in = Barrier::new(POOL);
    let write = async |session: &mut ClientSession, label: &str| {
        log.push(label);
        orders.insert_one(doc! {}).session(session).await?;
        if log.count(label) == 1 {
            all_in.wait().await;
            assert_eq!(in_use.load(Ordering::Acquire), POOL);
            tokio::time::sleep(600 * MILLI).await;
        }
        Ok::<_, Error>(())
    };
    let place = async |label: String| {
        let work = bus.transaction(async |tx| {
            write(tx.session(), &label).await?;
            tx.publish(memo(&label)).unkeyed().await
        });
        work.deadline(10 * SECOND).await
    };
    try_join_all(series("own", POOL).into_iter().map(place)).await?;
    let join = async |label: String| {
        let mut session = db.client().start_session().await?;
        loop {
            session.start_transaction().await?;
            write(&mut session, &label).await?;
            match bus.join(&mut session).publish(memo(&label)).unkeyed().await {
                Err(Error::PoolExhausted) => session.abort_transaction().await?,
                published => return anyhow::Ok((published?, session.commit_transaction().await?)),
            }
        }
    };
    try_join_all(series("joined", POOL).into_iter().map(join)).await?;
    assert_eq!(orders.count_documents(doc! {}).await?, 2 * POOL as u64);
    Ok(())
}
