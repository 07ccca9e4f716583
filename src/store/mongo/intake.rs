//! Queries about the intake.

use async_trait::async_trait;
use mongodb::ClientSession;
use mongodb::bson::{Bson, Document, doc};
use mongodb::options::Hint;

use super::{MongoStore, indexes};
use crate::common::clock::Timestamp;
use crate::mongo::{self, READ_TIME, Statement, collect, first, first_with};
use crate::store::arrival::{self, REASONS_SHOWN, SET_ASIDE};
use crate::store::{Arrival, IntakeCounts, IntakeQueries, News, Wake, Whose};
use crate::{CancellationToken, Result};

type Conn<'s> = crate::common::session::Conn<'s, ClientSession>;

#[async_trait]
impl IntakeQueries<ClientSession> for MongoStore {
    async fn arrivals(
        &self,
        conn: &mut Conn<'_>,
        except: &[Bson],
        limit: usize,
        mut bytes: usize,
    ) -> Result<Vec<Arrival>> {
        let waiting = doc! { SET_ASIDE: null, "key": { "$nin": except } };
        let find = self.intake.find(waiting).with_options(first(
            limit,
            indexes::intake(),
            doc! { "ts": 1 },
        ));
        let mut cursor = self.schema.check_index(find.session(&mut *conn.session).await).await?;
        let mut arrivals = Vec::new();
        while bytes > 0 && cursor.advance(conn.session).await? {
            let raw = cursor.current();
            bytes = bytes.saturating_sub(raw.as_bytes().len());
            arrivals.push(Document::try_from(raw).map_or_else(
                |error| {
                    Arrival {
                        id: raw
                            .get("_id")
                            .ok()
                            .flatten()
                            .and_then(|id| id.try_into().ok())
                            .unwrap_or_default(),
                        stored_key: Bson::Null,
                        at: Timestamp(0),
                        event: Err(format!("it cannot be read: {error}")),
                    }
                },
                arrival::read,
            ));
        }
        Ok(arrivals)
    }

    async fn delete_arrivals(&self, conn: &mut Conn<'_>, ids: &[&Bson]) -> Result<usize> {
        let delete = self.intake.delete_many(doc! { "_id": { "$in": ids }, SET_ASIDE: null });
        Ok(delete.session(&mut *conn.session).await?.deleted_count.try_into().unwrap_or(usize::MAX))
    }

    async fn set_aside(&self, conn: &mut Conn<'_>, reasons: &[(&Bson, &str)]) -> Result<usize> {
        let mark = |(id, reason): &(&Bson, &str)| {
            Statement::one(doc! { "_id": { "$eq": *id } }, doc! { "$set": { SET_ASIDE: *reason } })
        };
        mongo::update(conn, self.namespace(&self.intake), reasons.iter().map(mark).collect()).await
    }

    async fn count_intake(
        &self,
        conn: &mut Conn<'_>,
        key: Option<&str>,
        limit: u64,
    ) -> Result<IntakeCounts> {
        let only = |state: Bson| {
            let mut filter = doc! { SET_ASIDE: state };
            key.map(|key| filter.insert("key", doc! { "$in": arrival::forms_of(key) }));
            filter
        };
        let (waiting, oldest) = self.count_arrivals(conn, only(Bson::Null), limit, 1).await?;
        let set_aside = only(doc! { "$ne": null }.into());
        let (set_aside, shown) = self.count_arrivals(conn, set_aside, limit, REASONS_SHOWN).await?;
        let reason = |it: &Document| {
            let id = it.get("_id").map(Bson::to_string).unwrap_or_default();
            (id, it.get_str(SET_ASIDE).unwrap_or_default().into())
        };
        Ok(IntakeCounts {
            waiting,
            oldest: oldest.into_iter().next().map(|it| arrival::read(it).at),
            set_aside,
            reasons: shown.iter().map(reason).collect(),
        })
    }

    async fn count_arrivals_of(&self, conn: &mut Conn<'_>, owner: &Whose) -> Result<u64> {
        let count = self.intake.count_documents(owned_by(owner)).max_time(READ_TIME);
        Ok(count.session(&mut *conn.session).await?)
    }

    async fn delete_arrivals_of(&self, conn: &mut Conn<'_>, owner: &Whose) -> Result<u64> {
        let delete = self.intake.delete_many(owned_by(owner));
        Ok(delete.session(&mut *conn.session).await?.deleted_count)
    }

    async fn watch_intake(&self, wake: Wake<'_>, stop: CancellationToken) -> Result<()> {
        let inserts = doc! { "operationType": "insert" };
        mongo::watch(self.intake.clone(), inserts, &["_id"], &|_| wake(News::Intake), stop).await
    }
}

fn owned_by(owner: &Whose) -> Document {
    match owner {
        Whose::Key(key) => doc! { "key": { "$in": arrival::forms_of(key) } },
        Whose::Tenant(tenant) => doc! { "tenant": { "$in": arrival::forms_of(tenant) } },
    }
}

impl MongoStore {
    /// Counts the matching documents, and gives the envelopes of the first so many.
    async fn count_arrivals(
        &self,
        conn: &mut Conn<'_>,
        filter: Document,
        limit: u64,
        shown: usize,
    ) -> Result<(u64, Vec<Document>)> {
        let count = self.intake.count_documents(filter.clone()).limit(limit);
        let count = count.hint(Hint::Keys(indexes::intake())).max_time(READ_TIME);
        let count = self.schema.check_index(count.session(&mut *conn.session).await).await?;
        if count == 0 {
            return Ok((0, Vec::new()));
        }
        let options =
            first_with(shown, indexes::intake(), indexes::intake(), doc! { "ts": 1, SET_ASIDE: 1 });
        let cursor =
            self.intake.find(filter).with_options(options).session(&mut *conn.session).await?;
        Ok((count, collect(cursor, conn.session).await?))
    }
}
