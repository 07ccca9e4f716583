//! The servers that the rows run on.

use anyhow::{Context, Result};
use mongodb::Database;
use mongodb::bson::{Bson, Document, doc};
use relaybus::testing::MongoServer;
use tokio::sync::OnceCell;

/// Gives a server that was started here MongoDB's own defaults, and describes the server.
pub async fn prepare(server: &MongoServer) -> Result<String> {
    let admin = server.client().await?.database("admin");
    if server.port().is_some() {
        let defaults =
            doc! { "setParameter": 1, "syncdelay": 60, "minSnapshotHistoryWindowInSeconds": 300 };
        admin.run_command(defaults).await?;
    }
    let build = admin.run_command(doc! { "buildInfo": 1 }).await?;
    let debug = if build.get_bool("debug").unwrap_or(false) { ", a debug build" } else { "" };
    Ok(format!("MongoDB {}{debug}", build.get_str("version")?))
}

/// A server that a link can lead to: the shared one, unless that is elsewhere.
pub async fn local() -> Result<&'static MongoServer> {
    static SECOND: OnceCell<MongoServer> = OnceCell::const_new();
    match MongoServer::shared().await? {
        shared if shared.port().is_some() => Ok(shared),
        _ => SECOND.get_or_try_init(start).await,
    }
}

/// A server for one run, which may overwhelm it.
pub async fn with_small_cache() -> Result<MongoServer> {
    let server = start().await?;
    let resize = doc! { "setParameter": 1, "wiredTigerEngineRuntimeConfig": "cache_size=512M" };
    server.client().await?.database("admin").run_command(resize).await?;
    Ok(server)
}

async fn start() -> Result<MongoServer> {
    let server = MongoServer::start().await?;
    prepare(&server).await?;
    Ok(server)
}

/// How many index keys the server's queries have examined.
pub async fn keys_examined(db: &Database) -> Result<f64> {
    let status = db.run_command(doc! { "serverStatus": 1 }).await?;
    let executor = status.get_document("metrics")?.get_document("queryExecutor")?;
    Ok(executor.get("scanned").and_then(Bson::as_i64).context("no count of keys")? as f64)
}

/// How many bytes the server has sent to its clients.
pub async fn bytes_sent(db: &Database) -> Result<f64> {
    let status = db.run_command(doc! { "serverStatus": 1 }).await?;
    Ok(status.get_document("network")?.get_i64("bytesOut")? as f64)
}

/// The processor time that the server has used, where it tells.
pub async fn cpu_seconds(db: &Database) -> Result<f64> {
    let status = db.run_command(doc! { "serverStatus": 1 }).await?;
    let info = status.get_document("extra_info")?;
    let micros = ["user_time_us", "system_time_us"]
        .map(|name| info.get_i64(name).map_or(f64::NAN, |it| it as f64));
    Ok(micros.iter().sum::<f64>() / 1e6)
}

/// How many commands the server has run, but for those that only monitor it.
pub async fn commands(db: &Database) -> Result<f64> {
    let status = db.run_command(doc! { "serverStatus": 1 }).await?;
    let is_work = |name: &str| !["hello", "isMaster", "serverStatus"].contains(&name);
    let total =
        |counts: &Bson| counts.as_document().and_then(|it: &Document| it.get_i64("total").ok());
    let all = status.get_document("metrics")?.get_document("commands")?;
    Ok(all.iter().filter(|(name, _)| is_work(name)).filter_map(|(_, it)| total(it)).sum::<i64>()
        as f64)
}
