//! Pauses and the send rate, in MongoDB.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures::TryStreamExt;
use mongodb::Collection;
use mongodb::bson::{Bson, doc};
use mongodb::options::ReturnDocument;
use serde::Deserialize;

use super::documents::date;
use crate::Result;
use crate::common::clock::Timestamp;
use crate::mail::Scope;
use crate::mail::store::Gates;
use crate::mongo::READ_TIME;

pub(super) struct GateStore(pub Collection<GateDocument>);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct GateDocument {
    tenant: Option<String>,
    paused_at: Option<Timestamp>,
    paused_until: Option<Timestamp>,
    booked_until_micros: Option<u64>,
}

impl GateStore {
    pub async fn read(&self, queue: &str, now: SystemTime) -> Result<Gates> {
        let own = gate_id(queue, &Scope::Queue);
        // `0` follows `/` in ASCII, so this range holds the ids of all the queue's tenants, which
        // begin with `{queue}/`.
        let tenants = doc! { "_id": { "$gt": &own, "$lt": format!("{queue}0") }, "pausedUntil": { "$gt": date(now) } };
        let found =
            self.0.find(doc! { "$or": [{ "_id": own }, tenants] }).max_time(READ_TIME).await?;
        let mut gates = Gates::default();
        for GateDocument { tenant, paused_at, paused_until, booked_until_micros } in
            found.try_collect::<Vec<_>>().await?
        {
            if let Some(until) = paused_until.map(SystemTime::from).filter(|until| *until > now) {
                let scope = tenant.map_or(Scope::Queue, Scope::Tenant);
                gates.paused_since.extend(paused_at.map(|at| (scope.clone(), at.into())));
                gates.pauses.push((scope, until));
            }
            let booked = booked_until_micros
                .and_then(|micros| UNIX_EPOCH.checked_add(Duration::from_micros(micros)));
            gates.booked_until = gates.booked_until.or(booked);
        }
        Ok(gates)
    }

    pub async fn set_pause(
        &self,
        queue: &str,
        scope: &Scope,
        until: Option<SystemTime>,
        now: Timestamp,
    ) -> Result<()> {
        let gates = &self.0;
        let gate = doc! { "_id": gate_id(queue, scope) };
        let tenant = match scope {
            Scope::Queue => Bson::Null,
            Scope::Tenant(tenant) => tenant.into(),
        };
        let change = match until {
            Some(until) => {
                doc! { "$set": {
                    "tenant": { "$literal": tenant },
                    "pausedAt": { "$cond": [{ "$gt": ["$pausedUntil", now] }, "$pausedAt", now] },
                    "pausedUntil": { "$max": ["$pausedUntil", date(until)] },
                } }
            }
            None => doc! { "$unset": ["pausedAt", "pausedUntil"] },
        };
        Ok(gates.update_one(gate, vec![change]).upsert(until.is_some()).await.map(drop)?)
    }

    pub async fn book(&self, queue: &str, now: SystemTime, span: Duration) -> Result<SystemTime> {
        let start = doc! { "$max": ["$bookedUntilMicros", micros(now.duration_since(UNIX_EPOCH).unwrap_or_default())] };
        let change =
            vec![doc! { "$set": { "bookedUntilMicros": { "$add": [start, micros(span)] } } }];
        let gates = &self.0;
        let booking =
            gates.find_one_and_update(doc! { "_id": gate_id(queue, &Scope::Queue) }, change);
        let gate =
            booking.upsert(true).return_document(ReturnDocument::After).max_time(READ_TIME).await?;
        let end = Duration::from_micros(
            gate.and_then(|gate| gate.booked_until_micros).unwrap_or_default(),
        );
        Ok(UNIX_EPOCH
            .checked_add(end.saturating_sub(Duration::from_micros(micros(span).unsigned_abs())))
            .unwrap_or(now))
    }
}

fn micros(span: Duration) -> i64 {
    span.as_micros().try_into().unwrap_or(i64::MAX)
}

/// A queue's name holds no slash, so its gates' ids begin with a prefix that no other has.
fn gate_id(queue: &str, scope: &Scope) -> String {
    match scope {
        Scope::Queue => format!("{queue}/"),
        Scope::Tenant(tenant) => format!("{queue}/{tenant}"),
    }
}
