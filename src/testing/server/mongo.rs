//! A throwaway MongoDB.

use std::env;
use std::net::Ipv4Addr;

use futures::FutureExt;
use mongodb::Client;
use mongodb::bson::doc;
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::launch;
use super::recipe::{PROBE_INTERVAL, Recipe, RunningServer, START_WAIT, ServerLocation, failed};
use crate::Result;

const DEFAULT_VERSION: &str = "8.0";
/// Without it, the allocator of MongoDB 8.0 crashes on Linux 6.19 to 7.0.13 (SERVER-121912).
pub(super) const ENVIRONMENT: [(&str, &str); 1] = [("GLIBC_TUNABLES", "glibc.pthread.rseq=1")];
/// Without it, a server fills 200 MB with empty journal files as it starts.
const SMALL_JOURNAL: &str = "--wiredTigerEngineConfigString=log=(file_max=8MB,prealloc=false)";

/// Where a server keeps its files.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Data {
    OnDisk,
    InMemory,
}

/// A MongoDB for tests and examples.
///
/// One that is started here comes from the first of these that works: a `mongod` on the `PATH`,
/// Docker, or conda-forge through `micromamba`. For the last two, `RELAYBUS_MONGODB_VERSION` picks
/// the version. It listens on loopback, accepts fail points, and ends when it is dropped or this
/// process ends.
pub struct MongoServer {
    uri: String,
    server: Option<RunningServer>,
}

impl MongoServer {
    /// The server in `MONGODB_URI` if that is set, or else one that this process starts once.
    pub async fn shared() -> Result<&'static Self> {
        static SHARED: OnceCell<MongoServer> = OnceCell::const_new();
        SHARED
            .get_or_try_init(async || match env::var("MONGODB_URI") {
                Ok(uri) if !uri.is_empty() => Ok(Self { uri, server: None }),
                _ => {
                    Self::launch(true, Data::OnDisk, "\n  - set MONGODB_URI to a replica set").await
                }
            })
            .await
    }

    /// Starts a replica set of one member, for a test that disturbs its server.
    pub async fn start() -> Result<Self> {
        Self::launch(true, Data::OnDisk, "").await
    }

    /// Like [`start`](Self::start), but keeps the server's files in memory if there is room. The
    /// server takes a checkpoint only once a minute, so it suits only a few databases in total.
    pub async fn start_in_memory() -> Result<Self> {
        Self::launch(true, Data::InMemory, "").await
    }

    /// Starts a standalone server, for a test of what a program does without transactions. It keeps
    /// its files as one from [`start_in_memory`](Self::start_in_memory) does.
    pub async fn start_standalone() -> Result<Self> {
        Self::launch(false, Data::InMemory, "").await
    }

    /// The connection string.
    pub fn uri(&self) -> &str {
        &self.uri
    }

    /// The connection string with `database` in it, for a child process.
    pub fn uri_for(&self, database: &str) -> String {
        let (address, options) = self.uri.split_once('?').unwrap_or((&self.uri, ""));
        let (scheme, rest) = address.split_once("://").unwrap_or(("mongodb", address));
        let (hosts, old) = rest.split_once('/').unwrap_or((rest, ""));
        let mut options =
            Vec::from_iter(options.split('&').filter(|o| !o.is_empty()).map(String::from));
        // The database in the original URI is also where the user is defined, so it must become the
        // `authSource`.
        if hosts.contains('@') && !old.is_empty() && !self.uri.contains("authSource=") {
            options.push(format!("authSource={old}"));
        }
        format!("{scheme}://{hosts}/{database}?{}", options.join("&")).trim_end_matches('?').into()
    }

    /// The loopback port of a server that was started here.
    pub fn port(&self) -> Option<u16> {
        self.server.as_ref()?.ports.first().copied()
    }

    /// A new client. Each belongs to the runtime that made it, so tests must not share one.
    pub async fn client(&self) -> Result<Client> {
        Ok(Client::with_uri_str(&self.uri).await?)
    }

    async fn launch(is_replica_set: bool, data: Data, first_way: &'static str) -> Result<Self> {
        let arguments = |location: &ServerLocation| {
            let mut arguments = arguments("mongod", location, 0, data);
            if is_replica_set {
                arguments.push("--replSet=rs0".into());
            }
            arguments
        };
        let recipe =
            Recipe { first_way, in_memory: data == Data::InMemory, ..recipe(1, &arguments) };
        let server = launch::start(&recipe).await?;
        let address = format!("127.0.0.1:{}", server.ports[0]);
        let uri = format!("mongodb://{address}/?directConnection=true");
        let server = Self { uri, server: Some(server) };
        let admin = server.client().await?.database("admin");
        if is_replica_set {
            let set = doc! { "_id": "rs0", "members": [{ "_id": 0, "host": address }] };
            admin.run_command(doc! { "replSetInitiate": set }).await?;
        }
        let deadline = Instant::now() + START_WAIT;
        while !admin
            .run_command(doc! { "hello": 1 })
            .await?
            .get_bool("isWritablePrimary")
            .unwrap_or(false)
        {
            if Instant::now() > deadline {
                return Err(failed(format!(
                    "`mongod` did not become primary within {START_WAIT:?}"
                )));
            }
            tokio::time::sleep(PROBE_INTERVAL).await;
        }
        Ok(server)
    }
}

pub(super) fn recipe(
    ports: usize,
    arguments: &(dyn Fn(&ServerLocation) -> Vec<String> + Sync),
) -> Recipe<'_> {
    let version = env::var("RELAYBUS_MONGODB_VERSION").unwrap_or_else(|_| DEFAULT_VERSION.into());
    Recipe {
        program: "mongod",
        conda_package: format!("mongodb={version}"),
        docker_image: ("mongo", version),
        ports,
        files: &[],
        in_memory: false,
        arguments,
        environment: &ENVIRONMENT,
        probe: |ports| says_hello(ports[0]).boxed(),
        first_way: "",
    }
}

async fn says_hello(port: u16) -> bool {
    // The driver would wait half a second after a refused connection.
    if TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.is_err() {
        return false;
    }
    let uri = format!("mongodb://127.0.0.1:{port}/?directConnection=true");
    let Ok(client) = Client::with_uri_str(uri).await else { return false };
    client.database("admin").run_command(doc! { "hello": 1 }).await.is_ok()
}

/// What every `mongod` or `mongos` for tests is started with.
pub(super) fn arguments(
    program: &str,
    location: &ServerLocation,
    history_seconds: u32,
    data: Data,
) -> Vec<String> {
    let mut arguments = vec![
        format!("--bind_ip={}", location.host),
        format!("--port={}", location.ports[0]),
        "--quiet".into(),
        "--setParameter=enableTestCommands=1".into(),
        "--setParameter=diagnosticDataCollectionEnabled=false".into(),
    ];
    if cfg!(unix) {
        arguments.push("--nounixsocket".into());
    }
    if program == "mongod" {
        arguments.extend([
            format!("--dbpath={}", location.directory.display()),
            "--wiredTigerCacheSizeGB=1".into(),
            // Or else dropped databases keep their files open, and the server aborts at its limit.
            format!("--setParameter=minSnapshotHistoryWindowInSeconds={history_seconds}"),
            // Or else all new tables share one page of WiredTiger's metadata, and once that is
            // too large, a checkpoint takes minutes.
            "--directoryperdb".into(),
        ]);
        arguments.push(match data {
            // Only a checkpoint frees the files of a dropped database.
            Data::OnDisk => "--syncdelay=1".into(),
            Data::InMemory => SMALL_JOURNAL.into(),
        });
    }
    arguments
}

opaque_debug!(MongoServer);
