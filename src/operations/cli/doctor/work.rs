//! The findings that `relaybus doctor` derives from the numbers that `stats` shows.

use std::time::Duration;

use serde_json::Value;

use super::{CheckResults, Severity};
use crate::common::instant::with_zone;
use crate::operations::cli::tables::layout::{failure, items, text, wait};
use crate::operations::cli::tables::mail_queues;
use crate::operations::duration::HumanDuration;

/// A subscriber that has had no worker for less than this may be in a deploy, or run only now and then.
const ABANDONED_AFTER: Duration = Duration::from_hours(7 * 24);

/// The lag at which the shipped alert fires.
const LONG_LAG_SECONDS: f64 = 300.0;

type Troubles = Vec<(Severity, String)>;

impl CheckResults {
    pub(super) fn of_work(&mut self, stats: &Value) {
        for subscriber in items(&stats["subscribers"]) {
            self.of_one("subscribers", &subscriber["id"], of_subscriber(subscriber));
        }
        for queue in mail_queues(stats) {
            self.of_one("mail", &queue["queue"], of_queue(queue));
        }
        for (status, finding) in of_waits(&stats["timerWaits"], &[]) {
            self.add("timers", status, format!("the bus {finding}"));
        }
        let intake = &stats["intake"];
        // Documents that wait behind one that is set aside are no sign of a missing worker.
        if let Some(age) = long_lag(&intake["oldestSeconds"]).filter(|_| intake["held"] == 0) {
            let finding = format!(
                "{} documents wait, the oldest for {age}; start any worker of the bus, which adopts them",
                intake["waiting"]
            );
            self.add("intake", Severity::Problem, finding);
        }
    }

    fn of_one(&mut self, check: &'static str, name: &Value, mut troubles: Troubles) {
        if troubles.is_empty() {
            troubles.push((Severity::Ok, "is served".into()));
        }
        for (status, finding) in troubles {
            self.add(check, status, format!("`{}` {finding}", text(name)));
        }
    }
}

fn of_subscriber(it: &Value) -> Troubles {
    let id = text(&it["id"]);
    if it["removed"] == true {
        let finding = format!(
            "has been removed, and its dead letters keep their events; see `relaybus dead {id}`, then cancel them"
        );
        return vec![(Severity::Warning, finding)];
    }
    let mut found = of_waits(&it["waits"], &["held", "no_worker", "unknown_type", "replay"]);
    let mut problem = |finding: String| found.push((Severity::Problem, finding));
    if it["awaitsReplay"] == true {
        problem(format!(
            "awaits a replay, which stops every purge; run `relaybus replay {id}`, with --resume if \
             one was cut off"
        ));
    }
    if items(&it["programs"]).len() > 1 {
        problem(format!(
            "is run by the programs {:?}, and each gets only a share of its events; give each \
             service its own subscriber id, or both the same `program` name",
            names(&it["programs"])
        ));
    }
    if it["held"] != 0 {
        problem(format!(
            "has keys that dead letters hold ({}); see `relaybus dead {id}`, then requeue or bury",
            it["held"]
        ));
    }
    if it["workers"] != 0 && !items(&it["unknownTypes"]).is_empty() {
        problem(format!(
            "has no handler for {:?} in its live workers; deploy one. Only if the type is no longer \
             wanted, run `relaybus remove {id} --type`",
            names(&it["unknownTypes"])
        ));
    }
    if it["workers"] == 0 {
        found.push(without_worker(&id, it));
    }
    let is_paused = it["paused"] == true || !items(&it["pausedTypes"]).is_empty();
    if is_paused && !has_wait(it, "paused") {
        found.push((Severity::Warning, format!("is paused, with {} pending", it["pending"])));
    }
    if it["retrying"] != 0 && !has_wait(it, "retrying") {
        let finding = format!(
            "retries {} deliveries; `relaybus deliveries {id} --state pending` shows their failures",
            it["retrying"]
        );
        found.push((Severity::Warning, finding));
    }
    or_lag(&mut found, it);
    if it["dead"] != 0 {
        let finding = format!("has {} dead letters; see `relaybus dead {id}`", it["dead"]);
        found.push((Severity::Warning, finding));
    }
    found
}

