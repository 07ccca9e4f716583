//! The calls that a worker's subscribers share, so that live traffic costs the same commands for
//! any number of them.
//!
//! A shared call has one short try. If that fails, each subscriber makes its own call, so that a
//! locked row or a slow event of one does not hold up the others.

use std::sync::Arc;

use futures::FutureExt;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::timeout;

use super::complete::Completer;
use super::poll::Poller;
use super::take::{HeadsRequest, Taken, take};
use super::verify::{all_open_rows, heads_among};
use crate::common::task::{DATABASE_WAIT, spawn};
use crate::store::{LeaseMark, Route, Row};
use crate::worker::{Coalescer, PATIENCE, Timing, try_once};
use crate::{AnySubscriber, RelayBus, Result};

/// A claim does not share its calls if its heads' events total more bytes than this.
const MAX_SHARED_BYTES: usize = 256 * 1024;
/// The most small claims that make their own calls at once. Hundreds of them would keep the
/// application's queries waiting.
const CLAIMS_AT_ONCE: usize = 16;

pub(crate) struct SharedCalls<S: Send + 'static> {
    bus: RelayBus<S>,
    pub(super) poller: Arc<Poller<S>>,
    surveys: Coalescer<(String, Vec<Route>), Arc<[Row]>>,
    takes: Coalescer<HeadsRequest, (LeaseMark, Option<Taken>)>,
    turns: Arc<Semaphore>,
    pub(super) completer: Completer<S>,
}

impl<S: Send + 'static> SharedCalls<S> {
    pub async fn new(
        bus: &RelayBus<S>,
        subscribers: &[AnySubscriber<S>],
        timing: Timing,
    ) -> Result<Arc<Self>> {
        let completer = Completer::new(bus).await?;
        Ok(Arc::new(Self {
            bus: bus.clone(),
            poller: Poller::new(bus, subscribers, timing),
            surveys: Coalescer::default(),
            takes: Coalescer::default(),
            turns: Arc::new(Semaphore::new(CLAIMS_AT_ONCE)),
            completer,
        }))
    }

    /// Waits until a subscriber may make calls of its own. Returns `None` if the wait would leave
    /// its claim too little time. The turn ends when the result is dropped, or once the claim seems
    /// to be stuck, as on a locked row.
    pub(super) async fn turn(&self) -> Option<oneshot::Sender<()>> {
        let permit = timeout(DATABASE_WAIT / 3, self.turns.clone().acquire_owned()).await.ok()?;
        let (turn, end) = oneshot::channel();
        spawn(timeout(PATIENCE, end).map(move |_| drop(permit)));
        Some(turn)
    }

    /// The heads of these keys, if a shared query has read them.
    pub(super) async fn heads(&self, subscriber: &str, routes: Vec<Route>) -> Option<Vec<Row>> {
        let bus = self.bus.clone();
        // Each subscriber gets the whole result, or no answer if the keys have too many rows.
        let read_all = |asked: Vec<(String, Vec<Route>)>| {
            try_once(async move {
                let keys = asked.iter().flat_map(|(id, all)| all.iter().map(move |it| (&**id, it)));
                let keys = Vec::from_iter(keys);
                let rows = all_open_rows(&bus, &mut bus.session().await?.conn()?, &keys).await?;
                Ok(rows.map_or_else(Vec::new, |rows| vec![rows.into(); asked.len()]))
            })
        };
        let rows = self.surveys.ask((subscriber.into(), routes.clone()), read_all).await?;
        Some(heads_among(&rows, subscriber, &Vec::from_iter(&routes)))
    }

    /// Leases the heads of a request. If it `may_share`, it is combined with other subscribers'
    /// requests, and its mark is replaced by the shared one.
    pub(super) async fn take(&self, request: &mut HeadsRequest, may_share: bool) -> Result<Taken> {
        let bytes: usize = request.heads.iter().map(|head| head.bytes).sum();
        let mut _turn = None;
        if may_share
            && bytes <= MAX_SHARED_BYTES
            && let Some((mark, taken)) =
                self.takes.ask(request.clone(), |requests| self.take_together(requests)).await
        {
            request.mark = mark;
            request.was_shared = true;
            if let Some(taken) = taken {
                return Ok(taken);
            }
            tracing::debug!("a shared claim has failed, and each subscriber goes on by itself");
            _turn = self.turn().await;
        }
        Ok(take(&self.bus, std::slice::from_ref(request)).await?.remove(0))
    }

    /// Gives all requests one token, so that one statement writes all leases. Each request gets its
    /// new mark back even after a failure, since the write may have been applied.
    async fn take_together(
        &self,
        mut requests: Vec<HeadsRequest>,
    ) -> Option<Vec<(LeaseMark, Option<Taken>)>> {
        let LeaseMark { token, since, until, .. } =
            requests.iter().map(|request| request.mark).max_by_key(|mark| mark.since)?;
        for request in &mut requests {
            request.mark = LeaseMark { token, since, until, ..request.mark };
            request.was_shared = true;
        }
        let (bus, marks) =
            (self.bus.clone(), Vec::from_iter(requests.iter().map(|request| request.mark)));
        let mut taken =
            try_once(async move { take(&bus, &requests).await }).await.into_iter().flatten();
        Some(marks.into_iter().map(|mark| (mark, taken.next())).collect())
    }
}
