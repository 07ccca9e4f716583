//! Counts and lag, at a cost that does not grow with the backlog.

use mongodb::ClientSession;
use mongodb::bson::doc;
use mongodb::options::Hint;

use super::deliveries::{first_rows, in_state, in_tenant_lanes, ready};
use super::{MongoStore, indexes};
use crate::Result;
use crate::mongo::READ_TIME;
use crate::store::{CountFilter, Soonest};

type Conn<'s> = crate::common::session::Conn<'s, ClientSession>;

/// How many rows are sampled to estimate the earliest due time in the parked lane, and for each
/// type in the tenants' lanes. Only the ready lane is indexed by due time, and needs no sample.
const SAMPLE: i32 = 5000;

impl MongoStore {
    pub(super) async fn count_up_to(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
        count_filter: CountFilter<'_>,
        limit: u64,
    ) -> Result<u64> {
        let (filter, index) = match count_filter {
            CountFilter::In(state) => (in_state(subscriber, state), indexes::state()),
            CountFilter::InTenantLanes => {
                (in_tenant_lanes(subscriber, None), indexes::tenant_lanes())
            }
            CountFilter::Parked => {
                (doc! { "subscriber": subscriber, "lane": "parked" }, indexes::parked())
            }
            CountFilter::Retrying => {
                let filter =
                    doc! { "subscriber": subscriber, "state": "pending", "attempts": { "$gt": 0 } };
                (filter, indexes::retrying())
            }
            CountFilter::Ready { types, due_by } => {
                (ready(subscriber, types, true, due_by), indexes::claim())
            }
        };
        let count = self.deliveries.count_documents(filter).limit(limit);
        let count = count.hint(Hint::Keys(index)).max_time(READ_TIME);
        self.schema.check_index(count.session(&mut *conn.session).await).await
    }

    pub(super) async fn skip_to_soonest(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
    ) -> Result<Vec<Soonest>> {
        let sample = vec![
            doc! { "$match": { "subscriber": subscriber, "lane": "parked" } },
            doc! { "$limit": SAMPLE },
            doc! { "$group": { "_id": "$type", "dueAt": { "$min": "$dueAt" } } },
        ];
        let mut found: Vec<Soonest> = self.aggregate(conn, sample, indexes::parked()).await?;
        for suspect in [false, true] {
            let mut after = String::new();
            loop {
                let filter = doc! {
                    "subscriber": subscriber,
                    "lane": "ready",
                    "suspect": suspect,
                    "type": { "$gt": after },
                };
                let options = first_rows(1, indexes::claim(), doc! { "type": 1, "dueAt": 1 });
                let Some(row) = self.find(conn, filter, options).await?.pop() else { break };
                after = row.subscribed_as().into();
                found.push(Soonest { event_type: after.clone(), due_at: row.due_at });
            }
        }
        found.append(&mut self.soonest_of_tenants(conn, subscriber).await?);
        Ok(found)
    }

    async fn soonest_of_tenants(
        &self,
        conn: &mut Conn<'_>,
        subscriber: &str,
    ) -> Result<Vec<Soonest>> {
        let mut found = Vec::<Soonest>::new();
        loop {
            let after = found.iter().map(|it| it.event_type.as_str()).max().unwrap_or_default();
            let mut filter = in_tenant_lanes(subscriber, None);
            filter.insert("type", doc! { "$gt": after });
            let sample = vec![
                doc! { "$match": filter },
                doc! { "$sort": { "type": 1 } },
                doc! { "$limit": SAMPLE },
                doc! { "$group": { "_id": "$type", "dueAt": { "$min": "$dueAt" } } },
            ];
            let mut page = self.aggregate(conn, sample, indexes::tenant_lanes()).await?;
            if page.is_empty() {
                return Ok(found);
            }
            found.append(&mut page);
        }
    }
}
