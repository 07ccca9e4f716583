//! Reads the first rows of many keys at once, without reading their backlogs.

use std::collections::BTreeMap;

use mongodb::bson::{Document, doc};

use super::deliveries::{any_of, first_rows, pending_after, using};
use super::documents::{RowDocument, salvage_row};
use super::{Conn, MongoStore, indexes};
use crate::Result;
use crate::mongo::{collect_salvaging, int, probe_size};
use crate::store::{DeliveryQueries, EXACT_PREFIXES, Route, RoutePage, Row, UpTo};

const PROBES_A_PAGE: usize = 8;

impl MongoStore {
    /// The first row of each route.
    pub(super) async fn skip_to_firsts(
        &self,
        conn: &mut Conn<'_>,
        filter: Document,
        index: Document,
        limit: usize,
    ) -> Result<Vec<Row>> {
        // Only with exactly this pipeline does the server skip through the index, reading one entry
        // for each route, in route order.
        let pipeline = vec![
            doc! { "$match": filter },
            doc! { "$sort": key_order() },
            doc! { "$group": { "_id": "$route", "value": { "$first": "$$ROOT" } } },
            doc! { "$limit": int(limit) },
            doc! { "$replaceWith": "$value" },
            doc! { "$unset": "failures" },
        ];
        let firsts = self.open_pipeline::<RowDocument>(conn, pipeline, index).await?;
        collect_salvaging(firsts, conn.session, salvage_row).await
    }

    /// The first pending row of each route, on a sharded cluster. A shard cannot skip from route to
    /// route in the index, so this reads a batch of rows, and starts the next query after the
    /// batch's last route.
    pub(super) async fn probe_pending(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        after: &str,
        limit: usize,
    ) -> Result<RoutePage> {
        let mut page = RoutePage { rows: Vec::new(), is_last: false };
        let mut size = probe_size(0);
        for _ in 0..PROBES_A_PAGE {
            let after = page.rows.last().map_or(after, |row| row.route().as_str());
            let options = first_rows(size, indexes::state(), key_order());
            let mut rows = self.find(conn, pending_after(subscriber, after), options).await?;
            page.is_last = rows.len() < size;
            rows.dedup_by(|later, first| later.route() == first.route());
            page.rows.append(&mut rows);
            if page.is_last || page.rows.len() >= limit {
                break;
            }
            size = probe_size(page.rows.len()).min(limit - page.rows.len());
        }
        Ok(page)
    }

    /// The head of each key. A shard cannot skip from key to key. So this reads the keys' rows in
    /// order, up to a limit, and asks again for the keys that it did not get to.
    pub(super) async fn probe_heads(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        keys: &[UpTo<'_>],
    ) -> Result<Vec<Row>> {
        let mut keys = keys.to_vec();
        let mut firsts = Vec::new();
        let mut limit = probe_size(keys.len());
        while !keys.is_empty() {
            let options = first_rows(limit, indexes::order(), key_order());
            let mut rows = self.find(conn, open_rows(subscriber, &keys, "$lte"), options).await?;
            let reached = rows.get(limit - 1).map(Row::route);
            keys.retain(|key| reached.is_some_and(|reached| key.route > reached));
            rows.dedup_by(|later, first| later.route() == first.route());
            limit = probe_size(rows.len());
            firsts.append(&mut rows);
        }
        Ok(firsts)
    }

    /// Reads the first `span` unfinished rows of each head's key in one query. A limit applies to
    /// the whole query, so each key is bounded by a range of sequence numbers instead. That range
    /// holds fewer than `span` rows if the subscriber does not get every event of the key. It holds
    /// more only if a supposed head has an earlier row.
    pub(super) async fn read_prefixes(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        heads: &[&Row],
        span: usize,
    ) -> Result<Vec<Row>> {
        let keys = Vec::from_iter(heads.iter().map(|head| UpTo {
            route: head.route(),
            sequence: head.sequence.saturating_add(int(span) - 1),
        }));
        let most = heads.len() * span;
        let mut options = using(indexes::order());
        options.limit = Some(int(most + 1));
        let filter = open_rows(subscriber, &keys, "$lte");
        let mut rows = self.find(conn, filter, options).await?;
        if rows.len() > most {
            rows.clear();
        }
        rows.sort_by_key(|row| row.sequence);
        if heads.len() <= EXACT_PREFIXES {
            self.complete_prefixes(conn, subscriber, keys, span, &mut rows).await?;
        }
        Ok(rows)
    }

    /// Reads again, with one query each, the keys whose sequence range may not have returned their
    /// first `span` rows.
    async fn complete_prefixes(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        mut keys: Vec<UpTo<'_>>,
        span: usize,
        rows: &mut Vec<Row>,
    ) -> Result<()> {
        let count = |key: &UpTo<'_>| rows.iter().filter(|row| row.route() == key.route).count();
        keys.retain(|key| count(key) != span);
        if keys.is_empty() {
            return Ok(());
        }
        if keys.iter().all(|key| (1..span).contains(&count(key))) {
            let mut options = using(indexes::order());
            options.limit = Some(1);
            if self.find(conn, open_rows(subscriber, &keys, "$gt"), options).await?.is_empty() {
                return Ok(());
            }
        }
        for key in keys {
            rows.retain(|row| row.route() != key.route);
            rows.append(&mut self.open_rows(conn, &[subscriber], &[key.route], span).await?);
        }
        Ok(())
    }
}

fn key_order() -> Document {
    doc! { "route": 1, "sequence": 1 }
}

/// A filter for each key's unfinished rows whose sequence satisfies `comparison` with the key's
/// bound. The server plans each branch of an `$or` separately, so keys with the same bound share a
/// branch.
fn open_rows(subscriber: &str, keys: &[UpTo<'_>], comparison: &str) -> Document {
    let mut by_bound = BTreeMap::<i64, Vec<&Route>>::new();
    for key in keys {
        by_bound.entry(key.sequence).or_default().push(key.route);
    }
    let ranges = by_bound.into_iter().map(|(bound, routes)| {
        let route = any_of(&routes);
        let sequence = doc! { comparison: bound };
        doc! { "subscriber": subscriber, "open": true, "route": route, "sequence": sequence }
    });
    doc! { "$or": Vec::from_iter(ranges) }
}
