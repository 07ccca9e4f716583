//! Jobs in BullMQ's lists, and in none of them.

use super::*;

#[tokio::test]
async fn a_job_that_is_in_no_list_is_found_and_sent() -> Test {
    let rig = Rig::new().await?;
    rig.send(hello("sent")).await?;
    rig.drain().await?;
    rig.send(hello("ours")).await?;
    rig.queue.add("mail", foreign::job_file("theirs")).await?;
    rig.queue.add("mail", foreign::job_file("done by another worker")).job_id("done").await?;
    rig.redis(redis::cmd("HSET").arg("bull:mail:done").arg("processedOn").arg(1)).await?;
    rig.send(hello("later").scheduled_at(rig.clock.now() + DAY)).await?;
    rig.redis(redis::cmd("DEL").arg("bull:mail:wait")).await?;

    rig.clock.advance(HOUR);
    rig.drain().await?;
    let mut sent = rig.drain().await?;
    sent.sort();
    assert_eq!(sent, ["ours", "sent", "theirs"]);
    assert_eq!(rig.outbox.stats().await?.delayed, 1);
    Ok(())
}

#[tokio::test]
async fn an_erasure_reads_the_ids_of_the_queue_once_for_each_pass() -> Test {
    let mut reads = Vec::new();
    for count in [10, 700] {
        let rig = Rig::new().await?;
        rig.outbox.send_all(vec![hello("x").build()?; count]).await?;
        rig.send(hello("x").cc("bob@example.com")).await?;
        let erased = rig.outbox.erase_address("bob@example.com").cancel_unfinished().await?;
        assert_eq!(erased.mails, 1);
        reads.push(rig.info("cmdstat_lrange").await?.split(',').next().unwrap().to_owned());
    }
    assert_eq!(reads[0], reads[1]);
    Ok(())
}

#[tokio::test]
async fn an_erasure_finds_a_job_in_no_list_and_a_tenants_job_that_is_no_mail() -> Test {
    let rig = Rig::new().await?;
    let mut misspelt = foreign::job_file("x");
    (misspelt["tenantId"], misspelt["subjct"]) = ("acme".into(), "x".into());
    foreign::add(&rig, misspelt).await?;
    rig.drain().await?;
    let operator = TestBus::memory().bus().operator();
    assert_eq!(operator.erase_tenant("acme").with_mail(&rig.outbox).await?.mails, 1);

    rig.send(hello("stranded")).await?;
    rig.redis(redis::cmd("DEL").arg("bull:mail:wait")).await?;
    assert_eq!(rig.outbox.erase_address("ada@example.com").cancel_unfinished().await?.mails, 1);
    assert_eq!(rig.outbox.stats().await?.cancelled, 1);
    Ok(())
}

#[tokio::test]
async fn a_job_that_is_too_large_to_search_stops_an_erasure_until_it_is_cancelled() -> Test {
    let rig = Rig::new().await?;
    let id = foreign::add(&rig, foreign::job_file("x")).await?;
    let huge = "x".repeat(9 << 20);
    rig.redis(redis::cmd("HSET").arg(rig.queue.keys().get(&id)).arg("data").arg(huge)).await?;
    for _ in ["queued", "failed"] {
        let refusal = rig.outbox.erase_address("ada@example.com").await.unwrap_err();
        assert!(refusal.to_string().contains("too large to search"), "{refusal}");
        rig.drain().await?;
    }
    assert!(rig.job(&*id).await.failure().unwrap().message.contains("`attachments` as base64"));
    rig.outbox.cancel(id).await?;
    assert_eq!(rig.outbox.erase_address("ada@example.com").await?.mails, 0);
    Ok(())
}
