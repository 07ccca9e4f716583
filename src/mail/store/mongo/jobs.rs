//! Queries about mail jobs.

use std::collections::{BTreeSet, HashMap};
use std::time::SystemTime;

use async_trait::async_trait;
use futures::TryStreamExt;
use mongodb::ClientSession;
use mongodb::bson::{Bson, Document, doc};
use mongodb::options::{FindOptions, Hint};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::documents::{self, RETIRED, date, read_job};
use super::{
    MongoOutbox, claim_index, correlation_index, event_index, lease_index, lineage_index,
    put_off_index, state_index,
};
use crate::common::session::Conn;
use crate::mail::job::new_revision;
use crate::mail::store::{
    Claim, Count, Gates, JobGuard, Jobs, Lane, MailHeartbeat, OutboxStore, QueuePolicy, Update,
};
use crate::mail::{Job, JobId, JobState, Progress, Scope};
use crate::mongo::{self, READ_TIME, Statement, Topology, first_with, one_batch};
use crate::{CancellationToken, Error, Result};

/// A few fields of a job.
#[derive(Deserialize)]
pub(super) struct JobHeader {
    #[serde(rename = "_id")]
    pub id: String,
    // These take any value, so that a mangled job holds up no other.
    #[serde(default)]
    bytes: Bson,
    #[serde(default)]
    revision: Bson,
}

impl JobHeader {
    pub fn bytes(&self) -> usize {
        mongo::integer(&self.bytes).and_then(|bytes| bytes.try_into().ok()).unwrap_or(0)
    }
}

impl MongoOutbox {
    /// Passes a result on. If its error is due to a missing index, the index is created, or with a
    /// manual schema it is named in the error.
    pub(super) async fn checking_schema<T>(&self, result: mongodb::error::Result<T>) -> Result<T> {
        match result {
            Ok(value) => Ok(value),
            failed => self.managed(!self.manual_schema)?.check_index(failed).await,
        }
    }

    pub(super) async fn read<T: DeserializeOwned + Send + Sync>(
        &self,
        filter: Document,
        options: FindOptions,
    ) -> Result<Vec<T>> {
        let cursor = self.jobs::<T>().find(filter).with_options(options).max_time(READ_TIME).await;
        Ok(self.checking_schema(cursor).await?.try_collect().await?)
    }

    async fn find_jobs(&self, filter: Document, options: FindOptions) -> Result<Vec<Job>> {
        Ok(self.read(filter, options).await?.into_iter().map(read_job).collect())
    }

    pub(super) async fn session(&self) -> Result<ClientSession> {
        mongo::causal_session(self.db.client()).await
    }

    pub(super) async fn write(
        &self,
        session: &mut ClientSession,
        statements: Vec<Statement>,
    ) -> Result<usize> {
        let jobs = self.jobs::<()>();
        let conn = &mut Conn { session, in_transaction: false };
        mongo::update(conn, (self.db.name(), jobs.name()), statements).await
    }

    /// Reads jobs by id in the session that wrote them, so that it sees those writes on any shard.
    pub(super) async fn read_back<T: DeserializeOwned + Send + Sync>(
        &self,
        session: &mut ClientSession,
        mut filter: Document,
        ids: &[&str],
        projection: Option<Document>,
    ) -> Result<Vec<T>> {
        filter.insert("_id", doc! { "$in": ids });
        let options =
            FindOptions::builder().projection(projection).batch_size(one_batch(ids.len()));
        let cursor = self
            .jobs::<T>()
            .find(filter)
            .with_options(options.max_time(READ_TIME).build())
            .session(&mut *session)
            .await?;
        mongo::collect(cursor, session).await
    }

    /// Runs statements that give jobs new revisions, and says for each pair of id and revision
    /// whether the job now has that revision.
    async fn revise(
        &self,
        statements: Vec<Statement>,
        revisions: Vec<(&str, &str)>,
    ) -> Result<Vec<bool>> {
        let session = &mut self.session().await?;
        if self.write(session, statements).await? == revisions.len() {
            return Ok(vec![true; revisions.len()]);
        }
        let ids: Vec<_> = revisions.iter().map(|(id, _)| *id).collect();
        let stored: Vec<JobHeader> =
            self.read_back(session, doc! {}, &ids, Some(doc! { "revision": 1 })).await?;
        let stored: HashMap<_, _> = stored
            .iter()
            .filter_map(|job| Some((job.id.as_str(), job.revision.as_str()?)))
            .collect();
        Ok(revisions.iter().map(|(id, revision)| stored.get(id) == Some(revision)).collect())
    }

