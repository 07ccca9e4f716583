//! The events and deliveries that have been committed, and what the judges remember of each.

use std::collections::{BTreeMap, HashMap};

use relaybus::DeliveryState;
use relaybus::testing::simulation::{DeliverySeen, EventView, Write};

use super::Commit;
use crate::app::Body;
use crate::history::{Millis, Who, millis_at};
use crate::mix::Mix;

pub struct Picture {
    pub mix: Mix,
    pub events: HashMap<String, Event>,
    /// For each service, the unfinished deliveries of each route, by their sequence. They are named by their event.
    pub(super) unfinished: Vec<BTreeMap<String, BTreeMap<i64, String>>>,
    /// By their tokens.
    pub(super) claims: HashMap<u128, Claim>,
    /// How many commits there have been. It orders what happens within one millisecond.
    pub(super) commits: u64,
    /// For each service, when it last got anywhere with each tenant.
    pub(super) progress: Vec<HashMap<Option<String>, Millis>>,
    pub(super) last_outage: Option<Millis>,
    /// How many events have ever been committed.
    pub committed_events: u64,
}

pub struct Event {
    pub view: EventView,
    pub label: u64,
    pub committed_at: Millis,
    /// For each service.
    pub deliveries: Vec<Option<Delivery>>,
}

pub struct Delivery {
    pub view: DeliverySeen,
    /// The last commit that brought it back, or in which a replay added it.
    pub reopened: Option<u64>,
    /// The tokens under which its handler has succeeded, and has failed.
    pub succeeded_under: Vec<u128>,
    pub failed_under: Vec<u128>,
}

/// The leases that share a token.
pub(super) struct Claim {
    pub holder: Who,
    /// When the first of them was stored.
    pub began: Millis,
    /// For each route, the commit of its first lease and the latest end of any.
    pub routes: HashMap<String, (u64, Millis)>,
}

/// A lease that is stored now.
pub(super) struct Lease {
    pub token: u128,
    pub holder: Who,
    pub first_commit: u64,
    pub until: Millis,
    pub is_suspect: bool,
}

impl Event {
    /// What its deliveries are ordered by.
    pub fn route<'e>(&'e self, id: &'e str) -> &'e str {
        self.view.key.as_deref().unwrap_or(id)
    }
}

impl Picture {
    pub(super) fn new(mix: &Mix) -> Self {
        Self {
            mix: mix.clone(),
            events: HashMap::new(),
            unfinished: vec![BTreeMap::new(); mix.services.len()],
            claims: HashMap::new(),
            commits: 0,
            progress: vec![HashMap::new(); mix.services.len()],
            last_outage: None,
            committed_events: 0,
        }
    }

