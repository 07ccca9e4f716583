//! The writes that take, extend and give back leases.

use std::collections::HashSet;

use uuid::Uuid;

use super::named_session::WORTH_A_TRANSACTION;
use crate::common::clock::Timestamp;
use crate::common::session::{Attempts, Conn, Session};
use crate::common::task::DATABASE_WAIT;
use crate::store::{Change, Effect, Guard, LeaseMark, News, Row, Target, subscriber_of};
use crate::worker::Suspicion;
use crate::{Error, RelayBus, Result};

/// A run's lease, and the row that stores it.
#[derive(Clone, Debug)]
pub(crate) struct RunLease {
    pub target: Target,
    pub mark: LeaseMark,
}

impl RunLease {
    /// The same lease, on a later row of its run.
    pub fn moved_to(&self, row: &Row, until: Timestamp) -> Self {
        Self { target: row.target.clone(), mark: LeaseMark { until, ..self.mark } }
    }

    /// The lease of one head, in a claim with this mark.
    pub fn of(head: &Row, mark: LeaseMark) -> Self {
        let is_single = head.suspicion() == Suspicion::Strong || head.stands_alone();
        let span = if is_single { 1 } else { mark.span };
        Self { target: head.target.clone(), mark: LeaseMark { span, ..mark } }
    }
}

/// Leases the `heads` that have not changed since the survey, and returns them. All their marks
/// have the same token and time. With `was_shared`, an earlier shared write with that token may
/// already have leased some of them. Returns `None` if it has yielded to another claim, as
/// [`take_many`] does.
pub(super) async fn take<'r, S: Send + 'static>(
    bus: &RelayBus<S>,
    session: &mut Session<S>,
    heads: &[(&'r Row, LeaseMark)],
    was_shared: bool,
) -> Result<Option<Vec<(&'r Row, LeaseMark)>>> {
    let Some(&(_, mark)) = heads.first() else { return Ok(Some(Vec::new())) };
    let matched = if heads.len() < WORTH_A_TRANSACTION || was_shared {
        bus.store().apply(&mut session.conn()?, &leasing(heads), mark.since).await?
    } else {
        let Some(matched) = take_many(bus, session, heads).await? else { return Ok(None) };
        matched
    };
    if matched == heads.len() || matched == 0 && !was_shared {
        return Ok(Some(heads[..matched].to_vec()));
    }
    tracing::debug!("a claim lost some of its heads to another");
    let targets: Vec<_> = heads.iter().map(|(row, _)| row.target.clone()).collect();
    let stored = bus.store().rows(&mut session.conn()?, &targets).await?;
    let ours = stored.iter().filter(|row| row.is_held_by(mark.token));
    let ours: HashSet<_> = ours.map(|row| &row.target.id).collect();
    Ok(Some(heads.iter().copied().filter(|(row, _)| ours.contains(&row.target.id)).collect()))
}

/// Leases many heads in a transaction, which costs the server a third as much as separate writes.
/// But a process that dies in the transaction leaves the rows locked, so recovery must be able to
/// find its session. The first row is therefore leased beforehand with a mark that names the
/// session, and the commit replaces that with the usual mark. The first write also decides between
/// workers that scanned the same rows: the loser tries no other head, and gets `None`.
/// `faults::claims::a_claim_whose_transaction_stays_open_holds_its_rows_for_one_lease` tests such a
/// crash.
async fn take_many<S: Send + 'static>(
    bus: &RelayBus<S>,
    session: &mut Session<S>,
    heads: &[(&Row, LeaseMark)],
) -> Result<Option<usize>> {
    let store = bus.store();
    let (first, mark) = heads[0];
    let naming = leasing(&[(first, LeaseMark { session: bus.name_session(session), ..mark })]);
    if store.apply(&mut session.conn()?, &naming, mark.since).await? == 0 {
        return Ok(None);
    }
    let mut changes = leasing(&heads[1..]);
    changes.push(Change {
        targets: vec![first.target.clone()],
        guard: Guard::Holder(mark.token),
        effect: Effect::Extend { until: mark.until, session: mark.session },
    });
    session.begin().await?;
    let result = store.apply(&mut session.conn()?, &changes, mark.since).await.map_err(Into::into);
    match Attempts::within(DATABASE_WAIT / 3).at_most(1).conclude(session, result).await {
        // Somebody else is writing one of the rows. A plain write waits for them.
        None | Some(Err(Error::Deadline { .. })) => {
            tracing::debug!("a transaction for many leases failed, so they are taken one by one");
            store.apply(&mut session.conn()?, &changes, mark.since).await.map(Some)
        }
        Some(outcome) => outcome.map(Some),
    }
}

fn leasing(heads: &[(&Row, LeaseMark)]) -> Vec<Change> {
    Change::group(heads.iter().map(|(head, mark)| {
        let RunLease { target, mark } = RunLease::of(head, *mark);
        let guard = if head.is_fresh { Guard::Fresh } else { Guard::Due { suspect: head.suspect } };
        (target, guard, Effect::Lease(mark))
    }))
}

/// Extends the leases that have not expired, and makes them name `session` if one is given. Returns
/// for each lease whether it is still held.
pub(super) async fn extend<S: Send + 'static>(
    bus: &RelayBus<S>,
    conn: &mut Conn<'_, S>,
    leases: &[RunLease],
    until: Timestamp,
    session: Option<Uuid>,
) -> Result<Vec<bool>> {
    let changes = Change::group(leases.iter().map(|RunLease { target, mark }| {
        (target.clone(), Guard::LiveHolder(mark.token), Effect::Extend { until, session })
    }));
    if bus.apply(conn, &changes).await? == leases.len() {
        return Ok(vec![true; leases.len()]);
    }
    tracing::debug!("some leases could not be extended");
    let targets: Vec<_> = leases.iter().map(|lease| lease.target.clone()).collect();
    let rows = bus.store().rows(conn, &targets).await?;
    let extended = rows.iter().filter_map(|row| {
        Some((&row.target.id, row.running().filter(|lease| lease.until >= until)?.token))
    });
    let extended: HashSet<_> = extended.collect();
    Ok(leases.iter().map(|it| extended.contains(&(&it.target.id, it.mark.token))).collect())
}

/// Ends leases at no cost to their deliveries. One that is no longer ours is left alone.
pub(super) async fn give_back<S: Send + 'static>(
    bus: &RelayBus<S>,
    leases: &[RunLease],
) -> Result<()> {
    let Some(first) = leases.first() else { return Ok(()) };
    let changes = Change::group(leases.iter().map(|RunLease { target, mark }| {
        (target.clone(), Guard::Holder(mark.token), Effect::Release)
    }));
    let released = bus.apply(&mut bus.session().await?.conn()?, &changes).await;
    bus.0.wakes.tell(subscriber_of(&first.target.id).map_or(News::Anywhere, News::Subscriber));
    released.map(drop)
}
