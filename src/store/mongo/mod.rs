//! The MongoDB store. `docs/storage.md` describes its documents.

mod change;

mod deliveries;
mod documents;
mod due;
mod events;
mod heads;
mod history;
mod indexes;
mod intake;
mod limits;
mod payload;
mod personal;

mod registry;

mod sealing;
mod timer_documents;
mod timers;

use std::fmt;
use std::sync::Arc;

use futures::future::BoxFuture;
use mongodb::bson::{Document, doc};
use mongodb::error::ErrorKind;
use mongodb::options::{DeleteOneModel, FindOptions, Hint, TransactionOptions, WriteConcern};
use mongodb::{Client, ClientSession, Collection, Database};
use serde::de::DeserializeOwned;

pub(crate) use self::limits::LimitCollection;
use super::{
    Backend, EventStore, Home, IdGenerator, Origin, Sealer, Sealing, Store, arrival, uuid_v7,
};
use crate::common::task::{DATABASE_WAIT, retry_idempotent};
use crate::mongo::{
    self, CollectionSchema, Format, FormatWatch, Heartbeats, MongoTransactor, READ_TIME, Schema,
    Topology,
};
use crate::{Clock, Error, Result};

type Conn<'s> = crate::common::session::Conn<'s, ClientSession>;

const EVENTS: &str = "events";
const DELIVERIES: &str = "deliveries";
const KEYS: &str = "keys";
const TIMERS: &str = "timers";
const SCHEDULES: &str = "schedules";
const INTAKE: &str = "intake";
const LINEAGES: &str = "lineages";
const LIMITS: &str = "limits";
const SUBSCRIPTIONS: &str = "subscriptions";
const WORKERS: &str = "workers";

/// Says where and how a bus keeps its events in MongoDB.
///
/// ```no_run
/// # async fn connect(db: mongodb::Database) -> relaybus::Result<()> {
/// use relaybus::{MongoEventStore, RelayBus};
///
/// let bus = RelayBus::new(MongoEventStore::new(&db).prefix("shop_")).await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct MongoEventStore {
    db: Database,
    prefix: String,
    transaction_options: TransactionOptions,
    new_id: IdGenerator,
    manual_schema: bool,
    renewal_client: Option<Client>,
    clock: Option<Arc<dyn Clock>>,
    pub(crate) sealing: Sealing,
}

impl MongoEventStore {
    /// A store in `db`, reached through that database's client. The client is never closed.
    pub fn new(db: &Database) -> Self {
        Self {
            db: mongo::majority(db.client(), db.name()),
            prefix: mongo::DEFAULT_PREFIX.into(),
            transaction_options: TransactionOptions::default(),
            new_id: uuid_v7(),
            manual_schema: false,
            renewal_client: None,
            clock: None,
            sealing: Sealing::default(),
        }
    }