    /// The queues that have any job.
    pub(crate) async fn queue_names(&self) -> Result<BTreeSet<String>> {
        let mut queues = BTreeSet::<String>::new();
        loop {
            let next = doc! { "queue": { "$gt": queues.last().map_or("", String::as_str) } };
            let options = first_with(1, state_index(), doc! { "queue": 1 }, doc! { "queue": 1 });
            match self.find_jobs(next, options).await?.pop() {
                Some(job) => queues.insert(job.queue),
                None => return Ok(queues),
            };
        }
    }

    /// A filter for up to `limit` of the oldest documents in `state` that finished by `cutoff`, or
    /// `None` if there are none. Besides their ids, the filter repeats the state and the cutoff, so
    /// that it does not match a job that an operator sends again in the meantime.
    async fn page_of_old(
        &self,
        queue: &str,
        state: &str,
        cutoff: SystemTime,
        limit: usize,
    ) -> Result<Option<Document>> {
        let mut old =
            doc! { "queue": queue, "state": state, "finishedAt": { "$lte": date(cutoff) } };
        let options = first_with(limit, state_index(), doc! { "finishedAt": 1 }, doc! { "_id": 1 });
        let page = self.read::<JobHeader>(old.clone(), options).await?;
        if page.is_empty() {
            return Ok(None);
        }
        old.insert("_id", doc! { "$in": Vec::from_iter(page.into_iter().map(|job| job.id)) });
        Ok(Some(old))
    }

    async fn delete(&self, page: Option<Document>) -> Result<u64> {
        let Some(page) = page else { return Ok(0) };
        Ok(self.jobs::<()>().delete_many(page).hint(by_id()).await?.deleted_count)
    }
}

fn by_id() -> Hint {
    Hint::Keys(doc! { "_id": 1 })
}

/// Options that read the first `limit` jobs along an index, and leave out their data.
fn without_data(limit: usize, index: Document, order: Document) -> FindOptions {
    first_with(limit, index, order, doc! { "data": 0 })
}

#[async_trait]
impl OutboxStore for MongoOutbox {
    type Session = ClientSession;

    async fn connect(&self, _: &str) -> Result<()> {
        let schema = self.managed(!self.manual_schema)?;
        // This fails within seconds if the server is out of reach, where an index may take minutes.
        let topology = Topology::of(&self.db).await?;
        self.topology.get_or_init(|| topology);
        self.clock.synced().await?;
        schema.ensure().await
    }

    fn now(&self) -> SystemTime {
        self.clock.now().into()
    }

    async fn sync_clock(&self) -> Result<()> {
        self.format_watch.check(|| self.format()).await?;
        self.clock.synced().await.map(drop)
    }

    fn invalidate_clock(&self) {
        self.clock.invalidate();
    }

    async fn insert(
        &self,
        session: Option<&mut ClientSession>,
        jobs: &[Job],
    ) -> Result<Vec<Option<Job>>> {
        let in_transaction = session.is_some();
        let mut own = None;
        let session = match session {
            Some(session) => session,
            None => own.insert(self.session().await?),
        };
        let is_standalone = self.topology.get() == Some(&Topology::Standalone);
        if in_transaction && (is_standalone || !mongo::in_transaction(session).await) {
            return Err(Error::NoTransaction);
        }
        let collection = self.jobs::<()>();
        let conn = &mut Conn { session, in_transaction };
        let new = jobs.iter().map(documents::new_job).collect();
        let inserted = mongo::insert_absent(conn, (&self.db, collection.name()), new).await?;
        let is_new = |position| inserted.contains(&position);
        let taken: Vec<_> =
            (0..jobs.len()).filter(|at| !is_new(*at)).map(|at| jobs[at].id.as_str()).collect();
        let mut existing = Vec::new();
        if !taken.is_empty() {
            existing =
                self.read_back(conn.session, doc! {}, &taken, Some(doc! { "data": 0 })).await?;
        }
        let existing: HashMap<_, _> =
            existing.into_iter().map(read_job).map(|job| (job.id.clone(), job)).collect();
        let answer = |(position, job): (usize, &Job)| match existing.get(&job.id) {
            _ if is_new(position) => Ok(None),
            Some(other) => Ok(Some(other.clone())),
            // A purge deleted the job after the insert had met it. Answering "duplicate" would lose
            // the mail, so the caller must try again.
            None => Err(Error::Conflict),
        };
        jobs.iter().enumerate().map(answer).collect()
    }

