//! A check-up of the deployment. It creates and repairs nothing.

use std::time::Duration;

use mongodb::Database;
use serde_json::{Value, json};

use super::environment::database;
use super::stores::Stores;
use super::terminal::Terminal;
use super::{Unfinished, tables};
use crate::mongo::Topology;
use crate::mongo::checkup::{self, Server};
use crate::operations::views;
use crate::{CollectionSchema, Error, Operator, Result, Stats};

/// A subscriber that has had no worker for less than this may be in a deploy, or run only now and then.
const ABANDONED_AFTER: Duration = Duration::from_hours(7 * 24);

#[derive(Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Severity {
    Ok,
    Warning,
    Problem,
}

#[derive(Default)]
struct Findings(Vec<(&'static str, Severity, String)>);

pub(super) async fn run(stores: &Stores, terminal: Terminal) -> anyhow::Result<()> {
    let db = database().await?;
    let mut findings = Findings::default();
    let server = checkup::server(&db).await?;
    let collections = stores.schema_in_use(&db).await?;
    findings.of_server(&server);
    if !checkup::can_kill_sessions(&db).await? {
        let text = "the server refuses `killSessions`, so what a dead worker's transaction holds \
                    goes on only when the server ends that, after up to 90 seconds";
        findings.add("recovery", Severity::Warning, text);
    }
    let may_work = findings.of_privileges(&db, &collections).await?;
    let is_set_up = may_work && findings.of_schema(&db, &collections).await?;
    if is_set_up {
        match stores.admin().await.map(|admin| admin.operator) {
            Ok(Some(operator)) => {
                findings.of_subscribers(&operator).await?;
                findings.of_data(&operator).await?;
            }
            Ok(None) => {}
            Err(Error::Format { problem }) => {
                findings.add("format", Severity::Problem, problem);
            }
            Err(error) => return Err(error.into()),
        }
    }

    let finding = |(check, status, text): &(_, _, _)| json!({ "check": check, "status": status, "finding": text });
    terminal.show(
        &json!({ "checks": Value::from_iter(findings.0.iter().map(finding)) }),
        tables::checks,
    )?;
    match findings.0.iter().filter(|(_, status, _)| *status == Severity::Problem).count() {
        0 => Ok(()),
        count => Err(Unfinished(format!("problems found: {count}")).into()),
    }
}

impl Findings {
    fn add(&mut self, check: &'static str, status: Severity, text: impl Into<String>) -> bool {
        self.0.push((check, status, text.into()));
        status != Severity::Problem
    }

    fn of_server(&mut self, Server { topology, version, members, arbiters }: &Server) {
        match version.split('.').next().and_then(|major| major.parse::<u32>().ok()) {
            Some(6..) => self.add("version", Severity::Ok, format!("MongoDB {version}")),
            _ => self.add(
                "version",
                Severity::Problem,
                format!("MongoDB {version}; use 6.0 or later"),
            ),
        };
        let (status, text) = match topology {
            Topology::Standalone => (Severity::Problem, Error::Standalone.to_string()),
            Topology::Sharded => (Severity::Ok, "a sharded cluster".into()),
            Topology::ReplicaSet if *arbiters > 0 => (
                Severity::Warning,
                "with an arbiter, losing one member can stall majority writes; give it data".into(),
            ),
            Topology::ReplicaSet if *members < 3 => (
                Severity::Warning,
                format!(
                    "a replica set of {members}, which cannot fail over; use three members in production"
                ),
            ),
            Topology::ReplicaSet => (Severity::Ok, format!("a replica set of {members}")),
        };
        self.add("topology", status, text);
    }

    async fn of_privileges(
        &mut self,
        db: &Database,
        collections: &[CollectionSchema],
    ) -> Result<bool> {
        let (status, text) = match checkup::missing_actions(db, collections).await? {
            None => (Severity::Warning, "the server asks for no login".into()),
            Some(missing) if missing.is_empty() => {
                (Severity::Ok, "the user has all that is needed".into())
            }
            Some(missing) => (
                Severity::Problem,
                format!("the user lacks {missing:?}; grant the role `readWrite`"),
            ),
        };
        Ok(self.add("privileges", status, text))
    }

    async fn of_schema(&mut self, db: &Database, collections: &[CollectionSchema]) -> Result<bool> {
        let mut is_whole = true;
        for collection in collections {
            if let Some(problem) = checkup::schema_problem(db, collection).await? {
                is_whole = self.add("indexes", Severity::Problem, problem);
            }
        }
        Ok(match collections.len() {
            0 => self.add(
                "indexes",
                Severity::Problem,
                "nothing is set up; check the database and --prefix, or run `relaybus setup`",
            ),
            count => {
                is_whole
                    && self.add("indexes", Severity::Ok, format!("{count} collections have theirs"))
            }
        })
    }

    async fn of_subscribers(&mut self, operator: &Operator) -> Result<()> {
        for id in operator.subscribers().await? {
            let mut found = troubles(&id, &operator.stats(&id).await?);
            if found.is_empty() {
                found.push((Severity::Ok, "is served".into()));
            }
            for (status, text) in found {
                self.add("subscribers", status, format!("`{id}` {text}"));
            }
        }
        Ok(())
    }

    async fn of_data(&mut self, operator: &Operator) -> Result<()> {
        if operator.retention().await?.finished.is_none() {
            let text = "none is stored, so nothing is purged; set it with `relaybus retention`";
            self.add("retention", Severity::Warning, text);
        }
        let set_aside = operator.intake(None).await?.set_aside;
        if set_aside > 0 {
            let text = format!(
                "{set_aside} documents have been set aside; `relaybus stats` gives the reasons"
            );
            self.add("intake", Severity::Problem, text);
        }
        let damage = operator.find_damage().await?;
        let rebuild = "as after a drop or a partial restore; run `relaybus rebuild`";
        if damage.deliveries > 0 {
            let text = format!("{} deliveries are missing, {rebuild}", damage.deliveries);
            self.add("data", Severity::Problem, text);
        }
        if damage.keys > 0 {
            let text = format!("the counters of {} keys have gone back, {rebuild}", damage.keys);
            self.add("data", Severity::Problem, text);
        }
        for id in &damage.unregistered {
            let text = format!(
                "`{id}` has lost its subscription, and gets no events; start its worker, which \
                 registers again and catches up"
            );
            self.add("data", Severity::Problem, text);
        }
        if damage == Default::default() {
            self.add("data", Severity::Ok, "every event has its deliveries and its key's counter");
        }
        Ok(())
    }
}

/// All that is wrong with one subscriber.
fn troubles(id: &str, it: &Stats) -> Vec<(Severity, String)> {
    let mut found = Vec::new();
    let mut problem = |text: String| found.push((Severity::Problem, text));
    if it.awaits_replay {
        problem(format!(
            "awaits a replay, which stops every purge; run `relaybus replay {id}`, with --resume if \
             one was cut off"
        ));
    }
    if it.programs.len() > 1 {
        problem(format!(
            "is run by the programs {:?}, and each gets only a share of its events; give each \
             service its own subscriber id, or both the same `program` name",
            it.programs
        ));
    }
    if it.held > 0 {
        problem(format!(
            "has keys that dead letters hold ({}); see `relaybus dead {id}`, then requeue or bury",
            it.held
        ));
    }
    if it.workers > 0 && !it.unknown_types.is_empty() {
        problem(format!(
            "has no handler for {:?} in its live workers; deploy one. Only if the type is no longer \
             wanted, run `relaybus remove {id} --type`",
            it.unknown_types
        ));
    }
    if it.workers == 0 {
        found.push(without_worker(id, it));
    }
    if it.paused || !it.paused_types.is_empty() {
        found.push((Severity::Warning, format!("is paused, with {} pending", it.pending)));
    }
    if it.dead > 0 {
        let text = format!("has {} dead letters; see `relaybus dead {id}`", it.dead);
        found.push((Severity::Warning, text));
    }
    found
}

fn without_worker(id: &str, it: &Stats) -> (Severity, String) {
    let since = it.served_at.map(views::time).unwrap_or_default();
    let absence = it.served_at.and_then(|at| at.elapsed().ok()).unwrap_or_default();
    match it.due {
        0 => (Severity::Warning, "has no worker, and nothing is due".into()),
        due if absence < ABANDONED_AFTER => {
            (Severity::Problem, format!("has no worker, and {due} deliveries are due; start one"))
        }
        _ => (
            Severity::Problem,
            format!(
                "seems abandoned, with no worker since {since} and {} pending; start one, or run \
                 `relaybus remove {id}`",
                it.pending
            ),
        ),
    }
}
