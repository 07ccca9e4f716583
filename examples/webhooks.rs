//! Webhooks for many tenants, from two processes. One tenant imports in bulk, and one's endpoint hangs.
//!
//! `MONGODB_URI` names the server, or else a throwaway one is started.

use std::collections::HashMap;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use axum::extract::State;
use axum::routing::post;
use axum::{Json, Router};
use relaybus::testing::{MongoServer, TestDatabase};
use relaybus::{
    CancellationToken, Context, Event, HandlerError, HandlerResult, RelayBus, Subscriber,
};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::process::Command;
use tokio::time::sleep;

const SECOND: Duration = Duration::from_secs(1);
const RATE: u32 = 100;
const TENANT_RATE: u32 = 40;

#[derive(Clone, Serialize, Deserialize)]
struct Changed {
    account: String,
    contact: u32,
}

impl Event for Changed {
    const NAME: &str = "contact.changed";

    fn key(&self) -> Option<String> {
        Some(format!("{}/{}", self.account, self.contact))
    }

    fn tenant(&self) -> Option<String> {
        Some(self.account.clone())
    }
}

/// What an endpoint gets.
#[derive(Serialize, Deserialize)]
struct Call {
    event: Changed,
    sequence: Option<u64>,
    published_at: SystemTime,
    started_at: SystemTime,
    process: u32,
}

type Endpoint = (reqwest::Client, String);

async fn deliver((client, url): Endpoint, event: Changed, cx: Context) -> HandlerResult {
    let call = Call {
        event,
        sequence: cx.sequence(),
        published_at: cx.published_at(),
        started_at: SystemTime::now(),
        process: std::process::id(),
    };
    let request = client.post(url).header("content-type", "application/json");
    let response = request.body(serde_json::to_vec(&call)?).send().await?;
    if response.status() == 429 {
        return Err(HandlerError::pause_tenant(30 * SECOND));
    }
    Ok(response.error_for_status().map(drop)?)
}

fn webhooks(url: &str) -> Result<Subscriber<Endpoint>> {
    let client = reqwest::Client::builder().no_proxy().build()?;
    let subscriber = Subscriber::new("webhooks", (client, url.into())).on(deliver);
    Ok(subscriber.fair().rate_limit(RATE, SECOND).tenant_rate_limit(TENANT_RATE, SECOND))
}

/// A worker process. It runs until its input ends.
async fn work(uri: &str, url: &str) -> Result<()> {
    let client = mongodb::Client::with_uri_str(uri).await?;
    let bus = RelayBus::mongo(&client.default_database().expect("the URI names one")).await?;
    let worker = bus.worker().subscribe(webhooks(url)?).register().await?;
    worker.run_until(tokio::io::stdin().read_u8()).await?;
    Ok(())
}

/// All the tenants' endpoints.
#[derive(Clone, Default)]
struct Endpoints {
    calls: Arc<Mutex<Vec<Call>>>,
    recovered: CancellationToken,
}

impl Endpoints {
    async fn receive(State(all): State<Self>, Json(call): Json<Call>) {
        let hangs = call.event.account == "hanging";
        all.calls.lock().unwrap().push(call);
        if hangs {
            all.recovered.cancelled().await;
        }
    }

    async fn have_had(&self, account: &str, count: usize) -> Result<()> {
        let so_far = || {
            self.calls
                .lock()
                .unwrap()
                .iter()
                .filter(|it| it.event.account.starts_with(account))
                .count()
        };
        let waiting = async {
            while so_far() < count {
                sleep(SECOND / 50).await;
            }
        };
        Ok(tokio::time::timeout(60 * SECOND, waiting).await?)
    }
}

async fn publish(bus: &RelayBus, account: &str, contacts: impl Iterator<Item = u32>) -> Result<()> {
    let events =
        Vec::from_iter(contacts.map(|contact| Changed { account: account.into(), contact }));
    Ok(bus.transaction(async |tx| tx.publish_all(events).await.map(drop)).await?)
}

#[tokio::main]
async fn main() -> Result<()> {
    if let (Ok(uri), Ok(url)) = (std::env::var("WORKER_DATABASE"), std::env::var("WORKER_ENDPOINT"))
    {
        return work(&uri, &url).await;
    }
    let endpoints = Endpoints::default();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/", listener.local_addr()?);
    let router = Router::new().route("/", post(Endpoints::receive)).with_state(endpoints.clone());
    tokio::spawn(axum::serve(listener, router).into_future());

    let db = TestDatabase::new().await?;
    let bus = RelayBus::mongo(&db).await?;
    drop(bus.worker().subscribe(webhooks(&url)?).register().await?);
    let mut worker = Command::new(std::env::current_exe()?);
    worker.env("WORKER_DATABASE", MongoServer::shared().await?.uri_for(db.name()));
    worker.env("WORKER_ENDPOINT", &url).stdin(Stdio::piped()).kill_on_drop(true);
    let workers = [worker.spawn()?, worker.spawn()?];

    publish(&bus, "hanging", 0..50).await?;
    publish(&bus, "importer", (0..300).map(|n| n % 60)).await?;
    endpoints.have_had("hanging", 24).await?;
    for n in 0..60 {
        publish(&bus, &format!("quiet{}", n % 30), 0..1).await?;
        sleep(SECOND / 20).await;
    }
    endpoints.have_had("quiet", 60).await?;
    endpoints.recovered.cancel();
    endpoints.have_had("", 410).await?;
    for mut worker in workers {
        ensure!(worker.wait().await?.success(), "a worker failed");
    }
    check(&endpoints.calls.lock().unwrap())
}

fn check(calls: &[Call]) -> Result<()> {
    let mut latest = HashMap::new();
    for call in calls {
        let before = latest.insert(call.event.key(), call.sequence).flatten();
        ensure!(call.sequence == Some(before.unwrap_or(0) + 1), "a call came out of order");
    }
    let of = |account: &'static str| {
        calls.iter().filter(move |it| it.event.account.starts_with(account))
    };
    // A busy machine may take a moment from a start to the handler's first line.
    let busiest = |account| {
        let second_from = |from: SystemTime| from..from + SECOND * 19 / 20;
        let count = |from: &Call| {
            of(account).filter(|it| second_from(from.started_at).contains(&it.started_at)).count()
        };
        of(account).map(count).max().unwrap_or(0) as u32
    };
    let delay = |it: &Call| it.started_at.duration_since(it.published_at).unwrap_or_default();
    let mut delays = Vec::from_iter(of("quiet").map(delay));
    delays.sort();
    let (median, longest) = (delays[delays.len() / 2], delays[delays.len() - 1]);
    let by_first = calls.iter().filter(|it| it.process == calls[0].process).count();

    println!("{} calls in order, {by_first} of them from one of the two processes", calls.len());
    println!(
        "the busiest second: {} calls, and {} of the import",
        busiest(""),
        busiest("importer")
    );
    println!("quiet tenants waited {median:.0?} at the median, and at most {longest:.0?}");
    ensure!(busiest("") <= RATE && busiest("importer") <= TENANT_RATE, "a limit was broken");
    ensure!(median < SECOND / 2, "the quiet tenants were held up");
    Ok(())
}
