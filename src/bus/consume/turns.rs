//! Reads the tenants' lanes round-robin.
//!
//! The tenants form a ring, in the order of their names, and each claim continues where the last
//! one ended. A page may hold many short lanes or the start of a long one, and the next page begins
//! with the next tenant. The numbers of pages and rows are bounded, so a claim costs the same for
//! any number of tenants.

use std::collections::HashSet;
use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::sync::Mutex;

use super::consumer::Consumer;
use super::survey::Takeable;
use crate::Result;
use crate::common::session::Conn;
use crate::common::task::lock;
use crate::store::Row;
use crate::worker::{Candidate, Paced};

const MAX_PAGES: usize = 16;
/// The fewest rows that a page reads from a long lane.
pub(super) const MIN_PAGE_ROWS: usize = 8;

#[derive(Default)]
pub(super) struct TenantRing(Mutex<RingPlace>);

#[derive(Default)]
struct RingPlace {
    /// The tenant whose turn was last.
    after: Option<String>,
    /// How often the ring's end has been passed since anything was admitted.
    empty_laps: u32,
}

/// What one claim has read of the ring.
#[derive(Default)]
pub(super) struct TenantPages {
    pub rows: Vec<Row>,
    /// The last tenant that was read, or `None` if the read covered the whole ring.
    pub stopped_at: Option<String>,
    /// Whether any page was full.
    pub is_full: bool,
    /// Whether the ready lane was full, so that its rows should move to their tenants' lanes.
    pub needs_sorting: bool,
    has_passed_end: bool,
}

impl TenantRing {
    /// Reads about `wanted` keys, for a claim that may take `items` deliveries.
    pub async fn read<S: Send + 'static>(
        &self,
        consumer: &Consumer<S>,
        conn: &mut Conn<'_, S>,
        takeable: &Takeable,
        wanted: usize,
        items: usize,
    ) -> Result<TenantPages> {
        let after = lock(&self.0).after.clone();
        let least = (wanted / MAX_PAGES).max(MIN_PAGE_ROWS);
        let (most_routes, most_rows) = (wanted * 3 / 2, 2 * wanted.max(items));
        let mut pages = TenantPages { has_passed_end: after.is_none(), ..TenantPages::default() };
        let mut routes = HashSet::new();
        let mut from = after.clone();
        let mut through = Unbounded;
        let mut limit = least;
        for _ in 0..MAX_PAGES {
            let tenants = (from.as_deref().map_or(Unbounded, Excluded), through);
            let page = takeable.scan_tenants(consumer, conn, tenants, limit).await?;
            let last =
                page.last().filter(|_| page.len() >= limit).map(|row| row.tenant_name().to_owned());
            let is_shallow = page.chunk_by(|a, b| a.tenant == b.tenant).count() > 2;
            routes.extend(page.iter().map(|row| row.route().clone()));
            pages.rows.extend(page);
            pages.is_full |= last.is_some();
            match (last, &after) {
                (None, Some(after)) if !pages.has_passed_end => {
                    (from, through) = (None, Included(after.as_str()));
                    pages.has_passed_end = true;
                }
                (Some(last), _) if through != Bound::Included(last.as_str()) => {
                    pages.stopped_at = Some(last.clone());
                    from = Some(last);
                }
                _ => return Ok(TenantPages { stopped_at: None, ..pages }),
            }
            if pages.stopped_at.is_some()
                && (routes.len() >= most_routes || pages.rows.len() >= most_rows)
            {
                break;
            }
            let lacking =
                most_routes.saturating_sub(routes.len()) * pages.rows.len() / routes.len().max(1);
            let room = most_rows.saturating_sub(pages.rows.len());
            limit = if is_shallow { lacking.min(room).max(least) } else { least };
        }
        Ok(pages)
    }

    /// Sorts the candidates in ring order, beginning with the tenant whose turn is next.
    pub fn arrange(&self, candidates: &mut [Candidate<&Row>]) {
        let after = lock(&self.0).after.clone();
        candidates.sort_by_key(|it| rank(it.item.tenant_name(), after.as_deref()));
    }

    /// Advances the ring's cursor after a claim. If the claim was cut short, the tenants that it
    /// read but did not serve are next.
    pub fn advance(&self, pages: &TenantPages, chosen: &Paced<&Row>) {
        let admitted = &chosen.admitted.items;
        let mut place = lock(&self.0);
        let served = admitted.last().map(|row| row.tenant_name());
        let tenants = HashSet::<&str>::from_iter(admitted.iter().map(|row| row.tenant_name()));
        let is_in_first_round =
            chosen.has_left_tenants_out || chosen.is_cut_short() && tenants.len() == admitted.len();
        let next = match pages.stopped_at.as_deref() {
            None => served,
            Some(read) if is_in_first_round => served.map(|served| {
                std::cmp::min_by_key(served, read, |tenant| rank(tenant, place.after.as_deref()))
            }),
            read => read,
        };
        if let Some(next) = next {
            place.after = Some(next.into());
        }
        place.empty_laps = match served {
            Some(_) => 0,
            None => place.empty_laps.saturating_add(pages.has_passed_end.into()),
        };
    }

    /// Whether claims have covered the whole ring without admitting anything. If so, the count of
    /// empty laps is reset.
    pub fn take_rest(&self) -> bool {
        let mut place = lock(&self.0);
        let may_rest = place.empty_laps >= 2;
        if may_rest {
            place.empty_laps = 0;
        }
        may_rest
    }
}

/// Orders the tenants as their turns come.
fn rank<'t>(tenant: &'t str, after: Option<&str>) -> (bool, &'t str) {
    (Some(tenant) <= after, tenant)
}