    async fn get(&self, ids: &[JobId]) -> Result<Vec<Job>> {
        let ids = Vec::from_iter(ids.iter().map(JobId::as_str));
        let filter = doc! { "_id": { "$in": ids }, "state": { "$ne": RETIRED } };
        self.find_jobs(filter, FindOptions::default()).await
    }

    async fn lanes(&self, queue: &str) -> Result<Vec<(Lane, SystemTime)>> {
        self.waiting_lanes(queue).await
    }

    async fn claim(&self, claim: &Claim) -> Result<Vec<Job>> {
        self.lease(claim).await
    }

    async fn renew(
        &self,
        leases: &[(JobId, String)],
        now: SystemTime,
        until: SystemTime,
    ) -> Result<Vec<bool>> {
        let revision = new_revision();
        let renew = |(id, token): &(JobId, String)| {
            let change =
                doc! { "$max": { "leaseUntil": date(until) }, "$set": { "revision": &revision } };
            Statement::one(
                documents::filter(&[id], &JobGuard::LiveLease(token.clone(), now)),
                change,
            )
        };
        let revisions = leases.iter().map(|(id, _)| (id.as_str(), revision.as_str())).collect();
        self.revise(leases.iter().map(renew).collect(), revisions).await
    }

    async fn update(&self, updates: &[Update]) -> Result<Vec<bool>> {
        let revisions =
            updates.iter().map(|update| (update.id.as_str(), update.progress.revision.as_str()));
        // Updates are not merged on a sharded cluster. Through `mongos`, only a write to a single
        // job reports an exact count, and `revise` relies on the count.
        let may_merge = self.topology.get().is_some_and(|it| *it != Topology::Sharded);
        self.revise(documents::statements(updates, may_merge), revisions.collect()).await
    }

    async fn expired(&self, queue: &str, now: SystemTime, limit: usize) -> Result<Vec<Job>> {
        let filter = doc! { "queue": queue, "leaseUntil": { "$exists": true, "$lte": date(now) } };
        self.find_jobs(filter, without_data(limit, lease_index(), doc! { "leaseUntil": 1 })).await
    }

    async fn of_events(&self, queue: &str, events: &[String], limit: usize) -> Result<Vec<Job>> {
        let filter = doc! { "event": { "$exists": true, "$in": events }, "queue": queue };
        self.find_jobs(filter, without_data(limit, event_index(), event_index())).await
    }

    async fn of_lineage(
        &self,
        labels: &[String],
        after: Option<&JobId>,
        limit: usize,
    ) -> Result<Option<Vec<Job>>> {
        let filter = doc! {
            "lineage": { "$exists": true, "$in": labels },
            "_id": { "$gt": after.map_or("", JobId::as_str) },
        };
        let options = without_data(limit, lineage_index(), doc! { "_id": 1 });
        self.find_jobs(filter, options).await.map(Some)
    }

    fn location(&self, _: &str) -> String {
        mongo::outboxes::location(&self.db, &self.prefix)
    }

    async fn queues(&self) -> Result<Vec<String>> {
        Ok(Vec::from_iter(self.queue_names().await?))
    }

    async fn of_correlation(&self, id: &str, limit: usize) -> Result<Option<Vec<Job>>> {
        let filter = doc! { "correlationId": { "$exists": true, "$eq": id } };
        let options = without_data(limit, correlation_index(), correlation_index());
        self.find_jobs(filter, options).await.map(Some)
    }

    async fn count(&self, queue: &str, which: Count, limit: u64) -> Result<u64> {
        let (mut filter, index) = match which {
            Count::Due(now) => {
                (doc! { "waiting": true, "dueAt": { "$lte": date(now) } }, claim_index())
            }
            Count::Delayed(now) => {
                (doc! { "waiting": true, "dueAt": { "$gt": date(now) } }, claim_index())
            }
            Count::Leased => (doc! { "leaseUntil": { "$exists": true } }, lease_index()),
            Count::In(state) => (doc! { "state": state.as_str() }, state_index()),
        };
        filter.insert("queue", queue);
        let jobs = self.jobs::<()>();
        let count = jobs.count_documents(filter).limit(limit).hint(Hint::Keys(index));
        self.checking_schema(count.max_time(READ_TIME).await).await
    }

    async fn purge(
        &self,
        queue: &str,
        state: JobState,
        cutoff: SystemTime,
        limit: usize,
    ) -> Result<u64> {
        self.delete(self.page_of_old(queue, state.as_str(), cutoff, limit).await?).await
    }

    async fn gates(&self, queue: &str, now: SystemTime) -> Result<Gates> {
        self.gate_records().await?.read(queue, now.into()).await
    }

