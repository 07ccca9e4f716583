//! A check-up of the deployment. It creates and repairs nothing.

use mongodb::Database;
use serde_json::{Value, json};

use super::environment::database;
use super::place::Place;
use super::terminal::Terminal;
use super::{Unfinished, tables};
use crate::mongo::Topology;
use crate::mongo::checkup::{self, Server};
use crate::{CollectionSchema, Error, Operator, Result};

#[derive(Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Warning,
    Problem,
}

#[derive(Default)]
struct Findings(Vec<(&'static str, Status, String)>);

pub(super) async fn run(place: &Place, terminal: Terminal) -> anyhow::Result<()> {
    let (db, mut findings) = (database().await?, Findings::default());
    let server = checkup::server(&db).await?;
    let collections = place.schema_in_use(&db).await?;
    findings.of_server(&server);
    let may_work = findings.of_privileges(&db, &collections).await?;
    let is_set_up = may_work && findings.of_schema(&db, &collections).await?;
    if is_set_up {
        match place.admin().await.map(|admin| admin.operator) {
            Ok(Some(operator)) => findings.of_subscribers(&operator).await?,
            Ok(None) => {}
            Err(Error::Format { problem }) => _ = findings.add("format", Status::Problem, problem),
            Err(error) => return Err(error.into()),
        }
    }

    let finding = |(check, status, text): &(_, _, _)| json!({ "check": check, "status": status, "finding": text });
    terminal.show(
        &json!({ "checks": Value::from_iter(findings.0.iter().map(finding)) }),
        tables::checks,
    )?;
    match findings.0.iter().filter(|(_, status, _)| *status == Status::Problem).count() {
        0 => Ok(()),
        count => Err(Unfinished(format!("problems found: {count}")).into()),
    }
}

impl Findings {
    fn add(&mut self, check: &'static str, status: Status, text: impl Into<String>) -> bool {
        self.0.push((check, status, text.into()));
        status != Status::Problem
    }

    fn of_server(&mut self, Server { topology, version, members, arbiters }: &Server) {
        match version.split('.').next().and_then(|major| major.parse::<u32>().ok()) {
            Some(6..) => self.add("version", Status::Ok, format!("MongoDB {version}")),
            _ => {
                self.add("version", Status::Problem, format!("MongoDB {version}; use 6.0 or later"))
            }
        };
        let (status, text) = match topology {
            Topology::Standalone => (Status::Problem, Error::Standalone.to_string()),
            Topology::Sharded => (Status::Ok, "a sharded cluster".into()),
            Topology::ReplicaSet if *arbiters > 0 => (
                Status::Warning,
                "with an arbiter, losing one member can stall majority writes; give it data".into(),
            ),
            Topology::ReplicaSet if *members < 3 => (
                Status::Warning,
                format!(
                    "a replica set of {members}, which cannot fail over; use three members in production"
                ),
            ),
            Topology::ReplicaSet => (Status::Ok, format!("a replica set of {members}")),
        };
        self.add("topology", status, text);
    }

    async fn of_privileges(
        &mut self,
        db: &Database,
        collections: &[CollectionSchema],
    ) -> Result<bool> {
        let (status, text) = match checkup::missing_actions(db, collections).await? {
            None => (Status::Warning, "the server asks for no login".into()),
            Some(missing) if missing.is_empty() => {
                (Status::Ok, "the user has all that is needed".into())
            }
            Some(missing) => {
                (Status::Problem, format!("the user lacks {missing:?}; grant the role `readWrite`"))
            }
        };
        Ok(self.add("privileges", status, text))
    }

    async fn of_schema(&mut self, db: &Database, collections: &[CollectionSchema]) -> Result<bool> {
        let mut is_whole = true;
        for collection in collections {
            if let Some(problem) = checkup::schema_problem(db, collection).await? {
                is_whole = self.add("indexes", Status::Problem, problem);
            }
        }
        Ok(match collections.len() {
            0 => self.add(
                "indexes",
                Status::Problem,
                "nothing is set up; check the database and --prefix, or run `relaybus setup`",
            ),
            count => {
                is_whole
                    && self.add("indexes", Status::Ok, format!("{count} collections have theirs"))
            }
        })
    }

    async fn of_subscribers(&mut self, operator: &Operator) -> Result<()> {
        for id in operator.subscribers().await? {
            let it = operator.stats(&id).await?;
            let (pending, dead) = (it.pending, it.dead + it.held);
            let (status, text) = match it.workers {
                _ if it.awaits_replay => (
                    Status::Problem,
                    format!(
                        "awaits a replay, which stops every purge; run `relaybus replay {id}`, with --resume if one was cut off"
                    ),
                ),
                0 if pending > 0 => (
                    Status::Problem,
                    format!(
                        "seems abandoned, with no worker and {pending} pending; start one, or run `relaybus remove {id}`"
                    ),
                ),
                0 => (Status::Warning, "has no worker".into()),
                _ if !it.unknown_types.is_empty() => (
                    Status::Problem,
                    format!(
                        "has no handler for {:?}; deploy one, or run `relaybus remove {id} --type`",
                        it.unknown_types
                    ),
                ),
                _ if it.paused || !it.paused_types.is_empty() => {
                    (Status::Warning, format!("is paused, with {pending} pending"))
                }
                _ if dead > 0 => {
                    (Status::Warning, format!("has {dead} dead letters; see `relaybus dead {id}`"))
                }
                _ => (Status::Ok, "is served".into()),
            };
            self.add("subscribers", status, format!("`{id}` {text}"));
        }
        Ok(())
    }
}
