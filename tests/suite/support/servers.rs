//! The MongoDB that the tests share, in which each has databases of its own.
//!
//! With thousands of tables, a checkpoint on a busy machine would stall every test. See the traps in
//! `docs/architecture.md`. So most tests take over an emptied database, and the server is replaced now and then.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use futures::TryStreamExt;
use mongodb::bson::{Document, doc};
use mongodb::{Client, Database};
use relaybus::testing::{MongoServer, TestDatabase};

use super::eventually;

/// The server is replaced after so many new databases, whose files stay open when they are dropped.
const MOST_NEW_DATABASES: usize = 25;
/// A larger collection is dropped, since every later query would step over what was deleted.
const MOST_DELETED: u64 = 400;

static CURRENT: tokio::sync::Mutex<Option<Arc<Shared>>> = tokio::sync::Mutex::const_new(None);

thread_local! {
    /// Each test has a thread of its own, which outlives its runtime and so its connections.
    static LOAN: Arc<Loan> = Arc::default();
}

struct Shared {
    server: MongoServer,
    new_databases: AtomicUsize,
    /// The databases that tests have left for later ones.
    idle: Mutex<Vec<String>>,
}

/// What one test uses. It keeps its server to the end, also if that has been replaced.
#[derive(Default)]
struct Loan {
    shared: tokio::sync::OnceCell<Arc<Shared>>,
    databases: Mutex<Vec<String>>,
}

impl Loan {
    fn of_this_test() -> Arc<Self> {
        LOAN.with(Arc::clone)
    }

    async fn shared(&self) -> relaybus::Result<&Arc<Shared>> {
        let borrow = async || {
            let mut current = CURRENT.lock().await;
            let shared = match current
                .take()
                .filter(|it| it.new_databases.load(Relaxed) < MOST_NEW_DATABASES)
            {
                Some(shared) => shared,
                None => {
                    let (new_databases, idle) = Default::default();
                    Arc::new(Shared {
                        server: MongoServer::start_in_memory().await?,
                        new_databases,
                        idle,
                    })
                }
            };
            Ok(current.insert(shared).clone())
        };
        self.shared.get_or_try_init(borrow).await
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let Some(shared) = self.shared.get() {
            shared.idle.lock().unwrap().append(&mut self.databases.lock().unwrap());
        }
    }
}

fn is_given() -> bool {
    std::env::var("MONGODB_URI").is_ok_and(|uri| !uri.is_empty())
}

/// The connection string of the shared server, or the one in `MONGODB_URI`.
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
        Loan::of_this_test().shared().await?.new_databases.fetch_add(1, Relaxed);
    }
    TestDatabase::at(&server_uri().await?).await
}

async fn on_server(read: impl FnOnce(&MongoServer) -> String) -> relaybus::Result<String> {
    match is_given() {
        true => Ok(read(MongoServer::shared().await?)),
        false => Ok(read(&Loan::of_this_test().shared().await?.server)),
    }
}

/// A database without documents, if one is to be had. It may have the crate's collections already,
/// whose creation takes longer than most tests do.
pub async fn emptied_database() -> relaybus::Result<Option<Database>> {
    if is_given() {
        return Ok(None);
    }
    let loan = Loan::of_this_test();
    let shared = loan.shared().await?;
    let idle = shared.idle.lock().unwrap().pop();
    let name =
        idle.unwrap_or_else(|| format!("kept{}", shared.new_databases.fetch_add(1, Relaxed)));
    loan.databases.lock().unwrap().push(name.clone());
    end_leftovers(&shared.server, &name).await?;
    let db = Client::with_uri_str(format!("{}&appName={name}", shared.server.uri()))
        .await?
        .database(&name);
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
    shared.new_databases.fetch_add(has_dropped.into(), Relaxed);
    Ok(Some(db))
}

/// Ends the transactions of a database's last test, and waits until none of its commands can still land.
async fn end_leftovers(server: &MongoServer, name: &str) -> relaybus::Result<()> {
    let admin = server.client().await?.database("admin");
    let all = doc! { "$currentOp": { "idleConnections": true, "idleSessions": true } };
    // A monitor's wait ends only some time after its connection.
    let of_last_test = doc! { "appName": name, "command.topologyVersion": { "$exists": false } };
    let pipeline = [all, doc! { "$match": of_last_test }];
    eventually(Vec::new(), async || {
        let left: Vec<Document> =
            admin.aggregate(pipeline.clone()).await.unwrap().try_collect().await.unwrap();
        let ids = left.iter().filter_map(|it| it.get_document("lsid").ok()?.get("id"));
        let sessions = Vec::from_iter(ids.map(|id| doc! { "id": id }));
        // An empty list would kill every session.
        if !sessions.is_empty() {
            admin.run_command(doc! { "killSessions": sessions }).await.unwrap();
        }
        left
    })
    .await;
    Ok(())
}
