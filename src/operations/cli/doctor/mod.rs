//! A check-up of the deployment. It creates and repairs nothing.

mod findings;
mod work;

use mongodb::Database;

use self::findings::Severity::{Problem, Warning};
use self::findings::{Findings, Severity};
use super::environment::database;
use super::exit::WorkLeft;
use super::stores::Stores;
use super::tables::layout::{TextTable, as_in_json};
use super::terminal::Terminal;
use crate::mongo::Topology;
use crate::mongo::checkup::{self, ServerInfo};
use crate::{CollectionSchema, Error, Operator, Result};

/// Most keys are taken to be idle if there are more than `MANY_KEYS` key counters, and more than
/// `KEYS_PER_EVENT` for each event.
const MANY_KEYS: u64 = 10_000;
const KEYS_PER_EVENT: u64 = 5;

pub(super) async fn run(stores: &Stores, terminal: Terminal) -> anyhow::Result<()> {
    let db = database().await?;
    let mut findings = Findings::default();
    let server = checkup::server(&db).await?;
    let collections = stores.schema_in_use(&db).await?;
    check_server(&mut findings, &server);
    if !checkup::can_kill_sessions(&db).await? {
        let text = "the server refuses `killSessions`, so what a dead worker's transaction holds \
                    goes on only when the server ends that, after up to 90 seconds";
        findings.add("recovery", Warning, text);
    }
    let may_work = check_privileges(&mut findings, &db, &collections).await?;
    let is_set_up = may_work && check_schema(&mut findings, &db, &collections).await?;
    if may_work && let Some(problem) = checkup::outdated_validator(&db, &collections).await? {
        findings.add("validator", Warning, problem);
    }
    let mut is_complete = false;
    if is_set_up {
        match stores.admin().await {
            Ok(admin) => {
                work::check(&mut findings, &admin.stats(None).await?);
                #[cfg(feature = "mail")]
                check_mail_retention(&mut findings, &admin).await?;
                if let Some(operator) = &admin.operator {
                    check_data(&mut findings, operator).await?;
                    check_counters(&mut findings, operator, &db, stores.collection_prefix())
                        .await?;
                }
                is_complete = true;
            }
            Err(Error::Format { problem }) => findings.add("format", Problem, problem),
            Err(error) => return Err(error.into()),
        }
    }
    if !is_complete {
        let text = "subscribers, mail and data were not checked; fix the above, and run this again";
        findings.add("work", Warning, text);
    }

    let table = TextTable::of(&findings.checks)
        .column("status", |it| as_in_json(&it.status))
        .column("check", |it| it.check)
        .column("finding", |it| &it.finding);
    terminal.say(&findings, table.text())?;
    match findings.problems() {
        0 => Ok(()),
        count => Err(WorkLeft(format!("problems found: {count}")).into()),
    }
}

fn check_server(
    findings: &mut Findings,
    ServerInfo { topology, version, members, arbiters }: &ServerInfo,
) {
    match version.split('.').next().and_then(|major| major.parse::<u32>().ok()) {
        Some(6..) => findings.add("version", Severity::Ok, format!("MongoDB {version}")),
        _ => findings.add("version", Problem, format!("MongoDB {version}; use 6.0 or later")),
    }
    let (status, text) = match topology {
        Topology::Standalone => (Problem, Error::Standalone.to_string()),
        Topology::Sharded => (Severity::Ok, "a sharded cluster".into()),
        Topology::ReplicaSet if *arbiters > 0 => (
            Warning,
            "with an arbiter, losing one member can stall majority writes; give it data".into(),
        ),
        Topology::ReplicaSet if *members < 3 => (
            Warning,
            format!(
                "a replica set of {members}, which cannot fail over; use three members in production"
            ),
        ),
        Topology::ReplicaSet => (Severity::Ok, format!("a replica set of {members}")),
    };
    findings.add("topology", status, text);
}

/// Returns whether the user may do all that the other checks need.
async fn check_privileges(
    findings: &mut Findings,
    db: &Database,
    collections: &[CollectionSchema],
) -> Result<bool> {
    let (status, text) = match checkup::missing_actions(db, collections).await? {
        None => (Warning, "the server asks for no login".into()),
        Some(missing) if missing.is_empty() => {
            (Severity::Ok, "the user has all that is needed".into())
        }
        Some(missing) => {
            (Problem, format!("the user lacks {missing:?}; grant the role `readWrite`"))
        }
    };
    findings.add("privileges", status, text);
    Ok(status != Problem)
}

/// Returns whether the store is set up in full.
async fn check_schema(
    findings: &mut Findings,
    db: &Database,
    collections: &[CollectionSchema],
) -> Result<bool> {
    if collections.is_empty() {
        let text = "nothing is set up; check the database and --prefix, or run `relaybus setup`";
        findings.add("indexes", Problem, text);
        return Ok(false);
    }
    let mut is_whole = true;
    for collection in collections {
        if let Some(problem) = checkup::schema_problem(db, collection).await? {
            findings.add("indexes", Problem, problem);
            is_whole = false;
        }
    }
    if is_whole {
        findings.add(
            "indexes",
            Severity::Ok,
            format!("{} collections have theirs", collections.len()),
        );
    }
    Ok(is_whole)
}

#[cfg(feature = "mail")]
async fn check_mail_retention(
    findings: &mut Findings,
    admin: &crate::operations::Admin,
) -> Result<()> {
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
            findings.add("retention", Warning, text);
        }
    }
    Ok(())
}

async fn check_counters(
    findings: &mut Findings,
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
        findings.add("retention", Warning, text);
    }
    Ok(())
}

async fn check_data(findings: &mut Findings, operator: &Operator) -> Result<()> {
    if operator.retention().await?.finished.is_none() {
        let text = "none is stored, so nothing is purged; set it with `relaybus retention`";
        findings.add("retention", Warning, text);
    }
    let set_aside = operator.intake(None).await?.set_aside;
    if set_aside > 0 {
        let text = format!(
            "{set_aside} documents have been set aside, and may hold back their keys; `relaybus intake list` gives the reasons"
        );
        findings.add("intake", Problem, text);
    }
    let damage = operator.find_damage().await?;
    let rebuild = "as after a drop or a partial restore; run `relaybus rebuild`";
    if damage.deliveries > 0 {
        let text = format!("{} deliveries are missing, {rebuild}", damage.deliveries);
        findings.add("data", Problem, text);
    }
    if damage.keys > 0 {
        let text = format!("the counters of {} keys have gone back, {rebuild}", damage.keys);
        findings.add("data", Problem, text);
    }
    for id in &damage.unregistered {
        let text = format!(
            "`{id}` has lost its subscription, and gets no events; start its worker, which \
             registers again and catches up"
        );
        findings.add("data", Problem, text);
    }
    if damage == Default::default() {
        findings.add("data", Severity::Ok, "every event has its deliveries and its key's counter");
    }
    Ok(())
}
