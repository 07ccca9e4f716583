//! A check-up of the deployment. It creates and repairs nothing.

mod work;

use mongodb::Database;
use serde_json::{Value, json};

use super::environment::database;
use super::stores::Stores;
use super::terminal::Terminal;
use super::{Unfinished, tables};
use crate::mongo::Topology;
use crate::mongo::checkup::{self, Server};
use crate::{CollectionSchema, Error, Operator, Result};

/// Most keys are taken to be idle if there are more than `MANY_KEYS` key counters, and more than
/// `KEYS_PER_EVENT` for each event.
const MANY_KEYS: u64 = 10_000;
const KEYS_PER_EVENT: u64 = 5;

#[derive(Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Severity {
    Ok,
    Warning,
    Problem,
}

#[derive(Default)]
struct CheckResults(Vec<(&'static str, Severity, String)>);

pub(super) async fn run(stores: &Stores, terminal: Terminal) -> anyhow::Result<()> {
    let db = database().await?;
    let mut findings = CheckResults::default();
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
    if may_work && let Some(problem) = checkup::outdated_validator(&db, &collections).await? {
        findings.add("validator", Severity::Warning, problem);
    }
    let mut is_complete = false;
    if is_set_up {
        match stores.admin().await {
            Ok(admin) => {
                findings.of_work(&admin.stats(None).await?);
                #[cfg(feature = "mail")]
                findings.of_mail_retention(&admin).await?;
                if let Some(operator) = &admin.operator {
                    findings.of_data(operator).await?;
                    findings.of_counters(operator, &db, stores.collection_prefix()).await?;
                }
                is_complete = true;
            }
            Err(Error::Format { problem }) => {
                findings.add("format", Severity::Problem, problem);
            }
            Err(error) => return Err(error.into()),
        }
    }
    if !is_complete {
        let text = "subscribers, mail and data were not checked; fix the above, and run this again";
        findings.add("work", Severity::Warning, text);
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

impl CheckResults {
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

    #[cfg(feature = "mail")]
    async fn of_mail_retention(&mut self, admin: &crate::operations::Admin) -> Result<()> {
        let Some(outbox) = &admin.outbox else { return Ok(()) };
        // The command's own queue comes first, whether or not it has ever had mail.
        for (place, queue) in outbox.every_queue().await?.iter().enumerate() {
            let is_used = place > 0 || queue.stats_up_to(1).await? != Default::default();
            if is_used && queue.retention().await?.effective.is_none() {
                let text = format!(
                    "the mail queue `{0}` has none, so no job is purged; set it with `relaybus mail \
                     retention --queue {0}`",
                    queue.queue()
                );
                self.add("retention", Severity::Warning, text);
            }
        }
        Ok(())
    }

    async fn of_counters(
        &mut self,
        operator: &Operator,
        db: &Database,
        prefix: &str,
    ) -> Result<()> {
        let keys = checkup::estimated_count(db, &format!("{prefix}keys")).await?;
        let events = checkup::estimated_count(db, &format!("{prefix}events")).await?;
        if keys > MANY_KEYS.max(KEYS_PER_EVENT * events)
            && operator.retention().await?.idle_keys.is_none()
        {
            let text = format!(
                "{keys} keys have a counter, beside {events} events; if keys are used once, purge the idle ones with \
                 `relaybus retention --idle-keys 30days`"
            );
            self.add("retention", Severity::Warning, text);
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
                "{set_aside} documents have been set aside, and may hold back their keys; `relaybus intake list` gives the reasons"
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