    /// What the names of the collections begin with. The default is `relaybus_`.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..self }
    }

    /// Options for [`RelayBus::transaction`](crate::RelayBus::transaction). What they leave unset
    /// is snapshot reads and majority writes, which handlers' transactions always have.
    pub fn transaction_options(self, transaction_options: TransactionOptions) -> Self {
        Self { transaction_options, ..self }
    }

    /// Makes the ids of events that are published without one. It must never repeat itself.
    /// The default is UUID version 7.
    pub fn id_generator(self, generate: impl Fn() -> String + Send + Sync + 'static) -> Self {
        Self { new_id: Arc::new(generate), ..self }
    }

    /// Leaves the [schema](Self::schema) to you. Connecting checks it, and neither creates a
    /// collection or an index nor migrates.
    pub fn manual_schema(self) -> Self {
        Self { manual_schema: true, ..self }
    }

    /// A second client to the same deployment, for renewing leases and reading the server's time.
    ///
    /// A worker starts no handler that would take the pool's last connection. Give it this client if
    /// the pool can fill all the same: with the application's own queries, or with long ones that
    /// handlers begin late.
    pub fn renewal_client(self, client: Client) -> Self {
        Self { renewal_client: Some(client), ..self }
    }

    /// Connects to a sealed store without its key, as an operator's tool may. The bus can then
    /// inspect and repair, but it can neither decrypt contents nor publish.
    pub fn without_key(mut self) -> Self {
        self.sealing.may_lack_key = true;
        self
    }

    /// Follows `clock` instead of the server's. For tests.
    pub fn clock(self, clock: impl Clock) -> Self {
        Self { clock: Some(Arc::new(clock)), ..self }
    }

    /// The collections and indexes that the store needs.
    pub fn schema(&self) -> Vec<CollectionSchema> {
        let collections = [
            (EVENTS, indexes::of_events(), Some("_id")),
            (DELIVERIES, indexes::of_deliveries(), Some("route")),
            (KEYS, Vec::new(), Some("_id")),
            (TIMERS, indexes::of_origin(Origin::Timers), Some("key")),
            (SCHEDULES, indexes::of_origin(Origin::Schedules), None),
            (INTAKE, indexes::of_origin(Origin::Intake), None),
            (LINEAGES, indexes::of_shared_lineages(), Some("_id")),
            (LIMITS, Vec::new(), None),
            (SUBSCRIPTIONS, Vec::new(), None),
            (WORKERS, Vec::new(), None),
        ];
        let named = |(name, indexes, shard_key)| CollectionSchema {
            name: self.name(name),
            indexes,
            shard_key,
            validator: (name == INTAKE).then(arrival::validator),
        };
        collections.map(named).into()
    }

    /// Migrates a store of an earlier release, creates what is missing of the
    /// [schema](Self::schema), and drops no data. It is safe to repeat, and to run from many
    /// processes at once. Connecting does it by default.
    ///
    /// Replacing the intake's validator takes the privilege `collMod`. Without that, it logs a warning.
    pub async fn setup(&self) -> Result<()> {
        self.managed(true).await?.0.ensure().await
    }

    /// Spreads events, deliveries, timers and key counters over the shards of a cluster, after
    /// [set-up](Self::setup). It is safe to repeat, and to run beside publishers and workers.
    ///
    /// It takes a user with the `enableSharding` privilege, as in the role `clusterManager`.
    pub async fn shard(&self) -> Result<()> {
        self.managed(true).await?.0.shard().await
    }

    async fn managed(&self, create: bool) -> Result<(Schema, Topology)> {
        mongo::check_prefix(&self.prefix)?;
        let topology = mongo::require_transactions(&self.db).await?;
        let format = Some(self.format());
        Ok((Schema { db: self.db.clone(), collections: self.schema(), create, format }, topology))
    }

    fn format(&self) -> Format {
        Format::of_bus(&self.db, &self.prefix)
    }

    fn name(&self, collection: &str) -> String {
        format!("{}{collection}", self.prefix)
    }

    async fn backend(self) -> Result<Backend<ClientSession>> {
        let keys = self.db.collection(&self.name(KEYS));
        let business = MongoTransactor::with_options(&keys, self.transaction_options.clone())?;
        let (schema, topology) = self.managed(!self.manual_schema).await?;
        schema.ensure().await?;
        let collection = |name| self.db.collection(&self.name(name));
        let connect = || sealing::connect(collection(SUBSCRIPTIONS), self.sealing.clone());
        let sealer = Arc::new(retry_idempotent(DATABASE_WAIT, connect).await?);
        let store = Arc::new(MongoStore {
            has_bulk_write: retry_idempotent(DATABASE_WAIT, || has_bulk_write(collection(KEYS)))
                .await?,
            is_sharded: topology == Topology::Sharded,
            events: collection(EVENTS),
            deliveries: collection(DELIVERIES),
            keys: collection(KEYS),
            timers: collection(TIMERS),
            schedules: collection(SCHEDULES),
            intake: collection(INTAKE),
            lineages: collection(LINEAGES),
            subscriptions: collection(SUBSCRIPTIONS),
            heartbeats: Heartbeats { collection: collection(WORKERS), prefix: String::new() },
            prefix: self.prefix.clone(),
            sealer: sealer.clone(),
            schema,
            format: self.format(),
            format_watch: FormatWatch::default(),
        });
        let begin_retention = |store: Arc<MongoStore>| async move { store.begin_retention().await };
        retry_idempotent(DATABASE_WAIT, || begin_retention(store.clone())).await?;
        let renewal_client = self.renewal_client.as_ref().unwrap_or(self.db.client());
        let renewal_db = mongo::majority(renewal_client, self.db.name());
        Ok(Backend {
            store,
            limits: Arc::new(LimitCollection(collection(LIMITS))),
            business: Arc::new(business),
            own: Arc::new(MongoTransactor::new(&keys)),
            guarded: Arc::new(MongoTransactor::guarded(&keys)),
            renewals: Arc::new(MongoTransactor::new(&renewal_db.collection(keys.name()))),
            clock: mongo::clock(self.clock, &renewal_db),
            pool: Some(Arc::new(self.db.client().clone())),
            new_id: self.new_id,
            sealer,
            home: Home::Mongo { db: self.db, prefix: self.prefix },
        })
    }
}

