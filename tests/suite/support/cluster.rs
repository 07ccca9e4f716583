//! Replica sets of several members, and sharded clusters.

use mongodb::bson::{Document, doc};
use mongodb::{Client, Database};
use relaybus::testing::MongoHost;

use super::eventually;

/// A test with a cluster keeps a small machine busy, so they take turns.
pub static TURN: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

pub struct Cluster {
    host: MongoHost,
    /// Each server's program and flags.
    servers: Vec<(&'static str, Vec<String>)>,
    /// The hosts and options of the connection string.
    entrance: String,
}

impl Cluster {
    /// Members that elect a new primary within a few seconds.
    pub async fn replica_set(members: usize) -> Self {
        let host = MongoHost::new(members).await.unwrap();
        let addresses = Vec::from_iter((0..members).map(|member| host.address(member)));
        let entrance = format!("{}/?replicaSet=rs&heartbeatFrequencyMS=500", addresses.join(","));
        let servers = vec![("mongod", vec!["--replSet=rs".into()]); members];
        let cluster = Self { host, servers, entrance };
        (0..members).for_each(|member| cluster.launch(member));
        let settings = doc! { "electionTimeoutMillis": 2000, "heartbeatIntervalMillis": 400 };
        cluster.initiate("rs", 0..members, doc! { "settings": settings }).await;
        cluster.primary().await;
        cluster
    }

    /// A `mongos`, and the shards `shard1` and `shard2` of one member each.
    pub async fn sharded() -> Self {
        let host = MongoHost::new(4).await.unwrap();
        let set =
            |name: &str, role: &str| ("mongod", vec![format!("--replSet={name}"), role.into()]);
        let servers = vec![
            set("config", "--configsvr"),
            set("shard1", "--shardsvr"),
            set("shard2", "--shardsvr"),
            ("mongos", vec![format!("--configdb=config/{}", host.address(0))]),
        ];
        let cluster =
            Self { entrance: format!("{}/?appName=suite", host.address(3)), host, servers };
        (0..3).for_each(|server| cluster.launch(server));
        tokio::join!(
            cluster.initiate("config", 0..1, doc! { "configsvr": true }),
            cluster.initiate("shard1", 1..2, doc! {}),
            cluster.initiate("shard2", 2..3, doc! {}),
        );
        cluster.launch(3);
        let admin = cluster.direct(3).await;
        for shard in [1, 2] {
            let address = format!("shard{shard}/{}", cluster.host.address(shard));
            insist(&admin, doc! { "addShard": address }).await;
        }
        cluster
    }

    /// Starts every server again with access control. The connection string then logs in as root.
    pub async fn with_logins(mut self) -> Self {
        let root = doc! { "createUser": "root", "pwd": "root", "roles": ["root"] };
        self.client().await.database("admin").run_command(root).await.unwrap();
        (0..self.servers.len()).for_each(|server| self.kill(server));
        for server in 0..self.servers.len() {
            self.servers[server].1.push("--keyFile=key".into());
            self.restart(server).await;
        }
        self.entrance = format!("root:root@{}", self.entrance);
        insist(&self.client().await.database("admin"), doc! { "listDatabases": 1 }).await;
        self
    }

    pub fn uri(&self) -> String {
        format!("mongodb://{}", self.entrance)
    }

    pub async fn client(&self) -> Client {
        Client::with_uri_str(self.uri()).await.unwrap()
    }

    /// The `admin` database of one server.
    pub async fn direct(&self, server: usize) -> Database {
        let options =
            "directConnection=true&heartbeatFrequencyMS=500&serverSelectionTimeoutMS=90000";
        let uri = format!("mongodb://{}/?{options}", self.host.address(server));
        Client::with_uri_str(uri).await.unwrap().database("admin")
    }

    /// Waits for a primary, and gives its position.
    pub async fn primary(&self) -> usize {
        let admin = self.client().await.database("admin");
        let hello = insist(&admin, doc! { "hello": 1 }).await;
        let is_it = |server: &usize| hello.get_str("me").unwrap() == self.host.address(*server);
        (0..self.servers.len()).find(is_it).unwrap()
    }

    pub fn kill(&self, server: usize) {
        self.host.kill(server).unwrap();
    }

    pub async fn restart(&self, server: usize) {
        // The system takes a moment to free what the killed server had locked.
        let address = self.host.address(server);
        eventually(false, async || tokio::net::TcpStream::connect(&address).await.is_ok()).await;
        self.launch(server);
        insist(&self.direct(server).await, doc! { "ping": 1 }).await;
    }

    fn launch(&self, server: usize) {
        let (program, flags) = &self.servers[server];
        self.host.launch(server, program, flags).unwrap();
    }

    async fn initiate(&self, name: &str, members: std::ops::Range<usize>, mut set: Document) {
        let first = self.direct(members.start).await;
        let member = |at: usize| doc! { "_id": at as i32, "host": self.host.address(at) };
        set.extend(doc! { "_id": name, "members": Vec::from_iter(members.map(member)) });
        insist(&first, doc! { "replSetInitiate": set }).await;
    }
}

/// Repeats a command until the servers are ready for it.
pub async fn insist(db: &Database, command: Document) -> Document {
    let mut reply = Document::new();
    eventually(Ok(()), async || {
        reply = db.run_command(command.clone()).await.map_err(|error| error.kind.to_string())?;
        Ok::<_, String>(())
    })
    .await;
    reply
}
