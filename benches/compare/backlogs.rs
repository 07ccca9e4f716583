//! How fast a backlog drains, when it is even and when it is not.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use relaybus::Draft;
use relaybus::testing::MongoServer;

use crate::crew::{Crew, PATIENCE};
use crate::handlers::{Kind, SLOW_CONCURRENCY, SLOW_HANDLER};
use crate::link::Link;
use crate::sample::{Sample, percentile_ms};
use crate::server;
use crate::stage::{BATCH, Stage};
use crate::tick::Tick;

/// An even backlog gets the time that this many items a second would take.
const LEAST_RATE: u32 = 4000;

pub async fn even(
    stage: &Stage,
    kind: Kind,
    count: u32,
    keys: Option<u32>,
    processes: usize,
) -> Result<Sample> {
    stage.seed(kind, count, keys).await?;
    drain(stage, kind, count, keys, processes).await
}

/// Each key belongs to one tenant, so there are at least as many keys.
pub async fn fair(count: u32, tenants: u32) -> Result<Sample> {
    let keys = Some(tenants.max(1000));
    let stage = Stage::on(MongoServer::shared().await?, Kind::Fair).await?;
    stage
        .publish(count, |n| Draft::from(Tick::new(n, keys)).tenant(format!("t{}", n % tenants)))
        .await?;
    drain(&stage, Kind::Fair, count, keys, 1).await
}

async fn drain(
    stage: &Stage,
    kind: Kind,
    count: u32,
    keys: Option<u32>,
    processes: usize,
) -> Result<Sample> {
    let patience = PATIENCE.max(Duration::from_secs((count / LEAST_RATE).into()));
    let before = server::commands(&stage.db).await?;
    let outcome =
        stage.start(kind, processes).await?.drain(count, patience).await?.checked(keys)?;
    let commands = server::commands(&stage.db).await? - before;
    Ok(outcome.sample(outcome.rate()).note("commands_per_item", outcome.per_item(commands)))
}

/// The same number of deliveries, however many subscribers share them.
pub async fn many_subscribers(subscribers: u32, is_keyed: bool) -> Result<Sample> {
    const DELIVERIES: u32 = 200_000;
    let events = DELIVERIES / subscribers;
    let kind = Kind::Many { subscribers, events };
    let server = server::with_small_cache().await?;
    let stage = Stage::on(&server, kind).await?;
    stage
        .publish_by(BATCH / subscribers as usize, events, |n| {
            Tick::new(n, is_keyed.then_some(events)).into()
        })
        .await?;
    let outcome = stage.start(kind, 1).await?.drain(DELIVERIES, PATIENCE).await?;
    Ok(outcome
        .sample(outcome.rate())
        .note("calls_per_item", outcome.calls_per_item())
        .note("query_p50_ms", percentile_ms(&outcome.queries, 50))
        .note("query_p99_ms", percentile_ms(&outcome.queries, 99)))
}

/// The share of the link that went to handled payloads. The backlog outlasts the row.
pub async fn thin_link() -> Result<Sample> {
    const EVENTS: u32 = 200;
    const PAYLOAD_BYTES: usize = 250_000;
    const BYTES_PER_SECOND: f64 = 550_000.0;
    const SPAN: Duration = Duration::from_secs(40);
    let server = server::local().await?;
    let stage = Stage::on(server, Kind::Plain).await?;
    let large = |n| Tick { padding: "x".repeat(PAYLOAD_BYTES), ..Tick::new(n, None) }.into();
    stage.publish_by(20, EVENTS, large).await?;
    let link = Link::thin(server, BYTES_PER_SECOND)?;
    let crew = Crew::start(link.uri_for(&stage.db), Kind::Plain, 1).await?;
    let outcome = crew.drain(EVENTS, SPAN).await?;
    let share = outcome.rate() * PAYLOAD_BYTES as f64 / BYTES_PER_SECOND;
    Ok(outcome.sample(share).note("handled", outcome.progress.handled.into()))
}

/// The share of the rate that slots would reach which are never idle.
pub async fn slow_keys(is_key_by_key: bool) -> Result<Sample> {
    const KEYS: u32 = SLOW_CONCURRENCY as u32;
    const DEPTH: u32 = 50;
    let server = server::local().await?;
    let stage = Stage::on(server, Kind::Slow).await?;
    let item = |place| if is_key_by_key { place % DEPTH * KEYS + place / DEPTH } else { place };
    stage.publish(KEYS * DEPTH, |place| Tick::new(item(place), Some(KEYS)).into()).await?;
    let link = Link::far(server)?;
    let crew = Crew::start(link.uri_for(&stage.db), Kind::Slow, 1).await?;
    let before = link.commands().len();
    let outcome = crew.drain(KEYS * DEPTH, PATIENCE).await?.checked(Some(KEYS))?;
    let commands = (link.commands().len() - before) as f64;
    let ideal = SLOW_CONCURRENCY as f64 / SLOW_HANDLER.as_secs_f64();
    Ok(outcome.sample(outcome.rate() / ideal).note("commands_per_item", outcome.per_item(commands)))
}

/// Index keys examined for each mail. Every tenant has a mail for tomorrow, and the mail that is
/// due belongs to the first `busy_tenants`.
pub async fn many_tenants(busy_tenants: u32) -> Result<Sample> {
    const TENANTS: u32 = 5000;
    const MAILS: u32 = 5000;
    let stage = Stage::new().await?;
    let tomorrow = SystemTime::now() + Duration::from_secs(24 * 3600);
    stage.send(TENANTS, |n, mail| mail.tenant(format!("t{n}")).scheduled_at(tomorrow)).await?;
    stage.send(MAILS, |n, mail| mail.tenant(format!("t{}", n % busy_tenants))).await?;
    let before = server::keys_examined(&stage.db).await?;
    let outcome = stage.start(Kind::Mail, 1).await?.drain(MAILS, PATIENCE).await?.checked(None)?;
    let keys = server::keys_examined(&stage.db).await? - before;
    Ok(outcome.sample(outcome.per_item(keys)).note("per_second", outcome.rate()))
}

/// Mails a second from a Valkey that syncs each write to its disk, as MongoDB does a checkpoint.
#[cfg(feature = "bullmq")]
pub async fn mail_bullmq(count: u32) -> Result<Sample> {
    let settings = [("appendonly", "yes"), ("appendfsync", "always")];
    let valkey = relaybus::testing::Valkey::start_with(&settings).await?;
    let url = valkey.url();
    let outbox = relaybus::mail::Outbox::bullmq(&url).sender("bench@example.com").await?;
    crate::stage::send(&outbox, count, |_, mail| mail).await?;
    let kind = Kind::BullMq(url.rsplit(':').next().unwrap_or_default().parse()?);
    let stage = Stage::new().await?;
    let outcome = stage.start(kind, 1).await?.drain(count, PATIENCE).await?.checked(None)?;
    Ok(outcome.sample(outcome.rate()))
}
