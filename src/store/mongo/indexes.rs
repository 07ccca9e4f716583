//! The indexes. Every query hints the index that it needs, so its cost never depends on the query
//! planner.

use mongodb::IndexModel;
use mongodb::bson::{Document, doc};

use crate::mongo::index;
use crate::store::Origin;

/// The ready lane. The type is part of the index key, so a scan does not read rows of types that
/// the worker cannot handle.
pub(super) fn claim() -> Document {
    doc! { "subscriber": 1, "suspect": 1, "type": 1, "dueAt": 1 }
}

/// The tenants' lanes. Only the rows of a subscriber that is served by tenant enter it.
pub(super) fn tenant_lanes() -> Document {
    doc! { "subscriber": 1, "lane": 1, "type": 1, "tenant": 1, "dueAt": 1 }
}

/// Unfinished rows with a key. `open` is among the fields too, or finding the heads would fetch
/// every row to test it.
pub(super) fn order() -> Document {
    doc! { "subscriber": 1, "open": 1, "route": 1, "sequence": 1 }
}

/// The parked lane.
pub(super) fn parked() -> Document {
    doc! { "subscriber": 1, "lane": 1, "route": 1 }
}

/// Every row, for leases, lists and counts. A lease only ever moves to a higher sequence, so a
/// scan in this order cannot miss one that is moving.
pub(super) fn state() -> Document {
    doc! { "subscriber": 1, "state": 1, "route": 1, "sequence": 1 }
}

/// Rows that are pending after a failed attempt.
pub(super) fn retrying() -> Document {
    doc! { "subscriber": 1, "attempts": 1 }
}

/// Rows that a worker has put off, with the longest wait for each cause first.
pub(super) fn put_off() -> Document {
    doc! { "subscriber": 1, "putOff.cause": 1, "putOff.since": 1 }
}

/// Events, in the order that purge looks at them. The type comes first, so that a purge never reads
/// the events of a type that is kept for longer.
pub(super) fn quiet() -> Document {
    doc! { "type": 1, "quietSince": 1, "_id": 1 }
}

/// Events by type, and through that by time.
pub(super) fn event_type() -> Document {
    doc! { "type": 1, "at": 1, "_id": 1 }
}

/// Events that have a key.
pub(super) fn key() -> Document {
    doc! { "key": 1, "sequence": 1 }
}

/// Events that have a cause.
pub(super) fn cause() -> Document {
    doc! { "causationId": 1, "at": 1, "_id": 1 }
}

/// Events by their correlation id.
pub(super) fn correlation() -> Document {
    doc! { "correlationId": 1, "at": 1, "_id": 1 }
}

/// Events that have a tenant.
pub(super) fn tenant() -> Document {
    doc! { "tenant": 1, "at": 1, "_id": 1 }
}

/// Events that a timer became.
pub(super) fn fired() -> Document {
    doc! { "key": 1, "timer": 1, "sequence": 1 }
}

/// Timers, schedules or the documents of the intake, in the order in which they come due. Those that are parked
/// or set aside lie apart.
pub(super) fn due(origin: Origin) -> Document {
    match origin {
        Origin::Timers => doc! { "parked": 1, "dueAt": 1, "_id": 1 },
        Origin::Schedules => doc! { "parked": 1, "nextAt": 1 },
        Origin::Intake => doc! { "setAside": 1, "_parked": 1, "ts": 1 },
    }
}

/// Like [`due`], but grouped by tenant.
pub(super) fn due_by_tenant(origin: Origin) -> Document {
    match origin {
        Origin::Timers => doc! { "event.tenant": 1, "parked": 1, "dueAt": 1 },
        Origin::Schedules => doc! { "event.tenant": 1, "parked": 1, "nextAt": 1 },
        Origin::Intake => doc! { "tenant": 1, "setAside": 1, "_parked": 1, "ts": 1 },
    }
}

/// Items by key and then by due time, whether or not they are parked.
pub(super) fn due_by_key(origin: Origin) -> Document {
    match origin {
        Origin::Timers => doc! { "key": 1, "dueAt": 1, "_id": 1 },
        Origin::Schedules => doc! { "event.key": 1, "nextAt": 1 },
        Origin::Intake => doc! { "key": 1, "setAside": 1, "ts": 1 },
    }
}

/// Only those that are parked, by key.
pub(super) fn parked_by_key(origin: Origin) -> Document {
    match origin {
        Origin::Timers => doc! { "parked": 1, "key": 1 },
        Origin::Schedules => doc! { "parked": 1, "event.key": 1 },
        Origin::Intake => doc! { "_parked": 1, "key": 1 },
    }
}

/// The field that holds the lineage of an origin's items. Documents of the intake have no labels,
/// only the plain ids of their subjects.
pub(super) fn lineage_field(origin: Origin) -> &'static str {
    if origin == Origin::Intake { "subjects" } else { "event.lineage" }
}

/// Events by each label of their lineage.
pub(super) fn lineage() -> Document {
    doc! { "lineage": 1, "at": 1, "_id": 1 }
}

/// Shared lineages, by each of their labels.
pub(super) fn shared_by_label() -> Document {
    doc! { "lineage": 1 }
}

/// Shared lineages, in the order that purge looks at them.
pub(super) fn shared_by_use() -> Document {
    doc! { "usedAt": 1 }
}

pub(super) fn of_shared_lineages() -> Vec<IndexModel> {
    vec![index("lineage", shared_by_label(), None), index("purge", shared_by_use(), None)]
}

pub(super) fn of_origin(origin: Origin) -> Vec<IndexModel> {
    let parked = if origin == Origin::Intake { "_parked" } else { "parked" };
    let lineage = lineage_field(origin);
    vec![
        index("lane", due(origin), None),
        index("turn", due_by_tenant(origin), None),
        index("key", due_by_key(origin), None),
        index("parked", parked_by_key(origin), Some(doc! { parked: true })),
        index("lineage", doc! { lineage: 1 }, Some(doc! { lineage: { "$exists": true } })),
    ]
}

pub(super) fn of_deliveries() -> Vec<IndexModel> {
    vec![
        index("claim", claim(), Some(doc! { "lane": "ready" })),
        index("tenant", tenant_lanes(), Some(doc! { "lane": "tenant" })),
        index("order", order(), Some(doc! { "open": true })),
        index("parked", parked(), Some(doc! { "lane": "parked" })),
        index("state", state(), None),
        index("retrying", retrying(), Some(doc! { "state": "pending", "attempts": { "$gt": 0 } })),
        index("put_off", put_off(), Some(doc! { "putOff.cause": { "$exists": true } })),
    ]
}

pub(super) fn of_events() -> Vec<IndexModel> {
    let having = |field: &str| Some(doc! { field: { "$exists": true } });
    vec![
        index("quiet", quiet(), None),
        index("type", event_type(), None),
        index("key", key(), having("key")),
        index("cause", cause(), having("causationId")),
        index("correlation", correlation(), None),
        index("tenant", tenant(), having("tenant")),
        index("lineage", lineage(), having("lineage")),
        index("timer", fired(), having("timer")),
    ]
}
