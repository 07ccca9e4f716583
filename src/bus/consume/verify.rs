//! Making sure, after the lease, that each head is still first, and reading the run behind it.
//!
//! Between the survey and the lease, an operator may requeue an earlier dead letter of the key, and
//! another worker may lease that. Both workers would then run the key at once. So each reads the
//! key again *after* its own lease, and gives way if a row is earlier than its head, or if any
//! other row is leased. Of two racing claims, the one that reads later sees the other's lease.
//! `faults::claims::a_claim_gives_way_to_a_letter_that_was_requeued_under_it` stages this.
//!
//! A [fresh](Row::is_fresh) head needs no such read, since the guard of its lease has shown that
//! nobody requeued it.

use std::collections::{BTreeSet, HashMap};

use uuid::Uuid;

use super::leases::RunLease;
use super::survey::Survey;
use crate::common::session::Conn;
use crate::store::{LeaseMark, Route, Row};
use crate::worker::Budget;
use crate::{RelayBus, Result};

/// Keys count as shallow if their unfinished rows number fewer than two for each key, plus this
/// many.
const SHALLOW_ROWS: usize = 32;

/// The unfinished rows of these keys, sorted by subscriber, key and sequence. The result may
/// include one subscriber's rows for a key that only another asked for. Returns `None` unless the
/// keys are shallow.
pub(super) async fn all_open_rows<S: Send + 'static>(
    bus: &RelayBus<S>,
    conn: &mut Conn<'_, S>,
    keys: &[(&str, &Route)],
) -> Result<Option<Vec<Row>>> {
    let keyed = keys.iter().copied().filter(|(_, route)| route.is_keyed());
    let (subscribers, routes): (BTreeSet<_>, BTreeSet<_>) = keyed.unzip();
    if routes.is_empty() {
        return Ok(Some(Vec::new()));
    }
    let (subscribers, routes) = (Vec::from_iter(subscribers), Vec::from_iter(routes));
    let limit = 2 * keys.len() + SHALLOW_ROWS;
    let rows = bus.store().open_rows(conn, &subscribers, &routes, limit).await?;
    Ok((rows.len() < limit).then_some(rows))
}

/// Picks the heads of one subscriber's keys out of [`all_open_rows`].
pub(super) fn heads_among(open: &[Row], subscriber: &str, keys: &[&Route]) -> Vec<Row> {
    let own = open.iter().filter(|row| row.subscriber == subscriber && keys.contains(&row.route()));
    let mut heads = Vec::from_iter(own.cloned());
    heads.dedup_by(|later, head| later.route() == head.route());
    heads
}

/// For each subscriber, the first rows of each key that no other claim holds.
#[derive(Default)]
pub(super) struct KeyPrefixes(HashMap<String, HashMap<Route, Vec<Row>>>);

#[derive(Default)]
pub(super) struct Verified {
    pub runs: Vec<Vec<Row>>,
    /// The heads that must give way.
    pub contested: Vec<Row>,
}

