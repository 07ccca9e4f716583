//! The sessions whose transactions store outcomes. Leases name them, so that recovery can kill them. A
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
        let (session, id) = open_named(bus).await?;
        Ok(Self { bus: bus.clone(), session: Mutex::new(Some(session)), id: Mutex::new(id) })
    }

    /// The session id that new leases should name.
    pub fn id(&self) -> Option<Uuid> {
        *lock(&self.id)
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

/// The session in which a transactional subscriber's next slice will commit. Its claims name that
/// session in their leases, which saves the slice a write.
pub(super) struct NextSession<S: Send + 'static>(Mutex<(Session<S>, Option<Uuid>)>);

impl<S: Send + 'static> NextSession<S> {
    pub async fn new(bus: &RelayBus<S>) -> Result<Self> {
        Ok(Self(Mutex::new(open_named(bus).await?)))
    }

    pub fn id(&self) -> Option<Uuid> {
        lock(&self.0).1
    }

    /// Hands the session over for good. New leases then name another one.
    pub async fn take(&self, bus: &RelayBus<S>) -> Result<Session<S>> {
        let next = open_named(bus).await?;
        Ok(std::mem::replace(&mut *lock(&self.0), next).0)
    }
}

async fn open_named<S: Send + 'static>(bus: &RelayBus<S>) -> Result<(Session<S>, Option<Uuid>)> {
    let mut session = bus.lease_session().await?;
    let id = bus.name_session(&mut session);
    Ok((session, id))
}
