//! Judges each call of a handler: "Ordered", "Fenced", "Faithful" and "Bounded".

use std::collections::{BTreeMap, HashMap, HashSet};

use relaybus::DeliveryState;
use relaybus::testing::simulation::Write;

use super::picture::{Delivery, Lease, Picture};
use super::rates::Rates;
use super::{CLOCK_ERROR, Commit, Verdict, ensure};
use crate::history::{CallEnd, Fact, Millis, Who, millis_of};
use crate::mix::Kind;

#[derive(Default)]
pub(super) struct Calls {
    /// Those that are under way, by their numbers.
    open: BTreeMap<u64, Call>,
    /// When each process was last frozen. It is the end of time while that lasts.
    frozen_until: HashMap<Who, Millis>,
    shutdowns: HashMap<Who, Millis>,
    /// For each service, the last commit in which a replay wrote.
    replayed: HashMap<usize, u64>,
    /// For each service, the latest generation in which a replay has written.
    generations: HashMap<usize, u32>,
    rates: Rates,
}

struct Call {
    who: Who,
    service: usize,
    began: Millis,
    asked_to_stop: Option<Millis>,
    /// Each with the token of its lease.
    events: Vec<(String, u128)>,
    /// The token of each route's lease.
    routes: BTreeMap<String, u128>,
    /// The token of a lease on a suspect.
    suspect: Option<u128>,
}

impl Call {
    fn lease_end(&self, picture: &Picture, route: &str) -> Option<Millis> {
        Some(picture.claims[self.routes.get(route)?].routes[route].1)
    }

    fn first_lease_end(&self, picture: &Picture) -> Millis {
        self.routes.keys().filter_map(|route| self.lease_end(picture, route)).min().unwrap()
    }
}

impl Calls {
    pub fn see(&mut self, picture: &mut Picture, at: Millis, who: Who, fact: &Fact) -> Verdict {
        match fact {
            Fact::Call { call, service, events, generation } => {
                ensure!(
                    self.generations.get(service).is_none_or(|latest| generation >= latest),
                    "Ordered",
                    "`{}` was started in the generation {generation}, which a rerun has ended",
                    events[0].0
                );
                let began = self.see_call(picture, at, who, *service, events)?;
                self.open.insert(*call, began);
            }
            Fact::Replaying { service, generation } => {
                let latest = self.generations.entry(*service).or_default();
                *latest = *generation.max(latest);
            }
            Fact::AskedToStop { call } => {
                self.open.entry(*call).and_modify(|it| it.asked_to_stop = Some(at));
            }
            Fact::Return { call, end } => {
                if let Some(call) = self.open.remove(call) {
                    self.see_return(picture, at, &call, *end)?;
                }
            }
            Fact::Died => self.open.retain(|_, call| call.who != who),
            Fact::Froze => _ = self.frozen_until.insert(who, Millis::MAX),
            Fact::Thawed => _ = self.frozen_until.insert(who, at),
            Fact::ShutdownBegins => _ = self.shutdowns.insert(who, at),
            Fact::ShutdownEnds => {
                let began = self.shutdowns.remove(&who).unwrap_or(at);
                let is_in_time =
                    at <= began + millis_of(picture.mix.grace) + 2 || self.was_frozen(who, began);
                ensure!(is_in_time, "Bounded", "`{who}` took from {began} until {at} to shut down");
            }
            _ => {}
        }
        Ok(())
    }

    /// A replay must not write while a handler runs.
    pub fn see_commit(&mut self, picture: &Picture, commit: &Commit<'_>) -> Verdict {
        for write in commit.writes {
            let Write::Delivery(id, Some(after)) = write else { continue };
            let (id, service) = picture.split(id);
            let Some(event) =
                picture.events.get(id).filter(|_| after.state == DeliveryState::Pending)
            else {
                continue;
            };
            if event.deliveries[service]
                .as_ref()
                .is_none_or(|it| it.view.state == DeliveryState::Completed)
            {
                self.replayed.insert(service, picture.commits + 1);
                let is_live = |it: &&Call| {
                    it.service == service && it.first_lease_end(picture) > commit.at + CLOCK_ERROR
                };
                let running = self.open.values().find(is_live).map(|it| &it.events[0].0);
                ensure!(
                    running.is_none(),
                    "Ordered",
                    "a replay wrote `{id}` while `{}` was running",
                    running.unwrap()
                );
            }
        }
        Ok(())
    }

    fn was_frozen(&self, who: Who, since: Millis) -> bool {
        self.frozen_until.get(&who).is_some_and(|until| *until >= since)
    }

