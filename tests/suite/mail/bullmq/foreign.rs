//! Jobs that another program adds.

use ::bullmq::JobOptions;
use ::bullmq::types::{KeepJobs, RemoveOnFinish};
use serde_json::{Value, json};

use super::*;

pub fn job_file(subject: &str) -> Value {
    json!({ "from": "shop@example.com", "to": "ada@example.com", "subject": subject, "text": "Hi." })
}

fn with(mut file: Value, field: &str, value: &str) -> Value {
    file[field] = value.into();
    file
}

pub(super) async fn add(rig: &Rig, data: Value) -> anyhow::Result<String> {
    add_with(rig, data, JobOptions::default()).await
}

async fn add_with(rig: &Rig, data: Value, options: JobOptions) -> anyhow::Result<String> {
    let timestamp = rig.clock.now().duration_since(std::time::UNIX_EPOCH)?.as_millis() as u64;
    let options = JobOptions { timestamp: Some(timestamp), ..options };
    Ok(rig.queue.add("any name", data).options(options).await?.id().into())
}

#[tokio::test]
async fn an_idempotency_key_holds_among_all_producers() -> Test {
    let rig = Rig::new().await?;
    let keyed = |subject, key| with(job_file(subject), "idempotencyKey", key);
    let own = |subject, key| {
        Mail::with_subject(subject).text("Hi.").to("ada@example.com").idempotency_key(key)
    };
    rig.send(own("ours", "a")).await?;
    let mut ids = Vec::new();
    for (subject, key) in [("ours", "a"), ("theirs", "b"), ("theirs", "b"), ("other", "b")] {
        ids.push(add(&rig, keyed(subject, key)).await?);
    }
    assert_eq!(rig.drain().await?, ["ours", "theirs"]);
    let mut states = Vec::new();
    for id in ids {
        states.push(rig.job(id).await.state().as_str());
    }
    assert_eq!(states, ["cancelled", "accepted", "cancelled", "failed"]);
    assert!(rig.outbox.send(own("theirs", "b").build()?).await?.duplicate);
    assert_eq!(rig.drain().await?.len(), 2);
    Ok(())
}

#[tokio::test]
async fn a_time_in_the_data_holds_and_the_data_is_dropped_once_sent() -> Test {
    let rig = Rig::new().await?;
    let soon = jiff::Timestamp::try_from(rig.clock.now() + HOUR)?.to_string();
    let id = add(&rig, with(job_file("later"), "scheduledAt", &soon)).await?;
    assert_eq!(rig.drain().await?, [""; 0]);
    assert_eq!(rig.queue.get_job_counts().await?.delayed, 1);
    rig.clock.advance(HOUR);
    assert_eq!(rig.drain().await?, ["later"]);
    assert!(!rig.queue.get_job(&id).await?.unwrap().data().to_string().contains("ada@"));
    assert_eq!(rig.job(id).await.state(), JobState::Accepted);
    Ok(())
}

#[tokio::test]
async fn bad_data_fails_alone_with_its_cause_and_can_be_corrected() -> Test {
    let rig = Rig::new().await?;
    let mut ids = Vec::new();
    for data in [with(job_file("x"), "subjct", "x"), json!([1]), with(job_file("x"), "to", "ada")] {
        ids.push(add(&rig, data).await?);
    }
    rig.queue.add("mail", job_file("x")).job_id("a\r\nBcc").await?;
    add(&rig, job_file("good")).await?;
    assert_eq!(rig.drain().await?, ["good"]);
    for (id, cause) in ids.iter().zip(["subjct", "one JSON object", "`to` address"]) {
        let reason = rig.queue.get_job(id).await?.unwrap().failed_reason().to_owned();
        assert!(reason.contains(cause), "{reason}");
    }
    assert_eq!(rig.outbox.stats().await?.failed, 4);

    rig.queue.get_job(&ids[0]).await?.unwrap().update_data(job_file("corrected")).await?;
    rig.outbox.resolve(&*ids[0], Resolution::SendAgain).await?;
    assert_eq!(rig.drain().await?, ["good", "corrected"]);
    Ok(())
}

