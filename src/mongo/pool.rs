//! The driver's pool of connections. The driver tells neither its size nor how much of it is in use.

use async_trait::async_trait;
use mongodb::Client;
use mongodb::bson::doc;

use crate::worker::ConnectionPool;

#[async_trait]
impl ConnectionPool for Client {
    async fn borrow(&self) {
        // The driver refuses an empty command once it has a connection for it, and sends nothing.
        let _ = self.database("admin").run_command(doc! {}).await;
    }

    async fn ping(&self) {
        let _ = self.database("admin").run_command(doc! { "ping": 1 }).await;
    }
}
