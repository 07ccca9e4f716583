//! Judges the rate limits of "Tenants take turns, and limits hold".
//!
//! A limit counts the moments at which workers begin deliveries. That is the call of a plain handler. Any other call may
//! follow its start by the beginning of a transaction or by other calls, so its start is only known to lie between its
//! lease and itself. A limit is broken if too many starts lie within one period wherever they are in their spans.

use std::collections::{HashMap, HashSet, VecDeque};

use super::picture::Picture;
use super::{CLOCK_ERROR, Verdict, ensure};
use crate::history::Millis;

const PERIOD: Millis = 1000;

#[derive(Default)]
pub(super) struct Rates {
    /// The events that have been started, each with the token of that lease. To call one again is no new start.
    started: HashSet<(String, u128)>,
    /// For a service, and for each of its tenants, the earliest possible time of each start of the last period.
    starts: HashMap<(usize, Option<String>), VecDeque<Millis>>,
}

impl Rates {
    /// Sees an event in a call, whose start lay between these two times.
    pub fn see(
        &mut self,
        picture: &Picture,
        service: usize,
        (id, token): &(String, u128),
        (earliest, latest): (Millis, Millis),
    ) -> Verdict {
        let terms = &picture.mix.services[service];
        if terms.rate.or(terms.tenant_rate).is_none() || !self.started.insert((id.clone(), *token))
        {
            return Ok(());
        }
        let tenant = picture.events[id].view.tenant.clone();
        let of_tenant = terms.tenant_rate.filter(|_| tenant.is_some());
        let since = latest - PERIOD + CLOCK_ERROR;
        for (rate, scope) in [(terms.rate, None), (of_tenant, tenant)] {
            let Some(rate) = rate else { continue };
            let starts = self.starts.entry((service, scope)).or_default();
            starts.push_back(earliest);
            starts.retain(|it| *it > since);
            ensure!(
                starts.len() <= rate as usize,
                "Tenants take turns, and limits hold",
                "`{id}` came after {rate} starts of a {:?} handler since {since}",
                terms.kind
            );
        }
        Ok(())
    }
}
