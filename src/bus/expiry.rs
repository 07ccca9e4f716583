//! Takes back expired leases, for recovery and for a replay. Every delivery that an expired lease
//! covered becomes a suspect.

use std::collections::{BTreeMap, HashMap};

use uuid::Uuid;

use super::RelayBus;
use super::lanes::Lanes;
use crate::Result;
use crate::common::clock::Timestamp;
use crate::common::session::Conn;
use crate::store::{Change, DeliveryState, EXACT_PREFIXES, Effect, FreedKeys, Guard, Row};

/// How many heads were taken back.
#[derive(Default)]
pub(super) struct TakenBack {
    pub pending: usize,
    pub dead: usize,
}

/// Groups expired heads into batches that are taken back together. A lease that covers followers
/// can cost a query of its own, so such heads come last, in small batches.
pub(super) fn portions<'r>(heads: impl IntoIterator<Item = &'r Row>) -> Vec<Vec<&'r Row>> {
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for head in heads {
        // Each session gets its own batches, so that one which could not be killed, and still locks
        // its rows, does not block the others.
        alike.entry((span(head), session_of(head), head.suspect)).or_default().push(head);
    }
    let portions = alike.iter().flat_map(|((span, ..), heads)| {
        heads.chunks(if *span > 1 { EXACT_PREFIXES } else { heads.len() })
    });
    portions.map(<[_]>::to_vec).collect()
}

pub(super) fn session_of(head: &Row) -> Option<Uuid> {
    head.lease?.session
}

fn span(head: &Row) -> usize {
    head.lease.map_or(1, |lease| lease.span)
}

impl<S: Send + 'static> RelayBus<S> {
    /// Ends the leases of one batch from [`portions`], unless they have been renewed. It adds to
    /// `taken` after each write, so that the counts survive if a later step fails.
    pub(super) async fn take_back(
        &self,
        conn: &mut Conn<'_, S>,
        heads: &[&Row],
        now: Timestamp,
        effect_on: impl Fn(&Row, &mut FreedKeys) -> Effect,
        taken: &mut TakenBack,
    ) -> Result<()> {
        let Some(first) = heads.first() else { return Ok(()) };
        // Mark the followers first. Once a head's lease is removed, nothing records which rows it
        // covered.
        if span(first) > 1 {
            self.suspect_followers(conn, heads, now).await?;
        }
        let lanes = Lanes::of(self, &first.subscriber);
        let mut freed = lanes.freed_keys();
        let changes = Change::group(heads.iter().filter_map(|head| {
            let guard = Guard::ExpiredHolder(head.lease?.token);
            Some((head.target.clone(), guard, effect_on(head, &mut freed)))
        }));
        let (dead, pending): (Vec<_>, Vec<_>) =
            changes.into_iter().partition(|change| matches!(change.effect, Effect::Finish(_)));
        taken.pending += self.store().apply(conn, &pending, now).await?;
        taken.dead += self.store().apply(conn, &dead, now).await?;
        lanes.unpark(conn, freed).await
    }

    async fn suspect_followers(
        &self,
        conn: &mut Conn<'_, S>,
        heads: &[&Row],
        now: Timestamp,
    ) -> Result<()> {
        let mut prefixes = HashMap::<_, Vec<Row>>::new();
        for row in self.store().prefixes(conn, heads, span(heads[0])).await? {
            prefixes.entry(row.route().clone()).or_default().push(row);
        }
        let covered = heads.iter().filter_map(|head| {
            let rows = prefixes.get(head.route())?;
            let token = head.lease?.token;
            // Skip the key if its expired lease is gone by now, since the rows that were read may
            // be ones that the lease never covered.
            let at = rows.iter().position(|row| row.is_held_by(token) && !row.is_live(now))?;
            // Stop at a delayed follower. No run includes it or the rows behind it, and marking it
            // as a suspect would prevent its cancellation.
            Some(rows[at + 1..].iter().take_while(|row| !row.delayed))
        });
        let change = Change {
            targets: covered.flatten().map(|row| row.target.clone()).collect(),
            guard: Guard::In(DeliveryState::Pending),
            effect: Effect::Suspect { again: heads[0].suspect },
        };
        self.store().apply(conn, &[change], now).await.map(drop)
    }
}