impl KeyPrefixes {
    /// Reads the first rows of each leased key, and any other leases on it. If the keys
    /// `may_be_shallow`, it first tries to read all their rows, which answers both questions in one
    /// query. Each subscriber's heads must be adjacent in `leased`.
    pub async fn read<S: Send + 'static>(
        bus: &RelayBus<S>,
        conn: &mut Conn<'_, S>,
        leased: &[(&Row, LeaseMark)],
        may_be_shallow: bool,
    ) -> Result<Self> {
        let heads = Vec::from_iter(leased.iter().filter(|(head, _)| !head.stands_alone()));
        let keys = Vec::from_iter(heads.iter().map(|(head, _)| (&*head.subscriber, head.route())));
        let mut key_prefixes = Self::default();
        let Some((_, LeaseMark { token, .. })) = heads.first() else { return Ok(key_prefixes) };
        if may_be_shallow && let Some(whole) = all_open_rows(bus, conn, &keys).await? {
            let running = whole.iter().filter(|row| row.running().is_some()).cloned().collect();
            key_prefixes.add(whole, running, *token);
            return Ok(key_prefixes);
        }
        let are_of_one = |a: &&(&Row, _), b: &&(&Row, _)| a.0.subscriber == b.0.subscriber;
        for own in Vec::from_iter(heads.chunk_by(are_of_one)) {
            let (first, mark) = own[0];
            let (own, routes): (Vec<_>, Vec<_>) = own.iter().map(|it| (it.0, it.0.route())).unzip();
            let prefixes = bus.store().prefixes(conn, &own, mark.span).await?;
            let running = bus.store().leased(conn, &first.subscriber, &routes).await?;
            key_prefixes.add(prefixes, running, *token);
        }
        Ok(key_prefixes)
    }

    fn add(&mut self, rows: Vec<Row>, running: Vec<Row>, token: Uuid) {
        for row in rows {
            self.of(&row).entry(row.route().clone()).or_default().push(row);
        }
        for row in running.iter().filter(|row| !row.is_held_by(token)) {
            self.of(row).remove(row.route());
        }
    }

    fn of(&mut self, row: &Row) -> &mut HashMap<Route, Vec<Row>> {
        self.0.entry(row.subscriber.clone()).or_default()
    }

    /// Builds a run for each of one subscriber's heads that is still first in its key, with as many
    /// followers as may run with it. The other heads are contested.
    pub fn verify(
        &mut self,
        leased: &[&Row],
        mark: LeaseMark,
        survey: &Survey,
        budget: Budget,
    ) -> Verified {
        let mut verified = Verified::default();
        let mut spare_bytes = budget.bytes.saturating_sub(leased.iter().map(|row| row.bytes).sum());
        for &head in leased {
            if head.stands_alone() {
                verified.runs.push(vec![head.clone()]);
                continue;
            }
            let mut rows = self.of(head).remove(head.route()).unwrap_or_default();
            if !rows.first().is_some_and(|first| first.is_held_by(mark.token)) {
                verified.contested.push(head.clone());
                continue;
            }
            rows.truncate(RunLease::of(head, mark).mark.span);
            let mut room = spare_bytes.min(budget.bytes_per_run);
            let mut length = 1;
            for row in &rows[1..] {
                // A delayed row needs a lease of its own, so that a cancellation conflicts with it.
                let may_follow = survey.is_runnable(row)
                    && row.suspicion() == head.suspicion()
                    && !row.delayed
                    && (row.tenant == head.tenant || !survey.takeable.by_tenant);
                if !may_follow || row.bytes > room {
                    break;
                }
                length += 1;
                room -= row.bytes;
                spare_bytes -= row.bytes;
            }
            rows.truncate(length);
            verified.runs.push(rows);
        }
        verified
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The length of the run under `a1`, if its key begins with these rows, or 0 if it gives way.
    fn run_length(prefix: Vec<Row>, bytes: usize) -> usize {
        let head = Row::example("a1").leased(1, 3);
        let budget = Budget::example(9, bytes);
        let mut key_prefixes = KeyPrefixes::default();
        key_prefixes.add(prefix, Vec::new(), head.lease.unwrap().token);
        let survey = Survey::example("", Vec::new());
        let verified = key_prefixes.verify(&[&head], head.lease.unwrap(), &survey, budget);
        assert_eq!(verified.runs.len() + verified.contested.len(), 1);
        verified.runs.first().map_or(0, Vec::len)
    }

    #[test]
    fn a_run_ends_at_its_span_its_bytes_or_a_row_that_may_not_follow() {
        let ours = || Row::example("a1").leased(1, 3);
        let with = |third| vec![ours(), Row::example("a2"), third, Row::example("a4")];
        let third = || Row::example("a3");
        assert_eq!(run_length(with(third()), 99), 3);
        assert_eq!(run_length(with(third()), 29), 2);
        assert_eq!(run_length(with(Row { delayed: true, ..third() }), 99), 2);
        assert_eq!(run_length(with(Row { suspect: true, ..third() }), 99), 2);
        assert_eq!(run_length(with(Row { event_type: "memo".into(), ..third() }), 99), 2);
        assert_eq!(
            run_length(vec![Row::example("a0"), ours()], 99),
            0,
            "a requeued letter is first"
        );
    }
}
