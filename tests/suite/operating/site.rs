//! A database, and the command on it.

use relaybus::mail::{Outbox, OutboxBuilder};
use relaybus::testing::TestDatabase;
use relaybus::{HandlerError, Subscriber};
use serde_json::Value;
use tokio::process::Command;

use crate::support::command::{outputs, relaybus};
use crate::support::{Note, test_database, uri_for};

pub struct Site {
    pub db: TestDatabase,
    uri: String,
}

impl Site {
    pub async fn new() -> anyhow::Result<Self> {
        let db = test_database().await?;
        Ok(Self { uri: uri_for(db.name()).await?, db })
    }

    pub fn outbox(&self, queue: &str) -> OutboxBuilder {
        Outbox::mongo(&self.db).sender("shop@example.com").queue(queue)
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = relaybus(&self.uri);
        command.args(line.split(' '));
        command
    }

    /// Asserts that the command ends with `status`, and says each of `parts` on either output.
    pub async fn says(&self, line: &str, status: i32, parts: &[&str]) -> String {
        let (out, err) = outputs(&mut self.command(line), status).await;
        let all = format!("{out}\n{err}");
        for part in parts {
            assert!(all.contains(part), "`{line}` does not say {part:?}:\n{all}");
        }
        all
    }

    pub async fn json(&self, line: &str) -> Value {
        serde_json::from_str(&outputs(self.command(line).arg("--json"), 0).await.0).unwrap()
    }
}

/// A subscriber that gives up on every note, and lets its key go on.
pub fn failing(id: &str) -> Subscriber<()> {
    let fail = async |(), _: Note, _| Err(HandlerError::fatal("out of stock"));
    Subscriber::new(id, ()).on(fail).release_key_when_dead()
}
