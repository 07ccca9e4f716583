//! Transactions on the driver's sessions.
//!
//! Handlers are lent the driver's own session, which lets them commit, abort and start again. Each
//! of these is made to fail where it would harm, by an option that the driver or the server refuses:
//!
//! - **Starting again.** The session's default options cannot be used. The crate's own transactions
//!   override them, and one that a handler starts does not start, or does not commit.
//! - **Committing a guarded transaction.** Its write concern is one that the server refuses to read.
//!   The crate asks twice, since drivers must repeat a commit with the write concern `majority`.
//!
//! `contract::misuse` stages both.

use std::collections::BTreeSet;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use async_trait::async_trait;
use mongodb::bson::{Bson, Document, doc};
use mongodb::error::{ErrorKind, TRANSIENT_TRANSACTION_ERROR, UNKNOWN_TRANSACTION_COMMIT_RESULT};
use mongodb::options::{
    ReadConcern, ReadPreference, SelectionCriteria, TransactionOptions, WriteConcern,
};
use mongodb::{Client, ClientSession, Collection};
use uuid::Uuid;

use super::{binary, code_of, is_not_offered};
use crate::common::error::server_code;
use crate::common::session::{CommitError, Transactor};
use crate::{Error, Result};

const FAILED_TO_PARSE: i32 = 9;
const NO_SUCH_TRANSACTION: i32 = 251;
/// For the oplog, and for the cache.
const TOO_LARGE: [i32; 2] = [257, 388];
/// What versions of the server answer to a time limit that is out of range.
const BAD_TIME_LIMIT: [i32; 2] = [2, 51024];
/// The commit ran out of its time, or its write concern is unknown or cannot be met. The
/// transactions specification forbids asking again, which would replace the write concern.
const UNCONFIRMED: [i32; 3] = [50, 79, 100];

/// A replica set has at most 50 members.
const TOO_MANY_MEMBERS: u32 = 99;
const NO_TIME_LIMIT: Duration = Duration::ZERO;
const TOO_LONG: Duration = Duration::from_millis(1 << 31);

/// The driver has no accessor for this, but refuses to start a second transaction. Neither call here
/// reaches the server. It refuses on a standalone server too, so rule that out first.
pub(crate) async fn in_transaction(session: &mut ClientSession) -> bool {
    match session.start_transaction().write_concern(WriteConcern::majority()).await {
        Ok(()) => {
            let _ = session.abort_transaction().await;
            false
        }
        Err(error) => matches!(*error.kind, ErrorKind::Transaction { .. }),
    }
}

pub(crate) struct MongoTransactor {
    /// Any collection that the user may read. It also names the client.
    collection: Collection<Document>,
    options: TransactionOptions,
    is_guarded: bool,
}

impl MongoTransactor {
    /// With snapshot reads and majority writes.
    pub fn new(collection: &Collection<Document>) -> Self {
        let options = TransactionOptions::builder()
            .selection_criteria(Some(ReadPreference::Primary.into()))
            .read_concern(ReadConcern::snapshot())
            .write_concern(WriteConcern::majority())
            .max_commit_time(NO_TIME_LIMIT)
            .build();
        Self { collection: collection.clone(), options, is_guarded: false }
    }

    /// The same, for transactions that only the crate can commit.
    pub fn guarded(collection: &Collection<Document>) -> Self {
        let mut transactor = Self { is_guarded: true, ..Self::new(collection) };
        transactor.options.write_concern = Some(WriteConcern::nodes(TOO_MANY_MEMBERS));
        transactor
    }

    /// With a user's options, and the usual ones where those are silent.
    pub fn with_options(
        collection: &Collection<Document>,
        given: TransactionOptions,
    ) -> Result<Self> {
        let primary = SelectionCriteria::from(ReadPreference::Primary);
        if given.selection_criteria.is_some_and(|criteria| criteria != primary) {
            let problem = "transactions read from the primary; leave the selection criteria unset";
            return Err(Error::invalid("transaction options", problem));
        }
        let mut transactor = Self::new(collection);
        let options = &mut transactor.options;
        options.read_concern = given.read_concern.or(options.read_concern.take());
        options.write_concern = given.write_concern.or(options.write_concern.take());
        options.max_commit_time = given.max_commit_time.or(options.max_commit_time);
        Ok(transactor)
    }

    /// The first try at a guarded commit, which the server refuses unread.
    async fn lift_guard(&self, session: &mut ClientSession) -> Result<Lifted, CommitError> {
        let mut commit = pin!(session.commit_transaction().into_future());
        // Ours has had a write. One that needs no request is an empty one in its place.
        let answer = match futures::poll!(&mut commit) {
            Poll::Ready(Ok(())) => return Err(CommitError::Refused(Error::NoTransaction)),
            Poll::Ready(answer) => answer,
            Poll::Pending => commit.await,
        };
        match answer {
            Ok(()) => Ok(Lifted::Committed),
            Err(error) if code_of(&error) == Some(FAILED_TO_PARSE) => Ok(Lifted::Open),
            Err(error) => Err(commit_error(error)),
        }
    }
}

