//! Reading the front of many keys at once, without reading their backlogs.

use std::collections::BTreeMap;

use mongodb::ClientSession;
use mongodb::bson::{Document, doc};

use super::deliveries::{any_of, first_rows, using};
use super::documents::{RowDocument, salvage_row};
use super::{MongoStore, indexes};
use crate::Result;
use crate::mongo::{collect_salvaging, int, probe_size};
use crate::store::{EXACT_PREFIXES, Route, Row, UpTo};

type Conn<'s> = crate::common::session::Conn<'s, ClientSession>;

impl MongoStore {
    pub(super) async fn skip_to_heads(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        keys: &[UpTo<'_>],
    ) -> Result<Vec<Row>> {
        let routes = any_of(&Vec::from_iter(keys.iter().map(|key| key.route)));
        // In just this form, the server reads one index key for each route.
        let pipeline = vec![
            doc! { "$match": { "subscriber": subscriber, "open": true, "route": routes } },
            doc! { "$sort": { "route": 1, "sequence": 1 } },
            doc! { "$group": { "_id": "$route", "value": { "$first": "$$ROOT" } } },
            doc! { "$replaceWith": "$value" },
            doc! { "$unset": "failures" },
        ];
        let heads = self.open_pipeline::<RowDocument>(conn, pipeline, indexes::order()).await?;
        collect_salvaging(heads, conn.session, salvage_row).await
    }

    pub(super) async fn probe_heads(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        keys: &[UpTo<'_>],
    ) -> Result<Vec<Row>> {
        let order = doc! { "route": 1, "sequence": 1 };
        self.probe(conn, keys.to_vec(), indexes::order(), order, |keys| open_rows(subscriber, keys))
            .await
    }

    /// Those of the keys that have parked rows, in order.
    pub(super) async fn probe_parked(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        routes: &[&Route],
    ) -> Result<Vec<Route>> {
        let keys = Vec::from_iter(routes.iter().copied().map(UpTo::end));
        let parked = |keys: &[UpTo<'_>]| {
            let routes = any_of(&Vec::from_iter(keys.iter().map(|key| key.route)));
            doc! { "subscriber": subscriber, "lane": "parked", "route": routes }
        };
        let rows = self.probe(conn, keys, indexes::parked(), doc! { "route": 1 }, parked).await?;
        Ok(rows.into_iter().map(|row| row.target.route).collect())
    }

    /// The first row of each key. A shard cannot skip from key to key. So this reads the keys' rows in
    /// order, up to a limit, and asks again for the keys that it did not get to.
    async fn probe(
        &self,
        conn: &mut Conn<'_>,
        mut keys: Vec<UpTo<'_>>,
        index: Document,
        order: Document,
        rows_of: impl Fn(&[UpTo<'_>]) -> Document,
    ) -> Result<Vec<Row>> {
        let mut firsts = Vec::new();
        let mut limit = probe_size(keys.len());
        while !keys.is_empty() {
            let options = first_rows(limit, index.clone(), order.clone());
            let mut rows = self.find(conn, rows_of(&keys), options).await?;
            let reached = rows.get(limit - 1).map(Row::route);
            keys.retain(|key| reached.is_some_and(|reached| key.route > reached));
            rows.dedup_by(|later, first| later.route() == first.route());
            limit = probe_size(rows.len());
            firsts.append(&mut rows);
        }
        Ok(firsts)
    }

    pub(super) async fn read_prefixes(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        heads: &[&Row],
        span: usize,
    ) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        if heads.len() <= EXACT_PREFIXES {
            for head in heads {
                let filter = open_rows(subscriber, &[UpTo::end(head.route())]);
                let options =
                    first_rows(span, indexes::order(), doc! { "route": 1, "sequence": 1 });
                rows.append(&mut self.find(conn, filter, options).await?);
            }
            return Ok(rows);
        }
        // A limit applies to a whole query, so each key is bounded by a range of sequences. That
        // falls short where a subscriber skips events, and overflows only if a head is not one.
        let keys = heads.iter().map(|head| UpTo {
            route: head.route(),
            sequence: head.sequence.saturating_add(int(span) - 1),
        });
        let filter = open_rows(subscriber, &Vec::from_iter(keys));
        let most = heads.len() * span;
        let mut options = using(indexes::order());
        options.limit = Some(int(most + 1));
        rows = self.find(conn, filter, options).await?;
        rows.sort_by_key(|row| row.sequence);
        Ok(if rows.len() > most { Vec::new() } else { rows })
    }
}

/// The unfinished rows within these bounds. The server plans each branch of an `$or` by itself, so
/// keys with the same bound share one.
fn open_rows(subscriber: &str, keys: &[UpTo<'_>]) -> Document {
    let mut by_bound = BTreeMap::<i64, Vec<&Route>>::new();
    for key in keys {
        by_bound.entry(key.sequence).or_default().push(key.route);
    }
    let ranges = by_bound.into_iter().map(|(bound, routes)| {
        let route = any_of(&routes);
        let sequence = doc! { "$lte": bound };
        doc! { "subscriber": subscriber, "open": true, "route": route, "sequence": sequence }
    });
    doc! { "$or": Vec::from_iter(ranges) }
}
