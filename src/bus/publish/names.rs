//! The current and former names of an event's type, which decide who gets the event.

use super::draft::Options;
use crate::common::clock::Timestamp;
use crate::store::{DeliveryLane, EventTemplate, Row, StoredEvent, Subscription};

pub(super) struct Names {
    pub now: String,
    former: Vec<String>,
}

impl Names {
    pub fn of(options: &Options) -> Self {
        let former = options.former_names.iter().map(|name| name.to_string()).collect();
        Self { now: options.event_type.to_string(), former }
    }

    pub fn of_template(event: &EventTemplate) -> Self {
        Self { now: event.event_type.clone(), former: event.former_names.clone() }
    }

    pub fn include(&self, name: &str) -> bool {
        name == self.now || self.former.iter().any(|former| former == name)
    }

    pub fn are_for(&self, subscription: &Subscription) -> bool {
        self.are_named_by(subscription) || subscription.pattern_for(&self.now).is_some()
    }

    /// A subscriber that knows only a former name gets a delivery too. That delivery waits until
    /// the subscriber is deployed with the new name.
    fn are_named_by(&self, subscription: &Subscription) -> bool {
        subscription.types.iter().any(|name| self.include(name))
            && !subscription.has_removed(&self.now)
    }

    /// Makes the deliveries of an event that is published `now`, and notes their subscribers in it.
    pub fn fan_out(
        &self,
        event: &mut StoredEvent,
        all: &[Subscription],
        now: Timestamp,
    ) -> Vec<Row> {
        let rows = Vec::from_iter(all.iter().filter(|it| self.are_for(it)).map(|subscription| {
            let mut row = event.new_row(&subscription.id, event.quiet_since);
            row.is_fresh = event.sequence <= 1;
            if !self.are_named_by(subscription) {
                row.pattern = subscription.pattern_for(&self.now);
            }
            if subscription.by_tenant && row.due_at <= now {
                row.lane = DeliveryLane::Tenant;
            }
            row
        }));
        event.subscribers = rows.iter().map(|row| row.subscriber.clone()).collect();
        rows
    }
}
