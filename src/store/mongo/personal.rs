//! Queries for erasures.

use async_trait::async_trait;
use mongodb::bson::{Bson, Document, doc};
use mongodb::options::{FindOptions, Hint};
use mongodb::{ClientSession, Collection};

use super::documents::Projected;
use super::due::{by_id, fields_of, forms_of_all, with_ids};
use super::{Conn, MongoStore, indexes};
use crate::Result;
use crate::common::clock::Timestamp;
use crate::common::lineage::{Label, SharedLineage};
use crate::mongo::outboxes::{self, ERASURE_NOTES};
use crate::mongo::{self, READ_TIME, first, int};
use crate::store::{
    DocumentId, ErasureNote, ErasureNotes, EventTemplate, Origin, Owner, PersonalDataQueries,
    WaitingItem, arrival,
};

#[async_trait]
impl PersonalDataQueries<ClientSession> for MongoStore {
    async fn owned(
        &self,
        conn: &mut Conn<'_>,
        origin: Origin,
        owner: &Owner,
        limit: usize,
    ) -> Result<Vec<DocumentId>> {
        let (filter, index) = owned_by(origin, owner);
        let options =
            FindOptions::builder().hint(Hint::Keys(index)).limit(int(limit)).max_time(READ_TIME);
        let found = self.envelopes(conn, origin, filter, options.build(), Document::new()).await?;
        Ok(found.into_iter().map(|(id, _)| id).collect())
    }

    async fn waiting_items(
        &self,
        conn: &mut Conn<'_>,
        origin: Origin,
        owner: &Owner,
        ids: &[DocumentId],
    ) -> Result<Vec<WaitingItem>> {
        let filter = doc! { "$and": [with_ids(ids), owned_by(origin, owner).0] };
        let fields: &[&str] = match origin {
            Origin::Intake => {
                &["type", "key", "tenant", "subjects", "headers", "payload", arrival::SET_ASIDE]
            }
            _ => &["event", "declarations"],
        };
        let projection = fields.iter().map(|field| (field.to_string(), 1.into())).collect();
        let options = FindOptions::builder().hint(by_id()).max_time(READ_TIME).build();
        let item = |(id, mut document): (DocumentId, Document)| {
            let is_declared = document.get_array("declarations").is_ok_and(|it| !it.is_empty());
            let (event, is_whole) = match document.remove("event") {
                Some(Bson::Document(event)) => match mongo::decode::<EventTemplate>(event) {
                    Ok(event) => (event, true),
                    Err(_) => (EventTemplate::default(), false),
                },
                _ => arrival::read_contents(document),
            };
            WaitingItem { id, event, is_whole, is_declared }
        };
        let found = self.envelopes(conn, origin, filter, options, projection).await?;
        Ok(found.into_iter().map(item).collect())
    }

    async fn delete_items(
        &self,
        conn: &mut Conn<'_>,
        origin: Origin,
        ids: &[DocumentId],
    ) -> Result<()> {
        let delete = self.collection_of(origin).delete_many(with_ids(ids));
        Ok(delete.session(&mut *conn.session).await.map(drop)?)
    }

    async fn share_lineage(&self, shared: &SharedLineage, now: Timestamp) -> Result<()> {
        let put = doc! {
            "$setOnInsert": { "lineage": Bson::from_iter(&shared.lineage), "mixed": shared.is_mixed },
            "$max": { "usedAt": now },
        };
        let put = self.lineages.update_one(doc! { "_id": &shared.label }, put);
        Ok(put.upsert(true).await.map(drop)?)
    }

    async fn shared_with(
        &self,
        conn: &mut Conn<'_>,
        labels: &[String],
    ) -> Result<Vec<(String, bool)>> {
        let options =
            FindOptions::builder().hint(Hint::Keys(indexes::shared_by_label())).max_time(READ_TIME);
        let found =
            self.find_shared(conn, doc! { "lineage": { "$in": labels } }, options.build()).await?;
        Ok(found.into_iter().map(|it| (it.id, it.value)).collect())
    }

    #[cfg(feature = "mail")]
    async fn shared_among(&self, conn: &mut Conn<'_>, labels: &[String]) -> Result<Vec<String>> {
        let options = FindOptions::builder().max_time(READ_TIME).build();
        let found = self.find_shared(conn, doc! { "_id": { "$in": labels } }, options).await?;
        Ok(found.into_iter().map(|it| it.id).collect())
    }

