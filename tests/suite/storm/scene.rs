//! Servers, workers and publishers at work, and the reckoning afterwards.

use std::collections::{BTreeSet, HashSet};
use std::time::{Duration, Instant};

use futures::TryStreamExt;
use futures::future::try_join_all;
use mongodb::Database;
use mongodb::bson::{Document, doc};
use relaybus::mail::audit::MongoAudit;
use relaybus::mail::store::MongoOutbox;
use relaybus::mail::{JobState, Outbox};
use relaybus::*;
use tempfile::TempDir;

use super::app::{self, MAIL_EVERY, Settings};
use super::crew::Crew;
use super::{books, clock, intake, judge, tenants};
use crate::mail::script;
use crate::records::pending;
use crate::support::cluster::Cluster;
use crate::support::*;

const ACCOUNTS: u64 = 20;
/// The most in one transaction.
const POSTINGS: i64 = 8;
const PUBLISHERS: u64 = 2;
/// Publishers wait while this many of a subscriber's deliveries do. Or else the backlog of a long
/// storm would tell only how slow the machine is.
pub const BACKLOG: u64 = 100;
/// Between two transactions of one publisher.
const PAUSE: Duration = Duration::from_millis(40);

pub struct Scene {
    pub crew: Crew,
    pub cluster: Cluster,
    /// Through a client that no fail point hits.
    pub db: Database,
    pub bus: RelayBus,
    pub lease: Duration,
    /// Whether publishers wait for the workers.
    pub holds_back: bool,
    outbox: Outbox,
    smtp: script::Server,
    settings: Settings,
    _directory: TempDir,
}

/// What was found, beside what [`Scene::reckon`] asserts.
pub struct Reckoning {
    pub repeated: i64,
    pub unknown_mails: u64,
}

impl Scene {
    pub async fn on(cluster: Cluster, lease: Duration) -> anyhow::Result<Self> {
        let directory = tempfile::tempdir()?;
        let smtp = script::Server::start().await;
        let db = cluster.client().await.database("storm");
        let settings = Settings {
            uri: cluster.uri(),
            smtp: smtp.url("right"),
            log: directory.path().join("observed"),
            lease,
            takes_poison: true,
        };
        let bus = RelayBus::mongo(&db).await?;
        let outbox = app::outbox(&db).await?;
        books::setup(&db, &bus).await?;
        db.create_collection("receipts").await?;
        clock::setup(&db).await?;
        intake::setup(&db).await?;
        tenants::setup(&db).await?;
        let chores = crate::records::queue(&db.collection("chores"));
        chores.worker((), async |(), _, _| Ok(())).create_indexes().await?;
        let crew = Crew::start(&settings, directory.path()).await;
        Ok(Self {
            crew,
            cluster,
            db,
            bus,
            lease,
            holds_back: true,
            outbox,
            smtp,
            settings,
            _directory: directory,
        })
    }

    pub async fn shard(&self) -> Test {
        MongoEventStore::new(&self.db).shard().await?;
        MongoOutbox::new(&self.db).shard().await?;
        Ok(MongoAudit::new(&self.db).shard().await?)
    }

    /// Publishes events, sets timers and inserts records for as long as `meanwhile` takes.
    pub async fn under_load(&self, seed: u64, meanwhile: impl Future<Output = Test>) -> Test {
        clock::has_ticked(&self.db).await;
        let db = app::connect(&self.settings.uri).await;
        let stop = CancellationToken::new();
        let bus = RelayBus::mongo(&db).await?;
        let chores = self.db.collection::<Document>("chores");
        let publish = async |publisher: u64| {
            let mut random = fastrand::Rng::with_seed(seed ^ publisher);
            for n in (0..).take_while(|_| !stop.is_cancelled()) {
                books::post(&db, &bus, n, random.u64(..ACCOUNTS), random.i64(1..=POSTINGS)).await?;
                if n % 2 == 0 {
                    // Whether or not it lands, the reckoning goes by what is there.
                    let _ = chores.insert_one(pending(&random.u64(..).to_string())).await;
                }
                if n % 4 == 0 {
                    tenants::publish(&bus, n == 0, &mut random).await;
                }
                if n % 4 == 2 {
                    intake::scan(&db, &bus, &mut random).await;
                }
                if n % 4 == 1 {
                    clock::set_alarm(&db, &bus, &mut random).await;
                }
                tokio::time::sleep(PAUSE).await;
                while self.holds_back && self.is_backed_up().await && !stop.is_cancelled() {
                    tokio::time::sleep(5 * PAUSE).await;
                }
            }
            anyhow::Ok(())
        };
        let meanwhile = async { meanwhile.await.inspect(|()| stop.cancel()) };
        tokio::try_join!(try_join_all((0..PUBLISHERS).map(publish)), meanwhile)?;
        Ok(())
    }

