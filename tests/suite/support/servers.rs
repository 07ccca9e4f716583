//! Each test has a MongoDB to itself, and hands it on to a later one.
//!
//! One server for all would have thousands of tables, and on a busy machine each of its checkpoints
//! would stall every test. See the traps in `docs/architecture.md`.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use futures::TryStreamExt;
use mongodb::bson::{Document, doc};
use mongodb::{Client, Database};
use relaybus::testing::{MongoServer, TestDatabase};
use tokio::sync::OnceCell;

use super::eventually;

/// How many databases of a server keep their tables from one test to the next.
const KEPT_DATABASES: usize = 3;
/// A server is replaced after so many others, whose files stay open when they are dropped.
const MOST_FRESH_DATABASES: usize = 10;
/// A larger collection is dropped, since every later query would step over what was deleted.
const MOST_DELETED: u64 = 400;

static IDLE: Mutex<Vec<Lent>> = Mutex::new(Vec::new());

thread_local! {
    /// Each test has a thread of its own, which outlives its runtime and so its connections.
    static LOAN: Arc<Loan> = Arc::default();
}

struct Lent {
    server: MongoServer,
    fresh_databases: AtomicUsize,
}

#[derive(Default)]
struct Loan {
    lent: OnceCell<Lent>,
    kept_databases: AtomicUsize,
}

impl Loan {
    fn of_this_test() -> Arc<Self> {
        LOAN.with(Arc::clone)
    }

    async fn lent(&self) -> relaybus::Result<&Lent> {
        let borrow = async || {
            let idle = IDLE.lock().unwrap().pop();
            if let Some(lent) = idle {
                return end_leftovers(&lent.server).await.map(|()| lent);
            }
            let server = MongoServer::start_in_memory().await?;
            Ok(Lent { server, fresh_databases: AtomicUsize::new(0) })
        };
        self.lent.get_or_try_init(borrow).await
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let has_room = |it: &Lent| it.fresh_databases.load(Relaxed) < MOST_FRESH_DATABASES;
        let lent = self.lent.take().filter(has_room);
        IDLE.lock().unwrap().extend(lent);
    }
}

fn is_given() -> bool {
    std::env::var("MONGODB_URI").is_ok_and(|uri| !uri.is_empty())
}

/// The connection string of this test's server, or the one in `MONGODB_URI`.
pub async fn server_uri() -> relaybus::Result<String> {
    on_server(|server| server.uri().into()).await
}

/// The same with a database in it.
pub async fn uri_for(database: &str) -> relaybus::Result<String> {
    on_server(|server| server.uri_for(database)).await
}

/// A new client of that server.
pub async fn new_client() -> relaybus::Result<Client> {
    Ok(Client::with_uri_str(server_uri().await?).await?)
}

/// A fresh database on that server.
pub async fn test_database() -> relaybus::Result<TestDatabase> {
    if !is_given() {
        Loan::of_this_test().lent().await?.fresh_databases.fetch_add(1, Relaxed);
    }
    TestDatabase::at(&server_uri().await?).await
}

async fn on_server(read: impl FnOnce(&MongoServer) -> String) -> relaybus::Result<String> {
    match is_given() {
        true => Ok(read(MongoServer::shared().await?)),
        false => Ok(read(&Loan::of_this_test().lent().await?.server)),
    }
}

/// A database without documents, if one is to be had. It may have the crate's collections already,
/// whose creation takes longer than most tests do.
pub async fn emptied_database() -> relaybus::Result<Option<Database>> {
    let loan = Loan::of_this_test();
    let position = loan.kept_databases.fetch_add(1, Relaxed);
    if is_given() || position >= KEPT_DATABASES {
        return Ok(None);
    }
    let db = new_client().await?.database(&format!("kept{position}"));
    let mut has_dropped = false;
    for name in db.list_collection_names().await? {
        let collection = db.collection::<Document>(&name);
        let is_small = collection.estimated_document_count().await? <= MOST_DELETED;
        has_dropped |= !is_small;
        match is_small && name.starts_with("relaybus_") {
            true => _ = collection.delete_many(doc! {}).await?,
            false => collection.drop().await?,
        }
    }
    loan.lent().await?.fresh_databases.fetch_add(has_dropped.into(), Relaxed);
    Ok(Some(db))
}

/// Ends the last test's transactions, and waits until none of its commands can still land.
async fn end_leftovers(server: &MongoServer) -> relaybus::Result<()> {
    let client = Client::with_uri_str(format!("{}&appName=next", server.uri())).await?;
    let admin = client.database("admin");
    let of_last_test = doc! { "$or": [
        { "transaction": { "$exists": true } },
        {
            "clientMetadata.driver.name": "mongo-rust-driver",
            "appName": { "$ne": "next" },
            // A monitor's wait ends only some time after its connection.
            "command.topologyVersion": { "$exists": false },
        },
    ] };
    let all = doc! { "$currentOp": { "idleConnections": true, "idleSessions": true } };
    let left = [all, doc! { "$match": of_last_test }];
    eventually(Vec::<Document>::new(), async || {
        // It may end itself too, and then fails.
        let _ = admin.run_command(doc! { "killAllSessions": [] }).await;
        admin.aggregate(left.clone()).await.unwrap().try_collect().await.unwrap()
    })
    .await;
    Ok(())
}