    async fn purge_shared(
        &self,
        conn: &mut Conn<'_>,
        cutoff: Timestamp,
        now: Timestamp,
        limit: usize,
    ) -> Result<usize> {
        let options = first(limit, indexes::shared_by_use(), indexes::shared_by_use());
        let old = self.find_shared(conn, doc! { "usedAt": { "$lte": cutoff } }, options).await?;
        if old.is_empty() {
            return Ok(0);
        }
        let holders = self.holders_of_labels().await?;
        let (mut used, mut unused) = (Vec::new(), Vec::new());
        'labels: for Projected { id: label, .. } in &old {
            for (collection, field) in &holders {
                let holder =
                    collection.find_one(doc! { *field: { "$exists": true, "$eq": label } });
                if holder.projection(doc! { "_id": 1 }).session(&mut *conn.session).await?.is_some()
                {
                    used.push(label);
                    continue 'labels;
                }
            }
            unused.push(label);
        }
        let keep = doc! { "$max": { "usedAt": now } };
        let keep = self.lineages.update_many(doc! { "_id": { "$in": used } }, keep);
        keep.session(&mut *conn.session).await?;
        let delete = self.lineages.delete_many(doc! { "_id": { "$in": unused } });
        delete.session(&mut *conn.session).await?;
        Ok(old.len())
    }

    async fn erasure_notes(&self) -> Result<ErasureNotes> {
        let notes = self.subscriptions.clone_with_type::<ErasureNotes>();
        let find = notes.find_one(doc! { "_id": ERASURE_NOTES });
        Ok(find.max_time(READ_TIME).await?.unwrap_or_default())
    }

    async fn add_erasure_note(&self, note: &ErasureNote) -> Result<()> {
        let change = match note {
            #[cfg(feature = "mail")]
            ErasureNote::AddOutbox(location) => doc! { "$addToSet": { "outboxes": location } },
            ErasureNote::RemoveOutbox(location) => doc! { "$pull": { "outboxes": location } },
            ErasureNote::AcknowledgeOrphans => doc! { "$set": { "acknowledged": true } },
        };
        let update = self.subscriptions.update_one(doc! { "_id": ERASURE_NOTES }, change);
        Ok(update.upsert(true).await.map(drop)?)
    }
}

/// A filter, and the index that it needs.
fn owned_by(origin: Origin, owner: &Owner) -> (Document, Document) {
    let (is_intake, fields) = (origin == Origin::Intake, fields_of(origin));
    let names =
        |names: &[&str]| if is_intake { forms_of_all(names).into() } else { Bson::from(names) };
    match owner {
        Owner::Key(key) => {
            (doc! { fields.key: { "$in": names(&[key]) } }, indexes::due_by_key(origin))
        }
        Owner::Tenant(tenant) => {
            (doc! { fields.tenant: { "$in": names(&[tenant]) } }, indexes::due_by_tenant(origin))
        }
        Owner::Labels(labels) => {
            let field = indexes::lineage_field(origin);
            let labels = if is_intake {
                names(&Vec::from_iter(Label::Subject.among(labels)))
            } else {
                labels.into()
            };
            (doc! { field: { "$exists": true, "$in": labels } }, doc! { field: 1 })
        }
    }
}

impl MongoStore {
    /// The label of each matching shared lineage, and whether it is mixed.
    async fn find_shared(
        &self,
        conn: &mut Conn<'_>,
        filter: Document,
        mut options: FindOptions,
    ) -> Result<Vec<Projected<bool>>> {
        options.projection = Some(doc! { "value": "$mixed" });
        self.read(conn, &self.lineages, filter, options).await
    }

    /// Each collection of this database that has lineages, with their field.
    async fn holders_of_labels(&self) -> Result<Vec<(Collection<Document>, &'static str)>> {
        let mut holders =
            vec![(self.events.clone(), "lineage"), (self.lineages.clone(), "lineage")];
        for origin in [Origin::Timers, Origin::Schedules] {
            holders.push((self.collection_of(origin).clone(), indexes::lineage_field(origin)));
        }
        let db = &self.schema.db;
        let mail = outboxes::beside_bus(db, &self.prefix).await?;
        holders.extend(
            [mail.jobs(db), mail.trail_entries(db)].concat().into_iter().map(|it| (it, "lineage")),
        );
        Ok(holders)
    }
}