    async fn is_backed_up(&self) -> bool {
        let deliveries = self.db.collection::<Document>("relaybus_deliveries");
        let waiting =
            deliveries.count_documents(doc! { "subscriber": "project", "state": "pending" });
        waiting.await.is_ok_and(|count| count >= BACKLOG)
    }

    /// Waits until the backlog has cleared by itself, and judges what happened.
    pub async fn reckon(&self) -> anyhow::Result<Reckoning> {
        let started = Instant::now();
        while let Some(left) = self.backlog().await.map_or_else(
            |e| Some(vec![e.to_string()]),
            |left| Some(left).filter(|left| !left.is_empty()),
        ) {
            assert!(
                started.elapsed() < PATIENCE,
                "{left:#?} is left, after {:#?}",
                self.crew.complaints()
            );
            tokio::time::sleep(250 * MILLI).await;
        }
        println!("the backlog cleared in {:.1?}", started.elapsed());
        let verdict = judge::check(&self.db, &self.settings.log).await?;
        println!("{verdict}");
        assert!(verdict.is_clean() && !verdict.committed.is_empty());
        self.judge_records().await?;
        clock::judge(&self.db).await?;
        intake::judge(&self.db).await?;
        tenants::judge(&self.db).await?;
        let unknown_mails = self.judge_mail(&verdict).await?;
        let mut endings = self.crew.endings.all();
        endings.retain(|ending| !["exit 0", "signal 6", "signal 9"].contains(&ending.as_str()));
        assert!(endings.is_empty(), "{endings:?}: {:#?}", self.crew.complaints());
        Ok(Reckoning { repeated: verdict.observe.doubled, unknown_mails })
    }

    /// What is not finished. Timers and the intake come before subscribers, and those before mail, since each adds to the next.
    async fn backlog(&self) -> anyhow::Result<Vec<String>> {
        self.bus.operator().pause_schedule("tick").await?;
        let timers = self.bus.operator().timers(None).limit(1).await?.items;
        let mut left = Vec::from_iter(timers.iter().map(|timer| format!("{timer:?}")));
        left.extend((self.bus.operator().intake(None).await?.waiting > 0).then(|| "intake".into()));
        for subscriber in self.bus.operator().subscribers().await? {
            for state in [
                DeliveryState::Pending,
                DeliveryState::Running,
                DeliveryState::Held,
                DeliveryState::Pending,
            ] {
                let unfinished = Deliveries::of(&subscriber).state(state);
                let page = self.bus.operator().list(&unfinished).limit(1).await?;
                left.extend(page.items.iter().map(|delivery| format!("{delivery:?}")));
            }
        }
        left.extend((!self.outbox.is_idle().await?).then(|| "mail".into()));
        let chores = self.db.collection::<Document>("chores");
        left.extend(
            chores.find_one(doc! { "status": { "$ne": "done" } }).await?.map(|it| it.to_string()),
        );
        Ok(left)
    }

    async fn judge_records(&self) -> Test {
        let labels = async |name| {
            let all = self.db.collection::<Document>(name);
            let all = all.find(doc! {}).sort(doc! { "label": 1 });
            let labels = all.await?.map_ok(|it| it.get_str("label").unwrap().to_owned());
            anyhow::Ok(labels.try_collect::<Vec<_>>().await?)
        };
        let chores = labels("chores").await?;
        let receipts = labels("receipts").await?;
        println!("{} records, {} receipts", chores.len(), receipts.len());
        assert!(chores == receipts && !chores.is_empty());
        Ok(())
    }

    /// Each mail was accepted and arrived once, or is unknown and arrived at most once.
    async fn judge_mail(&self, verdict: &judge::Verdict) -> anyhow::Result<u64> {
        let subject = |body: &String| {
            body.lines().find_map(|line| line.strip_prefix("Subject: ")).unwrap().to_owned()
        };
        let arrivals = Vec::from_iter(self.smtp.bodies().iter().map(subject));
        let arrived = BTreeSet::from_iter(arrivals.iter().cloned());
        assert_eq!(arrivals.len(), arrived.len(), "a mail was sent twice");
        let mut owed = BTreeSet::new();
        for (account, &last) in &verdict.committed {
            owed.extend((1..=last / MAIL_EVERY).map(|n| format!("{account} {}", n * MAIL_EVERY)));
        }
        let in_doubt = self.outbox.list(JobState::DeliveryUnknown).limit(1000).await?.items;
        let mut excused = HashSet::new();
        for job in &in_doubt {
            let data = self.outbox.get(&job.id).await?.and_then(|job| job.data).unwrap();
            excused.extend(owed.iter().find(|subject| data.contains(&format!("\"{subject}\""))));
        }
        let stats = self.outbox.stats().await?;
        println!("{} mails owed, {} arrived, {stats:?}", owed.len(), arrived.len());
        assert!(
            arrived.is_subset(&owed) && owed.difference(&arrived).all(|it| excused.contains(it))
        );
        assert_eq!(stats.accepted + stats.delivery_unknown, owed.len() as u64);
        Ok(stats.delivery_unknown)
    }
}