fn without_worker(id: &str, it: &Value) -> (Severity, String) {
    let since = text(&it["servedAt"]);
    let absence = with_zone(&since).and_then(|at| at.elapsed().ok()).unwrap_or_default();
    match &it["due"] {
        due if *due == 0 => (Severity::Warning, "has no worker, and nothing is due".into()),
        due if absence < ABANDONED_AFTER => {
            (Severity::Problem, format!("has no worker, and {due} deliveries are due; start one"))
        }
        _ => (
            Severity::Problem,
            format!(
                "seems abandoned, with no worker since {since} and {} pending; start one, or run \
                 `relaybus remove {id}`",
                it["pending"]
            ),
        ),
    }
}

fn of_queue(it: &Value) -> Troubles {
    // `relaybus setup` creates the outbox also where nobody sends mail.
    let counts = ["workers", "due", "delayed", "running", "accepted", "failed", "deliveryUnknown"];
    if counts.iter().all(|count| it[count] == 0) {
        return vec![(Severity::Ok, "has no mail, and no worker".into())];
    }
    let list = format!("relaybus mail list --queue {}", text(&it["queue"]));
    let mut found = of_waits(&it["waits"], &[]);
    if !has_wait(it, "mail_transport_down") {
        let status =
            if it["transportDown"] == true { Severity::Problem } else { Severity::Warning };
        found.extend(items(&it["outages"]).iter().map(|outage| {
            let (since, cause) = (text(&outage["since"]), failure(&outage["failure"]));
            (
                status,
                format!(
                    "has a transport that has been down since {since} ({cause}); fix that cause"
                ),
            )
        }));
    }
    if it["workers"] == 0 {
        found.push(match &it["due"] {
            due if *due == 0 => (Severity::Warning, "has no worker, and nothing is due".into()),
            due => {
                (Severity::Problem, format!("has no worker, and {due} mails are due; start one"))
            }
        });
    }
    if !items(&it["pauses"]).is_empty() && !has_wait(it, "mail_paused") {
        found.push((
            Severity::Warning,
            "is paused, in whole or for a tenant; `relaybus stats` says which".into(),
        ));
    }
    or_lag(&mut found, it);
    if it["deliveryUnknown"] != 0 {
        let finding = format!(
            "has {} mails that may or may not have gone out; see `{list} --state delivery_unknown`, then resolve them",
            it["deliveryUnknown"]
        );
        found.push((Severity::Problem, finding));
    }
    if it["failed"] != 0 {
        found.push((Severity::Warning, format!("has {} failed mails; see `{list}`", it["failed"])));
    }
    found
}

/// One finding for each wait, except for the kinds in `except`, which the caller reports itself.
fn of_waits(waits: &Value, except: &[&str]) -> Troubles {
    let finding = |it: &Value| {
        let status = if it["fault"] == true { Severity::Problem } else { Severity::Warning };
        (status, format!("has work {}. {} {}", wait(it), text(&it["reason"]), text(&it["remedy"])))
    };
    items(waits)
        .iter()
        .filter(|it| !except.iter().any(|kind| it["kind"] == *kind))
        .map(finding)
        .collect()
}

fn has_wait(of: &Value, kind: &str) -> bool {
    items(&of["waits"]).iter().any(|it| it["kind"] == kind)
}

/// Adds a long lag that nothing else explains.
fn or_lag(found: &mut Troubles, of: &Value) {
    if let Some(lag) = long_lag(&of["oldestDueSeconds"]).filter(|_| found.is_empty()) {
        let finding =
            format!("has work that has been due for {lag}; raise its concurrency, or add workers");
        found.push((Severity::Warning, finding));
    }
}

fn long_lag(seconds: &Value) -> Option<HumanDuration> {
    seconds.as_f64().filter(|it| *it > LONG_LAG_SECONDS).map(HumanDuration::of_seconds)
}

fn names(list: &Value) -> Vec<String> {
    items(list).iter().map(text).collect()
}