enum Lifted {
    Open,
    /// The request was a repeat already, and so had the real write concern.
    Committed,
}

fn commit_error(error: mongodb::error::Error) -> CommitError {
    let code = server_code(&error.kind);
    let has_code = |codes: &[i32]| code.is_some_and(|code| codes.contains(&code));
    let is_transient = error.contains_label(TRANSIENT_TRANSACTION_ERROR);
    if has_code(&UNCONFIRMED) {
        return CommitError::Unconfirmed(error.into());
    }
    if has_code(&BAD_TIME_LIMIT) {
        return CommitError::Refused(Error::NoTransaction);
    }
    // The driver hides a first try whose answer was lost. So only a refusal that any try would
    // have met shows that nothing was committed.
    let is_refusal = is_transient || has_code(&TOO_LARGE);
    if error.contains_label(UNKNOWN_TRANSACTION_COMMIT_RESULT) || !is_refusal {
        CommitError::Unknown(error.into())
    } else if is_transient && has_code(&[NO_SUCH_TRANSACTION]) {
        CommitError::Aborted(error.into())
    } else {
        CommitError::Refused(error.into())
    }
}

#[async_trait]
impl Transactor<ClientSession> for MongoTransactor {
    async fn open(&self) -> Result<ClientSession> {
        let unusable = TransactionOptions::builder()
            .write_concern(WriteConcern::nodes(0))
            .max_commit_time(TOO_LONG)
            .build();
        let session = self.collection.client().start_session().causal_consistency(true);
        Ok(session.default_transaction_options(unusable).await?)
    }

    async fn open_aborted(&self) -> Result<ClientSession> {
        let client = self.collection.client();
        let mut session =
            client.start_session().default_transaction_options(self.options.clone()).await?;
        session.start_transaction().await?;
        // The driver refuses an empty command unsent, and takes the transaction as begun all the same.
        let _ = client.database("admin").run_command(doc! {}).session(&mut session).await;
        Ok(session)
    }

    fn id(&self, session: &ClientSession) -> Option<Uuid> {
        match session.id().get("id") {
            Some(Bson::Binary(id)) => Uuid::from_slice(&id.bytes).ok(),
            _ => None,
        }
    }

    fn follow(&self, session: &mut ClientSession, earlier: &ClientSession) {
        if let Some(time) = earlier.cluster_time() {
            session.advance_cluster_time(time);
        }
        if let Some(time) = earlier.operation_time() {
            session.advance_operation_time(time);
        }
    }

    async fn begin(&self, session: &mut ClientSession) -> Result<()> {
        Ok(session.start_transaction().with_options(self.options.clone()).await?)
    }

    async fn in_transaction(&self, session: &mut ClientSession) -> bool {
        in_transaction(session).await
    }

    async fn is_alive(&self, session: &mut ClientSession) -> Option<bool> {
        match self.collection.find_one(doc! { "_id": Bson::Null }).session(session).await {
            Ok(_) => Some(true),
            Err(error) => code_of(&error).map(|_| false),
        }
    }

    async fn commit(&self, session: &mut ClientSession) -> Result<(), CommitError> {
        if !self.is_guarded || matches!(self.lift_guard(session).await?, Lifted::Open) {
            session.commit_transaction().await.map_err(commit_error)?;
        }
        // Behind a load balancer, a session keeps its connection until its next transaction starts.
        in_transaction(session).await;
        Ok(())
    }

    async fn abort(&self, session: &mut ClientSession) {
        // The driver's own abort has the write concern that the server refuses.
        if self.is_guarded && in_transaction(session).await {
            let admin = self.collection.client().database("admin");
            let _ = admin.run_command(doc! { "abortTransaction": 1 }).session(&mut *session).await;
        }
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
            self.is_alive(session).await;
            self.abort(session).await;
        }
    }

    async fn kill(&self, sessions: &[Uuid]) -> Result<()> {
        kill_sessions(self.collection.client(), sessions).await.map(drop)
    }
}

/// Ends these sessions' transactions, and says whether the server offers that. Where it does not,
/// it ends them by itself within a minute and a half.
pub(crate) async fn kill_sessions(client: &Client, sessions: &[Uuid]) -> Result<bool> {
    // An empty list would kill every session of this user.
    if sessions.is_empty() {
        return Ok(true);
    }
    let distinct = BTreeSet::from_iter(sessions);
    let ids: Vec<_> = distinct.into_iter().map(|id| doc! { "id": binary(*id) }).collect();
    match client.database("admin").run_command(doc! { "killSessions": ids }).await {
        Ok(_) => Ok(true),
        Err(error) if is_not_offered(&error) => Ok(false),
        Err(error) => Err(error.into()),
    }
}