    /// The event's id and the service's position in a delivery's id.
    pub(super) fn split<'i>(&self, id: &'i str) -> (&'i str, usize) {
        let (event, subscriber) = id.rsplit_once('/').unwrap();
        (event, self.mix.services.iter().position(|it| it.id == subscriber).unwrap())
    }

    pub(super) fn delivery(&self, event: &str, service: usize) -> Option<&Delivery> {
        self.events.get(event)?.deliveries[service].as_ref()
    }

    pub(super) fn delivery_mut(&mut self, event: &str, service: usize) -> Option<&mut Delivery> {
        self.events.get_mut(event)?.deliveries[service].as_mut()
    }

    /// The unfinished deliveries of an event's route up to its own, the latest first.
    pub(super) fn up_to<'p>(
        &'p self,
        id: &'p str,
        service: usize,
    ) -> impl Iterator<Item = (&'p str, &'p Delivery)> {
        let event = &self.events[id];
        let route = self.unfinished[service].get(event.route(id));
        let ids = route.into_iter().flat_map(|it| it.range(..=event.view.sequence).rev());
        ids.map(move |(_, id)| (id.as_str(), self.delivery(id, service).unwrap()))
    }

    /// The lease that a process has on a delivery, or on an earlier one of its route.
    pub(super) fn lease_over(&self, id: &str, service: usize, who: Who) -> Option<Lease> {
        let route = self.events[id].route(id);
        self.up_to(id, service)
            .find_map(|(_, it)| self.lease_of(route, it).filter(|it| it.holder == who))
    }

    pub(super) fn lease_of(&self, route: &str, delivery: &Delivery) -> Option<Lease> {
        let (token, until) = delivery.view.lease?;
        let Claim { holder, routes, .. } = &self.claims[&token];
        let (first_commit, until) = (routes[route].0, millis_at(until));
        Some(Lease {
            token,
            holder: *holder,
            first_commit,
            until,
            is_suspect: delivery.view.is_suspect,
        })
    }

    pub fn deliveries_of(&self, service: usize) -> impl Iterator<Item = (&Event, &Delivery)> {
        self.events
            .values()
            .filter_map(move |event| Some((event, event.deliveries[service].as_ref()?)))
    }

    /// The first unfinished delivery of each route.
    pub fn heads(&self, service: usize) -> impl Iterator<Item = (&str, &Event, &Delivery)> {
        self.unfinished[service].values().filter_map(move |route| {
            let id = route.values().next()?;
            Some((id.as_str(), &self.events[id], self.delivery(id, service)?))
        })
    }

    pub fn backlog(&self) -> u64 {
        self.unfinished.iter().flat_map(BTreeMap::values).map(|route| route.len() as u64).sum()
    }

    pub(super) fn has_dead_letters(&self) -> bool {
        let is_dead = |(event, it): (&Event, &Delivery)| {
            matches!(it.view.state, DeliveryState::Dead | DeliveryState::Held)
                && !event.view.is_cancelled
        };
        (0..self.mix.services.len()).any(|service| self.deliveries_of(service).any(is_dead))
    }

    pub(super) fn apply(&mut self, commit: &Commit<'_>) {
        self.commits += 1;
        for write in commit.writes {
            match write {
                Write::Event(id, Some(view)) => self.apply_event(id, view, commit.at),
                Write::Delivery(id, view) => self.apply_delivery(id, view.as_ref(), commit),
                _ => {}
            }
        }
        for write in commit.writes {
            if let Write::Event(id, None) = write {
                self.events.remove(id);
            }
        }
    }

    fn apply_event(&mut self, id: &str, view: &EventView, at: Millis) {
        if let Some(known) = self.events.get_mut(id) {
            known.view = view.clone();
            return;
        }
        let deliveries = self.mix.services.iter().map(|_| None).collect();
        self.events.insert(
            id.into(),
            Event { view: view.clone(), label: label_of(view), committed_at: at, deliveries },
        );
        self.committed_events += 1;
    }

    fn apply_delivery(&mut self, id: &str, view: Option<&DeliverySeen>, commit: &Commit<'_>) {
        let (id, service) = self.split(id);
        let Event { view: event, deliveries, committed_at, .. } = self.events.get_mut(id).unwrap();
        let route = event.key.as_deref().unwrap_or(id);
        let before = deliveries[service].take();
        let was_open = before.as_ref().is_some_and(|it| !it.view.state.is_finished());
        let is_open = view.is_some_and(|it| !it.state.is_finished());
        let routes = &mut self.unfinished[service];
        if is_open && !was_open {
            routes.entry(route.into()).or_default().insert(event.sequence, id.into());
        } else if was_open && !is_open {
            let open = routes.get_mut(route).unwrap();
            open.remove(&event.sequence);
            if open.is_empty() {
                routes.remove(route);
            }
        }
        let Some(view) = view.cloned() else { return };
        if let Some((token, until)) = view.lease {
            let claim = self.claims.entry(token).or_insert_with(|| Claim {
                holder: commit.who,
                began: commit.at,
                routes: HashMap::new(),
            });
            let (_, latest) = claim.routes.entry(route.into()).or_insert((self.commits, 0));
            *latest = millis_at(until).max(*latest);
        }
        let has_moved =
            |it: &Delivery| (it.view.attempts, it.view.due_at) != (view.attempts, view.due_at);
        if was_open && (!is_open || before.as_ref().is_some_and(has_moved)) {
            self.progress[service].insert(event.tenant.clone(), commit.at);
        }
        let is_reopened = is_open && !was_open && (before.is_some() || *committed_at < commit.at);
        let reopened =
            is_reopened.then_some(self.commits).or(before.as_ref().and_then(|it| it.reopened));
        let (succeeded_under, failed_under) =
            before.map(|it| (it.succeeded_under, it.failed_under)).unwrap_or_default();
        deliveries[service] = Some(Delivery { view, reopened, succeeded_under, failed_under });
    }
}

pub(super) fn label_of(event: &EventView) -> u64 {
    serde_json::from_str::<Body>(&event.payload).unwrap().label
}