    fn see_call(
        &mut self,
        picture: &Picture,
        at: Millis,
        who: Who,
        service: usize,
        events: &[(String, u64)],
    ) -> Result<Call, super::Violation> {
        let mut call = Call {
            who,
            service,
            began: at,
            asked_to_stop: None,
            events: Vec::new(),
            routes: BTreeMap::new(),
            suspect: None,
        };
        let mut in_this_call = HashSet::new();
        let mut leases = HashMap::<&str, Lease>::new();
        for (id, label) in events {
            let event = picture.events.get(id);
            ensure!(event.is_some(), "Atomic", "`{id}` was handled, and is not committed");
            let event = event.unwrap();
            ensure!(event.label == *label, "Faithful", "`{id}` came with the label {label}");
            ensure!(
                !event.view.is_cancelled,
                "Timers and ticks fire once",
                "`{id}` was handled after its withdrawal"
            );
            let route = event.route(id);
            if !leases.contains_key(route) {
                let lease = picture.lease_over(id, service, who).filter(|it| it.until > at);
                ensure!(lease.is_some(), "Fenced", "{who} has started `{id}` without a live lease");
                leases.extend(lease.map(|it| (route, it)));
            }
            let lease = &leases[route];
            let is_open =
                picture.delivery(id, service).is_some_and(|it| !it.view.state.is_finished());
            ensure!(is_open, "Fenced", "{who} has started `{id}`, which is finished");
            let is_after_replay =
                self.replayed.get(&service).is_none_or(|it| *it < lease.first_commit);
            ensure!(is_after_replay, "Ordered", "`{id}` runs under a lease from before a replay");

            // The delivery before it has been judged in the same way.
            let is_in_the_way =
                |(_, it): &(&str, &Delivery)| it.reopened.is_none_or(|at| at < lease.first_commit);
            if let Some((earlier, it)) = picture.up_to(id, service).skip(1).find(is_in_the_way) {
                let is_done =
                    it.succeeded_under.contains(&lease.token) || in_this_call.contains(earlier);
                ensure!(
                    is_done,
                    "Ordered",
                    "`{id}` was started before `{earlier}` had been handled"
                );
            }
            for other in self.open.values().filter(|it| it.service == service) {
                let is_beside =
                    other.lease_end(picture, route).is_some_and(|end| end > at + CLOCK_ERROR);
                ensure!(!is_beside, "Ordered", "`{id}` was started beside `{}`", other.events[0].0);
            }
            in_this_call.insert(id.as_str());
            call.events.push((id.clone(), lease.token));
            call.routes.insert(route.into(), lease.token);
            call.suspect = call.suspect.or(lease.is_suspect.then_some(lease.token));
        }
        self.see_bounds(picture, &call)?;
        self.see_rates(picture, &call)?;
        Ok(call)
    }

    fn see_bounds(&self, picture: &Picture, call: &Call) -> Verdict {
        let (service, id) = (&picture.mix.services[call.service], &call.events[0].0);
        let beside = self.open.values().filter(|it| it.who == call.who);
        let busy = beside.clone().filter(|it| it.service == call.service).count();
        ensure!(busy < service.concurrency, "Bounded", "`{id}` was started beside {busy} others");
        ensure!(
            call.events.len() <= service.batch_size,
            "Bounded",
            "`{id}` came in a batch of {}",
            call.events.len()
        );
        for other in beside.filter(|it| it.suspect.is_some() && call.suspect.is_some()) {
            ensure!(
                other.suspect == call.suspect,
                "Isolated",
                "the suspects `{id}` and `{}` run at once",
                other.events[0].0
            );
        }
        Ok(())
    }

    fn see_rates(&mut self, picture: &Picture, call: &Call) -> Verdict {
        let is_prompt = picture.mix.services[call.service].kind == Kind::Plain
            && !self.was_frozen(call.who, call.began - CLOCK_ERROR);
        call.events.iter().try_for_each(|event| {
            let earliest = if is_prompt { call.began } else { picture.claims[&event.1].began };
            self.rates.see(picture, call.service, event, (earliest, call.began))
        })
    }

    fn see_return(&self, picture: &mut Picture, at: Millis, call: &Call, how: CallEnd) -> Verdict {
        let id = &call.events[0].0;
        if !self.was_frozen(call.who, call.began) {
            let end = call.first_lease_end(picture);
            ensure!(
                at <= end + CLOCK_ERROR,
                "Fenced",
                "the handler of `{id}` ran on after its lease ended at {end}"
            );
            let limit = millis_of(picture.mix.timeout(picture.mix.services[call.service].kind));
            ensure!(
                at <= call.began + limit + 2,
                "Bounded",
                "the handler of `{id}` ran on after its timeout"
            );
            // It has a tenth of the lease, or of the grace period, to obey.
            let notice = millis_of(picture.mix.lease.min(picture.mix.grace)) / 10;
            let is_cut_short = how == CallEnd::Dropped && at < call.began + limit;
            ensure!(
                !is_cut_short || call.asked_to_stop.is_some_and(|asked| asked + notice <= at + 2),
                "Fenced",
                "the handler of `{id}` was dropped, and had been asked to stop at {:?}",
                call.asked_to_stop
            );
        }
        for (id, token) in &call.events {
            let Some(delivery) = picture.delivery_mut(id, call.service) else { continue };
            match how {
                CallEnd::Success => delivery.succeeded_under.push(*token),
                CallEnd::Failure | CallEnd::Dropped => delivery.failed_under.push(*token),
                CallEnd::PutOff => {}
            }
        }
        Ok(())
    }
}
