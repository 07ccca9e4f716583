//! The server that both sides run on.

use anyhow::Result;
use mongodb::Database;
use mongodb::bson::{Bson, Document, doc};
use relaybus::testing::MongoServer;

/// Gives a server that was started here MongoDB's own defaults, and describes the server.
pub async fn prepare() -> Result<String> {
    let server = MongoServer::shared().await?;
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
