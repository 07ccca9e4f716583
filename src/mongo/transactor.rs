//! Transactions on the driver's sessions.

use std::collections::BTreeSet;

use async_trait::async_trait;
use mongodb::bson::{Bson, Document, doc};
use mongodb::error::{ErrorKind, TRANSIENT_TRANSACTION_ERROR, UNKNOWN_TRANSACTION_COMMIT_RESULT};
use mongodb::options::{
    ReadConcern, ReadPreference, SelectionCriteria, TransactionOptions, WriteConcern,
};
use mongodb::{Client, ClientSession, Collection};
use uuid::Uuid;

use super::{binary, causal_session, code_of};
use crate::session::{CommitError, Transactor};
use crate::{Error, Result};

const NO_SUCH_TRANSACTION: i32 = 251;
/// For the oplog, and for the cache.
const TOO_LARGE: [i32; 2] = [257, 388];

/// The given options, with snapshot reads and majority writes where they are silent.
pub(crate) fn transaction_options(mut options: TransactionOptions) -> Result<TransactionOptions> {
    let primary = SelectionCriteria::from(ReadPreference::Primary);
    if *options.selection_criteria.get_or_insert(primary.clone()) != primary {
        let problem = "transactions read from the primary; leave the selection criteria unset";
        return Err(Error::invalid("transaction options", problem));
    }
    options.read_concern.get_or_insert_with(ReadConcern::snapshot);
    options.write_concern.get_or_insert_with(WriteConcern::majority);
    Ok(options)
}

/// The driver has no accessor for this. Neither call here reaches the server.
pub(crate) async fn in_transaction(session: &mut ClientSession) -> bool {
    match session.start_transaction().await {
        Ok(()) => {
            let _ = session.abort_transaction().await;
            false
        }
        Err(error) => matches!(
            &*error.kind,
            ErrorKind::Transaction { message, .. } if message.contains("already in progress")
        ),
    }
}

pub(crate) struct MongoTransactor {
    /// Any collection that the user may read. It also names the client.
    pub collection: Collection<Document>,
    pub options: TransactionOptions,
}

#[async_trait]
impl Transactor<ClientSession> for MongoTransactor {
    async fn open(&self) -> Result<ClientSession> {
        causal_session(self.collection.client()).await
    }

    fn id(&self, session: &ClientSession) -> Option<Uuid> {
        match session.id().get("id") {
            Some(Bson::Binary(id)) => Uuid::from_slice(&id.bytes).ok(),
            _ => None,
        }
    }

    fn follow(&self, session: &mut ClientSession, earlier: &ClientSession) {
        earlier.cluster_time().inspect(|time| session.advance_cluster_time(time));
        earlier.operation_time().inspect(|time| session.advance_operation_time(*time));
    }

    async fn begin(&self, session: &mut ClientSession) -> Result<()> {
        Ok(session.start_transaction().with_options(self.options.clone()).await?)
    }

    async fn in_transaction(&self, session: &mut ClientSession) -> bool {
        in_transaction(session).await
    }

    async fn commit(&self, session: &mut ClientSession) -> Result<(), CommitError> {
        session.commit_transaction().await.map_err(|error| {
            let is_transient = error.contains_label(TRANSIENT_TRANSACTION_ERROR);
            // The driver hides a first try whose answer was lost. So only a refusal that any
            // try would have met shows that nothing was committed.
            let is_refusal =
                is_transient || code_of(&error).is_some_and(|code| TOO_LARGE.contains(&code));
            if error.contains_label(UNKNOWN_TRANSACTION_COMMIT_RESULT) || !is_refusal {
                CommitError::Unknown(error.into())
            } else if is_transient && code_of(&error) == Some(NO_SUCH_TRANSACTION) {
                CommitError::Aborted
            } else {
                CommitError::Refused(error.into())
            }
        })
    }

    async fn abort(&self, session: &mut ClientSession) {
        // It fails only if there is nothing to abort.
        let _ = session.abort_transaction().await;
    }

    async fn reset(&self, session: &mut ClientSession) {
        // The driver sends no abort while the first operation is in flight. Killing the session
        // ends what has reached the server, and a newer transaction shuts out what has not.
        // Should these fail too, the server ends the transaction after a minute.
        let _ = self.kill(self.id(session).as_slice()).await;
        self.abort(session).await;
        if self.begin(session).await.is_ok() {
            let _ =
                self.collection.find_one(doc! { "_id": Bson::Null }).session(&mut *session).await;
            self.abort(session).await;
        }
    }

    async fn kill(&self, sessions: &[Uuid]) -> Result<()> {
        kill_sessions(self.collection.client(), sessions).await
    }
}

pub(crate) async fn kill_sessions(client: &Client, sessions: &[Uuid]) -> Result<()> {
    // An empty list would kill every session of this user.
    if !sessions.is_empty() {
        let distinct = BTreeSet::from_iter(sessions);
        let ids: Vec<_> = distinct.into_iter().map(|id| doc! { "id": binary(*id) }).collect();
        client.database("admin").run_command(doc! { "killSessions": ids }).await?;
    }
    Ok(())
}
