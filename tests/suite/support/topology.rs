//! Where the contract runs: on the shared server, unless `RELAYBUS_TOPOLOGY` names a cluster.
//! With `strict` it stays there, and gets a client with the strict Stable API.

use std::ops::Deref;

use mongodb::bson::{Document, doc};
use mongodb::options::{ClientOptions, ServerApi, ServerApiVersion};
use mongodb::{Client, Database};
use relaybus::MongoEventStore;
use relaybus::testing::TestDatabase;
use tokio::sync::OnceCell;

use super::cluster::Cluster;
use super::servers::{emptied_database, server_uri, test_database};

/// A test's database, as the application reaches it.
pub struct Deployment {
    db: Database,
    as_owner: Option<TestDatabase>,
}

impl Deployment {
    /// On either cluster, the application is a user with the role `readWrite` and no other.
    pub async fn new() -> Self {
        static CLUSTER: OnceCell<Cluster> = OnceCell::const_new();
        let is_sharded = match std::env::var("RELAYBUS_TOPOLOGY").as_deref() {
            Err(_) | Ok("shared") => {
                if let Some(db) = emptied_database().await.unwrap() {
                    return Self { db, as_owner: None };
                }
                let db = test_database().await.unwrap();
                return Self { db: db.clone(), as_owner: Some(db) };
            }
            Ok("strict") => {
                let owner = test_database().await.unwrap();
                let uri = &server_uri().await.unwrap();
                return Self {
                    db: strict(uri).await.database(owner.name()),
                    as_owner: Some(owner),
                };
            }
            Ok("login") => false,
            Ok("sharded") => true,
            Ok(other) => {
                panic!("RELAYBUS_TOPOLOGY is {other:?}; use shared, strict, login or sharded")
            }
        };
        let start = async || match is_sharded {
            true => Cluster::sharded().await.with_logins().await,
            false => Cluster::replica_set(1).await.with_logins().await,
        };
        let uri = CLUSTER.get_or_init(start).await.uri();
        let owner = TestDatabase::at(&uri).await.unwrap();
        if is_sharded {
            shard(&owner).await;
        }
        let user = doc! { "createUser": "app", "pwd": "app", "roles": ["readWrite"] };
        owner.run_command(user).await.unwrap();
        let uri = format!("{}&authSource={}", uri.replace("root:root", "app:app"), owner.name());
        let db = Client::with_uri_str(uri).await.unwrap().database(owner.name());
        assert!(
            db.run_command(doc! { "serverStatus": 1 }).await.is_err(),
            "logins are not checked"
        );
        Self { db, as_owner: Some(owner) }
    }

    /// A client of the application's user that is not held to the Stable API.
    pub fn unrestricted_client(&self) -> &Client {
        let is_strict = std::env::var("RELAYBUS_TOPOLOGY").as_deref() == Ok("strict");
        if is_strict { self.as_owner.as_ref().unwrap().client() } else { self.db.client() }
    }

    /// A strict client cannot kill sessions, so its recovery waits until the server ends a dead
    /// worker's transaction, after a minute. This ends it now. With any other client it does nothing.
    pub async fn reach_transaction_limit_if_strict(&self) {
        if std::env::var("RELAYBUS_TOPOLOGY").as_deref() == Ok("strict") {
            let owner = self.as_owner.as_ref().unwrap();
            let deliveries = owner.collection::<Document>("relaybus_deliveries");
            let named = deliveries.distinct("lease.session", doc! {}).await.unwrap();
            let sessions = Vec::from_iter(named.into_iter().map(|id| doc! { "id": id }));
            assert!(!sessions.is_empty(), "an empty list would kill every session");
            let admin = owner.client().database("admin");
            admin.run_command(doc! { "killSessions": sessions }).await.unwrap();
        }
    }
}

/// A client that the server refuses everything outside the Stable API.
pub async fn strict(uri: &str) -> Client {
    let mut options = ClientOptions::parse(uri).await.unwrap();
    options.server_api =
        Some(ServerApi::builder().version(ServerApiVersion::V1).strict(true).build());
    let client = Client::with_options(options).unwrap();
    let outside = client.database("admin").run_command(doc! { "buildInfo": 1 }).await;
    assert!(outside.is_err(), "the client is not strict");
    client
}

pub async fn shard(db: &Database) {
    MongoEventStore::new(db).shard().await.unwrap();
    #[cfg(feature = "mail")]
    {
        relaybus::mail::store::MongoOutbox::new(db).shard().await.unwrap();
        relaybus::mail::audit::MongoAudit::new(db).shard().await.unwrap();
    }
}

impl Deref for Deployment {
    type Target = Database;

    fn deref(&self) -> &Database {
        &self.db
    }
}
