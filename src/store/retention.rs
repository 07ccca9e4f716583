//! How long events are kept.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::common::pattern;
use crate::common::retention::{Period, Periods, RetentionDocument};

pub(crate) type EventRetention = RetentionDocument<EventPeriods>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct EventPeriods {
    /// For completed and cancelled deliveries, and with them their events.
    #[serde(rename = "finishedMillis")]
    pub finished: Period,
    /// Periods in place of `finished`, by event type or pattern.
    #[serde(default, rename = "types", with = "as_pairs")]
    pub by_type: BTreeMap<String, Period>,
    /// For dead letters. They are kept at least as long as other deliveries of their type.
    #[serde(rename = "deadMillis")]
    pub dead: Period,
    /// For the counter of a key with no retained events, from the key's last event.
    #[serde(rename = "idleKeysMillis")]
    pub idle_keys: Period,
}

impl EventPeriods {
    /// The period of an event type, or of the types that a pattern covers and no narrower one does.
    pub fn of_type(&self, name: &str) -> Period {
        let narrowest = pattern::narrowest(self.by_type.keys().map(String::as_str), name);
        narrowest.map_or(self.finished, |name| self.by_type[name])
    }
}

impl Default for EventPeriods {
    fn default() -> Self {
        Self {
            finished: Period::new(Duration::from_hours(7 * 24)),
            by_type: BTreeMap::new(),
            dead: Period::FOREVER,
            idle_keys: Period::FOREVER,
        }
    }
}

impl Periods for EventPeriods {
    fn longest(self, other: Self) -> Self {
        let longer = |name: &String| (name.clone(), self.of_type(name).max(other.of_type(name)));
        Self {
            finished: self.finished.max(other.finished),
            by_type: self.by_type.keys().chain(other.by_type.keys()).map(longer).collect(),
            dead: self.dead.max(other.dead),
            idle_keys: self.idle_keys.max(other.idle_keys),
        }
    }

    /// Dead letters are kept for ever by default, which must not keep every setting in force.
    fn lifetime(&self) -> Period {
        let dead = Some(self.dead).filter(|dead| *dead != Period::FOREVER);
        self.by_type.values().copied().chain(dead).fold(self.finished, Period::max)
    }
}

/// Stores a map as a list of pairs, because MongoDB reads a dot in a field's name as a path.
mod as_pairs {
    use serde::{Deserializer, Serializer};

    use super::{BTreeMap, Deserialize, Period};

    type Map = BTreeMap<String, Period>;

    pub fn serialize<S: Serializer>(map: &Map, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(map)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Map, D::Error> {
        Vec::deserialize(deserializer).map(Map::from_iter)
    }
}
