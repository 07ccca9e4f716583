//! How long an event waits for its handler, and what a worker costs that waits for events.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Result;
use relaybus::testing::MongoServer;
use relaybus::{Draft, RelayBus};
use tokio::task::JoinSet;
use tokio::time::{interval, sleep};

use crate::crew::{Crew, PATIENCE};
use crate::handlers::Kind;
use crate::link::{Link, ROUND_TRIP};
use crate::sample::{Sample, percentile, percentile_ms};
use crate::server;
use crate::stage::Stage;
use crate::tick::{Tick, now};

/// Time for a new worker to come to rest.
const WARM_UP: Duration = Duration::from_secs(1);

/// Returns the time just before the commit was sent.
async fn publish(bus: RelayBus, tick: Tick) -> relaybus::Result<u64> {
    bus.transaction(async move |tx| tx.publish(tick).await.map(|_| now())).await
}

/// Publishes `count` keyed events at an even pace, and returns the time of each one's commit.
async fn publish_every(pause: Duration, count: u32, bus: &RelayBus) -> Result<HashMap<u32, u64>> {
    sleep(WARM_UP).await;
    let mut ticks = interval(pause);
    let mut commits = JoinSet::new();
    for n in 0..count {
        ticks.tick().await;
        let published = publish(bus.clone(), Tick::new(n, Some(1000)));
        commits.spawn(async move { Ok((n, published.await?)) });
    }
    ticks.tick().await;
    commits.join_all().await.into_iter().collect()
}

/// The median milliseconds from a commit until the handler starts, at 200 events a second.
pub async fn latency() -> Result<Sample> {
    const EVENTS: u32 = 2000;
    let stage = Stage::new().await?;
    let crew = stage.start(Kind::Plain, 1).await?;
    let commits = publish_every(Duration::from_millis(5), EVENTS, &stage.bus).await?;
    let outcome = crew.drain(EVENTS, PATIENCE).await?.checked(Some(1000))?;
    let waits = outcome.calls.iter().map(|(time, n)| time.saturating_sub(commits[n]));
    let waits = Vec::from_iter(waits);
    Ok(outcome.sample(percentile_ms(&waits, 50)).note("p99_ms", percentile_ms(&waits, 99)))
}

/// The longest milliseconds from a commit until the handler starts, behind another tenant's backlog.
pub async fn quiet_tenant() -> Result<Sample> {
    const EVENTS: u32 = 20;
    const BACKLOG: u32 = 100_000;
    let stage = Stage::on(MongoServer::shared().await?, Kind::Fair).await?;
    stage.publish(BACKLOG, |n| Draft::from(Tick::new(EVENTS + n, None)).tenant("bulk")).await?;
    let crew = stage.start(Kind::Fair, 1).await?;
    let commits = publish_every(Duration::from_millis(100), EVENTS, &stage.bus);
    let (commits, outcome) = tokio::try_join!(commits, crew.drain(EVENTS + BACKLOG, PATIENCE))?;
    let waits =
        outcome.calls.iter().filter_map(|(time, n)| Some(time.saturating_sub(*commits.get(n)?)));
    let waits = Vec::from_iter(waits);
    Ok(outcome.sample(percentile_ms(&waits, 100)).note("p50_ms", percentile_ms(&waits, 50)))
}

/// The round trips in a row that a far worker makes between a lone event's commit and its handler.
/// Each figure is a median, which leaves out the polls that now and then fall beside an event.
pub async fn far_latency() -> Result<Sample> {
    const EVENTS: u32 = 25;
    const PAUSE: Duration = Duration::from_millis(370);
    let server = server::local().await?;
    let stage = Stage::on(server, Kind::Plain).await?;
    let link = Link::far(server)?;
    let crew = Crew::start(link.uri_for(&stage.db), Kind::Plain, 1).await?;
    let commits = publish_every(PAUSE, EVENTS, &stage.bus).await?;
    let outcome = crew.drain(EVENTS, PATIENCE).await?.checked(Some(1000))?;

    let log = link.commands();
    let sent = |from, to| log.iter().filter(move |(time, _)| (from..to).contains(time));
    let (mut waits, mut trips, mut commands) = (Vec::new(), Vec::new(), Vec::new());
    for (called, n) in &outcome.calls {
        let committed = commits[n];
        waits.push(called.saturating_sub(committed));
        // The change stream asks for its next batch beside the claim, and nothing waits for that.
        let awaited = sent(committed, *called).filter(|(_, name)| name != "getMore");
        trips.push(in_a_row(awaited.map(|(time, _)| *time), *called));
        commands.push(sent(committed, committed + PAUSE.as_micros() as u64).count() as u64);
    }
    Ok(outcome
        .sample(percentile(&trips, 50))
        .note("commands", percentile(&commands, 50))
        .note("least_commands", percentile(&commands, 0))
        .note("p50_ms", percentile_ms(&waits, 50)))
}

/// The longest chain of commands in which each can have been answered before the next, or the `end`.
fn in_a_row(times: impl Iterator<Item = u64>, end: u64) -> u64 {
    let mut answered = 0;
    let mut trips = 0;
    for time in times {
        if time >= answered {
            answered = time + ROUND_TRIP.as_micros() as u64;
            trips += u64::from(answered <= end);
        }
    }
    trips
}

/// The milliseconds that an event waits behind `depth` slow events of another key. The worker
/// either starts on that backlog, or is running while it is published.
pub async fn deep_key(depth: u32, is_running: bool) -> Result<Sample> {
    let stage = Stage::new().await?;
    let start = || stage.start(Kind::SlowFirstKey, 1);
    let running = if is_running { Some(start().await?) } else { None };
    stage.seed(Kind::SlowFirstKey, depth, Some(1)).await?;
    let committed = publish(stage.bus.clone(), Tick::new(1, Some(2))).await?;
    let mut crew = match running {
        Some(crew) => crew,
        None => start().await?,
    };
    let since = committed.max(crew.started);
    let progress = crew.reach(1, PATIENCE).await;
    let given_up = now();
    let outcome = crew.stop(progress).await?;
    let called = outcome.calls.first().map_or(given_up, |(time, _)| *time);
    Ok(outcome.sample(called.saturating_sub(since) as f64 / 1000.0))
}

/// Commands a second.
pub async fn idle() -> Result<Sample> {
    const SPAN: Duration = Duration::from_secs(10);
    let stage = Stage::new().await?;
    let crew = stage.start(Kind::Idle, 1).await?;
    sleep(SPAN / 4).await;
    let before = server::commands(&stage.db).await?;
    sleep(SPAN).await;
    let commands = server::commands(&stage.db).await? - before;
    Ok(crew.drain(0, PATIENCE).await?.checked(None)?.sample(commands / SPAN.as_secs_f64()))
}
