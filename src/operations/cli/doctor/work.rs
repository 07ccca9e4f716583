//! The findings that `relaybus doctor` derives from the numbers that `stats` shows.

use std::time::Duration;

use super::findings::Severity::{Problem, Warning};
use super::findings::{Findings, Severity};
use crate::ObstacleKind;
use crate::operations::cli::tables::layout::{has_wait, wait};
use crate::operations::duration::HumanDuration;
use crate::operations::views::{Overview, SubscriberView, WaitView};

/// A subscriber that has had no worker for less than this may be in a deploy, or run only now and then.
const ABANDONED_AFTER: Duration = Duration::from_hours(7 * 24);

/// The lag at which the shipped alert fires.
const LONG_LAG_SECONDS: f64 = 300.0;

type Troubles = Vec<(Severity, String)>;

pub(super) fn check(findings: &mut Findings, stats: &Overview) {
    let mut add = |check, name: &str, mut troubles: Troubles| {
        if troubles.is_empty() {
            troubles.push((Severity::Ok, "is served".into()));
        }
        for (status, finding) in troubles {
            findings.add(check, status, format!("`{name}` {finding}"));
        }
    };
    for subscriber in &stats.subscribers {
        add("subscribers", &subscriber.id, of_subscriber(subscriber));
    }
    #[cfg(feature = "mail")]
    for queue in stats.mail.iter().chain(&stats.other_mail) {
        add("mail", &queue.queue, of_queue(queue));
    }
    for (status, finding) in of_waits(&stats.timer_waits, &[]) {
        findings.add("timers", status, format!("the bus {finding}"));
    }
    // Documents that wait behind one that is set aside are no sign of a missing worker.
    if let Some(intake) = stats.intake.as_ref().filter(|intake| intake.held == 0)
        && let Some(age) = long_lag(intake.oldest_seconds)
    {
        let finding = format!(
            "{} documents wait, the oldest for {age}; start any worker of the bus, which adopts them",
            intake.waiting
        );
        findings.add("intake", Problem, finding);
    }
}

fn of_subscriber(it: &SubscriberView) -> Troubles {
    use ObstacleKind::{Held, NoWorker, Paused, Replay, Retrying, UnknownType};

    let SubscriberView { id, pending, retrying, held, dead, programs, unknown_types, .. } = it;
    if it.removed {
        let finding = format!(
            "has been removed, and its dead letters keep their events; see `relaybus dead {id}`, then cancel them"
        );
        return vec![(Warning, finding)];
    }
    let mut found = of_waits(&it.waits, &[Held, NoWorker, UnknownType, Replay]);
    let mut problem = |finding: String| found.push((Problem, finding));
    if it.awaits_replay {
        problem(format!(
            "awaits a replay, which stops every purge; run `relaybus replay {id}`, with --resume if \
             one was cut off"
        ));
    }
    if programs.len() > 1 {
        problem(format!(
            "is run by the programs {programs:?}, and each gets only a share of its events; give each \
             service its own subscriber id, or both the same `program` name"
        ));
    }
    if *held > 0 {
        problem(format!(
            "has keys that dead letters hold ({held}); see `relaybus dead {id}`, then requeue or bury"
        ));
    }
    if it.workers > 0 && !unknown_types.is_empty() {
        problem(format!(
            "has no handler for {unknown_types:?} in its live workers; deploy one. Only if the type is \
             no longer wanted, run `relaybus remove {id} --type`"
        ));
    }
    if it.workers == 0 {
        found.push(abandoned(it).unwrap_or_else(|| without_worker(it.due, "deliveries")));
    }
    if (it.paused || !it.paused_types.is_empty()) && !has_wait(&it.waits, Paused) {
        found.push((Warning, format!("is paused, with {pending} pending")));
    }
    if *retrying > 0 && !has_wait(&it.waits, Retrying) {
        let finding = format!(
            "retries {retrying} deliveries; `relaybus deliveries {id} --state pending` shows their failures"
        );
        found.push((Warning, finding));
    }
    or_lag(&mut found, it.oldest_due_seconds);
    if *dead > 0 {
        found.push((Warning, format!("has {dead} dead letters; see `relaybus dead {id}`")));
    }
    found
}

fn abandoned(it: &SubscriberView) -> Option<(Severity, String)> {
    let since = it.served_at?;
    let finding = format!(
        "seems abandoned, with no worker since {since} and {} pending; start one, or run \
         `relaybus remove {}`",
        it.pending, it.id
    );
    (it.due > 0 && since.0.elapsed().ok()? >= ABANDONED_AFTER).then_some((Problem, finding))
}

fn without_worker(due: u64, items: &str) -> (Severity, String) {
    match due {
        0 => (Warning, "has no worker, and nothing is due".into()),
        _ => (Problem, format!("has no worker, and {due} {items} are due; start one")),
    }
}

#[cfg(feature = "mail")]
fn of_queue(it: &crate::operations::views::MailQueueView) -> Troubles {
    let (failed, unknown) = (it.failed, it.delivery_unknown);
    // `relaybus setup` creates the outbox also where nobody sends mail.
    if it.workers + it.due + it.delayed + it.running + it.accepted + failed + unknown == 0 {
        return vec![(Severity::Ok, "has no mail, and no worker".into())];
    }
    let list = format!("relaybus mail list --queue {}", it.queue);
    let mut found = of_waits(&it.waits, &[]);
    if !has_wait(&it.waits, ObstacleKind::MailTransportDown) {
        for outage in &it.outages {
            let finding = format!(
                "has a transport that has been down since {} ({}); fix that cause",
                outage.since, outage.failure
            );
            found.push((if it.transport_down { Problem } else { Warning }, finding));
        }
    }
    if it.workers == 0 {
        found.push(without_worker(it.due, "mails"));
    }
    if !it.pauses.is_empty() && !has_wait(&it.waits, ObstacleKind::MailPaused) {
        let finding = "is paused, in whole or for a tenant; `relaybus stats` says which";
        found.push((Warning, finding.into()));
    }
    or_lag(&mut found, it.oldest_due_seconds);
    if unknown > 0 {
        let finding = format!(
            "has {unknown} mails that may or may not have gone out; see `{list} --state delivery_unknown`, then resolve them"
        );
        found.push((Problem, finding));
    }
    if failed > 0 {
        found.push((Warning, format!("has {failed} failed mails; see `{list}`")));
    }
    found
}

/// One finding for each wait, except for the kinds in `except`, which the caller reports itself.
fn of_waits(waits: &[WaitView], except: &[ObstacleKind]) -> Troubles {
    let finding = |it: &WaitView| {
        let status = if it.obstacle.fault { Problem } else { Warning };
        (status, format!("has work {}. {} {}", wait(it), it.obstacle.reason, it.obstacle.remedy))
    };
    waits.iter().filter(|it| !except.contains(&it.obstacle.kind)).map(finding).collect()
}

/// Adds a long lag that nothing else explains.
fn or_lag(found: &mut Troubles, seconds: Option<f64>) {
    if let Some(lag) = long_lag(seconds).filter(|_| found.is_empty()) {
        let finding =
            format!("has work that has been due for {lag}; raise its concurrency, or add workers");
        found.push((Warning, finding));
    }
}

fn long_lag(seconds: Option<f64>) -> Option<HumanDuration> {
    seconds.filter(|it| *it > LONG_LAG_SECONDS).map(HumanDuration::of_seconds)
}
