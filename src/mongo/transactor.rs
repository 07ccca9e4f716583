//! Transactions on the driver's sessions.
//!
//! Handlers get the driver's own session, so they could commit, abort or start a new transaction.
//! Wherever that would do harm, it is made to fail, by an option that the driver or the server
//! rejects:
//!
//! - **Starting a new transaction.** The session's default options are invalid. The crate's own
//!   transactions override them, but one that a handler starts fails to start, or to commit.
//! - **Committing a guarded transaction.** Its write concern is one that the server cannot parse.
//!   The crate itself commits twice: the first try fails, and drivers must send a repeated commit
//!   with the write concern `majority`.
//!
//! `contract::misuse` tests both.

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
/// The error codes for a transaction that is too large for the oplog, or for the cache.
const TOO_LARGE: [i32; 2] = [257, 388];
/// The error codes with which different server versions reject a time limit that is out of range.
const BAD_TIME_LIMIT: [i32; 2] = [2, 51024];
/// The commit ran out of its time, or its write concern is unknown or cannot be met. The
/// transactions specification forbids asking again, which would replace the write concern.
const UNCONFIRMED: [i32; 3] = [50, 79, 100];

/// A write concern that the server rejects, since a replica set has at most 50 members.
const TOO_MANY_MEMBERS: u32 = 99;
const NO_TIME_LIMIT: Duration = Duration::ZERO;
const TOO_LONG: Duration = Duration::from_millis(1 << 31);

/// Whether the session is in a transaction. The driver has no accessor for that, but it refuses to
/// start a second transaction. Neither call here reaches the server. The driver also refuses on a
/// standalone server, so the caller must rule that out first.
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
    /// Any collection that the user may read, for the probe in `is_alive`. It also provides the
    /// client.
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

    /// Like [`new`](Self::new), for transactions that only the crate can commit.
    pub fn guarded(collection: &Collection<Document>) -> Self {
        let mut transactor = Self { is_guarded: true, ..Self::new(collection) };
        transactor.options.write_concern = Some(WriteConcern::nodes(TOO_MANY_MEMBERS));
        transactor
    }

    /// With a user's options. Those that are unset keep the values of [`new`](Self::new).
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

    /// Sends the first commit of a guarded transaction. The server rejects its write concern
    /// without executing it, and the driver then sends the next commit with `majority`.
    async fn lift_guard(&self, session: &mut ClientSession) -> Result<Lifted, CommitError> {
        let mut commit = pin!(session.commit_transaction().into_future());
        // The crate's transaction has made a write, so its commit needs a round trip. A commit that
        // succeeds at once belongs to an empty transaction that a handler started in its place.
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
    /// The commit was itself a retry, so it had the real write concern and took effect.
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
    // The driver silently retries a commit whose reply was lost. So an error proves that nothing
    // was committed only if the first try would have failed with it too.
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
        // The driver rejects an empty command without sending it, but still treats the transaction
        // as started. The server then rejects every later operation, since it never saw the start.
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
        // The driver's own abort would carry the guard's write concern, which the server rejects.
        if self.is_guarded && in_transaction(session).await {
            let admin = self.collection.client().database("admin");
            let _ = admin.run_command(doc! { "abortTransaction": 1 }).session(&mut *session).await;
        }
        // It fails only if there is nothing to abort.
        let _ = session.abort_transaction().await;
    }

    async fn reset(&self, session: &mut ClientSession) {
        // The driver sends no abort while the first operation is in flight. Killing the session
        // ends any operation that has reached the server, and starting a newer transaction makes
        // the server reject one that arrives later. Should both fail, the server ends the
        // transaction after a minute.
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

/// Ends these sessions' transactions, and returns whether the server allows that. If it does not,
/// the server ends the transactions by itself within a minute and a half.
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
