//! Making sure, after the lease, that each head is still first, and reading the run behind it.
//!
//! Between the survey and the lease, an operator may requeue an earlier dead letter of the key, and
//! another worker may lease that. Both workers would then run the key at once. So each reads the key
//! again *after* its own lease, and gives way if a row is earlier than its head, or if any other row is
//! leased. Of two racing claims, the one that reads later sees the other's lease.
//! `faults::claims::a_claim_gives_way_to_a_letter_that_was_requeued_under_it` stages this.

use std::collections::HashMap;

use super::consumer::Consumer;
use super::leases::RunLease;
use super::survey::Survey;
use crate::Result;
use crate::common::session::Conn;
use crate::store::{LeaseMark, Route, Row};
use crate::worker::Budget;

const SHALLOW_ROWS: usize = 32;

/// The first rows of each key that no other claim holds.
pub(super) struct Fronts(HashMap<Route, Vec<Row>>);

#[derive(Default)]
pub(super) struct Verified<'r> {
    pub runs: Vec<Vec<Row>>,
    /// The heads that must give way.
    pub contested: Vec<&'r Row>,
}

impl Fronts {
    /// Keys that `may_be_shallow` are first read whole, which answers both questions at once.
    pub async fn read<S: Send + 'static>(
        consumer: &Consumer<S>,
        conn: &mut Conn<'_, S>,
        leased: &[&Row],
        mark: LeaseMark,
        may_be_shallow: bool,
    ) -> Result<Self> {
        let heads: Vec<_> = leased.iter().copied().filter(|row| row.route().is_keyed()).collect();
        if heads.is_empty() {
            return Ok(Self(HashMap::new()));
        }
        let store = consumer.bus.store();
        let routes: Vec<_> = heads.iter().map(|head| head.route()).collect();
        if may_be_shallow {
            let limit = 2 * heads.len() + SHALLOW_ROWS;
            let whole = store.open_rows(conn, consumer.id(), &routes, limit).await?;
            if whole.len() < limit {
                let running = whole.iter().filter(|row| row.running().is_some()).cloned().collect();
                return Ok(Self::of(whole, running, mark));
            }
        }
        let prefixes = store.prefixes(conn, &heads, mark.span).await?;
        Ok(Self::of(prefixes, store.leased(conn, consumer.id(), &routes).await?, mark))
    }

    fn of(rows: Vec<Row>, running: Vec<Row>, mark: LeaseMark) -> Self {
        let mut fronts = HashMap::<Route, Vec<Row>>::new();
        for row in rows {
            fronts.entry(row.route().clone()).or_default().push(row);
        }
        for row in running.iter().filter(|row| !row.is_held_by(mark.token)) {
            fronts.remove(row.route());
        }
        Self(fronts)
    }

    /// Gives each head that is still first as many followers as may run with it.
    pub fn verify<'r>(
        mut self,
        leased: &[&'r Row],
        mark: LeaseMark,
        survey: &Survey,
        budget: Budget,
    ) -> Verified<'r> {
        let mut verified = Verified::default();
        let mut spare_bytes = budget.bytes.saturating_sub(leased.iter().map(|row| row.bytes).sum());
        for head in leased {
            if !head.route().is_keyed() {
                verified.runs.push(vec![(*head).clone()]);
                continue;
            }
            let mut rows = self.0.remove(head.route()).unwrap_or_default();
            if !rows.first().is_some_and(|first| first.is_held_by(mark.token)) {
                verified.contested.push(head);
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
    fn run_length(front: Vec<Row>, bytes: usize) -> usize {
        let head = Row::example("a1").leased(1, 3);
        let budget = Budget::example(9, bytes);
        let fronts = Fronts(HashMap::from([(head.route().clone(), front)]));
        let survey = Survey::example("", Vec::new());
        let verified = fronts.verify(&[&head], head.lease.unwrap(), &survey, budget);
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
