//! The way back from the parked lane.
//!
//! A claim sees only the ready lane, so the head of a key must not stay parked. Whoever finishes a
//! head looks at the key *after* that write, and whoever parks looks *after* parking: one of them
//! sees the other's write. A slow sweep repairs what a crash left between two steps.

use super::RelayBus;
use crate::Result;
use crate::session::Conn;
use crate::store::{Among, Change, DeliveryState, Effect, Guard, Listing, Route, Row, UpTo};

impl<S: Send + 'static> RelayBus<S> {
    /// Moves the heads of these keys to the ready lane, and counts those that were parked.
    pub(super) async fn unpark_heads(
        &self,
        conn: &mut Conn<'_, S>,
        subscriber: &str,
        routes: &[&Route],
    ) -> Result<usize> {
        let keys: Vec<_> = routes.iter().copied().filter(|route| route.is_keyed()).collect();
        if keys.is_empty() {
            return Ok(0);
        }
        let parked = self.store().parked_routes(conn, subscriber, Among::These(&keys)).await?;
        self.unpark_heads_of_parked(conn, subscriber, &parked).await
    }

    /// For a transaction that finishes `row` and cannot look again after its commit. It moves the
    /// next row to the ready lane, and makes whoever would park that wait for the commit. If there
    /// is no next row, whoever would publish one must wait.
    pub(super) async fn unpark_next(
        &self,
        conn: &mut Conn<'_, S>,
        key: &str,
        row: &Row,
    ) -> Result<()> {
        let listing = Listing {
            route: Some(row.route().clone()),
            after: Some((row.route().clone(), row.sequence)),
            ..Listing::of(&row.subscriber, &[DeliveryState::Pending], 1)
        };
        let Some(next) = self.store().list(conn, &listing).await?.pop() else {
            return self.store().touch_key(conn, key).await;
        };
        let changes = [Effect::Unpark, Effect::Touch].map(|effect| Change {
            targets: vec![next.target.clone()],
            guard: Guard::In(DeliveryState::Pending),
            effect,
        });
        self.store().apply(conn, &changes, self.backend().clock.now()).await.map(drop)
    }

    /// Like [`unpark_heads`](Self::unpark_heads), for keys that are known to have parked rows.
    pub(super) async fn unpark_heads_of_parked(
        &self,
        conn: &mut Conn<'_, S>,
        subscriber: &str,
        routes: &[Route],
    ) -> Result<usize> {
        if routes.is_empty() {
            return Ok(0);
        }
        let heads = self
            .store()
            .heads(conn, subscriber, &Vec::from_iter(routes.iter().map(UpTo::end)))
            .await?;
        let targets =
            heads.into_iter().filter(|head| head.parked).map(|head| head.target).collect();
        let change =
            Change { targets, guard: Guard::In(DeliveryState::Pending), effect: Effect::Unpark };
        self.store().apply(conn, &[change], self.backend().clock.now()).await
    }
}