#[tokio::test]
async fn a_key_holds_while_its_job_is_there_and_is_freed_by_removing_that() -> Test {
    let rig = Rig::new().await?;
    let keyed = |key| with(job_file(key), "idempotencyKey", key);
    let mut ids = Vec::new();
    for key in ["a", "b"] {
        rig.transport.fail_next(SendError::new(SendErrorKind::Unknown, "the server hung up"));
        ids.push(add(&rig, keyed(key)).await?);
    }
    let before = rig.drain().await?.len();
    rig.clock.advance(40 * DAY);
    rig.outbox.purge().await?;
    add(&rig, keyed("a")).await?;
    assert_eq!(rig.drain().await?.len(), before);

    for id in &ids {
        rig.queue.remove(id).await?;
    }
    add(&rig, keyed("a")).await?;
    rig.send(hello("b").idempotency_key("b")).await?;
    assert_eq!(rig.drain().await?[before..], ["a", "b"]);

    rig.clock.advance(2 * DAY);
    assert!(rig.outbox.purge().await?.jobs >= 2);
    add(&rig, keyed("a")).await?;
    assert_eq!(rig.drain().await?.len(), before + 2, "a purge frees no key");
    Ok(())
}

#[tokio::test]
async fn a_promoted_job_goes_at_once_and_one_added_anew_inherits_no_lease() -> Test {
    let rig = Rig::new().await?;
    let delayed = JobOptions { delay: Some(3_600_000), ..Default::default() };
    let id = rig.queue.add("mail", job_file("promoted")).options(delayed).await?.id().to_owned();
    rig.queue.get_job(&id).await?.unwrap().promote().await?;
    let leases = rig.queue.keys().get("relaybus:leases");
    rig.redis(redis::cmd("ZADD").arg(leases).arg(i64::MAX / 1024).arg(&id)).await?;
    assert_eq!(rig.drain().await?, ["promoted"]);
    Ok(())
}

/// Adds a job under an id, with the option to remove it however it ends, and lets a worker run.
async fn run_removable(rig: &Rig, id: &str, data: Value, remove: &RemoveOnFinish) -> Test {
    let options = JobOptions {
        job_id: Some(id.into()),
        remove_on_complete: Some(remove.clone()),
        remove_on_fail: Some(remove.clone()),
        ..JobOptions::default()
    };
    rig.clock.advance(MILLI);
    add_with(rig, data, options).await?;
    rig.drain().await.map(drop)
}

#[tokio::test]
async fn an_id_is_free_once_bullmq_would_have_removed_its_job() -> Test {
    let by_age = KeepJobs { age: Some(3600), count: None, limit: None };
    for (remove, expected) in [
        (RemoveOnFinish::Bool(true), &["first", "at once", "other", "later"][..]),
        (RemoveOnFinish::Count(1), &["first", "other", "later"]),
        (RemoveOnFinish::Options(by_age), &["first", "other", "later"]),
        (RemoveOnFinish::Bool(false), &["first", "other"]),
    ] {
        let rig = Rig::new().await?;
        run_removable(&rig, "a", job_file("first"), &remove).await?;
        run_removable(&rig, "a", job_file("at once"), &remove).await?;
        rig.clock.advance(2 * DAY);
        rig.outbox.purge().await?;
        run_removable(&rig, "b", job_file("other"), &remove).await?;
        run_removable(&rig, "a", job_file("later"), &remove).await?;
        assert_eq!(subjects(&rig.transport), expected, "{remove:?}");
    }
    Ok(())
}

#[tokio::test]
async fn a_job_that_leaves_its_id_keeps_its_key_its_trail_and_its_doubt() -> Test {
    let (rig, remove) = (Rig::new().await?, RemoveOnFinish::Bool(true));
    for key in ["one", "one", "two"] {
        run_removable(&rig, "a", with(job_file(key), "idempotencyKey", key), &remove).await?;
    }
    assert_eq!(subjects(&rig.transport), ["one", "two"]);

    rig.transport.fail_next(SendError::new(SendErrorKind::Unknown, "the server hung up"));
    run_removable(&rig, "a", job_file("in doubt"), &remove).await?;
    run_removable(&rig, "a", job_file("next"), &remove).await?;
    let in_doubt = rig.outbox.list(JobState::DeliveryUnknown).await?.items.remove(0).id;
    let trail = rig.outbox.trail(About::Job(in_doubt.clone())).await?;
    let stages = Vec::from_iter(trail.iter().map(|entry| entry.stage.as_str()));
    assert_eq!(stages, ["rendered", "submitted", "delivery_unknown"]);
    rig.outbox.resolve(in_doubt, Resolution::SendAgain).await?;
    assert!(rig.drain().await?.ends_with(&["next".into(), "in doubt".into()]));
    Ok(())
}

#[tokio::test]
async fn a_low_priority_in_the_data_holds() -> Test {
    let rig = Rig::new().await?;
    add(&rig, with(job_file("newsletter"), "priority", "low")).await?;
    add(&rig, job_file("confirmation")).await?;
    assert_eq!(rig.drain().await?, ["confirmation", "newsletter"]);
    Ok(())
}