impl EventStore for MongoEventStore {
    type Session = ClientSession;
}

impl super::Connect<ClientSession> for MongoEventStore {
    fn connect(self) -> BoxFuture<'static, Result<Backend<ClientSession>>> {
        Box::pin(self.backend())
    }
}

impl fmt::Debug for MongoEventStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("MongoEventStore"))
            .field("database", &self.db.name())
            .field("prefix", &self.prefix)
            .finish_non_exhaustive()
    }
}

/// Whether one command can write to two collections. The server's version does not tell, since a
/// half-upgraded 8.0 refuses, so this tries a delete that matches nothing.
async fn has_bulk_write(keys: Collection<Document>) -> Result<bool> {
    let nothing = DeleteOneModel::builder().namespace(keys.namespace()).filter(doc! { "_id": 0 });
    let probe = keys.client().bulk_write([nothing.build()]).write_concern(WriteConcern::majority());
    let is_refusal = |kind: &ErrorKind| {
        matches!(kind, ErrorKind::IncompatibleServer { .. } | ErrorKind::Command(_))
    };
    match probe.await.map_err(Error::from) {
        Err(error) if error.is_retryable() => Err(error),
        Err(Error::Database(error)) if is_refusal(&error.kind) => Ok(false),
        probed => probed.map(|_| true),
    }
}

struct MongoStore {
    events: Collection<Document>,
    deliveries: Collection<Document>,
    keys: Collection<Document>,
    timers: Collection<Document>,
    schedules: Collection<Document>,
    intake: Collection<Document>,
    lineages: Collection<Document>,
    subscriptions: Collection<Document>,
    heartbeats: Heartbeats,
    prefix: String,
    sealer: Arc<Sealer>,
    schema: Schema,
    format: Format,
    format_watch: FormatWatch,
    has_bulk_write: bool,
    /// Whether it is behind a `mongos`, where the collections may be sharded at any moment.
    is_sharded: bool,
}

impl Store<ClientSession> for MongoStore {}

impl MongoStore {
    /// Reads the matching documents as `D`.
    async fn read<D: DeserializeOwned + Send + Sync>(
        &self,
        conn: &mut Conn<'_>,
        collection: &Collection<Document>,
        filter: Document,
        options: FindOptions,
    ) -> Result<Vec<D>> {
        let typed = collection.clone_with_type::<D>();
        let cursor = typed.find(filter).with_options(options).session(&mut *conn.session).await;
        mongo::collect(self.schema.check_index(cursor).await?, conn.session).await
    }

    /// Counts the documents that match a filter, through the index that it needs.
    async fn count_up_to(
        &self,
        conn: &mut Conn<'_>,
        collection: &Collection<Document>,
        (filter, index): (Document, Document),
        limit: u64,
    ) -> Result<u64> {
        let count = collection.count_documents(filter).limit(limit).hint(Hint::Keys(index));
        self.schema.check_index(count.max_time(READ_TIME).session(&mut *conn.session).await).await
    }

    fn namespace<'a>(&'a self, collection: &'a Collection<Document>) -> (&'a str, &'a str) {
        (self.schema.db.name(), collection.name())
    }
}