    async fn set_pause(&self, queue: &str, scope: &Scope, until: Option<SystemTime>) -> Result<()> {
        self.gate_records().await?.set_pause(queue, scope, until, self.clock.now()).await
    }

    async fn book(
        &self,
        queue: &str,
        seen: Option<SystemTime>,
        last_start: SystemTime,
    ) -> Result<bool> {
        self.gate_records().await?.book(queue, seen, last_start).await
    }

    async fn watch(
        &self,
        queue: &str,
        wake: &(dyn Fn() + Sync),
        stop: CancellationToken,
    ) -> Result<()> {
        let added = doc! { "operationType": "insert", "fullDocument.queue": queue };
        let filter = doc! { "$or": [added, { "updateDescription.updatedFields.waiting": true }] };
        mongo::watch_if_possible(self.jobs(), filter, wake, stop).await
    }

    async fn find(
        &self,
        queue: &str,
        filter: &Jobs,
        after: Option<(SystemTime, JobId)>,
        limit: usize,
    ) -> Result<Vec<Job>> {
        let selected = documents::selection(queue, filter);
        let narrowed = |more: Document| doc! { "$and": [selected.clone(), more] };
        let page = match after {
            None => selected.clone(),
            Some((_, id)) if !filter.state.is_finished() => {
                narrowed(doc! { "_id": { "$lt": id.as_str() } })
            }
            Some((time, id)) => doc! { "$or": [
                narrowed(doc! { "finishedAt": date(time), "_id": { "$lt": id.as_str() } }),
                narrowed(doc! { "finishedAt": { "$lt": date(time) } }),
            ] },
        };
        let order = doc! { "finishedAt": -1, "_id": -1 };
        self.find_jobs(page, without_data(limit, state_index(), order)).await
    }

    async fn get_in(&self, session: &mut ClientSession, id: &JobId) -> Result<Option<Job>> {
        if !mongo::in_transaction(session).await {
            return Err(Error::NoTransaction);
        }
        let jobs = self.jobs::<Document>();
        let query = jobs.find_one(doc! { "_id": id.as_str() }).projection(doc! { "data": 0 });
        Ok(query.session(session).await?.map(read_job))
    }

    async fn update_in(&self, session: &mut ClientSession, update: &Update) -> Result<bool> {
        let filter = documents::filter(&[&update.id], &update.guard);
        let jobs = self.jobs::<Document>();
        let result = jobs.update_one(filter, documents::change(update)).session(session).await?;
        Ok(result.matched_count == 1)
    }

    async fn retire(
        &self,
        queue: &str,
        state: JobState,
        cutoff: SystemTime,
        limit: usize,
    ) -> Result<u64> {
        let Some(page) = self.page_of_old(queue, state.as_str(), cutoff, limit).await? else {
            return Ok(0);
        };
        let deleted = self.delete(Some(doc! { "$and": [&page, { "keyless": true }] })).await?;
        let jobs = self.jobs::<()>();
        let retired = jobs.update_many(page, documents::retirement()).hint(by_id()).await?;
        Ok(deleted + retired.matched_count)
    }

    async fn purge_stubs(&self, queue: &str, cutoff: SystemTime, limit: usize) -> Result<u64> {
        self.delete(self.page_of_old(queue, RETIRED, cutoff, limit).await?).await
    }

    async fn longest_put_off(&self, queue: &str) -> Result<Vec<Job>> {
        let mut jobs = Vec::new();
        for reason in Progress::PUT_OFF_BY {
            let filter = doc! { "queue": queue, "putOffBy": reason.as_str() };
            let first = without_data(1, put_off_index(), doc! { "queuedAt": 1 });
            jobs.extend(self.find_jobs(filter, first).await?);
        }
        Ok(jobs)
    }

    async fn policy(
        &self,
        session: Option<&mut ClientSession>,
        queue: &str,
    ) -> Result<QueuePolicy> {
        self.policy_document(queue).read(session).await
    }

    async fn replace_policy(&self, queue: &str, policy: &QueuePolicy) -> Result<bool> {
        self.policy_document(queue).replace(policy.revision, policy).await
    }

    async fn beat(&self, queue: &str, heartbeat: &MailHeartbeat) -> Result<()> {
        self.heartbeats_of(queue).beat(&heartbeat.0, self.clock.now()).await
    }

    async fn heartbeats(&self, queue: &str, time: SystemTime) -> Result<Vec<MailHeartbeat>> {
        let live = self.heartbeats_of(queue).live(time.into()).await?;
        Ok(live.into_iter().map(MailHeartbeat).collect())
    }
}
