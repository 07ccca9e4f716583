//! The session whose transactions store outcomes. Leases name it, so that recovery can kill it. A
//! process that dies in a transaction then blocks nobody for longer than its lease.

use std::sync::Mutex;

use uuid::Uuid;

use crate::common::session::{Attempts, Session, TxFailure};
use crate::common::task::{DATABASE_WAIT, lock};
use crate::store::Change;
use crate::{Error, RelayBus, Result};

/// From this many rows on, one commit costs the server less than one for each row.
pub(super) const WORTH_A_TRANSACTION: usize = 32;

pub(super) struct NamedSession<S: Send + 'static> {
    bus: RelayBus<S>,
    /// `None` while a write is using the session.
    session: Mutex<Option<Session<S>>>,
    id: Mutex<Option<Uuid>>,
}

impl<S: Send + 'static> NamedSession<S> {
    pub async fn new(bus: &RelayBus<S>) -> Result<Self> {
        let mut session = bus.lease_session().await?;
        let id = Mutex::new(bus.name_session(&mut session));
        Ok(Self { bus: bus.clone(), session: Mutex::new(Some(session)), id })
    }

    /// The session id that new leases should name.
    pub fn id(&self) -> Option<Uuid> {
        *lock(&self.id)
    }

    /// Hands the session over for good. New leases then name another one.
    pub async fn take(&self) -> Result<Session<S>> {
        let mut next = self.bus.lease_session().await?;
        *lock(&self.id) = self.bus.name_session(&mut next);
        let taken = lock(&self.session).replace(next);
        match taken {
            Some(session) => Ok(session),
            None => self.bus.lease_session().await,
        }
    }

    /// Commits the changes if they match exactly `rows` rows, and returns whether they did. Later
    /// reads in the `reader` session see the commit.
    pub async fn commit(
        &self,
        changes: &[Change],
        rows: usize,
        most_tries: u32,
        reader: &mut Session<S>,
    ) -> Result<bool> {
        // The session is missing while an earlier try still hangs. A new one is then opened, and
        // new leases name that.
        let kept = lock(&self.session).take();
        let mut session = match kept {
            Some(session) => session,
            None => self.bus.lease_session().await?,
        };
        session.revive().await?;
        *lock(&self.id) = self.bus.name_session(&mut session);
        let mut attempts = Attempts::within(DATABASE_WAIT / 3).at_most(most_tries);
        let outcome = loop {
            // `Final(None)` means that a guard did not match: abort, and return `false`.
            let result = async {
                session.begin().await?;
                let matched = self.bus.apply(&mut session.conn()?, changes).await?;
                if matched == rows { Ok(()) } else { Err(TxFailure::<Option<Error>>::Final(None)) }
            };
            let result = result.await;
            if let Some(outcome) = attempts.conclude(&mut session, result).await {
                break outcome;
            }
        };
        reader.follow(&session);
        lock(&self.session).get_or_insert(session);
        match outcome {
            Ok(()) => Ok(true),
            Err(error) => error.map_or(Ok(false), Err),
        }
    }
}
